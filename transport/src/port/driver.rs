//! The loop that joins the protocol to a fabric and a clock.
//!
//! A poll reads one record at a time, and returns as soon as one is an event. So a slow program leaves packets in the
//! fabric, where the senders' windows bound them. Every few milliseconds, and on the progress thread, the driver instead
//! *absorbs* all that has arrived: messages are parked, and the protocol's own records are answered in time however far
//! behind the program is.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::pace::{Pace, Rest};
use super::remote::Remote;
use crate::backend::{Backend, Capabilities, Completion, Fault};
use crate::link::{Arrival, Bulk, Ended, Link, Sending};
use crate::protocol::{Caller, ChannelIndex, Operation, Protocol};
use crate::waker::{NUDGED, Notifier, WOKEN};
use crate::{Config, Error, Event, Payload};

/// A spinning port asks the fabric this many times before it looks at anything else.
const TRIES_A_POLL: u32 = 4;
/// A spinning port reads the clock once in so many polls.
const POLLS_A_READING: u32 = 16;
/// Absorbing ends after so many polls that found something, even if peers keep sending.
const MOST_ABSORBING_POLLS: usize = 4096;

/// How far one call has got with waiting.
pub(super) struct Wait {
    timeout: Option<Duration>,
    start: Option<Instant>,
    /// Whether a `Waker` ends it.
    can_be_woken: bool,
    /// Whether it says that the program has nothing more to send.
    pub(super) is_program_idle: bool,
}

impl Wait {
    #[inline(always)]
    pub(super) fn of_poll(timeout: Option<Duration>) -> Self {
        Self { timeout, start: None, can_be_woken: true, is_program_idle: true }
    }

    /// A wait inside a call that is no poll.
    pub(super) fn internal(timeout: Option<Duration>) -> Self {
        Self { timeout, start: None, can_be_woken: false, is_program_idle: false }
    }

    fn caller(&self) -> Caller {
        if self.timeout.is_none() { Caller::Blocked } else { Caller::Polling }
    }
}

pub(super) struct Driver<B: Backend> {
    pub(super) protocol: Protocol,
    pub(super) link: Link<B>,
    pub(super) notifier: Arc<Notifier>,
    pub(super) remote: Remote,
    pub(super) pace: Pace,
    pub(super) polls: u32,
    pub(super) coarse_clock: u64,
    /// The start of a warning, if stalls are to be reported.
    stall_warning: Option<String>,
}

impl<B: Backend> Driver<B> {
    pub(super) fn new(backend: B, fabric: &Capabilities, config: &Config) -> Result<Self, Error> {
        let notifier = Notifier::new(backend.ring());
        let protocol = Protocol::new(fabric, config, notifier.clone(), backend.now())?;
        let me = protocol.address(fabric.rank * config.ports + fabric.port);
        let mut driver = Self {
            protocol,
            link: Link::new(backend, fabric, config)?,
            notifier,
            remote: Remote::new(fabric.remote.unless_forced()),
            pace: Pace::new(config.spin, fabric.wakes),
            polls: 0,
            coarse_clock: 0,
            stall_warning: config
                .report_stalls
                .then(|| format!("{me} has been stalled for {:.1?}", config.peer_timeout)),
        };
        driver.transmit()?;
        Ok(driver)
    }

    /// Hands the fabric what the protocol has for it.
    #[inline(always)]
    pub(super) fn transmit(&mut self) -> Result<(), Fault> {
        if self.protocol.has_output() { self.transmit_all() } else { Ok(()) }
    }

    /// Receives are posted before the packets that ask for their payloads, and payloads follow their announcements.
    #[inline(never)]
    fn transmit_all(&mut self) -> Result<(), Fault> {
        while let Some(operation) = self.protocol.poll_operation() {
            self.perform(operation)?;
        }
        if !self.link.has_unposted_wildcard() {
            self.transmit_packets()?;
        }
        while let Some(transfer) = self.protocol.poll_transfer() {
            self.link.start(Bulk::Send(transfer))?;
        }
        Ok(())
    }

