//! The receiver's half of a stream.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use super::{
    ALLOWANCE_BYTES, ALLOWED_MESSAGES, DECLARATION, HEADING, HELD_BYTES, MARKER, Matcher, Notice,
    PADDED, Receipt, Selector, StreamId, cost,
};
use crate::Payload;
use crate::engine::operations::{Goal, OperationId, Operations, Outcome};
use crate::message::item_type::ANY_TYPE;
use crate::protocol::{IncomingOffer, Label, Protocol, out_of_turn};
use crate::schedule::Received;
use fabric_contract::Fault;

/// A receipt is sent once so much has been taken since the last.
const RECEIPT_EVERY_BYTES: u64 = 256 << 10;

pub(super) enum Body {
    Here(Payload),
    Announced(IncomingOffer),
    /// It is to be fetched into a started receive's vector, in its turn.
    Reserved(IncomingOffer),
    Pulling,
}

/// What becomes of a message once its payload is here.
#[derive(Clone, Copy)]
pub(super) enum Fate {
    /// It waits for a receive. If it is held, its payload counts against the bounds.
    Unexpected {
        is_held: bool,
    },
    Matched(PostedReceive),
    /// The port has closed.
    Discarded,
}

/// A message, or one chunk of it.
pub(super) struct Message {
    peer: u32,
    pub(super) label: Label,
    pub(super) len: usize,
    /// Where it starts in the whole message, and the length of that.
    pub(super) offset: usize,
    pub(super) whole_bytes: usize,
    pub(super) body: Body,
    pub(super) fate: Fate,
}

impl Message {
    #[inline]
    fn new(peer: u32, label: Label, len: usize, body: Body) -> Self {
        let fate = Fate::Unexpected { is_held: false };
        Self { peer, label, len, offset: 0, whole_bytes: len, body, fate }
    }

    #[inline]
    pub(super) fn arrived(peer: u32, label: Label, payload: Payload) -> Self {
        Self::new(peer, label, payload.len(), Body::Here(payload))
    }

    pub(super) fn announced(peer: u32, label: Label, offer: IncomingOffer) -> Self {
        let len = if label.item_type == PADDED { 0 } else { offer.len() };
        Self::new(peer, label, len, Body::Announced(offer))
    }

    /// The messages that it counts for.
    #[inline]
    fn count(&self) -> u64 {
        u64::from(self.offset == 0)
    }

    #[inline]
    pub(super) fn is_last(&self) -> bool {
        self.offset + self.len == self.whole_bytes
    }

    #[inline]
    pub(super) fn selector(&self) -> Selector {
        Selector::of(self.peer, self.label)
    }
}

/// A receive that has been started.
#[derive(Clone, Copy)]
pub(super) struct PostedReceive {
    pub(super) operation: OperationId,
    pub(super) item_type: u32,
    /// Its key among the fillings, if it has a vector. Any other takes one chunk alone, and is posted only once that has come.
    pub(super) filling: Option<usize>,
}

#[derive(Default)]
pub(super) struct Inflow {
    pub(super) next_number: u32,
    /// The messages that have overtaken another, by number.
    pub(super) overtaking: BTreeMap<u32, Message>,
    /// The bytes of the last heading's message whose chunks have not come.
    pub(super) unchunked: Range<usize>,
    /// The announced messages that a receive has matched. They are pulled first.
    pub(super) wanted: VecDeque<usize>,
    /// Those that were unexpected, each with its number. An entry is stale once its message has been matched.
    pub(super) unpulled: VecDeque<(usize, u32)>,
    pub(super) pulls: usize,
    /// The unexpected messages whose payloads are here or on their way.
    pub(super) held_cost: u64,
    held_messages: u64,
    /// What receives have taken, and the cost in the last receipt.
    pub(super) taken: Receipt,
    told_cost: u64,
    /// The receives that are posted.
    pub(super) receives: usize,
    pub(super) has_probed: bool,
    /// Once the sender has closed, the number after its last message's.
    pub(super) end: Option<u32>,
    /// That of its last marker.
    pub(super) era: u32,
}

