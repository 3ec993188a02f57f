//! How the members of a collective lie on nodes, and the first exchange that makes use of that.
//!
//! A *run* is consecutive members on one node. A reduction must combine in the same order whatever the nodes are, so the tree of
//! the [first exchange](super::opening) stays as it is. But after each round, all players of a block have the same data. So only
//! one player of each run stays in the exchange, as that run's *speaker*:
//!
//! 1. When two blocks meet, each speaker of one gets the data of the other.
//! 2. If a run reaches into both, its second speaker gives its data to the first, and leaves.
//! 3. In the end each speaker passes the result to those that have left for it.
//!
//! A node then sends about one message a round to other nodes, and none in the rounds that stay within it.

use std::ops::Range;

use super::opening::{Meeting, Pairing, Partner, Role};

#[derive(Debug)]
pub(crate) struct Locality {
    /// Where each run starts, and then where the last ends.
    pub(super) bounds: Vec<usize>,
    /// This member's turns in the first exchange.
    pub(super) meetings: Vec<Meeting>,
}

impl Locality {
    /// That of the member `me`, given the node of each. There is none if the nodes make no difference.
    pub(crate) fn new(nodes: impl Iterator<Item = u32>, me: usize) -> Option<Self> {
        let mut bounds = Vec::new();
        let mut last = None;
        let mut size = 0;
        for node in nodes {
            bounds.extend((last.replace(node) != Some(node)).then_some(size));
            size += 1;
        }
        if [1, size].contains(&bounds.len()) {
            return None;
        }
        bounds.push(size);
        Some(Self { meetings: meetings(&bounds, me), bounds })
    }
}

/// The number of the run that has this member.
pub(super) fn run_of(bounds: &[usize], member: usize) -> usize {
    bounds.partition_point(|&start| start <= member) - 1
}

fn meetings(bounds: &[usize], me: usize) -> Vec<Meeting> {
    let pairing = Pairing::new(bounds[bounds.len() - 1]);
    let sending = |member, partner| Meeting { member, partner, sends: true, receives: false };
    let receiving = |member, partner| Meeting { member, partner, sends: false, receives: true };
    let Role::Player { index, stands_for_two } = pairing.role(me) else {
        return vec![sending(me + 1, Partner::StandIn), receiving(me + 1, Partner::StandIn)];
    };
    let is_one_run = |first: usize, second: usize| run_of(bounds, first) == run_of(bounds, second);
    let speakers = |players: Range<usize>| {
        let mut members: Vec<_> = players.map(|player| pairing.member(player)).collect();
        members.dedup_by(|later, earlier| is_one_run(*earlier, *later));
        members
    };

    let mut dependants = Vec::from_iter(stands_for_two.then(|| me - 1));
    let mut meetings =
        Vec::from_iter(stands_for_two.then(|| receiving(me - 1, Partner::Bystander)));
    for distance in pairing.distances() {
        let start = index & !(2 * distance - 1);
        let earlier = speakers(start..start + distance);
        let later = speakers(start + distance..start + 2 * distance);
        let straddling = Some((earlier[earlier.len() - 1], later[0]))
            .filter(|&(first, second)| is_one_run(first, second));

        // Each message of the round: its sender and its receiver.
        let mut messages = Vec::from_iter(straddling.map(|(first, second)| (second, first)));
        let crossing =
            (later.iter().cycle().zip(&earlier)).chain(earlier.iter().cycle().zip(&later));
        let is_straddling =
            |member| straddling.is_some_and(|pair| member == pair.0 || member == pair.1);
        messages
            .extend(crossing.map(|(&from, &to)| (from, to)).filter(|&(_, to)| !is_straddling(to)));

        let partner =
            if index & distance == 0 { Partner::LaterPlayer } else { Partner::EarlierPlayer };
        meetings
            .extend(messages.iter().filter(|its| its.0 == me).map(|its| sending(its.1, partner)));
        meetings
            .extend(messages.iter().filter(|its| its.1 == me).map(|its| receiving(its.0, partner)));
        match straddling {
            Some((first, second)) if first == me => dependants.push(second),
            Some((first, second)) if second == me => {
                meetings.push(receiving(first, Partner::StandIn));
                break;
            }
            _ => {}
        }
    }
    meetings.extend(dependants.into_iter().rev().map(|member| sending(member, Partner::Bystander)));
    meetings
}
