//! One port's endpoint.

use std::ffi::c_int;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fabric_contract::{
    Access, Attachment, Capabilities, Completion, Doorbell, Exposure, Fabric, Fault, Lane, Post,
    Posted, ProcessState, RemoteKey, Ring, Span, Spares, Strategy, forced,
};
use fabric_launch::{NodeWatch, Watchdog};
use mpi::ffi::{self, MPI_Comm, MPI_Request, MPI_Status};

use crate::remote::Windows;
use crate::resources::Communicators;
use crate::status::{call, check};
use crate::wildcards::{Wildcards, cancel};

/// A progress that has completed accesses returns them at once, but for one in so many.
const FLUSHES_A_POLL: u32 = 16;

#[derive(Clone, Copy)]
struct PostedOperation {
    post: Post,
    receive: bool,
}

/// One port of an MPI rank.
pub struct Endpoint {
    capabilities: Capabilities,
    ports: u32,
    /// These keep our own MPI from ending. They are leaked unless the endpoint has closed in good order.
    communicators: ManuallyDrop<Arc<Communicators>>,
    has_closed_well: bool,
    wildcards: Wildcards,
    /// Why no packet could be lent. The next `progress` reports it.
    lending_error: Option<String>,
    /// The other active requests, with no gaps, and what each is for.
    requests: Vec<MPI_Request>,
    pending: Vec<PostedOperation>,
    indices: Vec<c_int>,
    statuses: Vec<MPI_Status>,
    spares: Spares<()>,
    windows: Windows,
    /// The operations of the accesses that wait for a flush.
    accesses: Vec<u32>,
    flushes: u32,
    synchronous: bool,
    doorbell: Doorbell,
    node: NodeWatch,
    watchdog: Watchdog,
}

// SAFETY: every use of MPI is made under a permit, which for a guest checks that this thread may call it. Our own
// MPI runs at `MULTIPLE`, unless one thread at a time calls it. It then runs at `SERIALIZED`, or at `SINGLE` where that differs
// only by locks (`provider::locks_needlessly`).
unsafe impl Send for Endpoint {}

impl Endpoint {
    pub(crate) fn new(
        capabilities: Capabilities,
        ports: u32,
        communicators: Arc<Communicators>,
        windows: Windows,
        node: NodeWatch,
        watchdog: Watchdog,
    ) -> Result<Self, Fault> {
        let (wildcards, requests, pending, indices, statuses, spares) = Default::default();
        let synchronous = forced("synchronous");
        let doorbell = Doorbell::new()?;
        Ok(Self {
            capabilities,
            ports,
            windows,
            accesses: Vec::new(),
            flushes: 0,
            communicators: ManuallyDrop::new(communicators),
            has_closed_well: false,
            wildcards,
            lending_error: None,
            requests,
            pending,
            indices,
            statuses,
            spares,
            synchronous,
            doorbell,
            node,
            watchdog,
        })
    }

    #[inline]
    fn track(&mut self, request: MPI_Request, post: Post, receive: bool) -> Posted {
        self.requests.push(request);
        self.pending.push(PostedOperation { post, receive });
        Posted::Pending
    }

    /// MPI's tag for a message from the port `sender` of its rank. MPI tells only ranks apart.
    #[inline]
    fn tag(&self, post: Post, sender: u32) -> c_int {
        if post.lane == Lane::Ahead {
            (post.tag * self.ports + sender) as c_int
        } else {
            post.tag as c_int
        }
    }

    /// # Safety
    /// As for [`Fabric::receive`], and MPI may be called.
    unsafe fn post_receive(
        &mut self,
        post: Post,
        span: Span<()>,
        communicator: MPI_Comm,
    ) -> Result<(), String> {
        // SAFETY: the caller's duty.
        unsafe {
            let source =
                post.peer.map_or(ffi::RSMPI_ANY_SOURCE, |peer| (peer / self.ports) as c_int);
            let tag = if post.lane == Lane::Pooled {
                ffi::RSMPI_ANY_TAG
            } else {
                self.tag(post, post.peer.unwrap_or(0) % self.ports)
            };
            let start = span.start.cast();
            let len = span.len as c_int;
            let mut request = ffi::RSMPI_REQUEST_NULL;
            call!(MPI_Irecv(
                start,
                len,
                ffi::RSMPI_UINT8_T,
                source,
                tag,
                communicator,
                &mut request
            ))?;
            self.track(request, post, true);
        }
        Ok(())
    }

