//! The ways in which a port, a send and a request fail.

use crate::Address;

/// Why a call failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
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
    /// Something that was sent has been dropped unseen: by `close`, by [`ignore`](crate::ignore), or with its mailbox.
    #[error("{0}")]
    Lost(String),
    /// A peer has died, frozen or been cut off.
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
    Request(#[from] Failure),
    /// The fabric, the launcher or the operating system has failed.
    #[error("{0}")]
    Fabric(String),
}

/// Why a request or a delivery was not sent.
#[derive(Debug, thiserror::Error)]
pub enum SendError<T> {
    /// A window is full. Here is the message back; [`Event::Room`](crate::Event::Room) follows.
    #[error("the window is full")]
    Full(T),
    /// The call failed.
    #[error(transparent)]
    Failed(#[from] Error),
}

impl<T> From<SendError<T>> for Error {
    fn from(error: SendError<T>) -> Self {
        match error {
            SendError::Full(_) => Self::Usage(
"a window is full, and the message was dropped: `deliver_with` and `request_with` wait for room".into()),
            SendError::Failed(error) => error,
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
    #[error("the answer does not fit the request's buffer")]
    TooLarge,
}
