//! A `serde` format for values that are made of numbers alone: each number's bytes, little-endian, one after the other.
//!
//! The `postcard` format gives an integer as many bytes as it needs. For a call with one `u64`, those loops would add a fifth
//! to the round trip in shared memory. Here every place is known at compile time, so a number is one load and one store.
//!
//! Numbers can be in structs, tuples, arrays and options. Any other value is [`Declined`].

use std::fmt::Display;

use serde::de::{self, DeserializeOwned, DeserializeSeed, Visitor};
use serde::ser::{self, Impossible, Serialize};

use crate::patterns::skipping::Name;

/// Returns the length, unless the value does not fit the format or the room.
#[inline]
pub(super) fn write(value: &impl Serialize, room: &mut [u8]) -> Option<usize> {
    let room_bytes = room.len();
    let mut writer = NumberWriter(room);
    value.serialize(&mut writer).ok()?;
    Some(room_bytes - writer.0.len())
}

/// The value that takes up all of these bytes.
#[inline]
pub(super) fn read<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    let mut reader = NumberReader(bytes);
    T::deserialize(&mut reader).ok().filter(|_| reader.0.is_empty())
}

#[derive(Debug, thiserror::Error)]
#[error("the value is not made of numbers alone")]
struct Declined;

impl ser::Error for Declined {
    fn custom<T: Display>(_: T) -> Self {
        Self
    }
}

impl de::Error for Declined {
    fn custom<T: Display>(_: T) -> Self {
        Self
    }
}

type Never = Impossible<(), Declined>;

/// The room that is left.
struct NumberWriter<'a>(&'a mut [u8]);

/// Methods that ignore their arguments.
macro_rules! constant {
    ($($method:ident($($kind:ty),*) -> $output:ty = |$this:pat_param| $result:expr;)*) => {$(
        #[inline]
        fn $method(self, $(_: $kind),*) -> Result<$output, Declined> {
            let $this = self;
            $result
        }
    )*};
}

macro_rules! write_numbers {
    ($($method:ident($number:ty)),*) => {$(
        #[inline]
        fn $method(self, number: $number) -> Result<(), Declined> {
            let place = self.0.split_off_mut(..size_of::<$number>()).ok_or(Declined)?;
            place.copy_from_slice(&number.to_le_bytes());
            Ok(())
        }
    )*};
}

impl ser::Serializer for &mut NumberWriter<'_> {
    type Ok = ();
    type Error = Declined;
    type SerializeTuple = Self;
    type SerializeTupleStruct = Self;
    type SerializeStruct = Self;
    type SerializeSeq = Never;
    type SerializeMap = Never;
    type SerializeTupleVariant = Never;
    type SerializeStructVariant = Never;

    write_numbers! {
        serialize_u8(u8), serialize_u16(u16), serialize_u32(u32), serialize_u64(u64), serialize_u128(u128),
        serialize_i8(i8), serialize_i16(i16), serialize_i32(i32), serialize_i64(i64), serialize_i128(i128),
        serialize_f32(f32), serialize_f64(f64)
    }

    constant! {
        serialize_unit() -> () = |_| Ok(());
        serialize_unit_struct(Name) -> () = |_| Ok(());
        serialize_none() -> () = |writer| writer.serialize_bool(false);
        serialize_tuple(usize) -> Self = |writer| Ok(writer);
        serialize_tuple_struct(Name, usize) -> Self = |writer| Ok(writer);
        serialize_struct(Name, usize) -> Self = |writer| Ok(writer);
        serialize_char(char) -> () = |_| Err(Declined);
        serialize_str(&str) -> () = |_| Err(Declined);
        serialize_bytes(&[u8]) -> () = |_| Err(Declined);
        serialize_seq(Option<usize>) -> Never = |_| Err(Declined);
        serialize_map(Option<usize>) -> Never = |_| Err(Declined);
        serialize_unit_variant(Name, u32, Name) -> () = |_| Err(Declined);
        serialize_tuple_variant(Name, u32, Name, usize) -> Never = |_| Err(Declined);
        serialize_struct_variant(Name, u32, Name, usize) -> Never = |_| Err(Declined);
    }

    #[inline]
    fn serialize_bool(self, flag: bool) -> Result<(), Declined> {
        self.serialize_u8(flag.into())
    }

    #[inline]
    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result<(), Declined> {
        self.serialize_bool(true)?;
        value.serialize(self)
    }

    #[inline]
    fn serialize_newtype_struct<T: Serialize + ?Sized>(
        self,
        _: Name,
        value: &T,
    ) -> Result<(), Declined> {
        value.serialize(self)
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _: Name,
        _: u32,
        _: Name,
        _: &T,
    ) -> Result<(), Declined> {
        Err(Declined)
    }

    fn is_human_readable(&self) -> bool {
        false
    }
}

macro_rules! write_fields {
    ($($compound:ident::$method:ident($($name:ty)?) { $($more:item)* })*) => {$(
        impl ser::$compound for &mut NumberWriter<'_> {
            type Ok = ();
            type Error = Declined;

            #[inline]
            fn $method<T: Serialize + ?Sized>(&mut self, $(_: $name,)? field: &T) -> Result<(), Declined> {
                field.serialize(&mut **self)
            }

            constant! { end() -> () = |_| Ok(()); }
            $($more)*
        }
    )*};
}

