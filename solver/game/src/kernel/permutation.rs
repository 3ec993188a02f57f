//! The permutation of a node's bits under a symmetry of the board, as a short vector program.
//!
//! A byte shuffle can move the five high bits of a bit's index at will. Each of the three low bits
//! takes one exchange within 64-bit words. So every symmetry is a shuffle, three exchanges and
//! another shuffle, and the operands are found by running that program on the indices themselves.

use std::array::from_fn;
use std::sync::LazyLock;

use super::simd::Simd;
use crate::symmetry::Symmetry;

/// Swaps the bits under `mask` with those `distance` above them, in every 64-bit word.
#[derive(Clone, Copy)]
struct Exchange {
    mask: u64,
    distance: u64,
}

struct Program {
    before: [u8; 32],
    exchanges: [Exchange; 3],
    after: [u8; 32],
}

/// The bit of the image's node that belongs at `bit` of the original's.
fn source(symmetry: Symmetry, bit: usize) -> usize {
    let reverse = if symmetry.mirrors() { 3 } else { 0 };
    (0..4).map(|q| ((bit >> (2 * q) & 3) ^ reverse) << (2 * symmetry.place(q))).sum()
}

impl Program {
    fn new(symmetry: Symmetry) -> Self {
        // For each bit of the vector, where it has to go.
        let mut goal = [0; 256];
        (0..256).for_each(|bit| goal[source(symmetry, bit)] = bit);
        // The bit of the index that decides bit `b` of the goal.
        let decider = |goal: &[usize; 256], b: usize| {
            (0..8).find(|&i| (goal[0] ^ goal[1 << i]) == 1 << b).expect("index bits are permuted")
        };

        // Gather into one word the bytes whose bits will share a byte.
        let mut order: [usize; 5] = from_fn(|i| i + 3);
        order.sort_by_key(|&i| !(0..3).any(|b| decider(&goal, b) == i));
        let before: [u8; 32] =
            from_fn(|byte| (0..5).map(|i| (byte as u8 >> i & 1) << (order[i] - 3)).sum());
        goal = from_fn(|bit| goal[8 * usize::from(before[bit / 8]) + bit % 8]);

        let exchanges = from_fn(|b| {
            let low = 1 << b;
            let high = 1 << decider(&goal, b);
            let (pattern, distance) = match (low == high, goal[0] & low != 0) {
                (true, false) => return Exchange { mask: 0, distance: 0 },
                (true, true) => (0, low),
                (false, false) => (low, high - low),
                (false, true) => (0, high + low),
            };
            let lower = |bit: &usize| bit & (low | high) == pattern;
            (0..256).filter(lower).for_each(|bit| goal.swap(bit, bit + distance));
            let mask = (0..64).filter(lower).map(|bit| 1 << bit).sum();
            Exchange { mask, distance: distance as u64 }
        });

        let mut after = [0; 32];
        (0..32).for_each(|byte| after[goal[8 * usize::from(byte)] / 8] = byte);
        Self { before, exchanges, after }
    }
}

/// A symmetry's program, with its operands loaded.
pub(super) struct Permutation<S: Simd> {
    before: S::Shuffle,
    masks: [S::V; 3],
    distances: [S::V; 3],
    after: S::Shuffle,
}

impl<S: Simd> Permutation<S> {
    #[inline(always)]
    pub(super) fn new(s: S, symmetry: Symmetry) -> Self {
        static PROGRAMS: LazyLock<Vec<Program>> =
            LazyLock::new(|| Symmetry::all().map(Program::new).collect());
        let Program { before, exchanges: [a, b, c], after } = &PROGRAMS[symmetry.index()];
        Self {
            before: s.shuffle_by(before),
            masks: [s.splat(a.mask), s.splat(b.mask), s.splat(c.mask)],
            distances: [s.splat(a.distance), s.splat(b.distance), s.splat(c.distance)],
            after: s.shuffle_by(after),
        }
    }

    /// Takes a node of the image back to the original's frame, but for a shift on each coordinate.
    #[inline(always)]
    pub(super) fn apply(&self, s: S, node: S::V) -> S::V {
        let mut v = s.shuffle(node, self.before);
        for i in 0..3 {
            let differ = s.and(s.xor(v, s.shr(v, self.distances[i])), self.masks[i]);
            v = s.xor(s.xor(v, differ), s.shl(differ, self.distances[i]));
        }
        s.shuffle(v, self.after)
    }
}
