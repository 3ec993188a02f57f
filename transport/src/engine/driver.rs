//! The one wait loop, which joins the protocol and the services to a fabric and a clock.
//!
//! Every call that waits ends up in [`Driver::advance`], and that runs every service before it asks the fabric for more.
//! So whatever the program waits for, everything else moves too.
//!
//! A poll reads one record at a time, and returns as soon as one is an event. So a slow program leaves packets in the
//! fabric, where the senders' windows bound them. Any other wait, and the port's own thread, instead *absorb* all that has
//! arrived: the program's messages are parked, and all else is handled however far behind the program is.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::clients::Clients;
use super::mailboxes::MailboxSet;
use super::pace::{Pace, Rest};
use super::remote::Remote;
use super::services::{Core, Services};
use super::site::Site;
use crate::link::{Arrival, Ended, Link};
use crate::protocol::{ChannelIndex, Protocol};
use crate::waker::{NUDGED, Notifier};
use crate::{Config, Error, Event, Payload};
use fabric_contract::{Capabilities, Completion, Fabric, Fault};

/// A spinning port asks the fabric this many times before it looks at anything else.
const TRIES_A_POLL: u32 = 4;
/// A spinning port reads the clock once in so many polls.
const POLLS_A_READING: u32 = 16;
/// Absorbing ends after so many polls that found something, even if peers keep sending.
pub(super) const MOST_ABSORBING_POLLS: usize = 4096;

/// How a call waits, and how far it has got.
pub(crate) struct Wait<'a> {
    pub(super) site: &'a Site<'a>,
    pub(super) timeout: Option<Duration>,
    /// The signals that end it.
    pub(crate) ends_on: u8,
    /// Whether it says that the program has nothing more to send.
    pub(crate) is_program_idle: bool,
    /// The mailboxes whose own call it is.
    pub(crate) attends: MailboxSet,
    start: Option<Instant>,
    pub(super) has_ticked: bool,
}

impl<'a> Wait<'a> {
    #[inline]
    pub(crate) fn new(site: &'a Site<'a>, timeout: Option<Duration>) -> Self {
        Self {
            site,
            timeout,
            ends_on: 0,
            is_program_idle: false,
            attends: 0,
            start: None,
            has_ticked: false,
        }
    }
}

pub(super) struct Driver<B: Fabric> {
    pub(super) protocol: Protocol,
    pub(super) services: Services,
    pub(super) link: Link<B>,
    pub(super) notifier: Arc<Notifier>,
    pub(super) remote: Remote,
    pub(super) clients: Option<Clients>,
    pub(super) pace: Pace,
    pub(super) polls: u32,
    pub(super) coarse_clock: u64,
    /// The blocking sends since the last blocking receive. It halves whenever that clock is seen to have moved.
    pub(super) recent_sends: u32,
    /// Why every call fails, and the peers that were told so.
    pub(super) failure: Option<Error>,
    pub(super) told: Vec<u32>,
    /// The bytes that have landed in the last slice that was lent to the fabric.
    pub(super) filled_bytes: Option<usize>,
}

impl<B: Fabric> Driver<B> {
    pub(super) fn new(backend: B, fabric: &Capabilities, config: &Config) -> Result<Self, Error> {
        if let Some(reason) = fabric.why_loss_is_fatal.filter(|_| config.outlives_ranks) {
            return Err(Config::cannot_outlive(reason));
        }
        let notifier = Notifier::new(backend.ring());
        let protocol = Protocol::new(fabric, config, notifier.clone(), backend.now())?;
        let mut driver = Self {
            services: Services::new(&protocol, fabric, notifier.clone())?,
            protocol,
            link: Link::new(backend, fabric, config)?,
            notifier,
            remote: Remote::new(fabric),
            clients: None,
            pace: Pace::on_fabric(fabric, config),
            polls: 0,
            coarse_clock: 0,
            recent_sends: 0,
            failure: None,
            told: Vec::new(),
            filled_bytes: None,
        };
        driver.transmit()?;
        Ok(driver)
    }

