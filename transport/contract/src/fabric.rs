//! The endpoint of a fabric, and the operations that are posted to it.
#![allow(unsafe_code)]

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

use crate::copying::Stores;
use crate::{Access, Attachment, Capabilities, Error, Exposure, RemoteKey};

/// The tags of [`Lane::Ahead`] are below this.
pub const AHEAD_TAGS: u32 = 32;
/// The largest tag: the least that MPI guarantees.
pub const MAX_TAG: u32 = 32767;

/// Messages on different lanes never match.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Lane {
    /// Packets, which arrive unasked. Their tag is 0.
    Packet,
    /// Payloads for a receive with their tag, which no other posted receive has.
    Exact,
    /// Payloads for any receive of this lane. The completion tells the tag.
    Pooled,
    /// Payloads that are sent before their receive is posted. Each sender has its own tags.
    Ahead,
}

/// Whose memory a region is. A later version may add kinds that the processor cannot read, such as a GPU's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MemoryKind {
    /// The processor's.
    Host,
}

impl MemoryKind {
    /// Fails unless the processor can read and write this kind.
    pub fn require_host(self) -> Result<(), Fault> {
        if self == Self::Host {
            Ok(())
        } else {
            Err(format!("the back end cannot use {self:?} memory").into())
        }
    }
}

/// Memory that a back end may use until it completes the operation.
#[derive(Clone, Copy, Debug)]
pub struct Span<R> {
    /// The first byte. It is never null.
    pub start: *mut u8,
    /// The length, at most `i32::MAX`.
    pub len: usize,
    /// What `register` returned for the region around it, or else the default.
    pub registration: R,
}

/// A send or a receive.
#[derive(Clone, Copy, Debug)]
pub struct Post {
    /// Names the operation until it completes. Numbers are small, and reused.
    pub op: u32,
    /// The lane.
    pub lane: Lane,
    /// The peer: always for a send or an exact receive, and for packets under `PerPeer`.
    pub peer: Option<u32>,
    /// The tag, but for a pooled receive.
    pub tag: u32,
}

/// What became of a post.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Posted {
    /// A send is over, and has no completion.
    Done,
    /// A completion will follow.
    Pending,
    /// Nothing was done. Try again after `progress`.
    Again,
}

/// The end of an operation, or one message in a multi-receive buffer.
#[derive(Clone, Copy, Debug)]
pub struct Completion {
    /// The operation.
    pub op: u32,
    /// The tag that a pooled receive matched.
    pub tag: u32,
    /// Where a received message starts in its buffer.
    pub offset: usize,
    /// A received message's length.
    pub len: usize,
    /// Whether the buffer is the protocol's again.
    pub last: bool,
}

impl Completion {
    /// A send has ended.
    pub fn sent(op: u32) -> Self {
        Self::received(op, 0, 0)
    }

    /// Copies the parts of a message into the receive that it has matched, as far as they fit.
    ///
    /// # Safety
    /// The receive is pending.
    pub unsafe fn land<R>(parts: &[&[u8]], tag: u32, (post, span): (Post, Span<R>)) -> Self {
        let mut len = 0;
        for part in parts {
            let fits = part.len().min(span.len - len);
            // SAFETY: a pending receive's buffer is the back end's to write, and this stays within it.
            unsafe { span.start.add(len).copy_from_nonoverlapping(part.as_ptr(), fits) };
            len += fits;
        }
        Self::received(post.op, tag, len)
    }

    /// A receive of one message has ended.
    pub fn received(op: u32, tag: u32, len: usize) -> Self {
        Self { op, tag, offset: 0, len, last: true }
    }
}

/// A failure of the fabric.
#[derive(Debug)]
pub struct Fault {
    /// The peer that it concerns, if that is known.
    pub peer: Option<u32>,
    /// What failed.
    pub cause: String,
}

impl From<String> for Fault {
    fn from(cause: String) -> Self {
        Self { peer: None, cause }
    }
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        Self::Fabric(fault.cause)
    }
}

/// What this node's kernel knows of a rank's process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProcessState {
    /// Nothing, since the rank is on another node.
    Elsewhere,
    /// It computes, sleeps or waits.
    Running,
    /// A signal or a cgroup has frozen it.
    Stopped,
    /// A debugger holds it.
    Debugged,
    /// It has exited, or was killed.
    Ended,
}

/// Ends a back end's current or next `wait`. It must not call the fabric library.
pub type Ring = Arc<dyn Fn() + Send + Sync>;

/// One endpoint of a fabric.
///
/// # Safety
/// A back end touches a [`Span`] only within its bounds, only reads one that is sent, and stops at the
/// operation's last completion, or when `take_back` or `close` returns `true`. It completes only what is pending.
pub unsafe trait Fabric: Send {
    /// A handle to registered memory.
    type Registration: Copy + Default;

