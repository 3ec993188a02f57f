//! All that a port knows of one peer. The record is made on first contact, in either direction.

use std::collections::VecDeque;

use super::credit::{ReceiveWindow, SendWindow};
use super::fragments::Reassembly;
use super::liveness::Silence;
use super::matched::MATCHED;
use super::packets::PacketQueue;
use super::rendezvous::AheadTags;
use super::transfers::TransferQueue;
use crate::Error;

/// The position of a channel among those that a port has seen. The main channel's is 0.
pub(crate) type ChannelIndex = usize;

/// The traffic of one channel between this port and one peer.
#[derive(Default)]
pub(super) struct Flow {
    pub(super) send: SendWindow,
    pub(super) receive: ReceiveWindow,
    /// Large deliveries that have not left yet, and their bytes.
    pub(super) offers: usize,
    pub(super) offer_bytes: usize,
    /// Medium deliveries that were accepted beyond the window.
    pub(super) overdrafts: usize,
    /// Payloads that have a buffer here and have not arrived, and their bytes.
    pub(super) landings: usize,
    pub(super) landing_bytes: usize,
    /// A send was refused by a limit on this peer, and `Event::Room` has not followed yet.
    pub(super) is_refused: bool,
    /// The same for a limit on the whole port.
    pub(super) is_crowded_out: bool,
    /// In a job that outlives its ranks, the tags of the deliveries that wait to be acknowledged.
    pub(super) unacknowledged: VecDeque<u64>,
}

#[derive(Default)]
pub(super) struct Peer {
    pub(super) packets: PacketQueue,
    pub(super) transfers: TransferQueue,
    pub(super) ahead: AheadTags,
    pub(super) reassembly: Reassembly,
    pub(super) silence: Silence,
    /// Responses, acknowledgements, greetings and the ends of offers that are due from the peer.
    pub(super) due: u32,
    /// The greetings among those.
    pub(super) greetings: u32,
    /// The flows of the channels that every port has, and of those that it has opened since.
    standing: [Flow; MATCHED + 1],
    others: Vec<(ChannelIndex, Flow)>,
}

impl Peer {
    #[inline(always)]
    pub(super) fn flow(&mut self, channel: ChannelIndex) -> &mut Flow {
        if channel <= MATCHED { &mut self.standing[channel] } else { self.other_flow(channel) }
    }

    #[inline(always)]
    fn other_flow(&mut self, channel: ChannelIndex) -> &mut Flow {
        #[cold]
        fn add(others: &mut Vec<(ChannelIndex, Flow)>, channel: ChannelIndex) -> usize {
            others.reserve_exact(1);
            others.push((channel, Flow::default()));
            others.len() - 1
        }
        let position = self
            .others
            .iter()
            .position(|other| other.0 == channel)
            .unwrap_or_else(|| add(&mut self.others, channel));
        &mut self.others[position].1
    }

    pub(super) fn flows(&self) -> impl Iterator<Item = &Flow> {
        self.standing.iter().chain(self.others.iter().map(|other| &other.1))
    }

    pub(super) fn flows_mut(&mut self) -> impl Iterator<Item = &mut Flow> {
        self.standing.iter_mut().chain(self.others.iter_mut().map(|other| &mut other.1))
    }

    /// Whether anything here depends on the peer's being alive.
    pub(super) fn is_awaited(&self) -> bool {
        self.has_messages_under_way()
            || self.packets.is_busy()
            || self.flows().any(|flow| flow.receive.is_recalled())
    }

    /// Whether a message to or from the peer has yet to run its course.
    pub(super) fn has_messages_under_way(&self) -> bool {
        self.due > 0
            || self.transfers.is_busy()
            || !self.reassembly.is_empty()
            || self.flows().any(|flow| flow.send.held_cost > 0 || flow.landings > 0)
    }
}

pub(super) struct Peers {
    /// Its pages are untouched until one of their peers is.
    table: Vec<Option<Box<Peer>>>,
    /// The peers that have a record, in the order of first contact.
    pub(super) known: Vec<u32>,
}

impl Peers {
    pub(super) fn new(count: u32) -> Result<Self, Error> {
        Ok(Self { table: crate::buffer::table(count)?, known: Vec::new() })
    }

    #[inline]
    pub(super) fn get(&mut self, peer: u32) -> &mut Peer {
        #[cold]
        fn first_contact(known: &mut Vec<u32>, peer: u32) -> Box<Peer> {
            known.push(peer);
            Box::default()
        }
        self.table[peer as usize].get_or_insert_with(|| first_contact(&mut self.known, peer))
    }

    pub(super) fn find(&self, peer: u32) -> Option<&Peer> {
        self.table[peer as usize].as_deref()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (u32, &Peer)> {
        self.known.iter().filter_map(|&peer| Some((peer, self.find(peer)?)))
    }
}
