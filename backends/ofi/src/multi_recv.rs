//! When a multi-receive buffer may be posted again.
//!
//! The flag `FI_MULTI_RECV` of a completion should say so. But libfabric 1.17's TCP providers set it on the message that
//! lies last in the buffer, although a message in front of that one may still be arriving from a slower peer. They leave
//! no gaps between messages, so the buffer is whole once the lengths of its messages add up.

/// What has arrived in one buffer.
#[derive(Default)]
pub(crate) struct Filling {
    arrived_bytes: usize,
    /// Where the farthest message ends.
    end: usize,
    /// The provider will match no more messages to the buffer.
    is_closed: bool,
}

impl Filling {
    /// Counts a completion. Returns whether it is the buffer's last.
    pub(crate) fn handle_completion(&mut self, offset: usize, len: usize, closes: bool) -> bool {
        self.arrived_bytes += len;
        self.end = self.end.max(offset + len);
        self.is_closed |= closes;
        self.is_closed && self.arrived_bytes == self.end
    }
}
