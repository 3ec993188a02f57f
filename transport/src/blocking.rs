//! The loops around `poll` that most programs need.

use std::time::Duration;

use crate::waker::WOKEN;
use crate::{
    Address, Buffer, Collective, Delivery, Error, Event, Failure, Payload, Pool, Request,
    RequestId, SendError, Transport, Values,
};

/// A pool wakes only the last port that found it empty. The others look again after this long.
const POOL_NAP: Duration = Duration::from_millis(1);

/// Calls that wait, for every [`Transport`].
///
/// A port that waited without serving could deadlock with a peer that does the same. So each call takes a
/// handler, which gets every event that comes meanwhile. Wakes are swallowed.
pub trait Blocking: Transport + Sized {
    /// The next event.
    #[inline(always)]
    fn wait(&mut self) -> Result<Event, Error> {
        loop {
            if let Some(event) = self.poll(None)? {
                return Ok(event);
            }
        }
    }

    /// Delivers, as soon as there is room.
    #[inline(always)]
    fn deliver_with<E: From<Error>>(
        &mut self,
        to: impl Into<Address>,
        delivery: Delivery,
        handle: impl FnMut(&mut Self, Event) -> Result<(), E>,
    ) -> Result<(), E> {
        let to = to.into();
        match self.deliver(to, delivery) {
            Ok(()) => Ok(()),
            Err(refusal) => {
                insist(self, refusal, |port, delivery| port.deliver(to, delivery), handle)
            }
        }
    }

    /// Sends a request, as soon as there is room. Its [`Event::Response`] follows.
    #[inline(always)]
    fn request_with<E: From<Error>>(
        &mut self,
        to: impl Into<Address>,
        request: Request,
        handle: impl FnMut(&mut Self, Event) -> Result<(), E>,
    ) -> Result<RequestId, E> {
        let to = to.into();
        match self.request(to, request) {
            Ok(id) => Ok(id),
            Err(refusal) => {
                insist(self, refusal, |port, request| port.request(to, request), handle)
            }
        }
    }

    /// Sends a request, and waits for its answer or its failure.
    fn call_with<E: From<Error>>(
        &mut self,
        to: impl Into<Address>,
        request: Request,
        mut handle: impl FnMut(&mut Self, Event) -> Result<(), E>,
    ) -> Result<Result<Payload, Failure>, E> {
        let asked = self.request_with(to, request, &mut handle)?;
        loop {
            match self.wait()? {
                Event::Response { id, result, .. } if id == asked => return Ok(result),
                event => handle(self, event)?,
            }
        }
    }

    /// An empty buffer of `pool`, as soon as one is free.
    fn take_with<E: From<Error>>(
        &mut self,
        pool: &Pool,
        mut handle: impl FnMut(&mut Self, Event) -> Result<(), E>,
    ) -> Result<Buffer, E> {
        loop {
            if let Some(mut buffer) = pool.take_or_wait(Some((&self.waker().0, WOKEN))) {
                buffer.set_len(0);
                return Ok(buffer);
            }
            self.poll(Some(POOL_NAP))?.map_or(Ok(()), |event| handle(self, event))?;
        }
    }

    /// Finishes the phase, and waits until it has ended everywhere. [`begin`](Transport::begin) opens
    /// the next, and until then no request or delivery comes.
    #[inline(always)]
    fn finish_with<E: From<Error>>(
        &mut self,
        mut handle: impl FnMut(&mut Self, Event) -> Result<(), E>,
    ) -> Result<(), E> {
        self.finish()?;
        loop {
            match self.poll(None) {
                Ok(Some(Event::Finished)) => return Ok(()),
                Ok(Some(event)) => handle(self, event)?,
                Ok(None) => {}
                Err(error) => return Err(error.into()),
            }
        }
    }

    /// Combines `values` with those of every other port, and waits for the result.
    fn collect_with<E: From<Error>>(
        &mut self,
        collective: Collective,
        values: &[u64],
        mut handle: impl FnMut(&mut Self, Event) -> Result<(), E>,
    ) -> Result<Values, E> {
        self.collect(collective, values)?;
        loop {
            match self.wait()? {
                Event::Collected(values) => return Ok(values),
                event => handle(self, event)?,
            }
        }
    }
}

impl<T: Transport> Blocking for T {}

/// The handler of a port that expects nothing: it drops every event.
pub fn ignore<T>(_: &mut T, _: Event) -> Result<(), Error> {
    Ok(())
}

/// Sends a refused message again after each event, until it is taken. The first try is made outside this
/// loop, so that the message is built in place rather than moved.
#[cold]
fn insist<T: Transport, M, R, E: From<Error>>(
    port: &mut T,
    mut refusal: SendError<M>,
    send: impl Fn(&mut T, M) -> Result<R, SendError<M>>,
    mut handle: impl FnMut(&mut T, Event) -> Result<(), E>,
) -> Result<R, E> {
    loop {
        let message = match refusal {
            SendError::Full(message) => message,
            SendError::Failed(error) => return Err(error.into()),
        };
        let event = port.wait()?;
        handle(port, event)?;
        match send(port, message) {
            Ok(sent) => return Ok(sent),
            Err(again) => refusal = again,
        }
    }
}
