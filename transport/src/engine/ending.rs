//! The two ends of a port: closing with all the others, and failing.

use std::time::Duration;

use super::driver::{Driver, Wait};
use super::site::Site;
use crate::Error;
use crate::link::{Arrival, Ended};
use fabric_contract::{Fabric, Fault};

/// How long a port waits for the last records, which nothing can acknowledge.
const LINGER: Duration = Duration::from_secs(2);
const STEP: Duration = Duration::from_micros(200);
/// How long a failing port tries to get its last word out, and how long one that is hung up on waits for such a word.
const LAST_WORD: Duration = Duration::from_millis(200);

impl<B: Fabric> Driver<B> {
    /// Waits until anything happens, and handles what has come.
    fn step(&mut self, wait: &mut Wait<'_>) -> Result<(), Fault> {
        if !self.link.has_record() {
            self.advance(None, wait)?;
        }
        self.park_arrivals()
    }

    /// The same, for a moment at most.
    pub(super) fn step_briefly(&mut self) -> Result<(), Fault> {
        self.step(&mut Wait::new(&Site::served("close"), Some(STEP)))
    }

    /// Closes the endpoint once every port closes, and every record has arrived.
    pub(super) fn close(&mut self, site: &Site<'_>) -> Result<(), Fault> {
        let mut wait = Wait::new(site, None);
        self.clients = None;
        self.handle_drops()?;
        self.services.collectives.is_closing = true;
        self.services.mailboxes.flush_relays(&mut self.protocol, &self.services.matcher)?;
        self.wait_until(&mut wait, |driver| {
            driver.services.is_drained()
                && !driver.protocol.has_backlog()
                && driver.remote.is_drained(&driver.protocol)
        })?;
        self.remote.end();
        self.services.close(&mut self.protocol)?;
        self.protocol.begin_closing()?;
        // Once all are quiet, a peer that has the last result may hang up. That is no failure if the result comes here too.
        let mut first_fault = None;
        loop {
            let was_quiet = self.protocol.is_quiet();
            if was_quiet {
                self.link.note_closing();
            }
            let stepped = match self.protocol.continue_closing() {
                Ok(true) => break,
                // A port that is alone ends each wave at once, and must still poll for its own messages.
                Ok(false) if self.protocol.can_close_further() => self.absorb().map(drop),
                Ok(false) if first_fault.is_some() => self.step_briefly(),
                Ok(false) => self.step(&mut wait),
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
            if self.step_briefly().is_err() {
                self.link.yield_now();
            }
        }
        is_done(self)
    }

    /// A peer that hangs up may only be passing on another's failure. Word of that comes along the tree, so it is
    /// awaited for a moment. Returns the fault to report.
    fn await_cause(&mut self, fault: Fault) -> Fault {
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

    /// Sends the packets that wait, and drops all that arrives, for a port that has failed.
    pub(super) fn send_last_words(&mut self) {
        self.protocol.retry_packets();
        // A packet that fails is used up, so this ends.
        while self.transmit_packets().is_err() {}
        _ = self.link.progress(1);
        while self.link.has_record() || self.link.has_arrivals() {
            if self.link.has_record() {
                _ = self.link.next_record();
                continue;
            }
            match self.link.next_arrival() {
                Ok(Some(Arrival::Packet(header))) => {
                    _ = self.protocol.handle_header(header, !self.link.has_record())
                }
                Ok(Some(Arrival::End(completion))) => {
                    if let Some(Ended::PacketSent(packet)) = self.link.complete(completion) {
                        self.protocol.handle_packet_sent(packet);
                    }
                }
                _ => {}
            }
        }
    }

    /// Makes a fault final, unless it is a loss that the port has outlived.
    #[cold]
    pub(super) fn fail_with_fault(&mut self, fault: Fault) -> Error {
        if let Some(peer) = fault.peer.filter(|&peer| self.protocol.losses().has(peer)) {
            return self.protocol.loss_of(peer);
        }
        fault.peer.inspect(|&peer| self.link.note_lost(peer));
        if let Some(report) = self.link.deadlock() {
            return self
                .fail_with(Error::Deadlock(format!("{report}, and {}", self.protocol.explain())));
        }
        let fault = self.await_cause(fault);
        let error = self.protocol.take_verdict().unwrap_or(match fault {
            Fault { peer: Some(peer), cause } => {
                Error::peer_lost(self.protocol.address(peer), cause)
            }
            Fault { peer: None, cause } => Error::Fabric(cause),
        });
        self.fail_with(error)
    }

    /// Fails the port, unless it has failed, and tells other ports why. Returns what every call now fails with.
    #[cold]
    pub(super) fn fail_with(&mut self, error: Error) -> Error {
        if let Some(failure) = &self.failure {
            return failure.clone();
        }
        if self.protocol.outlived_in(&error).is_some() {
            return error;
        }
        tracing::debug!(%error, "the port has failed");
        let me = self.protocol.number_of(self.protocol.own_address());
        self.told = match &error {
            Error::PeerLost { peer, cause, .. } if !self.protocol.config().outlives_ranks => {
                self.protocol.abort(Some(self.protocol.number_of(*peer)), cause)
            }
            Error::Deadlock(report) => self.protocol.abort(None, report),
            own => self.protocol.abort(Some(me), &own.to_string()),
        };
        self.services.operations.turn_tasks_away(&error);
        // The back end is called last, since one that has panicked may do so again.
        self.failure = Some(error.clone());
        self.clients = None;
        self.link.note_failed();
        self.send_last_words();
        error
    }
}

impl<B: Fabric> Drop for Driver<B> {
    /// The port is past reporting errors, and a peer that hears nothing finds out by itself.
    fn drop(&mut self) {
        if self.link.is_closed() {
            return;
        }
        let how =
            if std::thread::panicking() { "it has panicked" } else { "it stopped without closing" };
        self.fail_with(Error::Aborted(how.into()));
        let start = self.link.now();
        loop {
            // A payload may be half in a peer's slice, which that peer cannot have back until the rest has come.
            let is_out = !self.told.iter().any(|&peer| self.protocol.is_sending_packets_to(peer))
                && !self.link.is_sending_payloads();
            // A send that is over may still lie in the provider's buffer.
            if self.told.is_empty()
                || self.link.now() - start >= if is_out { LAST_WORD / 10 } else { LAST_WORD }
            {
                return;
            }
            self.send_last_words();
            self.link.yield_now();
        }
    }
}
