//! The first exchange, and the collectives that combine.
//!
//! Recursive doubling needs a power of two. So the first members pair up until that many are left, and the second of each
//! pair stands for both. Those *players* then combine with their neighbours at a distance of 1, 2, 4 and so on. Every
//! reduction here, short or long, combines in that one order.

use bytemuck::Pod;
use smallvec::SmallVec;

use super::team::{Received, Team, Wires, chunk_items, overwrite};
use super::{Call, Reduction};
use crate::Error;
use crate::message::check_member;

/// A reduction of up to this much travels in the first exchange.
const SHORT_BYTES: usize = 8 << 10;
/// A copy of up to this much needs no allocation.
const STACK_BYTES: usize = 1 << 10;

/// What a member does before and after the players' rounds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Role {
    /// It leaves all to the next member.
    Bystander,
    Player {
        index: usize,
        stands_for_two: bool,
    },
}

#[derive(Clone, Copy)]
struct Pairing {
    players: usize,
    pairs: usize,
}

impl Pairing {
    #[inline(always)]
    fn new(members: usize) -> Self {
        let players = 1 << members.ilog2();
        Self { players, pairs: members - players }
    }

    #[inline(always)]
    fn role(self, member: usize) -> Role {
        if member >= 2 * self.pairs {
            Role::Player { index: member - self.pairs, stands_for_two: false }
        } else if member.is_multiple_of(2) {
            Role::Bystander
        } else {
            Role::Player { index: member / 2, stands_for_two: true }
        }
    }

    #[inline(always)]
    fn member(self, player: usize) -> usize {
        if player < self.pairs { 2 * player + 1 } else { player + self.pairs }
    }

    #[inline(always)]
    fn distances(self) -> impl DoubleEndedIterator<Item = usize> {
        (0..self.players.ilog2()).map(|round| 1 << round)
    }
}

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

/// The `merge` for items that the peer combines too.
#[inline(always)]
fn combining_alike<T: Pod>(
    reduction: &impl Reduction<T>,
    is_peer_earlier: bool,
) -> impl Fn(&mut [T], &[u8]) {
    move |items, theirs| {
        let block_items = (STACK_BYTES / size_of::<T>()).max(1);
        for (items, theirs) in
            items.chunks_mut(block_items).zip(theirs.chunks(block_items * size_of::<T>()))
        {
            if !is_peer_earlier {
                combine(items, theirs, reduction);
                continue;
            }
            let mut own = SmallVec::<[u8; STACK_BYTES]>::new();
            own.extend_from_slice(bytemuck::cast_slice(items));
            overwrite(items, theirs);
            combine(items, &own, reduction);
        }
    }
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

/// Merges a message into `items`, unless its length is another.
#[inline]
fn merging<T: Pod>(items: &mut [T], merge: impl Fn(&mut [T], &[u8])) -> impl FnMut(&[u8]) -> bool {
    move |bytes| (bytes.len() == size_of_val(items)).then(|| merge(items, bytes)).is_some()
}

impl<W: Wires> Team<W> {
    /// Waits until all members have made this call.
    pub(crate) async fn agree(&mut self) -> Result<(), Error> {
        self.agree_and_reduce::<u8>(&mut [], &super::Sum).await
    }

    pub(super) async fn agree_on_root(&mut self, root: usize) -> Result<(), Error> {
        self.agree().await?;
        check_member(root, self.size)
    }

    #[inline]
    async fn agree_and_reduce<T: Pod>(
        &mut self,
        items: &mut [T],
        reduction: &impl Reduction<T>,
    ) -> Result<(), Error> {
        let pairing = Pairing::new(self.size);
        let Role::Player { index, stands_for_two } = pairing.role(self.me) else {
            self.send_with_call(self.me + 1, bytemuck::cast_slice(items)).await?;
            return self.receive_with_call(self.me + 1, merging(items, overwrite)).await;
        };
        if stands_for_two {
            self.receive_with_call(self.me - 1, merging(items, combining(reduction, true))).await?;
        }
        for distance in pairing.distances() {
            let partner = pairing.member(index ^ distance);
            self.send_with_call(partner, bytemuck::cast_slice(items)).await?;
            let merge = combining_alike(reduction, partner < self.me);
            self.receive_with_call(partner, merging(items, merge)).await?;
        }
        if stands_for_two {
            self.send_with_call(self.me - 1, bytemuck::cast_slice(items)).await?;
        }
        Ok(())
    }

    #[inline]
    async fn send_with_call(&mut self, to: usize, bytes: &[u8]) -> Result<(), Error> {
        let call = self.intent.call;
        let call = bytemuck::bytes_of(&call);
        let mut message = SmallVec::<[u8; STACK_BYTES]>::new();
        message.extend_from_slice(bytes);
        message.extend_from_slice(call);
        self.post(to, &message).await
    }

    /// `take` gets what has come with the peer's call, if the calls are the same. It returns whether that is as it should be.
    #[inline]
    async fn receive_with_call(
        &mut self,
        from: usize,
        mut take: impl FnMut(&[u8]) -> bool,
    ) -> Result<(), Error> {
        let own = self.intent.call;
        let mut take =
            |message: &[u8]| message.strip_suffix(bytemuck::bytes_of(&own)).is_some_and(&mut take);
        if self.wires.receive_in_place(self.peer(from), &mut take).await? {
            return Ok(());
        }
        let Received { payload, foreign_type } = self.wires.receive(self.peer(from)).await?;
        if foreign_type.is_none() && take(&payload) {
            return Ok(());
        }
        let theirs = payload.last_chunk().unwrap_or(&[0; size_of::<Call>()]);
        Err(self.mismatch(from, bytemuck::pod_read_unaligned(theirs), foreign_type))
    }

    #[cold]
    fn mismatch(&self, from: usize, theirs: Call, foreign_type: Option<Box<str>>) -> Error {
        let own = self.intent.call;
        let mut cause = format!(
            "the collectives differ: {} called {own}, and {} called {theirs}{}",
            self.address(self.me),
            self.address(from),
            own.hidden_difference(&theirs)
        );
        if let Some(foreign_type) = foreign_type.filter(|_| own.is_same_kind(&theirs)) {
            cause += &format!(
                ", of another type: the first has {}, and the second {foreign_type}",
                self.intent.item_type
            );
        }
        Error::Aborted(cause)
    }

    #[inline]
    pub(crate) async fn all_reduce<T: Pod>(
        &mut self,
        items: &mut [T],
        reduction: &impl Reduction<T>,
    ) -> Result<(), Error> {
        if size_of_val(items) <= SHORT_BYTES {
            return self.agree_and_reduce(items, reduction).await;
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
