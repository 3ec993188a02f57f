//! The calls that all ports make together: collectives, the ends of phases, and closing.
//!
//! A port learns a result before its children do. Its program gets the event only once the result has left for them, so
//! that a program which then stops polling, to compute or to call MPI, leaves no child waiting.

use super::closing::Calls;
use super::termination::{State, Tally};
use super::tree::Step;
use super::{ChannelIndex, Protocol};
use crate::backend::Fault;
use crate::wire::{Control, Refusal, TreeName};
use crate::{Collective, Error, Event, Failure, Values};

/// A failing port tells this many peers at most, beside its neighbours.
const ABORT_CONTACTS: usize = 32;
const ABORT_CAUSE_BYTES: usize = 1000;

impl Protocol {
    /// Opens the next phase. The outer error is the caller's.
    pub(crate) fn begin(&mut self, channel: ChannelIndex) -> Result<Result<(), Fault>, Error> {
        let is_new = self.channels[channel].phase.begin()?;
        Ok(if is_new { self.admit_early(channel) } else { Ok(()) })
    }

    /// Starts to end the phase. The outer error is the caller's.
    pub(crate) fn end_phase(
        &mut self,
        channel: ChannelIndex,
        may_go_on_sending: bool,
    ) -> Result<Result<(), Fault>, Error> {
        self.channels[channel].phase.end(if may_go_on_sending {
            State::Quiescing
        } else {
            State::Finishing
        })?;
        Ok(self.check_not_stranded().and_then(|()| self.join_wave(channel, false)))
    }

    /// Starts a collective. The outer error is the caller's.
    pub(crate) fn collect(
        &mut self,
        channel: ChannelIndex,
        collective: Collective,
        values: &[u64],
    ) -> Result<Result<(), Fault>, Error> {
        let tree = &mut self.channels[channel].collectives;
        if tree.is_busy() {
            return Err(Error::Usage("the last collective has not ended".into()));
        }
        let values = Values::new(if collective == Collective::Barrier { &[] } else { values });
        let values = values.ok_or_else(|| {
            Error::Usage(format!("a collective takes {} values at most", Values::MAX))
        })?;
        tree.start(collective, values, &mut self.steps);
        Ok(self.take_steps(channel, TreeName::Collectives).and_then(|()| self.check_not_stranded()))
    }

    /// The program polls the channel, and has nothing to do.
    #[inline(always)]
    pub(crate) fn handle_idle(&mut self, channel: ChannelIndex) -> Result<(), Fault> {
        let state = &self.channels[channel];
        if state.phase.state != State::Quiescing || state.has_backlog() || state.refusals > 0 {
            return Ok(());
        }
        self.join_wave(channel, true)
    }

    /// Joins the channel's next wave, if it is time to.
    #[inline(always)]
    pub(super) fn join_wave(
        &mut self,
        channel: ChannelIndex,
        is_program_idle: bool,
    ) -> Result<(), Fault> {
        match self.channels[channel].phase.join(is_program_idle || self.closing.has_begun) {
            Some(own) => self.start_wave(channel, own),
            None => Ok(()),
        }
    }

    #[inline(never)]
    fn start_wave(&mut self, channel: ChannelIndex, mut own: Tally) -> Result<(), Fault> {
        self.counters.waves += 1;
        if channel == 0 && self.out.is_quiet {
            own = Tally {
                sent: self.out.records,
                received: self.closing.records_received,
                quiescing: 0,
                closing: 1,
            };
        } else if channel == 0 && self.closing.has_begun {
            let has_work = self.out.peers.iter().any(|(_, peer)| peer.has_messages_under_way());
            own.closing = (!has_work).into();
        }
        self.channels[channel].waves.start(Collective::Sum, own.to_values(), &mut self.steps);
        self.take_steps(channel, TreeName::Waves)
    }

    /// Handles a child's report, with the child and the code of its collective, or else the parent's result.
    pub(super) fn handle_tree(
        &mut self,
        channel: ChannelIndex,
        name: TreeName,
        child: Option<(u32, u32)>,
        values: &[u8],
    ) -> Result<(), Fault> {
        let state = &mut self.channels[channel];
        let tree = if name == TreeName::Waves { &mut state.waves } else { &mut state.collectives };
        match child {
            Some((child, code)) => {
                tree.handle_up(child, code, Values::from_bytes(values), &mut self.steps)
            }
            None => tree.handle_down(Values::from_bytes(values), &mut self.steps),
        }
        self.take_steps(channel, name)
    }

    /// Does what a tree has asked for.
    fn take_steps(&mut self, index: ChannelIndex, tree: TreeName) -> Result<(), Fault> {
        let channel = self.channels[index].name.id;
        // The result comes last, and handling it may start the next collective.
        self.steps.reverse();
        while let Some(step) = self.steps.pop() {
            match step {
                Step::Up { parent, code, values } => {
                    self.out.tell(
                        parent,
                        &Control::Up { channel, tree, code, values: &values.to_bytes() },
                    );
                }
                Step::Down { child, values } => self
                    .out
                    .tell(child, &Control::Down { channel, tree, values: &values.to_bytes() }),
                Step::Done(values) if tree == TreeName::Waves => self.end_wave(index, &values)?,
                Step::Done(values) => self.results.push((index, Event::Collected(values))),
                Step::Mismatch(child) => {
                    return Err(format!(
                        "{} and {} called different collectives",
                        self.address(self.me),
                        self.address(child)
                    )
                    .into());
                }
            }
        }
        self.release_results();
        Ok(())
    }

