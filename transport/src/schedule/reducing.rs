//! The collectives that combine.
//!
//! Every reduction, short or long, combines in the order of the [first exchange](super::opening). So its result depends only
//! on the number of members.
//!
//! Long items are combined by *recursive halving*, as Rabenseifner proposed. In each round two players split what they have,
//! and each combines one half. Every player is left with a *share* of the result, which then goes to whoever wants it.

use std::ops::Range;

use bytemuck::Pod;

use super::Reduction;
use super::Wires;
use super::opening::{Cargo, Pairing, Partner, Role};
use super::parts::bounds;
use super::team::{Team, overwrite};
use crate::Error;
use crate::message::check_member;

const CHUNKS_A_BLOCK: usize = 16;

/// Combines two members' items, and leaves the result in `earlier`.
///
/// Partners must get the same bits. A compiler may swap the operands of a sum, which decides the sign of a NaN, and may do
/// so differently in each copy of a loop. So there is one copy, and both partners give it their items in the same order.
#[inline(never)]
fn combine<T: Pod>(earlier: &mut [T], later: &[u8], reduction: &impl Reduction<T>) {
    let later = later.chunks_exact(size_of::<T>()).map(bytemuck::pod_read_unaligned);
    earlier
        .iter_mut()
        .zip(later)
        .for_each(|(earlier, later)| *earlier = reduction.combine(*earlier, later));
}

/// The merge for items that this member alone combines.
fn combining<T: Pod>(
    reduction: &impl Reduction<T>,
    is_peer_earlier: bool,
) -> impl Fn(&mut [T], &[u8]) {
    move |items, bytes| {
        if !is_peer_earlier {
            return combine(items, bytes, reduction);
        }
        let earlier = bytes.chunks_exact(size_of::<T>()).map(bytemuck::pod_read_unaligned);
        items
            .iter_mut()
            .zip(earlier)
            .for_each(|(own, earlier)| *own = reduction.combine(earlier, *own));
    }
}

/// The reduction of the members that this one speaks for.
struct Reduced<'a, T, R> {
    items: &'a mut [T],
    reduction: &'a R,
}

impl<T: Pod, R: Reduction<T>> Reduced<'_, T, R> {
    /// Combines the items with a partner's. Both call [`combine`] on the same blocks, so each item meets the same instruction.
    #[inline]
    fn combine_blocks(&mut self, theirs: &[u8], are_earlier: bool) {
        const BLOCK_BYTES: usize = 512;
        let block_items = (BLOCK_BYTES / size_of::<T>()).max(1);
        let blocks =
            self.items.chunks_mut(block_items).zip(theirs.chunks(block_items * size_of::<T>()));
        if !are_earlier {
            return blocks.for_each(|(items, later)| combine(items, later, self.reduction));
        }
        let room = if size_of::<T>() <= BLOCK_BYTES {
            &mut [0; BLOCK_BYTES][..]
        } else {
            &mut vec![0; size_of::<T>()]
        };
        for (items, earlier) in blocks {
            let later = &mut room[..earlier.len()];
            overwrite(later, items);
            overwrite(items, earlier);
            combine(items, later, self.reduction);
        }
    }
}

impl<T: Pod, R: Reduction<T>> Cargo for Reduced<'_, T, R> {
    #[inline]
    fn pieces(&self, _: Partner) -> [&[u8]; 2] {
        [bytemuck::cast_slice(self.items), &[]]
    }

    #[inline]
    fn unpack(&mut self, bytes: &[u8], sender: Partner) -> bool {
        match sender {
            _ if bytes.len() != size_of_val(self.items) => return false,
            Partner::Bystander => combining(self.reduction, true)(self.items, bytes),
            Partner::StandIn => overwrite(self.items, bytes),
            Partner::LaterPlayer => self.combine_blocks(bytes, false),
            Partner::EarlierPlayer => self.combine_blocks(bytes, true),
        }
        true
    }
}

