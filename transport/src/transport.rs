//! The trait that programs are written against.

use std::time::{Duration, Instant};

use crate::patterns::Patterns;
use crate::port::RemoteCall;
use crate::{
    Address, Buffer, Channel, Collective, Counters, Delivery, Error, Event, Payload, Pool, Request,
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
    /// The back end: `local`, `mpi`, `ofi`, `ucx` or `sim`.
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
    #[inline(always)]
    pub fn address_of(&self, member: usize) -> Address {
        let member = u32::try_from(member).unwrap_or(u32::MAX);
        match self.ports {
            1 => member.into(),
            ports => Address { rank: member / ports, port: member % ports },
        }
    }
}

/// Keeps other crates from implementing [`Transport`], so that it can gain methods.
pub trait Sealed {}

/// One port of a rank: an endpoint that one thread owns.
///
/// No method waits for a peer but [`poll`](Self::poll), [`flush`](Self::flush) and [`close`](Self::close). Nothing
/// is sure to move outside them, unless the port has a [progress thread](crate::Config::progress_thread).
/// Messages may arrive in any order. After an error that comes from a peer
/// or the fabric, every call fails; dropping the port then tells the other ranks.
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
    fn info(&self) -> &Info;

    /// What this port has done so far.
    fn counters(&self) -> Counters;

    /// The time on the port's clock, which is the system's except in a simulation.
    fn now(&self) -> Instant;

    /// A handle that ends a [`poll`](Self::poll) from any thread.
    fn waker(&self) -> Waker;

    /// Registers a pool with the fabric now, rather than when one of its buffers first travels.
    fn register(&mut self, pool: &Pool) -> Result<(), Error>;

    /// Makes first contact with `peers` now, rather than with the first message.
    /// [`Event::Connected`] follows when all have answered.
    fn connect(&mut self, peers: &[Address]) -> Result<(), Error>;

    /// Sends a request. Exactly one [`Event::Response`] follows.
    fn request(&mut self, to: Address, request: Request) -> Result<RequestId, SendError<Request>>;

    /// Gives up on a request, unless it has been answered. Its response is then
    /// [`Failure::Cancelled`](crate::Failure::Cancelled).
    fn cancel(&mut self, id: RequestId) -> Result<(), Error>;

    /// Answers a request. This is never refused for lack of room.
    fn respond(&mut self, responder: Responder, payload: Payload) -> Result<(), Error>;

    /// Sends data that the receiver does not expect.
    fn deliver(&mut self, to: Address, delivery: Delivery) -> Result<(), SendError<Delivery>>;

    /// Makes progress, and returns the next event. Returns `None` after `timeout`, or when woken.
    fn poll(&mut self, timeout: Option<Duration>) -> Result<Option<Event>, Error>;

    /// Opens the next phase, and lets in what faster ranks have already sent in it. A new port is
    /// in an open phase, and then this does nothing.
    fn begin(&mut self) -> Result<(), Error>;

    /// Declares that this port sends no more requests or deliveries in this phase. It goes on
    /// serving. [`Event::Finished`] follows when every port has finished, and every request and
    /// delivery of the phase has arrived.
    fn finish(&mut self) -> Result<(), Error>;

    /// As [`finish`](Self::finish), but the port may go on sending in response to events. [`Event::Finished`] follows
    /// when no message is left anywhere. From now on, a poll declares that the port has nothing more to send unless
    /// an event gives it cause.
    fn quiesce(&mut self) -> Result<(), Error>;

    /// Waits until every message that the port has accepted has left it, so that the program can compute or block
    /// without holding them up. Events are kept for the next poll.
    ///
    /// Returns `false` early if those events have come to hold a peer up, since two ports could then wait for each
    /// other. Handle them and flush again, as [`flush_with`](crate::Blocking::flush_with) does.
    fn flush(&mut self) -> Result<bool, Error>;

    /// Combines up to [`Values::MAX`](crate::Values::MAX) numbers with those of every other port,
    /// one collective at a time. [`Event::Collected`] follows.
    fn collect(&mut self, collective: Collective, values: &[u64]) -> Result<(), Error>;

    /// Waits until every port closes. What this port delivered still arrives, its open requests
    /// are cancelled, and what arrives here meanwhile is dropped.
    fn close(&mut self) -> Result<(), Error>;

    /// Makes `channel` the one that calls are for, and returns the one that was. See [`Blocking::on`](crate::Blocking::on).
    #[doc(hidden)]
    fn select(&mut self, channel: Channel) -> Result<Channel, Error>;

    /// Keeps this event of the selected channel from `poll`, for a waiting call whose handler is about to run.
    #[doc(hidden)]
    fn reserve(&mut self, awaited: Awaited);

    /// Ends the latest reservation. If its event has come meanwhile, the next `poll` returns it.
    #[doc(hidden)]
    fn release(&mut self);

    /// Fails the port, so that when it is dropped the other ranks learn this cause.
    #[doc(hidden)]
    fn give_cause(&mut self, cause: String);

    /// What the patterns keep here.
    #[doc(hidden)]
    fn patterns(&mut self) -> &mut Patterns;

    /// An empty buffer of the port's own memory, with room for `len` bytes.
    #[doc(hidden)]
    fn take_buffer(&mut self, len: usize) -> Result<Buffer, Error>;

    /// Whether all that the selected channel has for this peer has left. If not, this waits briefly for something to happen.
    #[doc(hidden)]
    fn step_towards_departure(&mut self, peer: u32) -> Result<bool, Error>;

    /// As [`poll`](Self::poll), but requests, deliveries and the end of the phase are left for later.
    #[doc(hidden)]
    fn poll_past_messages(&mut self, timeout: Option<Duration>) -> Result<Option<Event>, Error>;

    /// Makes `event` the next that `poll` returns.
    #[doc(hidden)]
    fn put_back(&mut self, event: Event);

    /// Makes a call on remote memory.
    #[doc(hidden)]
    fn reach(&mut self, call: RemoteCall<'_>) -> Result<(), Error>;
}

