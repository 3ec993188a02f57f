//! Reaching a port from other threads.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};

use crossbeam::queue::SegQueue;

use crate::backend::Ring;

/// Something that a port keeps for the program, by its key.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Claimed {
    Operation(usize),
    Lease(usize),
    Publication(usize),
}

const ASLEEP: u8 = 1;
/// The program wants `poll` to return.
pub(crate) const WOKEN: u8 = 2;
/// The port has something to see to: a buffer came back, or a responder was dropped.
pub(crate) const NUDGED: u8 = 4;

/// The part of a port that other threads touch. Ringing costs a system call only if the port sleeps.
pub(crate) struct Notifier {
    state: AtomicU8,
    ring: Ring,
    /// The tickets of responders that were dropped unanswered.
    pub(crate) abandoned: SegQueue<u64>,
    /// What the program has dropped of remote memory.
    pub(crate) dropped: SegQueue<Claimed>,
}

impl Notifier {
    pub(crate) fn new(ring: Ring) -> Arc<Self> {
        Arc::new(Self {
            state: AtomicU8::new(0),
            ring,
            abandoned: SegQueue::new(),
            dropped: SegQueue::new(),
        })
    }

    pub(crate) fn signal(&self, reason: u8) {
        if self.state.fetch_or(reason, Ordering::AcqRel) == ASLEEP {
            (self.ring)();
        }
    }

    pub(crate) fn abandon(&self, ticket: u64) {
        self.abandoned.push(ticket);
        self.signal(NUDGED);
    }

    /// Whether `reason` was signalled, which this forgets.
    #[inline]
    pub(crate) fn take(&self, reason: u8) -> bool {
        self.state.load(Ordering::Relaxed) & reason != 0
            && self.state.fetch_and(!reason, Ordering::AcqRel) & reason != 0
    }

    /// Runs `sleep` unless a signal is waiting. A signal meanwhile rings.
    pub(crate) fn asleep<T>(&self, sleep: impl FnOnce() -> T) -> Option<T> {
        self.state.compare_exchange(0, ASLEEP, Ordering::AcqRel, Ordering::Relaxed).ok()?;
        let result = sleep();
        self.state.fetch_and(!ASLEEP, Ordering::AcqRel);
        Some(result)
    }
}

impl fmt::Debug for Notifier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Notifier")
    }
}

/// Ends a port's current or next idle `poll`, from any thread.
///
/// ```
/// use std::sync::mpsc::Sender;
///
/// use fabric_transport::Waker;
///
/// /// Hands a worker's result to the thread that owns the port, whose `poll` then returns `None`.
/// fn hand_over(result: u64, results: &Sender<u64>, waker: &Waker) {
///     if results.send(result).is_ok() {
///         waker.wake();
///     }
/// }
/// ```
#[derive(Clone, Debug)]
pub struct Waker(pub(crate) Arc<Notifier>);

impl Waker {
    /// Makes `poll` return `None` as soon as it has no event. Several wakes may count as one.
    pub fn wake(&self) {
        self.0.signal(WOKEN);
    }
}
