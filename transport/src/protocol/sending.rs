//! The program's messages, on their way out.
//!
//! A payload of up to `eager_bytes` is copied into packets. A larger one is [offered](super::offering), unless it is an answer that fits
//! a burst. A send that a limit refuses is noted, and `Event::Room` follows: at once when a limit on its peer lifts, and in turn when a
//! limit on the port does.

use std::time::Instant;

use super::ledger::Book;
use super::outbound::Full;
use super::rpc::{Answer, slot};

use super::wire::{Control, Envelope, Purpose};
use super::{ChannelIndex, Command, Injector, Protocol, Target};
use crate::{Delivery, Error, Event, Failure, Payload, Request, RequestId};
use fabric_contract::{Fault, Lane};

#[inline]
pub(crate) fn check_size(what: &str, len: usize, limit_bytes: usize) -> Result<(), Error> {
    #[cold]
    fn too_large(what: &str, len: usize, limit_bytes: usize) -> Error {
        Error::Usage(format!(
            "{what} of {len} bytes is above the limit, `Config::message_bytes` = {limit_bytes} (FABRIC_MESSAGE_BYTES)"
        ))
    }
    if len <= limit_bytes { Ok(()) } else { Err(too_large(what, len, limit_bytes)) }
}

impl Protocol {
    /// Takes the room for a delivery from the port's own memory. Returns `false` if there is none.
    #[inline(always)]
    pub(crate) fn accept_delivery(
        &mut self,
        channel: ChannelIndex,
        peer: u32,
        len: usize,
    ) -> Result<bool, Error> {
        self.accept(channel, peer, len, len > self.eager_bytes)
    }

    /// The same for a delivery of the program's, which may lie in shared memory.
    #[inline(always)]
    pub(crate) fn accept_payload(
        &mut self,
        channel: ChannelIndex,
        peer: u32,
        payload: &Payload,
    ) -> Result<bool, Error> {
        self.accept(channel, peer, payload.len(), self.is_offered(peer, payload))
    }

    #[inline(always)]
    fn accept(
        &mut self,
        channel: ChannelIndex,
        peer: u32,
        len: usize,
        is_offered: bool,
    ) -> Result<bool, Error> {
        self.channels[channel].phase.check_may_send()?;
        check_size("a delivery", len, self.channels[channel].message_bytes)?;
        let room = if is_offered {
            self.accept_offer(channel, peer, len)
        } else {
            self.out.accept(peer, channel, len)
        };
        Ok(room.inspect_err(|&full| self.note_refusal(channel, peer, full)).is_ok())
    }

    /// Returns `false` if there is no room for the request.
    #[inline]
    pub(crate) fn accept_request(
        &mut self,
        channel: ChannelIndex,
        peer: u32,
        len: usize,
    ) -> Result<bool, Error> {
        self.check_request(channel, len)?;
        let is_full = !self.has_slot(channel);
        if is_full {
            self.note_refusal(channel, peer, Full::Port);
        }
        Ok(!is_full)
    }

    #[cold]
    pub(super) fn note_refusal(&mut self, channel: ChannelIndex, peer: u32, full: Full) {
        self.counters.stalls += 1;
        let state = &mut self.channels[channel];
        let flow = self.out.peers.get(peer).flow(channel);
        let was_noted = match full {
            Full::Peer => std::mem::replace(&mut flow.is_refused, true),
            Full::Port => std::mem::replace(&mut flow.is_crowded_out, true),
        };
        state.refusals += usize::from(!was_noted);
        if full == Full::Port {
            state.may_have_room = false;
            state.crowded_out.extend((!was_noted).then_some(peer));
        }
    }

    /// A limit on the whole port may have lifted.
    #[inline]
    pub(super) fn note_room(&mut self) {
        self.channels
            .iter_mut()
            .for_each(|channel| channel.may_have_room = !channel.crowded_out.is_empty());
    }

    /// A limit on this peer may have lifted.
    pub(super) fn note_room_for(&mut self, channel: ChannelIndex, peer: u32) {
        if std::mem::take(&mut self.out.peers.get(peer).flow(channel).is_refused) {
            self.tell_of_room(channel, peer);
        }
    }

    /// Tells of room for the peer that a limit on the port refused first. The next follows unless that takes the room.
    pub(super) fn give_turn(&mut self, channel: ChannelIndex) {
        let state = &mut self.channels[channel];
        let Some(peer) = state.crowded_out.pop_front() else { return };
        state.may_have_room = !state.crowded_out.is_empty();
        self.out.peers.get(peer).flow(channel).is_crowded_out = false;
        self.tell_of_room(channel, peer);
    }

    fn tell_of_room(&mut self, channel: ChannelIndex, peer: u32) {
        let to = self.address(peer);
        self.channels[channel].refusals -= 1;
        self.channels[channel].queue(Event::Room { to });
    }

