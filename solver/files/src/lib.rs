//! The files of a solve, in the formats of Geoffrey Irving's original solver, and this
//! solver's own checkpoints and traces.
//!
//! Every file is written as a [`Draft`], and gets its name only when it is whole. The reader trusts no
//! size that it can work out for itself.
//!
//! It serves the program `pentago`, and is no stable interface.
//!
//! ```
//! use pentago_files::{Compressor, Level};
//! use pentago_game::Node;
//!
//! let blob = Compressor::new("26".parse::<Level>()?).block(&[Node::default(); 512]).to_vec();
//! assert!(blob.starts_with(b"\xfd7zXZ") && blob.len() < 200);
//! # Ok::<(), String>(())
//! ```

#[cfg(target_endian = "big")]
compile_error!("nodes are read and written as little-endian words");

mod cache;
mod checkpoint;
mod compression;
mod deflate;
mod draft;
mod error;
mod filter;
mod folder;
mod index;
mod layout;
mod lock;
mod lookup;
mod npy;
mod reader;
mod shared;
mod survey;
mod trace;

pub use checkpoint::{PartHead, PartReader, PartWriter};
pub use compression::{Compressor, Level};
pub use draft::Draft;
pub use error::FileError;
use error::open_file;
pub use folder::{Entry, Folder};
pub use layout::{
    Blob, index_entries, index_entry_offset, index_head, section_header, section_header_offset,
    slice_head,
};
pub use lock::Rival;
pub use lookup::{Lookup, LookupError};
pub use npy::{Sample, read_counts, read_samples, samples_head, write_counts, write_samples};
pub use reader::SliceFile;
pub use shared::SharedDraft;
pub use survey::Survey;
pub use trace::{Activity, Span, Trace, TraceWriter};
