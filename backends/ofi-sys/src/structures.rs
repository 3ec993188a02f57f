//! What describes a provider, an object that is to be made, an operation or its end.

use std::ffi::{c_char, c_int, c_uint, c_void};

use crate::{fid, fid_nic, iovec};

pub type fi_addr_t = u64;

/// The library allocates this, and the attributes that it points at.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct fi_info {
    pub next: *mut fi_info,
    pub caps: u64,
    pub mode: u64,
    pub addr_format: u32,
    pub _address_lengths: [usize; 2],
    pub src_addr: *mut c_void,
    pub dest_addr: *mut c_void,
    pub handle: *mut fid,
    pub tx_attr: *mut fi_tx_attr,
    pub rx_attr: *mut fi_rx_attr,
    pub ep_attr: *mut fi_ep_attr,
    pub domain_attr: *mut fi_domain_attr,
    pub fabric_attr: *mut fi_fabric_attr,
    pub nic: *mut fid_nic,
    pub _rest: [u8; 0],
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct fi_tx_attr {
    pub _caps_and_mode: [u64; 2],
    pub op_flags: u64,
    pub _orders: [u64; 2],
    pub inject_size: usize,
    pub size: usize,
    pub _rest: [u8; 0],
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct fi_rx_attr {
    pub _flags_and_orders: [u64; 5],
    pub _buffered_bytes: usize,
    pub size: usize,
    pub _rest: [u8; 0],
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct fi_ep_attr {
    pub type_: c_uint,
    pub _protocol: [u32; 2],
    pub max_msg_size: usize,
    pub _prefix_and_order_sizes: [usize; 4],
    pub mem_tag_format: u64,
    pub _rest: [u8; 0],
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct fi_domain_attr {
    pub _domain: usize,
    pub name: *mut c_char,
    pub threading: c_uint,
    pub _progress: [c_uint; 2],
    pub resource_mgmt: c_uint,
    pub _av_type: c_uint,
    pub mr_mode: c_int,
    pub _sizes_and_counts: [usize; 9],
    pub max_ep_srx_ctx: usize,
    pub _rest: [u8; 0],
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct fi_fabric_attr {
    pub _fabric: usize,
    pub name: *mut c_char,
    pub prov_name: *mut c_char,
    pub _provider_version: u32,
    pub api_version: u32,
    pub _rest: [u8; 0],
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct fi_bus_attr {
    pub bus_type: c_uint,
    pub attr: BusAddress,
    pub _rest: [u8; 0],
}

#[derive(Clone, Copy)]
#[repr(C)]
pub union BusAddress {
    pub pci: fi_pci_attr,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct fi_pci_attr {
    pub domain_id: u16,
    pub bus_id: u8,
    pub device_id: u8,
    pub function_id: u8,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct fi_av_attr {
    pub type_: c_uint,
    pub _context_bits: c_int,
    pub count: usize,
    pub _sharing: [usize; 3],
    pub flags: u64,
}

/// After version 2.6 it has one more word.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct fi_cq_attr {
    pub size: usize,
    pub flags: u64,
    pub format: c_uint,
    pub wait_obj: c_uint,
    pub _signalling: [c_int; 2],
    pub _wait_set: usize,
    pub _rest: [usize; 1],
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct fi_eq_attr {
    pub size: usize,
    pub flags: u64,
    pub wait_obj: c_uint,
    pub _signalling: c_int,
    pub _wait_set: usize,
}

/// Room for the provider's own record of an operation.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct fi_context2 {
    pub _internal: [usize; 8],
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct fi_msg {
    pub msg_iov: *const iovec,
    pub desc: *mut *mut c_void,
    pub iov_count: usize,
    pub addr: fi_addr_t,
    pub context: *mut c_void,
    pub data: u64,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct fi_msg_tagged {
    pub msg_iov: *const iovec,
    pub desc: *mut *mut c_void,
    pub iov_count: usize,
    pub addr: fi_addr_t,
    pub tag: u64,
    pub ignore: u64,
    pub context: *mut c_void,
    pub data: u64,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct fi_msg_rma {
    pub msg_iov: *const iovec,
    pub desc: *mut *mut c_void,
    pub iov_count: usize,
    pub addr: fi_addr_t,
    pub rma_iov: *const fi_rma_iov,
    pub rma_iov_count: usize,
    pub context: *mut c_void,
    pub data: u64,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct fi_msg_atomic {
    pub msg_iov: *const fi_ioc,
    pub desc: *mut *mut c_void,
    pub iov_count: usize,
    pub addr: fi_addr_t,
    pub rma_iov: *const fi_rma_ioc,
    pub rma_iov_count: usize,
    pub datatype: c_uint,
    pub op: c_uint,
    pub context: *mut c_void,
    pub data: u64,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct fi_ioc {
    pub addr: *mut c_void,
    pub count: usize,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct fi_rma_iov {
    pub addr: u64,
    pub len: usize,
    pub key: u64,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct fi_rma_ioc {
    pub addr: u64,
    pub count: usize,
    pub key: u64,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct fi_cq_msg_entry {
    pub op_context: *mut c_void,
    pub flags: u64,
    pub len: usize,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct fi_cq_tagged_entry {
    pub op_context: *mut c_void,
    pub flags: u64,
    pub len: usize,
    pub buf: *mut c_void,
    pub data: u64,
    pub tag: u64,
}

/// From version 1.20 on it has one more word.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct fi_cq_err_entry {
    pub op_context: *mut c_void,
    pub _as_in_a_completion: [u64; 5],
    pub _truncated_bytes: usize,
    pub err: c_int,
    pub prov_errno: c_int,
    pub err_data: *mut c_void,
    pub err_data_size: usize,
    pub _rest: [u64; 1],
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct fi_eq_err_entry {
    pub _source: [u64; 3],
    pub err: c_int,
    pub prov_errno: c_int,
    pub err_data: *mut c_void,
    pub err_data_size: usize,
}

/// What the peer has sent with its request follows this.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct fi_eq_cm_entry {
    pub fid: *mut fid,
    pub info: *mut fi_info,
}
