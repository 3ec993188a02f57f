//! The kernels' operations on AVX2: a node is two registers.

use std::arch::x86_64::*;

use super::codec::has_second_half;
use super::codec::shuffles::{COMPRESS, EXPAND, quarter};
use super::simd::{Shift, Simd, Work, each, operations};
use crate::Node;

#[derive(Clone, Copy, Debug)]
pub(super) struct Avx2(());

impl Avx2 {
    pub(super) fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("bmi1")
            && is_x86_feature_detected!("bmi2")
            && is_x86_feature_detected!("popcnt");
        present.then_some(Self(()))
    }

    pub(super) fn run<W: Work>(self, work: W) -> W::Output {
        #[target_feature(enable = "avx2,bmi1,bmi2,popcnt")]
        fn enabled<W: Work>(s: Avx2, work: W) -> W::Output {
            work.run(s)
        }
        // SAFETY: `self` comes from `detect`, which found these features.
        unsafe { enabled(self, work) }
    }
}

/// Any eight in a row are the indices of a rotation by words.
static ROTATIONS: [u32; 14] = [0, 1, 2, 3, 4, 5, 6, 7, 0, 1, 2, 3, 4, 5];

/// For each number of turns of coordinate 2, the byte shuffle that rotates each word.
static UNIT_ROTATIONS: [[u64; 4]; 4] = {
    let mut table = [[0; 4]; 4];
    let mut i = 0;
    while i < 16 {
        let bytes = 0x0706_0504_0302_0100 + (i % 2) as u64 * 0x0808_0808_0808_0808;
        table[i / 4][i % 4] = bytes.rotate_right(16 * (i / 4) as u32);
        i += 1;
    }
    table
};

/// For each number of turns of coordinate 1, the power of two that takes the low bits of each 16 to the top.
static FACTORS: [u64; 4] =
    [0x0001_0001_0001_0001, 0x1000_1000_1000_1000, 0x0100_0100_0100_0100, 0x0010_0010_0010_0010];

/// For each logarithm of a weight, and each nibble: 64 plus its weighted ones, and 64 minus them. The distance between the first for
/// one nibble and the second for another is the sum for both.
static WEIGHTED_ONES: [[[u8; 16]; 2]; 8] = {
    let mut table = [[[0; 16]; 2]; 8];
    let mut i = 0usize;
    while i < 5 * 16 {
        let (log_weight, nibble) = (i / 16, i % 16);
        let ones = (nibble.count_ones() << log_weight) as u8;
        table[log_weight][0][nibble] = 64 + ones;
        table[log_weight][1][nibble] = 64 - ones;
        i += 1;
    }
    table
};

type V = [__m256i; 2];

/// `v`, of which the compiler then knows nothing. Unlike `black_box`, it leaves a loop.
#[inline]
#[target_feature(enable = "avx2")]
fn opaque(mut v: __m256i) -> __m256i {
    // SAFETY: there is no instruction.
    unsafe {
        std::arch::asm!("/* {v} */", v = inout(ymm_reg) v, options(pure, nomem, nostack, preserves_flags))
    };
    v
}

