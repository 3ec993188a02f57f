//! Memory for payloads that have no pool of their own.
//!
//! Small copies are cut one after another from chunks. Larger payloads take a buffer of the next power of two. Buffers
//! are reused, so each is mapped and registered once. Pools are added on demand, and dropped once they are idle.

use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use arrayvec::ArrayVec;

use super::{Buffer, Payload, Pool};
use crate::Error;
use crate::waker::Notifier;
use fabric_contract::EAGER_BYTES;

/// Copies of up to this size share a chunk.
const SHARING_BYTES: usize = 4 << 10;
const CHUNK_BYTES: usize = 16 << 10;
/// The first pool of a size is about this large, and each further one twice the last.
const FIRST_POOL_BYTES: usize = 256 << 10;
/// For large payloads it fills a huge page.
const FIRST_LARGE_POOL_BYTES: usize = 2 << 20;

/// The memory for large payloads that the program makes from slices, with no port at hand, and when it was last trimmed.
fn common() -> MutexGuard<'static, (Staging, Instant)> {
    static COMMON: LazyLock<Mutex<(Staging, Instant)>> =
        LazyLock::new(|| Mutex::new((Staging::default(), Instant::now())));
    COMMON.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) fn common_room(len: usize) -> Result<Buffer, Error> {
    common().0.room(len)
}

/// Any number of ports may call this, as often as they like.
pub(crate) fn trim_common_staging() {
    const BETWEEN_TRIMS: Duration = Duration::from_secs(2);
    let (staging, trimmed_at) = &mut *common();
    if trimmed_at.elapsed() > BETWEEN_TRIMS {
        *trimmed_at = Instant::now();
        staging.trim();
    }
}

/// The buffers that are out, and their capacity.
pub(crate) struct Held {
    pub(crate) buffers: usize,
    pub(crate) bytes: usize,
}

#[derive(Default)]
pub(crate) struct Staging {
    pools: Vec<Pool>,
    /// What is left of the chunk in hand.
    rest: Option<Buffer>,
    /// Whether a buffer was taken since the last [`trim`](Self::trim).
    is_in_use: bool,
}

impl Staging {
    /// A copy of `bytes`: inline if they fit, and otherwise in a pool.
    #[inline]
    pub(crate) fn payload(&mut self, bytes: &[u8]) -> Result<Payload, Error> {
        if bytes.len() <= Payload::INLINE_BYTES {
            return Ok(Payload::short(bytes));
        }
        self.copy(bytes).map(Payload::from)
    }

    /// The same for several pieces, end to end.
    pub(crate) fn join(&mut self, pieces: &[&[u8]]) -> Result<Payload, Error> {
        let len = pieces.iter().map(|piece| piece.len()).sum();
        if len <= Payload::INLINE_BYTES {
            let mut bytes = ArrayVec::<u8, { Payload::INLINE_BYTES }>::new();
            pieces.iter().for_each(|piece| _ = bytes.try_extend_from_slice(piece));
            return Ok(Payload::short(&bytes));
        }
        let mut whole = self.room(len)?;
        pieces.iter().for_each(|piece| whole.extend_from_slice(piece));
        Ok(whole.into())
    }

    /// A copy of `bytes` in a pool.
    #[inline]
    pub(crate) fn copy(&mut self, bytes: &[u8]) -> Result<Buffer, Error> {
        let mut copy = self.room(bytes.len())?;
        copy.extend_from_slice(bytes);
        Ok(copy)
    }

    /// An empty buffer with room for `len` bytes.
    #[inline]
    pub(crate) fn room(&mut self, len: usize) -> Result<Buffer, Error> {
        let room = len.max(1).next_multiple_of(64);
        let mut buffer = match &mut self.rest {
            Some(rest) if room <= rest.len() => rest.split_to(room),
            _ => self.take_for_copy(room)?,
        };
        buffer.set_len(0);
        Ok(buffer)
    }

    #[inline(never)]
    fn take_for_copy(&mut self, room: usize) -> Result<Buffer, Error> {
        if room > SHARING_BYTES {
            return self.take(room);
        }
        // The old chunk goes first, since it may be the one to come back.
        self.rest = None;
        let chunk = self.take(CHUNK_BYTES)?;
        Ok(self.rest.insert(chunk).split_to(room))
    }

    /// A buffer of `len` bytes or more.
    pub(crate) fn take(&mut self, len: usize) -> Result<Buffer, Error> {
        self.is_in_use = true;
        let size = len.next_power_of_two().min(i32::MAX as usize);
        let of_size = self.pools.iter().filter(|pool| pool.buffer_bytes() == size);
        if let Some(buffer) = of_size.clone().find_map(Pool::take_full) {
            return Ok(buffer);
        }
        let first_bytes =
            if size > EAGER_BYTES { FIRST_LARGE_POOL_BYTES } else { FIRST_POOL_BYTES };
        let count = ((first_bytes / size) << of_size.count().min(12)).max(1);
        let pool = Pool::for_port(size, count)?;
        let buffer = pool.take_full().expect("a new pool has a buffer");
        self.pools.push(pool);
        Ok(buffer)
    }

    /// What is out. `notifier` gets its signal when some of it comes back.
    pub(crate) fn watch(&self, notifier: &Arc<Notifier>, reason: u8) -> Held {
        let mut held = Held { buffers: 0, bytes: 0 };
        for pool in &self.pools {
            let buffers = pool.watch(notifier, reason);
            held.buffers += buffers;
            held.bytes += buffers * pool.buffer_bytes();
        }
        held
    }

    /// Drops the pools that hold nothing, unless a buffer was taken since the last call.
    pub(crate) fn trim(&mut self) {
        if !std::mem::take(&mut self.is_in_use) {
            self.pools.retain(|pool| !pool.is_idle());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_is_reused_and_an_idle_pool_is_dropped() {
        let mut staging = Staging::default();
        let first = staging.copy(&[1; 300_000]).unwrap().as_ptr();
        let kept = staging.copy(&[2; 400_000]).unwrap();
        assert_eq!(kept.as_ptr(), first);
        drop(staging.copy(&[3; 20_000]).unwrap());
        staging.trim();
        assert_eq!(staging.pools.len(), 2);
        staging.trim();
        assert_eq!(staging.pools.len(), 1);
        assert_eq!(*kept, [2; 400_000]);
    }
}