    #[inline]
    pub(super) fn parts(&mut self) -> Core<'_> {
        Core { protocol: &mut self.protocol, services: &mut self.services }
    }

    /// Runs every service. Returns whether any has done something.
    #[inline]
    pub(super) fn serve(&mut self) -> Result<bool, Fault> {
        if self.protocol.has_work_for_services() || self.services.is_restless() {
            self.serve_all()
        } else {
            Ok(false)
        }
    }

    #[inline(never)]
    pub(super) fn serve_all(&mut self) -> Result<bool, Fault> {
        let ended = self.services.operations.ended;
        let has_worked =
            self.serve_remote()? | self.services.serve(&mut self.protocol, &mut self.link)?;
        self.transmit()?;
        Ok(has_worked || self.services.operations.ended != ended)
    }

    /// The channel's next event, unless the wait ends first.
    ///
    /// A small message becomes its event right where that is returned. Building it anywhere else, and moving it up
    /// through the calls, would take longer than the rest of the protocol together.
    #[inline(always)]
    pub(super) fn next_event(
        &mut self,
        channel: ChannelIndex,
        wait: &mut Wait<'_>,
    ) -> Result<Option<Event>, Error> {
        macro_rules! or_fail {
            ($result:expr) => {
                match $result {
                    Ok(value) => value,
                    Err(fault) => return Err(self.fail_with_fault(fault)),
                }
            };
        }
        or_fail!(self.keep_up(Some(wait)));
        loop {
            if self.protocol.has_event(channel) {
                let event = or_fail!(self.protocol.poll_event(channel));
                or_fail!(self.transmit());
                return Ok(event);
            }
            if !self.link.has_record() {
                let is_patient = wait.timeout.is_none()
                    && !self.protocol.is_quiescing(channel)
                    && self.clients.is_none();
                let has_arrived = is_patient && self.is_idle() && or_fail!(self.try_first(wait));
                if has_arrived || or_fail!(self.advance(Some(channel), wait)) {
                    continue;
                }
                return Ok(None);
            }
            let Some((peer, envelope, body)) = self.link.next_message() else {
                or_fail!(self.take_other_record(Some(channel)));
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

    /// Waits until `is_done`, and parks the program's messages meanwhile. Returns `false` if the wait ends first.
    #[inline]
    pub(super) fn wait_until(
        &mut self,
        wait: &mut Wait<'_>,
        mut is_done: impl FnMut(&mut Self) -> bool,
    ) -> Result<bool, Fault> {
        self.services.mailboxes.attended = wait.attends;
        self.keep_up(Some(wait))?;
        let mut is_patient = wait.timeout.is_none() && self.clients.is_none();
        let has_come = loop {
            self.park_arrivals()?;
            if is_done(self) {
                break true;
            }
            if std::mem::take(&mut is_patient) && self.is_idle() && self.try_first(wait)? {
                continue;
            }
            if !self.advance(None, wait)? {
                break is_done(self);
            }
        };
        self.services.mailboxes.attended = 0;
        Ok(has_come)
    }

    /// Handles a record that is no whole message.
    #[inline(never)]
    pub(super) fn take_other_record(&mut self, polling: Option<ChannelIndex>) -> Result<(), Fault> {
        let (peer, head, body) = self.link.next_record()?;
        self.protocol.handle_record(peer, head, body, polling)?;
        self.transmit()
    }

    /// Handles one arrival. The packet in hand must have been read to its end.
    #[inline(always)]
    fn take_arrival(&mut self) -> Result<(), Fault> {
        match self.link.next_arrival()? {
            Some(Arrival::Packet(header)) => {
                let is_heeded = self.protocol.handle_header(header, !self.link.has_record());
                if !is_heeded {
                    self.link.skip_packet();
                }
            }
            Some(Arrival::End(completion)) => self.take_end(completion)?,
            Some(Arrival::Fault(fault)) => self.outlive(fault)?,
            None => {}
        }
        Ok(())
    }

    /// Goes on without the peer that the fabric has named, if the job may.
    #[cold]
    pub(super) fn outlive(&mut self, fault: Fault) -> Result<(), Fault> {
        self.protocol.outlive(fault)?;
        self.transmit()
    }

    #[inline(never)]
    fn take_end(&mut self, completion: Completion) -> Result<(), Fault> {
        let Some(ended) = self.link.complete(completion) else { return Ok(()) };
        match ended {
            Ended::PacketSent(packet) => self.protocol.handle_packet_sent(packet),
            Ended::TransferSent(transfer) => self.protocol.handle_transfer_sent(transfer)?,
            Ended::Landed(target, tag, buffer) => {
                self.protocol.handle_landed(target, tag, buffer)?
            }
            Ended::Filled(len) => self.filled_bytes = Some(len),
            Ended::FilledVector(into, len) => self.protocol.handle_filled(into, len)?,
            Ended::Accessed(ticket, local) => self.handle_accessed(ticket, local)?,
        }
        self.transmit()
    }

    /// Sends all that waits, and runs the services. Returns whether any has done something.
    #[inline(always)]
    fn work(&mut self) -> Result<bool, Fault> {
        let is_nudged = self.notifier.take(NUDGED);
        if is_nudged {
            self.protocol.handle_nudge()?;
            self.handle_drops()?;
        }
        if self.protocol.has_waiting_packets() {
            self.protocol.retry_packets();
        }
        self.transmit()?;
        Ok(self.serve()? || is_nudged)
    }

    /// Whether only the fabric, the clock or another thread can bring work.
    #[inline(always)]
    pub(super) fn is_idle(&self) -> bool {
        !self.protocol.has_output()
            && !self.protocol.has_waiting_packets()
            && !self.protocol.has_work_for_services()
            && !self.services.is_restless()
    }

    /// The start of [`advance`](Self::advance), for an idle port. Most waits end here, with a packet that is about to
    /// come. Returns whether it has handled an arrival.
    #[inline(always)]
    pub(super) fn try_first(&mut self, wait: &Wait<'_>) -> Result<bool, Fault> {
        if !self.link.has_arrivals() {
            let tries = self.pace.first_tries();
            let notifier = &*self.notifier;
            let is_signalled = || notifier.has(NUDGED | wait.ends_on);
            self.polls = self.polls.wrapping_add(1);
            if is_signalled() || !self.link.progress_unless(tries, is_signalled)? {
                return Ok(false);
            }
            self.pace.note_work();
        }
        self.take_arrival().map(|()| true)
    }

    /// Goes on until there is a record in hand, or an event for the channel. With no channel, anything that happens will
    /// do. Returns `false` if the wait ends first.
    #[inline(never)]
    pub(super) fn advance(
        &mut self,
        channel: Option<ChannelIndex>,
        wait: &mut Wait<'_>,
    ) -> Result<bool, Fault> {
        let has_event =
            |protocol: &Protocol| channel.is_some_and(|channel| protocol.has_event(channel));
        let idle_channel = channel.filter(|_| wait.is_program_idle);
        let mut is_spinning = self.pace.spins() && wait.timeout != Some(Duration::ZERO);
        loop {
            if self.link.has_arrivals() {
                self.take_arrival()?;
                if self.link.has_record() || channel.is_none() || has_event(&self.protocol) {
                    return Ok(true);
                }
                continue;
            }
            if let Some(channel) = idle_channel {
                self.protocol.handle_idle(channel)?;
            }
            let was_sending = channel.is_none() && self.protocol.is_sending();
            if self.work()? && channel.is_none() {
                return Ok(true);
            }
            if self.clients.is_some() {
                self.serve_clients(channel);
            }
            let has_more_to_poll = self.protocol.has_waiting_packets() || self.clients.is_some();
            let tries = if is_spinning && !has_more_to_poll { TRIES_A_POLL } else { 1 };
            let is_busy = self.link.progress(tries)?;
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
            } else if self.notifier.take(wait.ends_on) {
                return Ok(false);
            } else if is_spinning && !is_reading_due && self.protocol.next_timer().is_none() {
                continue;
            }

            let now = self.link.now();
            if self.keep_time(now, Some(wait))? && channel.is_none() || has_event(&self.protocol) {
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
            if let Some(channel) = idle_channel {
                self.protocol.handle_idle(channel)?;
            }
            if self.serve()? {
                if channel.is_none() {
                    return Ok(true);
                }
            } else if !self.protocol.has_output() && !has_event(&self.protocol) {
                is_spinning = self.rest(now, left, wait.ends_on, channel)?;
            }
        }
    }

    /// Passes some idle time, `left` at most. Returns whether it is still time to spin.
    fn rest(
        &mut self,
        now: Instant,
        left: Option<Duration>,
        ends_on: u8,
        polling: Option<ChannelIndex>,
    ) -> Result<bool, Fault> {
        let is_moving = self.protocol.is_moving() || self.link.has_refused_work();
        match self.pace.rest(now, is_moving) {
            Rest::Spin => return Ok(true),
            Rest::Yield => {
                self.link.yield_now();
                self.pace.note_yield(now, self.link.now());
            }
            Rest::Nap(nap) => self.link.sleep(nap.min(left.unwrap_or(nap))),
            Rest::Sleep(_) | Rest::SleepEndlessly
                if self
                    .clients
                    .as_mut()
                    .is_some_and(|clients| !clients.prepare_to_sleep(polling)) => {}
            Rest::Sleep(longest) => {
                let until_tick = self.protocol.next_tick().saturating_duration_since(now);
                self.sleep_until_rung(now, longest.min(until_tick), left, ends_on)?;
            }
            Rest::SleepEndlessly => self.sleep_until_rung(now, Duration::MAX, left, ends_on)?,
        }
        if is_moving {
            self.pace.note_rested(self.link.now());
        }
        Ok(false)
    }

    fn sleep_until_rung(
        &mut self,
        now: Instant,
        longest: Duration,
        left: Option<Duration>,
        ends_on: u8,
    ) -> Result<(), Fault> {
        let until_timer = self.protocol.next_timer().map(|at| at.saturating_duration_since(now));
        let sleep = until_timer.into_iter().chain(left).fold(longest, Duration::min);
        self.notifier.asleep(ends_on | NUDGED, || self.link.wait(sleep)).unwrap_or(Ok(()))
    }

    /// Handles the arrivals in hand, and parks their messages.
    pub(super) fn park_arrivals(&mut self) -> Result<(), Fault> {
        loop {
            if self.link.has_record() {
                if self.take_message()? {
                    continue;
                }
                let (peer, head, body) = self.link.next_record()?;
                self.protocol.handle_record(peer, head, body, None)?;
            } else if self.link.has_arrivals() {
                self.take_arrival()?;
            } else {
                self.transmit()?;
                return self.serve().map(drop);
            }
        }
    }

    /// Handles all that has arrived, and parks its messages. Returns whether anything had, or an answer to a client has moved.
    pub(super) fn absorb(&mut self) -> Result<bool, Fault> {
        for poll in 0..MOST_ABSORBING_POLLS {
            self.park_arrivals()?;
            self.work()?;
            let has_answered = self.answer_clients();
            // Open MPI may report what one poll has moved only to the next.
            if !self.link.progress(2)? {
                return Ok(poll > 0 || has_answered);
            }
        }
        self.park_arrivals().map(|()| true)
    }
}
