//! The operations on payloads: posting them, trying again, and what each gives back.

use std::time::Duration;

use fabric_contract::{Access, Completion, Fabric, Fault, Lane, Post, Posted, RemoteKey, Span};

use super::{Ended, Lent, Link, Local};
use crate::Buffer;
use crate::buffer::{LentData, LentRoom};
use crate::protocol::{Fetch, Source, Target, Transfer, TransferData, VectorFetch};

/// An operation on a payload.
pub(crate) enum PayloadOperation {
    Send(Transfer),
    /// A send from the program's slice. There is one at a time.
    SendLent(Transfer, LentData),
    Receive {
        peer: Option<u32>,
        lane: Lane,
        tag: u32,
        buffer: Buffer,
        target: Target,
    },
    /// A receive or a read into the program's slice. There is one at a time.
    Fill(Fetch, LentRoom),
    FillVector(VectorFetch),
    /// What is left of one whose loan was taken back. The fabric may yet report its end.
    TakenBack,
    Read {
        peer: u32,
        from: RemoteKey,
        len: usize,
        buffer: Buffer,
        target: Target,
    },
    Access {
        peer: u32,
        target: RemoteKey,
        local: Local,
        ticket: usize,
    },
}

impl PayloadOperation {
    pub(super) fn peer(&self) -> Option<u32> {
        match *self {
            Self::Send(Transfer { peer, .. })
            | Self::SendLent(Transfer { peer, .. }, _)
            | Self::Read { peer, .. }
            | Self::Access { peer, .. } => Some(peer),
            Self::Fill(fetch, _) | Self::FillVector(VectorFetch { fetch, .. }) => Some(fetch.peer),
            Self::Receive { peer, .. } => peer,
            Self::TakenBack => None,
        }
    }

    pub(super) fn end(self, completion: Completion) -> Ended {
        let (target, mut buffer, len) = match self {
            Self::Send(transfer) | Self::SendLent(transfer, _) => {
                return Ended::TransferSent(transfer);
            }
            Self::Fill(fetch, loan) => {
                return Ended::Filled(filled_bytes(fetch, loan.bytes().len(), completion));
            }
            Self::FillVector(mut into) => {
                let len = filled_bytes(into.fetch, into.room().len(), completion);
                return Ended::FilledVector(into, len);
            }
            Self::TakenBack => return Ended::Filled(0),
            Self::Access { ticket, local, .. } => return Ended::Accessed(ticket, local),
            Self::Receive { buffer, target, .. } => (target, buffer, completion.len),
            Self::Read { buffer, target, len, .. } => (target, buffer, len),
        };
        buffer.set_len(len.min(buffer.capacity()));
        Ended::Landed(target, completion.tag, buffer)
    }
}

impl<B: Fabric> Link<B> {
    /// Starts an operation on a payload, now or as soon as the fabric takes it.
    pub(crate) fn start(&mut self, bulk: PayloadOperation) -> Result<(), Fault> {
        let key = self.lent.bulks.insert(bulk);
        self.post(key)
    }

    /// Keeps the loan for the transfer that is to send it.
    pub(crate) fn keep_loan(&mut self, loan: LentData) {
        self.unsent_loan = Some(loan);
    }

    /// Ends the loan, if no transfer has taken it.
    pub(crate) fn drop_unsent_loan(&mut self) {
        self.unsent_loan = None;
    }

    pub(crate) fn start_transfer(&mut self, transfer: Transfer) -> Result<(), Fault> {
        match transfer.payload {
            TransferData::Pooled(_) => self.start(PayloadOperation::Send(transfer)),
            TransferData::Lent { .. } => match self.unsent_loan.take() {
                Some(loan) => self.start(PayloadOperation::SendLent(transfer, loan)),
                // The port has failed, and the loan was taken back.
                None => Ok(()),
            },
        }
    }

    fn post(&mut self, key: usize) -> Result<(), Fault> {
        let op = self.payload_op(key);
        let is_for_lost = self.lent.bulks[key].peer().is_some_and(|peer| self.is_lost(peer));
        match if is_for_lost { Ok(Posted::Done) } else { self.hand_over(key, op) } {
            Ok(Posted::Pending) => {}
            Ok(Posted::Done) => self.completions.push(Completion::sent(op)),
            Ok(Posted::Again) => self.unposted.push_back(key),
            Err(fault) => self.defer_loss(fault)?,
        }
        Ok(())
    }

