//! Requests whose answers end an operation, rather than becoming events.
//!
//! Such a request has a *claimant*, which is the engine's number for its operation. Starting one never waits. While the port
//! has no slot for it, it stays in its channel's *backlog*, and keeps the phase from ending as an open request does.

use std::time::Instant;

use fabric_contract::Fault;

use super::rpc::Asker;
use super::{ChannelIndex, Injector, Protocol, StepError, check_size};
use crate::{Error, Event, Failure, Payload, Request, RequestId};

/// A request that waits for a slot.
pub(super) struct Backlogged {
    peer: u32,
    request: Request,
    deadline: Option<Instant>,
    claimant: usize,
}

/// How a claimed request has ended.
pub(crate) struct ClaimedAnswer {
    pub(crate) claimant: usize,
    pub(crate) result: Result<Payload, Failure>,
}

impl Protocol {
    /// Fails unless a request of this length may be made now.
    #[inline]
    pub(super) fn check_request(&self, channel: ChannelIndex, len: usize) -> Result<(), Error> {
        self.channels[channel].phase.check_may_send()?;
        check_size("a request", len, self.channels[channel].message_bytes)
    }

    /// A channel with no open request always gets a slot, so that the others cannot starve it.
    #[inline]
    pub(super) fn has_slot(&self, channel: ChannelIndex) -> bool {
        self.client.len() < self.config.max_requests
            || self.client.iter().all(|asked| asked.channel != channel)
    }

    /// Sends a request as soon as it has a slot. Unless it is refused, `claimant` is called, and a [`ClaimedAnswer`] follows.
    pub(crate) fn start_claimed(
        &mut self,
        channel: ChannelIndex,
        peer: u32,
        request: Request,
        deadline: Option<Instant>,
        claimant: impl FnOnce() -> usize,
        fabric: &mut impl Injector,
    ) -> Result<usize, StepError> {
        self.check_request(channel, request.payload.len())?;
        let claimant = claimant();
        let state = &mut self.channels[channel];
        state.phase.awaited += 1;
        state.backlog.push_back(Backlogged { peer, request, deadline, claimant });
        self.backlogged += 1;
        self.send_backlog(fabric)?;
        Ok(claimant)
    }

    #[inline(never)]
    pub(super) fn send_backlog(&mut self, fabric: &mut impl Injector) -> Result<(), Fault> {
        for channel in 0..self.channels.len() {
            while !self.channels[channel].backlog.is_empty()
                && self.has_slot(channel)
                && let Some(Backlogged { peer, mut request, deadline, claimant }) =
                    self.channels[channel].backlog.pop_front()
            {
                self.backlogged -= 1;
                let id = self.request(channel, peer, &mut request, deadline, fabric)?;
                self.channels[channel].phase.awaited -= 1;
                self.claim(channel, id, claimant);
            }
        }
        Ok(())
    }

    /// Gives a claimant to a request of the program's, whose response it has not had.
    pub(crate) fn claim(&mut self, channel: ChannelIndex, id: RequestId, claimant: usize) {
        if self.client.claim(id, claimant) {
            return;
        }
        let events = &mut self.channels[channel].events;
        let position = events.iter().position(
            |queued| matches!(queued.event, Event::Response { id: ended, .. } if ended == id),
        );
        let Some(Event::Response { result, .. }) =
            position.and_then(|position| Some(events.remove(position)?.event))
        else {
            unreachable!("a request that has ended has its event")
        };
        self.claimed_answers.push_back(ClaimedAnswer { claimant, result });
    }

    /// Tells the program how its request has ended, by the request's claimant or else by an event.
    pub(super) fn report(&mut self, asked: Asker, result: Result<Payload, Failure>) {
        let Asker { id, peer, channel, tag, claimant } = asked;
        let from = self.address(peer);
        match claimant {
            Some(claimant) => self.claimed_answers.push_back(ClaimedAnswer { claimant, result }),
            None => self.channels[channel].queue(Event::Response { from, id, tag, result }),
        }
    }

    #[inline]
    pub(crate) fn poll_claimed_answer(&mut self) -> Option<ClaimedAnswer> {
        self.claimed_answers.pop_front()
    }

    pub(crate) fn has_backlog(&self) -> bool {
        self.backlogged > 0
    }

    pub(super) fn has_backlog_with_deadline(&self) -> bool {
        self.channels
            .iter()
            .flat_map(|channel| &channel.backlog)
            .any(|waiting| waiting.deadline.is_some())
    }

    /// Fails the requests whose deadlines have passed before they had a slot.
    pub(crate) fn expire_backlog(&mut self, now: Instant) {
        for channel in &mut self.channels {
            channel.backlog.retain(|&Backlogged { deadline, claimant, .. }| {
                if deadline.is_none_or(|deadline| now < deadline) {
                    return true;
                }
                self.claimed_answers
                    .push_back(ClaimedAnswer { claimant, result: Err(Failure::Deadline) });
                self.backlogged -= 1;
                channel.phase.awaited -= 1;
                false
            });
        }
    }
}
