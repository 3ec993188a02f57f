//! Blocks: how they are packed, where they live, and which rank has which.

pub(crate) mod arena;
pub(crate) mod block;
pub(crate) mod head_start;
pub(crate) mod local_slice;
pub(crate) mod partition;
