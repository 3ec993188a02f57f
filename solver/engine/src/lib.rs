//! Solves a section of pentago and all that it depends on, across the ranks of any transport.
//!
//! Slices are solved from the full board down, with two in memory, compressed. The unit of work is a
//! *line*: a row of blocks along one open quadrant's axis. A section's lines come in *stages*, one for
//! each open quadrant. A line reads a row of the next slice's blocks, by request if another rank has
//! them, ORs its moves into what the stage before has carried over, and hands that to the next stage,
//! by delivery if need be. The last stage finishes its blocks, and keeps them.
//!
//! It serves the program `pentago`, and is no stable interface.
//!
//! ```
//! use fabric_backends::{Options, run};
//! use pentago_engine::{Settings, configure, solve};
//!
//! let folder = tempfile::tempdir()?;
//! let (settings, mut options) = (Settings::new("90094444".parse()?, folder.path().into()), Options::default());
//! configure(&mut options.config);
//! let summaries = run(&options, |port| solve(port, &settings, &mut |_progress| {}))?;
//! assert!(summaries[0].root.is_some_and(|(_, wins)| wins.black > 0));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod arena;
mod block;
mod checkpoint;
mod crew;
mod driver;
mod error;
mod flow;
mod forecast;
mod memory;
mod partition;
mod post;
mod preflight;
mod report;
mod results;
mod resume;
mod saving;
mod scribe;
mod settings;
mod share;
mod solve;
mod trace;
mod worker;

pub use error::{Error, Stop};
pub use forecast::{Forecast, SliceForecast};
pub use memory::memory_flag;
pub use report::{Effort, Progress, Summary};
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
