//! The vector operations that the kernels are written over.

use crate::Node;

/// Work that can run on any instruction set.
///
/// `run` and all that it calls must be `#[inline(always)]` and keep vectors out of closures. Only
/// then are they compiled with the instruction set's features.
pub(crate) trait Work {
    type Output;
    fn run<S: Simd>(self, s: S) -> Self::Output;
}

/// The operands of a shift along one turn coordinate.
#[derive(Clone, Copy)]
pub(crate) struct Shift<S: Simd> {
    pub(super) down: S::V,
    pub(super) up: S::V,
    pub(super) keep: S::V,
    pub(super) words: S::Rotation,
}

/// The way to shift that every instruction set has: two shifts of each word, and a mask.
impl<S: Simd> Shift<S> {
    #[inline(always)]
    pub(super) fn masked<const Q: usize>(s: S, turns: u8) -> Self {
        let turns = usize::from(turns % 4);
        let [down, up, keep] = SHIFTS[Q % 3][turns];
        Self {
            down: s.splat(down),
            up: s.splat(up),
            keep: s.splat(keep),
            words: s.rotate_by(turns),
        }
    }

    #[inline(always)]
    pub(super) fn apply_masked<const Q: usize>(self, s: S, v: S::V) -> S::V {
        if Q == 3 {
            return s.rotate(v, self.words);
        }
        let down = s.shr(v, self.down);
        let up = s.shl(v, self.up);
        if Q == 2 { s.or(down, up) } else { s.or(s.and(down, self.keep), s.and_not(up, self.keep)) }
    }
}

/// For coordinates 0 to 2 and each number of turns: the distances down and up, and the bits that
/// come from above.
static SHIFTS: [[[u64; 3]; 4]; 3] = {
    let mut table = [[[0; 3]; 4]; 3];
    let mut i = 0;
    while i < 12 {
        let q = i / 4;
        let turns = i % 4;
        let field = 4 << (2 * q);
        let down = (turns as u64) << (2 * q);
        let each_field = u64::MAX / (u64::MAX >> (64 - field));
        table[q][turns] =
            [down, (field - down) % field, each_field * (u64::MAX >> (64 - field + down))];
        i += 1;
    }
    table
};

/// An instruction set. Holding a value proves that the processor has it.
pub(crate) trait Simd: Copy {
    /// About how many nodes fit in the registers.
    const REGISTERS: usize = 8;
    /// Whether [`compress_skipping`](Self::compress_skipping) and its reverse save any work.
    const SKIPS_HALVES: bool = false;

    /// One node: two halves of four 64-bit words.
    type V: Copy;
    /// The operand of [`shuffle`](Self::shuffle).
    type Shuffle: Copy;
    /// The operand of [`rotate`](Self::rotate).
    type Rotation: Copy;

    fn join(self, first: &[u64; 4], second: &[u64; 4]) -> Self::V;
    fn store(self, node: &mut Node, v: Self::V);
    fn splat(self, word: u64) -> Self::V;
    fn and(self, a: Self::V, b: Self::V) -> Self::V;
    /// `a & !b`
    fn and_not(self, a: Self::V, b: Self::V) -> Self::V;
    fn or(self, a: Self::V, b: Self::V) -> Self::V;
    fn xor(self, a: Self::V, b: Self::V) -> Self::V;
    /// Adds each word.
    fn add(self, a: Self::V, b: Self::V) -> Self::V;
    /// Shifts each word up by a splat of less than 64.
    fn shl(self, v: Self::V, by: Self::V) -> Self::V;
    /// Shifts each word down by a splat of less than 64.
    fn shr(self, v: Self::V, by: Self::V) -> Self::V;
    /// The number of ones in each word, times 2 to the power of `log_weight`, which is at most 4.
    fn count_ones(self, v: Self::V, log_weight: u64) -> Self::V;
    /// Exchanges the halves.
    fn swap(self, v: Self::V) -> Self::V;
    /// Byte i of each half will come from its byte `sources[i]`.
    fn shuffle_by(self, sources: &[u8; 32]) -> Self::Shuffle;
    fn shuffle(self, v: Self::V, by: Self::Shuffle) -> Self::V;
    /// In each 16 bytes, byte i is the one of `table` that byte i of `indices` names. Those are below 16.
    fn look_up(self, table: Self::V, indices: Self::V) -> Self::V;
    /// Word i of each half will come from its word `(i + words) % 4`, for `words` below 4.
    fn rotate_by(self, words: usize) -> Self::Rotation;
    fn rotate(self, v: Self::V, by: Self::Rotation) -> Self::V;
    /// A bit for each 16-bit unit in which `a` and `b` agree, in whichever order is quickest.
    fn equal_units(self, a: Self::V, b: Self::V) -> u32;
    /// Writes the units under `mask` to the start of `units`, and anything to the rest.
    fn compress(self, v: Self::V, mask: u32, units: &mut [u8; 64]);
    /// The units under `mask`, taken in turn from the start of `units`, and zeros elsewhere.
    fn expand(self, mask: u32, units: &[u8; 64]) -> Self::V;

