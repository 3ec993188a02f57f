//! How items lie in a batch.

use bytemuck::Pod;

pub trait Sealed {}

/// The form in which a mailbox's items travel: [`Plain`], or `Serialized` with the cargo feature `serde`.
pub trait Encoding<T>: Sealed {
    /// The bytes that the item takes, which is at least one.
    #[doc(hidden)]
    fn len(item: &T) -> Result<usize, String>;

    /// Writes the item at the start of `room` and returns its length, unless it does not fit.
    #[doc(hidden)]
    fn write(item: &T, room: &mut [u8]) -> Option<usize>;

    /// Takes an item off the front of `bytes`.
    #[doc(hidden)]
    fn read(bytes: &mut &[u8]) -> Option<T>;
}

/// Items are plain data, and travel as they lie in memory.
#[derive(Debug)]
pub struct Plain;

impl Sealed for Plain {}

impl<T: Pod> Encoding<T> for Plain {
    fn len(_: &T) -> Result<usize, String> {
        const { assert!(size_of::<T>() > 0, "an item has at least one byte") };
        Ok(size_of::<T>())
    }

    #[inline(always)]
    fn write(item: &T, room: &mut [u8]) -> Option<usize> {
        room.get_mut(..size_of::<T>())?.copy_from_slice(bytemuck::bytes_of(item));
        Some(size_of::<T>())
    }

    #[inline(always)]
    fn read(bytes: &mut &[u8]) -> Option<T> {
        bytes.split_off(..size_of::<T>()).map(bytemuck::pod_read_unaligned)
    }
}

/// Items are of any `serde` type, and travel in the `postcard` format.
#[cfg(feature = "serde")]
#[derive(Debug)]
pub struct Serialized;

#[cfg(feature = "serde")]
impl Sealed for Serialized {}

/// An item of no bytes, such as `()`, is padded to one.
#[cfg(feature = "serde")]
impl<T: serde::Serialize + serde::de::DeserializeOwned> Encoding<T> for Serialized {
    fn len(item: &T) -> Result<usize, String> {
        let len = postcard::serialize_with_flavor(item, postcard::ser_flavors::Size::default());
        len.map(|len| len.max(1)).map_err(|error| {
            format!("a `{}` cannot be serialized: {error}", std::any::type_name::<T>())
        })
    }

    #[inline]
    fn write(item: &T, room: &mut [u8]) -> Option<usize> {
        let len = postcard::to_slice(item, room).ok()?.len().max(1);
        (len <= room.len()).then_some(len)
    }

    #[inline]
    fn read(bytes: &mut &[u8]) -> Option<T> {
        let (item, rest) = postcard::take_from_bytes(bytes).ok()?;
        *bytes = if rest.len() < bytes.len() { rest } else { rest.get(1..)? };
        Some(item)
    }
}