    /// Moves all but the wildcards. MPI may be called.
    #[inline(never)]
    fn poll(&mut self, completions: &mut Vec<Completion>) -> Result<(), Fault> {
        if let Some(cause) = self.lending_error.take() {
            return Err(cause.into());
        }
        if !self.accesses.is_empty() {
            // SAFETY: MPI may be called.
            unsafe { self.windows.flush(|rank, flush| self.watchdog.watch_send(rank, flush)) }?;
            completions.extend(self.accesses.drain(..).map(Completion::sent));
            // A program that does nothing but access memory must still get its messages.
            self.flushes = self.flushes.wrapping_add(1);
            if !self.flushes.is_multiple_of(FLUSHES_A_POLL) {
                return Ok(());
            }
        }
        if self.capabilities.strategy == Strategy::Probe {
            self.probe(0)?;
            self.probe(1)?;
        }
        if self.requests.is_empty() {
            return Ok(());
        }
        self.test_others(completions)
    }

    /// Takes the other requests that have ended. MPI may be called.
    fn test_others(&mut self, completions: &mut Vec<Completion>) -> Result<(), Fault> {
        let active = self.requests.len();
        let mut count = 0;
        if self.indices.len() < active {
            self.indices.resize(active, 0);
            // SAFETY: a status is plain integers.
            self.statuses.resize(active, unsafe { MaybeUninit::zeroed().assume_init() });
        }
        let indices = self.indices.as_mut_ptr();
        let statuses = self.statuses.as_mut_ptr();
        // SAFETY: each array has room for all the active requests.
        let mut test = || unsafe {
            call!(MPI_Testsome(
                active as c_int,
                self.requests.as_mut_ptr(),
                &mut count,
                indices,
                statuses
            ))
            .map(|()| count)
        };
        // Open MPI makes progress when it finds nothing, and reports the result only to the next call.
        let is_idle = completions.is_empty();
        let tested =
            test().and_then(|found| if found == 0 && is_idle { test() } else { Ok(found) });

        let ended = &mut self.indices[..count.max(0) as usize];
        let mut fault = tested.as_ref().err().map(|cause| Fault::from(cause.clone()));
        for (&index, status) in ended.iter().zip(&self.statuses) {
            let PostedOperation { post, receive } = self.pending[index as usize];
            let mut len = 0;
            // A status holds an error only when the call itself has failed.
            if let Err(cause) =
                check("a transfer", if tested.is_ok() { 0 } else { status.MPI_ERROR })
            {
                fault = Some(Fault { peer: post.peer, cause });
                continue;
            } else if receive {
                // SAFETY: the status is that of a completed receive, for which this cannot fail.
                unsafe { ffi::MPI_Get_count(status, ffi::RSMPI_UINT8_T, &mut len) };
            }
            completions.push(Completion::received(post.op, status.MPI_TAG as u32, len as usize));
        }
        ended.sort_unstable();
        for &index in ended.iter().rev() {
            self.requests.swap_remove(index as usize);
            self.pending.swap_remove(index as usize);
        }
        fault.map_or(Ok(()), Err)
    }

    /// Posts the spare buffers for packets, before a collective call of MPI's in which this rank cannot probe. A peer may wait
    /// for the end of a send before it makes that call, and MPI need not buffer it. MPI may be called.
    fn post_spare_packets(&mut self) -> Result<(), String> {
        let communicator = self.communicators.get(self.capabilities.port, Lane::Packet);
        while let Some((post, span)) = self.spares.0[0].pop_front() {
            // SAFETY: MPI may be called, and a spare's buffer is this endpoint's to write.
            unsafe { self.post_receive(post, span, communicator) }?;
        }
        Ok(())
    }

