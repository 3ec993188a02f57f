//! Noticing a lost peer, and never blaming a healthy one.
//!
//! A port watches the peers that it waits for, its neighbours in the tree, and the ranks beside it on its node. So every
//! port is watched by some other. When a watched peer is silent, the port asks the kernel what has become of it:
//!
//! | The peer's process | The peer is lost |
//! |---|---|
//! | Runs, or is held by a debugger | Never |
//! | Has ended | At the next tick, by when its last words have been read |
//! | Is frozen | After `peer_timeout` |
//! | Is on another node | After `peer_timeout` with no answer to a `Ping`. A thread answers for a rank that computes. |
//! | Is on another node, and the fabric allows no such thread | Never. The launcher finds a dead one. |
//!
//! A debugger on another node stops that thread too. So half way to the timeout the port sends an `Inquiry` to ranks that
//! may share the silent peer's node. One whose kernel shows a debugger answers with `Vouch`, and the count starts again.
//!
//! Silence is counted in *ticks* at which this port ran and had read all that had arrived. So a job that was suspended as
//! a whole blames nobody.
//!
//! An error of the fabric that names no peer is most likely a dead peer's doing. It is held while every contact is pinged.

use std::time::{Duration, Instant};

use super::outbound::Outbound;
use super::tree::Tree;
use super::wire::{Activity, Control};
use crate::Config;
use fabric_contract::{Capabilities, Fault, ProcessState};

/// Tells what the kernel knows of a rank.
pub(crate) type Kernel<'a> = &'a mut dyn FnMut(u32) -> ProcessState;

/// The time between ticks, unless `peer_timeout` is short.
const LONGEST_PERIOD: Duration = Duration::from_millis(100);
/// `peer_timeout` has this many ticks at least. A peer that is silent for one such part of it is pinged.
const PARTS: u32 = 16;
const LONGEST_SILENCE_UNPINGED: Duration = Duration::from_secs(2);
/// A tick that comes later than this many periods has followed a suspension, and counts for no more.
const LATEST_TICK: u32 = 4;
/// The kernel is asked about a silent peer at one tick in so many.
const TICKS_A_QUESTION: u32 = 3;
/// In a job of up to this many ranks, an inquiry goes to all.
const FEW_RANKS: u32 = 32;

/// The time between a port's ticks.
pub(crate) fn tick_period(config: &Config) -> Duration {
    LONGEST_PERIOD.min(config.peer_timeout / PARTS)
}

/// What has been heard from one peer.
#[derive(Default)]
pub(super) struct Silence {
    /// Whether anything came since the last tick.
    pub(super) was_heard: bool,
    /// Whether a call waits for a message of the peer's, until the next tick.
    pub(super) is_wanted: bool,
    is_pinged: bool,
    /// What its last pong said.
    pub(super) activity: Activity,
    /// What the kernel last said.
    state: Option<ProcessState>,
    ticks: u32,
    /// How much of the silence nothing explains.
    unexplained: Duration,
}

#[derive(Debug, PartialEq, Eq)]
enum Diagnosis {
    Alive,
    Inquire,
    Lost(ProcessState),
}

/// What all peers are judged by.
#[derive(Clone, Copy)]
struct Rules {
    timeout: Duration,
    has_heartbeats: bool,
}

impl Silence {
    fn reset(&mut self) {
        self.state = None;
        self.ticks = 0;
        self.unexplained = Duration::ZERO;
    }

    /// Counts one more tick of silence, which has lasted for `elapsed`.
    fn tick(
        &mut self,
        elapsed: Duration,
        rules: Rules,
        ask: impl FnOnce() -> ProcessState,
    ) -> Diagnosis {
        if self.state == Some(ProcessState::Ended) {
            return Diagnosis::Lost(ProcessState::Ended);
        }
        if self.ticks.is_multiple_of(TICKS_A_QUESTION) {
            self.state = Some(ask());
        }
        self.ticks = self.ticks.wrapping_add(1);
        let state = match self.state {
            Some(ProcessState::Stopped) => ProcessState::Stopped,
            Some(ProcessState::Elsewhere) if rules.has_heartbeats => ProcessState::Elsewhere,
            _ => {
                self.unexplained = Duration::ZERO;
                return Diagnosis::Alive;
            }
        };
        let before = self.unexplained;
        self.unexplained += elapsed;
        let has_just_passed = |mark| before < mark && mark <= self.unexplained;
        let is_time_to_inquire =
            has_just_passed(rules.timeout / 2) || has_just_passed(rules.timeout / 4 * 3);
        if self.unexplained >= rules.timeout {
            Diagnosis::Lost(state)
        } else if state == ProcessState::Elsewhere && is_time_to_inquire {
            Diagnosis::Inquire
        } else {
            Diagnosis::Alive
        }
    }

    pub(super) fn handle_pong(&mut self, activity: Activity) {
        self.is_pinged = false;
        self.activity = activity;
    }

    pub(super) fn handle_vouch(&mut self) {
        self.unexplained = Duration::ZERO;
    }
}

