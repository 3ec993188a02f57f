//! The outer perfect shuffle of each 64-bit word, which slice files need.

use super::simd::{Simd, Work};
use crate::Node;

/// It first takes the bytes of a word's halves in turns. These are the sources of two words' bytes for that, and for its reverse.
const BYTES_IN_TURNS: [u8; 16] = [0, 4, 1, 5, 2, 6, 3, 7, 8, 12, 9, 13, 10, 14, 11, 15];
const BYTES_BY_HALF: [u8; 16] = [0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15];

/// The masks and the distances of the exchanges that follow, from the widest to the narrowest.
const EXCHANGES: [(u64, u64); 3] =
    [(0x00f0_00f0_00f0_00f0, 4), (0x0c0c_0c0c_0c0c_0c0c, 2), (0x2222_2222_2222_2222, 1)];

pub(super) struct Shuffle<'a> {
    pub(super) nodes: &'a mut [Node],
    pub(super) is_reversed: bool,
}

impl Work for Shuffle<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let [wide, middle, narrow] = EXCHANGES;
        for node in self.nodes {
            let mut v = s.load(node);
            if self.is_reversed {
                v = exchange(s, exchange(s, exchange(s, v, narrow), middle), wide);
                v = s.look_up(v, s.repeat(BYTES_BY_HALF));
            } else {
                v = s.look_up(v, s.repeat(BYTES_IN_TURNS));
                v = exchange(s, exchange(s, exchange(s, v, wide), middle), narrow);
            }
            s.store(node, v);
        }
    }
}

#[inline(always)]
fn exchange<S: Simd>(s: S, v: S::V, (mask, distance): (u64, u64)) -> S::V {
    let differ = s.and(s.xor(v, s.shr(v, s.splat(distance))), s.splat(mask));
    s.xor(s.xor(v, differ), s.shl(differ, s.splat(distance)))
}
