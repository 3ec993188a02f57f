//! The back end that simulates a job in one thread, on a virtual clock. Open it through `fabric-backends`.
//!
//! Each port is a coroutine, which is suspended whenever it asks the fabric for anything. One seed decides
//! how the network behaves and who runs next, so it replays a whole run.
//!
//! ```
//! let (_endpoints, world) = fabric_sim::open(2, &Default::default(), &fabric_sim::Simulation::new(1))?;
//! assert_eq!(world.run([0, 1].map(|port| move || port + 5))?.0, [5, 6]);
//! # Ok::<(), fabric_contract::Error>(())
//! ```
#![allow(unsafe_code)]

mod endpoint;
mod network;
mod open;
mod scheduler;

pub use endpoint::Endpoint;
pub use network::{Simulation, Statistics};
pub use open::{STRATEGIES, open};
pub use scheduler::World;
