//! What a started send takes.

use bytemuck::NoUninit;

use crate::message::item_type::ItemType;
use crate::{Buffer, Payload, Shared};

/// Data for [`start_send`](crate::Ordered::start_send). A slice or a vector has the type of its items. A string, a [`Buffer`],
/// a [`Shared`] slice and a [`Payload`] are bytes, which match any type.
pub trait Sendable: Into<Payload> {
    #[doc(hidden)]
    const MAY_BE_POOLED: bool = false;

    #[doc(hidden)]
    fn item_type() -> ItemType {
        ItemType::loosely::<u8>()
    }

    /// A short message goes from here into its packet, and never becomes a payload.
    #[doc(hidden)]
    fn bytes_to_send(&self) -> &[u8];
}

impl<T: NoUninit> Sendable for &[T] {
    fn item_type() -> ItemType {
        ItemType::loosely::<T>()
    }

    fn bytes_to_send(&self) -> &[u8] {
        bytemuck::cast_slice(self)
    }
}

impl<T: NoUninit> Sendable for Vec<T> {
    fn item_type() -> ItemType {
        ItemType::loosely::<T>()
    }

    fn bytes_to_send(&self) -> &[u8] {
        bytemuck::cast_slice(self)
    }
}

impl Sendable for () {
    fn bytes_to_send(&self) -> &[u8] {
        &[]
    }
}

macro_rules! sendable_as_bytes {
    (pooled: $may_be_pooled:literal, $($kind:ty $(where $len:ident)?),*) => {$(
        impl$(<const $len: usize>)? Sendable for $kind {
            const MAY_BE_POOLED: bool = $may_be_pooled;

            #[inline]
            fn bytes_to_send(&self) -> &[u8] {
                self.as_ref()
            }
        }
    )*};
}

sendable_as_bytes!(pooled: false, [u8; N] where N, &[u8; N] where N, &str, String);
sendable_as_bytes!(pooled: true, Buffer, Shared, Payload);
