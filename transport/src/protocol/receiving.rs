//! What arrives, on its way to the program.
//!
//! There is one path. A message is *admitted* when the program polls for it: it is then counted, and earns its credit
//! and its acknowledgement. That happens straight from its packet if its channel is being polled, and otherwise from
//! where it was parked. A large message is admitted when its payload has landed.

use super::channel::{MOST_RECORDED_BYTES, ParkedBody, Queued};
use super::credit::cost;
use super::ledger::Book;
use super::matched::Label;
use super::rpc::{Answer, slot};
use super::wire::{Control, Envelope, Fragment, Head, Header, Purpose};
use super::{ChannelIndex, Protocol, fault, out_of_turn};
use crate::waker::NUDGED;
use crate::{Address, Buffer, Event, Payload, RequestId, Responder};
use fabric_contract::Fault;

/// The event of a message, but for its payload. It is small enough to stay in registers, where an event is not.
pub(crate) struct Admitted {
    pub(super) from: Address,
    pub(super) tag: u64,
    pub(super) role: AdmittedAs,
}

pub(super) enum AdmittedAs {
    Delivery,
    Request(Responder),
    Response(RequestId),
}

impl Admitted {
    #[inline]
    pub(crate) fn with(self, payload: Payload) -> Event {
        let Self { from, tag, role } = self;
        match role {
            AdmittedAs::Delivery => Event::Delivery { from, tag, payload },
            AdmittedAs::Request(responder) => Event::Request { from, tag, payload, responder },
            AdmittedAs::Response(id) => Event::Response { from, id, tag, result: Ok(payload) },
        }
    }
}

impl Protocol {
    /// A packet has arrived. Its records follow, unless it is bare. Returns `false` if they are a lost peer's, and must not.
    #[inline]
    pub(crate) fn handle_header(&mut self, header: Header, is_bare: bool) -> bool {
        let peer = self.out.peers.get(header.sender);
        peer.silence.was_heard = true;
        if peer.packets.is_lost {
            return false;
        }
        self.out.packets.handle_arrival(&mut peer.packets, header, is_bare);
        true
    }

    /// Handles any record. A whole message is parked.
    pub(crate) fn handle_record(
        &mut self,
        peer: u32,
        head: Head,
        body: &[u8],
        polling: Option<ChannelIndex>,
    ) -> Result<(), Fault> {
        match head {
            // An earlier record of its packet has said so.
            _ if self.losses.has(peer) => Ok(()),
            Head::Message(envelope) => self.park_message(peer, envelope, body),
            Head::Fragment(envelope, fragment) => {
                let payload = self.reassemble(peer, &envelope, fragment, body)?;
                payload.map_or(Ok(()), |payload| {
                    self.handle_reassembled(peer, envelope, payload, polling)
                })
            }
            Head::Control => self.handle_control(peer, body),
        }
    }

    /// Handles a whole message that no poll waits for.
    #[inline(never)]
    pub(crate) fn park_message(
        &mut self,
        peer: u32,
        envelope: Envelope,
        body: &[u8],
    ) -> Result<(), Fault> {
        self.handle_message(peer, envelope, body, None).map(drop)
    }

    /// Returns the payload of the message, if this fragment completes it.
    pub(crate) fn reassemble(
        &mut self,
        peer: u32,
        envelope: &Envelope,
        fragment: Fragment,
        body: &[u8],
    ) -> Result<Option<Buffer>, Fault> {
        let memory = || {
            if let Purpose::Response { id } = envelope.purpose
                && let Answer::CopyInto(buffer) =
                    std::mem::replace(&mut self.client.find(peer, id)?.answer, Answer::Anywhere)
            {
                return Ok(buffer);
            }
            if fragment.len as usize > self.burst_bytes {
                return Err(out_of_turn(peer));
            }
            self.staging.take(fragment.len as usize).map_err(fault)
        };
        self.out.peers.get(peer).reassembly.handle_fragment(peer, fragment, body, memory)
    }

    /// Handles a message whose fragments have all come.
    #[inline(never)]
    pub(crate) fn handle_reassembled(
        &mut self,
        peer: u32,
        envelope: Envelope,
        payload: Buffer,
        polling: Option<ChannelIndex>,
    ) -> Result<(), Fault> {
        if let Purpose::Response { id } = envelope.purpose {
            self.out.ledger.note_received(peer, Book::Records);
            self.trace("received", peer, &envelope);
            self.client.find(peer, id)?;
            return self.end_request(slot(id), Ok(payload.into()));
        }
        if let Some(label) = Label::of(&envelope) {
            self.out.ledger.note_received(peer, Book::Records);
            self.trace("received", peer, &envelope);
            self.handle_matched(peer, label, payload.into());
            return Ok(());
        }
        if let Some((admitted, channel)) =
            self.handle_message(peer, envelope, &payload, polling)?.zip(polling)
        {
            self.channels[channel].queue(admitted.with(payload.into()));
        }
        Ok(())
    }

