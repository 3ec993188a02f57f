//! Started receives, each of which fills the program's vector.
//!
//! The chunks of a message take their turns. One that has come is copied. One that is still at its sender is fetched straight
//! to its place, if the fabric can do that. The fabric then has the vector, and the next chunk waits for it.

use std::collections::VecDeque;

use fabric_contract::Fault;
use fabric_contract::copying::copy_out;
use fabric_contract::limits::VECTORS_IN_FLIGHT;
use slab::Slab;

use super::receiving::{Body, Fate, PostedReceive};
use super::{Matcher, Preview, Selector, StreamId};
use crate::buffer::Vector;
use crate::engine::operations::{Goal, OperationId, Operations, Outcome};
use crate::protocol::wire::Envelope;
use crate::protocol::{Label, Protocol};

pub(super) struct Filling {
    operation: OperationId,
    item_type: u32,
    /// The vector, or the message that does not fit its type. It is `None` while the fabric has the vector.
    result: Option<Result<Vector, Preview>>,
    /// The first of the chunks that have been matched and are not in place, and the others.
    next_chunk: Option<usize>,
    later_chunks: VecDeque<usize>,
    is_fetching: bool,
}

#[derive(Default)]
pub(super) struct Fillings {
    open: Slab<Filling>,
    fetching: usize,
}

impl Fillings {
    pub(super) fn remove(&mut self, key: usize) -> Filling {
        let filling = self.open.remove(key);
        self.fetching -= usize::from(filling.is_fetching);
        filling
    }
}

impl Matcher {
    /// Claims the next message that fits, whether it has arrived or not. The operation ends with [`Outcome::Filled`].
    pub(crate) fn start_filling(
        &mut self,
        protocol: &mut Protocol,
        operations: &mut Operations,
        from: Selector,
        item_type: u32,
        vector: Vector,
    ) -> Result<OperationId, Fault> {
        self.cuts.check(protocol, from)?;
        let operation = operations.start(Goal::Receive(from));
        let filling = self.fillings.open.insert(Filling {
            operation,
            item_type,
            result: Some(Ok(vector)),
            next_chunk: None,
            later_chunks: VecDeque::new(),
            is_fetching: false,
        });
        let receive = PostedReceive { operation, item_type, filling: Some(filling) };
        while let Some(chunk) = self.unexpected.pop_front(from) {
            let is_last = self.messages[chunk].is_last();
            self.give(protocol, operations, chunk, receive)?;
            if is_last {
                return Ok(operation);
            }
        }
        self.post(protocol, operations, from, receive);
        Ok(operation)
    }

    /// Ends a started receive with a message that is still in its packet, if that is its turn and it fits. Returns whether it has.
    #[inline(always)]
    pub(crate) fn fill_in_place(
        &mut self,
        protocol: &mut Protocol,
        operations: &mut Operations,
        peer: u32,
        envelope: &Envelope,
        body: &[u8],
    ) -> bool {
        let Some(label) = Label::of(envelope) else { return false };
        let from = Selector::of(peer, label);
        let Some(PostedReceive { item_type, filling: Some(key), .. }) = self.posted.front(from)
        else {
            return false;
        };
        let Some(foretold) =
            self.next_in_turn(protocol, from, item_type).filter(|next| !next.is_chunk())
        else {
            return false;
        };
        let Some(Ok(vector)) = &mut self.fillings.open[key].result else { return false };
        let mut take = |body: &[u8], _| {
            vector.resize(body.len()).then(|| copy_out(vector.bytes(0..body.len()), body)).is_some()
        };
        if !foretold.offer(envelope, body, &mut take) {
            return false;
        }
        self.posted.pop_front(from);
        self.streams.get(from.stream()).inflow.receives -= 1;
        self.count_taken_in_place(protocol, from, envelope, body.len());
        self.end_filling(operations, key);
        true
    }

    /// Queues a chunk that has just been matched. The first gives the vector its length.
    pub(super) fn add_to_filling(&mut self, protocol: &Protocol, key: usize, chunk: usize) {
        if self.messages[chunk].offset == 0 {
            let preview = self.preview_of(chunk, self.fillings.open[key].item_type);
            let filling = &mut self.fillings.open[key];
            let Some(Ok(vector)) = &mut filling.result else {
                unreachable!("a receive starts with its vector")
            };
            if preview.foreign_type.is_some() || !vector.resize(preview.len) {
                filling.result = Some(Err(preview));
            } else if self.receives_anywhere
                && preview.len > protocol.eager_bytes()
                && self.fillings.fetching < VECTORS_IN_FLIGHT
            {
                filling.is_fetching = true;
                self.fillings.fetching += 1;
            }
        }
        let filling = &mut self.fillings.open[key];
        let body = &mut self.messages[chunk].body;
        if let (true, &Body::Announced(offer)) = (filling.is_fetching, &*body) {
            *body = Body::Reserved(offer);
        }
        match filling.next_chunk {
            None => filling.next_chunk = Some(chunk),
            Some(_) => filling.later_chunks.push_back(chunk),
        }
    }

    /// Puts chunks in their places until one has to be waited for, and ends the receive after the last.
    pub(super) fn fill(
        &mut self,
        protocol: &mut Protocol,
        operations: &mut Operations,
        key: usize,
    ) {
        while let Some(chunk) = self.fillings.open[key].next_chunk {
            let result = &mut self.fillings.open[key].result;
            let message = &mut self.messages[chunk];
            match message.body {
                Body::Announced(_) | Body::Pulling => return,
                Body::Reserved(offer) => {
                    let Some(Ok(vector)) = result.take() else {
                        unreachable!("a chunk is reserved for a vector")
                    };
                    message.body = Body::Pulling;
                    self.pulling.insert((message.selector().stream(), message.label.number), chunk);
                    return protocol.fetch_into(offer, vector, message.offset);
                }
                Body::Here(ref payload) => {
                    if let Some(Ok(vector)) = result {
                        copy_out(
                            vector.bytes(message.offset..message.offset + message.len),
                            payload,
                        );
                    }
                }
            }
            if self.end_chunk(operations, key, chunk) {
                return;
            }
        }
    }

    pub(super) fn handle_filled(
        &mut self,
        protocol: &mut Protocol,
        operations: &mut Operations,
        number: (StreamId, u32),
        vector: Vector,
    ) {
        let chunk = self.pulling.remove(&number).expect("only what was fetched comes");
        let Fate::Matched(PostedReceive { filling: Some(key), .. }) = self.messages[chunk].fate
        else {
            unreachable!("a chunk is fetched for a started receive")
        };
        self.fillings.open[key].result = Some(Ok(vector));
        if !self.end_chunk(operations, key, chunk) {
            self.fill(protocol, operations, key);
        }
    }

    /// Forgets a chunk that is in place. Returns whether that has ended the receive.
    fn end_chunk(&mut self, operations: &mut Operations, key: usize, chunk: usize) -> bool {
        if !self.messages.remove(chunk).is_last() {
            let filling = &mut self.fillings.open[key];
            filling.next_chunk = filling.later_chunks.pop_front();
            return false;
        }
        self.end_filling(operations, key);
        true
    }

    #[inline]
    fn end_filling(&mut self, operations: &mut Operations, key: usize) {
        let Filling { operation, result, .. } = self.fillings.remove(key);
        operations
            .end(operation, Outcome::Filled(result.expect("the fabric has given the vector back")));
    }
}
