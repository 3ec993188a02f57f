//! The trait that programs are written against.

use std::time::{Duration, Instant};

use super::Port;
use crate::engine::Site;
use crate::{
    Address, Collective, Counters, Delivery, Error, Event, Failure, Payload, Pool, Request,
    RequestId, Responder, SendError, Strategy, Waker,
};

/// Who a port is, and what it runs on.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Info {
    /// This port.
    pub address: Address,
    /// The ranks in the job.
    pub ranks: u32,
    /// The ports of each rank.
    pub ports: u32,
    /// The ranks that share this machine, this one included.
    pub ranks_on_node: u32,
    /// The cores that those ranks have among them.
    pub cores_on_node: u32,
    /// The ranks that this one reaches through the transport's own shared memory, in order, itself included. They read
    /// deliveries from a [pool in shared memory](Pool::in_shared_memory) with no copy. A fabric that is used alone has none.
    pub near_ranks: Vec<u32>,
    /// Whether all ranks are in this process, as threads or in a simulation.
    pub ranks_share_process: bool,
    /// Whether the job is a simulation, in which ranks take turns on one thread and time is virtual.
    pub is_simulated: bool,
    /// Whether messages between nodes pass through the kernel's TCP.
    pub is_over_tcp: bool,
    /// The name of the back end, such as `shm` or `ucx`.
    pub backend: &'static str,
    /// The fabric library and its version.
    pub library: String,
    /// The provider or lanes in use.
    pub provider: String,
    /// How unexpected data is received.
    pub strategy: Strategy,
    /// Payloads up to this size are copied, and travel unasked. Larger ones that lie in a pool are never copied. It
    /// depends on the fabric, and not on the size of the job.
    pub eager_bytes: usize,
    /// Which accesses to remote memory the fabric makes by itself, and which the port emulates, in words.
    pub remote_memory: String,
}

impl Info {
    /// Every port of the job, by rank and then port.
    pub fn everyone(&self) -> impl Iterator<Item = Address> + use<> {
        let ports = self.ports;
        (0..self.ranks).flat_map(move |rank| (0..ports).map(move |port| Address { rank, port }))
    }

    /// The number of ports in the job.
    #[inline]
    pub fn members(&self) -> usize {
        (self.ranks * self.ports) as usize
    }

    /// This port's position in [`everyone`](Self::everyone).
    #[inline]
    pub fn index(&self) -> usize {
        self.index_of(self.address)
    }

    /// The number of the member with this address.
    #[inline]
    pub fn index_of(&self, address: Address) -> usize {
        address.rank as usize * self.ports as usize + address.port as usize
    }

    /// The address of the member with this number. A send refuses that of a number that is too large.
    #[inline]
    pub fn address_of(&self, member: usize) -> Address {
        Address::of_peer(u32::try_from(member).unwrap_or(u32::MAX), self.ports)
    }
}

/// Keeps other crates from implementing [`Transport`], so that it can gain methods.
pub trait Sealed {}

/// One port of a rank: an endpoint that one thread owns.
///
/// No method waits for a peer but [`poll`](Self::poll), [`flush`](Self::flush) and [`close`](Self::close). Messages may
/// arrive in any order. After an error that comes from a peer or the fabric, every call fails, and the other ranks are
/// told.
///
/// [`Blocking`](crate::Blocking) adds calls that wait. The trait is sealed: to test a program with no
/// fabric, run it on the local or the simulated back end.
///
/// ```
/// use fabric_transport::{Error, Event, Transport};
///
/// /// Answers each request with its own payload, until all ports have finished.
/// fn echo(port: &mut impl Transport) -> Result<(), Error> {
///     port.finish()?;
///     loop {
///         match port.poll(None)? {
///             Some(Event::Request { payload, responder, .. }) => port.respond(responder, payload)?,
///             Some(Event::Finished) => return Ok(()),
///             _ => {}
///         }
///     }
/// }
/// ```
pub trait Transport: Sealed + Send {
    /// Who this port is.
    #[inline]
    fn info(&self) -> &Info {
        &self.as_port().info
    }

    /// What this port has done so far.
    fn counters(&self) -> Counters {
        self.as_port().engine.inspect(|engine| engine.counters())
    }

    /// The time on the port's clock, which is the system's except in a simulation.
    fn now(&self) -> Instant {
        self.as_port().now()
    }

    /// A handle that ends a [`poll`](Self::poll) from any thread.
    fn waker(&self) -> Waker {
        let home = &self.as_port().home;
        Waker { notifier: home.notifier.clone(), _token: home.waker_token.clone() }
    }

    /// Registers a pool with the fabric now, rather than when one of its buffers first travels.
    fn register(&mut self, pool: &Pool) -> Result<(), Error> {
        self.as_port_mut().engine().register(pool)
    }