/// Exchanges the two 128-bit lanes. For the intrinsic, the compiler picks `vpermq`, which takes twice as long on AMD's processors.
#[inline]
#[target_feature(enable = "avx2")]
fn swap_lanes(v: __m256i) -> __m256i {
    let swapped;
    // SAFETY: the instruction is of AVX2, and touches only these registers.
    unsafe {
        std::arch::asm!(
            "vperm2i128 {swapped}, {v}, {v}, 1",
            swapped = lateout(ymm_reg) swapped,
            v = in(ymm_reg) v,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    swapped
}

/// The high halves of the products of 16-bit units. Of the intrinsic, the compiler makes seven instructions.
#[inline]
#[target_feature(enable = "avx2")]
fn high_products(a: __m256i, b: __m256i) -> __m256i {
    let products;
    // SAFETY: the instruction is of AVX2, and touches only these registers.
    unsafe {
        std::arch::asm!(
            "vpmulhuw {products}, {a}, {b}",
            products = lateout(ymm_reg) products,
            a = in(ymm_reg) a,
            b = in(ymm_reg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    products
}

/// The low and the high nibble of each byte. A product does the shift, which on AMD's processors would compete with shuffles.
#[inline]
#[target_feature(enable = "avx2")]
fn nibbles(v: __m256i) -> [__m256i; 2] {
    let nibble = _mm256_set1_epi8(15);
    let shifted = high_products(v, _mm256_set1_epi16(1 << 12));
    [_mm256_and_si256(v, nibble), _mm256_and_si256(shifted, nibble)]
}

#[inline]
#[target_feature(enable = "avx2,popcnt")]
fn compress_half(half: usize, v: __m256i, mask: u32, units: &mut [u8; 64]) {
    for (i, part) in bytemuck::cast::<_, [__m128i; 2]>(v).into_iter().enumerate() {
        let (mask, start) = quarter(mask, 2 * half + i);
        let packed = _mm_shuffle_epi8(part, bytemuck::cast(COMPRESS[mask]));
        units[start..][..16].copy_from_slice(bytemuck::bytes_of(&packed));
    }
}

#[inline]
#[target_feature(enable = "avx2,popcnt")]
fn expand_half(half: usize, mask: u32, units: &[u8; 64]) -> __m256i {
    let [low, high] = each!(i in [0, 1] => {
        let (mask, start) = quarter(mask, 2 * half + i);
        _mm_shuffle_epi8(bytemuck::pod_read_unaligned(&units[start..][..16]), bytemuck::cast(EXPAND[mask]))
    });
    _mm256_set_m128i(high, low)
}

impl Simd for Avx2 {
    const SKIPS_HALVES: bool = true;

    type V = V;
    /// The bytes that stay in their 128-bit lane, and those that cross to the other.
    type Shuffle = V;
    type Rotation = __m256i;

    #[inline(always)]
    unsafe fn stream(self, node: &mut Node, v: V) {
        let halves = std::ptr::from_mut(node).cast::<__m256i>();
        // SAFETY: `self` proves that the processor has the instruction, and a node is two aligned halves. The fence is the caller's duty.
        unsafe {
            _mm256_stream_si256(halves, v[0]);
            _mm256_stream_si256(halves.add(1), v[1]);
        }
    }

    operations! {
        fn join(first: &[u64; 4], second: &[u64; 4]) -> V {
            [_mm256_loadu_si256(first.as_ptr().cast()), _mm256_loadu_si256(second.as_ptr().cast())]
        }
        fn store(node: &mut Node, v: V) -> () { std::ptr::from_mut(node).cast::<V>().write(v) }
        fn splat(word: u64) -> V { [_mm256_set1_epi64x(word as i64); 2] }
        fn and(a: V, b: V) -> V { each!(i in [0, 1] => _mm256_and_si256(a[i], b[i])) }
        fn and_not(a: V, b: V) -> V { each!(i in [0, 1] => _mm256_andnot_si256(b[i], a[i])) }
        fn or(a: V, b: V) -> V { each!(i in [0, 1] => _mm256_or_si256(a[i], b[i])) }
        fn xor(a: V, b: V) -> V { each!(i in [0, 1] => _mm256_xor_si256(a[i], b[i])) }
        fn add(a: V, b: V) -> V { each!(i in [0, 1] => _mm256_add_epi64(a[i], b[i])) }
        fn shl(v: V, by: V) -> V { each!(i in [0, 1] => _mm256_sllv_epi64(v[i], by[0])) }
        fn shr(v: V, by: V) -> V { each!(i in [0, 1] => _mm256_srlv_epi64(v[i], by[0])) }
        fn count_ones(v: V, log_weight: u64) -> V {
            let tables = &WEIGHTED_ONES[log_weight as usize % 8];
            let [plus, minus] = each!(j in [0, 1] => _mm256_broadcastsi128_si256(bytemuck::cast(tables[j])));
            each!(i in [0, 1] => {
                let [low, high] = nibbles(v[i]);
                _mm256_sad_epu8(_mm256_shuffle_epi8(plus, low), _mm256_shuffle_epi8(minus, high))
            })
        }
        fn prefetch(address: *const u8) -> () { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
        fn swap(v: V) -> V { [v[1], v[0]] }
        fn shuffle_by(sources: &[u8; 32]) -> V {
            let sources = _mm256_loadu_si256(sources.as_ptr().cast());
            let lane = _mm256_setr_m128i(_mm_setzero_si128(), _mm_set1_epi8(16));
            // Bit 4 tells the lane, and an index with bit 7 set gives zero.
            let relative = _mm256_xor_si256(sources, lane);
            let seventy = _mm256_set1_epi8(0x70);
            let crossing = _mm256_xor_si256(relative, _mm256_set1_epi8(16));
            [_mm256_add_epi8(relative, seventy), _mm256_add_epi8(crossing, seventy)]
        }
        fn shuffle(v: V, by: V) -> V {
            each!(i in [0, 1] => {
                let crossed = swap_lanes(v[i]);
                _mm256_or_si256(_mm256_shuffle_epi8(v[i], by[0]), _mm256_shuffle_epi8(crossed, by[1]))
            })
        }
        fn look_up(table: V, indices: V) -> V { each!(i in [0, 1] => _mm256_shuffle_epi8(table[i], indices[i])) }
        fn rotate_by(words: usize) -> __m256i {
            _mm256_loadu_si256(ROTATIONS[2 * words..][..8].as_ptr().cast())
        }
        fn rotate(v: V, by: __m256i) -> V { each!(i in [0, 1] => _mm256_permutevar8x32_epi32(v[i], by)) }
        fn equal_units(a: V, b: V) -> u32 {
            let [first, second] = each!(i in [0, 1] => _mm256_cmpeq_epi16(a[i], b[i]));
            _mm256_movemask_epi8(_mm256_packs_epi16(first, second)) as u32
        }
        // Both turns of a coordinate together exchange its even and odd values, and OR its two halves.
        fn neighbours(v: V) -> V {
            let table = _mm_setr_epi8(0, 10, 5, 15, 10, 10, 15, 15, 5, 15, 5, 15, 15, 15, 15, 15);
            let table = _mm256_broadcastsi128_si256(table);
            let bytes = _mm_setr_epi8(1, 0, 3, 2, 5, 4, 7, 6, 9, 8, 11, 10, 13, 12, 15, 14);
            let bytes = _mm256_broadcastsi128_si256(bytes);
            // If the compiler sees these operands, it makes two instructions of each shuffle.
            let [left, right] = each!(j in [1, 3] => opaque(bytemuck::cast(UNIT_ROTATIONS[j])));
            each!(i in [0, 1] => {
                let [low, high] = nibbles(v[i]);
                let q0 = _mm256_shuffle_epi8(_mm256_slli_epi16::<4>(table), high);
                let q0 = _mm256_or_si256(q0, _mm256_shuffle_epi8(table, low));
                let q1 = _mm256_or_si256(_mm256_slli_epi16::<4>(low), high);
                let q1 = _mm256_or_si256(q1, _mm256_shuffle_epi8(q1, bytes));
                let q2 = _mm256_or_si256(_mm256_shuffle_epi8(v[i], left), _mm256_shuffle_epi8(v[i], right));
                let q3 = _mm256_shuffle_epi32::<0b01_00_11_10>(v[i]);
                let q3 = _mm256_or_si256(q3, swap_lanes(q3));
                _mm256_or_si256(_mm256_or_si256(q0, q1), _mm256_or_si256(q2, q3))
            })
        }
        fn compress(v: V, mask: u32, units: &mut [u8; 64]) -> () {
            each!(i in [0, 1] => compress_half(i, v[i], mask, units));
        }
        fn expand(mask: u32, units: &[u8; 64]) -> V { each!(i in [0, 1] => expand_half(i, mask, units)) }
        fn compress_skipping(v: V, mask: u32, units: &mut [u8; 64]) -> () {
            compress_half(0, v[0], mask, units);
            if has_second_half(mask) {
                compress_half(1, v[1], mask, units);
            }
        }
        fn expand_skipping(mask: u32, units: &[u8; 64]) -> V {
            let second = if has_second_half(mask) { expand_half(1, mask, units) } else { _mm256_setzero_si256() };
            [expand_half(0, mask, units), second]
        }
    }

    /// Packing works within each 128-bit lane, which exchanges the middle bytes.
    #[inline(always)]
    fn in_order(mask: u32) -> u32 {
        mask & 0xff00_00ff | mask >> 8 & 0xff00 | mask << 8 & 0x00ff_0000
    }

    #[inline(always)]
    fn shift_by<const Q: usize>(self, turns: u8) -> Shift<Self> {
        let by = Shift::masked::<Q>(self, turns);
        let turns = usize::from(turns % 4);
        match Q {
            1 => Shift { up: self.splat(FACTORS[turns]), ..by },
            2 => Shift { up: self.join(&UNIT_ROTATIONS[turns], &UNIT_ROTATIONS[turns]), ..by },
            _ => by,
        }
    }

    #[inline(always)]
    fn shift<const Q: usize>(self, v: V, by: Shift<Self>) -> V {
        // SAFETY: `self` proves that the processor has the instructions.
        unsafe {
            match Q {
                1 => each!(i in [0, 1] => {
                    let down = _mm256_srl_epi16(v[i], _mm256_castsi256_si128(by.down[0]));
                    _mm256_or_si256(down, _mm256_mullo_epi16(v[i], by.up[0]))
                }),
                2 => each!(i in [0, 1] => _mm256_shuffle_epi8(v[i], by.up[0])),
                _ => by.apply_masked::<Q>(self, v),
            }
        }
    }
}
