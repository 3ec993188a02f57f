//! The way out for records: through a channel's credit, into a peer's packets.
//!
//! A message that has credit goes straight into its peer's queue. One that has none is still accepted, up to a limit
//! that does not depend on the size of the job, and is held until credit or a loan comes. Control records need no credit.

use super::credit::{Terms, cost};
use super::fragments;
use super::injector::Injector;
use super::ledger::{Book, Ledger};
use super::packets::Packets;
use super::page::Page;
use super::peer::{ChannelIndex, Peers};
use super::wire::{CONTROL_BYTES, Control, Envelope, Head, OFFER_BYTES, Offer, Purpose, total_len};
use crate::{Config, Error};
use fabric_contract::Capabilities;
use fabric_contract::limits::{OFFERS, OFFERS_TO_PEER};

/// What may be held for one peer on one channel.
const HELD_BYTES: u32 = 64 << 10;

/// A channel, as this port and as the wire names it.
#[derive(Clone, Copy)]
pub(super) struct ChannelName {
    pub(super) index: ChannelIndex,
    pub(super) id: u32,
}

/// Which limit refuses a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Full {
    Peer,
    Port,
}

pub(super) struct Outbound {
    pub(super) peers: Peers,
    pub(super) packets: Packets,
    /// By channel.
    pub(super) terms: Vec<Terms>,
    /// What all peers' queues together may hold.
    queue_bytes: usize,
    /// What each peer may have outstanding even when they hold that: its even share.
    assured_cost: u32,
    overdrafts: usize,
    /// The key of the last message that was sent in fragments.
    fragmented: u32,
    pub(super) ledger: Ledger,
    /// The messages that the ledger has as sent, and that wait for credit.
    pub(super) held_messages: u64,
    /// The port is counting its last records, and sends no more of them.
    pub(super) is_quiet: bool,
    scratch: Vec<u8>,
}

impl Outbound {
    pub(super) fn new(
        me: u32,
        size: u32,
        fabric: &Capabilities,
        config: &Config,
    ) -> Result<Self, Error> {
        let packets = Packets::new(me, size, fabric, config.checksums);
        Ok(Self {
            peers: Peers::new(size)?,
            terms: Vec::new(),
            packets,
            queue_bytes: config.unasked_bytes.max(2 * HELD_BYTES as usize),
            assured_cost: (config.unasked_bytes / size as usize).clamp(512, HELD_BYTES as usize)
                as u32,
            overdrafts: 0,
            fragmented: 0,
            ledger: Ledger::new(config.outlives_ranks),
            held_messages: 0,
            is_quiet: false,
            scratch: vec![0; CONTROL_BYTES],
        })
    }

    #[inline]
    pub(super) fn has_room(&self) -> bool {
        self.packets.pages.queued_bytes < self.queue_bytes
    }

    /// Whether a message of `len` bytes may leave now. One beyond the eager limit must leave half of the window for others.
    pub(super) fn has_credit(&mut self, peer: u32, channel: ChannelIndex, len: usize) -> bool {
        let terms = &self.terms[channel];
        let is_modest = cost(len) <= terms.largest_cost || len <= terms.base as usize / 2;
        is_modest
            && self.has_room()
            && self.peers.get(peer).flow(channel).send.covers(cost(len), terms)
    }

    /// Takes the room for a delivery of `len` bytes that travels in a packet.
    #[inline(always)]
    pub(super) fn accept(
        &mut self,
        peer: u32,
        channel: ChannelIndex,
        len: usize,
    ) -> Result<(), Full> {
        if self.has_usual_room(peer, channel, len) {
            return Ok(());
        }
        self.accept_beyond_usual(peer, channel, cost(len))
    }

    /// Whether a delivery of `len` bytes can be held if it has no credit.
    #[inline(always)]
    pub(super) fn has_usual_room(&mut self, peer: u32, channel: ChannelIndex, len: usize) -> bool {
        self.has_room()
            && self.peers.get(peer).flow(channel).send.held_cost + cost(len) <= HELD_BYTES
    }

    #[inline(never)]
    fn accept_beyond_usual(
        &mut self,
        peer: u32,
        channel: ChannelIndex,
        cost: u32,
    ) -> Result<(), Full> {
        let flow = self.peers.get(peer).flow(channel);
        let fits_peer = flow.send.held_cost + cost <= HELD_BYTES;
        if fits_peer && flow.send.outstanding() + cost <= self.assured_cost {
            return Ok(());
        }
        // A burst of medium deliveries is accepted by count, as one of large deliveries is.
        let is_medium = cost > (self.assured_cost / 2).min(super::credit::cost(3956));
        if is_medium && flow.overdrafts < OFFERS_TO_PEER && self.overdrafts < OFFERS {
            flow.overdrafts += 1;
            self.overdrafts += 1;
            return Ok(());
        }
        Err(if fits_peer { Full::Port } else { Full::Peer })
    }

