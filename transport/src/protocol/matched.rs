//! Messages for the matcher: those of collectives, and ordered ones.
//!
//! They have a channel of their own, and never wait for a poll. A short one is handed over as it arrives. For a long one
//! only the announcement is, and the payload stays at its sender until the matcher *pulls* it. The matcher may also have
//! a short one announced, which is how it bounds what a receiver holds. Beside them go *notices*, which need no credit.

use std::ops::Range;

use super::credit::cost;
use super::ledger::Book;
use super::outbound::ChannelName;
use super::rendezvous::{Fetch, IncomingOffer};
use super::wire::{Class, Control, Envelope, Purpose, total_len};
use super::{ChannelIndex, Command, Injector, Protocol};
use crate::buffer::Vector;
use crate::{Channel, Payload, Traffic};
use fabric_contract::Fault;

/// The position of the matcher's channel.
pub(crate) const MATCHED: ChannelIndex = 1;
const NAME: ChannelName = ChannelName { index: MATCHED, id: Channel::MATCHED.0 };

/// What a matched message says of itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Label {
    pub(crate) class: Class,
    /// Its position among its sender's messages of this class to this port, which wraps.
    pub(crate) number: u32,
    /// A receive must name both of these.
    pub(crate) context: u32,
    pub(crate) tag: u32,
    pub(crate) item_type: u32,
}

impl Class {
    /// The program's counters leave out the messages of collectives, which it did not send itself.
    #[inline]
    fn count(self, len: usize, of_program: &mut Traffic, of_collectives: &mut Traffic) {
        let traffic = match self {
            Self::Ordered => of_program,
            Self::Collective => of_collectives,
        };
        traffic.deliveries += 1;
        traffic.bytes += len as u64;
    }
}

impl Label {
    #[inline]
    fn envelope(self) -> Envelope {
        Envelope {
            purpose: Purpose::Matched { class: self.class, item_type: self.item_type },
            channel: self.context,
            is_odd: false,
            tag: u64::from(self.number) << 32 | u64::from(self.tag),
        }
    }

    /// The label in an envelope, if that is of a matched message.
    #[inline]
    pub(crate) fn of(envelope: &Envelope) -> Option<Self> {
        let Purpose::Matched { class, item_type } = envelope.purpose else { return None };
        let number = (envelope.tag >> 32) as u32;
        Some(Self { class, number, context: envelope.channel, tag: envelope.tag as u32, item_type })
    }
}

/// What has happened to a matched message, or a notice.
pub(crate) enum MatcherInput {
    Arrived {
        peer: u32,
        label: Label,
        payload: Payload,
    },
    Announced {
        peer: u32,
        label: Label,
        offer: IncomingOffer,
    },
    /// The payload of one that was pulled has come.
    Pulled {
        peer: u32,
        label: Label,
        payload: Payload,
    },
    /// The payload of one that was fetched is in the program's vector.
    Filled {
        peer: u32,
        label: Label,
        vector: Vector,
    },
    /// The peer has pulled one of this port's, of so many bytes.
    Taken {
        peer: u32,
        label: Label,
        len: usize,
    },
    Notice {
        peer: u32,
        bytes: Vec<u8>,
    },
}

/// A payload on its way into a range of the program's vector.
pub(crate) struct VectorFetch {
    pub(crate) fetch: Fetch,
    vector: Vector,
    range: Range<usize>,
}

impl VectorFetch {
    pub(crate) fn room(&mut self) -> &mut [u8] {
        self.vector.bytes(self.range.clone())
    }
}

/// A point in the stream of what a peer's window has held back.
#[derive(Clone, Copy)]
pub(crate) struct Watermark(u64);

impl Watermark {
    /// The mark of a message that went straight into a packet.
    pub(crate) const NEVER_HELD: Self = Self(0);
}

impl Protocol {
    /// Takes the room for a message or an announcement. If there is none, `Event::Room` follows on [`MATCHED`].
    #[inline]
    pub(crate) fn accept_matched(&mut self, peer: u32, len: usize) -> bool {
        self.out
            .accept(peer, MATCHED, len)
            .inspect_err(|&full| self.note_refusal(MATCHED, peer, full))
            .is_ok()
    }

    /// Writes a message into packets, unless it is too long or would have to wait. Returns whether it has.
    #[inline(always)]
    pub(crate) fn send_matched_directly(
        &mut self,
        peer: u32,
        label: Label,
        pieces: &[&[u8]],
        fabric: &mut impl Injector,
    ) -> bool {
        let len = total_len(pieces);
        let is_sent = if len <= self.body_bytes {
            self.out.send_directly(peer, MATCHED, label.envelope(), pieces, fabric)
        } else {
            self.send_burst(peer, label, pieces)
        };
        if is_sent {
            self.count_matched(peer, label, len);
        }
        is_sent
    }

    #[inline(never)]
    fn send_burst(&mut self, peer: u32, label: Label, pieces: &[&[u8]]) -> bool {
        let fits = self.fits_burst(MATCHED, peer, total_len(pieces));
        if fits {
            self.out.send_fragments(peer, Some(NAME), label.envelope(), pieces);
        }
        fits
    }

    /// Sends an accepted message of up to `eager_bytes`.
    pub(crate) fn send_matched(&mut self, peer: u32, label: Label, bytes: &[u8]) -> Watermark {
        let envelope = self.count_matched(peer, label, bytes.len());
        self.send_eagerly(MATCHED, peer, envelope, bytes, &mut ());
        Watermark(self.out.peers.get(peer).flow(MATCHED).send.ever_held())
    }

