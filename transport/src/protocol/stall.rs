//! Saying what a port waits for.
//!
//! A port is *stalled* when its program has waited for `peer_timeout`, among live peers, with no message and no event.
//! That alone is no fault: a server may be idle, and a rank may wait for another's long computation. So each thing that
//! the port waits for is a *reason*, and only some are worth a warning. Ports that wait behind another stay silent, so
//! that a job of thousands prints a few lines. The report of a deadlock gives the reasons too.

use std::time::Duration;

use super::Protocol;
use super::channel::ChannelState;
use super::rendezvous::ReceivePool;
use super::termination::PhaseState;
use super::watch::Caller;
use super::wire::{Activity, Purpose};
use crate::{Channel, Config, Traffic};

/// A stall is reported after this long, if `peer_timeout` is longer still.
const LONGEST_STALL: Duration = Duration::from_secs(600);

/// How long a port waits before it is stalled.
pub(super) fn stall_time(config: &Config) -> Duration {
    config.peer_timeout.min(LONGEST_STALL)
}

pub(super) struct Reason {
    pub(super) text: String,
    pub(super) is_notable: bool,
}

/// How long the port has been still.
#[derive(Default)]
pub(super) struct StallClock {
    /// What the program was doing at the last tick, if it was in a call that only a peer can end.
    blocked_in: Option<Activity>,
    traffic: [Traffic; 3],
    pub(super) still_for: Duration,
    has_reported: bool,
    last_report: Option<String>,
}

impl StallClock {
    pub(super) fn note_event(&mut self) {
        self.still_for = Duration::ZERO;
    }

    /// Returns whether the port is stalled, and has not said so yet.
    pub(super) fn tick(
        &mut self,
        caller: Caller,
        traffic: [Traffic; 3],
        elapsed: Duration,
        limit: Duration,
    ) -> bool {
        let is_still = caller != Caller::Background && traffic == self.traffic;
        self.still_for = if is_still { self.still_for + elapsed } else { Duration::ZERO };
        self.blocked_in = match caller {
            Caller::Blocked { activity, .. } if is_still => Some(activity),
            _ => None,
        };
        self.traffic = traffic;
        // A lost peer is found a little sooner.
        let is_stalled = self.still_for >= limit + limit / 8;
        self.has_reported &= is_stalled;
        is_stalled && !self.has_reported
    }

    /// The warning for these reasons, unless none is notable or the last stall had the same.
    pub(super) fn report(&mut self, mut reasons: Vec<Reason>) -> Option<String> {
        reasons.retain(|reason| reason.is_notable);
        if reasons.is_empty() {
            return None;
        }
        self.has_reported = true;
        let text = describe(reasons);
        (self.last_report.replace(text.clone()).as_ref() != Some(&text)).then_some(text)
    }

    fn is_blocked(&self) -> bool {
        self.blocked_in.is_some()
    }
}

pub(super) fn describe(reasons: Vec<Reason>) -> String {
    if reasons.is_empty() {
        return "it waits for a message, and has none of its own outstanding".into();
    }
    reasons.into_iter().map(|reason| reason.text).collect::<Vec<_>>().join("; ")
}

/// What to tell a peer that pings.
pub(super) fn activity(protocol: &Protocol) -> Activity {
    match protocol.stall.blocked_in {
        None => Activity::Working,
        Some(Activity::WaitingInOpenPhase)
            if protocol.channels.iter().any(|channel| channel.phase.is_ending()) =>
        {
            Activity::Finishing
        }
        Some(Activity::WaitingInOpenPhase)
            if protocol.channels[0].phase.state == PhaseState::Ended =>
        {
            Activity::WaitingBetweenPhases
        }
        Some(activity) => activity,
    }
}

/// What a peer's last pong said.
pub(super) fn activity_of(protocol: &Protocol, peer: u32) -> Activity {
    protocol.out.peers.find(peer).map(|peer| peer.silence.activity).unwrap_or_default()
}

struct Reasons<'a> {
    protocol: &'a Protocol,
    list: Vec<Reason>,
    /// Names the channel in hand, unless it is the main one.
    suffix: String,
}

