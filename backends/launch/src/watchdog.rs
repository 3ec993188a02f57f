//! Ending a process whose call into a fabric library cannot return.
//!
//! A lost peer is an error value wherever a port can notice it. But some libraries trap the survivor. libfabric's shm
//! guards each queue with a spin lock that a dead rank may hold, its rxm can spin on a connection that it has freed,
//! and MPI's calls on windows have no deadline. So a thread watches such calls. When one lasts, the thread asks the
//! kernel about the ranks of this node:
//!
//! | It finds | The process |
//! |---|---|
//! | One that has died | Names it, and exits with status 1 at once |
//! | One that a debugger holds | Goes on waiting |
//! | One that is frozen | Names it, and exits after `peer_timeout` |
//! | None of these | Exits after `peer_timeout`, unless the call may be waiting for a rank that computes |
//!
//! Time is counted in ticks of the thread, which spares a job that was suspended as a whole.

use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::time::Duration;

use fabric_contract::{Config, ProcessState};

use crate::{NodeWatch, Place};

const TICK: Duration = Duration::from_millis(100);
/// No call is suspected before it has lasted this long.
const GRACE: Duration = Duration::from_millis(400);
/// A call among live ranks may rightly wait for the kernel, so it gets this long at least.
const LEAST_LIMIT: Duration = Duration::from_secs(5);

const NO_PEER: u32 = u32::MAX;

/// The calls that a [`Watchdog`] watches.
#[derive(Clone, Copy, Debug)]
pub struct WatchedLibrary {
    /// Such as `libfabric`.
    pub name: &'static str,
    /// Whether a call may last for as long as a healthy peer computes.
    pub waits_for_peers: bool,
}

/// What the port's thread shows the watchdog's.
struct Calls {
    /// Zero between calls, and otherwise one more than the ticks that the call has lasted.
    ticks: AtomicU32,
    /// The peer of the call, if it has one.
    callee: AtomicU32,
    /// The peer that the port has already found to be lost.
    lost: AtomicU32,
    /// Peers may now exit in good order.
    is_closing: AtomicBool,
}

/// Watches one port's calls into its library.
pub struct Watchdog {
    calls: Arc<Calls>,
    /// Dropping this ends the thread.
    _leash: Sender<()>,
}

#[derive(Debug, PartialEq, Eq)]
enum Verdict {
    Wait,
    Warn(String),
    Exit(String),
}

/// Decides what to do about a call that lasts.
struct Judge {
    library: WatchedLibrary,
    place: Place,
    ports: u32,
    timeout: Duration,
    /// Whether the job goes on beside dead and frozen ranks, so that they explain no call.
    outlives_ranks: bool,
    node: NodeWatch,
    /// How long the call has lasted with no debugger to explain it, and with a frozen rank.
    unexplained: Duration,
    frozen: Duration,
}

impl Judge {
    /// Counts one more tick of a call.
    fn tick(&mut self, calls: &Calls, is_new_call: bool) -> Verdict {
        if is_new_call {
            self.unexplained = Duration::ZERO;
            self.frozen = Duration::ZERO;
        }
        self.unexplained += TICK;
        if self.unexplained < GRACE {
            return Verdict::Wait;
        }

        let rank_in = |peer: &AtomicU32| {
            Some(peer.load(Relaxed)).filter(|&peer| peer != NO_PEER).map(|peer| peer / self.ports)
        };
        let lost = rank_in(&calls.lost);
        let mut states = self.states_of_others();
        states.retain(|its| !self.outlives_ranks || its.1 == ProcessState::Debugged);
        let first_that_is = |state| states.iter().find(|its| its.1 == state).map(|its| its.0);
        let stopped = first_that_is(ProcessState::Stopped);
        if let Some(dead) = first_that_is(ProcessState::Ended)
            && !calls.is_closing.load(Relaxed)
        {
            // The dead rank may have ended only because it was stuck behind the frozen one.
            return self.exit(lost.or(stopped).or(Some(dead)), "");
        }
        if lost.is_none() && first_that_is(ProcessState::Debugged).is_some() {
            self.unexplained = GRACE;
            return Verdict::Wait;
        }

        self.frozen = if stopped.is_some() { self.frozen + TICK } else { Duration::ZERO };
        let limit = self.timeout.max(LEAST_LIMIT);
        let only_other = (self.place.ranks == 2).then(|| 1 - self.place.rank);
        let suspect = lost.or(stopped).or(rank_in(&calls.callee)).or(only_other);
        let is_hopeless = lost.is_some() || !self.library.waits_for_peers;
        if self.frozen >= self.timeout || (is_hopeless && self.unexplained >= limit) {
            let duration = format!(" for {:.1?}, past FABRIC_PEER_TIMEOUT", self.unexplained);
            return self.exit(suspect, &duration);
        }
        if self.unexplained >= limit && self.unexplained - TICK < limit {
            return Verdict::Warn(format!(
                "warning: rank {} has been stalled for {limit:.1?}: it waits inside {} for {}\n",
                self.place.rank,
                self.library.name,
                name_of(suspect),
            ));
        }
        Verdict::Wait
    }

    fn states_of_others(&self) -> Vec<(u32, ProcessState)> {
        let mut ranks = self.node.ranks_here();
        if self.place.is_one_node() {
            ranks = (0..self.place.ranks).collect();
        }
        ranks.retain(|&rank| rank != self.place.rank);
        ranks.into_iter().map(|rank| (rank, self.node.state(rank))).collect()
    }

