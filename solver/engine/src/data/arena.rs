//! The memory that blocks live in: segments that are filled in order, and reused whole.
//!
//! Blocks that are made together are used together, so a segment empties soon after its first block
//! goes, and nothing fragments for longer than a slice. Segments belong to the transport's pools, so
//! a response leaves straight from one.
//!
//! Partial results for other ranks of the node are written into the *transit*, a pool in shared memory, and read there by those
//! ranks. It is small, and no finished block lives in it, since it counts in the resident size of every rank that reads it.

use std::sync::{PoisonError, RwLock};

use fabric_transport::{Buffer, Pool, Shared};
use pentago_game::Kernel;

use crate::{Error, HeadStart};

pub(crate) const SEGMENT_BYTES: usize = 1 << 20;
/// The arena grows by about this part of itself, so pools stay few and RDMA pins little that is unused.
const GROWTH: usize = 8;
pub(crate) const LEAST_SEGMENTS: usize = 32;

pub(crate) struct Arena {
    /// The pools, and their segments in all.
    pools: RwLock<(Vec<Pool>, usize)>,
    most_segments: usize,
    transit: Option<Pool>,
    /// For the message when they run out.
    memory_bytes: u64,
}

impl Arena {
    /// `transit_bytes` are part of the limit.
    pub(crate) fn new(
        limit_bytes: u64,
        transit_bytes: u64,
        memory_bytes: u64,
        head_start: &HeadStart,
    ) -> Result<Self, Error> {
        let segments = |bytes| usize::try_from(bytes / SEGMENT_BYTES as u64).unwrap_or(usize::MAX);
        // Most of the transit is held by the ranks that it is for.
        let own = segments(transit_bytes) / 4;
        let transit = (own > 0).then(|| Pool::in_shared_memory(SEGMENT_BYTES, own, 3 * own));
        let most_segments = segments(limit_bytes - transit_bytes);
        let mut pools = head_start.take_pools();
        pools.truncate(most_segments / LEAST_SEGMENTS);
        let made_segments = pools.len() * LEAST_SEGMENTS;
        Ok(Self {
            pools: RwLock::new((pools, made_segments)),
            most_segments,
            transit: transit.transpose()?,
            memory_bytes,
        })
    }

    pub(crate) fn has_transit(&self) -> bool {
        self.transit.is_some()
    }

    /// The bytes of the segments that hold nothing, or are not yet made. The count may stop once it has reached `enough_bytes`.
    pub(crate) fn free_bytes(&self, enough_bytes: usize) -> usize {
        let (pools, segments) = &*self.pools.read().unwrap_or_else(PoisonError::into_inner);
        let unmade_bytes = (self.most_segments - segments).saturating_mul(SEGMENT_BYTES);
        if unmade_bytes >= enough_bytes {
            return unmade_bytes;
        }
        unmade_bytes + pools.iter().map(Pool::available).sum::<usize>() * SEGMENT_BYTES
    }

    fn segment(&self) -> Result<Buffer, Error> {
        let take = |pools: &[Pool]| pools.iter().find_map(Pool::take_full);
        if let Some(segment) = take(&self.pools.read().unwrap_or_else(PoisonError::into_inner).0) {
            return Ok(segment);
        }
        let (pools, segments) = &mut *self.pools.write().unwrap_or_else(PoisonError::into_inner);
        loop {
            if let Some(segment) = take(pools) {
                return Ok(segment);
            }
            let more = (*segments / GROWTH).max(LEAST_SEGMENTS).min(self.most_segments - *segments);
            if more == 0 {
                return Err(Error::Memory(self.memory_bytes));
            }
            pools.push(Pool::new(SEGMENT_BYTES, more)?);
            *segments += more;
        }
    }
}

/// One thread's place in the segment that it is filling, with blocks of one lifetime.
#[derive(Default)]
pub(crate) struct Cursor {
    rest: Option<Buffer>,
    prefers_transit: bool,
}

impl Cursor {
    pub(crate) fn in_transit() -> Self {
        Self { rest: None, prefers_transit: true }
    }

    fn next_segment(&self, arena: &Arena) -> Result<Buffer, Error> {
        let transit = arena.transit.as_ref().filter(|_| self.prefers_transit);
        transit.and_then(Pool::take_full).map_or_else(|| arena.segment(), Ok)
    }

    pub(crate) fn allocate(&mut self, arena: &Arena, bytes: usize) -> Result<Buffer, Error> {
        let room = bytes.next_multiple_of(64);
        let rest = self.rest.take().filter(|rest| rest.len() >= room);
        let mut rest = rest.map_or_else(|| self.next_segment(arena), Ok)?;
        let mut buffer = rest.split_to(room);
        self.rest = Some(rest);
        buffer.set_len(bytes);
        Ok(buffer)
    }

    pub(crate) fn copy(&mut self, arena: &Arena, bytes: &[u8]) -> Result<Shared, Error> {
        let mut buffer = self.allocate(arena, bytes.len())?;
        buffer.copy_from_slice(bytes);
        Ok(buffer.freeze())
    }

    /// The same past the cache, for a block that waits for its reader or whose reader has another cache.
    pub(crate) fn put_away(
        &mut self,
        arena: &Arena,
        kernel: Kernel,
        bytes: &[u8],
    ) -> Result<Shared, Error> {
        let mut buffer = self.allocate(arena, bytes.len())?;
        kernel.copy_past_cache(&mut buffer, bytes);
        Ok(buffer.freeze())
    }
}
