//! The kernels' operations on AVX-512: a node is one register.
//!
//! Skylake and Cascade Lake have the parts F, BW and VL alone. The `FULL` version also uses VBMI, VBMI2, VPOPCNTDQ and GFNI,
//! with which each of a few operations is one instruction.

use std::arch::x86_64::*;

use super::codec::shuffles::{COMPRESS, EXPAND, quarter};
use super::simd::{Shift, Simd, Work, each, operations};
use crate::Node;

#[derive(Clone, Copy, Debug)]
pub(super) struct Avx512<const FULL: bool>(());

impl<const FULL: bool> Avx512<FULL> {
    pub(super) fn detect() -> Option<Self> {
        let has_base = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("bmi1")
            && is_x86_feature_detected!("bmi2")
            && is_x86_feature_detected!("popcnt");
        let has_rest = is_x86_feature_detected!("avx512vbmi")
            && is_x86_feature_detected!("avx512vbmi2")
            && is_x86_feature_detected!("avx512vpopcntdq")
            && is_x86_feature_detected!("gfni");
        (has_base && (has_rest || !FULL)).then_some(Self(()))
    }

    pub(super) fn run<W: Work>(self, work: W) -> W::Output {
        #[target_feature(enable = "avx512f,avx512bw,avx512vl,bmi1,bmi2,popcnt")]
        fn base<W: Work>(work: W) -> W::Output {
            work.run(Avx512::<false>(()))
        }
        #[target_feature(enable = "avx512f,avx512bw,avx512vl,bmi1,bmi2,popcnt")]
        #[target_feature(enable = "avx512vbmi,avx512vbmi2,avx512vpopcntdq,gfni")]
        fn full<W: Work>(work: W) -> W::Output {
            work.run(Avx512::<true>(()))
        }
        // SAFETY: `self` comes from `detect`, which found these features.
        unsafe { if FULL { full(work) } else { base(work) } }
    }

