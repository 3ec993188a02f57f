//! The port: what a program holds. It checks the program's calls, and passes them to its engine.

mod blocking;
#[cfg(feature = "serde")]
mod claiming;
mod collect;
mod keeper;
mod pending;
mod transport;

use std::panic::Location;
use std::sync::Arc;
use std::thread::Thread;
use std::time::{Duration, Instant};

pub use blocking::{Blocking, OnChannel, ignore};
pub(crate) use collect::{context_of_started, survivors};
pub use pending::{Awaiting, Pending, Pendings, Started};
pub use transport::{Info, Sealed, Transport};
#[cfg(feature = "serde")]
pub(crate) use {
    blocking::{await_response, site_to},
    claiming::Attempt,
};

use crate::engine::clients::ClientService;
use crate::engine::operations::{Home, OperationId};
use crate::engine::{self, Engine, Site, Wait};
use crate::link::{Entered, Owner};
use crate::protocol::ChannelIndex;
use crate::schedule::{Locality, Scratch};
use crate::waker::WOKEN;
use crate::{Address, Channel, Config, Error, Event, Payload, RequestId, Responder};
use fabric_contract::{Fabric, Ring, SliceLending};
use keeper::Cadence;

/// The event that ends a waiting call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Awaited {
    Response(RequestId),
    Finished,
    Collected,
}

impl Awaited {
    fn is(self, event: &Event) -> bool {
        match (self, event) {
            (Self::Response(asked), Event::Response { id, .. }) => asked == *id,
            (Self::Finished, Event::Finished | Event::Unfinished { .. }) => true,
            (Self::Collected, Event::Collected(_) | Event::Uncollected { .. }) => true,
            _ => false,
        }
    }
}

/// An event that a waiting call has kept from its handler's own polls.
struct Reservation {
    channel: ChannelIndex,
    awaited: Awaited,
}

/// The one implementation of [`Transport`].
pub struct Port {
    engine: Owner<Box<dyn Engine>>,
    pub(crate) home: Arc<Home>,
    pub(crate) info: Info,
    /// The channel that calls are for, and its position.
    pub(crate) channel: Channel,
    channel_index: ChannelIndex,
    /// The waiting calls whose handlers are running, outermost first.
    reservations: Vec<Reservation>,
    /// Their events that have come, each with its position among them.
    reserved: Vec<(usize, Event)>,
    /// Whether a mailbox waits, and is running the program's closure meanwhile.
    pub(crate) is_in_mailbox_wait: bool,
    /// A progress thread of this port's own. It may be in a long nap, from which a send wakes it.
    progress_thread: Option<Thread>,
    /// Whether it has no keeper only because it is alone. It gets one when it takes clients.
    is_keeper_deferred: bool,
    /// In a simulation, [`sleep`](Self::sleep) does a keeper's work at this cadence.
    simulated_keeper: Option<Cadence>,
    is_tied_to_thread: bool,
    pub(crate) chunk_bytes: usize,
    pub(crate) stream_bytes: Option<usize>,
    pub(crate) lending: SliceLending,
    burst_bytes: usize,
    /// The node of each rank if that matters, and what the whole job's collectives make of it.
    nodes: Option<Arc<[u32]>>,
    locality: Option<Arc<Locality>>,
    /// The splits that it has taken part in.
    pub(crate) splits: usize,
    /// Memory that each blocking collective leaves for the next. It is `None` during one.
    pub(crate) scratch: Option<Box<Scratch<OperationId>>>,
}

