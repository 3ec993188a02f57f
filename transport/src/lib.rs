//! Requests, responses and unexpected deliveries between the ranks of a job, over any fabric.
//!
//! Programs are written against [`Transport`]. Its protocol (credit, rendezvous, phases, collectives,
//! liveness) is written once, in this crate, above a thin contract that each fabric fulfils. The
//! crate `fabric-backends` opens transports.
//!
//! ```
//! use fabric_transport::{Blocking, Error, Event, Request, Transport, ignore};
//!
//! /// Asks the next rank for its number, and serves others until all are done.
//! fn ask(port: &mut impl Transport) -> Result<u8, Error> {
//!     let me = port.info().address.rank;
//!     let ranks = port.info().ranks;
//!     port.request_with((me + 1) % ranks, Request::new(()), ignore)?;
//!     port.finish()?;
//!     let mut answer = 0;
//!     loop {
//!         match port.poll(None)? {
//!             Some(Event::Request { responder, .. }) => port.respond(responder, [me as u8].into())?,
//!             Some(Event::Response { result: Ok(payload), .. }) => answer = payload[0],
//!             Some(Event::Finished) => return Ok(answer),
//!             _ => {}
//!         }
//!     }
//! }
//! ```

// The layers, from the bottom. Each imports only those before it, and the contract.
mod waker;

mod buffer;

mod message;

mod protocol;

mod link;

mod schedule;

mod engine;

mod port;

mod patterns;

/// What `fabric-backends` and the fuzzer need beside the interface.
#[doc(hidden)]
pub mod internal {
    pub use crate::buffer::with_small_pages;
    pub use crate::engine::clients::{ClientService, FromClient};
    pub use crate::link::unless_exiting;
    pub use crate::port::{Port, Sealed};
    pub use crate::protocol::CLIENT_TICKET;
    pub use crate::protocol::wire::reread;
}

pub use buffer::{Buffer, Payload, Pool, Shared};
pub use engine::remote::Handle;
pub use fabric_contract::{Address, Config, Error, Failure, Strategy};
pub use message::channel::Channel;
pub use message::collective::{Collective, Values};
pub use message::counters::{Counters, Traffic};
pub use message::event::{Event, Responder};
pub use message::into_message::IntoMessage;
pub use message::outgoing::{Delivery, Request, RequestId, SendError};
pub use message::sendable::Sendable;
pub use patterns::{
    Among, Collectives, Encoding, Grid, Group, Lease, Lookup, Mailbox, Ordered, Outbox, Periodic,
    Plain, Published, Recovery, Stride, Window,
};
#[doc(hidden)]
pub use patterns::{Batching, Handler};
#[cfg(feature = "serde")]
pub use patterns::{
    Bulk, Call, CallError, Calls, Cause, Content, NoError, Reply, Serialized, Server,
};
pub use port::{
    Awaiting, Blocking, Info, OnChannel, Pending, Pendings, Started, Transport, ignore,
};
pub use schedule::{Located, Max, Min, Parts, Reduction, Sum};
pub use waker::Waker;
