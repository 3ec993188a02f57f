//! One port's endpoint: its peers, and the contract of a back end.

pub(crate) mod contact;
pub(crate) mod pieces;
mod posting;
mod probing;
mod queue;

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use fabric_contract::copying::Stores;
use fabric_contract::{
    Access, Capabilities, Completion, Config, Doorbell, Exposure, Fabric, Fault, Lane, MemoryKind,
    Post, Posted, ProcessState, RemoteKey, Ring, Span, Spares, Strategy, TagBits, forced,
};
use fabric_launch::{NodeWatch, Resolver, Watchdog};
use ofi_sys::*;

use crate::card::Card;
use crate::context::{Operation, Role};
use crate::quirks::Quirks;
use crate::resources::{Region, Resources};
use contact::Strangers;
use pieces::{Kind, Pieces};
use probing::Peek;

const AGAIN: isize = -(FI_EAGAIN as isize);
/// How long closing waits for cancelled receives, which not every provider gives back.
const CANCELLING: Duration = Duration::from_millis(50);

/// What an endpoint knows of a peer.
#[derive(Clone, Copy)]
struct Peer {
    /// `FI_ADDR_UNSPEC` until first use.
    address: fi_addr_t,
    /// The largest transfer that both adapters take. It is 0 until first use.
    largest_bytes: usize,
}

/// One port on libfabric.
pub struct Endpoint {
    resources: Resources,
    capabilities: Capabilities,
    resolver: Resolver,
    peers: Vec<Peer>,
    strangers: Strangers,
    pieces: Pieces,
    tags: TagBits,
    spares: Spares<Region>,
    peeks: [Peek; 2],
    entries: [fi_cq_tagged_entry; 32],
    /// Where a packet is made that the provider copies at once.
    short: Box<[u8]>,
    /// In tests, the state of the random numbers that refuse some posts.
    posts: Option<u32>,
    quirks: Quirks,
    /// The first error that named no peer, until the protocol asks for it.
    unattributed: Option<String>,
    outlives_ranks: bool,
    /// Sleeps since the last completion that the provider has cut short.
    false_alarms: u32,
    doorbell: Doorbell,
    watchdog: Watchdog,
    node: NodeWatch,
}

// SAFETY: the pointers within lead to the resources, which are `Send`, and to buffers that are lent to this endpoint.
unsafe impl Send for Endpoint {}

impl Endpoint {
    pub(crate) fn new(
        quirks: Quirks,
        resources: Resources,
        own: Capabilities,
        resolver: Resolver,
        config: &Config,
        watchdog: Watchdog,
        node: NodeWatch,
    ) -> Result<Self, Fault> {
        let peers = own.ranks * config.ports;
        let contacts = if resources.contact.is_some() { peers } else { 0 };
        Ok(Self {
            short: vec![0; resources.inject_bytes.min(own.packet_bytes)].into(),
            resources,
            resolver,
            peers: vec![Peer { address: FI_ADDR_UNSPEC, largest_bytes: 0 }; peers as usize],
            strangers: Strangers::new(contacts, config.peer_timeout),
            pieces: Pieces::default(),
            tags: TagBits {
                me: own.rank * config.ports + own.port,
                is_per_peer: own.strategy == Strategy::PerPeer,
            },
            capabilities: own,
            spares: Spares::default(),
            peeks: [Peek::Idle; 2],
            entries: Default::default(),
            posts: forced("eagain").then_some(0),
            quirks,
            unattributed: None,
            outlives_ranks: config.outlives_ranks,
            false_alarms: 0,
            doorbell: Doorbell::new()?,
            watchdog,
            node,
        })
    }

    /// The peer, or `None` while it is being looked up.
    #[inline]
    fn peer(&mut self, peer: Option<u32>) -> Result<Option<Peer>, Fault> {
        let number = peer.unwrap_or_default();
        let known = self.peers[number as usize];
        if known.address != FI_ADDR_UNSPEC {
            return Ok(Some(known));
        }
        self.look_up(number).map_err(|cause| Fault { peer, cause })
    }

