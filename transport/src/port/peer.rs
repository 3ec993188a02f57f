//! What a port knows of each peer, and the windows that bound what it sends unasked.

use std::collections::VecDeque;

use crate::config::OFFERS_TO_PEER;
use crate::{Address, Event};

/// The least that a record is charged beyond its payload, for the fabric's own header and queue entry.
const OVERHEAD_BYTES: usize = 32;

#[derive(Default)]
pub(super) struct Peer {
    /// The cost of small deliveries sent, until it comes back as credit.
    pub(super) delivery_debt: u32,
    /// The cost of small deliveries received, until it is sent back as credit.
    pub(super) credit_owed: u32,
    /// The cost of open requests.
    pub(super) request_debt: u32,
    /// Large deliveries that have not left yet.
    pub(super) offers: u32,
    /// Payloads that were granted to the peer and have not arrived.
    pub(super) granted_bytes: usize,
    /// Acknowledgements, granted payloads and greetings that are due from the peer.
    pub(super) due: u32,
    /// A send to the peer was refused, and `Event::Room` has not followed yet.
    pub(super) refused: bool,
    /// Whether anything came from the peer since the last tick of the watch.
    pub(super) heard: bool,
    pub(super) pinged: bool,
    pub(super) silent_ticks: u8,
}

pub(super) struct Peers {
    peers: Vec<Peer>,
    /// The size of each window.
    pub(super) window: u32,
    /// What a record is charged beyond its payload.
    overhead: usize,
    /// The most large deliveries that may wait for one peer.
    pub(super) most_offers: u32,
    /// Peers whose send was refused by a limit on the whole port.
    crowded_out: Vec<(u32, Address)>,
}

impl Peers {
    pub(super) fn new(count: u32, unasked_bytes: usize, most_unexpected: Option<usize>) -> Self {
        let window = (unasked_bytes / count as usize).clamp(512, 64 << 10) as u32;
        // Deliveries, requests, their answers and the protocol's own records each get a quarter.
        let records = most_unexpected.map_or(usize::MAX, |most| (most / count as usize / 4).max(4));
        let overhead = OVERHEAD_BYTES.max(window as usize / records);
        Self {
            peers: (0..count).map(|_| Peer::default()).collect(),
            window,
            overhead,
            most_offers: OFFERS_TO_PEER.min(records) as u32,
            crowded_out: Vec::new(),
        }
    }

    /// The largest payload that travels unasked. Credit comes back by the quarter window, so a
    /// record of up to half a window always gets its turn.
    pub(super) fn largest_eager(&self) -> usize {
        self.window as usize / 2 - self.overhead
    }

    /// What a record with this much payload takes of a window.
    #[inline]
    pub(super) fn cost(&self, payload_bytes: usize) -> u32 {
        (payload_bytes + self.overhead) as u32
    }

    #[inline]
    pub(super) fn get(&mut self, peer: u32) -> &mut Peer {
        &mut self.peers[peer as usize]
    }

    /// Notes a refusal by a limit on the whole port.
    pub(super) fn crowd_out(&mut self, peer: u32, address: Address) {
        if !self.crowded_out.contains(&(peer, address)) {
            self.crowded_out.push((peer, address));
        }
    }

    /// Something that was sent to `peer` has ended: tells of the room that it leaves.
    #[inline]
    pub(super) fn make_room(&mut self, peer: u32, to: Address, events: &mut VecDeque<Event>) {
        if std::mem::take(&mut self.get(peer).refused) {
            events.push_back(Event::Room { to });
        }
        while let Some((_, to)) = self.crowded_out.pop() {
            events.push_back(Event::Room { to });
        }
    }
}
