//! The server's connections, as its port polls them.
//!
//! A connection is *hot* while the port polls it, and otherwise the [gate](super::gate) watches it. The hot ones take turns, a frame
//! or a part of one at a time. So an idle or frozen client costs nothing, and a busy one starves no other.
//!
//! A client's share of memory is one message on its way in, and the answers that it has not read. Nothing more is read from it
//! while any of those waits. Only answers that the program had deferred can add up. Beyond [`MOST_QUEUED`] messages' worth of
//! them the client has an [`Overdraft`], and is dismissed unless it reads quickly.

use std::collections::VecDeque;
use std::io;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use fabric_transport::internal::{CLIENT_TICKET, ClientService, FromClient};
use fabric_transport::{Address, Payload};
use rustc_hash::FxHashMap;
use slab::Slab;

use super::MOST_CLIENTS;
use super::frames::{Frame, FrameKind, FrameQueue, FrameReader, MAX_REQUESTS, Reading, malformed};
use super::gate::{Gate, Place, Stir};
use super::stream::{ByteStream, Wants};

/// A client's share is so many of the largest answers.
const MOST_QUEUED: usize = 16;
/// A client that has read nothing for this long is not reading. Closing waits for those that are.
const LINGER: Duration = Duration::from_secs(1);

/// A ticket has a guest's key in its lowest bits. Above that it tells this listening from the port's earlier ones, whose responders
/// the program may still hold.
const KEY_BITS: u32 = MOST_CLIENTS.ilog2();
static LISTENINGS: AtomicU64 = AtomicU64::new(0);
/// No two clients of a process have the same address.
static ADMITTED: AtomicU32 = AtomicU32::new(0);

/// A client that is beyond its share. It must read [`Self::DUE_BYTES`] in every [`Self::TERM`].
struct Overdraft {
    checked_at: Instant,
    /// The time that has passed in this term, and what has been read in it.
    elapsed: Duration,
    read_bytes: usize,
}

impl Overdraft {
    const DUE_BYTES: usize = 1 << 20;
    const TERM: Duration = Duration::from_secs(1);
    /// A later check shows that the server was away, and counts for no more. Every stream holds what is due for this long, so a
    /// client that keeps up with a slow server is never blamed.
    const LATEST_CHECK: Duration = Duration::from_millis(100);

    fn new(now: Instant) -> Self {
        Self { checked_at: now, elapsed: Duration::ZERO, read_bytes: 0 }
    }

    /// Returns whether the client still keeps up.
    fn check(&mut self, now: Instant) -> bool {
        self.elapsed += Self::LATEST_CHECK.min(now - self.checked_at);
        self.checked_at = now;
        if self.read_bytes >= Self::DUE_BYTES {
            *self = Self::new(now);
        }
        self.elapsed < Self::TERM
    }
}

struct Guest {
    address: Address,
    stream: Box<dyn ByteStream>,
    _place: Place,
    reader: FrameReader,
    answers: FrameQueue,
    /// The id of each open request, by its ticket.
    open: FxHashMap<u64, u32>,
    overdraft: Option<Overdraft>,
    /// While the server closes, what the client has yet to confirm.
    unconfirmed: u32,
    is_hot: bool,
    /// Whether anything has moved since the last sweep.
    was_busy: bool,
    /// The client reads no more. What it has sent before is still read.
    is_deaf: bool,
    /// Why it is dismissed at its next turn, if it is.
    offence: Option<io::Error>,
}

impl Guest {
    fn send(&mut self, kind: FrameKind, id: u32, payload: Payload) {
        if !self.is_deaf && self.answers.send(&mut *self.stream, kind, id, payload).is_err() {
            self.fall_deaf();
        }
    }

    fn flush(&mut self) -> bool {
        let flushed = self.answers.flush(&mut *self.stream);
        match (&flushed, &mut self.overdraft) {
            (Err(_), _) => self.fall_deaf(),
            (Ok(sent_bytes), Some(overdraft)) => overdraft.read_bytes += sent_bytes,
            (Ok(_), None) => {}
        }
        let has_moved = !matches!(flushed, Ok(0));
        self.was_busy |= has_moved;
        has_moved
    }

    /// Sends more of all that has not left. Returns whether any has moved, or `None` if nothing was left.
    fn drain(&mut self) -> Option<bool> {
        let held_bytes = self.stream.held_bytes();
        self.stream.uncork();
        let was_unconfirmed = std::mem::replace(&mut self.unconfirmed, self.stream.seek_receipt());
        let has_rest = held_bytes > 0 || !self.answers.is_empty() || self.unconfirmed > 0;
        let has_moved = self.stream.held_bytes() < held_bytes || self.unconfirmed < was_unconfirmed;
        has_rest.then(|| has_moved || self.flush())
    }

