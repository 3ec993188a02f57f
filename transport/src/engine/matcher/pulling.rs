//! When the payloads of announced messages are pulled into the port's memory.

use fabric_contract::Fault;

use super::receiving::{Body, Fate, Message};
use super::{HELD_BYTES, Matcher, StreamId};
use crate::Payload;
use crate::engine::operations::Operations;
use crate::protocol::Protocol;

/// The payloads of one stream that may be on their way here at once.
const MOST_PULLS: usize = 16;

impl Matcher {
    /// Pulls the payloads that receives wait for, and then the oldest others that there is room for.
    #[inline(never)]
    pub(super) fn pull(&mut self, protocol: &mut Protocol, id: StreamId) -> Result<(), Fault> {
        while self.streams.get(id).inflow.pulls < MOST_PULLS
            && let Some(key) =
                self.streams.get(id).inflow.wanted.pop_front().or_else(|| self.next_to_hold(id))
        {
            let message = &mut self.messages[key];
            let Body::Announced(offer) = std::mem::replace(&mut message.body, Body::Pulling) else {
                unreachable!("a payload is pulled once")
            };
            self.pulling.insert((id, message.label.number), key);
            self.streams.get(id).inflow.pulls += 1;
            protocol.pull(offer)?;
        }
        Ok(())
    }

    /// Pulls what was left for a call that has ended since.
    #[inline]
    pub(super) fn pull_deferred(&mut self, protocol: &mut Protocol) -> Result<(), Fault> {
        match self.deferred.take_if(|deferred| self.imminent != Some(*deferred)) {
            Some(deferred) => self.pull(protocol, deferred.stream()),
            None => Ok(()),
        }
    }

    /// The oldest unexpected announcement, if there is room for its payload. It then counts as held.
    fn next_to_hold(&mut self, id: StreamId) -> Option<usize> {
        let inflow = &mut self.streams.get(id).inflow;
        let key = loop {
            let &(key, number) = inflow.unpulled.front()?;
            let is_it = |message: &Message| {
                let is_unexpected = matches!(message.fate, Fate::Unexpected { is_held: false });
                is_unexpected && message.selector().stream() == id && message.label.number == number
            };
            if self.messages.get(key).is_some_and(is_it) {
                break key;
            }
            inflow.unpulled.pop_front();
        };
        let is_allowed = inflow.has_allowance() || self.messages[key].offset > 0;
        if !is_allowed || self.held_cost >= HELD_BYTES {
            return None;
        }
        let is_free_to_defer = self.deferred.is_none_or(|deferred| deferred.stream() == id);
        if is_free_to_defer && self.imminent == Some(self.messages[key].selector()) {
            self.deferred = self.imminent;
            return None;
        }
        inflow.unpulled.pop_front();
        self.hold(key);
        Some(key)
    }

    pub(super) fn handle_pulled(
        &mut self,
        protocol: &mut Protocol,
        operations: &mut Operations,
        (id, number): (StreamId, u32),
        payload: Payload,
    ) -> Result<(), Fault> {
        let key = self.pulling.remove(&(id, number)).expect("only what was pulled comes");
        let message = &mut self.messages[key];
        message.body = Body::Here(if message.len == 0 { ().into() } else { payload });
        self.conclude(protocol, operations, key);
        self.streams.get(id).inflow.pulls -= 1;
        self.pull(protocol, id)
    }
}
