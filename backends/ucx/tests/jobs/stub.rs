//! A layer between the back end and UCX, which notes what the back end asks for.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use ucx_sys::*;

/// The bytes that have been registered.
pub(crate) static REGISTERED_BYTES: AtomicUsize = AtomicUsize::new(0);
/// The calls of `ucp_worker_fence`.
pub(crate) static FENCES: AtomicUsize = AtomicUsize::new(0);

static REAL: OnceLock<Functions> = OnceLock::new();

/// Loads UCX, with these functions in the place of its own.
pub(crate) fn install() {
    let patch = |functions: &mut Functions| {
        REAL.set(*functions).unwrap();
        functions.ucp_mem_map = map;
        functions.ucp_worker_fence = fence;
    };
    // SAFETY: each replacement only counts, and calls the real function.
    unsafe { load_and_patch(patch) }.unwrap();
}

unsafe extern "C" fn map(
    context: ucp_context_h,
    params: *const ucp_mem_map_params_t,
    region: *mut ucp_mem_h,
) -> ucs_status_t {
    // SAFETY: the real function gets the arguments as they came.
    unsafe {
        REGISTERED_BYTES.fetch_add((*params).length, Relaxed);
        (REAL.wait().ucp_mem_map)(context, params, region)
    }
}

unsafe extern "C" fn fence(worker: ucp_worker_h) -> ucs_status_t {
    FENCES.fetch_add(1, Relaxed);
    // SAFETY: as in `map`.
    unsafe { (REAL.wait().ucp_worker_fence)(worker) }
}
