//! Runs a program's ranks over threads, MPI, libfabric or UCX.
//!
//! The cargo features `mpi`, `ofi` and `ucx` compile fabrics in, and [`Options`] picks one at run
//! time. [`run`] joins the launcher's job or starts one, and hands each port to the program as a
//! [`Transport`]. This crate re-exports all of `fabric-transport`.
//!
//! ```
//! use fabric_backends::{Error, Event, Options, Request, Transport, run};
//!
//! let mut options = Options::default();
//! options.backend = "local".parse()?;
//! options.ranks = Some(2);
//! let answers = run(&options, |port| {
//!     let me = port.info().address.rank;
//!     port.request((1 - me).into(), Request::new(()))?;
//!     port.finish()?;
//!     let mut answer = None;
//!     loop {
//!         match port.poll(None)? {
//!             Some(Event::Request { responder, .. }) => port.respond(responder, [me as u8].into())?,
//!             Some(Event::Response { result: Ok(payload), .. }) => answer = Some(payload[0]),
//!             Some(Event::Finished) => return Ok::<_, Error>(answer),
//!             _ => {}
//!         }
//!     }
//! })?;
//! assert_eq!(answers, [Some(1), Some(0)]);
//! # Ok::<(), Error>(())
//! ```

mod any;
mod choice;
mod join;
mod options;
#[doc(hidden)]
pub mod raw;
mod run;
mod settled;
mod simulate;
mod tuning;

pub use any::AnyPort;
pub use choice::Backend;
pub use fabric_sim::{Simulation, Statistics};
pub use fabric_transport::{
    Address, Blocking, Buffer, Collective, Config, Counters, Delivery, Error, Event, Failure, Info,
    Payload, Pool, Request, RequestId, Responder, SendError, Shared, Strategy, Traffic, Transport,
    Values, Waker, ignore,
};
pub use join::join;
#[cfg(feature = "mpi")]
pub use join::join_mpi;
pub use options::Options;
pub use run::{is_launched, run};
pub use simulate::{Simulated, simulate};
pub use tuning::Tuning;
