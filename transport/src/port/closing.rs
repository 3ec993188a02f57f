//! Closing: no message may be in flight when an endpoint goes.
//!
//! Ports first end phases until all of them are closing. Then they fall quiet and count every
//! record, since a barrier alone flushes nothing. Last, each waits for its subtree to have the result.

use std::time::Duration;

use super::Port;
use super::phase::State;
use crate::backend::{Backend, Fault};
use crate::wire::{Kind, Record};
use crate::{Error, Failure};

/// How long a port waits for the last records, which nothing can acknowledge.
const LINGER: Duration = Duration::from_secs(2);
const STEP: Duration = Duration::from_micros(200);

#[derive(Default)]
pub(super) struct Closing {
    pub(super) begun: bool,
    /// The last phase ended with every port closing.
    pub(super) all_begun: bool,
    /// Records sent and received, but for those that do the counting.
    counts: [u64; 2],
    pub(super) byes: usize,
    /// A peer has timed out or told of a failure, which no hang-up explains.
    pub(super) is_doomed: bool,
}

impl Closing {
    #[inline(always)]
    fn is_counted(kind: Kind) -> u64 {
        (!matches!(kind, Kind::Up | Kind::Down | Kind::Bye | Kind::QuietPing | Kind::QuietPong))
            .into()
    }

    #[inline(always)]
    pub(super) fn count_sent(&mut self, kind: Kind) {
        self.counts[0] += Self::is_counted(kind);
    }

    #[inline(always)]
    pub(super) fn count_received(&mut self, kind: Kind) {
        self.counts[1] += Self::is_counted(kind);
    }

    /// Whether the port has stopped sending all that is counted.
    pub(super) fn is_quiet(&self) -> bool {
        self.all_begun
    }

    /// What the waves sum once the port is quiet.
    pub(super) fn last_counts(&self) -> Option<[u64; 2]> {
        self.is_quiet().then_some(self.counts)
    }
}

impl<B: Backend> Port<B> {
    /// Polls once, and drops the event.
    fn wait_for_event(&mut self, timeout: Option<Duration>) -> Result<(), Error> {
        let polled = self.next_event(timeout).map(drop);
        // Whether a failure is final is for the caller to say.
        if self.failure.take().is_some() {
            self.link.yield_now();
        }
        polled
    }

    pub(super) fn close_with_all(&mut self) -> Result<(), Error> {
        self.guarded(Self::let_go)?;
        self.count_down().inspect_err(|error| self.failure = Some(error.clone()))
    }

    /// Ends this port's part in every open request.
    fn let_go(&mut self) -> Result<(), Fault> {
        self.closing.begun = true;
        self.grant()?;
        self.asked.ids().into_iter().try_for_each(|id| self.give_up(id, Failure::Cancelled))?;
        for ticket in self.served.tickets() {
            self.answer(ticket, Err(Failure::Unanswered))?;
        }
        Ok(())
    }

    fn count_down(&mut self) -> Result<(), Error> {
        while !self.closing.all_begun {
            // Each is refused if the phase is already past that point.
            _ = self.phase.begin();
            _ = self.phase.finish();
            self.guarded(Self::settle)?;
            while self.phase.state != State::Ended {
                self.wait_for_event(Some(STEP.max(self.config.spin) * 100))?;
            }
        }

        // From here on, a peer that already has the result may hang up, and that is no failure
        // as long as the result comes here too.
        self.guarded(Self::start_counting)?;
        let mut first_fault = None;
        while self.phase.state != State::Ended {
            if let Err(fault) = self.wait_for_event(Some(STEP.max(self.config.spin) * 100)) {
                first_fault.get_or_insert((fault, self.link.now()));
            }
            if let Some((fault, _)) = first_fault
                .take_if(|(_, at)| self.closing.is_doomed || self.link.now() - *at > LINGER)
            {
                return Err(fault);
            }
        }
        let children = self.tree.children().count();
        self.linger(|port| port.closing.byes == children);
        if let Some(parent) = self.tree.parent() {
            _ = self.tell(parent, Record::new(Kind::Bye));
        }
        let flushed = self.linger(|port| !port.link.is_sending());
        self.link.close(flushed);
        Ok(())
    }

    /// Polls until `done`, for a while at most. Returns whether it came to that.
    fn linger(&mut self, done: impl Fn(&Self) -> bool) -> bool {
        let start = self.link.now();
        while !done(self) && self.link.now() - start < LINGER {
            _ = self.wait_for_event(Some(STEP));
        }
        done(self)
    }
}
