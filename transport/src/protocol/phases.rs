//! The calls that all ports make together: the ends of phases, and closing.
//!
//! A port learns that a phase has ended before its children do. Its program gets the event only once the result has left
//! for them, so that a program which then stops polling, to compute or to call MPI, leaves no child waiting.

use super::closing::PhaseEndings;
use super::ledger::{Balance, Book};
use super::rpc::{Answer, slot};
use super::termination::PhaseState;
use super::wire::{CONTROL_BYTES, Control, Envelope, Purpose, Refusal, Tally};
use super::{ChannelIndex, Protocol};
use crate::message::cut;
use crate::{Channel, Error, Event, Failure};
use fabric_contract::Fault;

/// A failing port tells this many peers at most, beside its neighbours.
const ABORT_CONTACTS: usize = 32;
pub(super) const ABORT_CAUSE_BYTES: usize = CONTROL_BYTES - 16;

/// Why a call of the program's has failed.
pub(crate) enum StepError {
    /// It breaks a rule, and harms nothing.
    Misuse(Error),
    Fault(Fault),
}

impl From<Error> for StepError {
    fn from(error: Error) -> Self {
        Self::Misuse(error)
    }
}

impl From<Fault> for StepError {
    fn from(fault: Fault) -> Self {
        Self::Fault(fault)
    }
}

impl Protocol {
    /// Opens the next phase.
    pub(crate) fn begin(&mut self, channel: ChannelIndex) -> Result<(), StepError> {
        if self.channels[channel].phase.begin()? {
            self.admit_early(channel)?;
        }
        Ok(())
    }

    /// Starts to end the phase.
    pub(crate) fn end_phase(
        &mut self,
        channel: ChannelIndex,
        may_go_on_sending: bool,
    ) -> Result<(), StepError> {
        self.check_settled()?;
        let ending = if may_go_on_sending { PhaseState::Quiescing } else { PhaseState::Finishing };
        self.channels[channel].phase.end(ending)?;
        self.check_not_stranded()?;
        Ok(self.join_wave(channel, false)?)
    }

    pub(crate) fn handle_access_started(&mut self) {
        self.accesses += 1;
    }

    /// A phase ends only once the port's accesses to remote memory have taken effect.
    pub(crate) fn handle_access_ended(&mut self) -> Result<(), Fault> {
        self.accesses -= 1;
        (0..self.channels.len()).try_for_each(|channel| self.join_wave(channel, false))
    }

    /// The accesses to remote memory that have not taken effect.
    #[inline]
    pub(crate) fn accesses(&self) -> usize {
        self.accesses
    }

    /// The program polls the channel, and has nothing to do.
    #[inline]
    pub(crate) fn handle_idle(&mut self, channel: ChannelIndex) -> Result<(), Fault> {
        let state = &self.channels[channel];
        if state.phase.state != PhaseState::Quiescing || state.has_backlog() || state.refusals > 0 {
            return Ok(());
        }
        self.join_wave(channel, true)
    }

    #[inline]
    pub(crate) fn is_quiescing(&self, channel: ChannelIndex) -> bool {
        self.channels[channel].phase.state == PhaseState::Quiescing
    }

    /// Joins the channel's next wave, if it is time to.
    #[inline]
    pub(super) fn join_wave(
        &mut self,
        channel: ChannelIndex,
        is_program_idle: bool,
    ) -> Result<(), Fault> {
        if self.accesses == 0
            && let Some(own) =
                self.channels[channel].phase.join(is_program_idle || self.closing.has_begun)
        {
            self.start_wave(channel, own);
        }
        Ok(())
    }

    #[inline(never)]
    fn start_wave(&mut self, channel: ChannelIndex, mut own: Tally) {
        self.counters.waves += 1;
        let messages = Balance { sent: own.sent, received: own.received };
        Balance { sent: own.sent, received: own.received } =
            self.out.ledger.among_survivors(Book::Phase(channel), messages);
        if channel == 0 && self.out.is_quiet {
            let Balance { sent, received } = self.out.ledger.for_closing();
            own = Tally { sent, received, quiescing: 0, closing: 1 };
        } else if channel == 0 && self.closing.has_begun {
            let has_work = self.out.peers.iter().any(|(_, peer)| peer.has_messages_under_way());
            own.closing = (!has_work).into();
        }
        let sum = self.channels[channel].waves.join(&self.tree, own);
        self.climb(channel, sum);
    }

