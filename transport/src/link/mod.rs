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
mod injecting;
mod payloads;
mod registry;
mod setting_aside;

use std::collections::VecDeque;
use std::mem::ManuallyDrop;
use std::time::{Duration, Instant};

use rustc_hash::FxHashSet;
use slab::Slab;

use crate::buffer::LentData;
use crate::protocol::wire::{Envelope, Head, Header};
use crate::protocol::{Packet, Target, Transfer, VectorFetch};
use crate::{Buffer, Config, Error, Pool, Shared};
use attached::Attached;
pub(crate) use attached::{AreaId, Local};
pub use exiting::unless_exiting;
use exposed::Exposed;
pub(crate) use exposed::{LentPart, Publication};
use fabric_contract::limits::PACKETS_IN_FLIGHT;
use fabric_contract::{
    Capabilities, Completion, Fabric, Fault, Lane, Post, Posted, ProcessState, RemoteKey, Span,
};
pub(crate) use handoff::{Entered, Owner, Visit, Visitor};
use inbox::Inbox;
pub(crate) use payloads::PayloadOperation;
use registry::{Registry, Slots};

/// What has come of the fabric's work.
pub(crate) enum Arrival {
    /// A packet is in hand, for `next_record`.
    Packet(Header),
    /// An operation has ended, for `complete`.
    End(Completion),
    /// The fabric has failed, or one of its peers.
    Fault(Fault),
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

/// All memory that the fabric may be touching. It is leaked unless the back end lets go of it.
struct Lent<B: Fabric> {
    registry: Registry<B::Registration>,
    inbox: Inbox<B::Registration>,
    packets: Slab<Packet>,
    /// Registered copies of those packets, if the fabric needs them. There is one block, unless packets are set aside.
    copies: Vec<Slots<B::Registration>>,
    bulks: Slab<PayloadOperation>,
    exposed: Exposed,
    attached: Attached,
}

pub(crate) struct Link<B: Fabric> {
    backend: B,
    lent: ManuallyDrop<Lent<B>>,
    /// Operations are numbered: the inbox's buffers, and from here on packets and payloads in turn.
    first_send: u32,
    /// The size of a packet, if the fabric needs registered copies.
    copy_bytes: Option<usize>,
    /// Where a short packet is written, if it is likely to leave at once. The fabric has it only during a call.
    draft: Vec<u8>,
    /// Payloads that the fabric has refused to post so far.
    unposted: VecDeque<usize>,
    /// The slice of a send that has been announced, until its transfer starts.
    unsent_loan: Option<LentData>,
    completions: Vec<Completion>,
    next_completion: usize,
    /// A packet that the back end has lent, and that has not been opened.
    lent_packet: Option<*const [u8]>,
    /// A fault waits until the completions that came with it are read. They may tell its real cause.
    faults: VecDeque<Fault>,
    outlives_ranks: bool,
    /// The peers that the port has outlived, and the operations with them that the fabric still has.
    lost: FxHashSet<u32>,
    set_aside: FxHashSet<u32>,
    /// After `close`, whether the fabric let go.
    released: Option<bool>,
}

// SAFETY: the raw pointers lead to memory that the link owns, or to windows that the back end or a peer keeps mapped. None is
// tied to a thread. Registrations are used only through the back end, which is `Send`.
unsafe impl<B: Fabric> Send for Link<B> {}

impl<B: Fabric> Link<B> {
    pub(crate) fn new(backend: B, fabric: &Capabilities, config: &Config) -> Result<Self, Error> {
        let inbox = Inbox::new(fabric.ranks * config.ports, fabric, config.checksums)?;
        let first_send = inbox.operations();
        let lent = Lent {
            registry: Registry::default(),
            inbox,
            packets: Slab::new(),
            copies: Vec::new(),
            bulks: Slab::new(),
            exposed: Exposed::default(),
            attached: Attached::default(),
        };
        let mut link = Self {
            backend,
            lent: ManuallyDrop::new(lent),
            first_send,
            copy_bytes: fabric.registers_packets.then_some(fabric.packet_bytes),
            draft: injecting::new_draft::<B>(fabric),
            unposted: VecDeque::new(),
            unsent_loan: None,
            completions: Vec::new(),
            next_completion: 0,
            lent_packet: None,
            faults: VecDeque::new(),
            outlives_ranks: config.outlives_ranks,
            lost: FxHashSet::default(),
            set_aside: FxHashSet::default(),
            released: None,
        };
        if let Some(packet_bytes) = link.copy_bytes {
            link.add_copies(packet_bytes)?;
        }
        let Lent { registry, inbox, .. } = &mut *link.lent;
        inbox.open(&mut link.backend, registry)?;
        Ok(link)
    }

