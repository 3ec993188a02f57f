//! The sender's half of a stream.

use std::collections::VecDeque;

use super::inviting::Invitation;
use super::receiving::Message;
use super::{
    ALLOWANCE_BYTES, ALLOWED_MESSAGES, DECLARATION, HEADING, HELD_BYTES, MARKER, Matcher, PADDED,
    Receipt, Selector, Stream, StreamId, cost,
};
use crate::Payload;
use crate::engine::operations::{Goal, OperationId, Operations, Outcome};
use crate::message::item_type::ANY_TYPE;
use crate::protocol::wire::{Class, total_len};
use crate::protocol::{Injector, Label, Protocol, Watermark};
use fabric_contract::Fault;

/// The data of a message that is being sent.
pub(crate) enum Outgoing<'a> {
    /// It is copied, unless it can go straight into packets.
    Borrowed(&'a [u8]),
    Owned(Payload),
}

impl Outgoing<'_> {
    #[inline]
    pub(crate) fn bytes(&self) -> &[u8] {
        match self {
            Self::Borrowed(bytes) => bytes,
            Self::Owned(payload) => payload,
        }
    }

    fn into_payload(self, protocol: &mut Protocol) -> Result<Payload, Fault> {
        match self {
            Self::Borrowed(bytes) => protocol.copy_body(bytes),
            Self::Owned(payload) => Ok(payload),
        }
    }
}

/// A message that the protocol has had no room for.
struct Unsent {
    label: Label,
    payload: Payload,
    is_announced: bool,
    departure: Option<OperationId>,
}

#[derive(Default)]
pub(super) struct Outflow {
    pub(super) next_number: u32,
    /// All that has been sent, and what the receiver has taken of it.
    cost: u64,
    messages: u64,
    receipt: Receipt,
    unsent: VecDeque<Unsent>,
    /// The short messages that operations wait for, oldest first.
    departing: VecDeque<(Watermark, OperationId)>,
    declared: Vec<u32>,
    /// What is left of a message that is being sent in chunks.
    unchunked_bytes: usize,
    pub(super) invitation: Invitation,
    pub(super) is_probed: bool,
    /// That of its last marker.
    era: u32,
}

impl Outflow {
    pub(super) fn handle_receipt(&mut self, receipt: Receipt) {
        if receipt.serial > self.receipt.serial {
            self.receipt = receipt;
        }
    }

    /// Moves to `taken` the operations that `is_wanted` picks. Their messages still leave.
    pub(super) fn take_departures(
        &mut self,
        is_wanted: impl Fn(OperationId) -> bool,
        taken: &mut Vec<OperationId>,
    ) {
        taken.extend(
            self.unsent
                .iter_mut()
                .filter_map(|unsent| unsent.departure.take_if(|operation| is_wanted(*operation))),
        );
        taken.extend(
            self.departing
                .iter()
                .map(|departing| departing.1)
                .filter(|&operation| is_wanted(operation)),
        );
        self.departing.retain(|departing| !is_wanted(departing.1));
    }

    /// Whether the receiver needs no declaration of the type.
    #[inline]
    #[expect(
        clippy::manual_contains,
        reason = "that sets up a vector loop, and a stream has few types"
    )]
    fn knows(&self, item_type: u32) -> bool {
        item_type == ANY_TYPE || self.declared.iter().any(|&declared| declared == item_type)
    }

    pub(super) fn has_unsent(&self) -> bool {
        !self.unsent.is_empty()
    }

    #[inline]
    pub(super) fn count(&mut self, len: usize) {
        self.cost += cost(len);
        // A heading has counted for all its chunks.
        if self.unchunked_bytes > 0 {
            self.unchunked_bytes -= len;
        } else {
            self.messages += 1;
        }
    }

    #[inline]
    fn has_allowance(&self) -> bool {
        let is_near = self.cost - self.receipt.cost < ALLOWANCE_BYTES
            || self.messages - self.receipt.messages < ALLOWED_MESSAGES;
        is_near && !self.receipt.is_throttled
    }

    #[inline]
    pub(super) fn label(&mut self, to: Selector, item_type: u32) -> Label {
        let number = self.next_number;
        self.next_number = number.wrapping_add(1);
        Label { class: to.class, number, context: to.context, tag: to.tag, item_type }
    }
}

