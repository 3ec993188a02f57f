//! Sending a packet that passes through none of the protocol's pages and queues.
//!
//! A back end may lend the packet's memory. If it lends none, but its short sends mostly end at once, the packet is written into
//! the link's *draft* and sent from there. When such a send does not end at once, the draft becomes an ordinary packet in flight.

use fabric_contract::copying::Stores;
use fabric_contract::{Capabilities, Fabric, Lane, Post, Posted, Span};

use super::Link;
use crate::protocol::{Injection, Injector, Packet};

/// A longer packet gains nothing by the draft.
const DRAFT_BYTES: usize = 256;

/// Room for the longest packet that is sent from the draft.
pub(super) fn new_draft<B: Fabric>(fabric: &Capabilities) -> Vec<u8> {
    let has_use = B::SENDS_AT_ONCE && !fabric.registers_packets;
    vec![0; if has_use { fabric.instant_bytes.min(DRAFT_BYTES) } else { 0 }]
}

impl<B: Fabric> Link<B> {
    #[inline(always)]
    fn send_draft(&mut self, peer: u32, len: usize) -> Injection {
        let op = self.packet_op(self.lent.packets.vacant_key());
        let post = Post { op, lane: Lane::Packet, peer: Some(peer), tag: 0 };
        let span = Span { start: self.draft.as_mut_ptr(), len, registration: Default::default() };
        // SAFETY: the draft has `len` bytes. If the send may be pending, they are kept under its key or leaked, and do not move.
        match unsafe { self.backend.send(post, span) } {
            Ok(Posted::Done) => Injection::Sent,
            Ok(Posted::Again) => Injection::Declined,
            Ok(Posted::Pending) => {
                self.keep_draft(peer, len);
                Injection::InFlight
            }
            // The usual way meets the fault too, and can report it to the program's call.
            Err(fault) => {
                std::mem::forget(self.take_draft());
                self.defer(fault);
                Injection::Declined
            }
        }
    }

    /// Puts another in its place.
    #[cold]
    fn take_draft(&mut self) -> Vec<u8> {
        let next = vec![0; self.draft.len()];
        std::mem::replace(&mut self.draft, next)
    }

    /// Makes the draft a packet in flight.
    #[cold]
    fn keep_draft(&mut self, peer: u32, len: usize) {
        let mut bytes = self.take_draft();
        bytes.truncate(len);
        self.keep_packet(Packet::injected(peer, bytes));
    }
}

impl<B: Fabric> Injector for Link<B> {
    #[inline(always)]
    fn inject(
        &mut self,
        peer: u32,
        len: usize,
        mut write: impl FnMut(&mut [u8], Stores),
    ) -> Injection {
        // The compiler's own adapter from `FnMut` to `FnOnce` would stay a call.
        let is_sent = self.backend.inject(
            peer,
            len,
            #[inline(always)]
            |room, stores| write(room, stores),
        );
        if is_sent {
            return Injection::Sent;
        }
        // Behind a packet that is in flight, the next is likely to stay there too.
        let is_promising = B::SENDS_AT_ONCE && self.lent.packets.is_empty();
        match self.draft.get_mut(..len) {
            Some(room) if is_promising => write(room, Stores::Cached),
            _ => return Injection::Declined,
        }
        self.send_draft(peer, len)
    }
}
