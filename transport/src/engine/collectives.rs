//! Collectives that have been started, and advance during any call.
//!
//! Each is a suspended [schedule](crate::schedule). Whenever it needs the port, it leaves a [`Wish`] and
//! yields. The service carries that out, at once or when an operation ends, and resumes it with a [`Reply`].
//!
//! The collectives of one group and channel are numbered as they start, and that number is the tag of their messages. So
//! any number can be under way, beside a blocking one.

use std::any::Any;
use std::cell::Cell;
use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};

use rustc_hash::FxHashMap;
use slab::Slab;

use super::matcher::{Matched, Matcher, Outgoing, Selector, Underway};
use super::operations::{Claimant, Goal, OperationId, Operations, Outcome};
use crate::buffer::Staging;
use crate::protocol::wire::Class;
use crate::protocol::{ChannelIndex, Protocol};
use crate::schedule::{Intent, Leaving, Pieces, Received, Wires};
use crate::{Error, Event, Payload, Values};
use fabric_contract::Fault;

/// The context of blocking collectives. A port makes one at a time, so they have no numbers.
pub(crate) const BLOCKING_CONTEXT: u32 = 0;

enum Wish {
    Send(u32, Payload),
    Receive(u32),
    Await(Underway),
}

enum Reply {
    Sent(Option<Underway>),
    Ended(Outcome),
}

