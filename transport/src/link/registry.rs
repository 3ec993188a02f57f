//! The regions that a port has registered with its fabric.

use std::sync::{Arc, Weak};

use memmap2::MmapRaw;

use crate::Shared;
use crate::backend::{Backend, Fault, Span};
use crate::buffer::Region;

pub(super) struct Registry<R> {
    /// In order of address. Holding a mapping keeps it while it is registered.
    regions: Vec<(Weak<Region>, Arc<MmapRaw>, R)>,
}

impl<R> Default for Registry<R> {
    fn default() -> Self {
        Self { regions: Vec::new() }
    }
}

impl<R: Copy> Registry<R> {
    /// The registration of the region `id`, which is made on first use.
    pub(super) fn find<B: Backend<Registration = R>>(
        &mut self,
        backend: &mut B,
        id: *const Region,
        region: impl FnOnce() -> Arc<Region>,
    ) -> Result<R, Fault> {
        if let Ok(index) = self.regions.binary_search_by_key(&id, |entry| entry.0.as_ptr()) {
            return Ok(self.regions[index].2);
        }
        // A program that keeps making pools must not pile up those that it has dropped.
        self.sweep(backend);
        let region = region();
        let (start, len) = region.bounds();
        // A child that shared pinned pages would cut this process off from them.
        #[cfg(target_os = "linux")]
        if B::PINS_PAGES {
            _ = region.map.advise(memmap2::Advice::DontFork);
        }
        // SAFETY: `regions` keeps the pages mapped, and the link leaks it unless the fabric lets go.
        let registration = unsafe { backend.register(start, len) }?;
        let index = self.regions.partition_point(|entry| entry.0.as_ptr() < id);
        self.regions.insert(index, (Arc::downgrade(&region), region.map.clone(), registration));
        Ok(registration)
    }

    /// Lets go of the regions whose pools have been dropped.
    pub(super) fn sweep<B: Backend<Registration = R>>(&mut self, backend: &mut B) {
        for (_, map, registration) in
            self.regions.extract_if(.., |entry| entry.0.strong_count() == 0)
        {
            // SAFETY: no pool or buffer of the region is left, so no operation uses it.
            if !unsafe { backend.deregister(registration) } {
                std::mem::forget(map);
            }
        }
    }

    /// The first `len` bytes from the start of `view`.
    pub(super) fn span<B: Backend<Registration = R>>(
        &mut self,
        backend: &mut B,
        view: &Shared,
        len: usize,
    ) -> Result<Span<R>, Fault> {
        let registration = self.find(backend, view.region_id(), || view.region())?;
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

    pub(super) fn register<B: Backend<Registration = R>>(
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
