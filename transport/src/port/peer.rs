//! What a port knows of each peer, and the windows that bound what it sends unasked.

use std::collections::VecDeque;

use bytemuck::Zeroable;

use crate::{Address, Error, Event};

/// What a record is charged beyond its payload, for the fabric's own header and queue entry.
const OVERHEAD_BYTES: usize = 32;

/// What a record with this much payload takes of a window.
#[inline]
pub(super) fn cost(payload_bytes: usize) -> u32 {
    (payload_bytes + OVERHEAD_BYTES) as u32
}

#[derive(Zeroable)]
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
    /// Whether the peer is in `Peers::known`.
    is_known: bool,
    pub(super) silent_ticks: u8,
}

pub(super) struct Peers {
    /// Its pages are untouched until one of their peers is.
    peers: Vec<Peer>,
    /// The peers that have been heard or sent to. Only these can need watching.
    pub(super) known: Vec<u32>,
    /// The size of each window.
    pub(super) window: u32,

    /// Peers whose send was refused by a limit on the whole port.
    crowded_out: Vec<(u32, Address)>,
}

impl Peers {
    pub(super) fn new(count: u32, unasked_bytes: usize) -> Result<Self, Error> {
        let window = (unasked_bytes / count as usize).clamp(512, 64 << 10) as u32;
        Ok(Self {
            peers: crate::buffer::table(count)?,
            known: Vec::new(),
            window,
            crowded_out: Vec::new(),
        })
    }

    /// The largest payload that travels unasked. Credit comes back by the quarter window, so a
    /// record of up to half a window always gets its turn.
    pub(super) fn largest_eager(&self) -> usize {
        self.window as usize / 2 - OVERHEAD_BYTES
    }

    #[inline(always)]
    pub(super) fn hear(&mut self, peer: u32) {
        self.get(peer).heard = true;
        self.know(peer);
    }

    #[inline(always)]
    pub(super) fn know(&mut self, peer: u32) {
        if !self.get(peer).is_known {
            self.get(peer).is_known = true;
            self.known.push(peer);
        }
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
