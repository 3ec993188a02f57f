//! SIGINT, SIGTERM, SIGUSR1 and SIGALRM, with which Flux ends a job, as a request to stop.
//!
//! They are blocked and waited for rather than handled, since fabric libraries install handlers of their
//! own that end the process.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use fabric_cli::output;
use nix::sys::signal::{SigSet, Signal};

/// A rank that cannot stop in step within this long, such as one that is stuck in a write, just exits.
const GRACE: Duration = Duration::from_secs(10);

fn stopping() -> SigSet {
    [Signal::SIGINT, Signal::SIGTERM, Signal::SIGUSR1, Signal::SIGALRM].into_iter().collect()
}

/// Keeps the signals pending. Threads and ranks that start later inherit that.
pub(crate) fn hold() {
    // A file that passes `ulimit -f` is then an error with a name, like one that fills the disk.
    _ = (stopping() | Signal::SIGXFSZ).thread_block();
}

/// Lets the signals end the process again.
pub(crate) fn release() {
    _ = stopping().thread_unblock();
}

/// The flag that a signal sets, from the first call on.
pub(crate) fn interrupt() -> Arc<AtomicBool> {
    static INTERRUPT: OnceLock<Arc<AtomicBool>> = OnceLock::new();
    let listen = || {
        let Ok(signal) = stopping().wait() else { return };
        INTERRUPT.wait().store(true, Ordering::Relaxed);
        std::thread::sleep(GRACE);
        output::message(&format!(
            "stopped by {signal}. To go on, run the same command with --resume"
        ));
        fabric_backends::exit_now(crate::exit::STOPPED.into());
    };
    let start = || {
        if fabric_backends::raw::spawn_settled("signals", listen).is_err() {
            // With no thread to wait for them, the signals must at least end the process.
            release();
        }
        Arc::default()
    };
    INTERRUPT.get_or_init(start).clone()
}