    /// Counts a request or a delivery that is leaving, and returns its envelope.
    #[inline]
    fn envelope(
        &mut self,
        channel: ChannelIndex,
        peer: u32,
        purpose: Purpose,
        tag: u64,
        len: usize,
    ) -> Envelope {
        self.counters.sent.bytes += len as u64;
        let state = &mut self.channels[channel];
        state.phase.sent += 1;
        self.out.ledger.note_sent(peer, Book::Phase(channel));
        let envelope =
            Envelope { purpose, channel: state.name.id, is_odd: state.phase.is_odd, tag };
        self.trace("sent", peer, &envelope);
        envelope
    }

    /// Accepts and sends the usual delivery, which is short, is not acknowledged and has room. For any other it does
    /// nothing, and returns `false`.
    #[inline(always)]
    pub(crate) fn deliver_usual(
        &mut self,
        channel: ChannelIndex,
        peer: u32,
        delivery: &Delivery,
        fabric: &mut impl Injector,
    ) -> bool {
        let Some(payload) = delivery.payload.inline() else { return false };
        let state = &self.channels[channel];
        let name = state.name;
        let is_usual = !delivery.acknowledged
            && state.phase.may_send()
            && payload.len() <= state.message_bytes
            && self.losses.ranks().is_empty()
            && self.out.has_usual_room(peer, channel, payload.len());
        if is_usual {
            self.counters.sent.deliveries += 1;
            let purpose = Purpose::Delivery { is_acknowledged: false };
            let envelope = self.envelope(channel, peer, purpose, delivery.tag, payload.len());
            self.out.send_message(peer, name, envelope, payload, !delivery.batched, fabric);
        }
        is_usual
    }

    /// Sends a delivery that has been accepted.
    #[inline(always)]
    pub(crate) fn deliver(
        &mut self,
        channel: ChannelIndex,
        peer: u32,
        delivery: &mut Delivery,
        fabric: &mut impl Injector,
    ) -> Result<(), Fault> {
        let len = delivery.payload.len();
        self.counters.sent.deliveries += 1;
        if delivery.acknowledged {
            self.await_acknowledgement(channel, peer, delivery.tag);
        }
        let purpose = Purpose::Delivery { is_acknowledged: delivery.acknowledged };
        if self.is_offered(peer, &delivery.payload) {
            self.channels[channel].phase.awaited += 1;
            let envelope = self.envelope(channel, peer, purpose, delivery.tag, len);
            return self.offer(channel, peer, envelope, delivery.payload.take());
        }
        if len > self.body_bytes {
            let envelope = self.envelope(channel, peer, purpose, delivery.tag, len);
            return self.send_long(channel, peer, envelope, delivery.payload.take());
        }
        let envelope = self.envelope(channel, peer, purpose, delivery.tag, len);
        self.out.send_message(
            peer,
            self.channels[channel].name,
            envelope,
            &delivery.payload,
            !delivery.batched,
            fabric,
        );
        Ok(())
    }

    fn await_acknowledgement(&mut self, channel: ChannelIndex, peer: u32, tag: u64) {
        self.channels[channel].phase.awaited += 1;
        let record = self.out.peers.get(peer);
        record.due += 1;
        record.flow(channel).unacknowledged.extend(self.config.outlives_ranks.then_some(tag));
    }

    /// Sends a request that has been accepted.
    #[inline(always)]
    pub(crate) fn request(
        &mut self,
        channel: ChannelIndex,
        peer: u32,
        request: &mut Request,
        deadline: Option<Instant>,
        fabric: &mut impl Injector,
    ) -> Result<RequestId, Fault> {
        if self.losses.has(peer) {
            return self.refuse_request_to_lost(channel, peer, request.tag);
        }
        let len = request.payload.len();
        let capacity = request.answer.as_ref().map(|buffer| buffer.capacity() as u32);
        let id = match request.answer.take() {
            None => self.client.open(peer, channel, request.tag, Answer::Anywhere, deadline),
            Some(buffer) if buffer.capacity() <= self.eager_bytes => {
                self.client.open(peer, channel, request.tag, Answer::CopyInto(buffer), deadline)
            }
            Some(buffer) => {
                let id = self.client.open(peer, channel, request.tag, Answer::Posted, deadline);
                let slot = slot(id.0 as u32);
                let target = Target::Answer(slot);
                self.operations.push_back(Command::Receive {
                    peer: Some(peer),
                    lane: Lane::Exact,
                    tag: slot as u32,
                    buffer,
                    target,
                });
                id
            }
        };
        let purpose = Purpose::Request { id: id.0 as u32, capacity };
        if len > self.body_bytes {
            let envelope = self.count_request(channel, peer, purpose, request.tag, len);
            return self.send_long(channel, peer, envelope, request.payload.take()).map(|()| id);
        }
        let envelope = self.count_request(channel, peer, purpose, request.tag, len);
        // A receive for the answer is posted before the request leaves.
        let fabric = &mut self.operations.is_empty().then_some(fabric);
        self.out.send_message(
            peer,
            self.channels[channel].name,
            envelope,
            &request.payload,
            true,
            fabric,
        );
        Ok(id)
    }

