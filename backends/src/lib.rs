//! Requests, responses and unexpected deliveries between the ranks of a job, over threads, MPI, libfabric or UCX.
//!
//! # A first program
//!
//! [`run`] joins the launcher's job, or starts one. It calls a closure on each rank with a *port*, which is that rank's
//! connection to all others. Here each rank asks the next one a question. `FABRIC_RANKS=3` runs it on three ranks.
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
//!
//! # A tour
//!
//! A port is a [`Transport`]. It sends a [`Request`], which is answered, or a [`Delivery`], which is not. All that arrives is an
//! [`Event`]. [`Blocking`] adds the calls that wait. Each takes a handler for the events that come meanwhile, so that two ranks
//! never wait for each other. A *phase* ends when every port has finished sending and every message has arrived.
//!
//! | To | Use |
//! |---|---|
//! | Call and serve functions with typed arguments | A `Call` and a `Server`, with the feature `serde` |
//! | Serve processes outside the job | [`AnyPort::listen`], and a [`Connection`] |
//! | Go on when a rank is lost | [`Config::outlives_ranks`], and [`Recovery`] |
//! | Send large data with no copy | A [`Pool`] of registered buffers |
//! | Send or read many small items | A [`Mailbox`] or a [`Lookup`] |
//! | Reduce, broadcast or gather | [`Collectives`], over all ports or a [`Group`] |
//! | Send and receive as in MPI | [`Ordered`] |
//! | Put, get and add in a peer's memory | A [`Window`], or a [`Published`] buffer |
//! | Await calls from many tasks | `AnyPort::drive`, with the feature `futures` |
//! | Share a port with a library | A [`Channel`] |
//! | Pick a fabric, or change a limit | [`Options`] and [`Config`] |
//! | Use a back end from another crate | [`Backend::plug_in`] |
//! | Join processes that are already running | [`join`], or `join_mpi` with the feature `mpi` |
//! | Test with delays, reordering and dead ranks | [`simulate`] |
//!
//! # Cargo features
//!
//! With none, ranks are threads or processes of one node. `mpi`, `ofi` and `ucx` add those fabrics, in any combination. `serde` adds
//! typed calls and lets mailboxes carry any serializable type, and `futures` adds the calls that are awaited.
//!
//! This crate re-exports the interface of `fabric-transport`. A library that only uses a port can depend on that alone.

mod any;
mod backend;
mod choice;
#[cfg(target_os = "linux")]
mod clients;
mod errors;
#[cfg(feature = "futures")]
mod futures;
mod join;
mod limits;
mod options;
mod plugged;
#[doc(hidden)]
pub mod raw;
mod resolved;
mod run;
mod simulate;
mod tuning;

pub use any::AnyPort;
pub use backend::Backend;
#[cfg(target_os = "linux")]
#[doc(hidden)]
pub use clients::reread_frames;
#[cfg(target_os = "linux")]
pub use clients::{Carrier, Connection, Listening, StartedRequest};
pub use fabric_contract::Library;
#[doc(hidden)]
pub use fabric_launch::exit_now;
pub use fabric_sim::{Simulation, Statistics};
pub use fabric_transport::{
    Address, Blocking, Buffer, Channel, Collective, Config, Counters, Delivery, Error, Event,
    Failure, Info, IntoMessage, OnChannel, Payload, Pool, Request, RequestId, Responder, SendError,
    Shared, Strategy, Traffic, Transport, Values, Waker, ignore,
};
pub use fabric_transport::{
    Among, Awaiting, Collectives, Encoding, Grid, Group, Handle, Lease, Located, Lookup, Mailbox,
    Max, Min, Ordered, Outbox, Parts, Pending, Pendings, Periodic, Plain, Published, Recovery,
    Reduction, Sendable, Started, Stride, Sum, Window,
};
#[cfg(feature = "serde")]
pub use fabric_transport::{
    Bulk, Call, CallError, Calls, Cause, Content, NoError, Reply, Serialized, Server,
};
#[cfg(feature = "futures")]
pub use futures::{Client, Incoming};
pub use join::join;
#[cfg(feature = "mpi")]
pub use join::join_mpi;
/// The version of the `mpi` crate whose communicators [`join_mpi`] takes.
#[cfg(feature = "mpi")]
pub use mpi;
pub use options::Options;
pub use plugged::Plugged;
pub use run::{is_launched, run};
pub use simulate::{Simulated, simulate};
pub use tuning::Tuning;
