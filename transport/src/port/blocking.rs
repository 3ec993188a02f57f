//! The loops around `poll` that most programs need.

use std::ops::{Deref, DerefMut};
use std::time::Duration;

use super::{Awaited, Pendings, Started, Transport};
use crate::engine::{Site, Subject};
use crate::waker::READY;
use crate::{
    Address, Buffer, Channel, Collective, Delivery, Error, Event, Failure, IntoMessage, Payload,
    Pool, Request, RequestId, SendError, Values,
};

/// Calls that wait, for every [`Transport`].
///
/// A port that waited without serving could deadlock with a peer that does the same. So each call takes a
/// handler, which gets every event that comes meanwhile. A wake is kept for the next `poll`. A handler may make
/// waiting calls of its own: none takes the event that another call waits for.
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
        let before = self.as_port_mut().select(channel)?;
        Ok(OnChannel { port: self, before })
    }

    /// The next event.
    #[inline]
    #[track_caller]
    fn wait(&mut self) -> Result<Event, Error> {
        next_event(self, &Site::here("wait"))
    }

    /// Waits until one of these has ended, and returns its position. The program's events are kept for its next poll.
    #[track_caller]
    fn wait_any(&mut self, pendings: &[&dyn Started]) -> Result<usize, Error> {
        self.as_port_mut().wait_any(pendings)
    }

    /// As [`wait_any`](Self::wait_any), with a handler.
    #[track_caller]
    fn wait_any_with<E: From<Error>>(
        &mut self,
        pendings: &[&dyn Started],
        mut handle: impl FnMut(&mut Self, Event) -> Result<(), E>,
    ) -> Result<usize, E> {
        loop {
            match self.as_port_mut().wait_any_or_event(pendings)? {
                Ok(position) => return Ok(position),
                Err(event) => handle(self, event)?,
            }
        }
    }

    /// Waits for a tuple or a vector of operations, and returns their results. The program's events are kept for its next
    /// poll.
    #[track_caller]
    fn wait_all<P: Pendings>(&mut self, pendings: P) -> Result<P::Results, Error> {
        pendings.wait_each(self, &mut None::<fn(&mut Self, Event) -> Result<(), Error>>)
    }

    /// As [`wait_all`](Self::wait_all), with a handler.
    #[track_caller]
    fn wait_all_with<P: Pendings, E: From<Error>>(
        &mut self,
        pendings: P,
        handle: impl FnMut(&mut Self, Event) -> Result<(), E>,
    ) -> Result<P::Results, E> {
        pendings.wait_each(self, &mut Some(handle))
    }

    /// Delivers, as soon as there is room.
    #[inline(always)]
    #[track_caller]
    fn deliver_with<E: From<Error>>(
        &mut self,
        to: impl Into<Address>,
        delivery: Delivery,
        handle: impl FnMut(&mut Self, Event) -> Result<(), E>,
    ) -> Result<(), E> {
        let to = to.into();
        match self.deliver(to, delivery) {
            Ok(()) => Ok(()),
            Err(refusal) => insist(
                self,
                site_to(self, "deliver_with", to),
                refusal,
                |port, delivery| port.deliver(to, delivery),
                handle,
            ),
        }
    }

    /// Sends a request, as soon as there is room. Its [`Event::Response`] follows.
    #[inline]
    #[track_caller]
    fn request_with<E: From<Error>>(
        &mut self,
        to: impl Into<Address>,
        request: Request,
        handle: impl FnMut(&mut Self, Event) -> Result<(), E>,
    ) -> Result<RequestId, E> {
        let to = to.into();
        match self.request(to, request) {
            Ok(id) => Ok(id),
            Err(refusal) => insist(
                self,
                site_to(self, "request_with", to),
                refusal,
                |port, request| port.request(to, request),
                handle,
            ),
        }
    }

    /// Sends a request, and waits for its answer or its failure.
    ///
    /// In place of a [`Request`] it takes a slice, a vector or a string, which saves a copy. The handler then gets no event while
    /// the fabric is reading a long one.
    #[track_caller]
    fn call_with<E: From<Error>>(
        &mut self,
        to: impl Into<Address>,
        request: impl IntoMessage<Request>,
        mut handle: impl FnMut(&mut Self, Event) -> Result<(), E>,
    ) -> Result<Result<Payload, Failure>, E> {
        let to = to.into();
        let site = site_to(self, "call_with", to);
        let asked = match request.unpooled_bytes() {
            Some(bytes) => self.as_port_mut().request_from(to, bytes, &site)?,
            None => None,
        };
        let asked = match asked {
            Some(asked) => asked,
            None => self.request_with(to, request.into_message(), &mut handle)?,
        };
        let take = |result: &mut Result<Payload, Failure>| {
            std::mem::replace(result, Err(Failure::Cancelled))
        };
        await_response(self, &site, asked, handle, take)
    }

    /// An empty buffer of `pool`, as soon as one is free.
    #[track_caller]
    fn take_with<E: From<Error>>(
        &mut self,
        pool: &Pool,
        mut handle: impl FnMut(&mut Self, Event) -> Result<(), E>,
    ) -> Result<Buffer, E> {
        let site = Site::here("take_with").about(Subject::Buffer);
        loop {
            if let Some(mut buffer) =
                pool.take_or_wait(Some((&self.as_port().home.notifier, READY)))
            {
                buffer.set_len(0);
                return Ok(buffer);
            }
            if let Some(event) = self.as_port_mut().next_event(&site, None, READY)? {
                handle(self, event)?;
            }
        }
    }

    /// Finishes the phase, and waits until it has ended everywhere. [`begin`](Transport::begin) opens
    /// the next, and until then no request or delivery comes.
    #[inline]
    #[track_caller]
    fn finish_with<E: From<Error>>(
        &mut self,
        handle: impl FnMut(&mut Self, Event) -> Result<(), E>,
    ) -> Result<(), E> {
        self.finish()?;
        await_end_of_phase(self, &Site::here("finish_with"), handle)
    }

    /// Waits until no message is left anywhere, and ends the phase. The handler may send.
    #[inline]
    #[track_caller]
    fn quiesce_with<E: From<Error>>(
        &mut self,
        handle: impl FnMut(&mut Self, Event) -> Result<(), E>,
    ) -> Result<(), E> {
        self.quiesce()?;
        await_end_of_phase(self, &Site::here("quiesce_with"), handle)
    }

    /// Waits until every message that the port has accepted has left it.
    #[track_caller]
    fn flush_with<E: From<Error>>(
        &mut self,
        mut handle: impl FnMut(&mut Self, Event) -> Result<(), E>,
    ) -> Result<(), E> {
        let site = Site::here("flush_with");
        while !self.as_port_mut().await_flush(&site, true)? {
            while let Some(event) = self.as_port_mut().next_event(&site, Some(Duration::ZERO), 0)? {
                handle(self, event)?;
            }
        }
        Ok(())
    }

    /// Combines `values` with those of every other port, and waits for the result.
    #[track_caller]
    fn collect_with<E: From<Error>>(
        &mut self,
        collective: Collective,
        values: &[u64],
        mut handle: impl FnMut(&mut Self, Event) -> Result<(), E>,
    ) -> Result<Values, E> {
        self.collect(collective, values)?;
        let site = Site::here("collect_with");
        loop {
            match next_event(self, &site)? {
                Event::Collected(values) => return Ok(values),
                Event::Uncollected { lost } => return Err(self.as_port_mut().loss_of(lost).into()),
                event => reserving(self, Awaited::Collected, |port| handle(port, event))?,
            }
        }
    }
}

