//! The asker's side of a request.
//!
//! A large answer lands in a receive that is posted before the request leaves, tagged with the
//! request's slot. That receive is never cancelled, which some providers cannot do. The peer always
//! sends to it, if only an empty message, and a `Response` record then says why it is empty. With
//! checksums that record always comes, and has the answer's sum.

use std::time::{Duration, Instant};

use slab::Slab;

use super::{Port, out_of_turn};
use crate::backend::{Backend, Fault};
use crate::wire::{Kind, Record};
use crate::{Buffer, Event, Failure, Payload, Request, RequestId};

/// The failures that travel, by their code less one.
pub(super) const FAILURES: [Failure; 3] =
    [Failure::Cancelled, Failure::Unanswered, Failure::TooLarge];

/// How far an answer with a receive of its own has come.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Landing {
    /// There is no such receive: the answer comes in its record.
    None,
    Posted,
    /// The record has come first, with this code and checksum.
    Told(u32, u32),
    /// The payload has come first, and is in the request's buffer.
    Landed,
}

fn verdict(code: u32) -> Result<(), Failure> {
    FAILURES.get((code as usize).wrapping_sub(1)).map_or(Ok(()), |&failure| Err(failure))
}

struct Open {
    id: RequestId,
    peer: u32,
    tag: u64,
    cost: u32,
    deadline: Option<Instant>,
    /// The answer's buffer, unless the fabric has it.
    buffer: Option<Buffer>,
    landing: Landing,
    /// The program has been told of a failure, and the request only waits for the peer to let go.
    given_up: bool,
}

#[derive(Default)]
pub(super) struct Asked {
    open: Slab<Open>,

    /// No deadline is earlier than this.
    pub(super) next_deadline: Option<Instant>,
}

impl Asked {
    pub(super) fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    pub(super) fn ids(&self) -> Vec<RequestId> {
        self.open.iter().map(|(_, open)| open.id).collect()
    }
}

/// An id is a serial number above a 16-bit slot. Its low 32 bits travel.
#[inline]
pub(super) fn slot(id: u32) -> u32 {
    id & 0xffff
}

impl<B: Backend> Port<B> {
    #[inline]
    fn request_cost(&self, len: usize) -> u32 {
        super::peer::cost(if len > self.info.eager_bytes { 0 } else { len })
    }

    #[inline]
    pub(super) fn has_room_to_ask(&mut self, peer: u32, len: usize) -> bool {
        if self.asked.open.len() >= self.config.max_requests {
            self.peers.crowd_out(peer, self.address(peer));
            return false;
        }
        let (cost, window) = (self.request_cost(len), self.peers.window);
        let state = self.peers.get(peer);
        let fits = state.request_debt + cost <= window;
        state.refused |= !fits;
        fits
    }

    #[inline(always)]
    pub(super) fn ask(&mut self, peer: u32, request: Request) -> Result<RequestId, Fault> {
        let Request { payload, tag, answer: mut buffer, deadline_ns } = request;
        let (len, eager, slot) =
            (payload.len(), self.info.eager_bytes, self.asked.open.vacant_key());
        self.counters.sent.requests += 1;
        let id = RequestId(self.counters.sent.requests << 16 | slot as u64);
        let size = buffer.as_ref().map_or(0, |buffer| buffer.capacity() as u32 + 1);
        let mut landing = Landing::None;
        if let Some(buffer) = buffer.take_if(|buffer| buffer.capacity() > eager) {
            self.link.receive(Some((peer, slot as u32)), buffer)?;
            landing = Landing::Posted;
        }
        let odd = self.phase.odd;
        let record = Record { odd, tag, id: id.0 as u32, size, ..Record::new(Kind::Request) };
        match len <= eager {
            true => self.send(peer, record, &payload, false)?,
            false => self.offer(peer, record, payload)?,
        }

        // The books are kept while the request is on its way.
        let cost = self.request_cost(len);
        self.peers.get(peer).request_debt += cost;
        self.counters.sent.bytes += len as u64;
        let deadline =
            deadline_ns.and_then(|ns| self.link.now().checked_add(Duration::from_nanos(ns.get())));
        if deadline.is_some() {
            self.asked.next_deadline = self.asked.next_deadline.into_iter().chain(deadline).min();
        }
        self.asked.open.insert(Open {
            id,
            peer,
            tag,
            cost,
            deadline,
            buffer,
            landing,
            given_up: false,
        });
        Ok(id)
    }

    /// Whether `record` is a good answer to a live request that has no buffer.
    #[inline(always)]
    pub(super) fn is_plain_answer(&self, peer: u32, record: &Record) -> bool {
        let is_plain = |open: &Open| {
            open.peer == peer
                && open.landing == Landing::None
                && !open.given_up
                && open.buffer.is_none()
        };
        record.size == 0 && self.asked.open.get(slot(record.id) as usize).is_some_and(is_plain)
    }

