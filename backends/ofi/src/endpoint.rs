//! One port's endpoint.

use std::ffi::{c_int, c_void};
use std::os::fd::BorrowedFd;
use std::ptr::null_mut;
use std::time::{Duration, Instant};

use fabric_launch::{NodeWatch, Resolver, Watchdog};
use fabric_transport::Strategy;
use fabric_transport::backend::{
    Access, Backend, Capabilities, Completion, Doorbell, Exposure, Fault, Lane, Post, Posted,
    ProcessState, RemoteKey, Ring, Span, Spares, TagBits, forced,
};
use ofi_sys::*;

use crate::context::{Operation, Role};
use crate::quirks::Quirks;
use crate::remote;
use crate::resources::{FI_ADDR_UNSPEC, Region, Resources};
use crate::status::{check, describe, text};

const AGAIN: isize = -(FI_EAGAIN as isize);
const ERROR_AVAILABLE: isize = -(FI_EAVAIL as isize);
/// How long closing waits for cancelled receives, which not every provider gives back.
const CANCELLING: Duration = Duration::from_millis(50);

/// A sleep that ends sooner was none, and so many of those in a row end the trust in the descriptor.
const NO_SLEEP: Duration = Duration::from_micros(20);
const FALSE_ALARMS: u32 = 16;

/// Under [`Strategy::Probe`], how far the first spare of a queue has got.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Peek {
    Idle,
    Posted,
    Found,
}