    /// Writes a message that fits a packet into the next to leave, unless it would have to wait. Returns whether it has.
    #[inline(always)]
    pub(super) fn send_directly(
        &mut self,
        peer: u32,
        channel: ChannelIndex,
        envelope: Envelope,
        pieces: &[&[u8]],
        fabric: &mut impl Injector,
    ) -> bool {
        let record = self.peers.get(peer);
        if !self.packets.is_clear(&record.packets) {
            return false;
        }
        if !record.flow(channel).send.try_spend(cost(total_len(pieces)), &self.terms[channel]) {
            return false;
        }
        self.ledger.note_sent(peer, Book::Records);
        self.packets.push_directly(
            peer,
            &mut record.packets,
            &Head::Message(envelope),
            pieces,
            fabric,
        );
        true
    }

    /// Sends a request or a delivery that fits a packet, or holds it until the channel's window covers it.
    #[inline(always)]
    pub(super) fn send_message(
        &mut self,
        peer: u32,
        channel: ChannelName,
        envelope: Envelope,
        payload: &[u8],
        is_urgent: bool,
        fabric: &mut impl Injector,
    ) {
        self.ledger.note_sent(peer, Book::Records);
        let head = &Head::Message(envelope);
        let cost = cost(payload.len());
        let record = self.peers.get(peer);
        if !record.flow(channel.index).send.try_spend(cost, &self.terms[channel.index]) {
            self.hold(peer, channel, head, &[payload], cost);
        } else if is_urgent && self.packets.is_clear(&record.packets) {
            self.packets.push_directly(peer, &mut record.packets, head, &[payload], fabric);
        } else {
            self.packets.push(peer, &mut record.packets, head, &[payload], is_urgent);
            self.packets.limit_batches(&mut self.peers);
        }
    }

    /// Sends a response that fits a packet. It needs no credit.
    #[inline(always)]
    pub(super) fn send_response(
        &mut self,
        peer: u32,
        envelope: Envelope,
        payload: &[u8],
        fabric: &mut impl Injector,
    ) {
        self.ledger.note_sent(peer, Book::Records);
        let queue = &mut self.peers.get(peer).packets;
        if self.packets.is_clear(queue) {
            return self.packets.push_directly(
                peer,
                queue,
                &Head::Message(envelope),
                &[payload],
                fabric,
            );
        }
        self.send_free(peer, &Head::Message(envelope), &[payload]);
    }

    /// Sends a message that needs several packets, through a channel's window unless it is a response.
    pub(super) fn send_fragments(
        &mut self,
        peer: u32,
        window: Option<ChannelName>,
        envelope: Envelope,
        pieces: &[&[u8]],
    ) {
        self.ledger.note_sent(peer, Book::Records);
        self.fragmented = self.fragmented.wrapping_add(1);
        let mut unpaid = cost(total_len(pieces));
        for (head, body) in
            fragments::split(envelope, self.fragmented, pieces, self.packets.pages.body_bytes())
        {
            match window {
                Some(channel) => {
                    self.send(peer, channel, &head, &body, std::mem::take(&mut unpaid), true)
                }
                None => self.send_free(peer, &head, &body),
            }
        }
    }

    /// Sends a record that takes `cost` of the channel's window, or holds it until it can.
    #[inline(always)]
    fn send(
        &mut self,
        peer: u32,
        channel: ChannelName,
        head: &Head,
        pieces: &[&[u8]],
        cost: u32,
        is_urgent: bool,
    ) {
        let record = self.peers.get(peer);
        if !record.flow(channel.index).send.try_spend(cost, &self.terms[channel.index]) {
            return self.hold(peer, channel, head, pieces, cost);
        }
        self.packets.push(peer, &mut record.packets, head, pieces, is_urgent);
        self.packets.limit_batches(&mut self.peers);
    }

    #[inline(always)]
    fn hold(&mut self, peer: u32, channel: ChannelName, head: &Head, pieces: &[&[u8]], cost: u32) {
        let window = &mut self.peers.get(peer).flow(channel.index).send;
        let largest_cost = self.terms[channel.index].largest_cost;
        // A page of later fragments costs nothing, and so leaves with the first.
        let may_share = |page: &Page| cost > 0 && page.cost > 0 && page.cost + cost <= largest_cost;
        let page = self.packets.pages.append(&mut window.held, head, pieces, may_share);
        page.cost += cost;
        // Of a message in fragments, only the first has a cost.
        page.messages += u32::from(cost > 0);
        self.held_messages += u64::from(cost > 0);
        window.held_cost += cost;
        if window.would_borrow(&self.terms[channel.index]) {
            self.borrow(peer, channel);
        }
    }

    /// Asks the peer for a loan, if the job has loans and there is none yet.
    #[inline(always)]
    pub(super) fn borrow(&mut self, peer: u32, channel: ChannelName) {
        if self.peers.get(peer).flow(channel.index).send.borrow(&self.terms[channel.index]) {
            self.tell(peer, &Control::Borrow { channel: channel.id });
        }
    }

