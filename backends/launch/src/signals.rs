//! Taking back the signals that fabric libraries take over.
//!
//! UCX, and the PSM libraries that libfabric links, install handlers as they are loaded. Rust then installs none of its
//! own, so a stack overflow is a bare crash, and PSM turns Ctrl-C into a backtrace file. libfabric's shm installs more
//! when it opens an endpoint, and they unlink its segment even if the program means to go on.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::ptr::{null, null_mut};

const TAKEN: [c_int; 7] = [
    libc::SIGINT,
    libc::SIGTERM,
    libc::SIGSEGV,
    libc::SIGBUS,
    libc::SIGILL,
    libc::SIGFPE,
    libc::SIGABRT,
];

fn action_of(signal: c_int) -> libc::sigaction {
    // SAFETY: an action is plain data, and this call only reads the signal's.
    unsafe {
        let mut action = std::mem::zeroed();
        libc::sigaction(signal, null(), &mut action);
        action
    }
}

/// Runs `call`, and then undoes what it has done to the handlers of signals.
pub fn keeping_signal_handlers<T>(call: impl FnOnce() -> T) -> T {
    // One thread must not save the handlers that a library has installed for another.
    static ONE_AT_A_TIME: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let _turn = crate::lock(&ONE_AT_A_TIME);
    let before = TAKEN.map(action_of);
    let result = call();
    for (signal, action) in TAKEN.into_iter().zip(before) {
        // SAFETY: the action was this signal's a moment ago.
        unsafe { libc::sigaction(signal, &action, null_mut()) };
    }
    result
}

/// The loader runs this after the constructors of shared libraries, and before Rust's runtime starts.
#[cfg(target_os = "linux")]
#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = {
    extern "C" fn remove_libraries_handlers() {
        // A user who sets this wants UCX's backtraces.
        let libraries: &[_] = match std::env::var_os("UCX_HANDLE_ERRORS") {
            Some(_) => &["libinfinipath", "libpsm"],
            None => &["libinfinipath", "libpsm", "libucs"],
        };
        for signal in TAKEN {
            // SAFETY: `dladdr` takes any address, and on success gives the name of a file that stays loaded.
            unsafe {
                let mut owner: libc::Dl_info = std::mem::zeroed();
                if libc::dladdr(action_of(signal).sa_sigaction as *const _, &mut owner) == 0 {
                    continue;
                }
                let file = std::ffi::CStr::from_ptr(owner.dli_fname).to_string_lossy();
                if libraries.iter().any(|library| file.contains(library)) {
                    libc::signal(signal, libc::SIG_DFL);
                }
            }
        }
    }
    remove_libraries_handlers
};
