//! Checkpoints: a folder with a part for each rank, which holds that rank's blocks as they were in memory.
//!
//! Every block names itself, so a checkpoint does not depend on how blocks were dealt to ranks.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use bytemuck::{Pod, Zeroable};
use pentago_game::Section;

use crate::FileError;

const MAGIC: [u8; 20] = *b"pentago checkpoint \n";
const VERSION: u32 = 1;
/// No packed block is larger.
const MOST_BLOCK_BYTES: u32 = 257 << 10;

/// The start of a part.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct PartHead {
    /// The signature of the solve's standard root.
    pub root: u64,
    /// The blocks in this part.
    pub blocks: u64,
    /// The slice.
    pub slice: u32,
    /// The parts of the checkpoint.
    pub parts: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct BlockHead {
    signature: u64,
    block: u32,
    bytes: u32,
}

fn checksum(pieces: [&[u8]; 2]) -> [u8; 4] {
    let mut hasher = crc32fast::Hasher::new();
    pieces.into_iter().for_each(|piece| hasher.update(piece));
    hasher.finalize().to_le_bytes()
}

/// Writes one part.
pub struct PartWriter {
    path: PathBuf,
    file: BufWriter<File>,
}

impl PartWriter {
    /// Starts a part, which must then get `head.blocks` blocks.
    pub fn create(path: PathBuf, head: PartHead) -> Result<Self, FileError> {
        let file = File::create(&path).map_err(|error| FileError::new(&path, error))?;
        let mut this = Self { path, file: BufWriter::with_capacity(1 << 15, file) };
        this.write([&[&MAGIC[..], &VERSION.to_le_bytes()].concat(), bytemuck::bytes_of(&head)])?;
        Ok(this)
    }

    fn write(&mut self, pieces: [&[u8]; 2]) -> Result<(), FileError> {
        let written = [pieces[0], pieces[1], &checksum(pieces)]
            .into_iter()
            .try_for_each(|piece| self.file.write_all(piece));
        written.map_err(|error| FileError::new(&self.path, error))
    }

    /// Adds the packed block with this row-major index in its section.
    pub fn block(
        &mut self,
        section: Section,
        block: usize,
        packed: &[u8],
    ) -> Result<(), FileError> {
        let head = BlockHead {
            signature: section.signature(),
            block: block as u32,
            bytes: packed.len() as u32,
        };
        self.write([bytemuck::bytes_of(&head), packed])
    }

    /// Waits until the part is on disk.
    pub fn finish(mut self) -> Result<(), FileError> {
        let synced = self.file.flush().and_then(|()| self.file.get_ref().sync_data());
        synced.map_err(|error| FileError::new(&self.path, error))
    }
}

/// Reads one part.
pub struct PartReader {
    path: PathBuf,
    file: BufReader<File>,
    head: PartHead,
    read: u64,
}

impl PartReader {
    /// Opens a part, and checks its head.
    pub fn open(path: &Path) -> Result<Self, FileError> {
        let file = BufReader::new(crate::open_file(path)?.0);
        let mut this = Self { path: path.into(), file, head: PartHead::zeroed(), read: 0 };
        let (start, head): ([u8; 24], PartHead) = (this.take()?, this.take()?);
        let version = u32::from_le_bytes(bytemuck::pod_read_unaligned(&start[20..]));
        if start[..20] != MAGIC {
            return Err(this.error("this is no part of a checkpoint"));
        } else if version != VERSION {
            return Err(
                this.error(format!("it is of version {version}, and only {VERSION} is known"))
            );
        }
        this.check([&start, bytemuck::bytes_of(&head)])?;
        Ok(Self { head, ..this })
    }

    /// What the part says of itself.
    pub fn head(&self) -> PartHead {
        self.head
    }

    /// An error about this part.
    pub fn error(&self, cause: impl std::fmt::Display) -> FileError {
        FileError::new(&self.path, cause)
    }

    fn fill(&mut self, bytes: &mut [u8]) -> Result<(), FileError> {
        self.file.read_exact(bytes).map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => self.error("the file is cut short"),
            _ => self.error(error),
        })
    }

    fn take<T: Pod>(&mut self) -> Result<T, FileError> {
        let mut value = T::zeroed();
        self.fill(bytemuck::bytes_of_mut(&mut value)).map(|()| value)
    }

    fn damage(&self) -> FileError {
        self.error(format!("it is damaged after {} blocks", self.read))
    }

    fn check(&mut self, pieces: [&[u8]; 2]) -> Result<(), FileError> {
        if self.take::<[u8; 4]>()? == checksum(pieces) { Ok(()) } else { Err(self.damage()) }
    }

    /// Puts the next block into `packed`, and returns its section and its row-major index.
    pub fn next(&mut self, packed: &mut Vec<u8>) -> Result<Option<(Section, usize)>, FileError> {
        if self.read == self.head.blocks {
            return if self.take::<u8>().is_err() { Ok(None) } else { Err(self.damage()) };
        }
        let head: BlockHead = self.take()?;
        let is_sane = |section: &Section| {
            (head.block as usize) < section.blocks().count() && head.bytes <= MOST_BLOCK_BYTES
        };
        let section = Section::from_signature(head.signature)
            .ok()
            .filter(is_sane)
            .ok_or_else(|| self.damage())?;
        packed.resize(head.bytes as usize, 0);
        self.fill(packed)?;
        self.check([bytemuck::bytes_of(&head), packed])?;
        self.read += 1;
        Ok(Some((section, head.block as usize)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(path: &Path) -> Result<Vec<(usize, Vec<u8>)>, FileError> {
        let mut reader = PartReader::open(path)?;
        let mut packed = Vec::new();
        let mut blocks = Vec::new();
        while let Some((_, block)) = reader.next(&mut packed)? {
            blocks.push((block, packed.clone()));
        }
        Ok(blocks)
    }

    #[test]
    fn a_part_reads_back_and_every_cut_or_flipped_bit_is_refused() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let blocks = vec![(2, vec![7; 30]), (0, vec![1])];
        let mut writer = PartWriter::create(
            file.path().into(),
            PartHead { root: 1, blocks: 2, slice: 2, parts: 1 },
        )
        .unwrap();
        blocks.iter().for_each(|(block, packed)| {
            writer.block("11000000".parse().unwrap(), *block, packed).unwrap()
        });
        writer.finish().unwrap();
        assert_eq!(read(file.path()).unwrap(), blocks);
        let good = std::fs::read(&file).unwrap();
        for bit in 0..8 * good.len() {
            let mut damaged = good.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            for bytes in [&damaged[..], &good[..bit / 8]] {
                std::fs::write(&file, bytes).unwrap();
                assert!(read(file.path()).is_err(), "bit {bit}");
            }
        }
    }
}
