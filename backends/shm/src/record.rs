//! Where a record's body lies in the lines of a [ring](crate::ring), and when those lines are fetched.
//!
//! A message takes as long as the transfers of lines between cores that must follow each other. The reader polls the line with
//! the mark, and so takes it from the writer whenever that pauses.
//!
//! - A short body follows its mark in the same line, and is written with no pause.
//! - A medium body starts in the next line. The mark's line is then written once, and not before and after the body.
//! - A long body follows its mark too. Copying it outlasts one more transfer.

use std::ops::Range;

use crate::segment::{LINE_BYTES, MappedRing};

pub(crate) const MARK_BYTES: usize = size_of::<u64>();

const SHORT_LINES: u64 = 4;
const MEDIUM_BYTES: Range<usize> = SHORT_LINES as usize * LINE_BYTES - MARK_BYTES + 1..2112;
/// The first lines of a record are asked for at once. Otherwise the reader would wait for each after it has parsed the first.
const PREFETCHED_LINES: u64 = 128;

#[inline(always)]
fn body_offset(body_bytes: usize) -> usize {
    if MEDIUM_BYTES.contains(&body_bytes) { LINE_BYTES } else { MARK_BYTES }
}

#[inline(always)]
pub(crate) fn lines_for(body_bytes: usize) -> u64 {
    (body_offset(body_bytes) + body_bytes).div_ceil(LINE_BYTES) as u64
}

#[inline(always)]
pub(crate) fn body_at(ring: MappedRing, position: u64, body_bytes: usize) -> *mut u8 {
    ring.line(position).wrapping_add(body_offset(body_bytes))
}

/// For the reader, which has found a record of so many lines.
#[inline(always)]
pub(crate) fn prefetch_record(ring: MappedRing, position: u64, lines: u64) {
    (1..lines.min(PREFETCHED_LINES)).for_each(|line| prefetch_to_read(ring.line(position + line)));
}

/// For the writer, which has published one. A next one of that size then finds its lines at hand, but for the one that is polled.
/// Taking more than a few would delay this record.
#[inline(always)]
pub(crate) fn prefetch_for_next(ring: MappedRing, position: u64, lines: u64) {
    let count = if lines <= SHORT_LINES { lines } else { 1 };
    for line in 0..count {
        prefetch_to_write(ring.line(position + lines + 1 + line));
    }
}

#[inline(always)]
pub(crate) fn prefetch_to_read(_line: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 has the instruction, and it accesses nothing.
    unsafe {
        std::arch::x86_64::_mm_prefetch(_line.cast(), std::arch::x86_64::_MM_HINT_T0)
    };
}

#[inline(always)]
fn prefetch_to_write(_line: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the instruction accesses nothing, and the processors from before it (Haswell and older) ignore it.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) _line, options(nostack, readonly, preserves_flags))
    };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_body_lies_behind_its_mark_and_ends_in_the_last_of_its_lines() {
        for body_bytes in 1..=4096 {
            let end = body_offset(body_bytes) + body_bytes;
            let spare_bytes = lines_for(body_bytes) as usize * LINE_BYTES - end;
            assert!(body_offset(body_bytes) >= MARK_BYTES && spare_bytes < LINE_BYTES);
            assert!(lines_for(body_bytes) >= lines_for(body_bytes - 1));
        }
    }
}
