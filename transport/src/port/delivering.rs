//! Deliveries, their credits and their acknowledgements.

use super::peer::cost;
use super::phase::State;
use super::{Port, out_of_turn, too_large};
use crate::backend::{Backend, Fault};
use crate::config::{OFFERS, OFFERS_TO_PEER};
use crate::wire::{Kind, Record};
use crate::{Address, Delivery, Event, Info, SendError};

impl<B: Backend> Port<B> {
    /// Batches a short, plain delivery if nothing stands in its way. This is all that most deliveries of a
    /// flood need, and it is kept apart so that it stays in registers.
    #[inline(always)]
    pub(super) fn deliver_quickly(&mut self, to: Address, delivery: &Delivery) -> Option<()> {
        let short =
            delivery.payload.words().filter(|_| delivery.batched && !delivery.acknowledged)?;
        let Info { ranks, ports, .. } = self.info;
        let is_allowed = self.failure.is_none()
            && self.phase.state == State::Open
            && to.rank < ranks
            && to.port < ports
            && short.0 <= self.config.delivery_bytes
            && !tracing::level_enabled!(tracing::Level::TRACE);
        let peer = is_allowed.then(|| to.rank * ports + to.port)?;
        let (window, state) = (self.peers.window, self.peers.get(peer));
        let debt = Some(state.delivery_debt + cost(short.0)).filter(|&debt| debt <= window)?;
        self.link.append(peer, self.phase.odd, delivery.tag, short)?;
        state.delivery_debt = debt;
        self.counters.sent.deliveries += 1;
        self.counters.sent.bytes += short.0 as u64;
        self.closing.count_sent(Kind::Delivery);
        Some(())
    }

    #[inline(never)]
    pub(super) fn deliver_fully(
        &mut self,
        to: Address,
        delivery: Delivery,
    ) -> Result<(), SendError<Delivery>> {
        self.usable()?;
        self.phase.check_open()?;
        let (peer, len) = (self.number(to)?, delivery.payload.len());
        if len > self.config.delivery_bytes {
            return Err(too_large("delivery", len, self.config.delivery_bytes).into());
        }
        if !self.has_room_to_deliver(peer, len) {
            self.counters.stalls += 1;
            return Err(SendError::Full(delivery));
        }
        let record = self.note_delivery(peer, &delivery);
        // A small payload is copied from where it is. Moving it first would cost as much again.
        let sent = match len <= self.info.eager_bytes {
            true => self.send(peer, record, &delivery.payload, delivery.batched),
            false => self.offer(peer, record, delivery.payload),
        };
        sent.map_err(|fault| self.fail(fault).into())
    }

    /// Takes the room for a delivery, if there is any.
    #[inline(always)]
    fn has_room_to_deliver(&mut self, peer: u32, len: usize) -> bool {
        let (large, window) = (len > self.info.eager_bytes, self.peers.window);
        if large && self.grants.delivery_offers >= OFFERS {
            self.peers.crowd_out(peer, self.address(peer));
            return false;
        }
        let (cost, state) = (cost(len), self.peers.get(peer));
        if large && (state.offers as usize) < OFFERS_TO_PEER {
            state.offers += 1;
            self.grants.delivery_offers += 1;
        } else if !large && state.delivery_debt + cost <= window {
            state.delivery_debt += cost;
        } else {
            state.refused = true;
            return false;
        }
        true
    }

    /// Counts a delivery that is leaving, and returns its record.
    #[inline(always)]
    fn note_delivery(&mut self, peer: u32, delivery: &Delivery) -> Record {
        let Delivery { tag, acknowledged, .. } = *delivery;
        self.counters.sent.deliveries += 1;
        self.counters.sent.bytes += delivery.payload.len() as u64;
        if acknowledged {
            self.phase.unacknowledged += 1;
            self.peers.get(peer).due += 1;
        }
        let (odd, id) = (self.phase.odd, acknowledged.into());
        Record { odd, tag, id, ..Record::new(Kind::Delivery) }
    }

    /// Counts a delivery that has arrived, and sends what it earns.
    #[inline(always)]
    pub(super) fn take_delivery(
        &mut self,
        peer: u32,
        record: &Record,
        len: usize,
    ) -> Result<(), Fault> {
        self.counters.received.deliveries += 1;
        self.counters.received.bytes += len as u64;
        if record.bulk == 0 {
            let (quarter, cost) = (self.peers.window / 4, cost(len));
            let state = self.peers.get(peer);
            state.credit_owed += cost;
            if state.credit_owed >= quarter {
                let size = std::mem::take(&mut state.credit_owed);
                self.tell(peer, Record { size, ..Record::new(Kind::Credit) })?;
            }
        }
        if record.id != 0 {
            self.tell(peer, Record { tag: record.tag, ..Record::new(Kind::Acknowledge) })?;
        }
        Ok(())
    }

    pub(super) fn handle_credit(&mut self, peer: u32, credit: u32) -> Result<(), Fault> {
        let debt = &mut self.peers.get(peer).delivery_debt;
        *debt = debt.checked_sub(credit).ok_or_else(|| out_of_turn(peer))?;
        self.peers.make_room(peer, self.address(peer), &mut self.events);
        Ok(())
    }

    pub(super) fn handle_acknowledgement(&mut self, peer: u32, tag: u64) -> Result<(), Fault> {
        self.arrived_from(peer)?;
        self.phase.unacknowledged = self.phase.unacknowledged.saturating_sub(1);
        self.events.push_back(Event::Acknowledged { by: self.address(peer), tag });
        self.settle()
    }

    /// A large delivery to `peer` has left, or was declined.
    pub(super) fn offer_ended(&mut self, peer: u32) -> Result<(), Fault> {
        self.grants.delivery_offers -= 1;
        self.peers.get(peer).offers -= 1;
        self.peers.make_room(peer, self.address(peer), &mut self.events);
        self.settle()
    }
}
