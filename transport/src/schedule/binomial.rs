//! Gather and scatter, over a binomial tree that is turned so that the root is its first member.
//!
//! Every member first learns all lengths. The parts then travel in *runs*. A subtree whose parts fit one chunk is one run,
//! which its first member puts together or takes apart. In a larger subtree that member's own part is a run, and it passes
//! on the chunks of the others as they come. So short parts take one message a level, and long ones need no memory on the way.

use std::ops::Range;

use bytemuck::Pod;

use super::Wires;
use super::movement::counts_of;
use super::parts::{Parts, bounds, zeroed};
use super::team::{Team, overwrite};
use crate::Error;
use crate::message::check_member;

/// The tree, and the parts of its members. A member's *place* is its position, counted from the root's.
struct PartTree {
    /// Where the bytes of each place start when the parts lie end to end, and then where the last ends.
    bounds: Vec<usize>,
    chunk_bytes: usize,
}

impl PartTree {
    fn subtree(&self, place: usize) -> Range<usize> {
        let size = self.bounds.len() - 1;
        place..if place == 0 { size } else { size.min(place + (1 << place.trailing_zeros())) }
    }

    fn children(&self, place: usize) -> impl Iterator<Item = usize> + use<> {
        let end = self.subtree(place).end;
        (0..usize::BITS - 1)
            .map(move |level| place + (1 << level))
            .take_while(move |&child| child < end)
    }

    fn parent(place: usize) -> usize {
        place & (place - 1)
    }

    fn len(&self, places: &Range<usize>) -> usize {
        self.bounds[places.end] - self.bounds[places.start]
    }

    /// Where the bytes of these places lie among those of a run that starts at `first`.
    fn within(&self, first: usize, places: Range<usize>) -> Range<usize> {
        self.bounds[places.start] - self.bounds[first]..self.bounds[places.end] - self.bounds[first]
    }

    /// The run that starts at this place, if its parent sends or receives it.
    fn run(&self, place: usize) -> Range<usize> {
        let subtree = self.subtree(place);
        if self.len(&subtree) <= self.chunk_bytes { subtree } else { place..place + 1 }
    }

    /// The runs of the subtrees below this place, each with the child that it passes through.
    fn runs_below(&self, place: usize) -> Vec<(usize, Range<usize>)> {
        let mut runs = Vec::new();
        for child in self.children(place) {
            let mut next = child;
            while next < self.subtree(child).end {
                runs.push((child, self.run(next)));
                next = self.run(next).end;
            }
        }
        runs
    }
}

impl<W: Wires> Team<W> {
    fn part_tree<T>(&self, root: usize, counts: &[u64]) -> PartTree {
        let by_place = (0..self.size).map(|place| counts[self.after(root, place)]);
        PartTree {
            bounds: bounds(by_place, size_of::<T>()).collect(),
            chunk_bytes: self.chunk_items::<u8>(),
        }
    }