    #[cold]
    fn add_copies(&mut self, packet_bytes: usize) -> Result<(), Fault> {
        let Lent { registry, copies, .. } = &mut *self.lent;
        let mut block =
            Slots::new(packet_bytes, PACKETS_IN_FLIGHT).map_err(crate::protocol::fault)?;
        let registered = block.register(&mut self.backend, registry);
        copies.push(block);
        registered
    }

    #[inline]
    fn packet_op(&self, key: usize) -> u32 {
        self.first_send + 2 * key as u32
    }

    fn payload_op(&self, key: usize) -> u32 {
        self.packet_op(key) + 1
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

        let bytes = &packet.page.bytes;
        let span = match self.copy_bytes {
            None => Span {
                start: bytes.as_ptr().cast_mut(),
                len: bytes.len(),
                registration: Default::default(),
            },
            Some(packet_bytes) => {
                while self.lent.copies.len() <= key / PACKETS_IN_FLIGHT {
                    self.add_copies(packet_bytes)?;
                }
                let block = &self.lent.copies[key / PACKETS_IN_FLIGHT];
                let span = block.span((key % PACKETS_IN_FLIGHT) as u32, bytes.len());
                // SAFETY: the key is vacant, so neither the fabric nor anything else refers to its slot.
                unsafe { span.start.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
                span
            }
        };
        let post =
            Post { op: self.packet_op(key), lane: Lane::Packet, peer: Some(packet.peer), tag: 0 };
        // SAFETY: if the send may be pending, the packet is kept under its key, and moving it does not move its bytes.
        match unsafe { self.backend.send(post, span) } {
            Ok(Posted::Done) => Ok(Sending::Done(packet)),
            Ok(Posted::Again) => Ok(Sending::Refused(packet)),
            pending => {
                let is_set_aside = self.keep_packet(packet);
                if !is_set_aside && let Err(fault) = pending {
                    self.defer_loss(fault)?;
                }
                Ok(Sending::Pending)
            }
        }
    }

    /// Keeps a packet that the fabric has, under the vacant key. Returns whether it is set aside, since its peer is lost.
    #[inline]
    fn keep_packet(&mut self, packet: Packet) -> bool {
        let is_lost = self.is_lost(packet.peer);
        let key = self.lent.packets.insert(packet);
        if is_lost {
            self.set_aside_packet(key);
        }
        is_lost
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
                self.defer(fault);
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

    #[inline]
    pub(crate) fn has_record(&self) -> bool {
        self.lent.inbox.is_reading()
    }

    /// Drops what is left of the packet in hand.
    pub(crate) fn skip_packet(&mut self) {
        self.lent.inbox.skip();
    }

    /// As `next_record`, if that is a whole message.
    #[inline(always)]
    pub(crate) fn next_message(&mut self) -> Option<(u32, Envelope, &[u8])> {
        self.lent.inbox.next_message()
    }

    /// See [`Inbox::take_message_if`].
    #[inline(always)]
    pub(crate) fn take_message_if(
        &mut self,
        accept: impl FnOnce(u32, &Envelope, &[u8]) -> bool,
    ) -> Option<&[u8]> {
        self.lent.inbox.take_message_if(accept)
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
                return Ok(self.faults.pop_front().map(Arrival::Fault));
            };
            self.next_completion += 1;
            if completion.op >= self.first_send {
                return Ok(Some(Arrival::End(completion)));
            }
            if let Some(header) = self.lent.inbox.complete(completion)? {
                return Ok(Some(Arrival::Packet(header)));
            }
        }
    }

    /// Returns `None` for an operation that was set aside.
    #[inline(always)]
    pub(crate) fn complete(&mut self, completion: Completion) -> Option<Ended> {
        let number = (completion.op - self.first_send) as usize;
        let ended = match number % 2 {
            0 => Ended::PacketSent(self.lent.packets.remove(number / 2)),
            _ => self.lent.bulks.remove(number / 2).end(completion),
        };
        let was_set_aside = !self.set_aside.is_empty() && self.set_aside.remove(&completion.op);
        (!was_set_aside).then_some(ended)
    }

    pub(crate) fn exit_process(&self) -> ! {
        self.backend.exit_process()
    }

    #[inline]
    pub(crate) fn has_arrivals(&self) -> bool {
        self.lent_packet.is_some()
            || self.next_completion < self.completions.len()
            || !self.faults.is_empty()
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

    pub(crate) fn note_failed(&mut self) {
        self.backend.note_failed();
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
        self.backend.wait(timeout, &[]).or_else(|fault| self.defer_loss(fault))
    }

    /// Ends the endpoint. The port makes no call after this one.
    pub(crate) fn close(&mut self, orderly: bool) {
        if self.released.is_none() {
            let orderly = orderly && self.lost.is_empty();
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

impl<B: Fabric> Drop for Link<B> {
    fn drop(&mut self) {
        self.close(false);
        if self.released == Some(true) {
            // SAFETY: the fabric has let go of this memory, and it is not used again.
            unsafe { ManuallyDrop::drop(&mut self.lent) };
        }
    }
}
