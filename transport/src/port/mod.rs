//! The protocol: a [`Transport`] over any [`Backend`]. Each mechanism has a file.

mod asking;
mod closing;
mod delivering;
mod granting;
mod liveness;
mod peer;
mod phase;
mod polling;
mod serving;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::backend::{Backend, Fault, Sealed};
use crate::collective::{Step, Tree};
use crate::link::Link;
use crate::waker::Bell;
use crate::wire::{Kind, RECORD_BYTES, ROOM, Record};
use crate::{
    Address, Collective, Config, Counters, Delivery, Error, Event, Info, Payload, Pool, Request,
    RequestId, Responder, SendError, Transport, Values, Waker,
};

/// The one implementation of [`Transport`].
pub struct Port<B: Backend> {
    link: Link<B>,
    info: Info,
    config: Config,
    /// This port's number, and how many there are.
    me: u32,
    size: u32,
    bell: Arc<Bell>,
    peers: peer::Peers,
    asked: asking::Asked,
    served: serving::Served,
    grants: granting::Grants,
    phase: phase::Phase,
    watch: liveness::Watch,
    pace: polling::Pace,
    closing: closing::Closing,
    counters: Counters,
    /// The program's collectives.
    tree: Tree,
    steps: Vec<Step>,
    /// Events that did not come straight from an arrival.
    events: VecDeque<Event>,
    /// Why every call fails.
    failure: Option<Error>,
}

/// The `id` of records of the program's tree, and of the tree that ends phases.
const PROGRAM_TREE: u32 = 0;
const PHASE_TREE: u32 = 1;

impl<B: Backend> Port<B> {
    /// Runs the protocol over an endpoint that was opened with the same `config`.
    pub fn new(backend: B, config: &Config) -> Result<Self, Error> {
        config.check()?;
        let own = backend.capabilities();
        let (me, size) = (own.rank * config.ports + own.port, own.ranks * config.ports);
        let peers = peer::Peers::new(size, config.unasked_bytes)?;
        let (bell, now) = (Bell::new(backend.ring()), backend.now());
        let link = Link::new(backend, &own, config)?;
        let info = Info {
            address: Address { rank: own.rank, port: own.port },
            ranks: own.ranks,
            ports: config.ports,
            ranks_on_node: own.ranks_on_node,
            backend: own.backend,
            library: own.library,
            provider: own.provider,
            strategy: own.strategy,
            eager_bytes: peers.largest_eager().min(ROOM - RECORD_BYTES),
        };
        let mut port = Self {
            bell,
            link,
            info,
            config: config.clone(),
            me,
            size,
            peers,
            asked: asking::Asked::default(),
            served: serving::Served::default(),
            grants: granting::Grants::new(config, own.strategy)?,
            phase: phase::Phase::new(me, size),
            watch: liveness::Watch::new(config.peer_timeout, now),
            pace: polling::Pace::new(own.wakes, !config.spin.is_zero()),
            closing: closing::Closing::default(),
            counters: Counters::default(),
            tree: Tree::new(me, size),
            steps: Vec::new(),
            events: VecDeque::new(),
            failure: None,
        };
        port.grant()?;
        Ok(port)
    }

    /// Fails the port, so that when it is dropped the other ranks learn this cause.
    pub fn give_cause(&mut self, cause: String) {
        self.failure.get_or_insert(Error::Usage(cause));
    }

    #[inline(always)]
    fn address(&self, peer: u32) -> Address {
        address(peer, self.info.ports)
    }

    #[inline(always)]
    fn number(&self, address: Address) -> Result<u32, Error> {
        let Info { ranks, ports, .. } = self.info;
        if address.rank < ranks && address.port < ports {
            return Ok(address.rank * ports + address.port);
        }
        Err(no_such(address, ranks, ports))
    }

    /// Runs `call` unless the port has failed, and makes a failure of the fabric or a peer final.
    #[inline(always)]
    fn guarded<T>(&mut self, call: impl FnOnce(&mut Self) -> Result<T, Fault>) -> Result<T, Error> {
        self.usable()?;
        call(self).map_err(|fault| self.fail(fault))
    }

    #[inline(always)]
    fn usable(&self) -> Result<(), Error> {
        match &self.failure {
            None => Ok(()),
            Some(failure) => Err(failure.clone()),
        }
    }

