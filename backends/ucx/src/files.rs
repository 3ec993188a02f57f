//! Running out of open files.
//!
//! Over TCP a rank needs sockets only for the peers that it meets, so no limit can be refused at the start. But UCX
//! does not survive a socket that it cannot open or accept: it logs the cause, and soon aborts on an assertion. No call
//! need return in between. So a hook in its log names the limit, and ends the process first.
//!
//! Other calls that lack a file fail in good order, and [`advice`] names the limit in their errors.

use std::ffi::{CStr, c_char, c_uint};
use std::io::Write;
use std::sync::Once;

use ucx_sys::{UCS_LOG_FUNC_RC_CONTINUE, ucs_log_component_config, ucs_log_push_handler, va_list};

/// A call that has failed has closed up to so many files again.
const SPARE_FILES: usize = 4;

/// Sets the hook, once for the process.
pub(crate) fn watch_log() {
    static WATCHING: Once = Once::new();
    // SAFETY: the handler has UCX's signature, and lasts as long as the process.
    WATCHING.call_once(|| unsafe { ucs_log_push_handler(read_message) });
}

unsafe extern "C" fn read_message(
    _: *const c_char,
    _: c_uint,
    _: *const c_char,
    _: c_uint,
    _: *const ucs_log_component_config,
    format: *const c_char,
    _: va_list,
) -> c_uint {
    // SAFETY: UCX gives a C string.
    let format = unsafe { CStr::from_ptr(format) };
    if format.to_str().is_ok_and(|format| format.contains("(ulimit -n)")) {
        let advice = fabric_launch::open_files_advice();
        let text = format!("error: UCX cannot open a socket. {advice}\n");
        _ = std::io::stderr().write_all(text.as_bytes());
        fabric_launch::exit_now(1)
    }
    UCS_LOG_FUNC_RC_CONTINUE
}

/// What to add to the message of a failure, if this process is out of files or nearly so.
pub(crate) fn advice() -> Option<String> {
    let opened: Result<Vec<_>, _> = (0..SPARE_FILES).map(|_| std::fs::File::open("/")).collect();
    let is_out = opened.is_err_and(|error| error.raw_os_error() == Some(libc::EMFILE));
    is_out.then(fabric_launch::open_files_advice)
}
