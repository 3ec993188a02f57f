//! One port's ends of the rings: the reader of each of its own, and a writer for each peer that it has sent to.
//!
//! A record's mark has its kind and the length of its [body](crate::record).
//!
//! A port that is about to sleep sets a flag on its card, and then looks at its rings. A sender publishes, and then looks at
//! that flag. Each has a full fence between the two, so at least one of them sees the other.

use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use bytemuck::Zeroable;
use fabric_contract::copying::Stores;

use crate::distance::Distance;
use crate::record::{body_at, lines_for, prefetch_for_next, prefetch_record, prefetch_to_read};
use crate::ring::{Reader, RingMemory, Writer};
use crate::segment::{Card, MappedRing, Segment};

/// Wakes the port with this number.
pub(crate) type Bells = Arc<dyn Fn(u32) + Send + Sync>;

/// The way to one peer.
struct Outlet {
    ring: MappedRing,
    writer: Writer,
    card: *const Card,
    distance: Distance,
}

pub(crate) struct Mesh {
    me: u32,
    /// It keeps all the pointers here valid.
    segment: Arc<Segment>,
    are_rings_shared: bool,
    pub(crate) bells: Bells,
    /// Its pages are untouched until one of their peers is met.
    outlets: Vec<Option<Box<Outlet>>>,
    inlets: Box<[(MappedRing, Reader)]>,
    /// The inlet that the last record came from, and the lines of that until they are released.
    last_inlet: usize,
    lines_in_hand: u64,
}

// SAFETY: the pointers lead into the segment, which belongs to no thread.
unsafe impl Send for Mesh {}

impl Mesh {
    /// # Safety
    /// No other mesh is made for this port of the segment, in any process.
    pub(crate) unsafe fn new(segment: Arc<Segment>, me: u32, bells: Bells) -> Self {
        let layout = segment.layout;
        // SAFETY: the mesh keeps the segment.
        let inlet = |number| (unsafe { segment.ring(me, number) }, Reader::default());
        Self {
            me,
            are_rings_shared: layout.are_rings_shared(),
            bells,
            outlets: bytemuck::zeroed_vec(layout.ports as usize),
            inlets: (0..layout.rings).map(inlet).collect(),
            last_inlet: 0,
            lines_in_hand: 0,
            segment,
        }
    }

    #[inline]
    pub(crate) fn me(&self) -> u32 {
        self.me
    }

    pub(crate) fn card(&self, port: u32) -> &Card {
        self.segment.card(port)
    }

    /// Sends a record whose body `write` fills, unless there is no room for it now. Its `kind` is not 0.
    #[inline(always)]
    pub(crate) fn send(
        &mut self,
        peer: u32,
        kind: u8,
        body_bytes: usize,
        write: impl FnOnce(&mut [u8], Stores),
    ) -> bool {
        let Outlet { ring, writer, card, distance } = &mut **self.outlets[peer as usize]
            .get_or_insert_with(|| first_contact(&self.segment, self.me, peer));
        let ring = *ring;
        let lines = lines_for(body_bytes);
        if self.are_rings_shared && !writer.try_lock(ring) {
            return false;
        }
        let position = writer.reserve(ring, lines);
        if let Some(position) = position {
            let stores = distance.stores(body_bytes, || writer.follow_reader(ring));
            let start = body_at(ring, position, body_bytes);
            // SAFETY: the lines are consecutive, and this writer's alone until it publishes them.
            write(unsafe { std::slice::from_raw_parts_mut(start, body_bytes) }, stores);
            writer.publish(ring, lines, (body_bytes as u64) << 8 | u64::from(kind));
        }
        if self.are_rings_shared {
            writer.unlock(ring);
        }
        // A peer that sends at the same time may have its record there already. That line can travel during the fence.
        let (inlet, reader) = &self.inlets[self.last_inlet];
        prefetch_to_read(inlet.line(reader.position() + self.lines_in_hand));
        // Even a record that has found no room may have published a gap, which only its reader can remove.
        fence(Ordering::SeqCst);
        // SAFETY: the card lies in the segment.
        let is_asleep = unsafe { &(**card).is_asleep };
        if is_asleep.load(Ordering::Relaxed) != 0 && is_asleep.swap(0, Ordering::Relaxed) != 0 {
            (self.bells)(peer);
        }
        if let Some(position) = position.filter(|_| !self.are_rings_shared) {
            prefetch_for_next(ring, position, lines);
        }
        position.is_some()
    }

    /// The kind and the body of the next record. That is valid until the next call of this or of [`sleep`](Self::sleep).
    #[inline(always)]
    pub(crate) fn next(&mut self) -> Option<(u8, *const [u8])> {
        self.release();
        // The rings take turns, so that no sender starves another.
        let mut index = self.last_inlet;
        for _ in 0..self.inlets.len() {
            index = if index + 1 == self.inlets.len() { 0 } else { index + 1 };
            let (ring, reader) = &mut self.inlets[index];
            let Some((position, mark)) = reader.peek(*ring) else { continue };
            let body_bytes = (mark >> 8) as usize;
            let lines = lines_for(body_bytes);
            assert!((position & (ring.lines() - 1)) + lines <= ring.lines());
            self.last_inlet = index;
            self.lines_in_hand = lines;
            prefetch_record(*ring, position, lines);
            let start = body_at(*ring, position, body_bytes);
            return Some((mark as u8, std::ptr::slice_from_raw_parts(start, body_bytes)));
        }
        None
    }

    #[inline(always)]
    fn release(&mut self) {
        if self.lines_in_hand > 0 {
            let (ring, reader) = &mut self.inlets[self.last_inlet];
            reader.release(*ring, std::mem::take(&mut self.lines_in_hand));
        }
    }

    /// Whether a record has come beside the one in hand.
    #[inline]
    pub(crate) fn has_record(&self) -> bool {
        self.inlets.iter().enumerate().any(|(index, (ring, reader))| {
            reader.has_more(*ring, if index == self.last_inlet { self.lines_in_hand } else { 0 })
        })
    }

    /// Runs `sleep` unless a record has come. One that comes meanwhile rings this port's bell.
    pub(crate) fn sleep<T>(&mut self, sleep: impl FnOnce() -> T) -> Option<T> {
        self.release();
        self.segment.card(self.me).is_asleep.store(1, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        let result = (!self.has_record()).then(sleep);
        self.segment.card(self.me).is_asleep.store(0, Ordering::Relaxed);
        result
    }
}

#[cold]
fn first_contact(segment: &Segment, me: u32, peer: u32) -> Box<Outlet> {
    // SAFETY: the mesh keeps the segment for as long as its outlets.
    let ring = unsafe { segment.ring(peer, segment.layout.ring_of(me, peer)) };
    let card = segment.card(peer);
    Box::new(Outlet { ring, writer: Writer::zeroed(), card, distance: Distance::default() })
}
