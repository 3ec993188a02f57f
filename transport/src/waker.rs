//! Reaching a port from other threads.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};

use crossbeam::queue::SegQueue;

use fabric_contract::Ring;

const ASLEEP: u8 = 1;
/// The program wants `poll` to return.
pub(crate) const WOKEN: u8 = 2;
/// The port has something to see to: a buffer came back, or a responder was dropped.
pub(crate) const NUDGED: u8 = 4;

/// What a waiting call wants is there: a free buffer, or the end of an operation.
pub(crate) const READY: u8 = 8;

/// The part of a port that other threads touch. Ringing costs a system call only if the port sleeps.
pub(crate) struct Notifier {
    state: AtomicU8,
    ring: Ring,
    /// The tickets of responders that were dropped unanswered.
    pub(crate) abandoned: SegQueue<u64>,
}

impl Notifier {
    pub(crate) fn new(ring: Ring) -> Arc<Self> {
        Arc::new(Self { state: AtomicU8::new(0), ring, abandoned: SegQueue::new() })
    }

    pub(crate) fn signal(&self, reason: u8) {
        if self.state.fetch_or(reason, Ordering::AcqRel) & (ASLEEP | reason) == ASLEEP {
            (self.ring)();
        }
    }

    pub(crate) fn abandon(&self, ticket: u64) {
        self.abandoned.push(ticket);
        self.signal(NUDGED);
    }

    /// Whether one of `reasons` has been signalled.
    #[inline]
    pub(crate) fn has(&self, reasons: u8) -> bool {
        self.state.load(Ordering::Relaxed) & reasons != 0
    }

    /// Whether `reason` was signalled, which this forgets.
    #[inline]
    pub(crate) fn take(&self, reason: u8) -> bool {
        self.has(reason) && self.state.fetch_and(!reason, Ordering::AcqRel) & reason != 0
    }

    /// Runs `sleep`, unless one of `reasons` has been signalled. A signal meanwhile rings.
    pub(crate) fn asleep<T>(&self, reasons: u8, sleep: impl FnOnce() -> T) -> Option<T> {
        let fall_asleep = |state| (state & reasons == 0).then_some(state | ASLEEP);
        self.state.fetch_update(Ordering::AcqRel, Ordering::Relaxed, fall_asleep).ok()?;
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
pub struct Waker {
    pub(crate) notifier: Arc<Notifier>,
    /// Shows the port that another thread may still act, so that its job is not taken for deadlocked.
    pub(crate) _token: Arc<()>,
}

impl Waker {
    /// Makes `poll` return `None` as soon as it has no event. Several wakes may count as one. Other calls
    /// that wait leave the wake for the next `poll`.
    pub fn wake(&self) {
        self.notifier.signal(WOKEN);
    }
}
