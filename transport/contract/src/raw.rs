//! A fabric library with none of the protocol, as the baseline of benchmarks.
#![allow(unsafe_code)]

use std::ops::Range;

use crate::{Access, Error, Mapping};

/// The most sends, and the most receives, that may be pending at once.
pub const RAW_PENDING: usize = 17_000;
/// The tag of receives that stand idle for long. A library that is asked about each receive is asked about few of these.
pub const IDLE_TAG: u32 = crate::MAX_TAG;

/// Operations that are pending.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct InFlight {
    pub sends: usize,
    pub receives: usize,
}

/// Tagged sends and receives within one registered buffer, written as a vendor's benchmark would.
/// Peers are ranks, and tags are at most [`MAX_TAG`](crate::MAX_TAG).
pub trait Raw {
    /// What peers need to reach this endpoint. It is empty if the library knows the way by itself.
    fn address(&self) -> Vec<u8>;
    /// Takes every rank's address. Each is resolved on first use.
    fn set_addresses(&mut self, addresses: Vec<Vec<u8>>);
    /// Starts a send.
    fn send(&mut self, peer: u32, tag: u32, bytes: Range<usize>) -> Result<(), String>;
    /// Posts a receive, from one peer or from any.
    fn receive(&mut self, peer: Option<u32>, tag: u32, bytes: Range<usize>) -> Result<(), String>;
    /// Sends by the library's blocking call. Returns `None` if it has none.
    fn send_blocking(
        &mut self,
        _peer: u32,
        _tag: u32,
        _bytes: Range<usize>,
    ) -> Option<Result<(), String>> {
        None
    }
    /// The same for a receive.
    fn receive_blocking(
        &mut self,
        _peer: u32,
        _tag: u32,
        _bytes: Range<usize>,
    ) -> Option<Result<(), String>> {
        None
    }
    /// Whether a receive from any peer finds a message that arrived before it.
    fn matches_backlog(&self) -> bool {
        true
    }
    /// Whether messages still arrive behind one that no receive matches.
    fn passes_unmatched(&self) -> bool {
        true
    }
    /// The most receives that may be posted, and the most messages that may wait for theirs.
    fn room(&self) -> usize {
        RAW_PENDING
    }
    /// Opens a window of `len` bytes, on all ranks together. Returns what peers attach with, unless the library cannot.
    fn open_window(&mut self, len: usize) -> Result<Option<Vec<u8>>, String>;
    /// Makes the window of `peer` the target of accesses.
    ///
    /// # Safety
    /// The key is what that peer's `open_window` returned, for the same length, and the window stays open.
    unsafe fn attach(&mut self, peer: u32, key: &[u8]) -> Result<(), String>;
    /// Starts an access to the start of the target. It counts as a pending send until `flush`.
    fn access(&mut self, access: Access, bytes: Range<usize>) -> Result<(), String>;
    /// Waits until the accesses have taken effect.
    fn flush(&mut self) -> Result<(), String>;
    /// Drives the library once.
    fn progress(&mut self) -> Result<InFlight, String>;
    /// The buffer, which no operation may be using.
    fn bytes(&mut self) -> &mut [u8];
}

/// The buffer of a [`Raw`] endpoint, and the count of operations on it. It is leaked if any is pending
/// when it is dropped.
pub struct RawMemory {
    buffer: Option<Mapping>,
    pending: InFlight,
}

impl RawMemory {
    /// Page-aligned memory.
    pub fn new(bytes: usize) -> Result<Self, Error> {
        Ok(Self { buffer: Some(Mapping::new(bytes)?), pending: InFlight::default() })
    }

    /// The bytes, which no operation may be using.
    pub fn bytes(&mut self) -> &mut [u8] {
        assert_eq!(self.pending, InFlight::default());
        // SAFETY: the pages are this value's own, and no operation is using them.
        unsafe { &mut *self.pages() }
    }

    #[inline]
    fn pages(&self) -> *mut [u8] {
        self.buffer.as_ref().expect("the buffer stays until the drop").bytes()
    }

    /// The start of `bytes`.
    #[inline]
    pub fn start(&self, bytes: &Range<usize>) -> *mut u8 {
        let pages = self.pages();
        assert!(bytes.start <= bytes.end && bytes.end <= pages.len());
        assert!(self.pending.sends < RAW_PENDING && self.pending.receives < RAW_PENDING);
        pages.cast::<u8>().wrapping_add(bytes.start)
    }

    /// The start of the span of an access to a window of `window_bytes`.
    #[inline]
    pub fn start_of_access(
        &self,
        access: Access,
        bytes: &Range<usize>,
        window_bytes: usize,
    ) -> *mut u8 {
        let is_atomic = matches!(access, Access::FetchAdd | Access::CompareSwap);
        assert!(
            !is_atomic
                || bytes.len() == size_of::<crate::Operands>() && bytes.start.is_multiple_of(8)
        );
        assert!(bytes.len() <= window_bytes);
        self.start(bytes)
    }

    /// The count of operations.
    ///
    /// # Safety
    /// The caller keeps it true.
    #[inline]
    pub unsafe fn pending(&mut self) -> &mut InFlight {
        &mut self.pending
    }
}

impl Drop for RawMemory {
    fn drop(&mut self) {
        std::mem::forget(self.buffer.take_if(|_| self.pending != InFlight::default()));
    }
}

/// The match bits of a message on fabrics with no source, and those that a receive ignores.
#[inline]
pub fn raw_bits(source: Option<u32>, tag: u32) -> (u64, u64) {
    (
        u64::from(source.unwrap_or(0)) << 16 | u64::from(tag),
        if source.is_some() { 0 } else { 0xff_ffff << 16 },
    )
}
