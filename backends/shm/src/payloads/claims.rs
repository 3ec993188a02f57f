//! How the two ends of a long payload share its copy, so that neither waits for the other to begin.
//!
//! The payload is cut into pieces. One word on the receiver's card says which are unclaimed. The receiver claims from the front, and
//! the sender from the back, until they meet. Each claim takes a share of what is left, so there are few, and the two end together.
//!
//! The word only hands out ranges. The records before and after a copy order its bytes.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use bytemuck::{Pod, Zeroable};

/// The longest payload has 2¹⁵ of these.
const PIECE_BYTES: usize = 64 << 10;
/// A claim takes one in so many of the pieces that are left.
const SHARES: u16 = 4;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Unclaimed {
    /// Tells this payload from the receiver's earlier ones, whose senders may come late.
    serial: u32,
    front: u16,
    back: u16,
}

/// The claims on one payload.
#[derive(Clone, Copy)]
pub(crate) struct Claims<'a> {
    pub(crate) word: &'a AtomicU64,
    pub(crate) serial: u32,
    pub(crate) len: usize,
}

impl<'a> Claims<'a> {
    /// For the receiver, once no piece of its last payload is unclaimed.
    pub(crate) fn open(word: &'a AtomicU64, len: usize) -> Self {
        let last: Unclaimed = bytemuck::cast(word.load(Relaxed));
        let serial = last.serial.wrapping_add(1);
        let back = len.div_ceil(PIECE_BYTES).try_into().expect("a payload is below 2 GiB");
        word.store(bytemuck::cast(Unclaimed { serial, front: 0, back }), Relaxed);
        Self { word, serial, len }
    }

    /// The receiver's next bytes, if any are left.
    pub(crate) fn claim_front(self) -> Option<Range<usize>> {
        let before = self.update(|left| Unclaimed { front: left.front + share(left), ..left })?;
        Some(self.offset(before.front)..self.offset(before.front + share(before)))
    }

    /// The sender's next bytes, if any are left.
    pub(crate) fn claim_back(self) -> Option<Range<usize>> {
        let before = self.update(|left| Unclaimed { back: left.back - share(left), ..left })?;
        Some(self.offset(before.back - share(before))..self.offset(before.back))
    }

    /// Gives the receiver all that is left. Returns whether the sender has claimed anything.
    pub(crate) fn close(self) -> bool {
        self.update(|left| Unclaimed { front: left.back, ..left });
        let met: Unclaimed = bytemuck::cast(self.word.load(Relaxed));
        self.offset(met.back) < self.len
    }

    /// Returns what was unclaimed before the change, unless that was nothing.
    fn update(self, change: impl Fn(Unclaimed) -> Unclaimed) -> Option<Unclaimed> {
        let before = self.word.fetch_update(Relaxed, Relaxed, |word| {
            let left: Unclaimed = bytemuck::cast(word);
            let is_open = left.serial == self.serial && left.front < left.back;
            is_open.then(|| bytemuck::cast(change(left)))
        });
        before.ok().map(bytemuck::cast)
    }

    fn offset(self, piece: u16) -> usize {
        (usize::from(piece) * PIECE_BYTES).min(self.len)
    }
}

fn share(left: Unclaimed) -> u16 {
    (left.back - left.front).div_ceil(SHARES)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn in_any_order_of_claims_the_two_ends_meet_with_no_gap_and_no_overlap() {
        let word = AtomicU64::new(0);
        for len in [1, PIECE_BYTES, 5 * PIECE_BYTES + 1, 1_000_000, i32::MAX as usize] {
            for turns in 0..256u32 {
                let claims = Claims::open(&word, len);
                let mut left = 0..len;
                for turn in (0..8).cycle() {
                    if turns >> turn & 1 == 0 {
                        let Some(claimed) = claims.claim_front() else { break };
                        assert_eq!(claimed.start, left.start);
                        left.start = claimed.end;
                    } else {
                        let Some(claimed) = claims.claim_back() else { break };
                        assert_eq!(claimed.end, left.end);
                        left.end = claimed.start;
                    }
                }
                assert_eq!(left.start, left.end);
                assert_eq!(claims.close(), left.end < len);
            }
        }
    }

    #[test]
    fn a_late_sender_gets_nothing_of_its_own_payload_or_of_the_next() {
        let word = AtomicU64::new(0);
        let late = Claims::open(&word, 1_000_000);
        assert!(!late.close());
        assert_eq!(late.claim_back(), None);
        let next = Claims::open(&word, 1_000_000);
        assert_eq!(late.claim_back(), None);
        assert!(next.claim_back().is_some());
    }
}