    #[cold]
    fn fail(&mut self, fault: Fault) -> Error {
        let Fault { peer, cause } = fault;
        peer.inspect(|&peer| self.link.note_lost(peer));
        let error = match peer {
            Some(peer) => Error::PeerLost { peer: self.address(peer), cause },
            None => Error::Fabric(cause),
        };
        tracing::debug!(port = %self.info.address, %error, "the port has failed");
        self.failure.insert(error).clone()
    }

    #[inline(always)]
    fn send(
        &mut self,
        peer: u32,
        record: Record,
        payload: &[u8],
        batched: bool,
    ) -> Result<(), Fault> {
        self.link.send(peer, &record, payload, batched)?;
        self.closing.count_sent(record.kind);
        self.trace("sent", peer, record);
        Ok(())
    }

    /// The two ports, the kind, the id and the tag are the same at both ends of a message.
    #[inline(always)]
    fn trace(&self, what: &str, peer: u32, Record { kind, id, tag, .. }: Record) {
        #[cold]
        #[inline(never)]
        fn emit(what: &str, [port, peer]: [Address; 2], kind: Kind, id: u32, tag: u64) {
            tracing::trace!(%port, %peer, ?kind, id, tag, "{what}");
        }
        if tracing::level_enabled!(tracing::Level::TRACE) {
            emit(what, [self.info.address, self.address(peer)], kind, id, tag);
        }
    }

    /// Sends a record of the protocol's own.
    fn tell(&mut self, peer: u32, record: Record) -> Result<(), Fault> {
        self.send(peer, record, &[], false)
    }

    fn handle_record(
        &mut self,
        peer: u32,
        record: Record,
        payload: Payload,
    ) -> Result<Option<Event>, Fault> {
        match record.kind {
            Kind::Delivery | Kind::Request if !self.phase.admits(&record) => {
                self.phase.early.push_back((peer, record, payload));
                Ok(None)
            }
            Kind::Delivery | Kind::Request if record.bulk > 0 => self.handle_offer(peer, record),
            Kind::Delivery | Kind::Request => self.admit(peer, &record, payload).map(Some),
            Kind::Response => self.handle_response(peer, &record, payload),
            _ => self.handle_control(peer, record, &payload).map(|()| None),
        }
    }

    fn handle_control(&mut self, peer: u32, record: Record, payload: &[u8]) -> Result<(), Fault> {
        match record.kind {
            Kind::Cancel => self.handle_cancel(peer, record.id),
            Kind::Grant | Kind::Decline => self.handle_grant(peer, &record),
            Kind::Credit => self.handle_credit(peer, record.size),
            Kind::Acknowledge => self.handle_acknowledgement(peer, record.tag),
            Kind::Ping | Kind::Pong | Kind::QuietPing | Kind::QuietPong | Kind::Abort => {
                self.handle_watch(peer, &record, payload)
            }
            Kind::Up | Kind::Down => {
                let tree =
                    if record.id == PHASE_TREE { &mut self.phase.tree } else { &mut self.tree };
                let values = Values::from_bytes(payload);
                match record.kind {
                    Kind::Up => tree.handle_up(peer, record.size, values, &mut self.steps),
                    _ => tree.handle_down(values, &mut self.steps),
                }
                self.take_steps(record.id)
            }
            Kind::Bye => {
                self.closing.byes += 1;
                Ok(())
            }
            Kind::Delivery | Kind::Request | Kind::Response => unreachable!("not control records"),
        }
    }

    /// Does what the tree `id` has asked for.
    fn take_steps(&mut self, id: u32) -> Result<(), Fault> {
        // The result comes last, and handling it may start the next collective.
        self.steps.reverse();
        while let Some(step) = self.steps.pop() {
            match step {
                Step::Up { parent, code, values } => {
                    let record = Record { id, size: code, ..Record::new(Kind::Up) };
                    self.send(parent, record, &values.to_bytes(), false)?;
                }
                Step::Down { child, values } => {
                    let record = Record { id, ..Record::new(Kind::Down) };
                    self.send(child, record, &values.to_bytes(), false)?;
                }
                Step::Done(values) if id == PHASE_TREE => self.wave_ended(&values)?,
                Step::Done(values) => self.events.push_back(Event::Collected(values)),
                Step::Mismatch(child) => {
                    let (me, child) = (self.info.address, self.address(child));
                    return Err(format!("{me} and {child} called different collectives").into());
                }
            }
        }
        Ok(())
    }
}

#[inline(always)]
fn address(peer: u32, ports: u32) -> Address {
    match ports {
        1 => peer.into(),
        ports => Address { rank: peer / ports, port: peer % ports },
    }
}

