//! What waits to leave, in a queue for each peer so that a stuck peer blocks no other.
//!
//! Records that cannot leave at once are appended to their peer's backlog, and later share packets.
//! Batching is the same thing done on purpose.

use std::collections::VecDeque;

use super::registry::{Registry, Slots};
use crate::backend::{Backend, Channel, Fault, PACKET_BYTES, Post, Posted};
use crate::config::{
    BULK_BYTES_TO_PEER, BULK_IN_FLIGHT, BULK_TO_PEER, PACKETS_IN_FLIGHT, PACKETS_TO_PEER,
};
use crate::wire::{self, HEADER_BYTES, RECORD_BYTES, Record};
use crate::{Error, Shared};

const ROOM: usize = PACKET_BYTES - HEADER_BYTES;

/// A large payload, and the receive that it is for.
pub(super) struct Bulk {
    pub(super) channel: Channel,
    pub(super) tag: u32,
    pub(super) payload: Shared,
    pub(super) delivery: bool,
}

/// Up to a packet's records.
struct Page {
    bytes: Box<[u8; ROOM]>,
    used: usize,
}

#[derive(Default)]
struct Queue {
    backlog: VecDeque<Page>,
    bulk: VecDeque<Bulk>,
    packets_in_flight: usize,
    bulk_in_flight: usize,
    bulk_bytes_in_flight: usize,
    /// Whether the peer is in `Outbox::waiting`.
    listed: bool,
}

pub(super) struct Outbox<R> {
    me: u32,
    first_op: u32,
    slots: Slots<R>,
    free_slots: Vec<u32>,
    /// The peer that each slot in flight is for.
    slot_peers: [u32; PACKETS_IN_FLIGHT],
    /// Made on first contact.
    queues: Vec<Option<Box<Queue>>>,
    /// The peers with something queued.
    waiting: VecDeque<u32>,
    spare_pages: Vec<Page>,
    bulk_in_flight: usize,
}

impl<R: Copy> Outbox<R> {
    pub(super) fn new(me: u32, peers: u32, first_op: u32) -> Result<Self, Error> {
        Ok(Self {
            me,
            first_op,
            slots: Slots::new(PACKET_BYTES, PACKETS_IN_FLIGHT)?,
            free_slots: (0..PACKETS_IN_FLIGHT as u32).rev().collect(),
            slot_peers: [0; PACKETS_IN_FLIGHT],
            queues: (0..peers).map(|_| None).collect(),
            waiting: VecDeque::new(),
            spare_pages: Vec::new(),
            bulk_in_flight: 0,
        })
    }

    pub(super) fn open<B: Backend<Registration = R>>(
        &mut self,
        backend: &mut B,
        registry: &mut Registry<R>,
    ) -> Result<(), Fault> {
        self.slots.register(backend, registry)
    }

    pub(super) fn operations(&self) -> u32 {
        PACKETS_IN_FLIGHT as u32
    }

    #[inline(always)]
    fn of(&mut self, peer: u32) -> &mut Queue {
        self.queues[peer as usize].get_or_insert_default()
    }

    #[inline(always)]
    pub(super) fn send<B: Backend<Registration = R>>(
        &mut self,
        backend: &mut B,
        peer: u32,
        record: &Record,
        payload: &[u8],
        batched: bool,
    ) -> Result<(), Fault> {
        let alone = !batched && self.of(peer).backlog.is_empty();
        if alone && self.post(backend, peer, |bytes| record.write(payload, bytes))? {
            return Ok(());
        }
        let page = match self.of(peer).backlog.back_mut() {
            Some(page) if page.used + RECORD_BYTES + payload.len() <= ROOM => page,
            _ => self.turn_page(backend, peer, alone)?,
        };
        page.used += record.write(payload, &mut page.bytes[page.used..]);
        if alone || batched { Ok(()) } else { self.flush(backend, peer) }
    }

    /// Sends the full pages, unless the fabric has `refused` just now, and opens an empty one.
    fn turn_page<B: Backend<Registration = R>>(
        &mut self,
        backend: &mut B,
        peer: u32,
        refused: bool,
    ) -> Result<&mut Page, Fault> {
        if !refused {
            self.flush(backend, peer)?;
        }
        let bytes = self.spare_pages.pop().map_or_else(|| Box::new([0; ROOM]), |page| page.bytes);
        self.of(peer).backlog.push_back(Page { bytes, used: 0 });
        self.note_waiting(peer);
        Ok(self.of(peer).backlog.back_mut().expect("a page was just added"))
    }

