//! Keeping other threads out of a fabric library while the process exits.
//!
//! `exit` runs the libraries' destructors, and stops no thread. A handler that is registered later runs before those.

use std::ffi::c_int;
use std::sync::Once;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

/// How long an exit waits for a call that may be stuck on a lost peer.
const PATIENCE: Duration = Duration::from_millis(200);

static IS_EXITING: AtomicBool = AtomicBool::new(false);
static THREADS_INSIDE: AtomicUsize = AtomicUsize::new(0);

unsafe extern "C" {
    safe fn atexit(handler: extern "C" fn()) -> c_int;
}

extern "C" fn turn_threads_out() {
    IS_EXITING.store(true, Ordering::SeqCst);
    let start = Instant::now();
    while THREADS_INSIDE.load(Ordering::SeqCst) > 0 && start.elapsed() < PATIENCE {
        std::thread::yield_now();
    }
}

/// Runs `work`, unless the process has begun to exit. An exit that begins meanwhile waits for it.
pub fn unless_exiting<R>(work: impl FnOnce() -> R) -> Option<R> {
    static REGISTRATION: Once = Once::new();
    REGISTRATION.call_once(|| _ = atexit(turn_threads_out));
    THREADS_INSIDE.fetch_add(1, Ordering::SeqCst);
    let result = (!IS_EXITING.load(Ordering::SeqCst)).then(work);
    THREADS_INSIDE.fetch_sub(1, Ordering::SeqCst);
    result
}
