//! Index files, which tell other programs where the blocks of a slice file lie.
//!
//! Nothing in an index file says which slice file it was made from, and that of another run has the same length. So
//! blocks are always found through the slice file's own indexes, and an index file is only checked against those.

use std::io::{BufReader, Read};
use std::path::{Path, PathBuf};

use crate::{Draft, FileError, SliceFile, index_entries, index_head};

impl SliceFile {
    /// The bytes of this file's index file: its head, and then a piece for each section.
    fn index_pieces(&self) -> impl Iterator<Item = Result<Vec<u8>, FileError>> {
        let slice = self.sections().first().map_or(0, |section| section.stones());
        let entries =
            (0..self.sections().len()).map(|position| Ok(index_entries(&self.index(position)?)));
        [Ok(index_head(slice))].into_iter().chain(entries)
    }

    /// Whether the file at `path` is exactly this file's index.
    pub fn has_index(&self, path: &Path) -> Result<bool, FileError> {
        let (file, mut left_bytes) = crate::open_file(path)?;
        let mut file = BufReader::new(file);
        for expected in self.index_pieces() {
            let expected = expected?;
            if left_bytes < expected.len() as u64 {
                return Ok(false);
            }
            left_bytes -= expected.len() as u64;
            let mut found = vec![0; expected.len()];
            file.read_exact(&mut found).map_err(|error| FileError::new(path, error))?;
            if found != expected {
                return Ok(false);
            }
        }
        Ok(left_bytes == 0)
    }

    /// Writes this file's index to `path`.
    pub fn write_index(&self, path: PathBuf) -> Result<(), FileError> {
        let draft = Draft::create(path)?;
        let mut offset = 0;
        for piece in self.index_pieces() {
            let piece = piece?;
            draft.write(offset, &piece)?;
            offset += piece.len() as u64;
        }
        draft.finish()
    }
}
