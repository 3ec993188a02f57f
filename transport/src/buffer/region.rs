//! The state of a pool: one mapping, cut into equal chunks that are counted and reused.
//!
//! Views count their leases on a chunk, and the last one puts it back on the free list. A pool in shared memory has a region in its
//! owner, and one in each port that has [mapped](super::mapped) it. The last lease in each then lets go of a [hold](super::holds).

use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering, fence};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crossbeam::utils::CachePadded;
use memmap2::MmapRaw;

use super::pool_file::PoolFile;
use super::shape::{START_IN_PAGE, Shape};
use super::{Buffer, Location, Pool, Shared};
use crate::Error;
use crate::waker::Notifier;

/// A fabric pins what it registers, and the port waits meanwhile. So a pool is registered in pieces of at most this
/// size, or of one buffer if that is larger.
pub(super) const PIECE_BYTES: usize = 64 << 20;

pub(super) struct Free {
    /// A stack, so that warm chunks are reused and the rest is never faulted in.
    chunks: Vec<u32>,
    /// So many of those are kept back: the spares, less the chunks that only peers hold.
    unused_spares: isize,
    /// The fewest chunks that have been available.
    pub(super) least: usize,
    /// The ports that wait for a buffer to come back, and the signal that each wants.
    waiting: Vec<(Arc<Notifier>, u8)>,
    /// The chunks that are never handed out again, each with a pool of one buffer in its place.
    replaced: Vec<(u32, Pool)>,
}

impl Free {
    pub(super) fn available(&self) -> usize {
        self.chunks.len().saturating_add_signed(-self.unused_spares)
    }

    fn wake_waiters(&mut self) {
        for (notifier, reason) in self.waiting.drain(..) {
            notifier.signal(reason);
        }
    }

    fn is_replaced(&self, chunk: u32) -> bool {
        self.replaced.iter().any(|(replaced, _)| *replaced == chunk)
    }

    pub(super) fn substitutes(&self) -> impl Iterator<Item = &Pool> {
        self.replaced.iter().map(|(_, substitute)| substitute)
    }

    pub(super) fn add_waiter(&mut self, notifier: &Arc<Notifier>, reason: u8) {
        if !self.waiting.iter().any(|waiter| Arc::ptr_eq(&waiter.0, notifier) && waiter.1 == reason)
        {
            self.waiting.push((notifier.clone(), reason));
        }
    }
}

/// It lives until the pool and its buffers are all gone.
pub(crate) struct Region {
    /// Ports that have registered it hold it too.
    pub(crate) map: Arc<MmapRaw>,
    /// Where the first chunk starts in the mapping.
    skip: usize,
    stride: usize,
    pub(super) shape: Shape,
    /// A piece has `1 << piece_shift` chunks.
    piece_shift: u32,
    /// For each chunk, the leases on it.
    leases: Box<[CachePadded<AtomicUsize>]>,
    free: Mutex<Free>,
    /// If the pool is in shared memory.
    file: Option<PoolFile>,
}

impl Region {
    /// The chunks start in the page at `first_page`.
    pub(super) fn new(
        map: Arc<MmapRaw>,
        first_page: usize,
        shape: Shape,
        file: Option<PoolFile>,
    ) -> Self {
        let own_chunks =
            if file.as_ref().is_none_or(PoolFile::is_own) { shape.chunks() } else { 0 };
        let free = Free {
            chunks: (0..own_chunks as u32).rev().collect(),
            unused_spares: shape.spares as isize,
            least: shape.count,
            waiting: Vec::new(),
            replaced: Vec::new(),
        };
        Self {
            map,
            skip: first_page + START_IN_PAGE,
            stride: shape.stride(),
            shape,
            piece_shift: (PIECE_BYTES / shape.stride()).max(1).ilog2(),
            leases: (0..shape.chunks()).map(|_| CachePadded::default()).collect(),
            free: Mutex::new(free),
            file,
        }
    }

    pub(super) fn in_file(file: PoolFile) -> Self {
        let (map, first_page) = file.chunks();
        Self::new(map, first_page, file.shape, Some(file))
    }

    fn own_file(&self) -> Option<&PoolFile> {
        self.file.as_ref().filter(|file| file.is_own())
    }

    fn peers_file(&self) -> Option<&PoolFile> {
        self.file.as_ref().filter(|file| !file.is_own())
    }

    pub(super) fn is_retired(&self) -> bool {
        self.file.as_ref().is_some_and(PoolFile::is_retired)
    }

    fn start_of(&self, chunk: usize) -> *mut u8 {
        self.map.as_mut_ptr().wrapping_add(self.skip + chunk * self.stride)
    }

    /// The number of pieces that are registered apart.
    pub(crate) fn pieces(&self) -> u32 {
        self.leases.len().div_ceil(1 << self.piece_shift) as u32
    }

    /// The page-aligned start of a piece, and its length. Its first page may also be the last of the piece before.
    pub(crate) fn bounds(&self, piece: u32) -> (*mut u8, usize) {
        let first_chunk = (piece as usize) << self.piece_shift;
        let chunks = (self.leases.len() - first_chunk).min(1 << self.piece_shift);
        let start = self.start_of(first_chunk);
        let lead_bytes = start.addr() % rustix::param::page_size();
        (start.wrapping_sub(lead_bytes), lead_bytes + chunks * self.stride)
    }

