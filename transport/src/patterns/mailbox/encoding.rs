//! How items lie in a batch.

use bytemuck::Pod;

pub trait SealedEncoding {}

/// The form in which a mailbox's items travel: [`Plain`], or `Serialized` with the cargo feature `serde`.
pub trait Encoding<T>: SealedEncoding {
    #[doc(hidden)]
    const IS_SERIALIZED: bool = false;
    /// No item takes fewer bytes.
    #[doc(hidden)]
    const LEAST_BYTES: usize = 1;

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

/// Takes an item off the front of `bytes`, which stay as they are unless one can be read.
#[inline]
pub(super) fn next_item<T, E: Encoding<T>>(bytes: &mut &[u8]) -> Option<T> {
    let mut rest = *bytes;
    let item = E::read(&mut rest)?;
    *bytes = rest;
    Some(item)
}

/// Items are plain data, and travel as they lie in memory.
#[derive(Debug)]
pub struct Plain;

impl SealedEncoding for Plain {}

impl<T: Pod> Encoding<T> for Plain {
    const LEAST_BYTES: usize = size_of::<T>();
    fn len(_: &T) -> Result<usize, String> {
        const { assert!(size_of::<T>() > 0, "an item has at least one byte") };
        Ok(size_of::<T>())
    }

    #[inline]
    fn write(item: &T, room: &mut [u8]) -> Option<usize> {
        room.get_mut(..size_of::<T>())?.copy_from_slice(bytemuck::bytes_of(item));
        Some(size_of::<T>())
    }

    #[inline]
    fn read(bytes: &mut &[u8]) -> Option<T> {
        bytes.split_off(..size_of::<T>()).map(bytemuck::pod_read_unaligned)
    }
}

/// Items are of any `serde` type, and travel in the `postcard` format.
#[cfg(feature = "serde")]
#[derive(Debug)]
pub struct Serialized;

#[cfg(feature = "serde")]
impl SealedEncoding for Serialized {}

/// The first byte of an item is its length, unless it is this. The length is then in the next four.
#[cfg(feature = "serde")]
const LONG: u8 = u8::MAX;

/// Each item follows its length. So one whose `Serialize` and `Deserialize` disagree is found out, and harms no other.
#[cfg(feature = "serde")]
impl<T: serde::Serialize + serde::de::DeserializeOwned> Encoding<T> for Serialized {
    const IS_SERIALIZED: bool = true;

    fn len(item: &T) -> Result<usize, String> {
        let refusal = |cause: &dyn std::fmt::Display| {
            format!("a `{}` cannot be serialized: {cause}", std::any::type_name::<T>())
        };
        item.serialize(crate::patterns::skipping::Finder).map_err(|cause| refusal(&cause))?;
        let len = postcard::serialize_with_flavor(item, postcard::ser_flavors::Size::default());
        let len = len.map_err(|cause| refusal(&cause))?;
        Ok(len + if len < LONG.into() { 1 } else { 5 })
    }

    #[inline]
    fn write(item: &T, room: &mut [u8]) -> Option<usize> {
        item.serialize(crate::patterns::skipping::Finder).ok()?;
        let (first, rest) = room.split_first_mut()?;
        let len = postcard::to_slice(item, rest).ok()?.len();
        *first = len.min(LONG.into()) as u8;
        if *first < LONG {
            return Some(1 + len);
        }
        rest.get_mut(..4 + len)?.copy_within(..len, 4);
        rest[..4].copy_from_slice(&(len as u32).to_le_bytes());
        Some(5 + len)
    }

    #[inline]
    fn read(bytes: &mut &[u8]) -> Option<T> {
        let len = match *bytes.split_off_first()? {
            LONG => u32::from_le_bytes(bytes.split_off(..4)?.try_into().ok()?) as usize,
            len => len.into(),
        };
        let (item, rest) = postcard::take_from_bytes(bytes.split_off(..len)?).ok()?;
        rest.is_empty().then_some(item)
    }
}
