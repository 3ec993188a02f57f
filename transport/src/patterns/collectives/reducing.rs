//! The first exchange, and the collectives that combine.
//!
//! Recursive doubling needs a power of two. So the first members pair up until that many are left, and the second of each
//! pair stands for both. Those *players* then combine with their neighbours at a distance of 1, 2, 4 and so on. Every
//! reduction here, short or long, combines in that one order.

use bytemuck::Pod;

use super::Reduction;
use super::call::{Call, Kind};
use super::team::{Team, chunk_items, overwrite};
use crate::patterns::{check_member, fail_job};
use crate::{Error, Transport};

/// A reduction of up to this much travels in the first exchange.
const SHORT_BYTES: usize = 8 << 10;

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

/// The `merge` that combines a peer's items with this member's.
#[inline(always)]
fn combining<T: Pod>(
    reduction: &impl Reduction<T>,
    is_peer_earlier: bool,
) -> impl Fn(&mut [T], &[u8]) {
    move |items, bytes| {
        let pairs = items
            .iter_mut()
            .zip(bytes.chunks_exact(size_of::<T>()).map(bytemuck::pod_read_unaligned));
        if is_peer_earlier {
            pairs.for_each(|(own, theirs)| *own = reduction.combine(theirs, *own));
        } else {
            pairs.for_each(|(own, theirs)| *own = reduction.combine(*own, theirs));
        }
    }
}

#[inline(always)]
fn call_of<T, R: Reduction<T>>(kind: Kind, items: &[T], _: &R) -> Call {
    Call::of::<T>(kind).with_len(items.len()).with_operation(R::OPERATION)
}

