//! The driver's part in sending and receiving matched messages.
//!
//! A message that travels in packets, and has nothing before it, is written *directly* into those. A blocking receive
//! mostly waits for the very next message of its sender, and then reads it *in place*, from the fabric's buffer. So such a
//! message passes no queue at either end. Any other goes through the matcher.
//!
//! A long message is *fetched* straight into the receive's slice, where the fabric can do that. The slice is then lent, as a sender's
//! may be, and the call cannot return until it is back. If the port fails meanwhile, the back end is asked to give it back. If it cannot,
//! as when the sender has died halfway through, the process prints the port's error and exits with status 1.

use std::io::Write;
use std::time::Duration;

use fabric_contract::{Fabric, Fault};

use super::driver::{Driver, Wait};
use super::matcher::{Foretold, Outgoing, Selector};
use super::operations::OperationId;
use super::services::Services;
use super::site::Site;
use crate::Error;
use crate::buffer::{LentData, is_slow_to_fill_from_buffer, lend};
use crate::link::PayloadOperation;

use crate::protocol::wire::{Envelope, Head};
use crate::schedule::{Directly, Pieces};

/// How long a port that has failed waits for a payload that has begun to land in the program's slice.
const LANDING_PATIENCE: Duration = Duration::from_secs(2);
/// How long a blocking send polls for room at its receiver. That outlasts the longest nap of one that waits.
const SENDING_PATIENCE: Duration = Duration::from_millis(5);
/// Beyond so many recent sends it does not. Messages that wait share packets, which makes a stream four times as fast.
const STREAM_SENDS: u32 = 2048;

/// Gets a message or a chunk where it has arrived, and the length of the whole message. Returns whether it has had that.
pub(super) type Take<'a> = &'a mut dyn FnMut(&[u8], usize) -> bool;

/// When the sender wants to know that its message has left.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Departure {
    Always,
    /// Only if its receiver is too far behind for it to be buffered.
    UnlessBuffered,
}

impl<B: Fabric> Driver<B> {
    /// A fault fails the port, which the next call reports.
    #[inline(always)]
    pub(super) fn send_directly(
        &mut self,
        to: &Selector,
        item_type: u32,
        pieces: &Pieces<'_>,
    ) -> Directly {
        if self.failure.is_some()
            || !self.services.matcher.send_directly(
                &mut self.protocol,
                *to,
                item_type,
                pieces,
                &mut self.link,
            )
        {
            return Directly::Declined;
        }
        if let Err(fault) = self.transmit_directly() {
            self.fail_with_fault(fault);
            return Directly::Declined;
        }
        let is_leaving =
            self.protocol.is_sending_packets() && self.protocol.is_sending_packets_to(to.peer);
        if is_leaving { Directly::Leaving } else { Directly::Left }
    }

    /// Waits until the packets for this peer need no more polling. It leaves a record that arrives meanwhile if it can.
    pub(super) fn await_packets(&mut self, peer: u32, wait: &mut Wait<'_>) -> Result<(), Fault> {
        while self.protocol.is_sending_packets_to(peer) {
            if self.link.has_record() || !self.is_idle() || !self.try_first(wait)? {
                return self
                    .wait_until(wait, |driver| !driver.protocol.is_sending_packets_to(peer))
                    .map(drop);
            }
        }
        Ok(())
    }

    /// Ends a blocking send that need not wait. `leaving_for` is its peer, unless its message has left.
    #[inline(always)]
    pub(super) fn end_send(
        &mut self,
        leaving_for: Option<u32>,
        site: &Site<'_>,
    ) -> Result<(), Fault> {
        self.recent_sends = self.recent_sends.saturating_add(1);
        self.keep_up(None)?;
        match leaving_for {
            Some(peer)
                if self.recent_sends <= STREAM_SENDS && self.protocol.needs_polling_for(peer) =>
            {
                self.see_off(peer, site)
            }
            _ => Ok(()),
        }
    }

    /// Polls for a moment until the messages for this peer have room, since the program may compute next. A receiver that
    /// makes no room is waited for only once.
    #[inline(never)]
    fn see_off(&mut self, peer: u32, site: &Site<'_>) -> Result<(), Fault> {
        self.absorb()?;
        if !*self.protocol.is_stuck_at(peer) {
            let mut wait = Wait::new(site, Some(SENDING_PATIENCE));
            let has_left =
                self.wait_until(&mut wait, |driver| !driver.protocol.needs_polling_for(peer))?;
            *self.protocol.is_stuck_at(peer) = !has_left;
        }
        Ok(())
    }

    /// Returns the operation to wait for, if there is one.
    pub(super) fn send_matched(
        &mut self,
        to: Selector,
        item_type: u32,
        data: Outgoing<'_>,
        departure: Departure,
    ) -> Result<Option<OperationId>, Fault> {
        let sent = self.services.matcher.send(
            &mut self.protocol,
            &mut self.services.operations,
            to,
            item_type,
            data,
        )?;
        self.transmit()?;
        let mut operation = None;
        if departure == Departure::Always || !sent.is_buffered {
            operation = self.services.matcher.departure(
                &mut self.protocol,
                &mut self.services.operations,
                sent,
            );
        }
        if sent.needs_polling() {
            self.absorb()?;
        }
        Ok(operation)
    }

