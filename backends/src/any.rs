//! A port on whichever back end was chosen at run time.

use std::fmt::Display;
use std::time::{Duration, Instant};

use fabric_transport::backend::{Backend, Patterns, Port, Sealed, Threaded};
use fabric_transport::{Config, Counters, Error, Event, Info, Transport, Waker, forward_transport};

pub(crate) enum Inner {
    Local(Box<Port<fabric_local::Endpoint>>),
    Sim(Box<Port<fabric_sim::Endpoint>>),
    #[cfg(feature = "mpi")]
    Mpi(Box<Port<fabric_mpi::Endpoint>>),
    #[cfg(feature = "ofi")]
    Ofi(Box<Port<fabric_ofi::Endpoint>>),
    #[cfg(feature = "ucx")]
    Ucx(Box<Port<fabric_ucx::Endpoint>>),
    /// A port with a progress thread. Its lock costs more than the indirect call.
    Threaded(Box<dyn Transport>),
}

/// A [`Transport`] on any back end. Each call costs one predictable branch, and below that the
/// protocol is compiled for each back end.
pub struct AnyPort(Inner);

macro_rules! dispatch {
    ($inner:expr, $port:ident => $call:expr) => {
        match $inner {
            Inner::Local($port) => $call,
            Inner::Sim($port) => $call,
            #[cfg(feature = "mpi")]
            Inner::Mpi($port) => $call,
            #[cfg(feature = "ofi")]
            Inner::Ofi($port) => $call,
            #[cfg(feature = "ucx")]
            Inner::Ucx($port) => $call,
            Inner::Threaded($port) => $call,
        }
    };
}

macro_rules! on_inner {
    ($this:ident, $port:ident => $call:expr) => {
        dispatch!(&mut $this.0, $port => $call)
    };
}

impl AnyPort {
    /// Lets `duration` pass on the port's clock without polling, as a computation does. In a simulation this is how a
    /// rank takes its time. Elsewhere the thread sleeps.
    pub fn sleep(&mut self, duration: Duration) {
        match &mut self.0 {
            Inner::Sim(port) => port.sleep(duration),
            _ => std::thread::sleep(duration),
        }
    }

    #[cfg(feature = "futures")]
    pub(crate) fn is_simulated(&self) -> bool {
        matches!(self.0, Inner::Sim(_))
    }

    /// Runs the protocol over each endpoint.
    pub(crate) fn over<B: Backend + 'static>(
        endpoints: Vec<B>,
        config: &Config,
        wrap: fn(Box<Port<B>>) -> Inner,
    ) -> Result<Vec<Self>, Error> {
        let open = |endpoint| {
            let port = Port::new(endpoint, config)?;
            // A port that is alone keeps no peer waiting, and a simulated one makes its progress in `sleep`.
            let is_alone = port.info().members() == 1;
            if config.progress_thread && !is_alone && port.info().backend != "sim" {
                return Ok(Self(Inner::Threaded(Box::new(Threaded::new(port)?))));
            }
            Ok(Self(wrap(Box::new(port))))
        };
        endpoints.into_iter().map(open).collect()
    }

    /// Runs `body`, and closes the port if it succeeds. A launcher may end this process before it has
    /// spoken, so a port that fails gives the cause to its peers when it is dropped.
    pub(crate) fn serve<T, E: Display + From<Error>>(
        &mut self,
        body: impl FnOnce(&mut Self) -> Result<T, E>,
    ) -> Result<T, E> {
        let result = body(self).and_then(|result| Ok(self.close().map(|()| result)?));
        result.inspect_err(|error| self.give_cause(error.to_string()))
    }
}

impl Sealed for AnyPort {}

impl Transport for AnyPort {
    #[inline]
    fn info(&self) -> &Info {
        dispatch!(&self.0, port => port.info())
    }

    fn counters(&self) -> Counters {
        dispatch!(&self.0, port => port.counters())
    }

    fn now(&self) -> Instant {
        dispatch!(&self.0, port => port.now())
    }

    fn waker(&self) -> Waker {
        dispatch!(&self.0, port => port.waker())
    }

    forward_transport!(on_inner);
    forward_transport! { on_inner:
        fn poll(timeout: Option<Duration>) -> Result<Option<Event>, Error>;
        fn patterns() -> &mut Patterns;
    }
}
