//! The binomial tree over all ports, and the waves that sum over it.
//!
//! A port adds its own tally to its children's, and reports that to its parent. The root's sum then goes down the same
//! way. A child reports for the next wave only after it has the result of the last, so waves need no numbers.

use fabric_contract::parent;

use super::wire::Tally;

/// One port's place in the tree.
pub(crate) struct Tree {
    parent: Option<u32>,
    children: Vec<u32>,
}

/// Appends the children of `port` in the whole tree, with its own children in the place of each that is lost.
fn add_survivors_below(port: u32, size: u32, is_lost: &impl Fn(u32) -> bool, found: &mut Vec<u32>) {
    let children = (0..port.trailing_zeros()).map(|bit| port + (1 << bit));
    for child in children.take_while(|&child| child < size) {
        if is_lost(child) {
            add_survivors_below(child, size, is_lost, found)
        } else {
            found.push(child)
        }
    }
}

impl Tree {
    pub(crate) fn new(me: u32, size: u32) -> Self {
        Self::of_survivors(me, size, |_| false)
    }

    /// A port hangs from its nearest ancestor that is not lost. Those that have none hang from the first survivor.
    pub(super) fn of_survivors(me: u32, size: u32, is_lost: impl Fn(u32) -> bool) -> Self {
        let root = (0..me).find(|&port| !is_lost(port));
        let mut ancestors = std::iter::successors(parent(me), |&port| parent(port));
        let mut children = Vec::new();
        if root.is_none() && me > 0 {
            add_survivors_below(0, size, &is_lost, &mut children);
            children.retain(|&orphan| orphan != me);
        }
        add_survivors_below(me, size, &is_lost, &mut children);
        Self { parent: ancestors.find(|&port| !is_lost(port)).or(root), children }
    }

    pub(crate) fn parent(&self) -> Option<u32> {
        self.parent
    }

    pub(crate) fn children(&self) -> impl Iterator<Item = u32> {
        self.children.iter().copied()
    }

    pub(crate) fn neighbours(&self) -> impl Iterator<Item = u32> {
        self.parent.into_iter().chain(self.children())
    }
}

/// One port's part in a series of waves.
#[derive(Default)]
pub(super) struct Waves {
    /// The sum so far, once this port has joined.
    own: Option<Tally>,
    /// Each child that has reported, and its subtree's sum.
    reports: Vec<(u32, Tally)>,
}

impl Waves {
    pub(super) fn is_joined(&self) -> bool {
        self.own.is_some()
    }

    /// A child that has not reported for the wave in hand.
    pub(super) fn missing_child(&self, tree: &Tree) -> Option<u32> {
        tree.children().find(|&child| self.reports.iter().all(|report| report.0 != child))
    }

    /// A child that has reported for a wave which this port has not joined.
    pub(super) fn early_child(&self) -> Option<u32> {
        self.reports.first().filter(|_| !self.is_joined()).map(|report| report.0)
    }

    /// Returns the sum of the subtree, if that is now complete.
    pub(super) fn join(&mut self, tree: &Tree, own: Tally) -> Option<Tally> {
        debug_assert!(!self.is_joined());
        self.own = Some(own);
        self.sum(tree)
    }

    /// Returns the sum of the subtree, if that is now complete.
    pub(super) fn handle_up(&mut self, tree: &Tree, child: u32, sum: Tally) -> Option<Tally> {
        self.reports.push((child, sum));
        self.sum(tree)
    }

    fn sum(&self, tree: &Tree) -> Option<Tally> {
        let own = self.own.filter(|_| self.reports.len() == tree.children().count())?;
        Some(self.reports.iter().fold(own, |sum, report| sum + report.1))
    }

    /// The result has come. Returns whether this port was waiting for one.
    pub(super) fn handle_down(&mut self) -> bool {
        self.reports.clear();
        self.own.take().is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_survivors_of_any_losses_form_one_tree() {
        const SIZE: u32 = 11;
        for lost in 0..(1u32 << SIZE) - 1 {
            let is_lost = |port: u32| lost >> port & 1 == 1;
            let survivors: Vec<_> = (0..SIZE).filter(|&port| !is_lost(port)).collect();
            let mut reached = vec![survivors[0]];
            for index in 0..survivors.len() {
                let port = reached[index];
                for child in Tree::of_survivors(port, SIZE, is_lost).children() {
                    assert_eq!(Tree::of_survivors(child, SIZE, is_lost).parent(), Some(port));
                    reached.push(child);
                }
            }
            reached.sort_unstable();
            assert_eq!(reached, survivors);
        }
    }

    #[test]
    fn every_size_of_tree_sums_every_port_once() {
        for size in (1..40).chain([16_384]) {
            let mut waves: Vec<_> = (0..size).map(|_| Waves::default()).collect();
            let mut total = None;
            for first in 0..size {
                let mut me = first;
                let own = Tally { sent: u64::from(me) + 1, ..Tally::default() };
                let mut sum = waves[me as usize].join(&Tree::new(me, size), own);
                while let Some((subtree, above)) = sum.zip(parent(me)) {
                    sum = waves[above as usize].handle_up(&Tree::new(above, size), me, subtree);
                    me = above;
                }
                assert!(total.is_none(), "the wave ended before port {first} had joined");
                total = sum;
            }
            assert_eq!(total.unwrap().sent, u64::from(size) * (u64::from(size) + 1) / 2);
        }
    }
}
