//! What a process owes its launcher when it exits in the middle of a job.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, Once};
use std::time::Duration;

use crate::directory::{Ending, SharedDirectory};
use crate::lock;

/// Hydra drops what a rank has printed, and it has not forwarded yet, when it is told to end the job.
const FORWARDING: Duration = Duration::from_millis(300);

/// The directory of the job that this process has joined and not left.
static JOB: Mutex<Option<SharedDirectory>> = Mutex::new(None);
/// Whether other ranks are waiting in vain for this one.
static HAS_FAILED_TO_START: AtomicBool = AtomicBool::new(false);

pub(crate) fn remember(directory: SharedDirectory) {
    HAS_FAILED_TO_START.store(false, Ordering::Relaxed);
    *lock(&JOB) = Some(directory);
}

pub(crate) fn forget() -> Option<SharedDirectory> {
    lock(&JOB).take()
}

/// Slurm ends no rank when another exits, so the rest would wait until the job's time is up.
pub(crate) fn abort_job_at_exit() {
    extern "C" fn abort_job() {
        if HAS_FAILED_TO_START.load(Ordering::Relaxed)
            && let Some(directory) = forget()
            && let Ok(mut directory) = directory.try_lock()
        {
            std::thread::sleep(FORWARDING);
            directory.abort();
        }
    }
    static REGISTER: Once = Once::new();
    HAS_FAILED_TO_START.store(true, Ordering::Relaxed);
    // SAFETY: the handler is a function of this program, and does not unwind.
    REGISTER.call_once(|| _ = unsafe { libc::atexit(abort_job) });
}

/// Leaves the job and ends the process, from any thread, whatever the other threads are stuck in.
pub fn exit_now(status: i32) -> ! {
    if let Some(directory) = forget()
        && let Ok(mut directory) = directory.try_lock()
    {
        directory.leave(Ending::Failed);
    }
    // SAFETY: this has no preconditions. `exit` would run a library's destructors beside a call that is stuck in it.
    unsafe { libc::_exit(status) }
}
