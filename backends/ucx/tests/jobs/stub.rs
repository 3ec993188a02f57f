//! A layer between the back end and UCX, which notes what the back end asks for.
//!
//! These functions take the place of UCX's, and find the real ones in the next library.

use std::ffi::{CStr, c_void};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use ucx_sys::*;

/// The bytes that have been registered.
pub(crate) static REGISTERED_BYTES: AtomicUsize = AtomicUsize::new(0);
/// The calls of `ucp_worker_fence`.
pub(crate) static FENCES: AtomicUsize = AtomicUsize::new(0);

fn real(name: &CStr) -> *mut c_void {
    // SAFETY: the name is a C string.
    unsafe { libc::dlsym(libc::RTLD_NEXT, name.as_ptr()) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_mem_map(
    context: ucp_context_h,
    params: *const ucp_mem_map_params_t,
    region: *mut ucp_mem_h,
) -> ucs_status_t {
    // SAFETY: the real function has this signature, and gets the arguments as they came.
    unsafe {
        REGISTERED_BYTES.fetch_add((*params).length, Relaxed);
        let map: unsafe extern "C" fn(ucp_context_h, *const _, *mut ucp_mem_h) -> ucs_status_t =
            std::mem::transmute(real(c"ucp_mem_map"));
        map(context, params, region)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_worker_fence(worker: ucp_worker_h) -> ucs_status_t {
    FENCES.fetch_add(1, Relaxed);
    // SAFETY: the real function has this signature, and gets the argument as it came.
    unsafe {
        let fence: unsafe extern "C" fn(ucp_worker_h) -> ucs_status_t =
            std::mem::transmute(real(c"ucp_worker_fence"));
        fence(worker)
    }
}
