//! Messages that keep their order, and wait for a receive that names their sender and tag.
//!
//! Collectives and ordered messages share one channel, so a wait for either moves both. Between two members each has a
//! *stream* of its own, whose messages are numbered, since the port keeps no order. Whatever arrives is taken off the
//! channel at once, because the message that is wanted may lie behind it. Two kinds of empty request go with them:
//!
//! - A *marker* bounds that backlog. One follows each megabyte, and the sender waits for its answer before it sends the
//!   next. The receiver answers once its backlog is small, or when it needs a message that it does not have.
//! - A *probe* goes to a sender that has kept its receiver waiting. It is never answered, so it makes the port watch that
//!   peer and name it in a stall, and it fails if the peer closes.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::fail_job;
use crate::{
    Address, Channel, Delivery, Error, Event, Payload, Request, RequestId, Responder, SendError,
    Transport,
};

const MARKER_EVERY_BYTES: usize = 1 << 20;
/// A receiver with no more backlog than this answers a marker.
pub(super) const SMALL_BACKLOG_BYTES: usize = MARKER_EVERY_BYTES / 2;
/// What a message counts for beyond its payload.
const OVERHEAD_BYTES: usize = 128;
const PROBE_AFTER: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Class {
    Ordered,
    Collective,
}

/// Names a stream at one of its ends.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Link {
    pub(super) peer: usize,
    pub(super) class: Class,
}

/// A message's number in its stream wraps at this.
const NUMBERS: u64 = 1 << 31;

/// The port's tag holds the class, a number, and the program's tag. A marker's number is 0, and a probe's is its count.
#[inline(always)]
fn pack(class: Class, number: u64, tag: u32) -> u64 {
    (class as u64) << 63 | (number % NUMBERS) << 32 | u64::from(tag)
}

#[inline(always)]
fn class_of(packed: u64) -> Class {
    if packed >> 63 == 0 { Class::Ordered } else { Class::Collective }
}

#[inline(always)]
fn number_of(packed: u64) -> u64 {
    (packed >> 32) % NUMBERS
}

/// Where the message of a receive that does not wait is put.
pub(super) type Inbox = Arc<OnceLock<Payload>>;

/// Both directions between this member and one other.
#[derive(Default)]
struct Stream {
    /// The messages that the port has accepted, and those after them that it has not.
    sent: u64,
    unsent: VecDeque<(u32, Payload)>,
    unmarked_bytes: usize,
    open_marker: Option<RequestId>,

    /// The messages that have arrived with none missing before them.
    arrived: u64,
    /// Those that have overtaken another, by number.
    overtaking: BTreeMap<u64, (u32, Payload)>,
    backlog: VecDeque<(u32, Payload)>,
    backlog_bytes: usize,
    posted: VecDeque<(u32, Inbox)>,
    held_marker: Option<Responder>,
    held_probe: Option<(u64, Responder)>,
}

impl Stream {
    fn handle_message(&mut self, packed: u64, payload: Payload) {
        // The port's buffers must not run out while this waits.
        let mut next = (packed as u32, payload.detach_if_scarce());
        if number_of(packed) != self.arrived % NUMBERS {
            self.overtaking.insert(number_of(packed), next);
            return;
        }
        loop {
            self.arrived += 1;
            let position = self.posted.iter().position(|(tag, _)| *tag == next.0);
            if let Some((_, inbox)) = position.and_then(|position| self.posted.remove(position)) {
                _ = inbox.set(next.1);
            } else {
                self.backlog_bytes += next.1.len() + OVERHEAD_BYTES;
                self.backlog.push_back(next);
            }
            let Some(following) = self.overtaking.remove(&(self.arrived % NUMBERS)) else { return };
            next = following;
        }
    }