    #[inline(always)]
    fn transmit_packets(&mut self) -> Result<(), Fault> {
        while let Some(packet) = self.protocol.poll_packet() {
            match self.link.send_packet(packet)? {
                Sending::Done(packet) => self.protocol.handle_packet_sent(packet),
                Sending::Refused(packet) => self.protocol.handle_packet_refused(packet),
                Sending::Pending => {}
            }
        }
        Ok(())
    }

    #[inline(never)]
    fn perform(&mut self, operation: Operation) -> Result<(), Fault> {
        match operation {
            Operation::Receive { peer, lane, tag, buffer, target } => {
                self.link.start(Bulk::Receive { peer, lane, tag, buffer, target })
            }
            Operation::Read { peer, from, len, buffer, target } => {
                self.link.start(Bulk::Read { peer, from, len, buffer, target })
            }
            Operation::Expose { key, payload } => {
                self.protocol.handle_exposed(key, self.link.expose(&payload)?);
                Ok(())
            }
        }
    }

    /// The channel's next event, unless the wait ends first. A fault goes through `fail`.
    ///
    /// A small message becomes its event right where that is returned. Building it anywhere else, and moving it up
    /// through the calls, would take longer than the rest of the protocol together.
    #[inline(always)]
    pub(super) fn next_event(
        &mut self,
        channel: ChannelIndex,
        mut wait: Wait,
        mut fail: impl FnMut(&mut Self, Fault) -> Error,
    ) -> Result<Option<Event>, Error> {
        macro_rules! or_fail {
            ($result:expr) => {
                match $result {
                    Ok(value) => value,
                    Err(fault) => return Err(fail(self, fault)),
                }
            };
        }
        // Every call can afford the coarse clock, however long the program takes between them.
        if self.link.coarse_clock() != self.coarse_clock {
            or_fail!(self.keep_up(wait.caller()));
        }
        loop {
            if self.protocol.has_event(channel) {
                let event = or_fail!(self.protocol.poll_event(channel));
                or_fail!(self.transmit());
                return Ok(event);
            }
            if !self.link.has_record() {
                if or_fail!(self.advance(Some(channel), &mut wait)) {
                    continue;
                }
                return Ok(None);
            }
            let Some((peer, envelope, body)) = self.link.next_message() else {
                or_fail!(self.take_other_record(channel));
                continue;
            };
            let Some(admitted) =
                or_fail!(self.protocol.handle_message(peer, envelope, body, Some(channel)))
            else {
                or_fail!(self.transmit());
                continue;
            };
            if body.len() <= Payload::INLINE_BYTES && !self.protocol.has_output() {
                return Ok(Some(admitted.with(Payload::short(body))));
            }
            let payload = or_fail!(self.protocol.copy_body(body));
            or_fail!(self.transmit());
            return Ok(Some(admitted.with(payload)));
        }
    }

    /// As `next_event`, while messages are parked.
    pub(super) fn next_event_past_messages(
        &mut self,
        channel: ChannelIndex,
        mut wait: Wait,
    ) -> Result<Option<Event>, Fault> {
        loop {
            self.park_arrivals()?;
            let event = self.protocol.poll_event_past_messages(channel);
            if event.is_some() || !self.advance(None, &mut wait)? {
                return Ok(event);
            }
        }
    }

    /// Handles a record that is no whole message.
    #[inline(never)]
    fn take_other_record(&mut self, polling: ChannelIndex) -> Result<(), Fault> {
        let (peer, head, body) = self.link.next_record()?;
        self.protocol.handle_record(peer, head, body, Some(polling))?;
        self.transmit()
    }

