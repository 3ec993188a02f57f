//! A copy that runs forwards a cache line at a time, in AVX registers.

#![allow(unsafe_code)]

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

    pub(super) fn copy(self, stores: Stores, to: &mut [u8], from: &[u8]) {
        // SAFETY: any bytes make a line.
        let (head, lines, tail) = unsafe { to.align_to_mut::<CacheLine>() };
        let (from_head, rest) = from.split_at(head.len());
        let (from_lines, from_tail) = rest.split_at(size_of_val(lines));
        head.copy_from_slice(from_head);
        // SAFETY: `self` proves that the processor has AVX.
        unsafe {
            match stores {
                Stores::Cached => copy_lines::<false>(lines, from_lines),
                Stores::NonTemporal => copy_lines::<true>(lines, from_lines),
            }
        }
        tail.copy_from_slice(from_tail);
    }
}

#[target_feature(enable = "avx")]
fn copy_lines<const IS_NON_TEMPORAL: bool>(lines: &mut [CacheLine], from: &[u8]) {
    for (CacheLine(line), from) in
        lines.iter_mut().zip(from.as_chunks::<{ size_of::<CacheLine>() }>().0)
    {
        let from = from.as_ptr().cast::<__m256i>();
        // SAFETY: the chunk holds two vectors.
        let vectors = unsafe { [_mm256_loadu_si256(from), _mm256_loadu_si256(from.add(1))] };
        for (place, vector) in line.iter_mut().zip(vectors) {
            if IS_NON_TEMPORAL {
                // SAFETY: the place is aligned, and nothing accesses it before the fence below.
                unsafe { _mm256_stream_si256(place, vector) };
            } else {
                // SAFETY: it is a reference. An ordinary store would let the compiler make this loop a call to the C library.
                unsafe { std::ptr::write_volatile(place, vector) };
            }
        }
    }
    if IS_NON_TEMPORAL {
        // Such stores are not ordered with the one that publishes them.
        _mm_sfence();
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
            check_every_lead(|to, from| vectors.copy(stores, to, from));
        }
    }
}
