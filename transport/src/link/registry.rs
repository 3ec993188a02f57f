//! The memory of pools that a port has registered with its fabric.
//!
//! A pool's region is registered in pieces of whole buffers, each on first use. So no send pins gigabytes, and each
//! buffer lies within one registration.

use std::sync::{Arc, Weak};

use memmap2::MmapRaw;

use crate::Shared;
use crate::buffer::Region;
use fabric_contract::{Fabric, Fault, MemoryKind, Span};

struct Piece<R> {
    region: Weak<Region>,
    number: u32,
    /// Holding the mapping keeps it while it is registered.
    map: Arc<MmapRaw>,
    registration: R,
}

pub(super) struct Registry<R> {
    /// In order of their region's address, and then of number.
    pieces: Vec<Piece<R>>,
}

impl<R> Default for Registry<R> {
    fn default() -> Self {
        Self { pieces: Vec::new() }
    }
}

impl<R: Copy> Registry<R> {
    /// Registers every piece of the region that is not registered yet.
    pub(super) fn register_all<B: Fabric<Registration = R>>(
        &mut self,
        backend: &mut B,
        region: &Arc<Region>,
    ) -> Result<(), Fault> {
        let id = Arc::as_ptr(region);
        (0..region.pieces()).try_for_each(|number| {
            self.find_piece(backend, (id, number), || region.clone()).map(drop)
        })
    }

    fn position(&self, id: (*const Region, u32)) -> Result<usize, usize> {
        self.pieces.binary_search_by_key(&id, |piece| (piece.region.as_ptr(), piece.number))
    }

    /// The registration of a piece, which is made on first use.
    fn find_piece<B: Fabric<Registration = R>>(
        &mut self,
        backend: &mut B,
        id @ (_, number): (*const Region, u32),
        region: impl FnOnce() -> Arc<Region>,
    ) -> Result<R, Fault> {
        if let Ok(index) = self.position(id) {
            return Ok(self.pieces[index].registration);
        }
        // A program that keeps making pools must not pile up those that it has dropped.
        self.sweep(backend);
        let region = region();
        let (start, len) = region.bounds(number);
        // A child that shared pinned pages would cut this process off from them.
        #[cfg(target_os = "linux")]
        if B::PINS_PAGES {
            _ = region.map.advise(memmap2::Advice::DontFork);
        }
        // SAFETY: `pieces` keeps the pages mapped, and the link leaks it unless the fabric lets go.
        let registration = unsafe { backend.register(start, len, MemoryKind::Host) }?;
        let (Ok(index) | Err(index)) = self.position(id);
        let map = region.map.clone();
        self.pieces
            .insert(index, Piece { region: Arc::downgrade(&region), number, map, registration });
        Ok(registration)
    }

    /// Lets go of the regions whose pools have been dropped.
    pub(super) fn sweep<B: Fabric<Registration = R>>(&mut self, backend: &mut B) {
        for piece in self.pieces.extract_if(.., |piece| piece.region.strong_count() == 0) {
            // SAFETY: no pool or buffer of the region is left, so no operation uses it.
            if !unsafe { backend.deregister(piece.registration) } {
                std::mem::forget(piece.map);
            }
        }
    }

    /// The first `len` bytes from the start of `view`.
    pub(super) fn span<B: Fabric<Registration = R>>(
        &mut self,
        backend: &mut B,
        view: &Shared,
        len: usize,
    ) -> Result<Span<R>, Fault> {
        let registration = self.find_piece(backend, view.piece_id(), || view.region())?;
        Ok(Span { start: view.start(), len, registration })
    }
}

/// Equal slots for packets, in one registered buffer. The fabric may be using any of them, so they are
/// reached by pointer, one at a time.
pub(super) struct Slots<R> {
    memory: crate::Buffer,
    stride: usize,
    registration: Option<R>,
}

impl<R: Copy> Slots<R> {
    pub(super) fn new(slot_bytes: usize, count: usize) -> Result<Self, crate::Error> {
        let stride = slot_bytes.next_multiple_of(64);
        let memory =
            crate::Pool::new(stride * count, 1)?.take_full().expect("a new pool has a buffer");
        Ok(Self { memory, stride, registration: None })
    }

    pub(super) fn register<B: Fabric<Registration = R>>(
        &mut self,
        backend: &mut B,
        registry: &mut Registry<R>,
    ) -> Result<(), Fault> {
        self.registration = Some(registry.span(backend, self.memory.view(), 0)?.registration);
        Ok(())
    }

    /// The first `len` bytes of a slot.
    #[inline]
    pub(super) fn span(&self, slot: u32, len: usize) -> Span<R> {
        let offset = slot as usize * self.stride;
        assert!(len <= self.stride && offset < self.memory.capacity());
        let registration = self.registration.expect("slots are registered when the link opens");
        Span { start: self.memory.view().start().wrapping_add(offset), len, registration }
    }
}