/// One port on libfabric.
pub struct Endpoint {
    resources: Resources,
    capabilities: Capabilities,
    resolver: Resolver,
    /// By peer. `FI_ADDR_UNSPEC` until first use.
    addresses: Vec<fi_addr_t>,
    tags: TagBits,
    spares: Spares<Region>,
    peeks: [Peek; 2],
    entries: [fi_cq_tagged_entry; 32],
    /// In tests, the state of the random numbers that refuse some posts.
    posts: Option<u32>,
    quirks: Quirks,
    /// The first error that named no peer, until the protocol asks for it.
    unattributed: Option<String>,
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
        ports: u32,
        watchdog: Watchdog,
        node: NodeWatch,
    ) -> Result<Self, Fault> {
        Ok(Self {
            resources,
            resolver,
            addresses: vec![FI_ADDR_UNSPEC; (own.ranks * ports) as usize],
            tags: TagBits {
                me: own.rank * ports + own.port,
                is_per_peer: own.strategy == Strategy::PerPeer,
            },
            capabilities: own,
            spares: Spares::default(),
            peeks: [Peek::Idle; 2],
            entries: Default::default(),
            posts: forced("eagain").then_some(0),
            quirks,
            unattributed: None,
            false_alarms: 0,
            doorbell: Doorbell::new()?,
            watchdog,
            node,
        })
    }

    pub(crate) fn name_job(&self, first_address: &[u8]) {
        self.resources.membership.iter().for_each(|membership| membership.name_job(first_address));
    }

    /// The peer's address, or `None` while it is being looked up.
    #[inline]
    fn address(&mut self, peer: u32) -> Result<Option<fi_addr_t>, String> {
        if self.addresses[peer as usize] == FI_ADDR_UNSPEC {
            let Some(address) = self.resolver.poll(peer)? else { return Ok(None) };
            self.addresses[peer as usize] =
                self.watchdog.watch_send(peer, || self.resources.insert(&address))?;
        }
        Ok(Some(self.addresses[peer as usize]))
    }

    /// Whether a test wants this post to meet `FI_EAGAIN`: three in seven do. They follow no period, with which a
    /// polling loop could fall in step.
    #[inline]
    fn refuses(&mut self) -> bool {
        self.posts.as_mut().is_some_and(|posts| {
            *posts = posts.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            (*posts >> 16) % 7 < 3
        })
    }

    /// The context of an operation that is about to be posted.
    #[inline]
    fn context(&mut self, post: Post, start: *mut u8, role: Role) -> *mut c_void {
        let context = self.resources.contexts.of(post.op).cast();
        let operation = Operation {
            op: post.op,
            peer: post.peer,
            start: start.addr(),
            is_sending: false,
            role,
        };
        // SAFETY: it is one of this endpoint's.
        unsafe { *Operation::of(context) = operation };
        context
    }

    fn contexts_where(&self, is_wanted: impl Fn(&Operation) -> bool) -> Vec<*mut c_void> {
        let all = self.resources.contexts.all().iter().map(|context| context.cast());
        // SAFETY: each is one of this endpoint's.
        all.filter(|&context| is_wanted(unsafe { Operation::of(context) })).collect()
    }

    #[inline]
    fn is_untagged(&self, post: Post) -> bool {
        post.lane == Lane::Packet && self.capabilities.strategy == Strategy::MultiRecv
    }

    /// Posts a receive, a peek (`FI_PEEK`), or the receive of what a peek has claimed (`FI_CLAIM`).
    ///
    /// # Safety
    /// As for [`Backend::receive`].
    #[inline]
    unsafe fn post_receive(
        &mut self,
        post: Post,
        span: Span<Region>,
        flags: u64,
    ) -> Result<Posted, Fault> {
        // A provider that mismatches a late exact receive never refuses one.
        if self.refuses() && !(self.quirks.mismatches_unexpected && post.lane == Lane::Exact) {
            return Ok(Posted::Again);
        }
        let peeking = flags & u64::from(FI_PEEK) != 0;
        let endpoint = self.resources.endpoint;
        let context =
            self.context(post, span.start, if peeking { Role::Peek } else { Role::Whole });
        let (tag, ignore) = TagBits::of_receive(post);
        let addr = FI_ADDR_UNSPEC;
        let buffer = iovec { iov_base: span.start.cast(), iov_len: span.len };
        let mut descriptor = span.registration.descriptor;
        let msg_iov = &raw const buffer;
        let desc = &raw mut descriptor;
        let iov_count = usize::from(!peeking);
        // SAFETY: the caller's duty. An array of one element is read during the call.
        let code = self.watchdog.watch(|| unsafe {
            if self.is_untagged(post) {
                let message = fi_msg { msg_iov, desc, iov_count, addr, context, data: 0 };
                fi_recvmsg(endpoint, &message, FI_MULTI_RECV.into())
            } else if flags == 0 {
                fi_trecv(
                    endpoint,
                    buffer.iov_base,
                    span.len,
                    descriptor,
                    addr,
                    tag,
                    ignore,
                    context,
                )
            } else {
                let message =
                    fi_msg_tagged { msg_iov, desc, iov_count, addr, tag, ignore, context, data: 0 };
                fi_trecvmsg(endpoint, &message, flags)
            }
        });
        if code != 0 {
            self.context(post, null_mut(), Role::Whole);
        }
        Ok(posted("a receive", code, Posted::Pending)?)
    }

    /// Takes the first spare of a queue one step on: to a peek, or from a find to its receive.
    fn probe(&mut self, queue: usize) -> Result<(), Fault> {
        let Some(&(post, span)) = self.spares.0[queue].front() else { return Ok(()) };
        let (flags, next) = match self.peeks[queue] {
            Peek::Idle => (u64::from(FI_PEEK) | FI_CLAIM, Peek::Posted),
            Peek::Posted => return Ok(()),
            Peek::Found => (FI_CLAIM, Peek::Idle),
        };
        // SAFETY: a spare is a pending receive.
        if unsafe { self.post_receive(post, span, flags) }? == Posted::Pending {
            self.peeks[queue] = next;
            if next == Peek::Idle {
                self.spares.0[queue].pop_front();
            }
        }
        Ok(())
    }

    /// Posts the receives of what peeks have found, and says whether none is left. 1.17's `net` loses a
    /// short message if any other receive is posted between its peek and its claim.
    fn claim_finds(&mut self) -> Result<bool, Fault> {
        for queue in 0..self.peeks.len() {
            if self.peeks[queue] == Peek::Found {
                self.probe(queue)?;
            }
        }
        Ok(!self.peeks.contains(&Peek::Found))
    }

    fn peek_ended(&mut self, op: u32, next: Peek) {
        let is_packet = self.spares.0[0].front().is_some_and(|(post, _)| post.op == op);
        self.peeks[usize::from(!is_packet)] = next;
    }

    /// Reads the completion queue. Returns whether it held anything.
    #[inline]
    fn read_queue(&mut self, completions: &mut Vec<Completion>) -> Result<bool, Fault> {
        // SAFETY: the entries are room for that many, in the queue's format.
        let count = self.watchdog.watch(|| unsafe {
            fi_cq_read(self.resources.queue, self.entries.as_mut_ptr().cast(), self.entries.len())
        });
        match count {
            AGAIN => return Ok(false),
            ERROR_AVAILABLE => return self.read_error().map(|()| true),
            _ => check("fi_cq_read", count)?,
        }
        self.false_alarms = 0;
        let multi_recv = self.capabilities.strategy == Strategy::MultiRecv;
        for index in 0..count as usize {
            let fi_cq_tagged_entry { op_context, flags, len, buf, tag, .. } = self.entries[index];
            // SAFETY: every operation that completes was posted with one of this endpoint's contexts.
            let operation = unsafe { Operation::of(op_context) };
            let Operation { op, start, role, .. } = *operation;
            let mut completion = Completion::received(op, TagBits::tag(tag), len);
            if role == Role::Peek {
                self.peek_ended(op, Peek::Found);
                continue;
            } else if multi_recv && start != 0 && flags & u64::from(FI_TAGGED) == 0 {
                // The entry that gives the buffer back may hold no message.
                let has_message = flags & u64::from(FI_RECV) != 0 && len > 0;
                (completion.offset, completion.len) =
                    if has_message { (buf.addr() - start, len) } else { (0, 0) };
                completion.last = flags & u64::from(FI_MULTI_RECV) != 0;
            }
            if completion.last {
                operation.end();
            }
            completions.push(completion);
        }
        Ok(true)
    }

    fn read_error(&mut self) -> Result<(), Fault> {
        let mut error = fi_cq_err_entry::default();
        // SAFETY: a zeroed entry asks the provider to keep its own details.
        if unsafe { fi_cq_readerr(self.resources.queue, &mut error, 0) } < 1 {
            return Ok(());
        }
        // The context of an inject's error is null, or the endpoint's.
        let known =
            self.resources.contexts.all().iter().find(|ours| ours.cast() == error.op_context);
        let operation = known.map(|&context| {
            // SAFETY: it is one of this endpoint's.
            let operation = unsafe { Operation::of(context.cast()) };
            operation.end();
            (operation.op, operation.peer, operation.role)
        });
        if let Some((op, _, Role::Peek)) = operation.filter(|_| error.err == FI_ENOMSG as c_int) {
            self.peek_ended(op, Peek::Idle);
            return Ok(());
        }
        // SAFETY: the details are valid until the queue is next read.
        let detail = unsafe {
            text(fi_cq_strerror(
                self.resources.queue,
                error.prov_errno,
                error.err_data,
                null_mut(),
                0,
            ))
        };
        let cause = format!("a transfer failed: {} ({detail})", describe(error.err.abs()));
        match operation {
            Some((_, peer @ Some(_), _)) => return Err(Fault { peer, cause }),
            _ => _ = self.unattributed.get_or_insert(cause),
        }
        Ok(())
    }
}

