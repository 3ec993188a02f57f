//! Deliveries, their credits and their acknowledgements.

use super::peer::Peers;
use super::{Port, out_of_turn};
use crate::backend::{Backend, Fault};
use crate::config::OFFERS;
use crate::wire::{Kind, Record};
use crate::{Delivery, Event};

impl<B: Backend> Port<B> {
    /// Takes the room for a delivery, if there is any.
    #[inline(always)]
    pub(super) fn has_room_to_deliver(&mut self, peer: u32, len: usize) -> bool {
        let (large, Peers { window, most_offers, .. }) = (len > self.info.eager_bytes, &self.peers);
        let (window, most_offers) = (*window, *most_offers);
        if large && self.grants.delivery_offers >= OFFERS {
            self.peers.crowd_out(peer, self.address(peer));
            return false;
        }
        let (cost, state) = (self.peers.cost(len), self.peers.get(peer));
        if large && state.offers < most_offers {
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
    pub(super) fn note_delivery(&mut self, peer: u32, delivery: &Delivery) -> Record {
        let Delivery { tag, acknowledged, .. } = *delivery;
        self.phase.sent += 1;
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
        self.phase.received += 1;
        if record.bulk == 0 {
            let (quarter, cost) = (self.peers.window / 4, self.peers.cost(len));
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
    pub(super) fn offer_ended(&mut self, peer: u32) {
        self.grants.delivery_offers -= 1;
        self.peers.get(peer).offers -= 1;
        self.peers.make_room(peer, self.address(peer), &mut self.events);
    }
}
