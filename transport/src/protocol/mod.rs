//! The protocol, as a state machine. It calls no fabric, reads no clock, and has no `unsafe`.
//!
//! Its driver feeds it the program's calls, the records that arrive, the ends of operations and the time. In return it
//! is drained of [`Command`]s, [`Packet`]s and [`Transfer`]s for the fabric, and of events for the program.
//!
//! Each mechanism is a type that owns its state:
//!
//! | Module | Mechanism |
//! |---|---|
//! | [`wire`], [`page`], [`packets`], [`injector`] | Records share packets, and packets leave |
//! | [`fragments`] | Medium messages span packets |
//! | [`credit`], [`outbound`] | Flow control |
//! | [`rendezvous`], [`transfers`] | Large messages |
//! | [`rpc`] | Requests, deadlines and cancelling |
//! | [`tree`], [`termination`] | The end of a phase |
//! | [`liveness`], [`closing`] | Lost peers, and closing |
//! | [`losses`], [`agreement`] | Who is left, in a job that outlives its ranks |
//! | [`ledger`] | The counts that show that no record is in flight |
//! | [`deadlock`], [`stall`] | Saying what a job that does not move waits for |
//! | [`peer`], [`channel`] | The records of one peer, and of one channel |
//!
//! [`Protocol`] only joins them: [`sending`], [`offering`], [`borrowed`] and [`responding`] for the program's messages, [`phases`] for the waves, [`watch`] for the ticks,
//! [`matched`] for the matcher, [`outliving`] for a loss, and
//! [`receiving`], [`answers`], [`landing`] and [`control`] for what arrives.

mod agreement;
mod answers;
mod borrowed;
mod channel;
mod claims;
mod closing;
mod control;
mod credit;
mod deadlock;
mod fragments;
mod injector;
mod landing;
mod ledger;
mod liveness;
mod losses;
mod matched;
mod offering;
mod outbound;
mod outliving;
mod packets;
mod page;
#[cfg(test)]
mod pair;
mod peer;
mod phases;
mod receiving;
mod rendezvous;
mod responding;
mod rpc;
mod sending;
mod stall;
mod termination;
mod transfers;
mod tree;
mod watch;
pub(crate) mod wire;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

pub(crate) use claims::ClaimedAnswer;
pub(crate) use deadlock::Waiting;
pub(crate) use injector::{AnyInjector, Injection, Injector};
pub(crate) use liveness::tick_period;
pub(crate) use losses::Losses;
pub(crate) use matched::{Label, MATCHED, MatcherInput, VectorFetch, Watermark};
pub(crate) use outliving::{Agreed, News};
pub(crate) use packets::Packet;
pub(crate) use peer::ChannelIndex;
pub(crate) use phases::StepError;
pub(crate) use rendezvous::{Fetch, IncomingOffer, Source};
pub use rpc::CLIENT_TICKET;
pub(crate) use sending::check_size;
pub(crate) use transfers::{Transfer, TransferData};
pub(crate) use watch::{Caller, Program};

use crate::buffer::Staging;
use crate::message::channel::mailbox_width;
use crate::waker::Notifier;
use crate::{Address, Buffer, Channel, Config, Counters, Error, Failure, Shared};
use channel::ChannelState;
use fabric_contract::{Capabilities, Fault, Lane, Pull, RemoteKey};
use outbound::{ChannelName, Outbound};
use wire::{Control, Route};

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
pub(crate) enum Command {
    /// [`Protocol::handle_landed`] follows.
    Receive { peer: Option<u32>, lane: Lane, tag: u32, buffer: Buffer, target: Target },
    /// [`Protocol::handle_landed`] follows.
    Read { peer: u32, from: RemoteKey, len: usize, buffer: Buffer, target: Target },
    /// The fabric has nothing to do, and [`Protocol::handle_payload`] follows at once.
    Mapped { key: usize, payload: Shared },
    /// [`Protocol::handle_filled`] follows.
    Fill(VectorFetch),
    /// [`Protocol::handle_exposed`] follows.
    Expose { peer: u32, key: u32, payload: Shared },
    /// The peer is lost. Every packet, transfer and access for it ends as usual, now and from now on, with no effect.
    SetAside { peer: u32 },
}

pub(crate) struct Protocol {
    /// This port's number, and how many there are.
    me: u32,
    size: u32,
    pub(crate) mailbox_width: usize,
    config: Config,
    /// The longest payloads that travel in one packet, and in packets at all.
    body_bytes: usize,
    eager_bytes: usize,
    /// The same for a matched message that has credit at once.
    burst_bytes: usize,
    near_ranks: Vec<u32>,
    /// The time that was last given.
    now: Instant,
    notifier: Arc<Notifier>,
    /// That of the last responder, for the next. It saves two atomic operations a request.
    spare_notifier: Option<Arc<Notifier>>,
    out: Outbound,
    operations: VecDeque<Command>,
    channels: Vec<ChannelState>,
    offers: rendezvous::Offers,
    landings: rendezvous::Landings,
    client: rpc::OpenRequests,
    server: rpc::ServedRequests,
    /// The requests of clients whose responders have been dropped.
    pub(crate) dropped_client_tickets: Vec<u64>,
    detector: liveness::FailureDetector,
    closing: closing::Closing,
    stall: stall::StallClock,
    staging: Staging,

