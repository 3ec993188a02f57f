//! A queue of records in cache lines, with one reader and one writer at a time.
//!
//! A record starts a line, whose first word is its *mark*. The reader polls the mark at its position, so a short record costs
//! one transfer of one line. Positions count lines, and never wrap.
//!
//! 1. The writer clears the mark of the line after the record, where an old record may have left any bytes.
//! 2. It fills the record's lines.
//! 3. It stores the record's mark, with release. A store to another line just before would let the reader's poll take this one away.
//! 4. The reader loads that with acquire, reads the record where it lies, and stores its new position with release.
//!
//! A record is never split at the end of the ring. The writer fills that with a *gap* instead. Writers that share a ring take
//! its lock, which they only try. This module only orders the accesses, so that it can be checked in a model of the memory.

use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release};

use bytemuck::Zeroable;

/// The mark of a gap.
const GAP: u64 = u64::MAX;

/// The words of a ring that both sides touch. All start as zero.
#[derive(Clone, Copy)]
pub(crate) enum Word {
    /// The mark of the line at this position.
    Mark(u64),
    /// The reader's position.
    Head,
    /// The writers' position if they share the ring, with [`LOCKED`] while one of them writes.
    Tail,
}

const LOCKED: u64 = 1 << 63;

/// The memory of one ring.
pub(crate) trait RingMemory: Copy {
    /// The number of its lines, which is a power of two.
    fn lines(self) -> u64;
    fn load(self, word: Word, ordering: Ordering) -> u64;
    fn store(self, word: Word, value: u64, ordering: Ordering);
    /// Sets these bits, and returns the word as it was.
    fn fetch_or(self, word: Word, bits: u64, ordering: Ordering) -> u64;
}

#[derive(Clone, Copy, Zeroable)]
pub(crate) struct Writer {
    tail: u64,
    /// The reader has come at least this far.
    head: u64,
}

impl Writer {
    /// Takes the lock of a shared ring, unless another writer has it.
    #[inline]
    pub(crate) fn try_lock(&mut self, ring: impl RingMemory) -> bool {
        let tail = ring.fetch_or(Word::Tail, LOCKED, Acquire);
        self.tail = tail & !LOCKED;
        tail & LOCKED == 0
    }

    #[inline]
    pub(crate) fn unlock(&mut self, ring: impl RingMemory) {
        ring.store(Word::Tail, self.tail, Release);
    }

    /// The position of a record of so many lines, if there is room for it.
    #[inline(always)]
    pub(crate) fn reserve(&mut self, ring: impl RingMemory, lines: u64) -> Option<u64> {
        let lines_to_end = ring.lines() - (self.tail & (ring.lines() - 1));
        if lines > lines_to_end {
            self.wrap(ring, lines_to_end)?;
        }
        self.make_room(ring, lines).map(|()| self.tail)
    }

    #[cold]
    fn wrap(&mut self, ring: impl RingMemory, lines_to_end: u64) -> Option<()> {
        self.make_room(ring, lines_to_end).map(|()| self.publish(ring, lines_to_end, GAP))
    }

    /// The line after a record must be free too, and its mark is cleared.
    #[inline]
    fn make_room(&mut self, ring: impl RingMemory, lines: u64) -> Option<()> {
        let end = self.tail + lines;
        let fits = |head: u64| end < head.wrapping_add(ring.lines());
        if !fits(self.head) {
            self.follow_reader(ring);
        }
        fits(self.head).then(|| ring.store(Word::Mark(end), 0, Relaxed))
    }

    /// Loads the reader's position, and returns whether that has changed.
    #[inline]
    pub(crate) fn follow_reader(&mut self, ring: impl RingMemory) -> bool {
        let before = std::mem::replace(&mut self.head, ring.load(Word::Head, Acquire));
        self.head != before
    }

