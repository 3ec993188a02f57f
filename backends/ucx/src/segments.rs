//! The memory of a port's windows.
//!
//! UCX must allocate it, so that the ports of one node can map each other's. Each allocation is a System V segment, of
//! which a whole machine has 4,096. So windows share segments. A new segment adds up to half of what the port holds, so
//! their number grows with the logarithm of the windows'. A segment is given back with its last window.

use std::collections::HashMap;
use std::ops::Range;
use std::ptr::null_mut;

use fabric_contract::Exposure;
use ucx_sys::*;

use crate::remote;
use crate::status::call;

const LEAST_SEGMENT_BYTES: usize = 1 << 20;
/// Parts start at multiples of this, so that no two share a page.
const ALIGNMENT_BYTES: usize = 4096;

/// The free ranges of a segment, in order. No two touch.
#[derive(Default)]
struct Holes(Vec<Range<usize>>);

impl Holes {
    /// Takes `len` bytes from the first hole that has them.
    fn take(&mut self, len: usize) -> Option<Range<usize>> {
        let index = self.0.iter().position(|hole| hole.len() >= len)?;
        let start = self.0[index].start;
        self.0[index].start += len;
        if self.0[index].is_empty() {
            self.0.remove(index);
        }
        Some(start..start + len)
    }

    fn give_back(&mut self, range: Range<usize>) {
        let first = self.0.partition_point(|hole| hole.end < range.start);
        let end = self.0.partition_point(|hole| hole.start <= range.end);
        let join = |a: Range<usize>, b: Range<usize>| a.start.min(b.start)..a.end.max(b.end);
        let joined = self.0.drain(first..end).fold(range, join);
        self.0.insert(first, joined);
    }
}

struct Segment {
    region: ucp_mem_h,
    start: *mut u8,
    len: usize,
    holes: Holes,
}

impl Segment {
    /// # Safety
    /// The context is open.
    unsafe fn allocate(context: ucp_context_h, len: usize) -> Result<Self, String> {
        let params = ucp_mem_map_params_t {
            field_mask: UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS,
            length: len,
            flags: UCP_MEM_MAP_ALLOCATE,
            ..Default::default()
        };
        let mut found =
            ucp_mem_attr_t { field_mask: UCP_MEM_ATTR_FIELD_ADDRESS, ..Default::default() };
        let mut region = null_mut();
        // SAFETY: the caller's duty, and the region is used only once it is made.
        unsafe {
            call!(ucp_mem_map(context, &params, &mut region))?;
            call!(ucp_mem_query(region, &mut found))?;
        }
        let mut holes = Holes::default();
        holes.give_back(0..len);
        Ok(Self { region, start: found.address.cast(), len, holes })
    }
}

/// A port's parts of windows. Every method is given the port's context, which must be open.
#[derive(Default)]
pub(crate) struct Segments {
    segments: Vec<Segment>,
    /// By the window's id: the region of its segment, and its bytes there.
    parts: HashMap<u32, (ucp_mem_h, Range<usize>)>,
}

impl Segments {
    /// The size of a new segment, for a part of `len` bytes and others like it.
    fn next_segment_bytes(&self, len: usize) -> usize {
        let held_bytes: usize = self.segments.iter().map(|segment| segment.len).sum();
        let wanted_bytes = (held_bytes / 2).min(len.saturating_mul(self.parts.len()));
        (wanted_bytes.max(LEAST_SEGMENT_BYTES) / len).max(1) * len
    }

    /// Makes a zeroed part, which lasts until it is closed.
    pub(crate) unsafe fn open(
        &mut self,
        context: ucp_context_h,
        id: u32,
        len: usize,
    ) -> Result<Exposure, String> {
        let len = len.max(1).checked_next_multiple_of(ALIGNMENT_BYTES).ok_or("it is too large")?;
        loop {
            for segment in &mut self.segments {
                let Some(range) = segment.holes.take(len) else { continue };
                let start = segment.start.wrapping_add(range.start);
                self.parts.insert(id, (segment.region, range));
                // SAFETY: the bytes lie in the segment, which is mapped, and no open window has them.
                unsafe {
                    start.write_bytes(0, len);
                    return Ok(Exposure {
                        start,
                        key: remote::pack(context, segment.region, start)?,
                    });
                }
            }
            // SAFETY: the caller's duty.
            let allocate = |len| unsafe { Segment::allocate(context, len) };
            let segment = match self.next_segment_bytes(len) {
                roomy if roomy > len => allocate(roomy).or_else(|_| allocate(len)),
                _ => allocate(len),
            };
            self.segments.push(segment?);
        }
    }

    /// Returns whether it went well.
    ///
    /// # Safety
    /// No port uses the part any more.
    pub(crate) unsafe fn close(&mut self, context: ucp_context_h, id: u32) -> bool {
        let Some((region, range)) = self.parts.remove(&id) else { return true };
        let index = self.segments.iter().position(|segment| segment.region == region);
        let index = index.expect("a segment outlasts its parts");
        let segment = &mut self.segments[index];
        segment.holes.give_back(range);
        if segment.holes.0[0].len() < segment.len {
            return true;
        }
        // SAFETY: the caller's duty, and the segment has no other part.
        unsafe { ucp_mem_unmap(context, self.segments.remove(index).region) == UCS_OK }
    }

    /// Forgets all parts, and returns the regions that the caller must unmap.
    pub(crate) fn take_regions(&mut self) -> impl Iterator<Item = ucp_mem_h> + use<> {
        std::mem::take(self).segments.into_iter().map(|segment| segment.region)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_that_are_given_back_join_their_neighbours() {
        let mut holes = Holes::default();
        holes.give_back(0..10);
        let [first, second, third] = [2, 3, 5].map(|len| holes.take(len).unwrap());
        assert_eq!(holes.take(1), None);
        holes.give_back(third);
        holes.give_back(first);
        assert_eq!(holes.take(6), None);
        holes.give_back(second);
        assert_eq!(holes.take(10), Some(0..10));
    }
}
