//! The kernels' operations on Arm's Advanced SIMD: a node is four registers.

use std::arch::aarch64::*;

use super::codec::shuffles::{COMPRESS, EXPAND, quarter};
use super::simd::{Simd, Work, each, operations};
use crate::Node;

#[derive(Clone, Copy, Debug)]
pub(super) struct Neon(());

impl Neon {
    pub(super) fn detect() -> Option<Self> {
        std::arch::is_aarch64_feature_detected!("neon").then_some(Self(()))
    }

    pub(super) fn run<W: Work>(self, work: W) -> W::Output {
        #[target_feature(enable = "neon")]
        fn enabled<W: Work>(s: Neon, work: W) -> W::Output {
            work.run(s)
        }
        // SAFETY: `self` comes from `detect`, which found this feature.
        unsafe { enabled(self, work) }
    }
}

/// Any 32 in a row are the indices of a rotation by bytes.
static ROTATIONS: [u8; 56] = {
    let mut table = [0; 56];
    let mut i = 0;
    while i < table.len() {
        table[i] = i as u8 % 32;
        i += 1;
    }
    table
};

type V = [uint64x2_t; 4];
type Indices = [uint8x16_t; 2];

impl Simd for Neon {
    type V = V;
    type Shuffle = Indices;
    type Rotation = Indices;

    operations! {
        fn join(first: &[u64; 4], second: &[u64; 4]) -> V {
            each!(i in [0, 1, 2, 3] => vld1q_u64([first, second][i / 2][i % 2 * 2..].as_ptr()))
        }
        fn store(node: &mut Node, v: V) -> () { std::ptr::from_mut(node).cast::<V>().write(v) }
        fn splat(word: u64) -> V { [vdupq_n_u64(word); 4] }
        fn and(a: V, b: V) -> V { each!(i in [0, 1, 2, 3] => vandq_u64(a[i], b[i])) }
        fn and_not(a: V, b: V) -> V { each!(i in [0, 1, 2, 3] => vbicq_u64(a[i], b[i])) }
        fn or(a: V, b: V) -> V { each!(i in [0, 1, 2, 3] => vorrq_u64(a[i], b[i])) }
        fn xor(a: V, b: V) -> V { each!(i in [0, 1, 2, 3] => veorq_u64(a[i], b[i])) }
        fn add(a: V, b: V) -> V { each!(i in [0, 1, 2, 3] => vaddq_u64(a[i], b[i])) }
        fn shl(v: V, by: V) -> V {
            each!(i in [0, 1, 2, 3] => vshlq_u64(v[i], vreinterpretq_s64_u64(by[0])))
        }
        fn shr(v: V, by: V) -> V {
            each!(i in [0, 1, 2, 3] => vshlq_u64(v[i], vnegq_s64(vreinterpretq_s64_u64(by[0]))))
        }
        fn count_ones(v: V, log_weight: u64) -> V {
            each!(i in [0, 1, 2, 3] => {
                let ones = vpaddlq_u32(vpaddlq_u16(vpaddlq_u8(vcntq_u8(vreinterpretq_u8_u64(v[i])))));
                vshlq_u64(ones, vdupq_n_s64(log_weight as i64))
            })
        }
        fn swap(v: V) -> V { [v[2], v[3], v[0], v[1]] }
        fn shuffle_by(sources: &[u8; 32]) -> Indices {
            each!(i in [0, 1] => vld1q_u8(sources[16 * i..].as_ptr()))
        }
        fn shuffle(v: V, by: Indices) -> V {
            each!(i in [0, 1, 2, 3] => {
                let half = uint8x16x2_t(vreinterpretq_u8_u64(v[i & 2]), vreinterpretq_u8_u64(v[i | 1]));
                vreinterpretq_u64_u8(vqtbl2q_u8(half, by[i % 2]))
            })
        }
        fn look_up(table: V, indices: V) -> V {
            each!(i in [0, 1, 2, 3] => {
                vreinterpretq_u64_u8(vqtbl1q_u8(vreinterpretq_u8_u64(table[i]), vreinterpretq_u8_u64(indices[i])))
            })
        }
        fn rotate_by(words: usize) -> Indices {
            each!(i in [0, 1] => vld1q_u8(ROTATIONS[8 * words + 16 * i..][..16].as_ptr()))
        }
        fn equal_units(a: V, b: V) -> u32 {
            let bits = vld1q_u16([1, 2, 4, 8, 16, 32, 64, 128].as_ptr());
            u32::from_le_bytes(each!(i in [0, 1, 2, 3] => {
                let equal = vceqq_u16(vreinterpretq_u16_u64(a[i]), vreinterpretq_u16_u64(b[i]));
                vaddvq_u16(vandq_u16(bits, equal)) as u8
            }))
        }
        fn compress(v: V, mask: u32, units: &mut [u8; 64]) -> () {
            for (i, part) in v.into_iter().enumerate() {
                let (mask, start) = quarter(mask, i);
                let packed = vqtbl1q_u8(vreinterpretq_u8_u64(part), vld1q_u8(COMPRESS[mask].as_ptr()));
                vst1q_u8(units[start..][..16].as_mut_ptr(), packed);
            }
        }
        fn expand(mask: u32, units: &[u8; 64]) -> V {
            each!(i in [0, 1, 2, 3] => {
                let (mask, start) = quarter(mask, i);
                let packed = vld1q_u8(units[start..][..16].as_ptr());
                let sources = EXPAND[mask].as_ptr();
                vreinterpretq_u64_u8(vqtbl1q_u8(packed, vld1q_u8(sources)))
            })
        }
    }

    #[inline(always)]
    fn rotate(self, v: V, by: Indices) -> V {
        self.shuffle(v, by)
    }
}
