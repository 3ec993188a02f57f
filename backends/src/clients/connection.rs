//! The client's side of a connection.

use std::fmt;
use std::io;
use std::time::{Duration, Instant};

use fabric_transport::{Address, Buffer, Delivery, Error, Failure, IntoMessage, Payload, Request};
#[cfg(feature = "serde")]
use fabric_transport::{Call, CallError, Cause, Content};
use rustc_hash::FxHashMap;
use rustix::event::{PollFd, Timespec};

use super::dialling::{Dialled, Reach, dial};
use super::frames::{
    Frame, FrameKind, FrameQueue, FrameReader, HeaderBytes, ID_MASK, MAX_REQUESTS, Reading, header,
    malformed, write_frame,
};
use super::greeting::ServerTerms;
use super::stream::{ByteStream, Wants};

/// How long a connection that is dropped waits for its deliveries to arrive.
const LINGER: Duration = Duration::from_secs(30);
/// A wait spins, then yields, and then sleeps. It reads the clock once in so many polls.
const BEFORE_YIELDING: Duration = Duration::from_micros(5);
const BEFORE_SLEEPING: Duration = Duration::from_micros(100);
const POLLS_A_READING: u32 = 32;
/// While answers are due, a long frame is written in parts of this size, with a read between. Otherwise they would grow cold in the
/// stream, and hold up the server.
const BYTES_BETWEEN_READS: usize = 256 << 10;

const CLOSED: &str = "the server has ended, has stopped listening, or has dismissed this client for not reading its answers";

/// A request that the server has not answered yet, or whose answer the program has not had.
enum RequestState {
    Open,
    Ended(Result<Payload, Failure>),
    /// The program has been told that its deadline has passed.
    GivenUp,
}

/// A client's connection to a port that [listens](crate::AnyPort::listen). It needs no job, no launcher and no library.
///
/// Once the server is lost, every call fails with [`Error::PeerLost`], and a new connection can be opened. Dropping one
/// that is not in shared memory [flushes](Self::flush) its deliveries, for up to 30 seconds.
pub struct Connection {
    stream: Box<dyn ByteStream>,
    terms: ServerTerms,
    carrier: String,
    /// Whether a delivery would be lost if the connection closed now.
    needs_flush: bool,
    /// The rest of a frame whose deadline has passed, and cancellations that have found no room. They leave before the next frame.
    overdue: FrameQueue,
    reader: FrameReader,
    asked: FxHashMap<u32, RequestState>,
    /// Those among them that the server has yet to answer.
    unanswered: usize,
    last_id: u32,
    failure: Option<Error>,
}

/// A request of a [`Connection`] that is under way.
#[must_use = "the answer comes from `Connection::wait`, and is kept until then"]
#[derive(Debug)]
pub struct StartedRequest {
    id: u32,
    deadline: Option<Instant>,
    room: Option<Buffer>,
}

impl Connection {
    /// Connects to the server with this address. On the server's machine, its user's connections share memory with it.
    pub fn open(address: &str) -> Result<Self, Error> {
        dial(&address.parse()?, Reach::Nearest).map(Self::new)
    }

    /// Connects as a client on another machine would, which lets a program try that on one.
    pub fn open_over_network(address: &str) -> Result<Self, Error> {
        dial(&address.parse()?, Reach::Network).map(Self::new)
    }

    fn new(Dialled { stream, terms, carrier }: Dialled) -> Self {
        Self {
            stream,
            terms,
            carrier,
            needs_flush: false,
            overdue: FrameQueue::default(),
            reader: FrameReader::new(terms.message_bytes),
            asked: FxHashMap::default(),
            unanswered: 0,
            last_id: 0,
            failure: None,
        }
    }

    /// The server's port, in its own job.
    pub fn server(&self) -> Address {
        self.terms.server
    }

    /// What carries the messages, such as `shared memory`, `TCP` or `ucx over RDMA`.
    pub fn carrier(&self) -> &str {
        &self.carrier
    }

    /// Sends a request, and waits for its answer. One that has none is an [`Error::Request`], which harms nothing.
    #[inline]
    pub fn call(&mut self, request: impl IntoMessage<Request>) -> Result<Payload, Error> {
        let started = self.start(request)?;
        self.wait(started)
    }

    /// Makes a typed call, and waits for its answer.
    #[cfg(feature = "serde")]
    pub fn call_to<A: Content, R: Content, E: Content>(
        &mut self,
        call: Call<A, R, E>,
        argument: A::Passed<'_>,
    ) -> Result<R, CallError<E>> {
        let server = self.server();
        match self.call(call.request(server, argument)?) {
            Ok(answer) => call.answer(server, &mut Ok(answer)),
            Err(Error::Request(failure)) => call.answer(server, &mut Err(failure)),
            Err(error) => Err(call.failure(server, Cause::Port(error))),
        }
    }

