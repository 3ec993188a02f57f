//! The loop inside `poll`: spin, then yield, then sleep.

use std::time::{Duration, Instant};

use super::Port;
use super::peer::cost;
use crate::backend::{Backend, Fault};
use crate::link::Arrival;
use crate::waker::{NUDGED, WOKEN};
use crate::wire::{Kind, Record};
use crate::{Error, Event, Payload};

/// A spinning port asks the fabric this many times before it looks at anything else.
const TRIES_A_POLL: u32 = 4;
/// A busy port reads the clock once in so many polls.
const POLLS_A_READING: u32 = 16;
/// Two ranks that spin on one core take a time slice a message, unless they yield.
const BEFORE_YIELDING: Duration = Duration::from_micros(5);
/// How long to spin while a payload is in flight, which some fabrics move only when polled.
const TRANSFER_SPIN: Duration = Duration::from_millis(1);
/// When no arrival ends a sleep, a port naps for an eighth of the time that it has been idle, within
/// these bounds.
const NAPS: [Duration; 2] = [Duration::from_micros(20), Duration::from_millis(4)];
/// A bound on every sleep, against a fabric's lost wake-up.
const LONGEST_SLEEP: Duration = Duration::from_millis(100);

pub(super) struct Pace {
    /// Whether an arrival ends a sleep.
    wakes: bool,
    spins: bool,
    polls: u32,
    jiffy: u64,
    /// When the clock was first read with no completion since.
    idle_since: Option<Instant>,
}

impl Pace {
    pub(super) fn new(wakes: bool, spins: bool) -> Self {
        Self { wakes, spins, polls: 0, jiffy: 0, idle_since: None }
    }
}

/// How far one call to `poll` has got with waiting.
struct Wait {
    timeout: Option<Duration>,
    start: Option<Instant>,
}

impl<B: Backend> Port<B> {
    /// The twin of `deliver_quickly`: most deliveries of a flood need only this.
    #[inline(always)]
    pub(super) fn poll_quickly(
        &mut self,
        timeout: Option<Duration>,
    ) -> Result<Option<Event>, Error> {
        let (ports, quarter) = (self.info.ports, self.peers.window / 4);
        let accept = |peer, len| {
            let state = self.peers.get(peer);
            let fits = state.credit_owed + cost(len) < quarter;
            state.credit_owed += if fits { cost(len) } else { 0 };
            fits
        };
        if self.link.is_reading()
            && self.failure.is_none()
            && self.events.is_empty()
            && !tracing::level_enabled!(tracing::Level::TRACE)
            && self.link.jiffy() == self.pace.jiffy
            && let Some((peer, tag, bytes)) = self.link.next_short(self.phase.odd, accept)
        {
            self.peers.get(peer).heard = true;
            self.closing.count_received(Kind::Delivery);
            self.counters.received.deliveries += 1;
            self.counters.received.bytes += bytes.len() as u64;
            return Ok(Some(Event::Delivery {
                from: super::address(peer, ports),
                tag,
                payload: Payload::short(bytes),
            }));
        }
        self.next_event(timeout)
    }

    /// Small messages become events right here. Building an event anywhere else and moving it up
    /// through the calls takes longer than the rest of the protocol together.
    #[inline(never)]
    pub(super) fn next_event(&mut self, timeout: Option<Duration>) -> Result<Option<Event>, Error> {
        self.usable()?;
        // Every call can afford the coarse clock, however long the program takes between them.
        let jiffy = self.link.jiffy();
        if std::mem::replace(&mut self.pace.jiffy, jiffy) != jiffy {
            self.keep_up().map_err(|fault| self.fail(fault))?;
        }
        let mut wait = Wait { timeout, start: None };
        loop {
            if !self.events.is_empty() {
                return Ok(self.events.pop_front());
            }
            let Some((peer, record, len)) = self.link.next_record() else {
                match self.advance(&mut wait) {
                    Ok(true) => continue,
                    Ok(false) => return Ok(None),
                    Err(fault) => return Err(self.fail(fault)),
                }
            };
            self.peers.hear(peer);
            self.trace("received", peer, record);
            self.closing.count_received(record.kind);
            let (from, tag) = (self.address(peer), record.tag);
            let is_whole = record.bulk == 0 && self.phase.admits(&record);
            match record.kind {
                _ if len > Payload::INLINE_BYTES => {}
                Kind::Delivery if is_whole => {
                    self.take_delivery(peer, &record, len).map_err(|fault| self.fail(fault))?;
                    let payload = Payload::short(self.link.record_bytes());
                    return Ok(Some(Event::Delivery { from, tag, payload }));
                }
                Kind::Request if is_whole => {
                    let responder = self.take_request(peer, &record, len);
                    let payload = Payload::short(self.link.record_bytes());
                    return Ok(Some(Event::Request { from, tag, payload, responder }));
                }
                Kind::Response if self.is_plain_answer(peer, &record) => {
                    let released = self.release(super::asking::slot(record.id) as usize, len);
                    let (id, tag) = released.map_err(|fault| self.fail(fault))?;
                    let result = Ok(Payload::short(self.link.record_bytes()));
                    return Ok(Some(Event::Response { from, id, tag, result }));
                }
                _ => {}
            }
            self.queue_record(peer, record).map_err(|fault| self.fail(fault))?;
        }
    }

