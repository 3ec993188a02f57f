//! The loops around `poll` that most programs need.

use std::sync::Once;
use std::time::Duration;

use crate::transport::Awaited;
use crate::waker::WOKEN;
use crate::{
    Address, Buffer, Channel, Collective, Delivery, Error, Event, Failure, OnChannel, Payload,
    Pool, Request, RequestId, SendError, Transport, Values,
};

/// What holds a peer up may be no event of this channel, so `flush_with` waits only this long for one.
const FLUSH_NAP: Duration = Duration::from_micros(100);

/// Calls that wait, for every [`Transport`].
///
/// A port that waited without serving could deadlock with a peer that does the same. So each call takes a
/// handler, which gets every event that comes meanwhile. Wakes are swallowed. A handler may make waiting calls of
/// its own: none takes the event that another call waits for.
///
/// ```
/// use fabric_transport::{Blocking, Delivery, Error, Event, Payload, Transport};
///
/// /// Sends each value to the rank that owns it, and returns the values that this rank owns.
/// fn shuffle<T: Transport>(port: &mut T, values: &[u32]) -> Result<Vec<u32>, Error> {
///     let ranks = port.info().ranks;
///     let mut own = Vec::new();
///     let mut keep = |_: &mut T, event| {
///         if let Event::Delivery { payload, .. } = event {
///             own.push(payload.read()?);
///         }
///         Ok::<_, Error>(())
///     };
///     for value in values {
///         port.deliver_with(value % ranks, Delivery::new(Payload::of(value)), &mut keep)?;
///     }
///     port.finish_with(keep)?;
///     Ok(own)
/// }
/// ```
pub trait Blocking: Transport + Sized {
    /// This port, with all its calls turned to `channel` until the result is dropped.
    fn on(&mut self, channel: Channel) -> Result<OnChannel<'_, Self>, Error> {
        OnChannel::new(self, channel)
    }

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
                event => reserving(self, Awaited::Response(asked), |port| handle(port, event))?,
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
            self.poll(None)?.map_or(Ok(()), |event| handle(self, event))?;
        }
    }

    /// Finishes the phase, and waits until it has ended everywhere. [`begin`](Transport::begin) opens
    /// the next, and until then no request or delivery comes.
    #[inline(always)]
    fn finish_with<E: From<Error>>(
        &mut self,
        handle: impl FnMut(&mut Self, Event) -> Result<(), E>,
    ) -> Result<(), E> {
        self.finish()?;
        await_end_of_phase(self, handle)
    }

    /// Waits until no message is left anywhere, and ends the phase. The handler may send.
    #[inline(always)]
    fn quiesce_with<E: From<Error>>(
        &mut self,
        handle: impl FnMut(&mut Self, Event) -> Result<(), E>,
    ) -> Result<(), E> {
        self.quiesce()?;
        await_end_of_phase(self, handle)
    }

    /// Waits until every message that the port has accepted has left it.
    fn flush_with<E: From<Error>>(
        &mut self,
        mut handle: impl FnMut(&mut Self, Event) -> Result<(), E>,
    ) -> Result<(), E> {
        while !self.flush()? {
            let mut timeout = FLUSH_NAP;
            while let Some(event) = self.poll(Some(std::mem::take(&mut timeout)))? {
                handle(self, event)?;
            }
        }
        Ok(())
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
                event => reserving(self, Awaited::Collected, |port| handle(port, event))?,
            }
        }
    }
}

impl<T: Transport> Blocking for T {}

/// The handler of a port that expects nothing: it drops every event. The first time that this loses a request or a
/// delivery, it says so on standard error. A program that means to drop those can pass `|_, _| Ok(())`.
pub fn ignore<T>(_: &mut T, event: Event) -> Result<(), Error> {
    static WARNING: Once = Once::new();
    if let Event::Request { from, .. } | Event::Delivery { from, .. } = event {
        WARNING.call_once(|| {
            crate::port::warn(&format!(
                "the handler `ignore` has dropped a message from {from}. Pass a handler that takes it, or end the phase first"
            ));
        });
    }
    Ok(())
}

/// Runs a handler, which must not get the event that its caller waits for.
#[inline(always)]
fn reserving<T: Transport, R>(
    port: &mut T,
    awaited: Awaited,
    handle: impl FnOnce(&mut T) -> R,
) -> R {
    port.reserve(awaited);
    let result = handle(port);
    port.release();
    result
}

#[inline(always)]
fn await_end_of_phase<T: Transport, E: From<Error>>(
    port: &mut T,
    mut handle: impl FnMut(&mut T, Event) -> Result<(), E>,
) -> Result<(), E> {
    loop {
        let polled = port.poll(None);
        if matches!(polled, Ok(Some(Event::Finished))) {
            return Ok(());
        }
        // Through `reserving`, the event would be moved twice, which takes longer than receiving it.
        port.reserve(Awaited::Finished);
        let handled = match polled {
            Ok(Some(event)) => handle(port, event),
            Ok(None) => Ok(()),
            Err(error) => Err(error.into()),
        };
        port.release();
        handled?;
    }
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
