//! A port on whichever back end was chosen at run time.

use std::fmt::Display;
use std::time::{Duration, Instant};

use fabric_transport::backend::{Backend, Port, Sealed};
use fabric_transport::{
    Address, Collective, Config, Counters, Delivery, Error, Event, Info, Payload, Pool, Request,
    RequestId, Responder, SendError, Transport, Waker,
};

pub(crate) enum Inner {
    Local(Box<Port<fabric_local::Endpoint>>),
    Sim(Box<Port<fabric_sim::Endpoint>>),
    #[cfg(feature = "mpi")]
    Mpi(Box<Port<fabric_mpi::Endpoint>>),
    #[cfg(feature = "ofi")]
    Ofi(Box<Port<fabric_ofi::Endpoint>>),
    #[cfg(feature = "ucx")]
    Ucx(Box<Port<fabric_ucx::Endpoint>>),
}

/// A [`Transport`] on any back end. Each call costs one predictable branch, and below that the
/// protocol is compiled for each back end.
pub struct AnyPort(pub(crate) Inner);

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
        }
    };
}

macro_rules! forward {
    ($(fn $name:ident($($argument:ident: $kind:ty),*) -> $output:ty;)*) => {$(
        #[inline(always)]
        fn $name(&mut self, $($argument: $kind),*) -> $output {
            dispatch!(&mut self.0, port => port.$name($($argument),*))
        }
    )*};
}

impl AnyPort {
    /// Runs the protocol over each endpoint.
    pub(crate) fn over<B: Backend>(
        endpoints: Vec<B>,
        config: &Config,
        wrap: fn(Box<Port<B>>) -> Inner,
    ) -> Result<Vec<Self>, Error> {
        endpoints
            .into_iter()
            .map(|endpoint| Ok(Self(wrap(Port::new(endpoint, config)?.into()))))
            .collect()
    }

    /// Runs `body`, and closes the port if it succeeds. A launcher may end this process before it has
    /// spoken, so a port that fails gives the cause to its peers when it is dropped.
    pub(crate) fn serve<T, E: Display + From<Error>>(
        &mut self,
        body: impl FnOnce(&mut Self) -> Result<T, E>,
    ) -> Result<T, E> {
        let result = body(self).and_then(|result| Ok(self.close().map(|()| result)?));
        result
            .inspect_err(|error| dispatch!(&mut self.0, port => port.give_cause(error.to_string())))
    }
}

impl Sealed for AnyPort {}

impl Transport for AnyPort {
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

    forward! {
        fn register(pool: &Pool) -> Result<(), Error>;
        fn connect(peers: &[Address]) -> Result<(), Error>;
        fn request(to: Address, request: Request) -> Result<RequestId, SendError<Request>>;
        fn cancel(id: RequestId) -> Result<(), Error>;
        fn respond(responder: Responder, payload: Payload) -> Result<(), Error>;
        fn deliver(to: Address, delivery: Delivery) -> Result<(), SendError<Delivery>>;
        fn poll(timeout: Option<Duration>) -> Result<Option<Event>, Error>;
        fn begin() -> Result<(), Error>;
        fn finish() -> Result<(), Error>;
        fn collect(collective: Collective, values: &[u64]) -> Result<(), Error>;
        fn close() -> Result<(), Error>;
    }
}
