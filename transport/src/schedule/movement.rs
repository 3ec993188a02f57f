//! Broadcast and all-gather, which give every member the same data.
//!
//! Where lengths vary, the members learn them in the first exchange, so that each chunk can go straight to its place.

use std::ops::Range;

use bytemuck::Pod;

use super::opening::{Cargo, Sender};
use super::parts::{Parts, bounds};
use super::team::{Overwrite, Team, Wires, overwrite};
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
    fn pack(&self, message: &mut Vec<u8>) {
        if self.is_known {
            message.extend_from_slice(self.bytes);
        }
    }

    fn unpack(&mut self, bytes: &[u8], _: Sender<'_>) -> bool {
        let has_it = bytes.len() == self.bytes.len();
        if has_it {
            overwrite(self.bytes, bytes);
            self.is_known = true;
        }
        has_it || bytes.is_empty()
    }
}

/// The counts of items of a run of members. The items are here too, end to end, for as long as they are short.
pub(super) struct Census {
    pub(super) counts: Vec<u64>,
    bytes: Vec<u8>,
    item_bytes: usize,
    /// The most items that are short.
    short_items: u64,
}

impl Census {
    pub(super) fn of<T: Pod>(items: &[T], short_bytes: usize) -> Self {
        let mut census = Self {
            counts: vec![items.len() as u64],
            bytes: Vec::new(),
            item_bytes: size_of::<T>(),
            short_items: (short_bytes / size_of::<T>()) as u64,
        };
        if census.is_short() {
            census.bytes.extend_from_slice(bytemuck::cast_slice(items));
        }
        census
    }

    pub(super) fn is_short(&self) -> bool {
        self.counts.iter().sum::<u64>() <= self.short_items
    }

    /// Makes room for all members' items. Returns whether they are short, and so are there now.
    pub(super) fn fill<T: Pod>(&self, gathered: &mut Parts<T>) -> Result<bool, Error> {
        gathered.lay_out(&self.counts)?;
        if self.is_short() {
            overwrite(&mut gathered.items, &self.bytes);
        }
        Ok(self.is_short())
    }
}

/// It travels as the number of members, their counts, and any items.
impl Cargo for Census {
    fn pack(&self, message: &mut Vec<u8>) {
        message.extend_from_slice(&self.counts.len().to_ne_bytes());
        message.extend_from_slice(bytemuck::cast_slice(&self.counts));
        message.extend_from_slice(&self.bytes);
    }

    fn unpack(&mut self, message: &[u8], sender: Sender<'_>) -> bool {
        let Some((counts, bytes)) = message.split_first_chunk().and_then(|(members, rest)| {
            rest.split_at_checked(usize::from_ne_bytes(*members).checked_mul(size_of::<u64>())?)
        }) else {
            return false;
        };
        let place = |len: usize| match sender {
            Sender::Bystander | Sender::EarlierPlayer { .. } => 0..0,
            Sender::LaterPlayer => len..len,
            Sender::StandIn => 0..len,
        };
        self.counts.splice(
            place(self.counts.len()),
            counts.as_chunks().0.iter().map(|&count| u64::from_ne_bytes(count)),
        );
        if !self.is_short() {
            self.bytes.clear();
            return true;
        }
        self.bytes.splice(place(self.bytes.len()), bytes.iter().copied());
        self.bytes.len() == self.counts.iter().sum::<u64>() as usize * self.item_bytes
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
            for (outgoing, incoming) in
                pieces(self.me, count).into_iter().zip(pieces(source, count))
            {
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
        let mut census = Census::of(items, self.short_bytes());
        self.agree_with(&mut census).await?;
        if census.fill(gathered)? {
            return Ok(());
        }
        gathered.of_mut(self.me).copy_from_slice(items);
        let bounds: Vec<_> = bounds(census.counts.iter().copied(), size_of::<T>()).collect();
        self.spread(bytemuck::cast_slice_mut(&mut gathered.items), &bounds).await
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