write_fields! {
    SerializeTuple::serialize_element() {}
    SerializeTupleStruct::serialize_field() {}
    SerializeStruct::serialize_field(Name) {
        /// The reader would take the next field's bytes for it.
        fn skip_field(&mut self, _: Name) -> Result<(), Declined> {
            Err(Declined)
        }
    }
}

/// The bytes that are left.
struct NumberReader<'a>(&'a [u8]);

impl NumberReader<'_> {
    #[inline]
    fn take<const N: usize>(&mut self) -> Result<[u8; N], Declined> {
        let (first, rest) = self.0.split_first_chunk().ok_or(Declined)?;
        self.0 = rest;
        Ok(*first)
    }

    #[inline]
    fn take_flag(&mut self) -> Result<bool, Declined> {
        match self.take()? {
            [0] => Ok(false),
            [1] => Ok(true),
            _ => Err(Declined),
        }
    }
}

macro_rules! reads {
    ($($method:ident($reader:ident $(, $argument:tt: $kind:ty)*) => |$visitor:ident| $result:expr;)*) => {$(
        #[inline]
        fn $method<V: Visitor<'de>>(self, $($argument: $kind,)* $visitor: V) -> Result<V::Value, Declined> {
            let $reader = self;
            $result
        }
    )*};
}

macro_rules! read_numbers {
    ($($method:ident $visit:ident($number:ty)),*) => {
        reads! { $($method(reader) => |visitor| visitor.$visit(<$number>::from_le_bytes(reader.take()?));)* }
    };
}

impl<'de> de::Deserializer<'de> for &mut NumberReader<'_> {
    type Error = Declined;

    read_numbers! {
        deserialize_u8 visit_u8(u8), deserialize_u16 visit_u16(u16), deserialize_u32 visit_u32(u32),
        deserialize_u64 visit_u64(u64), deserialize_u128 visit_u128(u128),
        deserialize_i8 visit_i8(i8), deserialize_i16 visit_i16(i16), deserialize_i32 visit_i32(i32),
        deserialize_i64 visit_i64(i64), deserialize_i128 visit_i128(i128),
        deserialize_f32 visit_f32(f32), deserialize_f64 visit_f64(f64)
    }

    reads! {
        deserialize_any(_reader) => |_visitor| Err(Declined);
        deserialize_bool(reader) => |visitor| visitor.visit_bool(reader.take_flag()?);
        deserialize_unit(_reader) => |visitor| visitor.visit_unit();
        deserialize_unit_struct(_reader, _: Name) => |visitor| visitor.visit_unit();
        deserialize_newtype_struct(reader, _: Name) => |visitor| visitor.visit_newtype_struct(reader);
        deserialize_option(reader) => |visitor| if reader.take_flag()? { visitor.visit_some(reader) } else { visitor.visit_none() };
        deserialize_tuple(reader, left: usize) => |visitor| visitor.visit_seq(FieldReader { reader, left });
        deserialize_tuple_struct(reader, _: Name, len: usize) => |visitor| reader.deserialize_tuple(len, visitor);
        deserialize_struct(reader, _: Name, names: &'static [Name]) => |visitor| reader.deserialize_tuple(names.len(), visitor);
    }

    serde::forward_to_deserialize_any! { char str string bytes byte_buf seq map enum identifier ignored_any }

    fn is_human_readable(&self) -> bool {
        false
    }
}

struct FieldReader<'a, 'b> {
    reader: &'a mut NumberReader<'b>,
    left: usize,
}

impl<'de> de::SeqAccess<'de> for FieldReader<'_, '_> {
    type Error = Declined;

    #[inline]
    fn next_element_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Declined> {
        let Some(left) = self.left.checked_sub(1) else { return Ok(None) };
        self.left = left;
        seed.deserialize(&mut *self.reader).map(Some)
    }
}

#[cfg(test)]
mod tests {
    use serde::{Deserialize, Serialize};

    use super::*;

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Key(u64);

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Cell {
        key: Key,
        place: [i16; 2],
        #[serde(skip_serializing_if = "Option::is_none")]
        weight: Option<f32>,
        rest: (bool, (), Option<u8>),
    }

    #[test]
    fn numbers_lie_side_by_side_and_only_the_whole_is_read() {
        let cell = Cell {
            key: Key(u64::MAX - 1),
            place: [-1, 2],
            weight: Some(1.0),
            rest: (true, (), None),
        };
        let mut room = [7; 20];
        assert_eq!(write(&cell, &mut room), Some(19));
        assert_eq!(room[8..], [255, 255, 2, 0, 1, 0, 0, 0x80, 0x3f, 1, 0, 7]);
        assert_eq!(write(&cell, &mut [0; 18]), None);
        assert_eq!(read(&room[..19]), Some(cell));
        assert_eq!([read::<Cell>(&room[..18]), read(&room)], [None, None]);
        assert_eq!(read::<bool>(&[2]), None);
    }

    #[test]
    fn other_values_and_skipped_fields_are_declined() {
        let room = &mut [0; 48];
        let skipping = Cell { key: Key(0), place: [0; 2], weight: None, rest: (true, (), None) };
        assert_eq!(write(&skipping, room), None);
        assert_eq!(write(&(1, "text"), room), None);
        assert_eq!(write(&vec![1], room), None);
        assert_eq!(write(&Ok::<u8, u8>(1), room), None);
    }
}