impl Port {
    /// Runs the protocol over endpoints that were opened with the same `config`.
    pub fn open<B: Fabric + 'static>(
        backends: Vec<B>,
        config: &Config,
    ) -> Result<Vec<Self>, Error> {
        config.check()?;
        let mut ports = Vec::new();
        let mut visitors = Vec::new();
        for backend in backends {
            let has_heartbeats = backend.capabilities().has_heartbeats;
            let mut port = Self::new(backend, config)?;
            let can_have_keeper = !B::IS_SIMULATED && (config.progress_thread || has_heartbeats);
            if port.info.members() == 1 {
                // A port that is alone keeps no peer waiting.
                port.is_keeper_deferred = can_have_keeper;
            } else if can_have_keeper && config.progress_thread {
                port.progress_thread = Some(keeper::start(vec![port.engine.visitor()], config)?);
            } else if can_have_keeper {
                visitors.push(port.engine.visitor());
            }
            ports.push(port);
        }
        if !visitors.is_empty() {
            keeper::start(visitors, config)?;
        }
        Ok(ports)
    }

    fn new<B: Fabric + 'static>(backend: B, config: &Config) -> Result<Self, Error> {
        let fabric = backend.capabilities();
        let (mut engine, remote) = engine::open(backend, &fabric, config)?;
        let burst_bytes = engine.core_anyway().protocol.burst_bytes();
        let lending = engine.core_anyway().services.matcher.lending();
        let info = Info {
            address: Address { rank: fabric.rank, port: fabric.port },
            ranks: fabric.ranks,
            ports: config.ports,
            ranks_on_node: fabric.ranks_on_node,
            cores_on_node: fabric.cores_on_node,
            near_ranks: fabric.near_ranks,
            ranks_share_process: fabric.ranks_share_process,
            is_simulated: B::IS_SIMULATED,
            is_over_tcp: fabric.is_over_tcp,
            backend: fabric.backend,
            library: fabric.library,
            provider: fabric.provider,
            strategy: fabric.strategy,
            eager_bytes: fabric.eager_bytes,
            remote_memory: remote.to_string(),
        };
        let mut port = Self {
            home: engine.core_anyway().services.home.clone(),
            engine: Owner::new(engine),
            info,
            channel: Channel::MAIN,
            channel_index: 0,
            reservations: Vec::new(),
            is_in_mailbox_wait: false,
            reserved: Vec::new(),
            progress_thread: None,
            is_keeper_deferred: false,
            simulated_keeper: B::IS_SIMULATED.then(|| Cadence::new(config)),
            is_tied_to_thread: fabric.is_tied_to_thread,
            chunk_bytes: fabric.chunk_bytes,
            stream_bytes: fabric.stream_bytes,
            lending,
            burst_bytes,
            nodes: fabric.nodes,
            locality: None,
            splits: 0,
            scratch: Some(Box::default()),
        };
        port.locality = port.locality_among(0..port.info.members() as u32, port.info.index());
        Ok(port)
    }

    /// The engine, for a call that does not poll.
    #[inline(always)]
    pub(crate) fn engine(&mut self) -> Entered<'_, Box<dyn Engine>> {
        self.engine.enter(|| self.progress_thread.iter().for_each(Thread::unpark))
    }

    /// The engine, for a call that does the keeper's work itself.
    #[inline]
    pub(crate) fn polling_engine(&mut self) -> Entered<'_, Box<dyn Engine>> {
        self.engine.note_poll();
        self.engine.enter(|| ())
    }

    /// Fails unless something of the program's was made on this port.
    #[inline(always)]
    pub(crate) fn check_home(&self, home: &Arc<Home>, what: &'static str) -> Result<(), Error> {
        #[cold]
        fn foreign(what: &str) -> Error {
            Error::Usage(format!("{what} is used on the port that made it"))
        }
        if Arc::ptr_eq(&self.home, home) { Ok(()) } else { Err(foreign(what)) }
    }

    #[inline]
    fn number(&self, address: Address) -> Result<u32, Error> {
        #[cold]
        fn no_such(address: Address, ranks: u32, ports: u32) -> Error {
            if address.is_client() {
                return Error::Usage(format!(
                    "{address} is outside the job, and can only be answered"
                ));
            }
            let last = Address { rank: ranks - 1, port: ports - 1 };
            Error::Usage(format!("there is no {address}: the job ends with {last}"))
        }
        let Info { ranks, ports, .. } = self.info;
        if address.rank < ranks && address.port < ports {
            return Ok(address.rank * ports + address.port);
        }
        Err(no_such(address, ranks, ports))
    }

    /// Sends a request from where its bytes lie, unless they must be copied first, or there is no room.
    #[inline]
    fn request_from(
        &mut self,
        to: Address,
        bytes: &[u8],
        site: &Site<'_>,
    ) -> Result<Option<RequestId>, Error> {
        let peer = self.number(to)?;
        let channel = self.channel_index;
        self.engine().request_from(channel, peer, bytes, site)
    }

    /// Answers a request from where its responder and the payload lie.
    #[inline]
    pub(crate) fn respond_in_place(
        &mut self,
        responder: &mut Responder,
        payload: &mut Payload,
    ) -> Result<(), Error> {
        if !responder.notifier.as_ref().is_some_and(|its| Arc::ptr_eq(its, &self.home.notifier)) {
            return Err(Error::Usage("a request is answered on the port that received it".into()));
        }
        self.engine().respond(responder, payload)
    }

    /// Makes `channel` the one that calls are for, and returns the one that was.
    fn select(&mut self, channel: Channel) -> Result<Channel, Error> {
        let index = self.engine().core_anyway().protocol.channel_index(channel.0)?;
        self.channel_index = index;
        Ok(std::mem::replace(&mut self.channel, channel))
    }

    /// The signals that end the program's poll. One that only looks, from within another call's wait, leaves a wake for a later poll.
    #[inline(always)]
    fn ends_of_poll(&self, timeout: Option<Duration>) -> u8 {
        let is_nested = self.is_in_mailbox_wait || !self.reservations.is_empty();
        if timeout == Some(Duration::ZERO) && is_nested { 0 } else { WOKEN }
    }

    /// The next event. Returns `None` after `timeout`, or on one of the signals `ends_on`.
    #[inline(always)]
    fn next_event(
        &mut self,
        site: &Site<'_>,
        timeout: Option<Duration>,
        ends_on: u8,
    ) -> Result<Option<Event>, Error> {
        let mut wait = Wait::new(site, timeout);
        wait.ends_on = ends_on;
        if !self.reservations.is_empty() {
            return self.next_event_past_reservations(wait);
        }
        wait.is_program_idle = true;
        let channel = self.channel_index;
        self.polling_engine().next_event(channel, &mut wait)
    }

    /// See [`Engine::next_short_delivery`].
    #[inline(always)]
    fn next_short_delivery(&mut self) -> Option<Event> {
        let channel = self.channel_index;
        let mut from = self.info.address;
        let mut tag = 0;
        let payload = Payload::short(
            self.polling_engine().next_short_delivery(channel, &mut from, &mut tag)?,
        );
        Some(Event::Delivery { from, tag, payload })
    }

    /// Polls from within a handler, and sets aside the events that the calls around it wait for.
    #[cold]
    fn next_event_past_reservations(&mut self, mut wait: Wait<'_>) -> Result<Option<Event>, Error> {
        let channel = self.channel_index;
        // The handler of `quiesce_with` may yet send.
        wait.is_program_idle = !self
            .reservations
            .iter()
            .any(|its| its.channel == channel && its.awaited == Awaited::Finished);
        loop {
            let Some(event) = self.polling_engine().next_event(channel, &mut wait)? else {
                return Ok(None);
            };
            let is_for = |its: &Reservation| its.channel == channel && its.awaited.is(&event);
            let is_unmet =
                |position: usize| self.reserved.iter().all(|reserved| reserved.0 != position);
            match (0..self.reservations.len())
                .find(|&position| is_for(&self.reservations[position]) && is_unmet(position))
            {
                Some(position) => self.reserved.push((position, event)),
                None => return Ok(Some(event)),
            }
        }
    }

    /// Waits until every message has left, or else until this port's events hold a peer up. Those may be another channel's,
    /// so a call that `has_handler` waits on until there is one for that. Returns whether all have left.
    fn await_flush(&mut self, site: &Site<'_>, has_handler: bool) -> Result<bool, Error> {
        let channel = self.channel_index;
        let mut engine = self.polling_engine();
        engine.absorb()?;
        let mut verdict = None;
        engine.wait_until(&mut Wait::new(site, None), &mut |core| {
            verdict = core.protocol.flush_verdict();
            match verdict {
                Some(true) => core.services.has_sent_all(),
                Some(false) => !has_handler || core.protocol.has_event(channel),
                None => false,
            }
        })?;
        Ok(verdict == Some(true))
    }

    /// Keeps this event of the selected channel from `poll`, for a waiting call whose handler is about to run.
    #[inline]
    fn reserve(&mut self, awaited: Awaited) {
        self.reservations.push(Reservation { channel: self.channel_index, awaited });
    }

    /// Ends the latest reservation. If its event has come meanwhile, the next `poll` returns it.
    #[inline(always)]
    fn release(&mut self) {
        let Some(Reservation { channel, .. }) = self.reservations.pop() else { return };
        if let Some(index) =
            self.reserved.iter().position(|reserved| reserved.0 == self.reservations.len())
        {
            let (_, event) = self.reserved.swap_remove(index);
            self.engine().core_anyway().protocol.return_event(channel, event);
        }
    }

    fn now(&self) -> Instant {
        if self.is_simulated() {
            self.engine.inspect(|engine| engine.now())
        } else {
            Instant::now()
        }
    }
}

