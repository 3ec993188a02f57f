//! Transfers that are larger than an adapter takes, which is 1 GiB on most and 8 MiB on some.
//!
//! Such a transfer moves as pieces, one after the other, under one context. The protocol sees the completion of the last. A
//! piece is as large as both adapters take.
//!
//! A receiver knows neither the length of a payload nor, in a wildcard receive, its sender. So the tag tells. The first piece
//! has the payload's own tag, and each but the last adds [`MORE`], which receives ignore. Later pieces also carry their
//! number, so that they match no receive but the one that is posted for them.

use std::collections::{HashMap, VecDeque};

use fabric_contract::{
    Access, Completion, Fault, LARGEST_PACKET_BYTES, Post, Posted, RemoteKey, Span, TagBits,
};

use super::Endpoint;
use crate::context::Role;
use crate::resources::Region;

/// The tag bit of a piece that another follows. Only `Lane::Ahead` has other uses for the bits from here up, and this back
/// end is never sent anything on that lane.
pub(super) const MORE: u64 = 1 << TagBits::BITS;
/// A piece's number counts in this.
const NEXT: u64 = MORE << 1;
/// A packet is never split, so an adapter must take this much.
pub(crate) const LEAST_PIECE_BYTES: usize = LARGEST_PACKET_BYTES;
/// How many of the lowest tag bits are used.
pub(crate) const TAG_BITS: u32 = NEXT.ilog2() + (i32::MAX as usize / LEAST_PIECE_BYTES).ilog2() + 1;

/// What a transfer does, and how its next piece is addressed.
#[derive(Clone, Copy)]
pub(super) enum Kind {
    Send { tag: u64 },
    Receive { tag: u64 },
    Access(Access, RemoteKey),
}

#[derive(Clone, Copy)]
struct Transfer {
    kind: Kind,
    post: Post,
    span: Span<Region>,
    piece_bytes: usize,
    moved_bytes: usize,
}

impl Transfer {
    fn piece(&self) -> Span<Region> {
        let len = self.piece_bytes.min(self.span.len - self.moved_bytes);
        Span { start: self.span.start.wrapping_add(self.moved_bytes), len, ..self.span }
    }

    fn is_at_last_piece(&self) -> bool {
        self.span.len - self.moved_bytes <= self.piece_bytes
    }

    /// Moves past a piece that has ended. Returns whether another follows.
    fn advance(&mut self, received_tag: u64, received_bytes: usize) -> bool {
        let mut moved_bytes = self.piece().len;
        let mut has_more = !self.is_at_last_piece();
        match &mut self.kind {
            Kind::Send { tag } => *tag += NEXT,
            Kind::Access(_, target) => target.address += moved_bytes as u64,
            Kind::Receive { tag } => {
                *tag = (received_tag & !MORE) + NEXT;
                moved_bytes = moved_bytes.min(received_bytes);
                has_more = received_tag & MORE != 0;
            }
        }
        self.moved_bytes += moved_bytes;
        has_more
    }
}

/// The transfers that are, or may turn out to be, in pieces.
#[derive(Default)]
pub(super) struct Pieces {
    /// By operation.
    open: HashMap<u32, Transfer>,
    /// Those whose next piece waits to be posted.
    due: VecDeque<u32>,
}

impl Pieces {
    /// Notes a transfer, and returns its first piece.
    pub(super) fn open(
        &mut self,
        kind: Kind,
        post: Post,
        span: Span<Region>,
        piece_bytes: usize,
    ) -> Span<Region> {
        let transfer = Transfer { kind, post, span, piece_bytes, moved_bytes: 0 };
        self.open.insert(post.op, transfer);
        transfer.piece()
    }

    /// No further piece of the operation is posted.
    pub(super) fn forget(&mut self, op: u32) {
        self.open.remove(&op);
        self.due.retain(|&due| due != op);
    }

    /// The same for every operation with a peer.
    pub(super) fn abandon(&mut self, peer: u32) {
        self.open.retain(|_, transfer| transfer.post.peer != Some(peer));
        self.due.retain(|op| self.open.contains_key(op));
    }

    #[inline]
    pub(super) fn are_due(&self) -> bool {
        !self.due.is_empty()
    }

    /// A piece has ended, with this tag and length if it was received. Returns the completion of the whole, after the last.
    #[inline(never)]
    pub(super) fn handle_ended(&mut self, op: u32, tag: u64, len: usize) -> Option<Completion> {
        let transfer = self.open.get_mut(&op)?;
        if transfer.advance(tag, len) {
            self.due.push_back(op);
            return None;
        }
        Some(Completion::received(op, TagBits::tag(tag), self.open.remove(&op)?.moved_bytes))
    }
}

impl Endpoint {
    /// Starts a send or an access that is larger than `piece_bytes`.
    ///
    /// # Safety
    /// As for the whole.
    #[cold]
    pub(super) unsafe fn start_in_pieces(
        &mut self,
        kind: Kind,
        post: Post,
        span: Span<Region>,
        piece_bytes: usize,
    ) -> Result<Posted, Fault> {
        self.pieces.open(kind, post, span, piece_bytes);
        // SAFETY: the caller's duty.
        unsafe { self.post_piece(post.op) }
    }

    /// Gives one try to each piece that is due.
    #[cold]
    pub(super) fn post_due_pieces(&mut self) -> Result<(), Fault> {
        for _ in 0..self.pieces.due.len() {
            let op = self.pieces.due.pop_front().expect("each try puts one back at most");
            // SAFETY: the protocol has had no completion, so the operation is still pending.
            if unsafe { self.post_piece(op) }? == Posted::Again {
                self.pieces.due.push_back(op);
            }
        }
        Ok(())
    }

    /// # Safety
    /// The transfer's span is lent to this endpoint.
    unsafe fn post_piece(&mut self, op: u32) -> Result<Posted, Fault> {
        let transfer = self.pieces.open[&op];
        let post = transfer.post;
        let piece = transfer.piece();
        // SAFETY: the piece lies within the span, and that of an access within its target.
        unsafe {
            match transfer.kind {
                Kind::Send { tag } => {
                    let more = if transfer.is_at_last_piece() { 0 } else { MORE };
                    self.post_send(post, piece, tag | more, Role::Piece)
                }
                Kind::Receive { .. } if !self.claim_finds()? => Ok(Posted::Again),
                Kind::Receive { tag } => self.post_receive(post, piece, (tag, 0), 0),
                Kind::Access(access, target) => {
                    self.post_access(access, post, piece, target, Role::Piece)
                }
            }
        }
    }
}
