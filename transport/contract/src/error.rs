//! The ways in which a port and a request fail.

use std::fmt;

use crate::Address;

/// Why a call failed.
#[derive(Clone, PartialEq, Eq, thiserror::Error, strum::IntoStaticStr)]
#[non_exhaustive]
pub enum Error {
    /// The job cannot start as it was asked for.
    #[error("{0}")]
    Config(String),
    /// The call breaks a rule of the interface. The port is unharmed.
    #[error("{0}")]
    Usage(String),
    /// The program has made a mistake after which its ranks can no longer agree, or has passed a limit on memory. The job
    /// has failed.
    #[error("{0}")]
    Aborted(String),
    /// Every rank waits, and no message is on its way. The text says where each waits. The job has failed.
    #[error("{0}")]
    Deadlock(String),
    /// Something that was sent has been dropped unseen: by `close`, by the handler `ignore`, or with its mailbox.
    #[error("{0}")]
    Lost(String),
    /// A peer has died, frozen or been cut off. The job has failed, unless it [outlives](crate::Config::outlives_ranks) that.
    #[error("{peer} is lost: {cause}")]
    #[non_exhaustive]
    PeerLost {
        /// The peer.
        peer: Address,
        /// How that showed.
        cause: String,
    },
    /// A request has no answer. No call returns this: it is what `?` makes of a [`Failure`].
    #[error(transparent)]
    Request(Failure),
    /// A typed call has failed, and the port is unharmed. No call returns this: it is what `?` makes of a `CallError`.
    #[error("{0}")]
    Call(String),
    /// The fabric, the launcher or the operating system has failed.
    #[error("{0}")]
    Fabric(String),
}

/// A `main` that returns an error prints this, so it leaves the lines of a report as they are.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {self}", <&str>::from(self))
    }
}

impl Error {
    #[doc(hidden)]
    pub fn peer_lost(peer: Address, cause: String) -> Self {
        Self::PeerLost { peer, cause }
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::PeerLost(peer) => {
                Self::peer_lost(peer, "it will never answer a request".into())
            }
            _ => Self::Request(failure),
        }
    }
}

/// Why a request has no answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Failure {
    /// The asker cancelled it.
    #[error("the request was cancelled")]
    Cancelled,
    /// Its deadline passed.
    #[error("the request's deadline passed")]
    Deadline,
    /// The peer dropped the responder.
    #[error("the peer dropped the request unanswered")]
    Unanswered,
    /// The answer does not fit the asker's buffer, or is above [`Config::message_bytes`](crate::Config::message_bytes).
    #[error("the answer does not fit the request's buffer, or the limit `message_bytes`")]
    TooLarge,
    /// The peer is lost, in a job that [outlives](crate::Config::outlives_ranks) that. `?` makes an [`Error::PeerLost`] of it.
    #[error("{0} is lost")]
    PeerLost(Address),
}