    pub(super) fn handle_up(&mut self, channel: ChannelIndex, child: u32, sum: Tally) {
        let sum = self.channels[channel].waves.handle_up(&self.tree, child, sum);
        self.climb(channel, sum);
    }

    /// Passes the sum of this port's subtree on, if it is complete.
    fn climb(&mut self, channel: ChannelIndex, sum: Option<Tally>) {
        let Some(sum) = sum else { return };
        match self.tree.parent() {
            Some(parent) => self.out.tell(
                parent,
                &Control::Up {
                    epoch: self.losses.epoch(),
                    channel: self.channels[channel].name.id,
                    sum,
                },
            ),
            None => self.handle_down(channel, sum),
        }
    }

    pub(super) fn handle_down(&mut self, channel: ChannelIndex, sum: Tally) {
        let state = &mut self.channels[channel];
        if !state.waves.handle_down() {
            return;
        }
        for child in self.tree.children() {
            self.out.tell(
                child,
                &Control::Down { epoch: self.losses.epoch(), channel: state.name.id, sum },
            );
        }
        if state.phase.handle_wave(sum, self.now) {
            self.ended_phases.push(channel);
            self.out.is_quiet |= channel == 0 && sum.closing == u64::from(self.survivors());
            self.release_results();
        }
    }

    pub(super) fn release_results(&mut self) {
        if self.out.packets.unsent_results == 0 {
            self.ended_phases
                .drain(..)
                .for_each(|channel| self.channels[channel].queue(Event::Finished));
        }
    }

    fn calls(&self) -> impl Iterator<Item = PhaseEndings> {
        self.channels.iter().map(|channel| PhaseEndings {
            channel: channel.name.id.into(),

            // A closing port goes on ending the main channel's phases.
            endings: if channel.name.index == 0 { 0 } else { channel.phase.endings },
        })
    }

    /// Fails if this port waits in a call that a neighbour has closed without making.
    pub(super) fn check_not_stranded(&self) -> Result<(), Fault> {
        let Some(peer) = self.closing.stranded_by(self.calls()) else { return Ok(()) };
        let cause = format!(
            "it has closed, while {} waits for it at the end of a phase",
            self.address(self.me)
        );
        Err(Fault { peer: Some(peer), cause })
    }

    /// Every channel but those that the port serves to its end.
    fn channels_of_program(&self) -> Vec<ChannelIndex> {
        (0..self.channels.len()).filter(|&channel| self.is_turning_down(channel)).collect()
    }

    /// Ends this port's part in every request and offer, and tells its neighbours which calls it has made.
    pub(crate) fn begin_closing(&mut self) -> Result<(), Fault> {
        self.closing.has_begun = true;
        self.announce_closing();
        for index in self.channels_of_program() {
            self.note_queued_as_lost(index);
            let channel = &mut self.channels[index];
            let waiting: Vec<_> = channel
                .requests
                .waiting
                .drain(..)
                .chain(channel.deliveries.waiting.drain(..))
                .collect();
            waiting.into_iter().try_for_each(|incoming| self.decline(incoming))?;
        }
        let open = self.client.iter().filter(|asked| !asked.is_given_up());
        for id in open.map(|asked| asked.id).collect::<Vec<_>>() {
            let asked = self.client.in_slot(slot(id.0 as u32));
            asked.is_orphaned = true;
            if let Answer::Told { refusal: Some(Refusal::Unseen), .. } = asked.answer {
                let peer = asked.peer;
                self.note_unseen_request(peer);
            }
            self.give_up(id, Failure::Cancelled, self.now);
        }
        self.drop_events()?;
        self.server
            .tickets(|channel| self.is_turning_down(channel))
            .into_iter()
            .try_for_each(|ticket| self.refuse_ticket(ticket, Refusal::Unanswered))
    }

