//! Where the program waits, for the report of a stall or a deadlock.

use std::panic::Location;

use super::matcher::Selector;
use super::operations::{Goal, OperationId};
use super::services::Services;
use crate::protocol::wire::{Activity, Class};
use crate::protocol::{Caller, Program, Protocol, Waiting};
use crate::schedule::Intent;
use crate::{Address, Error};

/// What a call waits for.
#[derive(Clone, Copy)]
pub(crate) enum Subject<'a> {
    /// Events, or whatever the name of the call tells.
    Plain,
    /// Room at this peer, or its answer.
    Peer(u32),
    /// A message for a blocking receive, which may be part of a collective.
    Message(Selector, Option<&'a Intent>),
    Operation(OperationId),
    /// A buffer, which another thread may give back.
    Buffer,
}

/// A call of the program's that waits.
#[derive(Clone, Copy)]
pub(crate) struct Site<'a> {
    name: &'static str,
    location: Option<&'static Location<'static>>,
    pub(crate) subject: Subject<'a>,
}

impl<'a> Site<'a> {
    /// The program's own call, if every function up to that tracks its caller.
    #[track_caller]
    #[inline]
    pub(crate) fn here(name: &'static str) -> Self {
        Self::at(name, Location::caller())
    }

    /// A wait that every peer serves in any call, and which therefore cannot deadlock.
    pub(crate) const fn served(name: &'static str) -> Self {
        Self { name, location: None, subject: Subject::Plain }
    }

    #[inline]
    pub(crate) fn about(self, subject: Subject<'a>) -> Self {
        Self { subject, ..self }
    }

    /// A call of the program's that is under way elsewhere.
    pub(crate) fn at(name: &'static str, location: &'static Location<'static>) -> Self {
        Self { name, location: Some(location), subject: Subject::Plain }
    }

    /// Adds the call of the port at `me`, with its line, to a mistake that fails the job.
    #[cold]
    pub(crate) fn blame(&self, me: Address, error: Error) -> Error {
        let Error::Aborted(cause) = error else { return error };
        let call = match self.subject {
            Subject::Message(_, Some(intent)) => intent.name(),
            _ => self.name,
        };
        Error::Aborted(format!("{cause} ({me} called `{call}` at {})", self.place()))
    }

    /// The file and line in the program.
    fn place(&self) -> String {
        self.location.map_or("a call on the port".into(), |place| {
            format!("{}:{}", place.file(), place.line())
        })
    }
}

/// The program, as a tick finds it in this call. `is_same_call` is `None` if a timeout can end the call.
pub(super) fn program_at(
    site: &Site<'_>,
    is_same_call: Option<bool>,
    protocol: &Protocol,
    services: &Services,
) -> Program {
    // A port that is polled for its tasks waits for what they do.
    let of_task =
        services.operations.awaited_by_task().filter(|_| matches!(site.subject, Subject::Plain));
    let site = of_task.as_ref().unwrap_or(site);
    let name = site.name;
    let address = |peer| protocol.address(peer);
    let of_goal = |goal| match goal {
        Goal::Send(to) | Goal::Receive(to) => Some(to),
        _ => None,
    };
    let within = |operation: Option<OperationId>| {
        operation.and_then(|id| of_goal(services.operations.goal(id)))
    };
    let (call, awaited) = match site.subject {
        Subject::Plain | Subject::Buffer => match services.collectives.awaited(None) {
            Some((intent, operation)) => {
                (format!("`{name}`, with {intent} under way"), within(operation))
            }
            None => (format!("`{name}`"), None),
        },
        Subject::Peer(peer) => (format!("`{name}` to {}", address(peer)), None),
        Subject::Message(from, Some(intent)) => (intent.to_string(), Some(from)),
        Subject::Message(from, None) => {
            (format!("`{name}` from {} with tag {}", address(from.peer), from.tag), Some(from))
        }
        Subject::Operation(id) => match services.operations.goal(id) {
            Goal::Send(to) if to.class == Class::Ordered => (
                format!("`{name}` for its message to {} with tag {}", address(to.peer), to.tag),
                Some(to),
            ),
            Goal::Receive(from) if from.class == Class::Ordered => (
                format!("`{name}` for a message from {} with tag {}", address(from.peer), from.tag),
                Some(from),
            ),
            Goal::Collective(intent) => {
                let operation =
                    services.collectives.awaited(Some(id)).and_then(|awaited| awaited.1);
                (format!("`{name}` for {intent}"), within(operation))
            }
            Goal::Call { peer, name: call } => {
                (format!("the call `{call}` to {}", address(peer)), None)
            }
            Goal::Agreement => ("an agreement, by `shrink` or `agree`".into(), None),
            goal => (format!("`{name}`"), of_goal(goal)),
        },
    };
    let activity = match awaited.map(|selector| selector.class) {
        Some(Class::Collective) => Activity::Collecting,
        Some(Class::Ordered) => Activity::Receiving,
        None => Activity::WaitingInOpenPhase,
    };
    let caller = match is_same_call {
        Some(is_same_call) if !matches!(site.subject, Subject::Buffer) => {
            Caller::Blocked { activity, is_same_call }
        }
        _ => Caller::Polling,
    };
    let place = site.place();
    // Looking through the queues takes time, so it is left to a call that lasts.
    let is_lasting = is_same_call.unwrap_or_else(|| protocol.is_nearly_stalled());
    let mut notes = if is_lasting { services.notes(protocol) } else { Vec::new() };
    if is_lasting {
        notes.extend(match awaited {
            Some(selector) => services.matcher.describe_held_back(protocol, selector),
            None => services.matcher.describe_posted(protocol),
        });
    }
    Program {
        caller,
        has_waker: services.has_waker(),
        waiting: Waiting { call, place, notes },
        awaited_peer: awaited.map(|selector| selector.peer),
    }
}
