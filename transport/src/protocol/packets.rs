//! When packets leave.
//!
//! Each peer has its own queue, so a stuck peer blocks no other. An urgent record makes its peer *ready*, and the queue
//! leaves at once. A batched record, or a packet that the fabric refuses, leaves its peer *waiting* until the port next
//! polls the fabric. Meanwhile later records share the packet, so batching also happens by itself under load.
//!
//! An urgent message with nothing before it passes no queue: it is written *directly* into the packet that leaves next.
//! Where an [`Injector`] allows, that packet lies in the fabric's own memory.
//!
//! A fabric that can hold only so many unexpected packets gives each peer a window of them. That credit comes back in
//! every header, and in a bare header when half a window is owed.

use std::collections::VecDeque;

use super::injector::{Injection, Injector};
use super::page::{Contents, Page, Pages};
use super::peer::Peers;
use super::wire::{CHECKSUM_BYTES, HEADER_BYTES, Head, Header, total_len};
use fabric_contract::Capabilities;
use fabric_contract::limits::{PACKETS_IN_FLIGHT, PACKETS_TO_PEER};

/// Each bare header returns half a window, so no more than this many are on their way.
const BARE_HEADERS: usize = 2;
/// With batches open for more peers than this, the oldest leaves.
const OPEN_BATCHES: usize = 1024;

/// The packets for one peer.
#[derive(Default)]
pub(super) struct PacketQueue {
    pages: VecDeque<Page>,
    in_flight: usize,
    /// Those in flight that the fabric would have sent at once, if it could.
    held_up: u8,
    /// Whether the program has waited in vain for the queue to move, and no packet has left since.
    pub(super) is_stuck: bool,
    /// Packets sent and received that credit has not come or gone for.
    debt: u8,
    owed: u8,
    /// Whether even the last page is to leave, full or not.
    is_urgent: bool,
    is_ready: bool,
    is_waiting: bool,
    pub(super) was_sent_to: bool,
    /// Whether the peer is lost, so that its records are dropped.
    pub(super) is_lost: bool,
}

impl PacketQueue {
    pub(super) fn is_busy(&self) -> bool {
        self.in_flight > 0 || !self.pages.is_empty()
    }

    /// Whether a packet gets no further unless the port polls.
    pub(super) fn needs_polling(&self) -> bool {
        self.held_up > 0 || !self.pages.is_empty()
    }
}

/// A sealed page, on its way to the fabric.
#[derive(Clone)]
pub(crate) struct Packet {
    pub(crate) peer: u32,
    pub(crate) page: Page,
    credit: u8,
}

impl Packet {
    /// One whose injection is [in flight](Injection::InFlight).
    pub(crate) fn injected(peer: u32, bytes: Vec<u8>) -> Self {
        Self { peer, page: Box::new(Contents { bytes, ..Contents::default() }), credit: 0 }
    }
}

/// The schedule of all peers' packets.
pub(super) struct Packets {
    pub(super) pages: Pages,
    me: u32,
    checksums: bool,
    instant_bytes: usize,
    /// The packets that may be on their way to a peer, if the fabric needs a limit.
    window: Option<u8>,
    direct: Option<Packet>,
    ready: VecDeque<u32>,
    waiting: VecDeque<u32>,
    in_flight: usize,
    /// Pages that hold the result of a wave, and have not left.
    pub(super) unsent_results: usize,
}

impl Packets {
    pub(super) fn new(me: u32, peers: u32, fabric: &Capabilities, checksums: bool) -> Self {
        let Capabilities { packet_bytes, instant_bytes, most_unexpected, .. } = *fabric;
        let share =
            |most: usize| (most / peers as usize).saturating_sub(BARE_HEADERS).clamp(2, 254);
        Self {
            pages: Pages::new(packet_bytes),
            me,
            checksums,
            instant_bytes,
            window: most_unexpected.map(|most| share(most) as u8 & !1),
            direct: None,
            ready: VecDeque::new(),
            waiting: VecDeque::new(),
            in_flight: 0,
            unsent_results: 0,
        }
    }

    #[inline(always)]
    pub(super) fn push(
        &mut self,
        peer: u32,
        queue: &mut PacketQueue,
        head: &Head,
        pieces: &[&[u8]],
        is_urgent: bool,
    ) {
        if queue.is_lost {
            return;
        }
        let pages_before = queue.pages.len();
        self.pages.append(&mut queue.pages, head, pieces, |_| true);
        queue.is_urgent |= is_urgent;
        if is_urgent || (pages_before > 0 && queue.pages.len() > pages_before) {
            self.make_ready(peer, queue);
        } else {
            self.make_waiting(peer, queue);
        }
    }

