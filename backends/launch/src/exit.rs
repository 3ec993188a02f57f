//! What a process owes its launcher when it exits in the middle of a job.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, Once};
use std::time::Duration;

use crate::{Ending, Job, lock};

/// The exit status of a job that is ended because a rank cannot start.
pub(crate) const CANNOT_START: i32 = 2;

/// Hydra drops what a rank has printed, and it has not forwarded yet, when it is told to end the job.
const FORWARDING: Duration = Duration::from_millis(300);

/// The job that this process has joined and not left.
static JOB: Mutex<Option<Job>> = Mutex::new(None);
/// Whether other ranks are waiting in vain to meet this one.
static HAS_FAILED_TO_START: AtomicBool = AtomicBool::new(false);

pub(crate) fn remember(job: &Job) {
    HAS_FAILED_TO_START.store(false, Ordering::Relaxed);
    *lock(&JOB) = Some(job.clone());
}

pub(crate) fn forget() -> Option<Job> {
    lock(&JOB).take()
}

/// Slurm ends no rank when another exits, so the rest would wait until the job's time is up.
pub(crate) fn abort_job_at_exit() {
    extern "C" fn abort_job() {
        if HAS_FAILED_TO_START.load(Ordering::Relaxed)
            && let Some(job) = forget()
            && let Some(mut directory) = job.idle_directory()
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
    if let Some(job) = forget()
        && let Some(mut directory) = job.idle_directory()
    {
        directory.leave(Ending::Failed);
    }
    // SAFETY: this has no preconditions. `exit` would run a library's destructors beside a call that is stuck in it.
    unsafe { libc::_exit(status) }
}
