//! What a started send takes.

use bytemuck::NoUninit;

use crate::message::item_type::ItemType;
use crate::{Buffer, Payload, Shared};

/// Data for [`start_send`](crate::Ordered::start_send). A slice or a vector has the type of its items. A string, a [`Buffer`],
/// a [`Shared`] slice and a [`Payload`] are bytes, which match any type.
pub trait Sendable: Into<Payload> {
    #[doc(hidden)]
    fn item_type() -> ItemType {
        ItemType::loosely::<u8>()
    }
}

impl<T: NoUninit> Sendable for &[T] {
    fn item_type() -> ItemType {
        ItemType::loosely::<T>()
    }
}

impl<T: NoUninit> Sendable for Vec<T> {
    fn item_type() -> ItemType {
        ItemType::loosely::<T>()
    }
}

impl Sendable for () {}
impl<const N: usize> Sendable for [u8; N] {}
impl<const N: usize> Sendable for &[u8; N] {}
impl Sendable for &str {}
impl Sendable for String {}
impl Sendable for Buffer {}
impl Sendable for Shared {}
impl Sendable for Payload {}
