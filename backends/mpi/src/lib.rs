//! The MPI back end. Open it through `fabric-backends`.
//!
//! Each lane of each port has a communicator of its own, so that no wildcard takes a foreign
//! message. Requests outlive any scope here, so the calls go through `mpi::ffi`.
//!
//! MPI's blocking calls have no deadline. At the start a `JoinTimer` bounds them, and from then on a `Watchdog`. Sends,
//! receives and tests do not block, and are not watched.
//!
//! ```
//! assert!(fabric_mpi::library().contains("MPI"));
//! ```
#![allow(unsafe_code)]

mod alias;
mod collectives;
mod endpoint;
mod guest;
mod kind;
mod open;
mod provider;
mod raw;
mod remote;
mod resources;
mod segments;
#[cfg(target_os = "linux")]
mod signals;
mod status;
mod wildcards;
mod window;

pub use collectives::RawCollectives;
pub use endpoint::Endpoint;
pub use open::{STRATEGIES, World, all_gather, library, linked, open};
pub use raw::{RawEndpoint, Window};
