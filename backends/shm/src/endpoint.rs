//! One port's endpoint.

use std::os::fd::BorrowedFd;
use std::sync::{Arc, RwLock};
use std::time::{Duration, Instant};

use crossbeam::utils::CachePadded;
use fabric_contract::copying::Stores;
use fabric_contract::{
    Access, Attachment, Capabilities, Completion, Config, Error, Exposure, Fabric, Fault, Identity,
    LARGEST_EAGER_BYTES, LARGEST_PACKET_BYTES, Lane, MemoryKind, Post, Posted, ProcessState, Pull,
    RemoteKey, RemoteSupport, Ring, Span, Strategy, Support,
};

use crate::mates::Mates;
use crate::mesh::Mesh;
use crate::payloads::{PACKET, Payloads};
use crate::segment::Layout;

/// The strategies of these back ends, the default first.
pub const STRATEGIES: &[Strategy] = &[Strategy::Announce, Strategy::Wildcard];

const STREAM_BYTES: usize = 32 << 10;

/// What the first port of a rank can do, unless `config` asks for something else.
pub(crate) fn capabilities(identity: Identity, config: &Config) -> Result<Capabilities, Error> {
    let name = format!("the {} back end", identity.backend);
    let strategy = config.strategy(&name, STRATEGIES)?;
    if let Some(provider) = config.provider.as_deref().filter(|&provider| provider != "shm") {
        return Err(Error::Config(format!(
            "{name} has no provider `{provider}`: use the back end mpi, ofi or ucx, in a build with its feature"
        )));
    }
    Ok(Capabilities {
        provider: "shm".into(),
        near_ranks: (0..identity.ranks).collect(),
        polls_quickly: true,
        packet_bytes: LARGEST_PACKET_BYTES,
        eager_bytes: LARGEST_EAGER_BYTES,
        // Senders would crowd each other out of small, shared rings.
        stream_bytes: (!Layout::is_large(identity.ranks * config.ports)).then_some(STREAM_BYTES),
        pull: Pull::Rendezvous { buffered_bytes: 0 },
        remote: RemoteSupport::all(Support::Direct),
        has_cpu_atomics: true,
        receives_anywhere: true,
        why_loss_is_fatal: None,
        ..Capabilities::new(identity, strategy)
    })
}

/// For each port, the lock that threads hold during an access to the memory that it has opened.
pub(crate) type MemoryLocks = Arc<[CachePadded<RwLock<()>>]>;

/// Whose memory a span is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Memory {
    /// The program's own, which is not registered, and may have to be taken back.
    #[default]
    Lent,
    /// A pool's.
    Pooled,
}

/// One port of a node.
pub struct Endpoint {
    pub(crate) capabilities: Capabilities,
    pub(crate) mesh: Mesh,
    pub(crate) payloads: Payloads,
    pub(crate) mates: Box<dyn Mates>,
    pub(crate) memory_locks: Option<MemoryLocks>,
}

impl Endpoint {
    /// Has `sleep` pass up to `timeout`, unless there is something to do.
    pub(crate) fn sleep(
        &mut self,
        timeout: Duration,
        sleep: impl FnOnce(&mut dyn Mates, Duration),
    ) -> Result<(), Fault> {
        // A peer's last words may name the real cause, so they are read first.
        if let Some(peer) = self.mates.casualty()
            && !self.mesh.has_record()
        {
            return Err(Fault { peer: Some(peer), cause: "its process has ended".into() });
        }
        match timeout.min(self.payloads.longest_sleep()) {
            Duration::ZERO => std::thread::yield_now(),
            timeout => _ = self.mesh.sleep(|| sleep(&mut *self.mates, timeout)),
        }
        Ok(())
    }
}

// SAFETY: a lent receive is written only by this endpoint's own calls, until it completes or is taken back. A pooled one may also be
// written by its sender, and a send is read by its receiver, each before it completes. Those may still happen after a disorderly
// close, which therefore returns `false`.
unsafe impl Fabric for Endpoint {
    type Registration = Memory;
    const PINS_PAGES: bool = false;

    fn capabilities(&self) -> Capabilities {
        self.capabilities.clone()
    }

    fn ring(&self) -> Ring {
        let bells = self.mesh.bells.clone();
        let me = self.mesh.me();
        Arc::new(move || bells(me))
    }

    unsafe fn register(&mut self, _: *mut u8, _: usize, kind: MemoryKind) -> Result<Memory, Fault> {
        kind.require_host().map(|()| Memory::Pooled)
    }

    #[inline(always)]
    fn inject(&mut self, peer: u32, len: usize, write: impl FnOnce(&mut [u8], Stores)) -> bool {
        assert!(len <= LARGEST_PACKET_BYTES);
        self.mesh.send(peer, PACKET, len, write)
    }

    #[inline(always)]
    fn lend_packet(&mut self) -> Option<*const [u8]> {
        let (kind, body) = self.mesh.next()?;
        if kind == PACKET {
            return Some(body);
        }
        // SAFETY: the body is valid until the mesh's next call.
        self.payloads.handle_record(kind, unsafe { &*body });
        None
    }