    /// Receives what a matched probe finds, while there are spare buffers.
    fn probe(&mut self, queue: usize) -> Result<(), String> {
        while let Some(&(post, span)) = self.spares.0[queue].front() {
            let communicator = self.communicators.get(self.capabilities.port, post.lane);
            // SAFETY: the outputs are local, and a spare's buffer is this endpoint's to write.
            unsafe {
                let mut found = 0;
                let mut message = ffi::RSMPI_MESSAGE_NULL;
                let mut request = ffi::RSMPI_REQUEST_NULL;
                let source = ffi::RSMPI_ANY_SOURCE;
                let tag = ffi::RSMPI_ANY_TAG;
                let status = ffi::RSMPI_STATUS_IGNORE;
                call!(MPI_Improbe(source, tag, communicator, &mut found, &mut message, status))?;
                if found == 0 {
                    break;
                }
                let start = span.start.cast();
                let len = span.len as c_int;
                call!(MPI_Imrecv(start, len, ffi::RSMPI_UINT8_T, &mut message, &mut request))?;
                self.track(request, post, true);
            }
            self.spares.0[queue].pop_front();
        }
        Ok(())
    }
}

// SAFETY: MPI uses a buffer only until its request completes, and `close` waits for every request.
unsafe impl Fabric for Endpoint {
    type Registration = ();
    const SENDS_AT_ONCE: bool = true;

    fn capabilities(&self) -> Capabilities {
        self.capabilities.clone()
    }

    fn ring(&self) -> Ring {
        self.doorbell.ring()
    }

    #[inline(always)]
    unsafe fn send(&mut self, post: Post, span: Span<()>) -> Result<Posted, Fault> {
        let _permit = self.communicators.permit()?;
        let peer = post.peer.unwrap_or_default();
        let (rank, port) =
            if self.ports == 1 { (peer, 0) } else { (peer / self.ports, peer % self.ports) };
        let start = span.start.cast();
        let len = span.len as c_int;
        let to = rank as c_int;
        let start_send = if self.synchronous { ffi::MPI_Issend } else { ffi::MPI_Isend };
        let communicator = self.communicators.get(port, post.lane);
        let tag = self.tag(post, self.capabilities.port);
        let lost = |cause| Fault { peer: post.peer, cause };
        // SAFETY: the caller keeps the span valid while the send is pending.
        unsafe {
            let mut request = ffi::RSMPI_REQUEST_NULL;
            let mut done = 0;
            let code =
                start_send(start, len, ffi::RSMPI_UINT8_T, to, tag, communicator, &mut request);
            check("MPI_Isend", code).map_err(lost)?;
            if post.lane == Lane::Packet && span.len <= self.capabilities.instant_bytes {
                call!(MPI_Test(&mut request, &mut done, ffi::RSMPI_STATUS_IGNORE)).map_err(lost)?;
            }
            Ok(if done != 0 { Posted::Done } else { self.track(request, post, false) })
        }
    }

    #[inline(always)]
    fn lend_packet(&mut self) -> Option<*const [u8]> {
        // `progress` reports a permit that is refused.
        let _permit = self.communicators.permit().ok()?;
        // SAFETY: MPI may be called.
        unsafe { self.wildcards.lend() }.unwrap_or_else(|cause| {
            self.wildcards.abandon();
            self.lending_error = Some(cause);
            None
        })
    }

    unsafe fn receive(&mut self, post: Post, span: Span<()>) -> Result<Posted, Fault> {
        let _permit = self.communicators.permit()?;
        if self.capabilities.strategy == Strategy::Probe && self.spares.keep(post, span) {
            return Ok(Posted::Pending);
        }
        let communicator = self.communicators.get(self.capabilities.port, post.lane);
        // SAFETY: MPI may be called. The caller keeps the span valid, and leaves it alone, while the receive is pending.
        unsafe {
            if post.lane == Lane::Packet && post.peer.is_none() {
                self.wildcards.add(span, communicator)?;
            } else {
                self.post_receive(post, span, communicator)?;
            }
        }
        Ok(Posted::Pending)
    }

    /// A send, or a receive that has matched, cannot be cancelled. It ends only if its peer lives.
    fn take_back(&mut self, op: u32, patience: Duration, _: &mut Vec<Completion>) -> bool {
        let Some(index) = self.pending.iter().position(|pending| pending.post.op == op) else {
            return true;
        };
        let Ok(_permit) = self.communicators.permit() else { return false };
        let request = &mut self.requests[index];
        let start = Instant::now();
        let mut done = 0;
        if self.pending[index].receive {
            // SAFETY: MPI may be called, and the request is active.
            self.watchdog.watch(|| unsafe { ffi::MPI_Cancel(request) });
        }
        while done == 0 && start.elapsed() < patience {
            // SAFETY: MPI may be called, and the request is active.
            self.watchdog
                .watch(|| unsafe { ffi::MPI_Test(request, &mut done, ffi::RSMPI_STATUS_IGNORE) });
        }
        if done != 0 {
            self.requests.swap_remove(index);
            self.pending.swap_remove(index);
        }
        done != 0
    }

