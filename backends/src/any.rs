//! A port on whichever back end was chosen at run time.

use std::time::{Duration, Instant};

use fabric_transport::backend::{Port, Sealed};
use fabric_transport::{
    Address, Collective, Counters, Delivery, Error, Event, Info, Payload, Pool, Request, RequestId,
    Responder, SendError, Transport, Waker,
};

pub(crate) enum Inner {
    Local(Box<Port<fabric_local::Endpoint>>),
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
    pub(crate) fn give_cause(&mut self, cause: String) {
        dispatch!(&mut self.0, port => port.give_cause(cause));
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
