//! The errors of a process's ports: which one is returned, and when it is shown sooner.
//!
//! One port's error fails all others, so most errors are echoes. A port that computes learns of the failure only at its
//! next call, and `run` cannot return before that. So the cause is printed if some port is still running after a moment.

use std::fmt::Display;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use fabric_transport::Address;

/// How long a cause waits to be returned, before it is printed.
const PATIENCE: Duration = Duration::from_secs(1);

struct Endings<E> {
    first_cause: Option<E>,
    first_echo: Option<E>,
    running_ports: usize,
}

pub(crate) struct Errors<E> {
    state: Mutex<Endings<E>>,
    port_ended: Condvar,
}

impl<E> Errors<E> {
    pub(crate) fn new() -> Self {
        let state = Endings { first_cause: None, first_echo: None, running_ports: 0 };
        Self { state: Mutex::new(state), port_ended: Condvar::new() }
    }

    fn lock(&self) -> MutexGuard<'_, Endings<E>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Counts a port as running, until the result is dropped.
    pub(crate) fn start(&self) -> Running<'_, E> {
        self.lock().running_ports += 1;
        Running(self)
    }

    pub(crate) fn keep(&self, error: E, is_echo: bool) {
        let mut state = self.lock();
        let first = if is_echo { &mut state.first_echo } else { &mut state.first_cause };
        first.get_or_insert(error);
    }

    pub(crate) fn into_cause(self) -> Option<E> {
        let state = self.state.into_inner().unwrap_or_else(PoisonError::into_inner);
        state.first_cause.or(state.first_echo)
    }
}

/// A port whose program has not ended.
pub(crate) struct Running<'a, E>(&'a Errors<E>);

impl<E: Display> Running<'_, E> {
    pub(crate) fn fail(self, port: Address, error: E, is_echo: bool) {
        let errors = self.0;
        let text = error.to_string();
        errors.keep(error, is_echo);
        drop(self);
        if is_echo {
            return;
        }
        let waited = errors
            .port_ended
            .wait_timeout_while(errors.lock(), PATIENCE, |state| state.running_ports > 0);
        if waited.is_ok_and(|(_, wait)| wait.timed_out()) {
            eprintln!("{port} has failed, and the job ends at the other ports' next call: {text}");
        }
    }
}

impl<E> Drop for Running<'_, E> {
    fn drop(&mut self) {
        self.0.lock().running_ports -= 1;
        self.0.port_ended.notify_all();
    }
}
