//! The data of a message.

use std::fmt;
use std::ops::Deref;

use bytemuck::{AnyBitPattern, BoxBytes, NoUninit, PodCastError};

use super::staging::common_room;
use super::{Buffer, Location, Shared};
use crate::Error;
use fabric_contract::EAGER_BYTES;
use fabric_contract::copying::Stores;

/// Whole words throughout, so that a payload is built in registers and moved with no stall.
#[repr(u64)]
enum Storage {
    Inline(usize, [u64; Payload::INLINE_BYTES / 8]),
    Outside(Outside),
}

/// Apart from `Storage`, so that an inline payload is told by one comparison rather than a jump table.
enum Outside {
    Owned(Buffer),
    Shared(Shared),
    /// So many bytes, at an address that is a multiple of 8.
    Heap(usize, BoxBytes),
}

impl Outside {
    #[inline(never)]
    fn bytes(&self) -> &[u8] {
        match self {
            Self::Owned(buffer) => buffer,
            Self::Shared(shared) => shared,
            Self::Heap(len, bytes) => &bytes[..*len],
        }
    }
}

/// The data of a message.
///
/// A vector, a `String`, a [`Buffer`] or a [`Shared`] slice becomes a payload with no copy. A borrowed slice is copied
/// once: inline up to [`INLINE_BYTES`](Self::INLINE_BYTES), and above 32 KiB into memory that the fabric can send from.
pub struct Payload(Storage);

impl Payload {
    /// The most bytes that a payload holds without a pool.
    pub const INLINE_BYTES: usize = 48;

    /// A copy of one plain value.
    #[inline]
    pub fn of<T: NoUninit>(value: &T) -> Self {
        bytemuck::bytes_of(value).into()
    }

    /// The bytes as plain data, with no copy. Every payload that arrives is aligned to 8 bytes.
    #[inline]
    pub fn cast<T: AnyBitPattern>(&self) -> Result<&[T], Error> {
        const { assert!(align_of::<T>() <= 8, "payloads are aligned to 8 bytes") };
        bytemuck::try_cast_slice(self).map_err(|cause| miscast::<T>(self.len(), cause))
    }

    /// The one plain value that the payload holds.
    #[inline]
    pub fn read<T: AnyBitPattern>(&self) -> Result<T, Error> {
        bytemuck::try_pod_read_unaligned(self).map_err(|cause| miscast::<T>(self.len(), cause))
    }

    /// A copy that holds no buffer of a pool, and so does not count against [`Config::kept_bytes`](crate::Config::kept_bytes).
    pub fn detach(self) -> Self {
        match self.0 {
            Storage::Outside(Outside::Owned(_) | Outside::Shared(_)) => Self::loose(&self),
            _ => self,
        }
    }

    /// Whether it is a view of its sender's [pool in shared memory](crate::Pool::in_shared_memory). To keep it then takes none of
    /// this port's memory, and does not count against [`Config::kept_bytes`](crate::Config::kept_bytes).
    pub fn is_mapped(&self) -> bool {
        self.pooled().is_some_and(Shared::is_mapped)
    }

    /// See [`Shared::location`].
    #[inline]
    pub(crate) fn location(&self) -> Option<Location> {
        self.pooled()?.location()
    }

    #[inline]
    fn pooled(&self) -> Option<&Shared> {
        match &self.0 {
            Storage::Outside(Outside::Owned(buffer)) => Some(buffer.view()),
            Storage::Outside(Outside::Shared(shared)) => Some(shared),
            _ => None,
        }
    }

    /// The bytes, if they lie in the payload itself.
    #[inline(always)]
    pub(crate) fn inline(&self) -> Option<&[u8]> {
        let Storage::Inline(len, words) = &self.0 else { return None };
        bytemuck::bytes_of(words).get(..*len)
    }

    /// Leaves it empty.
    #[inline]
    pub(crate) fn take(&mut self) -> Self {
        std::mem::replace(self, ().into())
    }

    /// A copy of `bytes`, after which so many more can be [appended](Self::append) with no further copy.
    #[cfg(feature = "serde")]
    pub(crate) fn with_room(bytes: &[u8], room_bytes: usize) -> Self {
        let Some(mut buffer) = large_room(bytes.len().saturating_add(room_bytes)) else {
            return bytes.into();
        };
        buffer.extend_from_slice(bytes);
        buffer.into()
    }

