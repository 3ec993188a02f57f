//! The members of one collective call, and the transfers between them.

use std::collections::VecDeque;
use std::slice::Chunks;
use std::sync::Arc;

use bytemuck::Pod;

use super::{Directly, Intent, Leaving, Locality, Pieces, Received, Wires};
use crate::{Address, Error, Payload};
use fabric_contract::copying::{Stores, copy_out};

/// At least this much data can travel in the first exchange.
const LEAST_SHORT_BYTES: usize = 8 << 10;
/// An exchange sends so many chunks more than it has received.
const CHUNKS_AHEAD: usize = 3;
/// A member waits while so many of its chunks have not left. They are more than it sends ahead, so the slowest member of
/// an exchange never waits for a chunk that its target has yet to ask for.
const CHUNKS_UNDER_WAY: usize = 8;
const _: () = assert!(CHUNKS_AHEAD < CHUNKS_UNDER_WAY);

/// The members of a collective.
#[derive(Clone)]
pub(crate) struct Roster {
    /// The peer at each position, unless the members are the whole job.
    pub(crate) peers: Option<Arc<[u32]>>,
    pub(crate) locality: Option<Arc<Locality>>,
    /// This port's position, and how many there are.
    pub(crate) me: usize,
    pub(crate) size: usize,
    pub(crate) ports_a_rank: u32,
    /// Long data travels in chunks of this size, so that copying it out, moving it and copying it in overlap.
    pub(crate) chunk_bytes: usize,
    /// The most that travels with no rendezvous.
    pub(crate) burst_bytes: usize,
}

/// One member's part in a collective. Members are named by their position in the group.
pub(crate) struct Team<W: Wires> {
    pub(super) wires: W,
    roster: Roster,
    pub(super) intent: Intent,
    pub(crate) me: usize,
    pub(crate) size: usize,
    pub(crate) scratch: Box<Scratch<W::Departure>>,
}

/// Memory that one collective can pass on to the next, so that a call allocates nothing but its result.
pub(crate) struct Scratch<D> {
    /// The chunks that have not left, oldest first, and the other messages.
    chunks: VecDeque<Leaving<D>>,
    others: Vec<Leaving<D>>,

    /// For the algorithm.
    pub(super) bytes: Vec<u8>,
    pub(super) counts: Vec<u64>,
}

impl<D> Default for Scratch<D> {
    fn default() -> Self {
        Self { chunks: VecDeque::new(), others: Vec::new(), bytes: Vec::new(), counts: Vec::new() }
    }
}

impl<W: Wires> Team<W> {
    pub(crate) fn new(wires: W, roster: Roster, intent: Intent) -> Self {
        Self::with_scratch(wires, roster, intent, Box::default())
    }

    #[inline(always)]
    pub(crate) fn with_scratch(
        wires: W,
        roster: Roster,
        intent: Intent,
        scratch: Box<Scratch<W::Departure>>,
    ) -> Self {
        Self { wires, me: roster.me, size: roster.size, roster, intent, scratch }
    }

    #[inline]
    pub(crate) fn has_messages_leaving(&self) -> bool {
        !self.scratch.chunks.is_empty() || !self.scratch.others.is_empty()
    }

    /// Passes an algorithm's result on once its messages have left, so that the program can compute and keep nobody
    /// waiting. An [`Error::Usage`] is one that all members have, and any other error must fail the port.
    pub(crate) async fn end<R>(&mut self, result: Result<R, Error>) -> Result<R, Error> {
        if let Ok(_) | Err(Error::Usage(_)) = result {
            while let Some(leaving) =
                self.scratch.chunks.pop_front().or_else(|| self.scratch.others.pop())
            {
                self.wires.await_departure(leaving).await?;
            }
        }
        result
    }

    #[inline]
    pub(crate) fn peer(&self, position: usize) -> u32 {
        self.roster.peers.as_ref().map_or(position as u32, |peers| peers[position])
    }

    #[inline]
    pub(super) fn locality(&self) -> Option<&Arc<Locality>> {
        self.roster.locality.as_ref()
    }

    pub(super) fn address(&self, position: usize) -> Address {
        Address::of_peer(self.peer(position), self.roster.ports_a_rank)
    }