    fn end_wave(&mut self, channel: ChannelIndex, values: &[u64]) -> Result<(), Fault> {
        let sums = Tally::from_values(values).ok_or_else(|| "a wave was cut".to_owned())?;
        if !self.channels[channel].phase.handle_wave(sums, self.now) {
            return Ok(());
        }
        self.results.push((channel, Event::Finished));
        if channel == 0 && sums.closing == u64::from(self.size) {
            self.out.is_quiet = true;
        }
        Ok(())
    }

    pub(super) fn release_results(&mut self) {
        if self.out.packets.unsent_results == 0 {
            self.results.drain(..).for_each(|(channel, event)| self.channels[channel].queue(event));
        }
    }

    fn calls(&self) -> impl Iterator<Item = Calls> {
        self.channels.iter().map(|channel| Calls {
            channel: channel.name.id.into(),
            collectives: channel.collectives.started,
            // A closing port goes on ending the main channel's phases.
            endings: if channel.name.index == 0 { 0 } else { channel.phase.endings },
        })
    }

    /// Fails if this port waits in a call that a neighbour has closed without making.
    pub(super) fn check_not_stranded(&self) -> Result<(), Fault> {
        let Some(peer) = self.closing.stranded_by(self.calls()) else { return Ok(()) };
        let cause = format!(
            "it has closed, while {} waits for it in a collective or at the end of a phase",
            self.address(self.me)
        );
        Err(Fault { peer: Some(peer), cause })
    }

    /// Every channel but the one that the port serves by itself.
    fn channels_of_program(&self) -> impl Iterator<Item = ChannelIndex> + use<> {
        let remote = self.remote_channel;
        (0..self.channels.len()).filter(move |&channel| remote != Some(channel))
    }

    /// Ends this port's part in every request and offer, and tells its neighbours which calls it has made.
    pub(crate) fn begin_closing(&mut self) -> Result<(), Fault> {
        self.closing.has_begun = true;
        let calls: Vec<_> = self.calls().collect();
        for &neighbour in self.detector.neighbours() {
            self.out.tell(neighbour, &Control::Closing { calls: bytemuck::cast_slice(&calls) });
        }
        for index in self.channels_of_program() {
            let channel = &mut self.channels[index];
            let waiting: Vec<_> = channel
                .requests
                .waiting
                .drain(..)
                .chain(channel.deliveries.waiting.drain(..))
                .collect();
            waiting.into_iter().try_for_each(|incoming| self.decline(incoming))?;
        }
        for id in self.client.iter().map(|asked| asked.id).collect::<Vec<_>>() {
            self.give_up(id, Failure::Cancelled, self.now);
        }
        self.server
            .tickets(|channel| self.is_turning_down(channel))
            .into_iter()
            .try_for_each(|ticket| self.refuse_ticket(ticket, Refusal::Unanswered))
    }

    /// Drops every event, and takes closing as far as it can go. Returns whether every record of the job has arrived.
    pub(crate) fn continue_closing(&mut self) -> Result<bool, Fault> {
        for channel in self.channels_of_program() {
            if self.channels[channel].phase.state == State::Ended && !self.out.is_quiet {
                self.begin(channel).unwrap_or(Ok(()))?;
            }
            while self.poll_event(channel)?.is_some() {}
        }
        let phase = &mut self.channels[0].phase;
        match phase.state {
            State::Open => self.end_phase(0, false).unwrap_or(Ok(()))?,
            State::Ended if self.closing.is_counting => return Ok(true),
            State::Ended if self.out.is_quiet => {
                self.closing.is_counting = true;
                phase.count_again(State::Finishing);
                self.join_wave(0, false)?;
            }
            _ => {}
        }
        Ok(false)
    }

    /// Whether `continue_closing` has more to do before anything else arrives.
    pub(crate) fn can_close_further(&self) -> bool {
        !self.channels[0].phase.is_ending() || self.has_any_event()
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
        self.closing.byes == self.channels[0].waves.children().count()
    }

    pub(crate) fn say_bye(&mut self) {
        if let Some(parent) = self.channels[0].waves.parent() {
            self.out.tell(parent, &Control::Bye);
        }
    }

    /// Tells the neighbours which port is lost. They fail in turn, and tell theirs. The first few contacts are told
    /// too, which in a small job is all of them. Returns who was told.
    pub(crate) fn abort(&mut self, lost: u32, cause: &str) -> Vec<u32> {
        let end =
            (0..=cause.len().min(ABORT_CAUSE_BYTES)).rfind(|&end| cause.is_char_boundary(end));
        let cause = &cause[..end.unwrap_or(0)];
        let mut told = self.detector.neighbours().to_vec();
        told.extend(self.out.peers.known.iter().take(ABORT_CONTACTS));
        told.sort_unstable();
        told.dedup();
        // A send to a dead peer can hang, but one that has closed too early is alive, and its neighbours wait for it.
        told.retain(|&peer| {
            peer != self.me && (peer != lost || self.closing.is_neighbour_closing(peer))
        });
        told.iter().for_each(|&peer| self.out.tell(peer, &Control::Abort { lost, cause }));
        told
    }

    pub(crate) fn is_sending_packets_to(&self, peer: u32) -> bool {
        self.out.peers.find(peer).is_some_and(|peer| peer.packets.is_busy())
    }
}