    /// Waits for the next message or chunk that fits, and returns whether `take` has had it in place. If not, the wait has
    /// ended, or else the matcher has that message or will get it.
    #[inline(always)]
    pub(super) fn receive_in_place(
        &mut self,
        from: Selector,
        item_type: u32,
        wait: &mut Wait<'_>,
        take: Take<'_>,
    ) -> Result<bool, Fault> {
        self.recent_sends = 0;
        self.keep_up(Some(wait))?;
        loop {
            let is_idle = self.is_idle();
            if !is_idle {
                self.serve_all()?;
            }
            let Some(wanted) = self.services.matcher.foretell(&self.protocol, from, item_type)
            else {
                return Ok(false);
            };
            if !self.link.has_record() {
                if !is_idle || !self.try_first(wait)? {
                    // A tick may give the matcher the message, and read on.
                    if self.advance(None, wait)? {
                        continue;
                    }
                    return Ok(false);
                }
                if !self.link.has_record() {
                    continue;
                }
            }
            let Some((peer, envelope, body)) = self.link.next_message() else {
                if self.take_fragment_in_place(from, wanted, take)? {
                    return Ok(true);
                }
                continue;
            };
            if peer == from.peer && wanted.offer(&envelope, body, take) {
                let len = body.len();
                return self.count_taken_in_place(from, &envelope, len).map(|()| true);
            }
            self.protocol.park_message(peer, envelope, body)?;
            self.transmit()?;
        }
    }

    /// Handles the next record, if that is a whole message. It goes straight into the vector of a started receive that waits
    /// for it, and is otherwise parked.
    #[inline(never)]
    pub(super) fn take_message(&mut self) -> Result<bool, Fault> {
        let Some((peer, envelope, body)) = self.link.next_message() else { return Ok(false) };
        let Services { matcher, operations, .. } = &mut self.services;
        if self.protocol.losses().has(peer) {
            return Ok(true);
        }
        if !matcher.fill_in_place(&mut self.protocol, operations, peer, &envelope, body) {
            self.protocol.park_message(peer, envelope, body)?;
        }
        Ok(true)
    }

    /// Handles a record that is no whole message. Returns whether it completes the wanted one, and `take` has had that.
    #[inline(never)]
    fn take_fragment_in_place(
        &mut self,
        from: Selector,
        wanted: Foretold,
        take: Take<'_>,
    ) -> Result<bool, Fault> {
        let (peer, head, body) = self.link.next_record()?;
        let Head::Fragment(envelope, fragment) = head else {
            self.protocol.handle_record(peer, head, body, None)?;
            return self.transmit().map(|()| false);
        };
        let Some(payload) = self.protocol.reassemble(peer, &envelope, fragment, body)? else {
            return Ok(false);
        };
        if peer == from.peer && wanted.offer(&envelope, &payload, take) {
            return self.count_taken_in_place(from, &envelope, payload.len()).map(|()| true);
        }
        self.protocol.handle_reassembled(peer, envelope, payload, None)?;
        self.transmit().map(|()| false)
    }

    #[inline(always)]
    fn count_taken_in_place(
        &mut self,
        from: Selector,
        envelope: &Envelope,
        len: usize,
    ) -> Result<(), Fault> {
        self.services.matcher.count_taken_in_place(&mut self.protocol, from, envelope, len);
        self.transmit()
    }

    /// Fills `room` with the next message that fits, if that has its length and has only been announced. Returns whether
    /// it has. If not, the message stays.
    pub(super) fn fetch(
        &mut self,
        from: Selector,
        room: &mut [u8],
        wait: &mut Wait<'_>,
    ) -> Result<bool, Error> {
        // The kernel's slow copy takes longer than two quick ones. A slice that is lent may lie anywhere, and a simulation
        // must not depend on addresses.
        let is_from_buffer = room.len() < self.services.matcher.lending().both_ways_bytes;
        if !B::IS_SIMULATED && is_from_buffer && is_slow_to_fill_from_buffer(room) {
            return Ok(false);
        }
        let claimed = self.services.matcher.claim_announced(&mut self.protocol, from, room.len());
        let Some(offer) = claimed.map_err(|fault| self.fail_with_fault(fault))? else {
            return Ok(false);
        };
        let fetch = self.protocol.fetch(offer);
        lend(room, |loan| {
            let filled = self
                .link
                .start(PayloadOperation::Fill(fetch, loan))
                .and_then(|()| self.wait_until(wait, |driver| driver.filled_bytes.is_some()));
            filled.map_err(|fault| self.fault_while_lending(fault))
        })?;
        let len = self.filled_bytes.take().unwrap_or(0);
        let fetched = self.protocol.handle_fetched(fetch, &room[..len]);
        self.settle(fetched).map(|_| true)
    }

    /// Sends the [invited](super::matcher) rest of a message from where it lies, unless something holds it up. The loan is back
    /// once the operation has ended, or after [`fail_while_lending`](Self::fail_while_lending).
    pub(super) fn send_lent(
        &mut self,
        to: Selector,
        item_type: u32,
        rest: &[u8],
        loan: LentData,
    ) -> Option<OperationId> {
        let Services { matcher, operations, .. } = &mut self.services;
        let departure = matcher.send_lent(&mut self.protocol, operations, to, item_type, rest)?;
        self.link.keep_loan(loan);
        Some(departure)
    }

    /// As [`fail_while_lending`](Self::fail_while_lending), for a fault of the fabric's.
    #[cold]
    pub(super) fn fault_while_lending(&mut self, fault: Fault) -> Error {
        let error = self.fail_with_fault(fault);
        self.fail_while_lending(error)
    }

    /// Fails the port, and returns only once the program's slices are back.
    #[cold]
    pub(super) fn fail_while_lending(&mut self, error: Error) -> Error {
        let error = self.fail_with(error);
        if self.link.take_back_loans(LANDING_PATIENCE) {
            return error;
        }
        let own = self.protocol.own_address();
        let report = format!(
            "error: {error}\n{own} exits, since the fabric may still use a slice of the program's\n"
        );
        _ = std::io::stderr().write_all(report.as_bytes());
        self.link.exit_process()
    }
}