thread_local! {
    /// What a schedule and the service hand each other, within one poll. So neither is ever here between polls.
    static WISH: Cell<Option<Wish>> = const { Cell::new(None) };
    static REPLY: Cell<Option<Reply>> = const { Cell::new(None) };
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The wires of a started collective.
pub(crate) struct SuspendingWires {
    memory: Arc<Mutex<Staging>>,
}

async fn ask(wish: Wish) -> Reply {
    WISH.set(Some(wish));
    poll_fn(|_| REPLY.take().map_or(Poll::Pending, Poll::Ready)).await
}

impl Wires for SuspendingWires {
    type Departure = Underway;

    async fn send(&mut self, peer: u32, pieces: &Pieces<'_>) -> Result<Option<Underway>, Error> {
        let payload = lock(&self.memory).join(pieces)?;
        let Reply::Sent(departure) = ask(Wish::Send(peer, payload)).await else {
            unreachable!("a send does not wait")
        };
        Ok(departure)
    }

    async fn await_departure(&mut self, leaving: Leaving<Underway>) -> Result<(), Error> {
        if let Leaving::Until(departure) = leaving {
            ask(Wish::Await(departure)).await;
        }
        Ok(())
    }

    async fn receive(&mut self, peer: u32) -> Result<Received, Error> {
        match ask(Wish::Receive(peer)).await {
            Reply::Ended(Outcome::Message(received)) => Ok(received),
            Reply::Ended(Outcome::Failed(error)) => Err(error),
            _ => unreachable!("a receive ends with a message, or fails"),
        }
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

struct RunningCollective {
    schedule: Schedule,
    intent: Intent,
    context: u32,
    number: u32,
    recipient: Recipient,
    awaited: Option<OperationId>,
}

#[derive(Default)]
pub(crate) struct StartedCollectives {
    open: Slab<RunningCollective>,
    /// Those that wait for the port's accesses to remote memory to take effect.
    unfenced: Vec<usize>,
    /// The next number, by context.
    numbers: FxHashMap<u32, u32>,
    memory: Arc<Mutex<Staging>>,
    /// The program has called `close`, and wants no result.
    pub(super) is_closing: bool,
}

impl StartedCollectives {
    pub(crate) fn start(
        &mut self,
        operations: &mut Operations,
        context: u32,
        intent: Intent,
        schedule: impl FnOnce(SuspendingWires) -> Schedule,
    ) -> OperationId {
        let operation = operations.start(Goal::Collective(intent));
        self.add(context, intent, Recipient::Operation(operation), schedule);
        operation
    }

    /// Starts one whose result is [`Values`], for an event of `channel`.
    pub(crate) fn collect(
        &mut self,
        channel: ChannelIndex,
        context: u32,
        intent: Intent,
        schedule: impl FnOnce(SuspendingWires) -> Schedule,
    ) {
        self.add(context, intent, Recipient::Channel(channel), schedule);
    }

    pub(crate) fn is_collecting(&self, channel: ChannelIndex) -> bool {
        self.open.iter().any(|(_, started)| started.recipient == Recipient::Channel(channel))
    }

    /// Uses up a number. A call that is refused does too, so that the next is never taken for it by a peer.
    pub(crate) fn next_number(&mut self, context: u32) -> u32 {
        let next = self.numbers.entry(context).or_default();
        std::mem::replace(next, next.wrapping_add(1))
    }

    fn add(
        &mut self,
        context: u32,
        intent: Intent,
        recipient: Recipient,
        schedule: impl FnOnce(SuspendingWires) -> Schedule,
    ) {
        let schedule = schedule(SuspendingWires { memory: self.memory.clone() });
        let number = if context == BLOCKING_CONTEXT { 0 } else { self.next_number(context) };
        let key = self.open.insert(RunningCollective {
            schedule,
            intent,
            context,
            number,
            recipient,
            awaited: None,
        });
        self.unfenced.push(key);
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
            .map(|started| (started.intent, started.awaited))
    }

    pub(super) fn trim(&mut self) {
        lock(&self.memory).trim();
    }

    /// Resumes those that can go on. Returns whether any could.
    pub(super) fn serve(
        &mut self,
        protocol: &mut Protocol,
        matcher: &mut Matcher,
        operations: &mut Operations,
    ) -> Result<bool, Fault> {
        if protocol.accesses() == 0 {
            operations.runnable.extend(self.unfenced.drain(..));
        }
        let has_work = !operations.runnable.is_empty();
        while let Some(key) = operations.runnable.pop_front() {
            if let Some(result) = self.open[key].resume(key, protocol, matcher, operations)? {
                let recipient = self.open.remove(key).recipient;
                self.hand_over(result, recipient, protocol, operations)?;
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
            (Err(error), _) => return Err(protocol.doom(error)),
        }
        Ok(())
    }
}

impl RunningCollective {
    /// Runs the schedule until it must wait. Returns its result, if it has come to its end.
    fn resume(
        &mut self,
        key: usize,
        protocol: &mut Protocol,
        matcher: &mut Matcher,
        operations: &mut Operations,
    ) -> Result<Option<CollectiveResult>, Fault> {
        let item_type = matcher.types.id_of(self.intent.item_type);
        let mut reply = self.awaited.take().map(|id| Reply::Ended(operations.take(id)));
        loop {
            REPLY.set(reply);
            // The program's reduction runs in here, and on whichever thread drives the port.
            let poll = || self.schedule.as_mut().poll(&mut Context::from_waker(Waker::noop()));
            match catch_unwind(AssertUnwindSafe(poll)) {
                Ok(Poll::Pending) => {}
                Ok(Poll::Ready(result)) => return Ok(Some(result)),
                Err(_) => {
                    return Ok(Some(Err(Error::Aborted(format!("{} has panicked", self.intent)))));
                }
            }
            let with = |peer| Selector {
                peer,
                class: Class::Collective,
                context: self.context,
                tag: self.number,
            };
            let wish = WISH.take().expect("a schedule yields only with a wish");
            let awaited = match wish {
                Wish::Send(peer, payload) => {
                    let sent = matcher.send(
                        protocol,
                        operations,
                        with(peer),
                        item_type,
                        Outgoing::Owned(payload),
                    )?;
                    reply = Some(Reply::Sent(matcher.follow(protocol, operations, sent)));
                    continue;
                }
                Wish::Receive(peer) => {
                    match matcher.receive(protocol, operations, with(peer), item_type)? {
                        Matched::Now(received) => {
                            reply = Some(Reply::Ended(Outcome::Message(received)));
                            continue;
                        }
                        Matched::Later(operation) => operation,
                    }
                }
                Wish::Await(Underway::Until(operation)) => operation,
                Wish::Await(Underway::InPackets(sent)) => {
                    let Some(operation) = matcher.departure(protocol, operations, sent) else {
                        reply = Some(Reply::Ended(Outcome::Nothing));
                        continue;
                    };
                    operation
                }
            };
            self.awaited = Some(awaited);
            operations.hand_to(awaited, Claimant::Collective(key));
            return Ok(None);
        }
    }
}
