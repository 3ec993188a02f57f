//! The memory that the ports of a node share.
//!
//! Each port has an *inbox* there: a card, and a fixed number of rings. On a small node every sender has a ring to itself. On
//! a larger one senders share them. So an inbox has a fixed size, and an idle poll reads a fixed number of lines, however many
//! ports there are. Pages take memory only once they are touched.

use std::sync::atomic::{AtomicU64, Ordering};

use memmap2::MmapRaw;

use crate::ring::{RingMemory, Word};

pub(crate) const LINE_BYTES: usize = 64;
/// Words that different sides write lie this far apart, since processors fetch lines in pairs.
pub(crate) const APART_BYTES: usize = 2 * LINE_BYTES;
/// A ring starts with its head and its tail.
pub(crate) const RING_HEADER_BYTES: usize = 2 * APART_BYTES;
/// The powers of two leave 18 different remainders by this. So the partners of a collective rarely share a ring.
const MOST_RINGS: u32 = 19;
/// A large ring holds all that its sender's credit allows, so its messages never wait for its next poll.
const LARGE_RING_BYTES: usize = 512 << 10;
const SMALL_RING_BYTES: usize = 256 << 10;

/// What a port tells the others of itself.
#[repr(C, align(128))]
pub(crate) struct Card {
    /// Whether a sender must wake it.
    pub(crate) is_asleep: AtomicU64,
    /// Its process's id, and an address there that holds `proof`.
    pub(crate) pid: AtomicU64,
    pub(crate) proof_address: AtomicU64,
    pub(crate) proof: AtomicU64,
    /// Which parts of the payload that it is reading are left for it and its sender to claim.
    pub(crate) claims: AtomicU64,
}

/// Where everything lies, for some number of ports.
#[derive(Clone, Copy)]
pub(crate) struct Layout {
    pub(crate) ports: u32,
    pub(crate) rings: u32,
    ring_bytes: usize,
}

impl Layout {
    /// A sender that died with the lock of a shared ring would block the others. So in a job that outlives its ranks, none is shared.
    pub(crate) fn new(ports: u32, outlives_ranks: bool) -> Self {
        let rings = if outlives_ranks { ports } else { ports.min(MOST_RINGS) };
        Self {
            ports,
            rings,
            ring_bytes: if Self::is_large(ports) { SMALL_RING_BYTES } else { LARGE_RING_BYTES },
        }
    }

    /// Whether a node of so many ports has small rings.
    pub(crate) fn is_large(ports: u32) -> bool {
        ports > MOST_RINGS
    }

    fn inbox_bytes(self) -> usize {
        size_of::<Card>() + self.rings as usize * (RING_HEADER_BYTES + self.ring_bytes)
    }

    /// The segment starts with the end of the windows, and the inboxes follow.
    pub(crate) fn bytes(self) -> usize {
        APART_BYTES + self.ports as usize * self.inbox_bytes()
    }

    /// Which of the receiver's rings a sender writes.
    pub(crate) fn ring_of(self, sender: u32, receiver: u32) -> u32 {
        (sender + self.ports - receiver) % self.ports % self.rings
    }

    #[inline]
    pub(crate) fn are_rings_shared(self) -> bool {
        self.ports > self.rings
    }
}

pub(crate) struct Segment {
    map: MmapRaw,
    pub(crate) layout: Layout,
}

impl Segment {
    /// The mapping was all zeroes when it was made, and is used only as a segment of this layout.
    pub(crate) fn new(map: MmapRaw, layout: Layout) -> Self {
        assert!(map.len() >= layout.bytes());
        // A huge page would fill the rings that are never used.
        #[cfg(target_os = "linux")]
        let _ = map.advise(memmap2::Advice::NoHugePage);
        Self { map, layout }
    }

