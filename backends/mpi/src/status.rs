//! MPI's return codes.

use std::ffi::c_int;

use mpi::ffi;

/// Turns the return code of `call` into a result.
#[inline(always)]
pub(crate) fn check(call: &str, code: c_int) -> Result<(), String> {
    if code == 0 { Ok(()) } else { Err(describe(call, code)) }
}

#[cold]
fn describe(call: &str, code: c_int) -> String {
    let mut text = [0u8; ffi::MPI_MAX_ERROR_STRING as usize];
    let mut len = 0;
    // SAFETY: the buffer has the size that the standard asks for.
    unsafe { ffi::MPI_Error_string(code, text.as_mut_ptr().cast(), &mut len) };
    format!("{call} failed: {}", String::from_utf8_lossy(&text[..len as usize]))
}

/// Calls an MPI function, and checks its return code.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        crate::status::check(stringify!($function), mpi::ffi::$function($($argument),*))
    };
}

pub(crate) use call;
