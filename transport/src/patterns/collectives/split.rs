//! Dividing the members of a collective into groups.

use std::hash::{DefaultHasher, Hash, Hasher};

use super::Group;
use crate::message::channel::hash;
use crate::port::Port;
use crate::schedule::{Team, Wires};
use crate::{Error, Info, Parts};

/// One member's part in a split.
pub(super) struct Split {
    colour: usize,
    key: usize,
    /// Its number in the job, and the job's size.
    member: usize,
    job_size: usize,
    /// The splits that its port has made. They tell this group from another of the same members.
    serial: usize,
}

impl Split {
    /// With no colour, it is that of the port's node.
    pub(super) fn new(port: &mut Port, colour: Option<usize>, key: usize) -> Self {
        port.splits += 1;
        let info = &port.info;
        let colour = colour.unwrap_or_else(|| {
            port.node_of(info.index() as u32)
                .map_or_else(|| colour_of_node(info), |node| node as usize)
        });
        Self { colour, key, member: info.index(), job_size: info.members(), serial: port.splits }
    }

    pub(super) async fn run(self, team: &mut Team<impl Wires>) -> Result<Group, Error> {
        let mut all = Parts::default();
        team.all_gather(&[[self.colour, self.key, self.member, self.serial]], &mut all).await?;
        let mut alike = all.into_vec();
        alike.retain(|&[colour, ..]| colour == self.colour);
        alike.sort_by_key(|&[_, key, ..]| key);
        let mut group = Group::of_member(
            self.member,
            self.job_size,
            alike.iter().map(|&[_, _, member, _]| member),
        )?;
        group.hash = hash(bytemuck::cast_slice(&alike)) | 1;
        Ok(group)
    }

    pub(super) async fn run_to_end(self, mut team: Team<impl Wires>) -> Result<Group, Error> {
        let result = self.run(&mut team).await;
        team.end(result).await
    }
}

/// A colour that the ranks of one node share, in a job that has no map of its nodes.
fn colour_of_node(info: &Info) -> usize {
    let mut hasher = DefaultHasher::new();
    // The ranks of a simulation have one host name, and a node each.
    match info.ranks_on_node {
        1 => info.address.rank.hash(&mut hasher),
        _ => rustix::system::uname().nodename().hash(&mut hasher),
    }
    hasher.finish() as usize
}
