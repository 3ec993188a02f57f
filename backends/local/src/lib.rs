//! The back end whose ranks are threads of one process. Open it through `fabric-backends`.
//!
//! Packets are appended to the receiver's mailbox. A payload is copied once, by the receiver, straight
//! from the sender's buffer.
//!
//! ```
//! assert_eq!(fabric_local::open(3, &Default::default())?.len(), 3);
//! # Ok::<(), fabric_contract::Error>(())
//! ```
#![allow(unsafe_code)]

mod endpoint;
mod open;

pub use endpoint::Endpoint;
pub use open::{STRATEGIES, open};