    /// Handles one arrival. The packet in hand must have been read to its end.
    #[inline(always)]
    fn take_arrival(&mut self) -> Result<(), Fault> {
        match self.link.next_arrival()? {
            Some(Arrival::Packet(header)) => {
                self.protocol.handle_header(header, !self.link.has_record())
            }
            Some(Arrival::End(completion)) => self.take_end(completion)?,
            None => {}
        }
        Ok(())
    }

    #[inline(never)]
    fn take_end(&mut self, completion: Completion) -> Result<(), Fault> {
        match self.link.complete(completion) {
            Ended::PacketSent(packet) => self.protocol.handle_packet_sent(packet),
            Ended::TransferSent(transfer) => self.protocol.handle_transfer_sent(transfer)?,
            Ended::Landed(target, tag, buffer) => {
                self.protocol.handle_landed(target, tag, buffer)?
            }
            Ended::Accessed(ticket, local) => self.handle_accessed(ticket, local)?,
        }
        self.transmit()
    }

    /// Sends all that waits, and asks the fabric for arrivals. Returns whether there are any.
    #[inline(always)]
    fn poll_fabric(&mut self, mut tries: u32) -> Result<bool, Fault> {
        if self.notifier.take(NUDGED) {
            self.protocol.handle_nudge()?;
            self.handle_drops()?;
        }
        self.serve_remote()?;
        if self.protocol.has_waiting_packets() {
            self.protocol.retry_packets();
            tries = 1;
        }
        self.transmit()?;
        self.link.progress(tries)
    }

    /// Goes on until there is a record in hand, or an event for the channel. With no channel, any arrival will do.
    /// Returns `false` if the wait ends first.
    #[inline(never)]
    pub(super) fn advance(
        &mut self,
        channel: Option<ChannelIndex>,
        wait: &mut Wait,
    ) -> Result<bool, Fault> {
        let has_event =
            |protocol: &Protocol| channel.is_some_and(|channel| protocol.has_event(channel));
        let mut is_spinning = self.pace.spins() && wait.timeout != Some(Duration::ZERO);
        loop {
            if self.link.has_arrivals() {
                self.take_arrival()?;
                if self.link.has_record() || channel.is_none() || has_event(&self.protocol) {
                    return Ok(true);
                }
                continue;
            }
            if let Some(channel) = channel.filter(|_| wait.is_program_idle) {
                self.protocol.handle_idle(channel)?;
            }
            let was_sending = channel.is_none() && self.protocol.is_sending();
            let is_busy = self.poll_fabric(if is_spinning { TRIES_A_POLL } else { 1 })?;
            self.polls = self.polls.wrapping_add(1);
            let is_reading_due = self.polls.is_multiple_of(POLLS_A_READING);
            if is_busy {
                self.pace.note_work();
                is_spinning = self.pace.spins() && wait.timeout != Some(Duration::ZERO);
                if !is_reading_due {
                    continue;
                }
            } else if has_event(&self.protocol) || (was_sending && !self.protocol.is_sending()) {
                return Ok(true);
            } else if wait.can_be_woken && self.notifier.take(WOKEN) {
                return Ok(false);
            } else if is_spinning && !is_reading_due && self.protocol.next_timer().is_none() {
                continue;
            }

            let now = self.link.now();
            if self.keep_time(now, wait.caller())? && channel.is_none() || has_event(&self.protocol)
            {
                return Ok(true);
            }
            if self.link.has_arrivals() {
                continue;
            }
            let waited = now - *wait.start.get_or_insert(now);
            let left = wait.timeout.map(|timeout| timeout.saturating_sub(waited));
            if left == Some(Duration::ZERO) {
                return Ok(false);
            }
            if let Some(channel) = channel.filter(|_| wait.is_program_idle) {
                self.protocol.handle_idle(channel)?;
            }
            if !self.protocol.has_output() && !has_event(&self.protocol) {
                is_spinning = self.rest(now, left, wait.can_be_woken)?;
            }
        }
    }

