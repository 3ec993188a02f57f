//! Going on without a rank, under `Config::outlives_ranks`.
//!
//! 1. A port that finds or hears of a [loss](super::losses) *writes off* that rank. It fails its requests, takes back its
//!    credit, and has the link set aside what the fabric holds for it. It drops every later packet of the rank's, and answers
//!    that with word of the loss. So a rank that wakes changes nothing, and fails.
//! 2. No phase can end any more, since a wave would miss the rank. Those that were ending are open again.
//! 3. A program may *revoke*, so that no survivor waits for an ordered message or a collective of the abandoned work.
//! 4. An [agreement](super::agreement) settles the losses, and lifts a revocation. Some survivors may have seen a phase end
//!    that others have not, so it also opens the same phase everywhere.
//!
//! The engine's services learn of each step as [`News`].

use fabric_contract::{Fault, MAX_TAG};

use super::agreement::{Decision, Proposal};
use super::deadlock::DeadlockDetector;
use super::phases::ABORT_CAUSE_BYTES;
use super::rpc::{Answer, slot};
use super::tree::{Tree, Waves};
use super::wire::{CONTROL_BYTES, Control};
use super::{ChannelIndex, Command, Losses, Protocol, out_of_tags, out_of_turn};
use crate::message::cut;
use crate::{Channel, Error, Event, Failure, RequestId};

/// What the services must act on, in order.
pub(crate) enum News {
    /// This port of the job is lost.
    Lost(u32),
    Revoked,
    Agreed(Agreed),
}

/// The end of an agreement.
#[derive(Clone, Copy)]
pub(crate) struct Agreed {
    pub(crate) is_unanimous: bool,
    pub(crate) lifts_revocation: bool,
    /// If it has settled any loss, the latest generation of a mailbox from before.
    pub(crate) mailbox_generation: Option<u32>,
}

/// The latest revocation that a port has heard of, by the number of the agreement that lifts it.
#[derive(Default)]
pub(super) struct Revocation {
    heard: u64,
    applied: u64,
}

impl Protocol {
    #[inline(always)]
    pub(crate) fn losses(&self) -> &Losses {
        &self.losses
    }

    /// The ports that are not known to be lost.
    pub(super) fn survivors(&self) -> u32 {
        self.size - self.losses.ranks().len() as u32 * self.config.ports
    }

    /// What an operation fails with that involves this lost peer. The port is unharmed by it.
    #[cold]
    pub(crate) fn loss_of(&self, peer: u32) -> Error {
        let address = self.address(peer);
        let mut cause = self.fault_of(peer).cause;
        if self.losses.settled().contains(&address.rank) {
            cause += ". The survivors have agreed on that, so use the group that `shrink` returns, and new mailboxes";
        }
        Error::peer_lost(address, cause)
    }

    /// The same, for a call that returns faults.
    #[cold]
    pub(crate) fn fault_of(&self, peer: u32) -> Fault {
        Fault { peer: Some(peer), cause: self.losses.cause_of(peer).unwrap_or_default().into() }
    }

    /// The peer, if the error is no more than a loss that the port has outlived.
    pub(crate) fn outlived_in(&self, error: &Error) -> Option<u32> {
        let Error::PeerLost { peer, .. } = error else { return None };
        Some(self.number_of(*peer)).filter(|&peer| self.losses.has(peer))
    }

    /// Fails while a loss is not settled.
    pub(crate) fn check_settled(&self) -> Result<(), Error> {
        self.losses.unsettled().map_or(Ok(()), |lost| Err(self.loss_of(lost)))
    }

    pub(crate) fn poll_news(&mut self) -> Option<News> {
        self.news.pop_front()
    }

    /// Goes on without the rank that a fault names, if the job may. Otherwise returns the fault.
    #[cold]
    pub(crate) fn outlive(&mut self, fault: Fault) -> Result<(), Fault> {
        match fault.peer.map(|peer| self.address(peer).rank) {
            Some(rank) if self.config.outlives_ranks && rank != self.own_address().rank => {
                self.lose(rank, &fault.cause)
            }
            _ => Err(fault),
        }
    }

    pub(super) fn handle_word_of_loss(
        &mut self,
        peer: u32,
        rank: u32,
        cause: &str,
    ) -> Result<(), Fault> {
        if !self.config.outlives_ranks || rank >= self.size / self.config.ports {
            return Err(out_of_turn(peer));
        }
        if rank == self.own_address().rank {
            let cause = format!("the job has gone on without rank {rank}, since {cause}");
            return Err(self.doom(Error::peer_lost(self.own_address(), cause)));
        }
        self.lose(rank, cause)
    }

