//! A [`Transport`] over any [`Backend`]. It checks the program's calls, passes them to the protocol, and makes a failure
//! of the fabric or of a peer final.

mod driver;
mod ending;
mod pace;
mod remote;
mod threaded;

use std::io::Write;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use remote::RemoteCall;
pub(crate) use remote::{Claim, Claimed, Memory, Outcome, Place, Reach};
pub use threaded::Threaded;

use crate::backend::{Awaited, Backend, Fault, Sealed};
use crate::patterns::Patterns;
use crate::protocol::{Caller, ChannelIndex, Protocol};
use crate::{
    Address, Buffer, Channel, Collective, Config, Counters, Delivery, Error, Event, Failure, Info,
    Payload, Pool, Request, RequestId, Responder, SendError, Transport, Waker,
};
use driver::{Driver, Wait};

/// No arrival tells that the fabric has taken a packet which it had refused.
const DEPARTURE_STEP: Duration = Duration::from_micros(200);

/// Prints a warning where a program with no `tracing` subscriber shows it too.
pub(crate) fn warn(text: &str) {
    // One write, so that the lines of ranks do not mix.
    _ = std::io::stderr().write_all(format!("warning: {text}\n").as_bytes());
}

/// An event that a waiting call has kept from its handler's own polls.
struct Reservation {
    channel: ChannelIndex,
    awaited: Awaited,
}

/// The one implementation of [`Transport`].
pub struct Port<B: Backend> {
    driver: Driver<B>,
    info: Info,
    /// The channel that calls are for.
    channel: ChannelIndex,
    /// The waiting calls whose handlers are running, outermost first.
    reservations: Vec<Reservation>,
    /// Their events that have come, each with its position among them.
    reserved: Vec<(usize, Event)>,
    /// Why every call fails.
    failure: Option<Error>,
    patterns: Patterns,
}

/// Makes a fault final.
#[cold]
fn fail<B: Backend>(driver: &mut Driver<B>, failure: &mut Option<Error>, fault: Fault) -> Error {
    fault.peer.inspect(|&peer| driver.link.note_lost(peer));
    let error = if let Some(report) = driver.link.deadlock() {
        Error::Fabric(format!("{report}, and {}", driver.protocol.explain()))
    } else {
        match driver.await_cause(fault) {
            Fault { peer: Some(peer), cause } => {
                Error::PeerLost { peer: driver.protocol.address(peer), cause }
            }
            Fault { peer: None, cause } => Error::Fabric(cause),
        }
    };
    tracing::debug!(%error, "the port has failed");
    failure.insert(error).clone()
}

impl<B: Backend> Port<B> {
    /// Runs the protocol over an endpoint that was opened with the same `config`.
    pub fn new(backend: B, config: &Config) -> Result<Self, Error> {
        config.check()?;
        let fabric = backend.capabilities();
        let driver = Driver::new(backend, &fabric, config)?;
        let info = Info {
            address: Address { rank: fabric.rank, port: fabric.port },
            ranks: fabric.ranks,
            ports: config.ports,
            ranks_on_node: fabric.ranks_on_node,
            backend: fabric.backend,
            library: fabric.library,
            provider: fabric.provider,
            strategy: fabric.strategy,
            eager_bytes: driver.protocol.eager_bytes(),
            remote_memory: driver.remote.support.to_string(),
        };
        Ok(Self {
            driver,
            info,
            channel: 0,
            reservations: Vec::new(),
            reserved: Vec::new(),
            failure: None,
            patterns: Patterns::new(config),
        })
    }

    /// Lets time pass on the back end's clock. If the port should have a progress thread, this does its work.
    pub fn sleep(&mut self, duration: Duration) {
        let start = self.now();
        let nap = if self.driver.protocol.config().progress_thread {
            threaded::BUSY_NAP
        } else {
            duration
        };
        while let Some(left) =
            duration.checked_sub(self.now() - start).filter(|left| !left.is_zero())
        {
            self.driver.link.sleep(left.min(nap));
            if nap < left {
                self.progress();
            }
        }
    }

    #[inline(always)]
    fn number(&self, address: Address) -> Result<u32, Error> {
        #[cold]
        fn no_such(address: Address, ranks: u32, ports: u32) -> Error {
            Error::Usage(format!(
                "there is no {address}: the job has {ranks} ranks of {ports} ports"
            ))
        }
        let Info { ranks, ports, .. } = self.info;
        if address.rank < ranks && address.port < ports {
            return Ok(address.rank * ports + address.port);
        }
        Err(no_such(address, ranks, ports))
    }

    #[inline(always)]
    fn usable(&self) -> Result<(), Error> {
        match &self.failure {
            None => Ok(()),
            Some(failure) => Err(failure.clone()),
        }
    }