/// What `fabric-backends` needs to run a job, and to share a port among tasks.
impl Port {
    /// Whether time is virtual.
    pub fn is_simulated(&self) -> bool {
        self.simulated_keeper.is_some()
    }

    /// Whether only the thread that opened the port may use it.
    pub fn is_tied_to_thread(&self) -> bool {
        self.is_tied_to_thread
    }

    /// Lets time pass on the port's clock.
    pub fn sleep(&mut self, duration: Duration) {
        let Some(mut cadence) = self.simulated_keeper else { return std::thread::sleep(duration) };
        let mut engine = self.engine();
        let start = engine.now();
        while let Some(left) =
            duration.checked_sub(engine.now() - start).filter(|left| !left.is_zero())
        {
            engine.sleep(left.min(cadence.nap));
            if cadence.nap < left {
                cadence.after(engine.tend());
            }
        }
    }

    /// Fails the port, unless it has failed, and tells the other ranks this cause.
    pub fn give_cause(&mut self, cause: String) {
        self.engine().fail(Error::Aborted(cause));
    }

    /// Whether the port has failed only because another has.
    pub fn has_lost_a_peer(&self) -> bool {
        self.engine.inspect(|engine| matches!(engine.failure(), Some(Error::PeerLost { .. })))
    }

    /// Takes the messages of clients on the current channel. `open` gets what rings the port.
    pub fn serve_clients(
        &mut self,
        open: impl FnOnce(Ring) -> Result<Box<dyn ClientService>, Error>,
    ) -> Result<(), Error> {
        let ring = self.engine().ring_for_clients()?;
        if self.is_keeper_deferred {
            let config = self.engine().core_anyway().protocol.config().clone();
            let keeper = keeper::start(vec![self.engine.visitor()], &config)?;
            self.progress_thread = config.progress_thread.then_some(keeper);
            self.is_keeper_deferred = false;
        }
        let service = open(ring)?;
        let channel = self.channel_index;
        self.engine().set_clients(channel, Some(service));
        Ok(())
    }

