//! Operations that have been started.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use super::{Port, Transport};
use crate::engine::operations::{Awaiter, Claim, Claimant, Claimed, OperationId, Outcome};
use crate::engine::{Site, Subject, Wait};
use crate::waker::READY;
use crate::{Error, Event};

/// Makes the result of an operation from its outcome, and from what its call has set aside.
type Finish<T> = fn(Outcome, Option<T>) -> Result<T, Error>;

enum PendingState<T> {
    Ready(Result<T, Error>),
    UnderWay { claim: Claim, finish: Finish<T>, kept: Option<T> },
}

/// An operation that has been started: a send, a receive, a collective, or an access to remote memory.
///
/// It moves on in any call that polls or waits, and owns its buffers. If this is dropped or forgotten, the operation
/// still takes effect, and its result is thrown away. While its port is being driven, it can be awaited.
///
/// ```
/// use fabric_transport::{Collectives, Error, Sum, Transport};
///
/// /// Sums over the job while it doubles its own values.
/// fn overlap(port: &mut impl Transport, values: &mut [f64]) -> Result<f64, Error> {
///     let sum = port.start_all_reduce(values.iter().sum::<f64>(), Sum)?;
///     values.iter_mut().for_each(|value| *value *= 2.0);
///     sum.wait(port)
/// }
/// ```
#[must_use = "the result comes from `wait`"]
pub struct Pending<T>(PendingState<T>);

impl<T> Pending<T> {
    #[inline]
    pub(crate) fn ready(result: Result<T, Error>) -> Self {
        Self(PendingState::Ready(result))
    }

    #[inline]
    pub(crate) fn new(
        port: &Port,
        operation: OperationId,
        kept: Option<T>,
        finish: Finish<T>,
    ) -> Self {
        Self::of_claim(Claim::new(&port.home, Claimed::Operation(operation)), kept, finish)
    }

    #[inline]
    pub(crate) fn of_claim(claim: Claim, kept: Option<T>, finish: Finish<T>) -> Self {
        Self(PendingState::UnderWay { claim, finish, kept })
    }

    /// Makes progress, and says whether [`wait`](Self::wait) would return at once. If not, the end of the operation makes
    /// the port's [`poll`](Transport::poll) return, as a [`Waker`](crate::Waker) does.
    #[track_caller]
    #[inline]
    pub fn is_ready(&self, port: &mut (impl Transport + ?Sized)) -> Result<bool, Error> {
        let port = port.as_port_mut();
        let Some(operation) = self.operation(port)? else { return Ok(true) };
        port.engine().test(operation, &Site::here("is_ready").about(Subject::Operation(operation)))
    }

    /// Waits for the result. The program's events are kept for its next poll.
    #[track_caller]
    #[inline]
    pub fn wait(self, port: &mut (impl Transport + ?Sized)) -> Result<T, Error> {
        self.wait_as("wait", port)
    }

    /// `call` is the name by which the program has called.
    #[track_caller]
    fn wait_as(self, call: &'static str, port: &mut (impl Transport + ?Sized)) -> Result<T, Error> {
        let (mut claim, finish, kept) = match self.0 {
            PendingState::Ready(result) => return result,
            PendingState::UnderWay { claim, finish, kept } => (claim, finish, kept),
        };
        let port = port.as_port_mut();
        port.check_home(&claim.home, "an operation")?;
        let operation = claim.operation();
        claim.claimed = None;
        let site = Site::here(call).about(Subject::Operation(operation));
        let mut engine = port.polling_engine();
        // Its end is no reason to wake a later poll.
        engine
            .core()?
            .services
            .operations
            .hand_to(operation, Claimant::Program { signals: 0, asked_at_poll: None });
        let outcome = engine.await_operation(operation, &site)?;
        drop(engine);
        finish(outcome, kept)
    }

    /// Waits for the result, and gives the handler every event that comes meanwhile.
    #[track_caller]
    pub fn wait_with<P: Transport, E: From<Error>>(
        self,
        port: &mut P,
        handle: impl FnMut(&mut P, Event) -> Result<(), E>,
    ) -> Result<T, E> {
        self.wait_with_as("wait_with", port, handle)
    }

