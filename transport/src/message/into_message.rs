//! What a call takes in place of a whole message.

use crate::{Delivery, Payload, Request, Sendable};

/// A [`Request`] or a [`Delivery`], or only the data for one. A call that waits can send borrowed data from where it lies, with no
/// copy first.
pub trait IntoMessage<M> {
    #[doc(hidden)]
    fn into_message(self) -> M;

    /// Its data, if that would be copied to make a message of it.
    #[doc(hidden)]
    fn unpooled_bytes(&self) -> Option<&[u8]> {
        None
    }

    /// Gives `send` the message with no payload, and its data.
    #[doc(hidden)]
    fn send_with<R>(self, send: impl FnOnce(M, &[u8]) -> R) -> R;
}

impl<M: From<Payload>, S: Sendable> IntoMessage<M> for S {
    #[inline]
    fn into_message(self) -> M {
        self.into().into()
    }

    #[inline]
    fn unpooled_bytes(&self) -> Option<&[u8]> {
        (!S::MAY_BE_POOLED).then(|| self.bytes_to_send())
    }

    #[inline]
    fn send_with<R>(self, send: impl FnOnce(M, &[u8]) -> R) -> R {
        send(Payload::from(()).into(), self.bytes_to_send())
    }
}

macro_rules! message_as_it_is {
    ($($message:ty),*) => {$(
        impl IntoMessage<Self> for $message {
            #[inline]
            fn into_message(self) -> Self {
                self
            }

            #[inline]
            fn send_with<R>(mut self, send: impl FnOnce(Self, &[u8]) -> R) -> R {
                let payload = self.payload.take();
                send(self, &payload)
            }
        }
    )*};
}

message_as_it_is!(Request, Delivery);
