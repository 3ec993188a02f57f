//! The protocol, as a state machine. It calls no fabric, reads no clock, and has no `unsafe`.
//!
//! Its driver feeds it the program's calls, the records that arrive, the ends of operations and the time. In return it
//! is drained of [`Operation`]s, [`Packet`]s and [`Transfer`]s for the fabric, and of events for the program.
//!
//! Each mechanism is a type that owns its state:
//!
//! | Module | Mechanism |
//! |---|---|
//! | [`page`], [`packets`] | Records share packets, and packets leave |
//! | [`fragments`] | Medium messages span packets |
//! | [`credit`], [`outbound`] | Flow control |
//! | [`rendezvous`], [`transfers`] | Large messages |
//! | [`rpc`] | Requests, deadlines and cancelling |
//! | [`tree`], [`termination`] | Collectives, and the end of a phase |
//! | [`liveness`], [`closing`], [`stall`] | Lost peers, closing, and saying what a port waits for |
//! | [`peer`], [`channel`] | The records of one peer, and of one channel |
//!
//! [`Protocol`] only joins them: [`sending`] for the program's messages, [`phases`] for the trees, and
//! [`receiving`], [`answers`], [`landing`] and [`control`] for what arrives.

mod answers;
mod channel;
mod closing;
mod control;
mod credit;
mod fragments;
mod landing;
mod liveness;
mod outbound;
mod packets;
mod page;
mod peer;
mod phases;
mod receiving;
mod rendezvous;
mod rpc;
mod sending;
mod stall;
mod termination;
mod transfers;
mod tree;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

pub(crate) use packets::Packet;
pub(crate) use peer::ChannelIndex;
pub(crate) use stall::Caller;
pub(crate) use transfers::Transfer;
pub use tree::parent;

use crate::backend::{Capabilities, Fault, Lane, Pull, RemoteKey};
use crate::buffer::Staging;
use crate::waker::Notifier;
use crate::wire::{Control, Route};
use crate::{Address, Buffer, Channel, Config, Counters, Error, Event, Failure, Shared};
use channel::ChannelState;
use outbound::{ChannelName, Outbound};

/// What a payload that lands is for.
#[derive(Clone, Copy)]
pub(crate) enum Target {
    /// The request in this slot.
    Answer(usize),
    /// The landing with this key.
    Landing(usize),
    /// Whichever landing the tag of the message names.
    Pooled,
}

/// What the fabric must do before the packets that were queued with it leave.
pub(crate) enum Operation {
    /// [`Protocol::handle_landed`] follows.
    Receive { peer: Option<u32>, lane: Lane, tag: u32, buffer: Buffer, target: Target },
    /// [`Protocol::handle_landed`] follows.
    Read { peer: u32, from: RemoteKey, len: usize, buffer: Buffer, target: Target },
    /// [`Protocol::handle_exposed`] follows.
    Expose { key: u32, payload: Shared },
}

pub(crate) struct Protocol {
    /// This port's number, and how many there are.
    me: u32,
    size: u32,
    config: Config,
    /// The longest payloads that travel in one packet, and in packets at all.
    body_bytes: usize,
    eager_bytes: usize,
    /// The time that was last given.
    now: Instant,
    notifier: Arc<Notifier>,

    out: Outbound,
    operations: VecDeque<Operation>,
    channels: Vec<ChannelState>,
    offers: rendezvous::Offers,
    landings: rendezvous::Landings,
    client: rpc::Client,
    server: rpc::Server,
    detector: liveness::FailureDetector,
    closing: closing::Closing,
    stall: stall::StallClock,
    staging: Staging,

    /// The results of collectives and phases, until they have left for this port's children.
    results: Vec<(ChannelIndex, Event)>,
    steps: Vec<tree::Step>,
    /// The pongs that `connect` waits for, and the channel that it was called on.
    greetings: usize,
    greeting_channel: ChannelIndex,
    /// The position of [`Channel::REMOTE`], once it is in use.
    remote_channel: Option<ChannelIndex>,
    /// The accesses to remote memory that the fabric is carrying out.
    accesses: usize,
    counters: Counters,
}

/// A record that the state of this port does not allow.
#[cold]
fn out_of_turn(peer: u32) -> Fault {
    Fault { peer: Some(peer), cause: "it sent a message that the protocol does not allow".into() }
}

#[cold]
pub(crate) fn fault(error: Error) -> Fault {
    error.to_string().into()
}

