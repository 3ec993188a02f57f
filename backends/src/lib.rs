//! Runs a program's ranks over threads, MPI, libfabric or UCX.
//!
//! The cargo features `mpi`, `ofi` and `ucx` compile fabrics in, and [`Options`] picks one at run
//! time. [`run`] joins the launcher's job or starts one, and hands each port to the program as a
//! [`Transport`], with the waiting calls of [`Blocking`]. [`join`] is for processes that are already running,
//! and [`simulate`] for tests. The feature `futures` adds `AnyPort::drive`, for calls that are
//! awaited. This crate re-exports the interface of `fabric-transport`.
//!
//! ```
//! use fabric_backends::{AnyPort, Blocking, Error, Event, Options, Request, Transport, run};
//!
//! fn serve(port: &mut AnyPort, event: Event) -> Result<(), Error> {
//!     let Event::Request { payload, responder, .. } = event else { return Ok(()) };
//!     let answer = format!("{} from {}", payload.escape_ascii(), port.info().address);
//!     port.respond(responder, answer.as_str().into())
//! }
//!
//! fn main() -> Result<(), Error> {
//!     run(&Options::default(), |port| {
//!         let me = port.info().address.rank;
//!         let ranks = port.info().ranks;
//!         let answer = port.call_with((me + 1) % ranks, Request::new("hello"), serve)??;
//!         println!("rank {me} got: {}", answer.escape_ascii());
//!         port.finish_with(serve) // Serves until every rank has its answer.
//!     })?;
//!     Ok(())
//! }
//! ```

mod any;
mod choice;
#[cfg(feature = "futures")]
mod futures;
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
#[doc(hidden)]
pub use fabric_launch::exit_now;
pub use fabric_sim::{Simulation, Statistics};
#[cfg(feature = "serde")]
pub use fabric_transport::Serialized;
pub use fabric_transport::{
    Address, Blocking, Buffer, Channel, Collective, Config, Counters, Delivery, Error, Event,
    Failure, Info, OnChannel, Payload, Pool, Request, RequestId, Responder, SendError, Shared,
    Strategy, Traffic, Transport, Values, Waker, ignore,
};
pub use fabric_transport::{
    Among, Collectives, Encoding, Group, Handle, Lease, Lookup, Mailbox, Max, Min, Ordered, Outbox,
    Parts, Pending, Plain, Published, Receiving, Reduction, Sending, Sum, Window,
};
#[cfg(feature = "futures")]
pub use futures::{Client, Incoming};
pub use join::join;
#[cfg(feature = "mpi")]
pub use join::join_mpi;
pub use options::Options;
pub use run::{is_launched, run};
pub use simulate::{Simulated, simulate};
pub use tuning::Tuning;