    /// Sends what a call to the protocol has caused, and passes its result on.
    #[inline(always)]
    fn conclude<T>(&mut self, result: Result<T, Fault>) -> Result<T, Error> {
        let result = result.and_then(|value| self.driver.transmit().map(|()| value));
        result.map_err(|fault| fail(&mut self.driver, &mut self.failure, fault))
    }

    /// Makes a call that the protocol may refuse as a mistake of the program's, which harms nothing.
    fn call(
        &mut self,
        call: impl FnOnce(&mut Protocol, ChannelIndex) -> Result<Result<(), Fault>, Error>,
    ) -> Result<(), Error> {
        self.usable()?;
        let result = call(&mut self.driver.protocol, self.channel)?;
        self.conclude(result)
    }

    #[inline(always)]
    fn next_event(&mut self, wait: Wait) -> Result<Option<Event>, Error> {
        self.usable()?;
        let failure = &mut self.failure;
        self.driver.next_event(self.channel, wait, |driver, fault| fail(driver, failure, fault))
    }

    /// Polls from within a handler, and sets aside the events that the calls around it wait for.
    #[cold]
    fn poll_past_reservations(
        &mut self,
        timeout: Option<Duration>,
    ) -> Result<Option<Event>, Error> {
        loop {
            let mut wait = Wait::of_poll(timeout);
            // The handler may yet send.
            wait.is_program_idle = !self
                .reservations
                .iter()
                .any(|its| its.channel == self.channel && its.awaited == Awaited::Finished);
            let Some(event) = self.next_event(wait)? else { return Ok(None) };
            let is_for = |its: &Reservation| its.channel == self.channel && its.awaited.is(&event);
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

    /// Moves messages on, for the progress thread. Returns whether anything has arrived or is on its way.
    fn progress(&mut self) -> bool {
        if self.failure.is_some() {
            return false;
        }
        let driver = &mut self.driver;
        let moved = driver
            .absorb()
            .and_then(|moved| Ok(driver.keep_time(driver.link.now(), Caller::Background)? | moved));
        let is_roused = driver.pace.is_roused(driver.link.now());
        // The program learns of a failure at its next call.
        self.conclude(moved).is_ok_and(|moved| moved || is_roused)
    }

    fn is_moving(&self) -> bool {
        self.failure.is_none() && self.driver.protocol.is_moving()
    }
}

impl<B: Backend> Sealed for Port<B> {}

impl<B: Backend> Transport for Port<B> {
    fn info(&self) -> &Info {
        &self.info
    }

    fn counters(&self) -> Counters {
        self.driver.protocol.counters()
    }

    fn now(&self) -> Instant {
        self.driver.link.now()
    }

    fn waker(&self) -> Waker {
        Waker(self.driver.notifier.clone())
    }

    fn register(&mut self, pool: &Pool) -> Result<(), Error> {
        self.usable()?;
        let registered = self.driver.link.register(pool);
        self.conclude(registered)
    }

    fn connect(&mut self, peers: &[Address]) -> Result<(), Error> {
        let peers = peers.iter().map(|&peer| self.number(peer)).collect::<Result<Vec<_>, _>>()?;
        self.usable()?;
        self.driver.protocol.greet(self.channel, &peers);
        self.conclude(Ok(()))
    }

    #[inline(never)]
    fn request(&mut self, to: Address, request: Request) -> Result<RequestId, SendError<Request>> {
        self.usable()?;
        let peer = self.number(to)?;
        if !self.driver.protocol.accept_request(self.channel, peer, request.payload.len())? {
            return Err(SendError::Full(request));
        }
        let deadline = request
            .deadline_ns
            .and_then(|ns| self.now().checked_add(Duration::from_nanos(ns.get())));
        let id = self.driver.protocol.request(self.channel, peer, request, deadline);
        Ok(self.conclude(id)?)
    }

    fn cancel(&mut self, id: RequestId) -> Result<(), Error> {
        self.usable()?;
        let now = self.now();
        self.driver.protocol.give_up(id, Failure::Cancelled, now);
        self.conclude(Ok(()))
    }

    #[inline(never)]
    fn respond(&mut self, mut responder: Responder, payload: Payload) -> Result<(), Error> {
        // The count is released only after the answer has left.
        let notifier =
            responder.notifier.take_if(|notifier| Arc::ptr_eq(notifier, &self.driver.notifier));
        if notifier.is_none() {
            return Err(Error::Usage("a request is answered on the port that received it".into()));
        }
        self.usable()?;
        let answered = self.driver.protocol.respond(responder.ticket, payload);
        self.conclude(answered)?
    }

    #[inline(never)]
    fn deliver(&mut self, to: Address, delivery: Delivery) -> Result<(), SendError<Delivery>> {
        self.usable()?;
        let peer = self.number(to)?;
        if !self.driver.protocol.accept_delivery(self.channel, peer, delivery.payload.len())? {
            return Err(SendError::Full(delivery));
        }
        let sent = self.driver.protocol.deliver(self.channel, peer, delivery);
        Ok(self.conclude(sent)?)
    }

    #[inline(never)]
    fn poll(&mut self, timeout: Option<Duration>) -> Result<Option<Event>, Error> {
        if !self.reservations.is_empty() {
            return self.poll_past_reservations(timeout);
        }
        self.next_event(Wait::of_poll(timeout))
    }

    fn begin(&mut self) -> Result<(), Error> {
        self.call(Protocol::begin)
    }

    fn finish(&mut self) -> Result<(), Error> {
        self.call(|protocol, channel| protocol.end_phase(channel, false))
    }

    fn quiesce(&mut self) -> Result<(), Error> {
        self.call(|protocol, channel| protocol.end_phase(channel, true))
    }

    fn flush(&mut self) -> Result<bool, Error> {
        self.usable()?;
        let driver = &mut self.driver;
        let flushed = driver.absorb().and_then(|_| {
            loop {
                if let Some(verdict) = driver.protocol.flush_verdict() {
                    return Ok(verdict);
                }
                driver.step(None)?;
            }
        });
        self.conclude(flushed)
    }

    fn collect(&mut self, collective: Collective, values: &[u64]) -> Result<(), Error> {
        self.call(|protocol, channel| protocol.collect(channel, collective, values))
    }

    fn close(&mut self) -> Result<(), Error> {
        if self.driver.link.is_closed() {
            return Ok(());
        }
        self.usable()?;
        self.driver.close().map_err(|fault| fail(&mut self.driver, &mut self.failure, fault))?;
        self.failure = Some(Error::Usage("the port is closed".into()));
        Ok(())
    }

    #[inline]
    fn select(&mut self, channel: Channel) -> Result<Channel, Error> {
        let index = self.driver.protocol.channel_index(channel.0)?;
        Ok(self.driver.protocol.channel_at(std::mem::replace(&mut self.channel, index)))
    }

    fn give_cause(&mut self, cause: String) {
        self.failure.get_or_insert(Error::Usage(cause));
    }

    #[inline(always)]
    fn patterns(&mut self) -> &mut Patterns {
        &mut self.patterns
    }

    fn take_buffer(&mut self, len: usize) -> Result<Buffer, Error> {
        self.driver.protocol.take_buffer(len)
    }

    #[inline]
    fn step_towards_departure(&mut self, peer: u32) -> Result<bool, Error> {
        self.usable()?;
        if self.driver.protocol.has_left(self.channel, peer) {
            return Ok(true);
        }
        let stepped = self.driver.step(Some(DEPARTURE_STEP));
        self.conclude(stepped).map(|()| self.driver.protocol.has_left(self.channel, peer))
    }

    fn poll_past_messages(&mut self, timeout: Option<Duration>) -> Result<Option<Event>, Error> {
        self.usable()?;
        let event = self.driver.next_event_past_messages(self.channel, Wait::of_poll(timeout));
        self.conclude(event)
    }

    fn put_back(&mut self, event: Event) {
        self.driver.protocol.return_event(self.channel, event);
    }

    #[inline(always)]
    fn reach(&mut self, call: RemoteCall<'_>) -> Result<(), Error> {
        self.usable()?;
        (call.0)(&mut self.driver).map_err(|fault| fail(&mut self.driver, &mut self.failure, fault))
    }

    #[inline(always)]
    fn reserve(&mut self, awaited: Awaited) {
        self.reservations.push(Reservation { channel: self.channel, awaited });
    }

    #[inline(always)]
    fn release(&mut self) {
        let Some(Reservation { channel, .. }) = self.reservations.pop() else { return };
        if let Some(index) =
            self.reserved.iter().position(|reserved| reserved.0 == self.reservations.len())
        {
            self.driver.protocol.return_event(channel, self.reserved.swap_remove(index).1);
        }
    }
}

impl<B: Backend> Drop for Port<B> {
    fn drop(&mut self) {
        if self.driver.link.is_closed() {
            return;
        }
        let me = self.info.index() as u32;
        match &self.failure {
            Some(Error::PeerLost { peer, cause }) => {
                self.driver.abort(self.number(*peer).unwrap_or(me), cause)
            }
            Some(error) => self.driver.abort(me, &error.to_string()),
            None => self.driver.abort(me, "it stopped without closing"),
        }
    }
}
