//! Solves a section of pentago and all that it depends on, across the ranks of any transport.
//!
//! Slices are solved from the full board down, with two in memory, compressed. The unit of work is a
//! *line*: a row of blocks along one open quadrant's axis. A section's lines come in *stages*, one for
//! each open quadrant. A line reads a row of the next slice's blocks, from other ranks if need
//! be, ORs its moves into the *partial result* of the stage before, and hands that to the next stage,
//! by delivery if need be. The last stage finishes its blocks, and keeps them.
//!
//! Each module uses only those before it in this list: `settings`, `error` and `report`; `data`; `plan`; `comm`; `store`;
//! `compute`; `preflight`; `solve`.
//!
//! It serves the program `pentago`, and is no stable interface.
//!
//! ```
//! use fabric_backends::{Options, run};
//! use pentago_engine::{Settings, configure, solve};
//!
//! let folder = tempfile::tempdir()?;
//! let settings = Settings::new("90094444".parse()?, folder.path().into());
//! let mut options = Options::default();
//! configure(&mut options.config);
//! let summaries = run(&options, |port| solve(port, &settings, &mut |_progress| {}))?;
//! assert!(summaries[0].root.is_some_and(|(_, wins)| wins.black > 0));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod comm;
mod compute;
mod data;
mod error;
mod plan;
mod preflight;
mod recovery;
mod report;
mod settings;
mod solve;
mod store;

pub use data::head_start::{HeadStart, Toucher};
pub use error::{Error, Stop};
pub use plan::forecast::{Forecast, SliceForecast};
pub use plan::memory::memory_flag;
pub use recovery::solve;
pub use report::{Effort, Progress, Summary};
pub use settings::{Codec, Deliveries, Input, Schedule, Settings};
pub use solve::configure;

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
