//! What a program sends.

use std::num::NonZeroU64;
use std::time::Duration;

use crate::{Buffer, Error, Payload};

/// Names a request at the port that made it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RequestId(pub(crate) u64);

/// A message that is answered.
#[derive(Debug)]
pub struct Request {
    pub(crate) payload: Payload,
    pub(crate) tag: u64,
    pub(crate) answer: Option<Buffer>,
    /// One word, which keeps a refused request small enough to return by value.
    pub(crate) deadline_ns: Option<NonZeroU64>,
}

impl Request {
    /// A request whose answer may have any length. The port finds the memory for it.
    #[inline]
    pub fn new(payload: impl Into<Payload>) -> Self {
        Self { payload: payload.into(), tag: 0, answer: None, deadline_ns: None }
    }

    /// A number that comes with the request, and again with its response. The default is 0.
    #[inline]
    pub fn tag(mut self, tag: u64) -> Self {
        self.tag = tag;
        self
    }

    /// Has the response land in `buffer`, whose capacity is then its limit. If the request fails,
    /// the buffer goes back to its pool once the fabric has let go of it.
    #[inline]
    pub fn answer_into(mut self, buffer: Buffer) -> Self {
        self.answer = Some(buffer);
        self
    }

    /// Gives up after this long, with [`Failure::Deadline`](crate::Failure::Deadline).
    #[inline]
    pub fn deadline(mut self, after: Duration) -> Self {
        self.deadline_ns = u64::try_from(after.as_nanos().max(1)).ok().and_then(NonZeroU64::new);
        self
    }
}

/// For a client, which sends with no port.
#[doc(hidden)]
impl Request {
    #[inline]
    pub fn into_options(self) -> (u64, Option<Buffer>, Option<Duration>) {
        let deadline = self.deadline_ns.map(|after| Duration::from_nanos(after.get()));
        (self.tag, self.answer, deadline)
    }
}

#[doc(hidden)]
impl Delivery {
    #[inline]
    pub fn into_options(self) -> (u64, bool) {
        (self.tag, self.acknowledged)
    }
}

impl<T: Into<Payload>> From<T> for Request {
    fn from(payload: T) -> Self {
        Self::new(payload)
    }
}

/// A message that its receiver does not expect.
#[derive(Debug)]
pub struct Delivery {
    pub(crate) payload: Payload,
    pub(crate) tag: u64,
    pub(crate) acknowledged: bool,
    pub(crate) batched: bool,
}

impl Delivery {
    /// A delivery of `payload`.
    #[inline]
    pub fn new(payload: impl Into<Payload>) -> Self {
        Self { payload: payload.into(), tag: 0, acknowledged: false, batched: false }
    }

    /// A number that comes with the delivery, and with its acknowledgement. The default is 0.
    #[inline]
    pub fn tag(mut self, tag: u64) -> Self {
        self.tag = tag;
        self
    }

    /// Asks for [`Event::Acknowledged`](crate::Event::Acknowledged) once the receiver has it, or else
    /// for [`Event::Undelivered`](crate::Event::Undelivered).
    #[inline]
    pub fn acknowledged(mut self) -> Self {
        self.acknowledged = true;
        self
    }

    /// Lets the delivery share a packet with later ones. It waits until the packet is full, or
    /// until the port next polls the fabric.
    #[inline]
    pub fn batched(mut self) -> Self {
        self.batched = true;
        self
    }

    /// Takes the payload back.
    pub fn into_payload(self) -> Payload {
        self.payload
    }
}

impl<T: Into<Payload>> From<T> for Delivery {
    fn from(payload: T) -> Self {
        Self::new(payload)
    }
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
