//! The collectives that move data without combining it.
//!
//! Where lengths vary, the members first learn them, so that each chunk can go straight to its place. Gather and scatter
//! use a binomial tree, turned so that the root is its first member. Its inner members pass each chunk on as it comes.

use std::ops::Range;

use bytemuck::Pod;

use super::parts::{Parts, bounds, zeroed};
use super::team::{CHUNK_BYTES, Team, Wires, overwrite};
use crate::Error;

/// An all-to-all sends every part of up to this size at once, and longer ones to one member at a time.
const SHORT_PART_BYTES: usize = 16 << 10;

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

impl<W: Wires> Team<W> {
    pub(crate) async fn broadcast(&mut self, root: usize, bytes: &mut [u8]) -> Result<(), Error> {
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

    /// Every member's count.
    async fn all_counts(&mut self, own: usize) -> Result<Vec<u64>, Error> {
        let mut counts = vec![own as u64; self.size];
        let bounds: Vec<_> = (0..=self.size).map(|member| member * size_of::<u64>()).collect();
        self.spread(bytemuck::cast_slice_mut(&mut counts), &bounds).await?;
        Ok(counts)
    }

    pub(crate) async fn all_gather<T: Pod>(
        &mut self,
        items: &[T],
        gathered: &mut Parts<T>,
    ) -> Result<(), Error> {
        self.agree().await?;
        let counts = self.all_counts(items.len()).await?;
        gathered.lay_out(&counts)?;
        gathered.of_mut(self.me).copy_from_slice(items);
        self.spread(bytemuck::cast_slice_mut(&mut gathered.items), &bounds(&counts, size_of::<T>()))
            .await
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
        self.agree_on_root(root).await?;
        let counts = self.all_counts(items.len()).await?;
        let place = self.before(self.me, root);
        if place == 0 {
            gathered.lay_out(&counts)?;
            gathered.of_mut(root).copy_from_slice(items);
        } else {
            gathered.lay_out(&[])?;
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
                let bytes = counts[member] as usize * size_of::<T>();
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

    /// Bruck's all-to-all of one number: a number whose way has a given bit moves on by that distance.
    async fn transpose(&mut self, counts: &[u64]) -> Result<Vec<u64>, Error> {
        let mut by_way: Vec<_> =
            (0..self.size).map(|way| counts[self.after(self.me, way)]).collect();
        for distance in self.doublings() {
            let moving: Vec<_> = (0..self.size).filter(|way| way & distance != 0).collect();
            let outgoing: Vec<_> = moving.iter().map(|&way| by_way[way]).collect();
            let mut incoming = outgoing.clone();
            let target = self.after(self.me, distance);
            let source = self.before(self.me, distance);
            self.exchange((target, &outgoing), (source, &mut incoming), overwrite).await?;
            moving.into_iter().zip(incoming).for_each(|(way, number)| by_way[way] = number);
        }
        Ok((0..self.size).map(|member| by_way[self.before(self.me, member)]).collect())
    }

    /// Members whose parts for each other are empty never meet.
    pub(crate) async fn all_to_all<T: Pod>(
        &mut self,
        parts: &[impl AsRef<[T]>],
        received: &mut Parts<T>,
    ) -> Result<(), Error> {
        self.agree().await?;
        self.check_parts(parts.len())?;
        received.lay_out(&self.transpose(&counts_of(parts)).await?)?;
        let bytes_for = |member: usize| bytemuck::cast_slice::<T, u8>(parts[member].as_ref());
        for distance in 1..self.size {
            let target = self.after(self.me, distance);
            if (1..=SHORT_PART_BYTES).contains(&bytes_for(target).len()) {
                self.post(target, bytes_for(target)).await?;
            }
        }
        received.of_mut(self.me).copy_from_slice(parts[self.me].as_ref());
        for distance in 1..self.size {
            let target = self.after(self.me, distance);
            let source = self.before(self.me, distance);
            let outgoing = Some(bytes_for(target))
                .filter(|bytes| bytes.len() > SHORT_PART_BYTES)
                .unwrap_or_default();
            let incoming = bytemuck::cast_slice_mut(received.of_mut(source));
            self.exchange((target, outgoing), (source, incoming), overwrite).await?;
        }
        Ok(())
    }
}

fn counts_of<T>(parts: &[impl AsRef<[T]>]) -> Vec<u64> {
    parts.iter().map(|part| part.as_ref().len() as u64).collect()
}