    fn fall_deaf(&mut self) {
        self.is_deaf = true;
        self.answers = FrameQueue::default();
    }

    /// `ticket` is for a request, if the next frame is one.
    #[inline]
    fn poll(&mut self, ticket: u64) -> io::Result<Option<FromClient>> {
        if let Some(offence) = self.offence.take() {
            return Err(offence);
        }
        if !self.answers.is_empty() || !self.reader.has_frame() {
            self.stream.uncork();
        }
        if !self.answers.is_empty() {
            return Ok(None);
        }
        let arrived = match self.reader.poll(|bytes| self.stream.read(bytes))? {
            Reading::Nothing => return Ok(None),
            Reading::Part => FromClient::Progress,
            Reading::Whole(frame) => self.handle_frame(frame, ticket)?,
        };
        self.was_busy = true;
        // The answers to requests that have come together leave together.
        if self.reader.has_frame() {
            self.stream.cork();
        }
        Ok(Some(arrived))
    }

    #[inline]
    fn handle_frame(
        &mut self,
        Frame { kind, id, tag, payload }: Frame,
        ticket: u64,
    ) -> io::Result<FromClient> {
        let client = self.address;
        match kind {
            FrameKind::Request if self.open.len() == MAX_REQUESTS => {
                return Err(malformed(format!("it has more than {MAX_REQUESTS} requests open")));
            }
            FrameKind::Request => {
                self.open.insert(ticket, id);
                return Ok(FromClient::Request { client, tag, payload, ticket });
            }
            FrameKind::Delivery => return Ok(FromClient::Delivery { client, tag, payload }),
            FrameKind::Cancel => {
                if self.open.extract_if(|_, open| *open == id).next().is_some() {
                    self.send(FrameKind::Cancelled, id, ().into());
                }
            }
            FrameKind::Flush => self.send(FrameKind::Answer, id, ().into()),
            _ => return Err(malformed("it has sent a frame that only a server may")),
        }
        Ok(FromClient::Progress)
    }

    /// Hands the connection to the gate, unless it has something to do. Returns whether it has.
    fn cool(&mut self, gate: &Gate, key: usize) -> bool {
        self.stream.uncork();
        let room = !self.answers.is_empty();
        if self.offence.is_some() || (!room && self.reader.has_frame()) {
            return false;
        }
        let Some(flags) = self.stream.prepare_to_sleep(Wants { bytes: !room, room }) else {
            return false;
        };
        self.offence = gate.watch(self.stream.as_fd(), flags, key).err();
        self.is_hot = self.offence.is_some();
        !self.is_hot
    }
}

pub(super) struct Guests {
    gate: Gate,
    message_bytes: usize,
    all: Slab<Guest>,
    /// The keys of the hot ones, the next to have its turn first.
    hot: VecDeque<usize>,
    /// Whether any of those may have answers that wait.
    has_answers: bool,
    /// The keys of those that may be beyond their share.
    overdrawn: Vec<usize>,
    /// The bits that all tickets have.
    ticket_base: u64,
    requests: u32,
}

impl Guests {
    pub(super) fn new(gate: Gate, message_bytes: usize) -> Self {
        Self {
            gate,
            message_bytes,
            all: Slab::new(),
            hot: VecDeque::new(),
            has_answers: false,
            overdrawn: Vec::new(),
            ticket_base: CLIENT_TICKET
                | (LISTENINGS.fetch_add(1, Ordering::Relaxed) << KEY_BITS & (CLIENT_TICKET - 1)),
            requests: 0,
        }
    }

    #[inline]
    fn take_stirs(&mut self) {
        while let Some(stir) = self.gate.poll() {
            let key = match stir {
                Stir::Admitted(stream, place) => self.add(stream, place),
                Stir::Ready(key) => key,
            };
            self.heat(key);
        }
    }

    #[cold]
    fn add(&mut self, stream: Box<dyn ByteStream>, place: Place) -> usize {
        self.all.insert(Guest {
            address: Address::of_client(ADMITTED.fetch_add(1, Ordering::Relaxed)),
            stream,
            _place: place,
            reader: FrameReader::new(self.message_bytes),
            overdraft: None,
            unconfirmed: 0,
            answers: FrameQueue::default(),
            open: FxHashMap::default(),
            is_hot: false,
            was_busy: true,
            is_deaf: false,
            offence: None,
        })
    }

    /// The connection may have gone since the gate saw it stir.
    fn heat(&mut self, key: usize) {
        let Some(guest) = self.all.get_mut(key) else { return };
        self.has_answers |= !guest.answers.is_empty();
        guest.was_busy = true;
        if !std::mem::replace(&mut guest.is_hot, true) {
            self.hot.push_back(key);
        }
    }