impl<W: Wires> Team<W> {
    #[inline]
    pub(crate) async fn all_reduce<T: Pod>(
        &mut self,
        items: &mut [T],
        reduction: &impl Reduction<T>,
    ) -> Result<(), Error> {
        if size_of_val(items) <= self.short_bytes() {
            return self.agree_with(&mut Reduced { items, reduction }).await;
        }
        self.agree().await?;
        self.halve(items, reduction).await?;
        let pairing = Pairing::new(self.size);
        let Role::Player { index, stands_for_two } = pairing.role(self.me) else {
            return self.receive(self.me + 1, items).await;
        };
        for distance in pairing.distances().rev() {
            let partner = pairing.member(index ^ distance);
            let (own, theirs) = halves(items, index, distance);
            self.exchange((partner, own), (partner, theirs)).await?;
        }
        if stands_for_two {
            self.send(self.me - 1, items).await?;
        }
        Ok(())
    }

    /// Leaves each player with its share of the result.
    async fn halve<T: Pod>(
        &mut self,
        items: &mut [T],
        reduction: &impl Reduction<T>,
    ) -> Result<(), Error> {
        let pairing = Pairing::new(self.size);
        let Role::Player { index, stands_for_two } = pairing.role(self.me) else {
            return self.send(self.me + 1, items).await;
        };
        if stands_for_two {
            self.receive_merging(self.me - 1, items, combining(reduction, true)).await?;
        }
        for distance in pairing.distances() {
            let partner = pairing.member(index ^ distance);
            let (own, theirs) = halves(items, index, distance);
            self.exchange_merging(
                (partner, theirs),
                (partner, own),
                combining(reduction, partner < self.me),
            )
            .await?;
        }
        Ok(())
    }

    /// `items` are parts of these lengths, end to end. Returns this member's part of their reduction.
    pub(crate) async fn reduce_scatter<T: Pod>(
        &mut self,
        mut items: Vec<T>,
        lens: &[usize],
        reduction: &impl Reduction<T>,
    ) -> Result<Vec<T>, Error> {
        let is_short = size_of_val(&items[..]) <= self.short_bytes();
        if is_short {
            self.agree_with(&mut Reduced { items: &mut items, reduction }).await?;
        } else {
            self.agree().await?;
        }
        self.check_parts(lens.len())?;
        let bounds: Vec<_> = bounds(lens.iter().map(|&len| len as u64), 1).collect();
        let part_of = |member: usize| bounds[member]..bounds[member + 1];
        let own_part = part_of(self.me);
        if is_short {
            return Ok(items[own_part].to_vec());
        }

        self.halve(&mut items, reduction).await?;
        let pairing = Pairing::new(self.size);
        let share_of = |member| match pairing.role(member) {
            Role::Player { index, .. } => share(items.len(), index, pairing.players()),
            Role::Bystander => 0..0,
        };
        let own_share = share_of(self.me);
        let mut result = items[own_part.clone()].to_vec();
        for distance in 1..self.size {
            let target = self.after(self.me, distance);
            let source = self.before(self.me, distance);
            let outgoing = &items[part_of(target)][within(part_of(target), &own_share)];
            let incoming = &mut result[within(own_part.clone(), &share_of(source))];
            self.exchange((target, outgoing), (source, incoming)).await?;
        }
        Ok(result)
    }

    /// Returns whether this member is the root.
    pub(crate) async fn reduce<T: Pod>(
        &mut self,
        root: usize,
        items: &mut [T],
        reduction: &impl Reduction<T>,
    ) -> Result<bool, Error> {
        if size_of_val(items) <= self.short_bytes() {
            let items = if self.me == root { items } else { &mut items.to_vec() };
            self.agree_with(&mut Reduced { items, reduction }).await?;
            return check_member(root, self.size).map(|()| self.me == root);
        }
        self.agree_on_root(root).await?;
        // Only the root's items may change, so the others work on a copy, a block at a time.
        let mut copy = Vec::new();
        for mut block in items.chunks_mut(CHUNKS_A_BLOCK * self.chunk_items::<T>()) {
            if self.me != root {
                copy.clear();
                copy.extend_from_slice(block);
                block = &mut copy;
            }
            self.halve(block, reduction).await?;
            self.gather_shares(root, block).await?;
        }
        Ok(self.me == root)
    }

