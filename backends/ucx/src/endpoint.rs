//! One port's endpoint.

use std::os::fd::BorrowedFd;
use std::ptr::null_mut;
use std::time::Duration;

use fabric_contract::copying::Stores;
use fabric_contract::{
    Access, Attachment, Capabilities, Completion, Doorbell, Exposure, Fabric, Fault, Lane,
    MemoryKind, Post, Posted, ProcessState, RemoteKey, Ring, Span, Spares, Strategy, TagBits,
};
use fabric_launch::{NodeWatch, Resolver, Watchdog};
use ucx_sys::*;

use crate::callbacks::{self, Context, Parked};
use crate::remote;
use crate::resources::Resources;
use crate::status::{call, check, request};

/// UCX sends so much with no request on shared memory. A transport that cannot refuses, and the packet goes by `send`.
const SHORT_BYTES: usize = 88;

/// One port on UCX.
pub struct Endpoint {
    resources: Resources,
    capabilities: Capabilities,
    resolver: Resolver,
    node: NodeWatch,
    tags: TagBits,
    /// Where a short packet is made.
    short: [u8; SHORT_BYTES],
    /// Requests that have ended. They are freed after the program has had their events.
    spent: Vec<*mut std::ffi::c_void>,
    /// Whether the last progress of the worker did anything.
    progressed: bool,
    /// Where a message could pass a flushed write, this watches the fence that prevents it, which blocks.
    fence_watchdog: Option<Watchdog>,
    /// Whether a write has been posted that must not be reported before a fence.
    is_fence_due: bool,
    doorbell: Doorbell,
}

// SAFETY: the worker is serialized, so any one thread may use it, and callbacks run only in its calls.
unsafe impl Send for Endpoint {}

impl Endpoint {
    pub(crate) fn new(
        resources: Resources,
        own: Capabilities,
        resolver: Resolver,
        node: NodeWatch,
        ports: u32,
        fence_watchdog: Option<Watchdog>,
    ) -> Result<Self, Fault> {
        let tags = TagBits {
            me: own.rank * ports + own.port,
            is_per_peer: own.strategy == Strategy::PerPeer,
        };
        Ok(Self {
            resources,
            capabilities: own,
            resolver,
            node,
            tags,
            short: [0; SHORT_BYTES],
            spent: Vec::new(),
            progressed: false,
            fence_watchdog,
            is_fence_due: false,
            doorbell: Doorbell::new()?,
        })
    }

    /// The endpoint to a peer, or `None` while its address is being looked up.
    #[inline]
    fn endpoint(&mut self, peer: u32) -> Result<Option<ucp_ep_h>, String> {
        let known = self.resources.endpoints[peer as usize];
        if !known.is_null() {
            return Ok(Some(known));
        }
        let Some(address) = self.resolver.poll(peer)? else { return Ok(None) };
        // SAFETY: the job's records hold the addresses of its workers.
        unsafe { self.resources.connect(peer, &address) }.map(Some)
    }

    /// Waits until every write that has been posted is in its target's memory.
    #[cold]
    fn fence(&mut self) -> Result<(), String> {
        let Some(watchdog) = &self.fence_watchdog else { return Ok(()) };
        self.is_fence_due = false;
        // SAFETY: the worker is open, and the inbox is not borrowed.
        watchdog.watch(|| unsafe { call!(ucp_worker_fence(self.resources.worker)) })
    }

    /// The context and the parameters of an operation that is about to be posted.
    #[inline]
    fn prepare(
        &mut self,
        post: Post,
        span: Span<ucp_mem_h>,
        cb: Callback,
        flags: u32,
    ) -> (*mut Context, ucp_request_param_t) {
        let context = self.resources.contexts.of(post.op);
        let inbox = &raw const *self.resources.inbox;
        let Post { op, peer, tag, .. } = post;
        // SAFETY: the operation is not pending, so nothing else refers to its context.
        unsafe { context.write(Context { inbox, op, peer, tag, ..Context::default() }) };
        let mut op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | flags;
        if !span.registration.is_null() {
            op_attr_mask |= UCP_OP_ATTR_FIELD_MEMH;
        }
        let user_data = context.cast();
        let memh = span.registration;
        (context, ucp_request_param_t { op_attr_mask, cb, user_data, memh, ..Default::default() })
    }