    /// Adds a short tail. A buffer with room for it stays where it is.
    #[cfg(feature = "serde")]
    pub(crate) fn append(self, tail: &[u8]) -> Self {
        let mut buffer = match self.into_buffer() {
            Ok(buffer) if buffer.capacity() - buffer.len() >= tail.len() => buffer,
            other => {
                let front = other.map_or_else(|payload| payload, Self::from);
                let Some(mut buffer) = large_room(front.len() + tail.len()) else {
                    return [&front, tail].concat().into();
                };
                buffer.extend_from_slice(&front);
                buffer
            }
        };
        buffer.extend_from_slice(tail);
        buffer.into()
    }

    /// Keeps the first `len` bytes, where they are.
    #[cfg(feature = "serde")]
    pub(crate) fn truncate(&mut self, len: usize) {
        let len = len.min(self.len());
        match &mut self.0 {
            Storage::Inline(own, _) | Storage::Outside(Outside::Heap(own, _)) => *own = len,
            Storage::Outside(Outside::Owned(buffer)) => buffer.set_len(len),
            Storage::Outside(Outside::Shared(shared)) => *shared = shared.slice(0..len),
        }
    }

    /// A copy that is in no pool.
    fn loose(bytes: &[u8]) -> Self {
        if bytes.len() <= Self::INLINE_BYTES {
            return Self::short(bytes);
        }
        // Most allocators align bytes well enough, and those need no zeroing first.
        let mut copy = bytemuck::box_bytes_of(Box::<[u8]>::from(bytes));
        if !copy.as_ptr().addr().is_multiple_of(8) {
            let words: Vec<u64> = bytemuck::pod_collect_to_vec(bytes);
            copy = bytemuck::box_bytes_of(words.into_boxed_slice());
        }
        Self(Storage::Outside(Outside::Heap(bytes.len(), copy)))
    }

    /// A copy of bytes that do not fit inline.
    fn long(bytes: &[u8]) -> Self {
        let Some(mut buffer) = large_room(bytes.len()) else { return Self::loose(bytes) };
        buffer.set_len(bytes.len());
        // The slice and its copy share the cache.
        Stores::for_working_set(2 * bytes.len()).copy(&mut buffer, bytes);
        buffer.into()
    }

    /// A copy of bytes that fit inline.
    #[inline(always)]
    pub(crate) fn short(bytes: &[u8]) -> Self {
        // One word is the usual request, and needs none of the tests below.
        if let Ok(word) = bytes.try_into() {
            return Self(Storage::Inline(8, [u64::from_ne_bytes(word), 0, 0, 0, 0, 0]));
        }
        let (whole, rest) = bytes.as_chunks();
        let rest = match bytes.last_chunk() {
            // The last word overlaps the whole ones, and has the rest at its end.
            Some(&last) => u64::from_le_bytes(last).unbounded_shr(64 - 8 * rest.len() as u32),
            None => rest.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte)),
        }
        .to_le();
        let word = |i: usize| whole.get(i).map_or(rest, |&word| u64::from_ne_bytes(word));
        Self(Storage::Inline(bytes.len(), [word(0), word(1), word(2), word(3), word(4), word(5)]))
    }

    /// Becomes what `write` makes of the inline room, if that returns a length. Otherwise it becomes empty.
    #[cfg(feature = "serde")]
    #[inline(always)]
    pub(crate) fn rewrite(&mut self, write: impl FnOnce(&mut [u8]) -> Option<usize>) -> bool {
        if let Storage::Outside(_) = self.0 {
            *self = ().into();
        }
        let Storage::Inline(len, words) = &mut self.0 else { unreachable!("it is inline") };
        let written = write(bytemuck::bytes_of_mut(words));
        *len = written.unwrap_or(0);
        written.is_some()
    }

    /// The buffer, if the payload is one.
    pub fn into_buffer(self) -> Result<Buffer, Self> {
        match self.0 {
            Storage::Outside(Outside::Owned(buffer)) => Ok(buffer),
            other => Err(Self(other)),
        }
    }

    /// The bytes as a shared slice, if they lie in a pool.
    pub fn into_shared(self) -> Result<Shared, Self> {
        match self.0 {
            Storage::Outside(Outside::Owned(buffer)) => Ok(buffer.freeze()),
            Storage::Outside(Outside::Shared(shared)) => Ok(shared),
            loose => Err(Self(loose)),
        }
    }
}

