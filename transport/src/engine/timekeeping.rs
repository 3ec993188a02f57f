//! What the wait loop does by the clock: timers, and the tick.

use std::time::Instant;

use fabric_contract::{Fabric, Fault};

use super::driver::{Driver, Wait};
use super::site::{Subject, program_at};
use crate::protocol::Program;

impl<B: Fabric> Driver<B> {
    /// Does what cannot wait for a slow program to read all that has arrived. Every call can afford the coarse clock,
    /// however long the program takes between them.
    #[inline]
    pub(super) fn keep_up(&mut self, wait: Option<&mut Wait<'_>>) -> Result<(), Fault> {
        if self.link.coarse_clock() == self.coarse_clock { Ok(()) } else { self.catch_up(wait) }
    }

    #[inline(never)]
    fn catch_up(&mut self, wait: Option<&mut Wait<'_>>) -> Result<(), Fault> {
        self.coarse_clock = self.link.coarse_clock();
        self.recent_sends /= 2;
        self.clients.iter_mut().for_each(|clients| clients.service.sweep());
        // A call that does not wait may be the only kind that the program makes.
        if wait.is_none() || (self.protocol.is_moving() && self.is_behind()) {
            self.absorb()?;
        }
        self.keep_time(self.link.now(), wait).map(drop)
    }

    fn is_behind(&self) -> bool {
        self.link.has_record() || self.link.has_arrivals() || self.protocol.has_any_event()
    }

    /// Does what has fallen due. Returns whether that has handled arrivals or ended a timer.
    pub(super) fn keep_time(
        &mut self,
        now: Instant,
        wait: Option<&mut Wait<'_>>,
    ) -> Result<bool, Fault> {
        let is_timer_due = self.protocol.next_timer().is_some_and(|at| at <= now);
        self.protocol.handle_time(now)?;
        let is_tick_due = self.protocol.next_tick() <= now;
        if is_tick_due {
            self.tick(now, wait)?;
        }
        self.transmit().map(|()| is_timer_due || is_tick_due)
    }

    #[cold]
    fn tick(&mut self, now: Instant, wait: Option<&mut Wait<'_>>) -> Result<(), Fault> {
        self.absorb()?;
        let awaited = match wait.as_ref().map(|wait| wait.site.subject) {
            Some(Subject::Message(from, _)) => Some(from),
            _ => None,
        };
        self.protocol.expire_backlog(now);
        self.services.tick(&mut self.protocol, awaited)?;
        let program = wait.map_or_else(Program::default, |wait| {
            let is_same_call = std::mem::replace(&mut wait.has_ticked, true);
            program_at(
                wait.site,
                wait.timeout.is_none().then_some(is_same_call),
                &self.protocol,
                &self.services,
            )
        });
        let unattributed_error = self.link.unattributed_error();
        let kernel = &mut |rank| self.link.process_state(rank);
        let stall = self.protocol.handle_tick(now, &program, kernel, unattributed_error)?;
        if let Some(stall) = stall.filter(|_| self.protocol.config().report_stalls) {
            super::warn(&stall);
        }
        crate::buffer::trim_common_staging();
        self.link.sweep();
        self.clients.iter_mut().for_each(|clients| clients.service.sweep());
        Ok(())
    }
}