    /// Whether a device may come to hold registered pages. They are then kept from children of `fork`,
    /// which takes one of the mappings that Linux allows a process.
    const PINS_PAGES: bool = true;

    /// Whether time is virtual, and ports take turns on one thread.
    const IS_SIMULATED: bool = false;

    /// Whether `send` mostly returns [`Posted::Done`] for a packet of up to [`Capabilities::instant_bytes`]. Such a packet then
    /// takes a shorter way, unless [`inject`](Self::inject) has sent it. That way is slower if the send stays pending. If the send
    /// fails it is made again, so it must never complete.
    const SENDS_AT_ONCE: bool = false;

    /// Who this endpoint is.
    fn capabilities(&self) -> Capabilities;

    /// See [`Ring`].
    fn ring(&self) -> Ring;

    /// Registers whole pages. Unless this is overridden, only the processor's memory is accepted, and nothing is done to it.
    ///
    /// # Safety
    /// They stay mapped until they are deregistered or `close` returns `true`.
    unsafe fn register(
        &mut self,
        _start: *mut u8,
        _len: usize,
        kind: MemoryKind,
    ) -> Result<Self::Registration, Fault> {
        kind.require_host().map(|()| Default::default())
    }

    /// Ends a registration that no pending operation uses. Returns whether the fabric has let go.
    ///
    /// # Safety
    /// It came from this endpoint's `register`, and is not used again.
    unsafe fn deregister(&mut self, _registration: Self::Registration) -> bool {
        true
    }

    /// Starts a send. The peer is resolved and connected on first use.
    ///
    /// # Safety
    /// The span stays valid and unchanged while the operation is pending.
    unsafe fn send(&mut self, post: Post, span: Span<Self::Registration>) -> Result<Posted, Fault>;

    /// Has `write` make a packet of `len` bytes in the back end's own memory, and sends it. Returns `false`, with nothing
    /// sent, if that cannot be done at once. `write` may have been called all the same. It copies long data with the stores
    /// that it is given.
    #[inline]
    fn inject(&mut self, _peer: u32, _len: usize, _write: impl FnOnce(&mut [u8], Stores)) -> bool {
        false
    }

    /// The next packet that has arrived in the fabric's own memory, or in a receive that never completes. It stays valid and unchanged
    /// until the next call of this, of [`wait`](Self::wait) or of `take_back`, or until the endpoint is dropped.
    #[inline]
    fn lend_packet(&mut self) -> Option<*const [u8]> {
        None
    }

    /// Offers a buffer. Under `MultiRecv` a packet buffer takes many messages.
    ///
    /// # Safety
    /// The span stays valid, and the caller leaves it alone, while the operation is pending.
    unsafe fn receive(
        &mut self,
        post: Post,
        span: Span<Self::Registration>,
    ) -> Result<Posted, Fault>;

    /// Tries to end an operation on the program's own memory, after the port has failed. That is a receive or a read, or else a
    /// send under [`Capabilities::lending`]. It may wait for `patience`, append what completes meanwhile, and drop packets.
    /// Returns whether the fabric has let go of that memory.
    fn take_back(
        &mut self,
        _op: u32,
        _patience: Duration,
        _completions: &mut Vec<Completion>,
    ) -> bool {
        false
    }

    /// Ends the process with status 1, since that memory cannot be had back. Other threads may be inside the library.
    fn exit_process(&self) -> ! {
        std::process::exit(1)
    }

    /// Under [`Pull::Read`](crate::Pull::Read), what a peer needs to read these bytes.
    fn expose(&mut self, _span: Span<Self::Registration>) -> RemoteKey {
        RemoteKey::default()
    }

    /// The same, for this peer alone.
    fn expose_to(&mut self, _peer: u32, span: Span<Self::Registration>) -> RemoteKey {
        self.expose(span)
    }

    /// Starts an access to the memory of `post.peer`, which was exposed or attached. Only what
    /// [`Capabilities::remote`] or [`Pull::Read`](crate::Pull::Read) promises is asked for.
    ///
    /// # Safety
    /// As for [`send`](Self::send) if this is a put, and else as for [`receive`](Self::receive). The target is in
    /// bounds, and its owner keeps it meanwhile.
    unsafe fn access(
        &mut self,
        _access: Access,
        _post: Post,
        _span: Span<Self::Registration>,
        _target: RemoteKey,
    ) -> Result<Posted, Fault> {
        Err("the back end promises accesses to remote memory, and does not implement `access`"
            .to_owned()
            .into())
    }

