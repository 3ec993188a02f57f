//! The sender's side of a rendezvous: it picks a route, announces the payload, and keeps it until the receiver has it.

use std::mem::ManuallyDrop;

use slab::Slab;

use super::Policy;
use crate::Shared;
use crate::buffer::Location;
use crate::protocol::outbound::{ChannelName, Outbound};
use crate::protocol::peer::Peers;
use crate::protocol::transfers::{Transfer, TransferData, Transfers};
use crate::protocol::wire::{Control, Envelope, Offer, Purpose, Route};
use crate::protocol::{Command, fault, out_of_turn};
use fabric_contract::{Fault, Lane, MAX_TAG, Pull};

/// A payload that this port has offered.
pub(in crate::protocol) struct OutgoingOffer {
    pub(in crate::protocol) peer: u32,
    pub(in crate::protocol) channel: ChannelName,
    pub(in crate::protocol) offer: Offer,
    /// Until it is in a transfer.
    payload: Option<TransferData>,
}

/// The sender's side.
pub(in crate::protocol) struct Offers {
    policy: Policy,
    open: Slab<OutgoingOffer>,
    /// The key of the offer whose payload is a lent request.
    lent_request: Option<u32>,
    pub(in crate::protocol) transfers: Transfers,
}

impl Offers {
    pub(in crate::protocol) fn new(policy: Policy) -> Self {
        Self { policy, open: Slab::new(), lent_request: None, transfers: Transfers::default() }
    }

    pub(in crate::protocol) fn iter(&self) -> impl Iterator<Item = &OutgoingOffer> {
        self.open.iter().map(|(_, outgoing)| outgoing)
    }

    pub(in crate::protocol) fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    /// Whether a send that went ahead has landed at its peer, so that its completion is on its way. A port that has yet to tell
    /// its peer of such a landing answers for that peer.
    pub(in crate::protocol) fn has_ending_send(&self, peers: &Peers) -> bool {
        let has_landed =
            |outgoing: &OutgoingOffer| match (outgoing.offer.route, peers.find(outgoing.peer)) {
                (Route::Ahead { tag }, Some(peer)) => peer.ahead.used >> tag & 1 == 0,
                _ => false,
            };
        self.iter().any(has_landed) || peers.iter().any(|(_, peer)| peer.ahead.owed != 0)
    }

    /// Starts a large message. Returns what the fabric must do first, if the announcement has to wait for that.
    pub(in crate::protocol) fn start(
        &mut self,
        out: &mut Outbound,
        peer: u32,
        channel: ChannelName,
        envelope: Envelope,
        (payload, sum): (TransferData, u32),
        location: Option<Location>,
    ) -> Option<Command> {
        let key = self.open.vacant_key() as u32;
        let len = payload.len() as u32;
        let offer = Offer { envelope, key, len, sum, route: Route::Push };
        out.peers.get(peer).due += 1;
        let is_lent = payload.pooled().is_none();
        let exposed = payload.pooled().filter(|_| self.policy.pull == Pull::Read).cloned();
        self.open.insert(OutgoingOffer { peer, channel, offer, payload: Some(payload) });
        if let Some(location) = location {
            self.announce(out, key, Route::Mapped(location));
            return None;
        }
        if let Some(payload) = exposed {
            return Some(Command::Expose { peer, key, payload });
        }
        // A lent request leaves only once its receive is posted.
        if is_lent && matches!(envelope.purpose, Purpose::Request { .. }) {
            self.lent_request = Some(key);
            self.announce(out, key, Route::Push);
            return None;
        }
        let Some(tag) = self.ahead_tag(out, peer, channel, len) else {
            self.announce(out, key, Route::Push);
            return None;
        };
        self.announce(out, key, Route::Ahead { tag });
        self.push(out, key, Lane::Ahead, tag);
        None
    }

    pub(in crate::protocol) fn has_lent_request(&self) -> bool {
        self.lent_request.is_some()
    }

    pub(in crate::protocol) fn is_lent_request_unsent(&self) -> bool {
        self.lent_request.is_some_and(|key| self.open[key as usize].payload.is_some())
    }

    /// Puts a copy in the place of the lent request, which is unsent.
    pub(in crate::protocol) fn replace_lent_request(&mut self, copy: Shared) {
        let key = self.lent_request.take().expect("a request is lent");
        self.open[key as usize].payload = Some(TransferData::Pooled(copy));
    }