    #[inline(always)]
    pub(super) fn count_request(
        &mut self,
        channel: ChannelIndex,
        peer: u32,
        purpose: Purpose,
        tag: u64,
        len: usize,
    ) -> Envelope {
        self.counters.sent.requests += 1;
        self.channels[channel].phase.awaited += 1;
        self.out.peers.get(peer).due += 1;
        self.envelope(channel, peer, purpose, tag, len)
    }

    /// Writes a message of up to `eager_bytes` into one packet, or else into fragments.
    #[inline(always)]
    pub(super) fn send_eagerly(
        &mut self,
        channel: ChannelIndex,
        peer: u32,
        envelope: Envelope,
        bytes: &[u8],
        fabric: &mut impl Injector,
    ) {
        let name = self.channels[channel].name;
        if bytes.len() <= self.body_bytes {
            self.out.send_message(peer, name, envelope, bytes, true, fabric);
        } else {
            self.out.send_fragments(peer, Some(name), envelope, &[bytes]);
        }
    }

    /// Whether a message of so many bytes can leave at once in fragments.
    #[inline]
    pub(super) fn fits_burst(&mut self, channel: ChannelIndex, peer: u32, len: usize) -> bool {
        len <= self.burst_bytes && self.out.has_credit(peer, channel, len)
    }

    /// Sends a message that does not fit one packet: in fragments, or else by rendezvous.
    #[inline(never)]
    pub(super) fn send_long(
        &mut self,
        channel: ChannelIndex,
        peer: u32,
        envelope: Envelope,
        payload: Payload,
    ) -> Result<(), Fault> {
        // An answer was asked for. Any other large payload must wait until its receiver has room to keep it.
        let needs_credit = !matches!(envelope.purpose, Purpose::Response { .. });
        let len = payload.len();
        if len <= self.eager_bytes || (!needs_credit && self.fits_burst(channel, peer, len)) {
            self.out.send_fragments(
                peer,
                needs_credit.then_some(self.channels[channel].name),
                envelope,
                &[&payload],
            );
            return Ok(());
        }
        self.offer(channel, peer, envelope, payload)
    }

    /// Fails a request now, and asks its peer to let go of it.
    pub(crate) fn give_up(&mut self, id: RequestId, failure: Failure, now: Instant) {
        let Some(asked) = self.client.give_up(id, now) else { return };
        let super::rpc::Asked { peer, is_orphaned, .. } = *asked;
        let asker = asked.asker();
        self.report(asker, Err(failure));
        self.out.tell(peer, &Control::Cancel { id: id.0 as u32, is_orphaned });
    }

    /// Makes first contact with these peers.
    pub(crate) fn greet(&mut self, channel: ChannelIndex, peers: &[u32]) {
        self.greeting_channel = channel;
        for &peer in peers.iter().filter(|&&peer| !self.losses.has(peer)) {
            self.greetings += 1;
            let record = self.out.peers.get(peer);
            record.due += 1;
            record.greetings += 1;
            self.out.tell(peer, &Control::Ping { is_greeting: true, is_quiet: false });
        }
        if self.greetings == 0 {
            self.channels[channel].queue(Event::Connected);
        }
    }

    /// Whether every message that was accepted has left. `None` means that it is too early to say, and `false` that
    /// the rest may be waiting, by way of some peer, for this port's own program.
    pub(crate) fn flush_verdict(&self) -> Option<bool> {
        if self.out.packets.is_busy() {
            return None;
        }
        let is_holding = self.out.packets.pages.queued_bytes > 0;
        if !is_holding
            && !self.has_backlog()
            && self.offers.is_empty()
            && !self.offers.transfers.is_busy()
        {
            return Some(true);
        }
        let blocks_a_peer = |channel: &super::ChannelState| {
            channel.requests.is_exhausted(&self.landings)
                || channel.deliveries.is_exhausted(&self.landings)
                || channel.early.len() > 0
                || ((is_holding || self.has_backlog()) && channel.parked.len() > 0)
        };
        self.channels.iter().any(blocks_a_peer).then_some(false)
    }

    /// The two ports and the envelope are the same at both ends of a message.
    #[inline(always)]
    pub(super) fn trace(&self, what: &str, peer: u32, envelope: &Envelope) {
        #[cold]
        #[inline(never)]
        fn emit(
            what: &str,
            port: crate::Address,
            peer: crate::Address,
            purpose: Purpose,
            tag: u64,
        ) {
            tracing::trace!(%port, %peer, ?purpose, tag, "{what}");
        }
        if tracing::level_enabled!(tracing::Level::TRACE) {
            emit(what, self.address(self.me), self.address(peer), envelope.purpose, envelope.tag);
        }
    }
}