    /// Whether a packet for this queue's peer would be the next to leave.
    #[inline(always)]
    pub(super) fn is_clear(&self, queue: &PacketQueue) -> bool {
        self.direct.is_none()
            && queue.pages.is_empty()
            && !queue.is_lost
            && self.in_flight < PACKETS_TO_PEER.min(PACKETS_IN_FLIGHT / 2)
            && self.window.is_none_or(|window| queue.debt < window)
    }

    /// Makes the packet that leaves next. The way must be clear.
    #[inline(always)]
    pub(super) fn push_directly(
        &mut self,
        peer: u32,
        queue: &mut PacketQueue,
        head: &Head,
        pieces: &[&[u8]],
        fabric: &mut impl Injector,
    ) {
        queue.debt += u8::from(self.window.is_some());
        let body_bytes = total_len(pieces);
        let len = HEADER_BYTES + head.len() + body_bytes;
        let injection = if self.checksums {
            Injection::Declined
        } else {
            fabric.inject(
                peer,
                len,
                #[inline(always)]
                |room, stores| {
                    let (header, record) = room.split_at_mut(HEADER_BYTES);
                    let credit = queue.owed;
                    header.copy_from_slice(&Header { sender: self.me, credit }.encode(len));
                    head.write_into(pieces, body_bytes, record, stores);
                },
            )
        };
        match injection {
            Injection::Sent => queue.is_stuck = false,
            Injection::InFlight => {
                self.pages.queued_bytes += len - HEADER_BYTES;
                self.count_in_flight(queue, len);
            }
            Injection::Declined => {
                let page = self.pages.with_record(head, pieces);
                self.direct = Some(self.seal(peer, queue, page));
            }
        }
        queue.owed = 0;
        queue.was_sent_to = true;
    }

    #[inline(always)]
    pub(super) fn poll_direct(&mut self) -> Option<Packet> {
        self.direct.take()
    }

    #[inline(always)]
    fn seal(&mut self, peer: u32, queue: &mut PacketQueue, mut page: Page) -> Packet {
        queue.was_sent_to = true;
        let credit = std::mem::take(&mut queue.owed);
        Header { sender: self.me, credit }.seal(&mut page.bytes, self.checksums);
        self.count_in_flight(queue, page.bytes.len());
        Packet { peer, page, credit }
    }

    #[inline(always)]
    fn count_in_flight(&mut self, queue: &mut PacketQueue, len: usize) {
        queue.in_flight += 1;
        queue.held_up += u8::from(len <= self.instant_bytes);
        self.in_flight += 1;
    }

    /// Queues a whole page, which has waited for credit.
    pub(super) fn push_page(&mut self, peer: u32, queue: &mut PacketQueue, page: Page) {
        queue.pages.push_back(page);
        queue.is_urgent = true;
        self.make_ready(peer, queue);
    }

    /// Drops the pages of a peer that is lost.
    pub(super) fn write_off(&mut self, queue: &mut PacketQueue) {
        queue.is_lost = true;
        queue.owed = 0;
        queue.pages.drain(..).for_each(|page| self.discard(page));
    }

    #[inline(always)]
    fn discard(&mut self, page: Page) {
        self.unsent_results -= usize::from(page.holds_result);
        self.pages.recycle(page);
    }

    /// Queues a control record for a peer that is lost, whatever its window.
    pub(super) fn push_notice(&mut self, peer: u32, queue: &mut PacketQueue, body: &[u8]) {
        if queue.pages.is_empty() {
            queue.debt = 0;
            let page = self.pages.with_record(&Head::Control, &[body]);
            self.push_page(peer, queue, page);
        }
    }

    /// Notes that the record which was last pushed is the result of a wave.
    pub(super) fn mark_result(&mut self, queue: &mut PacketQueue) {
        if let Some(page) = queue.pages.back_mut().filter(|page| !page.holds_result) {
            page.holds_result = true;
            self.unsent_results += 1;
        }
    }

    #[inline]
    fn make_ready(&mut self, peer: u32, queue: &mut PacketQueue) {
        if !std::mem::replace(&mut queue.is_ready, true) {
            self.ready.push_back(peer);
        }
    }

