//! Who a rank is, and where its peers are. This crate serves `fabric-backends` and is not for direct use.
//!
//! Each rank publishes one address record, with its terms and its ports' addresses, in the launcher's
//! directory. A peer's record is looked up on first contact, so start-up does not grow with the
//! square of the job.
//!
//! ```
//! let mut bootstrap = fabric_launch::Bootstrap::from(fabric_launch::Job::join(None)?);
//! bootstrap.exchange("colour=red", &[b"here".to_vec()])?;
//! assert_eq!(bootstrap.job.address(0, 1).unwrap(), b"here");
//! # Ok::<(), fabric_contract::Error>(())
//! ```

mod bootstrap;
mod directory;
mod environment;
mod exit;
mod folder;
mod identity;
mod job;
mod machine;
pub mod mpi_variables;
mod name;
mod node;
mod node_map;
mod pmi;
mod pmix;
mod process;
mod record;
mod resolver;
mod signals;
mod spawn;
mod starter;
mod supervise;
mod threads;
#[cfg(target_os = "linux")]
mod unserved;
mod variables;
mod watchdog;

pub use bootstrap::{AllGather, Bootstrap};
pub use directory::{Ending, JoinTimer, join_timeout, not_joined};
pub use environment::{Launcher, Place};
pub use exit::exit_now;
pub use identity::{claim_rank, detect, is_inherited as is_child_of_a_rank};
pub use job::{Job, disagreement};
pub use machine::{
    Adapter, adapters, cores_of, free_shared_memory, has_slingshot, is_near, locked_memory_advice,
    make_room_for_segments, make_room_for_ucx, open_files_advice, raise_limits,
    registration_failure, remove_at_exit, remove_shared_memory_at_exit, shared_memory_shortage,
};
pub use name::job_name;
pub use node::NodeWatch;
pub use pmix::has_pmix;
pub use process::{Process, is_yama_strict, let_peers_read};
pub use resolver::Resolver;
pub use signals::{
    ignore_hydras_word_of_a_death, keeping_signal_handlers, loading_library,
    remove_signal_handlers_of,
};
pub use spawn::{spawn, spawn_mpirun};
pub use starter::report_to_starter;
pub use threads::spawn_settled;
#[cfg(target_os = "linux")]
pub use unserved::is_same_user;
pub use variables::{set_default, set_variable};
pub use watchdog::{Watchdog, WatchedLibrary};

/// Locks a mutex whose data stays whole even if its holder panics.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
