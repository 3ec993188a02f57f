//! The libfabric back end. Open it through `fabric-backends`.
//!
//! Each port has a reliable datagram endpoint in a domain of its own, so that no two threads share
//! anything. Every operation has its own `fi_context2`, and every buffer lies in a region that is
//! registered whenever the provider asks for that.
//!
//! ```
//! assert!(fabric_ofi::load()?.name.starts_with("libfabric"));
//! # Ok::<(), fabric_contract::Error>(())
//! ```
#![allow(unsafe_code)]

mod card;
mod cma;
mod context;
mod endpoint;
mod info;
mod multi_recv;
mod open;
mod pair;
mod provider;
mod quirks;
mod rail;
mod raw;
mod remote;
mod resources;
mod siblings;
mod status;
mod uuid;

pub use endpoint::Endpoint;
pub use open::{load, open};
pub use pair::PAIRS;
pub use provider::{knows_provider, rdma_provider, strategies};
pub use raw::RawEndpoint;
