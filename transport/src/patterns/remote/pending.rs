//! Operations on remote memory that have been started.

use std::fmt;

use super::{Lease, reach_home};
use crate::port::{Claim, Claimed, Outcome};
use crate::{Buffer, Error, Transport};

enum State<T> {
    Ready(T),
    /// The operation, and what makes its outcome a `T`.
    Started(Claim, fn(Outcome) -> Result<T, Error>),
}

/// An operation on remote memory that has been started. It moves on in any call to its port that polls or waits.
///
/// If this is dropped, the operation still takes effect, and its result is thrown away.
#[must_use = "the result comes from `wait`"]
pub struct Pending<T>(State<T>);

fn key_of(claimed: Option<Claimed>) -> usize {
    let Some(Claimed::Operation(key)) = claimed else { unreachable!("an operation is claimed") };
    key
}

impl<T> Pending<T> {
    #[inline(always)]
    pub(super) fn ready(result: T) -> Self {
        Self(State::Ready(result))
    }

    /// Whether [`wait`](Self::wait) would return at once. If not, the end of the operation makes the port's
    /// [`poll`](Transport::poll) return, as a [`Waker`](crate::Waker) does.
    #[inline]
    pub fn is_ready(&self, port: &mut (impl Transport + ?Sized)) -> Result<bool, Error> {
        let State::Started(claim, _) = &self.0 else { return Ok(true) };
        reach_home(port, &claim.port, |reach| reach.has_ended(key_of(claim.claimed)))
    }

    /// Waits for the result. The program's events are kept for its next poll.
    #[inline]
    pub fn wait(self, port: &mut (impl Transport + ?Sized)) -> Result<T, Error> {
        match self.0 {
            State::Ready(result) => Ok(result),
            State::Started(mut claim, convert) => {
                let Claim { port: home, claimed } = &mut claim;
                convert(reach_home(port, home, |reach| {
                    reach.await_outcome(key_of(claimed.take()))
                })?)
            }
        }
    }
}

impl Pending<Buffer> {
    pub(super) fn of_get(claim: Claim) -> Self {
        Self(State::Started(claim, |outcome| match outcome {
            Outcome::Buffer(buffer) => Ok(buffer),
            _ => unreachable!("a get ends with its buffer"),
        }))
    }
}

/// What an atomic access has found.
pub(super) fn word_of(outcome: Outcome) -> u64 {
    let Outcome::Word(word) = outcome else { unreachable!("an atomic access ends with a word") };
    word
}

impl Pending<u64> {
    pub(super) fn of_atomic(claim: Claim) -> Self {
        Self(State::Started(claim, |outcome| Ok(word_of(outcome))))
    }
}

impl Pending<Lease> {
    pub(super) fn of_lease(claim: Claim) -> Self {
        Self(State::Started(claim, Lease::from_outcome))
    }
}

impl<T> fmt::Debug for Pending<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Pending")
    }
}