    /// Whether the provider may yet touch the memory of a receive, a send or a get.
    fn may_be_pending(&self, operation: &Operation) -> bool {
        let ports = self.peers.len() as u32 / self.capabilities.ranks;
        let has_ended = |peer| self.node.state(peer / ports) == ProcessState::Ended;
        let has_failed_silently = operation.is_get
            && self.quirks.loses_failed_gets
            && operation.peer.is_some_and(has_ended);
        operation.is_receiving() || (operation.is_sending && !has_failed_silently)
    }

    #[cold]
    fn look_up(&mut self, number: u32) -> Result<Option<Peer>, String> {
        let Some(packed) = self.resolver.poll(number)? else { return Ok(None) };
        let card = Card::unpack(&packed)?;
        let address = self.watchdog.watch_send(number, || self.resources.insert(&card.address))?;
        let peer =
            Peer { address, largest_bytes: card.largest_bytes.min(self.resources.largest_bytes) };
        self.peers[number as usize] = peer;
        self.strangers.note_word(number, card.contact);
        Ok(Some(peer))
    }
}

// SAFETY: libfabric uses a buffer only until its completion, or until its endpoint is closed.
unsafe impl Fabric for Endpoint {
    type Registration = Region;

    fn capabilities(&self) -> Capabilities {
        self.capabilities.clone()
    }

    fn ring(&self) -> Ring {
        self.doorbell.ring()
    }

    unsafe fn register(
        &mut self,
        start: *mut u8,
        len: usize,
        kind: MemoryKind,
    ) -> Result<Region, Fault> {
        kind.require_host()?;
        // SAFETY: the caller's duty.
        let registered = unsafe { self.resources.register(start, len) };
        registered.map_err(|cause| fabric_launch::registration_failure(len, &cause).into())
    }

    unsafe fn deregister(&mut self, region: Region) -> bool {
        self.resources.deregister(region)
    }

    #[inline(always)]
    unsafe fn send(&mut self, post: Post, span: Span<Region>) -> Result<Posted, Fault> {
        let Some(to) = self.peer(post.peer)? else { return Ok(Posted::Again) };
        let tag = self.tags.of_send(post);
        // SAFETY: the caller's duty.
        unsafe {
            if span.len > to.largest_bytes {
                return self.start_in_pieces(Kind::Send { tag }, post, span, to.largest_bytes);
            }
            self.post_send(post, span, tag, Role::Whole)
        }
    }

    /// A send that fails is made again by `send`, which reports the error.
    #[inline(always)]
    fn inject(&mut self, peer: u32, len: usize, write: impl FnOnce(&mut [u8], Stores)) -> bool {
        let to = self.peers[peer as usize];
        let is_possible = len <= self.short.len().min(to.largest_bytes);
        if !is_possible || self.resources.is_closed() {
            return false;
        }
        write(&mut self.short[..len], Stores::Cached);
        let post = Post { op: 0, lane: Lane::Packet, peer: Some(peer), tag: 0 };
        let span = Span { start: self.short.as_mut_ptr(), len, registration: Region::default() };
        // SAFETY: the provider copies so few bytes during the call.
        let posted = unsafe { self.post_send(post, span, self.tags.of_send(post), Role::Whole) };
        matches!(posted, Ok(Posted::Done))
    }

    #[inline]
    unsafe fn receive(&mut self, post: Post, mut span: Span<Region>) -> Result<Posted, Fault> {
        let (tag, ignore) = TagBits::of_receive(post);
        if post.lane != Lane::Packet {
            span =
                self.pieces.open(Kind::Receive { tag }, post, span, self.resources.largest_bytes);
        }
        if self.capabilities.strategy == Strategy::Probe {
            if self.spares.keep(post, span) {
                return Ok(Posted::Pending);
            } else if !self.claim_finds()? {
                return Ok(Posted::Again);
            }
        }
        // SAFETY: the caller's duty.
        unsafe { self.post_receive(post, span, (tag, ignore), 0) }
    }

