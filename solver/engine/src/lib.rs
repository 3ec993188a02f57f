//! Solves a section of pentago and all that it depends on, across the ranks of any transport.
//!
//! Slices are solved from the full board down, with two in memory, compressed. The unit of work is a
//! *line*: a row of blocks along one open quadrant's axis. A section's lines come in *stages*, one for
//! each open quadrant. A line reads a row of the next slice's blocks, by request if another rank has
//! them, ORs its moves into what the stage before has carried over, and hands that to the next stage,
//! by delivery if need be. The last stage finishes its blocks, and keeps them.
//!
//! ```no_run
//! use fabric_transport::Transport;
//! use pentago_engine::{Error, Settings, solve};
//!
//! fn rank(port: &mut impl Transport) -> Result<(), Error> {
//!     let settings = Settings::new("81182222".parse().unwrap(), "out".into());
//!     let summary = solve(port, &settings, &mut |_progress| {})?;
//!     println!("{} nodes", summary.nodes);
//!     Ok(())
//! }
//! ```

mod arena;
mod block;
mod driver;
mod error;
mod flow;
mod memory;
mod partition;
mod preflight;
mod report;
mod results;
mod saving;
mod settings;
mod share;
mod solve;
mod talk;
mod worker;

pub use error::Error;
pub use report::{Progress, Summary, Times};
pub use settings::{Codec, Deliveries, Schedule, Settings};
pub use solve::{configure, solve};

/// SplitMix64's output function. Results must not change with the version of a random-number crate.
fn mix(mut word: u64) -> u64 {
    word = word.wrapping_add(0x9e37_79b9_7f4a_7c15);
    word = (word ^ word >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    word = (word ^ word >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    word ^ word >> 31
}

/// Locks a mutex whose data stays whole even if its holder panics.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
