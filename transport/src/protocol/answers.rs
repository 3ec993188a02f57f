//! How this port's requests end, and how a peer cancels its own. [`super::rpc`] has the states.

use super::receiving::{Admitted, AdmittedAs};
use super::rendezvous::IncomingOffer;
use super::rpc::{Answer, Asked, slot};
use super::wire::{Purpose, Refusal};
use super::{ChannelIndex, Protocol, out_of_turn};
use crate::{Buffer, Event, Failure, Payload};
use fabric_contract::Fault;

impl Protocol {
    #[inline(always)]
    pub(super) fn handle_response(
        &mut self,
        peer: u32,
        id: u32,
        body: &[u8],
        polling: Option<ChannelIndex>,
    ) -> Result<Option<Admitted>, Fault> {
        let asked = self.client.find(peer, id)?;
        if polling != Some(asked.channel)
            || asked.is_given_up()
            || asked.claimant.is_some()
            || !matches!(asked.answer, Answer::Anywhere)
        {
            return self.queue_response(peer, id, body).map(|()| None);
        }
        let Asked { id: request, channel, tag, .. } = *asked;
        self.client.close(slot(id));
        self.retire(channel, peer, body.len())?;
        Ok(Some(Admitted { from: self.address(peer), tag, role: AdmittedAs::Response(request) }))
    }

    #[inline(never)]
    fn queue_response(&mut self, peer: u32, id: u32, body: &[u8]) -> Result<(), Fault> {
        let payload =
            match std::mem::replace(&mut self.client.in_slot(slot(id)).answer, Answer::Anywhere) {
                Answer::Anywhere => self.copy_body(body)?,
                Answer::CopyInto(mut buffer) if body.len() <= buffer.capacity() => {
                    buffer.set_len(0);
                    buffer.extend_from_slice(body);
                    buffer.into()
                }
                _ => return Err(out_of_turn(peer)),
            };
        self.end_request(slot(id), Ok(payload))
    }

    pub(super) fn end_request(
        &mut self,
        slot: usize,
        result: Result<Payload, Failure>,
    ) -> Result<(), Fault> {
        let asked = self.client.close(slot);
        let len = result.as_ref().map_or(0, |payload| payload.len());
        if !asked.is_given_up() {
            self.report(asked.asker(), result);
        }
        self.retire(asked.channel, asked.peer, len)
    }

    /// Books the end of a request.
    #[inline(always)]
    pub(super) fn retire(
        &mut self,
        channel: ChannelIndex,
        peer: u32,
        len: usize,
    ) -> Result<(), Fault> {
        self.counters.received.responses += 1;
        self.counters.received.bytes += len as u64;
        self.out.peers.get(peer).due -= 1;
        self.channels[channel].phase.awaited -= 1;
        if self.backlogged > 0 {
            self.send_backlog(&mut ())?;
        }
        self.note_room();
        self.join_wave(channel, false)
    }

    /// Ends a request whose posted receive has completed, and whose `Answered` has come.
    pub(super) fn end_posted(
        &mut self,
        slot: usize,
        buffer: Buffer,
        refusal: Option<Refusal>,
        sum: u32,
    ) -> Result<(), Fault> {
        let peer = self.client.in_slot(slot).peer;
        self.check_sum(peer, &buffer, sum)?;
        self.end_request(
            slot,
            refusal.map_or_else(|| Ok(buffer.into()), |refusal| Err(refusal.into())),
        )
    }

    pub(super) fn handle_answered(
        &mut self,
        peer: u32,
        id: u32,
        refusal: Option<Refusal>,
        sum: u32,
    ) -> Result<(), Fault> {
        if refusal == Some(Refusal::Unseen) && self.client.find(peer, id)?.is_orphaned {
            self.note_unseen_request(peer);
        }
        match (
            std::mem::replace(
                &mut self.client.find(peer, id)?.answer,
                Answer::Told { refusal, sum },
            ),
            refusal,
        ) {
            (Answer::Posted, _) => Ok(()),
            (Answer::Landed(buffer), _) => self.end_posted(slot(id), buffer, refusal, sum),
            (Answer::Anywhere | Answer::CopyInto(_), Some(refusal)) => {
                self.end_request(slot(id), Err(refusal.into()))
            }
            _ => Err(out_of_turn(peer)),
        }
    }

    /// The asker has closed, and wants no answer. Its request still reaches the program, or else is reported as unseen.
    pub(super) fn handle_orphan(&mut self, peer: u32, id: u32) -> Result<(), Fault> {
        let Some(ticket) = self.server.ticket_of(peer, id) else { return Ok(()) };
        let mut unseen = self.channels.iter().flat_map(|channel| &channel.events);
        if unseen.any(|queued| matches!(&queued.event, Event::Request { responder, .. } if responder.ticket == ticket)) {
            return Ok(());
        }
        self.refuse_ticket(ticket, Refusal::Cancelled)
    }

    pub(super) fn handle_cancel(&mut self, peer: u32, id: u32) -> Result<(), Fault> {
        if let Some(ticket) = self.server.ticket_of(peer, id) {
            return self.refuse_ticket(ticket, Refusal::Cancelled);
        }
        let is_it = |incoming: &IncomingOffer| {
            incoming.peer == peer
                && matches!(incoming.offer.envelope.purpose, Purpose::Request { id: its, .. } if its == id)
        };
        if let Some(landing) = self.landings.iter_mut().find(|incoming| is_it(incoming)) {
            landing.is_unwanted = true;
        }
        let waiting = self.channels.iter_mut().find_map(|channel| {
            let position = channel.requests.waiting.iter().position(is_it)?;
            channel.requests.waiting.remove(position)
        });
        waiting.map_or(Ok(()), |incoming| self.decline(incoming))
    }
}