    #[cold]
    fn dismiss(&mut self, key: usize, cause: &io::Error) -> FromClient {
        let mut guest = self.all.remove(key);
        tracing::debug!(client = %guest.address, %cause, "a connection has ended");
        if cause.kind() == io::ErrorKind::InvalidData {
            guest.send(FrameKind::Dismissal, 0, cause.to_string().into());
        }
        guest.stream.uncork();
        self.gate.retire(guest.stream);
        FromClient::Left(guest.address)
    }

    fn share_bytes(&self) -> usize {
        MOST_QUEUED * self.message_bytes
    }

    /// Has those dismissed that are beyond their share, and read too slowly.
    fn check_overdrawn(&mut self) {
        let share_bytes = self.share_bytes();
        for key in std::mem::take(&mut self.overdrawn) {
            let Some(guest) = self.all.get_mut(key) else { continue };
            guest.flush();
            let now = Instant::now();
            if guest.answers.unsent_bytes <= share_bytes {
                guest.overdraft = None;
            } else if guest.overdraft.get_or_insert(Overdraft::new(now)).check(now) {
                self.overdrawn.push(key);
            } else {
                guest.fall_deaf();
                guest.offence = Some(malformed("it reads its answers too slowly"));
            }
            self.heat(key);
        }
    }

    /// Cools the hot connections that `is_due` picks. Returns whether that has worked for all of them.
    fn cool(&mut self, is_due: impl Fn(&mut Guest) -> bool) -> bool {
        let mut are_all_cool = true;
        self.hot.retain(|&key| {
            let guest = &mut self.all[key];
            if is_due(guest) {
                are_all_cool &= guest.cool(&self.gate, key);
            }
            guest.is_hot
        });
        are_all_cool
    }
}

impl Drop for Guests {
    fn drop(&mut self) {
        let mut last_move = Instant::now();
        while last_move.elapsed() < LINGER
            && let Some(has_moved) =
                self.all.iter_mut().filter_map(|(_, guest)| guest.drain()).max()
        {
            if has_moved {
                last_move = Instant::now();
            }
            std::thread::sleep(Duration::from_micros(50));
        }
        self.all.drain().for_each(|guest| self.gate.retire(guest.stream));
    }
}

impl ClientService for Guests {
    fn poll(&mut self) -> Option<FromClient> {
        for _ in 0..self.hot.len() {
            let key = self.hot.pop_front()?;
            // The number keeps a late answer from a later request, and from a later client with this key.
            let ticket = u64::from(self.requests) << 32 | self.ticket_base | key as u64;
            let arrived = match self.all[key].poll(ticket) {
                Ok(arrived) => arrived,
                Err(cause) => return Some(self.dismiss(key, &cause)),
            };
            self.hot.push_back(key);
            if arrived.is_some() {
                self.requests = self.requests.wrapping_add(1);
                self.has_answers |= !self.all[key].answers.is_empty();
                return arrived;
            }
        }
        None
    }

    fn respond(&mut self, ticket: u64, answer: Option<Payload>) {
        let key = ticket as usize % MOST_CLIENTS;
        let share_bytes = self.share_bytes();
        let Some(guest) = self.all.get_mut(key) else { return };
        let Some(id) = guest.open.remove(&ticket) else { return };
        match answer {
            None => guest.send(FrameKind::Unanswered, id, ().into()),
            Some(answer) if answer.len() > self.message_bytes => {
                guest.send(FrameKind::TooLarge, id, ().into())
            }
            Some(answer) => guest.send(FrameKind::Answer, id, answer),
        }
        if guest.answers.unsent_bytes > share_bytes && !self.overdrawn.contains(&key) {
            self.overdrawn.push(key);
        }
        if !guest.reader.has_frame() {
            guest.stream.uncork();
        }
        self.heat(key);
    }

    fn flush(&mut self) -> bool {
        self.take_stirs();
        let mut has_moved = false;
        if std::mem::take(&mut self.has_answers) {
            for &key in &self.hot {
                has_moved |= self.all[key].flush();
                self.has_answers |= !self.all[key].answers.is_empty();
            }
        }
        has_moved
    }

    fn sweep(&mut self) {
        self.check_overdrawn();
        self.hot.iter().for_each(|&key| self.all[key].stream.uncork());
        self.cool(|guest| !std::mem::take(&mut guest.was_busy));
    }

    fn prepare_to_sleep(&mut self, takes_messages: bool) -> bool {
        self.take_stirs();
        self.cool(|guest| takes_messages || !guest.answers.is_empty())
    }
}
