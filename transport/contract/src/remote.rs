//! The part of the contract that reaches a peer's memory.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::fmt;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering};

use bytemuck::{Pod, Zeroable};

use crate::{Fault, forced};

/// The most accesses to remote memory that a port has under way.
pub const MOST_ACCESSES: usize = 64;

/// An operation on a peer's memory. It completes once it has taken effect there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Access {
    /// Copies the span there.
    Put,
    /// Fills the span from there.
    Get,
    /// Adds to a word. The span holds [`Operands`].
    FetchAdd,
    /// Replaces a word that has the expected value. The span holds [`Operands`].
    CompareSwap,
}

/// The span of an atomic access.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Operands {
    /// What to add, or to store.
    pub operand: u64,
    /// What a swap must find.
    pub expected: u64,
    /// Gets the word as it was.
    pub found: u64,
}

/// Who carries out an access.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Support {
    /// The protocol, by a request that the target's port answers.
    #[default]
    Emulated,
    /// The fabric library, while the target polls it.
    Assisted,
    /// The fabric alone.
    Direct,
}

/// How a fabric reaches remote memory. It must be the same on every port.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RemoteSupport {
    /// Puts into a window. If they are emulated, so is every access to a window.
    pub put: Support,
    /// Gets from a window.
    pub get: Support,
    /// Atomic accesses to a window.
    pub atomics: Support,
    /// Gets from a published buffer.
    pub published: Support,
}

impl RemoteSupport {
    /// The same for every access.
    pub fn all(support: Support) -> Self {
        Self { put: support, get: support, atomics: support, published: support }
    }

    /// This, unless a test asks for emulation.
    pub fn unless_forced(self) -> Self {
        if forced("emulate") { Self::default() } else { self }
    }

    /// Who carries out this access to a window.
    pub fn of_window(self, access: Access) -> Support {
        match access {
            Access::Put => self.put,
            Access::Get => self.get,
            Access::FetchAdd | Access::CompareSwap => self.atomics,
        }
    }
}

impl fmt::Display for RemoteSupport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let accesses = [
            ("put", self.put),
            ("get", self.get),
            ("atomics", self.atomics),
            ("published get", self.published),
        ];
        let ways = [
            (Support::Direct, "native"),
            (Support::Assisted, "native while the target polls"),
            (Support::Emulated, "emulated"),
        ];
        let mut separator = "";
        for (support, way) in ways {
            let names: Vec<_> =
                accesses.iter().filter(|its| its.1 == support).map(|its| its.0).collect();
            if !names.is_empty() {
                write!(f, "{separator}{}: {way}", names.join(", "))?;
                separator = "; ";
            }
        }
        Ok(())
    }
}

/// What a peer needs to reach registered memory.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable, serde::Serialize, serde::Deserialize,
)]
#[repr(C)]
pub struct RemoteKey {
    /// Where the bytes start, as the fabric counts.
    pub address: u64,
    /// The key of their region.
    pub key: u64,
}

impl RemoteKey {
    /// The key of memory that is reached by its address alone.
    pub fn of_address(start: *mut u8) -> Self {
        Self { address: start.expose_provenance() as u64, key: 0 }
    }

    /// The address, for a key that [`of_address`](Self::of_address) has made in this process.
    pub fn pointer(self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.address as usize)
    }

    /// The form in which it travels.
    pub fn pack(self) -> Vec<u8> {
        bytemuck::bytes_of(&self).to_vec()
    }

    /// The key that `packed` starts with, and the bytes after it.
    pub fn unpack(packed: &[u8]) -> Result<(Self, &[u8]), Fault> {
        let (key, rest) = packed
            .split_at_checked(size_of::<Self>())
            .ok_or_else(|| "the key of a peer's memory was cut".to_owned())?;
        Ok((bytemuck::pod_read_unaligned(key), rest))
    }
}

/// A port's own part of a window, open to its peers.
pub struct Exposure {
    /// The memory that was offered, or as much of the library's own. It is zeroed, and aligned to 8 bytes at least.
    pub start: *mut u8,
    /// What peers attach with. It is not empty.
    pub key: Vec<u8>,
}

impl Exposure {
    /// The offered memory, for peers in this process.
    pub fn by_address(offered: *mut [u8]) -> Self {
        Self { start: offered.cast(), key: RemoteKey::of_address(offered.cast()).pack() }
    }
}

/// A peer's memory, ready for access.
#[derive(Clone, Copy)]
pub struct Attachment {
    /// Its first byte.
    pub key: RemoteKey,
    /// The same, if this process has it mapped. Puts and gets are then plain copies.
    pub mapping: Option<NonNull<u8>>,
}

unsafe extern "C" {
    fn memmove(to: *mut c_void, from: *const c_void, len: usize) -> *mut c_void;
}

/// The compiler cannot tell what a call through this does. So it assumes as little of the memory as it does when a
/// fabric library makes the copy, and another process may write there meanwhile.
static FOREIGN_COPY: unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void =
    memmove;

/// Copies through [`FOREIGN_COPY`].
///
/// # Safety
/// Both are valid for `len` bytes, and no reference to `to` is live.
#[inline]
unsafe fn copy(to: *mut u8, from: *const u8, len: usize) {
    let piece_bytes = crate::copying::piece_bytes(to, from, len);
    let mut start = 0;
    while start < len {
        let piece_bytes = piece_bytes.min(len - start);
        // SAFETY: the static is never written, and the piece lies within the caller's `len`.
        unsafe {
            let foreign_copy = (&raw const FOREIGN_COPY).read_volatile();
            foreign_copy(to.add(start).cast(), from.add(start).cast(), piece_bytes);
        }
        start += piece_bytes;
    }
}

impl Access {
    /// Carries the access out, between `own`, which is its span, and `target`.
    ///
    /// # Safety
    /// Both are valid for the access, and no reference to what it writes is live. An atomic access is aligned.
    #[inline]
    pub unsafe fn apply(self, own: *mut u8, len: usize, target: *mut u8) {
        // SAFETY: the caller's duty.
        unsafe {
            let operands = own.cast::<Operands>();
            let word = || AtomicU64::from_ptr(target.cast());
            match self {
                Self::Put => copy(target, own, len),
                Self::Get => copy(own, target, len),
                Self::FetchAdd => {
                    (*operands).found = word().fetch_add((*operands).operand, Ordering::SeqCst);
                }
                Self::CompareSwap => {
                    let Operands { operand, expected, .. } = *operands;
                    let (Ok(found) | Err(found)) = word().compare_exchange(
                        expected,
                        operand,
                        Ordering::SeqCst,
                        Ordering::SeqCst,
                    );
                    (*operands).found = found;
                }
            }
        }
    }

    /// The bytes of the target that it touches, if its span has `len`.
    #[inline]
    pub fn target_bytes(self, len: usize) -> usize {
        if matches!(self, Self::Put | Self::Get) { len } else { size_of::<u64>() }
    }
}
