//! A copy that runs forwards a cache line at a time, in AVX registers.

use std::arch::x86_64::{
    __cpuid, __cpuid_count, __m256i, _mm_sfence, _mm256_loadu_si256, _mm256_stream_si256,
};
use std::sync::LazyLock;

use super::Stores;

#[repr(C, align(64))]
struct CacheLine([__m256i; 2]);

/// Holding one proves that the processor has AVX.
#[derive(Clone, Copy)]
pub(super) struct Vectors(());

/// The size of the last cache that a core of AMD's has, if the processor tells.
#[allow(unused_unsafe, reason = "newer compilers make `__cpuid` safe")]
fn find_cache_bytes() -> Option<usize> {
    const LEAF_OF_CACHES: u32 = 0x8000_001d;
    const THIRD_LEVEL: u32 = 3;
    // SAFETY: every x86-64 has the instruction, which takes any leaf.
    let (leaves, cache) =
        unsafe { (__cpuid(0x8000_0000), __cpuid_count(LEAF_OF_CACHES, THIRD_LEVEL)) };
    let ways = (cache.ebx >> 22) as usize + 1;
    let sets = cache.ecx as usize + 1;
    (leaves.eax >= LEAF_OF_CACHES && cache.eax != 0).then_some(ways * sets * size_of::<CacheLine>())
}

#[allow(unused_unsafe, reason = "newer compilers make `__cpuid` safe")]
fn is_amd_before_zen_5() -> bool {
    const FAMILY_OF_ZEN_5: u32 = 0x1a;
    // SAFETY: every x86-64 has the instruction, and these two leaves.
    let [vendor, model] = [0, 1].map(|leaf| unsafe { __cpuid(leaf) });
    let family = (model.eax >> 8 & 0xf) + (model.eax >> 20 & 0xff);
    vendor.ebx.to_le_bytes() == *b"Auth" && family < FAMILY_OF_ZEN_5
}

impl Vectors {
    fn detect() -> Option<Self> {
        is_x86_feature_detected!("avx").then_some(Self(()))
    }

    /// There is one where it beats the C library between cores.
    #[inline]
    pub(super) fn if_quicker() -> Option<Self> {
        static FOUND: LazyLock<Option<Vectors>> =
            LazyLock::new(|| Vectors::detect().filter(|_| is_amd_before_zen_5()));
        *FOUND
    }

    pub(super) fn fits_cache(self, bytes: usize) -> bool {
        static CACHE_BYTES: LazyLock<Option<usize>> = LazyLock::new(find_cache_bytes);
        CACHE_BYTES.is_none_or(|cache_bytes| bytes <= cache_bytes)
    }

    /// # Safety
    /// As for `copy_nonoverlapping`.
    pub(super) unsafe fn copy(self, stores: Stores, to: *mut u8, from: *const u8, len: usize) {
        let head = to.align_offset(align_of::<CacheLine>()).min(len);
        let lines = (len - head) / size_of::<CacheLine>();
        let tail = head + lines * size_of::<CacheLine>();
        let copy_lines = match stores {
            Stores::Cached => copy_lines::<false>,
            Stores::NonTemporal => copy_lines::<true>,
        };
        // SAFETY: the three parts make up `len`, the lines are aligned, and `self` proves that the processor has AVX.
        unsafe {
            to.copy_from_nonoverlapping(from, head);
            copy_lines(to.add(head).cast(), from.add(head).cast(), lines);
            to.add(tail).copy_from_nonoverlapping(from.add(tail), len - tail);
        }
    }
}

/// # Safety
/// As for `copy_nonoverlapping`, but `from` need not be aligned.
#[allow(unused_unsafe, reason = "newer compilers make `_mm_sfence` safe")]
#[target_feature(enable = "avx")]
unsafe fn copy_lines<const IS_NON_TEMPORAL: bool>(
    to: *mut CacheLine,
    from: *const CacheLine,
    lines: usize,
) {
    for line in 0..lines {
        // SAFETY: the caller's duty, and a line holds two vectors. Nothing accesses the target before the fence below.
        unsafe {
            let from = from.add(line).cast::<__m256i>();
            let vectors = [_mm256_loadu_si256(from), _mm256_loadu_si256(from.add(1))];
            for (half, vector) in vectors.into_iter().enumerate() {
                let place = to.add(line).cast::<__m256i>().add(half);
                if IS_NON_TEMPORAL {
                    _mm256_stream_si256(place, vector);
                } else {
                    // An ordinary store would let the compiler make this loop a call to the C library.
                    place.write_volatile(vector);
                }
            }
        }
    }
    if IS_NON_TEMPORAL {
        // Such stores are not ordered with the one that publishes them.
        // SAFETY: every x86-64 has the instruction.
        unsafe { _mm_sfence() };
    }
}

#[cfg(test)]
mod tests {
    use super::super::tests::check_every_lead;
    use super::*;

    #[test]
    fn vectors_copy_with_either_kind_of_store() {
        let Some(vectors) = Vectors::detect() else {
            return eprintln!("skipped: the processor has no AVX");
        };
        for stores in [Stores::Cached, Stores::NonTemporal] {
            // SAFETY: the two slices have the same length.
            check_every_lead(|to, from| unsafe {
                vectors.copy(stores, to.as_mut_ptr(), from.as_ptr(), from.len())
            });
        }
    }
}