    /// Sends a request. It waits only for room, and while 128 others are unanswered.
    ///
    /// Over TCP, one that follows an unanswered request may be held back until a call waits, for about 10 ms at most.
    #[inline]
    pub fn start(&mut self, request: impl IntoMessage<Request>) -> Result<StartedRequest, Error> {
        request.send_with(|request, payload| {
            let (tag, room, after) = request.into_options();
            let deadline = after.and_then(|after| Instant::now().checked_add(after));
            let id = self.ask(FrameKind::Request, tag, payload, deadline)?;
            Ok(StartedRequest { id, deadline, room })
        })
    }

    /// Waits for the answer to a request of this connection.
    #[inline]
    pub fn wait(
        &mut self,
        StartedRequest { id, deadline, room }: StartedRequest,
    ) -> Result<Payload, Error> {
        self.wait_until(false, deadline, |this| {
            Ok(!matches!(this.asked.get(&id), Some(RequestState::Open)))
        })?;
        let answer = match self.asked.remove(&id) {
            Some(RequestState::Ended(result)) => result?,
            Some(RequestState::Open) => return Err(self.give_up(id)),
            _ => {
                return Err(Error::Usage(
                    "a request is waited for on the connection that started it".into(),
                ));
            }
        };
        let Some(mut buffer) = room else { return Ok(answer) };
        if answer.len() > buffer.capacity() {
            return Err(Failure::TooLarge.into());
        }
        buffer.set_len(0);
        buffer.extend_from_slice(&answer);
        Ok(buffer.into())
    }

    /// Sends a delivery, as soon as there is room. If it is to be acknowledged, this also [flushes](Self::flush).
    pub fn deliver(&mut self, delivery: impl IntoMessage<Delivery>) -> Result<(), Error> {
        delivery.send_with(|delivery, payload| {
            let (tag, is_acknowledged) = delivery.into_options();
            self.check_size(payload)?;
            self.stream.uncork();
            self.send(FrameKind::Delivery, 0, tag, payload, None)?;
            self.needs_flush = !self.stream.outlasts_its_writer();
            if is_acknowledged { self.flush() } else { Ok(()) }
        })
    }

    /// Waits until the server's program has had every delivery so far. Nothing else tells that one has arrived.
    pub fn flush(&mut self) -> Result<(), Error> {
        self.flush_until(None)
    }

    fn flush_until(&mut self, deadline: Option<Instant>) -> Result<(), Error> {
        self.needs_flush = false;
        let id = self.ask(FrameKind::Flush, 0, &[], deadline)?;
        self.wait(StartedRequest { id, deadline, room: None }).map(drop)
    }

    #[inline]
    fn check_size(&self, payload: &[u8]) -> Result<(), Error> {
        let limit_bytes = self.terms.message_bytes;
        if payload.len() <= limit_bytes {
            return Ok(());
        }
        Err(Error::Usage(format!(
            "a message of {} bytes is above the server's `Listening::message_bytes` = {limit_bytes}",
            payload.len()
        )))
    }

    /// Sends a frame that is answered, and returns its id.
    #[inline]
    fn ask(
        &mut self,
        kind: FrameKind,
        tag: u64,
        payload: &[u8],
        deadline: Option<Instant>,
    ) -> Result<u32, Error> {
        self.check_size(payload)?;
        if self.asked.len() > ID_MASK as usize {
            return Err(Error::Usage("too many answers have never been waited for".into()));
        }
        // What is overdue may be what ends the other requests.
        self.send_overdue(deadline)?;
        if !self.wait_until(false, deadline, |this| Ok(this.unanswered < MAX_REQUESTS))? {
            return Err(Failure::Deadline.into());
        }
        let mut ids = (1..).map(|step| (self.last_id + step) & ID_MASK);
        let id = ids.find(|id| !self.asked.contains_key(id)).expect("an id is free");
        self.last_id = id;
        if self.unanswered > 0 {
            self.stream.cork();
        } else {
            self.stream.uncork();
        }
        self.send(kind, id, tag, payload, deadline)?;
        self.asked.insert(id, RequestState::Open);
        self.unanswered += 1;
        Ok(id)
    }

    #[cold]
    fn give_up(&mut self, id: u32) -> Error {
        self.asked.insert(id, RequestState::GivenUp);
        match self.send(FrameKind::Cancel, id, 0, &[], Some(Instant::now())) {
            Ok(()) => {}
            Err(Error::Request(_)) => {
                self.overdue.keep(header(FrameKind::Cancel, id, 0, 0), ().into(), 0)
            }
            Err(error) => return error,
        }
        Failure::Deadline.into()
    }

    #[inline]
    fn send_overdue(&mut self, deadline: Option<Instant>) -> Result<(), Error> {
        if self.overdue.is_empty() {
            return Ok(());
        }
        let has_left = self.wait_until(true, deadline, |this| {
            this.overdue.flush(&mut *this.stream)?;
            Ok(this.overdue.is_empty())
        })?;
        if has_left { Ok(()) } else { Err(Failure::Deadline.into()) }
    }

