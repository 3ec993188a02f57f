//! Pools: one mapping, cut into equal chunks that are counted and reused.
//!
//! A long buffer starts at [`START_IN_PAGE`] of its page. A large `Vec` starts at byte 16 of its own, and on AMD's Zen 3 a copy is
//! 11 times as slow if its target lies [just after](fabric_contract::copying) its source. We cannot change how the kernel or the
//! program copies out of a buffer, but we can keep the two apart.

use std::cell::Cell;
use std::fmt;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering, fence};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crossbeam::utils::CachePadded;
use memmap2::MmapRaw;

use super::Buffer;
use crate::Error;
use crate::waker::Notifier;
use fabric_contract::copying::{PAGE_BYTES, Stores, is_just_after};
use fabric_contract::{EAGER_BYTES, HUGE_PAGE_BYTES, map_pages};

/// Where the first buffer starts in its page. The parts of a vector that have round sizes seldom start there.
const START_IN_PAGE: usize = 17 * 64;
/// From this size on, buffers are whole pages apart, so that every one starts there.
const LONG_BYTES: usize = 64 << 10;
/// A fabric pins what it registers, and the port waits meanwhile. So a pool is registered in pieces of at most this
/// size, or of one buffer if that is larger.
const PIECE_BYTES: usize = 64 << 20;

thread_local! {
    static IS_SIMULATING: Cell<bool> = const { Cell::new(false) };
}

/// Runs `simulation`, whose pools get no huge pages, since thousands of ranks then share the memory of one.
pub fn with_small_pages<T>(simulation: impl FnOnce() -> T) -> T {
    let before = IS_SIMULATING.replace(true);
    let result = simulation();
    IS_SIMULATING.set(before);
    result
}

/// Whether this processor would copy a long buffer into `room` [slowly](fabric_contract::copying).
pub(crate) fn is_slow_to_fill_from_buffer(room: &[u8]) -> bool {
    Stores::can_differ()
        && is_just_after(room.as_ptr(), std::ptr::without_provenance(START_IN_PAGE))
}

struct Free {
    /// A stack, so that warm chunks are reused and the rest is never faulted in.
    chunks: Vec<u32>,
    /// The fewest chunks that there have been.
    least: usize,
    /// The ports that wait for a buffer to come back, and the signal that each wants.
    waiting: Vec<(Arc<Notifier>, u8)>,
    /// The chunks that are never handed out again, each with a pool of one buffer in its place.
    replaced: Vec<(u32, Pool)>,
}

impl Free {
    fn wake_waiters(&mut self) {
        for (notifier, reason) in self.waiting.drain(..) {
            notifier.signal(reason);
        }
    }

    fn is_replaced(&self, chunk: u32) -> bool {
        self.replaced.iter().any(|(replaced, _)| *replaced == chunk)
    }

    fn substitutes(&self) -> impl Iterator<Item = &Pool> {
        self.replaced.iter().map(|(_, substitute)| substitute)
    }
    fn add_waiter(&mut self, notifier: &Arc<Notifier>, reason: u8) {
        if !self.waiting.iter().any(|waiter| Arc::ptr_eq(&waiter.0, notifier) && waiter.1 == reason)
        {
            self.waiting.push((notifier.clone(), reason));
        }
    }
}

/// The state of a pool. It lives until the pool and its buffers are all gone.
pub(crate) struct Region {
    /// Ports that have registered it hold it too.
    pub(crate) map: Arc<MmapRaw>,
    /// Where the first chunk starts in the mapping.
    skip: usize,
    stride: usize,
    buffer_bytes: usize,
    /// A piece has `1 << piece_shift` chunks.
    piece_shift: u32,
    /// For each chunk, the leases on it.
    leases: Box<[CachePadded<AtomicUsize>]>,
    free: Mutex<Free>,
}

impl Region {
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

    fn free(&self) -> MutexGuard<'_, Free> {
        self.free.lock().unwrap_or_else(PoisonError::into_inner)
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

