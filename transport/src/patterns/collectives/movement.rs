//! The collectives that move data without combining it.
//!
//! Where lengths vary, the members first learn them, so that each chunk can go straight to its place. Gather and scatter
//! use a binomial tree, turned so that the root is its first member. Its inner members pass each chunk on as it comes.

use std::ops::Range;

use bytemuck::Pod;

use super::call::{Call, Kind};
use super::team::{CHUNK_BYTES, Team, overwrite};
use super::{Parts, zeroed};
use crate::{Error, Transport};

/// An all-to-all sends every part of up to this size at once, and longer ones to one member at a time.
const SHORT_PART_BYTES: usize = 16 << 10;

/// Where parts of these lengths start when they lie end to end, and then where the last ends.
pub(super) fn bounds(counts: &[u64], item_bytes: usize) -> Vec<usize> {
    let mut end = 0;
    let ends = counts.iter().map(|&count| {
        end += count as usize * item_bytes;
        end
    });
    [0].into_iter().chain(ends).collect()
}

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

impl<P: Transport> Team<'_, P> {
    /// The chunks flow down a binary tree, so no member sends the data more than twice.
    pub(super) fn broadcast(&mut self, root: usize, bytes: &mut [u8]) -> Result<(), Error> {
        let place = self.before(self.me, root);
        let children = 2 * place + 1..self.size.min(2 * place + 3);
        for chunk in bytes.chunks_mut(CHUNK_BYTES) {
            if place > 0 {
                self.receive(self.after(root, (place - 1) / 2), chunk, overwrite)?;
            }
            children.clone().try_for_each(|child| self.send(self.after(root, child), chunk))?;
        }
        Ok(())
    }

    /// Bruck's all-gather, in place. In each round a member passes on the run of parts that it has, from its own on.
    fn spread(&mut self, bytes: &mut [u8], bounds: &[usize]) -> Result<(), Error> {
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
                self.exchange((target, outgoing), (source, incoming), overwrite)?;
            }
        }
        Ok(())
    }

    /// Every member's count.
    fn all_counts(&mut self, own: usize) -> Result<Vec<u64>, Error> {
        let mut counts = vec![own as u64; self.size];
        let bounds: Vec<_> = (0..=self.size).map(|member| member * size_of::<u64>()).collect();
        self.spread(bytemuck::cast_slice_mut(&mut counts), &bounds).map(|()| counts)
    }

    pub(super) fn all_gather<T: Pod>(
        &mut self,
        items: &[T],
        gathered: &mut Parts<T>,
    ) -> Result<(), Error> {
        self.agree(Call::of::<T>(Kind::AllGather))?;
        let counts = self.all_counts(items.len())?;
        gathered.lay_out(&counts)?;
        gathered.items[gathered.bounds[self.me]..][..items.len()].copy_from_slice(items);
        self.spread(bytemuck::cast_slice_mut(&mut gathered.items), &bounds(&counts, size_of::<T>()))
    }

    /// Passes on the chunks of one part.
    fn relay(&mut self, from: usize, to: usize, bytes: usize) -> Result<(), Error> {
        for len in chunk_lengths(bytes) {
            let chunk = self.receive_chunk(from, len)?;
            self.send_payload(to, chunk.detach_if_scarce())?;
        }
        Ok(())
    }

    pub(super) fn gather<T: Pod>(
        &mut self,
        root: usize,
        items: &[T],
        gathered: &mut Parts<T>,
    ) -> Result<(), Error> {
        self.agree(Call::of::<T>(Kind::Gather).with_root(root))?;
        let counts = self.all_counts(items.len())?;
        let place = self.before(self.me, root);
        if place == 0 {
            gathered.lay_out(&counts)?;
            gathered.items[gathered.bounds[root]..][..items.len()].copy_from_slice(items);
        } else {
            gathered.lay_out(&[])?;
            self.send::<u8>(self.after(root, parent(place)), bytemuck::cast_slice(items))?;
        }
        for descendant in subtree(place, self.size).skip(1) {
            let member = self.after(root, descendant);
            let child = self.after(root, child_towards(place, descendant));
            if place == 0 {
                let part =
                    &mut gathered.items[gathered.bounds[member]..gathered.bounds[member + 1]];
                self.receive::<u8>(child, bytemuck::cast_slice_mut(part), overwrite)?;
            } else {
                self.relay(
                    child,
                    self.after(root, parent(place)),
                    counts[member] as usize * size_of::<T>(),
                )?;
            }
        }
        Ok(())
    }

    fn counts_of<T>(&self, parts: &[impl AsRef<[T]>]) -> Result<Vec<u64>, Error> {
        if parts.len() != self.size {
            return Err(Error::Usage(format!(
                "a collective among {} members was given {} parts",
                self.size,
                parts.len()
            )));
        }
        Ok(parts.iter().map(|part| part.as_ref().len() as u64).collect())
    }

    pub(super) fn scatter<T: Pod>(
        &mut self,
        root: usize,
        parts: &[impl AsRef<[T]>],
    ) -> Result<Vec<T>, Error> {
        let mut counts = if self.me == root { self.counts_of(parts)? } else { vec![0; self.size] };
        self.agree(Call::of::<T>(Kind::Scatter).with_root(root))?;
        self.broadcast(root, bytemuck::cast_slice_mut(&mut counts))?;
        let place = self.before(self.me, root);
        let mut own = zeroed(counts[self.me] as usize)?;
        if place == 0 {
            own.copy_from_slice(parts[root].as_ref());
        } else {
            self.receive::<u8>(
                self.after(root, parent(place)),
                bytemuck::cast_slice_mut(&mut own),
                overwrite,
            )?;
        }
        for descendant in subtree(place, self.size).skip(1) {
            let member = self.after(root, descendant);
            let child = self.after(root, child_towards(place, descendant));
            if place == 0 {
                self.send::<u8>(child, bytemuck::cast_slice(parts[member].as_ref()))?;
            } else {
                self.relay(
                    self.after(root, parent(place)),
                    child,
                    counts[member] as usize * size_of::<T>(),
                )?;
            }
        }
        Ok(own)
    }

    /// Bruck's all-to-all of one number: a number whose way has a given bit moves on by that distance.
    fn transpose(&mut self, counts: &[u64]) -> Result<Vec<u64>, Error> {
        let mut by_way: Vec<_> =
            (0..self.size).map(|way| counts[self.after(self.me, way)]).collect();
        for distance in self.doublings() {
            let moving = (0..self.size).filter(|way| way & distance != 0);
            let mut numbers: Vec<_> = moving.clone().map(|way| by_way[way]).collect();
            self.exchange(
                (self.after(self.me, distance), &numbers.clone()),
                (self.before(self.me, distance), &mut numbers),
                overwrite,
            )?;
            moving.zip(numbers).for_each(|(way, number)| by_way[way] = number);
        }
        Ok((0..self.size).map(|member| by_way[self.before(self.me, member)]).collect())
    }

    /// Members whose parts for each other are empty never meet.
    pub(super) fn all_to_all<T: Pod>(
        &mut self,
        parts: &[impl AsRef<[T]>],
        received: &mut Parts<T>,
    ) -> Result<(), Error> {
        let counts = self.counts_of(parts)?;
        self.agree(Call::of::<T>(Kind::AllToAll))?;
        received.lay_out(&self.transpose(&counts)?)?;
        let is_short = |part: &[T]| size_of_val(part) <= SHORT_PART_BYTES;
        for distance in 1..self.size {
            let target = self.after(self.me, distance);
            if is_short(parts[target].as_ref()) {
                self.send(target, parts[target].as_ref())?;
            }
        }
        for distance in 0..self.size {
            let target = self.after(self.me, distance);
            let source = self.before(self.me, distance);
            let outgoing = parts[target].as_ref();
            let incoming =
                &mut received.items[received.bounds[source]..received.bounds[source + 1]];
            if distance == 0 {
                incoming.copy_from_slice(outgoing);
            } else {
                self.exchange(
                    (target, if is_short(outgoing) { &[] } else { outgoing }),
                    (source, incoming),
                    overwrite,
                )?;
            }
        }
        Ok(())
    }
}
