//! Large requests and deliveries: only a record travels unasked, and the payload waits for a grant.
//!
//! A receiver grants when it has a free buffer, so no fabric ever holds a large unexpected message,
//! however many peers send and however slow the receiver is.

use std::collections::VecDeque;

use slab::Slab;

use super::peer::Peers;
use super::{Port, out_of_turn};
use crate::backend::{Backend, Channel, Fault, MAX_TAG};
use crate::config::BULK_BYTES_TO_PEER;
use crate::waker::NUDGED;
use crate::wire::{Kind, Record};
use crate::{Buffer, Config, Error, Event, Payload, Pool, Strategy};

/// Lower tags belong to requests' answers.
const FIRST_TAG: u32 = MAX_TAG / 4 + 1;

struct Offer {
    peer: u32,
    kind: Kind,
    payload: Payload,
}

/// The buffers for one kind of message, and the offers that wait for one.
struct Dock {
    pool: Pool,
    waiting: VecDeque<(u32, Record)>,
}

pub(super) struct Grants {
    /// Payloads that wait here for a grant.
    offers: Slab<Offer>,
    /// Large deliveries that have not left yet.
    pub(super) delivery_offers: usize,
    /// For requests, then for deliveries.
    docks: [Dock; 2],
    /// Whether every free delivery buffer is kept posted as a wildcard receive.
    pooled: bool,
    /// How many of those are promised to nobody.
    unpromised: usize,
    /// Payloads that were granted and have not arrived, by tag.
    granted: Slab<(u32, Record)>,
}

impl Grants {
    pub(super) fn new(config: &Config, strategy: Strategy) -> Result<Self, Error> {
        let dock =
            |bytes, count| Pool::new(bytes, count).map(|pool| Dock { pool, waiting: [].into() });
        Ok(Self {
            offers: Slab::new(),
            delivery_offers: 0,
            docks: [
                dock(config.request_bytes, config.request_buffers)?,
                dock(config.delivery_bytes, config.delivery_buffers)?,
            ],
            pooled: strategy.pools_bulk(),
            unpromised: 0,
            granted: Slab::new(),
        })
    }

    /// The most buffers in use at once, for requests and for deliveries.
    pub(super) fn peaks(&self) -> [usize; 2] {
        self.docks.each_ref().map(|dock| dock.pool.peak())
    }

    pub(super) fn is_receiving(&self) -> bool {
        !self.granted.is_empty()
    }

    fn is_pooled(&self, kind: Kind) -> bool {
        self.pooled && kind == Kind::Delivery
    }
}

impl<B: Backend> Port<B> {
    /// The checksum of a payload that travels apart from its record, or 0 if there are none.
    pub(super) fn sum(&self, payload: &[u8]) -> u32 {
        if self.config.checksums { crc32fast::hash(payload) } else { 0 }
    }

    pub(super) fn check_sum(&self, peer: u32, payload: &[u8], sum: u32) -> Result<(), Fault> {
        let (len, from) = (payload.len(), self.address(peer));
        match self.sum(payload) == sum {
            true => Ok(()),
            false => Err(format!("{len} bytes from {from} have arrived damaged").into()),
        }
    }

    /// Announces a large payload, which waits here.
    pub(super) fn offer(
        &mut self,
        peer: u32,
        record: Record,
        payload: Payload,
    ) -> Result<(), Fault> {
        let (bulk, sum) = (payload.len() as u32, self.sum(&payload));
        let offer = self.grants.offers.insert(Offer { peer, kind: record.kind, payload }) as u32;
        self.tell(peer, Record { bulk, offer, sum, ..record })
    }

    pub(super) fn handle_offer(
        &mut self,
        peer: u32,
        record: Record,
    ) -> Result<Option<Event>, Fault> {
        let dock = &mut self.grants.docks[usize::from(record.kind == Kind::Delivery)];
        if record.bulk as usize > dock.pool.buffer_bytes() {
            return Err(out_of_turn(peer));
        }
        dock.waiting.push_back((peer, record));
        self.grant().map(|()| None)
    }

