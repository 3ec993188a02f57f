//! Touching the arena's first memory while a rank waits for its fabric to start.
//!
//! MPI and libfabric take a third of a second or more to start, and sleep through most of it. The first touch of a page costs a
//! fault, which in a virtual machine can take a tenth of a short solve. So a thread makes the arena's first pools meanwhile.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use fabric_transport::Pool;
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

/// The thread that touches it.
pub struct Toucher {
    is_over: Arc<AtomicBool>,
    thread: Option<JoinHandle<HeadStart>>,
}

impl HeadStart {
    /// Each has [`LEAST_SEGMENTS`].
    pub(crate) fn take_pools(&self) -> Vec<Pool> {
        std::mem::take(&mut lock(&self.pools))
    }

    fn touch(most_bytes: u64, is_over: &AtomicBool) -> Self {
        let mut this = Self::default();
        let goes_on = || !is_over.load(Ordering::Relaxed);
        while this.touched_bytes + POOL_BYTES <= most_bytes
            && goes_on()
            && let Ok(pool) = Pool::new(SEGMENT_BYTES, LEAST_SEGMENTS)
        {
            // They are all held, since the pool would hand out the same one again.
            let mut segments: Vec<_> = std::iter::from_fn(|| pool.take_full()).collect();
            for segment in segments.iter_mut().rev().take_while(|_| goes_on()) {
                segment.iter_mut().step_by(PAGE_BYTES).for_each(|byte| *byte = 0);
                this.touched_bytes += SEGMENT_BYTES as u64;
            }
            lock(&this.pools).push(pool);
        }
        this
    }
}

/// Less than a rank will hold of the largest slice, which packs to a fifth at best.
fn surely_used_bytes(root: Section, ranks: u32) -> u64 {
    let nodes_of = |slice: &Vec<Section>| slice.iter().map(|section| section.nodes()).sum::<u64>();
    let most_nodes = root.descendants().iter().map(nodes_of).max().unwrap_or(0);
    most_nodes / u64::from(ranks) * size_of::<Node>() as u64 / 6
}

impl Toucher {
    /// Starts on one of so many ranks, which has about this much memory. With no thread to be had, it touches nothing.
    pub fn start(root: Section, ranks: u32, memory_bytes: u64) -> Self {
        let is_over = Arc::new(AtomicBool::new(false));
        let told = is_over.clone();
        let touch = move || {
            let most_bytes = surely_used_bytes(root, ranks).min(memory_bytes / 4).min(MOST_BYTES);
            HeadStart::touch(most_bytes, &told)
        };
        Self { is_over, thread: std::thread::Builder::new().spawn(touch).ok() }
    }

    /// Stops at once, and returns what there is.
    pub fn finish(self) -> HeadStart {
        self.is_over.store(true, Ordering::Relaxed);
        self.thread.and_then(|thread| thread.join().ok()).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::arena::{Arena, Cursor};

    fn touched_bytes(root: &str, ranks: u32, memory_bytes: u64) -> u64 {
        let toucher = Toucher::start(root.parse().unwrap(), ranks, memory_bytes);
        toucher.thread.unwrap().join().unwrap().touched_bytes
    }

    #[test]
    fn a_small_solve_or_a_small_memory_takes_little() {
        assert_eq!(touched_bytes("62267117", 2, u64::MAX), 0);
        assert_eq!(touched_bytes("44444444", 2, 4 * POOL_BYTES), POOL_BYTES);
        assert_eq!(touched_bytes("44444444", 4096, u64::MAX), 0);
    }

    #[test]
    fn an_arena_uses_a_head_start_and_still_keeps_to_its_limit() {
        let head_start = HeadStart::touch(2 * POOL_BYTES, &AtomicBool::new(false));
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