impl Reasons<'_> {
    fn add(&mut self, is_notable: bool, text: String) {
        self.list.push(Reason { text: format!("{text}{}", self.suffix), is_notable });
    }

    fn add_pool(&mut self, pool: &ReceivePool) {
        if let Some(first) = pool.waiting.front().filter(|_| pool.is_kept(&self.protocol.landings))
        {
            let peer = self.protocol.address(first.peer);
            let limit_bytes = self.protocol.config.kept_bytes;
            let text = format!(
                "the program keeps payloads up to `Config::kept_bytes` = {limit_bytes} (FABRIC_KEPT_BYTES), and {peer} \
                 waits to send another: drop some, keep `Payload::detach` of them instead, or raise the limit"
            );
            self.add(true, text);
        }
    }

    fn add_waves(&mut self, channel: &ChannelState) {
        let protocol = self.protocol;
        let waves = &channel.waves;
        if let Some(child) = waves.early_child() {
            // A server's clients may well finish before it does.
            let child = protocol.address(child);
            self.add(
                false,
                format!("{child} waits for the end of the phase, which this port has not joined"),
            );
        }
        if !waves.is_joined() {
            return;
        }
        if let Some(child) = waves.missing_child(&protocol.tree) {
            let instead = match activity_of(protocol, child) {
                Activity::Working | Activity::Finishing => "",
                Activity::Collecting => ", and is in a collective",
                Activity::Receiving => ", and is waiting for an ordered message",
                Activity::WaitingInOpenPhase => ", and is waiting for an event",
                Activity::WaitingBetweenPhases => {
                    ", and is waiting for an event without having called `begin`"
                }
            };
            let child = protocol.address(child);
            self.add(
                !instead.is_empty(),
                format!("it waits for the end of the phase, which {child} has not joined{instead}"),
            );
        } else if let Some(parent) = protocol.tree.parent() {
            self.add(
                false,
                format!("it waits for the end of the phase, behind {}", protocol.address(parent)),
            );
        }
    }

    fn add_channel(&mut self, channel: &ChannelState) {
        self.suffix = if channel.name.index == 0 {
            String::new()
        } else {
            format!(" (on {})", Channel(channel.name.id))
        };
        self.add_pool(&channel.deliveries);
        self.add_pool(&channel.requests);
        let is_blocked = self.protocol.stall.is_blocked();
        if channel.phase.state == PhaseState::Ended {
            let is_awaited = channel.early.len() > 0 || channel.waves.early_child().is_some();
            if is_awaited || channel.name.index == 0 {
                self.add(
                    is_blocked && is_awaited,
                    "its phase has ended, and nothing arrives until it calls `begin`".into(),
                );
            }
        }
        if channel.has_backlog() {
            self.add(
                is_blocked || channel.phase.is_ending(),
                format!(
                    "events wait for a poll, {} in all",
                    channel.events.len() + channel.parked.len()
                ),
            );
        }
        self.add_waves(channel);
        if channel.phase.is_ending() && !channel.waves.is_joined() && channel.phase.awaited == 0 {
            self.add(
                false,
                "it waits for the end of the phase, whose messages have not all been taken".into(),
            );
        }
    }
}

/// All that the port waits for.
pub(super) fn reasons(protocol: &Protocol) -> Vec<Reason> {
    let mut reasons = Reasons { protocol, list: Vec::new(), suffix: String::new() };
    protocol.channels.iter().for_each(|channel| reasons.add_channel(channel));
    reasons.suffix.clear();
    if let Some(first) = protocol.client.iter().next() {
        let open = protocol.client.len();
        let limit = if open >= protocol.config.max_requests {
            ", which is all of `Config::max_requests` (FABRIC_MAX_REQUESTS)"
        } else {
            ""
        };
        reasons.add(
            true,
            format!(
                "it waits for an answer from {} (open requests: {open}){limit}",
                protocol.address(first.peer)
            ),
        );
    }
    let is_delivery = |purpose| matches!(purpose, Purpose::Delivery { .. });
    if let Some(first) =
        protocol.offers.iter().find(|outgoing| is_delivery(outgoing.offer.envelope.purpose))
    {
        reasons.add(
            true,
            format!("a large delivery waits for a buffer at {}", protocol.address(first.peer)),
        );
    }
    let is_out_of_credit =
        |peer: &super::peer::Peer| peer.flows().any(|flow| flow.send.held_cost > 0);
    if let Some((peer, _)) = protocol.out.peers.iter().find(|(_, peer)| is_out_of_credit(peer)) {
        let peer = protocol.address(peer);
        reasons.add(
            true,
            format!(
                "its messages wait for {peer} to take those that fill its `Config::unasked_bytes` (FABRIC_UNASKED_BYTES)"
            ),
        );
    }
    reasons.list
}