    /// Passes some idle time, `left` at most. Returns whether it is still time to spin.
    fn rest(
        &mut self,
        now: Instant,
        left: Option<Duration>,
        can_be_woken: bool,
    ) -> Result<bool, Fault> {
        let longest =
            match self.pace.rest(now, self.protocol.is_moving() || self.link.has_refused_work()) {
                Rest::Spin => return Ok(true),
                Rest::Yield => {
                    self.link.yield_now();
                    self.pace.note_yield(now, self.link.now());
                    return Ok(false);
                }
                Rest::Nap(nap) => {
                    self.link.sleep(nap.min(left.unwrap_or(nap)));
                    return Ok(false);
                }
                Rest::Sleep(longest) => longest,
            };
        let timer =
            self.protocol.next_timer().into_iter().fold(self.protocol.next_tick(), Instant::min);
        let sleep = longest.min(timer.saturating_duration_since(now)).min(left.unwrap_or(longest));
        // A wake is for the program's next poll, and must not keep this call from sleeping.
        let is_wake_pending = !can_be_woken && self.notifier.take(WOKEN);
        let slept = self.notifier.asleep(|| self.link.wait(sleep));
        if is_wake_pending {
            self.notifier.signal(WOKEN);
        }
        slept.transpose().map(|_| false)
    }

    /// Handles the arrivals in hand, and parks their messages.
    pub(super) fn park_arrivals(&mut self) -> Result<(), Fault> {
        loop {
            if self.link.has_record() {
                let (peer, head, body) = self.link.next_record()?;
                self.protocol.handle_record(peer, head, body, None)?;
            } else if self.link.has_arrivals() {
                self.take_arrival()?;
            } else {
                self.serve_remote()?;
                return self.transmit();
            }
        }
    }

    /// Handles all that has arrived, and parks its messages. Returns whether anything had.
    pub(super) fn absorb(&mut self) -> Result<bool, Fault> {
        for poll in 0..MOST_ABSORBING_POLLS {
            self.park_arrivals()?;
            // Open MPI may report what one poll has moved only to the next.
            if !self.poll_fabric(2)? {
                return Ok(poll > 0);
            }
        }
        self.park_arrivals().map(|()| true)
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
                    self.protocol.handle_header(header, !self.link.has_record())
                }
                Ok(Some(Arrival::End(completion))) => {
                    if let Ended::PacketSent(packet) = self.link.complete(completion) {
                        self.protocol.handle_packet_sent(packet);
                    }
                }
                _ => {}
            }
        }
    }

    /// Does what cannot wait for a slow program to read all that has arrived.
    #[inline(never)]
    pub(super) fn keep_up(&mut self, caller: Caller) -> Result<(), Fault> {
        self.coarse_clock = self.link.coarse_clock();
        if self.protocol.is_moving() && self.is_behind() {
            self.absorb()?;
        }
        self.keep_time(self.link.now(), caller).map(drop)
    }

    fn is_behind(&self) -> bool {
        self.link.has_record() || self.link.has_arrivals() || self.protocol.has_any_event()
    }

    /// Does what has fallen due. Returns whether that has handled arrivals or ended a timer.
    pub(super) fn keep_time(&mut self, now: Instant, caller: Caller) -> Result<bool, Fault> {
        let is_timer_due = self.protocol.next_timer().is_some_and(|at| at <= now);
        self.protocol.handle_time(now)?;
        let is_tick_due = self.protocol.next_tick() <= now;
        if is_tick_due {
            self.tick(now, caller)?;
        }
        self.transmit().map(|()| is_timer_due || is_tick_due)
    }

    #[cold]
    fn tick(&mut self, now: Instant, caller: Caller) -> Result<(), Fault> {
        self.absorb()?;
        let stall = self.protocol.handle_tick(now, caller, self.link.unattributed_error())?;
        if let (Some(warning), Some(reasons)) = (&self.stall_warning, stall) {
            super::warn(&format!("{warning}: {reasons}"));
        }
        self.link.sweep();
        Ok(())
    }
}
