//! What arrives, on its way to the program.
//!
//! There is one path. A message is *admitted* when the program polls for it: it is then counted, and earns its credit
//! and its acknowledgement. That happens straight from its packet if its channel is being polled, and otherwise from
//! where it was parked. A large message is admitted when its payload has landed.

use super::channel::Queued;
use super::credit::{Lending, cost};
use super::rendezvous::{Incoming, Landings};
use super::rpc::{Answer, Asked, slot};
use super::{ChannelIndex, Protocol, Target, out_of_turn};
use crate::backend::{Fault, Lane};
use crate::waker::NUDGED;
use crate::wire::{Control, Envelope, Fragment, Head, Header, Offer, Purpose, Refusal, Route};
use crate::{Address, Buffer, Error, Event, Failure, Payload, RequestId, Responder};

/// The event of a message, but for its payload. It is small enough to stay in registers, where an event is not.
pub(crate) struct Admitted {
    from: Address,
    tag: u64,
    role: Role,
}

enum Role {
    Delivery,
    Request(Responder),
    Response(RequestId),
}

impl Admitted {
    #[inline(always)]
    pub(crate) fn with(self, payload: Payload) -> Event {
        let Self { from, tag, role } = self;
        match role {
            Role::Delivery => Event::Delivery { from, tag, payload },
            Role::Request(responder) => Event::Request { from, tag, payload, responder },
            Role::Response(id) => Event::Response { from, id, tag, result: Ok(payload) },
        }
    }
}

#[cold]
fn fault(error: Error) -> Fault {
    error.to_string().into()
}

