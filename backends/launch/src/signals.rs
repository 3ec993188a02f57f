//! Taking back the signals that fabric libraries take over.
//!
//! UCX installs handlers as it is loaded, which hide Rust's message for a stack overflow. libfabric's shm installs some when
//! it opens an endpoint, and they unlink its segment even if the program means to go on.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::ptr::{null, null_mut};

const TAKEN: [c_int; 8] = [
    libc::SIGHUP,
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

/// The same for the loading of a library, which may bring UCX with it. A user who sets `UCX_HANDLE_ERRORS` wants its backtraces.
pub fn loading_library<T>(load: impl FnOnce() -> T) -> T {
    match std::env::var_os("UCX_HANDLE_ERRORS") {
        Some(_) => load(),
        None => keeping_signal_handlers(load),
    }
}

/// Hydra sends SIGUSR1 to the survivors of a dead rank. That would end those whose programs do not handle it.
pub fn ignore_hydras_word_of_a_death() {
    if action_of(libc::SIGUSR1).sa_sigaction == libc::SIG_DFL {
        // SAFETY: a signal can always be ignored.
        unsafe { libc::signal(libc::SIGUSR1, libc::SIG_IGN) };
    }
}

/// Gives back each signal whose handler lies in a file with one of these words in its name.
pub fn remove_signal_handlers_of(libraries: &[&str]) {
    // `nohup` may have had SIGHUP ignored, which nothing tells any more.
    for signal in TAKEN.into_iter().filter(|&signal| signal != libc::SIGHUP) {
        let owner =
            fabric_load::file_of(std::ptr::without_provenance_mut(action_of(signal).sa_sigaction));
        if libraries.iter().any(|library| owner.to_string_lossy().contains(library)) {
            // SAFETY: the default action is always valid.
            unsafe { libc::signal(signal, libc::SIG_DFL) };
        }
    }
}