    fn lose(&mut self, rank: u32, cause: &str) -> Result<(), Fault> {
        if !self.losses.add(rank, cut(cause, ABORT_CAUSE_BYTES)) {
            return Ok(());
        }
        tracing::debug!(rank, cause, "a rank is lost");
        self.tree = Tree::of_survivors(self.me, self.size, |peer| self.losses.has(peer));
        self.detector.write_off(rank, &self.tree);
        self.deadlock = DeadlockDetector::of_view(self.losses.view().hash as u32);
        self.closing.forget_neighbours();
        let ports = rank * self.config.ports..(rank + 1) * self.config.ports;
        let lost = self.address(ports.start);
        for channel in &mut self.channels {
            channel.waves = Waves::default();
            if channel.phase.interrupt() {
                channel.queue(Event::Unfinished { lost });
            }
        }
        for peer in ports {
            self.write_off(peer)?;
        }
        self.losses.spread(&mut self.out, &self.tree);
        self.apply_revocation(true);
        self.agreement.repeat_decision(self.tree.neighbours());
        self.advance_agreement()
    }

    fn write_off(&mut self, peer: u32) -> Result<(), Fault> {
        self.news.push_back(News::Lost(peer));
        let address = self.address(peer);
        for channel in
            self.channels.iter_mut().filter(|channel| !Channel(channel.name.id).is_of_pattern())
        {
            channel.queue(Event::PeerLost { peer: address });
        }
        self.operations.retain(
            |command| !matches!(*command, Command::Expose { peer: its, .. } if its == peer),
        );
        self.operations.push_back(Command::SetAside { peer });
        self.out.write_off(peer);
        let record = self.out.peers.get(peer);
        record.reassembly = Default::default();
        record.silence.was_heard = false;
        if record.packets.was_sent_to {
            self.tell_of_its_loss(peer);
        }

        self.fail_requests_to(peer)?;
        for _ in 0..self.out.peers.get(peer).greetings {
            self.handle_greeting(peer)?;
        }
        for outgoing in self.offers.write_off(&mut self.out, peer)? {
            self.end_offer(outgoing)?;
        }
        for incoming in self.landings.write_off(&mut self.out, peer)? {
            let pool = self.channels[incoming.channel].pool(incoming.is_request());
            pool.unseen -= usize::from(incoming.is_in_pool);
        }
        (0..self.channels.len()).try_for_each(|channel| self.write_off_flow(channel, peer))?;
        self.note_room();
        self.release_results();
        self.handle_nudge()
    }

    fn write_off_flow(&mut self, channel: ChannelIndex, peer: u32) -> Result<(), Fault> {
        let state = &mut self.channels[channel];
        state.requests.waiting.retain(|incoming| incoming.peer != peer);
        state.deliveries.waiting.retain(|incoming| incoming.peer != peer);
        let flow = self.out.peers.get(peer).flow(channel);
        state.lender.write_off(peer, std::mem::take(&mut flow.receive));
        for tag in std::mem::take(&mut flow.unacknowledged) {
            self.handle_acknowledgement(channel, peer, tag, false)?;
        }
        self.lend(channel);
        // A send that waits for room then fails.
        self.note_room_for(channel, peer);
        Ok(())
    }

    fn fail_requests_to(&mut self, peer: u32) -> Result<(), Fault> {
        let open = self.client.iter().filter(|asked| asked.peer == peer);
        for slot in open.map(|asked| slot(asked.id.0 as u32)).collect::<Vec<_>>() {
            let asked = self.client.close(slot);
            if !matches!(asked.answer, Answer::Anywhere | Answer::CopyInto(_)) {
                self.client.abandon(asked.asker());
            }
            if !asked.is_given_up() {
                self.report(asked.asker(), Err(Failure::PeerLost(self.address(peer))));
            }
            self.retire(asked.channel, peer, 0)?;
        }
        if self.client.abandoned + self.config.max_requests > MAX_TAG as usize / 4 + 1 {
            return Err(out_of_tags());
        }
        Ok(())
    }

    /// Gives a request to a lost peer its response at once.
    #[cold]
    pub(super) fn refuse_request_to_lost(
        &mut self,
        channel: ChannelIndex,
        peer: u32,
        tag: u64,
    ) -> Result<RequestId, Fault> {
        let id = self.client.open(peer, channel, tag, Answer::Anywhere, None);
        let asked = self.client.close(slot(id.0 as u32));
        self.report(asked.asker(), Err(Failure::PeerLost(self.address(peer))));
        Ok(id)
    }