/// Writes the methods of [`Transport`] that a wrapper only passes on. `$via!(self, port => call)` reaches its port.
#[doc(hidden)]
#[macro_export]
macro_rules! forward_transport {
    ($via:ident) => {
        $crate::forward_transport! { $via:
            fn register(pool: &$crate::Pool) -> Result<(), $crate::Error>;
            fn connect(peers: &[$crate::Address]) -> Result<(), $crate::Error>;
            fn request(to: $crate::Address, request: $crate::Request)
                -> Result<$crate::RequestId, $crate::SendError<$crate::Request>>;
            fn cancel(id: $crate::RequestId) -> Result<(), $crate::Error>;
            fn respond(responder: $crate::Responder, payload: $crate::Payload) -> Result<(), $crate::Error>;
            fn deliver(to: $crate::Address, delivery: $crate::Delivery)
                -> Result<(), $crate::SendError<$crate::Delivery>>;
            fn begin() -> Result<(), $crate::Error>;
            fn finish() -> Result<(), $crate::Error>;
            fn quiesce() -> Result<(), $crate::Error>;
            fn flush() -> Result<bool, $crate::Error>;
            fn collect(collective: $crate::Collective, values: &[u64]) -> Result<(), $crate::Error>;
            fn close() -> Result<(), $crate::Error>;
            fn select(channel: $crate::Channel) -> Result<$crate::Channel, $crate::Error>;
            fn reserve(awaited: $crate::backend::Awaited) -> ();
            fn release() -> ();
            fn give_cause(cause: String) -> ();
            fn take_buffer(len: usize) -> Result<$crate::Buffer, $crate::Error>;
            fn step_towards_departure(peer: u32) -> Result<bool, $crate::Error>;
            fn poll_past_messages(timeout: Option<std::time::Duration>) -> Result<Option<$crate::Event>, $crate::Error>;
            fn put_back(event: $crate::Event) -> ();
            fn reach(call: $crate::backend::RemoteCall<'_>) -> Result<(), $crate::Error>;
        }
    };
    ($via:ident: $(fn $name:ident($($argument:ident: $kind:ty),*) -> $output:ty;)*) => {$(
        #[inline(always)]
        fn $name(&mut self, $($argument: $kind),*) -> $output {
            $via!(self, port => port.$name($($argument),*))
        }
    )*};
}

/// The event that ends a waiting call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Awaited {
    /// The response to this request.
    Response(RequestId),
    /// The end of the phase.
    Finished,
    /// The result of the collective.
    Collected,
}

impl Awaited {
    pub(crate) fn is(self, event: &Event) -> bool {
        match (self, event) {
            (Self::Response(asked), Event::Response { id, .. }) => asked == *id,
            (Self::Finished, Event::Finished) | (Self::Collected, Event::Collected(_)) => true,
            _ => false,
        }
    }
}