impl Protocol {
    pub(crate) fn new(
        fabric: &Capabilities,
        config: &Config,
        notifier: Arc<Notifier>,
        now: Instant,
    ) -> Result<Self, Error> {
        let me = fabric.rank * config.ports + fabric.port;
        let size = fabric.ranks * config.ports;
        let is_pooled = fabric.strategy.pools_bulk();
        let pull = if is_pooled { Pull::Never } else { fabric.pull };
        let policy = rendezvous::Policy::new(pull, config.unasked_bytes, size);
        let out = Outbound::new(me, size, fabric, config)?;
        let main = ChannelState::new(
            ChannelName { index: 0, id: Channel::MAIN.0 },
            me,
            size,
            config,
            is_pooled,
        )?;
        let mut protocol = Self {
            me,
            size,
            config: config.clone(),
            body_bytes: out.packets.pages.body_bytes().min(fabric.eager_bytes),
            eager_bytes: fabric.eager_bytes,
            now,
            out,
            operations: VecDeque::new(),
            offers: rendezvous::Offers::new(policy),
            landings: rendezvous::Landings::new(policy, notifier.clone()),
            notifier,
            client: rpc::Client::default(),
            server: rpc::Server::default(),
            detector: liveness::FailureDetector::new(
                me,
                main.waves.neighbours().collect(),
                config.peer_timeout,
                now,
            ),
            channels: vec![main],
            closing: closing::Closing::default(),
            stall: stall::StallClock::default(),
            staging: Staging::default(),
            results: Vec::new(),
            steps: Vec::new(),
            greetings: 0,
            greeting_channel: 0,
            remote_channel: None,
            accesses: 0,
            counters: Counters::default(),
        };
        protocol.handle_nudge()?;
        Ok(protocol)
    }

    pub(crate) fn config(&self) -> &Config {
        &self.config
    }

    pub(crate) fn eager_bytes(&self) -> usize {
        self.eager_bytes
    }

    #[inline(always)]
    pub(crate) fn address(&self, peer: u32) -> Address {
        match self.config.ports {
            1 => peer.into(),
            ports => Address { rank: peer / ports, port: peer % ports },
        }
    }

    pub(crate) fn counters(&self) -> Counters {
        Counters {
            first_contacts: self
                .out
                .peers
                .iter()
                .filter(|(_, peer)| peer.packets.was_sent_to)
                .count() as u64,
            peak_request_buffers: self.channels[0].requests.pool.peak(),
            peak_delivery_buffers: self.channels[0].deliveries.pool.peak(),
            ..self.counters
        }
    }

    /// The position of a channel, which is set up on first use.
    #[inline(always)]
    pub(crate) fn channel_index(&mut self, id: u32) -> Result<ChannelIndex, Error> {
        if id == Channel::MAIN.0 {
            return Ok(0);
        }
        match self.channels.iter().position(|channel| channel.name.id == id) {
            Some(index) => Ok(index),
            None => self.open_channel(id),
        }
    }

    #[cold]
    fn open_channel(&mut self, id: u32) -> Result<ChannelIndex, Error> {
        let index = self.channels.len();
        if index == Channel::MAX {
            return Err(Error::Usage(format!("a job can use {} channels at most", Channel::MAX)));
        }
        let senders = Channel(id).most_senders(self.size);
        let state = ChannelState::new(
            ChannelName { index, id },
            self.me,
            self.size,
            &if Channel(id).is_of_pattern() {
                self.config.for_patterns()
            } else {
                self.config.clone()
            },
            false,
        )?;
        self.channels.push(state);
        if id == Channel::REMOTE.0 {
            self.remote_channel = Some(index);
        }
        self.out.terms.push(credit::Terms::new(
            self.config.unasked_bytes,
            senders,
            self.eager_bytes,
        ));
        Ok(index)
    }

    #[inline]
    pub(crate) fn channel_at(&self, index: ChannelIndex) -> Channel {
        Channel(self.channels[index].name.id)
    }

    /// Whether there is an operation, a packet or a transfer to poll.
    #[inline(always)]
    pub(crate) fn has_output(&self) -> bool {
        self.out.packets.has_ready()
            || !self.operations.is_empty()
            || self.offers.transfers.has_ready()
    }

    #[inline(always)]
    pub(crate) fn poll_operation(&mut self) -> Option<Operation> {
        self.operations.pop_front()
    }

    /// `handle_packet_sent` follows, or else at once `handle_packet_refused`.
    #[inline(always)]
    pub(crate) fn poll_packet(&mut self) -> Option<Packet> {
        self.out.packets.poll(&mut self.out.peers)
    }

    /// `handle_transfer_sent` follows.
    #[inline(always)]
    pub(crate) fn poll_transfer(&mut self) -> Option<Transfer> {
        self.offers.transfers.poll()
    }

    /// Whether batches are open, or packets have been refused.
    #[inline(always)]
    pub(crate) fn has_waiting_packets(&self) -> bool {
        self.out.packets.has_waiting()
    }

