//! Dividing the members of a collective into groups.

use std::hash::{DefaultHasher, Hash, Hasher};

use super::Group;
use crate::schedule::{Team, Wires};
use crate::{Error, Info, Parts};

/// One member's part in a split.
pub(super) struct Split {
    colour: usize,
    key: usize,
    /// Its number in the job, and the job's size.
    member: usize,
    job_size: usize,
}

impl Split {
    pub(super) fn new(info: &Info, colour: usize, key: usize) -> Self {
        Self { colour, key, member: info.index(), job_size: info.members() }
    }

    pub(super) async fn run(self, team: &mut Team<impl Wires>) -> Result<Group, Error> {
        let mut all = Parts::default();
        team.all_gather(&[[self.colour, self.key, self.member]], &mut all).await?;
        let mut alike = all.into_vec();
        alike.retain(|&[colour, ..]| colour == self.colour);
        alike.sort_by_key(|&[_, key, _]| key);
        Group::of_member(self.member, self.job_size, alike.into_iter().map(|[.., member]| member))
    }
}

/// A colour that the ranks of one node share.
pub(super) fn colour_of_node(info: &Info) -> usize {
    let mut hasher = DefaultHasher::new();
    // The ranks of a simulation have one host name, and a node each.
    match info.ranks_on_node {
        1 => info.address.rank.hash(&mut hasher),
        _ => rustix::system::uname().nodename().hash(&mut hasher),
    }
    hasher.finish() as usize
}
