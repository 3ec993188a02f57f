//! The all-to-all, whose parts have any lengths.
//!
//! A member sends all its short parts at once, and the long ones to one member at a time. Among a few members, the short
//! parts travel with the calls and the lengths, in one step. Among more, the lengths are exchanged by Bruck's method, and tiny
//! parts travel with those. So a member then meets only a few others, however many it has tiny parts for.

use bytemuck::Pod;
use fabric_contract::copying::{append, copy_out};

use super::Wires;
use super::parts::Parts;
use super::team::{Team, overwrite};
use crate::Error;

/// Up to so many members start an all-to-all with a message to each, in place of the rounds of the first exchange.
const FEW_MEMBERS: usize = 8;

/// Bruck's method sends a part several times. Up to this size that costs less than a message of its own.
const TINY_BYTES: usize = 256;

/// An *entry* is the count of a part, and then these bytes.
#[inline]
fn items_of_entry<T: Pod>(items: &[T], most_bytes: usize) -> &[u8] {
    if size_of_val(items) <= most_bytes { bytemuck::cast_slice(items) } else { &[] }
}

/// The count and the items of the entry that `bytes` start with, if they do.
#[inline]
fn read_entry<T>(bytes: &[u8], most_bytes: usize) -> Option<(u64, &[u8])> {
    let (&count, rest) = bytes.split_first_chunk()?;
    let count = u64::from_ne_bytes(count);
    let len = (count as usize).checked_mul(size_of::<T>())?;
    Some((count, rest.get(..if len <= most_bytes { len } else { 0 })?))
}

impl<W: Wires> Team<W> {
    /// Bruck's all-to-all of entries: one whose way has a given bit moves on by that distance. Makes room for all that comes,
    /// and puts the tiny parts in their places.
    async fn transpose<T: Pod>(
        &mut self,
        parts: &[impl AsRef<[T]>],
        received: &mut Parts<T>,
    ) -> Result<(), Error> {
        // Every entry that has been here, and where the latest of each way starts.
        let mut entries = Vec::new();
        let mut starts = Vec::with_capacity(self.size);
        for way in 0..self.size {
            starts.push(entries.len());
            let items = parts[self.after(self.me, way)].as_ref();
            entries.extend_from_slice(&(items.len() as u64).to_ne_bytes());
            entries.extend_from_slice(items_of_entry(items, TINY_BYTES));
        }
        let malformed =
            || Error::Aborted("a member has sent malformed parts in an all-to-all".into());
        let end_of = |entries: &[u8], start: usize| {
            let (_, items) =
                read_entry::<T>(&entries[start..], TINY_BYTES).ok_or_else(malformed)?;
            Ok::<_, Error>(start + size_of::<u64>() + items.len())
        };
        for distance in self.doublings() {
            let moving = (0..self.size).filter(move |way| way & distance != 0);
            let mut outgoing = Vec::new();
            for way in moving.clone() {
                outgoing.extend_from_slice(&entries[starts[way]..end_of(&entries, starts[way])?]);
            }
            self.post_whole(self.after(self.me, distance), &outgoing).await?;
            let source = self.peer(self.before(self.me, distance));
            let mut next = entries.len();
            entries.extend_from_slice(&self.wires.receive(source).await?.payload);
            for way in moving {
                starts[way] = next;
                next = end_of(&entries, next)?;
            }
        }
        let entry_of =
            |member| read_entry::<T>(&entries[starts[self.before(self.me, member)]..], TINY_BYTES);
        let arrived: Vec<_> =
            (0..self.size).map(entry_of).collect::<Option<_>>().ok_or_else(malformed)?;
        received.lay_out(&Vec::from_iter(arrived.iter().map(|entry| entry.0)))?;
        for (member, (_, items)) in arrived.into_iter().enumerate() {
            bytemuck::cast_slice_mut(received.of_mut(member))[..items.len()].copy_from_slice(items);
        }
        Ok(())
    }