    /// Carries out an access within an [`Attachment::mapping`] of `peer`.
    ///
    /// # Safety
    /// As for [`Access::apply`].
    #[inline]
    unsafe fn access_mapped(&self, access: Access, _peer: u32, own: *mut [u8], target: *mut u8) {
        // SAFETY: the caller's duty.
        unsafe { access.apply(own.cast(), own.len(), target) }
    }

    /// Opens this port's part of a window to its peers, unless the window must be emulated. Every port calls this at
    /// about the same time, with the same `id`.
    ///
    /// # Safety
    /// The offered pages are zeroed. They stay mapped until `close_window` or an orderly `close` returns `true`.
    unsafe fn open_window(
        &mut self,
        _id: u32,
        _offered: *mut [u8],
    ) -> Result<Option<Exposure>, Fault> {
        Ok(None)
    }

    /// Ends a window that no port uses any more, again on every port. Returns whether the fabric has let go.
    fn close_window(&mut self, _id: u32) -> bool {
        true
    }

    /// Orders the program's own use of its part of a native window with the accesses of peers. It comes on both sides of a loan.
    fn sync_window(&mut self, _id: u32) -> Result<(), Fault> {
        Ok(())
    }

    /// What peers attach with, to get these bytes.
    fn export(&mut self, span: Span<Self::Registration>) -> Result<Vec<u8>, Fault> {
        Ok(self.expose(span).pack())
    }

    /// Prepares for accesses to what `peer` has exported, or to its part of a window. `None` means to try again.
    ///
    /// # Safety
    /// The key is one of that peer's, and the memory is still open.
    unsafe fn attach(&mut self, _peer: u32, key: &[u8]) -> Result<Option<Attachment>, Fault> {
        Ok(Some(Attachment { key: RemoteKey::unpack(key)?.0, mapping: None }))
    }

    /// Ends an attachment.
    ///
    /// # Safety
    /// It came from this endpoint's `attach`, no pending access uses it, and it is not used again.
    unsafe fn detach(&mut self, _attachment: Attachment) {}

    /// A simulation's report that the job is deadlocked, if it is. The port adds what it waits for.
    fn deadlock(&self) -> Option<String> {
        None
    }

    /// Drives the fabric once, without waiting, and appends what has completed.
    fn progress(&mut self, completions: &mut Vec<Completion>) -> Result<(), Fault>;

    /// Sleeps until a ring or the timeout, or until one of `also` can be read. It may return early.
    fn wait(&mut self, timeout: Duration, also: &[BorrowedFd<'_>]) -> Result<(), Fault>;

    /// An error that names no peer, such as that of an injected send. A dead peer is its likeliest cause, so the
    /// protocol looks for one before it fails. It asks ten times a second.
    fn unattributed_error(&mut self) -> Option<String> {
        None
    }

    /// The port is failing, since this peer is lost.
    fn note_lost(&mut self, _peer: u32) {}

    /// The port has failed, and posts no further receive. A peer that has lent its slice waits until its send ends, so a back end
    /// that can refuse payloads should do so from now on.
    fn note_failed(&mut self) {}

    /// The port goes on without this peer, under [`Config::outlives_ranks`](crate::Config::outlives_ranks).
    ///
    /// In such a job, a [`Fault`] that names a peer must harm no operation with another, and no receive of packets. The
    /// operations with a lost peer stay pending, and may complete at any time or never. Only packets are still sent to it.
    fn abandon(&mut self, _peer: u32) {}

    /// Every port is closing, so peers may exit from now on.
    fn note_closing(&mut self) {}

    /// Whether its latest polls have moved part of a payload, with no completion to show for it.
    fn is_streaming(&self) -> bool {
        false
    }

    /// What the kernel knows of a rank. The protocol asks ten times a second, about a few ranks that are silent.
    fn process_state(&mut self, _rank: u32) -> ProcessState {
        ProcessState::Elsewhere
    }

    /// The time. The protocol reads no other clock, so that a simulation can have its own.
    #[inline]
    fn now(&self) -> Instant {
        Instant::now()
    }

    /// A number that changes every few milliseconds, and costs a few nanoseconds.
    #[inline]
    fn coarse_clock(&self) -> u64 {
        #[cfg(target_os = "linux")]
        return clock_gettime(ClockId::MonotonicCoarse).tv_nsec as u64;
        #[cfg(not(target_os = "linux"))]
        return clock_gettime(ClockId::Monotonic).tv_nsec as u64 >> 20;
    }

    /// Lets this much time pass, whatever arrives.
    fn sleep(&mut self, duration: Duration) {
        std::thread::sleep(duration);
    }

    /// Lets others run.
    fn yield_now(&mut self) {
        std::thread::yield_now();
    }

    /// Ends the endpoint; only the clock is read after it. `orderly` means that every port is closing and
    /// every message has arrived. Returns whether the fabric has let go of all memory.
    fn close(&mut self, orderly: bool) -> bool;
}
