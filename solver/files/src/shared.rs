//! A draft that ranks on several machines write together.
//!
//! Writes to different bytes are not independent on NFS. Its client fills the rest of a page with zeros, and may send
//! the whole page to the server, which erases what another machine has written there. It does not widen a write that
//! is made under `O_DSYNC`. So a shared draft has these rules:
//!
//! 1. Only the draft's creator writes through the cache, and it syncs before any other rank writes.
//! 2. From then on every rank, the creator included, writes through a [`SharedDraft`], in few and large pieces.
//! 3. Once all ranks have written, each reads its pieces back from the server. Of bulk data it reads only the two
//!    ends, where its bytes meet another rank's.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::PathBuf;

use rustix::fs::OFlags;

use crate::{FileError, cache, draft};

/// How much of each end of bulk data is read back: the largest page that a machine may have.
const EDGE_BYTES: u64 = 64 << 10;
/// Each piece of a copy waits for the disk, so pieces are large.
const PIECE_BYTES: u64 = 4 << 20;

/// One rank's access to the draft of a file, with what it expects to find there.
pub struct SharedDraft {
    file: File,
    path: PathBuf,
    /// Offsets, and the bytes that must stand at them.
    expected: Vec<(u64, Vec<u8>)>,
}

impl SharedDraft {
    /// Opens the draft of `path`, which so many ranks write. A rank that is alone writes through the cache.
    pub fn open(path: PathBuf, writers: u32) -> Result<Self, FileError> {
        let flags = if writers > 1 { OFlags::DSYNC } else { OFlags::empty() };
        let draft = draft::name(&path);
        let file = cache::confirmed(&draft, |draft| {
            File::options().write(true).custom_flags(flags.bits() as i32).open(draft)
        });
        let file = file.map_err(|error| FileError::new(&draft, error))?;
        Ok(Self { file, path, expected: Vec::new() })
    }

    fn named<T>(&self, result: io::Result<T>) -> Result<T, FileError> {
        result.map_err(|error| FileError::new(&self.path, error))
    }

    /// Writes bytes that are read back in full.
    pub fn write(&mut self, offset: u64, bytes: Vec<u8>) -> Result<(), FileError> {
        self.named(self.file.write_all_at(&bytes, offset))?;
        self.expected.push((offset, bytes));
        Ok(())
    }

    /// Copies the first `len` bytes of `source` to `offset`. A copy inside the kernel can fail on Lustre, so this
    /// one reads and writes.
    pub fn copy(&mut self, offset: u64, source: &File, len: u64) -> Result<(), FileError> {
        let mut buffer = vec![0; len.min(PIECE_BYTES) as usize];
        for start in (0..len).step_by(PIECE_BYTES as usize) {
            let piece = &mut buffer[..(len - start).min(PIECE_BYTES) as usize];
            self.named(source.read_exact_at(piece, start))?;
            self.named(self.file.write_all_at(piece, offset + start))?;
        }
        self.expect_edges(offset, source, 0..len)
    }

    /// Expects that this range of `source` stands at `offset`, as far as its two ends tell.
    pub fn expect_edges(
        &mut self,
        offset: u64,
        source: &File,
        range: Range<u64>,
    ) -> Result<(), FileError> {
        let edge_bytes = (range.end - range.start).min(EDGE_BYTES);
        for start in [range.start, range.end - edge_bytes] {
            let mut edge = vec![0; edge_bytes as usize];
            self.named(source.read_exact_at(&mut edge, start))?;
            self.expected.push((offset + start - range.start, edge));
        }
        Ok(())
    }

    /// Checks that the file system holds what this rank expects. Every rank must have done its writing.
    pub fn read_back(self) -> Result<(), FileError> {
        self.named(self.file.sync_data())?;
        // Opening makes NFS ask for the file's size again, and dropping the pages makes it ask for the bytes.
        let fresh = self.named(File::open(draft::name(&self.path)))?;
        #[cfg(target_os = "linux")]
        self.named(
            rustix::fs::fadvise(&fresh, 0, None, rustix::fs::Advice::DontNeed).map_err(Into::into),
        )?;
        for (offset, expected) in &self.expected {
            let mut found = vec![0; expected.len()];
            let is_intact = match fresh.read_exact_at(&mut found, *offset) {
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => false,
                read => self.named(read).map(|()| found == *expected)?,
            };
            if !is_intact {
                let cause = format!(
                    "the file system did not keep the {} bytes written at byte {offset}, so the file is not saved",
                    expected.len()
                );
                return Err(FileError::new(&self.path, cause));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Draft;

    /// Writes a header and a copy, has another writer put a zero at `erased`, and reads back.
    fn read_back_after(erased: Option<u64>) -> Result<(), FileError> {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("file");
        let creator = Draft::create(path.clone())?;
        let source = tempfile::tempfile().unwrap();
        source.write_all_at(&vec![7; PIECE_BYTES as usize + 9], 0).unwrap();

        let mut shared = SharedDraft::open(path, 2)?;
        shared.write(10, vec![1; 85])?;
        shared.copy(100, &source, PIECE_BYTES + 5)?;
        assert_eq!(creator.file().metadata().unwrap().len(), PIECE_BYTES + 105);
        if let Some(offset) = erased {
            creator.write(offset, &[0])?;
        }
        shared.read_back()
    }

    #[test]
    fn a_byte_that_another_writer_erases_is_found_in_a_header_and_at_both_ends_of_a_copy() {
        read_back_after(None).unwrap();
        for offset in [10, 94, 100, 4195, PIECE_BYTES + 104] {
            let error = read_back_after(Some(offset)).unwrap_err();
            assert!(error.to_string().contains("did not keep"), "{error}");
        }
    }
}