    unsafe fn access(
        &mut self,
        access: Access,
        post: Post,
        span: Span<()>,
        target: RemoteKey,
    ) -> Result<Posted, Fault> {
        let _permit = self.communicators.permit()?;
        let span = std::ptr::slice_from_raw_parts_mut(span.start, span.len);
        let peer = post.peer.unwrap_or_default();
        // SAFETY: MPI may be called, and the caller keeps the span until the flush has completed the access.
        let start = || unsafe { self.windows.post(access, span, peer, target) };
        // A library may connect here, or take a lock that the target holds.
        let posted = self.watchdog.watch_send(peer, start);
        self.accesses.push(post.op);
        posted.map(|()| Posted::Pending).map_err(|cause| Fault { peer: post.peer, cause })
    }

    unsafe fn open_window(
        &mut self,
        id: u32,
        offered: *mut [u8],
    ) -> Result<Option<Exposure>, Fault> {
        let _permit = self.communicators.permit()?;
        self.post_spare_packets()?;
        let pages = NonNull::new(offered.cast());
        // SAFETY: MPI may be called, and the pages are the caller's duty.
        unsafe {
            self.watchdog.watch(|| self.windows.open(id, offered.len(), pages))?;
            Ok(self.windows.expose(id)?)
        }
    }

    fn sync_window(&mut self, id: u32) -> Result<(), Fault> {
        let _permit = self.communicators.permit()?;
        let window = self.windows.window(id as usize)?;
        // SAFETY: MPI may be called.
        Ok(self.watchdog.watch(|| unsafe { window.sync() })?)
    }

    fn close_window(&mut self, id: u32) -> bool {
        let Ok(_permit) = self.communicators.permit() else { return false };
        // The other ranks need this one in the call, even if that has failed.
        _ = self.post_spare_packets();
        // SAFETY: MPI may be called, and no port uses the window any more.
        self.watchdog.watch(|| unsafe { self.windows.close(id) })
    }

    unsafe fn attach(&mut self, peer: u32, key: &[u8]) -> Result<Option<Attachment>, Fault> {
        let _permit = self.communicators.permit()?;
        // SAFETY: MPI may be called.
        Ok(Some(unsafe { self.windows.attach(peer, RemoteKey::unpack(key)?.0) }?))
    }

    #[inline(always)]
    fn progress(&mut self, completions: &mut Vec<Completion>) -> Result<(), Fault> {
        let _permit = self.communicators.permit()?;
        let has_only_wildcards =
            self.wildcards.is_active() && self.requests.is_empty() && self.accesses.is_empty();
        if has_only_wildcards { Ok(()) } else { self.poll(completions) }
    }

    fn wait(&mut self, timeout: Duration, also: &[BorrowedFd<'_>]) -> Result<(), Fault> {
        self.doorbell.wait(None, also, timeout);
        Ok(())
    }

    fn exit_process(&self) -> ! {
        fabric_launch::exit_now(1)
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
        // A send cannot be cancelled, and may never end.
        if !orderly || self.pending.iter().any(|pending| !pending.receive) {
            return false;
        }
        let Ok(_permit) = self.communicators.permit() else { return false };
        self.pending.clear();
        // SAFETY: MPI may be called, and every rank is closing.
        self.has_closed_well = self.watchdog.watch(|| unsafe {
            let are_cancelled = self.requests.drain(..).all(|mut request| cancel(&mut request));
            self.wildcards.close() & self.windows.close_all() & are_cancelled
        });
        self.has_closed_well
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        if self.has_closed_well {
            // The last endpoint frees the communicators, which is a collective call.
            // SAFETY: the field is not used again.
            self.watchdog.watch(|| unsafe { ManuallyDrop::drop(&mut self.communicators) });
        }
    }
}