    /// Hands the reader the record that was last reserved. Its mark is not 0.
    #[inline]
    pub(crate) fn publish(&mut self, ring: impl RingMemory, lines: u64, mark: u64) {
        ring.store(Word::Mark(self.tail), mark, Release);
        self.tail += lines;
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Reader {
    head: u64,
}

impl Reader {
    #[inline]
    pub(crate) fn position(&self) -> u64 {
        self.head
    }

    /// The position and the mark of the next record, if it has come. No writer that keeps the rules puts two gaps in a row.
    #[inline]
    pub(crate) fn peek(&mut self, ring: impl RingMemory) -> Option<(u64, u64)> {
        let mut mark = ring.load(Word::Mark(self.head), Acquire);
        if mark == GAP {
            self.release(ring, ring.lines() - (self.head & (ring.lines() - 1)));
            mark = ring.load(Word::Mark(self.head), Acquire);
        }
        (mark != 0).then_some((self.head, mark))
    }

    /// Whether a record or a gap has come after the next so many lines, which are those of a record or none.
    #[inline]
    pub(crate) fn has_more(&self, ring: impl RingMemory, lines: u64) -> bool {
        ring.load(Word::Mark(self.head + lines), Relaxed) != 0
    }

    /// Gives the writer the lines of the next record back.
    #[inline]
    pub(crate) fn release(&mut self, ring: impl RingMemory, lines: u64) {
        self.head += lines;
        ring.store(Word::Head, self.head, Release);
    }
}

#[cfg(test)]
mod tests {
    use loom::cell::UnsafeCell;
    use loom::sync::Arc;
    use loom::sync::atomic::AtomicU64;
    use loom::thread;

    use super::*;

    const LINES: usize = 4;
    /// What a body leaves where a mark may later be.
    const RUBBISH: u64 = 99;

    /// Loom fails a test if an access to a body is not ordered with another.
    #[derive(Default)]
    struct Model {
        marks: [AtomicU64; LINES],
        bodies: [UnsafeCell<u64>; LINES],
        head: AtomicU64,
        tail: AtomicU64,
    }

    impl Model {
        fn word(&self, word: Word) -> &AtomicU64 {
            match word {
                Word::Mark(position) => &self.marks[position as usize % LINES],
                Word::Head => &self.head,
                Word::Tail => &self.tail,
            }
        }

        /// A record's mark is its number of lines, and each of them has `value`.
        fn try_write(&self, writer: &mut Writer, lines: u64, value: u64) -> bool {
            let Some(start) = writer.reserve(self, lines) else { return false };
            for position in start..start + lines {
                // SAFETY: loom checks the access.
                self.bodies[position as usize % LINES].with_mut(|body| unsafe { *body = value });
                if position > start {
                    self.store(Word::Mark(position), RUBBISH, Relaxed);
                }
            }
            writer.publish(self, lines, lines);

            true
        }

        fn read(&self, reader: &mut Reader) -> u64 {
            let (start, lines) = loop {
                match reader.peek(self) {
                    Some(record) => break record,
                    None => thread::yield_now(),
                }
            };
            assert_ne!(lines, RUBBISH);
            // SAFETY: loom checks the access.
            let body =
                |position| self.bodies[position as usize % LINES].with(|body| unsafe { *body });
            let value = body(start);
            assert_eq!(body(start + lines - 1), value);
            reader.release(self, lines);
            value
        }
    }

    impl RingMemory for &Model {
        fn lines(self) -> u64 {
            LINES as u64
        }

        fn load(self, word: Word, ordering: Ordering) -> u64 {
            self.word(word).load(ordering)
        }

        fn store(self, word: Word, value: u64, ordering: Ordering) {
            self.word(word).store(value, ordering);
        }

        fn fetch_or(self, word: Word, bits: u64, ordering: Ordering) -> u64 {
            self.word(word).fetch_or(bits, ordering)
        }
    }

    fn check(test: impl Fn(Arc<Model>) + Send + Sync + 'static) {
        let mut builder = loom::model::Builder::new();
        builder.preemption_bound = Some(2);
        builder.check(move || test(Arc::default()));
    }

    #[test]
    fn records_arrive_whole_and_in_order_past_a_gap_and_over_old_bodies() {
        check(|model| {
            let ring = model.clone();
            let writing = thread::spawn(move || {
                let mut writer = Writer::zeroed();
                for (value, lines) in (1..).zip([2, 1, 2, 1, 1]) {
                    while !ring.try_write(&mut writer, lines, value) {
                        thread::yield_now();
                    }
                }
            });
            let mut reader = Reader::default();
            assert_eq!([(); 5].map(|()| model.read(&mut reader)), [1, 2, 3, 4, 5]);
            writing.join().unwrap();
            assert_eq!(reader.peek(&*model), None);
        });
    }

    #[test]
    fn writers_that_share_a_ring_overwrite_nothing_of_each_others() {
        check(|model| {
            let write = |ring: Arc<Model>, value| {
                let mut writer = Writer::zeroed();
                if !writer.try_lock(&*ring) {
                    return None;
                }
                assert!(ring.try_write(&mut writer, value, value));
                writer.unlock(&*ring);
                Some(value)
            };
            let ring = model.clone();
            let writing = thread::spawn(move || write(ring, 2));
            let written = [write(model.clone(), 1), writing.join().unwrap()];
            let mut reader = Reader::default();
            let read: u64 = written.iter().flatten().map(|_| model.read(&mut reader)).sum();
            assert_eq!(read, written.iter().flatten().sum());
            assert_eq!(reader.peek(&*model), None);
        });
    }
}
