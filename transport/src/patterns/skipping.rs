//! Finding a field that `serde` skips.
//!
//! The `postcard` format has no names. So if `skip_serializing_if` leaves a field out, the reader takes the next field's
//! bytes for it, and may well succeed. This serializer writes nothing, and fails at such a field. For a type that has none,
//! the compiler removes it.

use std::fmt;

use serde::Serialize;
use serde::ser::{self, Serializer};

/// The name of a field that was skipped, or the error of the type's own code.
#[derive(Debug, thiserror::Error)]
pub(super) enum Unfit {
    #[error("its field `{0}` is skipped, which the `postcard` format cannot express")]
    Skipped(&'static str),
    #[error("{0}")]
    Custom(String),
}

impl ser::Error for Unfit {
    fn custom<T: fmt::Display>(cause: T) -> Self {
        Self::Custom(cause.to_string())
    }
}

pub(super) struct Finder;

macro_rules! passes {
    ($($method:ident($($kind:ty),*) -> $output:ty = $value:expr;)*) => {$(
        #[inline]
        fn $method(self, $(_: $kind),*) -> Result<$output, Unfit> {
            Ok($value)
        }
    )*};
}

macro_rules! descends {
    ($($method:ident($receiver:ty $(, $kind:ty)*);)*) => {$(
        #[inline]
        fn $method<T: Serialize + ?Sized>(self: $receiver, $(_: $kind,)* value: &T) -> Result<(), Unfit> {
            value.serialize(Finder)
        }
    )*};
}

pub(super) type Name = &'static str;

impl Serializer for Finder {
    type Ok = ();
    type Error = Unfit;
    type SerializeSeq = Self;
    type SerializeTuple = Self;
    type SerializeTupleStruct = Self;
    type SerializeTupleVariant = Self;
    type SerializeMap = Self;
    type SerializeStruct = Self;
    type SerializeStructVariant = Self;

    passes! {
        serialize_bool(bool) -> () = ();
        serialize_i8(i8) -> () = ();
        serialize_i16(i16) -> () = ();
        serialize_i32(i32) -> () = ();
        serialize_i64(i64) -> () = ();
        serialize_i128(i128) -> () = ();
        serialize_u8(u8) -> () = ();
        serialize_u16(u16) -> () = ();
        serialize_u32(u32) -> () = ();
        serialize_u64(u64) -> () = ();
        serialize_u128(u128) -> () = ();
        serialize_f32(f32) -> () = ();
        serialize_f64(f64) -> () = ();
        serialize_char(char) -> () = ();
        serialize_str(&str) -> () = ();
        serialize_bytes(&[u8]) -> () = ();
        serialize_none() -> () = ();
        serialize_unit() -> () = ();
        serialize_unit_struct(Name) -> () = ();
        serialize_unit_variant(Name, u32, Name) -> () = ();
        serialize_seq(Option<usize>) -> Self = Self;
        serialize_tuple(usize) -> Self = Self;
        serialize_tuple_struct(Name, usize) -> Self = Self;
        serialize_tuple_variant(Name, u32, Name, usize) -> Self = Self;
        serialize_map(Option<usize>) -> Self = Self;
        serialize_struct(Name, usize) -> Self = Self;
        serialize_struct_variant(Name, u32, Name, usize) -> Self = Self;
    }

    descends! {
        serialize_some(Self);
        serialize_newtype_struct(Self, Name);
        serialize_newtype_variant(Self, Name, u32, Name);
    }

    fn collect_str<T: fmt::Display + ?Sized>(self, _: &T) -> Result<(), Unfit> {
        Ok(())
    }

    fn is_human_readable(&self) -> bool {
        false
    }
}

macro_rules! compound {
    ($compound:ident { $($items:tt)* }) => {
        impl ser::$compound for Finder {
            type Ok = ();
            type Error = Unfit;

            $($items)*

            passes! { end() -> () = (); }
        }
    };
}

macro_rules! named_fields {
    () => {
        descends! { serialize_field(&mut Self, Name); }

        fn skip_field(&mut self, name: Name) -> Result<(), Unfit> {
            Err(Unfit::Skipped(name))
        }
    };
}

compound!(SerializeSeq { descends! { serialize_element(&mut Self); } });
compound!(SerializeTuple { descends! { serialize_element(&mut Self); } });
compound!(SerializeTupleStruct { descends! { serialize_field(&mut Self); } });
compound!(SerializeTupleVariant { descends! { serialize_field(&mut Self); } });
compound!(SerializeMap { descends! { serialize_key(&mut Self); serialize_value(&mut Self); } });
compound!(SerializeStruct { named_fields!(); });
compound!(SerializeStructVariant { named_fields!(); });
