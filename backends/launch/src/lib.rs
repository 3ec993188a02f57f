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
mod folder;
mod job;
mod machine;
mod meeting;
mod pmi;
mod pmix;
mod spawn;

pub use environment::{Launcher, Place, detect};
use job::Directory;
pub use job::{Job, disagreement};
pub use machine::{
    Adapter, adapters, locked_memory_advice, registration_failure, remove_shared_memory_at_exit,
};
pub use meeting::{AllGather, Meeting};
pub use spawn::{spawn, spawn_mpirun};
