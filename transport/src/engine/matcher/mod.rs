//! The matcher: messages that keep their order, and wait for a receive that names their sender and tag.
//!
//! Ordered messages and collectives both use it. Between two ports each class has a *stream*, whose messages are
//! numbered, since the fabric keeps no order. Whatever arrives is taken at once, in any call, because the message that
//! is wanted may lie behind it. A hash table finds a message's receive, or a receive's message, in constant time.
//!
//! Memory stays bounded, and yet a receive can always get its message:
//!
//! 1. While the receiver is less than [`ALLOWANCE_BYTES`] behind, a message is *buffered*. A short one travels at once. A
//!    long one is announced, and the receiver pulls it as soon as it can.
//! 2. Beyond that, every message is only announced. The receiver pulls it when a receive matches it, or when it has room.
//! 3. The receiver tells how far it has come with a `Receipt`. If it holds [`HELD_BYTES`] from all its peers together,
//!    a receipt also throttles the sender, who then announces everything.
//!
//! A long ordered message may come in *chunks*, so that its sender's copy overlaps its journey. A *heading* gives its length,
//! and each chunk follows as a message of the stream. Together they count as one.
//!
//! A blocking call may say that it is about to receive a long message into its own slice. That message is then not pulled
//! early, into memory that it would have to be copied from. It may also [invite](inviting) the sender to lend its own slice.
//!
//! A receive whose sender has closed would wait for ever. So a port that waits sends one `Probe`, which the peer answers
//! when it closes, with the number of its last message.

mod cutting_off;
mod filling;
mod in_place;
mod inviting;
mod pulling;
mod queues;
mod receiving;
mod sending;
mod unmatched;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use slab::Slab;

use super::operations::{OperationId, Operations};
use crate::message::item_type::TypeTable;
use crate::protocol::wire::{CONTROL_BYTES, Class};
use crate::protocol::{Label, MATCHED, MatcherInput, Protocol, fault};
use crate::{Error, Event};
use fabric_contract::{Fault, SliceLending};
use filling::Fillings;
pub(crate) use in_place::Foretold;
use queues::Queues;
use receiving::{Inflow, Message, PostedReceive};
pub(crate) use receiving::{Matched, Preview};
use sending::Outflow;
pub(crate) use sending::Outgoing;

/// How far a receiver may be behind one sender before that only announces. It lets 2 MiB pass, whatever the sizes.
const ALLOWANCE_BYTES: u64 = 5 << 19;
/// So many messages may be buffered, however long they are.
const ALLOWED_MESSAGES: u64 = 2;
/// What a port holds of messages that no receive has matched, and of its own that have not left.
const HELD_BYTES: u64 = 256 << 20;
/// What a message counts for beyond its payload.
const OVERHEAD_BYTES: u64 = 64;

/// These stand in the place of a type. A declaration has a type's id as its tag, and its description as its payload.
const DECLARATION: u32 = 1;
/// An empty message that is announced has one byte, which is not the program's.
const PADDED: u32 = 2;
/// A heading has the length of its message as its tag, and no payload.
const HEADING: u32 = 3;
/// A marker has the era of the messages after it as its tag.
const MARKER: u32 = 4;

fn cost(len: usize) -> u64 {
    len as u64 + OVERHEAD_BYTES
}

/// What a message and its receive have in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Selector {
    pub(crate) peer: u32,
    pub(crate) class: Class,
    /// It keeps channels, and groups, apart.
    pub(crate) context: u32,
    pub(crate) tag: u32,
}

impl Selector {
    #[inline]
    fn of(peer: u32, Label { class, context, tag, .. }: Label) -> Self {
        Self { peer, class, context, tag }
    }

    #[inline]
    fn stream(self) -> StreamId {
        StreamId::new(self.peer, self.class)
    }
}

/// Names a stream at one of its ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct StreamId(u32);

impl StreamId {
    #[inline]
    fn new(peer: u32, class: Class) -> Self {
        Self(2 * peer + class as u32)
    }

    fn peer(self) -> u32 {
        self.0 / 2
    }

    fn class(self) -> Class {
        if self.0.is_multiple_of(2) { Class::Ordered } else { Class::Collective }
    }
}

/// Both directions between this port and one other.
#[derive(Default)]
struct Stream {
    outflow: Outflow,
    inflow: Inflow,
}

/// The streams of a port, each made on first use.
struct Streams {
    /// For each stream, one more than its index in `known` and `states`, or zero. Its pages are untouched until used.
    table: Vec<u32>,
    known: Vec<StreamId>,
    states: Vec<Stream>,
}

impl Streams {
    #[inline(always)]
    fn get(&mut self, id: StreamId) -> &mut Stream {
        let index = self.index_of(id);
        if index < self.states.len() { &mut self.states[index] } else { self.add(id) }
    }

    /// It is past all states if the stream has none.
    #[inline(always)]
    fn index_of(&self, id: StreamId) -> usize {
        (self.table[id.0 as usize] as usize).wrapping_sub(1)
    }

