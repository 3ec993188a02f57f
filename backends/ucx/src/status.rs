//! UCX's status codes.

use std::ffi::CStr;

use ucx_sys::{UCS_ERR_LAST, UCS_OK, ucs_status_ptr_t, ucs_status_string, ucs_status_t};

/// Turns the status of `call` into a result.
#[inline]
pub(crate) fn check(call: &str, status: ucs_status_t) -> Result<(), String> {
    if status == UCS_OK { Ok(()) } else { Err(describe(call, status)) }
}

#[cold]
fn describe(call: &str, status: ucs_status_t) -> String {
    // SAFETY: any status gives a static string.
    let cause = unsafe { CStr::from_ptr(ucs_status_string(status)) }.to_string_lossy();
    let advice = crate::files::advice().map(|advice| format!(". {advice}")).unwrap_or_default();
    format!("{call} failed: {cause}{advice}")
}

/// The request that a non-blocking call returned, or `None` if the call has already finished.
#[inline]
pub(crate) fn request(
    call: &str,
    result: ucs_status_ptr_t,
) -> Result<Option<ucs_status_ptr_t>, String> {
    match result.addr() as isize {
        status if (UCS_ERR_LAST as isize..=0).contains(&status) => {
            check(call, status as _).map(|()| None)
        }
        _ => Ok(Some(result)),
    }
}

/// Calls a UCX function, and checks its status.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        crate::status::check(stringify!($function), ucx_sys::$function($($argument),*))
    };
}

pub(crate) use call;
