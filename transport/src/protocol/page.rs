//! Packets in the making.
//!
//! Records are appended to a *page*, which becomes a packet when it leaves, with no copy. A page grows only as far as
//! its records need, so a port that has a few bytes waiting for each of many peers holds little.

use std::collections::VecDeque;

use super::wire::{CHECKSUM_BYTES, HEADER_BYTES, Head, RECORD_BYTES, total_len};

/// What the pages that wait for reuse may come to.
const SPARE_BYTES: usize = 2 << 20;

/// A page passes through several queues on its way out, which as one word it does in a register.
pub(crate) type Page = Box<Contents>;

/// Room for a header, and then records.
#[derive(Clone, Default)]
pub(crate) struct Contents {
    pub(crate) bytes: Vec<u8>,
    /// What its records take of a window, while it waits for credit.
    pub(crate) cost: u32,
    /// The messages that start in it, while it waits for credit.
    pub(crate) messages: u32,
    /// Whether it holds the result of a wave, which some event waits for.
    pub(crate) holds_result: bool,
}

/// Makes and reuses the pages of a port.
pub(super) struct Pages {
    /// The most that a page may hold before its checksum.
    room_bytes: usize,
    spare: Vec<Page>,
    spare_bytes: usize,
    /// The bytes of the records in all pages that have not left.
    pub(super) queued_bytes: usize,
}

impl Pages {
    pub(super) fn new(packet_bytes: usize) -> Self {
        Self {
            room_bytes: packet_bytes - CHECKSUM_BYTES,
            spare: Vec::new(),
            spare_bytes: 0,
            queued_bytes: 0,
        }
    }

    /// The largest body that a record can have.
    pub(super) fn body_bytes(&self) -> usize {
        self.room_bytes - HEADER_BYTES - RECORD_BYTES
    }

    #[inline(always)]
    pub(super) fn take(&mut self) -> Page {
        let page = self.spare.pop().unwrap_or_else(|| {
            Box::new(Contents { bytes: vec![0; HEADER_BYTES], ..Contents::default() })
        });
        self.spare_bytes = self.spare_bytes.saturating_sub(page.bytes.capacity());
        page
    }

    /// Takes back a page that has left, and has no checksum any more.
    #[inline(always)]
    pub(super) fn recycle(&mut self, mut page: Page) {
        self.queued_bytes -= page.bytes.len() - HEADER_BYTES;
        if self.spare_bytes < SPARE_BYTES {
            self.spare_bytes += page.bytes.capacity();
            page.bytes.truncate(HEADER_BYTES);
            page.cost = 0;
            page.messages = 0;
            page.holds_result = false;
            self.spare.push(page);
        }
    }

    /// A page with one record.
    #[inline(always)]
    pub(super) fn with_record(&mut self, head: &Head, pieces: &[&[u8]]) -> Page {
        let mut page = self.take();
        head.write_pieces(pieces, &mut page.bytes);
        self.queued_bytes += page.bytes.len() - HEADER_BYTES;
        page
    }

    /// Appends a record to the last of `queue`, if that has room and `may_share`, or else to a new page.
    #[inline(always)]
    pub(super) fn append<'a>(
        &mut self,
        queue: &'a mut VecDeque<Page>,
        head: &Head,
        pieces: &[&[u8]],
        may_share: impl FnOnce(&Page) -> bool,
    ) -> &'a mut Page {
        let record_bytes = RECORD_BYTES + total_len(pieces);
        if !matches!(queue.back(), Some(page) if page.bytes.len() + record_bytes <= self.room_bytes && may_share(page))
        {
            queue.push_back(self.take());
        }
        let page = queue.back_mut().expect("the queue has a page");
        let before = page.bytes.len();
        head.write_pieces(pieces, &mut page.bytes);
        self.queued_bytes += page.bytes.len() - before;
        page
    }
}