    /// Gives the pool new memory in this chunk's place, since a fabric may hold the chunk for ever.
    pub(super) fn replace(&self) -> Result<(), Error> {
        let mut free = self.region().free();
        if !free.is_replaced(self.chunk) {
            free.replaced.push((self.chunk, Pool::new(self.region().buffer_bytes, 1)?));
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
        // SAFETY: this was the chunk's last lease, so it owns the count that `take` made.
        let region = unsafe { Arc::from_raw(self.region.as_ptr()) };
        let mut free = region.free();
        if !free.is_replaced(self.chunk) {
            free.chunks.push(self.chunk);
            free.wake_waiters();
        }
    }
}

/// A fixed number of equal buffers, each registered with a fabric once.
///
/// A large pool is registered in pieces of up to 64 MiB, each when one of its buffers first travels.
///
/// Clones share the buffers, and any thread or port may use them. Memory is taken from the system
/// when it is first touched, in huge pages if the pool has 2 MiB or more.
///
/// ```
/// use fabric_transport::{Error, Payload, Pool};
///
/// let pool = Pool::new(64 << 10, 4)?;
/// let mut buffer = pool.take_empty().expect("all four are free");
/// buffer.extend_from_slice(&[1.5f64, 2.5]);
/// let payload = Payload::from(buffer);
/// assert_eq!(payload.cast::<f64>()?, [1.5, 2.5]);
/// assert_eq!(pool.available(), 3);
/// drop(payload); // As the port does, once a message has left.
/// assert_eq!(pool.available(), 4);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone)]
pub struct Pool(pub(crate) Arc<Region>);

impl Pool {
    /// A pool of `count` buffers of `buffer_bytes` each, aligned to 64 bytes.
    pub fn new(buffer_bytes: usize, count: usize) -> Result<Self, Error> {
        Self::map(buffer_bytes, count, buffer_bytes.saturating_mul(count) >= HUGE_PAGE_BYTES)
    }

    /// One of a port's few pools for large payloads, which gets huge pages however small it is. A peer on the node
    /// copies out of those three times as fast, since the kernel pins each page that it reads.
    pub(crate) fn for_port(buffer_bytes: usize, count: usize) -> Result<Self, Error> {
        Self::map(buffer_bytes, count, buffer_bytes > EAGER_BYTES)
    }

    fn map(buffer_bytes: usize, count: usize, wants_huge_pages: bool) -> Result<Self, Error> {
        let describe = |cause: &dyn fmt::Display| {
            format!("cannot make a pool of {count} buffers of {buffer_bytes} bytes: {cause}")
        };
        if buffer_bytes > i32::MAX as usize || !(1..=1 << 24).contains(&count) {
            return Err(Error::Usage(describe(
                &"the limits are 1 to 2²⁴ buffers, below 2 GiB each",
            )));
        }
        let unit_bytes = if buffer_bytes < LONG_BYTES { 64 } else { PAGE_BYTES };
        let stride = buffer_bytes.max(1).next_multiple_of(unit_bytes);
        // The last buffer may end in the small page that follows.
        let mapped = map_pages(stride * count, wants_huge_pages && !IS_SIMULATING.get());
        let (map, first_page) = mapped.map_err(|error| Error::Fabric(describe(&error)))?;
        let free = Mutex::new(Free {
            chunks: (0..count as u32).rev().collect(),
            least: count,
            waiting: Vec::new(),
            replaced: Vec::new(),
        });
        let leases = (0..count).map(|_| CachePadded::default()).collect();
        Ok(Self(Arc::new(Region {
            map: Arc::new(map),
            skip: first_page + START_IN_PAGE,
            stride,
            buffer_bytes,
            piece_shift: (PIECE_BYTES / stride).max(1).ilog2(),
            leases,
            free,
        })))
    }

    /// A free buffer of length 0, to append to, if there is one.
    pub fn take_empty(&self) -> Option<Buffer> {
        let mut buffer = self.take_full()?;
        buffer.set_len(0);
        Some(buffer)
    }

    /// A free buffer of its full length, to write into, if there is one. It holds what its last user left.
    pub fn take_full(&self) -> Option<Buffer> {
        self.take_or_wait(None)
    }