/// How far a message has got.
#[derive(Clone, Copy)]
enum Stage {
    /// It was for this port itself.
    Arrived,
    Queued,
    InPackets(Watermark),
    /// It has this number in its stream.
    Announced(u32),
}

/// A message that has just been sent.
#[derive(Clone, Copy)]
pub(crate) struct Sent {
    to: Selector,
    stage: Stage,
    /// Whether a blocking send may return now. If not, its receiver is too far behind, or this port holds too much.
    pub(crate) is_buffered: bool,
}

impl Sent {
    /// Whether it waits for something that only polling can bring.
    #[inline]
    pub(crate) fn needs_polling(&self) -> bool {
        matches!(self.stage, Stage::Queued | Stage::Announced(_))
    }
}

impl Matcher {
    /// Writes a message into packets, unless it is too long or anything holds it up. Returns whether it has.
    #[inline(always)]
    pub(crate) fn send_directly(
        &mut self,
        protocol: &mut Protocol,
        to: Selector,
        item_type: u32,
        pieces: &[&[u8]],
        fabric: &mut impl Injector,
    ) -> bool {
        let Some(Stream { outflow, .. }) = self.streams.find(to.stream()) else { return false };
        let label = Label {
            class: to.class,
            number: outflow.next_number,
            context: to.context,
            tag: to.tag,
            item_type,
        };
        let is_sent = to.peer != self.me
            && outflow.unsent.is_empty()
            && outflow.has_allowance()
            && outflow.knows(item_type)
            && outflow.era == self.cuts.era
            && self.cuts.cause(protocol, to).is_none()
            && protocol.send_matched_directly(to.peer, label, pieces, fabric);
        if is_sent {
            outflow.count(total_len(pieces));
            outflow.next_number = label.number.wrapping_add(1);
        }
        is_sent
    }

    /// Sends a message of items with this type's id. It never waits.
    #[inline(never)]
    pub(crate) fn send(
        &mut self,
        protocol: &mut Protocol,
        operations: &mut Operations,
        to: Selector,
        item_type: u32,
        data: Outgoing<'_>,
    ) -> Result<Sent, Fault> {
        self.cuts.check(protocol, to)?;
        if to.peer == self.me {
            return self.send_to_self(protocol, operations, to, item_type, data);
        }
        self.introduce(protocol, to, item_type)?;
        let len = data.bytes().len();
        let outflow = &mut self.streams.get(to.stream()).outflow;
        let has_allowance = outflow.has_allowance();
        let is_chunk = outflow.unchunked_bytes > 0;
        outflow.count(len);
        let is_buffered = has_allowance && self.kept_cost < HELD_BYTES;
        let is_announced = is_chunk || !has_allowance || len > protocol.eager_bytes();
        let (item_type, data) = if is_announced && len == 0 {
            (PADDED, Outgoing::Borrowed(&[0]))
        } else {
            (item_type, data)
        };
        let label = outflow.label(to, item_type);
        let stage = self.start(protocol, to.stream(), label, data, is_announced)?;
        Ok(Sent { to, stage, is_buffered })
    }

    /// Starts a message of `len` bytes to another port. The next sends on its stream must be for its chunks, none
    /// of which is empty. Returns whether it is [buffered](Sent::is_buffered).
    pub(crate) fn send_heading(
        &mut self,
        protocol: &mut Protocol,
        to: Selector,
        item_type: u32,
        len: usize,
    ) -> Result<bool, Fault> {
        self.cuts.check(protocol, to)?;
        self.introduce(protocol, to, item_type)?;
        let outflow = &mut self.streams.get(to.stream()).outflow;
        let is_buffered = outflow.has_allowance() && self.kept_cost < HELD_BYTES;
        outflow.messages += 1;
        outflow.unchunked_bytes = len;
        let label = outflow.label(Selector { tag: len as u32, ..to }, HEADING);
        self.start(protocol, to.stream(), label, Outgoing::Borrowed(&[]), false)?;
        Ok(is_buffered)
    }

