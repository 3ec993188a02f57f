//! The protocol's own records, each passed to its mechanism.

use super::credit::Lending;
use super::ledger::Book;
use super::matched::MatcherInput;
use super::wire::Control;
use super::{ChannelIndex, Protocol, fault, out_of_turn};
use crate::{Error, Event};
use fabric_contract::{Fault, Lane};

impl Protocol {
    /// Handles `Credit`, `Lend` or `Recall`, which the sender of messages gets.
    fn handle_window(
        &mut self,
        channel: ChannelIndex,
        peer: u32,
        control: Control<'_>,
    ) -> Option<()> {
        let window = &mut self.out.peers.get(peer).flow(channel).send;
        let mut is_recalled = false;
        match control {
            Control::Credit { cost, .. } => window.handle_credit(cost)?,
            Control::Lend { may_send_ahead, .. } => {
                is_recalled = window.handle_lend(may_send_ahead)?
            }
            _ => is_recalled = true,
        }
        self.out.release(peer, channel);
        if is_recalled {
            self.out.peers.get(peer).flow(channel).send.handle_recall()?;
        }
        self.out.settle_loan(peer, self.channels[channel].name);
        self.note_room_for(channel, peer);
        Some(())
    }

    /// Handles `Borrow` or `Repay`, which the receiver of messages gets.
    fn handle_borrower(&mut self, channel: ChannelIndex, peer: u32, is_repay: bool) -> Option<()> {
        let state = &mut self.channels[channel];
        let window = &mut self.out.peers.get(peer).flow(channel).receive;
        let asks = if is_repay { window.handle_repay()? } else { window.handle_borrow()? };
        if is_repay {
            state.lender.handle_repay();
        }
        if asks {
            state.lender.enqueue(peer);
        }
        self.lend(channel);
        Some(())
    }

    /// Makes the loans that there are to spare, and recalls those that others wait for.
    pub(super) fn lend(&mut self, channel: ChannelIndex) {
        let state = &mut self.channels[channel];
        let id = state.name.id;
        while let Some(step) = state.lender.poll(&self.out.terms[channel]) {
            match step {
                Lending::Lend(peer) => {
                    self.out.peers.get(peer).flow(channel).receive.lend();
                    let may_send_ahead =
                        self.landings.waiting_charge < self.config.unasked_bytes / 2;
                    self.out.tell(peer, &Control::Lend { channel: id, may_send_ahead });
                }
                Lending::Recall(peer) => {
                    let cost = self.out.peers.get(peer).flow(channel).receive.recall();
                    self.out.tell_later(peer, &Control::Credit { channel: id, cost });
                    self.out.tell(peer, &Control::Recall { channel: id });
                }
            }
        }
    }

    /// Something that was due from `peer` has come.
    fn settle_due(&mut self, peer: u32) -> Result<(), Fault> {
        let due = &mut self.out.peers.get(peer).due;
        *due = due.checked_sub(1).ok_or_else(|| out_of_turn(peer))?;
        Ok(())
    }

    pub(super) fn handle_acknowledgement(
        &mut self,
        channel: ChannelIndex,
        peer: u32,
        tag: u64,
        was_seen: bool,
    ) -> Result<(), Fault> {
        self.settle_due(peer)?;
        let unacknowledged = &mut self.out.peers.get(peer).flow(channel).unacknowledged;
        if let Some(position) = unacknowledged.iter().position(|&its| its == tag) {
            unacknowledged.remove(position);
        }
        let by = self.address(peer);
        let state = &mut self.channels[channel];
        state.phase.awaited =
            state.phase.awaited.checked_sub(1).ok_or_else(|| out_of_turn(peer))?;
        state.queue(if was_seen {
            Event::Acknowledged { by, tag }
        } else {
            Event::Undelivered { to: by, tag }
        });
        self.join_wave(channel, false)
    }

    /// The peer has answered a greeting, or never will.
    pub(super) fn handle_greeting(&mut self, peer: u32) -> Result<(), Fault> {
        self.settle_due(peer)?;
        let greetings = &mut self.out.peers.get(peer).greetings;
        *greetings = greetings.checked_sub(1).ok_or_else(|| out_of_turn(peer))?;
        self.greetings -= 1;
        self.greet(self.greeting_channel, &[]);
        Ok(())
    }

    #[inline(never)]
    pub(super) fn handle_control(&mut self, peer: u32, body: &[u8]) -> Result<(), Fault> {
        let control = Control::decode(body).ok_or_else(|| out_of_turn(peer))?;
        tracing::trace!(peer, ?control, "received");
        if let Some(book) = Book::of(&control) {
            self.out.ledger.note_received(peer, book);
        }
        self.obey(peer, control, body)
    }

