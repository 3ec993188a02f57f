//! What a comparison says: as a page, and in the terminal.

mod page;
mod plots;
mod questions;
mod summary;

pub(crate) use page::page;
pub(crate) use summary::text;
