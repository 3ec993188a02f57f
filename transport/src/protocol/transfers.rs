//! When large payloads leave.
//!
//! A payload whose receive is posted leaves as soon as the limits allow. They keep the fabric's queues from
//! overflowing, and keep a packet from waiting behind more than half a megabyte. A payload that is sent ahead moves only
//! when its receiver pulls it, so it passes them by.

use std::collections::VecDeque;

use super::peer::Peers;
use crate::Shared;
use fabric_contract::Lane;
use fabric_contract::limits::{BULK_BYTES_TO_PEER, BULK_IN_FLIGHT, BULK_TO_PEER};

/// Where the payload of a transfer lies.
#[derive(Clone)]
pub(crate) enum TransferData {
    Pooled(Shared),
    /// In the program's slice, whose loan the link has. There is one at a time.
    Lent {
        len: usize,
    },
}

impl TransferData {
    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Pooled(bytes) => bytes.len(),
            Self::Lent { len } => *len,
        }
    }

    pub(crate) fn pooled(&self) -> Option<&Shared> {
        match self {
            Self::Pooled(bytes) => Some(bytes),
            Self::Lent { .. } => None,
        }
    }
}

/// A payload, and the receive that it is for.
#[derive(Clone)]
pub(crate) struct Transfer {
    pub(crate) peer: u32,
    pub(crate) lane: Lane,
    pub(crate) tag: u32,
    pub(crate) payload: TransferData,
    /// The key of its offer, unless it is an answer for a receive that its asker has posted.
    pub(super) offer: Option<u32>,
}

/// The payloads for one peer.
#[derive(Default)]
pub(super) struct TransferQueue {
    queued: VecDeque<Transfer>,
    in_flight: usize,
    bytes_in_flight: usize,
    is_crowded_out: bool,
}

impl TransferQueue {
    pub(super) fn is_busy(&self) -> bool {
        self.in_flight > 0 || !self.queued.is_empty()
    }
}

#[derive(Default)]
pub(super) struct Transfers {
    ready: VecDeque<Transfer>,
    /// Those that count against the limits, from when they are ready.
    in_flight: usize,
    /// The peers that only the limit on the whole port holds back.
    crowded_out: VecDeque<u32>,
}

impl Transfers {
    pub(super) fn push(&mut self, peers: &mut Peers, transfer: Transfer) {
        if transfer.lane == Lane::Ahead {
            return self.ready.push_back(transfer);
        }
        let peer = transfer.peer;
        let queue = &mut peers.get(peer).transfers;
        queue.queued.push_back(transfer);
        self.admit(peer, queue);
    }

    fn admit(&mut self, peer: u32, queue: &mut TransferQueue) {
        while queue.in_flight < BULK_TO_PEER
            && queue.bytes_in_flight < BULK_BYTES_TO_PEER
            && !queue.queued.is_empty()
        {
            // The last places go one to a peer. A peer that has one is served again when that ends.
            if self.in_flight >= BULK_IN_FLIGHT / 2 && queue.in_flight > 0 {
                return;
            }
            if self.in_flight == BULK_IN_FLIGHT {
                if !std::mem::replace(&mut queue.is_crowded_out, true) {
                    self.crowded_out.push_back(peer);
                }
                return;
            }
            let transfer = queue.queued.pop_front().expect("the queue is not empty");
            queue.in_flight += 1;
            queue.bytes_in_flight += transfer.payload.len();
            self.in_flight += 1;
            self.ready.push_back(transfer);
        }
    }

    #[inline]
    pub(super) fn has_ready(&self) -> bool {
        !self.ready.is_empty()
    }

    pub(super) fn poll(&mut self) -> Option<Transfer> {
        self.ready.pop_front()
    }

    pub(super) fn is_busy(&self) -> bool {
        self.in_flight > 0
    }

    pub(super) fn handle_sent(&mut self, peers: &mut Peers, transfer: &Transfer) {
        if transfer.lane == Lane::Ahead {
            return;
        }
        let queue = &mut peers.get(transfer.peer).transfers;
        queue.in_flight -= 1;
        queue.bytes_in_flight -= transfer.payload.len();
        self.in_flight -= 1;
        while self.in_flight < BULK_IN_FLIGHT
            && let Some(peer) = self.crowded_out.pop_front()
        {
            let queue = &mut peers.get(peer).transfers;
            queue.is_crowded_out = false;
            self.admit(peer, queue);
        }
        self.admit(transfer.peer, &mut peers.get(transfer.peer).transfers);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_payload_leaves_within_the_limits() {
        let payload = crate::Pool::new(100_000, 1).unwrap().take_full().unwrap().freeze();
        let payload = TransferData::Pooled(payload);
        let mut peers = Peers::new(200).unwrap();
        let mut transfers = Transfers::default();
        for peer in (0..200).flat_map(|peer| [peer; 10]) {
            transfers.push(
                &mut peers,
                Transfer { peer, lane: Lane::Exact, tag: 0, payload: payload.clone(), offer: None },
            );
        }
        let mut sent = 0;
        while let Some(transfer) = transfers.poll() {
            assert!(transfers.in_flight <= BULK_IN_FLIGHT);
            assert!(
                peers.get(transfer.peer).transfers.bytes_in_flight
                    < BULK_BYTES_TO_PEER + payload.len()
            );
            transfers.handle_sent(&mut peers, &transfer);
            sent += 1;
        }
        assert_eq!(sent, 2000);
    }
}
