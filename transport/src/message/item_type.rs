//! Telling the types of items apart, among ranks.
//!
//! A type is its name and its size, since two versions of a program may give one name to different types. Messages carry
//! a 32-bit *id*, which is a hash of both. A sender *declares* a type to a peer before it first uses it there, so that an
//! error can name the types of both sides.

use std::fmt;

use rustc_hash::FxHashMap;

use crate::message::channel::hash;
use crate::message::cut;

/// The id of bytes and of a `Payload`, which match any type.
pub(crate) const ANY_TYPE: u32 = 0;
/// The matcher has its own uses for the ids below this.
pub(crate) const FIRST_TYPE: u32 = 5;
const NAME_BYTES: usize = 1000;

/// The type of the items of a message, a collective, a mailbox or a window.
#[derive(Clone, Copy, Debug)]
pub struct ItemType {
    pub(crate) name: &'static str,
    pub(crate) bytes: usize,
    form: Form,
}

/// How items travel, and how strictly their types are compared.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Form {
    Plain,
    /// An array counts as its elements, and bytes as any type.
    Loose,
    Serialized,
}

impl ItemType {
    #[inline]
    pub(crate) fn of<T>() -> Self {
        Self { name: std::any::type_name::<T>(), bytes: size_of::<T>(), form: Form::Plain }
    }

    /// The same for an ordered message, in which `[T; N]` matches `T`, and `u8` matches anything.
    #[inline]
    pub(crate) fn loosely<T>() -> Self {
        const { assert!(size_of::<T>() > 0, "an item has at least one byte") };
        Self { form: Form::Loose, ..Self::of::<T>() }
    }

    pub(crate) fn serialized_if(self, is_serialized: bool) -> Self {
        if is_serialized { Self { form: Form::Serialized, ..self } } else { self }
    }

    /// The type that is compared.
    fn element(mut self) -> Self {
        while self.form == Form::Loose
            && let Some(inner) = self.name.strip_prefix('[').and_then(|name| name.strip_suffix(']'))
            && let Some((name, len)) = inner.rsplit_once("; ")
            && let Some(bytes) = len.parse().ok().and_then(|len| self.bytes.checked_div(len))
        {
            self.name = name;
            self.bytes = bytes;
        }
        self
    }

    #[inline]
    fn is_same_instance(&self, other: &Self) -> bool {
        std::ptr::eq(self.name, other.name) && self.bytes == other.bytes && self.form == other.form
    }
}

impl fmt::Display for ItemType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let unit = if self.bytes == 1 { "byte" } else { "bytes" };
        let form = if self.form == Form::Serialized { ", serialized" } else { "" };
        write!(f, "`{}` ({} {unit}{form})", cut(self.name, NAME_BYTES), self.bytes)
    }
}

/// The types that a port has used, or has had declared.
#[derive(Default)]
pub(crate) struct TypeTable {
    own: Vec<(ItemType, u32)>,
    descriptions: FxHashMap<u32, String>,
}

impl TypeTable {
    #[inline]
    pub(crate) fn id_of(&mut self, item_type: ItemType) -> u32 {
        match self.own.iter().find(|known| known.0.is_same_instance(&item_type)) {
            Some(known) => known.1,
            None => self.add(item_type),
        }
    }

    #[cold]
    fn add(&mut self, item_type: ItemType) -> u32 {
        let element = item_type.element();
        let id = if element.form == Form::Loose && element.name == "u8" {
            ANY_TYPE
        } else {
            hash(format!("{element}{}", element.name).as_bytes()).max(FIRST_TYPE)
        };
        self.own.push((item_type, id));
        self.declare(id, element.to_string());
        id
    }

    pub(crate) fn declare(&mut self, id: u32, description: String) {
        self.descriptions.insert(id, description);
    }

    /// The name and size of a type, if it is known here.
    pub(crate) fn find(&self, id: u32) -> Option<&str> {
        self.descriptions.get(&id).map(String::as_str)
    }

    pub(crate) fn describe(&self, id: u32) -> &str {
        self.find(id).unwrap_or("another type")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_loose_array_is_its_element_and_only_loose_bytes_are_any_type() {
        let mut table = TypeTable::default();
        let mut id = |item_type| table.id_of(item_type);
        assert_eq!(id(ItemType::loosely::<[[f64; 3]; 2]>()), id(ItemType::loosely::<f64>()));
        assert_eq!(id(ItemType::loosely::<[u8; 16]>()), ANY_TYPE);
        assert_ne!(id(ItemType::loosely::<u64>()), id(ItemType::loosely::<f64>()));
        assert_ne!(id(ItemType::of::<[f64; 3]>()), id(ItemType::of::<f64>()));
        assert_ne!(id(ItemType::of::<u8>()), ANY_TYPE);
    }
}
