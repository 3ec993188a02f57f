//! Broadcast, gather and scatter, which move data without combining it.
//!
//! Where lengths vary, the members learn them in the first exchange, so that each chunk can go straight to its place. Gather and scatter
//! use a binomial tree, turned so that the root is its first member. Its inner members pass each chunk on as it comes.

use std::ops::Range;

use bytemuck::Pod;

use super::opening::{Cargo, SHORT_BYTES, Sender};
use super::parts::{Parts, bounds, zeroed};
use super::team::{CHUNK_BYTES, Team, Wires, overwrite};
use crate::Error;
use crate::message::check_member;

/// The places in the tree of the subtree at `place`.
fn subtree(place: usize, size: usize) -> Range<usize> {
    place..if place == 0 { size } else { size.min(place + (1 << place.trailing_zeros())) }
}

/// The child of `place` whose subtree has `descendant`.
fn child_towards(place: usize, descendant: usize) -> usize {
    place + (1 << (descendant - place).ilog2())
}

fn parent(place: usize) -> usize {
    place & (place - 1)
}

fn chunk_lengths(bytes: usize) -> impl Iterator<Item = usize> {
    (0..bytes).step_by(CHUNK_BYTES).map(move |start| CHUNK_BYTES.min(bytes - start))
}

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
struct Census {
    counts: Vec<u64>,
    bytes: Vec<u8>,
    item_bytes: usize,
}

impl Census {
    fn of<T: Pod>(items: &[T]) -> Self {
        let mut census = Self {
            counts: vec![items.len() as u64],
            bytes: Vec::new(),
            item_bytes: size_of::<T>(),
        };
        if census.is_short() {
            census.bytes.extend_from_slice(bytemuck::cast_slice(items));
        }
        census
    }

    fn is_short(&self) -> bool {
        self.counts.iter().sum::<u64>() <= (SHORT_BYTES / self.item_bytes) as u64
    }

    /// Makes room for all members' items. Returns whether they are short, and so are there now.
    fn fill<T: Pod>(&self, gathered: &mut Parts<T>) -> Result<bool, Error> {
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
        if bytes.len() <= SHORT_BYTES {
            self.agree_with(&mut Rumour { bytes, is_known: self.me == root }).await?;
            return check_member(root, self.size);
        }
        self.agree_on_root(root).await?;
        self.flow_down(root, bytes).await
    }

    /// The chunks flow down a binary tree, so no member sends the data more than twice.
    async fn flow_down(&mut self, root: usize, bytes: &mut [u8]) -> Result<(), Error> {
        let place = self.before(self.me, root);
        for chunk in bytes.chunks_mut(CHUNK_BYTES) {
            if place > 0 {
                self.receive(self.after(root, (place - 1) / 2), chunk, overwrite).await?;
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
                self.exchange((target, outgoing), (source, incoming), overwrite).await?;
            }
        }
        Ok(())
    }

    pub(crate) async fn all_gather<T: Pod>(
        &mut self,
        items: &[T],
        gathered: &mut Parts<T>,
    ) -> Result<(), Error> {
        let mut census = Census::of(items);
        self.agree_with(&mut census).await?;
        if census.fill(gathered)? {
            return Ok(());
        }
        gathered.of_mut(self.me).copy_from_slice(items);
        let bounds: Vec<_> = bounds(&census.counts, size_of::<T>()).collect();
        self.spread(bytemuck::cast_slice_mut(&mut gathered.items), &bounds).await
    }

    /// Passes on the chunks of one part.
    async fn relay(&mut self, from: usize, to: usize, bytes: usize) -> Result<(), Error> {
        for len in chunk_lengths(bytes) {
            let chunk = self.receive_chunk(from, len).await?;
            self.send(to, &chunk).await?;
        }
        Ok(())
    }

    pub(crate) async fn gather<T: Pod>(
        &mut self,
        root: usize,
        items: &[T],
        gathered: &mut Parts<T>,
    ) -> Result<(), Error> {
        let mut census = Census::of(items);
        self.agree_with(&mut census).await?;
        check_member(root, self.size)?;
        let place = self.before(self.me, root);
        if place == 0 {
            census.fill(gathered)?;
            gathered.of_mut(root).copy_from_slice(items);
        } else {
            gathered.lay_out(&[])?;
        }
        if census.is_short() {
            return Ok(());
        }
        if place > 0 {
            self.send::<u8>(self.after(root, parent(place)), bytemuck::cast_slice(items)).await?;
        }
        for descendant in subtree(place, self.size).skip(1) {
            let member = self.after(root, descendant);
            let child = self.after(root, child_towards(place, descendant));
            if place == 0 {
                self.receive::<u8>(
                    child,
                    bytemuck::cast_slice_mut(gathered.of_mut(member)),
                    overwrite,
                )
                .await?;
            } else {
                let bytes = census.counts[member] as usize * size_of::<T>();
                self.relay(child, self.after(root, parent(place)), bytes).await?;
            }
        }
        Ok(())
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

    pub(crate) async fn scatter<T: Pod>(
        &mut self,
        root: usize,
        parts: &[impl AsRef<[T]>],
    ) -> Result<Vec<T>, Error> {
        self.agree_on_root(root).await?;
        // The root's number of parts goes last, so that all can refuse a wrong one.
        let mut counts = counts_of(parts);
        counts.resize(self.size, 0);
        counts.push(parts.len() as u64);
        self.flow_down(root, bytemuck::cast_slice_mut(&mut counts)).await?;
        self.check_parts(counts[self.size] as usize)?;

        let place = self.before(self.me, root);
        let mut own = zeroed(counts[self.me] as usize)?;
        if place == 0 {
            own.copy_from_slice(parts[root].as_ref());
        } else {
            self.receive::<u8>(
                self.after(root, parent(place)),
                bytemuck::cast_slice_mut(&mut own),
                overwrite,
            )
            .await?;
        }
        for descendant in subtree(place, self.size).skip(1) {
            let member = self.after(root, descendant);
            let child = self.after(root, child_towards(place, descendant));
            if place == 0 {
                self.send::<u8>(child, bytemuck::cast_slice(parts[member].as_ref())).await?;
            } else {
                let bytes = counts[member] as usize * size_of::<T>();
                self.relay(self.after(root, parent(place)), child, bytes).await?;
            }
        }
        Ok(own)
    }
}

pub(super) fn counts_of<T>(parts: &[impl AsRef<[T]>]) -> Vec<u64> {
    parts.iter().map(|part| part.as_ref().len() as u64).collect()
}
