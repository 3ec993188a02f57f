//! Handles, parameters and callbacks.

use std::ffi::{c_char, c_schar, c_uint, c_void};

pub type ucs_status_t = c_schar;
/// A request, or null if the operation has ended, or else a negative status.
pub type ucs_status_ptr_t = *mut c_void;

// Only UCX looks inside these.
pub enum ucp_address {}
pub enum ucp_config {}
pub enum ucp_context {}
pub enum ucp_ep {}
pub enum ucp_mem {}
pub enum ucp_recv_desc {}
pub enum ucp_rkey {}
pub enum ucp_worker {}
pub enum ucs_log_component_config {}

pub type ucp_context_h = *mut ucp_context;
pub type ucp_ep_h = *mut ucp_ep;
pub type ucp_mem_h = *mut ucp_mem;
pub type ucp_rkey_h = *mut ucp_rkey;
pub type ucp_tag_message_h = *mut ucp_recv_desc;
pub type ucp_worker_h = *mut ucp_worker;

/// Every 64-bit system that UCX runs on passes this as one pointer.
pub type va_list = *mut c_void;

/// It gets the file, line, function, level and component of a message, and then its format and arguments.
pub type ucs_log_func_t = unsafe extern "C" fn(
    *const c_char,
    c_uint,
    *const c_char,
    c_uint,
    *const ucs_log_component_config,
    *const c_char,
    va_list,
) -> c_uint;
/// It gets its own argument, the header and the data with their lengths, and how the data has come.
pub type ucp_am_recv_callback_t = unsafe extern "C" fn(
    *mut c_void,
    *const c_void,
    usize,
    *mut c_void,
    usize,
    *const ucp_am_recv_param_t,
) -> ucs_status_t;

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct ucp_params_t {
    pub field_mask: u64,
    pub features: u64,
    pub _requests_and_threads: [u64; 5],
    pub estimated_num_eps: usize,
    pub _rest: [u64; 2],
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct ucp_worker_params_t {
    pub field_mask: u64,
    pub thread_mode: c_uint,
    pub _rest: [u64; 23],
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct ucp_worker_attr_t {
    pub field_mask: u64,
    pub thread_mode: c_uint,
    pub _rest: [u64; 8],
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct ucp_ep_params_t {
    pub field_mask: u64,
    pub address: *const ucp_address,
    pub err_mode: c_uint,
    pub err_handler: ucp_err_handler_t,
    pub _rest: [u64; 8],
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct ucp_err_handler_t {
    pub cb: Option<unsafe extern "C" fn(*mut c_void, ucp_ep_h, ucs_status_t)>,
    pub arg: *mut c_void,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct ucp_mem_map_params_t {
    pub field_mask: u64,
    pub address: *mut c_void,
    pub length: usize,
    pub flags: c_uint,
    pub _rest: [c_uint; 2],
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct ucp_mem_attr_t {
    pub field_mask: u64,
    pub address: *mut c_void,
    pub _rest: [u64; 2],
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct ucp_am_handler_param_t {
    pub field_mask: u64,
    pub id: c_uint,
    pub flags: u32,
    pub cb: Option<ucp_am_recv_callback_t>,
    pub arg: *mut c_void,
    pub _rest: [u8; 0],
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_am_recv_param_t {
    pub recv_attr: u64,
    pub _rest: [u8; 0],
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct ucp_tag_recv_info_t {
    pub sender_tag: u64,
    pub length: usize,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct ucp_request_param_t {
    pub op_attr_mask: u32,
    pub flags: u32,
    pub _request: usize,
    pub cb: Callback,
    pub datatype: u64,
    pub user_data: *mut c_void,
    pub reply_buffer: *mut c_void,
    pub _memory_type_and_result: [u64; 2],
    pub memh: ucp_mem_h,
    pub _rest: [u8; 0],
}

/// Each gets the request and its status, what a receive has found, and the operation's `user_data`.
#[derive(Clone, Copy)]
#[repr(C)]
pub union Callback {
    pub send: Option<unsafe extern "C" fn(*mut c_void, ucs_status_t, *mut c_void)>,
    pub recv: Option<
        unsafe extern "C" fn(*mut c_void, ucs_status_t, *const ucp_tag_recv_info_t, *mut c_void),
    >,
    pub recv_am: Option<unsafe extern "C" fn(*mut c_void, ucs_status_t, usize, *mut c_void)>,
}

impl Default for Callback {
    fn default() -> Self {
        Self { send: None }
    }
}
