//! How a typed call fails.

use std::fmt::Display;

use serde::{Deserialize, Serialize};

use crate::{Address, Error, Failure};

/// The error type of a call whose handler cannot fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum NoError {}

/// Why a typed call has no answer. Unless its cause is [`Cause::Port`], nothing else is harmed.
///
/// `?` makes an [`Error`] of it, which keeps the text.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the call `{call}` to {server} has failed: {cause}")]
#[non_exhaustive]
pub struct CallError<E = NoError> {
    /// The call's name.
    pub call: &'static str,
    /// The port that was called.
    pub server: Address,
    /// What has happened.
    pub cause: Cause<E>,
}

/// What has kept a call from its answer.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Cause<E> {
    /// The handler has returned this error.
    #[error("{0}")]
    Handler(E),
    /// The handler has panicked, with this message.
    #[error("its handler has panicked: {0}")]
    Panicked(String),
    /// The server has no call of this name.
    #[error("the server does not know it")]
    Unknown,
    /// The server knows the name with other types. The text gives those of both sides.
    #[error("{0}")]
    OtherTypes(String),
    /// The argument or the answer cannot be written or read.
    #[error("{0}")]
    Malformed(String),
    /// Its deadline has passed, or the server has dropped it or is lost.
    #[error("{0}")]
    Request(Failure),
    /// The port has refused the call, or has failed.
    #[error("{0}")]
    Port(Error),
}

impl<E: Display> From<CallError<E>> for Error {
    fn from(error: CallError<E>) -> Self {
        match error.cause {
            Cause::Port(error) => error,
            Cause::Request(Failure::PeerLost(peer)) => {
                Self::peer_lost(peer, format!("it will never answer the call `{}`", error.call))
            }
            _ => Self::Call(error.to_string()),
        }
    }
}