impl<T: Transport> Blocking for T {}

/// The handler of a port that expects no message. It drops events that only report, and answers that the program has no
/// use for.
///
/// A request, a delivery, or word that one of the port's own was never seen, is an [`Error::Lost`]. A program that means
/// to drop those can pass `|_, _| Ok(())`. A client's message is dropped with no error, so that no client can end its server.
pub fn ignore<T>(_: &mut T, event: Event) -> Result<(), Error> {
    let what = match event {
        Event::Request { from, .. } | Event::Delivery { from, .. } if from.is_client() => {
            return Ok(());
        }
        Event::Request { from, .. } | Event::Delivery { from, .. } => {
            format!("a message from {from}")
        }
        Event::Undelivered { to, .. } => format!("word that {to} never saw a delivery"),
        Event::Response {
            from,
            result: Err(failure @ (Failure::Unanswered | Failure::TooLarge | Failure::PeerLost(_))),
            ..
        } => format!("the failure of a request to {from}: {failure}"),
        _ => return Ok(()),
    };
    Err(Error::Lost(format!(
        "the handler `ignore` has dropped {what}. Pass a handler that takes it"
    )))
}

/// Gives the handler every event until the response to `asked`, which `read` gets where it lies.
#[inline(always)]
pub(crate) fn await_response<P: Transport, T, E: From<Error>>(
    port: &mut P,
    site: &Site<'_>,
    asked: RequestId,
    mut handle: impl FnMut(&mut P, Event) -> Result<(), E>,
    read: impl FnOnce(&mut Result<Payload, Failure>) -> T,
) -> Result<T, E> {
    loop {
        let mut polled = port.as_port_mut().next_event(site, None, 0);
        if let Ok(Some(Event::Response { id, result, .. })) = &mut polled
            && *id == asked
        {
            return Ok(read(result));
        }
        if let Some(event) = polled? {
            reserving(port, Awaited::Response(asked), |port| handle(port, event))?;
        }
    }
}

