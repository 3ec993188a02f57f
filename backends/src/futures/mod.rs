//! Calls that are awaited, on any runtime.
//!
//! [`AnyPort::drive`] moves the port behind a lock that all clones of a [`Client`] share. A task sends under that lock, on
//! its own thread. The future of `drive` polls the port, and wakes the tasks whose events have come. It spins for
//! [`SPIN`], yielding to the runtime every few microseconds. Then it hands the polling to a thread, which sleeps on the
//! fabric until something arrives or a task wants the lock.

#[cfg(feature = "serde")]
mod calls;
mod client;
mod drive;
mod hub;

use std::time::Duration;

pub use client::{Client, Incoming};

/// How long after its last event an idle port goes to sleep.
const SPIN: Duration = Duration::from_micros(100);
