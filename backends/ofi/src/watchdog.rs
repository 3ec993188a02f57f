//! Ending a process whose call into the shm provider cannot return.
//!
//! That provider guards each endpoint's queue with a spin lock in shared memory. If a rank is frozen or
//! killed while it holds one, the others spin inside libfabric, where a port can notice nothing.

use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::time::Duration;

use fabric_launch::Job;
use fabric_transport::Config;

/// A call may last so many ticks. Counting them spares a job that was suspended as a whole.
const TICKS: u8 = 12;
/// The ticks in `peer_timeout`. The stuck rank must speak before its peers take it for the lost one.
const TICKS_A_TIMEOUT: u32 = 17;

#[derive(Default)]
pub(crate) struct Watchdog {
    /// Zero between calls, and otherwise one more than the ticks that the call has lasted.
    call: Arc<AtomicU8>,
    /// Dropping this ends the thread.
    _leash: Option<Sender<()>>,
}

impl Watchdog {
    pub(crate) fn for_shm(job: Job, config: &Config) -> Result<Self, String> {
        let (ports, tick) = (config.ports, config.peer_timeout / TICKS_A_TIMEOUT);
        Self::start(tick, move || {
            let halt_of = |rank| Some((halt(&job.address(rank * ports, ports).ok()?)?, rank));
            let lost = (0..job.place.ranks).filter_map(halt_of).min().map(|(_, rank)| rank);
            let message = format!(
                "error: {} is lost: it has held a lock of libfabric's shm for {:.1?}\n",
                lost.map_or("a rank".into(), |rank| format!("rank {rank}")),
                tick * TICKS.into()
            );
            _ = std::io::stderr().write_all(message.as_bytes());
            // SAFETY: this has no preconditions. `exit` would run libfabric's handlers beside the stuck call.
            unsafe { libc::_exit(1) }
        })
    }

    fn start(tick: Duration, bite: impl FnOnce() + Send + 'static) -> Result<Self, String> {
        let (call, (leash, dropped)) = (Arc::<AtomicU8>::default(), channel());
        let watched = call.clone();
        let watch = move || {
            while dropped.recv_timeout(tick) == Err(RecvTimeoutError::Timeout) {
                let count = |ticks| (ticks > 0).then_some(ticks + 1);
                if watched.fetch_update(Relaxed, Relaxed, count).is_ok_and(|ticks| ticks > TICKS) {
                    return bite();
                }
            }
        };
        let started = std::thread::Builder::new().spawn(watch);
        started.map_err(|error| format!("cannot start a thread: {error}"))?;
        Ok(Self { call, _leash: Some(leash) })
    }

    /// Makes a call that may take one of the provider's locks.
    #[inline(always)]
    pub(crate) fn watch<T>(&self, call: impl FnOnce() -> T) -> T {
        self.call.store(1, Relaxed);
        let result = call();
        self.call.store(0, Relaxed);
        result
    }
}

/// The likelier cause is first: a rank may have ended only because it was stuck too.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Halt {
    Stopped,
    Ended,
}

/// What has become of the process of an address, `fi_shm://PID:USER:INDEX`, unless it runs.
fn halt(address: &[u8]) -> Option<Halt> {
    let address = String::from_utf8_lossy(address);
    let (pid, _) = address.strip_prefix("fi_shm://")?.split_once(':')?;
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    match status.split_once("State:\t").and_then(|(_, state)| state.chars().next()) {
        Some('T' | 't') => Some(Halt::Stopped),
        Some('Z') | None => Some(Halt::Ended),
        Some(_) => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_that_lasts_is_caught_and_a_pause_between_calls_is_not() {
        let ((bite, bitten), tick) = (channel(), Duration::from_millis(10));
        let watchdog = Watchdog::start(tick, move || bite.send(()).unwrap()).unwrap();
        watchdog.watch(|| ());
        assert!(bitten.recv_timeout(30 * tick).is_err());
        assert!(watchdog.watch(|| bitten.recv_timeout(Duration::from_secs(60))).is_ok());
    }

    #[test]
    fn processes_that_run_are_stopped_or_have_ended_are_told_apart() {
        let of = |pid: u32| halt(format!("fi_shm://{pid}:0:0\0").as_bytes());
        let mut child = std::process::Command::new("sleep").arg("60").spawn().unwrap();
        assert_eq!(of(child.id()), None);
        // SAFETY: these have no preconditions.
        unsafe {
            libc::kill(child.id() as i32, libc::SIGSTOP);
            libc::waitpid(child.id() as i32, std::ptr::null_mut(), libc::WUNTRACED);
        }
        let stopped = of(child.id());
        child.kill().and_then(|()| child.wait()).unwrap();
        assert_eq!([stopped, of(child.id())], [Some(Halt::Stopped), Some(Halt::Ended)]);
    }
}