    /// Posts a tagged receive, or the receive of a `message` that a probe has found.
    ///
    /// # Safety
    /// As for [`Fabric::receive`].
    #[inline]
    unsafe fn post_receive(
        &mut self,
        post: Post,
        span: Span<ucp_mem_h>,
        message: ucp_tag_message_h,
    ) -> Result<(), String> {
        // With this flag a receive always ends in its callback.
        let cb = Callback { recv: Some(callbacks::received) };
        let (context, param) = self.prepare(post, span, cb, UCP_OP_ATTR_FLAG_NO_IMM_CMPL);
        let worker = self.resources.worker;
        let start = span.start.cast();
        let (bits, ignore) = TagBits::of_receive(post);
        // SAFETY: the caller's duty, and the context lasts as long as the worker.
        unsafe {
            let result = match message.is_null() {
                true => ucp_tag_recv_nbx(worker, start, span.len, bits, !ignore, &param),
                false => ucp_tag_msg_recv_nbx(worker, start, span.len, message, &param),
            };
            (*context).request = request("a receive", result)?.unwrap_or(null_mut());
            (*context).is_tag_receive = true;
        }
        Ok(())
    }

    /// Receives what a probe finds, while there are spare buffers.
    fn probe(&mut self, queue: usize) -> Result<(), String> {
        loop {
            let Some(&(post, span)) = self.resources.inbox.borrow().spares.0[queue].front() else {
                return Ok(());
            };
            let (bits, ignore) = TagBits::of_receive(post);
            let mut info = ucp_tag_recv_info_t::default();
            // SAFETY: the worker is open.
            let message =
                unsafe { ucp_tag_probe_nb(self.resources.worker, bits, !ignore, 1, &mut info) };
            if message.is_null() {
                return Ok(());
            }
            self.resources.inbox.borrow_mut().spares.0[queue].pop_front();
            // SAFETY: a spare is a pending receive.
            unsafe { self.post_receive(post, span, message) }?;
        }
    }

    /// Gives parked active messages the spare buffers that have come since.
    fn unpark(&mut self, queue: usize) -> Result<(), String> {
        loop {
            let mut inbox = self.resources.inbox.borrow_mut();
            if inbox.parked[queue].is_empty() {
                return Ok(());
            }
            let spare = inbox.spares.0[queue].pop_front();
            let Some(((post, span), (tag, parked))) =
                spare.and_then(|s| Some((s, inbox.parked[queue].pop_front()?)))
            else {
                return Ok(());
            };
            match parked {
                Parked::Copied(len) => {
                    let (front, back) = inbox.overflow[queue].as_slices();
                    let front = &front[..len.min(front.len())];
                    // SAFETY: a spare is a pending receive.
                    let landed = unsafe {
                        Completion::land(&[front, &back[..len - front.len()]], tag, (post, span))
                    };
                    inbox.overflow[queue].drain(..len);
                    inbox.ended.push((landed, UCS_OK));
                }
                Parked::Rendezvous(data, len) => {
                    drop(inbox);
                    let cb = Callback { recv_am: Some(callbacks::fetched) };
                    let (context, param) =
                        self.prepare(Post { tag, ..post }, span, cb, UCP_OP_ATTR_FLAG_NO_IMM_CMPL);
                    let worker = self.resources.worker;
                    let len = len.min(span.len);
                    // SAFETY: a spare is a pending receive, and the description is fetched only here.
                    unsafe {
                        let result =
                            ucp_am_recv_data_nbx(worker, data, span.start.cast(), len, &param);
                        (*context).request =
                            request("ucp_am_recv_data_nbx", result)?.unwrap_or(null_mut());
                    }
                }
            }
        }
    }

    #[inline]
    fn free_spent(&mut self) {
        while let Some(request) = self.spent.pop() {
            // SAFETY: the request has completed, and its context has forgotten it.
            unsafe { ucp_request_free(request) };
        }
    }

    /// Reports what has ended.
    #[inline(always)]
    fn collect(&mut self, completions: &mut Vec<Completion>) -> Result<(), Fault> {
        let mut inbox = self.resources.inbox.borrow_mut();
        let mut outcome = Ok(());
        for &(completion, status) in &inbox.ended {
            // SAFETY: the operation has ended, so nothing else refers to its context.
            let context = unsafe { &mut *self.resources.contexts.of(completion.op) };
            let request = std::mem::replace(&mut context.request, null_mut());
            if !request.is_null() {
                self.spent.push(request);
            }
            match check("a transfer", status) {
                Ok(()) => completions.push(completion),
                // A sender has died halfway through a packet. The buffer is needed for the next.
                Err(_) if context.peer.is_none() && self.resources.outlives_peers => {
                    completions.push(Completion::sent(completion.op))
                }
                Err(cause) => outcome = Err(Fault { peer: context.peer, cause }),
            }
        }
        inbox.ended.clear();
        // A peer's last word, which may name the real cause, goes before the news that it hung up.
        if completions.is_empty()
            && let Some((endpoint, status)) = inbox.broken.pop()
        {
            let peer = self.resources.endpoints.iter().position(|&known| known == endpoint);
            check("the connection", status)
                .map_err(|cause| Fault { peer: peer.map(|p| p as u32), cause })?;
        }
        outcome
    }
}

