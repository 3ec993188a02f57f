//! How a pool's memory is cut into chunks.
//!
//! A long buffer starts at [`START_IN_PAGE`] of its page. A large `Vec` starts at byte 16 of its own, and on AMD's Zen 3 a copy is
//! 11 times as slow if its target lies [just after](fabric_contract::copying) its source. We cannot change how the kernel or the
//! program copies out of a buffer, but we can keep the two apart.

use std::fmt;

use crate::Error;
use fabric_contract::copying::{PAGE_BYTES, Stores, is_just_after};

/// Where the first buffer starts in its page. The parts of a vector that have round sizes seldom start there.
pub(super) const START_IN_PAGE: usize = 17 * 64;
/// From this size on, buffers are whole pages apart, so that every one starts there.
pub(super) const LONG_BYTES: usize = 64 << 10;

/// Whether this processor would copy a long buffer into `room` [slowly](fabric_contract::copying).
pub(crate) fn is_slow_to_fill_from_buffer(room: &[u8]) -> bool {
    Stores::can_differ()
        && is_just_after(room.as_ptr(), std::ptr::without_provenance(START_IN_PAGE))
}

#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub(super) buffer_bytes: usize,
    /// The buffers that the program can have at once.
    pub(super) count: usize,
    /// Further chunks, which stand in for those that only peers hold.
    pub(super) spares: usize,
}

impl Shape {
    pub(super) fn new(buffer_bytes: usize, count: usize, spares: usize) -> Result<Self, Error> {
        let shape = Self { buffer_bytes, count, spares };
        if buffer_bytes > i32::MAX as usize || count == 0 || shape.chunks() > 1 << 24 {
            let cause = "it needs one buffer, and may have 2²⁴ in all, below 2 GiB each";
            return Err(Error::Usage(shape.refusal(&cause)));
        }
        Ok(shape)
    }

    pub(super) fn refusal(self, cause: &dyn fmt::Display) -> String {
        let Self { buffer_bytes, count, spares } = self;
        let spares = if spares > 0 { format!(" and {spares} spares") } else { String::new() };
        format!("cannot make a pool of {count} buffers{spares} of {buffer_bytes} bytes: {cause}")
    }

    pub(super) fn chunks(self) -> usize {
        self.count.saturating_add(self.spares)
    }

    /// From the start of one chunk to that of the next.
    pub(super) fn stride(self) -> usize {
        let unit_bytes = if self.buffer_bytes < LONG_BYTES { 64 } else { PAGE_BYTES };
        self.buffer_bytes.max(1).next_multiple_of(unit_bytes)
    }

    pub(super) fn bytes(self) -> usize {
        self.stride() * self.chunks()
    }
}
