//! One port's endpoint.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use fabric_transport::backend::{
    Backend, Capabilities, Channel, Completion, Fault, Post, Posted, Ring, Span, Spares,
};

use crate::World;
use crate::network::Message;

/// One port of a simulated rank.
pub struct Endpoint {
    me: u32,
    capabilities: Capabilities,
    world: Arc<World>,
    spares: Spares<()>,
    /// Exact receives, by sender and tag.
    exact: HashMap<(Option<u32>, u32), (Post, Span<()>)>,
    unmatched: VecDeque<(u32, Post, Vec<u8>)>,
}

// SAFETY: the spans within belong to the port that owns this endpoint.
unsafe impl Send for Endpoint {}

impl Endpoint {
    pub(crate) fn new(me: u32, capabilities: Capabilities, world: Arc<World>) -> Self {
        let (spares, exact, unmatched) = Default::default();
        Self { me, capabilities, world, spares, exact, unmatched }
    }
}

// SAFETY: a send is read only during its call, and a receive is written only as it completes.
unsafe impl Backend for Endpoint {
    type Registration = ();
    const PINS_PAGES: bool = false;

    fn capabilities(&self) -> Capabilities {
        self.capabilities.clone()
    }

    fn ring(&self) -> Ring {
        let (world, me) = (self.world.clone(), self.me);
        Arc::new(move || world.network().ring(me))
    }

    unsafe fn register(&mut self, _: *mut u8, _: usize) -> Result<(), Fault> {
        Ok(())
    }

    unsafe fn send(&mut self, post: Post, span: Span<()>) -> Result<Posted, Fault> {
        let mut network = self.world.network();
        network.check(self.me)?;
        if network.refuses() {
            return Ok(Posted::Again);
        }
        // SAFETY: the caller keeps the span valid during the call.
        let bytes = unsafe { std::slice::from_raw_parts(span.start, span.len) }.to_vec();
        Ok(if network.send(self.me, post, bytes)? { Posted::Pending } else { Posted::Done })
    }

    unsafe fn receive(&mut self, post: Post, span: Span<()>) -> Result<Posted, Fault> {
        if self.world.network().refuses() {
            return Ok(Posted::Again);
        }
        if !self.spares.keep(post, span)
            && self.exact.insert((post.peer, post.tag), (post, span)).is_some()
        {
            return Err(format!("two receives were posted with tag {}", post.tag).into());
        }
        Ok(Posted::Pending)
    }

    fn progress(&mut self, completions: &mut Vec<Completion>) -> Result<(), Fault> {
        self.world.pause(self.me, None)?;
        let mut network = self.world.network();
        while let Some(message) = network.arrival(self.me) {
            match message {
                Message::Sent(op) => completions.push(Completion::sent(op)),
                Message::Data { from, post, bytes } => {
                    self.unmatched.push_back((from, post, bytes))
                }
            }
        }
        self.unmatched.retain(|&(from, post, ref bytes)| {
            let receive = match post.channel {
                Channel::Packet => self.spares.0[0].pop_front(),
                Channel::Pooled => self.spares.0[1].pop_front(),
                Channel::Exact => self.exact.remove(&(Some(from), post.tag)),
            };
            let Some(receive) = receive else { return true };
            // SAFETY: the receive is pending.
            completions.push(unsafe { Completion::land(&[bytes], post.tag, receive) });
            network.landed(self.me, from, post, bytes.len());
            false
        });
        Ok(())
    }

    fn wait(&mut self, timeout: Duration) -> Result<(), Fault> {
        Ok(self.world.pause(self.me, Some(timeout).filter(|_| self.unmatched.is_empty()))?)
    }

    fn now(&self) -> Instant {
        self.world.now()
    }

    fn jiffy(&self) -> u64 {
        self.world.network().now().as_millis() as u64
    }

    fn yield_now(&mut self) {
        // The next call to the fabric reports the failure.
        _ = self.world.pause(self.me, Some(Duration::from_millis(1)));
    }

    fn close(&mut self, _: bool) -> bool {
        true
    }
}
