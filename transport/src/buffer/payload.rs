//! The data of a message.

use std::fmt;
use std::ops::Deref;

use bytemuck::{AnyBitPattern, NoUninit, PodCastError};

use super::{Buffer, Pool, Shared};
use crate::Error;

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
    Heap(usize, Box<[u64]>),
}

impl Outside {
    #[inline(never)]
    fn bytes(&self) -> &[u8] {
        match self {
            Self::Owned(buffer) => buffer,
            Self::Shared(shared) => shared,
            Self::Heap(len, words) => &bytemuck::cast_slice(words)[..*len],
        }
    }
}

/// The data of a message.
///
/// A [`Buffer`] or a [`Shared`] slice becomes a payload with no copy. A slice of plain data or a string is
/// copied: inline up to [`INLINE_BYTES`](Self::INLINE_BYTES), and else to the heap. That suits small or
/// rare messages, since the port copies it once more, into registered memory.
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
            Storage::Outside(Outside::Owned(_) | Outside::Shared(_)) => self[..].into(),
            _ => self,
        }
    }

    fn long(bytes: &[u8]) -> Self {
        // Above this a mapping costs less than the second copy that it saves.
        const OWN_POOL_BYTES: usize = 16 << 20;
        if bytes.len() > OWN_POOL_BYTES
            && let Some(mut buffer) =
                Pool::new(bytes.len(), 1).ok().and_then(|pool| pool.take_full())
        {
            buffer.copy_from_slice(bytes);
            return buffer.into();
        }
        Self(Storage::Outside(Outside::Heap(
            bytes.len(),
            bytemuck::pod_collect_to_vec(bytes).into(),
        )))
    }

    /// A copy of bytes that fit inline.
    #[inline(always)]
    pub(crate) fn short(bytes: &[u8]) -> Self {
        // One word is the usual request, and needs none of the tests below.
        if let Ok(word) = bytes.try_into() {
            return Self(Storage::Inline(8, [u64::from_ne_bytes(word), 0, 0, 0, 0, 0]));
        }
        let (whole, rest) = bytes.as_chunks();
        let rest = rest.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte)).to_le();
        let word = |i: usize| whole.get(i).map_or(rest, |&word| u64::from_ne_bytes(word));
        Self(Storage::Inline(bytes.len(), [word(0), word(1), word(2), word(3), word(4), word(5)]))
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
        items[..].into()
    }
}

impl From<String> for Payload {
    fn from(text: String) -> Self {
        text.as_bytes().into()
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
