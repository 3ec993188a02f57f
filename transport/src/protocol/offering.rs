//! Payloads that travel apart from their records, from the room that they take to their end.
//!
//! Those are all large payloads, and the deliveries that their receivers can map. [`super::rendezvous`] picks their routes.
//!
//! A peer may always have [`OFFERS_TO_PEER`] deliveries waiting. Short ones may make a *deep pipeline* of more. Its further
//! announcements are batched, which saves the receiver a packet for each.

use fabric_contract::Fault;
use fabric_contract::limits::{
    OFFERS, OFFERS_TO_PEER, SHORT_OFFER_BYTES_TO_PEER, SHORT_OFFERS_TO_PEER,
};

use super::matched::{Label, MatcherInput};
use super::outbound::Full;
use super::rendezvous::OutgoingOffer;
use super::wire::{Envelope, Purpose};
use super::{ChannelIndex, Protocol, TransferData};
use crate::buffer::Location;
use crate::{Buffer, Payload, Shared};

/// A shorter payload is copied sooner than an offer of it is answered.
const LEAST_MAPPED_BYTES: usize = 4096;

impl Protocol {
    /// Whether a delivery travels apart from its record.
    #[inline(always)]
    pub(super) fn is_offered(&self, peer: u32, payload: &Payload) -> bool {
        payload.len() > self.eager_bytes || self.location_for(peer, payload).is_some()
    }

    /// Where `peer` is to map the payload of a delivery, if it is.
    #[inline(always)]
    fn location_for(&self, peer: u32, payload: &Payload) -> Option<Location> {
        if payload.len() < LEAST_MAPPED_BYTES {
            return None;
        }
        payload
            .location()
            .filter(|_| self.near_ranks.binary_search(&self.address(peer).rank).is_ok())
    }

    pub(super) fn accept_offer(
        &mut self,
        channel: ChannelIndex,
        peer: u32,
        len: usize,
    ) -> Result<(), Full> {
        let flow = self.out.peers.get(peer).flow(channel);
        let are_short = flow.offers < SHORT_OFFERS_TO_PEER
            && flow.offer_bytes + len <= SHORT_OFFER_BYTES_TO_PEER;
        let offers = &mut self.channels[channel].offers;
        // Only half of the places go to deep pipelines, so that every peer's usual share fits.
        if flow.offers >= OFFERS_TO_PEER && !(are_short && *offers < OFFERS / 2) {
            return Err(Full::Peer);
        }
        if *offers >= OFFERS + OFFERS / 2 {
            return Err(Full::Port);
        }
        *offers += 1;
        flow.offers += 1;
        flow.offer_bytes += len;
        Ok(())
    }

    /// The payload in memory that a fabric can use, and its checksum.
    pub(super) fn stage(&mut self, payload: Payload) -> Result<(Shared, u32), Fault> {
        let shared = match payload.into_shared() {
            Ok(shared) => shared,
            Err(loose) => self.staging.copy(&loose).map_err(|error| error.to_string())?.freeze(),
        };
        let sum = self.checksum(&shared);
        Ok((shared, sum))
    }

    /// A buffer of the port's own memory, of this length. No limit on messages applies.
    pub(crate) fn scratch(&mut self, len: usize) -> Result<Buffer, Fault> {
        let mut buffer = self.staging.room(len).map_err(super::fault)?;
        buffer.set_len(len);
        Ok(buffer)
    }

    /// The checksum of a payload that travels apart from its record, or 0 if there are none.
    pub(crate) fn checksum(&self, payload: &[u8]) -> u32 {
        if self.config.checksums { crc32fast::hash(payload) } else { 0 }
    }

    /// Announces a payload, and keeps it until the peer takes it.
    pub(super) fn offer(
        &mut self,
        channel: ChannelIndex,
        peer: u32,
        envelope: Envelope,
        payload: Payload,
    ) -> Result<(), Fault> {
        let is_delivery = matches!(envelope.purpose, Purpose::Delivery { .. });
        let location = self.location_for(peer, &payload).filter(|_| is_delivery);
        let (payload, sum) = self.stage(payload)?;
        self.start_offer(channel, peer, envelope, (TransferData::Pooled(payload), sum), location);
        Ok(())
    }

    /// The same for bytes that the link is lent.
    pub(super) fn offer_lent(
        &mut self,
        channel: ChannelIndex,
        peer: u32,
        envelope: Envelope,
        bytes: &[u8],
    ) {
        let lent = (TransferData::Lent { len: bytes.len() }, self.checksum(bytes));
        self.start_offer(channel, peer, envelope, lent, None);
    }

    fn start_offer(
        &mut self,
        channel: ChannelIndex,
        peer: u32,
        envelope: Envelope,
        data_and_sum: (TransferData, u32),
        location: Option<Location>,
    ) {
        let name = self.channels[channel].name;
        let command =
            self.offers.start(&mut self.out, peer, name, envelope, data_and_sum, location);
        self.operations.extend(command);
    }

    /// A large payload has left, or was declined.
    pub(super) fn end_offer(&mut self, outgoing: OutgoingOffer) -> Result<(), Fault> {
        if let Some(label) = Label::of(&outgoing.offer.envelope) {
            let len = outgoing.offer.len as usize;
            self.matcher_inputs.push_back(MatcherInput::Taken { peer: outgoing.peer, label, len });
        }
        if !matches!(outgoing.offer.envelope.purpose, Purpose::Delivery { .. }) {
            return Ok(());
        }
        let channel = outgoing.channel.index;
        let flow = self.out.peers.get(outgoing.peer).flow(channel);
        flow.offers -= 1;
        flow.offer_bytes -= outgoing.offer.len as usize;
        // A deep pipeline is refilled in one go, so that its announcements share a packet.
        let has_usual_room = flow.offers < OFFERS_TO_PEER;
        self.channels[channel].offers -= 1;
        self.channels[channel].phase.awaited -= 1;
        if has_usual_room {
            self.note_room_for(channel, outgoing.peer);
        }
        self.note_room();
        self.join_wave(channel, false)
    }
}
