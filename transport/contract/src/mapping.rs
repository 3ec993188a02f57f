//! Memory of a back end's own, which it can register.

use memmap2::{MmapOptions, MmapRaw};

use crate::Error;

const HUGE_PAGE_BYTES: usize = 2 << 20;

/// Zeroed bytes that start on a page, and are reached only by pointer. Many of them lie in huge pages, as a pool's do.
pub struct Mapping {
    map: MmapRaw,
    /// Where the bytes start in the mapping.
    skip: usize,
    len: usize,
}

impl Mapping {
    /// Maps `len` bytes.
    pub fn new(len: usize) -> Result<Self, Error> {
        let is_huge = len >= HUGE_PAGE_BYTES;
        let room = if is_huge {
            len.next_multiple_of(HUGE_PAGE_BYTES) + HUGE_PAGE_BYTES
        } else {
            len.max(1)
        };
        let map = MmapOptions::new().len(room).map_anon();
        let map = map.map_err(|error| Error::Fabric(format!("cannot map {len} bytes: {error}")))?;
        let skip = if is_huge { map.as_ptr().align_offset(HUGE_PAGE_BYTES) } else { 0 };
        // This is only advice, and a kernel may have no huge pages.
        #[cfg(target_os = "linux")]
        if is_huge {
            _ = map.advise(memmap2::Advice::HugePage);
        }
        Ok(Self { map: map.into(), skip, len })
    }

    /// The bytes, which stay mapped until this is dropped.
    #[inline]
    pub fn bytes(&self) -> *mut [u8] {
        std::ptr::slice_from_raw_parts_mut(self.map.as_mut_ptr().wrapping_add(self.skip), self.len)
    }
}
