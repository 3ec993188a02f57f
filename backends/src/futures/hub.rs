//! What the tasks of a port share, and the lock around it.

use std::cell::Cell;
use std::collections::{BTreeMap, VecDeque};
use std::ops::{Deref, DerefMut};
use std::panic::Location;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::task::Waker;
use std::time::{Duration, Instant};

use fabric_transport::{Address, Error, Event, Failure, Info, Payload, RequestId, Transport};
use rustc_hash::FxHashMap;

use crate::AnyPort;

/// While so many events wait for a task, messages stay in the port, where their senders' windows bound them.
const MOST_INCOMING: usize = 256;
/// One pump takes so many events at most, so that their tasks get to run.
const EVENTS_A_PUMP: usize = 32;

/// After every other port has begun to close, their last messages have this long to arrive.
const LAST_ARRIVALS: Duration = Duration::from_secs(1);

const LENT: &str =
    "a client is called from within its own `start`, or from a mailbox's handler that it runs";

thread_local! {
    /// The hub whose port this thread has lent to the program.
    static LENDER: Cell<*const Hub> = const { Cell::new(std::ptr::null()) };
}

pub(super) enum CallState {
    Open(Waker),
    Ended(Result<Payload, Failure>),
    /// Its future is gone, so nobody wants its response.
    Dropped,
}

/// Requests and deliveries have different limits, so each kind waits for room in a line of its own.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum SendKind {
    Request,
    Delivery,
}

/// A place in a line. Only the first of a line is woken, and it wakes the next when it leaves.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Ticket {
    pub(super) to: Address,
    pub(super) kind: SendKind,
    pub(super) number: u64,
}

pub(super) struct State {
    port: Option<AnyPort>,
    /// The program's call of `drive`.
    driven_at: &'static Location<'static>,
    /// It is set once the port has failed, or is no longer driven.
    failure: Option<Error>,
    pub(super) calls: FxHashMap<RequestId, CallState>,
    pub(super) lines: BTreeMap<Ticket, Waker>,
    pub(super) tickets: u64,
    /// Events for the program, each with the number of its phase.
    pub(super) incoming: VecDeque<(u64, Event)>,
    /// The number of the latest phase, and whether it has ended.
    pub(super) phase: u64,
    pub(super) has_phase_ended: bool,
    /// Whether a client has called `finish` in this phase.
    pub(super) has_finished: bool,
    /// The lost port that has kept that call from its end.
    pub(super) unfinished: Option<Address>,
    /// The ends of what the program began before `drive`. They go back to the port with it.
    pub(super) foreign: Vec<Event>,
    /// When every other port was first seen to be closing.
    alone_since: Option<Instant>,
    /// Whether no other port will send anything more.
    pub(super) is_forsaken: bool,
    /// The tasks that wait for an event, and those that wait for the end of the phase.
    pub(super) listeners: Vec<Waker>,
    pub(super) finishers: Vec<Waker>,
    /// These are woken once the lock is free, since a waker may run its task at once.
    due: Vec<Waker>,
}

impl State {
    pub(super) fn port(&mut self) -> Result<&mut AnyPort, Error> {
        match (&self.failure, &mut self.port) {
            (None, Some(port)) => Ok(port),
            (failure, _) => Err(failure.clone().expect("the port is taken only after `fail`")),
        }
    }

    /// Whether the phase with this number has ended.
    pub(super) fn has_ended(&self, phase: u64) -> bool {
        phase < self.phase || self.has_phase_ended
    }

    /// Takes the events that have come, waiting for the first. Returns whether there were any.
    pub(super) fn pump(&mut self, mut timeout: Option<Duration>) -> Result<bool, Error> {
        for taken in 0..EVENTS_A_PUMP {
            let has_room = self.incoming.len() < MOST_INCOMING;
            let driven_at = self.driven_at;
            let polled = self.port()?.0.poll_for_tasks(driven_at, timeout, has_room);
            if let Some(port) = &mut self.port {
                port.0.take_due_tasks(&mut self.due);
            }
            match polled.inspect_err(|error| self.fail(error.clone()))? {
                Some(event) => self.route(event),
                None => return self.check_not_forsaken().map(|()| taken > 0),
            }
            // Looking for more would only delay a lone call, or a lone request.
            if self.calls.len() + self.incoming.len() <= 1 {
                break;
            }
            timeout = Some(Duration::ZERO);
        }
        Ok(true)
    }

    /// Wakes the tasks that wait for messages, if every port that could send one has returned.
    fn check_not_forsaken(&mut self) -> Result<(), Error> {
        if self.listeners.is_empty() || self.has_finished || !self.port()?.0.is_left_alone() {
            return Ok(());
        }
        if self.alone_since.get_or_insert_with(Instant::now).elapsed() < LAST_ARRIVALS {
            return Ok(());
        }
        self.is_forsaken = true;
        self.due.append(&mut self.listeners);
        Ok(())
    }

    fn route(&mut self, event: Event) {
        match event {
            Event::Response { id, .. } if !self.calls.contains_key(&id) => self.foreign.push(event),
            Event::Response { id, result, .. } => {
                match self.calls.insert(id, CallState::Ended(result)) {
                    Some(CallState::Open(waker)) => self.due.push(waker),
                    _ => _ = self.calls.remove(&id),
                }
            }
            Event::Room { to, .. } => {
                self.wake_first(to, SendKind::Request);
                self.wake_first(to, SendKind::Delivery);
                let is_same =
                    |kept: &Event| matches!(kept, Event::Room { to: other, .. } if *other == to);
                if self.lines.is_empty() && !self.foreign.iter().any(is_same) {
                    self.foreign.push(event);
                }
            }
            Event::Finished => {
                if !self.has_finished {
                    self.foreign.push(event);
                }
                self.has_phase_ended = true;
                self.due.append(&mut self.listeners);
                self.due.append(&mut self.finishers);
            }
            Event::Unfinished { lost, .. } if self.has_finished => {
                self.has_finished = false;
                self.unfinished = Some(lost);
                self.due.append(&mut self.finishers);
            }
            event => {
                self.incoming.push_back((self.phase, event));
                self.due.append(&mut self.listeners);
            }
        }
    }

