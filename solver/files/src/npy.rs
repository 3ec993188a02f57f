//! Counts and samples, as NumPy arrays of `<u8`.

use std::io::Read;
use std::path::{Path, PathBuf};

use pentago_game::{Section, Wins};

use crate::{Draft, FileError};

/// A node's board, then black's 256 bits, then white's.
pub type Sample = [u64; 9];

/// Version 1.0: a magic, the header's length, and a header that pads the whole to 128 bytes.
fn head(rows: usize, columns: usize) -> Vec<u8> {
    let shape =
        format!("{{'descr': '<u8', 'fortran_order': False, 'shape': ({rows}, {columns}), }}");
    [b"\x93NUMPY\x01\x00\x76\x00", format!("{shape:<117}\n").as_bytes()].concat()
}

/// What stands before so many samples in their file.
pub fn samples_head(rows: usize) -> Vec<u8> {
    head(rows, size_of::<Sample>() / size_of::<u64>())
}

fn write<const COLUMNS: usize>(path: PathBuf, rows: &[[u64; COLUMNS]]) -> Result<(), FileError> {
    let head = head(rows.len(), COLUMNS);
    let draft = Draft::create(path)?;
    draft.write(0, &head)?;
    draft.write(head.len() as u64, bytemuck::cast_slice(rows))?;
    draft.finish()
}

fn read<const COLUMNS: usize>(path: &Path) -> Result<Vec<[u64; COLUMNS]>, FileError> {
    let (mut file, size) = crate::open_file(path)?;
    let error = |cause: &dyn std::fmt::Display| FileError::new(path, cause);
    let mut start = [0; 10];
    let foreign = || error(&format!("this is no NumPy array of {COLUMNS} columns of <u8"));
    file.read_exact(&mut start)
        .ok()
        .filter(|()| start.starts_with(b"\x93NUMPY\x01\x00"))
        .ok_or_else(foreign)?;
    let mut head = vec![0; u16::from_le_bytes([start[8], start[9]]).into()];
    file.read_exact(&mut head).map_err(|_| foreign())?;
    let data_bytes = size.saturating_sub(10 + head.len() as u64);
    let head = String::from_utf8_lossy(&head).replace([' ', '\n'], "");
    let shape = head
        .strip_prefix("{'descr':'<u8','fortran_order':False,'shape':(")
        .and_then(|rest| rest.split_once(')'));
    let rows = shape.filter(|(_, end)| ["}", ",}"].contains(end)).and_then(|(shape, _)| {
        shape.trim_end_matches(',').strip_suffix(&format!(",{COLUMNS}"))?.parse::<u64>().ok()
    });
    let rows = rows.ok_or_else(foreign)?;
    if rows.checked_mul(8 * COLUMNS as u64) != Some(data_bytes) {
        return Err(error(&format!(
            "it should hold {rows} rows, but has {data_bytes} bytes of them"
        )));
    }
    let mut rows = bytemuck::zeroed_vec(rows as usize);
    file.read_exact(bytemuck::cast_slice_mut(&mut rows))
        .map(|()| rows)
        .map_err(|cause| error(&cause))
}

/// Reads counts, and checks that each section has its number of positions and no more wins than that.
pub fn read_counts(path: &Path) -> Result<Vec<(Section, Wins)>, FileError> {
    let row = |(row, [signature, black, white, positions]): (usize, [u64; 4])| {
        let is_sane = |section: &Section| {
            section.positions() == positions && black.saturating_add(white) <= positions
        };
        let section = Section::from_signature(signature).ok().filter(is_sane);
        Ok((
            section.ok_or_else(|| FileError::new(path, format!("row {row} is damaged")))?,
            Wins { black, white },
        ))
    };
    read(path)?.into_iter().enumerate().map(row).collect()
}

/// Reads samples.
pub fn read_samples(path: &Path) -> Result<Vec<Sample>, FileError> {
    read(path)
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
