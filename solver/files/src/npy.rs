//! Counts and samples, as NumPy arrays of `<u8`.

use std::path::PathBuf;

use pentago_game::{Section, Wins};

use crate::{Draft, FileError};

/// A node's board, then black's 256 bits, then white's.
pub type Sample = [u64; 9];

fn write<const COLUMNS: usize>(path: PathBuf, rows: &[[u64; COLUMNS]]) -> Result<(), FileError> {
    // Version 1.0: a magic, the header's length, and a header that pads the whole to 128 bytes.
    let shape = format!(
        "{{'descr': '<u8', 'fortran_order': False, 'shape': ({}, {COLUMNS}), }}",
        rows.len()
    );
    let head = [b"\x93NUMPY\x01\x00\x76\x00", format!("{shape:<117}\n").as_bytes()].concat();
    let draft = Draft::create(path)?;
    draft.write(0, &head)?;
    draft.write(head.len() as u64, bytemuck::cast_slice(rows))?;
    draft.finish()
}

/// Writes each section's signature, black's wins, white's wins and positions.
pub fn write_counts(path: PathBuf, counts: &[(Section, Wins)]) -> Result<(), FileError> {
    let row = |(section, wins): &(Section, Wins)| {
        [section.signature(), wins.black, wins.white, section.positions()]
    };
    write(path, &counts.iter().map(row).collect::<Vec<_>>())
}

/// Writes samples.
pub fn write_samples(path: PathBuf, samples: &[Sample]) -> Result<(), FileError> {
    write(path, samples)
}
