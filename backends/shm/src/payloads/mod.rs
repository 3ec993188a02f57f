//! Large payloads, which stay in their sender's memory until their receive is posted.
//!
//! 1. A send is an `Offer`, with the payload's address.
//! 2. Once a receive has matched it, the receiver *reads* that address: it makes the one copy by itself.
//! 3. `Done` ends the send. A receiver that has failed sends it with no read.
//!
//! The sender of a long payload may be [`helping`] with that copy.
//!
//! A get of a published buffer is a read alone. Where one process may not read another's memory, the reader sends `Ask`
//! instead, and the owner streams the bytes through the ring as `Chunk`s.

mod claims;
mod helping;

use std::collections::VecDeque;
use std::ops::Range;
use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable};
use fabric_contract::copying::{Stores, copy_out};
use fabric_contract::{Completion, Fault, Lane, Post, RemoteKey, Span};
use rustc_hash::FxHashMap;

use crate::endpoint::Memory;
use crate::mates::Mates;
use crate::mesh::Mesh;
use helping::{HelpedRead, LEAST_SHARED_BYTES};

/// The kinds of record. All but a packet start with a [`Note`].
pub(crate) const PACKET: u8 = 1;
const OFFER: u8 = 2;
const DONE: u8 = 3;
const ASK: u8 = 4;
const CHUNK: u8 = 5;
const HELP: u8 = 6;
const HELPED: u8 = 7;

const CHUNK_BYTES: usize = 16 << 10;
/// A poll sends no more of one payload, so that the port also reads what it is sent meanwhile.
const CHUNKS_A_POLL: usize = 4;
/// A stream that has moved within this time keeps its ports awake, since nothing tells a sender of room in a ring.
const STREAMING: Duration = Duration::from_micros(500);
/// The longest sleep of a port that waits for such room.
const AWAITING_ROOM: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Note {
    sender: u32,
    /// The send in an offer and in `Done`, and otherwise the receive.
    op: u32,
    lane: u32,
    /// In `Help`, the serial number of the claims.
    tag: u32,
    /// In the payload's sender.
    address: u64,
    /// In `Helped`, the length of the front that the sender has not written.
    len: u64,
    /// In `Help`, the address in the receiver.
    target: u64,
}

/// What an offer and its receive have in common: the lane, the sender and the tag.
type Match = (u32, u32, u32);

/// Offers that wait for their receives, or receives that wait for their offers.
struct Partnerless<T> {
    exact: FxHashMap<Match, T>,
    /// Any two of these match.
    pooled: VecDeque<T>,
}

impl<T> Default for Partnerless<T> {
    fn default() -> Self {
        Self { exact: FxHashMap::default(), pooled: VecDeque::new() }
    }
}

impl<T> Partnerless<T> {
    fn push(&mut self, key: Match, value: T) {
        if key.0 == Lane::Pooled as u32 {
            self.pooled.push_back(value);
        } else {
            self.exact.insert(key, value);
        }
    }

    fn pop(&mut self, key: Match) -> Option<T> {
        if key.0 == Lane::Pooled as u32 { self.pooled.pop_front() } else { self.exact.remove(&key) }
    }
}

/// A copy out of a peer's memory.
struct Read {
    peer: u32,
    address: u64,
    /// What is left to fill.
    room: *mut [u8],
    completion: Completion,
    /// The peer's send, unless this is a get.
    send: Option<u32>,
    wants_help: bool,
    stores: Stores,
}

impl Read {
    fn of_offer(offer: Note, op: u32, span: Span<Memory>) -> Self {
        let len = span.len.min(offer.len as usize);
        Self {
            peer: offer.sender,
            address: offer.address,
            room: part_at(span.start, 0..len),
            completion: Completion::received(op, offer.tag, len),
            send: Some(offer.op),
            wants_help: len >= LEAST_SHARED_BYTES && span.registration == Memory::Pooled,
            stores: stores_for(len),
        }
    }

