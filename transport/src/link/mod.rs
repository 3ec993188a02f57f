//! The safe layer over a back end: it makes every call to the fabric, and owns every buffer that the fabric is using.
//!
//! An operation's buffer moves in here when it is posted, and comes out when it has [`Ended`]. One that the fabric
//! refuses waits here for another try, but for a packet, which goes back to share more records.
#![allow(unsafe_code)]

mod attached;
mod exiting;
mod exposed;
mod handoff;
mod inbox;
mod registry;

use std::collections::VecDeque;
use std::mem::ManuallyDrop;
use std::time::{Duration, Instant};

use slab::Slab;

use crate::buffer::LentSlice;
use crate::protocol::wire::{Envelope, Head, Header};
use crate::protocol::{Fetch, Injector, Packet, Source, Target, Transfer, VectorFetch};
use crate::{Buffer, Config, Error, Pool, Shared};
use attached::Attached;
pub(crate) use attached::{AreaId, Local};
pub(crate) use exiting::unless_exiting;
use exposed::Exposed;
pub(crate) use exposed::{LentPart, Publication};
use fabric_contract::limits::PACKETS_IN_FLIGHT;
use fabric_contract::{
    Access, Capabilities, Completion, Fabric, Fault, Lane, Post, Posted, ProcessState, RemoteKey,
    Span,
};
pub(crate) use handoff::{Entered, Owner, Visit, Visitor};
use inbox::Inbox;
use registry::{Registry, Slots};

/// What has come of the fabric's work.
pub(crate) enum Arrival {
    /// A packet is in hand, for `next_record`.
    Packet(Header),
    /// An operation has ended, for `complete`.
    End(Completion),
}

/// What the end of an operation gives back.
pub(crate) enum Ended {
    PacketSent(Packet),
    TransferSent(Transfer),
    /// A payload with this tag has landed.
    Landed(Target, u32, Buffer),
    /// So many bytes have landed in the program's slice, whose loan has ended.
    Filled(usize),
    /// The same for the program's vector.
    FilledVector(VectorFetch, usize),
    /// The access to remote memory with this ticket has taken effect.
    Accessed(usize, Local),
}

/// What became of a packet.
pub(crate) enum Sending {
    Done(Packet),
    Pending,
    Refused(Packet),
}

/// An operation on a payload.
pub(crate) enum PayloadOperation {
    Send(Transfer),
    Receive {
        peer: Option<u32>,
        lane: Lane,
        tag: u32,
        buffer: Buffer,
        target: Target,
    },
    /// A receive or a read into the program's slice. There is one at a time.
    Fill(Fetch, LentSlice),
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

/// All memory that the fabric may be touching. It is leaked unless the back end lets go of it.
struct Lent<B: Fabric> {
    registry: Registry<B::Registration>,
    inbox: Inbox<B::Registration>,
    packets: Slab<Packet>,
    /// Registered copies of those packets, if the fabric needs them.
    copies: Option<Slots<B::Registration>>,
    bulks: Slab<PayloadOperation>,
    exposed: Exposed,
    attached: Attached,
}

pub(crate) struct Link<B: Fabric> {
    backend: B,
    lent: ManuallyDrop<Lent<B>>,
    /// Operations are numbered: the inbox's buffers, then packets, then payloads.
    first_packet: u32,
    first_bulk: u32,
    /// Payloads that the fabric has refused to post so far.
    unposted: VecDeque<usize>,
    completions: Vec<Completion>,
    next_completion: usize,
    /// A packet that the back end has lent, and that has not been opened.
    lent_packet: Option<*const [u8]>,
    /// A fault waits until the completions that came with it are read. They may tell its real cause.
    fault: Option<Fault>,
    /// After `close`, whether the fabric let go.
    released: Option<bool>,
}

// SAFETY: the raw pointers lead to memory that the link owns, or to windows that the back end or a peer keeps mapped. None is
// tied to a thread. Registrations are used only through the back end, which is `Send`.
unsafe impl<B: Fabric> Send for Link<B> {}

impl<B: Fabric> Link<B> {
    pub(crate) fn new(backend: B, fabric: &Capabilities, config: &Config) -> Result<Self, Error> {
        let inbox = Inbox::new(fabric.ranks * config.ports, fabric, config.checksums)?;
        let copies = fabric
            .registers_packets
            .then(|| Slots::new(fabric.packet_bytes, PACKETS_IN_FLIGHT))
            .transpose()?;
        let first_packet = inbox.operations();
        let lent = Lent {
            registry: Registry::default(),
            inbox,
            packets: Slab::new(),
            copies,
            bulks: Slab::new(),
            exposed: Exposed::default(),
            attached: Attached::default(),
        };
        let mut link = Self {
            backend,
            lent: ManuallyDrop::new(lent),
            first_packet,
            first_bulk: first_packet + PACKETS_IN_FLIGHT as u32,
            unposted: VecDeque::new(),
            completions: Vec::new(),
            next_completion: 0,
            lent_packet: None,
            fault: None,
            released: None,
        };
        let Lent { registry, inbox, copies, .. } = &mut *link.lent;
        if let Some(copies) = copies {
            copies.register(&mut link.backend, registry)?;
        }
        inbox.open(&mut link.backend, registry)?;
        Ok(link)
    }