/// Memory that a fabric can send from, if a payload of this length would otherwise be copied there.
fn large_room(len: usize) -> Option<Buffer> {
    let is_large = (EAGER_BYTES + 1..=i32::MAX as usize).contains(&len);
    is_large.then(|| common_room(len).ok())?
}

#[cold]
pub(super) fn miscast<T>(len: usize, cause: PodCastError) -> Error {
    let name = std::any::type_name::<T>();
    let size = size_of::<T>();
    Error::Usage(match cause {
        PodCastError::TargetAlignmentGreaterAndInputNotAligned => {
            format!("the bytes are not aligned for `{name}`")
        }
        _ => format!("{len} bytes cannot be read as `{name}`, which has {size}"),
    })
}

impl Deref for Payload {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match &self.0 {
            Storage::Inline(len, words) => &bytemuck::bytes_of(words)[..*len],
            Storage::Outside(outside) => outside.bytes(),
        }
    }
}

impl From<()> for Payload {
    #[inline]
    fn from((): ()) -> Self {
        Self::short(&[])
    }
}

impl<const N: usize> From<[u8; N]> for Payload {
    #[inline]
    fn from(bytes: [u8; N]) -> Self {
        bytes[..].into()
    }
}

impl<T: NoUninit> From<&[T]> for Payload {
    #[inline]
    fn from(items: &[T]) -> Self {
        let bytes = bytemuck::cast_slice(items);
        if bytes.len() <= Self::INLINE_BYTES { Self::short(bytes) } else { Self::long(bytes) }
    }
}

impl<const N: usize> From<&[u8; N]> for Payload {
    #[inline]
    fn from(bytes: &[u8; N]) -> Self {
        bytes[..].into()
    }
}

impl<T: NoUninit> From<Vec<T>> for Payload {
    fn from(items: Vec<T>) -> Self {
        if size_of_val(&items[..]) <= Self::INLINE_BYTES {
            return items[..].into();
        }
        let bytes = bytemuck::box_bytes_of(items.into_boxed_slice());
        if !bytes.as_ptr().addr().is_multiple_of(8) {
            return bytes[..].into();
        }
        Self(Storage::Outside(Outside::Heap(bytes.len(), bytes)))
    }
}

impl From<String> for Payload {
    fn from(text: String) -> Self {
        text.into_bytes().into()
    }
}

impl From<&str> for Payload {
    #[inline]
    fn from(text: &str) -> Self {
        text.as_bytes().into()
    }
}

impl From<Buffer> for Payload {
    #[inline]
    fn from(buffer: Buffer) -> Self {
        Self(Storage::Outside(Outside::Owned(buffer)))
    }
}

impl From<Shared> for Payload {
    #[inline]
    fn from(shared: Shared) -> Self {
        Self(Storage::Outside(Outside::Shared(shared)))
    }
}

impl fmt::Debug for Payload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Payload({} bytes)", self.len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_vector_is_kept_and_a_large_slice_is_copied_straight_into_a_pool() {
        let items: Vec<u32> = (0..20_001).collect();
        let from_slice = Payload::from(&items[..]);
        let address = items.as_ptr().addr();
        let from_vector = Payload::from(items);
        assert_eq!(from_vector.as_ptr().addr(), address);
        assert_eq!(*from_slice.into_shared().unwrap(), *from_vector);
    }

    #[test]
    fn a_copy_of_any_length_is_whole_and_aligned() {
        let bytes: Vec<u8> = (0..=80).collect();
        for len in 0..=80 {
            let payload = Payload::from(&bytes[1..][..len]);
            assert_eq!(*payload, bytes[1..][..len]);
            assert!(payload.as_ptr().addr().is_multiple_of(8));
        }
    }
}