    #[inline]
    fn make_waiting(&mut self, peer: u32, queue: &mut PacketQueue) {
        if !std::mem::replace(&mut queue.is_waiting, true) {
            self.waiting.push_back(peer);
        }
    }

    /// Makes the peers that have waited longest ready, until only so many wait.
    fn hurry(&mut self, peers: &mut Peers, left_waiting: usize) {
        while self.waiting.len() > left_waiting
            && let Some(peer) = self.waiting.pop_front()
        {
            let queue = &mut peers.get(peer).packets;
            queue.is_waiting = false;
            queue.is_urgent = true;
            self.make_ready(peer, queue);
        }
    }

    /// Sends the oldest batch, if too many are open.
    #[inline]
    pub(super) fn limit_batches(&mut self, peers: &mut Peers) {
        if self.waiting.len() > OPEN_BATCHES {
            self.hurry(peers, self.waiting.len() - 1);
        }
    }

    /// Closes every batch, and gives refused packets another try.
    pub(super) fn retry(&mut self, peers: &mut Peers) {
        self.hurry(peers, 0);
    }

    #[inline]
    pub(super) fn has_ready(&self) -> bool {
        self.direct.is_some() || !self.ready.is_empty()
    }

    #[inline]
    pub(super) fn has_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    #[inline]
    pub(super) fn is_busy(&self) -> bool {
        self.in_flight > 0 || self.has_ready() || self.has_waiting()
    }

    /// The next packet to hand to the fabric.
    #[inline(always)]
    pub(super) fn poll(&mut self, peers: &mut Peers) -> Option<Packet> {
        if self.direct.is_some() {
            return self.direct.take();
        }
        loop {
            let peer = *self.ready.front()?;
            let queue = &mut peers.get(peer).packets;
            let page = self.next_page(queue);
            let owes_credit = self.window.is_some_and(|window| queue.owed >= window / 2);
            if page.is_none() || queue.pages.is_empty() {
                self.ready.pop_front();
                queue.is_ready = false;
                queue.is_urgent &= !queue.pages.is_empty();
            }
            let Some(page) = page else {
                if owes_credit || !queue.pages.is_empty() {
                    self.make_waiting(peer, queue);
                }
                continue;
            };
            return Some(self.seal(peer, queue, page));
        }
    }

    #[inline]
    fn next_page(&mut self, queue: &mut PacketQueue) -> Option<Page> {
        // The last places go one to a peer, so that a few stuck peers cannot take them all.
        let most = if self.in_flight < PACKETS_IN_FLIGHT / 2 { PACKETS_TO_PEER } else { 1 };
        if queue.in_flight >= most || self.in_flight == PACKETS_IN_FLIGHT {
            return None;
        }
        let is_due = queue.pages.len() > usize::from(!queue.is_urgent);
        match self.window {
            None if is_due => queue.pages.pop_front(),
            Some(window) if is_due && queue.debt < window => {
                queue.debt += 1;
                queue.pages.pop_front()
            }
            Some(window) if queue.owed >= window / 2 => Some(self.pages.take()),
            _ => None,
        }
    }

    #[inline]
    fn unseal(&mut self, queue: &mut PacketQueue, page: &mut Page) {
        queue.in_flight -= 1;
        queue.held_up -= u8::from(page.bytes.len() <= self.instant_bytes);
        self.in_flight -= 1;
        if self.checksums {
            page.bytes.truncate(page.bytes.len() - CHECKSUM_BYTES);
        }
    }

    /// The fabric is done with the packet.
    #[inline(always)]
    pub(super) fn handle_sent(&mut self, queue: &mut PacketQueue, mut packet: Packet) {
        self.unseal(queue, &mut packet.page);
        queue.is_stuck = false;
        self.discard(packet.page);
    }

    /// The fabric cannot take the packet now.
    pub(super) fn handle_refused(&mut self, queue: &mut PacketQueue, packet: Packet) {
        let Packet { peer, mut page, credit } = packet;
        self.unseal(queue, &mut page);
        queue.owed += if queue.is_lost { 0 } else { credit };
        if page.bytes.len() == HEADER_BYTES || queue.is_lost {
            self.discard(page);
        } else {
            queue.debt -= u8::from(self.window.is_some());
            queue.pages.push_front(page);
        }
        if self.ready.front() == Some(&peer) {
            self.ready.pop_front();
            queue.is_ready = false;
        }
        self.make_waiting(peer, queue);
    }

