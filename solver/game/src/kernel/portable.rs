//! The kernels' operations on plain 64-bit words.

use std::array::from_fn;

use bytemuck::cast;

use super::simd::Simd;
use crate::Node;

#[derive(Clone, Copy)]
pub(super) struct Portable;

type Words = [u64; 8];
type Units = [[u8; 2]; 32];

/// The positions of the ones in `mask`, lowest first.
fn ones(mask: u32) -> impl Iterator<Item = usize> {
    let rest = std::iter::successors(Some(mask), |mask| Some(mask & mask.wrapping_sub(1)));
    rest.take_while(|&mask| mask != 0).map(|mask| mask.trailing_zeros() as usize)
}

macro_rules! each_word {
    ($($name:ident: |$a:ident, $b:ident| $word:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, a: Words, b: Words) -> Words {
            from_fn(|i| {
                let $a = a[i];
                let $b = b[i];
                $word
            })
        }
    )*};
}

impl Simd for Portable {
    type V = Words;
    type Shuffle = [u8; 32];
    type Rotation = usize;

    each_word! {
        and: |a, b| a & b;
        and_not: |a, b| a & !b;
        or: |a, b| a | b;
        xor: |a, b| a ^ b;
        add: |a, b| a + b;
        shl: |v, by| v << by;
        shr: |v, by| v >> by;
    }

    #[inline(always)]
    fn join(self, first: &[u64; 4], second: &[u64; 4]) -> Words {
        cast([*first, *second])
    }

    #[inline(always)]
    fn store(self, node: &mut Node, v: Words) {
        *node = cast(v);
    }

    #[inline(always)]
    fn splat(self, word: u64) -> Words {
        [word; 8]
    }

    #[inline(always)]
    fn count_ones(self, v: Words, log_weight: u64) -> Words {
        v.map(|word| u64::from(word.count_ones()) << log_weight)
    }

    #[inline(always)]
    fn swap(self, v: Words) -> Words {
        from_fn(|i| v[i ^ 4])
    }

    #[inline(always)]
    fn shuffle_by(self, sources: &[u8; 32]) -> [u8; 32] {
        *sources
    }

    #[inline(always)]
    fn shuffle(self, v: Words, by: [u8; 32]) -> Words {
        let bytes: [u8; 64] = cast(v);
        cast::<[u8; 64], _>(from_fn(|i| bytes[i & 32 | usize::from(by[i % 32] % 32)]))
    }

    #[inline(always)]
    fn look_up(self, table: Words, indices: Words) -> Words {
        let [table, indices]: [[u8; 64]; 2] = cast([table, indices]);
        cast::<[u8; 64], _>(from_fn(|i| table[i & 48 | usize::from(indices[i] % 16)]))
    }

    #[inline(always)]
    fn rotate_by(self, words: usize) -> usize {
        words
    }

    #[inline(always)]
    fn rotate(self, v: Words, by: usize) -> Words {
        from_fn(|i| v[i & 4 | ((i + by) % 4)])
    }

    #[inline(always)]
    fn equal_units(self, a: Words, b: Words) -> u32 {
        let (a, b): (Units, Units) = (cast(a), cast(b));
        (0..32).fold(0, |mask, i| mask | u32::from(a[i] == b[i]) << i)
    }

    #[inline(always)]
    fn compress(self, v: Words, mask: u32, units: &mut [u8; 64]) {
        let v: Units = cast(v);
        for (unit, i) in units.as_chunks_mut().0.iter_mut().zip(ones(mask)) {
            *unit = v[i];
        }
    }

    #[inline(always)]
    fn expand(self, mask: u32, units: &[u8; 64]) -> Words {
        let mut v = Units::default();
        for (unit, i) in units.as_chunks().0.iter().zip(ones(mask)) {
            v[i] = *unit;
        }
        cast(v)
    }
}
