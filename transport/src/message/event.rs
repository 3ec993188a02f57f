//! What `poll` reports.

use std::sync::Arc;

use crate::waker::Notifier;
use crate::{Address, Failure, Payload, RequestId, Values};

/// Something that has happened at a port.
#[derive(Debug)]
#[non_exhaustive]
#[repr(u64)]
pub enum Event {
    /// A peer asks.
    #[non_exhaustive]
    Request {
        /// The asker.
        from: Address,
        /// The request's tag.
        tag: u64,
        /// The request's data.
        payload: Payload,
        /// The right to answer.
        responder: Responder,
    },
    /// A request of this port has ended.
    #[non_exhaustive]
    Response {
        /// The port that was asked.
        from: Address,
        /// What `request` returned.
        id: RequestId,
        /// The request's tag.
        tag: u64,
        /// The answer, in the request's buffer if it had one.
        result: Result<Payload, Failure>,
    },
    /// A delivery has arrived. A large one holds memory of the port's until it is dropped or [detached](Payload::detach).
    /// Senders wait while the program keeps [`Config::kept_bytes`](crate::Config::kept_bytes) of them.
    #[non_exhaustive]
    Delivery {
        /// The sender.
        from: Address,
        /// The delivery's tag.
        tag: u64,
        /// The delivery's data.
        payload: Payload,
    },
    /// A delivery that asked for it has reached its receiver.
    #[non_exhaustive]
    Acknowledged {
        /// The receiver.
        by: Address,
        /// The delivery's tag.
        tag: u64,
    },
    /// A send that was refused as full is worth trying again.
    #[non_exhaustive]
    Room {
        /// Where the send was going.
        to: Address,
    },
    /// Every peer given to `connect` has answered.
    Connected,
    /// The phase has ended everywhere.
    Finished,
    /// The result of `collect`.
    Collected(Values),
    /// A delivery that asked to be acknowledged was dropped unseen, since its receiver was closing. Or else that is
    /// lost, and may or may not have seen it.
    #[non_exhaustive]
    Undelivered {
        /// The receiver.
        to: Address,
        /// The delivery's tag.
        tag: u64,
    },
    /// A client has closed its connection, has died, or has been cut off for breaking the protocol. Nothing more comes from it.
    #[non_exhaustive]
    ClientLeft {
        /// What its messages had as their sender.
        client: Address,
    },
    /// A port is lost, in a job that [outlives](crate::Config::outlives_ranks) that.
    #[non_exhaustive]
    PeerLost {
        /// The port.
        peer: Address,
    },
    /// It comes in place of `Finished`, since a port is lost. The phase stays open, and can be ended after
    /// [`shrink`](crate::Recovery::shrink).
    #[non_exhaustive]
    Unfinished {
        /// The port.
        lost: Address,
    },
    /// The same in place of `Collected`.
    #[non_exhaustive]
    Uncollected {
        /// The port.
        lost: Address,
    },
}

/// The right to answer one request, on the port that received it. It can travel between threads.
/// If it is dropped, the asker gets [`Failure::Unanswered`].
#[derive(Debug)]
pub struct Responder {
    pub(crate) ticket: u64,
    /// The port's notifier, until the request is answered.
    pub(crate) notifier: Option<Arc<Notifier>>,
}

impl Responder {
    /// Moves the right to answer out of this one.
    #[cfg(feature = "serde")]
    pub(crate) fn take(&mut self) -> Self {
        Self { ticket: self.ticket, notifier: self.notifier.take() }
    }
}

impl Drop for Responder {
    fn drop(&mut self) {
        if let Some(notifier) = &self.notifier {
            notifier.abandon(self.ticket);
        }
    }
}