/// How ranks lie on nodes, as far as one of them can tell.
#[derive(Clone, Copy)]
struct Layout {
    ranks: u32,
    ranks_on_node: u32,
    ports: u32,
}

impl Layout {
    /// The ranks that are beside `rank` on its node, if the launcher deals ranks out in blocks or in turn.
    fn beside(self, rank: u32) -> Vec<u32> {
        let nodes = self.ranks.div_ceil(self.ranks_on_node.max(1));
        let on_both_sides = |distance| [rank.checked_sub(distance), rank.checked_add(distance)];
        let candidates = [1, nodes].into_iter().flat_map(on_both_sides).flatten();
        let mut ranks: Vec<_> = candidates.filter(|&other| other < self.ranks).collect();
        ranks.sort_unstable();
        ranks.dedup();
        ranks
    }

    /// The ranks to ask about `rank`.
    fn witnesses(self, rank: u32) -> Vec<u32> {
        if self.ranks > FEW_RANKS {
            return self.beside(rank);
        }
        (0..self.ranks).filter(|&other| other != rank).collect()
    }
}

pub(super) struct FailureDetector {
    me: u32,
    rules: Rules,
    layout: Layout,
    period: Duration,
    neighbours: Vec<u32>,
    /// The ranks that may be beside this one on its node. Only the kernel is asked about them, so they cost no contact.
    node_mates: Vec<(u32, Silence)>,
    last_tick: Instant,
    held_error: Option<String>,
}

fn ping(out: &mut Outbound, peer: u32) {
    out.peers.get(peer).silence.is_pinged = true;
    out.tell(peer, &Control::Ping { is_greeting: false, is_quiet: out.is_quiet });
}

impl FailureDetector {
    pub(super) fn new(
        me: u32,
        tree: &Tree,
        fabric: &Capabilities,
        config: &Config,
        now: Instant,
    ) -> Self {
        let layout = Layout {
            ranks: fabric.ranks,
            ranks_on_node: fabric.ranks_on_node,
            ports: config.ports,
        };
        let node_mates =
            if fabric.ranks_on_node > 1 { layout.beside(fabric.rank) } else { Vec::new() };
        Self {
            me,
            rules: Rules { timeout: config.peer_timeout, has_heartbeats: fabric.has_heartbeats },
            layout,
            period: tick_period(config),
            neighbours: tree.neighbours().collect(),
            node_mates: node_mates.into_iter().map(|rank| (rank, Silence::default())).collect(),
            last_tick: now,
            held_error: None,
        }
    }

    /// The job goes on without this rank, and has this tree now.
    pub(super) fn write_off(&mut self, rank: u32, tree: &Tree) {
        self.neighbours = tree.neighbours().collect();
        self.node_mates.retain(|mate| mate.0 != rank);
    }

    pub(super) fn next_tick(&self) -> Instant {
        self.last_tick + self.period
    }

    /// The first port of each rank that is known to run on this node.
    pub(super) fn node_mates(&self) -> impl Iterator<Item = u32> {
        let running =
            self.node_mates.iter().filter(|mate| mate.1.state == Some(ProcessState::Running));
        running.map(|mate| mate.0 * self.layout.ports)
    }

    pub(super) fn handle_unattributed_error(&mut self, out: &mut Outbound, cause: String) {
        // Peers that have closed may hang up.
        if self.held_error.is_none() && !out.is_quiet {
            self.held_error = Some(cause);
            out.peers.known.clone().into_iter().for_each(|peer| ping(out, peer));
        }
    }

    /// Starts a tick, and returns the time that it counts for.
    pub(super) fn begin_tick(&mut self, now: Instant) -> Duration {
        (now - std::mem::replace(&mut self.last_tick, now)).min(LATEST_TICK * self.period)
    }

    pub(super) fn tick(
        &mut self,
        out: &mut Outbound,
        elapsed: Duration,
        kernel: Kernel<'_>,
    ) -> Result<(), Fault> {
        // Once this port is quiet, a peer may exit in good order.
        let is_quiet = out.is_quiet;
        let mut ask = |rank| match kernel(rank) {
            ProcessState::Ended if is_quiet => ProcessState::Stopped,
            state => state,
        };
        self.watch_node_mates(elapsed, &mut ask)?;

        for &neighbour in &self.neighbours {
            out.peers.get(neighbour);
        }
        let ping_after = (self.rules.timeout / PARTS).min(LONGEST_SILENCE_UNPINGED);
        let mut all_have_answered = true;
        for index in 0..out.peers.known.len() {
            let peer = out.peers.known[index];
            let record = out.peers.get(peer);
            if record.packets.is_lost {
                continue;
            }
            let is_suspect = self.held_error.is_some() && record.silence.is_pinged;
            all_have_answered &= !is_suspect;
            let is_wanted = std::mem::take(&mut record.silence.is_wanted);
            let is_watched =
                is_suspect || is_wanted || record.is_awaited() || self.neighbours.contains(&peer);
            let silence = &mut record.silence;
            if std::mem::take(&mut silence.was_heard) || !is_watched || peer == self.me {
                silence.reset();
                continue;
            }
            let rank = peer / self.layout.ports;
            let verdict = silence.tick(elapsed, self.rules, || ask(rank));
            // A send to a process that has ended or stopped can trap its sender.
            let can_answer =
                matches!(silence.state, Some(ProcessState::Running | ProcessState::Elsewhere));
            if can_answer && !silence.is_pinged && self.period * silence.ticks >= ping_after {
                ping(out, peer);
            }
            match verdict {
                Diagnosis::Alive => {}
                Diagnosis::Inquire => self.inquire(out, peer),
                Diagnosis::Lost(state) => return Err(self.loss_of(peer, state, &mut ask)),
            }
        }
        self.held_error.take_if(|_| all_have_answered).map_or(Ok(()), |cause| Err(cause.into()))
    }