    /// Frees the slot of a request whose answer has `len` bytes, and returns its id and tag.
    #[inline(always)]
    pub(super) fn release(&mut self, slot: usize, len: usize) -> Result<(RequestId, u64), Fault> {
        let Open { id, peer, tag, cost, .. } = self.asked.open[slot];
        self.asked.open.remove(slot);
        self.counters.received.responses += 1;
        self.counters.received.bytes += len as u64;
        self.peers.get(peer).request_debt -= cost;
        self.peers.make_room(peer, self.address(peer), &mut self.events);
        self.settle()?;
        Ok((id, tag))
    }

    pub(super) fn handle_response(
        &mut self,
        peer: u32,
        record: &Record,
        payload: Payload,
    ) -> Result<Option<Event>, Fault> {
        let slot = slot(record.id) as usize;
        let open = self.asked.open.get_mut(slot).filter(|open| open.peer == peer);
        let open = open.ok_or_else(|| out_of_turn(peer))?;
        if open.landing == Landing::Posted {
            open.landing = Landing::Told(record.size, record.sum);
            return Ok(None);
        }
        let payload = match open.buffer.take() {
            Some(landed) if open.landing == Landing::Landed => {
                self.check_sum(peer, &landed, record.sum)?;
                landed.into()
            }
            Some(buffer) if payload.len() > buffer.capacity() => return Err(out_of_turn(peer)),
            Some(mut buffer) => {
                buffer.set_len(payload.len());
                buffer.copy_from_slice(&payload);
                buffer.into()
            }
            None => payload,
        };
        self.retire(slot, verdict(record.size).map(|()| payload))
    }

    /// The receive of the request in `slot` has completed.
    pub(super) fn handle_answer(
        &mut self,
        slot: usize,
        buffer: Buffer,
    ) -> Result<Option<Event>, Fault> {
        let open = &mut self.asked.open[slot];
        let peer = open.peer;
        self.peers.hear(peer);
        match open.landing {
            Landing::Told(code, sum) => {
                self.check_sum(peer, &buffer, sum)?;
                self.retire(slot, verdict(code).map(|()| buffer.into()))
            }
            _ if buffer.is_empty() || self.config.checksums => {
                (open.landing, open.buffer) = (Landing::Landed, Some(buffer));
                Ok(None)
            }
            _ => self.retire(slot, Ok(buffer.into())),
        }
    }

    #[inline]
    fn retire(
        &mut self,
        slot: usize,
        result: Result<Payload, Failure>,
    ) -> Result<Option<Event>, Fault> {
        let Open { peer, given_up, .. } = self.asked.open[slot];
        let len = result.as_ref().map_or(0, |payload| payload.len());
        let (from, (id, tag)) = (self.address(peer), self.release(slot, len)?);
        Ok((!given_up).then_some(Event::Response { from, id, tag, result }))
    }

    /// Fails a request now, and asks its peer to let go of it.
    pub(super) fn give_up(&mut self, id: RequestId, failure: Failure) -> Result<(), Fault> {
        let open = self.asked.open.get_mut(slot(id.0 as u32) as usize);
        let Some(open) = open.filter(|open| open.id == id && !open.given_up) else { return Ok(()) };
        (open.given_up, open.deadline) = (true, None);
        let (peer, tag) = (open.peer, open.tag);
        let from = self.address(peer);
        self.events.push_back(Event::Response { from, id, tag, result: Err(failure) });
        self.tell(peer, Record { id: id.0 as u32, ..Record::new(Kind::Cancel) })
    }

    /// A cancel that overtook its request found nothing to cancel, so it is repeated.
    pub(super) fn repeat_cancels(&mut self) -> Result<(), Fault> {
        let given_up = self.asked.open.iter().filter(|(_, open)| open.given_up);
        for (peer, id) in
            given_up.map(|(_, open)| (open.peer, open.id.0 as u32)).collect::<Vec<_>>()
        {
            if !self.peers.get(peer).pinged {
                self.tell(peer, Record { id, ..Record::new(Kind::Cancel) })?;
            }
        }
        Ok(())
    }

    pub(super) fn expire_requests(&mut self, now: Instant) -> Result<(), Fault> {
        if self.asked.next_deadline.is_none_or(|next| now < next) {
            return Ok(());
        }
        for slot in 0..self.asked.open.capacity() {
            let due =
                self.asked.open.get(slot).filter(|open| open.deadline.is_some_and(|at| at <= now));
            if let Some(open) = due {
                self.give_up(open.id, Failure::Deadline)?;
            }
        }
        self.asked.next_deadline =
            self.asked.open.iter().filter_map(|(_, open)| open.deadline).min();
        Ok(())
    }
}
