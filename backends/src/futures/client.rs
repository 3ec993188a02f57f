//! The handle that tasks share, and its futures.

use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use fabric_transport::{
    Address, Batching, Delivery, Error, Event, Info, Payload, Request, RequestId, Responder,
    SendError, Transport,
};

use super::hub::{CallState, Hub, SendKind, State, Ticket};
use crate::AnyPort;

/// A port for tasks, from [`AnyPort::drive`]. Clones share it, on any thread.
///
/// A send that finds its window full is pending until there is room. Dropping its future takes it back.
#[derive(Clone)]
pub struct Client(Arc<Hub>);

/// A send's place in the line for room, once it has been refused. Dropping it leaves the line.
struct PlaceInLine<'a> {
    hub: &'a Hub,
    to: Address,
    kind: SendKind,
    ticket: Option<Ticket>,
}

impl PlaceInLine<'_> {
    /// Tries to send the message, and keeps it if there is no room.
    fn offer<M, R>(
        &mut self,
        task: &Waker,
        message: &mut Option<M>,
        send: impl FnOnce(&mut State, M) -> Result<R, SendError<M>>,
    ) -> Poll<Result<R, Error>> {
        let mut state = self.hub.lock();
        match send(&mut state, message.take().expect("a future is not polled after its end")) {
            Ok(sent) => Poll::Ready(Ok(sent)),
            Err(SendError::Failed(error)) => Poll::Ready(Err(error)),
            Err(SendError::Full(refused)) => {
                *message = Some(refused);
                state.tickets += 1;
                let ticket = Ticket { to: self.to, kind: self.kind, number: state.tickets };
                state.lines.insert(*self.ticket.get_or_insert(ticket), task.clone());
                Poll::Pending
            }
        }
    }
}

impl Drop for PlaceInLine<'_> {
    fn drop(&mut self) {
        if let Some(ticket) = self.ticket {
            let mut state = self.hub.lock();
            state.lines.remove(&ticket);
            state.wake_first(self.to, self.kind);
        }
    }
}

/// A request that has left. Dropping it before its end cancels it.
struct OpenCall<'a> {
    hub: &'a Hub,
    id: RequestId,
    has_ended: bool,
}

impl OpenCall<'_> {
    fn poll(&mut self, task: &Waker) -> Poll<Result<Payload, Error>> {
        let mut state = self.hub.lock();
        if let Some(CallState::Open(waker)) = state.calls.get_mut(&self.id) {
            waker.clone_from(task);
            state.port()?;
            return Poll::Pending;
        }
        let Some(CallState::Ended(result)) = state.calls.remove(&self.id) else {
            unreachable!("a call keeps its entry until its end")
        };
        self.has_ended = true;
        Poll::Ready(Ok(result?))
    }
}

impl Drop for OpenCall<'_> {
    fn drop(&mut self) {
        if !self.has_ended {
            let mut state = self.hub.lock();
            if let Some(CallState::Open(_)) = state.calls.remove(&self.id) {
                state.calls.insert(self.id, CallState::Dropped);
            }
            // A port that has failed has nothing left to cancel.
            _ = state.port().and_then(|port| port.cancel(self.id));
        }
    }
}

fn enlist(waiting: &mut Vec<Waker>, task: &Waker) {
    if !waiting.iter().any(|waker| waker.will_wake(task)) {
        waiting.push(task.clone());
    }
}

impl Client {
    pub(super) fn new(hub: Arc<Hub>) -> Self {
        Self(hub)
    }

    /// Who this port is.
    pub fn info(&self) -> &Info {
        &self.0.info
    }

    /// Sends a request, and waits for its answer. One that has none is an [`Error::Request`], which harms nothing.
    /// Dropping the future cancels the request.
    pub async fn call(
        &self,
        to: impl Into<Address>,
        request: impl Into<Request>,
    ) -> Result<Payload, Error> {
        let to = to.into();
        let mut request = Some(request.into());
        let mut place =
            Some(PlaceInLine { hub: &self.0, to, kind: SendKind::Request, ticket: None });
        let mut call: Option<OpenCall<'_>> = None;
        poll_fn(|context| {
            let task = context.waker();
            if let Some(call) = &mut call {
                return call.poll(task);
            }
            let sending = place.as_mut().expect("a call that has not left has its place");
            let id = ready!(sending.offer(task, &mut request, |state, request| {
                let id = state.port()?.request(to, request)?;
                state.calls.insert(id, CallState::Open(task.clone()));
                Ok(id)
            }))?;
            call = Some(OpenCall { hub: &self.0, id, has_ended: false });
            place = None;
            Poll::Pending
        })
        .await
    }

    /// Sends a delivery. It ends once the port has accepted that.
    pub async fn deliver(
        &self,
        to: impl Into<Address>,
        delivery: impl Into<Delivery>,
    ) -> Result<(), Error> {
        let to = to.into();
        let mut delivery = Some(delivery.into());
        let mut place = PlaceInLine { hub: &self.0, to, kind: SendKind::Delivery, ticket: None };
        poll_fn(|context| {
            place.offer(context.waker(), &mut delivery, |state, delivery| {
                state.port()?.deliver(to, delivery)
            })
        })
        .await
    }