    /// If the program can have the message now, on the channel that it is `polling`, the caller makes its event. That
    /// channel must have no backlog.
    #[inline(always)]
    pub(crate) fn handle_message(
        &mut self,
        peer: u32,
        envelope: Envelope,
        body: &[u8],
        polling: Option<ChannelIndex>,
    ) -> Result<Option<Admitted>, Fault> {
        self.out.ledger.note_received(peer, Book::Records);
        self.trace("received", peer, &envelope);
        if let Purpose::Response { id } = envelope.purpose {
            return self.handle_response(peer, id, body, polling);
        }
        if let Some(label) = Label::of(&envelope) {
            let payload = self.copy_body(body)?;
            self.handle_matched(peer, label, payload);
            return Ok(None);
        }
        let channel = self.channel_index(envelope.channel).map_err(fault)?;
        if envelope.is_odd == self.channels[channel].phase.is_odd && polling == Some(channel) {
            return Ok(Some(self.admit_small(channel, peer, &envelope, body.len())));
        }
        self.park(channel, peer, envelope, body).map(|()| None)
    }

    #[inline(never)]
    fn park(
        &mut self,
        channel: ChannelIndex,
        peer: u32,
        envelope: Envelope,
        body: &[u8],
    ) -> Result<(), Fault> {
        let body = if body.len() > MOST_RECORDED_BYTES {
            ParkedBody::Payload(self.copy_body(body)?)
        } else {
            ParkedBody::Bytes(body)
        };
        let state = &mut self.channels[channel];
        let is_early = envelope.is_odd != state.phase.is_odd;
        let queue = if is_early { &mut state.early } else { &mut state.parked };
        queue.push(peer, &Head::Message(envelope), body);
        Ok(())
    }

    /// Admits the usual delivery, which is for this channel and phase, and makes the port send nothing. For any other message
    /// it does nothing, and returns `false`. The channel must have no backlog.
    #[inline(always)]
    pub(crate) fn admit_usual(
        &mut self,
        channel: ChannelIndex,
        peer: u32,
        envelope: &Envelope,
        len: usize,
    ) -> bool {
        let state = &self.channels[channel];
        let is_usual = envelope.purpose == (Purpose::Delivery { is_acknowledged: false })
            && envelope.channel == state.name.id
            && envelope.is_odd == state.phase.is_odd
            && !self.closing.has_begun
            && self.out.consume_quietly(peer, channel, cost(len));
        if is_usual {
            self.out.ledger.note_received(peer, Book::Records);
            self.trace("received", peer, envelope);
            self.admit(channel, peer, envelope, len);
        }
        is_usual
    }

    /// A copy of a record's body that outlives its packet.
    #[inline]
    pub(crate) fn copy_body(&mut self, body: &[u8]) -> Result<Payload, Fault> {
        self.staging.payload(body).map_err(fault)
    }

    /// The same for several pieces, end to end.
    pub(crate) fn join(&mut self, pieces: &[&[u8]]) -> Result<Payload, Fault> {
        self.staging.join(pieces).map_err(fault)
    }

    #[inline(always)]
    fn admit_small(
        &mut self,
        channel: ChannelIndex,
        peer: u32,
        envelope: &Envelope,
        len: usize,
    ) -> Admitted {
        self.out.consume(
            peer,
            self.channels[channel].name,
            cost(len),
            matches!(envelope.purpose, Purpose::Request { .. }),
        );
        if envelope.purpose == (Purpose::Delivery { is_acknowledged: true }) {
            self.acknowledge(channel, peer, envelope.tag);
        }
        self.admit(channel, peer, envelope, len)
    }

    /// Counts a request or a delivery as received.
    #[inline(always)]
    pub(super) fn admit(
        &mut self,
        channel: ChannelIndex,
        peer: u32,
        envelope: &Envelope,
        len: usize,
    ) -> Admitted {
        self.channels[channel].phase.received += 1;
        self.out.ledger.note_received(peer, Book::Phase(channel));
        self.counters.received.bytes += len as u64;
        if self.closing.has_begun {
            self.note_dropped(channel, peer, envelope);
        }
        let role = if let Purpose::Request { id, capacity } = envelope.purpose {
            self.counters.received.requests += 1;
            let ticket = self.server.open(peer, channel, id, capacity);
            AdmittedAs::Request(self.responder(ticket))
        } else {
            self.counters.received.deliveries += 1;
            AdmittedAs::Delivery
        };
        Admitted { from: self.address(peer), tag: envelope.tag, role }
    }

