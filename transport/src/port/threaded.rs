//! A port with a progress thread.
//!
//! The program and the thread share the port under a lock, and the thread only ever tries it. It looks in at short
//! intervals. If the program has not polled since its last look, it absorbs what has arrived, sends what waits, and keeps
//! the timers. Events stay for the program, so no handler ever runs on the thread.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::Port;
use crate::backend::{Backend, Patterns, Sealed};
use crate::{Counters, Error, Event, Info, Transport, Waker};

/// The thread's nap after it has moved something. It doubles whenever it has not.
const SHORTEST_NAP: Duration = Duration::from_micros(20);
/// The longest nap while messages are on their way.
pub(super) const BUSY_NAP: Duration = Duration::from_micros(320);
/// The longest nap otherwise. It bounds how long an arrival waits.
const IDLE_NAP: Duration = Duration::from_millis(4);
/// The nap while the program polls by itself. Each waking takes a core from a thread that computes.
const POLLED_NAP: Duration = Duration::from_millis(4);

struct Shared<B: Backend> {
    port: Port<B>,
    was_polled: bool,
    /// The thread is in a long nap, from which a send must wake it.
    is_dozing: bool,
    is_ending: bool,
}

/// A [`Port`] whose messages move while its program computes.
pub struct Threaded<B: Backend> {
    shared: Arc<Mutex<Shared<B>>>,
    info: Info,
    patterns: Patterns,
    thread: Option<JoinHandle<()>>,
}

fn make_progress<B: Backend>(shared: &Mutex<Shared<B>>) {
    let mut nap = BUSY_NAP;
    loop {
        std::thread::park_timeout(nap);
        // The program is inside a call, and so is making progress itself.
        let Ok(mut shared) = shared.try_lock() else {
            nap = POLLED_NAP;
            continue;
        };
        if shared.is_ending {
            return;
        }
        if std::mem::take(&mut shared.was_polled) {
            nap = POLLED_NAP;
            shared.is_dozing = false;
            continue;
        }
        let longest = if shared.port.is_moving() { BUSY_NAP } else { IDLE_NAP };
        nap = if shared.port.progress() { SHORTEST_NAP } else { (2 * nap).min(longest) };
        shared.is_dozing = nap > BUSY_NAP;
    }
}

impl<B: Backend + 'static> Threaded<B> {
    /// Starts the port's thread.
    pub fn new(port: Port<B>) -> Result<Self, Error> {
        let info = port.info().clone();
        let patterns = Patterns::new(port.driver.protocol.config());
        let shared = Arc::new(Mutex::new(Shared {
            port,
            was_polled: false,
            is_dozing: false,
            is_ending: false,
        }));
        let own = shared.clone();
        let thread = std::thread::Builder::new()
            .name("fabric-progress".into())
            .spawn(move || make_progress(&own));
        let thread = thread
            .map_err(|error| Error::Fabric(format!("cannot start a progress thread: {error}")))?;
        Ok(Self { shared, info, patterns, thread: Some(thread) })
    }
}

impl<B: Backend> Threaded<B> {
    fn lock(&self) -> MutexGuard<'_, Shared<B>> {
        self.shared.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Makes a call that may leave work behind for the thread.
    fn with<T>(&self, is_poll: bool, call: impl FnOnce(&mut Port<B>) -> T) -> T {
        let mut shared = self.lock();
        let result = call(&mut shared.port);
        shared.was_polled |= is_poll;
        if !is_poll && shared.is_dozing && shared.port.is_moving() {
            shared.is_dozing = false;
            drop(shared);
            self.thread.iter().for_each(|thread| thread.thread().unpark());
        }
        result
    }
}

impl<B: Backend> Drop for Threaded<B> {
    fn drop(&mut self) {
        // The port is then dropped here, on the program's thread.
        self.shared.clear_poison();
        self.lock().is_ending = true;
        if let Some(thread) = self.thread.take() {
            thread.thread().unpark();
            _ = thread.join();
        }
    }
}

macro_rules! under_lock {
    ($this:ident, $port:ident => $call:expr) => {
        $this.with(false, |$port| $call)
    };
}

impl<B: Backend> Sealed for Threaded<B> {}

impl<B: Backend> Transport for Threaded<B> {
    fn info(&self) -> &Info {
        &self.info
    }

    fn counters(&self) -> Counters {
        self.lock().port.counters()
    }

    fn now(&self) -> Instant {
        Instant::now()
    }

    fn waker(&self) -> Waker {
        self.lock().port.waker()
    }

    fn poll(&mut self, timeout: Option<Duration>) -> Result<Option<Event>, Error> {
        self.with(true, |port| port.poll(timeout))
    }

    fn patterns(&mut self) -> &mut Patterns {
        &mut self.patterns
    }

    crate::forward_transport!(under_lock);
}