#[inline]
fn posted(what: &str, code: isize, success: Posted) -> Result<Posted, String> {
    if code == AGAIN { Ok(Posted::Again) } else { check(what, code).map(|()| success) }
}

// SAFETY: libfabric uses a buffer only until its completion, or until its endpoint is closed.
unsafe impl Backend for Endpoint {
    type Registration = Region;

    fn capabilities(&self) -> Capabilities {
        self.capabilities.clone()
    }

    fn ring(&self) -> Ring {
        self.doorbell.ring()
    }

    unsafe fn register(&mut self, start: *mut u8, len: usize) -> Result<Region, Fault> {
        // SAFETY: the caller's duty.
        let registered = unsafe { self.resources.register(start, len) };
        registered.map_err(|cause| fabric_launch::registration_failure(len, &cause).into())
    }

    unsafe fn deregister(&mut self, region: Region) -> bool {
        self.resources.deregister(region)
    }

    #[inline(always)]
    unsafe fn send(&mut self, post: Post, span: Span<Region>) -> Result<Posted, Fault> {
        let lost = |cause| Fault { peer: post.peer, cause };
        let Some(to) = self.address(post.peer.unwrap_or_default()).map_err(lost)? else {
            return Ok(Posted::Again);
        };
        let endpoint = self.resources.endpoint;
        let tag = self.tags.of_send(post);
        let untagged = self.is_untagged(post);
        let start = span.start.cast();
        let len = span.len;
        let descriptor = span.registration.descriptor;
        if len > self.resources.largest_bytes {
            return Err(format!("the provider cannot send {len} bytes in one message").into());
        } else if self.refuses() {
            return Ok(Posted::Again);
        }
        let injected = len <= self.resources.inject_bytes;
        let context =
            if injected { null_mut() } else { self.context(post, null_mut(), Role::Whole) };
        // SAFETY: the caller keeps the span valid while the send is pending.
        let code = self.watchdog.watch_send(post.peer.unwrap_or_default(), || unsafe {
            match (injected, untagged) {
                (true, true) => fi_inject(endpoint, start, len, to),
                (true, false) => fi_tinject(endpoint, start, len, to, tag),
                (false, true) => fi_send(endpoint, start, len, descriptor, to, context),
                (false, false) => fi_tsend(endpoint, start, len, descriptor, to, tag, context),
            }
        });
        if code == 0 && !injected {
            // SAFETY: the context is one of this endpoint's.
            unsafe { Operation::of(context).is_sending = true };
        }
        let success = if injected { Posted::Done } else { Posted::Pending };
        posted("a send", code, success).map_err(lost)
    }

