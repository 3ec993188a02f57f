//! Collectives that have been started, and advance during any call.
//!
//! Each is a suspended [schedule](crate::schedule), which the service resumes whenever the operation that it waits for has
//! ended. Its [wires](super::suspending) reach the port while it runs.
//!
//! The collectives of one group and channel are numbered as they start, and that number is the tag of their messages. So
//! any number can be under way, beside a blocking one.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use rustc_hash::FxHashMap;
use slab::Slab;

use super::matcher::{Matcher, Selector};
use super::operations::{Claimant, Goal, OperationId, Operations, Outcome};
use super::suspending::{Conversation, Turn};
use crate::protocol::wire::Class;
use crate::protocol::{AnyInjector, ChannelIndex, Protocol};
use crate::schedule::Intent;
use crate::{Error, Event, Values};
use fabric_contract::Fault;

/// What tells the messages of one collective from all others.
#[derive(Clone, Copy)]
pub(crate) struct Topic {
    pub(super) context: u32,
    pub(super) tag: u32,
}

impl Topic {
    /// A port makes one blocking collective at a time, so they can all share a topic. Members that are in different groups
    /// then still meet, and find that out.
    pub(super) const BLOCKING: Self = Self { context: 0, tag: 0 };

    #[inline(always)]
    pub(crate) fn with(self, peer: u32) -> Selector {
        Selector { peer, class: Class::Collective, context: self.context, tag: self.tag }
    }
}

type CollectiveResult = Result<Box<dyn Any + Send>, Error>;

/// A schedule that owns its data.
pub(crate) type Schedule = Pin<Box<dyn Future<Output = CollectiveResult> + Send>>;

/// Where the result of a collective goes.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Recipient {
    Operation(OperationId),
    /// It is that of `collect`, and becomes an event of this channel.
    Channel(ChannelIndex),
}

impl Recipient {
    fn tell_of_loss(self, protocol: &mut Protocol, operations: &mut Operations, lost: u32) {
        match self {
            Self::Operation(id) => operations.end(id, Outcome::Failed(protocol.loss_of(lost))),
            Self::Channel(channel) => {
                protocol.queue_event(channel, Event::Uncollected { lost: protocol.address(lost) })
            }
        }
    }
}

struct RunningCollective {
    schedule: Schedule,
    intent: Intent,
    conversation: Conversation,
    recipient: Recipient,
}

#[derive(Default)]
pub(crate) struct StartedCollectives {
    open: Slab<RunningCollective>,
    /// Those that wait for the port's accesses to remote memory to take effect.
    unfenced: Vec<usize>,
    /// The next number, by context.
    numbers: FxHashMap<u32, u32>,

    /// The program has called `close`, and wants no result.
    pub(super) is_closing: bool,
}

impl StartedCollectives {
    pub(crate) fn start(
        &mut self,
        operations: &mut Operations,
        topic: Topic,
        intent: Intent,
        schedule: Schedule,
    ) -> OperationId {
        let operation = operations.start(Goal::Collective(intent));
        self.add(topic, intent, Recipient::Operation(operation), schedule);
        operation
    }

    /// Starts one whose result is [`Values`], for an event of `channel`.
    pub(crate) fn collect(
        &mut self,
        channel: ChannelIndex,
        topic: Topic,
        intent: Intent,
        schedule: Schedule,
    ) {
        self.add(topic, intent, Recipient::Channel(channel), schedule);
    }

    pub(crate) fn is_collecting(&self, channel: ChannelIndex) -> bool {
        self.open.iter().any(|(_, started)| started.recipient == Recipient::Channel(channel))
    }

    /// Uses up a number. A call that is refused does too, so that the next is never taken for it by a peer.
    pub(super) fn next_number(&mut self, context: u32) -> u32 {
        let next = self.numbers.entry(context).or_default();
        std::mem::replace(next, next.wrapping_add(1))
    }

    fn add(&mut self, topic: Topic, intent: Intent, recipient: Recipient, schedule: Schedule) {
        let conversation = Conversation::new(topic);
        let key = self.open.insert(RunningCollective { schedule, intent, conversation, recipient });
        self.unfenced.push(key);
    }