    pub(crate) fn register(&mut self, pool: &Pool) -> Result<(), Fault> {
        self.lent.registry.register_all(&mut self.backend, &pool.0)
    }

    /// Lets go of pools that have been dropped.
    pub(crate) fn sweep(&mut self) {
        self.lent.registry.sweep(&mut self.backend);
    }

    /// What a peer needs to read the payload, for as long as the caller keeps it.
    pub(crate) fn expose(&mut self, peer: u32, payload: &Shared) -> Result<RemoteKey, Fault> {
        let span = self.lent.registry.span(&mut self.backend, payload, payload.len())?;
        Ok(self.backend.expose_to(peer, span))
    }

    #[inline(always)]
    pub(crate) fn send_packet(&mut self, packet: Packet) -> Result<Sending, Fault> {
        let key = self.lent.packets.vacant_key();
        assert!(key < PACKETS_IN_FLIGHT);
        let bytes = &packet.page.bytes;
        let span = match &self.lent.copies {
            None => Span {
                start: bytes.as_ptr().cast_mut(),
                len: bytes.len(),
                registration: Default::default(),
            },
            Some(copies) => {
                let span = copies.span(key as u32, bytes.len());
                // SAFETY: the key is vacant, so neither the fabric nor anything else refers to its slot.
                unsafe { span.start.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
                span
            }
        };
        let post = Post {
            op: self.first_packet + key as u32,
            lane: Lane::Packet,
            peer: Some(packet.peer),
            tag: 0,
        };
        // SAFETY: if the send may be pending, the packet is kept under its key, and moving it does not move its bytes.
        match unsafe { self.backend.send(post, span) } {
            Ok(Posted::Done) => Ok(Sending::Done(packet)),
            Ok(Posted::Again) => Ok(Sending::Refused(packet)),
            pending => {
                self.lent.packets.insert(packet);
                pending.map(|_| Sending::Pending)
            }
        }
    }

    /// Starts an operation on a payload, now or as soon as the fabric takes it.
    pub(crate) fn start(&mut self, bulk: PayloadOperation) -> Result<(), Fault> {
        let key = self.lent.bulks.insert(bulk);
        self.post(key)
    }

    fn post(&mut self, key: usize) -> Result<(), Fault> {
        let Lent { registry, bulks, .. } = &mut *self.lent;
        let backend = &mut self.backend;
        let op = self.first_bulk + key as u32;
        let posted = match bulks[key] {
            PayloadOperation::Send(Transfer { peer, lane, tag, ref payload, .. }) => {
                let span = registry.span(backend, payload, payload.len())?;
                // SAFETY: `bulks` keeps the read-only payload until the operation completes.
                unsafe { backend.send(Post { op, lane, peer: Some(peer), tag }, span) }?
            }
            PayloadOperation::Receive { peer, lane, tag, ref buffer, .. } => {
                let span = registry.span(backend, buffer.view(), buffer.capacity())?;
                // SAFETY: `bulks` keeps the buffer, unread, until the operation completes.
                unsafe { backend.receive(Post { op, lane, peer, tag }, span) }?
            }
            PayloadOperation::Fill(fetch, ref loan) => {
                // SAFETY: `bulks` keeps the loan until the operation completes, or the back end gives it back.
                unsafe { fill(backend, op, fetch, loan.bytes()) }?
            }
            PayloadOperation::FillVector(ref mut into) => {
                // SAFETY: `bulks` keeps the vector, untouched, until the operation completes.
                unsafe { fill(backend, op, into.fetch, into.room()) }?
            }
            PayloadOperation::TakenBack => return Ok(()),
            PayloadOperation::Read { peer, from, len, ref buffer, .. } => {
                let span = registry.span(backend, buffer.view(), len.min(buffer.capacity()))?;
                let post = Post { op, lane: Lane::Exact, peer: Some(peer), tag: 0 };
                // SAFETY: as for a receive, and the sender keeps its payload until it hears of the end.
                unsafe { backend.access(Access::Get, post, span, from) }?
            }
            PayloadOperation::Access { peer, target, ref local, .. } => {
                let span = registry.span(backend, local.view(), local.view().len())?;
                let post = Post { op, lane: Lane::Exact, peer: Some(peer), tag: 0 };
                // SAFETY: `bulks` keeps the span until the operation completes, and `start_access` has checked the target.
                unsafe { backend.access(local.access(), post, span, target) }?
            }
        };
        match posted {
            Posted::Pending => {}
            Posted::Done => self.completions.push(Completion::sent(op)),
            Posted::Again => self.unposted.push_back(key),
        }
        Ok(())
    }

    /// Posts what was refused, and asks the fabric for completions, up to `tries` times. Returns whether there are any.
    #[inline(always)]
    pub(crate) fn progress(&mut self, tries: u32) -> Result<bool, Fault> {
        self.progress_unless(tries, || false)
    }

    /// The same, but it gives up once `is_interrupted`.
    #[inline(always)]
    pub(crate) fn progress_unless(
        &mut self,
        tries: u32,
        is_interrupted: impl Fn() -> bool,
    ) -> Result<bool, Fault> {
        if self.next_completion == self.completions.len() {
            self.completions.clear();
            self.next_completion = 0;
        }
        self.lent.inbox.repost(&mut self.backend)?;
        if !self.unposted.is_empty() {
            self.retry()?;
        }
        for _ in 0..tries {
            if let Err(fault) = self.backend.progress(&mut self.completions) {
                self.fault.get_or_insert(fault);
            }
            if self.lent_packet.is_none() && !self.has_record() {
                self.lent_packet = self.backend.lend_packet();
            }
            if self.has_arrivals() {
                return Ok(true);
            }
            if is_interrupted() {
                break;
            }
        }
        Ok(false)
    }

    /// Each has one try, so that a peer that is stuck blocks no other.
    #[inline(never)]
    fn retry(&mut self) -> Result<(), Fault> {
        for _ in 0..self.unposted.len() {
            let key = self.unposted.pop_front().expect("each try puts one back at most");
            self.post(key)?;
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn has_record(&self) -> bool {
        self.lent.inbox.is_reading()
    }

    /// As `next_record`, if that is a whole message.
    #[inline(always)]
    pub(crate) fn next_message(&mut self) -> Option<(u32, Envelope, &[u8])> {
        self.lent.inbox.next_message()
    }

    /// The next record of the packet in hand, which must have one left, with its sender and its body.
    pub(crate) fn next_record(&mut self) -> Result<(u32, Head, &[u8]), Fault> {
        self.lent.inbox.next_record()
    }

    /// The next of the arrivals that `progress` found. The packet in hand must have been read to its end.
    #[inline(always)]
    pub(crate) fn next_arrival(&mut self) -> Result<Option<Arrival>, Fault> {
        debug_assert!(!self.has_record());
        loop {
            let Some(&completion) = self.completions.get(self.next_completion) else {
                if let Some(packet) = self.lent_packet.take() {
                    // SAFETY: the back end keeps the packet, since it is neither asked for the next nor made to wait while a
                    // record is left.
                    let header = unsafe { self.lent.inbox.start_reading(packet) }?;
                    return Ok(Some(Arrival::Packet(header)));
                }
                return self.fault.take().map_or(Ok(None), Err);
            };
            self.next_completion += 1;
            if completion.op >= self.first_packet {
                return Ok(Some(Arrival::End(completion)));
            }
            if let Some(header) = self.lent.inbox.complete(completion)? {
                return Ok(Some(Arrival::Packet(header)));
            }
        }
    }

    #[inline(always)]
    pub(crate) fn complete(&mut self, completion: Completion) -> Ended {
        let Some(key) = completion.op.checked_sub(self.first_bulk) else {
            return Ended::PacketSent(
                self.lent.packets.remove((completion.op - self.first_packet) as usize),
            );
        };
        let (target, mut buffer, len) = match self.lent.bulks.remove(key as usize) {
            PayloadOperation::Send(transfer) => return Ended::TransferSent(transfer),
            PayloadOperation::Fill(fetch, loan) => {
                return Ended::Filled(filled_bytes(fetch, loan.bytes().len(), completion));
            }
            PayloadOperation::FillVector(mut into) => {
                let len = filled_bytes(into.fetch, into.room().len(), completion);
                return Ended::FilledVector(into, len);
            }
            PayloadOperation::TakenBack => return Ended::Filled(0),
            PayloadOperation::Access { ticket, local, .. } => {
                return Ended::Accessed(ticket, local);
            }
            PayloadOperation::Receive { buffer, target, .. } => (target, buffer, completion.len),
            PayloadOperation::Read { buffer, target, len, .. } => (target, buffer, len),
        };
        buffer.set_len(len.min(buffer.capacity()));
        Ended::Landed(target, completion.tag, buffer)
    }

    /// Ends the loan of the program's slice, if one is out after a failure. Returns whether the fabric has let go.
    pub(crate) fn take_back_loan(&mut self, patience: Duration) -> bool {
        let is_loan =
            |(_, bulk): &(usize, &PayloadOperation)| matches!(bulk, PayloadOperation::Fill(..));
        let Some((key, _)) = self.lent.bulks.iter().find(is_loan) else { return true };
        let op = self.first_bulk + key as u32;
        if !self.backend.take_back(op, patience, &mut self.completions) {
            return false;
        }
        self.lent.bulks[key] = PayloadOperation::TakenBack;
        true
    }

    pub(crate) fn exit_process(&self) -> ! {
        self.backend.exit_process()
    }

    pub(crate) fn is_sending_payloads(&self) -> bool {
        self.lent.bulks.iter().any(|(_, bulk)| matches!(bulk, PayloadOperation::Send(_)))
    }

    #[inline]
    pub(crate) fn has_arrivals(&self) -> bool {
        self.lent_packet.is_some()
            || self.next_completion < self.completions.len()
            || self.fault.is_some()
    }

    /// Whether a wildcard receive of a payload waits to be posted. A clear-to-send must not leave before it is, since
    /// libfabric 1.17's shm fails to match a wildcard with a message that came first.
    #[inline]
    pub(crate) fn has_unposted_wildcard(&self) -> bool {
        self.unposted.iter().any(|&key| {
            matches!(self.lent.bulks[key], PayloadOperation::Receive { lane: Lane::Pooled, .. })
        })
    }

    /// Whether something waits to be posted.
    pub(crate) fn has_refused_work(&self) -> bool {
        !self.unposted.is_empty() || self.lent.inbox.is_short()
    }

    #[inline]
    pub(crate) fn now(&self) -> Instant {
        self.backend.now()
    }

    #[inline]
    pub(crate) fn coarse_clock(&self) -> u64 {
        self.backend.coarse_clock()
    }

    pub(crate) fn unattributed_error(&mut self) -> Option<String> {
        self.backend.unattributed_error()
    }

    pub(crate) fn note_lost(&mut self, peer: u32) {
        self.backend.note_lost(peer);
    }

    pub(crate) fn note_closing(&mut self) {
        self.backend.note_closing();
    }

    pub(crate) fn is_streaming(&self) -> bool {
        self.backend.is_streaming()
    }

    pub(crate) fn process_state(&mut self, rank: u32) -> ProcessState {
        self.backend.process_state(rank)
    }

    pub(crate) fn deadlock(&self) -> Option<String> {
        self.backend.deadlock()
    }

    pub(crate) fn sleep(&mut self, duration: Duration) {
        self.backend.sleep(duration);
    }

    pub(crate) fn yield_now(&mut self) {
        self.backend.yield_now();
    }

    pub(crate) fn wait(&mut self, timeout: Duration) -> Result<(), Fault> {
        if self.lent_packet.is_some() || self.has_record() {
            return Ok(());
        }
        self.backend.wait(timeout, &[])
    }

    /// Ends the endpoint. The port makes no call after this one.
    pub(crate) fn close(&mut self, orderly: bool) {
        if self.released.is_none() {
            self.released = Some(self.backend.close(orderly));
            if !orderly {
                std::mem::forget(std::mem::take(&mut self.lent.exposed));
            }
        }
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.released.is_some()
    }
}

impl<B: Fabric> Injector for Link<B> {
    #[inline(always)]
    fn inject(&mut self, peer: u32, len: usize, write: impl FnMut(&mut [u8])) -> bool {
        self.backend.inject(peer, len, write)
    }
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
    let span = Span { start: room.cast(), len: room.len(), registration: Default::default() };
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

impl<B: Fabric> Drop for Link<B> {
    fn drop(&mut self) {
        self.close(false);
        if self.released == Some(true) {
            // SAFETY: the fabric has let go of this memory, and it is not used again.
            unsafe { ManuallyDrop::drop(&mut self.lent) };
        }
    }
}