    /// The read of only these of its bytes, with no help.
    fn narrowed(&self, part: Range<usize>) -> Self {
        Self {
            address: self.address + part.start as u64,
            room: part_at(self.room.cast(), part),
            wants_help: false,
            ..*self
        }
    }

    /// What tells the peer which of its bytes are meant.
    fn note(&self) -> Note {
        let len = self.room.len() as u64;
        Note { op: self.completion.op, address: self.address, len, ..Note::zeroed() }
    }

    /// Returns `false` if the system forbids it.
    fn copy(&self, mates: &mut dyn Mates) -> Result<bool, Fault> {
        // SAFETY: the operation is pending, and the peer keeps its bytes until it hears of the end. A helper has claimed other bytes.
        Ok(self.room.is_empty()
            || unsafe { mates.read(self.peer, self.address, self.room, self.stores) }?)
    }
}

/// A record that waits for room in a ring.
struct Unsent {
    peer: u32,
    kind: u8,
    note: Note,
    /// A receive ends only once its `Done` has left, so that the port goes on polling until then.
    completion: Option<Completion>,
}

#[derive(Default)]
pub(crate) struct Payloads {
    /// The receiver of each lent send that is not `Done`, by operation.
    offered: FxHashMap<u32, u32>,
    posted: Partnerless<(u32, Span<Memory>)>,
    unmatched: Partnerless<Note>,
    due: VecDeque<Read>,
    /// The reads that their owners stream, by operation.
    streamed: FxHashMap<u32, Read>,
    /// The reads that wait for `Helped`, by operation.
    helped: FxHashMap<u32, HelpedRead>,
    /// Each `Help` that has come since the last poll.
    calls_for_help: Vec<Note>,
    unsent: VecDeque<Unsent>,
    completions: Vec<Completion>,
    /// Whether [`progress`](Self::progress) has anything to do.
    pub(crate) has_work: bool,
    streamed_at: Option<Instant>,
    /// The peers that the port has outlived.
    lost: Vec<u32>,
    /// Whether the port has failed, so that an offer with no receive will never have one.
    refuses_offers: bool,
}

// SAFETY: the pointers are those of pending operations, which go wherever their port goes.
unsafe impl Send for Payloads {}

fn send_note(mesh: &mut Mesh, peer: u32, kind: u8, note: Note, bytes: &[u8]) -> bool {
    let note = Note { sender: mesh.me(), ..note };
    mesh.send(peer, kind, size_of::<Note>() + bytes.len(), |room, stores| {
        let (front, rest) = room.split_at_mut(size_of::<Note>());
        front.copy_from_slice(bytemuck::bytes_of(&note));
        stores.copy(rest, bytes);
    })
}

/// The cache must hold a payload, its copy, and what the program makes of that.
fn stores_for(len: usize) -> Stores {
    Stores::for_working_set(len.saturating_mul(3))
}

fn part_at(start: *mut u8, part: Range<usize>) -> *mut [u8] {
    std::ptr::slice_from_raw_parts_mut(start.wrapping_add(part.start), part.len())
}

impl Payloads {
    /// Returns `false` if there is no room for the offer.
    pub(crate) fn send(
        &mut self,
        mesh: &mut Mesh,
        peer: u32,
        post: Post,
        span: Span<Memory>,
    ) -> bool {
        let offer = Note {
            op: post.op,
            lane: post.lane as u32,
            tag: post.tag,
            address: RemoteKey::of_address(span.start).address,
            len: span.len as u64,
            ..Note::zeroed()
        };
        let is_offered = send_note(mesh, peer, OFFER, offer, &[]);
        if is_offered && span.registration == Memory::Lent {
            self.offered.insert(post.op, peer);
        }
        is_offered
    }

    /// The peer that may still read this operation's memory.
    pub(crate) fn reader_of(&self, op: u32) -> Option<u32> {
        self.offered.get(&op).copied()
    }

    pub(crate) fn receive(&mut self, post: Post, span: Span<Memory>) {
        let key = (post.lane as u32, post.peer.unwrap_or(0), post.tag);
        match self.unmatched.pop(key) {
            Some(offer) => self.start(Read::of_offer(offer, post.op, span)),
            None => self.posted.push(key, (post.op, span)),
        }
    }

