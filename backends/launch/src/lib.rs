//! Who a rank is, and where its peers are. This crate serves `fabric-backends` and is not for direct use.
//!
//! Each rank publishes one card, with its terms and its ports' addresses, in the launcher's
//! directory. A peer's card is looked up on first contact, so start-up does not grow with the
//! square of the job.
//!
//! ```
//! let mut meeting = fabric_launch::Meeting::from(fabric_launch::Job::join(None)?);
//! meeting.meet("colour=red", &[b"here".to_vec()])?;
//! assert_eq!(meeting.job.address(0, 1).unwrap(), b"here");
//! # Ok::<(), fabric_transport::Error>(())
//! ```

mod environment;
mod exit;
mod folder;
mod identity;
mod job;
mod machine;
mod meeting;
mod pmi;
mod pmix;
mod resolver;
mod signals;
mod spawn;
mod starter;
mod supervise;
mod variables;

pub use environment::{Launcher, Place, detect};
pub use exit::exit_now;
pub use identity::{claim_rank, is_inherited as is_child_of_a_rank};
use job::Directory;
pub use job::{Ending, Job, disagreement};
pub use machine::{
    Adapter, adapters, free_shared_memory, has_slingshot, is_near, locked_memory_advice,
    registration_failure, remove_shared_memory_at_exit,
};
pub use meeting::{AllGather, Meeting};
pub use pmix::has_pmix;
pub use resolver::Resolver;
pub use signals::keeping_signal_handlers;
pub use spawn::{spawn, spawn_mpirun};
pub use starter::report_to_starter;
pub use variables::{set_default, set_variable};

/// Locks a mutex whose data stays whole even if its holder panics.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