    fn take_back(
        &mut self,
        op: u32,
        patience: Duration,
        completions: &mut Vec<Completion>,
    ) -> bool {
        self.pieces.forget(op);
        let context = self.resources.contexts.of(op).cast();
        // SAFETY: the context is one of this endpoint's.
        let is_pending = |this: &Self| this.may_be_pending(unsafe { Operation::of(context) });
        if is_pending(self) && !self.resources.is_closed() {
            // SAFETY: the endpoint is open, and the context is that of a pending operation.
            self.watchdog.watch(|| unsafe { fi_cancel(self.resources.endpoint.cast(), context) });
            let start = Instant::now();
            while is_pending(self) && start.elapsed() < patience {
                _ = self.read_queue(completions);
            }
        }
        !is_pending(self)
    }

    fn expose(&mut self, span: Span<Region>) -> RemoteKey {
        span.registration.remote_key(span.start)
    }

    unsafe fn access(
        &mut self,
        access: Access,
        post: Post,
        span: Span<Region>,
        target: RemoteKey,
    ) -> Result<Posted, Fault> {
        let Some(to) = self.peer(post.peer)? else { return Ok(Posted::Again) };
        // SAFETY: the caller's duty.
        unsafe {
            if span.len > to.largest_bytes {
                return self.start_in_pieces(
                    Kind::Access(access, target),
                    post,
                    span,
                    to.largest_bytes,
                );
            }
            self.post_access(access, post, span, target, Role::Whole)
        }
    }

    unsafe fn open_window(
        &mut self,
        id: u32,
        offered: *mut [u8],
    ) -> Result<Option<Exposure>, Fault> {
        self.connect_to_all()?;
        // SAFETY: the caller's duty.
        let region = unsafe { self.resources.register_window(id, offered) }
            .map_err(|cause| fabric_launch::registration_failure(offered.len(), &cause))?;
        Ok(Some(Exposure { start: offered.cast(), key: region.remote_key(offered.cast()).pack() }))
    }

    fn close_window(&mut self, id: u32) -> bool {
        self.resources.deregister_window(id)
    }

    #[inline(always)]
    fn progress(&mut self, completions: &mut Vec<Completion>) -> Result<(), Fault> {
        if self.resources.is_closed() {
            return Err("the endpoint is closed".to_owned().into());
        }
        if self.pieces.are_due() {
            self.post_due_pieces()?;
        }
        if self.capabilities.strategy != Strategy::Probe {
            return self.read_queue(completions).map(drop);
        }
        self.probe_and_read(completions)
    }

    fn wait(&mut self, timeout: Duration, also: &[BorrowedFd<'_>]) -> Result<(), Fault> {
        self.sleep_on_queue(timeout, also);
        Ok(())
    }

    fn unattributed_error(&mut self) -> Option<String> {
        self.unattributed.take().or_else(|| self.watchdog.watch(|| self.resources.event_error()))
    }

    fn exit_process(&self) -> ! {
        fabric_launch::exit_now(1)
    }

    fn note_lost(&mut self, peer: u32) {
        self.watchdog.note_lost(peer);
    }

    fn abandon(&mut self, peer: u32) {
        self.pieces.abandon(peer);
    }

    fn note_closing(&mut self) {
        self.watchdog.note_closing();
    }

    fn process_state(&mut self, rank: u32) -> ProcessState {
        self.node.state(rank)
    }

    fn close(&mut self, orderly: bool) -> bool {
        if self.resources.is_closed() || (!orderly && self.quirks.closes_badly_after_failure) {
            self.resources.abandon();
            return false;
        }
        for context in self.contexts_where(Operation::is_receiving) {
            // SAFETY: the endpoint is open, and the context is that of a pending receive.
            self.watchdog.watch(|| unsafe { fi_cancel(self.resources.endpoint.cast(), context) });
        }
        let start = Instant::now();
        while !self.contexts_where(Operation::is_receiving).is_empty()
            && start.elapsed() < CANCELLING
        {
            _ = self.read_queue(&mut Vec::new());
        }
        // After a failure, a peer on this node may still be copying directly to or from an operation's memory.
        let is_idle = self
            .contexts_where(|operation| operation.is_receiving() || operation.is_sending)
            .is_empty();
        self.watchdog.watch(|| self.resources.close()) && (orderly || is_idle)
    }
}
