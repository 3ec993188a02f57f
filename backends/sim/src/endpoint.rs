//! One port's endpoint.

use std::collections::{HashMap, VecDeque};
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fabric_contract::{
    Access, Capabilities, Completion, Exposure, Fabric, Fault, Lane, MemoryKind, Post, Posted,
    RemoteKey, Ring, Span, Spares,
};

use crate::World;
use crate::network::{Message, Pause};

type IsRegistered = bool;
/// The lane, the sender and the tag of an exact receive.
type Match = (Lane, Option<u32>, u32);

/// One port of a simulated rank.
pub struct Endpoint {
    me: u32,
    capabilities: Capabilities,
    world: Arc<World>,
    spares: Spares<IsRegistered>,
    exact: HashMap<Match, (Post, Span<IsRegistered>)>,
    /// Pending accesses, by operation.
    accesses: HashMap<u32, (Access, Span<IsRegistered>, RemoteKey)>,
    unmatched: VecDeque<(u32, Post, Vec<u8>)>,
}

// SAFETY: the spans within belong to the port that owns this endpoint.
unsafe impl Send for Endpoint {}

impl Endpoint {
    pub(crate) fn new(me: u32, capabilities: Capabilities, world: Arc<World>) -> Self {
        Self {
            me,
            capabilities,
            world,
            spares: Spares::default(),
            exact: HashMap::new(),
            accesses: HashMap::new(),
            unmatched: VecDeque::new(),
        }
    }
}

// SAFETY: a send is read only during its call, and a receive is written only as it completes.
unsafe impl Fabric for Endpoint {
    type Registration = IsRegistered;
    const PINS_PAGES: bool = false;
    const IS_SIMULATED: bool = true;

    fn capabilities(&self) -> Capabilities {
        self.capabilities.clone()
    }

    fn ring(&self) -> Ring {
        let world = self.world.clone();
        let me = self.me;
        Arc::new(move || world.network().ring(me))
    }

    unsafe fn register(
        &mut self,
        _: *mut u8,
        _: usize,
        kind: MemoryKind,
    ) -> Result<IsRegistered, Fault> {
        kind.require_host().map(|()| true)
    }

    unsafe fn send(&mut self, post: Post, span: Span<IsRegistered>) -> Result<Posted, Fault> {
        let mut network = self.world.network();
        network.check(self.me)?;
        if network.refuses() {
            return Ok(Posted::Again);
        }
        if post.lane != Lane::Packet && !span.registration {
            network.count_loan(span.len);
        }
        // SAFETY: the caller keeps the span valid during the call.
        let bytes = unsafe { std::slice::from_raw_parts(span.start, span.len) }.to_vec();
        Ok(if network.send(self.me, post, bytes)? { Posted::Pending } else { Posted::Done })
    }

    unsafe fn receive(&mut self, post: Post, span: Span<IsRegistered>) -> Result<Posted, Fault> {
        if self.world.network().refuses() {
            return Ok(Posted::Again);
        }
        if !span.registration && !self.capabilities.receives_anywhere {
            return Err("a receive was posted into memory that is not registered"
                .to_owned()
                .into());
        }
        if !self.spares.keep(post, span)
            && self.exact.insert((post.lane, post.peer, post.tag), (post, span)).is_some()
        {
            return Err(format!("two receives were posted with tag {}", post.tag).into());
        }
        Ok(Posted::Pending)
    }

    fn take_back(&mut self, op: u32, _: Duration, _: &mut Vec<Completion>) -> bool {
        self.exact.retain(|_, (post, _)| post.op != op);
        self.accesses.remove(&op);
        true
    }

    fn expose(&mut self, span: Span<IsRegistered>) -> RemoteKey {
        RemoteKey::of_address(span.start)
    }

    unsafe fn access(
        &mut self,
        access: Access,
        post: Post,
        span: Span<IsRegistered>,
        target: RemoteKey,
    ) -> Result<Posted, Fault> {
        let mut network = self.world.network();
        network.check(self.me)?;
        if network.refuses() {
            return Ok(Posted::Again);
        }
        network.access(self.me, post, span.len);
        self.accesses.insert(post.op, (access, span, target));
        Ok(Posted::Pending)
    }

    unsafe fn open_window(
        &mut self,
        _: u32,
        offered: *mut [u8],
    ) -> Result<Option<Exposure>, Fault> {
        Ok(Some(Exposure::by_address(offered)))
    }

    fn deadlock(&self) -> Option<String> {
        self.world.network().deadlock()
    }

    fn progress(&mut self, completions: &mut Vec<Completion>) -> Result<(), Fault> {
        self.world.pause(self.me, Pause::Poll)?;
        let mut network = self.world.network();
        while let Some(message) = network.arrival(self.me) {
            match message {
                Message::Sent(op) => completions.push(Completion::sent(op)),
                // A dead port's memory answers no access.
                Message::Access { peer, .. } if network.is_killed(peer) => {}
                Message::Access { op, peer } => {
                    let Some((access, span, target)) = self.accesses.remove(&op) else { continue };
                    // SAFETY: the access is pending, and the peer keeps what it has exposed until it hears of the end.
                    let got = unsafe {
                        access.apply(span.start, span.len, target.pointer());
                        std::slice::from_raw_parts_mut(
                            span.start,
                            if access == Access::Get { span.len } else { 0 },
                        )
                    };
                    network.carry(peer, self.me, got);
                    network.count_landing(span.registration, got.len());
                    completions.push(Completion::sent(op));
                }
                Message::Data { from, post, bytes } => {
                    self.unmatched.push_back((from, post, bytes))
                }
            }
        }
        self.unmatched.retain(|&(from, post, ref bytes)| {
            let receive = match post.lane {
                Lane::Packet => self.spares.0[0].pop_front(),
                Lane::Pooled => self.spares.0[1].pop_front(),
                Lane::Exact | Lane::Ahead => self.exact.remove(&(post.lane, Some(from), post.tag)),
            };
            let Some(receive) = receive else { return true };
            // SAFETY: the receive is pending.
            completions.push(unsafe { Completion::land(&[bytes], post.tag, receive) });
            network.landed(self.me, from, post, bytes.len());
            network.count_landing(receive.1.registration, bytes.len());
            false
        });
        Ok(())
    }

    fn wait(&mut self, timeout: Duration, _: &[BorrowedFd<'_>]) -> Result<(), Fault> {
        let has_packet = self.unmatched.iter().any(|(_, post, _)| post.lane != Lane::Ahead);
        Ok(self
            .world
            .pause(self.me, if has_packet { Pause::Poll } else { Pause::Wait(timeout) })?)
    }

    fn now(&self) -> Instant {
        self.world.now()
    }

    fn coarse_clock(&self) -> u64 {
        self.world.network().now().as_millis() as u64
    }

    fn sleep(&mut self, duration: Duration) {
        // The next call to the fabric reports the failure.
        _ = self.world.pause(self.me, Pause::Sleep(duration));
    }

    fn yield_now(&mut self) {
        // The next call to the fabric reports the failure.
        _ = self.world.pause(self.me, Pause::Wait(Duration::from_millis(1)));
    }

    fn close(&mut self, _: bool) -> bool {
        true
    }
}
