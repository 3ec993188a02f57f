//! Which chunks of a pool in shared memory its owner's peers hold.
//!
//! A peer takes a hold on a chunk only while the owner keeps that chunk for it. From then on, either may let go first.
//! If a peer is the last, it pushes the chunk on a stack, which the owner empties when it next looks for a free one.
//! Nobody waits or is woken, so a process that dies at any step costs the pool only the spares that it held.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

/// A chunk's state counts its peers in this unit.
const PEER: u64 = 2;
/// It has this bit while only peers hold the chunk.
const OWNER_IS_DONE: u64 = 1;

/// The words are all zero to begin with. On the stack, a chunk is its number plus one, and zero is the end.
pub(super) struct Holds<'a> {
    /// The chunks that peers hold.
    held: &'a AtomicU64,
    top: &'a AtomicU64,
    /// The state of each chunk, and the chunk below it on the stack.
    chunks: &'a [[AtomicU64; 2]],
}

impl<'a> Holds<'a> {
    pub(super) const fn words(chunks: usize) -> usize {
        2 + 2 * chunks
    }

    pub(super) fn new(words: &'a [AtomicU64]) -> Self {
        Self { held: &words[0], top: &words[1], chunks: words[2..].as_chunks().0 }
    }

    /// Returns `false` if peers would then hold more than `most_held` chunks.
    pub(super) fn hold_as_peer(&self, chunk: u32, most_held: usize) -> bool {
        let [state, _] = &self.chunks[chunk as usize];
        if state.fetch_update(AcqRel, Acquire, |state| (state > 0).then(|| state + PEER)).is_ok() {
            return true;
        }
        let one_more = |held| (held < most_held as u64).then(|| held + 1);
        if self.held.fetch_update(AcqRel, Acquire, one_more).is_err() {
            return false;
        }
        let was_first = state.fetch_add(PEER, AcqRel) == 0;
        if !was_first {
            self.held.fetch_sub(1, AcqRel);
        }
        true
    }

    pub(super) fn release_as_peer(&self, chunk: u32) {
        let [state, below] = &self.chunks[chunk as usize];
        let left = state.fetch_sub(PEER, AcqRel) - PEER;
        if left >= PEER {
            return;
        }
        if left == OWNER_IS_DONE {
            state.store(0, Relaxed);
            _ = self.top.fetch_update(Release, Relaxed, |top| {
                below.store(top, Relaxed);
                Some(u64::from(chunk) + 1)
            });
        }
        // After the push, so that the owner finds the chunk before another can be held in its place.
        self.held.fetch_sub(1, AcqRel);
    }

    /// Returns whether the chunk is free. If not, it will be among the [`returned`](Self::returned).
    pub(super) fn release_as_owner(&self, chunk: u32) -> bool {
        let [state, _] = &self.chunks[chunk as usize];
        let leave_to_peers = |state| (state > 0).then_some(state | OWNER_IS_DONE);
        state.fetch_update(AcqRel, Acquire, leave_to_peers).is_err()
    }

    /// Empties the stack, and yields the newest chunk first.
    pub(super) fn returned(&self) -> impl Iterator<Item = u32> {
        let chunk_of = |entry: u64| Some(entry.checked_sub(1)? as u32);
        let top = if self.top.load(Relaxed) == 0 { 0 } else { self.top.swap(0, Acquire) };
        std::iter::successors(chunk_of(top), move |&chunk| {
            chunk_of(self.chunks[chunk as usize][1].load(Relaxed))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn zeroes(chunks: usize) -> Vec<AtomicU64> {
        (0..Holds::words(chunks)).map(|_| AtomicU64::new(0)).collect()
    }

    #[test]
    fn a_chunk_is_free_once_its_last_holder_lets_go_and_peers_hold_only_so_many() {
        let words = zeroes(3);
        let holds = Holds::new(&words);
        let taken = [0, 0, 1, 2].map(|chunk| holds.hold_as_peer(chunk, 2));
        assert_eq!(taken, [true, true, true, false]);
        holds.release_as_peer(1);
        assert_eq!([0, 1, 2].map(|chunk| holds.release_as_owner(chunk)), [false, true, true]);
        holds.release_as_peer(0);
        assert_eq!(holds.returned().next(), None);
        holds.release_as_peer(0);
        assert!(holds.returned().eq([0]));
        assert_eq!([0, 1].map(|chunk| holds.hold_as_peer(chunk, 2)), [true, true]);
    }

    #[test]
    fn each_chunk_comes_back_once_when_peers_and_the_owner_race() {
        const CHUNKS: u32 = 20_000;
        let words = zeroes(CHUNKS as usize);
        let holds = &Holds::new(&words);
        let as_two_peers = |step: fn(&Holds<'_>, u32), as_owner: &mut dyn FnMut(u32)| {
            std::thread::scope(|scope| {
                for _ in 0..2 {
                    scope.spawn(move || (0..CHUNKS).for_each(|chunk| step(holds, chunk)));
                }
                (0..CHUNKS).for_each(as_owner);
            });
        };
        as_two_peers(|holds, chunk| assert!(holds.hold_as_peer(chunk, usize::MAX)), &mut |_| {});
        assert_eq!(holds.held.load(Relaxed), CHUNKS.into());

        let mut free = Vec::new();
        as_two_peers(|holds, chunk| holds.release_as_peer(chunk), &mut |chunk| {
            free.extend(holds.release_as_owner(chunk).then_some(chunk));
            free.extend(holds.returned());
        });
        free.extend(holds.returned());
        free.sort_unstable();
        assert!(free.into_iter().eq(0..CHUNKS));
        assert_eq!(holds.held.load(Relaxed), 0);
    }
}
