//! The threads of a rank, and how they get through a slice.

pub(crate) mod driver;
pub(crate) mod leases;
pub(crate) mod outbox;
pub(crate) mod pool;
pub(crate) mod scheduler;
pub(crate) mod throttle;
pub(crate) mod worker;