    /// Sends `ReadyToSend` through the channel's window, as if it were an empty message.
    pub(super) fn send_offer(&mut self, peer: u32, channel: ChannelName, offer: Offer) {
        self.ledger.note_sent(peer, Book::Records);
        let mut room = [0; OFFER_BYTES];
        // A receiver with so many deliveries before this one loses nothing by getting several announcements in one packet.
        let is_urgent = !matches!(offer.envelope.purpose, Purpose::Delivery { .. })
            || self.peers.get(peer).flow(channel.index).offers <= OFFERS_TO_PEER;
        self.send(
            peer,
            channel,
            &Head::Control,
            &[Control::ReadyToSend(offer).encode(&mut room)],
            cost(0),
            is_urgent,
        );
    }

    /// Sends a record that needs no credit.
    #[inline(always)]
    fn send_free(&mut self, peer: u32, head: &Head, pieces: &[&[u8]]) {
        self.packets.push(peer, &mut self.peers.get(peer).packets, head, pieces, true);
    }

    /// Sends a control record at once.
    pub(super) fn tell(&mut self, peer: u32, control: &Control<'_>) {
        self.push_control(peer, control, true);
    }

    /// Sends a control record with the next packet to its peer, or when the port next polls the fabric.
    pub(super) fn tell_later(&mut self, peer: u32, control: &Control<'_>) {
        self.push_control(peer, control, false);
    }

    fn push_control(&mut self, peer: u32, control: &Control<'_>, is_urgent: bool) {
        if control.is_counted() && self.is_quiet {
            return;
        }
        tracing::trace!(peer, ?control, "sent");
        if let Some(book) = Book::of(control) {
            self.ledger.note_sent(peer, book);
        }
        let queue = &mut self.peers.get(peer).packets;
        self.packets.push(
            peer,
            queue,
            &Head::Control,
            &[control.encode(&mut self.scratch)],
            is_urgent,
        );
        if matches!(control, Control::Down { .. }) {
            self.packets.mark_result(queue);
        }
    }

    /// Drops all that waits for a peer that is lost, and all that is sent to it from now on.
    pub(super) fn write_off(&mut self, peer: u32) {
        self.ledger.write_off(peer);
        let record = self.peers.get(peer);
        self.packets.write_off(&mut record.packets);
        for flow in record.flows_mut() {
            self.overdrafts -= std::mem::take(&mut flow.overdrafts);
            for page in flow.send.write_off() {
                self.held_messages -= u64::from(page.messages);
                self.packets.pages.recycle(page);
            }
        }
    }

    /// Gives one try to a record for a peer that is lost.
    pub(super) fn tell_lost(&mut self, peer: u32, control: &Control<'_>) {
        let queue = &mut self.peers.get(peer).packets;
        self.packets.push_notice(peer, queue, control.encode(&mut self.scratch));
    }

    /// Sends what the window has come to cover.
    pub(super) fn release(&mut self, peer: u32, channel: ChannelIndex) {
        let record = self.peers.get(peer);
        while let Some(page) = record.flow(channel).send.release(&self.terms[channel]) {
            self.held_messages -= u64::from(page.messages);
            self.packets.push_page(peer, &mut record.packets, page);
        }
        let flow = record.flow(channel);
        if flow.send.held_cost == 0 {
            self.overdrafts -= std::mem::take(&mut flow.overdrafts);
        }
    }

    /// Repays a loan that has been recalled, if it can be, and asks for the next if messages are still held.
    pub(super) fn settle_loan(&mut self, peer: u32, channel: ChannelName) {
        let window = &mut self.peers.get(peer).flow(channel.index).send;
        let is_holding = window.held_cost > 0;
        if window.repay(&self.terms[channel.index]) {
            self.tell(peer, &Control::Repay { channel: channel.id });
        }
        if is_holding {
            self.borrow(peer, channel);
        }
    }

    /// Gives credit for a record that the program has had, once enough is owed. An answer can take it along.
    #[inline(always)]
    pub(super) fn consume(
        &mut self,
        peer: u32,
        channel: ChannelName,
        cost: u32,
        is_answered: bool,
    ) {
        if let Some(cost) = self
            .peers
            .get(peer)
            .flow(channel.index)
            .receive
            .consume(cost, &self.terms[channel.index])
        {
            self.push_control(peer, &Control::Credit { channel: channel.id, cost }, !is_answered);
        }
    }

    /// The same, unless credit would then be due. Returns whether it has.
    #[inline(always)]
    pub(super) fn consume_quietly(&mut self, peer: u32, channel: ChannelIndex, cost: u32) -> bool {
        self.peers.get(peer).flow(channel).receive.consume_quietly(cost, &self.terms[channel])
    }
}