    /// A register of four parts of 16 bytes.
    #[inline(always)]
    fn of_quarters(self, parts: [&[u8]; 4]) -> V {
        // SAFETY: `self` proves that the processor has the instructions, and each load is of a checked slice.
        unsafe {
            let [a, b, c, d] =
                each!(i in [0, 1, 2, 3] => _mm_loadu_si128(parts[i][..16].as_ptr().cast()));
            let half = _mm512_inserti32x4::<1>(_mm512_castsi128_si512(a), b);
            _mm512_inserti32x4::<3>(_mm512_inserti32x4::<2>(half, c), d)
        }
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

impl<const FULL: bool> Simd for Avx512<FULL> {
    const REGISTERS: usize = 32;

    type V = V;
    type Shuffle = V;
    type Rotation = V;

    #[inline(always)]
    unsafe fn stream(self, node: &mut Node, v: V) {
        // SAFETY: `self` proves that the processor has the instruction, and a node is aligned to its size. The fence is the caller's duty.
        unsafe { _mm512_stream_si512(std::ptr::from_mut(node).cast(), v) }
    }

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
        fn xor_and(a: V, b: V, c: V) -> V { _mm512_ternarylogic_epi64::<0x78>(a, b, c) }
        fn count_ones(v: V, log_weight: u64) -> V {
            let log_weight = _mm512_set1_epi64(log_weight as i64);
            if FULL {
                return _mm512_sllv_epi64(_mm512_popcnt_epi64(v), log_weight);
            }
            let table = _mm512_broadcast_i32x4(_mm_setr_epi8(0, 1, 1, 2, 1, 2, 2, 3, 1, 2, 2, 3, 2, 3, 3, 4));
            let nibble = _mm512_set1_epi8(15);
            let low = _mm512_shuffle_epi8(table, _mm512_and_si512(v, nibble));
            let high = _mm512_shuffle_epi8(table, _mm512_and_si512(_mm512_srli_epi16::<4>(v), nibble));
            let ones = _mm512_sad_epu8(_mm512_add_epi8(low, high), _mm512_setzero_si512());
            _mm512_sllv_epi64(ones, log_weight)
        }
        fn prefetch(address: *const u8) -> () { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
        fn swap(v: V) -> V { _mm512_shuffle_i64x2::<0b01_00_11_10>(v, v) }
        fn look_up(table: V, indices: V) -> V { _mm512_shuffle_epi8(table, indices) }
        fn shuffle_by(sources: &[u8; 32]) -> V {
            let first = _mm256_loadu_si256(sources.as_ptr().cast());
            let second = _mm256_add_epi8(first, _mm256_set1_epi8(32));
            _mm512_inserti64x4::<1>(_mm512_castsi256_si512(first), second)
        }
        fn shuffle(v: V, by: V) -> V {
            if FULL {
                return _mm512_permutexvar_epi8(by, v);
            }
            // Bit 4 of a source tells its lane within the half.
            const ODD_LANES: u64 = 0xffff_0000_ffff_0000;
            let crosses = _mm512_test_epi8_mask(by, _mm512_set1_epi8(16)) ^ ODD_LANES;
            let crossed = _mm512_shuffle_i64x2::<0b10_11_00_01>(v, v);
            _mm512_mask_shuffle_epi8(_mm512_shuffle_epi8(v, by), crosses, crossed, by)
        }
        fn rotate_by(words: usize) -> V { _mm512_loadu_si512(ROTATIONS[words].as_ptr().cast()) }
        fn rotate(v: V, by: V) -> V { _mm512_permutexvar_epi64(by, v) }
        fn equal_units(a: V, b: V) -> u32 { _mm512_cmpeq_epi16_mask(a, b) }
    }

    #[inline(always)]
    fn compress(self, v: V, mask: u32, units: &mut [u8; 64]) {
        // SAFETY: `self` proves that the processor has the instructions, and each store is to a checked slice.
        unsafe {
            if FULL {
                // Through a register: the form that touches memory is microcoded on Zen 4.
                return _mm512_storeu_si512(
                    units.as_mut_ptr().cast(),
                    _mm512_mask_compress_epi16(v, mask, v),
                );
            }
            let quarters = each!(i in [0, 1, 2, 3] => quarter(mask, i));
            let sources =
                self.of_quarters(each!(i in [0, 1, 2, 3] => &COMPRESS[quarters[i].0][..]));
            let parts: [__m128i; 4] = std::mem::transmute(_mm512_shuffle_epi8(v, sources));
            each!(i in [0, 1, 2, 3] => _mm_storeu_si128(units[quarters[i].1..][..16].as_mut_ptr().cast(), parts[i]));
        }
    }

    #[inline(always)]
    fn expand(self, mask: u32, units: &[u8; 64]) -> V {
        // SAFETY: `self` proves that the processor has the instructions, and `units` has a register's bytes.
        unsafe {
            if FULL {
                return _mm512_maskz_expand_epi16(mask, _mm512_loadu_si512(units.as_ptr().cast()));
            }
            let quarters = each!(i in [0, 1, 2, 3] => quarter(mask, i));
            let sources = self.of_quarters(each!(i in [0, 1, 2, 3] => &EXPAND[quarters[i].0][..]));
            _mm512_shuffle_epi8(
                self.of_quarters(each!(i in [0, 1, 2, 3] => &units[quarters[i].1..])),
                sources,
            )
        }
    }

    #[inline(always)]
    fn shift_by<const Q: usize>(self, turns: u8) -> Shift<Self> {
        if Q == 0 && !FULL {
            return Shift::masked::<Q>(self, turns);
        }
        let turns = usize::from(turns % 4);
        let down = self.splat(SHIFTS[Q % 3][turns]);
        let up = self.splat(0x0010_0010_0010_0010 - SHIFTS[1][turns]);
        Shift { down, up, keep: down, words: self.rotate_by(turns) }
    }

    #[inline(always)]
    fn shift<const Q: usize>(self, v: V, by: Shift<Self>) -> V {
        // SAFETY: `self` proves that the processor has the instructions.
        unsafe {
            match Q {
                0 if FULL => _mm512_gf2p8affine_epi64_epi8::<0>(v, by.down),
                0 => by.apply_masked::<Q>(self, v),
                1 if FULL => _mm512_shrdv_epi16(v, v, by.down),
                1 => self.or(_mm512_srlv_epi16(v, by.down), _mm512_sllv_epi16(v, by.up)),
                2 => _mm512_rorv_epi64(v, by.down),
                _ => self.rotate(v, by.words),
            }
        }
    }
}