    /// The oldest message with this tag.
    #[inline(always)]
    fn take(&mut self, tag: u32) -> Option<Payload> {
        let position = self.backlog.iter().position(|message| message.0 == tag)?;
        let (_, payload) = self.backlog.remove(position)?;
        self.backlog_bytes -= payload.len() + OVERHEAD_BYTES;
        Some(payload)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Probe {
    Unsent,
    Open(RequestId),
    Failed,
}

/// The streams of a port.
pub(super) struct Matcher {
    /// By peer, and then by class.
    streams: Vec<Option<Box<[Stream; 2]>>>,
    /// The streams that have unsent messages.
    backed_up: Vec<Link>,
    /// The stream that a call waits for a message of.
    awaited: Option<Link>,
    probe: Probe,
    probes: u64,
    /// The peers that the collective in hand has exchanged messages with.
    pub(super) partners: Vec<usize>,
}

impl Matcher {
    #[inline(always)]
    fn stream(&mut self, link: Link) -> &mut Stream {
        &mut self.streams[link.peer].get_or_insert_default()[link.class as usize]
    }
}

/// A port and its matcher, for one call. The port's calls are on the matcher's channel meanwhile.
pub(super) struct Session<'a, T: Transport> {
    pub(super) port: &'a mut T,
    matcher: Option<Box<Matcher>>,
    before: Channel,
}

impl<T: Transport> Drop for Session<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.port.patterns().matcher = self.matcher.take();
        _ = self.port.select(self.before);
    }
}

impl<'a, T: Transport> Session<'a, T> {
    #[inline(always)]
    pub(super) fn new(port: &'a mut T) -> Result<Self, Error> {
        let mut matcher = port.patterns().matcher.take();
        if matcher.is_none() {
            matcher = Some(Box::new(Matcher {
                streams: crate::buffer::table(port.info().members() as u32)?,
                backed_up: Vec::new(),
                awaited: None,
                probe: Probe::Unsent,
                probes: 0,
                partners: Vec::new(),
            }));
        }
        Ok(Self { before: port.select(Channel::ORDERED)?, port, matcher })
    }

    #[inline(always)]
    pub(super) fn matcher(&mut self) -> &mut Matcher {
        self.matcher.as_mut().expect("the matcher stays until the drop")
    }

    #[inline(always)]
    fn address(&self, link: Link) -> Address {
        self.port.info().address_of(link.peer)
    }

    /// A copy of these bytes, one after the other, in memory that the fabric can use.
    #[inline(always)]
    pub(super) fn copy(&mut self, first: &[u8], second: &[u8]) -> Result<Payload, Error> {
        let len = first.len() + second.len();
        if len <= Payload::INLINE_BYTES {
            let mut bytes = [0; Payload::INLINE_BYTES];
            bytes[..first.len()].copy_from_slice(first);
            bytes[first.len()..len].copy_from_slice(second);
            return Ok(bytes[..len].into());
        }
        let mut buffer = self.port.take_buffer(len)?;
        buffer.extend_from_slice(first);
        buffer.extend_from_slice(second);
        Ok(buffer.into())
    }

    /// Queues a message, and returns its number.
    #[inline(always)]
    pub(super) fn start_send(
        &mut self,
        link: Link,
        tag: u32,
        payload: Payload,
    ) -> Result<u64, Error> {
        let stream = self.matcher().stream(link);
        let number = stream.sent + stream.unsent.len() as u64;
        let is_first = stream.unsent.is_empty();
        let refused = if is_first { self.try_send(link, tag, payload)? } else { Some(payload) };
        if let Some(payload) = refused {
            self.matcher().stream(link).unsent.push_back((tag, payload));
            self.matcher().backed_up.extend(is_first.then_some(link));
        }
        Ok(number)
    }

    /// Gives the payload back if it has to wait.
    #[inline(always)]
    fn try_send(
        &mut self,
        link: Link,
        tag: u32,
        payload: Payload,
    ) -> Result<Option<Payload>, Error> {
        if self.matcher().stream(link).unmarked_bytes >= MARKER_EVERY_BYTES
            && !self.send_marker(link)?
        {
            return Ok(Some(payload));
        }
        let len = payload.len();
        let packed = pack(link.class, self.matcher().stream(link).sent, tag);
        match self.port.deliver(self.address(link), Delivery::new(payload).tag(packed)) {
            Ok(()) => {}
            Err(SendError::Full(back)) => return Ok(Some(back.into_payload())),
            Err(SendError::Failed(error)) => return Err(error),
        }
        let stream = self.matcher().stream(link);
        stream.sent += 1;
        stream.unmarked_bytes += len + OVERHEAD_BYTES;
        Ok(None)
    }

    /// Returns `false` while the last marker is unanswered.
    #[inline(never)]
    fn send_marker(&mut self, link: Link) -> Result<bool, Error> {
        if self.matcher().stream(link).open_marker.is_some() {
            return Ok(false);
        }
        if let Some(id) = self.send_empty_request(link, 0)? {
            let stream = self.matcher().stream(link);
            stream.open_marker = Some(id);
            stream.unmarked_bytes = 0;
        }
        Ok(true)
    }

