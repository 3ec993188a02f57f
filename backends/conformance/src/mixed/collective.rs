//! Every collective, blocking or started, with its result worked out in sequence.

use fabric_backends::{Among, AnyPort, Collectives, Parts, Sum};
use strum::VariantArray;

use super::execute::{Ending, ending};
use super::{Outcome, words};

#[derive(Clone, Copy, Debug, PartialEq, Eq, VariantArray)]
pub enum Algorithm {
    Barrier,
    Broadcast,
    AllReduce,
    Reduce,
    ReduceScatter,
    Scan,
    ExclusiveScan,
    Gather,
    AllGather,
    Scatter,
    AllToAll,
}

#[derive(Clone, Copy, Debug)]
pub struct CollectiveCall {
    pub(super) id: u64,
    pub algorithm: Algorithm,
    pub group: usize,
    /// The size of the group, and a position in it.
    pub(super) size: usize,
    pub(super) root: usize,
    pub(super) words: usize,
}

fn sum(parts: impl Iterator<Item = Vec<u64>>) -> Option<Vec<u64>> {
    parts.reduce(|sum, part| sum.iter().zip(part).map(|(a, b)| a.wrapping_add(b)).collect())
}

impl CollectiveCall {
    /// What a member gives where all have one length.
    fn items(&self, member: usize) -> Vec<u64> {
        words(self.id, member, self.words)
    }

    /// What a member has for another. Its length depends on the receiver, and on the sender too unless parts are reduced.
    fn part(&self, from: usize, to: usize) -> Vec<u64> {
        let skew = if self.algorithm == Algorithm::ReduceScatter { to } else { from + to };
        words(self.id, from * self.size + to, self.words * (skew % 3) / self.size)
    }

    fn parts(&self, from: usize) -> Vec<Vec<u64>> {
        (0..self.size).map(|to| self.part(from, to)).collect()
    }

    pub(super) fn expected(&self, me: usize) -> Vec<u64> {
        let sum_below = |end| sum((0..end).map(|member| self.items(member)));
        let parts_for = |to| (0..self.size).map(move |from| self.part(from, to));
        let result = match self.algorithm {
            Algorithm::Barrier => None,
            Algorithm::Broadcast => Some(self.items(self.root)),
            Algorithm::Reduce if me != self.root => Some(self.items(me)),
            Algorithm::AllReduce | Algorithm::Reduce => sum_below(self.size),
            Algorithm::ReduceScatter => sum(parts_for(me)),
            Algorithm::Scan => sum_below(me + 1),
            Algorithm::ExclusiveScan => sum_below(me),
            Algorithm::Gather if me != self.root => None,
            Algorithm::Gather | Algorithm::AllGather => Some(parts_for(0).flatten().collect()),
            Algorithm::Scatter => Some(self.part(self.root, me)),
            Algorithm::AllToAll => Some(parts_for(me).flatten().collect()),
        };
        result.unwrap_or_default()
    }

    pub(super) fn run(&self, group: &mut Among<'_, AnyPort>, me: usize) -> Outcome<Vec<u64>> {
        let mut items = self.items(me);
        match self.algorithm {
            Algorithm::Barrier => group.barrier().map(|()| Vec::new()),
            Algorithm::Broadcast => group.broadcast(self.root, &mut items).map(|()| items),
            Algorithm::AllReduce => group.all_reduce_each(&mut items, Sum).map(|()| items),
            Algorithm::Reduce => group.reduce_each(self.root, &mut items, Sum).map(|()| items),
            Algorithm::ReduceScatter => group.reduce_scatter(&self.parts(me), Sum),
            Algorithm::Scan => group.scan_each(&mut items, Sum).map(|()| items),
            Algorithm::ExclusiveScan => {
                let has_result = group.exclusive_scan_each(&mut items, Sum)?;
                Ok(if has_result { items } else { Vec::new() })
            }
            Algorithm::Gather => group.gather(self.root, &self.part(me, 0)),
            Algorithm::AllGather => group.all_gather(&self.part(me, 0)),
            Algorithm::Scatter => group.scatter(self.root, &self.parts(me)),
            Algorithm::AllToAll => group.all_to_all(&self.parts(me)),
        }
    }

    pub(super) fn start(&self, group: &mut Among<'_, AnyPort>, me: usize) -> Outcome<Ending> {
        let items = self.items(me);
        let same = std::convert::identity;
        Ok(match self.algorithm {
            Algorithm::Barrier => ending(group.start_barrier()?, |()| Vec::new()),
            Algorithm::Broadcast => ending(group.start_broadcast(self.root, items)?, same),
            Algorithm::AllReduce => ending(group.start_all_reduce_each(items, Sum)?, same),
            Algorithm::Reduce => {
                ending(group.start_reduce_each(self.root, items.clone(), Sum)?, move |sums| {
                    sums.unwrap_or(items)
                })
            }
            Algorithm::ReduceScatter => {
                ending(group.start_reduce_scatter(&self.parts(me), Sum)?, same)
            }
            Algorithm::Scan => ending(group.start_scan_each(items, Sum)?, same),
            Algorithm::ExclusiveScan => {
                ending(group.start_exclusive_scan_each(items, Sum)?, Option::unwrap_or_default)
            }
            Algorithm::Gather => {
                ending(group.start_gather(self.root, self.part(me, 0))?, Parts::into_vec)
            }
            Algorithm::AllGather => {
                ending(group.start_all_gather(self.part(me, 0))?, Parts::into_vec)
            }
            Algorithm::Scatter => ending(group.start_scatter(self.root, self.parts(me))?, same),
            Algorithm::AllToAll => ending(group.start_all_to_all(self.parts(me))?, Parts::into_vec),
        })
    }
}
