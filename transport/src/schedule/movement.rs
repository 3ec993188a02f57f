//! Broadcast and all-gather, which give every member the same data.
//!
//! Where lengths vary, the members learn them in the first exchange, so that each chunk can go straight to its place.
//! Long data enters each [run](super::locality) once, and is passed on within it.

use std::ops::Range;

use arrayvec::ArrayVec;
use bytemuck::Pod;
use fabric_contract::copying::append;

use super::Wires;
use super::locality::run_of;
use super::opening::{Cargo, Partner};
use super::parts::{Parts, bounds};
use super::team::{Team, overwrite};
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

/// Where a member gets the chunks of a broadcast, and where it passes them.
struct Links {
    parent: Option<usize>,
    children: ArrayVec<usize, 4>,
}

impl Links {
    /// Those of `me` in a binary tree, so that none of `members` sends the data more than twice.
    fn in_tree(members: Range<usize>, root: usize, me: usize) -> Self {
        let size = members.len();
        let place = (me + size - root) % size;
        let at = |place| members.start + (root - members.start + place) % size;
        Self {
            parent: place.checked_sub(1).map(|before| at(before / 2)),
            children: (2 * place + 1..size.min(2 * place + 3)).map(at).collect(),
        }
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
    match items.get_disjoint_mut([position..end, position + count..end + count]) {
        Ok([old_place, new_place]) => overwrite(new_place, old_place),
        Err(_) => items.copy_within(position..end, position + count),
    }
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
            append(&mut self.bytes, bytes);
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
        let whole = [0, self.size];
        let bounds = self.locality().map_or(&whole[..], |locality| &locality.bounds);
        let [own_run, root_run] = [self.me, root].map(|member| run_of(bounds, member));
        let entry_of = |run| if run == root_run { root } else { bounds[run] };
        let mut links =
            Links::in_tree(bounds[own_run]..bounds[own_run + 1], entry_of(own_run), self.me);
        if self.me == entry_of(own_run) {
            let among_runs = Links::in_tree(0..bounds.len() - 1, root_run, own_run);
            links.parent = among_runs.parent.map(entry_of);
            for run in among_runs.children {
                links.children.insert(0, entry_of(run));
            }
        }
        self.pass_down(links, bytes).await
    }

    async fn pass_down(&mut self, links: Links, bytes: &mut [u8]) -> Result<(), Error> {
        // Two members have no pipeline to fill.
        if self.size == 2 {
            return match links.parent {
                Some(parent) => self.receive(parent, bytes).await,
                None => self.exchange((1 - self.me, bytes), (self.me, &mut [])).await,
            };
        }
        for chunk in bytes.chunks_mut(self.chunk_items::<u8>()) {
            if let Some(parent) = links.parent {
                self.receive(parent, chunk).await?;
            }
            for &child in &links.children {
                self.send(child, chunk).await?;
            }
        }
        Ok(())
    }

    /// Gives every member the parts with these bounds, of which each has its own.
    async fn spread(&mut self, bytes: &mut [u8], bounds: &[usize]) -> Result<(), Error> {
        let Some(locality) = self.locality().cloned() else {
            return self.circulate(bytes, bounds, self.me, |member| member).await;
        };
        let runs = &locality.bounds;
        let own_run = run_of(runs, self.me);
        let first = runs[own_run];
        if self.me == first {
            for member in first + 1..runs[own_run + 1] {
                self.receive(member, &mut bytes[bounds[member]..bounds[member + 1]]).await?;
            }
            let bounds: Vec<_> = runs.iter().map(|&member| bounds[member]).collect();
            self.circulate(bytes, &bounds, own_run, |run| runs[run]).await?;
        } else {
            self.send(first, &bytes[bounds[self.me]..bounds[self.me + 1]]).await?;
        }
        self.pass_down(Links::in_tree(first..runs[own_run + 1], first, self.me), bytes).await
    }

    /// Bruck's all-gather, in place, among those that have a part each. This member's is the one at `own`. In each round it
    /// passes on the parts that it has, from that one on.
    async fn circulate(
        &mut self,
        bytes: &mut [u8],
        bounds: &[usize],
        own: usize,
        member_at: impl Fn(usize) -> usize,
    ) -> Result<(), Error> {
        let size = bounds.len() - 1;
        // Parts that pass the last go on with the first.
        let pieces = |first: usize, count: usize| {
            [
                bounds[first]..bounds[size.min(first + count)],
                0..bounds[(first + count).saturating_sub(size)],
            ]
        };
        for distance in self.doublings().take_while(|&distance| distance < size) {
            let count = distance.min(size - distance);
            let target = member_at((own + size - distance) % size);
            let source = (own + distance) % size;
            let mut outgoing = pieces(own, count);
            // Short pieces leave together, so that parts which wrap take one step too.
            if outgoing.iter().map(Range::len).sum::<usize>() <= self.chunk_items::<u8>() {
                for piece in &mut outgoing {
                    self.send(target, &bytes[std::mem::take(piece)]).await?;
                }
            }
            for (outgoing, incoming) in outgoing.into_iter().zip(pieces(source, count)) {
                let (outgoing, incoming) = borrow_both(bytes, outgoing, incoming);
                self.exchange((target, outgoing), (member_at(source), incoming)).await?;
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
        if !census.has_items() && self.size == 2 {
            // Nothing is passed on, so the items leave from where they lie, and are still in the cache for their own copy.
            let other = 1 - self.me;
            self.exchange((other, items), (other, gathered.of_mut(other))).await?;
            overwrite(gathered.of_mut(self.me), items);
        } else if !census.has_items() {
            let bounds: Vec<_> = bounds(census.counts().iter().copied(), size_of::<T>()).collect();
            overwrite(gathered.of_mut(self.me), items);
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
        append(&mut bytes, if has_items { bytemuck::cast_slice(items) } else { &[] });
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