    pub(super) fn chunk_items<T>(&self) -> usize {
        (self.roster.chunk_bytes / size_of::<T>()).max(1)
    }

    /// The most data that travels in the first exchange. Each of its rounds carries it all, and together they should take
    /// no longer than the round that they save.
    #[inline]
    pub(super) fn short_bytes(&self) -> usize {
        const CALL_AND_COUNTS_BYTES: usize = 64;
        let halvings = self.size.next_power_of_two().ilog2().saturating_sub(1);
        ((self.roster.burst_bytes - CALL_AND_COUNTS_BYTES) >> halvings).max(LEAST_SHORT_BYTES)
    }

    /// The member so many places on, around the ring.
    pub(super) fn after(&self, position: usize, distance: usize) -> usize {
        (position + distance) % self.size
    }

    pub(super) fn before(&self, position: usize, distance: usize) -> usize {
        (position + self.size - distance) % self.size
    }

    /// Sends the pieces as one message if that needs no wait and no copy, and returns whether it has.
    #[inline(always)]
    pub(super) fn post_directly(&mut self, to: usize, pieces: &Pieces<'_>) -> bool {
        let peer = self.peer(to);
        let directly = self.wires.send_directly(peer, pieces);
        let is_noted = matches!(self.scratch.others.last(), Some(&Leaving::InPacket { peer: last }) if last == peer);
        if directly == Directly::Leaving && !is_noted {
            self.scratch.others.push(Leaving::InPacket { peer });
        }
        directly != Directly::Declined
    }

    /// Sends the pieces as one message, which its receiver may take much later. It follows a
    /// [`post_directly`](Self::post_directly) that has declined, since even an `await` that never waits takes time.
    pub(super) async fn post(&mut self, to: usize, pieces: &Pieces<'_>) -> Result<(), Error> {
        let peer = self.peer(to);
        let departure = self.wires.send(peer, pieces).await?;
        self.scratch.others.extend(departure.map(Leaving::Until));
        Ok(())
    }

    /// Sends `items` in chunks, at the pace of their receiver.
    pub(super) async fn send<T: Pod>(&mut self, to: usize, items: &[T]) -> Result<(), Error> {
        for chunk in items.chunks(self.chunk_items::<T>()).map(bytemuck::cast_slice) {
            if self.scratch.chunks.len() == CHUNKS_UNDER_WAY
                && let Some(oldest) = self.scratch.chunks.pop_front()
            {
                self.wires.await_departure(oldest).await?;
            }
            let message = [chunk, &[], &[]];
            if !self.post_directly(to, &message) {
                let departure = self.wires.send(self.peer(to), &message).await?;
                self.scratch.chunks.extend(departure.map(Leaving::Until));
            }
        }
        Ok(())
    }

    /// The next chunk, whose length the members have agreed on.
    pub(super) async fn receive_chunk(
        &mut self,
        from: usize,
        len: usize,
    ) -> Result<Payload, Error> {
        let Received { payload, .. } = self.wires.receive(self.peer(from)).await?;
        if payload.len() == len {
            return Ok(payload);
        }
        Err(self.wrong_chunk(from, &payload, len))
    }

