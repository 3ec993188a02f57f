//! Pools, as a program sees them. Their state is a [`Region`].

use std::cell::Cell;
use std::fmt;
use std::sync::Arc;

use super::Buffer;
use super::pool_file::PoolFile;
use super::region::Region;
use super::shape::Shape;
use crate::Error;
use crate::waker::Notifier;
use fabric_contract::{EAGER_BYTES, HUGE_PAGE_BYTES, map_pages};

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

    /// A pool whose deliveries of 4 KiB or more reach the [near ranks](crate::Info::near_ranks) with no copy at all.
    ///
    /// The receiver's payload is then a view of the sender's buffer, and [says so](crate::Payload::is_mapped). While it keeps that,
    /// one of `spares` further buffers stands in, so the sender always has `count` of its own. When no spare is left, or the
    /// receiver cannot map the pool, a payload is copied as from any other pool.
    pub fn in_shared_memory(
        buffer_bytes: usize,
        count: usize,
        spares: usize,
    ) -> Result<Self, Error> {
        match PoolFile::create(Shape::new(buffer_bytes, count, spares)?) {
            Some(file) => Ok(Self(Region::in_file(file).into())),
            None => Self::new(buffer_bytes, count),
        }
    }

    /// One of a port's few pools for large payloads, which gets huge pages however small it is. A peer on the node
    /// copies out of those three times as fast, since the kernel pins each page that it reads.
    pub(crate) fn for_port(buffer_bytes: usize, count: usize) -> Result<Self, Error> {
        Self::map(buffer_bytes, count, buffer_bytes > EAGER_BYTES)
    }

    fn map(buffer_bytes: usize, count: usize, wants_huge_pages: bool) -> Result<Self, Error> {
        let shape = Shape::new(buffer_bytes, count, 0)?;
        // The last buffer may end in the small page that follows.
        let mapped = map_pages(shape.bytes(), wants_huge_pages && !IS_SIMULATING.get());
        let (map, first_page) = mapped.map_err(|error| Error::Fabric(shape.refusal(&error)))?;
        Ok(Self(Region::new(map.into(), first_page, shape, None).into()))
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
        self.0.shape.count - free.available() - free.substitutes().count() + substitutes
    }

    /// Whether every buffer is free.
    pub(crate) fn is_idle(&self) -> bool {
        self.available() == self.0.shape.count
    }

    /// As `take`, but if there is none, `notifier` gets its signal when one comes back.
    pub(crate) fn take_or_wait(&self, notifier: Option<(&Arc<Notifier>, u8)>) -> Option<Buffer> {
        self.0.take_or_else(|free| {
            notifier.inspect(|&(notifier, reason)| free.add_waiter(notifier, reason));
            free.substitutes().find_map(|pool| pool.take_or_wait(notifier))
        })
    }

    /// The number of free buffers.
    pub fn available(&self) -> usize {
        let free = self.0.free();
        free.available() + free.substitutes().map(Self::available).sum::<usize>()
    }

    /// The most buffers that have been out at once.
    pub fn peak(&self) -> usize {
        self.0.shape.count - self.0.free().least
    }

    /// The capacity of each buffer.
    pub fn buffer_bytes(&self) -> usize {
        self.0.shape.buffer_bytes
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Pool({} × {} bytes)", self.0.shape.count, self.buffer_bytes())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::buffer::region::PIECE_BYTES;
    use crate::buffer::shape::LONG_BYTES;
    use fabric_contract::copying::PAGE_BYTES;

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