    /// Grants waiting offers, oldest first, while there are buffers.
    pub(super) fn grant(&mut self) -> Result<(), Fault> {
        if self.closing.begun {
            return self.decline();
        }
        while self.grants.pooled
            && let Some(buffer) = self.grants.docks[1].pool.take_or_wait(Some((&self.bell, NUDGED)))
        {
            self.link.receive(None, buffer)?;
            self.grants.unpromised += 1;
        }
        for dock in 0..2 {
            // More than a peer may have in flight would only spread its payloads over colder buffers.
            let has_turn =
                |peers: &mut Peers, peer| peers.get(peer).granted_bytes < BULK_BYTES_TO_PEER;
            let mut next = 0;
            while let Some(&(peer, record)) = self.grants.docks[dock].waiting.get(next) {
                if !has_turn(&mut self.peers, peer) {
                    next += 1;
                    continue;
                }
                let tag = FIRST_TAG + self.grants.granted.vacant_key() as u32;
                if self.grants.is_pooled(record.kind) {
                    if self.link.has_unposted_receives() {
                        // The payload must not get here first: libfabric 1.17's shm then fails to
                        // match it with a wildcard. Look again after the next progress.
                        self.bell.signal(NUDGED);
                        break;
                    }
                    let Some(left) = self.grants.unpromised.checked_sub(1) else { break };
                    self.grants.unpromised = left;
                } else {
                    let pool = &self.grants.docks[dock].pool;
                    let Some(buffer) = pool.take_or_wait(Some((&self.bell, NUDGED))) else { break };
                    self.link.receive(Some((peer, tag)), buffer)?;
                }
                self.grants.docks[dock].waiting.remove(next);
                self.peers.get(peer).granted_bytes += record.bulk as usize;
                self.grants.granted.insert((peer, record));
                self.peers.get(peer).due += 1;
                self.tell(
                    peer,
                    Record { id: tag, offer: record.offer, ..Record::new(Kind::Grant) },
                )?;
            }
        }
        Ok(())
    }

    /// A closing port turns offers down, since the program may hold every buffer.
    fn decline(&mut self) -> Result<(), Fault> {
        while let Some((peer, record)) =
            self.grants.docks.iter_mut().find_map(|d| d.waiting.pop_front())
        {
            self.turn_down(peer, &record)?;
        }
        Ok(())
    }

    /// Turns down a cancelled request, if its payload still waits for a buffer.
    pub(super) fn decline_request(&mut self, peer: u32, id: u32) -> Result<Option<Event>, Fault> {
        let waiting = &mut self.grants.docks[0].waiting;
        let index = waiting.iter().position(|(from, record)| (*from, record.id) == (peer, id));
        index
            .and_then(|index| waiting.remove(index))
            .map(|(_, record)| self.turn_down(peer, &record))
            .transpose()
    }

    fn turn_down(&mut self, peer: u32, record: &Record) -> Result<Event, Fault> {
        self.tell(peer, Record { offer: record.offer, ..Record::new(Kind::Decline) })?;
        self.admit(peer, record, ().into())
    }

    /// The event for a delivery or a request that has arrived whole.
    pub(super) fn admit(
        &mut self,
        peer: u32,
        record: &Record,
        payload: Payload,
    ) -> Result<Event, Fault> {
        let (from, tag) = (self.address(peer), record.tag);
        Ok(match record.kind {
            Kind::Delivery => {
                self.take_delivery(peer, record, payload.len())?;
                Event::Delivery { from, tag, payload }
            }
            _ => {
                let responder = self.take_request(peer, record, payload.len());
                Event::Request { from, tag, payload, responder }
            }
        })
    }

    pub(super) fn handle_grant(&mut self, peer: u32, record: &Record) -> Result<(), Fault> {
        let offer = self.grants.offers.try_remove(record.offer as usize);
        let offer = offer.filter(|offer| offer.peer == peer && record.id <= MAX_TAG);
        let Offer { kind, payload, .. } = offer.ok_or_else(|| out_of_turn(peer))?;
        let delivery = kind == Kind::Delivery;
        if record.kind == Kind::Grant {
            let channel =
                if self.grants.is_pooled(kind) { Channel::Pooled } else { Channel::Exact };
            return self.link.send_payload(peer, (channel, record.id), payload, delivery);
        }
        if delivery {
            self.offer_ended(peer)?;
        }
        Ok(())
    }

    pub(super) fn handle_payload(
        &mut self,
        channel: Channel,
        tag: u32,
        buffer: Buffer,
    ) -> Result<Option<Event>, Fault> {
        if channel == Channel::Exact && tag < FIRST_TAG {
            return self.handle_answer(tag as usize, buffer);
        }
        let granted = self.grants.granted.try_remove(tag.wrapping_sub(FIRST_TAG) as usize);
        let (peer, record) = granted.ok_or_else(|| "a payload arrived with no grant".to_owned())?;
        if buffer.len() != record.bulk as usize {
            let cause =
                format!("{} bytes arrived of the {} that it sent", buffer.len(), record.bulk);
            return Err(Fault { peer: Some(peer), cause });
        }
        self.check_sum(peer, &buffer, record.sum)?;
        self.arrived_from(peer)?;
        self.peers.get(peer).granted_bytes -= buffer.len();
        // The next grant waits until the program has had the chance to give this buffer back.
        self.bell.signal(NUDGED);
        self.admit(peer, &record, buffer.into()).map(Some)
    }

    /// Something that was due from `peer` has come.
    pub(super) fn arrived_from(&mut self, peer: u32) -> Result<(), Fault> {
        self.peers.hear(peer);
        let state = self.peers.get(peer);
        state.due = state.due.checked_sub(1).ok_or_else(|| out_of_turn(peer))?;
        Ok(())
    }
}
