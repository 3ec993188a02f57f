//! What a port looks after at each tick: lost peers, deadlocks, stalls, and idle memory.

use std::time::Instant;

use super::Protocol;
use super::deadlock::{Counts, Waiting};
use super::ledger::Balance;
use super::liveness::Kernel;
use super::stall::{self, Reason};
use super::wire::{Activity, Control};
use crate::{Error, Event};
use fabric_contract::{Fault, ProcessState};

/// Memory that has been idle for this many ticks goes back to the system.
const TICKS_A_TRIM: u32 = 16;

/// Who is driving the port at a tick.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Caller {
    /// The port's own thread, or a call that does not wait.
    #[default]
    Background,
    /// The program, in a wait that a timeout or another of its threads can end.
    Polling,
    /// The program, in a call that only a peer can end.
    Blocked {
        activity: Activity,
        /// Whether it was in this very call at the last tick.
        is_same_call: bool,
    },
}

/// What only the layers above know of the program.
#[derive(Default)]
pub(crate) struct Program {
    pub(crate) caller: Caller,
    /// Whether it holds a `Waker`, through which another thread may yet act.
    pub(crate) has_waker: bool,
    pub(crate) waiting: Waiting,
    /// The peer whose matched message it waits for.
    pub(crate) awaited_peer: Option<u32>,
}

impl Protocol {
    /// All that has arrived must have been handled. Returns the report of a stall, once.
    pub(crate) fn handle_tick(
        &mut self,
        now: Instant,
        program: &Program,
        kernel: Kernel<'_>,
        unattributed_error: Option<String>,
    ) -> Result<Option<String>, Fault> {
        let elapsed = self.detector.begin_tick(now);
        if let Some(peer) = program.awaited_peer {
            self.out.peers.get(peer).silence.is_wanted = true;
        }
        self.remind_the_lost();
        if let Err(fault) = self.detector.tick(&mut self.out, elapsed, kernel) {
            self.outlive(fault).inspect_err(|_| self.closing.is_doomed = true)?;
        }
        // A back end that outlives its peers names the peer in every fault that matters.
        if let Some(cause) = unattributed_error.filter(|_| !self.config.outlives_ranks) {
            self.detector.handle_unattributed_error(&mut self.out, cause);
        }
        for (asker, suspect) in std::mem::take(&mut self.inquiries) {
            if kernel(self.address(suspect).rank) == ProcessState::Debugged {
                self.out.tell(asker, &Control::Vouch { suspect });
            }
        }
        self.tidy();

        let caller = program.caller;
        let traffic = [self.counters.sent, self.counters.received, self.collective_traffic];
        let stall_time = stall::stall_time(&self.config);
        let is_stalled = self.stall.tick(caller, traffic, elapsed, stall_time);

        self.moves += u64::from(!matches!(caller, Caller::Blocked { is_same_call: true, .. }));
        let Balance { sent, received } = self.out.ledger.of_progress();
        let counts = Counts { sent: sent - self.out.held_messages, received, moves: self.moves };
        if self.deadlock.tick(&self.tree, counts, elapsed) && !self.may_still_act(program) {
            self.report_as_stuck(program)?;
        }

        if !is_stalled {
            return Ok(None);
        }
        let report = self.stall.report(self.reasons_for_stall(program));
        Ok(report.map(|reasons| {
            let Waiting { call, place, .. } = program.waiting.clone();
            format!(
                "{} has been stalled for {stall_time:.1?} in {call}, at {place}: {reasons}",
                self.address(self.me)
            )
        }))
    }

    /// Whether a tick may soon report a stall.
    pub(crate) fn is_nearly_stalled(&self) -> bool {
        self.stall.still_for >= stall::stall_time(&self.config) / 2
    }

    /// Gives back the tags that peers are owed, and memory that is idle.
    fn tidy(&mut self) {
        self.untrimmed_ticks = (self.untrimmed_ticks + 1) % TICKS_A_TRIM;
        if self.untrimmed_ticks > 0 {
            return;
        }
        for index in 0..self.out.peers.known.len() {
            let peer = self.out.peers.known[index];
            if let Some(landed) = self.out.peers.get(peer).ahead.repayment() {
                self.out.tell(peer, &landed);
            }
        }
        self.staging.trim();
        self.landings.mapped_pools.trim();
        for channel in &mut self.channels {
            channel.requests.overflow.trim();
            channel.deliveries.overflow.trim();
        }
    }

    /// Whether something other than a record may yet end the program's call, or a peer's.
    fn may_still_act(&self, program: &Program) -> bool {
        // Records on their way need no mention here, since the survey counts them.
        let is_fabric_busy = self.offers.transfers.is_busy()
            || self.offers.has_ending_send(&self.out.peers)
            || !self.landings.is_empty()
            || self.native_accesses > 0;
        if is_fabric_busy
            || self.client.has_timer()
            || self.has_backlog_with_deadline()
            || self.out.is_quiet
        {
            return true;
        }
        let keeps_payloads = self.channels.iter().any(|channel| {
            channel.requests.is_kept(&self.landings) || channel.deliveries.is_kept(&self.landings)
        });
        !self.closing.has_begun
            && (program.has_waker || keeps_payloads || self.has_live_responder())
    }

    /// Whether the program holds a `Responder`, which another thread may yet use or drop.
    fn has_live_responder(&self) -> bool {
        let open =
            self.server.iter().filter(|served| !self.channel_at(served.channel).is_of_pattern());
        let of_program = self
            .channels
            .iter()
            .filter(|channel| !self.channel_at(channel.name.index).is_of_pattern());
        let queued = of_program
            .flat_map(|channel| &channel.events)
            .filter(|queued| matches!(queued.event, Event::Request { .. }));
        open.count() > queued.count()
    }

    fn report_as_stuck(&mut self, program: &Program) -> Result<(), Fault> {
        let mut waiting = program.waiting.clone();
        let reasons = stall::reasons(self).into_iter().filter(|reason| reason.is_notable);
        waiting.notes.extend(reasons.map(|reason| reason.text));
        match self.deadlock.report(&mut self.out, &self.tree, self.me, self.config.ports, waiting) {
            Some(report) => Err(self.doom(Error::Deadlock(report))),
            None => Ok(()),
        }
    }

    fn reasons_for_stall(&self, program: &Program) -> Vec<Reason> {
        let mut reasons = Vec::new();
        if let Some(peer) = program.awaited_peer {
            // A peer that waits in the same way says so itself, or is behind one that does.
            let own = stall::activity(self);
            let is_alike = own != Activity::Working && stall::activity_of(self, peer) == own;
            let text = format!("it waits for {}", self.address(peer));
            reasons.push(Reason { text, is_notable: !is_alike || self.me == 0 });
        }
        let notes = program.waiting.notes.clone();
        // A rank that polls may well hold a message for later.
        let is_notable = match program.awaited_peer {
            Some(_) => reasons.iter().any(|reason| reason.is_notable),
            None => program.caller != Caller::Polling,
        };
        reasons.extend(notes.into_iter().map(|text| Reason { text, is_notable }));
        reasons.extend(stall::reasons(self));
        reasons
    }

    /// What this port waits for, if anything.
    pub(crate) fn explain(&self) -> String {
        format!("at {}: {}", self.address(self.me), stall::describe(stall::reasons(self)))
    }
}
