//! The kernels' operations on AVX-512: a node is one register.

use std::arch::x86_64::*;

use super::simd::{Shift, Simd, Work, operations};
use crate::Node;

#[derive(Clone, Copy, Debug)]
pub(super) struct Avx512(());

impl Avx512 {
    pub(super) fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512vbmi")
            && is_x86_feature_detected!("avx512vbmi2")
            && is_x86_feature_detected!("avx512vpopcntdq")
            && is_x86_feature_detected!("gfni")
            && is_x86_feature_detected!("popcnt");
        present.then_some(Self(()))
    }

    pub(super) fn run<W: Work>(self, work: W) -> W::Output {
        #[target_feature(
            enable = "avx512f,avx512bw,avx512vbmi,avx512vbmi2,avx512vpopcntdq,gfni,popcnt"
        )]
        fn enabled<W: Work>(s: Avx512, work: W) -> W::Output {
            work.run(s)
        }
        // SAFETY: `self` comes from `detect`, which found these features.
        unsafe { enabled(self, work) }
    }
}

static ROTATIONS: [[u64; 8]; 4] = [
    [0, 1, 2, 3, 4, 5, 6, 7],
    [1, 2, 3, 0, 5, 6, 7, 4],
    [2, 3, 0, 1, 6, 7, 4, 5],
    [3, 0, 1, 2, 7, 4, 5, 6],
];

/// For each coordinate within a word and each number of turns, the operand of the one instruction
/// that shifts it: a matrix on the bits of a byte, a count for each 16 bits, and one for the word.
static SHIFTS: [[u64; 4]; 3] = [
    [0x0102_0408_1020_4080, 0x0204_0801_2040_8010, 0x0408_0102_4080_1020, 0x0801_0204_8010_2040],
    [0, 0x0004_0004_0004_0004, 0x0008_0008_0008_0008, 0x000c_000c_000c_000c],
    [0, 16, 32, 48],
];

type V = __m512i;

impl Simd for Avx512 {
    type V = V;
    type Shuffle = V;
    type Rotation = V;

    operations! {
        fn load(node: &Node) -> V { _mm512_load_si512(std::ptr::from_ref(node).cast()) }
        fn store(node: &mut Node, v: V) -> () { _mm512_store_si512(std::ptr::from_mut(node).cast(), v) }
        fn join(first: &[u64; 4], second: &[u64; 4]) -> V {
            let first = _mm512_castsi256_si512(_mm256_loadu_si256(first.as_ptr().cast()));
            _mm512_inserti64x4::<1>(first, _mm256_loadu_si256(second.as_ptr().cast()))
        }
        fn splat(word: u64) -> V { _mm512_set1_epi64(word as i64) }
        fn and(a: V, b: V) -> V { _mm512_and_si512(a, b) }
        fn and_not(a: V, b: V) -> V { _mm512_andnot_si512(b, a) }
        fn or(a: V, b: V) -> V { _mm512_or_si512(a, b) }
        fn xor(a: V, b: V) -> V { _mm512_xor_si512(a, b) }
        fn add(a: V, b: V) -> V { _mm512_add_epi64(a, b) }
        fn shl(v: V, by: V) -> V { _mm512_sllv_epi64(v, by) }
        fn shr(v: V, by: V) -> V { _mm512_srlv_epi64(v, by) }
        fn count_ones(v: V) -> V { _mm512_popcnt_epi64(v) }
        fn prefetch(address: *const u8) -> () { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
        fn swap(v: V) -> V { _mm512_shuffle_i64x2::<0b01_00_11_10>(v, v) }
        fn shuffle_by(sources: &[u8; 32]) -> V {
            let first = _mm256_loadu_si256(sources.as_ptr().cast());
            let second = _mm256_add_epi8(first, _mm256_set1_epi8(32));
            _mm512_inserti64x4::<1>(_mm512_castsi256_si512(first), second)
        }
        fn shuffle(v: V, by: V) -> V { _mm512_permutexvar_epi8(by, v) }
        fn rotate_by(words: usize) -> V { _mm512_loadu_si512(ROTATIONS[words].as_ptr().cast()) }
        fn rotate(v: V, by: V) -> V { _mm512_permutexvar_epi64(by, v) }
        fn differing(a: V, b: V) -> u32 { _mm512_cmpneq_epi16_mask(a, b) }
        // Through a register: the forms that touch memory are microcoded on Zen 4.
        fn compress(v: V, mask: u32, units: &mut [u8; 64]) -> () {
            _mm512_storeu_si512(units.as_mut_ptr().cast(), _mm512_mask_compress_epi16(v, mask, v))
        }
        fn expand(mask: u32, units: &[u8; 64]) -> V {
            _mm512_maskz_expand_epi16(mask, _mm512_loadu_si512(units.as_ptr().cast()))
        }
    }

    #[inline(always)]
    fn shift_by<const Q: usize>(self, turns: u8) -> Shift<Self> {
        let turns = usize::from(turns % 4);
        let down = self.splat(SHIFTS[Q % 3][turns]);
        Shift { down, up: down, keep: down, words: self.rotate_by(turns) }
    }

    #[inline(always)]
    fn shift<const Q: usize>(self, v: V, by: Shift<Self>) -> V {
        // SAFETY: `self` proves that the processor has the instructions.
        unsafe {
            match Q {
                0 => _mm512_gf2p8affine_epi64_epi8::<0>(v, by.down),
                1 => _mm512_shrdv_epi16(v, v, by.down),
                2 => _mm512_rorv_epi64(v, by.down),
                _ => self.rotate(v, by.words),
            }
        }
    }
}
