//! Everything that a solve writes, and reads back.

pub(crate) mod background;
pub(crate) mod checkpoint;
pub(crate) mod restart;
pub(crate) mod results;
pub(crate) mod resume;
pub(crate) mod saving;
