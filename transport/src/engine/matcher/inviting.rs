//! When a sender may lend the fabric its own slice.
//!
//! A send cannot be taken back, so a call that has lent its slice cannot return until the receiver has read it. It therefore lends
//! only to a receiver that is sure to do so at once:
//!
//! 1. The sender starts the message with a short chunk, which is a copy.
//! 2. A blocking receive that has taken that chunk *invites* the rest.
//! 3. The sender announces the rest as one chunk, which the fabric moves from slice to slice.
//!
//! A sender that is not invited in time copies further chunks, and lends what is left if an invitation comes later.

use fabric_contract::SliceLending;

use super::{Matcher, Notice, Selector, cost};
use crate::engine::operations::{OperationId, Operations};
use crate::protocol::Protocol;

/// What a sender knows of its receiver's invitations.
#[derive(Default)]
pub(super) struct Invitation {
    /// The number of the first chunk of the latest slice that may be lent.
    opening: u32,
    is_for_that: bool,
    /// Whether a sender has waited for one in vain, and none has come since.
    was_missed: bool,
}

impl Invitation {
    /// `wanted` is the number of the next chunk that the receiver takes, and `next` that of the next message to be sent.
    pub(super) fn handle_invitation(&mut self, wanted: u32, next: u32) {
        let after_opening = |number: u32| number.wrapping_sub(self.opening);
        // An invitation that is late wants a chunk of an earlier message.
        self.is_for_that |= (1..=after_opening(next)).contains(&after_opening(wanted));
        self.was_missed = false;
    }
}

impl Matcher {
    pub(crate) fn lending(&self) -> SliceLending {
        self.lending
    }

    /// Invites the rest of a message of `whole_bytes`, if its sender might lend that. The caller has taken a chunk of it, and
    /// takes the others with no wait for anything else.
    pub(crate) fn invite(&mut self, protocol: &mut Protocol, from: Selector, whole_bytes: usize) {
        if !self.expects(from) || whole_bytes < self.lending.least_bytes(true) {
            return;
        }
        let wanted = match self.unexpected.front(from) {
            Some(key) => self.messages[key].label.number,
            None => self.streams.get(from.stream()).inflow.next_number,
        };
        Notice::Invitation { class: from.class, wanted }.send(protocol, from.peer);
    }

    /// The next message is the first chunk of a slice that may be lent.
    pub(crate) fn note_opening(&mut self, to: Selector) {
        let outflow = &mut self.streams.get(to.stream()).outflow;
        outflow.invitation.opening = outflow.next_number;
        outflow.invitation.is_for_that = false;
    }

    /// Whether the rest of that slice has been invited.
    pub(crate) fn is_invited(&self, to: Selector) -> bool {
        self.streams.peek(to.stream()).is_some_and(|stream| stream.outflow.invitation.is_for_that)
    }

    /// Whether an invitation is worth a wait. If so, it is not again until one has come.
    pub(crate) fn may_await_invitation(&mut self, to: Selector) -> bool {
        !std::mem::replace(&mut self.streams.get(to.stream()).outflow.invitation.was_missed, true)
    }

    /// Announces the rest of an invited message, unless something holds it up. The operation ends once the fabric has let go
    /// of the loan, which the caller must give to the link.
    pub(crate) fn send_lent(
        &mut self,
        protocol: &mut Protocol,
        operations: &mut Operations,
        to: Selector,
        item_type: u32,
        rest: &[u8],
    ) -> Option<OperationId> {
        let outflow = &mut self.streams.get(to.stream()).outflow;
        if outflow.has_unsent() || !protocol.accept_matched(to.peer, 0) {
            return None;
        }
        outflow.count(rest.len());
        let label = outflow.label(to, item_type);
        self.kept_cost += cost(rest.len());
        protocol.announce_lent(to.peer, label, rest);
        Some(self.departure_of_announced(operations, to, label.number))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_invitation_counts_only_for_the_message_whose_chunk_it_wants() {
        let opening = u32::MAX;
        let is_invited = |wanted| {
            let mut invitation = Invitation { opening, ..Invitation::default() };
            invitation.handle_invitation(wanted, 1);
            invitation.is_for_that
        };
        assert_eq!([0, 1].map(is_invited), [true; 2]);
        assert_eq!([opening - 5, opening, 2].map(is_invited), [false; 3]);
    }
}