    /// The program may be using every request that the port has. This one is then put off.
    fn send_empty_request(&mut self, link: Link, number: u64) -> Result<Option<RequestId>, Error> {
        match self
            .port
            .request(self.address(link), Request::new(()).tag(pack(link.class, number, 0)))
        {
            Ok(id) => Ok(Some(id)),
            Err(SendError::Full(_)) => Ok(None),
            Err(SendError::Failed(error)) => Err(error),
        }
    }

    #[inline(never)]
    fn send_backed_up(&mut self) -> Result<(), Error> {
        for link in std::mem::take(&mut self.matcher().backed_up) {
            while let Some((tag, payload)) = self.matcher().stream(link).unsent.pop_front() {
                if let Some(payload) = self.try_send(link, tag, payload)? {
                    self.matcher().stream(link).unsent.push_front((tag, payload));
                    self.matcher().backed_up.push(link);
                    break;
                }
            }
        }
        Ok(())
    }

    /// Whether the port has accepted the message with this number.
    pub(super) fn is_sent(&mut self, link: Link, number: u64) -> bool {
        self.matcher().stream(link).sent > number
    }

    #[inline(always)]
    pub(super) fn await_sent(&mut self, link: Link, number: u64) -> Result<(), Error> {
        while !self.is_sent(link, number) {
            self.step(None)?;
        }
        Ok(())
    }

    #[inline(always)]
    pub(super) fn send(&mut self, link: Link, tag: u32, payload: Payload) -> Result<(), Error> {
        let number = self.start_send(link, tag, payload)?;
        self.await_sent(link, number)
    }

    /// Waits until what was sent to `peer` no longer needs this port to poll.
    #[inline(always)]
    pub(super) fn await_departure(&mut self, peer: usize) -> Result<(), Error> {
        while !self.port.step_towards_departure(peer as u32)? {
            self.take_arrivals()?;
        }
        Ok(())
    }

    pub(super) fn take_arrivals(&mut self) -> Result<(), Error> {
        while self.step(Some(Duration::ZERO))? {}
        Ok(())
    }

    /// Handles one event. Returns `false` if none comes in time.
    fn step(&mut self, timeout: Option<Duration>) -> Result<bool, Error> {
        let Some(event) = self.port.poll(timeout)? else { return Ok(false) };
        self.handle(event).map(|()| true)
    }

    fn handle(&mut self, event: Event) -> Result<(), Error> {
        let link =
            |port: &T, from, tag| Link { peer: port.info().index_of(from), class: class_of(tag) };
        match event {
            Event::Delivery { from, tag, payload } => {
                let link = link(self.port, from, tag);
                self.matcher().stream(link).handle_message(tag, payload);
            }
            Event::Request { from, tag, responder, .. } => {
                let link = link(self.port, from, tag);
                let stream = self.matcher().stream(link);
                if number_of(tag) == 0 {
                    stream.held_marker = Some(responder);
                    self.answer_marker(link)?;
                } else if stream.held_probe.as_ref().is_none_or(|held| held.0 < number_of(tag)) {
                    stream.held_probe = Some((number_of(tag), responder));
                }
            }
            Event::Response { from, id, tag, .. } => {
                let link = link(self.port, from, tag);
                self.matcher().stream(link).open_marker.take_if(|marker| *marker == id);
                if self.matcher().probe == Probe::Open(id) {
                    self.matcher().probe = Probe::Failed;
                }
            }
            _ => {}
        }
        if self.matcher().backed_up.is_empty() { Ok(()) } else { self.send_backed_up() }
    }

    /// Lets the sender go on, if its marker is held and it may.
    #[inline(always)]
    fn answer_marker(&mut self, link: Link) -> Result<(), Error> {
        let is_awaited = self.matcher().awaited == Some(link);
        let stream = self.matcher().stream(link);
        let may_go_on =
            is_awaited || stream.backlog_bytes <= SMALL_BACKLOG_BYTES || !stream.posted.is_empty();
        match stream.held_marker.take_if(|_| may_go_on) {
            Some(responder) => self.port.respond(responder, ().into()),
            None => Ok(()),
        }
    }