    /// Answers a request, from any task. This is never refused for lack of room.
    pub fn respond(&self, responder: Responder, payload: impl Into<Payload>) -> Result<(), Error> {
        let payload = payload.into();
        self.0.lock_unless_lent()?.port()?.respond(responder, payload)
    }

    /// The requests, deliveries and acknowledgements of the current phase. Several streams share them out.
    ///
    /// Senders wait while no task takes them, and the phase cannot end. Answers to this port's calls still arrive.
    pub fn incoming(&self) -> Incoming {
        Incoming { hub: self.0.clone(), phase: self.0.lock().phase, has_failed: false }
    }

    /// Declares that this port sends no more in this phase, and waits until the phase has ended everywhere. Dropping
    /// the future does not take that back.
    pub async fn finish(&self) -> Result<(), Error> {
        let phase = {
            let mut state = self.0.lock();
            state.port()?.finish()?;
            state.has_phase_ended = false;
            state.has_finished = true;
            state.unfinished = None;
            state.phase
        };
        poll_fn(|context| {
            let mut state = self.0.lock();
            if state.has_ended(phase) {
                return Poll::Ready(Ok(()));
            }
            let lost = state.unfinished;
            let port = state.port()?;
            if let Some(lost) = lost {
                return Poll::Ready(Err(port.0.loss_of(lost)));
            }
            enlist(&mut state.finishers, context.waker());
            Poll::Pending
        })
        .await
    }

    /// Lends the port for calls that do not wait. Use it to start a collective, an ordered message or an access, and await the
    /// [`Pending`](crate::Pending) that it returns. No task can use the port meanwhile, so a call of this client from `work` is refused.
    ///
    /// ```
    /// use fabric_backends::{Collectives, Error, Options, Sum, run};
    ///
    /// run(&Options::default(), |port| {
    ///     let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    ///     runtime.block_on(port.drive(async |client| {
    ///         let ranks = client.start(|port| port.start_all_reduce(1, Sum))?.await?;
    ///         assert_eq!(ranks, client.info().ranks);
    ///         Ok::<_, Error>(())
    ///     }))
    /// })?;
    /// # Ok::<(), Error>(())
    /// ```
    pub fn start<T>(
        &self,
        work: impl FnOnce(&mut AnyPort) -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.0.lend(work)
    }

    /// Sends an item to a member of a mailbox. It is pending while the mailbox is full, and handles what arrives meanwhile.
    pub async fn send<M: Batching>(
        &self,
        mailbox: &mut M,
        to: usize,
        item: M::Item,
    ) -> Result<(), Error> {
        let Some(item) = mailbox.try_append(to, item) else { return Ok(()) };
        if self.start(|port| mailbox.push(&mut port.0, to, item))? {
            while let Some(change) = self.start(|port| mailbox.approach_room(&mut port.0))? {
                change.await?;
            }
        }
        Ok(())
    }

    /// Handles a mailbox's items until none is left anywhere. All members do this together.
    pub async fn quiesce(&self, mailbox: &mut impl Batching) -> Result<(), Error> {
        while let Some(change) = self.start(|port| mailbox.approach_quiet(&mut port.0))? {
            change.await?;
        }
        Ok(())
    }

    /// Opens the next phase, as [`Transport::begin`] does.
    pub fn begin(&self) -> Result<(), Error> {
        let mut state = self.0.lock_unless_lent()?;
        state.port()?.begin()?;
        state.has_finished = false;
        state.foreign.retain(|event| !matches!(event, Event::Finished));
        state.phase += u64::from(std::mem::take(&mut state.has_phase_ended));
        Ok(())
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Client({})", self.0.info.address)
    }
}

/// A stream of what arrives at a port. It ends with its phase, or after an error.
pub struct Incoming {
    hub: Arc<Hub>,
    phase: u64,
    has_failed: bool,
}

impl Incoming {
    /// The next event, or `None` once the phase has ended. Dropping the future loses no event.
    pub async fn receive(&mut self) -> Result<Option<Event>, Error> {
        poll_fn(|context| self.poll_receive(context.waker())).await
    }

    fn poll_receive(&self, task: &Waker) -> Poll<Result<Option<Event>, Error>> {
        let mut state = self.hub.lock();
        if state.incoming.front().is_some_and(|(phase, _)| *phase <= self.phase) {
            return Poll::Ready(Ok(state.incoming.pop_front().map(|(_, event)| event)));
        }
        if state.has_ended(self.phase) {
            return Poll::Ready(Ok(None));
        }
        state.port()?;
        if state.is_forsaken && !state.has_finished {
            let cause =
                "a task waits for messages, but every other rank has returned without `finish`";
            return Poll::Ready(Err(Error::Deadlock(cause.into())));
        }
        enlist(&mut state.listeners, task);
        Poll::Pending
    }
}

impl futures_core::Stream for Incoming {
    type Item = Result<Event, Error>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if self.has_failed {
            return Poll::Ready(None);
        }
        let received = ready!(self.poll_receive(context.waker()));
        self.has_failed = received.is_err();
        Poll::Ready(received.transpose())
    }
}
