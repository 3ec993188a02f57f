//! A fabric between nodes, and the rings within each.
//!
//! | Operation | Goes |
//! |---|---|
//! | A packet or a payload for a port of this node | Through the rings |
//! | One for any other port | Through the fabric |
//! | An access to a window or a published buffer | Through the fabric, wherever its target is |
//!
//! An adapter's atomic accesses are not atomic with the processor's, so a window has one way for all. The endpoint has the
//! fabric's limits, which the rings can keep too. It sleeps in the fabric, on the rings' descriptors as well.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use fabric_contract::copying::Stores;
use fabric_contract::{
    Access, Attachment, Capabilities, Completion, Exposure, Fabric, Fault, Lane, MemoryKind, Post,
    Posted, ProcessState, RemoteKey, Ring, Span,
};

use crate::Endpoint;
use crate::endpoint::Memory;

/// The key of a payload that a port of this node reads. libfabric gives no region this one.
const NEAR_KEY: u64 = u64::MAX;
/// A poll of the fabric can take a microsecond. So while records wait in the rings, only one poll in so many includes it.
const POLLS_A_FAR_POLL: u32 = 16;

/// The ports of this node.
struct Near {
    endpoint: Endpoint,
    /// Their numbers in the job, in order.
    peers: Arc<[u32]>,
    /// By operation, whether it was last posted here.
    has_operation: Vec<bool>,
    /// The calls of `progress`, and of `lend_packet`.
    polls: u32,
    loans: u32,
}

impl Near {
    /// A peer's number on the node. A launcher mostly gives a node consecutive ranks.
    #[inline]
    fn number_of(&self, peer: u32) -> Option<u32> {
        let guess = peer.wrapping_sub(self.peers[0]);
        if self.peers.get(guess as usize) == Some(&peer) {
            return Some(guess);
        }
        self.peers.binary_search(&peer).ok().map(|number| number as u32)
    }

    /// The same for the peer of an operation that is about to be posted. It notes whether that goes to the rings.
    fn claim(&mut self, op: u32, peer: Option<u32>) -> Option<u32> {
        let number = peer.and_then(|peer| self.number_of(peer));
        let op = op as usize;
        if self.has_operation.len() <= op {
            self.has_operation.resize(op + 1, false);
        }
        self.has_operation[op] = number.is_some();
        number
    }

    fn in_job(&self, fault: Fault) -> Fault {
        Fault { peer: fault.peer.map(|number| self.peers[number as usize]), ..fault }
    }
}

/// An endpoint of a fabric, which may have one of [`shm`](crate) beside it.
pub struct Routed<B> {
    far: B,
    near: Option<Box<Near>>,
    /// The node of each rank, if the job routes. A rank that is alone on its node has nothing near.
    nodes: Option<Arc<[u32]>>,
}

impl<B> Routed<B> {
    /// The fabric alone.
    pub fn alone(far: B) -> Self {
        Self { far, near: None, nodes: None }
    }

    /// `near` is the same port, among the `peers` of its node.
    #[cfg(target_os = "linux")]
    pub(crate) fn new(
        far: B,
        near: Option<Endpoint>,
        peers: Arc<[u32]>,
        nodes: Arc<[u32]>,
    ) -> Self {
        let near = near.map(|endpoint| Near {
            endpoint,
            peers,
            has_operation: Vec::new(),
            polls: 0,
            loans: 0,
        });
        Self { far, near: near.map(Box::new), nodes: Some(nodes) }
    }

    /// The rings and the post as they number it, if it is theirs. `may_be_near` is false for one that never is.
    #[inline(always)]
    fn route(&mut self, post: Post, may_be_near: bool) -> Option<(&mut Endpoint, Post)> {
        let near = self.near.as_mut()?;
        let number = near.claim(post.op, post.peer.filter(|_| may_be_near))?;
        Some((&mut near.endpoint, Post { peer: Some(number), ..post }))
    }
}

