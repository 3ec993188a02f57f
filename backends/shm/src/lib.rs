//! The back ends for one node: `shm`, whose ranks are processes, and `local`, whose ranks are threads. Open them through
//! `fabric-backends`.
//!
//! Both keep every port's inbox in one segment of memory. A packet is written there by its sender and read there by its
//! receiver. A large payload is copied once, straight from its sender's memory to its receiver's.
//!
//! | Module | Job |
//! |---|---|
//! | `ring` | A queue of records with one reader |
//! | `segment` | Where each port's rings lie |
//! | `mesh` | One port's ends of those rings, and how a sender wakes a sleeper |
//! | `distance` | Whether a peer is so far away that long records go through memory |
//! | `payloads` | Matching and copying large payloads |
//! | `mates` | What differs between `threads` and `processes` |
//! | `pipe` | Two rings between a server and one client |
//! | `endpoint` | The contract |
//! | `routed` | The rings within a node, beside a fabric between nodes |
//!
//! ```
//! assert_eq!(fabric_shm::open_threads(3, &Default::default())?.len(), 3);
//! # Ok::<(), fabric_contract::Error>(())
//! ```
#![allow(unsafe_code)]

mod distance;
mod endpoint;
mod mates;
mod mesh;
mod payloads;
#[cfg(target_os = "linux")]
mod pipe;
#[cfg(target_os = "linux")]
mod processes;
mod record;
mod ring;
mod routed;
mod segment;
mod threads;

pub use endpoint::{Endpoint, Memory, STRATEGIES};
#[cfg(target_os = "linux")]
pub use pipe::Pipe;
#[cfg(target_os = "linux")]
pub use processes::{Routing, open as open_processes};
pub use routed::Routed;
pub use threads::open as open_threads;