    /// Claims the next message with this tag, whether it has arrived or not.
    pub(super) fn post(&mut self, link: Link, tag: u32) -> Result<Inbox, Error> {
        let inbox = Inbox::default();
        let stream = self.matcher().stream(link);
        match stream.take(tag) {
            Some(payload) => _ = inbox.set(payload),
            None => stream.posted.push_back((tag, inbox.clone())),
        }
        self.answer_marker(link).map(|()| inbox)
    }

    /// The next message with this tag that no other receive has claimed.
    pub(super) fn receive(&mut self, link: Link, tag: u32) -> Result<Payload, Error> {
        self.receive_with(link, tag, |payload| std::mem::replace(payload, ().into()))
    }

    /// Has `read` look at that message where it lies, since moving a short one takes longer than receiving it.
    #[inline(always)]
    pub(super) fn receive_with<R>(
        &mut self,
        link: Link,
        tag: u32,
        read: impl FnOnce(&mut Payload) -> R,
    ) -> Result<R, Error> {
        if let Some(mut payload) = self.matcher().stream(link).take(tag) {
            self.answer_marker(link)?;
            return Ok(read(&mut payload));
        }
        self.begin_waiting(link)?;
        let result = loop {
            let timeout = self.timeout_of_wait();
            let mut polled = self.port.poll(timeout);
            let sender = self.address(link);
            let stream = self.matcher().stream(link);
            if let Ok(Some(Event::Delivery { from, tag: packed, payload })) = &mut polled
                && *from == sender
                && *packed == pack(link.class, stream.arrived, tag)
                && stream.overtaking.is_empty()
                && stream.posted.is_empty()
            {
                stream.arrived += 1;
                break read(payload);
            }
            self.handle_while_waiting(link, polled?)?;
            if let Some(mut payload) = self.matcher().stream(link).take(tag) {
                break read(&mut payload);
            }
        };
        self.end_waiting().map(|()| result)
    }

    /// Makes a message that was just received the oldest with its tag again.
    pub(super) fn put_back(&mut self, link: Link, tag: u32, payload: Payload) {
        let stream = self.matcher().stream(link);
        stream.backlog_bytes += payload.len() + OVERHEAD_BYTES;
        stream.backlog.push_front((tag, payload.detach_if_scarce()));
    }

    /// Waits until the message of a posted receive is in its inbox.
    pub(super) fn await_inbox(&mut self, link: Link, inbox: &Inbox) -> Result<(), Error> {
        self.begin_waiting(link)?;
        while inbox.get().is_none() {
            let timeout = self.timeout_of_wait();
            let event = self.port.poll(timeout)?;
            self.handle_while_waiting(link, event)?;
        }
        self.end_waiting()
    }

    #[inline(always)]
    fn begin_waiting(&mut self, link: Link) -> Result<(), Error> {
        self.matcher().awaited = Some(link);
        self.answer_marker(link)
    }

    #[inline(always)]
    fn end_waiting(&mut self) -> Result<(), Error> {
        self.matcher().awaited = None;
        match std::mem::replace(&mut self.matcher().probe, Probe::Unsent) {
            Probe::Open(id) => self.port.cancel(id),
            _ => Ok(()),
        }
    }

    #[inline(always)]
    fn timeout_of_wait(&mut self) -> Option<Duration> {
        match self.matcher().probe {
            Probe::Unsent => Some(PROBE_AFTER),
            Probe::Open(_) => None,
            // What the peer sent before it closed may still be on its way.
            Probe::Failed => Some(self.port.patterns().peer_timeout / 4),
        }
    }

    #[inline(never)]
    fn handle_while_waiting(&mut self, link: Link, event: Option<Event>) -> Result<(), Error> {
        match event {
            Some(event) => self.handle(event),
            None => self.handle_silence(link),
        }
    }

    #[cold]
    fn handle_silence(&mut self, link: Link) -> Result<(), Error> {
        match self.matcher().probe {
            Probe::Unsent => {
                self.matcher().probes += 1;
                let count = self.matcher().probes;
                self.matcher().probe =
                    self.send_empty_request(link, count)?.map_or(Probe::Unsent, Probe::Open);
            }
            Probe::Open(_) => {}
            Probe::Failed => {
                let what =
                    if link.class == Class::Ordered { "its message" } else { "it in a collective" };
                let cause = format!(
                    "{} has closed, while {} waits for {what}",
                    self.address(link),
                    self.port.info().address
                );
                return Err(fail_job(self.port, cause));
            }
        }
        Ok(())
    }
}
