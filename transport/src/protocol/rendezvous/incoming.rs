//! The receiver's side of a rendezvous: offers wait for a buffer of their channel's pool, and then land in it.

use std::collections::VecDeque;
use std::sync::Arc;

use slab::Slab;

use super::Policy;
use crate::buffer::{MappedPools, Staging};
use crate::protocol::outbound::Outbound;
use crate::protocol::peer::ChannelIndex;
use crate::protocol::wire::{Control, Offer, Purpose, Route};
use crate::protocol::{Command, Target, fault, out_of_tags, out_of_turn};
use crate::waker::{NUDGED, Notifier};
use crate::{Buffer, Error, Pool};
use fabric_contract::limits::BULK_BYTES_TO_PEER;
use fabric_contract::{AHEAD_TAGS, Fault, Lane, MAX_TAG, Pull, RemoteKey};

/// Lower tags belong to the answers of requests.
const FIRST_TAG: u32 = MAX_TAG / 4 + 1;
/// `Landed` is sent once so many tags are owed.
const TAGS_A_RECORD: u32 = 8;

/// An offer that has come here.
#[derive(Clone, Copy)]
pub(crate) struct IncomingOffer {
    pub(in crate::protocol) peer: u32,
    pub(in crate::protocol) channel: ChannelIndex,
    pub(in crate::protocol) offer: Offer,
    /// The program is not to see it: its request was cancelled, or the port is closing.
    pub(in crate::protocol) is_unwanted: bool,
    /// Whether it counts among the unseen payloads of its channel's pool.
    pub(in crate::protocol) is_in_pool: bool,
}

impl IncomingOffer {
    pub(in crate::protocol) fn new(peer: u32, channel: ChannelIndex, offer: Offer) -> Self {
        Self { peer, channel, offer, is_unwanted: false, is_in_pool: false }
    }

    pub(in crate::protocol) fn is_request(&self) -> bool {
        matches!(self.offer.envelope.purpose, Purpose::Request { .. })
    }

    pub(crate) fn len(&self) -> usize {
        self.offer.len as usize
    }
}

/// A landing, and how its payload gets here.
#[derive(Clone, Copy)]
pub(crate) struct Fetch {
    pub(in crate::protocol) key: usize,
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
pub(in crate::protocol) struct ReceivePool {
    pub(in crate::protocol) pool: Pool,
    buffers: usize,
    /// Memory for the payloads that find no buffer, and its limit.
    pub(in crate::protocol) overflow: Staging,
    kept_bytes: usize,
    /// The payloads that have memory, and that the program has not had.
    pub(in crate::protocol) unseen: usize,
    pub(in crate::protocol) waiting: VecDeque<IncomingOffer>,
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
    pub(in crate::protocol) fn new(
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
    pub(in crate::protocol) fn is_exhausted(&self, landings: &Landings) -> bool {
        !self.waiting.is_empty() && landings.is_empty()
    }

    /// Whether that is because the program keeps the payloads that it has had.
    pub(in crate::protocol) fn is_kept(&self, landings: &Landings) -> bool {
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
        Ok(Some(Room::Buffer(self.overflow.take(len).map_err(fault)?)))
    }
}

/// The receiver's side.
pub(in crate::protocol) struct Landings {
    policy: Policy,
    notifier: Arc<Notifier>,
    /// Payloads that have a buffer, and have not arrived.
    open: Slab<IncomingOffer>,
    /// Those among them whose senders are lost. They stay, so that a late payload finds no other receive with its tag.
    abandoned: usize,
    /// What libraries may be holding of payloads that wait for a buffer here.
    pub(in crate::protocol) waiting_charge: usize,
    pub(in crate::protocol) mapped_pools: MappedPools,
}

impl Landings {
    pub(in crate::protocol) fn new(policy: Policy, notifier: Arc<Notifier>) -> Self {
        let mapped_pools = MappedPools::default();
        Self { policy, notifier, open: Slab::new(), abandoned: 0, waiting_charge: 0, mapped_pools }
    }

    pub(in crate::protocol) fn is_empty(&self) -> bool {
        self.open.len() == self.abandoned
    }

    pub(in crate::protocol) fn sender_of(&self, key: usize) -> Option<u32> {
        Some(self.open.get(key)?.peer)
    }

    /// Gives up the payloads of a peer that is lost. Returns those that had a buffer.
    pub(in crate::protocol) fn write_off(
        &mut self,
        out: &mut Outbound,
        peer: u32,
    ) -> Result<Vec<IncomingOffer>, Fault> {
        let record = out.peers.get(peer);
        self.waiting_charge -= std::mem::take(&mut record.ahead).waiting_charge;
        record.flows_mut().for_each(|flow| flow.landings = 0);
        // A rank that was killed never retires its pools. Those of the others are mapped again when they are next needed.
        self.mapped_pools = MappedPools::default();
        let abandoned: Vec<_> = self
            .iter_mut()
            .map(|incoming| *incoming)
            .filter(|incoming| incoming.peer == peer)
            .collect();
        self.abandoned += abandoned.len();
        if self.abandoned > FIRST_TAG as usize {
            return Err(out_of_tags());
        }
        Ok(abandoned)
    }