    /// The buffers that are out. `notifier` gets its signal when one comes back.
    pub(crate) fn watch(&self, notifier: &Arc<Notifier>, reason: u8) -> usize {
        let mut free = self.0.free();
        free.add_waiter(notifier, reason);
        let substitutes: usize = free.substitutes().map(|pool| pool.watch(notifier, reason)).sum();
        self.0.leases.len() - free.chunks.len() - free.replaced.len() + substitutes
    }

    /// Whether every buffer is free.
    pub(crate) fn is_idle(&self) -> bool {
        self.available() == self.0.leases.len()
    }

    /// As `take`, but if there is none, `notifier` gets its signal when one comes back.
    pub(crate) fn take_or_wait(&self, notifier: Option<(&Arc<Notifier>, u8)>) -> Option<Buffer> {
        let mut free = self.0.free();
        let Some(chunk) = free.chunks.pop() else {
            notifier.inspect(|&(notifier, reason)| free.add_waiter(notifier, reason));
            return free.substitutes().find_map(|pool| pool.take_or_wait(notifier));
        };
        free.least = free.least.min(free.chunks.len());
        drop(free);
        self.0.leases[chunk as usize].store(1, Ordering::Relaxed);
        let region = NonNull::new(Arc::into_raw(self.0.clone()).cast_mut())?;
        let start = self.0.start_of(chunk as usize);
        // SAFETY: the chunk was on the free list, so nothing else refers to these mapped bytes.
        Some(unsafe { Buffer::new(ChunkRef { region, chunk }, start, self.0.buffer_bytes) })
    }

    /// The number of free buffers.
    pub fn available(&self) -> usize {
        let free = self.0.free();
        free.chunks.len() + free.substitutes().map(Self::available).sum::<usize>()
    }

    /// The most buffers that have been out at once.
    pub fn peak(&self) -> usize {
        self.0.leases.len() - self.0.free().least
    }

    /// The capacity of each buffer.
    pub fn buffer_bytes(&self) -> usize {
        self.0.buffer_bytes
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Pool({} × {} bytes)", self.0.leases.len(), self.0.buffer_bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_that_is_replaced_never_comes_back_and_the_pool_keeps_its_size() {
        let pool = Pool::new(100, 1).unwrap();
        let stuck = pool.take_full().unwrap().freeze();
        (0..2).for_each(|_| stuck.replace_in_pool().unwrap());
        let substitute = pool.take_full().unwrap();
        assert_ne!(substitute.as_ptr(), stuck.as_ptr());
        drop(stuck);
        assert_eq!(pool.available(), 0);
        drop(substitute);
        assert_eq!(pool.available(), 1);
    }

    #[test]
    fn no_long_buffer_lies_just_before_or_after_a_large_vector() {
        const VECTOR_IN_PAGE: usize = 16;
        for buffer_bytes in [LONG_BYTES, 100_000, 1_000_000, HUGE_PAGE_BYTES] {
            let pool = Pool::new(buffer_bytes, 64).unwrap();
            for buffer in std::iter::from_fn(|| pool.take_full()).collect::<Vec<_>>() {
                let lead = buffer.as_ptr().addr().wrapping_sub(VECTOR_IN_PAGE) % PAGE_BYTES;
                assert!((512..PAGE_BYTES - 512).contains(&lead), "{buffer_bytes}: {lead}");
            }
        }
    }

    #[test]
    fn each_buffer_lies_whole_in_a_piece_that_starts_on_a_page() {
        for (buffer_bytes, count, pieces) in
            [(100, 9, 1), (3_000_001, 40, 3), (PIECE_BYTES + 1, 2, 2)]
        {
            let pool = Pool::new(buffer_bytes, count).unwrap();
            assert_eq!(pool.0.pieces(), pieces);
            for buffer in std::iter::from_fn(|| pool.take_full()).collect::<Vec<_>>() {
                let (start, len) = pool.0.bounds(buffer.view().piece_id().1);
                let offset = buffer.as_ptr().addr() - start.addr();
                assert!(start.addr().is_multiple_of(rustix::param::page_size()));
                assert!(offset + buffer_bytes <= len);
                assert!(start.addr() + len <= pool.0.map.as_ptr().addr() + pool.0.map.len());
            }
        }
    }
}