    /// Makes first contact with `peers` now, rather than with the first message.
    /// [`Event::Connected`] follows when all have answered.
    fn connect(&mut self, peers: &[Address]) -> Result<(), Error> {
        let port = self.as_port_mut();
        let peers = peers.iter().map(|&peer| port.number(peer)).collect::<Result<Vec<_>, _>>()?;
        let channel = port.channel_index;
        port.engine().call(|core| {
            core.protocol.greet(channel, &peers);
            Ok(())
        })
    }

    /// Sends a request. Exactly one [`Event::Response`] follows.
    #[inline]
    fn request(
        &mut self,
        to: Address,
        mut request: Request,
    ) -> Result<RequestId, SendError<Request>> {
        let port = self.as_port_mut();
        let peer = port.number(to)?;
        let channel = port.channel_index;
        match port.engine().request(channel, peer, &mut request)? {
            Some(id) => Ok(id),
            None => Err(SendError::Full(request)),
        }
    }

    /// Gives up on a request, unless it has been answered. Its response is then
    /// [`Failure::Cancelled`](crate::Failure::Cancelled).
    fn cancel(&mut self, id: RequestId) -> Result<(), Error> {
        let now = self.now();
        self.as_port_mut().engine().call(|core| {
            core.protocol.give_up(id, Failure::Cancelled, now);
            Ok(())
        })
    }

    /// Answers a request. This is never refused for lack of room.
    #[inline]
    fn respond(&mut self, mut responder: Responder, mut payload: Payload) -> Result<(), Error> {
        self.as_port_mut().respond_in_place(&mut responder, &mut payload)
    }

    /// Sends data that the receiver does not expect.
    #[inline(always)]
    fn deliver(&mut self, to: Address, mut delivery: Delivery) -> Result<(), SendError<Delivery>> {
        let port = self.as_port_mut();
        let peer = port.number(to)?;
        let channel = port.channel_index;
        let is_accepted = port.engine().deliver(channel, peer, &mut delivery)?;
        if is_accepted { Ok(()) } else { Err(SendError::Full(delivery)) }
    }

    /// Makes progress, and returns the next event. Returns `None` after `timeout`, or when woken.
    #[track_caller]
    #[inline]
    fn poll(&mut self, timeout: Option<Duration>) -> Result<Option<Event>, Error> {
        let port = self.as_port_mut();
        port.next_event(&Site::here("poll"), timeout, port.ends_of_poll(timeout))
    }

    /// Opens the next phase, and lets in what faster ranks have already sent in it. A new port is
    /// in an open phase, and then this does nothing.
    fn begin(&mut self) -> Result<(), Error> {
        let port = self.as_port_mut();
        let channel = port.channel_index;
        port.engine().call(|core| core.protocol.begin(channel))
    }

    /// Declares that this port sends no more requests or deliveries in this phase. It goes on
    /// serving. [`Event::Finished`] follows when every port has finished, every request and delivery of the phase
    /// has arrived, and every put has taken effect.
    fn finish(&mut self) -> Result<(), Error> {
        let port = self.as_port_mut();
        let channel = port.channel_index;
        port.engine().call(|core| core.protocol.end_phase(channel, false))
    }

    /// As [`finish`](Self::finish), but the port may go on sending in response to events. [`Event::Finished`] follows
    /// when no message is left anywhere. From now on, a poll declares that the port has nothing more to send unless
    /// an event gives it cause.
    fn quiesce(&mut self) -> Result<(), Error> {
        let port = self.as_port_mut();
        let channel = port.channel_index;
        port.engine().call(|core| core.protocol.end_phase(channel, true))
    }

    /// Waits until every message that the port has accepted has left it, so that the program can compute or block
    /// without holding them up. Events are kept for the next poll.
    ///
    /// Returns `false` early if those events have come to hold a peer up, since two ports could then wait for each
    /// other. Handle them and flush again, as [`flush_with`](crate::Blocking::flush_with) does.
    #[track_caller]
    fn flush(&mut self) -> Result<bool, Error> {
        self.as_port_mut().await_flush(&Site::here("flush"), false)
    }

    /// Combines up to [`Values::MAX`](crate::Values::MAX) numbers with those of every other port,
    /// one collective at a time. [`Event::Collected`] follows.
    fn collect(&mut self, collective: Collective, values: &[u64]) -> Result<(), Error> {
        self.as_port_mut().start_collect(collective, values)
    }

    /// Waits until every port closes. What this port has sent still arrives, and the answers to its requests are dropped.
    ///
    /// If a message for this port is left unseen, and its sender is not told so, the result is [`Error::Lost`]. The port is
    /// closed all the same.
    #[track_caller]
    fn close(&mut self) -> Result<(), Error> {
        self.as_port_mut().polling_engine().close(&Site::here("close"))
    }

    #[doc(hidden)]
    fn as_port(&self) -> &Port;

    #[doc(hidden)]
    fn as_port_mut(&mut self) -> &mut Port;
}