    /// Of two partners, the one that is further from the root's player sends, and drops out.
    async fn gather_shares<T: Pod>(&mut self, root: usize, items: &mut [T]) -> Result<(), Error> {
        let pairing = Pairing::new(self.size);
        let Role::Player { index, .. } = pairing.role(self.me) else {
            if self.me == root {
                self.receive(self.me + 1, items).await?;
            }
            return Ok(());
        };
        let winner = match pairing.role(root) {
            Role::Player { index, .. } => index,
            Role::Bystander => root / 2,
        };
        for distance in pairing.distances().rev() {
            let partner = pairing.member(index ^ distance);
            let (own, theirs) = halves(items, index, distance);
            if (index ^ winner) & distance != 0 {
                return self.send(partner, own).await;
            }
            self.receive(partner, theirs).await?;
        }
        if self.me == root { Ok(()) } else { self.send(root, items).await }
    }

    /// After the round of each distance, a member has combined twice as many of those up to itself.
    pub(crate) async fn scan<T: Pod>(
        &mut self,
        items: &mut [T],
        reduction: &impl Reduction<T>,
    ) -> Result<(), Error> {
        self.agree().await?;
        for chunk in items.chunks_mut(self.chunk_items::<T>()) {
            for distance in self.doublings() {
                if self.me + distance < self.size {
                    self.send(self.me + distance, chunk).await?;
                }
                if distance <= self.me {
                    self.receive_merging(self.me - distance, chunk, combining(reduction, true))
                        .await?;
                }
            }
        }
        Ok(())
    }

    /// Each member passes its scan to the next. Returns `false` at the first, whose items stay as they were.
    pub(crate) async fn exclusive_scan<T: Pod>(
        &mut self,
        items: &mut [T],
        reduction: &impl Reduction<T>,
    ) -> Result<bool, Error> {
        let mut scanned = items.to_vec();
        self.scan(&mut scanned, reduction).await?;
        if self.me + 1 == self.size {
            scanned.clear();
        }
        let incoming = if self.me == 0 { &mut [] } else { items };
        self.exchange((self.after(self.me, 1), &scanned), (self.before(self.me, 1), incoming))
            .await?;
        Ok(self.me > 0)
    }

    /// 1, 2, 4 and so on, below the number of members.
    pub(super) fn doublings(&self) -> impl Iterator<Item = usize> + use<W> {
        Pairing::new(self.size.next_power_of_two()).distances()
    }
}

/// What the player `index` has left of `len` items, once it has halved them among so many players.
fn share(len: usize, index: usize, players: usize) -> Range<usize> {
    (0..players.ilog2()).fold(0..len, |range, round| {
        let middle = range.start + range.len() / 2;
        if index >> round & 1 == 0 { range.start..middle } else { middle..range.end }
    })
}

/// What the player `index` has left of `items` when it meets its partner at `distance`: its own half, and the partner's.
fn halves<T>(items: &mut [T], index: usize, distance: usize) -> (&mut [T], &mut [T]) {
    let left = share(items.len(), index, distance);
    let middle = left.len() / 2;
    let (first, second) = items[left].split_at_mut(middle);
    if index & distance == 0 { (first, second) } else { (second, first) }
}

/// What `part` has in common with `share`, counted from the start of `part`.
fn within(part: Range<usize>, share: &Range<usize>) -> Range<usize> {
    let offset = |position: usize| position.clamp(part.start, part.end) - part.start;
    offset(share.start)..offset(share.end)
}