    fn watch_node_mates(&mut self, elapsed: Duration, kernel: Kernel<'_>) -> Result<(), Fault> {
        let rules = Rules { has_heartbeats: false, ..self.rules };
        let mut verdicts = self
            .node_mates
            .iter_mut()
            .map(|(rank, silence)| (*rank, silence.tick(elapsed, rules, || kernel(*rank))));
        match verdicts.find(|(_, verdict)| matches!(verdict, Diagnosis::Lost(_))) {
            Some((rank, Diagnosis::Lost(state))) => {
                Err(self.loss_of(rank * self.layout.ports, state, kernel))
            }
            _ => Ok(()),
        }
    }

    fn inquire(&self, out: &mut Outbound, suspect: u32) {
        let ports = self.layout.ports;
        for witness in self.layout.witnesses(suspect / ports) {
            if witness != self.me / ports {
                out.tell(witness * ports, &Control::Inquiry { suspect });
            }
        }
    }

    fn loss_of(&self, peer: u32, state: ProcessState, kernel: Kernel<'_>) -> Fault {
        let timeout = self.rules.timeout;
        let cause = match state {
            // One may have ended for the loss of another, with no chance to say so. Nothing tells which was the first.
            ProcessState::Ended => {
                let others = self
                    .node_mates
                    .iter()
                    .map(|mate| mate.0)
                    .filter(|&rank| rank != peer / self.layout.ports);
                let ended = others.filter(|&rank| kernel(rank) == ProcessState::Ended);
                ended.fold("its process has ended".into(), |cause: String, rank| {
                    format!("{cause}, and rank {rank} is lost likewise")
                })
            }
            ProcessState::Stopped => {
                format!("it has been frozen for {timeout:.1?}, which FABRIC_PEER_TIMEOUT sets")
            }
            _ => format!("it has not answered for {timeout:.1?}, which FABRIC_PEER_TIMEOUT sets"),
        };
        Fault { peer: Some(peer), cause }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The tick at which a silent peer in this state is lost, if it is within a thousand. The timeout is 20 ticks.
    fn lost_at(state: ProcessState, has_heartbeats: bool) -> Option<u32> {
        let rules = Rules { timeout: Duration::from_secs(2), has_heartbeats };
        let mut silence = Silence::default();
        (1..1000)
            .find(|_| matches!(silence.tick(LONGEST_PERIOD, rules, || state), Diagnosis::Lost(_)))
    }

    #[test]
    fn only_a_peer_that_is_dead_frozen_or_cut_off_is_lost() {
        assert_eq!(lost_at(ProcessState::Running, true), None);
        assert_eq!(lost_at(ProcessState::Debugged, true), None);
        assert_eq!(lost_at(ProcessState::Ended, false), Some(2));
        assert_eq!(lost_at(ProcessState::Stopped, false), Some(20));
        assert_eq!(lost_at(ProcessState::Elsewhere, true), Some(20));
        assert_eq!(lost_at(ProcessState::Elsewhere, false), None);
    }

    #[test]
    fn a_peer_that_another_vouches_for_is_not_lost() {
        let rules = Rules { timeout: Duration::from_secs(2), has_heartbeats: true };
        let mut silence = Silence::default();
        for _ in 0..1000 {
            match silence.tick(LONGEST_PERIOD, rules, || ProcessState::Elsewhere) {
                Diagnosis::Inquire => silence.handle_vouch(),
                verdict => assert_eq!(verdict, Diagnosis::Alive),
            }
        }
    }

    #[test]
    fn every_rank_has_a_witness_on_its_node_whether_ranks_are_dealt_in_blocks_or_in_turn() {
        let layout = Layout { ranks: 1024, ranks_on_node: 8, ports: 1 };
        let dealings: [fn(u32) -> u32; 2] = [|rank| rank / 8, |rank| rank % 128];
        for node_of in dealings {
            for rank in 0..layout.ranks {
                assert!(
                    layout.witnesses(rank).into_iter().any(|other| node_of(other) == node_of(rank))
                );
            }
        }
    }
}