    tree: tree::Tree,
    deadlock: deadlock::DeadlockDetector,
    /// The channels whose phases have ended, until that has left for this port's children.
    ended_phases: Vec<ChannelIndex>,
    matcher_inputs: VecDeque<MatcherInput>,
    claimed_answers: VecDeque<ClaimedAnswer>,
    /// The requests in all channels' backlogs.
    backlogged: usize,
    /// Each port that has asked whether a debugger holds another, and that other.
    inquiries: Vec<(u32, u32)>,
    losses: Losses,
    agreement: agreement::Agreement,
    revocation: outliving::Revocation,
    news: VecDeque<News>,
    /// The latest that the port's mailboxes have had.
    pub(crate) mailbox_generation: u32,
    /// The ticks at which the program was not in the same wait as at the one before.
    moves: u64,
    /// The ticks since memory was last given back.
    untrimmed_ticks: u32,
    verdict: Option<Error>,
    /// The pongs that `connect` waits for, and the channel that it was called on.
    greetings: usize,
    greeting_channel: ChannelIndex,
    /// The channels whose events the port's services take, and not the program.
    service_channels: Vec<ChannelIndex>,
    /// The accesses to remote memory that have not taken effect, and those among them that the fabric is carrying out.
    accesses: usize,
    native_accesses: usize,
    counters: Counters,
    /// The messages of collectives, in both directions.
    collective_traffic: crate::Traffic,
}

/// A record that the state of this port does not allow.
#[cold]
pub(crate) fn out_of_turn(peer: u32) -> Fault {
    Fault { peer: Some(peer), cause: "it sent a message that the protocol does not allow".into() }
}

