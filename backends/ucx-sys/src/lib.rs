//! The part of UCX that `fabric-ucx` uses, from the copy that the site has installed.
//!
//! UCX reads only those members of a structure that its mask names, so the layouts of version 1.13 hold for all later ones.
//!
//! A member whose name starts with `_` only keeps a place. A structure that ends in `_rest` may be longer in some version,
//! and any other has exactly the library's size. A test of `fabric-load` checks every declaration against the real headers.
//!
//! ```
//! match ucx_sys::load() {
//!     // SAFETY: the library is loaded.
//!     Ok(_) => assert!(!unsafe { ucx_sys::ucp_get_version_string() }.is_null()),
//!     Err(cause) => assert!(cause.contains("FABRIC_UCX_LIBRARY")),
//! }
//! ```
#![allow(
    missing_docs,
    nonstandard_style,
    clippy::missing_safety_doc,
    clippy::too_many_arguments,
    reason = "each name is the library's own, and its manual tells the meaning and the rules"
)]
#![allow(unsafe_code)]

mod constants;
mod structures;

use std::ffi::{c_char, c_int, c_uint, c_void};

pub use constants::*;
pub use fabric_load::Version;
use fabric_load::Wanted;
use libc::FILE;
pub use structures::*;

/// The version whose interface is declared here.
pub const API: Version = Version(1, 13);

const WANTED: Wanted = Wanted {
    name: "UCX",
    soname: "libucp.so.0",
    companion: Some(c"ucs_status_string"),
    file_variable: "FABRIC_UCX_LIBRARY",
    prefix_variable: ("UCX_DIR", option_env!("UCX_DIR")),
    packages: "libucx0 on Debian, ucx on Red Hat",
    oldest: API,
    version: (c"ucp_get_version", version),
};

/// # Safety
/// `function` is the address of `ucp_get_version`.
unsafe fn version(function: *mut c_void) -> Version {
    type GetVersion = extern "C" fn(&mut c_uint, &mut c_uint, &mut c_uint);
    let [mut major, mut minor, mut release] = [0; 3];
    // SAFETY: the caller's duty.
    let get_version = unsafe { std::mem::transmute::<*mut c_void, GetVersion>(function) };
    get_version(&mut major, &mut minor, &mut release);
    Version(major, minor)
}

