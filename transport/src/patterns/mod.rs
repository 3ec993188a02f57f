//! Ways to communicate that are built on the port's channels: collectives, ordered messages, mailboxes,
//! remote memory and typed calls.
//!
//! Their *members* are the ports of the job, numbered as [`Info::index`](crate::Info::index) does. A pattern only
//! starts operations, and waits in the engine's one loop. A program that uses
//! none of them pays nothing, since their channels and buffers are set up on first use.

#[cfg(feature = "serde")]
mod calls;
mod collectives;
mod mailbox;
mod matching;
mod ordered;
mod recovery;
mod remote;
#[cfg(feature = "serde")]
mod skipping;

#[cfg(feature = "serde")]
pub use calls::{Bulk, Call, CallError, Calls, Cause, Content, NoError, Reply, Server};
pub use collectives::{Among, Collectives, Grid, Group, Periodic};
#[cfg(feature = "serde")]
pub use mailbox::Serialized;
pub use mailbox::{Batching, Encoding, Handler, Lookup, Mailbox, Outbox, Plain};
pub use ordered::{Ordered, Stride};
pub use recovery::Recovery;
pub use remote::{Lease, Published, Window};

use crate::Error;
use crate::port::Port;

/// Fails the port if the program's code panics in a call that its peers cannot end without it. A program that caught the
/// panic would otherwise go on, and its next call would be taken for this one.
struct FailOnPanic<'a> {
    port: &'a mut Port,
    call: &'static str,
}

impl<'a> FailOnPanic<'a> {
    #[inline]
    fn new(port: &'a mut Port, call: &'static str) -> Self {
        Self { port, call }
    }

    #[inline]
    fn disarm(self) {
        std::mem::forget(self);
    }
}

impl Drop for FailOnPanic<'_> {
    fn drop(&mut self) {
        self.port.engine().fail(Error::Aborted(format!("it has panicked in {}", self.call)));
    }
}
