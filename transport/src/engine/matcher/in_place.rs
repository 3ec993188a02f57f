//! Receiving a message where it lies in its packet.
//!
//! The matcher *foretells* the label of the message that a receive would get next. If that is what arrives, the receive reads it
//! at once, and the matcher only counts it. Any other message takes the usual way through the queues.

use super::receiving::types_match;
use super::{DECLARATION, HEADING, MARKER, Matcher, Selector};
use crate::protocol::wire::Envelope;
use crate::protocol::{Label, Protocol};

/// What a receive can take as it arrives.
#[derive(Clone, Copy)]
pub(crate) struct Foretold {
    label: Label,
    /// The length of the whole message if this is a chunk, and otherwise 0.
    chunked_bytes: usize,
}

impl Foretold {
    #[inline]
    pub(super) fn is_chunk(self) -> bool {
        self.chunked_bytes > 0
    }

    /// Offers `take` what has arrived, if it is this. Returns whether `take` has had it.
    #[inline(always)]
    pub(crate) fn offer(
        self,
        envelope: &Envelope,
        body: &[u8],
        take: &mut dyn FnMut(&[u8], usize) -> bool,
    ) -> bool {
        let is_it = Label::of(envelope).is_some_and(|sent| {
            sent == Label { item_type: sent.item_type, ..self.label }
                && sent.item_type != DECLARATION
                && sent.item_type != HEADING
                && sent.item_type != MARKER
                && types_match(sent.item_type, self.label.item_type)
        });
        is_it && take(body, self.chunked_bytes.max(body.len()))
    }
}

impl Matcher {
    /// The stream's next message or chunk, if a receive can take that as it arrives: no earlier message fits, no earlier
    /// receive waits, and that message ends no other wait.
    #[inline(always)]
    pub(crate) fn foretell(
        &mut self,
        protocol: &Protocol,
        from: Selector,
        item_type: u32,
    ) -> Option<Foretold> {
        if self.unexpected.has_any(from) || self.posted.has_any(from) {
            return None;
        }
        self.next_in_turn(protocol, from, item_type)
    }

    /// The stream's next message or chunk, unless its arrival has more to do than to end one receive.
    #[inline(always)]
    pub(super) fn next_in_turn(
        &mut self,
        protocol: &Protocol,
        from: Selector,
        item_type: u32,
    ) -> Option<Foretold> {
        if self.cuts.cause(protocol, from).is_some() {
            return None;
        }
        let inflow = &self.streams.get(from.stream()).inflow;
        let Selector { class, context, tag, .. } = from;
        let label = Label { class, number: inflow.next_number, context, tag, item_type };
        let foretold = Foretold {
            label,
            chunked_bytes: if inflow.unchunked.is_empty() { 0 } else { inflow.unchunked.end },
        };
        (inflow.overtaking.is_empty() && inflow.end.is_none() && inflow.era == self.cuts.era)
            .then_some(foretold)
    }

    /// The receive has read that message from its packet.
    #[inline(always)]
    pub(crate) fn count_taken_in_place(
        &mut self,
        protocol: &mut Protocol,
        from: Selector,
        envelope: &Envelope,
        len: usize,
    ) {
        protocol.count_taken_in_place(from.peer, envelope, from.class, len);
        let inflow = &mut self.streams.get(from.stream()).inflow;
        inflow.next_number = inflow.next_number.wrapping_add(1);
        if inflow.unchunked.is_empty() {
            inflow.taken.messages += 1;
        } else {
            inflow.taken.messages += u64::from(inflow.unchunked.start == 0);
            inflow.unchunked.start += len;
        }
        inflow.count_taken(protocol, from.stream(), len, false, self.held_cost);
    }
}