    pub(super) fn announce_closing(&mut self) {
        if !self.closing.has_begun || self.losses.unsettled().is_some() {
            return;
        }
        let calls: Vec<_> = self.calls().collect();
        let closing =
            Control::Closing { epoch: self.losses.epoch(), calls: bytemuck::cast_slice(&calls) };
        self.tree.neighbours().for_each(|neighbour| self.out.tell(neighbour, &closing));
        self.pass_on_closing();
    }

    /// Tells each neighbour, once, when every port on this side of it is closing.
    pub(super) fn pass_on_closing(&mut self) {
        for neighbour in self.tree.neighbours() {
            let closing = &mut self.closing;
            let mut others = self.tree.neighbours().filter(|&other| other != neighbour);
            let is_due =
                closing.has_begun && others.all(|other| closing.closed_sides.contains(&other));
            if is_due && !closing.told_sides.contains(&neighbour) {
                closing.told_sides.push(neighbour);
                self.out.tell(neighbour, &Control::AllClosing { epoch: self.losses.epoch() });
            }
        }
    }

    /// Whether the job has other ports, and they have all begun to close.
    pub(crate) fn is_left_alone(&self) -> bool {
        self.size > 1 && self.closing.closed_sides.len() == self.tree.neighbours().count()
    }

    /// Counts the deliveries that had their event before closing began. Later ones are counted as they are admitted.
    fn note_queued_as_lost(&mut self, channel: ChannelIndex) {
        let state = &self.channels[channel];
        for queued in state.events.iter().filter(|queued| queued.acknowledge_to.is_none()) {
            if let Event::Delivery { from, tag, .. } = queued.event
                && !from.is_client()
            {
                self.closing.note_loss(|| describe_unseen(Channel(state.name.id), from, tag));
            }
        }
    }

    /// A message has been admitted while the port closes.
    #[cold]
    pub(super) fn note_dropped(&mut self, channel: ChannelIndex, peer: u32, envelope: &Envelope) {
        let name = self.channel_at(channel);
        let is_sender_told = envelope.purpose != Purpose::Delivery { is_acknowledged: false }
            && name.mailbox().is_none();
        if self.is_turning_down(channel) && !is_sender_told {
            let from = self.address(peer);
            self.closing.note_loss(|| describe_unseen(name, from, envelope.tag));
        }
    }

    /// A request of this port's has been dropped unseen, and its program will never learn of that.
    pub(super) fn note_unseen_request(&mut self, peer: u32) {
        let to = self.address(peer);
        self.closing.note_loss(|| format!("its request to {to}, which that never saw"));
    }

    /// Counts something that a service has held for the program, and drops as the port closes.
    pub(crate) fn note_loss(&mut self, describe: impl FnOnce() -> String) {
        self.closing.note_loss(describe);
    }

    /// Fails if closing has dropped anything whose sender was not told so.
    pub(crate) fn check_nothing_lost(&self) -> Result<(), Error> {
        let Some(losses) = self.closing.losses() else { return Ok(()) };
        Err(Error::Lost(format!("{} has closed, and lost {losses}", self.address(self.me))))
    }

    fn drop_events(&mut self) -> Result<(), Fault> {
        for channel in self.channels_of_program() {
            if self.channels[channel].phase.state == PhaseState::Ended && !self.out.is_quiet {
                self.channels[channel].phase.begin().map_err(super::fault)?;
                self.admit_early(channel)?;
            }
            while let Some(event) = self.poll_event(channel)? {
                self.drop_event(event)?;
            }
        }
        Ok(())
    }

    fn drop_event(&mut self, event: Event) -> Result<(), Fault> {
        match event {
            Event::Request { mut responder, .. } => {
                responder.notifier = None;
                self.refuse_ticket(responder.ticket, Refusal::Unseen)?;
            }
            Event::Undelivered { to, .. } if self.losses.has(self.number_of(to)) => {}
            Event::Undelivered { to, tag } => {
                self.closing.note_loss(|| {
                    format!("its delivery with tag {tag} to {to}, which that never saw")
                });
            }
            Event::Response { from, result: Err(Failure::Unanswered), .. } => {
                self.closing
                    .note_loss(|| format!("its request to {from}, which that never answered"));
            }
            _ => {}
        }
        Ok(())
    }