    /// Posts the packet that `fill` writes. Returns whether the fabric took it.
    #[inline(always)]
    fn post<B: Backend<Registration = R>>(
        &mut self,
        backend: &mut B,
        peer: u32,
        fill: impl FnOnce(&mut [u8]) -> usize,
    ) -> Result<bool, Fault> {
        // The last slots go one to a peer, so that a few stuck peers cannot take them all.
        let most = if self.free_slots.len() > PACKETS_IN_FLIGHT / 2 { PACKETS_TO_PEER } else { 1 };
        let has_room = self.of(peer).packets_in_flight < most;
        let Some(&slot) = self.free_slots.last().filter(|_| has_room) else { return Ok(false) };
        let mut span = self.slots.span(slot, PACKET_BYTES);
        // SAFETY: the slot is free, so neither the fabric nor anything else refers to it.
        let packet = unsafe { std::slice::from_raw_parts_mut(span.start, span.len) };
        span.len = HEADER_BYTES + fill(&mut packet[HEADER_BYTES..]);
        wire::seal(self.me, &mut packet[..span.len]);
        let post =
            Post { op: self.first_op + slot, channel: Channel::Packet, peer: Some(peer), tag: 0 };
        // SAFETY: if the send stays pending, the slot stays off the free list until it completes.
        let posted = unsafe { backend.send(post, span) }?;
        if posted == Posted::Pending {
            self.free_slots.pop();
            self.slot_peers[slot as usize] = peer;
            self.of(peer).packets_in_flight += 1;
        }
        Ok(posted != Posted::Again)
    }

    /// Posts the peer's backlog, as far as the limits and the fabric allow.
    pub(super) fn flush<B: Backend<Registration = R>>(
        &mut self,
        backend: &mut B,
        peer: u32,
    ) -> Result<(), Fault> {
        while let Some(page) = self.of(peer).backlog.pop_front() {
            let copy = |bytes: &mut [u8]| {
                bytes[..page.used].copy_from_slice(&page.bytes[..page.used]);
                page.used
            };
            if !self.post(backend, peer, copy)? {
                self.of(peer).backlog.push_front(page);
                break;
            }
            self.spare_pages.push(page);
        }
        Ok(())
    }

    #[inline]
    pub(super) fn complete(&mut self, op: u32) {
        let slot = op - self.first_op;
        self.of(self.slot_peers[slot as usize]).packets_in_flight -= 1;
        self.free_slots.push(slot);
    }

    pub(super) fn queue(&mut self, peer: u32, bulk: Bulk) {
        self.of(peer).bulk.push_back(bulk);
    }

    /// Puts back what the fabric has refused.
    pub(super) fn requeue(&mut self, peer: u32, bulk: Bulk) {
        self.of(peer).bulk.push_front(bulk);
        self.note_waiting(peer);
    }

    /// The next payload for `peer`, if the limits let it leave.
    pub(super) fn next_bulk(&mut self, peer: u32) -> Option<Bulk> {
        let (in_all, queue) = (self.bulk_in_flight, self.of(peer));
        // A peer's own limit is lifted by its own completions, so it need not be listed.
        if queue.bulk_in_flight >= BULK_TO_PEER || queue.bulk_bytes_in_flight >= BULK_BYTES_TO_PEER
        {
            return None;
        }
        if in_all >= if queue.bulk_in_flight == 0 { BULK_IN_FLIGHT } else { BULK_IN_FLIGHT / 2 } {
            self.note_waiting(peer);
            return None;
        }
        queue.bulk.pop_front()
    }

    pub(super) fn bulk_posted(&mut self, peer: u32, bytes: usize) {
        self.bulk_in_flight += 1;
        let queue = self.of(peer);
        queue.bulk_in_flight += 1;
        queue.bulk_bytes_in_flight += bytes;
    }

    pub(super) fn bulk_sent(&mut self, peer: u32, bytes: usize) {
        self.bulk_in_flight -= 1;
        let queue = self.of(peer);
        queue.bulk_in_flight -= 1;
        queue.bulk_bytes_in_flight -= bytes;
    }

    /// Lists the peer for a retry, if it has anything queued.
    pub(super) fn note_waiting(&mut self, peer: u32) {
        let queue = self.of(peer);
        if !(queue.listed || queue.backlog.is_empty() && queue.bulk.is_empty()) {
            queue.listed = true;
            self.waiting.push_back(peer);
        }
    }

    #[inline]
    pub(super) fn waiting_peers(&self) -> usize {
        self.waiting.len()
    }

    /// Takes a peer off the list, which must not be empty.
    pub(super) fn next_waiting_peer(&mut self) -> u32 {
        let peer = self.waiting.pop_front().expect("a peer is listed");
        self.of(peer).listed = false;
        peer
    }

    pub(super) fn is_sending(&self) -> bool {
        !self.waiting.is_empty()
            || self.bulk_in_flight > 0
            || self.free_slots.len() < PACKETS_IN_FLIGHT
    }

    pub(super) fn is_sending_to(&self, peer: u32) -> bool {
        let busy =
            |queue: &Queue| queue.listed || queue.packets_in_flight + queue.bulk_in_flight > 0;
        self.queues[peer as usize].as_deref().is_some_and(busy)
    }

    pub(super) fn has_sent_to(&self, peer: u32) -> bool {
        self.queues[peer as usize].is_some()
    }
}
