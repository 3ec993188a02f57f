//! The two ends of a port: closing with all the others, and failing.

use std::time::Duration;

use super::driver::{Driver, Wait};
use crate::backend::{Backend, Fault};

/// How long a port waits for the last records, which nothing can acknowledge.
const LINGER: Duration = Duration::from_secs(2);
const STEP: Duration = Duration::from_micros(200);
/// How long a failing port tries to get its last word out, and how long one that is hung up on waits for such a word.
const LAST_WORD: Duration = Duration::from_millis(200);

impl<B: Backend> Driver<B> {
    /// Waits for an arrival, a timer or the end of all sends, and handles what has come.
    pub(super) fn step(&mut self, timeout: Option<Duration>) -> Result<(), Fault> {
        if !self.link.has_record() {
            self.advance(None, &mut Wait::internal(timeout))?;
        }
        self.park_arrivals()
    }

    /// Closes the endpoint once every port closes, and every record has arrived.
    pub(super) fn close(&mut self) -> Result<(), Fault> {
        self.end_remote()?;
        self.protocol.begin_closing()?;
        // Once all are quiet, a peer that has the last result may hang up. That is no failure if the result comes here too.
        let mut first_fault = None;
        loop {
            let was_quiet = self.protocol.is_quiet();
            let stepped = match self.protocol.continue_closing() {
                Ok(true) => break,
                // A port that is alone ends each wave at once, and must still poll for its own messages.
                Ok(false) if self.protocol.can_close_further() => self.absorb().map(drop),
                Ok(false) => self.step(first_fault.as_ref().map(|_| STEP)),
                Err(fault) => Err(fault),
            };
            if let Err(fault) = stepped {
                if !was_quiet || self.protocol.is_doomed() {
                    return Err(fault);
                }
                first_fault.get_or_insert((fault, self.link.now()));
                self.link.yield_now();
            }
            if let Some((fault, _)) = first_fault.take_if(|(_, at)| self.link.now() - *at > LINGER)
            {
                return Err(fault);
            }
        }
        self.linger(LINGER, |driver| driver.protocol.has_subtree_closed());
        self.protocol.say_bye();
        let is_flushed = self.linger(LINGER, |driver| !driver.protocol.is_moving());
        self.link.close(is_flushed);
        Ok(())
    }

    /// Polls until `is_done`, for `longest` at most, whatever fails. Returns whether it came to that.
    fn linger(&mut self, longest: Duration, is_done: impl Fn(&Self) -> bool) -> bool {
        let start = self.link.now();
        while !is_done(self) && self.link.now() - start < longest {
            if self.step(Some(STEP)).is_err() {
                self.link.yield_now();
            }
        }
        is_done(self)
    }

    /// A peer that hangs up may only be passing on another's failure. Word of that comes along the tree, so it is
    /// awaited for a moment. Returns the fault to report.
    pub(super) fn await_cause(&mut self, fault: Fault) -> Fault {
        if fault.peer.is_none() || self.protocol.is_doomed() || self.protocol.tells_every_peer() {
            return fault;
        }
        let start = self.link.now();
        while self.link.now() - start < LAST_WORD {
            match self.absorb() {
                Err(cause) if self.protocol.is_doomed() => return cause,
                _ => self.link.yield_now(),
            }
        }
        fault
    }

    /// Tells other ports that `lost` is lost. The port is past reporting errors, and one that hears nothing times out.
    pub(super) fn abort(&mut self, lost: u32, cause: &str) {
        let told = self.protocol.abort(lost, cause);
        let start = self.link.now();
        loop {
            let is_out = !told.iter().any(|&peer| self.protocol.is_sending_packets_to(peer));
            // A send that is over may still lie in the provider's buffer.
            if told.is_empty()
                || self.link.now() - start >= if is_out { LAST_WORD / 10 } else { LAST_WORD }
            {
                return;
            }
            self.send_last_words();
            self.link.yield_now();
        }
    }
}