    /// An arrival's event goes before those that it has caused, such as the end of its phase.
    fn queue(&mut self, event: Option<Event>) {
        event.into_iter().for_each(|event| self.events.push_front(event));
    }

    #[inline(never)]
    fn queue_record(&mut self, peer: u32, record: Record) -> Result<(), Fault> {
        let payload = self.link.record_payload()?;
        self.handle_record(peer, record, payload).map(|event| self.queue(event))
    }

    /// Goes on until there is an event or a packet in hand. Returns `false` if the time is up first,
    /// or the port is woken.
    #[inline(never)]
    fn advance(&mut self, Wait { timeout, start }: &mut Wait) -> Result<bool, Fault> {
        let (timeout, mut spinning) = (*timeout, self.pace.spins);
        let is_instant = timeout == Some(Duration::ZERO);
        loop {
            if !self.events.is_empty() {
                return Ok(true);
            }
            if self.phase.admitted > 0 {
                self.admit_early().map(|event| self.queue(event))?;
                continue;
            }
            if self.link.has_unread() {
                match self.link.next()? {
                    Some(Arrival::Packet) => return Ok(true),
                    Some(Arrival::Payload(channel, tag, buffer)) => {
                        self.handle_payload(channel, tag, buffer).map(|event| self.queue(event))?;
                    }
                    Some(Arrival::Delivered(peer)) => self.offer_ended(peer)?,
                    None => {}
                }
                continue;
            }
            if self.bell.take(NUDGED) {
                self.answer_abandoned()?;
                self.grant()?;
            }

            let hurried = is_instant || self.phase.next_wave.is_some();
            let busy = self.link.progress(if spinning && !hurried { TRIES_A_POLL } else { 1 })?;
            self.pace.polls = self.pace.polls.wrapping_add(1);
            let reading_due = self.pace.polls.is_multiple_of(POLLS_A_READING);
            if busy {
                (self.pace.idle_since, spinning) = (None, self.pace.spins);
                if !reading_due && self.link.next_if_packet()? {
                    return Ok(true);
                }
            } else if self.bell.take(WOKEN) {
                return Ok(false);
            }
            if !reading_due && (busy || spinning && !hurried) {
                continue;
            }

            let now = self.link.now();
            self.keep_time(now)?;
            let left =
                timeout.map(|timeout| timeout.saturating_sub(now - *start.get_or_insert(now)));
            if !busy && self.events.is_empty() {
                if left == Some(Duration::ZERO) {
                    return Ok(false);
                }
                spinning = self.idle(now, left)?;
            }
        }
    }

    fn admit_early(&mut self) -> Result<Option<Event>, Fault> {
        self.phase.admitted -= 1;
        let Some((peer, record, payload)) = self.phase.early.pop_front() else { return Ok(None) };
        self.handle_record(peer, record, payload)
    }

    /// Does what cannot wait for a slow program to read all that has arrived.
    #[inline(never)]
    fn keep_up(&mut self) -> Result<(), Fault> {
        self.keep_time(self.link.now())?;
        if self.link.has_unread() { self.link.push_sends() } else { Ok(()) }
    }

    /// Does what has fallen due.
    fn keep_time(&mut self, now: Instant) -> Result<(), Fault> {
        self.expire_requests(now)?;
        if self.phase.next_wave.is_some_and(|at| at <= now) {
            self.join_wave()?;
        }
        if self.watch.next_tick <= now {
            self.tick(now)?;
        }
        Ok(())
    }

    /// Passes some idle time, `left` at most. Returns whether it is still time to spin.
    fn idle(&mut self, now: Instant, left: Option<Duration>) -> Result<bool, Fault> {
        let idle = now - *self.pace.idle_since.get_or_insert(now);
        let moving = self.link.is_sending() || self.grants.is_receiving();
        if idle < BEFORE_YIELDING.min(self.config.spin) {
            return Ok(true);
        }
        if idle < self.config.spin || moving && idle < TRANSFER_SPIN && !self.config.spin.is_zero()
        {
            self.link.yield_now();
            return Ok(false);
        }
        let napping = !self.pace.wakes || moving || self.link.has_refused_work();
        let longest = if napping { (idle / 8).clamp(NAPS[0], NAPS[1]) } else { LONGEST_SLEEP };
        let timers = [self.asked.next_deadline, self.phase.next_wave, Some(self.watch.next_tick)];
        let timers = timers.into_iter().flatten().map(|at| at.saturating_duration_since(now));
        let sleep = timers.chain(left).fold(longest, Duration::min);
        self.bell.asleep(|| self.link.wait(sleep)).transpose()?;
        Ok(false)
    }
}
