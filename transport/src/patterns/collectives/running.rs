//! The two ways to run a schedule: on the caller's stack, or in the engine.

use std::pin::pin;
use std::task::{Context, Poll, Waker};

use super::Members;
use crate::engine::collectives::SuspendingWires;
use crate::engine::matcher::{Outgoing, Selector};
use crate::engine::operations::{OperationId, Outcome};
use crate::engine::{Departure, Site, Subject, Wait};
use crate::patterns::{FailOnPanic, matching, remote};
use crate::port::{Port, context_of_started};
use crate::protocol::wire::Class;
use crate::schedule::{Intent, Received, Roster, Team, Wires};
use crate::{Error, Pending, Transport};

/// The wires of a blocking collective, which wait in place.
pub(in crate::patterns) struct BlockingWires<'a> {
    port: &'a mut Port,
    site: Site<'a>,
    intent: &'a Intent,
    item_type: u32,
}

/// A port makes one blocking collective at a time, so they all share a context and a tag. Members that are in different
/// groups therefore still meet, and find that out.
#[inline]
fn with(peer: u32) -> Selector {
    Selector { peer, class: Class::Collective, context: 0, tag: 0 }
}

impl Wires for BlockingWires<'_> {
    type Departure = OperationId;

    #[inline]
    async fn send(&mut self, peer: u32, bytes: &[u8]) -> Result<Option<OperationId>, Error> {
        self.port.engine().send_matched(
            with(peer),
            self.item_type,
            Outgoing::Borrowed(bytes),
            Departure::Always,
        )
    }

    async fn await_departure(&mut self, departure: OperationId) -> Result<(), Error> {
        self.port.polling_engine().await_operation(departure, &self.site).map(drop)
    }

    #[inline]
    async fn receive_in_place(
        &mut self,
        peer: u32,
        mut take: impl FnMut(&[u8]) -> bool,
    ) -> Result<bool, Error> {
        let site = self.site.about(Subject::Message(with(peer), Some(self.intent)));
        self.port.polling_engine().receive_in_place(
            with(peer),
            self.item_type,
            &mut Wait::new(&site, None),
            &mut take,
        )
    }

    #[inline]
    async fn receive(&mut self, peer: u32) -> Result<Received, Error> {
        let site = self.site.about(Subject::Message(with(peer), Some(self.intent)));
        matching::receive(&mut **self.port.polling_engine(), with(peer), self.item_type, &site)
    }

    fn expect(&mut self, peer: Option<u32>) {
        self.port.engine().expect(peer.map(with));
    }

    async fn fetch(&mut self, peer: u32, room: &mut [u8]) -> Result<bool, Error> {
        let site = self.site.about(Subject::Message(with(peer), Some(self.intent)));
        let mut engine = self.port.polling_engine();
        matching::preview(&mut **engine, with(peer), self.item_type, &site)?;
        engine.fetch(with(peer), room, &site)
    }
}

/// The port of a collective, its members, and what tells their group and channel from others.
#[inline]
fn assemble(members: &mut impl Members) -> Result<(&mut Port, Roster, u32), Error> {
    let (port, group) = members.port_and_group();
    let port = port.as_port_mut();
    let channel = port.channel.0;
    let Some(group) = group else {
        let roster = port.roster();
        return Ok((port, roster, context_of_started([0, channel])));
    };
    match group.roster(port.roster()) {
        Some(roster) => Ok((port, roster, context_of_started([group.hash, channel]))),
        // The other members would take this port's next collective for this one.
        None => Err(port
            .engine()
            .fail(Error::Aborted("a group is used on the port that it was made for".into()))),
    }
}

/// Runs a collective to its end. Like every collective, it first completes the port's accesses to remote memory.
#[track_caller]
#[inline]
pub(in crate::patterns) fn run<R>(
    members: &mut impl Members,
    intent: Intent,
    body: impl AsyncFnOnce(&mut Team<BlockingWires<'_>>) -> Result<R, Error>,
) -> Result<R, Error> {
    let site = Site::here("a collective");
    let (port, roster, context) = assemble(members)?;
    let intent = intent.in_context(context).over(&roster);
    let mut engine = port.engine();
    let core = engine.core()?;
    let item_type = core.services.matcher.types.id_of(intent.item_type);
    let has_accesses = core.protocol.accesses() > 0;
    drop(engine);
    if has_accesses {
        remote::reach(port, |reach| reach.flush())?;
    }

    let message = std::mem::take(&mut port.spare_message);
    let guard = FailOnPanic::new(port, "a collective");
    let (ended, message) = {
        let wires = BlockingWires { port: &mut *guard.port, site, intent: &intent, item_type };
        let mut team = Team::new(wires, roster, intent);
        team.message = message;
        let schedule = async {
            let result = body(&mut team).await;
            team.end(result).await
        };
        let ended = pin!(schedule).poll(&mut Context::from_waker(Waker::noop()));
        (ended, std::mem::take(&mut team.message))
    };
    guard.disarm();
    port.spare_message = message;
    match ended {
        Poll::Ready(result @ (Ok(_) | Err(Error::Usage(_)))) => result,
        Poll::Ready(Err(Error::Aborted(cause))) => {
            Err(port.engine().fail(Error::Aborted(format!("{cause}, at {}", site.place()))))
        }
        Poll::Ready(Err(error)) => Err(port.engine().fail(error)),
        Poll::Pending => unreachable!("blocking wires never suspend"),
    }
}

/// Hands a collective to the engine. `body` ends with [`Team::end`].
pub(super) fn start<R: Send + 'static, F>(
    members: &mut impl Members,
    intent: Intent,
    body: impl FnOnce(Team<SuspendingWires>) -> F,
) -> Result<Pending<R>, Error>
where
    F: Future<Output = Result<R, Error>> + Send + 'static,
{
    let (port, roster, context) = assemble(members)?;
    let intent = intent.over(&roster);
    let mut engine = port.engine();
    let services = engine.core()?.services;
    let operation =
        services.collectives.start(&mut services.operations, context, intent, |wires| {
            let schedule = body(Team::new(wires, roster, intent));
            Box::pin(async { Ok(Box::new(schedule.await?) as _) })
        });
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