    /// Lets those leave.
    pub(crate) fn retry_packets(&mut self) {
        self.out.packets.retry(&mut self.out.peers);
    }

    #[inline(always)]
    pub(crate) fn handle_packet_sent(&mut self, packet: Packet) {
        let holds_result = packet.page.holds_result;
        let was_full = !self.out.has_room();
        self.out.packets.handle_sent(&mut self.out.peers.get(packet.peer).packets, packet);
        if holds_result {
            self.release_results();
        }
        if was_full {
            self.note_room();
        }
    }

    pub(crate) fn handle_packet_refused(&mut self, packet: Packet) {
        self.out.packets.handle_refused(&mut self.out.peers.get(packet.peer).packets, packet);
    }

    pub(crate) fn handle_transfer_sent(&mut self, transfer: Transfer) -> Result<(), Fault> {
        match self.offers.handle_sent(&mut self.out, transfer) {
            Some(outgoing) => self.end_offer(outgoing),
            None => Ok(()),
        }
    }

    pub(crate) fn handle_exposed(&mut self, key: u32, remote: RemoteKey) {
        self.offers.announce(&mut self.out, key, Route::Read(remote));
    }

    /// Whether a packet or a payload is queued or in flight.
    pub(crate) fn is_sending(&self) -> bool {
        self.out.packets.is_busy() || self.offers.transfers.is_busy()
    }

    /// Whether the fabric may need polling to move what is on its way, in either direction.
    pub(crate) fn is_moving(&self) -> bool {
        self.is_sending()
            || !self.offers.is_empty()
            || !self.landings.is_empty()
            || self.accesses > 0
    }

    /// The fabric has started an access to the memory of `peer`, whose life is watched until that ends.
    pub(crate) fn handle_access_started(&mut self, peer: u32) {
        self.accesses += 1;
        self.out.peers.get(peer).due += 1;
    }

    pub(crate) fn handle_access_ended(&mut self, peer: u32) {
        self.accesses -= 1;
        self.out.peers.get(peer).due -= 1;
    }

    /// The channel of remote memory, if it has an event for the driver.
    #[inline(always)]
    pub(crate) fn remote_channel_with_event(&self) -> Option<ChannelIndex> {
        self.remote_channel.filter(|&channel| self.has_event(channel))
    }

    /// Whether what arrives on this channel is turned down, since the program has closed the port.
    fn is_turning_down(&self, channel: ChannelIndex) -> bool {
        self.closing.has_begun && self.remote_channel != Some(channel)
    }

    /// When `handle_time` next has something to do, beside the tick.
    #[inline(always)]
    pub(crate) fn next_timer(&self) -> Option<Instant> {
        self.channels
            .iter()
            .filter_map(|channel| channel.phase.next_wave())
            .chain(self.client.next_timer)
            .min()
    }

    pub(crate) fn next_tick(&self) -> Instant {
        self.detector.next_tick
    }

    /// Does what has fallen due, but for the tick.
    pub(crate) fn handle_time(&mut self, now: Instant) -> Result<(), Fault> {
        self.now = now;
        for id in self.client.expire(now) {
            let asked = self.client.in_slot(rpc::slot(id.0 as u32));
            if asked.is_given_up() {
                self.out.tell(asked.peer, &Control::Cancel { id: id.0 as u32 });
            } else {
                self.give_up(id, Failure::Deadline, now);
            }
        }
        for channel in 0..self.channels.len() {
            self.channels[channel].phase.handle_time(now);
            self.join_wave(channel, false)?;
        }
        Ok(())
    }

    /// Looks after peers and memory. All that has arrived must have been handled. Returns the report of a stall, once.
    pub(crate) fn handle_tick(
        &mut self,
        now: Instant,
        caller: Caller,
        unattributed_error: Option<String>,
    ) -> Result<Option<String>, Fault> {
        self.detector.tick(&mut self.out, now).inspect_err(|_| self.closing.is_doomed = true)?;
        if let Some(cause) = unattributed_error {
            self.detector.handle_unattributed_error(&mut self.out, cause);
        }
        for index in 0..self.out.peers.known.len() {
            let peer = self.out.peers.known[index];
            if let Some(landed) = self.out.peers.get(peer).ahead.repayment() {
                self.out.tell(peer, &landed);
            }
        }
        self.staging.trim();
        for channel in &mut self.channels {
            channel.requests.oversize.trim();
            channel.deliveries.oversize.trim();
        }
        let is_stalled = self.stall.tick(caller, [self.counters.sent, self.counters.received]);
        Ok(if is_stalled { self.stall.report(stall::reasons(self)) } else { None })
    }

    /// What this port waits for, if anything.
    pub(crate) fn explain(&self) -> String {
        format!("at {}: {}", self.address(self.me), stall::describe(stall::reasons(self)))
    }
}
