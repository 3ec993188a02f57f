//! Whether a peer's core shares a cache with this one, which decides how long records are written.
//!
//! On AMD's processors only a few cores share their last cache. Between the others a record travels more than twice as fast through
//! memory as from cache to cache, but within one such group it is a fifth slower that way.
//!
//! The kernel's map of the caches does not say where a virtual machine's cores are, and ranks move. So a writer times a load of the
//! word in which the reader tells its position, which lies in the reader's cache. The peer is *far* if that takes about as long as a
//! load from memory.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering, fence};
use std::time::{Duration, Instant};

use fabric_contract::copying::{SHORT_BYTES, Stores};

/// A timed load takes as long as writing 2 KB does, so it is rare while the verdict stands.
const RECORDS_A_PROBE: u8 = 32;
/// The verdict changes after so many loads in a row have contradicted it.
const DOUBTS_TO_CHANGE: u8 = 3;

/// The least time of a load from a far core, as [`timed`] gives it. There is none where distance makes no difference.
static FAR: LazyLock<Option<Duration>> = LazyLock::new(|| {
    Stores::can_differ().then(|| {
        let [cache, memory] = [|_: &AtomicU64| (), evict].map(time_own_load);
        cache + memory.saturating_sub(cache) * 2 / 3
    })
});

fn timed<T>(load: impl FnOnce() -> T) -> (T, Duration) {
    fence(Ordering::SeqCst);
    let start = Instant::now();
    (load(), start.elapsed())
}

/// The median time of a load after `prepare`.
fn time_own_load(prepare: fn(&AtomicU64)) -> Duration {
    static WORD: crossbeam::utils::CachePadded<AtomicU64> =
        crossbeam::utils::CachePadded::new(AtomicU64::new(0));
    let word = std::hint::black_box(&*WORD);
    let mut times = [(); 9].map(|()| {
        prepare(word);
        timed(|| std::hint::black_box(word.load(Ordering::Relaxed))).1
    });
    times.sort();
    times[times.len() / 2]
}

fn evict(_word: &AtomicU64) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 has the instructions, and they change no value.
    unsafe {
        std::arch::x86_64::_mm_clflush(_word.as_ptr().cast());
        std::arch::x86_64::_mm_mfence();
    }
}

/// What a writer knows of the distance to one reader.
#[derive(Default)]
pub(crate) struct Distance {
    is_far: bool,
    /// The loads in a row that have said otherwise.
    doubts: u8,
    records_to_probe: u8,
}

impl Distance {
    /// The stores for the next record. `load` loads the reader's word, and returns whether that has changed since its last load.
    #[inline(always)]
    pub(crate) fn stores(&mut self, bytes: usize, load: impl FnOnce() -> bool) -> Stores {
        if bytes > SHORT_BYTES { self.stores_for_long(load) } else { Stores::Cached }
    }

    #[inline(never)]
    fn stores_for_long(&mut self, load: impl FnOnce() -> bool) -> Stores {
        let Some(far) = *FAR else { return Stores::Cached };
        self.choose(|| {
            let (has_changed, time) = timed(load);
            has_changed.then_some(time >= far)
        })
    }

    /// `probe` says whether the reader seems far, if it can tell.
    fn choose(&mut self, probe: impl FnOnce() -> Option<bool>) -> Stores {
        if self.records_to_probe > 0 {
            self.records_to_probe -= 1;
        } else if let Some(seems_far) = probe() {
            self.doubts += 1;
            if seems_far == self.is_far || self.doubts == DOUBTS_TO_CHANGE {
                *self = Self { is_far: seems_far, doubts: 0, records_to_probe: RECORDS_A_PROBE };
            }
        }
        if self.is_far { Stores::NonTemporal } else { Stores::Cached }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stores_follow_a_peer_that_moves_and_not_one_slow_load() {
        let mut distance = Distance::default();
        let mut probes = 0;
        let mut write = |records: usize, seems_far: fn(usize) -> Option<bool>| {
            let mut probe = || {
                probes += 1;
                seems_far(probes)
            };
            (0..records).map(|_| distance.choose(&mut probe)).collect::<Vec<_>>()
        };
        assert!(write(500, |probe| Some(probe % 3 > 0)).iter().all(|&kind| kind == Stores::Cached));
        assert_eq!(write(40, |_| Some(true))[39], Stores::NonTemporal);
        assert!(write(40, |_| None).iter().all(|&kind| kind == Stores::NonTemporal));
        assert_eq!(write(3, |_| Some(false))[2], Stores::Cached);
        assert!(probes < 100, "{probes}");
    }
}