    pub(crate) fn get(&mut self, peer: u32, op: u32, span: Span<Memory>, address: u64) {
        let completion = Completion::sent(op);
        let room = part_at(span.start, 0..span.len);
        self.start(Read {
            peer,
            address,
            room,
            completion,
            send: None,
            wants_help: false,
            stores: stores_for(span.len),
        });
    }

    fn start(&mut self, read: Read) {
        self.due.push_back(read);
        self.has_work = true;
    }

    /// Forgets a receive, whose memory is then never written.
    pub(crate) fn take_back(&mut self, op: u32) {
        self.posted.exact.retain(|_, receive| receive.0 != op);
        let position = self.due.iter().position(|read| read.completion.op == op);
        if let Some(Read { peer, send: Some(send), .. }) =
            position.and_then(|at| self.due.remove(at))
        {
            self.refuse(peer, send);
        }
        self.streamed.remove(&op);
    }

    /// Ends the sends that no receive has matched, now and from now on.
    pub(crate) fn refuse_offers(&mut self) {
        self.refuses_offers = true;
        for offer in std::mem::take(&mut self.unmatched.exact).into_values() {
            self.refuse(offer.sender, offer.op);
        }
    }

    fn refuse(&mut self, peer: u32, send: u32) {
        self.queue(peer, DONE, Note { op: send, ..Note::zeroed() }, None);
        self.has_work = true;
    }

    /// Sends nothing more to this peer, and ends the receives from it, which gives their memory back. One that it is helping with ends
    /// only if it wakes and says so.
    pub(crate) fn abandon(&mut self, peer: u32) {
        self.lost.push(peer);
        self.calls_for_help.retain(|call| call.sender != peer);
        self.offered.retain(|_, reader| *reader != peer);
        self.unmatched.exact.retain(|key, _| key.1 != peer);
        let posted = self
            .posted
            .exact
            .extract_if(|key, _| key.1 == peer)
            .map(|(_, (op, _))| Completion::sent(op));
        let streamed =
            self.streamed.extract_if(|_, read| read.peer == peer).map(|(_, read)| read.completion);
        let due = self.due.iter().filter(|read| read.peer == peer).map(|read| read.completion);
        let unsent = self
            .unsent
            .iter()
            .filter(|unsent| unsent.peer == peer)
            .filter_map(|unsent| unsent.completion);
        self.completions.extend(posted.chain(streamed).chain(due).chain(unsent));
        self.due.retain(|read| read.peer != peer);
        self.unsent.retain(|unsent| unsent.peer != peer);
        self.has_work = true;
    }

    /// Handles a record that is no packet.
    #[inline(never)]
    pub(crate) fn handle_record(&mut self, kind: u8, body: &[u8]) {
        let (note, bytes) = body.split_at(size_of::<Note>());
        let note: Note = bytemuck::pod_read_unaligned(note);
        self.has_work = true;
        match kind {
            OFFER | ASK | CHUNK | HELP if self.lost.contains(&note.sender) => {}
            OFFER => {
                let key = (note.lane, note.sender, note.tag);
                match self.posted.pop(key) {
                    Some((op, span)) => self.start(Read::of_offer(note, op, span)),
                    None if self.refuses_offers => self.refuse(note.sender, note.op),
                    None => self.unmatched.push(key, note),
                }
            }
            DONE => {
                self.offered.remove(&note.op);
                self.completions.push(Completion::sent(note.op));
            }
            ASK => {
                self.streamed_at = Some(Instant::now());
                self.queue(note.sender, CHUNK, note, None);
            }
            HELP => self.calls_for_help.push(note),
            HELPED => self.handle_helped(note),
            _ => self.handle_chunk(note.op, bytes),
        }
    }