impl<P: Transport> Team<'_, P> {
    /// Waits until all members have made this call.
    pub(super) fn agree(&mut self, call: Call) -> Result<(), Error> {
        self.agree_and_reduce::<u8>(call, &mut [], &super::Sum)
    }

    #[inline(always)]
    fn agree_and_reduce<T: Pod>(
        &mut self,
        call: Call,
        items: &mut [T],
        reduction: &impl Reduction<T>,
    ) -> Result<(), Error> {
        call.root().map_or(Ok(()), |root| check_member(root, self.size))?;
        let call = call.in_group(self.group_hash());
        let pairing = Pairing::new(self.size);
        let Role::Player { index, stands_for_two } = pairing.role(self.me) else {
            self.send_with_call(self.me + 1, items, &call)?;
            return self.receive_with_call(self.me + 1, items, &call, overwrite);
        };
        if stands_for_two {
            self.receive_with_call(self.me - 1, items, &call, combining(reduction, true))?;
        }
        for distance in pairing.distances() {
            let partner = pairing.member(index ^ distance);
            self.send_with_call(partner, items, &call)?;
            self.receive_with_call(partner, items, &call, combining(reduction, partner < self.me))?;
        }
        if stands_for_two {
            self.send_with_call(self.me - 1, items, &call)?;
        }
        Ok(())
    }

    #[inline]
    fn send_with_call<T: Pod>(&mut self, to: usize, items: &[T], call: &Call) -> Result<(), Error> {
        let call = bytemuck::bytes_of(call);
        // One word is the usual reduction, and with its length known the message is built in registers.
        let payload = match <&[u8; 8]>::try_from(bytemuck::cast_slice(items)) {
            Ok(word) => self.session.copy(word, call)?,
            Err(_) => self.session.copy(bytemuck::cast_slice(items), call)?,
        };
        self.send_payload(to, payload)
    }

    #[inline]
    fn receive_with_call<T: Pod>(
        &mut self,
        from: usize,
        items: &mut [T],
        call: &Call,
        merge: impl Fn(&mut [T], &[u8]),
    ) -> Result<(), Error> {
        let link = self.link(from);
        let mismatch = self.session.receive_with(link, 0, |payload| {
            let (bytes, theirs) = payload
                .split_last_chunk::<{ size_of::<Call>() }>()
                .unwrap_or((&[], &[0; size_of::<Call>()]));
            let theirs: Call = bytemuck::pod_read_unaligned(theirs);
            if theirs != *call || bytes.len() != size_of_val(items) {
                return Some(theirs);
            }
            merge(items, bytes);
            None
        })?;
        mismatch.map_or(Ok(()), |theirs| Err(self.fail_for_mismatch(call, from, theirs)))
    }

    #[cold]
    fn fail_for_mismatch(&mut self, own: &Call, peer: usize, theirs: Call) -> Error {
        let me = self.session.port.info().address;
        let cause = format!(
            "the collectives differ: {me} called {own}, and {} called {theirs}{}",
            self.address(peer),
            own.hidden_difference(&theirs)
        );
        fail_job(self.session.port, cause)
    }

    #[inline(always)]
    pub(super) fn all_reduce<T: Pod>(
        &mut self,
        items: &mut [T],
        reduction: &impl Reduction<T>,
    ) -> Result<(), Error> {
        let call = call_of(Kind::AllReduce, items, reduction);
        if size_of_val(items) <= SHORT_BYTES {
            return self.agree_and_reduce(call, items, reduction);
        }
        self.agree(call)?;
        let pairing = Pairing::new(self.size);
        let Role::Player { index, stands_for_two } = pairing.role(self.me) else {
            self.send(self.me + 1, items)?;
            return self.receive(self.me + 1, items, overwrite);
        };
        if stands_for_two {
            self.receive(self.me - 1, items, combining(reduction, true))?;
        }
        self.halve_and_double(pairing, index, 1, items, reduction)?;
        if stands_for_two {
            self.send(self.me - 1, items)?;
        }
        Ok(())
    }

    /// A reduce-scatter on the way in, and an all-gather on the way out. Each of two partners takes on half of the items.
    fn halve_and_double<T: Pod>(
        &mut self,
        pairing: Pairing,
        index: usize,
        distance: usize,
        items: &mut [T],
        reduction: &impl Reduction<T>,
    ) -> Result<(), Error> {
        if distance == pairing.players {
            return Ok(());
        }
        let partner = pairing.member(index ^ distance);
        let (first, second) = items.split_at_mut(items.len() / 2);
        let (own, theirs) = if self.me < partner { (first, second) } else { (second, first) };
        self.exchange((partner, theirs), (partner, own), combining(reduction, partner < self.me))?;
        self.halve_and_double(pairing, index, 2 * distance, own, reduction)?;
        self.exchange((partner, own), (partner, theirs), overwrite)
    }

    pub(super) fn reduce<T: Pod>(
        &mut self,
        root: usize,
        items: &mut [T],
        reduction: &impl Reduction<T>,
    ) -> Result<(), Error> {
        self.agree(call_of(Kind::Reduce, items, reduction).with_root(root))?;
        let mut partial = Vec::new();
        for chunk in items.chunks_mut(chunk_items::<T>()) {
            partial.clear();
            partial.extend_from_slice(chunk);
            self.reduce_chunk(root, &mut partial, reduction)?;
            if self.me == root {
                chunk.copy_from_slice(&partial);
            }
        }
        Ok(())
    }

    /// Of two partners, the one that is further from the root's player sends, and drops out.
    fn reduce_chunk<T: Pod>(
        &mut self,
        root: usize,
        partial: &mut [T],
        reduction: &impl Reduction<T>,
    ) -> Result<(), Error> {
        let pairing = Pairing::new(self.size);
        let Role::Player { index, stands_for_two } = pairing.role(self.me) else {
            self.send(self.me + 1, partial)?;
            return if self.me == root {
                self.receive(self.me + 1, partial, overwrite)
            } else {
                Ok(())
            };
        };
        if stands_for_two {
            self.receive(self.me - 1, partial, combining(reduction, true))?;
        }
        let winner = match pairing.role(root) {
            Role::Player { index, .. } => index,
            Role::Bystander => root / 2,
        };
        for distance in pairing.distances() {
            let partner = pairing.member(index ^ distance);
            if (index ^ winner) & distance != 0 {
                return self.send(partner, partial);
            }
            self.receive(partner, partial, combining(reduction, partner < self.me))?;
        }
        if self.me == root { Ok(()) } else { self.send(root, partial) }
    }

    /// After the round of each distance, a member has combined twice as many of those up to itself.
    pub(super) fn scan<T: Pod>(
        &mut self,
        items: &mut [T],
        reduction: &impl Reduction<T>,
    ) -> Result<(), Error> {
        self.agree(call_of(Kind::Scan, items, reduction))?;
        for chunk in items.chunks_mut(chunk_items::<T>()) {
            for distance in self.doublings() {
                if self.me + distance < self.size {
                    self.send(self.me + distance, chunk)?;
                }
                if distance <= self.me {
                    self.receive(self.me - distance, chunk, combining(reduction, true))?;
                }
            }
        }
        Ok(())
    }

    /// 1, 2, 4 and so on, below the number of members.
    pub(super) fn doublings(&self) -> impl Iterator<Item = usize> + use<P> {
        Pairing::new(self.size.next_power_of_two()).distances()
    }
}
