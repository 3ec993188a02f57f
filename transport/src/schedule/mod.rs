//! The algorithms of collectives, each written once.
//!
//! An algorithm is an `async` function of a [`Team`], which sends and receives over [`Wires`]. A blocking call gives it
//! wires that wait in place, so it runs to its end on the caller's stack, and may borrow. A `start_` call gives it wires
//! that suspend it, and the engine resumes it during any other call.
//!
//! Every algorithm starts with an [exchange](opening) in which the members compare their [`CollectiveCall`]s. So
//! a mismatch is always found, and no member ends before all have begun. Short data travels in that exchange, and
//! needs nothing more. Longer data follows it in chunks.
//!
//! An argument that is wrong is refused only after that exchange. So either all members refuse it, which harms nothing,
//! or the job fails.

mod all_to_all;
mod binomial;
mod call;
#[cfg(test)]
mod costs;
mod locality;
mod movement;
mod opening;
mod parts;
mod reducing;
mod reduction;
mod team;
mod wires;

pub(crate) use call::{CollectiveCall, Intent, Kind};
pub(crate) use locality::Locality;
pub use parts::Parts;
pub use reduction::{Located, Max, Min, Reduction, Sum};
pub(crate) use team::{Roster, Scratch, Team};
pub(crate) use wires::{Directly, Leaving, Pieces, Received, Wires};