    /// The chunks of a read come through one ring, and so in order.
    fn handle_chunk(&mut self, op: u32, bytes: &[u8]) {
        self.streamed_at = Some(Instant::now());
        let Some(mut read) = self.streamed.remove(&op) else { return };
        // SAFETY: the operation is pending, so its memory is this endpoint's to write.
        let (place, rest) = unsafe { &mut *read.room }.split_at_mut(bytes.len());
        copy_out(place, bytes);
        read.room = rest;
        if read.room.is_empty() {
            self.end(&read);
        } else {
            self.streamed.insert(op, read);
        }
    }

    fn queue(&mut self, peer: u32, kind: u8, note: Note, completion: Option<Completion>) {
        self.unsent.push_back(Unsent { peer, kind, note, completion });
    }

    fn end(&mut self, read: &Read) {
        match read.send {
            Some(op) => {
                self.queue(read.peer, DONE, Note { op, ..Note::zeroed() }, Some(read.completion))
            }
            None => self.completions.push(read.completion),
        }
    }

    /// Makes the reads that are due, and sends what there is room for.
    #[inline(never)]
    pub(crate) fn progress(
        &mut self,
        mesh: &mut Mesh,
        mates: &mut dyn Mates,
        completions: &mut Vec<Completion>,
    ) -> Result<(), Fault> {
        // One read at a time, so that its sender learns of its end before the next begins.
        if let Some(read) = self.due.pop_front() {
            if read.wants_help {
                self.read_with_help(mesh, mates, read)?;
            } else {
                self.read_alone(mates, read)?;
            }
        } else if let Some(call) = self.calls_for_help.pop() {
            self.help(mesh, mates, call);
        }
        // Each has one try, so that a peer that is stuck blocks no other.
        for _ in 0..self.unsent.len() {
            let mut unsent = self.unsent.pop_front().expect("each try puts one back at most");
            let has_left = match unsent.kind {
                CHUNK => self.stream(mesh, unsent.peer, &mut unsent.note),
                kind => send_note(mesh, unsent.peer, kind, unsent.note, &[]),
            };
            if has_left {
                completions.extend(unsent.completion);
            } else {
                self.unsent.push_back(unsent);
            }
        }
        completions.append(&mut self.completions);
        self.has_work = self.has_copy_to_make() || !self.unsent.is_empty();
        Ok(())
    }

    fn has_copy_to_make(&self) -> bool {
        !self.due.is_empty() || !self.calls_for_help.is_empty()
    }

    fn read_alone(&mut self, mates: &mut dyn Mates, read: Read) -> Result<(), Fault> {
        if read.copy(mates)? {
            self.end(&read);
        } else {
            self.queue(read.peer, ASK, read.note(), None);
            self.streamed.insert(read.completion.op, read);
        }
        Ok(())
    }

    /// Sends the next chunks of what `ask` has asked for. Returns whether all have left.
    fn stream(&mut self, mesh: &mut Mesh, peer: u32, ask: &mut Note) -> bool {
        for _ in 0..CHUNKS_A_POLL {
            let len = CHUNK_BYTES.min(ask.len as usize);
            let start = RemoteKey { address: ask.address, key: 0 }.pointer();
            // SAFETY: this port has offered or published these bytes, and keeps them until the asker has had them all.
            let bytes = unsafe { std::slice::from_raw_parts(start, len) };
            if len == 0 || !send_note(mesh, peer, CHUNK, *ask, bytes) {
                break;
            }
            ask.address += len as u64;
            ask.len -= len as u64;
            self.streamed_at = Some(Instant::now());
        }
        ask.len == 0
    }

    pub(crate) fn is_streaming(&self) -> bool {
        !(self.unsent.is_empty() && self.streamed.is_empty())
            && self.streamed_at.is_some_and(|at| at.elapsed() < STREAMING)
    }

    /// How long the port may sleep.
    pub(crate) fn longest_sleep(&self) -> Duration {
        if self.is_streaming() || self.has_copy_to_make() || !self.completions.is_empty() {
            Duration::ZERO
        } else if self.unsent.is_empty() {
            Duration::MAX
        } else {
            AWAITING_ROOM
        }
    }
}
