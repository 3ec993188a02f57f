//! The answers to requests, on their way out.
//!
//! An answer needs no credit, since its request has made room for it. It goes in one record, in fragments, or straight to a receive
//! that the asker has posted. One that cannot be given is a [`Refusal`].

use fabric_contract::{Fault, Lane};

use super::ledger::Book;
use super::rpc::{Served, slot};
use super::sending::check_size;
use super::transfers::{Transfer, TransferData};
use super::wire::{Control, Envelope, Purpose, Refusal};
use super::{Injector, Protocol};
use crate::{Error, Payload};

impl Protocol {
    /// Answers a request, unless it was cancelled. An answer that no request could take is the caller's error.
    #[inline(always)]
    pub(crate) fn respond(
        &mut self,
        ticket: u64,
        payload: &mut Payload,
        fabric: &mut impl Injector,
    ) -> Result<Result<(), Error>, Fault> {
        let Some(served) = self.server.close(ticket) else { return Ok(Ok(())) };
        let room_bytes = served
            .capacity
            .map_or(self.eager_bytes.min(self.config.message_bytes), |capacity| capacity as usize);
        if payload.len() > room_bytes.min(self.body_bytes) || room_bytes > self.eager_bytes {
            return self.respond_apart(served, payload.take());
        }
        let envelope = self.count_response(&served, payload.len());
        self.out.send_response(served.peer, envelope, payload, fabric);
        Ok(Ok(()))
    }

    #[inline]
    fn count_response(&mut self, served: &Served, len: usize) -> Envelope {
        self.counters.sent.responses += 1;
        self.counters.sent.bytes += len as u64;
        let envelope = Envelope {
            purpose: Purpose::Response { id: served.id },
            channel: 0,
            is_odd: false,
            tag: 0,
        };
        self.trace("sent", served.peer, &envelope);
        envelope
    }

    /// Answers with a payload that does not travel in one record.
    #[inline(never)]
    fn respond_apart(
        &mut self,
        served: Served,
        payload: Payload,
    ) -> Result<Result<(), Error>, Fault> {
        if self.losses.has(served.peer) {
            return Ok(Ok(()));
        }
        let len = payload.len();
        let Some(capacity) = served.capacity else {
            let allowed = check_size("an answer", len, self.config.message_bytes);
            if allowed.is_err() {
                self.refuse(&served, Refusal::TooLarge)?;
            } else {
                let envelope = self.count_response(&served, len);
                self.send_long(served.channel, served.peer, envelope, payload)?;
            }
            return Ok(allowed);
        };
        if len > capacity as usize {
            return self.refuse(&served, Refusal::TooLarge).map(Ok);
        }
        let envelope = self.count_response(&served, len);
        if capacity as usize <= self.eager_bytes {
            return self.send_long(served.channel, served.peer, envelope, payload).map(Ok);
        }
        self.send_to_posted_receive(&served, payload, None).map(Ok)
    }

    fn send_to_posted_receive(
        &mut self,
        served: &Served,
        payload: Payload,
        refusal: Option<Refusal>,
    ) -> Result<(), Fault> {
        let (payload, sum) = self.stage(payload)?;
        if payload.is_empty() || self.config.checksums {
            self.out.tell(served.peer, &Control::Answered { id: served.id, refusal, sum });
        }
        let transfer = Transfer {
            peer: served.peer,
            lane: Lane::Exact,
            tag: slot(served.id) as u32,
            payload: TransferData::Pooled(payload),
            offer: None,
        };
        self.out.ledger.note_sent(served.peer, Book::Signals);
        self.offers.transfers.push(&mut self.out.peers, transfer);
        Ok(())
    }

    fn refuse(&mut self, served: &Served, refusal: Refusal) -> Result<(), Fault> {
        self.count_response(served, 0);
        if served.capacity.is_some_and(|capacity| capacity as usize > self.eager_bytes) {
            return self.send_to_posted_receive(served, ().into(), Some(refusal));
        }
        self.out.tell(
            served.peer,
            &Control::Answered { id: served.id, refusal: Some(refusal), sum: 0 },
        );
        Ok(())
    }

    /// Ends a request with no answer, unless it has ended.
    pub(super) fn refuse_ticket(&mut self, ticket: u64, refusal: Refusal) -> Result<(), Fault> {
        self.server.close(ticket).map_or(Ok(()), |served| self.refuse(&served, refusal))
    }
}