impl Inflow {
    /// The sender may have given up a message between its chunks.
    pub(super) fn begin_era(&mut self, era: u32) {
        self.era = era;
        let unchunked = std::mem::take(&mut self.unchunked);
        self.taken.messages += u64::from(unchunked.start == 0 && unchunked.end > 0);
    }

    pub(super) fn has_allowance(&self) -> bool {
        self.held_cost < ALLOWANCE_BYTES || self.held_messages < ALLOWED_MESSAGES
    }

    #[inline]
    pub(super) fn has_ended(&self) -> bool {
        self.end == Some(self.next_number)
    }

    /// A receive has had `len` bytes, which `taken.messages` counts already. `held_cost` is that of the whole port.
    #[inline(always)]
    pub(super) fn count_taken(
        &mut self,
        protocol: &mut Protocol,
        id: StreamId,
        len: usize,
        is_own: bool,
        held_cost: u64,
    ) {
        self.taken.cost += cost(len);
        let is_throttled =
            self.taken.is_throttled && self.held_messages > 0 && held_cost > HELD_BYTES / 2;
        let is_due = self.taken.cost - self.told_cost >= RECEIPT_EVERY_BYTES
            || is_throttled != self.taken.is_throttled;
        if is_due && !is_own {
            self.send_receipt(protocol, id, is_throttled);
        }
    }

    #[inline(never)]
    fn send_receipt(&mut self, protocol: &mut Protocol, id: StreamId, is_throttled: bool) {
        self.taken.serial += 1;
        self.taken.is_throttled = is_throttled;
        self.told_cost = self.taken.cost;
        Notice::Receipt { class: id.class(), receipt: self.taken }.send(protocol, id.peer());
    }
}

/// What a receive would get.
pub(crate) struct Preview {
    pub(crate) len: usize,
    /// The length of its next chunk, which is all of most messages.
    pub(crate) chunk_bytes: usize,
    /// The type of its items, in words, if that does not match the receive's.
    pub(crate) foreign_type: Option<Box<str>>,
}

/// What has become of a receive.
pub(crate) enum Matched {
    Now(Received),
    /// This ends with the message.
    Later(OperationId),
}

impl Matcher {
    /// Takes a message or its announcement, in any order.
    #[inline]
    pub(super) fn handle_message(
        &mut self,
        protocol: &mut Protocol,
        operations: &mut Operations,
        mut message: Message,
    ) -> Result<(), Fault> {
        let id = message.selector().stream();
        let inflow = &mut self.streams.get(id).inflow;
        if message.label.number != inflow.next_number {
            inflow.overtaking.insert(message.label.number, message);
            return Ok(());
        }
        loop {
            self.admit(protocol, operations, message)?;
            let inflow = &mut self.streams.get(id).inflow;
            inflow.next_number = inflow.next_number.wrapping_add(1);
            if inflow.has_ended() {
                self.fail_hopeless_receives(protocol, operations, id);
                return Ok(());
            }
            match inflow.overtaking.remove(&inflow.next_number) {
                Some(next) => message = next,
                None => return Ok(()),
            }
        }
    }

