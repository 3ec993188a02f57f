//! libfabric's return codes.

use std::ffi::{CStr, c_char, c_int};

/// A C string as text. Null is empty.
///
/// # Safety
/// `text` is null or a valid C string.
pub(crate) unsafe fn text(text: *const c_char) -> String {
    if text.is_null() {
        return String::new();
    }
    // SAFETY: the caller's duty.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into()
}

/// What a positive error number means.
#[cold]
pub(crate) fn describe(number: c_int) -> String {
    // SAFETY: any number gives a static string.
    unsafe { text(ofi_sys::fi_strerror(number)) }
}

/// Turns the return code of `call` into a result.
#[inline]
pub(crate) fn check(call: &str, code: isize) -> Result<(), String> {
    if code >= 0 { Ok(()) } else { Err(format!("{call} failed: {}", describe(-code as c_int))) }
}

/// Calls a libfabric function, and checks its return code.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        crate::status::check(stringify!($function), ofi_sys::$function($($argument),*) as isize)
    };
}

/// Calls a libfabric function whose last arguments are its result and a context, and returns the object that it has made.
/// What a failed call leaves in place of its result may dangle, so that is never returned.
macro_rules! make {
    ($function:ident($($argument:expr),* $(,)?)) => {{
        let mut made = std::ptr::null_mut();
        crate::status::call!($function($($argument),*, &mut made, std::ptr::null_mut())).map(|()| made)
    }};
}

pub(crate) use {call, make};