    #[track_caller]
    fn wait_with_as<P: Transport, E: From<Error>>(
        self,
        call: &'static str,
        port: &mut P,
        mut handle: impl FnMut(&mut P, Event) -> Result<(), E>,
    ) -> Result<T, E> {
        while let Some(operation) = self.operation(port.as_port())?
            && !port.as_port_mut().watch(operation)?
        {
            let site = Site::here(call).about(Subject::Operation(operation));
            if let Some(event) = port.as_port_mut().next_event(&site, None, READY)? {
                handle(port, event)?;
            }
        }
        Ok(self.wait(port)?)
    }

    /// Its operation, unless the result is at hand.
    #[inline]
    fn operation(&self, port: &Port) -> Result<Option<OperationId>, Error> {
        let PendingState::UnderWay { claim, .. } = &self.0 else { return Ok(None) };
        port.check_home(&claim.home, "an operation").map(|()| Some(claim.operation()))
    }
}

impl Pending<()> {
    /// One that has no result, and that has ended unless it has an operation.
    #[inline]
    pub(crate) fn of_ending(port: &Port, operation: Option<OperationId>) -> Self {
        operation.map_or(Self::ready(Ok(())), |operation| {
            Self::new(port, operation, None, |_, _| Ok(()))
        })
    }
}

impl Port {
    /// Whether the operation has ended. If not, its end signals [`READY`].
    fn watch(&mut self, operation: OperationId) -> Result<bool, Error> {
        let mut engine = self.engine();
        let operations = &mut engine.core()?.services.operations;
        let has_ended = operations.has_ended(operation);
        if !has_ended {
            operations
                .hand_to(operation, Claimant::Program { signals: READY, asked_at_poll: None });
        }
        Ok(has_ended)
    }

    /// The operations of those that are under way, or else the position of one whose result is at hand.
    fn operations_of(
        &self,
        pendings: &[&dyn Started],
    ) -> Result<Result<Vec<OperationId>, usize>, Error> {
        if pendings.is_empty() {
            return Err(Error::Usage("there is no operation to wait for".into()));
        }
        let operations = pendings
            .iter()
            .map(|pending| pending.operation_at(self))
            .collect::<Result<Vec<_>, _>>()?;
        Ok(operations
            .into_iter()
            .enumerate()
            .map(|(position, operation)| operation.ok_or(position))
            .collect())
    }

    #[track_caller]
    pub(super) fn wait_any(&mut self, pendings: &[&dyn Started]) -> Result<usize, Error> {
        let operations = match self.operations_of(pendings)? {
            Ok(operations) => operations,
            Err(position) => return Ok(position),
        };
        let site = Site::here("wait_any").about(Subject::Operation(operations[0]));
        let mut first = None;
        let mut looked_at = None;
        self.polling_engine().wait_until(&mut Wait::new(&site, None), &mut |core| {
            let table = &core.services.operations;
            if looked_at.replace(table.ended) != Some(table.ended) {
                first = operations.iter().position(|&operation| table.has_ended(operation));
            }
            first.is_some()
        })?;
        Ok(first.expect("only an end ends the wait"))
    }

    /// The position of one that has ended, or else the next event.
    #[track_caller]
    pub(super) fn wait_any_or_event(
        &mut self,
        pendings: &[&dyn Started],
    ) -> Result<Result<usize, Event>, Error> {
        let operations = match self.operations_of(pendings)? {
            Ok(operations) => operations,
            Err(position) => return Ok(Ok(position)),
        };
        let site = Site::here("wait_any_with").about(Subject::Operation(operations[0]));
        loop {
            for (position, &operation) in operations.iter().enumerate() {
                if self.watch(operation)? {
                    return Ok(Ok(position));
                }
            }
            if let Some(event) = self.next_event(&site, None, READY)? {
                return Ok(Err(event));
            }
        }
    }
}

impl<T> fmt::Debug for Pending<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Pending")
    }
}

/// A [`Pending`] of any result, for [`wait_any`](crate::Blocking::wait_any).
pub trait Started {
    #[doc(hidden)]
    fn operation_at(&self, port: &Port) -> Result<Option<usize>, Error>;
}

impl<T> Started for Pending<T> {
    fn operation_at(&self, port: &Port) -> Result<Option<usize>, Error> {
        self.operation(port)
    }
}

/// A [`Pending`], or a tuple, an array or a vector of such, for [`wait_all`](crate::Blocking::wait_all).
pub trait Pendings {
    /// Their results, in the same shape. That of an array is a vector.
    type Results;

