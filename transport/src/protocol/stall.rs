//! Saying what a port waits for.
//!
//! A port is *stalled* when its program has polled for `peer_timeout`, among live peers, with no message and no event.
//! That alone is no fault: a server may be idle, and a rank may wait for another's long computation. So each thing that
//! the port waits for is a *reason*, and only some are worth a warning. Ports that wait behind another in a tree stay
//! silent, so that a job of thousands prints a few lines. The simulation's report of a deadlock gives every reason.

use super::Protocol;
use super::channel::ChannelState;
use super::liveness::TICKS;
use super::rendezvous::ReceivePool;
use super::rpc::Asked;
use super::termination::State;
use super::tree::Tree;
use crate::wire::{Activity, Purpose};
use crate::{Channel, Traffic};

/// Who is driving the port at a tick.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Caller {
    /// The progress thread, while the program does something else.
    #[default]
    Background,
    /// The program, in a poll that has a timeout.
    Polling,
    /// The program, in a call that only a peer can end.
    Blocked,
}

pub(super) struct Reason {
    text: String,
    is_notable: bool,
}

/// How long the port has been still.
#[derive(Default)]
pub(super) struct StallClock {
    caller: Caller,
    traffic: [Traffic; 2],
    still_ticks: u8,
    reported: Option<String>,
}

impl StallClock {
    pub(super) fn note_event(&mut self) {
        self.still_ticks = 0;
    }

    /// Returns whether the port is stalled. A lost peer is found two ticks sooner.
    pub(super) fn tick(&mut self, caller: Caller, traffic: [Traffic; 2]) -> bool {
        let is_still = caller != Caller::Background && traffic == self.traffic;
        self.still_ticks = if is_still { self.still_ticks.saturating_add(1) } else { 0 };
        self.caller = caller;
        self.traffic = traffic;
        self.still_ticks >= TICKS + 2
    }

    /// The warning for these reasons, unless none is notable or this stall has had its warning.
    pub(super) fn report(&mut self, mut reasons: Vec<Reason>) -> Option<String> {
        reasons.retain(|reason| reason.is_notable);
        if reasons.is_empty() || self.reported.is_some() && self.still_ticks > TICKS + 2 {
            return None;
        }
        let text = describe(reasons);
        (self.reported.replace(text.clone()).as_ref() != Some(&text)).then_some(text)
    }

    fn is_blocked(&self) -> bool {
        self.caller == Caller::Blocked && self.still_ticks >= TICKS / 2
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
    let channels = || protocol.channels.iter();
    if !protocol.stall.is_blocked() {
        Activity::Working
    } else if channels().any(|channel| channel.collectives.is_busy()) {
        Activity::Collecting
    } else if channels().any(|channel| channel.phase.is_ending()) {
        Activity::Finishing
    } else if protocol.channels[0].phase.state == State::Ended {
        Activity::WaitingBetweenPhases
    } else {
        Activity::WaitingInOpenPhase
    }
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

    fn add_pool(&mut self, pool: &ReceivePool, field: &str) {
        if let Some(first) =
            pool.waiting.front().filter(|_| pool.is_exhausted(&self.protocol.landings))
        {
            let peer = self.protocol.address(first.peer);
            let buffers = pool.buffers;
            self.add(true, format!(
                "the program holds all {buffers} of its `Config::{field}`, and {peer} waits for one: drop a payload, keep \
                 `Payload::detach` of it instead, or raise the limit"
            ));
        }
    }

    /// `doing` is what a port is at while it waits in this tree.
    fn add_tree(&mut self, tree: &Tree, what: &str, doing: Activity) {
        let protocol = self.protocol;
        if let Some(child) = tree.early_child() {
            // A server's clients may well finish before it does.
            let is_notable = doing == Activity::Collecting && protocol.stall.is_blocked();
            self.add(
                is_notable,
                format!(
                    "{} waits for {what}, which this port has not joined",
                    protocol.address(child)
                ),
            );
        }
        if !tree.is_busy() {
            return;
        }
        if let Some(child) = tree.missing_child() {
            let activity = protocol
                .out
                .peers
                .find(child)
                .map(|peer| peer.silence.activity)
                .unwrap_or_default();
            let instead = match activity {
                Activity::Working => "",
                Activity::Finishing => ", and is ending a phase",
                Activity::Collecting => ", and is in a collective",
                Activity::WaitingInOpenPhase => ", and is waiting for an event",
                Activity::WaitingBetweenPhases => {
                    ", and is waiting for an event without having called `begin`"
                }
            };
            let is_notable = activity != doing
                && (activity != Activity::Working || doing == Activity::Collecting);
            self.add(
                is_notable,
                format!(
                    "it waits for {what}, which {} has not joined{instead}",
                    protocol.address(child)
                ),
            );
        } else if let Some(parent) = tree.parent() {
            self.add(false, format!("it waits for {what}, behind {}", protocol.address(parent)));
        }
    }

    fn add_channel(&mut self, channel: &ChannelState) {
        self.suffix = if channel.name.index == 0 {
            String::new()
        } else {
            format!(" (on {})", Channel(channel.name.id))
        };
        // A pool that events fill is explained by the events.
        if !channel.has_backlog() {
            self.add_pool(&channel.deliveries, "delivery_buffers");
            self.add_pool(&channel.requests, "request_buffers");
        }
        let is_blocked = self.protocol.stall.is_blocked();
        if channel.phase.state == State::Ended && !channel.collectives.is_busy() {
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
                is_blocked,
                format!(
                    "events wait for a poll, {} in all",
                    channel.events.len() + channel.parked.len()
                ),
            );
        }
        self.add_tree(&channel.collectives, "a collective", Activity::Collecting);
        self.add_tree(&channel.waves, "the end of the phase", Activity::Finishing);
        if channel.phase.is_ending() && !channel.waves.is_busy() && channel.phase.awaited == 0 {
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
    let is_ordered = |asked: &&Asked| protocol.channel_at(asked.channel) == Channel::ORDERED;
    if let Some(probe) =
        protocol.client.iter().filter(is_ordered).find(|asked| !asked.is_given_up())
    {
        reasons.add(
            true,
            format!(
                "it waits for {} in a collective, or for its part in an ordered message",
                protocol.address(probe.peer)
            ),
        );
    }
    if let Some(first) = protocol.client.iter().find(|asked| !is_ordered(asked)) {
        let open = protocol.client.len();
        let limit = if open >= protocol.config.max_requests {
            ", which is all of `Config::max_requests`"
        } else {
            ""
        };
        reasons.add(
            true,
            format!(
                "it waits for an answer from {}, with {open} open{limit}",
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
                "its messages wait for {peer} to take those that fill its `Config::unasked_bytes`"
            ),
        );
    }
    reasons.list
}