    /// Takes a message in its turn.
    #[inline]
    fn admit(
        &mut self,
        protocol: &mut Protocol,
        operations: &mut Operations,
        mut message: Message,
    ) -> Result<(), Fault> {
        if let (DECLARATION, Body::Here(text)) = (message.label.item_type, &message.body) {
            self.types.declare(message.label.tag, String::from_utf8_lossy(text).into());
            return Ok(());
        }
        let selector = message.selector();
        let id = selector.stream();
        if message.label.item_type == MARKER {
            return self.handle_marker(protocol, operations, id, message.label.tag);
        }
        let Inflow { unchunked, era, .. } = &mut self.streams.get(id).inflow;
        let is_rejected = self.cuts.rejects(protocol, selector, *era);
        if message.label.item_type == HEADING {
            *unchunked = 0..message.label.tag as usize;
            return Ok(());
        }
        if unchunked.start < unchunked.end {
            if message.len > unchunked.len() {
                return Err(out_of_turn(id.peer()));
            }
            message.offset = unchunked.start;
            message.whole_bytes = unchunked.end;
            unchunked.start += message.len;
        }
        let number = message.label.number;
        let is_here = matches!(message.body, Body::Here(_));
        let is_last = message.is_last();
        let key = self.messages.insert(message);
        if is_rejected {
            return self.drop_message(protocol, key);
        }
        let receive =
            if is_last { self.posted.pop_front(selector) } else { self.posted.front(selector) };
        if let Some(receive) = receive {
            self.streams.get(id).inflow.receives -= usize::from(is_last);
            return self.give(protocol, operations, key, receive);
        }
        if self.is_closed {
            return self.discard(protocol, key);
        }
        self.unexpected.push_back(selector, key);
        if !is_here {
            self.streams.get(id).inflow.unpulled.push_back((key, number));
            return self.pull(protocol, id);
        }
        self.hold(key);
        let inflow = &mut self.streams.get(id).inflow;
        if self.held_cost > HELD_BYTES && !inflow.taken.is_throttled && id.peer() != self.me {
            inflow.send_receipt(protocol, id, true);
        }
        Ok(())
    }

    /// Counts an unexpected message against the bounds.
    #[inline]
    pub(super) fn hold(&mut self, key: usize) {
        let message = &mut self.messages[key];
        message.fate = Fate::Unexpected { is_held: true };
        let inflow = &mut self.streams.get(message.selector().stream()).inflow;
        inflow.held_cost += cost(message.len);
        inflow.held_messages += message.count();
        self.held_cost += cost(message.len);
    }

    #[inline]
    pub(super) fn give(
        &mut self,
        protocol: &mut Protocol,
        operations: &mut Operations,
        key: usize,
        receive: PostedReceive,
    ) -> Result<(), Fault> {
        if let Some(filling) = receive.filling {
            self.add_to_filling(protocol, filling, key);
        }
        self.claim(protocol, key, Fate::Matched(receive))?;
        self.conclude(protocol, operations, key);
        Ok(())
    }

    /// Gives a message to a receive, or discards it. That lets its sender go on, and has its payload pulled.
    #[inline]
    pub(super) fn claim(
        &mut self,
        protocol: &mut Protocol,
        key: usize,
        fate: Fate,
    ) -> Result<(), Fault> {
        let message = &mut self.messages[key];
        let id = message.selector().stream();
        let inflow = &mut self.streams.get(id).inflow;
        if let Fate::Unexpected { is_held: true } = std::mem::replace(&mut message.fate, fate) {
            inflow.held_cost -= cost(message.len);
            inflow.held_messages -= message.count();
            self.held_cost -= cost(message.len);
        }
        inflow.taken.messages += message.count();
        inflow.count_taken(protocol, id, message.len, id.peer() == self.me, self.held_cost);
        if matches!(message.body, Body::Announced(_)) {
            inflow.wanted.push_back(key);
        }
        if inflow.wanted.is_empty() && inflow.unpulled.is_empty() {
            Ok(())
        } else {
            self.pull(protocol, id)
        }
    }

    /// Lets go of a message that has been claimed, if its payload is here.
    #[inline]
    pub(super) fn conclude(
        &mut self,
        protocol: &mut Protocol,
        operations: &mut Operations,
        key: usize,
    ) {
        match (self.messages[key].fate, &self.messages[key].body) {
            (Fate::Matched(PostedReceive { filling: Some(filling), .. }), _) => {
                self.fill(protocol, operations, filling)
            }
            (Fate::Matched(receive), Body::Here(_)) => {
                let received = self.remove(key, receive.item_type);
                operations.end(receive.operation, Outcome::Message(received));
            }
            (Fate::Discarded, Body::Here(_)) => _ = self.messages.remove(key),
            _ => {}
        }
    }