    /// A frame cannot be taken back in part. So if the deadline passes then, it counts as sent, and its rest is kept.
    #[inline]
    fn send(
        &mut self,
        kind: FrameKind,
        id: u32,
        tag: u64,
        payload: &[u8],
        deadline: Option<Instant>,
    ) -> Result<(), Error> {
        self.send_overdue(deadline)?;
        let header = header(kind, id, tag, payload.len());
        let mut sent_bytes = 0;
        if self.wait_until(true, deadline, |this| this.write(&header, payload, &mut sent_bytes))? {
            return Ok(());
        }
        if sent_bytes == 0 {
            return Err(Failure::Deadline.into());
        }
        self.overdue.keep(header, payload.into(), sent_bytes);
        Ok(())
    }

    /// Writes what there is room for of a frame. Returns whether all of it has left.
    #[inline]
    fn write(
        &mut self,
        header: &HeaderBytes,
        payload: &[u8],
        sent_bytes: &mut usize,
    ) -> io::Result<bool> {
        while self.unanswered > 0
            && let Some(front) = payload.get(..*sent_bytes + BYTES_BETWEEN_READS)
        {
            if !write_frame(&mut *self.stream, header, front, sent_bytes)? {
                return Ok(false);
            }
            self.read()?;
        }
        write_frame(&mut *self.stream, header, payload, sent_bytes)
    }

    /// Takes answers until `is_done`. Returns `false` if the deadline passes first.
    #[inline]
    fn wait_until(
        &mut self,
        wants_room: bool,
        deadline: Option<Instant>,
        mut is_done: impl FnMut(&mut Self) -> io::Result<bool>,
    ) -> Result<bool, Error> {
        if let Some(failure) = self.failure.as_ref().filter(|_| wants_room) {
            return Err(failure.clone());
        }
        let mut idle_since = None;
        let mut polls = 0u32;
        loop {
            if is_done(self).map_err(|error| self.fail(&error))? {
                return Ok(true);
            }
            if let Some(failure) = &self.failure {
                return Err(failure.clone());
            }
            if !self.reader.has_frame() {
                self.stream.uncork();
            }
            polls = polls.wrapping_add(1);
            if self.read().map_err(|error| self.fail(&error))? {
                idle_since = None;
            } else if polls.is_multiple_of(POLLS_A_READING) || idle_since.is_some() {
                let now = Instant::now();
                if deadline.is_some_and(|deadline| deadline <= now) {
                    return Ok(false);
                }
                let idle = now - *idle_since.get_or_insert(now);
                if idle > BEFORE_SLEEPING {
                    self.sleep(wants_room, deadline.map(|deadline| deadline - now));
                    idle_since = None;
                } else if idle > BEFORE_YIELDING {
                    std::thread::yield_now();
                }
            }
        }
    }

    fn sleep(&mut self, room: bool, timeout: Option<Duration>) {
        let Some(flags) = self.stream.prepare_to_sleep(Wants { bytes: true, room }) else { return };
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        _ = rustix::event::poll(
            &mut [PollFd::from_borrowed_fd(self.stream.as_fd(), flags)],
            timeout.as_ref(),
        );
    }

    /// Returns whether anything has come.
    #[inline]
    fn read(&mut self) -> io::Result<bool> {
        let Frame { kind, id, payload, .. } =
            match self.reader.poll(|bytes| self.stream.read(bytes))? {
                Reading::Nothing => return Ok(false),
                Reading::Part => return Ok(true),
                Reading::Whole(frame) => frame,
            };
        let result = match kind {
            FrameKind::Answer => Ok(payload),
            FrameKind::Cancelled => Err(Failure::Cancelled),
            FrameKind::Unanswered => Err(Failure::Unanswered),
            FrameKind::TooLarge => Err(Failure::TooLarge),
            FrameKind::Dismissal => {
                return Err(malformed(format!(
                    "it has dismissed this client: {}",
                    payload.escape_ascii()
                )));
            }
            _ => return Err(malformed("it has sent a frame that only a client may")),
        };
        match self.asked.get_mut(&id) {
            Some(asked @ RequestState::Open) => *asked = RequestState::Ended(result),
            Some(RequestState::GivenUp) => _ = self.asked.remove(&id),
            _ => return Err(malformed("it has answered no request")),
        }
        self.unanswered -= 1;
        Ok(true)
    }

    #[cold]
    fn fail(&mut self, error: &io::Error) -> Error {
        let cause = match error.kind() {
            io::ErrorKind::UnexpectedEof
            | io::ErrorKind::BrokenPipe
            | io::ErrorKind::ConnectionReset => CLOSED.into(),
            io::ErrorKind::ConnectionAborted => {
                format!("{CLOSED}, or the fabric has failed ({error})")
            }
            _ => error.to_string(),
        };
        self.failure.get_or_insert(Error::peer_lost(self.terms.server, cause)).clone()
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.stream.uncork();
        if (self.needs_flush || self.stream.held_bytes() > 0)
            && let Err(error) = self.flush_until(Some(Instant::now() + LINGER))
        {
            tracing::warn!(%error, "a connection was closed before its server had every delivery");
        }
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Connection(to {})", self.terms.server)
    }
}
