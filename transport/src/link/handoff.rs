//! Sharing a link, and the engine around it, between the program's thread and one that seldom visits.
//!
//! A mutex would cost every call two atomic operations. Here the *owner* only stores that it is in a call, and loads a
//! flag. The *visitor* pays instead: it sets that flag, and has the kernel run a memory barrier on every thread of the
//! process. After that barrier, either the visitor sees that the owner is in a call, or the owner's next call sees the
//! flag. An owner that sees it takes a mutex, which the visitor holds during its visit, and clears the flag.
//!
//! Where the kernel offers no such barrier, the flag stays set, and every call takes the mutex for a moment.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicBool, Ordering, compiler_fence};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

/// A visitor looks this many times for the end of a short call.
const LOOKS: u32 = 1000;

struct Cell<T> {
    is_in_call: AtomicBool,
    /// Whether the owner must take the mutex to start a call. It changes only under the mutex.
    is_revoked: AtomicBool,
    was_polled: AtomicBool,
    mutex: Mutex<()>,
    /// It is `None` once the owner is gone.
    value: UnsafeCell<Option<T>>,
}

// SAFETY: one thread at a time reaches the value, as the module explains.
unsafe impl<T: Send> Sync for Cell<T> {}

impl<T> Cell<T> {
    fn lock(&self) -> MutexGuard<'_, ()> {
        self.mutex.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Whether the kernel has the barrier. The first visitor asks, since that can take milliseconds.
static HAS_BARRIER: OnceLock<bool> = OnceLock::new();

#[cfg(target_os = "linux")]
fn barrier_on_every_thread() -> bool {
    use rustix::thread::{MembarrierCommand, membarrier};
    let has_barrier =
        HAS_BARRIER.get_or_init(|| membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok());
    *has_barrier && membarrier(MembarrierCommand::PrivateExpedited).is_ok()
}

#[cfg(not(target_os = "linux"))]
fn barrier_on_every_thread() -> bool {
    false
}

/// The program's hold on the value, which is dropped with it and on its thread.
pub(crate) struct Owner<T>(Arc<Cell<T>>);

/// Another thread's.
pub(crate) struct Visitor<T>(Arc<Cell<T>>);

impl<T> Owner<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(Arc::new(Cell {
            is_in_call: false.into(),
            is_revoked: false.into(),
            was_polled: false.into(),
            mutex: Mutex::new(()),
            value: UnsafeCell::new(Some(value)),
        }))
    }

    pub(crate) fn visitor(&mut self) -> Visitor<T> {
        let _turn = self.0.lock();
        // No call goes without the mutex until the barrier is known to exist.
        self.0.is_revoked.store(true, Ordering::Relaxed);
        Visitor(self.0.clone())
    }

    /// Starts a call. `on_return` runs if a visitor may have come since the last.
    #[inline]
    pub(crate) fn enter(&mut self, on_return: impl FnOnce()) -> Entered<'_, T> {
        self.0.is_in_call.store(true, Ordering::Relaxed);
        // The visitor's barrier makes this a full fence.
        compiler_fence(Ordering::SeqCst);
        if self.0.is_revoked.load(Ordering::Acquire) && self.take_back() {
            on_return();
        }
        Entered(&self.0, PhantomData)
    }

    /// Waits for the end of any visit. Returns whether later calls can go without the mutex.
    #[cold]
    fn take_back(&self) -> bool {
        self.0.is_in_call.store(false, Ordering::Release);
        let _turn = self.0.lock();
        self.0.is_in_call.store(true, Ordering::Relaxed);
        let has_barrier = HAS_BARRIER.get() == Some(&true);
        self.0.is_revoked.store(!has_barrier, Ordering::Relaxed);
        has_barrier
    }

    /// Tells the visitor that it is not needed for now.
    #[inline]
    pub(crate) fn note_poll(&self) {
        self.0.was_polled.store(true, Ordering::Relaxed);
    }

    /// Looks at the value with no exclusive borrow, and so under the mutex.
    pub(crate) fn inspect<R>(&self, look: impl FnOnce(&T) -> R) -> R {
        let _turn = self.0.lock();
        // SAFETY: the borrow of the owner rules out a call, and the mutex rules out a visit and another look.
        look(unsafe { &*self.0.value.get() }.as_ref().expect("the value stays until the drop"))
    }
}