#[track_caller]
#[inline]
pub(crate) fn site_to(port: &impl Transport, name: &'static str, to: Address) -> Site<'static> {
    Site::here(name).about(Subject::Peer(port.info().index_of(to) as u32))
}

#[inline(always)]
fn next_event(port: &mut impl Transport, site: &Site<'_>) -> Result<Event, Error> {
    loop {
        if let Some(event) = port.as_port_mut().next_event(site, None, 0)? {
            return Ok(event);
        }
    }
}

/// Runs a handler, which must not get the event that its caller waits for.
#[inline]
fn reserving<T: Transport, R>(
    port: &mut T,
    awaited: Awaited,
    handle: impl FnOnce(&mut T) -> R,
) -> R {
    port.as_port_mut().reserve(awaited);
    let result = handle(port);
    port.as_port_mut().release();
    result
}

#[inline]
fn await_end_of_phase<T: Transport, E: From<Error>>(
    port: &mut T,
    site: &Site<'_>,
    mut handle: impl FnMut(&mut T, Event) -> Result<(), E>,
) -> Result<(), E> {
    loop {
        port.as_port_mut().reserve(Awaited::Finished);
        let mut handled = Ok(());
        while handled.is_ok()
            && let Some(event) = port.as_port_mut().next_short_delivery()
        {
            handled = handle(port, event);
        }
        port.as_port_mut().release();
        handled?;
        let polled = port.as_port_mut().next_event(site, None, 0);
        match polled {
            Ok(Some(Event::Finished)) => return Ok(()),
            Ok(Some(Event::Unfinished { lost })) => {
                return Err(port.as_port_mut().loss_of(lost).into());
            }
            _ => {}
        }
        // Through `reserving`, the event would be moved twice, which takes longer than receiving it.
        port.as_port_mut().reserve(Awaited::Finished);
        let handled = match polled {
            Ok(Some(event)) => handle(port, event),
            Ok(None) => Ok(()),
            Err(error) => Err(error.into()),
        };
        port.as_port_mut().release();
        handled?;
    }
}

/// Sends a refused message again after each event, until it is taken. The first try is made outside this
/// loop, so that the message is built in place rather than moved.
#[cold]
fn insist<T: Transport, M, R, E: From<Error>>(
    port: &mut T,
    site: Site<'_>,
    mut refusal: SendError<M>,
    send: impl Fn(&mut T, M) -> Result<R, SendError<M>>,
    mut handle: impl FnMut(&mut T, Event) -> Result<(), E>,
) -> Result<R, E> {
    loop {
        let message = match refusal {
            SendError::Full(message) => message,
            SendError::Failed(error) => return Err(error.into()),
        };
        let event = next_event(port, &site)?;
        handle(port, event)?;
        match send(port, message) {
            Ok(sent) => return Ok(sent),
            Err(again) => refusal = again,
        }
    }
}

/// A port whose calls are turned to one [`Channel`]. Dropping it turns them back.
pub struct OnChannel<'a, T: Transport> {
    port: &'a mut T,
    before: Channel,
}

impl<T: Transport> Deref for OnChannel<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.port
    }
}

impl<T: Transport> DerefMut for OnChannel<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        self.port
    }
}

impl<T: Transport> Drop for OnChannel<'_, T> {
    fn drop(&mut self) {
        // Only a channel that is new can be refused.
        _ = self.port.as_port_mut().select(self.before);
    }
}
