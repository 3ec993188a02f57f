//! Owned and shared views of a pool's memory.

use std::fmt;
use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;

use bytemuck::{NoUninit, Pod};
use fabric_contract::copying::copy_out;

use super::Location;
use super::region::{ChunkRef, Region};

/// Read-only bytes of a [`Pool`](crate::Pool). Clones share them, and can be in flight together.
#[derive(Clone)]
pub struct Shared {
    lease: ChunkRef,
    start: *mut u8,
    len: usize,
}

// SAFETY: the bytes are written only through a `Buffer`, which is then their only view.
unsafe impl Send for Shared {}
// SAFETY: as for `Send`.
unsafe impl Sync for Shared {}

impl Shared {
    /// # Safety
    /// The bytes lie in the lease's chunk, and nothing writes them while it lasts.
    pub(super) unsafe fn new(lease: ChunkRef, start: *mut u8, len: usize) -> Self {
        Self { lease, start, len }
    }

    /// A part of these bytes.
    ///
    /// # Panics
    /// If `range` is out of bounds.
    #[inline]
    pub fn slice(&self, range: Range<usize>) -> Self {
        let part = &self[range];
        Self { lease: self.lease.clone(), start: self.start_of(part), len: part.len() }
    }

    /// None of these bytes. This makes no reference to them, so a fabric may be writing them.
    pub(crate) fn empty(&self) -> Self {
        Self { lease: self.lease.clone(), start: self.start, len: 0 }
    }

    fn start_of(&self, part: &[u8]) -> *mut u8 {
        self.start.with_addr(part.as_ptr().addr())
    }

    pub(crate) fn start(&self) -> *mut u8 {
        self.start
    }

    /// The region, and the piece of it in which these bytes lie.
    pub(crate) fn piece_id(&self) -> (*const Region, u32) {
        self.lease.piece_id()
    }

    /// Where a near peer can map these bytes, if it can. A payload that arrives must be aligned to 8.
    #[inline]
    pub(crate) fn location(&self) -> Option<Location> {
        self.lease.location_of(self.start).filter(|_| self.start.addr().is_multiple_of(8))
    }

    /// Whether these bytes lie in a peer's pool.
    pub(super) fn is_mapped(&self) -> bool {
        self.lease.is_peers()
    }

    /// Gives the pool another buffer, since a fabric may hold this one for ever.
    pub(crate) fn replace_in_pool(&self) -> Result<(), crate::Error> {
        self.lease.replace()
    }

    pub(crate) fn region(&self) -> Arc<Region> {
        self.lease.share_region()
    }
}

impl Deref for Shared {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the lease keeps these initialised bytes mapped, and no `Buffer` elsewhere has them.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }
}

/// Bytes of a [`Pool`](crate::Pool) with one owner. They go back to the pool when the buffer, and
/// all that was split from it, is dropped.
pub struct Buffer {
    /// The first `len` bytes. It is never cloned.
    view: Shared,
    capacity: usize,
}

impl Buffer {
    /// # Safety
    /// The bytes lie in the lease's chunk, and no other view has them.
    pub(super) unsafe fn new(lease: ChunkRef, start: *mut u8, capacity: usize) -> Self {
        Self { view: Shared { lease, start, len: capacity }, capacity }
    }

    /// The greatest length.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// Sets the length, and changes no byte.
    ///
    /// # Panics
    /// If `len` is above the capacity.
    #[inline]
    pub fn set_len(&mut self, len: usize) {
        assert!(len <= self.capacity, "a length of {len} in a buffer of {}", self.capacity);
        self.view.len = len;
    }

    /// Appends plain data.
    ///
    /// # Panics
    /// If that passes the capacity.
    #[inline]
    pub fn extend_from_slice<T: NoUninit>(&mut self, items: &[T]) {
        let start = self.len();
        self.set_len(start + size_of_val(items));
        copy_out(&mut self[start..], bytemuck::cast_slice(items));
    }

    /// The bytes as plain data, to be filled in place.
    #[inline]
    pub fn cast_mut<T: Pod>(&mut self) -> Result<&mut [T], crate::Error> {
        let len = self.len();
        bytemuck::try_cast_slice_mut(self).map_err(|cause| super::payload::miscast::<T>(len, cause))
    }

    /// Splits off the first `len` bytes, and keeps the rest.
    ///
    /// # Panics
    /// If `len` is above the length.
    #[inline]
    pub fn split_to(&mut self, len: usize) -> Self {
        let front = Self { view: self.view.slice(0..len), capacity: len };
        self.view.start = self.view.start.wrapping_add(len);
        self.view.len -= len;
        self.capacity -= len;
        front
    }

    /// Makes the bytes read-only, so that they can be shared.
    #[inline]
    pub fn freeze(self) -> Shared {
        self.view
    }

    /// The address and region, for the link. The caller must not clone the view.
    pub(crate) fn view(&self) -> &Shared {
        &self.view
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.view
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the lease keeps these initialised bytes mapped, and this is their only view.
        unsafe { std::slice::from_raw_parts_mut(self.view.start, self.view.len) }
    }
}

impl fmt::Debug for Shared {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Shared({} bytes)", self.len)
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} of {} bytes)", self.view.len, self.capacity)
    }
}

#[cfg(test)]
mod tests {
    use crate::Pool;

    #[test]
    fn a_chunk_returns_when_its_last_view_is_dropped() {
        let pool = Pool::new(100, 1).unwrap();
        let mut rest = pool.take_full().unwrap();
        rest.iter_mut().zip(0..).for_each(|(byte, i)| *byte = i);
        let front = rest.split_to(10).freeze();
        let part = front.slice(2..4);
        assert_eq!((rest[0], rest.len(), rest.capacity()), (10, 90, 90));
        drop((rest, front));
        assert!(pool.take_full().is_none());
        assert_eq!(*part, [2, 3]);
        std::thread::spawn(move || drop(part)).join().unwrap();
        assert_eq!(pool.take_full().unwrap().len(), 100);
    }

    #[test]
    fn a_buffer_outlives_its_pool() {
        let mut buffer = Pool::new(8, 2).unwrap().take_full().unwrap();
        buffer.copy_from_slice(b"outlives");
        assert_eq!(&*buffer, b"outlives");
    }
}
