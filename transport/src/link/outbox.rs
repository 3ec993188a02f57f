//! What waits to leave, in a queue for each peer so that a stuck peer blocks no other.
//!
//! Records that cannot leave at once are appended to their peer's backlog, and later share packets.
//! Batching is the same thing done on purpose.
//!
//! A fabric that can hold only so many unexpected packets gives each peer a window of them. Credit comes
//! back in every header, and in a bare header when half a window is owed.

use std::collections::VecDeque;

use super::registry::{Registry, Slots};
use crate::backend::{Backend, Channel, Fault, PACKET_BYTES, Post, Posted};
use crate::config::{
    BULK_BYTES_TO_PEER, BULK_IN_FLIGHT, BULK_TO_PEER, PACKETS_IN_FLIGHT, PACKETS_TO_PEER,
};
use crate::wire::{HEADER_BYTES, Header, RECORD_BYTES, ROOM, Record, Short};
use crate::{Error, Shared};

/// Each bare header returns half a window, so no more than this many are on their way.
const BARE_HEADERS: usize = 2;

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
    /// Packets sent and received that credit has not come or gone for.
    debt: u8,
    owed: u8,
    bulk_in_flight: usize,
    bulk_bytes_in_flight: usize,
    /// Whether the peer is in `Outbox::waiting`.
    listed: bool,
}

impl Queue {
    #[inline(always)]
    fn has_credit(&self, window: Option<u8>) -> bool {
        window.is_none_or(|window| self.debt < window)
    }
}

pub(super) struct Outbox<R> {
    me: u32,
    first_op: u32,
    checksums: bool,
    /// The packets that may be on their way to a peer, if the fabric needs a limit.
    window: Option<u8>,
    slots: Slots<R>,
    free_slots: Vec<u32>,
    /// The peer that each slot in flight is for.
    slot_peers: [u32; PACKETS_IN_FLIGHT],
    /// Made on first contact. The table's pages are untouched until then.
    queues: Vec<Option<Box<Queue>>>,
    /// The peers that have a queue, in the order of first contact.
    pub(super) contacts: Vec<u32>,
    /// The peers with something queued.
    waiting: VecDeque<u32>,
    spare_pages: Vec<Page>,
    bulk_in_flight: usize,
}

impl<R: Copy> Outbox<R> {
    pub(super) fn new(
        me: u32,
        peers: u32,
        first_op: u32,
        checksums: bool,
        most_unexpected: Option<usize>,
    ) -> Result<Self, Error> {
        let share =
            |most: usize| (most / peers as usize).saturating_sub(BARE_HEADERS).clamp(2, 254);
        Ok(Self {
            me,
            first_op,
            checksums,
            window: most_unexpected.map(|most| share(most) as u8 & !1),
            slots: Slots::new(PACKET_BYTES, PACKETS_IN_FLIGHT)?,
            free_slots: (0..PACKETS_IN_FLIGHT as u32).rev().collect(),
            slot_peers: [0; PACKETS_IN_FLIGHT],
            queues: crate::buffer::table(peers)?,
            contacts: Vec::new(),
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
        self.queues[peer as usize].get_or_insert_with(|| first_contact(&mut self.contacts, peer))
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
        let (window, queue) = (self.window, self.of(peer));
        let alone = !batched && queue.backlog.is_empty();
        if alone
            && queue.has_credit(window)
            && self.post(
                backend,
                peer,
                #[inline(always)]
                |bytes| record.write(payload, bytes),
            )?
        {
            return Ok(());
        }
        let page = match self.of(peer).backlog.back_mut() {
            Some(page) if page.used + RECORD_BYTES + payload.len() <= ROOM => page,
            _ => self.turn_page(backend, peer, alone)?,
        };
        page.used += record.write(payload, &mut page.bytes[page.used..]);
        if alone || batched { Ok(()) } else { self.flush(backend, peer) }
    }

    /// Adds a short delivery to the peer's open page, if it has one with room.
    #[inline(always)]
    pub(super) fn append(
        &mut self,
        peer: u32,
        odd: bool,
        tag: u64,
        short: Short<'_>,
    ) -> Option<()> {
        let page = self.queues.get_mut(peer as usize)?.as_mut()?.backlog.back_mut()?;
        page.used += Record::write_short(
            odd,
            tag,
            short,
            page.bytes.get_mut(page.used..)?.first_chunk_mut()?,
        );
        Some(())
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

    fn owes_credit(&mut self, peer: u32) -> bool {
        self.window.is_some_and(|window| self.of(peer).owed >= window / 2)
    }

    /// Books the credit that a packet brings, and that which it earns unless it is `bare`.
    #[inline(always)]
    pub(super) fn arrived(&mut self, Header { sender, credit }: Header, bare: bool) {
        if self.window.is_some() {
            let queue = self.of(sender);
            queue.debt = queue.debt.saturating_sub(credit);
            queue.owed = queue.owed.saturating_add((!bare).into());
            self.note_waiting(sender);
        }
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
        let queue = self.queues[peer as usize]
            .get_or_insert_with(|| first_contact(&mut self.contacts, peer));
        let has_room = queue.packets_in_flight < most;
        let Some(&slot) = self.free_slots.last().filter(|_| has_room) else { return Ok(false) };
        let mut span = self.slots.span(slot, PACKET_BYTES);
        // SAFETY: the slot is free, so neither the fabric nor anything else refers to it.
        let packet = unsafe { std::slice::from_raw_parts_mut(span.start, span.len) };
        let records_bytes = fill(&mut packet[HEADER_BYTES..]);
        let header = Header { sender: self.me, credit: queue.owed };
        span.len = header.seal(packet, HEADER_BYTES + records_bytes, self.checksums);
        let post =
            Post { op: self.first_op + slot, channel: Channel::Packet, peer: Some(peer), tag: 0 };
        // SAFETY: if the send stays pending, the slot stays off the free list until it completes.
        let posted = unsafe { backend.send(post, span) }?;
        if posted == Posted::Pending {
            self.free_slots.pop();
            self.slot_peers[slot as usize] = peer;
            queue.packets_in_flight += 1;
        }
        if posted != Posted::Again && self.window.is_some() {
            (queue.debt, queue.owed) = (queue.debt + u8::from(records_bytes > 0), 0);
        }
        Ok(posted != Posted::Again)
    }

    /// Posts the peer's backlog, as far as the limits and the fabric allow.
    pub(super) fn flush<B: Backend<Registration = R>>(
        &mut self,
        backend: &mut B,
        peer: u32,
    ) -> Result<(), Fault> {
        let window = self.window;
        while self.of(peer).has_credit(window)
            && let Some(page) = self.of(peer).backlog.pop_front()
        {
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
        if self.owes_credit(peer) {
            self.post(backend, peer, |_| 0)?;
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
        let (owes, queue) = (self.owes_credit(peer), self.of(peer));
        if !queue.listed && (owes || !queue.backlog.is_empty() || !queue.bulk.is_empty()) {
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
}

#[cold]
fn first_contact(contacts: &mut Vec<u32>, peer: u32) -> Box<Queue> {
    contacts.push(peer);
    Box::default()
}
