//! The responder's side of a request. The askers' windows bound how many can be open.

use slab::Slab;

use super::Port;
use super::asking::{FAILURES, slot};
use crate::backend::{Backend, Channel, Fault};
use crate::wire::{Kind, Record};
use crate::{Failure, Payload, Responder};

struct Open {
    /// A serial number above the 32-bit slot, so that a late answer finds no later request.
    ticket: u64,
    peer: u32,
    id: u32,
    capacity: usize,
}

#[derive(Default)]
pub(super) struct Served {
    open: Slab<Open>,
}

impl Served {
    pub(super) fn tickets(&self) -> Vec<u64> {
        self.open.iter().map(|(_, open)| open.ticket).collect()
    }
}

impl<B: Backend> Port<B> {
    #[inline(always)]
    pub(super) fn take_request(&mut self, peer: u32, record: &Record, len: usize) -> Responder {
        self.counters.received.requests += 1;
        self.counters.received.bytes += len as u64;
        let ticket = self.counters.received.requests << 32 | self.served.open.vacant_key() as u64;
        self.served.open.insert(Open {
            ticket,
            peer,
            id: record.id,
            capacity: (record.size as usize).checked_sub(1).unwrap_or(self.info.eager_bytes),
        });
        Responder { ticket, bell: Some(self.bell.clone()) }
    }

    /// Answers the request, unless it was cancelled.
    #[inline(always)]
    pub(super) fn answer(
        &mut self,
        ticket: u64,
        result: Result<Payload, Failure>,
    ) -> Result<(), Fault> {
        let key = ticket as u32 as usize;
        if self.served.open.get(key).is_none_or(|open| open.ticket != ticket) {
            return Ok(());
        }
        let Open { peer, id, capacity, .. } = self.served.open.remove(key);
        self.counters.sent.responses += 1;
        if let Ok(payload) = &result
            && (payload.len()..=self.info.eager_bytes).contains(&capacity)
        {
            self.counters.sent.bytes += payload.len() as u64;
            return self.send(peer, Record { id, ..Record::new(Kind::Response) }, payload, false);
        }
        self.answer_otherwise(peer, id, capacity, result)
    }

    /// Sends a failure, or an answer that has a receive posted for it.
    fn answer_otherwise(
        &mut self,
        peer: u32,
        id: u32,
        capacity: usize,
        result: Result<Payload, Failure>,
    ) -> Result<(), Fault> {
        let (payload, failure) = match result {
            Ok(payload) if payload.len() <= capacity => (payload, None),
            Ok(_) => (().into(), Some(Failure::TooLarge)),
            Err(failure) => (().into(), Some(failure)),
        };
        let code = failure.and_then(|failure| FAILURES.iter().position(|&known| known == failure));
        let size = code.map_or(0, |code| code as u32 + 1);
        self.counters.sent.bytes += payload.len() as u64;
        let record = Record { id, size, sum: self.sum(&payload), ..Record::new(Kind::Response) };
        if capacity <= self.info.eager_bytes {
            return self.tell(peer, record);
        }
        if payload.is_empty() || self.config.checksums {
            self.tell(peer, record)?;
        }
        self.link.send_payload(peer, (Channel::Exact, slot(id)), payload, false)
    }

    pub(super) fn handle_cancel(&mut self, peer: u32, id: u32) -> Result<(), Fault> {
        // Declining admits the request, so that it is answered like any other.
        let _unseen = self.decline_request(peer, id)?;
        match self.served.open.iter().find(|(_, open)| (open.peer, open.id) == (peer, id)) {
            Some((_, open)) => self.answer(open.ticket, Err(Failure::Cancelled)),
            None => Ok(()),
        }
    }

    pub(super) fn answer_abandoned(&mut self) -> Result<(), Fault> {
        while let Some(ticket) = self.bell.abandoned.pop() {
            self.answer(ticket, Err(Failure::Unanswered))?;
        }
        Ok(())
    }
}
