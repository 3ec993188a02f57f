//! Touching the arena's first memory while a rank waits for its fabric to start.
//!
//! MPI and libfabric take a third of a second or more to start, and sleep through most of it. The first touch of a page costs a
//! fault, which in a virtual machine can take a tenth of a short solve. So a thread touches the arena's first pools meanwhile.
//!
//! UCX, Open MPI and libfabric patch the code of `mmap` and its kin as they start, and a thread that is in one of those then crashes.
//! So the pools and the thread are made before, the thread allocates nothing, and it ends only after.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Barrier, Mutex};
use std::thread::JoinHandle;

use fabric_transport::{Buffer, Pool};
use pentago_game::{Node, Section};

use crate::data::arena::{LEAST_SEGMENTS, SEGMENT_BYTES};
use crate::lock;

const POOL_BYTES: u64 = (LEAST_SEGMENTS * SEGMENT_BYTES) as u64;
/// This memory is taken before the solve has been planned, and may yet be refused.
const MOST_BYTES: u64 = 256 << 20;
const PAGE_BYTES: usize = 4096;

/// Memory that has been touched, for [`Settings::head_start`](crate::Settings::head_start).
#[derive(Clone, Debug, Default)]
pub struct HeadStart {
    /// The first arena takes them, so that those it has no room for are freed.
    pools: Arc<Mutex<Vec<Pool>>>,
    /// What it has taken of the system's memory.
    pub touched_bytes: u64,
}

impl HeadStart {
    /// Each has [`LEAST_SEGMENTS`].
    pub(crate) fn take_pools(&self) -> Vec<Pool> {
        std::mem::take(&mut lock(&self.pools))
    }
}

/// The thread that touches it.
pub struct Toucher {
    pools: Vec<Pool>,
    is_over: Arc<AtomicBool>,
    /// It returns the bytes that it has touched.
    thread: JoinHandle<u64>,
}

/// Less than a rank will hold of the largest slice, which packs to a fifth at best.
fn surely_used_bytes(root: Section, ranks: u32) -> u64 {
    let nodes_of = |slice: &Vec<Section>| slice.iter().map(|section| section.nodes()).sum::<u64>();
    let most_nodes = root.descendants().iter().map(nodes_of).max().unwrap_or(0);
    most_nodes / u64::from(ranks) * size_of::<Node>() as u64 / 6
}

/// Touches segments until it is over, and returns their bytes only then.
fn touch(segments: &mut [Buffer], is_over: &AtomicBool) -> u64 {
    let goes_on = || !is_over.load(Ordering::Relaxed);
    let mut touched_bytes = 0;
    for segment in segments.iter_mut().take_while(|_| goes_on()) {
        segment.iter_mut().step_by(PAGE_BYTES).for_each(|byte| *byte = 0);
        touched_bytes += SEGMENT_BYTES as u64;
    }
    while goes_on() {
        std::thread::park();
    }
    touched_bytes
}

impl Toucher {
    /// Starts on one of so many ranks, which has about this much memory. Returns `None` if it can touch nothing.
    pub fn start(root: Section, ranks: u32, memory_bytes: u64) -> Option<Self> {
        let most_bytes = surely_used_bytes(root, ranks).min(memory_bytes / 4).min(MOST_BYTES);
        let new_pool = |_| Pool::new(SEGMENT_BYTES, LEAST_SEGMENTS).ok();
        let pools: Vec<_> = (0..most_bytes / POOL_BYTES).map_while(new_pool).collect();
        if pools.is_empty() {
            return None;
        }
        let mut segments: Vec<_> =
            pools.iter().flat_map(|pool| std::iter::from_fn(|| pool.take_full())).collect();
        let is_over = Arc::new(AtomicBool::new(false));
        let has_started = Arc::new(Barrier::new(2));
        let work = {
            let (is_over, has_started) = (is_over.clone(), has_started.clone());
            move || {
                has_started.wait();
                let touched_bytes = touch(&mut segments, &is_over);
                // A pool hands out first what came back last.
                segments.into_iter().rev().for_each(drop);
                touched_bytes
            }
        };
        let thread = std::thread::Builder::new().spawn(work).ok()?;
        has_started.wait();
        Some(Self { pools, is_over, thread })
    }

    /// Stops at once, and returns what there is. The fabric must have started.
    pub fn finish(self) -> HeadStart {
        self.is_over.store(true, Ordering::Relaxed);
        self.thread.thread().unpark();
        let touched_bytes = self.thread.join().unwrap_or(0);
        HeadStart { pools: Arc::new(Mutex::new(self.pools)), touched_bytes }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::arena::{Arena, Cursor};

    fn start(root: &str, ranks: u32, memory_bytes: u64) -> Option<HeadStart> {
        Toucher::start(root.parse().unwrap(), ranks, memory_bytes).map(Toucher::finish)
    }

    #[test]
    fn a_small_solve_or_a_small_memory_takes_little() {
        assert!(start("62267117", 2, u64::MAX).is_none());
        assert!(start("44444444", 4096, u64::MAX).is_none());
        assert_eq!(start("44444444", 2, 4 * POOL_BYTES).unwrap().take_pools().len(), 1);
    }

    #[test]
    fn an_arena_uses_a_head_start_and_still_keeps_to_its_limit() {
        let head_start = start("44444444", 2, 8 * POOL_BYTES).unwrap();
        let first = lock(&head_start.pools)[0].clone();
        let segments = LEAST_SEGMENTS + 5;
        let limit_bytes = (segments * SEGMENT_BYTES) as u64;
        let arena = Arena::new(limit_bytes, 0, limit_bytes, &head_start).unwrap();
        let take = || Cursor::default().allocate(&arena, SEGMENT_BYTES).ok();
        let taken: Vec<_> = std::iter::from_fn(take).collect();
        assert_eq!([taken.len(), first.available()], [segments, 0]);
        assert!(head_start.take_pools().is_empty());
    }
}
