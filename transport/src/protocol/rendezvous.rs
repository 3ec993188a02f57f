//! Large messages, whose payloads travel apart from their records and are never copied.
//!
//! The sender announces a payload with `ReadyToSend`, and keeps it. The receiver picks when it comes, and into which
//! buffer, so a slow receiver holds only announcements. The announcement names one of three routes:
//!
//! | Route | The receiver, once it has a buffer | The sender lets go |
//! |---|---|---|
//! | Read | reads the payload, and sends `Taken` | on `Taken` |
//! | Ahead | posts a receive, which matches the send that was posted with the announcement | when that send ends |
//! | Push | posts a receive, and sends `ClearToSend` | when the send that follows ends |
//!
//! On the first two the sender need not poll. A library may copy a short payload that is sent ahead, so those have an
//! allowance for each peer, which `Landed` gives back. A payload that finds none is pushed.

use std::collections::VecDeque;
use std::sync::Arc;

use slab::Slab;

use super::outbound::{ChannelName, Outbound};
use super::peer::{ChannelIndex, Peers};
use super::transfers::{Transfer, Transfers};
use super::wire::{Control, Envelope, Offer, Purpose, Route};
use super::{Command, Target, out_of_turn};
use crate::buffer::Staging;
use crate::waker::{NUDGED, Notifier};
use crate::{Buffer, Error, Pool, Shared};
use fabric_contract::limits::BULK_BYTES_TO_PEER;
use fabric_contract::{AHEAD_TAGS, Fault, Lane, MAX_TAG, Pull, RemoteKey};

/// Lower tags belong to the answers of requests.
const FIRST_TAG: u32 = MAX_TAG / 4 + 1;
/// What a library holds of a payload that stays at its sender.
const HEADER_CHARGE: u32 = 256;
/// `Landed` is sent once so many tags are owed.
const TAGS_A_RECORD: u32 = 8;

/// The payloads that are sent ahead between this port and one peer.
#[derive(Default)]
pub(super) struct AheadTags {
    /// The tags in use towards the peer, a bit each, and their charge.
    used: u32,
    charged: u32,
    /// The tags of the peer's that have landed, and their charge, until `Landed` tells of them.
    owed: u32,
    owed_charge: u32,
}

impl AheadTags {
    fn take(&mut self, charge: u32, allowance: u32) -> Option<u32> {
        let tag = self.used.trailing_ones();
        if tag == AHEAD_TAGS || self.charged + charge > allowance {
            return None;
        }
        self.used |= 1 << tag;
        self.charged += charge;
        Some(tag)
    }

    pub(super) fn handle_landed(&mut self, tags: u32, charge: u32) -> Option<()> {
        self.charged = self.charged.checked_sub(charge).filter(|_| self.used & tags == tags)?;
        self.used &= !tags;
        Some(())
    }

    /// The record that gives back what is owed, if anything is.
    pub(super) fn repayment(&mut self) -> Option<Control<'static>> {
        let tags = std::mem::take(&mut self.owed);
        (tags != 0).then(|| Control::Landed { tags, charge: std::mem::take(&mut self.owed_charge) })
    }
}

/// How this port's payloads are pulled.
#[derive(Clone, Copy)]
pub(super) struct Policy {
    pull: Pull,
    /// What a library may be holding of one peer's payloads, without a loan.
    allowance: u32,
}

impl Policy {
    pub(super) fn new(pull: Pull, budget_bytes: usize, peers: u32) -> Self {
        Self { pull, allowance: (budget_bytes / 2 / peers as usize).clamp(512, 1 << 20) as u32 }
    }

    fn charge(self, len: u32) -> u32 {
        match self.pull {
            Pull::Rendezvous { buffered_bytes } if len as usize <= buffered_bytes => len,
            _ => HEADER_CHARGE,
        }
    }
}

/// A payload that this port has offered.
pub(super) struct OutgoingOffer {
    pub(super) peer: u32,
    pub(super) channel: ChannelName,
    pub(super) offer: Offer,
    /// Until it is in a transfer.
    payload: Option<Shared>,
}

/// The sender's side.
pub(super) struct Offers {
    policy: Policy,
    open: Slab<OutgoingOffer>,
    pub(super) transfers: Transfers,
}