    fn exit(&self, lost: Option<u32>, duration: &str) -> Verdict {
        Verdict::Exit(format!(
            "error: {} is lost: it has kept rank {} inside {}{duration}\n",
            name_of(lost),
            self.place.rank,
            self.library.name,
        ))
    }
}

fn name_of(rank: Option<u32>) -> String {
    rank.map_or("a rank".into(), |rank| format!("rank {rank}"))
}

impl Calls {
    fn new() -> Self {
        Self {
            ticks: 0.into(),
            callee: NO_PEER.into(),
            lost: NO_PEER.into(),
            is_closing: false.into(),
        }
    }
}

impl Watchdog {
    /// Starts the thread.
    pub fn start(
        library: WatchedLibrary,
        place: Place,
        config: &Config,
        node: NodeWatch,
    ) -> Result<Self, String> {
        let mut judge = Judge {
            library,
            place,
            ports: config.ports,
            timeout: config.peer_timeout,
            outlives_ranks: config.outlives_ranks,
            node,
            unexplained: Duration::ZERO,
            frozen: Duration::ZERO,
        };
        let reports_stalls = config.report_stalls;
        let calls = Arc::new(Calls::new());
        let watched = calls.clone();
        let (leash, dropped) = channel();
        let watch = move || {
            while dropped.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout) {
                let count = |ticks: u32| (ticks > 0).then_some(ticks.saturating_add(1));
                let Ok(ticks) = watched.ticks.fetch_update(Relaxed, Relaxed, count) else {
                    continue;
                };
                match judge.tick(&watched, ticks == 1) {
                    Verdict::Warn(text) if reports_stalls => {
                        _ = std::io::stderr().write_all(text.as_bytes());
                    }
                    Verdict::Exit(text) => {
                        _ = std::io::stderr().write_all(text.as_bytes());
                        crate::exit_now(1)
                    }
                    _ => {}
                }
            }
        };
        let started = crate::spawn_settled("fabric-watchdog", watch);
        started.map_err(|error| format!("cannot start a thread: {error}"))?;
        Ok(Self { calls, _leash: leash })
    }

    /// Makes a call into the library.
    #[inline]
    pub fn watch<T>(&self, call: impl FnOnce() -> T) -> T {
        self.watch_send(NO_PEER, call)
    }

    /// Makes a call that concerns one peer.
    #[inline]
    pub fn watch_send<T>(&self, peer: u32, call: impl FnOnce() -> T) -> T {
        self.calls.callee.store(peer, Relaxed);
        self.calls.ticks.store(1, Relaxed);
        let result = call();
        self.calls.ticks.store(0, Relaxed);
        result
    }

    /// The port has found that this peer is lost.
    pub fn note_lost(&self, peer: u32) {
        self.calls.lost.store(peer, Relaxed);
    }

    /// Every port is closing, so a peer that exits is no longer a reason to.
    pub fn note_closing(&self) {
        self.calls.is_closing.store(true, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use nix::sys::signal::Signal;

    use super::*;
    use crate::process::tests::Sleeper;

    /// The first verdict on a call that never returns, and how long the call had lasted. `peer` is rank 1 of 3.
    fn verdict(peer: &Sleeper, waits_for_peers: bool) -> (Verdict, Duration) {
        let mut judge = Judge {
            library: WatchedLibrary { name: "MPI", waits_for_peers },
            place: Place { ranks: 3, ranks_on_node: 2, ..Place::ALONE },
            ports: 1,
            timeout: Duration::from_secs(10),
            outlives_ranks: false,
            node: NodeWatch::of_ranks([(1, peer.process)]),
            unexplained: Duration::ZERO,
            frozen: Duration::ZERO,
        };
        let calls = Calls::new();
        let verdicts = (1..1000).map(|tick| (judge.tick(&calls, tick == 1), TICK * tick));
        verdicts.into_iter().find(|(verdict, _)| *verdict != Verdict::Wait).unwrap()
    }

    #[test]
    fn a_call_that_may_wait_for_a_peer_that_computes_only_warns() {
        let peer = Sleeper::start();
        assert!(matches!(verdict(&peer, true).0, Verdict::Warn(_)));
        let (Verdict::Exit(text), lasted) = verdict(&peer, false) else { panic!("no exit") };
        assert!(text.contains("a rank is lost") && text.contains("FABRIC_PEER_TIMEOUT"), "{text}");
        assert_eq!(lasted, Duration::from_secs(10));
    }

    #[test]
    fn a_frozen_peer_is_named_after_the_timeout_and_a_dead_one_at_once() {
        let peer = Sleeper::start();
        peer.bring_to(Signal::SIGSTOP, ProcessState::Stopped);
        let (Verdict::Exit(text), lasted) = verdict(&peer, false) else { panic!("no exit") };
        assert!(text.contains("rank 1 is lost") && lasted >= Duration::from_secs(10), "{text}");

        peer.bring_to(Signal::SIGKILL, ProcessState::Ended);
        let (Verdict::Exit(text), lasted) = verdict(&peer, true) else { panic!("no exit") };
        assert!(text.contains("rank 1 is lost") && lasted == GRACE, "{text}");
    }
}
