//! What a client sends.

use super::Sendable;
use crate::{Delivery, Request};

/// A [`Request`] or a [`Delivery`], or only the data for one. A client sends borrowed data from where it lies, with no copy first.
pub trait ClientMessage<M> {
    /// Gives `send` the message with no payload, and its data.
    #[doc(hidden)]
    fn send_with<R>(self, send: impl FnOnce(M, &[u8]) -> R) -> R;
}

impl<M: From<()>, S: Sendable> ClientMessage<M> for S {
    #[inline]
    fn send_with<R>(self, send: impl FnOnce(M, &[u8]) -> R) -> R {
        send(().into(), self.bytes_to_send())
    }
}

impl ClientMessage<Self> for Request {
    #[inline]
    fn send_with<R>(mut self, send: impl FnOnce(Self, &[u8]) -> R) -> R {
        let payload = self.payload.take();
        send(self, &payload)
    }
}

impl ClientMessage<Self> for Delivery {
    #[inline]
    fn send_with<R>(mut self, send: impl FnOnce(Self, &[u8]) -> R) -> R {
        let payload = self.payload.take();
        send(self, &payload)
    }
}