// SAFETY: UCX uses a buffer only until its request completes or its worker is destroyed.
unsafe impl Fabric for Endpoint {
    type Registration = ucp_mem_h;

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
    ) -> Result<ucp_mem_h, Fault> {
        kind.require_host()?;
        // SAFETY: the caller's duty.
        let registered = unsafe { self.resources.register(start, len) };
        registered.map_err(|cause| fabric_launch::registration_failure(len, &cause).into())
    }

    unsafe fn deregister(&mut self, region: ucp_mem_h) -> bool {
        // SAFETY: the caller's duty.
        unsafe { self.resources.deregister(region) }
    }

    #[inline(always)]
    unsafe fn send(&mut self, post: Post, span: Span<ucp_mem_h>) -> Result<Posted, Fault> {
        let lost = |cause| Fault { peer: post.peer, cause };
        let Some(to) = self.endpoint(post.peer.unwrap_or_default()).map_err(lost)? else {
            return Ok(Posted::Again);
        };
        let active = self.capabilities.strategy == Strategy::ActiveMessage;
        let cb = Callback { send: Some(callbacks::sent) };
        let (context, mut param) = self.prepare(post, span, cb, 0);
        // SAFETY: the caller keeps the span valid while the send is pending, and the context, which
        // holds the header, lasts as long as the worker.
        unsafe {
            let result = match Spares::<()>::queue(post.lane).filter(|_| active) {
                None => ucp_tag_send_nbx(
                    to,
                    span.start.cast(),
                    span.len,
                    self.tags.of_send(post),
                    &param,
                ),
                Some(0) => {
                    ucp_am_send_nbx(to, 0, null_mut(), 0, span.start.cast(), span.len, &param)
                }
                Some(_) => {
                    // An eager payload would be copied out of UCX's buffer.
                    param.op_attr_mask |= UCP_OP_ATTR_FIELD_FLAGS;
                    param.flags = UCP_AM_SEND_FLAG_RNDV;
                    let header = (&raw const (*context).tag).cast();
                    ucp_am_send_nbx(
                        to,
                        1,
                        header,
                        size_of::<u32>(),
                        span.start.cast(),
                        span.len,
                        &param,
                    )
                }
            };
            let Some(request) = request("a send", result).map_err(lost)? else {
                return Ok(Posted::Done);
            };
            (*context).request = request;
        }
        Ok(Posted::Pending)
    }

    #[inline(always)]
    fn inject(&mut self, peer: u32, len: usize, write: impl FnOnce(&mut [u8], Stores)) -> bool {
        let is_tagged = self.capabilities.strategy != Strategy::ActiveMessage;
        if len > SHORT_BYTES || !is_tagged || self.resources.worker.is_null() {
            return false;
        }
        let to = self.resources.endpoints[peer as usize];
        if to.is_null() {
            return false;
        }
        write(&mut self.short[..len], Stores::Cached);
        let tag = self.tags.of_send(Post { op: 0, lane: Lane::Packet, peer: Some(peer), tag: 0 });
        let at_once = ucp_request_param_t {
            op_attr_mask: UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL,
            ..Default::default()
        };
        // SAFETY: the endpoint lasts as long as the worker. With this flag UCX keeps nothing, and returns no request.
        unsafe { ucp_tag_send_nbx(to, self.short.as_ptr().cast(), len, tag, &at_once) }.is_null()
    }

    #[inline]
    unsafe fn receive(&mut self, post: Post, span: Span<ucp_mem_h>) -> Result<Posted, Fault> {
        let unposted =
            matches!(self.capabilities.strategy, Strategy::Probe | Strategy::ActiveMessage);
        if !(unposted && self.resources.inbox.borrow_mut().spares.keep(post, span)) {
            // SAFETY: the caller's duty.
            unsafe { self.post_receive(post, span, null_mut()) }?;
        }
        Ok(Posted::Pending)
    }

    fn take_back(&mut self, op: u32, patience: Duration, _: &mut Vec<Completion>) -> bool {
        // SAFETY: a context lasts as long as the worker, and no callback is running.
        let request = unsafe { (*self.resources.contexts.of(op)).request };
        // SAFETY: a context forgets its request before that is freed.
        request.is_null() || unsafe { self.resources.cancel(request, patience) }
    }

    unsafe fn access(
        &mut self,
        access: Access,
        post: Post,
        span: Span<ucp_mem_h>,
        target: RemoteKey,
    ) -> Result<Posted, Fault> {
        let lost = |cause| Fault { peer: post.peer, cause };
        let endpoint = self.resources.endpoints[post.peer.unwrap_or_default() as usize];
        let cb = Callback { send: Some(callbacks::sent) };
        let (context, param) = self.prepare(post, span, cb, 0);
        self.is_fence_due |= self.fence_watchdog.is_some() && access != Access::Get;
        // SAFETY: the caller's duty. Attaching has made the endpoint, and the context lasts as long as the worker.
        unsafe {
            let started = if access == Access::Put {
                // Only the flush calls back. UCX lets go of a request that is freed early once it has ended.
                let silent = ucp_request_param_t {
                    op_attr_mask: param.op_attr_mask & UCP_OP_ATTR_FIELD_MEMH,
                    ..param
                };
                if let Some(put) =
                    remote::post(endpoint, access, span, target, silent).map_err(lost)?
                {
                    ucp_request_free(put);
                }
                remote::flush(endpoint, &param)
            } else {
                remote::post(endpoint, access, span, target, param)
            };
            match started.map_err(lost)? {
                Some(request) => (*context).request = request,
                None if self.is_fence_due => {
                    self.resources
                        .inbox
                        .borrow_mut()
                        .ended
                        .push((Completion::sent(post.op), UCS_OK));
                }
                None => return Ok(Posted::Done),
            }
        }
        Ok(Posted::Pending)
    }

    unsafe fn open_window(
        &mut self,
        id: u32,
        offered: *mut [u8],
    ) -> Result<Option<Exposure>, Fault> {
        let opened = self.resources.open_window(id, offered.len());
        opened
            .map(Some)
            .map_err(|cause| fabric_launch::registration_failure(offered.len(), &cause).into())
    }

    fn close_window(&mut self, id: u32) -> bool {
        // SAFETY: by the contract, no port uses the window any more.
        unsafe { self.resources.close_window(id) }
    }

    fn export(&mut self, span: Span<ucp_mem_h>) -> Result<Vec<u8>, Fault> {
        self.resources.check_open()?;
        // SAFETY: a span's region is registered.
        Ok(unsafe { remote::pack(self.resources.context, span.registration, span.start) }?)
    }

    unsafe fn attach(&mut self, peer: u32, key: &[u8]) -> Result<Option<Attachment>, Fault> {
        let lost = |cause| Fault { peer: Some(peer), cause };
        let Some(endpoint) = self.endpoint(peer).map_err(lost)? else { return Ok(None) };
        // SAFETY: the caller's duty.
        unsafe { self.resources.keys.attach(endpoint, key) }.map(Some).map_err(lost)
    }

    unsafe fn detach(&mut self, attachment: Attachment) {
        // SAFETY: the caller's duty.
        unsafe { self.resources.keys.detach(attachment) };
    }

    #[inline(always)]
    fn progress(&mut self, completions: &mut Vec<Completion>) -> Result<(), Fault> {
        self.resources.check_open()?;
        self.free_spent();
        if self.is_fence_due {
            self.fence()?;
        }
        // SAFETY: the worker is open, and the inbox is not borrowed.
        self.progressed = unsafe { ucp_worker_progress(self.resources.worker) } > 0;
        match self.capabilities.strategy {
            Strategy::Probe => (0..2).try_for_each(|queue| self.probe(queue))?,
            Strategy::ActiveMessage => (0..2).try_for_each(|queue| self.unpark(queue))?,
            _ => {}
        }
        self.collect(completions)
    }

    /// The worker may be armed only after a progress that did nothing, and refuses if it is busy.
    fn wait(&mut self, timeout: Duration, also: &[BorrowedFd<'_>]) -> Result<(), Fault> {
        self.resources.check_open()?;
        if self.progressed || !self.resources.inbox.borrow().ended.is_empty() {
            return Ok(());
        }
        // SAFETY: the worker is open, and owns the descriptor.
        unsafe {
            let status = ucp_worker_arm(self.resources.worker);
            if status != UCS_ERR_BUSY {
                check("ucp_worker_arm", status)?;
                self.doorbell.wait(
                    Some(BorrowedFd::borrow_raw(self.resources.descriptor)),
                    also,
                    timeout,
                );
            }
        }
        Ok(())
    }

    fn exit_process(&self) -> ! {
        fabric_launch::exit_now(1)
    }

    fn note_lost(&mut self, peer: u32) {
        self.fence_watchdog.iter().for_each(|watchdog| watchdog.note_lost(peer));
    }

    fn note_closing(&mut self) {
        self.fence_watchdog.iter().for_each(Watchdog::note_closing);
    }

    fn process_state(&mut self, rank: u32) -> ProcessState {
        self.node.state(rank)
    }

    fn close(&mut self, orderly: bool) -> bool {
        self.free_spent();
        self.resources.close(orderly)
    }
}
