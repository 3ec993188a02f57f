//! The driver's part in sending and receiving matched messages.
//!
//! A blocking receive mostly waits for the very next message of its sender. If that fits one packet, the receive reads it
//! *in place*: from the fabric's buffer, with no copy and no queue between. Any other message goes through the matcher.

use fabric_contract::{Fabric, Fault};

use super::driver::{Driver, Wait};
use super::matcher::{Outgoing, Selector};
use super::operations::OperationId;
use crate::protocol::Label;

/// When the sender wants to know that its message has left.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Departure {
    Always,
    /// Only if its receiver is too far behind for it to be buffered.
    UnlessBuffered,
}

impl<B: Fabric> Driver<B> {
    /// Returns the operation to wait for, if there is one.
    #[inline]
    pub(super) fn send_matched(
        &mut self,
        to: Selector,
        item_type: u32,
        data: Outgoing<'_>,
        departure: Departure,
    ) -> Result<Option<OperationId>, Fault> {
        let matcher = &mut self.services.matcher;
        let sent = match matcher.send_at_once(&mut self.protocol, to, item_type, data.bytes()) {
            Some(sent) => sent,
            None => matcher.send(
                &mut self.protocol,
                &mut self.services.operations,
                to,
                item_type,
                data,
            )?,
        };
        self.transmit()?;
        let mut operation = None;
        if departure == Departure::Always || !sent.is_buffered {
            operation = self.services.matcher.departure(
                &mut self.protocol,
                &mut self.services.operations,
                sent,
            );
        }
        if sent.needs_polling() {
            self.absorb()?;
        }
        Ok(operation)
    }

    /// Waits for the next message that fits, and returns whether `take` has had it in place. If not, the matcher has that
    /// message, or knows that none will come, or has an earlier receive for it.
    #[inline]
    pub(super) fn receive_in_place(
        &mut self,
        from: Selector,
        item_type: u32,
        wait: &mut Wait<'_>,
        take: &mut dyn FnMut(&[u8]) -> bool,
    ) -> Result<bool, Fault> {
        self.keep_up(Some(wait))?;
        loop {
            self.serve()?;
            if !self.services.matcher.is_clear(from) {
                return Ok(false);
            }
            if !self.link.has_record() {
                self.advance(None, wait)?;
                // A tick may have given the matcher the message, and read on.
                if !self.link.has_record()
                    || self.protocol.has_work_for_services()
                    || !self.services.matcher.is_clear(from)
                {
                    continue;
                }
            }
            let Some((peer, envelope, body)) = self.link.next_message() else {
                self.take_other_record(None)?;
                continue;
            };
            let matcher = &mut self.services.matcher;
            if let Some(label) = Label::of(&envelope)
                && matcher.is_next(from, item_type, peer, label)
                && take(body)
            {
                self.protocol.count_taken_in_place(peer, &envelope, label, body.len());
                matcher.count_taken_in_place(&mut self.protocol, from, body.len());
                return Ok(true);
            }
            self.protocol.handle_message(peer, envelope, body, None)?;
            self.transmit()?;
        }
    }
}