    /// Passes on the chunks of one run.
    async fn relay(&mut self, from: usize, to: usize, len: usize) -> Result<(), Error> {
        let chunk_bytes = self.chunk_items::<u8>();
        for start in (0..len).step_by(chunk_bytes) {
            let chunk = self.receive_chunk(from, chunk_bytes.min(len - start)).await?;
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
        let mut census = self.begin_census(items);
        self.agree_with(&mut census).await?;
        check_member(root, self.size)?;
        if self.me == root {
            census.fill(gathered)?;
            overwrite(gathered.of_mut(root), items);
        } else {
            gathered.lay_out(&[])?;
        }
        let tree = (!census.has_items()).then(|| self.part_tree::<T>(root, census.counts()));
        self.end_census(census);
        let Some(tree) = tree else { return Ok(()) };
        if self.me == root {
            self.gather_at_root(&tree, gathered).await
        } else {
            self.gather_towards(root, &tree, bytemuck::cast_slice(items)).await
        }
    }

    async fn gather_at_root<T: Pod>(
        &mut self,
        tree: &PartTree,
        gathered: &mut Parts<T>,
    ) -> Result<(), Error> {
        for (child, run) in tree.runs_below(0) {
            let child = self.after(self.me, child);
            if run.len() == 1 {
                let part = gathered.of_mut(self.after(self.me, run.start));
                self.receive::<u8>(child, bytemuck::cast_slice_mut(part)).await?;
            } else if tree.len(&run) > 0 {
                let bytes = self.receive_chunk(child, tree.len(&run)).await?;
                for place in run.clone() {
                    let part = gathered.of_mut(self.after(self.me, place));
                    overwrite(part, &bytes[tree.within(run.start, place..place + 1)]);
                }
            }
        }
        Ok(())
    }

    async fn gather_towards(
        &mut self,
        root: usize,
        tree: &PartTree,
        own: &[u8],
    ) -> Result<(), Error> {
        let place = self.before(self.me, root);
        let parent = self.after(root, PartTree::parent(place));
        if tree.run(place).len() == 1 {
            self.send(parent, own).await?;
            for (child, run) in tree.runs_below(place) {
                self.relay(self.after(root, child), parent, tree.len(&run)).await?;
            }
            return Ok(());
        }
        let mut bytes = own.to_vec();
        bytes.resize(tree.len(&tree.run(place)), 0);
        for (child, run) in tree.runs_below(place) {
            self.receive(self.after(root, child), &mut bytes[tree.within(place, run)]).await?;
        }
        self.send(parent, &bytes).await
    }

    pub(crate) async fn scatter<T: Pod>(
        &mut self,
        root: usize,
        parts: &[impl AsRef<[T]>],
    ) -> Result<Vec<T>, Error> {
        // The root's number of parts goes last, so that all can refuse a wrong one.
        let mut counts = counts_of(parts);
        counts.resize(self.size, 0);
        counts.push(parts.len() as u64);
        self.broadcast(root, bytemuck::cast_slice_mut(&mut counts)).await?;
        self.check_parts(counts[self.size] as usize)?;

        let tree = self.part_tree::<T>(root, &counts);
        let mut own = zeroed(counts[self.me] as usize)?;
        if self.me == root {
            self.scatter_from_root(&tree, parts).await?;
            overwrite(&mut own, parts[root].as_ref());
        } else {
            self.scatter_from(root, &tree, bytemuck::cast_slice_mut(&mut own)).await?;
        }
        Ok(own)
    }

    async fn scatter_from_root<T: Pod>(
        &mut self,
        tree: &PartTree,
        parts: &[impl AsRef<[T]>],
    ) -> Result<(), Error> {
        let mut bytes = Vec::new();
        for (child, run) in tree.runs_below(0) {
            let child = self.after(self.me, child);
            let part_at = |place| bytemuck::cast_slice(parts[self.after(self.me, place)].as_ref());
            if run.len() == 1 {
                let part = part_at(run.start);
                self.send::<u8>(child, part).await?;
            } else {
                bytes.clear();
                run.for_each(|place| bytes.extend_from_slice(part_at(place)));
                self.send(child, &bytes).await?;
            }
        }
        Ok(())
    }

    async fn scatter_from(
        &mut self,
        root: usize,
        tree: &PartTree,
        own: &mut [u8],
    ) -> Result<(), Error> {
        let place = self.before(self.me, root);
        let parent = self.after(root, PartTree::parent(place));
        if tree.run(place).len() == 1 {
            self.receive(parent, own).await?;
            for (child, run) in tree.runs_below(place) {
                self.relay(parent, self.after(root, child), tree.len(&run)).await?;
            }
            return Ok(());
        }
        let mut bytes = vec![0; tree.len(&tree.run(place))];
        self.receive(parent, &mut bytes).await?;
        for (child, run) in tree.runs_below(place) {
            self.send(self.after(root, child), &bytes[tree.within(place, run)]).await?;
        }
        own.copy_from_slice(&bytes[..own.len()]);
        Ok(())
    }
}
