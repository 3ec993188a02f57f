//! Broadcast and all-gather, which give every member the same data.
//!
//! Where lengths vary, the members learn them in the first exchange, so that each chunk can go straight to its place.

use std::ops::Range;

use bytemuck::Pod;

use super::Wires;
use super::opening::{Cargo, Partner};
use super::parts::{Parts, bounds};
use super::team::{Overwrite, Team, overwrite};
use crate::Error;
use crate::message::check_member;

/// Two ranges of `bytes` that do not overlap: one to read, and one to write.
fn borrow_both(bytes: &mut [u8], read: Range<usize>, write: Range<usize>) -> (&[u8], &mut [u8]) {
    if read.is_empty() {
        (&[], &mut bytes[write])
    } else if write.is_empty() {
        (&bytes[read], &mut [])
    } else {
        let [read, write] =
            bytes.get_disjoint_mut([read, write]).expect("a member does not receive what it sends");
        (read, write)
    }
}

/// A short broadcast, which whoever has it passes on.
struct Rumour<'a> {
    bytes: &'a mut [u8],
    is_known: bool,
}

impl Cargo for Rumour<'_> {
    #[inline]
    fn pieces(&self, _: Partner) -> [&[u8]; 2] {
        [if self.is_known { self.bytes } else { &[] }, &[]]
    }

    #[inline]
    fn unpack(&mut self, bytes: &[u8], _: Partner) -> bool {
        let has_it = bytes.len() == self.bytes.len();
        if has_it {
            overwrite(self.bytes, bytes);
            self.is_known = true;
        }
        has_it || bytes.is_empty()
    }
}

/// The counts of items of a run of members. Their items travel too, end to end, for as long as those are short.
pub(super) struct Census {
    /// The number of members, and then the count of each.
    numbers: Vec<u64>,
    /// The items, if all have come.
    bytes: Vec<u8>,
    has_items: bool,
    item_bytes: usize,
    short_bytes: usize,
}

impl Census {
    #[inline]
    pub(super) fn counts(&self) -> &[u64] {
        &self.numbers[1..]
    }

    /// Whether every member's items have come with the counts. All members find the same.
    #[inline]
    pub(super) fn has_items(&self) -> bool {
        self.has_items
    }

    /// Makes room for all members' items, and puts them there if they have come.
    #[inline]
    pub(super) fn fill<T: Pod>(&self, gathered: &mut Parts<T>) -> Result<(), Error> {
        gathered.lay_out(self.counts())?;
        if self.has_items {
            overwrite(&mut gathered.items, &self.bytes);
        }
        Ok(())
    }

    #[inline]
    fn sends_items_to(&self, partner: Partner) -> bool {
        self.has_items && (self.bytes.len() <= self.short_bytes || partner == Partner::Bystander)
    }
}

/// Puts the items in `bytes` at this position of `items`.
#[inline]
fn insert<T: Pod>(items: &mut Vec<T>, position: usize, bytes: &[u8]) {
    let end = items.len();
    let count = bytes.len() / size_of::<T>();
    items.resize(end + count, T::zeroed());
    items.copy_within(position..end, position + count);
    overwrite(&mut items[position..][..count], bytes);
}

impl Cargo for Census {
    #[inline]
    fn pieces(&self, receiver: Partner) -> [&[u8]; 2] {
        [
            bytemuck::cast_slice(&self.numbers),
            if self.sends_items_to(receiver) { &self.bytes } else { &[] },
        ]
    }

    #[inline]
    fn unpack(&mut self, message: &[u8], sender: Partner) -> bool {
        let Some((counts, bytes)) = message.split_first_chunk().and_then(|(&members, rest)| {
            rest.split_at_checked(
                (u64::from_ne_bytes(members) as usize).checked_mul(size_of::<u64>())?,
            )
        }) else {
            return false;
        };
        let their_items: u64 =
            counts.as_chunks().0.iter().map(|&count| u64::from_ne_bytes(count)).sum();
        let has_their_items = bytes.len() as u64 == their_items * self.item_bytes as u64;
        if sender == Partner::StandIn {
            self.numbers.truncate(1);
            self.bytes.clear();
            self.has_items = true;
        }
        self.has_items = has_their_items && self.sends_items_to(sender);
        let is_later = sender == Partner::LaterPlayer;
        let position = if is_later { self.numbers.len() } else { 1 };
        insert(&mut self.numbers, position, counts);
        self.numbers[0] = self.numbers.len() as u64 - 1;
        if self.has_items && is_later {
            self.bytes.extend_from_slice(bytes);
        } else if self.has_items {
            insert(&mut self.bytes, 0, bytes);
        }
        has_their_items || bytes.is_empty()
    }
}