    #[cold]
    fn add(&mut self, id: StreamId) -> &mut Stream {
        self.known.push(id);
        self.states.push(Stream::default());
        self.table[id.0 as usize] = self.known.len() as u32;
        self.states.last_mut().expect("it has just been pushed")
    }

    fn peek(&self, id: StreamId) -> Option<&Stream> {
        self.states.get(self.index_of(id))
    }

    #[inline]
    fn find(&mut self, id: StreamId) -> Option<&mut Stream> {
        let index = self.index_of(id);
        self.states.get_mut(index)
    }
}

/// What a receiver has taken of a stream, since the port opened.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Receipt {
    /// Receipts may overtake each other, and the latest holds.
    serial: u64,
    cost: u64,
    messages: u64,
    is_throttled: bool,
}

/// What matchers tell each other outside their streams.
#[derive(Serialize, Deserialize)]
enum Notice<'a> {
    Receipt {
        class: Class,
        receipt: Receipt,
    },
    Probe {
        class: Class,
    },
    /// A blocking receive waits for the chunk with this number, and for the rest of its message.
    Invitation {
        class: Class,
        wanted: u32,
    },
    /// The sender has closed, and this would be the number of its next message.
    Closed {
        class: Class,
        next_number: u32,
    },
    /// Declares a type for a mailbox.
    Type {
        id: u32,
        description: &'a str,
    },
}

impl Notice<'_> {
    #[inline(never)]
    fn send(&self, protocol: &mut Protocol, peer: u32) {
        let mut room = [0; CONTROL_BYTES / 2];
        protocol
            .send_notice(peer, postcard::to_slice(self, &mut room).expect("every notice is short"));
    }
}

pub(crate) struct Matcher {
    me: u32,
    /// Whether the fabric can put a payload straight into the program's memory.
    receives_anywhere: bool,
    lending: SliceLending,
    pub(crate) types: TypeTable,
    streams: Streams,

    /// The messages that have arrived in their turn, and that no receive has had.
    messages: Slab<Message>,
    unexpected: Queues<usize>,
    posted: Queues<PostedReceive>,
    fillings: Fillings,
    /// The messages whose payloads are on their way, by stream and number.
    pulling: FxHashMap<(StreamId, u32), usize>,
    /// The cost of the unexpected messages whose payloads are here or on their way.
    held_cost: u64,
    /// What a blocking call is about to receive into its own slice, and what has not been pulled because of such a call.
    imminent: Option<Selector>,
    deferred: Option<Selector>,

    /// The operations that end when an announced message is taken.
    offered: FxHashMap<(StreamId, u32), OperationId>,
    /// The streams with operations that end when a short message has left.
    departing: Vec<StreamId>,
    /// The messages that the protocol has had no room for, and the cost of those and of the announced ones.
    unsent: usize,
    kept_cost: u64,

    cuts: cutting_off::Cuts,
    is_closed: bool,
}

impl Matcher {
    pub(crate) fn new(
        me: u32,
        peers: u32,
        receives_anywhere: bool,
        lending: SliceLending,
    ) -> Result<Self, Error> {
        Ok(Self {
            me,
            receives_anywhere,
            lending: if receives_anywhere { lending } else { SliceLending::NEVER },
            types: TypeTable::default(),
            streams: Streams {
                table: crate::buffer::table(2 * peers)?,
                known: Vec::new(),
                states: Vec::new(),
            },
            messages: Slab::new(),
            unexpected: Queues::default(),
            posted: Queues::default(),
            fillings: Fillings::default(),
            pulling: FxHashMap::default(),
            held_cost: 0,
            imminent: None,
            deferred: None,
            offered: FxHashMap::default(),
            departing: Vec::new(),
            unsent: 0,
            kept_cost: 0,
            cuts: Default::default(),
            is_closed: false,
        })
    }

    /// Says which long message a blocking call is about to receive into its own slice, or that none is any more.
    pub(crate) fn expect(&mut self, from: Option<Selector>) {
        self.imminent = from.filter(|_| self.receives_anywhere);
    }

    pub(crate) fn expects(&self, from: Selector) -> bool {
        self.imminent == Some(from)
    }

    /// Whether [`serve`](Self::serve) may have work that no input announces.
    #[inline]
    pub(crate) fn is_restless(&self) -> bool {
        !self.departing.is_empty() || (self.deferred.is_some() && self.deferred != self.imminent)
    }