    #[inline(never)]
    fn send_to_self(
        &mut self,
        protocol: &mut Protocol,
        operations: &mut Operations,
        to: Selector,
        item_type: u32,
        data: Outgoing<'_>,
    ) -> Result<Sent, Fault> {
        let stream = self.streams.get(to.stream());
        stream.inflow.era = self.cuts.era;
        let label = stream.outflow.label(to, item_type);
        let message = Message::arrived(self.me, label, data.into_payload(protocol)?);
        self.handle_message(protocol, operations, message)?;
        Ok(Sent { to, stage: Stage::Arrived, is_buffered: true })
    }

    /// Sends what must come before a message of this type.
    #[inline]
    fn introduce(
        &mut self,
        protocol: &mut Protocol,
        to: Selector,
        item_type: u32,
    ) -> Result<(), Fault> {
        let outflow = &mut self.streams.get(to.stream()).outflow;
        let is_known = outflow.knows(item_type);
        if std::mem::replace(&mut outflow.era, self.cuts.era) != self.cuts.era {
            outflow.unchunked_bytes = 0;
            let label = outflow.label(Selector { tag: self.cuts.era, ..to }, MARKER);
            self.start(protocol, to.stream(), label, Outgoing::Borrowed(&[]), false)?;
        }
        if is_known { Ok(()) } else { self.declare(protocol, to, item_type) }
    }

    /// The declaration is a message of the stream, so it is known by the time the type is compared.
    #[cold]
    fn declare(
        &mut self,
        protocol: &mut Protocol,
        to: Selector,
        item_type: u32,
    ) -> Result<(), Fault> {
        let outflow = &mut self.streams.get(to.stream()).outflow;
        outflow.declared.push(item_type);
        let label = outflow.label(Selector { tag: item_type, ..to }, DECLARATION);
        let description = Outgoing::Owned(self.types.describe(item_type).into());
        self.start(protocol, to.stream(), label, description, false).map(drop)
    }

    /// Hands a message to the protocol, or else queues it.
    #[inline]
    fn start(
        &mut self,
        protocol: &mut Protocol,
        id: StreamId,
        label: Label,
        data: Outgoing<'_>,
        is_announced: bool,
    ) -> Result<Stage, Fault> {
        let len = data.bytes().len();
        let outflow = &mut self.streams.get(id).outflow;
        let is_accepted = outflow.unsent.is_empty()
            && protocol.accept_matched(id.peer(), if is_announced { 0 } else { len });
        if is_accepted && !is_announced {
            return Ok(Stage::InPackets(protocol.send_matched(id.peer(), label, data.bytes())));
        }
        self.kept_cost += cost(len);
        let payload = data.into_payload(protocol)?;
        if is_accepted {
            return protocol
                .announce_matched(id.peer(), label, payload)
                .map(|()| Stage::Announced(label.number));
        }
        outflow.unsent.push_back(Unsent { label, payload, is_announced, departure: None });
        self.unsent += 1;
        Ok(Stage::Queued)
    }

    /// Drops the messages that wait in the stream of a lost peer.
    pub(super) fn forget_unsent(&mut self, outflow: Outflow) {
        self.unsent -= outflow.unsent.len();
        self.kept_cost -=
            outflow.unsent.iter().map(|unsent| cost(unsent.payload.len())).sum::<u64>();
    }