    /// Closes the connections of all clients.
    pub fn dismiss_clients(&mut self) {
        self.engine().set_clients(0, None);
    }

    /// The error of an operation that involved this lost peer.
    pub fn loss_of(&mut self, peer: Address) -> Error {
        let number = self.info.index_of(peer) as u32;
        self.engine().core_anyway().protocol.loss_of(number)
    }

    /// Whether every other port has begun to close.
    pub fn is_left_alone(&mut self) -> bool {
        self.engine().core_anyway().protocol.is_left_alone()
    }

    /// As `poll`, for the program's call of `drive` at `location`. Unless it `takes_messages`, requests, deliveries and the
    /// end of the phase are left for later.
    #[inline]
    pub fn poll_for_tasks(
        &mut self,
        location: &'static Location<'static>,
        timeout: Option<Duration>,
        takes_messages: bool,
    ) -> Result<Option<Event>, Error> {
        let site = Site::at("drive", location);
        if takes_messages {
            return self.next_event(&site, timeout, WOKEN);
        }
        let mut wait = Wait::new(&site, timeout);
        wait.ends_on = WOKEN;
        let channel = self.channel_index;
        let mut event = None;
        self.polling_engine().wait_until(&mut wait, &mut |core| {
            event = core.protocol.poll_event_past_messages(channel);
            event.is_some()
        })?;
        Ok(event)
    }

    /// Makes `event` the next that `poll` returns.
    pub fn put_back(&mut self, event: Event) {
        let channel = self.channel_index;
        self.engine().core_anyway().protocol.return_event(channel, event);
    }

    /// Lets tasks await the port's operations, or with an error ends that.
    pub fn serve_tasks(&mut self, verdict: Result<(), &Error>) {
        let mut engine = self.engine();
        let services = engine.core_anyway().services;
        services.home.admit_tasks(&mut services.operations, Some(verdict.is_ok()));
        if let Err(error) = verdict {
            services.operations.turn_tasks_away(error);
        }
    }

    /// Appends the tasks whose operations have ended. A poll returns when there are any.
    pub fn take_due_tasks(&mut self, due: &mut Vec<std::task::Waker>) {
        due.append(&mut self.polling_engine().core_anyway().services.operations.due_tasks);
    }
}

impl Sealed for Port {}

impl Transport for Port {
    #[inline]
    fn as_port(&self) -> &Port {
        self
    }

    #[inline]
    fn as_port_mut(&mut self) -> &mut Port {
        self
    }
}
