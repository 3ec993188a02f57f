//! The back end that simulates a job in one thread, on a virtual clock. Open it through `fabric-backends`.
//!
//! Each port is a coroutine, which is suspended whenever it asks the fabric for anything. One seed decides
//! how the network behaves and who runs next, so it replays a whole run.
#![allow(unsafe_code)]

mod endpoint;
mod network;
mod open;
mod scheduler;

pub use endpoint::Endpoint;
pub use network::{Simulation, Statistics};
pub use open::{STRATEGIES, open};
pub use scheduler::World;
