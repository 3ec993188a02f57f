//! Operations that are under way, and who learns of their ends.
//!
//! Every service keeps its operations in this one table. So one loop can wait for any of them, and one type,
//! [`Pending`](crate::Pending), stands for all. An operation runs to its end whatever becomes of its claimant.

use std::any::Any;
use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task;

use crossbeam::queue::SegQueue;
use slab::Slab;

use super::matcher::{Preview, Selector};
use super::remote::Errand;
use super::site::{Site, Subject};
use crate::buffer::Vector;
use crate::link::AreaId;
use crate::schedule::{Intent, Received};
use crate::waker::{NUDGED, Notifier, WOKEN};
use crate::{Address, Buffer, Error, Failure, Payload};

pub(crate) type OperationId = usize;

/// What an operation is to bring about.
#[derive(Clone, Copy)]
pub(crate) enum Goal {
    Send(Selector),
    Receive(Selector),
    Collective(Intent),
    Remote {
        peer: u32,
        errand: Errand,
    },
    /// The answer to the typed call with this name.
    Call {
        peer: u32,
        name: &'static str,
    },
    /// Every access to remote memory has taken effect.
    Flush,
    /// A mailbox has something to do.
    Mailbox,
    /// The survivors have agreed.
    Agreement,
}

/// What an operation gives the program.
pub(crate) enum Outcome {
    Nothing,
    Message(Received),
    /// The vector of a started receive, or else the message that it has refused.
    Filled(Result<Vector, Preview>),
    /// The result of a collective, an [`Answered`] or a [`Verdict`].
    Value(Box<dyn Any + Send>),
    /// What a get has filled.
    Buffer(Buffer),
    /// What an atomic access has found.
    Word(u64),
    Leased {
        claim: Claim,
        peer: u32,
        area: AreaId,
        len: usize,
    },
    /// Unless it is an [`Error::Usage`], it fails the port when the program learns of it.
    Failed(Error),
}

/// How a started call has ended.
#[cfg_attr(not(feature = "serde"), expect(dead_code))]
pub(crate) struct Answered {
    pub(crate) name: &'static str,
    pub(crate) from: Address,
    pub(crate) result: Result<Payload, Failure>,
}

/// What the survivors have agreed on.
pub(crate) struct Verdict {
    pub(crate) is_unanimous: bool,
    pub(crate) lost_ranks: Vec<u32>,
    /// The port that has this verdict, and the size of its job.
    pub(crate) me: Address,
    pub(crate) ranks: u32,
    pub(crate) ports: u32,
}

/// Who learns that an operation has ended.
pub(crate) enum Claimant {
    Nobody,
    /// The program, which asks. If it has asked in vain, the port then gets these signals.
    Program {
        signals: u8,
        asked_at_poll: Option<u32>,
    },
    Task(Arc<Awaiter>),
    /// The started collective with this key.
    Collective(usize),
}

struct Operation {
    goal: Goal,
    claimant: Claimant,
    outcome: Option<Outcome>,
}

pub(crate) struct Operations {
    table: Slab<Operation>,
    notifier: Arc<Notifier>,
    /// How many have ended, since the port opened.
    pub(crate) ended: u64,
    /// The started collectives that can go on.
    pub(super) runnable: VecDeque<usize>,
    /// Whoever drives the port wakes these, once it holds no lock.
    pub(crate) due_tasks: Vec<task::Waker>,
}

impl Operations {
    pub(super) fn new(notifier: Arc<Notifier>) -> Self {
        Self {
            table: Slab::new(),
            notifier,
            ended: 0,
            runnable: VecDeque::new(),
            due_tasks: Vec::new(),
        }
    }

    /// Notes an operation that the program has claimed.
    #[inline]
    pub(crate) fn start(&mut self, goal: Goal) -> OperationId {
        let claimant = Claimant::Program { signals: 0, asked_at_poll: None };
        self.table.insert(Operation { goal, claimant, outcome: None })
    }

    pub(crate) fn goal(&self, id: OperationId) -> Goal {
        self.table[id].goal
    }

    #[inline]
    pub(crate) fn has_ended(&self, id: OperationId) -> bool {
        self.table[id].outcome.is_some()
    }

    /// Forgets an operation that has ended.
    #[inline]
    pub(crate) fn take(&mut self, id: OperationId) -> Outcome {
        self.table.remove(id).outcome.expect("the operation has ended")
    }

    pub(crate) fn take_if_ended(&mut self, id: OperationId) -> Option<Outcome> {
        self.has_ended(id).then(|| self.take(id))
    }

    #[inline]
    pub(crate) fn end(&mut self, id: OperationId, outcome: Outcome) {
        self.ended += 1;
        self.table[id].outcome = Some(outcome);
        self.tell_claimant(id);
    }

    /// Gives the operation to another claimant, who learns at once if it has ended.
    pub(crate) fn hand_to(&mut self, id: OperationId, claimant: Claimant) {
        self.table[id].claimant = claimant;
        if self.has_ended(id) {
            self.tell_claimant(id);
        }
    }

    /// The count of polls at which the program last asked in vain.
    pub(super) fn asked_at_poll(&self, id: OperationId) -> Option<u32> {
        match self.table[id].claimant {
            Claimant::Program { asked_at_poll, .. } => asked_at_poll,
            _ => None,
        }
    }

