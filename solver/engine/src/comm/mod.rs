//! A rank's port, as the solver uses it.

pub(crate) mod communicator;
pub(crate) mod trace;