#[cold]
fn out_of_tags() -> Fault {
    "so many transfers with lost ranks have been set aside that no tags are left".to_owned().into()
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
        let tree = tree::Tree::new(me, size);
        let mut protocol = Self {
            me,
            size,
            mailbox_width: mailbox_width(size as usize, fabric.nodes.as_deref()),
            config: config.clone(),
            body_bytes: out.packets.pages.body_bytes().min(fabric.eager_bytes),
            eager_bytes: fabric.eager_bytes,
            burst_bytes: fabric.burst_bytes.max(fabric.eager_bytes),
            near_ranks: fabric.near_ranks.clone(),
            now,
            out,
            operations: VecDeque::new(),
            offers: rendezvous::Offers::new(policy),
            landings: rendezvous::Landings::new(policy, notifier.clone()),
            notifier,
            spare_notifier: None,
            client: rpc::OpenRequests::default(),
            server: rpc::ServedRequests::default(),
            dropped_client_tickets: Vec::new(),
            detector: liveness::FailureDetector::new(me, &tree, fabric, config, now),
            channels: Vec::new(),
            closing: closing::Closing::default(),
            stall: stall::StallClock::default(),
            staging: Staging::default(),
            tree,
            deadlock: deadlock::DeadlockDetector::default(),
            ended_phases: Vec::new(),
            matcher_inputs: VecDeque::new(),
            claimed_answers: VecDeque::new(),
            backlogged: 0,
            inquiries: Vec::new(),
            losses: Losses::new(config.ports),
            agreement: Default::default(),
            revocation: Default::default(),
            news: VecDeque::new(),
            mailbox_generation: 0,
            moves: 0,
            untrimmed_ticks: 0,
            verdict: None,
            greetings: 0,
            greeting_channel: 0,
            service_channels: Vec::new(),
            accesses: 0,
            native_accesses: 0,
            counters: Counters::default(),
            collective_traffic: crate::Traffic::default(),
        };
        protocol.open_channel(Channel::MAIN, is_pooled)?;
        protocol.open_channel(Channel::MATCHED, false)?;
        protocol.handle_nudge()?;
        Ok(protocol)
    }

    pub(crate) fn config(&self) -> &Config {
        &self.config
    }

    pub(crate) fn body_bytes(&self) -> usize {
        self.body_bytes
    }

    pub(crate) fn burst_bytes(&self) -> usize {
        self.burst_bytes
    }

    pub(crate) fn eager_bytes(&self) -> usize {
        self.eager_bytes
    }

    #[inline]
    pub(crate) fn address(&self, peer: u32) -> Address {
        Address::of_peer(peer, self.config.ports)
    }

    pub(crate) fn own_address(&self) -> Address {
        self.address(self.me)
    }

    pub(crate) fn number_of(&self, address: Address) -> u32 {
        address.rank * self.config.ports + address.port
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
    #[inline]
    pub(crate) fn channel_index(&mut self, id: u32) -> Result<ChannelIndex, Error> {
        if id == Channel::MAIN.0 {
            return Ok(0);
        }
        match self.channels.iter().position(|channel| channel.name.id == id) {
            Some(index) => Ok(index),
            None => self.open_channel(Channel(id), false),
        }
    }

    #[cold]
    fn open_channel(
        &mut self,
        channel: Channel,
        posts_deliveries: bool,
    ) -> Result<ChannelIndex, Error> {
        let index = self.channels.len();
        // The answers of lookups have channels beyond those that programs count.
        if index == Channel::MAX + Channel::MAILBOXES {
            return Err(Error::Usage(format!("a job can use {} channels at most", Channel::MAX)));
        }
        let config =
            if channel.is_of_pattern() { self.config.for_patterns() } else { self.config.clone() };
        self.channels.push(ChannelState::new(
            ChannelName { index, id: channel.0 },
            &config,
            posts_deliveries,
        )?);
        self.service_channels.extend(channel.is_of_pattern().then_some(index));
        let senders = channel.most_senders(self.size, self.mailbox_width as u32);
        self.out.terms.push(credit::Terms::new(
            self.config.unasked_bytes,
            senders,
            self.eager_bytes,
            if index == MATCHED { self.burst_bytes } else { 0 },
        ));
        Ok(index)
    }

    #[inline]
    pub(crate) fn channel_at(&self, index: ChannelIndex) -> Channel {
        Channel(self.channels[index].name.id)
    }

    /// Whether there is an operation, a packet or a transfer to poll.
    #[inline]
    pub(crate) fn has_output(&self) -> bool {
        self.out.packets.has_ready()
            || !self.operations.is_empty()
            || self.offers.transfers.has_ready()
    }

    #[inline]
    pub(crate) fn poll_command(&mut self) -> Option<Command> {
        self.operations.pop_front()
    }

    /// `handle_packet_sent` follows, or else at once `handle_packet_refused`.
    #[inline]
    pub(crate) fn poll_packet(&mut self) -> Option<Packet> {
        self.out.packets.poll(&mut self.out.peers)
    }

    /// The same, if a message has been written directly into a packet, and no command has to come before it.
    #[inline(always)]
    pub(crate) fn poll_direct_packet(&mut self) -> Option<Packet> {
        if self.operations.is_empty() { self.out.packets.poll_direct() } else { None }
    }

    /// `handle_transfer_sent` follows.
    #[inline]
    pub(crate) fn poll_transfer(&mut self) -> Option<Transfer> {
        self.offers.transfers.poll()
    }

    /// Whether batches are open, or packets have been refused.
    #[inline]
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

    #[inline]
    pub(crate) fn is_sending_packets(&self) -> bool {
        self.out.packets.is_busy()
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
            || self.native_accesses > 0
    }

    /// The fabric has started an access to the memory of `peer`, whose life is watched until that ends.
    pub(crate) fn handle_native_access_started(&mut self, peer: u32) {
        self.native_accesses += 1;
        self.out.peers.get(peer).due += 1;
    }

    pub(crate) fn handle_native_access_ended(&mut self, peer: u32) {
        self.native_accesses -= 1;
        self.out.peers.get(peer).due -= 1;
    }

    /// Whether anything waits for the port's services.
    #[inline]
    pub(crate) fn has_work_for_services(&self) -> bool {
        !self.matcher_inputs.is_empty()
            || !self.claimed_answers.is_empty()
            || !self.news.is_empty()
            || self.service_channels.iter().any(|&channel| self.has_event(channel))
    }

    pub(crate) fn service_channels(&self) -> &[ChannelIndex] {
        &self.service_channels
    }

    /// Whether what arrives on this channel is turned down, since the program has closed the port.
    fn is_turning_down(&self, channel: ChannelIndex) -> bool {
        self.closing.has_begun
            && ![Channel::REMOTE, Channel::MATCHED].contains(&self.channel_at(channel))
    }

    /// When `handle_time` next has something to do, beside the tick.
    #[inline]
    pub(crate) fn next_timer(&self) -> Option<Instant> {
        self.channels
            .iter()
            .filter_map(|channel| channel.phase.next_wave())
            .chain(self.client.next_timer)
            .min()
    }

    pub(crate) fn next_tick(&self) -> Instant {
        self.detector.next_tick()
    }

    /// Does what has fallen due, but for the tick.
    pub(crate) fn handle_time(&mut self, now: Instant) -> Result<(), Fault> {
        self.now = now;
        for id in self.client.expire(now) {
            let asked = self.client.in_slot(rpc::slot(id.0 as u32));
            if asked.is_given_up() {
                self.out.tell(
                    asked.peer,
                    &Control::Cancel { id: id.0 as u32, is_orphaned: asked.is_orphaned },
                );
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
}
