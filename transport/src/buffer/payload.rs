//! The data of a message.

use std::fmt;
use std::ops::Deref;

use super::{Buffer, Pool, Shared};
use crate::Error;

/// Whole words throughout, so that a payload is built in registers and moved with no stall.
#[repr(u64)]
enum Kind {
    Inline(usize, [u64; Payload::INLINE_BYTES / 8]),
    Owned(Buffer),
    Shared(Shared),
}

/// The data of a message: nothing, a few bytes held inline, a [`Buffer`] or a [`Shared`] slice.
pub struct Payload(Kind);

impl Payload {
    /// The most bytes that a payload holds without a pool.
    pub const INLINE_BYTES: usize = 48;

    /// A copy of `bytes`, if they are at most [`INLINE_BYTES`](Self::INLINE_BYTES).
    #[inline(always)]
    pub fn inline(bytes: &[u8]) -> Option<Self> {
        (bytes.len() <= Self::INLINE_BYTES).then(|| Self::short(bytes))
    }

    /// As `inline`, for bytes that are known to fit.
    #[inline(always)]
    pub(crate) fn short(bytes: &[u8]) -> Self {
        let (whole, rest) = bytes.as_chunks();
        let rest = rest.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte)).to_le();
        let word = |i: usize| whole.get(i).map_or(rest, |&word| u64::from_ne_bytes(word));
        Self(Kind::Inline(bytes.len(), [word(0), word(1), word(2), word(3), word(4), word(5)]))
    }

    /// The buffer, if the payload is one.
    pub fn into_buffer(self) -> Result<Buffer, Self> {
        match self.0 {
            Kind::Owned(buffer) => Ok(buffer),
            other => Err(Self(other)),
        }
    }

    /// The bytes as a shared slice, unless they are held inline.
    pub fn into_shared(self) -> Result<Shared, Self> {
        match self.0 {
            Kind::Owned(buffer) => Ok(buffer.freeze()),
            Kind::Shared(shared) => Ok(shared),
            inline => Err(Self(inline)),
        }
    }
}

impl Deref for Payload {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match &self.0 {
            Kind::Inline(len, words) => &bytemuck::bytes_of(words)[..*len],
            Kind::Owned(buffer) => buffer,
            Kind::Shared(shared) => shared,
        }
    }
}

impl From<()> for Payload {
    #[inline]
    fn from((): ()) -> Self {
        [].into()
    }
}

impl<const N: usize> From<[u8; N]> for Payload {
    #[inline]
    fn from(bytes: [u8; N]) -> Self {
        const { assert!(N <= Self::INLINE_BYTES, "more bytes need a buffer from a pool") };
        Self::short(&bytes)
    }
}

impl From<Buffer> for Payload {
    #[inline]
    fn from(buffer: Buffer) -> Self {
        Self(Kind::Owned(buffer))
    }
}

impl From<Shared> for Payload {
    #[inline]
    fn from(shared: Shared) -> Self {
        Self(Kind::Shared(shared))
    }
}

impl fmt::Debug for Payload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Payload({} bytes)", self.len())
    }
}

/// Holds copies of small payloads, cut one after another from chunks.
///
/// A copy is made only when the program polls for it, and the carver grows only by what the program
/// keeps. So keeping small payloads never blocks a port.
#[derive(Default)]
pub(crate) struct Carver {
    pools: Vec<Pool>,
    rest: Option<Buffer>,
}

impl Carver {
    const CHUNK_BYTES: usize = 16 << 10;

    #[inline]
    pub(crate) fn payload(&mut self, bytes: &[u8]) -> Result<Payload, Error> {
        Payload::inline(bytes).map_or_else(|| self.copy(bytes).map(Payload::from), Ok)
    }

    /// A copy of at most a packet's bytes.
    pub(crate) fn copy(&mut self, bytes: &[u8]) -> Result<Buffer, Error> {
        let room = bytes.len().max(1).next_multiple_of(16);
        let mut rest = match self.rest.take().filter(|rest| rest.len() >= room) {
            Some(rest) => rest,
            None => self.chunk()?,
        };
        let mut copy = rest.split_to(room);
        self.rest = Some(rest);
        copy.set_len(bytes.len());
        copy.copy_from_slice(bytes);
        Ok(copy)
    }

    fn chunk(&mut self) -> Result<Buffer, Error> {
        loop {
            if let Some(chunk) = self.pools.iter().find_map(Pool::take) {
                return Ok(chunk);
            }
            self.pools.push(Pool::new(Self::CHUNK_BYTES, 16 << self.pools.len().min(12))?);
        }
    }
}