    /// Books the credit that a packet brings, and that which it earns unless it is bare.
    #[inline]
    pub(super) fn handle_arrival(
        &mut self,
        queue: &mut PacketQueue,
        header: Header,
        is_bare: bool,
    ) {
        let Some(window) = self.window else { return };
        queue.debt = queue.debt.saturating_sub(header.credit);
        queue.owed = queue.owed.saturating_add((!is_bare).into());
        if queue.owed >= window / 2 {
            self.make_waiting(header.sender, queue);
        }
    }
}

#[cfg(test)]
mod tests {
    use fabric_contract::copying::Stores;

    use super::*;

    fn packets(most_unexpected: Option<usize>) -> Packets {
        let identity = fabric_contract::Identity {
            rank: 0,
            ranks: 2,
            ranks_on_node: 1,
            cores_on_node: 1,
            backend: "",
        };
        let fabric = Capabilities::new(identity, crate::Strategy::Announce);
        Packets::new(0, 2, &Capabilities { most_unexpected, ..fabric }, false)
    }

    fn push(packets: &mut Packets, peers: &mut Peers, len: usize, is_urgent: bool) {
        packets.push(1, &mut peers.get(1).packets, &Head::Control, &[&vec![0; len]], is_urgent);
    }

    /// The lengths of the packets that leave now.
    fn drain(packets: &mut Packets, peers: &mut Peers) -> Vec<usize> {
        let mut lengths = Vec::new();
        while let Some(packet) = packets.poll(peers) {
            lengths.push(packet.page.bytes.len());
            packets.handle_sent(&mut peers.get(1).packets, packet);
        }
        lengths
    }

    #[test]
    fn a_batch_leaves_when_it_is_full_or_retried_and_a_refused_packet_is_shared() {
        let mut packets = packets(None);
        let mut peers = Peers::new(2).unwrap();
        (0..3).for_each(|_| push(&mut packets, &mut peers, 1496, false));
        assert_eq!(drain(&mut packets, &mut peers), [3008]);
        packets.retry(&mut peers);
        let packet = packets.poll(&mut peers).unwrap();
        packets.handle_refused(&mut peers.get(1).packets, packet);
        assert!(packets.poll(&mut peers).is_none());
        push(&mut packets, &mut peers, 96, true);
        assert_eq!(drain(&mut packets, &mut peers), [1608]);
        assert_eq!(packets.pages.queued_bytes, 0);
    }

    #[test]
    fn an_injected_packet_that_stays_in_flight_needs_polling_until_it_has_left() {
        struct Slow(Vec<u8>);
        impl Injector for Slow {
            fn inject(
                &mut self,
                _: u32,
                len: usize,
                mut write: impl FnMut(&mut [u8], Stores),
            ) -> Injection {
                self.0.resize(len, 0);
                write(&mut self.0, Stores::Cached);
                Injection::InFlight
            }
        }
        let mut packets = packets(None);
        let mut queue = PacketQueue::default();
        let mut fabric = Slow(Vec::new());
        packets.push_directly(1, &mut queue, &Head::Control, &[&[7; 100]], &mut fabric);
        assert!(queue.needs_polling() && packets.is_busy() && !packets.has_ready());
        packets.handle_sent(&mut queue, Packet::injected(1, fabric.0));
        assert!(!queue.is_busy() && !queue.needs_polling() && !packets.is_busy());
        assert_eq!(packets.pages.queued_bytes, 0);
    }

    #[test]
    fn a_fabric_that_holds_few_packets_gets_no_more_and_credit_needs_no_room() {
        let mut packets = packets(Some(8));
        let mut peers = Peers::new(2).unwrap();
        (0..4).for_each(|_| push(&mut packets, &mut peers, 2996, true));
        assert_eq!(drain(&mut packets, &mut peers), [3008; 2]);
        packets.handle_arrival(&mut peers.get(1).packets, Header { sender: 1, credit: 0 }, false);
        packets.retry(&mut peers);
        assert_eq!(drain(&mut packets, &mut peers), [HEADER_BYTES]);
        packets.handle_arrival(&mut peers.get(1).packets, Header { sender: 1, credit: 1 }, true);
        packets.retry(&mut peers);
        assert_eq!(drain(&mut packets, &mut peers), [3008]);
    }
}