/// A record that the state of this port does not allow.
#[cold]
fn out_of_turn(peer: u32) -> Fault {
    Fault { peer: Some(peer), cause: "it sent a message that the protocol does not allow".into() }
}

#[cold]
fn no_such(address: Address, ranks: u32, ports: u32) -> Error {
    Error::Usage(format!("there is no {address}: the job has {ranks} ranks of {ports} ports"))
}

#[cold]
fn too_large(what: &str, len: usize, limit: usize) -> Error {
    Error::Usage(format!(
        "a {what} of {len} bytes is above the limit, `Config::{what}_bytes` = {limit}"
    ))
}

impl<B: Backend> Sealed for Port<B> {}

impl<B: Backend> Transport for Port<B> {
    fn info(&self) -> &Info {
        &self.info
    }

    fn counters(&self) -> Counters {
        let [peak_request_buffers, peak_delivery_buffers] = self.grants.peaks();
        let first_contacts = self.link.contacts().len() as u64;
        Counters { first_contacts, peak_request_buffers, peak_delivery_buffers, ..self.counters }
    }

    fn now(&self) -> Instant {
        self.link.now()
    }

    fn waker(&self) -> Waker {
        Waker(self.bell.clone())
    }

    fn register(&mut self, pool: &Pool) -> Result<(), Error> {
        self.guarded(|port| port.link.register(pool))
    }

    fn connect(&mut self, peers: &[Address]) -> Result<(), Error> {
        let peers = peers.iter().map(|&peer| self.number(peer)).collect::<Result<Vec<_>, _>>()?;
        self.guarded(|port| port.greet(&peers))
    }

    #[inline(never)]
    fn request(&mut self, to: Address, request: Request) -> Result<RequestId, SendError<Request>> {
        self.usable()?;
        self.phase.check_open()?;
        let (peer, len) = (self.number(to)?, request.payload.len());
        if len > self.config.request_bytes {
            return Err(too_large("request", len, self.config.request_bytes).into());
        }
        if !self.has_room_to_ask(peer, len) {
            self.counters.stalls += 1;
            return Err(SendError::Full(request));
        }
        self.ask(peer, request).map_err(|fault| self.fail(fault).into())
    }

    fn cancel(&mut self, id: RequestId) -> Result<(), Error> {
        self.guarded(|port| port.give_up(id, crate::Failure::Cancelled))
    }

    #[inline(never)]
    fn respond(&mut self, mut responder: Responder, payload: Payload) -> Result<(), Error> {
        // The count is released only after the answer has left.
        let bell = responder.bell.take_if(|bell| Arc::ptr_eq(bell, &self.bell));
        if bell.is_none() {
            return Err(Error::Usage("a request is answered on the port that received it".into()));
        }
        self.usable()?;
        self.answer(responder.ticket, Ok(payload)).map_err(|fault| self.fail(fault))
    }

    #[inline(never)]
    fn deliver(&mut self, to: Address, delivery: Delivery) -> Result<(), SendError<Delivery>> {
        match self.deliver_quickly(to, &delivery) {
            Some(()) => Ok(()),
            None => self.deliver_fully(to, delivery),
        }
    }

    #[inline(never)]
    fn poll(&mut self, timeout: Option<Duration>) -> Result<Option<Event>, Error> {
        self.poll_quickly(timeout)
    }

    fn begin(&mut self) -> Result<(), Error> {
        self.usable()?;
        self.phase.begin()
    }

    fn finish(&mut self) -> Result<(), Error> {
        self.usable()?;
        self.phase.finish()?;
        self.guarded(Self::settle)
    }

    fn collect(&mut self, collective: Collective, values: &[u64]) -> Result<(), Error> {
        self.usable()?;
        if self.tree.is_busy() {
            return Err(Error::Usage("the last collective has not ended".into()));
        }
        let values = Values::new(if collective == Collective::Barrier { &[] } else { values });
        let too_many =
            || Error::Usage(format!("a collective takes {} values at most", Values::MAX));
        self.tree.start(collective, values.ok_or_else(too_many)?, &mut self.steps);
        self.guarded(|port| port.take_steps(PROGRAM_TREE))
    }

    fn close(&mut self) -> Result<(), Error> {
        if self.link.is_closed() {
            return Ok(());
        }
        self.close_with_all()?;
        self.failure = Some(Error::Usage("the port is closed".into()));
        Ok(())
    }
}

impl<B: Backend> Drop for Port<B> {
    fn drop(&mut self) {
        if !self.link.is_closed() {
            self.abort();
        }
    }
}