    fn ahead_tag(
        &mut self,
        out: &mut Outbound,
        peer: u32,
        channel: ChannelName,
        len: u32,
    ) -> Option<u32> {
        if !matches!(self.policy.pull, Pull::Rendezvous { .. }) {
            return None;
        }
        let record = out.peers.get(peer);
        let has_loan = record.flow(channel.index).send.has_loan_for_ahead();
        let allowance =
            self.policy.allowance + if has_loan { out.terms[channel.index].loan } else { 0 };
        let tag = record.ahead.take(self.policy.charge(len), allowance);
        if tag.is_none() {
            out.borrow(peer, channel);
        }
        tag
    }

    pub(in crate::protocol) fn announce(&mut self, out: &mut Outbound, key: u32, route: Route) {
        let outgoing = &mut self.open[key as usize];
        outgoing.offer.route = route;
        match outgoing.offer.envelope.purpose {
            // The asker's limit on requests bounds these.
            Purpose::Response { .. } => {
                out.tell(outgoing.peer, &Control::ReadyToSend(outgoing.offer))
            }
            _ => out.send_offer(outgoing.peer, outgoing.channel, outgoing.offer),
        }
    }

    fn push(&mut self, out: &mut Outbound, key: u32, lane: Lane, tag: u32) {
        let outgoing = &mut self.open[key as usize];
        let payload = outgoing.payload.take().expect("a payload is pushed once");
        self.transfers.push(
            &mut out.peers,
            Transfer { peer: outgoing.peer, lane, tag, payload, offer: Some(key) },
        );
    }

    /// Fails unless `peer` may still answer the offer with this key.
    fn check(&self, peer: u32, key: u32) -> Result<(), Fault> {
        match self.open.get(key as usize) {
            Some(outgoing) if outgoing.peer == peer && outgoing.payload.is_some() => Ok(()),
            _ => Err(out_of_turn(peer)),
        }
    }

    pub(in crate::protocol) fn handle_clear_to_send(
        &mut self,
        out: &mut Outbound,
        peer: u32,
        key: u32,
        lane: Lane,
        tag: u32,
    ) -> Result<(), Fault> {
        self.check(peer, key)?;
        self.push(out, key, lane, tag & MAX_TAG);
        Ok(())
    }

    /// Returns the offer, which has ended.
    pub(in crate::protocol) fn handle_taken(
        &mut self,
        out: &mut Outbound,
        peer: u32,
        key: u32,
    ) -> Result<OutgoingOffer, Fault> {
        self.check(peer, key)?;
        Ok(self.end(out, key))
    }

    /// Returns the transfer's offer, which has ended, if it had one.
    pub(in crate::protocol) fn handle_sent(
        &mut self,
        out: &mut Outbound,
        transfer: Transfer,
    ) -> Option<OutgoingOffer> {
        self.transfers.handle_sent(&mut out.peers, &transfer);
        Some(self.end(out, transfer.offer?))
    }

    /// Ends the offers to a peer that is lost, and returns them. Those that are in a transfer end with that.
    pub(in crate::protocol) fn write_off(
        &mut self,
        out: &mut Outbound,
        peer: u32,
    ) -> Result<Vec<OutgoingOffer>, Fault> {
        let is_waiting =
            |outgoing: &&OutgoingOffer| outgoing.peer == peer && outgoing.payload.is_some();
        let keys: Vec<_> =
            self.iter().filter(is_waiting).map(|outgoing| outgoing.offer.key).collect();
        let mut ended: Vec<_> = keys.into_iter().map(|key| self.end(out, key)).collect();
        let is_exposed = |outgoing: &&mut OutgoingOffer| outgoing.offer.route.is_exposed();
        let exposed =
            ended.iter_mut().filter(is_exposed).filter_map(|outgoing| outgoing.payload.take());
        // The peer may wake and read them, so none is dropped, even after an error.
        for payload in exposed.map(ManuallyDrop::new).collect::<Vec<_>>() {
            payload.pooled().expect("only a pool is exposed").replace_in_pool().map_err(fault)?;
        }
        Ok(ended)
    }

    fn end(&mut self, out: &mut Outbound, key: u32) -> OutgoingOffer {
        self.lent_request.take_if(|lent| *lent == key);
        let outgoing = self.open.remove(key as usize);
        out.peers.get(outgoing.peer).due -= 1;
        outgoing
    }
}

impl Drop for Offers {
    /// A peer may still read what was exposed to it, so those bytes must never be reused.
    fn drop(&mut self) {
        let is_exposed = |outgoing: &OutgoingOffer| outgoing.offer.route.is_exposed();
        self.open.drain().filter(is_exposed).for_each(std::mem::forget);
    }
}