    pub(in crate::protocol) fn iter_mut(&mut self) -> impl Iterator<Item = &mut IncomingOffer> {
        self.open.iter_mut().map(|(_, incoming)| incoming)
    }

    fn charge_of(&self, offer: &Offer) -> u32 {
        if matches!(offer.route, Route::Ahead { .. }) { self.policy.charge(offer.len) } else { 0 }
    }

    /// Checks an offer that has just come. It must then be landed or declined.
    pub(in crate::protocol) fn admit(
        &mut self,
        out: &mut Outbound,
        peer: u32,
        offer: &Offer,
        limit_bytes: usize,
    ) -> Result<(), Fault> {
        let is_possible = match offer.route {
            Route::Push | Route::Mapped(_) => true,
            Route::Ahead { tag } => {
                tag < AHEAD_TAGS && matches!(self.policy.pull, Pull::Rendezvous { .. })
            }
            Route::Read(_) => self.policy.pull == Pull::Read,
        };
        let charge = self.charge_of(offer) as usize;
        self.waiting_charge += charge;
        out.peers.get(peer).ahead.waiting_charge += charge;
        if is_possible && offer.len as usize <= limit_bytes {
            Ok(())
        } else {
            Err(out_of_turn(peer))
        }
    }

    /// Lands the offers that wait in `pool`, oldest first, while there are buffers.
    pub(in crate::protocol) fn schedule(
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
            let may_have_more = self.open.len() - self.abandoned < pool.buffers / 2
                && flow.landing_bytes < BULK_BYTES_TO_PEER;
            if flow.landings > 0 && !may_have_more {
                next += pool
                    .waiting
                    .range(next..)
                    .take_while(|later| later.peer == incoming.peer)
                    .count();
                continue;
            }
            let incoming = IncomingOffer { is_in_pool: true, ..incoming };
            if let Some(command) = self.map(out, incoming) {
                operations.push_back(command);
            } else {
                let buffer = match pool.take(incoming.len(), &self.notifier)? {
                    Some(Room::Buffer(buffer)) => Some(buffer),
                    Some(Room::Posted) => None,
                    None => break,
                };
                operations.extend(self.land(out, incoming, buffer));
            }
            pool.unseen += 1;
            pool.waiting.remove(next);
        }
        Ok(())
    }

    /// Opens a landing that needs no buffer, if the payload can be read where it lies.
    fn map(&mut self, out: &mut Outbound, incoming: IncomingOffer) -> Option<Command> {
        let Route::Mapped(location) = incoming.offer.route else { return None };
        let payload = self.mapped_pools.view(location, incoming.len())?;
        Some(Command::Mapped { key: self.open_landing(out, incoming), payload })
    }

    /// Starts a payload on its way into `buffer`, or else into a wildcard receive that is posted already.
    pub(in crate::protocol) fn land(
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
    pub(in crate::protocol) fn fetch(
        &mut self,
        out: &mut Outbound,
        incoming: IncomingOffer,
        is_pooled: bool,
    ) -> Fetch {
        let IncomingOffer { peer, offer, .. } = incoming;
        let key = self.open_landing(out, incoming);
        let source = match offer.route {
            Route::Read(from) => Source::Read(from),
            Route::Ahead { tag } => Source::Receive { lane: Lane::Ahead, tag },
            Route::Push | Route::Mapped(_) => {
                self.open[key].offer.route = Route::Push;
                let tag = FIRST_TAG + key as u32;
                out.tell(peer, &Control::ClearToSend { key: offer.key, tag, is_pooled });
                Source::Receive { lane: Lane::Exact, tag }
            }
        };
        Fetch { key, peer, source }
    }

    fn open_landing(&mut self, out: &mut Outbound, incoming: IncomingOffer) -> usize {
        let charge = self.charge_of(&incoming.offer) as usize;
        self.waiting_charge -= charge;
        let record = out.peers.get(incoming.peer);
        record.ahead.waiting_charge -= charge;
        let flow = record.flow(incoming.channel);
        flow.landings += 1;
        flow.landing_bytes += incoming.len();
        self.open.insert(incoming)
    }

    /// The key of the landing that a wildcard receive has matched.
    pub(in crate::protocol) fn key_of(tag: u32) -> usize {
        tag.wrapping_sub(FIRST_TAG) as usize
    }

    /// A payload of `len` bytes has arrived. Returns its offer.
    pub(in crate::protocol) fn handle_landed(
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
            Route::Read(_) | Route::Mapped(_)
                if is_last && !matches!(offer.envelope.purpose, Purpose::Request { .. }) =>
            {
                out.tell(peer, &Control::Taken { key: offer.key });
            }
            Route::Read(_) | Route::Mapped(_) => {
                out.tell_later(peer, &Control::Taken { key: offer.key });
            }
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