    /// The bytes that windows have taken of the file, beyond the segment.
    #[cfg(target_os = "linux")]
    pub(crate) fn window_bytes(&self) -> &AtomicU64 {
        // SAFETY: the mapping starts on a page, and this word is only ever used atomically.
        unsafe { AtomicU64::from_ptr(self.map.as_mut_ptr().cast()) }
    }

    #[inline]
    fn inbox(&self, port: u32) -> *mut u8 {
        assert!(port < self.layout.ports);
        self.map.as_mut_ptr().wrapping_add(APART_BYTES + port as usize * self.layout.inbox_bytes())
    }

    #[inline]
    pub(crate) fn card(&self, port: u32) -> &Card {
        // SAFETY: an inbox lies in the mapping, is aligned for a card and starts with one, all of which is atomic.
        unsafe { &*self.inbox(port).cast() }
    }

    /// # Safety
    /// The result is used only while the segment lives.
    pub(crate) unsafe fn ring(&self, port: u32, number: u32) -> MappedRing {
        assert!(number < self.layout.rings);
        let ring_bytes = self.layout.ring_bytes;
        let offset = size_of::<Card>() + number as usize * (RING_HEADER_BYTES + ring_bytes);
        // SAFETY: the ring lies in the inbox, and the rest is the caller's duty.
        unsafe { MappedRing::new(self.inbox(port).wrapping_add(offset), ring_bytes) }
    }
}

/// A ring in a segment that is alive.
#[derive(Clone, Copy)]
pub(crate) struct MappedRing {
    start: *mut u8,
    lines: u64,
}

// SAFETY: it points into a segment, which belongs to no thread.
unsafe impl Send for MappedRing {}

impl MappedRing {
    /// # Safety
    /// A header and then `ring_bytes`, a power of two, lie at this start of a line. They stay mapped while the result is used.
    pub(crate) unsafe fn new(start: *mut u8, ring_bytes: usize) -> Self {
        Self { start, lines: (ring_bytes / LINE_BYTES) as u64 }
    }

    /// The start of the line at this position.
    #[inline]
    pub(crate) fn line(self, position: u64) -> *mut u8 {
        let index = (position & (self.lines - 1)) as usize;
        self.start.wrapping_add(RING_HEADER_BYTES + index * LINE_BYTES)
    }

    #[inline]
    fn word(&self, word: Word) -> &AtomicU64 {
        let address = match word {
            Word::Mark(position) => self.line(position),
            Word::Head => self.start,
            Word::Tail => self.start.wrapping_add(APART_BYTES),
        };
        // SAFETY: the word is aligned, and lies in the ring. A mark's place may hold a body at other times, whose plain
        // accesses the ring orders with these.
        unsafe { AtomicU64::from_ptr(address.cast()) }
    }
}

impl RingMemory for MappedRing {
    #[inline]
    fn lines(self) -> u64 {
        self.lines
    }

    #[inline]
    fn load(self, word: Word, ordering: Ordering) -> u64 {
        self.word(word).load(ordering)
    }

    #[inline]
    fn store(self, word: Word, value: u64, ordering: Ordering) {
        self.word(word).store(value, ordering);
    }

    #[inline]
    fn fetch_or(self, word: Word, bits: u64, ordering: Ordering) -> u64 {
        self.word(word).fetch_or(bits, ordering)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_inbox_has_a_fixed_size_however_many_ports_there_are() {
        for ports in [20, 128, 4096] {
            assert!(Layout::new(ports, false).bytes() / ports as usize <= 5 << 20, "{ports}");
        }
    }

    #[test]
    fn senders_have_rings_of_their_own_unless_the_layout_says_that_they_share() {
        for ports in 1..40 {
            let layout = Layout::new(ports, false);
            let mut rings: Vec<_> =
                (0..ports).map(|sender| layout.ring_of(sender, ports / 2)).collect();
            rings.sort_unstable();
            rings.dedup();
            assert_eq!(rings.len() < ports as usize, layout.are_rings_shared());
        }
    }
}