impl Offers {
    pub(super) fn new(policy: Policy) -> Self {
        Self { policy, open: Slab::new(), transfers: Transfers::default() }
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &OutgoingOffer> {
        self.open.iter().map(|(_, outgoing)| outgoing)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    /// Whether a send that went ahead has landed at its peer, so that its completion is on its way. A port that has yet to tell
    /// its peer of such a landing answers for that peer.
    pub(super) fn has_ending_send(&self, peers: &Peers) -> bool {
        let has_landed =
            |outgoing: &OutgoingOffer| match (outgoing.offer.route, peers.find(outgoing.peer)) {
                (Route::Ahead { tag }, Some(peer)) => peer.ahead.used >> tag & 1 == 0,
                _ => false,
            };
        self.iter().any(has_landed) || peers.iter().any(|(_, peer)| peer.ahead.owed != 0)
    }

    /// Starts a large message. Returns what the fabric must do first, if the announcement has to wait for that.
    pub(super) fn start(
        &mut self,
        out: &mut Outbound,
        peer: u32,
        channel: ChannelName,
        envelope: Envelope,
        (payload, sum): (Shared, u32),
    ) -> Option<Command> {
        let key = self.open.vacant_key() as u32;
        let len = payload.len() as u32;
        let offer = Offer { envelope, key, len, sum, route: Route::Push };
        out.peers.get(peer).due += 1;
        if self.policy.pull == Pull::Read {
            self.open.insert(OutgoingOffer {
                peer,
                channel,
                offer,
                payload: Some(payload.clone()),
            });
            return Some(Command::Expose { peer, key, payload });
        }
        self.open.insert(OutgoingOffer { peer, channel, offer, payload: Some(payload) });
        let Some(tag) = self.ahead_tag(out, peer, channel, len) else {
            self.announce(out, key, Route::Push);
            return None;
        };
        self.announce(out, key, Route::Ahead { tag });
        self.push(out, key, Lane::Ahead, tag);
        None
    }

    fn ahead_tag(
        &mut self,
        out: &mut Outbound,
        peer: u32,
        channel: ChannelName,
        len: u32,
    ) -> Option<u32> {
        if self.policy.pull == Pull::Never {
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

    pub(super) fn announce(&mut self, out: &mut Outbound, key: u32, route: Route) {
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

    pub(super) fn handle_clear_to_send(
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
    pub(super) fn handle_taken(
        &mut self,
        out: &mut Outbound,
        peer: u32,
        key: u32,
    ) -> Result<OutgoingOffer, Fault> {
        self.check(peer, key)?;
        Ok(self.end(out, key))
    }

    /// Returns the transfer's offer, which has ended, if it had one.
    pub(super) fn handle_sent(
        &mut self,
        out: &mut Outbound,
        transfer: Transfer,
    ) -> Option<OutgoingOffer> {
        self.transfers.handle_sent(&mut out.peers, &transfer);
        Some(self.end(out, transfer.offer?))
    }

    fn end(&mut self, out: &mut Outbound, key: u32) -> OutgoingOffer {
        let outgoing = self.open.remove(key as usize);
        out.peers.get(outgoing.peer).due -= 1;
        outgoing
    }
}

impl Drop for Offers {
    /// A peer may still read what was exposed to it, so those bytes must never be reused.
    fn drop(&mut self) {
        let is_exposed = |outgoing: &OutgoingOffer| matches!(outgoing.offer.route, Route::Read(_));
        self.open.drain().filter(is_exposed).for_each(std::mem::forget);
    }
}

/// An offer that has come here.
#[derive(Clone, Copy)]
pub(crate) struct IncomingOffer {
    pub(super) peer: u32,
    pub(super) channel: ChannelIndex,
    pub(super) offer: Offer,
    /// The program is not to see it: its request was cancelled, or the port is closing.
    pub(super) is_unwanted: bool,
    /// Whether it counts among the unseen payloads of its channel's pool.
    pub(super) is_in_pool: bool,
}

impl IncomingOffer {
    pub(super) fn new(peer: u32, channel: ChannelIndex, offer: Offer) -> Self {
        Self { peer, channel, offer, is_unwanted: false, is_in_pool: false }
    }

    pub(crate) fn len(&self) -> usize {
        self.offer.len as usize
    }
}

/// A landing, and how its payload gets here.
#[derive(Clone, Copy)]
pub(crate) struct Fetch {
    pub(super) key: usize,
    pub(crate) peer: u32,
    pub(crate) source: Source,
}

#[derive(Clone, Copy)]
pub(crate) enum Source {
    Receive { lane: Lane, tag: u32 },
    Read(RemoteKey),
}

/// One channel's buffers for one kind of message, and the offers that wait for one.
///
/// No more payloads than the pool has buffers are landing or wait for a poll, which holds senders back while the program
/// is behind. A payload that finds the pool empty, because the program keeps what it has had, gets memory of its own. So
/// does one that is larger than a buffer.
pub(super) struct ReceivePool {
    pub(super) pool: Pool,
    buffers: usize,
    /// Memory for the payloads that find no buffer, and its limit.
    pub(super) overflow: Staging,
    kept_bytes: usize,
    /// The payloads that have memory, and that the program has not had.
    pub(super) unseen: usize,
    pub(super) waiting: VecDeque<IncomingOffer>,
    /// If every free buffer is kept posted as a wildcard receive, how many of them are promised to nobody.
    unpromised: Option<usize>,
}

/// Where a payload lands.
enum Room {
    Buffer(Buffer),
    /// In a wildcard receive that is posted already.
    Posted,
}

impl ReceivePool {
    pub(super) fn new(
        buffer_bytes: usize,
        buffers: usize,
        kept_bytes: usize,
        is_posted: bool,
    ) -> Result<Self, Error> {
        Ok(Self {
            pool: Pool::for_port(buffer_bytes, buffers)?,
            buffers,
            overflow: Staging::default(),
            kept_bytes,
            unseen: 0,
            waiting: VecDeque::new(),
            unpromised: is_posted.then_some(0),
        })
    }

    /// Whether an offer waits for room that only the program can make.
    pub(super) fn is_exhausted(&self, landings: &Landings) -> bool {
        !self.waiting.is_empty() && landings.is_empty()
    }

    /// Whether that is because the program keeps the payloads that it has had.
    pub(super) fn is_kept(&self, landings: &Landings) -> bool {
        self.is_exhausted(landings) && self.unseen == 0
    }

    /// Room for a payload. If there is none, `notifier` is nudged when some comes back.
    fn take(&mut self, len: usize, notifier: &Arc<Notifier>) -> Result<Option<Room>, Fault> {
        let fits = len <= self.pool.buffer_bytes();
        match &mut self.unpromised {
            _ if !fits => {}
            Some(0) => {}
            Some(unpromised) => {
                *unpromised -= 1;
                return Ok(Some(Room::Posted));
            }
            None => {
                if let Some(buffer) = self.pool.take_or_wait(Some((notifier, NUDGED))) {
                    return Ok(Some(Room::Buffer(buffer)));
                }
            }
        }
        let held = self.overflow.watch(notifier, NUDGED);
        let is_within_limit = held.bytes.saturating_add(len) <= self.kept_bytes;
        // However long they are, as many can be held as the pool has buffers.
        let is_assured = !fits && held.buffers < self.buffers;
        if !is_within_limit && !is_assured {
            return Ok(None);
        }
        Ok(Some(Room::Buffer(self.overflow.take(len).map_err(super::fault)?)))
    }
}

/// The receiver's side.
pub(super) struct Landings {
    policy: Policy,
    notifier: Arc<Notifier>,
    /// Payloads that have a buffer, and have not arrived.
    open: Slab<IncomingOffer>,
    /// What libraries may be holding of payloads that wait for a buffer here.
    pub(super) waiting_charge: usize,
}

impl Landings {
    pub(super) fn new(policy: Policy, notifier: Arc<Notifier>) -> Self {
        Self { policy, notifier, open: Slab::new(), waiting_charge: 0 }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut IncomingOffer> {
        self.open.iter_mut().map(|(_, incoming)| incoming)
    }

    fn charge_of(&self, offer: &Offer) -> u32 {
        if matches!(offer.route, Route::Ahead { .. }) { self.policy.charge(offer.len) } else { 0 }
    }

    /// Checks an offer that has just come. It must then be landed or declined.
    pub(super) fn admit(
        &mut self,
        peer: u32,
        offer: &Offer,
        limit_bytes: usize,
    ) -> Result<(), Fault> {
        let is_possible = match offer.route {
            Route::Push => true,
            Route::Ahead { tag } => {
                tag < AHEAD_TAGS && matches!(self.policy.pull, Pull::Rendezvous { .. })
            }
            Route::Read(_) => self.policy.pull == Pull::Read,
        };
        self.waiting_charge += self.charge_of(offer) as usize;
        if is_possible && offer.len as usize <= limit_bytes {
            Ok(())
        } else {
            Err(out_of_turn(peer))
        }
    }

    /// Lands the offers that wait in `pool`, oldest first, while there are buffers.
    pub(super) fn schedule(
        &mut self,
        out: &mut Outbound,
        pool: &mut ReceivePool,
        operations: &mut VecDeque<Command>,
    ) -> Result<(), Fault> {
        while let Some(unpromised) = &mut pool.unpromised
            && let Some(buffer) = pool.pool.take_or_wait(Some((&self.notifier, NUDGED)))
        {
            *unpromised += 1;
            operations.push_back(Command::Receive {
                peer: None,
                lane: Lane::Pooled,
                tag: 0,
                buffer,
                target: Target::Pooled,
            });
        }
        let mut next = 0;
        while pool.unseen < pool.buffers
            && let Some(&incoming) = pool.waiting.get(next)
        {
            let flow = out.peers.get(incoming.peer).flow(incoming.channel);
            // Half of the buffers go one to a peer, so that peers which stall leave some for the others. And more than
            // half a megabyte on its way would only spread a peer's payloads over colder buffers.
            let may_have_more =
                self.open.len() < pool.buffers / 2 && flow.landing_bytes < BULK_BYTES_TO_PEER;
            if flow.landings > 0 && !may_have_more {
                next += pool
                    .waiting
                    .range(next..)
                    .take_while(|later| later.peer == incoming.peer)
                    .count();
                continue;
            }
            let buffer = match pool.take(incoming.len(), &self.notifier)? {
                Some(Room::Buffer(buffer)) => Some(buffer),
                Some(Room::Posted) => None,
                None => break,
            };
            pool.unseen += 1;
            pool.waiting.remove(next);
            operations.extend(self.land(
                out,
                IncomingOffer { is_in_pool: true, ..incoming },
                buffer,
            ));
        }
        Ok(())
    }

    /// Starts a payload on its way into `buffer`, or else into a wildcard receive that is posted already.
    pub(super) fn land(
        &mut self,
        out: &mut Outbound,
        incoming: IncomingOffer,
        buffer: Option<Buffer>,
    ) -> Option<Command> {
        let Fetch { key, peer, source } = self.fetch(out, incoming, buffer.is_none());
        let buffer = buffer?;
        let target = Target::Landing(key);
        Some(match source {
            Source::Receive { lane, tag } => {
                Command::Receive { peer: Some(peer), lane, tag, buffer, target }
            }
            Source::Read(from) => Command::Read { peer, from, len: incoming.len(), buffer, target },
        })
    }

    /// Opens a landing. Its receive must be posted before the next packet leaves.
    pub(super) fn fetch(
        &mut self,
        out: &mut Outbound,
        incoming: IncomingOffer,
        is_pooled: bool,
    ) -> Fetch {
        let IncomingOffer { peer, offer, .. } = incoming;
        let flow = out.peers.get(peer).flow(incoming.channel);
        flow.landings += 1;
        flow.landing_bytes += offer.len as usize;
        self.waiting_charge -= self.charge_of(&offer) as usize;
        let key = self.open.insert(incoming);
        let source = match offer.route {
            Route::Read(from) => Source::Read(from),
            Route::Ahead { tag } => Source::Receive { lane: Lane::Ahead, tag },
            Route::Push => {
                let tag = FIRST_TAG + key as u32;
                out.tell(peer, &Control::ClearToSend { key: offer.key, tag, is_pooled });
                Source::Receive { lane: Lane::Exact, tag }
            }
        };
        Fetch { key, peer, source }
    }

    /// The key of the landing that a wildcard receive has matched.
    pub(super) fn key_of(tag: u32) -> usize {
        tag.wrapping_sub(FIRST_TAG) as usize
    }

    /// A payload of `len` bytes has arrived. Returns its offer.
    pub(super) fn handle_landed(
        &mut self,
        out: &mut Outbound,
        key: usize,
        len: usize,
    ) -> Result<IncomingOffer, Fault> {
        let incoming = self
            .open
            .try_remove(key)
            .ok_or_else(|| "a payload has arrived with no offer".to_owned())?;
        let IncomingOffer { peer, offer, .. } = incoming;
        if len != offer.len as usize {
            return Err(Fault {
                peer: Some(peer),
                cause: format!("{len} bytes arrived of the {} that it sent", offer.len),
            });
        }
        let record = out.peers.get(peer);
        let flow = record.flow(incoming.channel);
        flow.landings -= 1;
        flow.landing_bytes -= len;
        let is_last = flow.landings == 0;
        match offer.route {
            Route::Push => {}
            // The answer to a request is likely to follow at once, and can share its packet.
            Route::Read(_)
                if is_last && !matches!(offer.envelope.purpose, Purpose::Request { .. }) =>
            {
                out.tell(peer, &Control::Taken { key: offer.key });
            }
            Route::Read(_) => out.tell_later(peer, &Control::Taken { key: offer.key }),
            Route::Ahead { tag } => {
                let ahead = &mut record.ahead;
                ahead.owed |= 1 << tag;
                ahead.owed_charge += self.policy.charge(offer.len);
                if (ahead.owed.count_ones() >= TAGS_A_RECORD
                    || ahead.owed_charge >= self.policy.allowance / 4)
                    && let Some(landed) = ahead.repayment()
                {
                    out.tell_later(peer, &landed);
                }
            }
        }
        Ok(incoming)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tag_is_not_used_again_until_it_has_landed_and_the_allowance_holds() {
        let mut tags = AheadTags::default();
        let taken: Vec<_> = std::iter::from_fn(|| tags.take(10, 1000)).collect();
        assert!(taken.into_iter().eq(0..AHEAD_TAGS));
        tags.handle_landed(1 << 5, 10).unwrap();
        assert_eq!(tags.handle_landed(1 << 5, 10), None);
        assert_eq!([tags.take(700, 1000), tags.take(690, 1000)], [None, Some(5)]);
    }
}