    /// Drops every event, and takes closing as far as it can go. Returns whether every record of the job has arrived.
    pub(crate) fn continue_closing(&mut self) -> Result<bool, Fault> {
        self.drop_events()?;
        if self.losses.unsettled().is_some() {
            if self.out.is_quiet {
                return Ok(true);
            }
            return self.join_agreement(true).map(|()| false);
        }
        let phase = &mut self.channels[0].phase;
        match phase.state {
            PhaseState::Open => phase.end(PhaseState::Finishing).map_err(super::fault)?,
            PhaseState::Ended if self.closing.is_counting => return Ok(true),
            PhaseState::Ended if self.out.is_quiet => {
                self.closing.is_counting = true;
                phase.count_again(PhaseState::Finishing);
            }
            _ => return Ok(false),
        }
        self.join_wave(0, false).map(|()| false)
    }

    /// Whether `continue_closing` has more to do before anything else arrives.
    pub(crate) fn can_close_further(&self) -> bool {
        let is_waiting = match self.losses.unsettled() {
            Some(_) => self.agreement.is_joined(),
            None => self.channels[0].phase.is_ending(),
        };
        !is_waiting || self.has_any_event()
    }

    /// Whether the job is so small that a failing port tells all that it is in contact with.
    pub(crate) fn tells_every_peer(&self) -> bool {
        self.size as usize <= ABORT_CONTACTS
    }

    /// Whether all ports are closing, so that one which has its last result may hang up.
    pub(crate) fn is_quiet(&self) -> bool {
        self.out.is_quiet
    }

    /// Whether a peer has timed out or told of a failure, which no hang-up explains.
    pub(crate) fn is_doomed(&self) -> bool {
        self.closing.is_doomed
    }

    pub(crate) fn has_subtree_closed(&self) -> bool {
        self.closing.byes >= self.tree.children().count() || self.losses.unsettled().is_some()
    }

    pub(crate) fn say_bye(&mut self) {
        if self.losses.unsettled().is_some() {
            // Others may have missed the last waves, and must not wait for this port in an agreement.
            self.abort(Some(self.me), "it has closed");
        } else if let Some(parent) = self.tree.parent() {
            self.out.tell(parent, &Control::Bye);
        }
    }

    /// Makes `error` what the port fails with. Returns a fault that ends the call in hand.
    #[cold]
    pub(crate) fn doom(&mut self, error: Error) -> Fault {
        self.closing.is_doomed = true;
        self.verdict.get_or_insert(error).to_string().into()
    }

    /// The error that the port was [doomed](Self::doom) to.
    pub(crate) fn take_verdict(&mut self) -> Option<Error> {
        self.verdict.take()
    }

    /// Tells the neighbours which port is lost, or with `None` that the job is deadlocked. They fail in turn, and tell
    /// theirs. The first few contacts are told too, which in a small job is all of them. Returns who was told.
    pub(crate) fn abort(&mut self, lost: Option<u32>, cause: &str) -> Vec<u32> {
        let cause = cut(cause, ABORT_CAUSE_BYTES);
        let mut told: Vec<_> = self.tree.neighbours().chain(self.detector.node_mates()).collect();
        told.extend(self.out.peers.known.iter().take(ABORT_CONTACTS));
        told.sort_unstable();
        told.dedup();
        // A send to a dead peer can hang, but one that has closed too early is alive, and its neighbours wait for it.
        told.retain(|&peer| {
            peer != self.me && (Some(peer) != lost || self.closing.is_neighbour_closing(peer))
        });
        told.iter().for_each(|&peer| self.out.tell(peer, &Control::Abort { lost, cause }));
        told
    }

    pub(crate) fn is_sending_packets_to(&self, peer: u32) -> bool {
        self.out.peers.find(peer).is_some_and(|peer| peer.packets.is_busy())
    }
}

fn describe_unseen(channel: Channel, from: crate::Address, tag: u64) -> String {
    match channel {
        Channel::MAIN => format!("a delivery with tag {tag} from {from}, which it never took"),
        _ if channel.mailbox().is_some() => {
            format!("items from {from} for {channel}, which it never handled")
        }
        _ => format!("a delivery with tag {tag} from {from} on {channel}, which it never took"),
    }
}
