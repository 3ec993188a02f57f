//! Who a rank is, and where its peers are. This crate serves `fabric-backends` and is not for direct use.
//!
//! Each rank publishes one card, with its terms and its ports' addresses, in the launcher's
//! [`Directory`]. A peer's card is looked up on first contact, so start-up does not grow with the
//! square of the job.

mod environment;
mod folder;
mod job;
mod machine;
mod pmi;
mod pmix;
mod spawn;

pub use environment::{Launcher, Place, detect};
pub use job::{Directory, Job, disagreement};
pub use machine::{Adapter, adapters, locked_memory_advice, registration_failure};
pub use spawn::{become_mpirun, spawn};