    pub(super) fn free(&self) -> MutexGuard<'_, Free> {
        let mut free = self.free.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(file) = self.own_file() {
            let before = free.chunks.len();
            free.chunks.extend(file.holds().returned());
            free.chunks[before..].reverse();
            free.unused_spares += (free.chunks.len() - before) as isize;
        }
        free
    }

    /// A free buffer of its full length, or else what `otherwise` finds before any can come back.
    pub(super) fn take_or_else(
        self: &Arc<Self>,
        otherwise: impl FnOnce(&mut Free) -> Option<Buffer>,
    ) -> Option<Buffer> {
        let mut free = self.free();
        let is_available = free.available() > 0;
        let Some(chunk) = free.chunks.pop_if(|_| is_available) else { return otherwise(&mut free) };
        free.least = free.least.min(free.available());
        drop(free);
        self.file.iter().for_each(|file| file.prepare(chunk));
        let start = self.start_of(chunk as usize);
        // SAFETY: the chunk was on the free list, so nothing else refers to these mapped bytes.
        Some(unsafe { Buffer::new(self.first_lease(chunk), start, self.shape.buffer_bytes) })
    }

    /// # Safety
    /// The chunk has no lease, and nothing else gives it one meanwhile.
    unsafe fn first_lease(self: &Arc<Self>, chunk: u32) -> ChunkRef {
        self.leases[chunk as usize].store(1, Ordering::Relaxed);
        // SAFETY: an `Arc` does not point to null.
        let region = unsafe { NonNull::new_unchecked(Arc::into_raw(self.clone()).cast_mut()) };
        ChunkRef { region, chunk }
    }

    /// Bytes of a peer's pool, if they lie in one buffer and that can be held.
    ///
    /// # Safety
    /// Calls for one region do not overlap. The owner has the bytes frozen, and keeps them until this has returned.
    pub(super) unsafe fn view_as_peer(
        self: &Arc<Self>,
        offset: usize,
        len: usize,
    ) -> Option<Shared> {
        let leases = self.leases.get(offset / self.stride)?;
        let chunk = (offset / self.stride) as u32;
        if (offset % self.stride).checked_add(len)? > self.shape.buffer_bytes {
            return None;
        }
        let one_more = |leases| (leases > 0).then(|| leases + 1);
        let lease = if leases.fetch_update(Ordering::Relaxed, Ordering::Relaxed, one_more).is_ok() {
            ChunkRef { region: NonNull::new(Arc::as_ptr(self).cast_mut())?, chunk }
        } else if self.peers_file()?.holds().hold_as_peer(chunk, self.shape.spares) {
            // SAFETY: it has no lease to clone, and this is the only call.
            unsafe { self.first_lease(chunk) }
        } else {
            return None;
        };
        // SAFETY: the bytes lie in the chunk, and are frozen. The owner reuses it only once the lease has let go of its hold.
        Some(unsafe { Shared::new(lease, self.start_of(0).wrapping_add(offset), len) })
    }

    /// The last lease on a chunk has gone.
    fn release(&self, chunk: u32) {
        let mut free = self.free();
        if free.is_replaced(chunk) {
            return;
        }
        match &self.file {
            Some(file) if !file.is_own() => file.holds().release_as_peer(chunk),
            Some(file) if !file.holds().release_as_owner(chunk) => free.unused_spares -= 1,
            _ => free.chunks.push(chunk),
        }
        free.wake_waiters();
    }
}

/// Keeps one chunk off the free list. The leases on a chunk share one count of the region's `Arc`.
pub(super) struct ChunkRef {
    region: NonNull<Region>,
    chunk: u32,
}

// SAFETY: a lease is a counted reference to a `Region`, which is `Send` and `Sync`.
unsafe impl Send for ChunkRef {}
// SAFETY: as for `Send`.
unsafe impl Sync for ChunkRef {}

impl ChunkRef {
    fn region(&self) -> &Region {
        // SAFETY: the chunk's count of the `Arc` is held until its last lease is dropped.
        unsafe { self.region.as_ref() }
    }

    pub(super) fn piece_id(&self) -> (*const Region, u32) {
        (self.region.as_ptr(), self.chunk >> self.region().piece_shift)
    }

    /// How a peer finds the byte at `start`, if it is in this process's own shared memory.
    #[inline]
    pub(super) fn location_of(&self, start: *mut u8) -> Option<Location> {
        let file = self.region().own_file()?.id;
        Some(Location { file, offset: (start.addr() - self.region().start_of(0).addr()) as u64 })
    }

    pub(super) fn is_peers(&self) -> bool {
        self.region().peers_file().is_some()
    }

    /// Gives the pool new memory in this chunk's place, since a fabric may hold the chunk for ever. A peer's pool has its spares for that.
    pub(super) fn replace(&self) -> Result<(), Error> {
        let mut free = self.region().free();
        if !self.is_peers() && !free.is_replaced(self.chunk) {
            free.replaced.push((self.chunk, Pool::new(self.region().shape.buffer_bytes, 1)?));
            free.wake_waiters();
        }
        Ok(())
    }

    pub(super) fn share_region(&self) -> Arc<Region> {
        // SAFETY: the pointer is from `Arc::into_raw`, and this lease keeps that count alive.
        unsafe {
            Arc::increment_strong_count(self.region.as_ptr());
            Arc::from_raw(self.region.as_ptr())
        }
    }
}

impl Clone for ChunkRef {
    #[inline]
    fn clone(&self) -> Self {
        self.region().leases[self.chunk as usize].fetch_add(1, Ordering::Relaxed);
        Self { region: self.region, chunk: self.chunk }
    }
}

impl Drop for ChunkRef {
    fn drop(&mut self) {
        if self.region().leases[self.chunk as usize].fetch_sub(1, Ordering::Release) > 1 {
            return;
        }
        fence(Ordering::Acquire);
        // SAFETY: this was the chunk's last lease, so it owns the count that the first made.
        let region = unsafe { Arc::from_raw(self.region.as_ptr()) };
        region.release(self.chunk);
    }
}
