//! What a solve will take, worked out before it starts.

pub(crate) mod forecast;
pub(crate) mod memory;
