//! The pools of peers that a port has mapped, to read payloads where their senders wrote them.

use std::collections::HashMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Shared;
use super::pool_file::{FileId, PoolFile};
use super::region::Region;

/// Where a payload starts in its sender's pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Location {
    pub(crate) file: FileId,
    /// From the start of the first chunk.
    pub(crate) offset: u64,
}

/// `None` stands for a pool that could not be mapped.
#[derive(Default)]
pub(crate) struct MappedPools(HashMap<FileId, Option<Arc<Region>>>);

impl MappedPools {
    /// A view of a payload that its sender has offered, and still keeps. There is none if the pool cannot be mapped, or has no
    /// spare left.
    pub(crate) fn view(&mut self, location: Location, len: usize) -> Option<Shared> {
        if !self.0.contains_key(&location.file) {
            self.0.retain(|_, region| region.as_ref().is_none_or(|region| !region.is_retired()));
            let region = PoolFile::open(location.file).map(|file| Region::in_file(file).into());
            self.0.insert(location.file, region);
        }
        let region = self.0[&location.file].as_ref()?;
        // SAFETY: only this function leases the region's chunks, and it has `self` alone. A sender keeps the bytes of an offer
        // frozen until it is answered, and for ever if it gives up on the answer.
        unsafe { region.view_as_peer(location.offset.try_into().ok()?, len) }
    }

    /// Lets go of the pools whose owners have, and forgets which could not be mapped.
    pub(crate) fn trim(&mut self) {
        self.0.retain(|_, region| region.as_ref().is_some_and(|region| !region.is_retired()));
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;
    use crate::Pool;

    /// A buffer of `pool` that is full of this byte.
    fn filled(pool: &Pool, byte: u8) -> Shared {
        let mut buffer = pool.take_full().unwrap();
        buffer.fill(byte);
        buffer.freeze()
    }

    fn view_of(mapped: &mut MappedPools, shared: &Shared) -> Option<Shared> {
        mapped.view(shared.location().unwrap(), shared.len())
    }

    #[test]
    fn a_spare_stands_in_for_each_buffer_that_a_peer_keeps() {
        let pool = Pool::in_shared_memory(100, 1, 2).unwrap();
        let mut mapped = MappedPools::default();
        for _ in 0..3 {
            let views = [1, 2, 3].map(|byte| view_of(&mut mapped, &filled(&pool, byte)));
            assert_eq!(pool.available(), 1);
            let first_bytes = views.each_ref().map(|view| Some(view.as_ref()?[0]));
            assert_eq!(first_bytes, [Some(1), Some(2), None]);
        }
        let _only = pool.take_full().unwrap();
        assert!(pool.take_full().is_none());
        assert_eq!(pool.peak(), 1);
    }

    #[test]
    fn a_view_that_a_fabric_was_slow_to_give_back_still_returns_its_spare() {
        let pool = Pool::in_shared_memory(100, 1, 1).unwrap();
        let mut mapped = MappedPools::default();
        for byte in 0..2 {
            view_of(&mut mapped, &filled(&pool, byte)).unwrap().replace_in_pool().unwrap();
        }
    }

    #[test]
    fn a_view_outlives_both_the_pool_and_its_entry() {
        let mut mapped = MappedPools::default();
        let whole = filled(&Pool::in_shared_memory(100_000, 2, 1).unwrap(), 7);
        let parts = [8..16, 99_000..100_000].map(|part| view_of(&mut mapped, &whole.slice(part)));
        mapped.trim();
        assert_eq!(mapped.0.len(), 1);
        drop(whole);
        mapped.trim();
        assert!(mapped.0.is_empty());
        assert_eq!(parts.map(|part| part.unwrap().to_vec()), [vec![7; 8], vec![7; 1000]]);
    }

    #[test]
    fn a_place_that_is_not_in_a_buffer_of_that_pool_gives_no_view() {
        let whole = filled(&Pool::in_shared_memory(100, 1, 1).unwrap(), 7);
        let Location { file, offset } = whole.location().unwrap();
        let mut mapped = MappedPools::default();
        for (file, offset, len) in [
            (FileId { token: !file.token, ..file }, offset, 100),
            (FileId { descriptor: 0, ..file }, offset, 100),
            (FileId { process: 0, ..file }, offset, 100),
            (file, offset, 101),
            (file, u64::MAX, 1),
        ] {
            assert!(mapped.view(Location { file, offset }, len).is_none());
        }
    }
}