    /// Fails those that are left after a revocation, and numbers the next from 0, as every survivor does.
    pub(super) fn restart(&mut self, protocol: &mut Protocol, operations: &mut Operations) {
        let lost = protocol.losses().after(0).expect("a revocation follows a loss");
        for started in self.open.drain() {
            started
                .conversation
                .awaited
                .inspect(|&awaited| operations.hand_to(awaited, Claimant::Nobody));
            started.recipient.tell_of_loss(protocol, operations, lost);
        }
        operations.runnable.clear();
        self.unfenced.clear();
        self.numbers.clear();
    }

    /// Whether [`serve`](Self::serve) may resume any.
    #[inline]
    pub(super) fn can_go_on(&self, operations: &Operations) -> bool {
        !self.unfenced.is_empty() || !operations.runnable.is_empty()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    /// A `collect` that is open, or else any started collective, and the operation that it waits for.
    pub(super) fn awaited(
        &self,
        operation: Option<OperationId>,
    ) -> Option<(Intent, Option<OperationId>)> {
        let is_it = |started: &&RunningCollective| {
            operation.is_none_or(|id| started.recipient == Recipient::Operation(id))
        };
        self.open
            .iter()
            .map(|(_, started)| started)
            .find(is_it)
            .map(|started| (started.intent, started.conversation.awaited))
    }

    /// Resumes those that can go on. Returns whether any could.
    pub(super) fn serve(
        &mut self,
        protocol: &mut Protocol,
        matcher: &mut Matcher,
        operations: &mut Operations,
        fabric: &mut dyn AnyInjector,
    ) -> Result<bool, Fault> {
        if protocol.accesses() == 0 {
            operations.runnable.extend(self.unfenced.drain(..));
        }
        let has_work = !operations.runnable.is_empty();
        while let Some(key) = operations.runnable.pop_front() {
            let RunningCollective { schedule, intent, conversation, .. } = &mut self.open[key];
            let item_type = matcher.types.id_of(intent.item_type);
            let mut turn = Turn { item_type, protocol, matcher, operations, fabric, conversation };
            match resume(schedule, intent, &mut turn) {
                Poll::Pending => {
                    operations.hand_to(conversation.suspension()?, Claimant::Collective(key))
                }
                Poll::Ready(result) => {
                    let recipient = self.open.remove(key).recipient;
                    self.hand_over(result, recipient, protocol, operations)?;
                }
            }
        }
        Ok(has_work)
    }

    fn hand_over(
        &self,
        result: CollectiveResult,
        recipient: Recipient,
        protocol: &mut Protocol,
        operations: &mut Operations,
    ) -> Result<(), Fault> {
        match (result, recipient) {
            (Ok(value), Recipient::Operation(id)) => operations.end(id, Outcome::Value(value)),
            (Ok(value), Recipient::Channel(channel)) => {
                let values = value.downcast::<Values>().expect("`collect` ends with its values");
                protocol.queue_event(channel, Event::Collected(*values));
            }
            (Err(refusal @ Error::Usage(_)), Recipient::Operation(id)) => {
                operations.end(id, Outcome::Failed(refusal))
            }
            // Members that still wait for this one learn that it has closed.
            (Err(_), _) if self.is_closing => {}
            (Err(error), _) => match protocol.outlived_in(&error) {
                Some(lost) => recipient.tell_of_loss(protocol, operations, lost),
                None => return Err(protocol.doom(error)),
            },
        }
        Ok(())
    }
}

/// Runs the schedule until it must wait, or has come to its end.
fn resume(schedule: &mut Schedule, intent: &Intent, turn: &mut Turn<'_>) -> Poll<CollectiveResult> {
    // The program's reduction runs in here, and on whichever thread drives the port.
    let poll = || schedule.as_mut().poll(&mut Context::from_waker(Waker::noop()));
    catch_unwind(AssertUnwindSafe(|| turn.lend(poll)))
        .unwrap_or_else(|_| Poll::Ready(Err(Error::Aborted(format!("{intent} has panicked")))))
}
