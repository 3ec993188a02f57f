//! The two ways to run a schedule: on the caller's stack, or in the engine.

use std::panic::Location;
use std::pin::pin;
use std::task::{Context, Poll, Waker};

use super::Members;
use crate::engine::collectives::Topic;
use crate::engine::matcher::Outgoing;
use crate::engine::operations::{OperationId, Outcome};
use crate::engine::suspending::SuspendingWires;
use crate::engine::{Departure, Site, Subject, Wait};
use crate::patterns::ordered::{Reception, exchange, expecting, is_worth_lending};
use crate::patterns::{FailOnPanic, matching, remote};
use crate::port::{Port, context_of_started};

use crate::schedule::{Directly, Intent, Leaving, Pieces, Received, Roster, Team, Wires};
use crate::{Error, Event, Pending, Transport};

/// The wires of a blocking collective, which wait in place.
pub(in crate::patterns) struct BlockingWires<'a> {
    port: &'a mut Port,
    location: &'static Location<'static>,
    intent: &'a Intent,
    item_type: u32,
    topic: Topic,
}

impl<'a> BlockingWires<'a> {
    #[inline(always)]
    fn site(&self, peer: u32) -> Site<'a> {
        Site::at(NAME, self.location)
            .about(Subject::Message(self.topic.with(peer), Some(self.intent)))
    }
}

const NAME: &str = "a collective";

impl Wires for BlockingWires<'_> {
    type Departure = OperationId;

    async fn send(&mut self, peer: u32, pieces: &Pieces<'_>) -> Result<Option<OperationId>, Error> {
        let mut engine = self.port.engine();
        let data = match pieces {
            [whole, [], []] => Outgoing::Borrowed(whole),
            _ => Outgoing::Owned(engine.call(|core| Ok(core.protocol.join(pieces)?))?),
        };
        engine.send_matched(self.topic.with(peer), self.item_type, data, Departure::Always)
    }

    async fn await_departure(&mut self, leaving: Leaving<OperationId>) -> Result<(), Error> {
        matching::await_departure(
            &mut **self.port.polling_engine(),
            leaving,
            &Site::at(NAME, self.location),
        )
    }

    async fn receive(&mut self, peer: u32) -> Result<Received, Error> {
        let site = self.site(peer);
        matching::receive(
            &mut **self.port.polling_engine(),
            self.topic.with(peer),
            self.item_type,
            &site,
        )
    }

    #[inline(always)]
    fn send_directly(&mut self, peer: u32, pieces: &Pieces<'_>) -> Directly {
        self.port.engine().send_directly(&self.topic.with(peer), self.item_type, pieces)
    }

    #[inline(always)]
    fn receive_in_place(&mut self, peer: u32, mut take: impl FnMut(&[u8]) -> bool) -> bool {
        let site = self.site(peer);
        let take = &mut |bytes: &[u8], _| take(bytes);
        self.port.polling_engine().receive_in_place(
            &self.topic.with(peer),
            self.item_type,
            &mut Wait::new(&site, None),
            take,
        )
    }

    fn expect(&mut self, peer: Option<u32>) {
        self.port.engine().expect(peer.map(|peer| self.topic.with(peer)));
    }

    fn fetch(&mut self, peer: u32, room: &mut [u8]) -> Result<Option<usize>, Error> {
        let site = self.site(peer);
        let mut engine = self.port.polling_engine();
        let from = self.topic.with(peer);
        let preview = matching::preview(&mut **engine, from, self.item_type, &site)?;
        let Some(place) = preview.and_then(|preview| room.get_mut(..preview.chunk_bytes)) else {
            return Ok(None);
        };
        Ok(engine.fetch(from, place, &site)?.then_some(place.len()))
    }

    #[inline(always)]
    fn exchange_by_loan(
        &mut self,
        (target, outgoing): (u32, &[u8]),
        (source, room): (u32, &mut [u8]),
    ) -> Result<bool, Error> {
        let goes_both_ways = !outgoing.is_empty() && !room.is_empty();
        let longest_bytes = outgoing.len().max(room.len());
        // The rest of a slice is one message.
        if !is_worth_lending(self.port, longest_bytes, goes_both_ways)
            || outgoing.len() > self.port.engine().core()?.protocol.config().message_bytes
        {
            return Ok(false);
        }
        let site = self.site(source);
        let from = (!room.is_empty()).then(|| self.topic.with(source));
        let message = (self.topic.with(target), self.item_type);
        expecting(self.port, from, room.len(), |port| {
            let reception = from.map(|from| Reception::filling(from, message.1, room, &site));
            exchange(port, message, outgoing, reception, &Site::at(NAME, self.location))
        })?;
        Ok(true)
    }
}

/// The port of a collective, its members, and what tells their group and channel from others.
#[inline(always)]
fn assemble(members: &mut impl Members) -> Result<(&mut Port, Roster, u32), Error> {
    let (port, group) = members.port_and_group();
    let port = port.as_port_mut();
    let channel = port.channel.0;
    let Some(group) = group else {
        let roster = port.roster();
        return Ok((port, roster, context_of_started([0, channel])));
    };
    match group.roster(port) {
        Some(roster) => Ok((port, roster, context_of_started([group.hash, channel]))),
        // The other members would take this port's next collective for this one.
        None => Err(port
            .engine()
            .fail(Error::Aborted("a group is used on the port that it was made for".into()))),
    }
}

