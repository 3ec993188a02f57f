//! The memory that this port has opened to its peers: its parts of windows, and its published buffers.
//!
//! Peers may reach it unseen, so it is let go only when all of them have said that they are done. A port that does not
//! close in good order leaks it.

use memmap2::{MmapOptions, MmapRaw};
use slab::Slab;

use super::Link;
use crate::{Buffer, Shared};
use fabric_contract::{Access, Fabric, Fault};

/// Windows are mapped in multiples of this.
const PAGE_BYTES: usize = 4096;

struct OwnPart {
    start: *mut u8,
    len: usize,
    /// The back end may have chosen memory of its own instead. These pages are then never touched.
    offered: MmapRaw,
    is_native: bool,
}

/// A buffer that peers may get.
pub(crate) struct Publication {
    pub(crate) bytes: Shared,
    /// What a handle must show. It is `None` once the program has withdrawn the buffer.
    pub(crate) nonce: Option<u64>,
    /// The peer of each lease on it.
    pub(crate) leases: Vec<u32>,
    pub(crate) sum: u32,
    /// What peers attach with. It is empty if they must ask.
    pub(crate) key: Vec<u8>,
}

#[derive(Default)]
pub(super) struct Exposed {
    /// Ports open and close windows in the same order, so a window has the same id on each.
    windows: Slab<OwnPart>,
    publications: Slab<Publication>,
}

impl Exposed {
    /// A lost peer never releases its leases, so their buffers stay for ever.
    pub(super) fn replace_leased_to(&self, peer: u32) -> Result<(), crate::Error> {
        let mut leased =
            self.publications.iter().filter(|(_, published)| published.leases.contains(&peer));
        leased.try_for_each(|(_, published)| published.bytes.replace_in_pool())
    }
}

/// This port's part of a window, for the program to use as ordinary memory.
pub(crate) struct LentPart(*mut [u8]);

impl LentPart {
    pub(crate) fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: see `Link::lend_window`.
        unsafe { &mut *self.0 }
    }
}

impl<B: Fabric> Link<B> {
    /// The id that the next window gets.
    pub(crate) fn next_window(&self) -> u32 {
        self.lent.exposed.windows.vacant_key() as u32
    }

    /// Reserves `len` zeroed bytes for the next window. No peer can reach them yet.
    pub(crate) fn map_window(&mut self, len: usize) -> Result<(), String> {
        let room = len.max(1).next_multiple_of(PAGE_BYTES);
        let map = MmapOptions::new().len(room).map_anon().map_err(|error| error.to_string())?;
        // These are only advice. The reason for the second is in `Registry::find_piece`.
        #[cfg(target_os = "linux")]
        {
            _ = map.advise(memmap2::Advice::HugePage);
            if B::PINS_PAGES {
                _ = map.advise(memmap2::Advice::DontFork);
            }
        }
        let offered = MmapRaw::from(map);
        let part = OwnPart { start: offered.as_mut_ptr(), len, offered, is_native: false };
        self.lent.exposed.windows.insert(part);
        Ok(())
    }

    /// Opens a mapped window to the fabric. Returns what peers attach with, which is empty if the fabric declines.
    pub(crate) fn expose_window(&mut self, id: u32) -> Result<Vec<u8>, Fault> {
        let part = &mut self.lent.exposed.windows[id as usize];
        let offered = std::ptr::slice_from_raw_parts_mut(part.start, part.offered.len());
        // SAFETY: the pages are fresh, and are unmapped only once the back end has let go of them.
        let Some(exposure) = unsafe { self.backend.open_window(id, offered) }? else {
            return Ok(Vec::new());
        };
        part.start = exposure.start;
        part.is_native = true;
        Ok(exposure.key)
    }

    /// Every port must have ended its accesses to the window.
    pub(crate) fn close_window(&mut self, id: u32) {
        let part = self.lent.exposed.windows.remove(id as usize);
        if part.is_native && !self.backend.close_window(id) {
            std::mem::forget(part);
        }
    }

    /// Every port must have ended its accesses to the window. Until the loan is dropped none may start another, and this
    /// port must stay open. `Window::with_own_part`, the only caller, sees to that with a collective call on either side.
    pub(crate) fn lend_window(&mut self, id: u32) -> LentPart {
        let part = &self.lent.exposed.windows[id as usize];
        LentPart(std::ptr::slice_from_raw_parts_mut(part.start, part.len))
    }

    /// See [`Fabric::sync_window`].
    pub(crate) fn sync_window(&mut self, id: u32) -> Result<(), Fault> {
        if self.lent.exposed.windows[id as usize].is_native {
            self.backend.sync_window(id)?;
        }
        Ok(())
    }

    /// Where `len` bytes of a window start, if there are such bytes.
    fn window_bytes(&self, id: u32, offset: usize, len: usize) -> Option<*mut u8> {
        let part = self.lent.exposed.windows.get(id as usize)?;
        (offset.checked_add(len)? <= part.len).then(|| part.start.wrapping_add(offset))
    }

    /// Carries out a peer's put, unless it is out of bounds.
    pub(crate) fn serve_put(&mut self, id: u32, offset: usize, bytes: &[u8]) -> Option<()> {
        let target = self.window_bytes(id, offset, bytes.len())?;
        // SAFETY: the target is in bounds and not lent, and a put only reads its span.
        unsafe { Access::Put.apply(bytes.as_ptr().cast_mut(), bytes.len(), target) };
        Some(())
    }

    /// Carries out another access of a peer's, with `span` for its span, unless it is out of bounds or misaligned.
    pub(crate) fn serve(
        &mut self,
        access: Access,
        id: u32,
        offset: usize,
        span: &mut Buffer,
    ) -> Option<()> {
        let target = self.window_bytes(id, offset, access.target_bytes(span.len()))?;
        if !super::attached::is_well_formed(access, offset, span) {
            return None;
        }
        // SAFETY: the target is in bounds, aligned and not lent, and the span is borrowed.
        unsafe { access.apply(span.as_mut_ptr(), span.len(), target) };
        Some(())
    }

    /// What peers attach with to get these bytes, for as long as they are among the publications.
    pub(crate) fn export(&mut self, bytes: &Shared) -> Result<Vec<u8>, Fault> {
        let span = self.lent.registry.span(&mut self.backend, bytes, bytes.len())?;
        self.backend.export(span)
    }

    /// One may be removed only while it has no lease.
    pub(crate) fn publications(&mut self) -> &mut Slab<Publication> {
        &mut self.lent.exposed.publications
    }
}