    fn tell_of_its_loss(&mut self, peer: u32) {
        let rank = self.address(peer).rank;
        self.out.tell_lost(
            peer,
            &Control::Lost { rank, cause: self.losses.cause_of(peer).unwrap_or_default() },
        );
    }

    /// Answers the lost ports that have been heard from since the last tick.
    pub(super) fn remind_the_lost(&mut self) {
        for index in 0..self.losses.ranks().len() * self.config.ports as usize {
            let ports = self.config.ports as usize;
            let peer = (self.losses.ranks()[index / ports] as usize * ports + index % ports) as u32;
            if std::mem::take(&mut self.out.peers.get(peer).silence.was_heard) {
                self.tell_of_its_loss(peer);
            }
        }
    }

    /// Revokes on every survivor, until the next agreement.
    pub(crate) fn revoke(&mut self) -> Result<(), Error> {
        if self.losses.unsettled().is_none() {
            return Err(Error::Usage(
                "`revoke` follows a loss, and no rank has been lost since the last agreement"
                    .into(),
            ));
        }
        self.handle_revocation(self.agreement.next_number());
        Ok(())
    }

    pub(super) fn handle_revocation(&mut self, agreement: u64) {
        self.revocation.heard = self.revocation.heard.max(agreement);
        self.apply_revocation(false);
    }

    /// A revocation may overtake word of its loss, or the agreement before it. It waits for both.
    fn apply_revocation(&mut self, has_new_tree: bool) {
        let agreement = self.agreement.next_number();
        if self.revocation.heard != agreement || self.losses.unsettled().is_none() {
            return;
        }
        let is_news = std::mem::replace(&mut self.revocation.applied, agreement) != agreement;
        self.news.extend(is_news.then_some(News::Revoked));
        if is_news || has_new_tree {
            self.tree
                .neighbours()
                .for_each(|peer| self.out.tell(peer, &Control::Revoke { agreement }));
        }
    }

    /// Joins the next agreement, unless the port has. [`News::Agreed`] follows.
    pub(crate) fn join_agreement(&mut self, says_yes: bool) -> Result<(), Fault> {
        self.agreement.join(says_yes);
        self.advance_agreement()
    }

    pub(super) fn handle_vote(&mut self, peer: u32, bytes: &[u8]) -> Result<(), Fault> {
        let vote = postcard::from_bytes(bytes).map_err(|_| out_of_turn(peer))?;
        if let Some(decision) = self.agreement.handle_vote(&self.tree, peer, vote) {
            self.carry_out(decision)?;
        }
        self.advance_agreement()
    }

    fn advance_agreement(&mut self) -> Result<(), Fault> {
        let is_revoked = self.revocation.applied == self.agreement.next_number();
        let ended = self.channels.iter().map(|channel| (channel.name.id, channel.phase.ended));
        let propose = |is_unanimous| Proposal {
            is_unanimous,
            is_revoked,
            mailbox_generation: self.mailbox_generation,
            ended_phases: ended.filter(|&(_, ended)| ended > 0).collect(),
        };
        let decision = self.agreement.advance(&self.tree, self.losses.view(), propose);
        for (peer, vote) in self.agreement.outbox.drain(..) {
            let mut room = [0; CONTROL_BYTES - 16];
            let bytes =
                postcard::to_slice(&vote, &mut room).expect("the channels of a port are few");
            self.out.tell(peer, &Control::Vote { bytes });
        }
        decision.map_or(Ok(()), |decision| self.carry_out(decision))
    }

    fn carry_out(&mut self, Decision { losses, merged, .. }: Decision) -> Result<(), Fault> {
        let settles = losses > self.losses.epoch();
        self.news.push_back(News::Agreed(Agreed {
            is_unanimous: merged.is_unanimous,
            lifts_revocation: merged.is_revoked,
            mailbox_generation: settles.then_some(merged.mailbox_generation),
        }));
        if settles {
            self.begin_epoch(losses, &merged)?;
        }
        self.apply_revocation(false);
        Ok(())
    }

    fn begin_epoch(&mut self, epoch: u32, merged: &Proposal) -> Result<(), Fault> {
        let deferred = self.losses.settle(epoch);
        self.ended_phases.clear();
        for index in 0..self.channels.len() {
            let channel = &mut self.channels[index];
            channel.events.retain(|queued| {
                !matches!(queued.event, Event::Finished | Event::Unfinished { .. })
            });
            if channel.phase.resume(merged.ended_phases.get(&channel.name.id).copied().unwrap_or(0))
            {
                self.admit_early(index)?;
            }
        }
        self.announce_closing();
        for (peer, body) in deferred {
            self.obey(peer, Control::decode(&body).expect("it was read when it came"), &body)?;
        }
        Ok(())
    }
}