impl<B: Fabric> Routed<B> {
    /// The fabric is asked first now and then, so that busy rings cannot starve it.
    #[inline]
    fn lend_from_either(&mut self) -> Option<*const [u8]> {
        let near = self.near.as_mut()?;
        near.loans = near.loans.wrapping_add(1);
        if near.loans.is_multiple_of(POLLS_A_FAR_POLL) {
            self.far.lend_packet().or_else(|| near.endpoint.lend_packet())
        } else {
            near.endpoint.lend_packet().or_else(|| self.far.lend_packet())
        }
    }
}

fn for_rings<R>(Span { start, len, registration }: Span<(R, Memory)>) -> Span<Memory> {
    Span { start, len, registration: registration.1 }
}

#[inline(always)]
fn for_fabric<R>(Span { start, len, registration }: Span<(R, Memory)>) -> Span<R> {
    Span { start, len, registration: registration.0 }
}

// SAFETY: each operation goes to one of two endpoints that keep the contract, and only that one is asked to take it back. In
// each unsafe call below, the caller's duty is passed on unchanged.
#[allow(clippy::undocumented_unsafe_blocks)]
unsafe impl<B: Fabric> Fabric for Routed<B> {
    type Registration = (B::Registration, Memory);
    const PINS_PAGES: bool = B::PINS_PAGES;
    const SENDS_AT_ONCE: bool = B::SENDS_AT_ONCE;

    fn capabilities(&self) -> Capabilities {
        let mut capabilities =
            Capabilities { nodes: self.nodes.clone(), ..self.far.capabilities() };
        if let Some(near) = &self.near {
            capabilities.provider += " and shm";
            capabilities.ranks_on_node = near.endpoint.capabilities.ranks_on_node;
            let ports = near.peers.len() as u32 / capabilities.ranks_on_node;
            let first_ports = near.peers.iter().step_by(ports as usize);
            capabilities.near_ranks = first_ports.map(|peer| peer / ports).collect();
        }
        capabilities
    }

    fn ring(&self) -> Ring {
        self.far.ring()
    }

    unsafe fn register(
        &mut self,
        start: *mut u8,
        len: usize,
        kind: MemoryKind,
    ) -> Result<Self::Registration, Fault> {
        // The rings are filled by the processor.
        if self.near.is_some() {
            kind.require_host()?;
        }
        Ok((unsafe { self.far.register(start, len, kind) }?, Memory::Pooled))
    }

    unsafe fn deregister(&mut self, (registration, _): Self::Registration) -> bool {
        unsafe { self.far.deregister(registration) }
    }

    #[inline(always)]
    fn inject(&mut self, peer: u32, len: usize, write: impl FnOnce(&mut [u8], Stores)) -> bool {
        match self.near.as_mut().and_then(|near| Some((near.number_of(peer)?, near))) {
            Some((number, near)) => near.endpoint.inject(number, len, write),
            None => self.far.inject(peer, len, write),
        }
    }

    #[inline(always)]
    fn lend_packet(&mut self) -> Option<*const [u8]> {
        if self.near.is_some() { self.lend_from_either() } else { self.far.lend_packet() }
    }

    #[inline(always)]
    unsafe fn send(&mut self, post: Post, span: Span<Self::Registration>) -> Result<Posted, Fault> {
        match self.route(post, post.lane != Lane::Pooled) {
            Some((near, post)) => unsafe { near.send(post, for_rings(span)) },
            None => unsafe { self.far.send(post, for_fabric(span)) },
        }
    }

    #[inline(always)]
    unsafe fn receive(
        &mut self,
        post: Post,
        span: Span<Self::Registration>,
    ) -> Result<Posted, Fault> {
        match self.route(post, matches!(post.lane, Lane::Exact | Lane::Ahead)) {
            Some((near, post)) => unsafe { near.receive(post, for_rings(span)) },
            None => unsafe { self.far.receive(post, for_fabric(span)) },
        }
    }

    fn take_back(
        &mut self,
        op: u32,
        patience: Duration,
        completions: &mut Vec<Completion>,
    ) -> bool {
        match self.near.as_mut().filter(|near| near.has_operation.get(op as usize) == Some(&true)) {
            Some(near) => near.endpoint.take_back(op, patience, completions),
            None => self.far.take_back(op, patience, completions),
        }
    }

    fn exit_process(&self) -> ! {
        self.far.exit_process()
    }

    fn expose(&mut self, span: Span<Self::Registration>) -> RemoteKey {
        self.far.expose(for_fabric(span))
    }