    /// Sends the chunks that an exchange is ahead by before it takes any. Returns the others.
    async fn send_ahead<'a, T: Pod>(
        &mut self,
        to: usize,
        outgoing: &'a [T],
    ) -> Result<Chunks<'a, T>, Error> {
        let chunk_items = self.chunk_items::<T>();
        let (first, rest) = outgoing.split_at(outgoing.len().min((CHUNKS_AHEAD - 1) * chunk_items));
        self.send(to, first).await?;
        Ok(rest.chunks(chunk_items))
    }

    async fn send_rest<T: Pod>(&mut self, to: usize, unsent: Chunks<'_, T>) -> Result<(), Error> {
        for chunk in unsent {
            self.send(to, chunk).await?;
        }
        Ok(())
    }

    /// Sends to one member while it receives from another, and has `merge` put each chunk's bytes together with their items.
    pub(super) async fn exchange_merging<T: Pod>(
        &mut self,
        (to, outgoing): (usize, &[T]),
        (from, incoming): (usize, &mut [T]),
        merge: impl Fn(&mut [T], &[u8]),
    ) -> Result<(), Error> {
        let mut unsent = self.send_ahead(to, outgoing).await?;
        for place in incoming.chunks_mut(self.chunk_items::<T>()) {
            self.send(to, unsent.next().unwrap_or_default()).await?;
            let len = size_of_val(place);
            let take = |bytes: &[u8]| (bytes.len() == len).then(|| merge(place, bytes)).is_some();
            if !self.wires.receive_in_place(self.peer(from), take) {
                merge(place, &self.receive_chunk(from, len).await?);
            }
        }
        self.send_rest(to, unsent).await
    }

    pub(super) async fn receive_merging<T: Pod>(
        &mut self,
        from: usize,
        items: &mut [T],
        merge: impl Fn(&mut [T], &[u8]),
    ) -> Result<(), Error> {
        self.exchange_merging((from, &[]), (from, items), merge).await
    }

    /// Fills `items` from chunks of any lengths.
    pub(super) async fn receive<T: Pod>(
        &mut self,
        from: usize,
        items: &mut [T],
    ) -> Result<(), Error> {
        self.exchange((from, &[]), (from, items)).await
    }

    /// Sends to one member while it fills `incoming` from another. The chunks may have any lengths, so their receiver must make
    /// this call too, or [`receive`](Self::receive).
    pub(super) async fn exchange<T: Pod>(
        &mut self,
        (to, outgoing): (usize, &[T]),
        (from, incoming): (usize, &mut [T]),
    ) -> Result<(), Error> {
        let outgoing: &[u8] = bytemuck::cast_slice(outgoing);
        let mut room: &mut [u8] = bytemuck::cast_slice_mut(incoming);
        let source = self.peer(from);
        if self.wires.exchange_by_loan((self.peer(to), outgoing), (source, room))? {
            return Ok(());
        }
        let is_fetched = room.len() > LEAST_SHORT_BYTES;
        if is_fetched {
            self.wires.expect(Some(source));
        }
        let stores = Stores::for_exchange(room.len(), outgoing.len());
        let mut unsent = self.send_ahead(to, outgoing).await?;
        while !room.is_empty() {
            self.send(to, unsent.next().unwrap_or_default()).await?;
            let len = self.take_chunk(from, room, stores, is_fetched).await?;
            room = &mut room[len..];
        }
        if is_fetched {
            self.wires.expect(None);
        }
        self.send_rest(to, unsent).await
    }

    /// Puts the next chunk at the start of `room`, and returns its length.
    #[inline(always)]
    async fn take_chunk(
        &mut self,
        from: usize,
        room: &mut [u8],
        stores: Stores,
        is_fetched: bool,
    ) -> Result<usize, Error> {
        let peer = self.peer(from);
        let place = |room: &mut [u8], bytes: &[u8]| {
            room.get_mut(..bytes.len()).map(|place| stores.copy(place, bytes)).map(|()| bytes.len())
        };
        let mut placed = None;
        self.wires.receive_in_place(peer, |bytes| {
            placed = place(room, bytes);
            placed.is_some()
        });
        if placed.is_none() && is_fetched {
            placed = self.wires.fetch(peer, room)?;
        }
        if let Some(len) = placed {
            return Ok(len);
        }
        let Received { payload, .. } = self.wires.receive(peer).await?;
        place(room, &payload).ok_or_else(|| self.wrong_chunk(from, &payload, room.len()))
    }

    #[cold]
    fn wrong_chunk(&self, from: usize, chunk: &[u8], due_bytes: usize) -> Error {
        Error::Aborted(format!(
            "{} sent {} bytes in a collective, where {due_bytes} were due",
            self.address(from),
            chunk.len()
        ))
    }
}

/// Copies items or their bytes. Vectors of one size often lie so that `copy_from_slice` is [slow](fabric_contract::copying).
#[inline]
pub(super) fn overwrite(items: &mut [impl Pod], source: &[impl Pod]) {
    copy_out(bytemuck::cast_slice_mut(items), bytemuck::cast_slice(source));
}
