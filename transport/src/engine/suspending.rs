//! The wires of a started collective, which suspend its schedule where a blocking one would wait.
//!
//! The schedule outlives every call of the program, so it cannot borrow the port. Instead the service lends the port to its
//! thread for each [`Turn`], and the wires find it there. A turn ends when the schedule needs an operation that has not
//! ended, or when the fabric fails.

use std::future::{pending, poll_fn};
use std::task::Poll;

use fabric_contract::Fault;
use scoped_tls_hkt::scoped_thread_local;

use super::collectives::Topic;
use super::matcher::{Matched, Matcher, Outgoing};
use super::operations::{OperationId, Operations, Outcome};
use crate::Error;

use crate::protocol::{AnyInjector, Protocol};
use crate::schedule::{Directly, Leaving, Pieces, Received, Wires};

/// What the wires of one collective keep between its turns.
pub(super) struct Conversation {
    topic: Topic,
    pub(super) awaited: Option<OperationId>,
    fault: Option<Fault>,
}

impl Conversation {
    pub(super) fn new(topic: Topic) -> Self {
        Self { topic, awaited: None, fault: None }
    }

    /// The operation that the schedule has yielded for.
    pub(super) fn suspension(&mut self) -> Result<OperationId, Fault> {
        match self.fault.take() {
            Some(fault) => Err(fault),
            None => Ok(self.awaited.expect("a schedule yields only to wait")),
        }
    }
}

/// What a schedule may use until it yields.
pub(super) struct Turn<'a> {
    pub(super) protocol: &'a mut Protocol,
    pub(super) matcher: &'a mut Matcher,
    pub(super) operations: &'a mut Operations,
    pub(super) fabric: &'a mut dyn AnyInjector,
    pub(super) conversation: &'a mut Conversation,
    pub(super) item_type: u32,
}

/// Hides a turn's lifetime, so that one pointer to it can be lent.
trait AnyTurn {
    fn reborrow(&mut self) -> Turn<'_>;
}

impl AnyTurn for Turn<'_> {
    fn reborrow(&mut self) -> Turn<'_> {
        let Self { protocol, matcher, operations, fabric, conversation, item_type } = self;
        Turn { protocol, matcher, operations, fabric: *fabric, conversation, item_type: *item_type }
    }
}

scoped_thread_local!(static mut TURN: for<'a> &'a mut (dyn AnyTurn + 'a));

#[inline]
fn in_turn<R>(action: impl FnOnce(&mut Turn<'_>) -> R) -> R {
    TURN.with(|turn| action(&mut turn.reborrow()))
}

impl Turn<'_> {
    /// Runs `poll`, in which the wires have this.
    pub(super) fn lend<R>(&mut self, poll: impl FnOnce() -> R) -> R {
        TURN.set(self, poll)
    }

    fn send(&mut self, peer: u32, pieces: &Pieces<'_>) -> Result<Option<OperationId>, Fault> {
        let Self { protocol, matcher, operations, conversation, item_type, .. } = self;
        let data = match pieces {
            [whole, [], []] => Outgoing::Borrowed(whole),
            _ => Outgoing::Owned(protocol.join(pieces)?),
        };
        let sent =
            matcher.send(protocol, operations, conversation.topic.with(peer), *item_type, data)?;
        Ok(matcher.departure(protocol, operations, sent))
    }

    fn send_directly(&mut self, peer: u32, pieces: &Pieces<'_>) -> Directly {
        let to = self.conversation.topic.with(peer);
        if !self.matcher.send_directly(self.protocol, to, self.item_type, pieces, &mut self.fabric)
        {
            return Directly::Declined;
        }
        if self.protocol.is_sending_packets() { Directly::Leaving } else { Directly::Left }
    }

    fn departure_of_direct(&mut self, peer: u32) -> Option<OperationId> {
        let to = self.conversation.topic.with(peer);
        self.matcher.departure_of_direct(self.protocol, self.operations, to)
    }

    fn receive(&mut self, peer: u32) -> Result<Matched, Fault> {
        let from = self.conversation.topic.with(peer);
        self.matcher.receive(self.protocol, self.operations, from, self.item_type)
    }
}

/// Hands the fault to the service, which never resumes the schedule. A loss that the port has outlived only fails the schedule.
#[cold]
async fn give_up<T>(fault: Fault) -> Result<T, Error> {
    in_turn(|turn| match fault.peer.filter(|&peer| turn.protocol.losses().has(peer)) {
        Some(lost) => Err(turn.protocol.loss_of(lost)),
        None => {
            turn.conversation.fault = Some(fault);
            Ok(())
        }
    })?;
    pending().await
}

fn outcome_of(operation: OperationId) -> impl Future<Output = Outcome> {
    poll_fn(move |_| {
        in_turn(|turn| {
            let outcome = turn.operations.take_if_ended(operation);
            turn.conversation.awaited = outcome.is_none().then_some(operation);
            outcome.map_or(Poll::Pending, Poll::Ready)
        })
    })
}

/// The wires of whichever collective has the turn.
pub(crate) struct SuspendingWires;

impl Wires for SuspendingWires {
    type Departure = OperationId;

    async fn send(&mut self, peer: u32, pieces: &Pieces<'_>) -> Result<Option<OperationId>, Error> {
        match in_turn(|turn| turn.send(peer, pieces)) {
            Ok(departure) => Ok(departure),
            Err(fault) => give_up(fault).await,
        }
    }

    async fn await_departure(&mut self, leaving: Leaving<OperationId>) -> Result<(), Error> {
        let departure = match leaving {
            Leaving::InPacket { peer } => in_turn(|turn| turn.departure_of_direct(peer)),
            Leaving::Until(operation) => Some(operation),
        };
        if let Some(operation) = departure
            && let Outcome::Failed(error) = outcome_of(operation).await
        {
            return Err(error);
        }
        Ok(())
    }

    async fn receive(&mut self, peer: u32) -> Result<Received, Error> {
        let operation = match in_turn(|turn| turn.receive(peer)) {
            Ok(Matched::Now(received)) => return Ok(received),
            Ok(Matched::Later(operation)) => operation,
            Err(fault) => return give_up(fault).await,
        };
        match outcome_of(operation).await {
            Outcome::Message(received) => Ok(received),
            Outcome::Failed(error) => Err(error),
            _ => unreachable!("a receive ends with a message, or fails"),
        }
    }

    #[inline]
    fn send_directly(&mut self, peer: u32, pieces: &Pieces<'_>) -> Directly {
        in_turn(|turn| turn.send_directly(peer, pieces))
    }
}