    fn expose_to(&mut self, peer: u32, span: Span<Self::Registration>) -> RemoteKey {
        match self.near.as_ref().and_then(|near| near.number_of(peer)) {
            Some(_) => RemoteKey { key: NEAR_KEY, ..RemoteKey::of_address(span.start) },
            None => self.far.expose_to(peer, for_fabric(span)),
        }
    }

    #[inline]
    unsafe fn access(
        &mut self,
        access: Access,
        post: Post,
        span: Span<Self::Registration>,
        target: RemoteKey,
    ) -> Result<Posted, Fault> {
        match self.route(post, target.key == NEAR_KEY) {
            Some((near, post)) => unsafe { near.access(access, post, for_rings(span), target) },
            None => unsafe { self.far.access(access, post, for_fabric(span), target) },
        }
    }

    #[inline]
    unsafe fn access_mapped(&self, access: Access, peer: u32, own: *mut [u8], target: *mut u8) {
        unsafe { self.far.access_mapped(access, peer, own, target) }
    }

    unsafe fn open_window(
        &mut self,
        id: u32,
        offered: *mut [u8],
    ) -> Result<Option<Exposure>, Fault> {
        unsafe { self.far.open_window(id, offered) }
    }

    fn close_window(&mut self, id: u32) -> bool {
        self.far.close_window(id)
    }

    fn sync_window(&mut self, id: u32) -> Result<(), Fault> {
        self.far.sync_window(id)
    }

    fn export(&mut self, span: Span<Self::Registration>) -> Result<Vec<u8>, Fault> {
        self.far.export(for_fabric(span))
    }

    unsafe fn attach(&mut self, peer: u32, key: &[u8]) -> Result<Option<Attachment>, Fault> {
        unsafe { self.far.attach(peer, key) }
    }

    unsafe fn detach(&mut self, attachment: Attachment) {
        unsafe { self.far.detach(attachment) }
    }

    #[inline(always)]
    fn progress(&mut self, completions: &mut Vec<Completion>) -> Result<(), Fault> {
        if let Some(near) = &mut self.near {
            near.endpoint.progress(completions).map_err(|fault| near.in_job(fault))?;
            near.polls = near.polls.wrapping_add(1);
            if !near.polls.is_multiple_of(POLLS_A_FAR_POLL) && near.endpoint.mesh.has_record() {
                return Ok(());
            }
        }
        self.far.progress(completions)
    }

    fn wait(&mut self, timeout: Duration, also: &[BorrowedFd<'_>]) -> Result<(), Fault> {
        let Some(near) = &mut self.near else { return self.far.wait(timeout, also) };
        let mut of_fabric = Ok(());
        let of_rings = near.endpoint.sleep(timeout, |mates, timeout| {
            of_fabric = self.far.wait(timeout, &mates.descriptors());
            mates.sleep(Duration::ZERO);
        });
        of_rings.map_err(|fault| near.in_job(fault)).and(of_fabric)
    }

    fn unattributed_error(&mut self) -> Option<String> {
        self.far.unattributed_error()
    }

    fn note_lost(&mut self, peer: u32) {
        self.far.note_lost(peer);
    }

    fn note_failed(&mut self) {
        if let Some(near) = &mut self.near {
            near.endpoint.note_failed();
        }
        self.far.note_failed();
    }

    fn abandon(&mut self, peer: u32) {
        if let Some(near) = &mut self.near
            && let Some(number) = near.number_of(peer)
        {
            near.endpoint.abandon(number);
        }
        self.far.abandon(peer);
    }

    fn is_streaming(&self) -> bool {
        self.near.as_ref().is_some_and(|near| near.endpoint.is_streaming())
    }

    fn note_closing(&mut self) {
        self.near.iter_mut().for_each(|near| near.endpoint.note_closing());
        self.far.note_closing();
    }

    fn process_state(&mut self, rank: u32) -> ProcessState {
        self.far.process_state(rank)
    }

    fn close(&mut self, orderly: bool) -> bool {
        let has_near_let_go = self.near.as_mut().is_none_or(|near| near.endpoint.close(orderly));
        self.far.close(orderly) && has_near_let_go
    }
}
