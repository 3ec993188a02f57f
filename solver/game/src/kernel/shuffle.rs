//! The outer perfect shuffle of each 64-bit word, which slice files need.

use super::simd::{Simd, Work};
use crate::Node;

/// The masks and the distances of its exchanges, from the widest to the narrowest.
const EXCHANGES: [(u64, u64); 5] = [
    (0x0000_0000_ffff_0000, 16),
    (0x0000_ff00_0000_ff00, 8),
    (0x00f0_00f0_00f0_00f0, 4),
    (0x0c0c_0c0c_0c0c_0c0c, 2),
    (0x2222_2222_2222_2222, 1),
];

pub(super) struct Shuffle<'a> {
    pub(super) nodes: &'a mut [Node],
    pub(super) is_reversed: bool,
}

impl Work for Shuffle<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let mut exchanges = EXCHANGES;
        if self.is_reversed {
            exchanges.reverse();
        }
        for node in self.nodes {
            let mut v = s.load(node);
            for (mask, distance) in exchanges {
                let differ = s.and(s.xor(v, s.shr(v, s.splat(distance))), s.splat(mask));
                v = s.xor(s.xor(v, differ), s.shl(differ, s.splat(distance)));
            }
            s.store(node, v);
        }
    }
}
