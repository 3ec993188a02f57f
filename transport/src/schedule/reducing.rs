//! The collectives that combine.
//!
//! Every reduction, short or long, combines in the order of the [first exchange](super::opening). So its result depends only
//! on the number of members.

use bytemuck::Pod;

use super::Reduction;
use super::opening::{Cargo, Pairing, Role, SHORT_BYTES, Sender};
use super::team::{Team, Wires, chunk_items, overwrite};
use crate::Error;
use crate::message::check_member;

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

/// The `merge` for items that this member alone combines.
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

impl<T: Pod, R: Reduction<T>> Cargo for Reduced<'_, T, R> {
    #[inline]
    fn pack(&self, message: &mut Vec<u8>) {
        message.extend_from_slice(bytemuck::cast_slice(self.items));
    }

    #[inline]
    fn unpack(&mut self, bytes: &[u8], sender: Sender<'_>) -> bool {
        match sender {
            _ if bytes.len() != size_of_val(self.items) => return false,
            Sender::Bystander => combining(self.reduction, true)(self.items, bytes),
            Sender::StandIn => overwrite(self.items, bytes),
            Sender::LaterPlayer => combine(self.items, bytes, self.reduction),
            Sender::EarlierPlayer { sent } => {
                overwrite(self.items, bytes);
                combine(self.items, sent, self.reduction);
            }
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
        if size_of_val(items) <= SHORT_BYTES {
            return self.agree_with(&mut Reduced { items, reduction }).await;
        }
        self.agree().await?;
        let pairing = Pairing::new(self.size);
        let Role::Player { index, stands_for_two } = pairing.role(self.me) else {
            self.send(self.me + 1, items).await?;
            return self.receive(self.me + 1, items, overwrite).await;
        };
        if stands_for_two {
            self.receive(self.me - 1, items, combining(reduction, true)).await?;
        }
        self.halve_and_double(pairing, index, items, reduction).await?;
        if stands_for_two {
            self.send(self.me - 1, items).await?;
        }
        Ok(())
    }

    /// A reduce-scatter on the way in, and an all-gather on the way out. Each of two partners takes on half of the items.
    async fn halve_and_double<T: Pod>(
        &mut self,
        pairing: Pairing,
        index: usize,
        items: &mut [T],
        reduction: &impl Reduction<T>,
    ) -> Result<(), Error> {
        for distance in pairing.distances() {
            let partner = pairing.member(index ^ distance);
            let (own, theirs) = halves(items, index, distance);
            self.exchange(
                (partner, theirs),
                (partner, own),
                combining(reduction, partner < self.me),
            )
            .await?;
        }
        for distance in pairing.distances().rev() {
            let partner = pairing.member(index ^ distance);
            let (own, theirs) = halves(items, index, distance);
            self.exchange((partner, own), (partner, theirs), overwrite).await?;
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
        self.all_reduce(&mut items, reduction).await?;
        self.check_parts(lens.len())?;
        let start: usize = lens[..self.me].iter().sum();
        Ok(items[start..][..lens[self.me]].to_vec())
    }

    /// Returns whether this member is the root.
    pub(crate) async fn reduce<T: Pod>(
        &mut self,
        root: usize,
        items: &mut [T],
        reduction: &impl Reduction<T>,
    ) -> Result<bool, Error> {
        if size_of_val(items) <= SHORT_BYTES {
            let items = if self.me == root { items } else { &mut items.to_vec() };
            self.agree_with(&mut Reduced { items, reduction }).await?;
            return check_member(root, self.size).map(|()| self.me == root);
        }
        self.agree_on_root(root).await?;
        let mut partial = Vec::new();
        for chunk in items.chunks_mut(chunk_items::<T>()) {
            partial.clear();
            partial.extend_from_slice(chunk);
            self.reduce_chunk(root, &mut partial, reduction).await?;
            if self.me == root {
                chunk.copy_from_slice(&partial);
            }
        }
        Ok(self.me == root)
    }

    /// Of two partners, the one that is further from the root's player sends, and drops out.
    async fn reduce_chunk<T: Pod>(
        &mut self,
        root: usize,
        partial: &mut [T],
        reduction: &impl Reduction<T>,
    ) -> Result<(), Error> {
        let pairing = Pairing::new(self.size);
        let Role::Player { index, stands_for_two } = pairing.role(self.me) else {
            self.send(self.me + 1, partial).await?;
            if self.me == root {
                self.receive(self.me + 1, partial, overwrite).await?;
            }
            return Ok(());
        };
        if stands_for_two {
            self.receive(self.me - 1, partial, combining(reduction, true)).await?;
        }
        let winner = match pairing.role(root) {
            Role::Player { index, .. } => index,
            Role::Bystander => root / 2,
        };
        for distance in pairing.distances() {
            let partner = pairing.member(index ^ distance);
            if (index ^ winner) & distance != 0 {
                return self.send(partner, partial).await;
            }
            self.receive(partner, partial, combining(reduction, partner < self.me)).await?;
        }
        if self.me == root { Ok(()) } else { self.send(root, partial).await }
    }

    /// After the round of each distance, a member has combined twice as many of those up to itself.
    pub(crate) async fn scan<T: Pod>(
        &mut self,
        items: &mut [T],
        reduction: &impl Reduction<T>,
    ) -> Result<(), Error> {
        self.agree().await?;
        for chunk in items.chunks_mut(chunk_items::<T>()) {
            for distance in self.doublings() {
                if self.me + distance < self.size {
                    self.send(self.me + distance, chunk).await?;
                }
                if distance <= self.me {
                    self.receive(self.me - distance, chunk, combining(reduction, true)).await?;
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
        self.exchange(
            (self.after(self.me, 1), &scanned),
            (self.before(self.me, 1), incoming),
            overwrite,
        )
        .await?;
        Ok(self.me > 0)
    }

    /// 1, 2, 4 and so on, below the number of members.
    pub(super) fn doublings(&self) -> impl Iterator<Item = usize> + use<W> {
        Pairing::new(self.size.next_power_of_two()).distances()
    }
}

/// What the player `index` has left of `items` when it meets its partner at `distance`: its own half, and the partner's.
fn halves<T>(mut items: &mut [T], index: usize, distance: usize) -> (&mut [T], &mut [T]) {
    let mut round = 1;
    loop {
        let (first, second) = items.split_at_mut(items.len() / 2);
        let (own, theirs) = if index & round == 0 { (first, second) } else { (second, first) };
        if round == distance {
            return (own, theirs);
        }
        items = own;
        round *= 2;
    }
}
