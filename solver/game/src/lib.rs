//! Pentago's positions, and the kernels that solve them backwards from the full board.
//!
//! Positions are grouped into [`Section`]s by the number of stones in each quadrant. A section is a
//! four-dimensional array of [`Node`]s, and a node holds one position under all 256 ways to turn its
//! quadrants, so that a turn of a quadrant is a shift of bits. The [`Kernel`] works on whole nodes.
//!
//! This crate does no I/O, and only [`Midsolve`] starts threads.
//!
//! It serves the program `pentago`, and is no stable interface.
//!
//! ```
//! use pentago_game::Section;
//!
//! let root: Section = "7227 3333".parse()?;
//! assert_eq!(root.standard().to_string(), "33273372");
//! assert_eq!(root.standard().shape(), [420, 10, 420, 10]);
//! # Ok::<(), pentago_game::SectionError>(())
//! ```

mod axis;
mod board;
mod cell;
mod extent;
mod kernel;
mod midsolve;
mod node;
mod quadrant;
mod search;
mod section;
mod symmetry;

pub use board::{Board, BoardError, Location, Move};
pub use cell::Cell;
pub use extent::{BLOCK_SIDE, CELL_NODES, CELL_SIDE, Extent, Grid};
pub use kernel::{Finisher, Isa, Kernel, PACK_SLACK_BYTES, Pass, Tile, max_packed_bytes};
pub use midsolve::Midsolve;
pub use node::{Node, Wins};
pub use search::Search;
pub use section::{Section, SectionError};