    #[inline(always)]
    pub(crate) fn responder(&mut self, ticket: u64) -> Responder {
        let notifier = self.spare_notifier.take().unwrap_or_else(|| self.notifier.clone());
        Responder { ticket, notifier: Some(notifier) }
    }

    /// Keeps a responder that is being used from reporting its drop.
    #[inline]
    pub(crate) fn disarm(&mut self, responder: &mut Responder) {
        self.spare_notifier = responder.notifier.take();
    }

    /// What a closing port takes, its program never sees.
    pub(super) fn acknowledge(&mut self, channel: ChannelIndex, peer: u32, tag: u64) {
        let channel = self.channels[channel].name.id;
        self.out
            .tell(peer, &Control::Acknowledge { channel, tag, was_seen: !self.closing.has_begun });
    }

    #[inline]
    pub(crate) fn has_event(&self, channel: ChannelIndex) -> bool {
        self.channels[channel].has_backlog() || self.channels[channel].may_have_room
    }

    pub(crate) fn has_any_event(&self) -> bool {
        (0..self.channels.len()).any(|channel| self.has_event(channel))
    }

    /// The next event that has waited for the program.
    pub(crate) fn poll_event(&mut self, channel: ChannelIndex) -> Result<Option<Event>, Fault> {
        if self.channels[channel].may_have_room && self.channels[channel].events.is_empty() {
            self.give_turn(channel);
        }
        if let Some(Queued { event, acknowledge_to, has_landed }) =
            self.channels[channel].events.pop_front()
        {
            self.stall.note_event();
            if has_landed {
                self.note_seen(channel, &event);
            }
            if let (Some(peer), Event::Delivery { tag, .. }) = (acknowledge_to, &event) {
                self.acknowledge(channel, peer, *tag);
            }
            return Ok(Some(event));
        }
        let Some((peer, Head::Message(envelope), body)) = self.channels[channel].parked.pop()
        else {
            return Ok(None);
        };
        let payload = match body {
            ParkedBody::Bytes(bytes) => self.staging.payload(bytes).map_err(fault)?,
            ParkedBody::Payload(payload) => payload,
        };
        Ok(Some(self.admit_small(channel, peer, &envelope, payload.len()).with(payload)))
    }

    /// The program has had a payload that landed, so the next may.
    fn note_seen(&mut self, channel: ChannelIndex, event: &Event) {
        let pool = self.channels[channel].pool(matches!(event, Event::Request { .. }));
        pool.unseen -= 1;
        if !pool.waiting.is_empty() {
            self.notifier.signal(NUDGED);
        }
    }

    /// The same, but for requests, deliveries, and the end of their phase.
    pub(crate) fn poll_event_past_messages(&mut self, channel: ChannelIndex) -> Option<Event> {
        if self.channels[channel].may_have_room {
            self.give_turn(channel);
        }
        let events = &mut self.channels[channel].events;
        let position = events.iter().position(|queued| {
            !matches!(
                queued.event,
                Event::Request { .. } | Event::Delivery { .. } | Event::Finished
            )
        });
        events.remove(position?).map(|queued| queued.event)
    }

    /// Adds an event that a service has made.
    pub(crate) fn queue_event(&mut self, channel: ChannelIndex, event: Event) {
        self.channels[channel].queue(event);
    }

    /// Puts an event back, as the next of its channel.
    pub(crate) fn return_event(&mut self, channel: ChannelIndex, event: Event) {
        self.channels[channel].events.push_front(event.into());
    }

    /// Lets in what faster ports have sent in the phase that has just begun.
    pub(super) fn admit_early(&mut self, channel: ChannelIndex) -> Result<(), Fault> {
        let mut early = std::mem::take(&mut self.channels[channel].early);
        while let Some((peer, head, body)) = early.pop() {
            let control = match body {
                ParkedBody::Bytes(bytes) if head == Head::Control => Control::decode(bytes),
                _ => None,
            };
            match control {
                Some(_) if self.losses.has(peer) => {}
                Some(Control::ReadyToSend(offer)) => self.take_offer(channel, peer, offer)?,
                _ => self.channels[channel].parked.push(peer, &head, body),
            }
        }
        self.channels[channel].early = early;
        Ok(())
    }
}