    /// Waits for each in turn. All move meanwhile, so the order does not matter.
    #[doc(hidden)]
    #[track_caller]
    fn wait_each<P: Transport, E: From<Error>>(
        self,
        port: &mut P,
        handle: &mut Option<impl FnMut(&mut P, Event) -> Result<(), E>>,
    ) -> Result<Self::Results, E>;
}

impl<T> Pendings for Pending<T> {
    type Results = T;

    fn wait_each<P: Transport, E: From<Error>>(
        self,
        port: &mut P,
        handle: &mut Option<impl FnMut(&mut P, Event) -> Result<(), E>>,
    ) -> Result<T, E> {
        match handle {
            Some(handle) => self.wait_with_as("wait_all_with", port, handle),
            None => Ok(self.wait_as("wait_all", port)?),
        }
    }
}

impl<T: Pendings> Pendings for Vec<T> {
    type Results = Vec<T::Results>;

    fn wait_each<P: Transport, E: From<Error>>(
        self,
        port: &mut P,
        handle: &mut Option<impl FnMut(&mut P, Event) -> Result<(), E>>,
    ) -> Result<Self::Results, E> {
        let mut results = Vec::with_capacity(self.len());
        for pending in self {
            results.push(pending.wait_each(port, handle)?);
        }
        Ok(results)
    }
}

impl<T: Pendings, const N: usize> Pendings for [T; N] {
    type Results = Vec<T::Results>;

    fn wait_each<P: Transport, E: From<Error>>(
        self,
        port: &mut P,
        handle: &mut Option<impl FnMut(&mut P, Event) -> Result<(), E>>,
    ) -> Result<Self::Results, E> {
        Vec::from(self).wait_each(port, handle)
    }
}

macro_rules! pendings_for_tuple {
    ($($kind:ident $position:tt),*) => {
        impl<$($kind: Pendings),*> Pendings for ($($kind,)*) {
            type Results = ($($kind::Results,)*);

            fn wait_each<P: Transport, E: From<Error>>(
                self,
                port: &mut P,
                handle: &mut Option<impl FnMut(&mut P, Event) -> Result<(), E>>,
            ) -> Result<Self::Results, E> {
                Ok(($(self.$position.wait_each(port, handle)?,)*))
            }
        }
    };
}

pendings_for_tuple!(A 0, B 1);
pendings_for_tuple!(A 0, B 1, C 2);
pendings_for_tuple!(A 0, B 1, C 2, D 3);
pendings_for_tuple!(A 0, B 1, C 2, D 3, F 4);
pendings_for_tuple!(A 0, B 1, C 2, D 3, F 4, G 5);

/// The future of a [`Pending`]. Dropping it does not cancel the operation.
#[must_use = "a future does nothing unless it is awaited"]
pub struct Awaiting<T> {
    pending: Option<Pending<T>>,
    site: Site<'static>,
    awaited: Option<(Arc<Awaiter>, Finish<T>, Option<T>)>,
}

/// Nothing in it is ever pinned.
impl<T> Unpin for Awaiting<T> {}

impl<T> IntoFuture for Pending<T> {
    type Output = Result<T, Error>;
    type IntoFuture = Awaiting<T>;

    #[track_caller]
    fn into_future(self) -> Awaiting<T> {
        Awaiting { pending: Some(self), site: Site::here("await"), awaited: None }
    }
}

impl<T> Future for Awaiting<T> {
    type Output = Result<T, Error>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        match self.pending.take().map(|pending| pending.0) {
            Some(PendingState::Ready(result)) => return Poll::Ready(result),
            Some(PendingState::UnderWay { claim, finish, kept }) => {
                let awaiter =
                    claim.into_awaiter(context.waker(), self.site).ok_or_else(undriven)?;
                self.awaited = Some((awaiter, finish, kept));
            }
            None => {}
        }
        let (awaiter, finish, kept) =
            self.awaited.as_mut().expect("a future is not polled after its end");
        Poll::Ready(match ready!(awaiter.poll(context.waker())) {
            Outcome::Failed(error) => Err(error),
            outcome => finish(outcome, kept.take()),
        })
    }
}

fn undriven() -> Error {
    Error::Usage(
        "an operation can be awaited only while `drive` runs its port: call `wait` instead".into(),
    )
}
