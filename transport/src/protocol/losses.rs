//! The ranks that a job has outlived, as one port knows them.
//!
//! That knowledge, its *view*, only grows. Whenever it does, the port tells its neighbours in the tree of the survivors all
//! that they have not had from it. It also watches those neighbours. So every survivor comes to have the same view.
//!
//! A loss is *settled* once the survivors have [agreed](super::agreement) on it. The number of settled losses is the *epoch*.
//! Waves and closing need every port to have the same tree, so they run only while no loss is unsettled, and their records
//! carry their epoch.

use std::hash::{DefaultHasher, Hash, Hasher};

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::outbound::Outbound;
use super::tree::Tree;
use super::wire::Control;

/// Tells one set of lost ranks from another. Of two views of the same port, the later is the greater.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct View {
    pub(super) losses: u32,
    pub(super) hash: u64,
}

#[derive(Default)]
pub(crate) struct Losses {
    ports_a_rank: u32,
    /// In the order in which this port has learned of them.
    ranks: Vec<u32>,
    causes: FxHashMap<u32, Box<str>>,
    view: View,
    epoch: u32,
    /// How many of them each neighbour has been told of.
    told: FxHashMap<u32, usize>,
    /// The records of later epochs, each with its sender.
    deferred: Vec<(u32, Vec<u8>)>,
}

impl Losses {
    pub(super) fn new(ports_a_rank: u32) -> Self {
        Self { ports_a_rank, ..Self::default() }
    }

    /// The lost ranks, in the order in which this port has learned of them.
    #[inline]
    pub(crate) fn ranks(&self) -> &[u32] {
        &self.ranks
    }

    /// Whether this port of the job is lost.
    #[inline(always)]
    pub(crate) fn has(&self, peer: u32) -> bool {
        !self.ranks.is_empty() && self.cause_of(peer).is_some()
    }

    #[cold]
    pub(super) fn cause_of(&self, peer: u32) -> Option<&str> {
        self.causes.get(&(peer / self.ports_a_rank)).map(|cause| &**cause)
    }

    /// The first port of the rank that was lost after so many others, if one was.
    #[inline]
    pub(crate) fn after(&self, count: usize) -> Option<u32> {
        Some(self.ranks.get(count)? * self.ports_a_rank)
    }

    /// The first port of a rank whose loss is not settled, if there is one.
    pub(crate) fn unsettled(&self) -> Option<u32> {
        self.after(self.epoch as usize)
    }

    pub(crate) fn settled(&self) -> &[u32] {
        &self.ranks[..self.epoch as usize]
    }

    pub(super) fn epoch(&self) -> u32 {
        self.epoch
    }

    pub(super) fn view(&self) -> View {
        self.view
    }

    /// Returns whether the loss is news.
    pub(super) fn add(&mut self, rank: u32, cause: &str) -> bool {
        if self.causes.contains_key(&rank) {
            return false;
        }
        self.ranks.push(rank);
        self.causes.insert(rank, cause.into());
        let mut hasher = DefaultHasher::new();
        rank.hash(&mut hasher);
        self.view = View { losses: self.view.losses + 1, hash: self.view.hash ^ hasher.finish() };
        true
    }

    pub(super) fn spread(&mut self, out: &mut Outbound, tree: &Tree) {
        for neighbour in tree.neighbours() {
            let told = self.told.insert(neighbour, self.ranks.len()).unwrap_or(0);
            for &rank in &self.ranks[told..] {
                out.tell(neighbour, &Control::Lost { rank, cause: &self.causes[&rank] });
            }
        }
    }

    /// Whether a record of this epoch is to be handled now. One of a later epoch is kept.
    pub(super) fn admit(&mut self, peer: u32, epoch: u32, body: &[u8]) -> bool {
        if epoch > self.epoch {
            self.deferred.push((peer, body.into()));
        }
        epoch == self.epoch && self.unsettled().is_none()
    }

    /// Starts an epoch. Returns the records that were kept.
    pub(super) fn settle(&mut self, epoch: u32) -> Vec<(u32, Vec<u8>)> {
        self.epoch = epoch;
        std::mem::take(&mut self.deferred)
    }
}