    /// Takes what the protocol has for it. Returns whether there was anything.
    #[inline]
    pub(crate) fn serve(
        &mut self,
        protocol: &mut Protocol,
        operations: &mut Operations,
    ) -> Result<bool, Fault> {
        let mut has_worked = false;
        self.pull_deferred(protocol)?;
        while let Some(input) = protocol.poll_matcher_input() {
            has_worked = true;
            match input {
                MatcherInput::Arrived { peer, .. }
                | MatcherInput::Announced { peer, .. }
                | MatcherInput::Pulled { peer, .. }
                    if protocol.losses().has(peer) => {}
                MatcherInput::Arrived { peer, label, payload } => {
                    self.handle_message(
                        protocol,
                        operations,
                        Message::arrived(peer, label, payload),
                    )?;
                }
                MatcherInput::Announced { peer, label, offer } => {
                    self.handle_message(
                        protocol,
                        operations,
                        Message::announced(peer, label, offer),
                    )?;
                }
                MatcherInput::Pulled { peer, label, payload } => {
                    self.handle_pulled(protocol, operations, key_of(peer, label), payload)?;
                }
                MatcherInput::Filled { peer, label, vector } => {
                    self.handle_filled(protocol, operations, key_of(peer, label), vector)
                }
                MatcherInput::Taken { peer, label, len } => {
                    self.handle_taken(operations, key_of(peer, label), len)
                }
                MatcherInput::Notice { peer, bytes } => {
                    self.handle_notice(protocol, operations, peer, &bytes)?
                }
            }
        }
        while protocol.has_event(MATCHED)
            && let Some(event) = protocol.poll_event(MATCHED)?
        {
            has_worked = true;
            if let Event::Room { to } = event {
                let peer = protocol.number_of(to);
                self.send_unsent(protocol, StreamId::new(peer, Class::Collective))?;
                self.send_unsent(protocol, StreamId::new(peer, Class::Ordered))?;
            }
        }
        if !self.departing.is_empty() {
            self.end_departures(protocol, operations);
        }
        Ok(has_worked)
    }

    #[inline(never)]
    fn handle_notice(
        &mut self,
        protocol: &mut Protocol,
        operations: &mut Operations,
        peer: u32,
        bytes: &[u8],
    ) -> Result<(), Fault> {
        let malformed = |_| {
            fault(Error::Fabric(format!("{} has sent a malformed notice", protocol.address(peer))))
        };
        match postcard::from_bytes(bytes).map_err(malformed)? {
            Notice::Receipt { class, receipt } => {
                self.streams.get(StreamId::new(peer, class)).outflow.handle_receipt(receipt);
            }
            Notice::Probe { class } => {
                let id = StreamId::new(peer, class);
                self.streams.get(id).outflow.is_probed = true;
                self.answer_probe(protocol, id);
            }
            Notice::Invitation { class, wanted } => {
                let outflow = &mut self.streams.get(StreamId::new(peer, class)).outflow;
                outflow.invitation.handle_invitation(wanted, outflow.next_number);
            }
            Notice::Closed { class, next_number } => {
                let id = StreamId::new(peer, class);
                self.streams.get(id).inflow.end = Some(next_number);
                self.fail_hopeless_receives(protocol, operations, id);
            }
            Notice::Type { id, description } => self.types.declare(id, description.into()),
        }
        Ok(())
    }

    /// Declares a type to a peer outside any stream, if it is known here.
    pub(crate) fn announce_type(&self, protocol: &mut Protocol, peer: u32, id: u32) {
        if let Some(description) = self.types.find(id) {
            Notice::Type { id, description }.send(protocol, peer);
        }
    }

    fn answer_probe(&mut self, protocol: &mut Protocol, id: StreamId) {
        let outflow = &self.streams.get(id).outflow;
        if self.is_closed && outflow.is_probed {
            Notice::Closed { class: id.class(), next_number: outflow.next_number }
                .send(protocol, id.peer());
        }
    }

    /// Probes the peers that receives wait for. `awaited` is that of a blocking receive.
    pub(crate) fn tick(&mut self, protocol: &mut Protocol, awaited: Option<Selector>) {
        let awaited = awaited.map(Selector::stream);
        awaited.inspect(|&id| _ = self.streams.get(id));
        for index in 0..self.streams.known.len() {
            let id = self.streams.known[index];
            let inflow = &mut self.streams.get(id).inflow;
            let is_awaited = inflow.receives > 0 || awaited == Some(id);
            if is_awaited
                && id.peer() != self.me
                && !std::mem::replace(&mut inflow.has_probed, true)
            {
                Notice::Probe { class: id.class() }.send(protocol, id.peer());
            }
        }
    }

    /// Whether the protocol has had every message that was sent here.
    pub(crate) fn is_drained(&self) -> bool {
        self.unsent == 0
    }

    /// Counts the messages that no receive will match as lost, and tells the peers that wait that no more will come.
    pub(crate) fn close(&mut self, protocol: &mut Protocol) -> Result<(), Fault> {
        self.is_closed = true;
        for index in 0..self.streams.known.len() {
            self.answer_probe(protocol, self.streams.known[index]);
        }
        self.discard_unexpected(protocol)
    }
}

fn key_of(peer: u32, label: Label) -> (StreamId, u32) {
    (StreamId::new(peer, label.class), label.number)
}