    /// Handles a record that has been counted.
    pub(super) fn obey(
        &mut self,
        peer: u32,
        control: Control<'_>,
        body: &[u8],
    ) -> Result<(), Fault> {
        if control.epoch().is_some_and(|epoch| !self.losses.admit(peer, epoch, body)) {
            return Ok(());
        }
        let allowed = |handled: Option<()>| handled.ok_or_else(|| out_of_turn(peer));
        match control {
            Control::ReadyToSend(offer) => self.handle_offer(peer, offer, body),
            Control::ClearToSend { key, tag, is_pooled } => {
                let lane = if is_pooled { Lane::Pooled } else { Lane::Exact };
                self.offers.handle_clear_to_send(&mut self.out, peer, key, lane, tag)
            }
            Control::Taken { key } => {
                let outgoing = self.offers.handle_taken(&mut self.out, peer, key)?;
                self.end_offer(outgoing)
            }
            Control::Landed { tags, charge } => {
                allowed(self.out.peers.get(peer).ahead.handle_landed(tags, charge))
            }
            Control::Credit { channel, .. }
            | Control::Lend { channel, .. }
            | Control::Recall { channel } => {
                let channel = self.channel_index(channel).map_err(fault)?;
                allowed(self.handle_window(channel, peer, control))
            }
            Control::Borrow { channel } | Control::Repay { channel } => {
                let channel = self.channel_index(channel).map_err(fault)?;
                allowed(self.handle_borrower(
                    channel,
                    peer,
                    matches!(control, Control::Repay { .. }),
                ))
            }
            Control::Acknowledge { channel, tag, was_seen } => {
                let channel = self.channel_index(channel).map_err(fault)?;
                self.handle_acknowledgement(channel, peer, tag, was_seen)
            }
            Control::Answered { id, refusal, sum } => self.handle_answered(peer, id, refusal, sum),
            Control::Cancel { id, is_orphaned: false } => self.handle_cancel(peer, id),
            Control::Cancel { id, is_orphaned: true } => self.handle_orphan(peer, id),
            Control::Up { channel, sum, .. } => {
                let channel = self.channel_index(channel).map_err(fault)?;
                self.handle_up(channel, peer, sum);
                Ok(())
            }
            Control::Down { channel, sum, .. } => {
                let channel = self.channel_index(channel).map_err(fault)?;
                self.handle_down(channel, sum);
                Ok(())
            }
            Control::Notice { bytes } => {
                self.matcher_inputs.push_back(MatcherInput::Notice { peer, bytes: bytes.into() });
                Ok(())
            }
            Control::Ping { is_greeting, is_quiet } => {
                let is_quiet = is_quiet || self.out.is_quiet;
                self.out.tell(
                    peer,
                    &Control::Pong {
                        is_greeting,
                        is_quiet,
                        activity: super::stall::activity(self),
                    },
                );
                Ok(())
            }
            Control::Pong { is_greeting: false, activity, .. } => {
                self.out.peers.get(peer).silence.handle_pong(activity);
                Ok(())
            }
            Control::Pong { .. } => self.handle_greeting(peer),
            Control::Inquiry { suspect } => {
                allowed((suspect < self.size).then(|| self.inquiries.push((peer, suspect))))
            }
            Control::Vouch { suspect } => allowed(
                (suspect < self.size).then(|| self.out.peers.get(suspect).silence.handle_vouch()),
            ),
            Control::Stuck { view, .. } | Control::Recount { view }
                if !self.deadlock.is_of_view(view) =>
            {
                Ok(())
            }
            Control::Stuck { survey, .. } => allowed(self.deadlock.handle_stuck(survey)),
            Control::Recount { .. } => {
                self.deadlock.handle_recount(&mut self.out, &self.tree);
                Ok(())
            }
            Control::Abort { lost: Some(lost), cause } => {
                let fault = Fault { peer: Some(lost.min(self.size - 1)), cause: cause.into() };
                self.outlive(fault).inspect_err(|_| self.closing.is_doomed = true)
            }
            Control::Abort { lost: None, cause } => Err(self.doom(Error::Deadlock(cause.into()))),
            Control::Lost { rank, cause } => self.handle_word_of_loss(peer, rank, cause),
            Control::Revoke { agreement } => {
                self.handle_revocation(agreement);
                Ok(())
            }
            Control::Vote { bytes } => self.handle_vote(peer, bytes),
            Control::AllClosing { .. } => {
                self.closing.closed_sides.push(peer);
                self.pass_on_closing();
                Ok(())
            }
            Control::Closing { calls, .. } => {
                self.closing.handle_neighbour(peer, calls);
                self.check_not_stranded()
            }
            Control::Bye => {
                self.closing.byes += 1;
                Ok(())
            }
        }
    }
}