    pub(super) fn wake_first(&mut self, to: Address, kind: SendKind) {
        let line = Ticket { to, kind, number: 0 }..Ticket { to, kind, number: u64::MAX };
        self.due.extend(self.lines.range(line).next().map(|(_, waker)| waker.clone()));
    }

    /// Forgets to wake this task. Returns whether it was due.
    pub(super) fn take_due(&mut self, task: &Waker) -> bool {
        self.due.extract_if(.., |waker| waker.will_wake(task)).count() > 0
    }

    pub(super) fn is_any_due(&self) -> bool {
        !self.due.is_empty()
    }

    /// Makes every future end with `error`.
    fn fail(&mut self, error: Error) {
        let failure = self.failure.get_or_insert(error);
        if let Some(port) = &mut self.port {
            port.0.serve_tasks(Err(failure));
            port.0.take_due_tasks(&mut self.due);
        }
        for call in self.calls.values() {
            if let CallState::Open(waker) = call {
                self.due.push(waker.clone());
            }
        }
        self.due.extend(std::mem::take(&mut self.lines).into_values());
        self.due.append(&mut self.listeners);
        self.due.append(&mut self.finishers);
    }

    /// Gives the port back, with the events that no task has taken. Calls that are still open are cancelled.
    pub(super) fn take_port(&mut self) -> Option<AnyPort> {
        self.fail(Error::Usage(
            "the future of `drive` has ended, so its clients have no port".into(),
        ));
        let mut port = self.port.take()?;
        // A port that has failed says so again at its next call.
        self.calls.keys().for_each(|&id| _ = port.cancel(id));
        let untaken = self.incoming.drain(..).map(|(_, event)| event).chain(self.foreign.drain(..));
        untaken.rev().for_each(|event| port.0.put_back(event));

        Some(port)
    }
}

pub(super) struct Hub {
    state: Mutex<State>,
    pub(super) info: Info,
    /// The threads that wait for the lock. Whoever polls the port gives way to them.
    contenders: AtomicUsize,
    port_waker: fabric_transport::Waker,
}

impl Hub {
    pub(super) fn new(mut port: AnyPort, driven_at: &'static Location<'static>) -> Self {
        port.0.serve_tasks(Ok(()));
        Self {
            info: port.info().clone(),
            contenders: AtomicUsize::new(0),
            port_waker: port.waker(),
            state: Mutex::new(State {
                port: Some(port),
                driven_at,
                failure: None,
                calls: FxHashMap::default(),
                lines: BTreeMap::new(),
                tickets: 0,
                incoming: VecDeque::new(),
                phase: 0,
                has_phase_ended: false,
                has_finished: false,
                unfinished: None,
                foreign: Vec::new(),
                alone_since: None,
                is_forsaken: false,
                listeners: Vec::new(),
                finishers: Vec::new(),
                due: Vec::new(),
            }),
        }
    }

    /// Takes the lock, and ends any poll that holds it.
    pub(super) fn lock(&self) -> Locked<'_> {
        Locked(Some(self.state.try_lock().unwrap_or_else(|_| {
            assert!(!self.is_lent_here(), "{LENT}");
            self.contenders.fetch_add(1, Ordering::SeqCst);
            self.port_waker.wake();
            let state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
            self.contenders.fetch_sub(1, Ordering::SeqCst);
            state
        })))
    }

    /// The same for a call that can refuse to wait for its own thread.
    pub(super) fn lock_unless_lent(&self) -> Result<Locked<'_>, Error> {
        if self.is_lent_here() { Err(Error::Usage(LENT.into())) } else { Ok(self.lock()) }
    }

    fn is_lent_here(&self) -> bool {
        LENDER.get() == std::ptr::from_ref(self)
    }

    /// Runs the program's `work` on the port, under the lock.
    pub(super) fn lend<T>(
        &self,
        work: impl FnOnce(&mut AnyPort) -> Result<T, Error>,
    ) -> Result<T, Error> {
        struct Restore(*const Hub);
        impl Drop for Restore {
            fn drop(&mut self) {
                LENDER.set(self.0);
            }
        }
        let mut state = self.lock_unless_lent()?;
        let _restore = Restore(LENDER.replace(self));
        work(state.port()?)
    }

    /// Takes the lock in order to poll, unless another thread has it or wants it.
    pub(super) fn lock_if_unwanted(&self) -> Option<Locked<'_>> {
        self.state.clear_poison();
        let state = self.state.try_lock().ok()?;
        // One that comes after this check wakes the port, and so ends the poll.
        (self.contenders.load(Ordering::SeqCst) == 0).then(|| Locked(Some(state)))
    }
}

/// It wakes the tasks that are due when it is dropped.
pub(super) struct Locked<'a>(Option<MutexGuard<'a, State>>);

impl Deref for Locked<'_> {
    type Target = State;

    fn deref(&self) -> &State {
        self.0.as_ref().expect("the guard stays until the drop")
    }
}

impl DerefMut for Locked<'_> {
    fn deref_mut(&mut self) -> &mut State {
        self.0.as_mut().expect("the guard stays until the drop")
    }
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        if self.is_any_due() {
            let due = self.due.split_off(0);
            self.0 = None;
            due.into_iter().for_each(Waker::wake);
        }
    }
}
