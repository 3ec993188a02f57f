//! What a comparison says: as a page, and in the terminal.

mod against_mpi;
mod headline;
mod page;
mod plots;
mod questions;
mod summary;
mod table;

pub(crate) use page::page;
pub(crate) use summary::text;
pub(crate) use table::csv;
