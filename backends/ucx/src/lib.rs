//! The UCX back end. Open it through `fabric-backends`.
//!
//! Each port has a context and a worker of its own, and makes an endpoint when it first sends to a
//! peer. UCX may run a callback inside any call, so callbacks only append to a queue in a `RefCell`.
//!
//! ```
//! assert!(fabric_ucx::load()?.name.starts_with("UCX 1."));
//! # Ok::<(), fabric_contract::Error>(())
//! ```
#![allow(unsafe_code)]

mod agreement;
mod callbacks;
mod endpoint;
mod files;
mod lanes;
mod open;
mod pair;
mod provider;
mod raw;
mod remote;
mod resources;
mod segments;
mod status;

pub use endpoint::Endpoint;
pub use open::{STRATEGIES, load, open};
pub use pair::PAIRS;
pub use provider::rdma_provider;
pub use raw::RawEndpoint;