    /// Sends what the protocol now has room for.
    pub(super) fn send_unsent(
        &mut self,
        protocol: &mut Protocol,
        id: StreamId,
    ) -> Result<(), Fault> {
        while let Some(stream) = self.streams.find(id)
            && let Some(next) = stream.outflow.unsent.front()
            && protocol
                .accept_matched(id.peer(), if next.is_announced { 0 } else { next.payload.len() })
            && let Some(Unsent { label, payload, is_announced, departure }) =
                stream.outflow.unsent.pop_front()
        {
            self.unsent -= 1;
            let stage = if is_announced {
                protocol.announce_matched(id.peer(), label, payload)?;
                Stage::Announced(label.number)
            } else {
                self.kept_cost -= cost(payload.len());
                Stage::InPackets(protocol.send_matched(id.peer(), label, &payload))
            };
            if let Some(operation) = departure {
                self.end_on_departure(id, stage, operation);
            }
        }
        Ok(())
    }

    /// An operation that ends when the message has left, unless it has. No input may have been served since it was sent.
    #[inline]
    pub(crate) fn departure(
        &mut self,
        protocol: &mut Protocol,
        operations: &mut Operations,
        sent: Sent,
    ) -> Option<OperationId> {
        match sent.stage {
            Stage::Arrived => return None,
            Stage::InPackets(mark) if protocol.has_left(sent.to.peer, mark) => return None,
            _ => {}
        }
        let operation = operations.start(Goal::Send(sent.to));
        self.end_on_departure(sent.to.stream(), sent.stage, operation);
        Some(operation)
    }

    /// The same for a message that was [sent directly](Self::send_directly), at any time since.
    pub(crate) fn departure_of_direct(
        &mut self,
        protocol: &mut Protocol,
        operations: &mut Operations,
        to: Selector,
    ) -> Option<OperationId> {
        let stage = Stage::InPackets(Watermark::NEVER_HELD);
        self.departure(protocol, operations, Sent { to, stage, is_buffered: true })
    }

    pub(super) fn departure_of_announced(
        &mut self,
        operations: &mut Operations,
        to: Selector,
        number: u32,
    ) -> OperationId {
        let operation = operations.start(Goal::Send(to));
        self.end_on_departure(to.stream(), Stage::Announced(number), operation);
        operation
    }

    fn end_on_departure(&mut self, id: StreamId, stage: Stage, operation: OperationId) {
        let outflow = &mut self.streams.get(id).outflow;
        match stage {
            Stage::Arrived => unreachable!("a message that has arrived needs no operation"),
            Stage::Queued => {
                outflow.unsent.back_mut().expect("the message is the last in its queue").departure =
                    Some(operation)
            }
            Stage::Announced(number) => _ = self.offered.insert((id, number), operation),
            Stage::InPackets(mark) => {
                self.departing.extend(outflow.departing.is_empty().then_some(id));
                outflow.departing.push_back((mark, operation));
            }
        }
    }

    pub(super) fn handle_taken(
        &mut self,
        operations: &mut Operations,
        key: (StreamId, u32),
        len: usize,
    ) {
        self.kept_cost -= cost(len);
        if let Some(operation) = self.offered.remove(&key) {
            operations.end(operation, Outcome::Nothing);
        }
    }

    /// Says so if ordered messages to this peer wait for their receives, since it has buffered all that it will.
    pub(crate) fn describe_held_back(&self, protocol: &Protocol, to: Selector) -> Option<String> {
        let outflow = &self.streams.peek(to.stream())?.outflow;
        (to.class == Class::Ordered && !outflow.has_allowance()).then(|| {
            format!("its sends wait, since {} buffers no more than 2 MiB of them: receive them, or use `start_send`", protocol.address(to.peer))
        })
    }

    /// Ends the operations of the short messages that have left.
    pub(super) fn end_departures(&mut self, protocol: &mut Protocol, operations: &mut Operations) {
        self.departing.retain(|&id| {
            let departing = &mut self.streams.get(id).outflow.departing;
            while let Some(&(mark, operation)) = departing.front()
                && protocol.has_left(id.peer(), mark)
            {
                departing.pop_front();
                operations.end(operation, Outcome::Nothing);
            }
            !departing.is_empty()
        });
    }
}