    unsafe fn send(&mut self, post: Post, span: Span<Memory>) -> Result<Posted, Fault> {
        let peer = post.peer.expect("a send has a peer");
        if post.lane != Lane::Packet {
            let is_offered = self.payloads.send(&mut self.mesh, peer, post, span);
            return Ok(if is_offered { Posted::Pending } else { Posted::Again });
        }
        // SAFETY: the caller keeps the span valid during the call.
        let packet = unsafe { std::slice::from_raw_parts(span.start, span.len) };
        let is_sent = self.inject(peer, span.len, |room, stores| stores.copy(room, packet));
        Ok(if is_sent { Posted::Done } else { Posted::Again })
    }

    unsafe fn receive(&mut self, post: Post, span: Span<Memory>) -> Result<Posted, Fault> {
        // Packets are lent, so their buffers are never used.
        if post.lane != Lane::Packet {
            self.payloads.receive(post, span);
        }
        Ok(Posted::Pending)
    }

    /// A send is back only once its receiver has read it, or has ended.
    fn take_back(
        &mut self,
        op: u32,
        patience: Duration,
        completions: &mut Vec<Completion>,
    ) -> bool {
        self.payloads.take_back(op);
        _ = self.progress(completions);
        let start = Instant::now();
        while let Some(peer) = self.payloads.reader_of(op) {
            if self.mates.has_ended(peer) {
                self.payloads.abandon(peer);
            } else if start.elapsed() > patience {
                return false;
            }
            while self.mesh.has_record() {
                self.lend_packet();
            }
            _ = self.progress(completions);
            std::thread::yield_now();
        }
        true
    }

    fn expose(&mut self, span: Span<Memory>) -> RemoteKey {
        RemoteKey::of_address(span.start)
    }

    /// Every window is mapped, so this is a get of a published buffer.
    unsafe fn access(
        &mut self,
        access: Access,
        post: Post,
        span: Span<Memory>,
        target: RemoteKey,
    ) -> Result<Posted, Fault> {
        assert_eq!(access, Access::Get);
        self.payloads.get(post.peer.expect("an access has a peer"), post.op, span, target.address);
        Ok(Posted::Pending)
    }

    #[inline]
    unsafe fn access_mapped(&self, access: Access, peer: u32, own: *mut [u8], target: *mut u8) {
        let lock = self.memory_locks.as_ref().map(|locks| &locks[peer as usize]);
        // A guard is held even if it comes back as poisoned.
        let _reading = lock.filter(|_| access == Access::Get).map(|lock| lock.read());
        let _writing = lock.filter(|_| access != Access::Get).map(|lock| lock.write());
        // SAFETY: the caller's duty, and the lock keeps other threads from the target.
        unsafe { access.apply(own.cast(), own.len(), target) }
    }

    unsafe fn open_window(
        &mut self,
        id: u32,
        offered: *mut [u8],
    ) -> Result<Option<Exposure>, Fault> {
        Ok(self.mates.open_window(id, offered))
    }

    fn close_window(&mut self, id: u32) -> bool {
        self.mates.close_window(id);
        true
    }

    unsafe fn attach(&mut self, _: u32, key: &[u8]) -> Result<Option<Attachment>, Fault> {
        self.mates.attach(RemoteKey::unpack(key)?.0).map(Some)
    }

    unsafe fn detach(&mut self, attachment: Attachment) {
        self.mates.detach(attachment);
    }

    #[inline(always)]
    fn progress(&mut self, completions: &mut Vec<Completion>) -> Result<(), Fault> {
        if !self.payloads.has_work {
            return Ok(());
        }
        self.payloads.progress(&mut self.mesh, &mut *self.mates, completions)
    }

    fn wait(&mut self, timeout: Duration, _: &[BorrowedFd<'_>]) -> Result<(), Fault> {
        self.sleep(timeout, |mates, timeout| mates.sleep(timeout))
    }

    fn is_streaming(&self) -> bool {
        self.payloads.is_streaming()
    }

    fn abandon(&mut self, peer: u32) {
        self.payloads.abandon(peer);
        self.mates.abandon(peer);
    }

    fn note_failed(&mut self) {
        self.payloads.refuse_offers();
    }

    fn note_closing(&mut self) {
        self.mates.note_closing();
    }

    fn process_state(&mut self, rank: u32) -> ProcessState {
        self.mates.process_state(rank)
    }

    fn close(&mut self, orderly: bool) -> bool {
        orderly
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_send_comes_back_only_once_its_receiver_has_failed_whether_that_is_before_or_after_its_offer()
     {
        let mut ends = crate::open_threads(2, &Config::default()).unwrap();
        let [sender, receiver] = &mut ends[..] else { panic!() };
        let span =
            Span { start: c"data".as_ptr().cast_mut().cast(), len: 4, registration: Memory::Lent };
        for op in 0..2 {
            let post = Post { op, lane: Lane::Ahead, peer: Some(1), tag: op };
            // SAFETY: the bytes are static, and a send only reads them.
            assert_eq!(unsafe { sender.send(post, span) }.unwrap(), Posted::Pending);
            assert!(!sender.take_back(op, Duration::ZERO, &mut Vec::new()));
            assert!(receiver.lend_packet().is_none());
            if op == 0 {
                receiver.note_failed();
            }
            receiver.progress(&mut Vec::new()).unwrap();
            assert!(sender.take_back(op, Duration::from_secs(10), &mut Vec::new()));
        }
    }
}
