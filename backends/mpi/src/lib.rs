//! The MPI back end. Open it through `fabric-backends`.
//!
//! Each lane of each port has a communicator of its own, so that no wildcard takes a foreign
//! message. Requests outlive any scope here, so the calls go through `mpi::ffi`.
//!
//! ```
//! assert!(fabric_mpi::library().contains("MPI"));
//! ```
#![allow(unsafe_code)]

mod collectives;
mod endpoint;
mod open;
mod provider;
mod raw;
mod remote;
mod resources;
mod status;

pub use collectives::RawCollectives;
pub use endpoint::Endpoint;
pub use open::{STRATEGIES, World, all_gather, library, open};
pub use raw::{RawEndpoint, Window};