impl<T> Drop for Owner<T> {
    fn drop(&mut self) {
        let turn = self.0.lock();
        // SAFETY: as in `inspect`.
        let value = unsafe { &mut *self.0.value.get() }.take();
        drop(turn);
        drop(value);
    }
}

/// The owner's access to the value.
pub(crate) struct Entered<'a, T>(&'a Cell<T>, PhantomData<&'a mut T>);

impl<T> Deref for Entered<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: this holds the owner's exclusive borrow, and `enter` has waited out any visit. None starts until
        // this is dropped.
        unsafe { &*self.0.value.get() }.as_ref().expect("the value stays until the drop")
    }
}

impl<T> DerefMut for Entered<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as in `deref`.
        unsafe { &mut *self.0.value.get() }.as_mut().expect("the value stays until the drop")
    }
}

impl<T> Drop for Entered<'_, T> {
    #[inline]
    fn drop(&mut self) {
        self.0.is_in_call.store(false, Ordering::Release);
    }
}

/// What a visitor has found.
pub(crate) enum Visit<R> {
    Done(R),
    /// The owner is in a call.
    Busy,
    /// The owner has been dropped.
    Gone,
}

impl<T> Visitor<T> {
    /// Lets owners go without the mutex, if the kernel allows. Call it once, on the visiting thread.
    pub(crate) fn prepare() {
        barrier_on_every_thread();
    }

    /// The same, if this is the only thread. The kernel then answers at once. Among threads it takes about 15 ms, during which
    /// the process cannot exit.
    pub(crate) fn prepare_if_alone() {
        use std::os::unix::fs::MetadataExt;
        // The folder has two links, and one for each thread.
        if std::fs::metadata("/proc/self/task").is_ok_and(|threads| threads.nlink() == 3) {
            Self::prepare();
        }
    }

    /// Whether the owner has polled since this was last asked.
    pub(crate) fn take_polled(&self) -> bool {
        self.0.was_polled.swap(false, Ordering::Relaxed)
    }

    /// Whether the owner is in a call, as far as a glance can tell.
    pub(crate) fn seems_busy(&self) -> bool {
        self.0.is_in_call.load(Ordering::Relaxed)
    }

    pub(crate) fn visit<R>(&self, work: impl FnOnce(&mut T) -> R) -> Visit<R> {
        let cell = &*self.0;
        let _turn = cell.lock();
        if !cell.is_revoked.swap(true, Ordering::SeqCst) && !barrier_on_every_thread() {
            cell.is_revoked.store(false, Ordering::Relaxed);
            return Visit::Busy;
        }
        if (0..LOOKS).all(|_| cell.is_in_call.load(Ordering::Acquire)) {
            return Visit::Busy;
        }
        // SAFETY: the owner is in no call. Its next one finds `is_revoked` set, and waits for the mutex.
        match unsafe { &mut *cell.value.get() } {
            Some(value) => Visit::Done(work(value)),
            None => Visit::Gone,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Fails if another thread is between the two halves of the same.
    fn count(counts: &mut [u64; 2]) {
        assert_eq!(counts[0], counts[1]);
        counts[0] += 1;
        std::hint::black_box(&mut *counts);
        counts[1] += 1;
    }

    #[test]
    fn an_owner_and_a_visitor_are_never_inside_together() {
        const VISITS: u64 = 2000;
        let mut owner = Owner::new([0; 2]);
        let visitor = owner.visitor();
        let visiting = std::thread::spawn(move || {
            Visitor::<()>::prepare();
            let visits = std::iter::repeat_with(|| visitor.visit(count));
            visits
                .filter(|visit| matches!(visit, Visit::Done(())))
                .take(VISITS as usize)
                .for_each(|_| std::thread::yield_now());
            visitor
        });
        let mut calls = 0;
        while !visiting.is_finished() {
            count(&mut owner.enter(|| ()));
            calls += 1;
        }
        let visitor = visiting.join().unwrap();
        assert_eq!(owner.inspect(|counts| *counts), [calls + VISITS; 2]);
        drop(owner);
        assert!(matches!(visitor.visit(count), Visit::Gone));
    }
}