    #[inline]
    fn tell_claimant(&mut self, id: OperationId) {
        match &self.table[id].claimant {
            Claimant::Nobody => _ = self.table.remove(id),
            Claimant::Program { signals: 0, .. } => {}
            Claimant::Program { signals, .. } => self.notifier.signal(*signals),
            Claimant::Collective(key) => self.runnable.push_back(*key),
            Claimant::Task(awaiter) => {
                let awaiter = awaiter.clone();
                let outcome = self.take(id);
                self.due_tasks.push(awaiter.fill(outcome));
                self.notifier.signal(WOKEN);
            }
        }
    }

    /// Where some task awaits an operation, if any does.
    pub(super) fn awaited_by_task(&self) -> Option<Site<'static>> {
        self.table.iter().find_map(|(id, operation)| match &operation.claimant {
            Claimant::Task(awaiter) => Some(awaiter.site.about(Subject::Operation(id))),
            _ => None,
        })
    }

    /// Ends every task's wait with `error`. Their operations go on.
    pub(crate) fn turn_tasks_away(&mut self, error: &Error) {
        for (_, operation) in &mut self.table {
            if let Claimant::Task(awaiter) = &operation.claimant {
                self.due_tasks.push(awaiter.fill(Outcome::Failed(error.clone())));
                operation.claimant = Claimant::Nobody;
            }
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Where the outcome of an operation is left for the task that awaits it.
pub(crate) struct Awaiter {
    slot: Mutex<(Option<Outcome>, task::Waker)>,
    /// The program's `await`.
    site: Site<'static>,
}

impl Awaiter {
    /// Returns the task to wake.
    pub(super) fn fill(&self, outcome: Outcome) -> task::Waker {
        let mut slot = lock(&self.slot);
        slot.0 = Some(outcome);
        slot.1.clone()
    }

    pub(crate) fn poll(&self, task: &task::Waker) -> task::Poll<Outcome> {
        let mut slot = lock(&self.slot);
        slot.1.clone_from(task);
        slot.0.take().map_or(task::Poll::Pending, task::Poll::Ready)
    }
}

/// Something that a port keeps for the program, by its key.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Claimed {
    Operation(OperationId),
    Lease(usize),
    Publication(usize),
    /// A mailbox, and the ranks that were lost before it was opened.
    Mailbox {
        slot: usize,
        losses: usize,
    },
}

/// An operation, and the task that awaits it.
type TaskClaim = (OperationId, Arc<Awaiter>);

/// The part of an engine that the program's values reach from any thread. It also tells one port from another.
pub(crate) struct Home {
    pub(crate) notifier: Arc<Notifier>,
    /// Each `Waker` holds a clone.
    pub(crate) waker_token: Arc<()>,
    pub(super) dropped: SegQueue<Claimed>,
    /// The tasks that have begun to await an operation. It is `None` unless the port is being driven.
    awaiting: Mutex<Option<Vec<TaskClaim>>>,
}

impl Home {
    pub(super) fn new(notifier: Arc<Notifier>) -> Arc<Self> {
        Arc::new(Self {
            notifier,
            waker_token: Arc::default(),
            dropped: SegQueue::new(),
            awaiting: Mutex::new(None),
        })
    }

    /// Hands operations to the tasks that have begun to await them. From now on tasks may do so, or not, as `is_driven`
    /// says, if it does.
    pub(crate) fn admit_tasks(&self, operations: &mut Operations, is_driven: Option<bool>) {
        let mut awaiting = lock(&self.awaiting);
        let stays_driven = is_driven.unwrap_or(awaiting.is_some());
        let tasks = std::mem::replace(&mut *awaiting, stays_driven.then(Vec::new));
        drop(awaiting);
        for (id, awaiter) in tasks.into_iter().flatten() {
            operations.hand_to(id, Claimant::Task(awaiter));
        }
    }
}

/// The program's hold on something [`Claimed`]. Dropping it, on any thread, tells the port.
pub(crate) struct Claim {
    pub(crate) home: Arc<Home>,
    /// It is `None` once the port needs no telling.
    pub(crate) claimed: Option<Claimed>,
}

impl Claim {
    pub(crate) fn new(home: &Arc<Home>, claimed: Claimed) -> Self {
        Self { home: home.clone(), claimed: Some(claimed) }
    }

    pub(crate) fn operation(&self) -> OperationId {
        let Some(Claimed::Operation(id)) = self.claimed else {
            unreachable!("an operation is claimed")
        };
        id
    }

    /// Gives the operation to a task, unless nothing drives the port.
    pub(crate) fn into_awaiter(
        mut self,
        task: &task::Waker,
        site: Site<'static>,
    ) -> Option<Arc<Awaiter>> {
        let awaiter = Arc::new(Awaiter { slot: Mutex::new((None, task.clone())), site });
        lock(&self.home.awaiting).as_mut()?.push((self.operation(), awaiter.clone()));
        self.claimed = None;
        self.home.notifier.signal(NUDGED);
        Some(awaiter)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if let Some(claimed) = self.claimed {
            self.home.dropped.push(claimed);
            self.home.notifier.signal(NUDGED);
        }
    }
}

impl std::fmt::Debug for Claim {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.claimed.fmt(f)
    }
}
