//! Ending a process whose call into libfabric cannot return.
//!
//! A lost peer is an error value wherever a port can notice it. But some providers trap the survivor. shm guards each
//! queue with a spin lock that a dead rank may hold, rxm can spin on a connection that it has freed, and psm connects
//! inside the first send. So a thread watches every call, names the likeliest cause, and exits with status 1.

use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicU32, Ordering::Relaxed};
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::time::Duration;

use fabric_launch::Job;
use fabric_transport::Config;

/// A call may last so many ticks. Counting them spares a job that was suspended as a whole.
const TICKS: u8 = 12;
/// The part of `peer_timeout` that a call into shm may last. Its rank must speak before it is taken for the lost one.
const SHM_SHARE: f64 = 0.7;
/// Other providers' calls may rightly wait for a peer or the kernel, so they get `peer_timeout`, and this at least.
const LEAST_LIMIT: Duration = Duration::from_secs(5);

const NO_PEER: u32 = u32::MAX;

/// What the port's thread shows the watchdog's.
struct State {
    /// Zero between calls, and otherwise one more than the ticks that the call has lasted.
    ticks: AtomicU8,
    /// The peer of the call, if it is a send.
    callee: AtomicU32,
    /// The peer that the port has already found to be lost.
    lost: AtomicU32,
}

pub(crate) struct Watchdog {
    state: Arc<State>,
    /// Dropping this ends the thread.
    _leash: Sender<()>,
}

impl Watchdog {
    pub(crate) fn new(job: Job, config: &Config, is_shm: bool) -> Result<Self, String> {
        let ports = config.ports;
        let limit = if is_shm {
            config.peer_timeout.mul_f64(SHM_SHARE)
        } else {
            config.peer_timeout.max(LEAST_LIMIT)
        };
        Self::start(limit / TICKS.into(), move |suspect| {
            let place = job.place;
            let halt_of = |rank| Some((halt(&job.address(rank * ports, ports).ok()?)?, rank));
            let halted = if is_shm { (0..place.ranks).filter_map(halt_of).min() } else { None };
            let only_other = (place.ranks == 2).then(|| 1 - place.rank);
            let lost =
                halted.map(|(_, rank)| rank).or(suspect.map(|peer| peer / ports)).or(only_other);
            let message = format!(
                "error: {} is lost: it has kept rank {} inside libfabric for {limit:.1?}\n",
                lost.map_or("a rank".into(), |rank| format!("rank {rank}")),
                place.rank,
            );
            _ = std::io::stderr().write_all(message.as_bytes());
            fabric_launch::exit_now(1)
        })
    }

    /// `bite` gets the peer that the port suspects.
    fn start(
        tick: Duration,
        bite: impl FnOnce(Option<u32>) + Send + 'static,
    ) -> Result<Self, String> {
        let state =
            Arc::new(State { ticks: 0.into(), callee: NO_PEER.into(), lost: NO_PEER.into() });
        let (leash, dropped) = channel();
        let watched = state.clone();
        let watch = move || {
            while dropped.recv_timeout(tick) == Err(RecvTimeoutError::Timeout) {
                let count = |ticks| (ticks > 0).then_some(ticks + 1);
                if watched
                    .ticks
                    .fetch_update(Relaxed, Relaxed, count)
                    .is_ok_and(|ticks| ticks > TICKS)
                {
                    let suspects = [watched.lost.load(Relaxed), watched.callee.load(Relaxed)];
                    return bite(suspects.into_iter().find(|&peer| peer != NO_PEER));
                }
            }
        };
        let started = std::thread::Builder::new().spawn(watch);
        started.map_err(|error| format!("cannot start a thread: {error}"))?;
        Ok(Self { state, _leash: leash })
    }

    /// Makes a call into the library.
    #[inline(always)]
    pub(crate) fn watch<T>(&self, call: impl FnOnce() -> T) -> T {
        self.watch_send(NO_PEER, call)
    }

    /// Makes a call that concerns one peer.
    #[inline(always)]
    pub(crate) fn watch_send<T>(&self, peer: u32, call: impl FnOnce() -> T) -> T {
        self.state.callee.store(peer, Relaxed);
        self.state.ticks.store(1, Relaxed);
        let result = call();
        self.state.ticks.store(0, Relaxed);
        result
    }

    pub(crate) fn note_lost(&self, peer: u32) {
        self.state.lost.store(peer, Relaxed);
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
        let (bite, bitten) = channel();
        let tick = Duration::from_millis(10);
        let watchdog = Watchdog::start(tick, move |suspect| bite.send(suspect).unwrap()).unwrap();
        watchdog.watch(|| ());
        assert!(bitten.recv_timeout(30 * tick).is_err());
        assert_eq!(
            watchdog.watch_send(7, || bitten.recv_timeout(Duration::from_secs(60))),
            Ok(Some(7))
        );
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
