//! Large messages, from their announcement to their event. [`super::rendezvous`] picks their buffers.

use super::channel::ParkedBody;
use super::channel::Queued;
use super::credit::cost;
use super::ledger::Book;
use super::matched::{Label, MATCHED};
use super::receiving::AdmittedAs;
use super::rendezvous::{IncomingOffer, Landings};
use super::rpc::{Answer, CLIENT_TICKET, slot};
use super::wire::{Control, Head, Offer, Purpose, Refusal, Route};
use super::{ChannelIndex, Protocol, Target, fault};
use crate::waker::NUDGED;
use crate::{Buffer, Payload};
use fabric_contract::Fault;

impl Protocol {
    pub(crate) fn check_sum(&self, peer: u32, payload: &[u8], sum: u32) -> Result<(), Fault> {
        if self.checksum(payload) == sum {
            return Ok(());
        }
        Err(format!("{} bytes from {} have arrived damaged", payload.len(), self.address(peer))
            .into())
    }

    /// A receive or a read has filled `buffer`. `tag` is that of the message.
    pub(crate) fn handle_landed(
        &mut self,
        target: Target,
        tag: u32,
        buffer: Buffer,
    ) -> Result<(), Fault> {
        let slot = match target {
            Target::Landing(key) => return self.handle_payload(key, buffer.into()),
            Target::Pooled => return self.handle_payload(Landings::key_of(tag), buffer.into()),
            Target::Answer(slot) => slot,
        };
        let asked = self.client.in_slot(slot);
        if self.losses.has(asked.peer) {
            return Ok(());
        }
        self.out.ledger.note_received(asked.peer, Book::Signals);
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

    /// Checks a payload that has arrived, and returns its offer.
    pub(super) fn end_landing(
        &mut self,
        key: usize,
        payload: &[u8],
    ) -> Result<IncomingOffer, Fault> {
        let incoming = self.landings.handle_landed(&mut self.out, key, payload.len())?;
        self.out.peers.get(incoming.peer).silence.was_heard = true;
        self.check_sum(incoming.peer, payload, incoming.offer.sum)?;
        // The next landing waits until the program has had the chance to give this buffer back.
        self.notifier.signal(NUDGED);
        Ok(incoming)
    }

    /// The landing with this key has its payload.
    pub(crate) fn handle_payload(&mut self, key: usize, payload: Payload) -> Result<(), Fault> {
        if self.landings.sender_of(key).is_some_and(|peer| self.losses.has(peer)) {
            return Ok(());
        }
        let incoming = self.end_landing(key, &payload)?;
        let IncomingOffer { peer, channel, offer, .. } = incoming;
        if let Purpose::Response { id } = offer.envelope.purpose {
            self.client.find(peer, id)?;
            return self.end_request(slot(id), Ok(payload));
        }
        if let Some(label) = Label::of(&offer.envelope) {
            self.handle_pulled(peer, label, payload);
            return Ok(());
        }
        if incoming.is_unwanted {
            self.channels[channel].pool(incoming.is_request()).unseen -=
                usize::from(incoming.is_in_pool);
            return self.drop_unseen(incoming);
        }
        let event = self.admit(channel, peer, &offer.envelope, payload.len()).with(payload);
        let is_acknowledged = offer.envelope.purpose == Purpose::Delivery { is_acknowledged: true };
        self.channels[channel].events.push_back(Queued {
            event,
            acknowledge_to: is_acknowledged.then_some(peer),
            has_landed: true,
        });
        Ok(())
    }

    pub(super) fn handle_offer(
        &mut self,
        peer: u32,
        offer: Offer,
        body: &[u8],
    ) -> Result<(), Fault> {
        self.trace("received", peer, &offer.envelope);
        if let Purpose::Response { id } = offer.envelope.purpose {
            self.landings.admit(&mut self.out, peer, &offer, self.config.message_bytes)?;
            let channel = self.client.find(peer, id)?.channel;
            return self.land_anywhere(IncomingOffer::new(peer, channel, offer));
        }
        if let Some(label) = Label::of(&offer.envelope) {
            self.landings.admit(
                &mut self.out,
                peer,
                &offer,
                self.channels[MATCHED].message_bytes,
            )?;
            self.handle_matched_offer(label, IncomingOffer::new(peer, MATCHED, offer));
            return Ok(());
        }
        let channel = self.channel_index(offer.envelope.channel).map_err(fault)?;
        self.landings.admit(&mut self.out, peer, &offer, self.channels[channel].message_bytes)?;
        if offer.envelope.is_odd != self.channels[channel].phase.is_odd {
            self.channels[channel].early.push(peer, &Head::Control, ParkedBody::Bytes(body));
            return Ok(());
        }
        self.take_offer(channel, peer, offer)
    }

    /// Queues an offer of the open phase for a buffer.
    pub(super) fn take_offer(
        &mut self,
        channel: ChannelIndex,
        peer: u32,
        offer: Offer,
    ) -> Result<(), Fault> {
        self.out.consume(peer, self.channels[channel].name, cost(0), false);
        let incoming = IncomingOffer::new(peer, channel, offer);
        if self.is_turning_down(channel) {
            return self.decline(incoming);
        }
        let pool = self.channels[channel].pool(incoming.is_request());
        pool.waiting.push_back(incoming);
        self.landings.schedule(&mut self.out, pool, &mut self.operations)
    }

    /// Lands a payload at once, in the port's own memory.
    fn land_anywhere(&mut self, incoming: IncomingOffer) -> Result<(), Fault> {
        let buffer = self.staging.take(incoming.offer.len as usize).map_err(fault)?;
        self.operations.extend(self.landings.land(&mut self.out, incoming, Some(buffer)));
        Ok(())
    }

    /// Turns down an offer that has no buffer yet.
    pub(super) fn decline(&mut self, incoming: IncomingOffer) -> Result<(), Fault> {
        // A send that has been posted cannot be taken back, so it has to be received.
        if matches!(incoming.offer.route, Route::Ahead { .. }) {
            return self.land_anywhere(IncomingOffer { is_unwanted: true, ..incoming });
        }
        self.out.tell(incoming.peer, &Control::Taken { key: incoming.offer.key });
        self.drop_unseen(incoming)
    }

    /// Counts a large message that the program will not see, and tells its sender if that waits for word.
    fn drop_unseen(
        &mut self,
        IncomingOffer { peer, channel, offer, .. }: IncomingOffer,
    ) -> Result<(), Fault> {
        match self.admit(channel, peer, &offer.envelope, 0).role {
            AdmittedAs::Request(mut responder) => {
                responder.notifier = None;
                return self.refuse_ticket(responder.ticket, Refusal::Unseen);
            }
            _ if offer.envelope.purpose == (Purpose::Delivery { is_acknowledged: true }) => {
                self.acknowledge(channel, peer, offer.envelope.tag);
            }
            _ => {}
        }
        Ok(())
    }

    /// A buffer has come back, or a responder has been dropped.
    pub(crate) fn handle_nudge(&mut self) -> Result<(), Fault> {
        while let Some(ticket) = self.notifier.abandoned.pop() {
            self.dropped_client_tickets.extend((ticket & CLIENT_TICKET != 0).then_some(ticket));
            self.refuse_ticket(ticket, Refusal::Unanswered)?;
        }
        for index in 0..self.channels.len() {
            if self.is_turning_down(index) {
                continue;
            }
            let channel = &mut self.channels[index];
            self.landings.schedule(&mut self.out, &mut channel.requests, &mut self.operations)?;
            self.landings.schedule(&mut self.out, &mut channel.deliveries, &mut self.operations)?;
        }
        Ok(())
    }
}