    pub(crate) async fn all_to_all<T: Pod>(
        &mut self,
        parts: &[impl AsRef<[T]>],
        received: &mut Parts<T>,
    ) -> Result<(), Error> {
        let is_among_few = self.size <= FEW_MEMBERS && parts.len() == self.size;
        let most_bytes = if is_among_few { self.short_bytes() } else { self.one_chunk_bytes() };
        if is_among_few {
            self.meet_each(parts, received).await?;
        } else {
            self.agree().await?;
            self.check_parts(parts.len())?;
            self.transpose(parts, received).await?;
            self.post_short_parts(parts).await?;
        }
        let placed_bytes = if is_among_few { most_bytes } else { TINY_BYTES };
        for distance in 1..self.size {
            let target = self.after(self.me, distance);
            let source = self.before(self.me, distance);
            let outgoing = bytemuck::cast_slice::<T, u8>(parts[target].as_ref());
            let outgoing = if outgoing.len() > most_bytes { outgoing } else { &[] };
            let incoming = bytemuck::cast_slice_mut(received.of_mut(source));
            let incoming = if incoming.len() > placed_bytes { incoming } else { &mut [] };
            if !outgoing.is_empty() || !incoming.is_empty() {
                self.exchange((target, outgoing), (source, incoming)).await?;
            }
        }
        // This comes last, so that no peer waits for it.
        overwrite(received.of_mut(self.me), parts[self.me].as_ref());
        Ok(())
    }

    async fn post_whole(&mut self, to: usize, bytes: &[u8]) -> Result<(), Error> {
        let message = [bytes, &[], &[]];
        if self.post_directly(to, &message) { Ok(()) } else { self.post(to, &message).await }
    }

    /// The longest part that is short, and that its receiver takes as one chunk.
    fn one_chunk_bytes(&self) -> usize {
        self.short_bytes().min(self.chunk_items::<u8>())
    }

    async fn post_short_parts<T: Pod>(&mut self, parts: &[impl AsRef<[T]>]) -> Result<(), Error> {
        for distance in 1..self.size {
            let target = self.after(self.me, distance);
            let bytes = bytemuck::cast_slice::<T, u8>(parts[target].as_ref());
            if (TINY_BYTES + 1..=self.one_chunk_bytes()).contains(&bytes.len()) {
                self.post_whole(target, bytes).await?;
            }
        }
        Ok(())
    }

    /// Sends each member the call, the count of its part and, if that is short, its items. Makes room for all that comes,
    /// and puts the short parts in their places.
    async fn meet_each<T: Pod>(
        &mut self,
        parts: &[impl AsRef<[T]>],
        received: &mut Parts<T>,
    ) -> Result<(), Error> {
        let me = self.me;
        let most_bytes = self.short_bytes();
        let others = (0..self.size).filter(|&member| member != me);
        let call = self.intent.call;
        for member in others.clone() {
            let items = parts[member].as_ref();
            let count = (items.len() as u64).to_ne_bytes();
            let message = [&count, items_of_entry(items, most_bytes), bytemuck::bytes_of(&call)];
            if !self.post_directly(member, &message) {
                self.post(member, &message).await?;
            }
        }
        let mut counts = [parts[me].as_ref().len() as u64; FEW_MEMBERS];
        let mut short_lens = [0; FEW_MEMBERS];
        let mut short_parts = std::mem::take(&mut self.scratch.bytes);
        short_parts.clear();
        for member in others.clone() {
            let mut take = |message: &[u8]| {
                let Some((count, items)) = read_entry::<T>(message, most_bytes) else {
                    return false;
                };
                counts[member] = count;
                short_lens[member] = items.len();
                append(&mut short_parts, items);
                true
            };
            if !self.receive_in_place_with_call(member, &mut take) {
                self.receive_with_call(member, take).await?;
            }
        }
        received.lay_out(&counts[..self.size])?;
        let mut rest = &short_parts[..];
        for member in others {
            let (bytes, later) = rest.split_at(short_lens[member]);
            copy_out(&mut bytemuck::cast_slice_mut(received.of_mut(member))[..bytes.len()], bytes);
            rest = later;
        }
        self.scratch.bytes = short_parts;
        Ok(())
    }
}