    fn hand_over(&mut self, key: usize, op: u32) -> Result<Posted, Fault> {
        let Lent { registry, bulks, .. } = &mut *self.lent;
        let backend = &mut self.backend;
        match bulks[key] {
            PayloadOperation::Send(Transfer { peer, lane, tag, ref payload, .. }) => {
                let payload = payload.pooled().expect("any other is sent with its loan");
                let span = registry.span(backend, payload, payload.len())?;
                // SAFETY: `bulks` keeps the read-only payload until the operation completes.
                unsafe { backend.send(Post { op, lane, peer: Some(peer), tag }, span) }
            }
            PayloadOperation::SendLent(Transfer { peer, lane, tag, .. }, ref loan) => {
                let span = unregistered(loan.bytes().cast_mut());
                // SAFETY: `bulks` keeps the loan until the operation completes, or the back end gives it back. A send only reads.
                unsafe { backend.send(Post { op, lane, peer: Some(peer), tag }, span) }
            }
            PayloadOperation::Receive { peer, lane, tag, ref buffer, .. } => {
                let span = registry.span(backend, buffer.view(), buffer.capacity())?;
                // SAFETY: `bulks` keeps the buffer, unread, until the operation completes.
                unsafe { backend.receive(Post { op, lane, peer, tag }, span) }
            }
            PayloadOperation::Fill(fetch, ref loan) => {
                // SAFETY: `bulks` keeps the loan until the operation completes, or the back end gives it back.
                unsafe { fill(backend, op, fetch, loan.bytes()) }
            }
            PayloadOperation::FillVector(ref mut into) => {
                // SAFETY: `bulks` keeps the vector, untouched, until the operation completes.
                unsafe { fill(backend, op, into.fetch, into.room()) }
            }
            PayloadOperation::TakenBack => Ok(Posted::Pending),
            PayloadOperation::Read { peer, from, len, ref buffer, .. } => {
                let span = registry.span(backend, buffer.view(), len.min(buffer.capacity()))?;
                let post = Post { op, lane: Lane::Exact, peer: Some(peer), tag: 0 };
                // SAFETY: as for a receive, and the sender keeps its payload until it hears of the end.
                unsafe { backend.access(Access::Get, post, span, from) }
            }
            PayloadOperation::Access { peer, target, ref local, .. } => {
                let span = registry.span(backend, local.view(), local.view().len())?;
                let post = Post { op, lane: Lane::Exact, peer: Some(peer), tag: 0 };
                // SAFETY: `bulks` keeps the span until the operation completes, and `start_access` has checked the target.
                unsafe { backend.access(local.access(), post, span, target) }
            }
        }
    }

    /// Each has one try, so that a peer that is stuck blocks no other.
    #[inline(never)]
    pub(super) fn retry(&mut self) -> Result<(), Fault> {
        for _ in 0..self.unposted.len() {
            let key = self.unposted.pop_front().expect("each try puts one back at most");
            self.post(key)?;
        }
        Ok(())
    }

    /// Ends the loans of the program's slices, if any are out after a failure. Returns whether the fabric has let go.
    pub(crate) fn take_back_loans(&mut self, patience: Duration) -> bool {
        self.drop_unsent_loan();
        // The back end may drop packets meanwhile.
        self.skip_packet();
        self.lent_packet = None;
        let loans = self.lent.bulks.iter().filter(|(_, bulk)| {
            matches!(bulk, PayloadOperation::Fill(..) | PayloadOperation::SendLent(..))
        });
        let mut keys: Vec<_> = loans.map(|(key, _)| key).collect();
        // The send comes first. The receive can end meanwhile, where cancelling it would leave its own sender waiting.
        keys.sort_by_key(|&key| matches!(self.lent.bulks[key], PayloadOperation::Fill(..)));
        keys.into_iter().all(|key| self.take_back(key, patience))
    }

    fn take_back(&mut self, key: usize, patience: Duration) -> bool {
        let op = self.payload_op(key);
        if !self.backend.take_back(op, patience, &mut self.completions) {
            return false;
        }
        self.lent.bulks[key] = PayloadOperation::TakenBack;
        true
    }

    pub(crate) fn is_sending_payloads(&self) -> bool {
        self.lent.bulks.iter().any(
            |(_, bulk)| matches!(bulk, PayloadOperation::Send(send) if !self.is_lost(send.peer)),
        )
    }

    /// Whether a wildcard receive of a payload waits to be posted. A clear-to-send must not leave before it is, since
    /// libfabric 1.17's shm fails to match a wildcard with a message that came first.
    #[inline]
    pub(crate) fn has_unposted_wildcard(&self) -> bool {
        self.unposted.iter().any(|&key| {
            matches!(self.lent.bulks[key], PayloadOperation::Receive { lane: Lane::Pooled, .. })
        })
    }
}

fn unregistered<R: Default>(bytes: *mut [u8]) -> Span<R> {
    Span { start: bytes.cast(), len: bytes.len(), registration: R::default() }
}

/// Posts the receive or the read of a payload into memory that is not registered.
///
/// # Safety
/// As for [`Fabric::receive`]. `room` has the length of the payload, which its sender keeps until it hears of the end.
unsafe fn fill<B: Fabric>(
    backend: &mut B,
    op: u32,
    fetch: Fetch,
    room: *mut [u8],
) -> Result<Posted, Fault> {
    let span = unregistered(room);
    let post = Post { op, lane: Lane::Exact, peer: Some(fetch.peer), tag: 0 };
    // SAFETY: the caller's duty.
    unsafe {
        match fetch.source {
            Source::Receive { lane, tag } => backend.receive(Post { lane, tag, ..post }, span),
            Source::Read(from) => backend.access(Access::Get, post, span, from),
        }
    }
}

fn filled_bytes(fetch: Fetch, room_bytes: usize, completion: Completion) -> usize {
    match fetch.source {
        Source::Receive { .. } => completion.len.min(room_bytes),
        Source::Read(_) => room_bytes,
    }
}
