//! How an argument or an answer lies in a payload.
//!
//! A value is followed by its [`Format`] and a [`Status`], of one byte each. Bulk data comes before its value, so that it is
//! aligned and need not move. That value is always in the `postcard` format, and is followed by its length (`u32`) and a status.
//!
//! Payloads are written and read where they lie. Moving one that has just been written takes longer than serializing a number.

use bytemuck::NoUninit;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::numbers;
use crate::{Encoding, Payload, Serialized};

/// What a payload holds. The values are rare in text and in small numbers, so an untyped answer is seldom taken for one.
#[derive(Clone, Copy, PartialEq, Eq, strum::FromRepr)]
#[repr(u8)]
pub enum Status {
    Argument = 0xf5,
    Answer,
    /// The handler's own error.
    Failed,
    /// The text of the handler's panic.
    Panicked,
    /// Nothing: the server has no call of this name.
    Unknown,
    /// The types that the server knows the call with.
    OtherTypes,
    /// What the server could not read or write.
    Malformed,
}

#[derive(Clone, Copy, strum::FromRepr)]
#[repr(u8)]
enum Format {
    /// For what fits inline, and is made of [numbers] alone.
    Numbers,
    Postcard,
}

pub trait SealedContent {}

/// What a call's argument or answer can be: any `serde` type, or a [`Bulk`] of one.
pub trait Content: SealedContent + Sized {
    /// How it is passed to a call: by reference, but a `Bulk` by value.
    type Passed<'a>
    where
        Self: 'a;

    #[doc(hidden)]
    fn pack_passed(
        passed: Self::Passed<'_>,
        status: Status,
        into: &mut Payload,
    ) -> Result<(), String>;

    #[doc(hidden)]
    fn pack(self, status: Status, into: &mut Payload) -> Result<(), String>;

    /// Reads a payload whose status has been looked at, and may empty it.
    #[doc(hidden)]
    fn unpack(payload: &mut Payload) -> Option<Self>;
}

#[inline]
pub(super) fn status_of(payload: &[u8]) -> Option<Status> {
    Status::from_repr(*payload.last()?)
}

/// The value, and room for `tail_bytes` more.
fn encode<T>(value: &T, tail_bytes: usize) -> Result<Vec<u8>, String>
where
    Serialized: Encoding<T>,
{
    let len = Serialized::len(value)?;
    let mut bytes = Vec::with_capacity(len + tail_bytes);
    bytes.resize(len, 0);
    if Serialized::write(value, &mut bytes) != Some(len) {
        return Err("a value has changed its length while it was serialized".into());
    }
    Ok(bytes)
}

#[inline(never)]
fn pack_long<T: Serialize + DeserializeOwned>(
    value: &T,
    status: Status,
) -> Result<Payload, String> {
    let mut bytes = encode(value, 2)?;
    bytes.extend([Format::Postcard as u8, status as u8]);
    Ok(bytes.into())
}

#[inline(always)]
fn decode<T>(mut bytes: &[u8]) -> Option<T>
where
    Serialized: Encoding<T>,
{
    Serialized::read(&mut bytes).filter(|_| bytes.is_empty())
}

impl<T: Serialize + DeserializeOwned> SealedContent for T {}

impl<T: Serialize + DeserializeOwned> Content for T {
    type Passed<'a>
        = &'a T
    where
        T: 'a;

    #[inline(always)]
    fn pack_passed(value: &T, status: Status, into: &mut Payload) -> Result<(), String> {
        let fits = into.rewrite(|room| {
            let (len, format) = match numbers::write(value, &mut room[..Payload::INLINE_BYTES - 2])
            {
                Some(len) => (len, Format::Numbers),
                None => (Serialized::write(value, room)?, Format::Postcard),
            };
            room.get_mut(len..len + 2)?.copy_from_slice(&[format as u8, status as u8]);
            Some(len + 2)
        });
        if !fits {
            *into = pack_long(value, status)?;
        }
        Ok(())
    }

    #[inline]
    fn pack(self, status: Status, into: &mut Payload) -> Result<(), String> {
        Self::pack_passed(&self, status, into)
    }