    #[inline]
    unsafe fn receive(&mut self, post: Post, span: Span<Region>) -> Result<Posted, Fault> {
        if self.capabilities.strategy == Strategy::Probe {
            if self.spares.keep(post, span) {
                return Ok(Posted::Pending);
            } else if !self.claim_finds()? {
                return Ok(Posted::Again);
            }
        }
        // SAFETY: the caller's duty.
        unsafe { self.post_receive(post, span, 0) }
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
        let lost = |cause| Fault { peer: post.peer, cause };
        let peer = post.peer.unwrap_or_default();
        let Some(address) = self.address(peer).map_err(lost)? else { return Ok(Posted::Again) };
        if self.refuses() {
            return Ok(Posted::Again);
        }
        let context = self.context(post, null_mut(), Role::Whole);
        // SAFETY: the caller's duty.
        let code = self.watchdog.watch_send(peer, || unsafe {
            remote::post(self.resources.endpoint, access, span, address, target, context)
        });
        // SAFETY: the context is one of this endpoint's.
        unsafe { Operation::of(context).is_sending = code == 0 };
        posted("an access to its memory", code, Posted::Pending).map_err(lost)
    }

    unsafe fn open_window(
        &mut self,
        id: u32,
        offered: *mut [u8],
    ) -> Result<Option<Exposure>, Fault> {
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
        if self.capabilities.strategy != Strategy::Probe {
            return self.read_queue(completions).map(drop);
        }
        // A message takes a round to be peeked at, and another to be claimed.
        for _ in 0..2 {
            self.probe(0)?;
            self.probe(1)?;
            while self.read_queue(completions)? {}
        }
        Ok(())
    }

    fn wait(&mut self, timeout: Duration) -> Result<(), Fault> {
        // The descriptor of 1.17's `net` can stay ready with nothing to read. Naps then take its place.
        if let Some(naps) = self.false_alarms.checked_sub(FALSE_ALARMS) {
            self.false_alarms += u32::from(naps < 64);
            self.doorbell.wait(None, timeout.min(NO_SLEEP * (1 << (naps / 8))));
            return Ok(());
        }
        let mut queue = self.resources.queue.cast();
        let start = Instant::now();
        let descriptor = self.resources.descriptor.filter(|_| self.capabilities.wakes);
        // SAFETY: the queue is open, and owns the descriptor.
        unsafe {
            let mut try_wait = || fi_trywait(self.resources.fabric, &mut queue, 1);
            if descriptor.is_none() || self.watchdog.watch(&mut try_wait) == 0 {
                self.doorbell.wait(descriptor.map(|fd| BorrowedFd::borrow_raw(fd)), timeout);
            }
        }
        let was_cut_short = descriptor.is_some() && start.elapsed() < NO_SLEEP.min(timeout);
        self.false_alarms = if was_cut_short { self.false_alarms + 1 } else { 0 };
        Ok(())
    }

    fn unattributed_error(&mut self) -> Option<String> {
        self.unattributed.take().or_else(|| self.watchdog.watch(|| self.resources.event_error()))
    }

    fn note_lost(&mut self, peer: u32) {
        self.watchdog.note_lost(peer);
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
