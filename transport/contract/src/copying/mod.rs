//! Copying between the port's memory and the program's.
//!
//! The C library's copy is the quickest on most processors. Its `rep movsb` is twice as quick as vector instructions between the cores
//! of AMD's Zen 5. There are three exceptions:
//!
//! - On AMD's earlier processors `rep movsb` is slow between cores. Packets are copied there by a loop of vector instructions.
//! - On those, an ordinary store must also first fetch its line from the core that last read it. A writer that knows that core to be
//!   far away can ask for [non-temporal stores](Stores::NonTemporal).
//! - On Zen 3 `rep movsb` is 11 times as slow if the target lies 1 to 31 bytes after the source within their pages. Such copies
//!   are made in pieces that are too short for it.
#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
mod vectors;

use crate::LARGEST_PACKET_BYTES;
#[cfg(target_arch = "x86_64")]
use vectors::Vectors;

/// A processor compares addresses within pages of this size, whatever those of the system are.
pub const PAGE_BYTES: usize = 4096;
/// The C library copies up to this much with vector instructions, and no copy of this size gains by other means.
pub const SHORT_BYTES: usize = 2048;

/// Other processors have no such loop.
#[cfg(not(target_arch = "x86_64"))]
enum NoVectors {}

#[cfg(not(target_arch = "x86_64"))]
use NoVectors as Vectors;

#[cfg(not(target_arch = "x86_64"))]
impl NoVectors {
    fn if_quicker() -> Option<Self> {
        None
    }

    fn fits_cache(self, _: usize) -> bool {
        match self {}
    }

    unsafe fn copy(self, _: Stores, _: *mut u8, _: *const u8, _: usize) {
        match self {}
    }
}

/// How a copy writes its target.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stores {
    /// Into this core's cache, as any code does.
    Cached,
    /// Straight to memory. That is quicker if the reader's cache is no nearer than memory is.
    NonTemporal,
}

impl Stores {
    /// Whether the two kinds make a difference on this processor.
    pub fn can_differ() -> bool {
        Vectors::if_quicker().is_some()
    }

    /// The stores for a transfer whose ends touch so many bytes in all. If those outgrow the cache, the target would only be read from
    /// memory, to be overwritten.
    #[inline]
    pub fn for_working_set(bytes: usize) -> Self {
        let is_too_large = bytes > LARGEST_PACKET_BYTES
            && Vectors::if_quicker().is_some_and(|vectors| !vectors.fits_cache(bytes));
        if is_too_large { Self::NonTemporal } else { Self::Cached }
    }

    /// The stores for a port that receives and sends so many bytes. Its peers share the cache, and have as many at their ends.
    #[inline]
    pub fn for_exchange(received_bytes: usize, sent_bytes: usize) -> Self {
        Self::for_working_set(2 * (received_bytes + sent_bytes))
    }

    /// As `copy_from_slice`.
    #[inline]
    pub fn copy(self, to: &mut [u8], from: &[u8]) {
        assert!(to.len() == from.len());
        // SAFETY: the two slices have that length, and one of them is exclusive.
        unsafe { self.copy_raw(to.as_mut_ptr(), from.as_ptr(), from.len()) }
    }

    /// The same for memory to which no reference may be made, since another process can change it.
    ///
    /// # Safety
    /// As for `copy_nonoverlapping`.
    #[inline]
    pub unsafe fn copy_raw(self, to: *mut u8, from: *const u8, len: usize) {
        // SAFETY: the caller's duty.
        unsafe {
            if len <= SHORT_BYTES {
                to.copy_from_nonoverlapping(from, len)
            } else {
                self.copy_long(to, from, len)
            }
        }
    }

    /// # Safety
    /// As for `copy_nonoverlapping`.
    unsafe fn copy_long(self, to: *mut u8, from: *const u8, len: usize) {
        let vectors = match self {
            Self::Cached => vectors_for(len).filter(|_| !is_just_after(to, from)),
            Self::NonTemporal => Vectors::if_quicker(),
        };
        if let Some(vectors) = vectors {
            // SAFETY: the caller's duty.
            return unsafe { vectors.copy(self, to, from, len) };
        }
        let piece_bytes = piece_bytes(to, from, len);
        for start in (0..len).step_by(piece_bytes) {
            let count = piece_bytes.min(len - start);
            // SAFETY: the caller's duty, and the piece lies within `len`.
            unsafe { to.add(start).copy_from_nonoverlapping(from.add(start), count) };
        }
    }
}

/// As `copy_from_slice`.
#[inline]
pub fn copy_out(to: &mut [u8], from: &[u8]) {
    Stores::Cached.copy(to, from);
}

/// As `extend_from_slice`.
#[inline]
pub fn append(to: &mut Vec<u8>, from: &[u8]) {
    if from.len() <= SHORT_BYTES {
        return to.extend_from_slice(from);
    }
    to.reserve(from.len());
    let is_slow = is_just_after(to.as_ptr_range().end, from.as_ptr());
    let piece_bytes = if is_slow { SHORT_BYTES } else { from.len() };
    from.chunks(piece_bytes).for_each(|piece| to.extend_from_slice(piece));
}

/// Whether the target lies where `rep movsb` is slow on Zen 3.
#[inline]
pub fn is_just_after(to: *const u8, from: *const u8) -> bool {
    (1..32).contains(&(to.addr().wrapping_sub(from.addr()) % PAGE_BYTES))
}

/// What crosses between cores is no longer than a packet.
#[inline]
fn vectors_for(len: usize) -> Option<Vectors> {
    if len <= LARGEST_PACKET_BYTES { Vectors::if_quicker() } else { None }
}

/// The size of the pieces in which the C library best copies `len` bytes. It is never 0.
#[inline]
pub(crate) fn piece_bytes(to: *const u8, from: *const u8, len: usize) -> usize {
    let is_whole = len > SHORT_BYTES && !is_just_after(to, from) && vectors_for(len).is_none();
    if is_whole { len } else { SHORT_BYTES }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Checks that `copy` writes its target and nothing else, wherever that lies in a page.
    pub(super) fn check_every_lead(copy: impl Fn(&mut [u8], &[u8])) {
        let bytes: Vec<u8> = (0..5000).map(|index| (1 + index % 251) as u8).collect();
        for start in 0..PAGE_BYTES {
            let from = &bytes[start % 67..];
            let mut room = vec![0; bytes.len() + PAGE_BYTES];
            let (before, rest) = room.split_at_mut(start);
            let (to, after) = rest.split_at_mut(from.len());
            copy(to, from);
            assert!(to == from && before.iter().chain(&*after).all(|&byte| byte == 0), "{start}");
        }
    }

    #[test]
    fn an_append_is_whole_at_any_lead() {
        check_every_lead(|to, from| {
            let mut bytes = vec![7];
            append(&mut bytes, from);
            to.copy_from_slice(&bytes[1..]);
        });
    }

    #[test]
    fn a_copy_is_whole_at_any_lead() {
        for stores in [Stores::Cached, Stores::NonTemporal] {
            check_every_lead(|to, from| stores.copy(to, from));
        }
    }
}