impl<W: Wires> Team<W> {
    pub(crate) async fn broadcast(&mut self, root: usize, bytes: &mut [u8]) -> Result<(), Error> {
        if bytes.len() <= self.short_bytes() {
            self.agree_with(&mut Rumour { bytes, is_known: self.me == root }).await?;
            return check_member(root, self.size);
        }
        self.agree_on_root(root).await?;
        // The chunks flow down a binary tree, so no member sends the data more than twice.
        let place = self.before(self.me, root);
        for chunk in bytes.chunks_mut(self.chunk_items::<u8>()) {
            if place > 0 {
                self.receive(self.after(root, (place - 1) / 2), chunk, Overwrite).await?;
            }
            for child in 2 * place + 1..self.size.min(2 * place + 3) {
                self.send(self.after(root, child), chunk).await?;
            }
        }
        Ok(())
    }

    /// Bruck's all-gather, in place. In each round a member passes on the run of parts that it has, from its own on.
    async fn spread(&mut self, bytes: &mut [u8], bounds: &[usize]) -> Result<(), Error> {
        let size = self.size;
        // A run that passes the last member goes on with the first.
        let pieces = |first: usize, count: usize| {
            [
                bounds[first]..bounds[size.min(first + count)],
                0..bounds[(first + count).saturating_sub(size)],
            ]
        };
        for distance in self.doublings() {
            let count = distance.min(size - distance);
            let target = self.before(self.me, distance);
            let source = self.after(self.me, distance);
            let mut outgoing = pieces(self.me, count);
            // Short pieces leave together, so that a run which wraps takes one step too.
            if outgoing.iter().map(Range::len).sum::<usize>() <= self.chunk_items::<u8>() {
                for piece in &mut outgoing {
                    self.send(target, &bytes[std::mem::take(piece)]).await?;
                }
            }
            for (outgoing, incoming) in outgoing.into_iter().zip(pieces(source, count)) {
                let (outgoing, incoming) = borrow_both(bytes, outgoing, incoming);
                self.exchange((target, outgoing), (source, incoming), Overwrite).await?;
            }
        }
        Ok(())
    }

    pub(crate) async fn all_gather<T: Pod>(
        &mut self,
        items: &[T],
        gathered: &mut Parts<T>,
    ) -> Result<(), Error> {
        let mut census = self.begin_census(items);
        self.agree_with(&mut census).await?;
        census.fill(gathered)?;
        if !census.has_items() {
            let bounds: Vec<_> = bounds(census.counts().iter().copied(), size_of::<T>()).collect();
            gathered.of_mut(self.me).copy_from_slice(items);
            self.spread(bytemuck::cast_slice_mut(&mut gathered.items), &bounds).await?;
        }
        self.end_census(census);
        Ok(())
    }

    /// A census of this member alone.
    #[inline]
    pub(super) fn begin_census<T: Pod>(&mut self, items: &[T]) -> Census {
        let short_bytes = self.short_bytes();
        let has_items = size_of_val(items) <= short_bytes;
        let mut numbers = std::mem::take(&mut self.scratch.counts);
        numbers.clear();
        numbers.extend([1, items.len() as u64]);
        let mut bytes = std::mem::take(&mut self.scratch.bytes);
        bytes.clear();
        bytes.extend_from_slice(if has_items { bytemuck::cast_slice(items) } else { &[] });
        Census { numbers, bytes, has_items, item_bytes: size_of::<T>(), short_bytes }
    }

    #[inline]
    pub(super) fn end_census(&mut self, census: Census) {
        self.scratch.counts = census.numbers;
        self.scratch.bytes = census.bytes;
    }

    pub(super) fn check_parts(&self, parts: usize) -> Result<(), Error> {
        if parts == self.size {
            return Ok(());
        }
        Err(Error::Usage(format!(
            "a collective among {} members was given {parts} parts",
            self.size
        )))
    }
}

pub(super) fn counts_of<T>(parts: &[impl AsRef<[T]>]) -> Vec<u64> {
    parts.iter().map(|part| part.as_ref().len() as u64).collect()
}
