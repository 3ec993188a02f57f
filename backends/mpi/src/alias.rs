//! A second mapping of MPI's shared memory, which lasts when MPI unmaps its own.

use std::ops::Range;
use std::ptr::NonNull;

/// The same pages as a range of MPI's, at another address. It stays mapped unless [`unmap`](Self::unmap) is called.
pub(crate) struct Alias {
    /// Whole pages from their start.
    original: Range<usize>,
    start: NonNull<u8>,
}

impl Alias {
    /// `None` if the system cannot map these bytes twice, as when they are private.
    ///
    /// # Safety
    /// The range lies in one mapping. `probe` is a byte within it, which the caller may overwrite.
    pub(crate) unsafe fn new(range: Range<*mut u8>, probe: *mut u8) -> Option<Self> {
        const MARK: u8 = 0xa5;
        let first_page = range.start.map_addr(|address| address - address % page_bytes());
        let original = first_page.addr()..range.end.addr();
        let this = Self { start: duplicate(first_page, original.len())?, original };
        // Before 4.14, Linux answers a request for private memory with fresh pages.
        // SAFETY: the caller's duty, and the alias has the byte if `translate` finds it.
        let is_same_memory = this.translate(probe, 1).is_some_and(|twin| unsafe {
            probe.write_volatile(MARK);
            twin.read_volatile() == MARK
        });
        if !is_same_memory {
            // SAFETY: no address within the alias has been given out.
            unsafe { this.unmap() };
            return None;
        }
        Some(this)
    }

    /// Where the alias has these bytes of the original, if it has them all.
    pub(crate) fn translate(&self, start: *mut u8, len: usize) -> Option<NonNull<u8>> {
        let offset = start.addr().checked_sub(self.original.start)?;
        let is_within = offset.checked_add(len)? <= self.original.len();
        NonNull::new(self.start.as_ptr().wrapping_add(offset)).filter(|_| is_within)
    }

    /// # Safety
    /// No address within the alias is used again.
    pub(crate) unsafe fn unmap(self) {
        // SAFETY: the caller's duty, and the mapping is this value's.
        unsafe { libc::munmap(self.start.as_ptr().cast(), self.original.len()) };
    }
}

pub(crate) fn page_bytes() -> usize {
    // SAFETY: this has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

#[cfg(target_os = "linux")]
fn duplicate(first_page: *mut u8, len: usize) -> Option<NonNull<u8>> {
    // SAFETY: with an old size of 0, the call only adds a mapping, at a free address.
    let start = unsafe { libc::mremap(first_page.cast(), 0, len, libc::MREMAP_MAYMOVE) };
    NonNull::new(start.cast()).filter(|_| start != libc::MAP_FAILED)
}

#[cfg(not(target_os = "linux"))]
fn duplicate(_: *mut u8, _: usize) -> Option<NonNull<u8>> {
    None
}
