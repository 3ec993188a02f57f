//! The MPI back end. Open it through `fabric-backends`.
//!
//! Each channel of each port has a communicator of its own, so that no wildcard takes a foreign
//! message. Requests outlive any scope here, so the calls go through `mpi::ffi`.
#![allow(unsafe_code)]

mod endpoint;
mod open;
mod provider;
mod raw;
mod status;

pub use endpoint::Endpoint;
pub use open::{STRATEGIES, World, library};
pub use raw::{RawEndpoint, Window};