    /// Announces a message that is not empty, once an empty one was accepted. [`MatcherInput::Taken`] follows.
    pub(crate) fn announce_matched(
        &mut self,
        peer: u32,
        label: Label,
        payload: Payload,
    ) -> Result<(), Fault> {
        let envelope = self.count_matched(peer, label, payload.len());
        self.offer(MATCHED, peer, envelope, payload)
    }

    /// The same for bytes that the link is lent.
    pub(crate) fn announce_lent(&mut self, peer: u32, label: Label, bytes: &[u8]) {
        let envelope = self.count_matched(peer, label, bytes.len());
        self.offer_lent(MATCHED, peer, envelope, bytes);
    }

    #[inline(always)]
    fn count_matched(&mut self, peer: u32, label: Label, len: usize) -> Envelope {
        label.class.count(len, &mut self.counters.sent, &mut self.collective_traffic);
        let envelope = label.envelope();
        self.trace("sent", peer, &envelope);
        envelope
    }

    /// Whether the message with this mark has left, so that it needs no more polling.
    #[inline]
    pub(crate) fn has_left(&mut self, peer: u32, Watermark(mark): Watermark) -> bool {
        let peer = self.out.peers.get(peer);
        peer.flow(MATCHED).send.ever_released() >= mark && !peer.packets.is_busy()
    }

    /// Whether a matched message for this peer gets no further unless the port polls.
    pub(crate) fn needs_polling_for(&mut self, peer: u32) -> bool {
        let peer = self.out.peers.get(peer);
        peer.packets.needs_polling() || peer.flow(MATCHED).send.held_cost > 0
    }

    /// Whether polling for this peer has been in vain, and nothing has left for it since.
    pub(crate) fn is_stuck_at(&mut self, peer: u32) -> &mut bool {
        &mut self.out.peers.get(peer).packets.is_stuck
    }

    /// Fetches an announced payload. [`MatcherInput::Pulled`] follows.
    pub(crate) fn pull(&mut self, offer: IncomingOffer) -> Result<(), Fault> {
        let pool = &mut self.channels[MATCHED].deliveries;
        pool.waiting.push_back(offer);
        self.landings.schedule(&mut self.out, pool, &mut self.operations)
    }

    /// As `pull`, into memory that the caller has. It posts the receive, and then calls `handle_fetched`.
    pub(crate) fn fetch(&mut self, offer: IncomingOffer) -> Fetch {
        self.landings.fetch(&mut self.out, offer, false)
    }

    pub(crate) fn handle_fetched(&mut self, fetch: Fetch, payload: &[u8]) -> Result<Label, Fault> {
        let IncomingOffer { offer, .. } = self.end_landing(fetch.key, payload)?;
        let label = Label::of(&offer.envelope).expect("only a matched message is fetched");
        label.class.count(payload.len(), &mut self.counters.received, &mut self.collective_traffic);
        Ok(label)
    }

    /// As `pull`, to this offset in `vector`. [`MatcherInput::Filled`] follows.
    pub(crate) fn fetch_into(&mut self, offer: IncomingOffer, vector: Vector, offset: usize) {
        let range = offset..offset + offer.len();
        let fetch = self.fetch(offer);
        self.operations.push_back(Command::Fill(VectorFetch { fetch, vector, range }));
    }

    pub(crate) fn handle_filled(
        &mut self,
        mut filled: VectorFetch,
        len: usize,
    ) -> Result<(), Fault> {
        let fetch = filled.fetch;
        let label = self.handle_fetched(fetch, &filled.room()[..len])?;
        let input = MatcherInput::Filled { peer: fetch.peer, label, vector: filled.vector };
        self.matcher_inputs.push_back(input);
        Ok(())
    }

    pub(crate) fn send_notice(&mut self, peer: u32, bytes: &[u8]) {
        self.out.tell(peer, &Control::Notice { bytes });
    }

    #[inline]
    pub(crate) fn poll_matcher_input(&mut self) -> Option<MatcherInput> {
        self.matcher_inputs.pop_front()
    }

    #[inline(always)]
    fn count_arrival(&mut self, peer: u32, class: Class, len: usize) {
        class.count(len, &mut self.counters.received, &mut self.collective_traffic);
        // The credit for a burst can wait for a packet to share, since no sender depends on it.
        self.out.consume(peer, NAME, cost(len), len > self.eager_bytes);
    }

    /// Stands in for `handle_message`, if a receive has read the message from its packet.
    #[inline(always)]
    pub(crate) fn count_taken_in_place(
        &mut self,
        peer: u32,
        envelope: &Envelope,
        class: Class,
        len: usize,
    ) {
        self.out.ledger.note_received(peer, Book::Records);
        self.trace("received", peer, envelope);
        self.count_arrival(peer, class, len);
    }

    #[inline]
    pub(super) fn handle_matched(&mut self, peer: u32, label: Label, payload: Payload) {
        self.count_arrival(peer, label.class, payload.len());
        self.matcher_inputs.push_back(MatcherInput::Arrived { peer, label, payload });
    }

    pub(super) fn handle_matched_offer(&mut self, label: Label, offer: IncomingOffer) {
        self.out.consume(offer.peer, NAME, cost(0), false);
        self.matcher_inputs.push_back(MatcherInput::Announced { peer: offer.peer, label, offer });
    }

    pub(super) fn handle_pulled(&mut self, peer: u32, label: Label, payload: Payload) {
        label.class.count(payload.len(), &mut self.counters.received, &mut self.collective_traffic);
        self.channels[MATCHED].deliveries.unseen -= 1;
        self.matcher_inputs.push_back(MatcherInput::Pulled { peer, label, payload });
    }
}