    /// As `compress`, and quicker if the processor can predict that the mask's second half is empty.
    #[inline(always)]
    fn compress_skipping(self, v: Self::V, mask: u32, units: &mut [u8; 64]) {
        self.compress(v, mask, units);
    }

    /// The same for `expand`.
    #[inline(always)]
    fn expand_skipping(self, mask: u32, units: &[u8; 64]) -> Self::V {
        self.expand(mask, units)
    }

    /// Starts loading the cache line at `address`, which need not be valid.
    #[inline(always)]
    fn prefetch(self, _address: *const u8) {}

    #[inline(always)]
    fn load(self, node: &Node) -> Self::V {
        self.join(&node.0[0], &node.0[1])
    }

    /// These 16 bytes, four times.
    #[inline(always)]
    fn repeat(self, bytes: [u8; 16]) -> Self::V {
        let half = bytemuck::cast([bytes; 2]);
        self.join(&half, &half)
    }

    /// As `store`, past the cache where the processor can.
    ///
    /// # Safety
    /// Nothing accesses the node again before this thread's next store fence.
    #[inline(always)]
    unsafe fn stream(self, node: &mut Node, v: Self::V) {
        self.store(node, v);
    }

    /// `a ^ (b & c)`, with the shortest latency from `b`.
    #[inline(always)]
    fn xor_and(self, a: Self::V, b: Self::V, c: Self::V) -> Self::V {
        self.xor(a, self.and(b, c))
    }

    /// A mask of [`equal_units`](Self::equal_units), with the bit of unit i at position i.
    #[inline(always)]
    fn in_order(mask: u32) -> u32 {
        mask
    }

    /// The boards that one quarter turn of any quadrant takes into `v`.
    #[inline(always)]
    fn neighbours(self, v: Self::V) -> Self::V {
        let low = self.or(either_way::<Self, 0>(self, v), either_way::<Self, 1>(self, v));
        self.or(low, self.or(either_way::<Self, 2>(self, v), either_way::<Self, 3>(self, v)))
    }

    /// Turn r of quadrant `Q` will come from its turn `r + turns`.
    #[inline(always)]
    fn shift_by<const Q: usize>(self, turns: u8) -> Shift<Self> {
        Shift::masked::<Q>(self, turns)
    }

    #[inline(always)]
    fn shift<const Q: usize>(self, v: Self::V, by: Shift<Self>) -> Self::V {
        by.apply_masked::<Q>(self, v)
    }
}

#[inline(always)]
fn either_way<S: Simd, const Q: usize>(s: S, v: S::V) -> S::V {
    s.or(s.shift::<Q>(v, s.shift_by::<Q>(1)), s.shift::<Q>(v, s.shift_by::<Q>(3)))
}

/// Writes methods of [`Simd`] whose bodies are intrinsics. A body may touch memory only through
/// its arguments' references and bounds-checked slices.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! operations {
    ($(fn $name:ident($($argument:ident: $kind:ty),*) -> $output:ty $body:block)*) => {$(
        #[inline(always)]
        #[allow(unused_unsafe, clippy::unused_unit)]
        fn $name(self, $($argument: $kind),*) -> $output {
            // SAFETY: `self` proves that the processor has the instructions, and each pointer comes
            // from a reference to at least as many bytes as are read or written through it.
            unsafe { $body }
        }
    )*};
}

/// An array with one expression a register, unrolled with no closure.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! each {
    ($i:ident in [$($index:literal),*] => $register:expr) => {
        [$({
            let $i: usize = $index;
            $register
        }),*]
    };
}

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub(super) use {each, operations};
