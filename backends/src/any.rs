//! A port on whichever back end was chosen at run time.

use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::Duration;

use fabric_contract::Fabric;
use fabric_transport::internal::{Port, Sealed};
use fabric_transport::{Config, Error, Transport};

/// A [`Transport`] on any back end. Each call costs one indirect jump, and below that the protocol is compiled for
/// each back end.
pub struct AnyPort(pub(crate) Port);

impl AnyPort {
    /// Lets `duration` pass on the port's clock without polling, as a computation does. In a simulation this is how a
    /// rank takes its time. Elsewhere the thread sleeps.
    pub fn sleep(&mut self, duration: Duration) {
        self.0.sleep(duration);
    }

    /// Runs the protocol over each endpoint.
    ///
    /// A function that is generic over the program's types must not call this. Each program would then compile the protocol again.
    pub(crate) fn over<B: Fabric + 'static>(
        endpoints: Vec<B>,
        config: &Config,
    ) -> Result<Vec<Self>, Error> {
        Ok(Port::open(endpoints, config)?.into_iter().map(Self).collect())
    }

    /// The ports of a job whose ranks are threads of this process.
    pub(crate) fn of_threads(ranks: u32, config: &Config) -> Result<Vec<Self>, Error> {
        Self::over(fabric_shm::open_threads(ranks, config)?, config)
    }

    /// Runs `body`, and closes the port if it succeeds. A launcher may end this process before it has
    /// spoken, so a port that fails gives the cause to its peers.
    pub(crate) fn serve<T, E: Display + From<Error>>(
        &mut self,
        body: impl FnOnce(&mut Self) -> Result<T, E>,
    ) -> Result<T, E> {
        let result = catch_unwind(AssertUnwindSafe(|| body(self))).unwrap_or_else(|panic| {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
            self.0.give_cause(format!("it panicked: {text}"));
            resume_unwind(panic)
        });
        let result = result.and_then(|result| Ok(self.close().map(|()| result)?));
        result.inspect_err(|error| self.0.give_cause(error.to_string()))
    }
}

impl Sealed for AnyPort {}

impl Transport for AnyPort {
    #[inline]
    fn as_port(&self) -> &Port {
        &self.0
    }

    #[inline]
    fn as_port_mut(&mut self) -> &mut Port {
        &mut self.0
    }
}
