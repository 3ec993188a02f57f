//! What every launcher offers: a place where ranks leave their addresses for each other.

use std::io::Write;
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::environment::Place;

/// The exit status of a job that is ended because a rank cannot start.
pub(crate) const CANNOT_START: i32 = 2;

/// Where the ranks of a job leave an address record for each other. Records are ASCII, with no spaces.
pub(crate) trait Directory: Send {
    /// Publishes this rank's record, which others can read after the next fence.
    fn publish(&mut self, record: &str) -> Result<(), String>;
    /// Waits for all ranks.
    fn fence(&mut self) -> Result<(), String>;
    /// Another rank's record.
    fn lookup(&mut self, rank: u32) -> Result<String, String>;
    /// Whether a lookup may have to wait for another node or rank.
    fn has_slow_lookups(&self) -> bool {
        false
    }
    /// Tells the ranks that wait for this one that it has failed, if that ends no process.
    fn tell_failure(&mut self, _cause: &str) {}
    /// Makes the launcher end every rank, this one included.
    fn abort(&mut self) {}
    /// Tells the launcher that this rank is done with the job.
    fn leave(&mut self, _ending: Ending) {}
}

/// How a rank's part in a job has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// Every port has closed.
    Closed,
    /// The rank has an error, and tells of it by itself.
    Failed,
    /// The same, where the error is its own and not the loss of a peer. Even a job that outlives the rank then ends badly.
    Erred,
}

/// How long ranks wait for each other at the start, under a launcher that might never end them.
pub fn join_timeout() -> Result<Duration, String> {
    let Ok(text) = std::env::var("FABRIC_JOIN_TIMEOUT") else {
        return Ok(Duration::from_secs(600));
    };
    let seconds = text.trim().parse::<std::num::NonZeroU32>();
    let wrong = |_| format!("FABRIC_JOIN_TIMEOUT is `{text}`, but must be a number of seconds");
    Ok(Duration::from_secs(seconds.map_err(wrong)?.get().into()))
}

/// The cause of a wait that has lasted for all of [`join_timeout`].
pub fn not_joined(who: &str, timeout: Duration) -> String {
    format!("{who} has not joined the job within {timeout:?}, which FABRIC_JOIN_TIMEOUT sets")
}

/// Bounds a library's own wait for the other ranks. It ends the process unless it is dropped within [`join_timeout`].
pub struct JoinTimer {
    stop: Sender<()>,
    thread: Option<std::thread::JoinHandle<()>>,
}

impl Drop for JoinTimer {
    /// Another library may start next, and the thread must not be [ending](crate::spawn_settled) then.
    fn drop(&mut self) {
        _ = self.stop.send(());
        _ = self.thread.take().map(|thread| thread.join());
    }
}

impl JoinTimer {
    /// Starts the time of a wait inside `library`.
    pub fn start(library: &str) -> Result<Self, String> {
        let timeout = join_timeout()?;
        let text = format!("error: {library} cannot start: {}\n", not_joined("a rank", timeout));
        let (stop, stopped) = channel();
        let wait = move || {
            if stopped.recv_timeout(timeout) == Err(RecvTimeoutError::Timeout) {
                _ = std::io::stderr().write_all(text.as_bytes());
                crate::exit_now(CANNOT_START)
            }
        };
        crate::spawn_settled("fabric-join", wait)
            .map(|thread| Self { stop, thread: Some(thread) })
            .map_err(|error| format!("cannot time the start: {error}"))
    }
}

/// Every rank's record, at hand. A job of one rank starts with none.
pub(crate) struct Table(pub(crate) Vec<String>);

impl Directory for Table {
    fn publish(&mut self, record: &str) -> Result<(), String> {
        self.0 = vec![record.into()];
        Ok(())
    }

    fn fence(&mut self) -> Result<(), String> {
        Ok(())
    }

    fn lookup(&mut self, rank: u32) -> Result<String, String> {
        self.0.get(rank as usize).cloned().ok_or_else(|| "there is no such rank".into())
    }
}

/// A directory that a job's threads share.
pub(crate) type SharedDirectory = Arc<Mutex<Box<dyn Directory>>>;

/// What a rank has once it has joined a launcher.
pub(crate) struct Joined {
    pub(crate) place: Place,
    pub(crate) directory: Box<dyn Directory>,
}

impl Joined {
    pub(crate) fn new(place: Place, directory: impl Directory + 'static) -> Self {
        Self { place, directory: Box::new(directory) }
    }
}
