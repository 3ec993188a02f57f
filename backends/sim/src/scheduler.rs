//! Running each port as a coroutine, in the order of the virtual clock.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use corosensei::stack::DefaultStack;
use corosensei::{Coroutine, Yielder};
use fabric_contract::Error;

use crate::Statistics;
use crate::network::{Network, Pause};

/// Only the pages that a port touches take memory.
const STACK_BYTES: usize = 1 << 20;

/// A world, one of its ports, and the way from that port's coroutine back to the scheduler.
type Running = (*const World, u32, *const Yielder<(), ()>);

thread_local! {
    /// What is running on this thread.
    static RUNNING: Cell<Option<Running>> = const { Cell::new(None) };
}

/// A simulated job.
pub struct World {
    network: Mutex<Network>,
    start: Instant,
}

impl World {
    pub(crate) fn new(network: Network) -> Self {
        Self { network: Mutex::new(network), start: Instant::now() }
    }

    pub(crate) fn network(&self) -> MutexGuard<'_, Network> {
        self.network.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn now(&self) -> Instant {
        self.start + self.network().now()
    }

    /// Lets the others run, until the pause ends.
    pub(crate) fn pause(&self, me: u32, pause: Pause) -> Result<(), String> {
        let running =
            RUNNING.get().filter(|&(world, port, _)| std::ptr::eq(world, self) && port == me);
        let Some((_, _, yielder)) = running else {
            // No turn comes to a stray port, so its own waits must move the clock.
            self.network().skip();
            return Err("a simulated port was used outside its simulation's thread".into());
        };
        RUNNING.set(None);
        self.network().pause(me, pause);
        // SAFETY: `RUNNING` is set only while its coroutine runs on this thread, so this is that
        // coroutine, and its yielder is alive.
        unsafe { (*yielder).suspend(()) };
        RUNNING.set(running);
        self.network().check(me)
    }

    /// Runs each port's task to its end. A panic is passed on once all have ended.
    pub fn run<T>(
        &self,
        tasks: impl IntoIterator<Item = impl FnOnce() -> T>,
    ) -> Result<(Vec<T>, Statistics), Error> {
        let outer = RUNNING.take();
        let mut coroutines = Vec::new();
        for (port, task) in (0..).zip(tasks) {
            let stack = DefaultStack::new(STACK_BYTES).map_err(|error| {
                Error::Config(format!("cannot simulate more than {port} ports: {error}"))
            })?;
            let start = move |yielder: &Yielder<(), ()>, ()| {
                RUNNING.set(Some((self, port, yielder)));
                let ended = catch_unwind(AssertUnwindSafe(task));
                RUNNING.set(None);
                ended
            };
            // SAFETY: every coroutine is dropped before this call returns, and so before what it borrows.
            coroutines.push(Some(unsafe { Coroutine::with_stack_unchecked(stack, start) }));
        }
        let mut results: Vec<_> = coroutines.iter().map(|_| None).collect();
        let next_turn = || self.network().next_turn();
        while let Some(port) = next_turn().map(|port| port as usize) {
            results[port] =
                coroutines[port].as_mut().and_then(|running| running.resume(()).as_return());
            coroutines[port].take_if(|running| running.done());
        }
        RUNNING.set(outer);
        let results = results
            .into_iter()
            .flatten()
            .map(|ended| ended.unwrap_or_else(|panic| resume_unwind(panic)));
        Ok((results.collect(), self.network().statistics()))
    }
}
