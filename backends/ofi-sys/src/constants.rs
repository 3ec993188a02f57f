//! Flags, codes and the values of enumerations.

use std::ffi::{c_int, c_uint};

use crate::fi_addr_t;

// Capabilities, which are also the flags of operations and of their completions.
pub const FI_MSG: u64 = 1 << 1;
pub const FI_RMA: u64 = 1 << 2;
pub const FI_TAGGED: u64 = 1 << 3;
pub const FI_ATOMIC: u64 = 1 << 4;
pub const FI_READ: u64 = 1 << 8;
pub const FI_WRITE: u64 = 1 << 9;
pub const FI_RECV: u64 = 1 << 10;
pub const FI_SEND: u64 = 1 << 11;
pub const FI_REMOTE_READ: u64 = 1 << 12;
pub const FI_REMOTE_WRITE: u64 = 1 << 13;
pub const FI_MULTI_RECV: u64 = 1 << 16;
pub const FI_PEEK: u64 = 1 << 19;
pub const FI_COMPLETION: u64 = 1 << 24;
pub const FI_DELIVERY_COMPLETE: u64 = 1 << 28;
pub const FI_CLAIM: u64 = 1 << 59;

// Modes: what a provider may ask of its user.
pub const FI_CONTEXT: u64 = 1 << 59;
pub const FI_CONTEXT2: u64 = 1 << 52;

// The same for registration.
pub const FI_MR_LOCAL: c_int = 1 << 2;
pub const FI_MR_VIRT_ADDR: c_int = 1 << 4;
pub const FI_MR_ALLOCATED: c_int = 1 << 5;
pub const FI_MR_PROV_KEY: c_int = 1 << 6;
pub const FI_MR_ENDPOINT: c_int = 1 << 9;

// Errors, which calls return negated. Those below 256 are the system's.
pub const FI_EIO: c_int = libc::EIO;
pub const FI_EAGAIN: c_int = libc::EAGAIN;
pub const FI_ENOMEM: c_int = libc::ENOMEM;
pub const FI_EINVAL: c_int = libc::EINVAL;
pub const FI_ENOMSG: c_int = libc::ENOMSG;
pub const FI_EMSGSIZE: c_int = libc::EMSGSIZE;
pub const FI_ETOOSMALL: c_int = 257;
pub const FI_EAVAIL: c_int = 259;

// Any peer, or none yet.
pub const FI_ADDR_UNSPEC: fi_addr_t = !0;

// The formats of addresses.
pub const FI_SOCKADDR: u32 = 1;
pub const FI_SOCKADDR_IN: u32 = 2;
pub const FI_SOCKADDR_IN6: u32 = 3;

// The kinds of objects.
pub const FI_AV_UNSPEC: c_uint = 0;
pub const FI_AV_MAP: c_uint = 1;
pub const FI_AV_TABLE: c_uint = 2;
pub const FI_EP_MSG: c_uint = 1;
pub const FI_EP_RDM: c_uint = 3;
pub const FI_CQ_FORMAT_MSG: c_uint = 2;
pub const FI_CQ_FORMAT_TAGGED: c_uint = 4;
pub const FI_WAIT_NONE: c_uint = 0;
pub const FI_WAIT_FD: c_uint = 3;
pub const FI_THREAD_DOMAIN: c_uint = 3;
pub const FI_RM_ENABLED: c_uint = 2;
pub const FI_BUS_PCI: c_uint = 1;

// The type and the operations of atomic accesses.
pub const FI_UINT64: c_uint = 7;
pub const FI_SUM: c_uint = 2;
pub const FI_CSWAP: c_uint = 12;

// The events of a connection.
pub const FI_CONNREQ: u32 = 1;
pub const FI_CONNECTED: u32 = 2;

// Commands and options.
pub const FI_GETWAIT: c_int = 5;
pub const FI_ENABLE: c_int = 6;
pub const FI_OPT_ENDPOINT: c_int = 0;
pub const FI_OPT_MIN_MULTI_RECV: c_int = 0;