/// Runs a collective to its end. Like every collective, it first completes the port's accesses to remote memory.
#[track_caller]
#[inline(always)]
pub(in crate::patterns) fn run<R>(
    members: &mut impl Members,
    intent: Intent,
    body: impl AsyncFnOnce(&mut Team<BlockingWires<'_>>) -> Result<R, Error>,
) -> Result<R, Error> {
    let location = Location::caller();
    let (port, mut roster, context) = assemble(members)?;
    roster.chunk_bytes = port.stream_bytes.unwrap_or(roster.chunk_bytes);
    let intent = intent.in_context(context).over(&roster);
    let mut engine = port.engine();
    let mut core = engine.core()?;
    let topic = core.topic_of_blocking(context, roster.peers.as_ref());
    let item_type = core.services.matcher.types.id_of(intent.item_type);
    let has_accesses = core.protocol.accesses() > 0;
    drop(engine);
    if has_accesses {
        remote::reach(port, |reach| reach.flush())?;
    }

    let scratch = port.scratch.take().ok_or_else(nested)?;
    let guard = FailOnPanic::new(port, NAME);
    let wires =
        BlockingWires { port: &mut *guard.port, location, intent: &intent, item_type, topic };
    let mut team = Team::with_scratch(wires, roster, intent, scratch);
    let result = match finish(body(&mut team)) {
        // This way the result is not moved whole, which would stall.
        Ok(value) if !team.has_messages_leaving() => {
            let scratch = team.scratch;
            guard.disarm();
            port.scratch = Some(scratch);
            return Ok(value);
        }
        result => finish(team.end(result)),
    };
    let scratch = team.scratch;
    guard.disarm();
    if let Err(error) = &result
        && !matches!(error, Error::Usage(_))
    {
        // The port may outlive the error, and must not wait for the messages of this call in its next.
        port.scratch = Some(Box::default());
        return Err(fail(port, error.clone(), Site::at(intent.name(), location)));
    }
    port.scratch = Some(scratch);
    result
}

/// A blocking collective that only compares the calls, and gives the handler the events that come meanwhile. The engine runs
/// it, so that the handler can have the port. Its messages are those of [`run`], which other members may use.
#[track_caller]
pub(in crate::patterns) fn agree_serving<P: Transport, E: From<Error>>(
    port: &mut P,
    intent: Intent,
    handle: impl FnMut(&mut P, Event) -> Result<(), E>,
) -> Result<(), E> {
    let (own, roster, context) = assemble(port)?;
    let topic = own.engine().core()?.topic_of_blocking(context, None);
    let scratch = own.scratch.take().ok_or_else(nested)?;
    let agreement = launch(own, roster, topic, intent.in_context(context), async |mut team| {
        let result = team.agree().await;
        team.end(result).await
    })?;
    let result = agreement.wait_with(port, handle);
    let own = port.as_port_mut();
    let has_lost_a_member = own.engine().core_anyway().protocol.losses().after(0).is_some();
    if result.is_err() && !has_lost_a_member {
        // The other members may have gone on, and would wait for this one.
        let error = Error::Aborted("its handler has failed in a collective".into());
        fail(own, error, Site::here(intent.name()));
    }
    own.scratch = Some(scratch);
    result
}

#[cold]
fn nested() -> Error {
    Error::Usage("the handler of a collective call cannot make a blocking one".into())
}

#[inline(always)]
fn finish<T>(schedule: impl Future<Output = T>) -> T {
    match pin!(schedule).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(result) => result,
        Poll::Pending => unreachable!("blocking wires never suspend"),
    }
}

#[cold]
fn fail(port: &mut Port, error: Error, site: Site<'_>) -> Error {
    let error = site.blame(port.info().address, error);
    port.engine().fail(error)
}

/// Hands a collective to the engine. `body` ends with [`Team::end`].
#[track_caller]
pub(super) fn start<R: Send + 'static, F>(
    members: &mut impl Members,
    intent: Intent,
    body: impl FnOnce(Team<SuspendingWires>) -> F,
) -> Result<Pending<R>, Error>
where
    F: Future<Output = Result<R, Error>> + Send + 'static,
{
    let (port, roster, context) = assemble(members)?;
    let topic = port.engine().core()?.next_topic(context, roster.peers.as_ref());
    launch(port, roster, topic, intent, body)
}

#[track_caller]
fn launch<R: Send + 'static, F>(
    port: &mut Port,
    roster: Roster,
    topic: Topic,
    intent: Intent,
    body: impl FnOnce(Team<SuspendingWires>) -> F,
) -> Result<Pending<R>, Error>
where
    F: Future<Output = Result<R, Error>> + Send + 'static,
{
    let location = Location::caller();
    let me = port.info().address;
    let intent = intent.over(&roster);
    let mut engine = port.engine();
    let services = engine.core()?.services;
    let schedule = body(Team::new(SuspendingWires, roster, intent));
    let schedule = Box::pin(async move {
        let blame = |error| Site::at(intent.name(), location).blame(me, error);
        Ok(Box::new(schedule.await.map_err(blame)?) as _)
    });
    let operation = services.collectives.start(&mut services.operations, topic, intent, schedule);
    // Its first message leaves now, and travels while the program computes.
    engine.absorb()?;
    drop(engine);
    Ok(Pending::new(port, operation, None, |outcome, _| match outcome {
        Outcome::Value(value) => {
            Ok(*value.downcast().expect("a collective ends with its own result"))
        }
        _ => unreachable!("a collective ends with a value"),
    }))
}