    #[inline]
    fn unpack(payload: &mut Payload) -> Option<T> {
        let (value, &[format, _]) = payload.split_last_chunk()?;
        match Format::from_repr(format)? {
            Format::Numbers => numbers::read(value),
            Format::Postcard => decode(value),
        }
    }
}

/// A value with plain data beside it, which is never serialized.
///
/// The receiver gets the data where it has landed, aligned to 8 bytes. The sender's is not copied if it is a
/// [`Buffer`](crate::Buffer) with room after it for the serialized value and 10 bytes. Otherwise it is copied once.
#[derive(Debug)]
pub struct Bulk<T> {
    /// What is serialized.
    pub value: T,
    /// What is not.
    pub data: Payload,
}

impl<T> Bulk<T> {
    /// Copies the items to where the fabric can send them from, with room for a value of up to 1 KiB.
    pub fn copying<I: NoUninit>(value: T, items: &[I]) -> Self {
        Self { value, data: Payload::with_room(bytemuck::cast_slice(items), (1 << 10) + 10) }
    }
}

impl<T> SealedContent for Bulk<T> {}

impl<T: Serialize + DeserializeOwned> Content for Bulk<T> {
    type Passed<'a>
        = Self
    where
        T: 'a;

    fn pack_passed(bulk: Self, status: Status, into: &mut Payload) -> Result<(), String> {
        bulk.pack(status, into)
    }

    fn pack(self, status: Status, into: &mut Payload) -> Result<(), String> {
        let mut tail = encode(&self.value, size_of::<u32>() + 1)?;
        let len = tail.len() as u32;
        tail.extend(len.to_le_bytes());
        tail.push(status as u8);
        *into = self.data.append(&tail);
        Ok(())
    }

    fn unpack(payload: &mut Payload) -> Option<Self> {
        let mut data = payload.take();
        let (rest, len) = data.split_last()?.1.split_last_chunk()?;
        let data_bytes = rest.len().checked_sub(u32::from_le_bytes(*len) as usize)?;
        let value = decode(&rest[data_bytes..])?;
        data.truncate(data_bytes);
        Some(Self { value, data })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::Pool;

    fn packed(content: impl Content) -> Payload {
        let mut payload = "what was there before, which is too long to lie inline".into();
        content.pack(Status::Answer, &mut payload).unwrap();
        payload
    }

    #[test]
    fn bulk_data_in_a_buffer_with_room_stays_where_it_is() {
        let mut buffer = Pool::new(100_020, 1).unwrap().take_empty().unwrap();
        buffer.extend_from_slice(&[7u8; 100_000]);
        for data in [buffer.into(), Bulk::copying((), &[7u8; 1 << 16]).data] {
            let (start, len) = (data.as_ptr(), data.len());
            let payload = &mut packed(Bulk { value: "label".to_owned(), data });
            let Bulk::<String> { value, data } = Content::unpack(payload).unwrap();
            assert_eq!((&*value, data.as_ptr(), data.len()), ("label", start, len));
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn what_is_packed_is_unpacked_and_other_bytes_never_panic(
            value in prop::collection::vec(any::<u16>(), 0..200),
            data in prop::collection::vec(any::<u8>(), 0..100),
        ) {
            let payload = &mut packed(value.clone());
            prop_assert!(status_of(payload) == Some(Status::Answer));
            prop_assert_eq!(Content::unpack(payload), Some(value.clone()));

            let numbers = (data.len(), value.first().copied());
            prop_assert_eq!(Content::unpack(&mut packed(numbers)), Some(numbers));

            let payload = &mut packed(Bulk::copying(value.clone(), &data));
            let bulk: Bulk<Vec<u16>> = Content::unpack(payload).unwrap();
            prop_assert_eq!((bulk.value, &bulk.data[..]), (value, &data[..]));

            _ = <Bulk<Vec<u16>> as Content>::unpack(&mut data[..].into());
            _ = <Vec<u16> as Content>::unpack(&mut data[..].into());
        }
    }
}
