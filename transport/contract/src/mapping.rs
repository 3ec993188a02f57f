//! Memory of a back end's own, which it can register.

use std::io;

use memmap2::{MmapOptions, MmapRaw};

use crate::Error;
use crate::copying::PAGE_BYTES;

/// The size of a transparent huge page.
pub const HUGE_PAGE_BYTES: usize = 2 << 20;

/// Maps zeroed memory, and returns where `len` bytes start in it, which is on a page. At least one small page follows them.
pub fn map_pages(len: usize, wants_huge_pages: bool) -> io::Result<(MmapRaw, usize)> {
    if !wants_huge_pages {
        return Ok((MmapOptions::new().len(len + PAGE_BYTES).map_anon()?.into(), 0));
    }
    let huge_bytes = len.next_multiple_of(HUGE_PAGE_BYTES);
    let map = MmapOptions::new().len(huge_bytes + HUGE_PAGE_BYTES).map_anon()?;
    let start = map.as_ptr().align_offset(HUGE_PAGE_BYTES);
    // This is only advice, and a kernel may have no huge pages.
    #[cfg(target_os = "linux")]
    let _ = map.advise_range(memmap2::Advice::HugePage, start, huge_bytes);
    Ok((map.into(), start))
}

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
        Self::of(len, map_pages(len, len >= HUGE_PAGE_BYTES))
    }

    /// The same with no huge pages, for memory of which little may ever be touched.
    pub fn in_small_pages(len: usize) -> Result<Self, Error> {
        Self::of(len, map_pages(len, false))
    }

    fn of(len: usize, mapped: io::Result<(MmapRaw, usize)>) -> Result<Self, Error> {
        let (map, skip) =
            mapped.map_err(|error| Error::Fabric(format!("cannot map {len} bytes: {error}")))?;
        Ok(Self { map, skip, len })
    }

    /// The bytes, which stay mapped until this is dropped.
    #[inline]
    pub fn bytes(&self) -> *mut [u8] {
        std::ptr::slice_from_raw_parts_mut(self.map.as_mut_ptr().wrapping_add(self.skip), self.len)
    }
}