    #[inline]
    fn remove(&mut self, key: usize, item_type: u32) -> Received {
        let Message { label, body: Body::Here(payload), .. } = self.messages.remove(key) else {
            unreachable!("a message is removed with its payload")
        };
        Received { payload, foreign_type: self.foreign_type(label.item_type, item_type) }
    }

    #[inline]
    fn foreign_type(&self, sent: u32, wanted: u32) -> Option<Box<str>> {
        (!types_match(sent, wanted)).then(|| self.types.describe(sent).into())
    }

    /// The oldest message that fits and that no receive has matched, if there is one.
    #[inline]
    pub(crate) fn preview(&self, from: Selector, item_type: u32) -> Option<Preview> {
        Some(self.preview_of(self.unexpected.front(from)?, item_type))
    }

    #[inline]
    pub(super) fn preview_of(&self, key: usize, item_type: u32) -> Preview {
        let message = &self.messages[key];
        Preview {
            len: message.whole_bytes,
            chunk_bytes: message.len,
            foreign_type: self.foreign_type(message.label.item_type, item_type),
        }
    }

    /// Whether the sender has closed and its last message has come, or else is cut off.
    #[inline]
    pub(crate) fn has_ended(&mut self, protocol: &Protocol, from: Selector) -> bool {
        self.streams.get(from.stream()).inflow.has_ended()
            || self.cuts.cause(protocol, from).is_some()
    }

    /// Claims the next message that fits, whether it has arrived or not, or else the next chunk of one.
    #[inline]
    pub(crate) fn receive(
        &mut self,
        protocol: &mut Protocol,
        operations: &mut Operations,
        from: Selector,
        item_type: u32,
    ) -> Result<Matched, Fault> {
        self.cuts.check(protocol, from)?;
        let key = self.unexpected.pop_front(from);
        if let Some(key) = key
            && matches!(self.messages[key].body, Body::Here(_))
        {
            self.claim(protocol, key, Fate::Discarded)?;
            return Ok(Matched::Now(self.remove(key, item_type)));
        }
        let operation = operations.start(Goal::Receive(from));
        let receive = PostedReceive { operation, item_type, filling: None };
        match key {
            Some(key) => self.claim(protocol, key, Fate::Matched(receive))?,
            None => self.post(protocol, operations, from, receive),
        }
        Ok(Matched::Later(operation))
    }

    #[inline]
    pub(super) fn post(
        &mut self,
        protocol: &Protocol,
        operations: &mut Operations,
        from: Selector,
        receive: PostedReceive,
    ) {
        self.posted.push_back(from, receive);
        self.streams.get(from.stream()).inflow.receives += 1;
        self.fail_hopeless_receives(protocol, operations, from.stream());
    }

    /// Claims the next message that fits, if its payload of `len` bytes is still at its sender. The caller fetches that.
    pub(crate) fn claim_announced(
        &mut self,
        protocol: &mut Protocol,
        from: Selector,
        len: usize,
    ) -> Result<Option<IncomingOffer>, Fault> {
        let Some(key) = self.unexpected.front(from) else { return Ok(None) };
        let message = &mut self.messages[key];
        let Body::Announced(offer) = message.body else { return Ok(None) };
        if [offer.len(), message.len] != [len; 2] {
            return Ok(None);
        }
        message.body = Body::Pulling;
        self.unexpected.pop_front(from);
        self.claim(protocol, key, Fate::Discarded)?;
        self.messages.remove(key);
        Ok(Some(offer))
    }
}

#[inline]
pub(super) fn types_match(sent: u32, wanted: u32) -> bool {
    sent == wanted || wanted == ANY_TYPE || [ANY_TYPE, PADDED].contains(&sent)
}