impl Protocol {
    /// A packet has arrived. Its records follow, unless it is bare.
    #[inline(always)]
    pub(crate) fn handle_header(&mut self, header: Header, is_bare: bool) {
        let peer = self.out.peers.get(header.sender);
        peer.silence.was_heard = true;
        self.out.packets.handle_arrival(&mut peer.packets, header, is_bare);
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
            Head::Message(envelope) => self.handle_message(peer, envelope, body, None).map(drop),
            Head::Fragment(envelope, fragment) => {
                self.handle_fragment(peer, envelope, fragment, body, polling)
            }
            Head::Control => self.handle_control(peer, body),
        }
    }

    #[inline(never)]
    fn handle_fragment(
        &mut self,
        peer: u32,
        envelope: Envelope,
        fragment: Fragment,
        body: &[u8],
        polling: Option<ChannelIndex>,
    ) -> Result<(), Fault> {
        let memory = || {
            if let Purpose::Response { id } = envelope.purpose
                && let Answer::CopyInto(buffer) =
                    std::mem::replace(&mut self.client.find(peer, id)?.answer, Answer::Anywhere)
            {
                return Ok(buffer);
            }
            self.staging.take(fragment.len.into()).map_err(fault)
        };
        let Some(payload) =
            self.out.peers.get(peer).reassembly.handle_fragment(peer, fragment, body, memory)?
        else {
            return Ok(());
        };
        if let Purpose::Response { id } = envelope.purpose {
            self.closing.records_received += 1;
            self.trace("received", peer, &envelope);
            self.client.find(peer, id)?;
            return self.end_request(slot(id), Ok(payload.into()));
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
        self.closing.records_received += 1;
        self.trace("received", peer, &envelope);
        if let Purpose::Response { id } = envelope.purpose {
            return self.handle_response(peer, id, body, polling);
        }
        let channel = self.channel_index(envelope.channel).map_err(fault)?;
        let state = &mut self.channels[channel];
        if envelope.is_odd != state.phase.is_odd {
            state.early.push_message(peer, envelope, body);
        } else if polling != Some(channel) {
            state.parked.push_message(peer, envelope, body);
        } else {
            return Ok(Some(self.admit_small(channel, peer, &envelope, body.len())));
        }
        Ok(None)
    }

    /// A copy of a record's body that outlives its packet.
    #[inline(always)]
    pub(crate) fn copy_body(&mut self, body: &[u8]) -> Result<Payload, Fault> {
        self.staging.payload(body).map_err(fault)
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
    fn admit(
        &mut self,
        channel: ChannelIndex,
        peer: u32,
        envelope: &Envelope,
        len: usize,
    ) -> Admitted {
        self.channels[channel].phase.received += 1;
        self.counters.received.bytes += len as u64;
        let role = if let Purpose::Request { id, capacity } = envelope.purpose {
            self.counters.received.requests += 1;
            let ticket = self.server.open(peer, channel, id, capacity);
            Role::Request(Responder { ticket, notifier: Some(self.notifier.clone()) })
        } else {
            self.counters.received.deliveries += 1;
            Role::Delivery
        };
        Admitted { from: self.address(peer), tag: envelope.tag, role }
    }

    /// What a closing port takes, its program never sees.
    fn acknowledge(&mut self, channel: ChannelIndex, peer: u32, tag: u64) {
        let channel = self.channels[channel].name.id;
        self.out
            .tell(peer, &Control::Acknowledge { channel, tag, was_seen: !self.closing.has_begun });
    }

    #[inline(always)]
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
        if let Some(Queued { event, acknowledge_to }) = self.channels[channel].events.pop_front() {
            self.stall.note_event();
            if let (Some(peer), Event::Delivery { tag, .. }) = (acknowledge_to, &event) {
                self.acknowledge(channel, peer, *tag);
            }
            return Ok(Some(event));
        }
        let Some((peer, Head::Message(envelope), body)) = self.channels[channel].parked.pop()
        else {
            return Ok(None);
        };
        let payload = self.staging.payload(body).map_err(fault)?;
        Ok(Some(self.admit_small(channel, peer, &envelope, payload.len()).with(payload)))
    }

    /// Puts an event back, as the next of its channel.
    pub(crate) fn return_event(&mut self, channel: ChannelIndex, event: Event) {
        self.channels[channel].events.push_front(Queued { event, acknowledge_to: None });
    }

    /// Lets in what faster ports have sent in the phase that has just begun.
    pub(super) fn admit_early(&mut self, channel: ChannelIndex) -> Result<(), Fault> {
        let mut early = std::mem::take(&mut self.channels[channel].early);
        while let Some((peer, head, body)) = early.pop() {
            match Control::decode(body).filter(|_| head == Head::Control) {
                Some(Control::ReadyToSend(offer)) => self.take_offer(channel, peer, offer)?,
                _ => self.channels[channel].parked.push(peer, &head, body),
            }
        }
        self.channels[channel].early = early;
        Ok(())
    }

    #[inline(always)]
    fn handle_response(
        &mut self,
        peer: u32,
        id: u32,
        body: &[u8],
        polling: Option<ChannelIndex>,
    ) -> Result<Option<Admitted>, Fault> {
        let asked = self.client.find(peer, id)?;
        if polling != Some(asked.channel)
            || asked.is_given_up()
            || !matches!(asked.answer, Answer::Anywhere)
        {
            return self.queue_response(peer, id, body).map(|()| None);
        }
        let Asked { id: request, channel, tag, .. } = *asked;
        self.client.close(slot(id));
        self.retire(channel, peer, body.len())?;
        Ok(Some(Admitted { from: self.address(peer), tag, role: Role::Response(request) }))
    }

    #[inline(never)]
    fn queue_response(&mut self, peer: u32, id: u32, body: &[u8]) -> Result<(), Fault> {
        let payload =
            match std::mem::replace(&mut self.client.in_slot(slot(id)).answer, Answer::Anywhere) {
                Answer::Anywhere => self.copy_body(body)?,
                Answer::CopyInto(mut buffer) if body.len() <= buffer.capacity() => {
                    buffer.set_len(body.len());
                    buffer.copy_from_slice(body);
                    buffer.into()
                }
                _ => return Err(out_of_turn(peer)),
            };
        self.end_request(slot(id), Ok(payload))
    }

    fn end_request(&mut self, slot: usize, result: Result<Payload, Failure>) -> Result<(), Fault> {
        let asked = self.client.close(slot);
        let len = result.as_ref().map_or(0, |payload| payload.len());
        if !asked.is_given_up() {
            let from = self.address(asked.peer);
            self.channels[asked.channel].queue(Event::Response {
                from,
                id: asked.id,
                tag: asked.tag,
                result,
            });
        }
        self.retire(asked.channel, asked.peer, len)
    }

    /// Books the end of a request.
    #[inline(always)]
    fn retire(&mut self, channel: ChannelIndex, peer: u32, len: usize) -> Result<(), Fault> {
        self.counters.received.responses += 1;
        self.counters.received.bytes += len as u64;
        self.out.peers.get(peer).due -= 1;
        self.channels[channel].phase.awaited -= 1;
        self.note_room();
        self.join_wave(channel, false)
    }

    fn check_sum(&self, peer: u32, payload: &[u8], sum: u32) -> Result<(), Fault> {
        if self.checksum(payload) == sum {
            return Ok(());
        }
        Err(format!("{} bytes from {} have arrived damaged", payload.len(), self.address(peer))
            .into())
    }

    /// Ends a request whose posted receive has completed, and whose `Answered` has come.
    fn end_posted(
        &mut self,
        slot: usize,
        buffer: Buffer,
        refusal: Option<Refusal>,
        sum: u32,
    ) -> Result<(), Fault> {
        let peer = self.client.in_slot(slot).peer;
        self.check_sum(peer, &buffer, sum)?;
        self.end_request(
            slot,
            refusal.map_or_else(|| Ok(buffer.into()), |refusal| Err(refusal.into())),
        )
    }

    fn handle_answered(
        &mut self,
        peer: u32,
        id: u32,
        refusal: Option<Refusal>,
        sum: u32,
    ) -> Result<(), Fault> {
        match (
            std::mem::replace(
                &mut self.client.find(peer, id)?.answer,
                Answer::Told { refusal, sum },
            ),
            refusal,
        ) {
            (Answer::Posted, _) => Ok(()),
            (Answer::Landed(buffer), _) => self.end_posted(slot(id), buffer, refusal, sum),
            (Answer::Anywhere | Answer::CopyInto(_), Some(refusal)) => {
                self.end_request(slot(id), Err(refusal.into()))
            }
            _ => Err(out_of_turn(peer)),
        }
    }

    /// A receive or a read has filled `buffer`. `tag` is that of the message.
    pub(crate) fn handle_landed(
        &mut self,
        target: Target,
        tag: u32,
        buffer: Buffer,
    ) -> Result<(), Fault> {
        let slot = match target {
            Target::Landing(key) => return self.handle_payload(key, buffer),
            Target::Pooled => return self.handle_payload(Landings::key_of(tag), buffer),
            Target::Answer(slot) => slot,
        };
        let asked = self.client.in_slot(slot);
        self.out.peers.get(asked.peer).silence.was_heard = true;
        match asked.answer {
            Answer::Told { refusal, sum } => self.end_posted(slot, buffer, refusal, sum),
            _ if buffer.is_empty() || self.config.checksums => {
                asked.answer = Answer::Landed(buffer);
                Ok(())
            }
            _ => self.end_request(slot, Ok(buffer.into())),
        }
    }

    fn handle_payload(&mut self, key: usize, buffer: Buffer) -> Result<(), Fault> {
        let incoming = self.landings.handle_landed(&mut self.out, key, buffer.len())?;
        let Incoming { peer, channel, offer, .. } = incoming;
        self.out.peers.get(peer).silence.was_heard = true;
        self.check_sum(peer, &buffer, offer.sum)?;
        // The next landing waits until the program has had the chance to give this buffer back.
        self.notifier.signal(NUDGED);
        if let Purpose::Response { id } = offer.envelope.purpose {
            self.client.find(peer, id)?;
            return self.end_request(slot(id), Ok(buffer.into()));
        }
        if incoming.is_unwanted {
            return self.drop_unseen(incoming);
        }
        let event = self.admit(channel, peer, &offer.envelope, buffer.len()).with(buffer.into());
        let is_acknowledged = offer.envelope.purpose == Purpose::Delivery { is_acknowledged: true };
        self.channels[channel]
            .events
            .push_back(Queued { event, acknowledge_to: is_acknowledged.then_some(peer) });
        Ok(())
    }

    fn handle_offer(&mut self, peer: u32, offer: Offer, body: &[u8]) -> Result<(), Fault> {
        self.trace("received", peer, &offer.envelope);
        if let Purpose::Response { id } = offer.envelope.purpose {
            self.landings.admit(peer, &offer, self.config.message_bytes)?;
            let channel = self.client.find(peer, id)?.channel;
            return self.land_anywhere(Incoming { peer, channel, offer, is_unwanted: false });
        }
        let channel = self.channel_index(offer.envelope.channel).map_err(fault)?;
        let state = &self.channels[channel];
        let is_request = matches!(offer.envelope.purpose, Purpose::Request { .. });
        self.landings.admit(
            peer,
            &offer,
            if is_request { state.request_limit } else { state.delivery_limit }.bytes,
        )?;
        if offer.envelope.is_odd != self.channels[channel].phase.is_odd {
            self.channels[channel].early.push(peer, &Head::Control, body);
            return Ok(());
        }
        self.take_offer(channel, peer, offer)
    }

    /// Queues an offer of the open phase for a buffer.
    fn take_offer(&mut self, channel: ChannelIndex, peer: u32, offer: Offer) -> Result<(), Fault> {
        let state = &mut self.channels[channel];
        self.out.consume(peer, state.name, cost(0), false);
        let incoming = Incoming { peer, channel, offer, is_unwanted: false };
        if self.closing.has_begun {
            return self.decline(incoming);
        }
        let is_request = matches!(offer.envelope.purpose, Purpose::Request { .. });
        let pool = if is_request { &mut state.requests } else { &mut state.deliveries };
        pool.waiting.push_back(incoming);
        self.landings.schedule(&mut self.out, pool, &mut self.operations)
    }

    /// Lands a payload at once, in the port's own memory.
    fn land_anywhere(&mut self, incoming: Incoming) -> Result<(), Fault> {
        let buffer = self.staging.take(incoming.offer.len as usize).map_err(fault)?;
        self.operations.extend(self.landings.land(&mut self.out, incoming, Some(buffer)));
        Ok(())
    }

    /// Turns down an offer that has no buffer yet.
    pub(super) fn decline(&mut self, incoming: Incoming) -> Result<(), Fault> {
        // A send that has been posted cannot be taken back, so it has to be received.
        if matches!(incoming.offer.route, Route::Ahead { .. }) {
            return self.land_anywhere(Incoming { is_unwanted: true, ..incoming });
        }
        self.out.tell(incoming.peer, &Control::Taken { key: incoming.offer.key });
        self.drop_unseen(incoming)
    }

    /// Counts a large message that the program will not see, and tells its sender if that waits for word.
    fn drop_unseen(
        &mut self,
        Incoming { peer, channel, offer, .. }: Incoming,
    ) -> Result<(), Fault> {
        match self.admit(channel, peer, &offer.envelope, 0).role {
            Role::Request(mut responder) => {
                responder.notifier = None;
                let refusal =
                    if self.closing.has_begun { Refusal::Unanswered } else { Refusal::Cancelled };
                return self.refuse_ticket(responder.ticket, refusal);
            }
            _ if offer.envelope.purpose == (Purpose::Delivery { is_acknowledged: true }) => {
                self.acknowledge(channel, peer, offer.envelope.tag);
            }
            _ => {}
        }
        Ok(())
    }

    fn handle_cancel(&mut self, peer: u32, id: u32) -> Result<(), Fault> {
        if let Some(ticket) = self.server.ticket_of(peer, id) {
            return self.refuse_ticket(ticket, Refusal::Cancelled);
        }
        let is_it = |incoming: &Incoming| {
            incoming.peer == peer
                && matches!(incoming.offer.envelope.purpose, Purpose::Request { id: its, .. } if its == id)
        };
        if let Some(landing) = self.landings.iter_mut().find(|incoming| is_it(incoming)) {
            landing.is_unwanted = true;
        }
        let waiting = self.channels.iter_mut().find_map(|channel| {
            let position = channel.requests.waiting.iter().position(is_it)?;
            channel.requests.waiting.remove(position)
        });
        waiting.map_or(Ok(()), |incoming| self.decline(incoming))
    }

    /// A buffer has come back, or a responder has been dropped.
    pub(crate) fn handle_nudge(&mut self) -> Result<(), Fault> {
        while let Some(ticket) = self.notifier.abandoned.pop() {
            self.refuse_ticket(ticket, Refusal::Unanswered)?;
        }
        for channel in self.channels.iter_mut().filter(|_| !self.closing.has_begun) {
            self.landings.schedule(&mut self.out, &mut channel.requests, &mut self.operations)?;
            self.landings.schedule(&mut self.out, &mut channel.deliveries, &mut self.operations)?;
        }
        Ok(())
    }

    /// Handles `Credit`, `Lend` or `Recall`, which the sender of messages gets.
    fn handle_window(
        &mut self,
        channel: ChannelIndex,
        peer: u32,
        control: Control<'_>,
    ) -> Option<()> {
        let window = &mut self.out.peers.get(peer).flow(channel).send;
        let mut is_recalled = false;
        match control {
            Control::Credit { cost, .. } => window.handle_credit(cost)?,
            Control::Lend { may_send_ahead, .. } => {
                is_recalled = window.handle_lend(may_send_ahead)?
            }
            _ => is_recalled = true,
        }
        self.out.release(peer, channel);
        if is_recalled {
            self.out.peers.get(peer).flow(channel).send.handle_recall()?;
        }
        self.out.settle_loan(peer, self.channels[channel].name);
        self.note_room_for(channel, peer);
        Some(())
    }

    /// Handles `Borrow` or `Repay`, which the receiver of messages gets.
    fn handle_borrower(&mut self, channel: ChannelIndex, peer: u32, is_repay: bool) -> Option<()> {
        let state = &mut self.channels[channel];
        let window = &mut self.out.peers.get(peer).flow(channel).receive;
        let asks = if is_repay { window.handle_repay()? } else { window.handle_borrow()? };
        if is_repay {
            state.lender.handle_repay();
        }
        if asks {
            state.lender.enqueue(peer);
        }
        let id = state.name.id;
        while let Some(step) = state.lender.poll(&self.out.terms[channel]) {
            match step {
                Lending::Lend(peer) => {
                    self.out.peers.get(peer).flow(channel).receive.lend();
                    let may_send_ahead =
                        self.landings.waiting_charge < self.config.unasked_bytes / 2;
                    self.out.tell(peer, &Control::Lend { channel: id, may_send_ahead });
                }
                Lending::Recall(peer) => {
                    let cost = self.out.peers.get(peer).flow(channel).receive.recall();
                    self.out.tell_later(peer, &Control::Credit { channel: id, cost });
                    self.out.tell(peer, &Control::Recall { channel: id });
                }
            }
        }
        Some(())
    }

    /// Something that was due from `peer` has come.
    fn settle_due(&mut self, peer: u32) -> Result<(), Fault> {
        let due = &mut self.out.peers.get(peer).due;
        *due = due.checked_sub(1).ok_or_else(|| out_of_turn(peer))?;
        Ok(())
    }

    fn handle_acknowledgement(
        &mut self,
        channel: ChannelIndex,
        peer: u32,
        tag: u64,
        was_seen: bool,
    ) -> Result<(), Fault> {
        self.settle_due(peer)?;
        let by = self.address(peer);
        let state = &mut self.channels[channel];
        state.phase.awaited =
            state.phase.awaited.checked_sub(1).ok_or_else(|| out_of_turn(peer))?;
        state.queue(if was_seen {
            Event::Acknowledged { by, tag }
        } else {
            Event::Undelivered { to: by, tag }
        });
        self.join_wave(channel, false)
    }

    #[inline(never)]
    fn handle_control(&mut self, peer: u32, body: &[u8]) -> Result<(), Fault> {
        let control = Control::decode(body).ok_or_else(|| out_of_turn(peer))?;
        tracing::trace!(peer, ?control, "received");
        self.closing.records_received += u64::from(control.is_counted());
        let allowed = |handled: Option<()>| handled.ok_or_else(|| out_of_turn(peer));
        match control {
            Control::ReadyToSend(offer) => self.handle_offer(peer, offer, body),
            Control::ClearToSend { key, tag, is_pooled } => {
                let lane = if is_pooled { Lane::Pooled } else { Lane::Exact };
                self.offers.handle_clear_to_send(&mut self.out, peer, key, lane, tag)
            }
            Control::Taken { key } => {
                let outgoing = self.offers.handle_taken(&mut self.out, peer, key)?;
                self.end_offer(outgoing)
            }
            Control::Landed { tags, charge } => {
                allowed(self.out.peers.get(peer).ahead.handle_landed(tags, charge))
            }
            Control::Credit { channel, .. }
            | Control::Lend { channel, .. }
            | Control::Recall { channel } => {
                let channel = self.channel_index(channel).map_err(fault)?;
                allowed(self.handle_window(channel, peer, control))
            }
            Control::Borrow { channel } | Control::Repay { channel } => {
                let channel = self.channel_index(channel).map_err(fault)?;
                allowed(self.handle_borrower(
                    channel,
                    peer,
                    matches!(control, Control::Repay { .. }),
                ))
            }
            Control::Acknowledge { channel, tag, was_seen } => {
                let channel = self.channel_index(channel).map_err(fault)?;
                self.handle_acknowledgement(channel, peer, tag, was_seen)
            }
            Control::Answered { id, refusal, sum } => self.handle_answered(peer, id, refusal, sum),
            Control::Cancel { id } => self.handle_cancel(peer, id),
            Control::Up { channel, tree, code, values } => {
                let channel = self.channel_index(channel).map_err(fault)?;
                self.handle_tree(channel, tree, Some((peer, code)), values)
            }
            Control::Down { channel, tree, values } => {
                let channel = self.channel_index(channel).map_err(fault)?;
                self.handle_tree(channel, tree, None, values)
            }
            Control::Ping { is_greeting, is_quiet } => {
                let is_quiet = is_quiet || self.out.is_quiet;
                self.out.tell(
                    peer,
                    &Control::Pong {
                        is_greeting,
                        is_quiet,
                        activity: super::stall::activity(self),
                    },
                );
                Ok(())
            }
            Control::Pong { is_greeting: false, activity, .. } => {
                self.out.peers.get(peer).silence.handle_pong(activity);
                Ok(())
            }
            Control::Pong { .. } => {
                self.settle_due(peer)?;
                self.greetings = self.greetings.saturating_sub(1);
                self.greet(self.greeting_channel, &[]);
                Ok(())
            }
            Control::Abort { lost, cause } => {
                self.closing.is_doomed = true;
                Err(Fault { peer: Some(lost.min(self.size - 1)), cause: cause.into() })
            }
            Control::Closing { calls } => {
                self.closing.handle_neighbour(peer, calls);
                self.check_not_stranded()
            }
            Control::Bye => {
                self.closing.byes += 1;
                Ok(())
            }
        }
    }
}