fabric_load::functions! {
    fn ucp_get_version_string() -> *const c_char;
    fn ucs_status_string(status: ucs_status_t) -> *const c_char;
    fn ucs_log_push_handler(handler: ucs_log_func_t);

    fn ucp_config_read(prefix: *const c_char, file: *const c_char, made: *mut *mut ucp_config) -> ucs_status_t;
    fn ucp_config_modify(config: *mut ucp_config, name: *const c_char, value: *const c_char) -> ucs_status_t;
    fn ucp_config_release(config: *mut ucp_config);
    fn ucp_init_version(
        major: c_uint, minor: c_uint, wanted: *const ucp_params_t, config: *const ucp_config, made: *mut ucp_context_h,
    ) -> ucs_status_t;
    fn ucp_cleanup(context: ucp_context_h);

    fn ucp_worker_create(context: ucp_context_h, wanted: *const ucp_worker_params_t, made: *mut ucp_worker_h) -> ucs_status_t;
    fn ucp_worker_destroy(worker: ucp_worker_h);
    fn ucp_worker_query(worker: ucp_worker_h, granted: *mut ucp_worker_attr_t) -> ucs_status_t;
    fn ucp_worker_get_address(worker: ucp_worker_h, address: *mut *mut ucp_address, len: *mut usize) -> ucs_status_t;
    fn ucp_worker_release_address(worker: ucp_worker_h, address: *mut ucp_address);
    fn ucp_worker_set_am_recv_handler(worker: ucp_worker_h, handler: *const ucp_am_handler_param_t) -> ucs_status_t;
    fn ucp_worker_progress(worker: ucp_worker_h) -> c_uint;
    fn ucp_worker_get_efd(worker: ucp_worker_h, descriptor: *mut c_int) -> ucs_status_t;
    fn ucp_worker_arm(worker: ucp_worker_h) -> ucs_status_t;
    fn ucp_worker_fence(worker: ucp_worker_h) -> ucs_status_t;

    fn ucp_ep_create(worker: ucp_worker_h, wanted: *const ucp_ep_params_t, made: *mut ucp_ep_h) -> ucs_status_t;
    fn ucp_ep_print_info(endpoint: ucp_ep_h, stream: *mut FILE);
    fn ucp_ep_flush_nbx(endpoint: ucp_ep_h, param: *const ucp_request_param_t) -> ucs_status_ptr_t;
    fn ucp_ep_close_nbx(endpoint: ucp_ep_h, param: *const ucp_request_param_t) -> ucs_status_ptr_t;

    fn ucp_mem_map(context: ucp_context_h, wanted: *const ucp_mem_map_params_t, made: *mut ucp_mem_h) -> ucs_status_t;
    fn ucp_mem_query(region: ucp_mem_h, granted: *mut ucp_mem_attr_t) -> ucs_status_t;
    fn ucp_mem_unmap(context: ucp_context_h, region: ucp_mem_h) -> ucs_status_t;
    fn ucp_rkey_pack(context: ucp_context_h, region: ucp_mem_h, packed: *mut *mut c_void, len: *mut usize) -> ucs_status_t;
    fn ucp_rkey_buffer_release(packed: *mut c_void);
    fn ucp_ep_rkey_unpack(endpoint: ucp_ep_h, packed: *const c_void, made: *mut ucp_rkey_h) -> ucs_status_t;
    fn ucp_rkey_ptr(key: ucp_rkey_h, address: u64, mapping: *mut *mut c_void) -> ucs_status_t;
    fn ucp_rkey_destroy(key: ucp_rkey_h);

    fn ucp_tag_send_nbx(
        endpoint: ucp_ep_h, start: *const c_void, len: usize, tag: u64, param: *const ucp_request_param_t,
    ) -> ucs_status_ptr_t;
    fn ucp_tag_recv_nbx(
        worker: ucp_worker_h, start: *mut c_void, len: usize, tag: u64, mask: u64, param: *const ucp_request_param_t,
    ) -> ucs_status_ptr_t;
    fn ucp_tag_probe_nb(
        worker: ucp_worker_h, tag: u64, mask: u64, removes: c_int, found: *mut ucp_tag_recv_info_t,
    ) -> ucp_tag_message_h;
    fn ucp_tag_msg_recv_nbx(
        worker: ucp_worker_h, start: *mut c_void, len: usize, message: ucp_tag_message_h, param: *const ucp_request_param_t,
    ) -> ucs_status_ptr_t;
    fn ucp_am_send_nbx(
        endpoint: ucp_ep_h, id: c_uint, header: *const c_void, header_bytes: usize, start: *const c_void, len: usize,
        param: *const ucp_request_param_t,
    ) -> ucs_status_ptr_t;
    fn ucp_am_recv_data_nbx(
        worker: ucp_worker_h, description: *mut c_void, start: *mut c_void, len: usize, param: *const ucp_request_param_t,
    ) -> ucs_status_ptr_t;

    fn ucp_put_nbx(
        endpoint: ucp_ep_h, start: *const c_void, len: usize, address: u64, key: ucp_rkey_h, param: *const ucp_request_param_t,
    ) -> ucs_status_ptr_t;
    fn ucp_get_nbx(
        endpoint: ucp_ep_h, start: *mut c_void, len: usize, address: u64, key: ucp_rkey_h, param: *const ucp_request_param_t,
    ) -> ucs_status_ptr_t;
    fn ucp_atomic_op_nbx(
        endpoint: ucp_ep_h, operation: c_uint, operand: *const c_void, count: usize, address: u64, key: ucp_rkey_h,
        param: *const ucp_request_param_t,
    ) -> ucs_status_ptr_t;

    fn ucp_request_check_status(request: *mut c_void) -> ucs_status_t;
    fn ucp_request_cancel(worker: ucp_worker_h, request: *mut c_void);
    fn ucp_request_free(request: *mut c_void);
}
