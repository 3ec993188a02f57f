//! Reading slice files: whole slices, and single sections of version 2 or 3.

use std::fmt::Display;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use bytemuck::Pod;
use pentago_game::{Node, Section};

use crate::layout::{
    SECTION_MAGIC, SLICE_MAGIC, SectionHeader, SliceHead, VERSION, section_header_offset,
};
use crate::{Blob, FileError, compression, filter};

/// The largest slice has 8,239 standard sections.
const MOST_SECTIONS: u32 = 1 << 16;

const LEAST_STREAM_BYTES: u64 = 8;

/// An open slice file. Any thread can read from it.
pub struct SliceFile {
    path: PathBuf,
    file: File,
    bytes: u64,
    sections: Vec<Section>,
    headers: Vec<SectionHeader>,
}

impl SliceFile {
    /// Opens a file, and checks its headers.
    pub fn open(path: &Path) -> Result<Self, FileError> {
        let (file, bytes) = crate::open_file(path)?;
        let mut this = Self { path: path.into(), file, bytes, sections: vec![], headers: vec![] };
        this.headers = match this.read::<[u8; 20]>(0, 1).map(|magic| magic[0]) {
            Ok(SECTION_MAGIC) => this.read(0, 1)?,
            Ok(SLICE_MAGIC) => {
                let SliceHead { version, sections, header_bytes, .. } = this.read(0, 1)?[0];
                if version != VERSION {
                    return Err(this.error(format!(
                        "it is of version {version}, and only {VERSION} is known"
                    )));
                } else if header_bytes as usize != size_of::<SectionHeader>()
                    || sections > MOST_SECTIONS
                {
                    return Err(this.error("its header is damaged"));
                }
                let headers: Vec<SectionHeader> =
                    this.read(section_header_offset(0), sections as usize)?;
                if headers.iter().any(|header| header.version == 2) {
                    return Err(this.error("a header is damaged"));
                }
                headers
            }
            _ => return Err(this.error("this is not a pentago slice file")),
        };
        this.sections =
            this.headers.iter().map(|header| this.check(header)).collect::<Result<_, _>>()?;
        Ok(this)
    }

    /// An error about this file.
    pub fn error(&self, cause: impl Display) -> FileError {
        FileError::new(&self.path, cause)
    }

    fn check(&self, header: &SectionHeader) -> Result<Section, FileError> {
        let SectionHeader { version, finished, signature, filter, index, .. } = *header;
        let section =
            Section::from_signature(signature).map_err(|_| self.error("a header is damaged"))?;
        let fault = if finished == 0 {
            "was never finished".into()
        } else if !(2..=VERSION).contains(&version) {
            format!("is of version {version}, and only 2 and {VERSION} are known")
        } else if filter > 1 {
            format!("has filter {filter}, and only 0 and 1 are known")
        } else if *header
            != (SectionHeader { version, filter, ..SectionHeader::new(section, index) })
        {
            "has a damaged header".into()
        } else {
            return self
                .check_blob(index, section.blocks().count() * size_of::<Blob>())
                .map(|()| section);
        };
        Err(self.error(format!("section {section} {fault}")))
    }

    fn check_range(&self, offset: u64, bytes: u64) -> Result<(), FileError> {
        if offset.saturating_add(bytes) <= self.bytes {
            return Ok(());
        }
        Err(self.error(format!(
            "the file is cut short: it ends at byte {}, within its data",
            self.bytes
        )))
    }

    fn check_blob(&self, blob: Blob, plain_bytes: usize) -> Result<(), FileError> {
        if blob.plain_bytes != plain_bytes as u64 || blob.stream_bytes > 2 * blob.plain_bytes + 1024
        {
            return Err(self.error(format!("the stream at byte {} has a wrong size", blob.offset)));
        }
        self.check_range(blob.offset, blob.stream_bytes)
    }

    fn read<T: Pod>(&self, offset: u64, count: usize) -> Result<Vec<T>, FileError> {
        self.check_range(offset, (count * size_of::<T>()) as u64)?;
        let mut items = bytemuck::zeroed_vec(count);
        self.file
            .read_exact_at(bytemuck::cast_slice_mut(&mut items), offset)
            .map_err(|e| self.error(e))?;
        Ok(items)
    }

    fn inflate<T: Pod>(&self, blob: Blob, items: &mut [T]) -> Result<(), FileError> {
        self.check_blob(blob, size_of_val(items))?;
        let stream = self.read(blob.offset, blob.stream_bytes as usize)?;
        compression::decompress(&stream, bytemuck::cast_slice_mut(items)).map_err(|error| {
            self.error(format!("the stream at byte {} is damaged: {error}", blob.offset))
        })
    }

    /// The file's sections, in its order.
    pub fn sections(&self) -> &[Section] {
        &self.sections
    }

    /// Where each block of the section at `position` lies, in row-major order. All lie in the file.
    pub fn index(&self, position: usize) -> Result<Vec<Blob>, FileError> {
        let blocks = self.sections[position].blocks();
        // Each block takes some bytes of the file, so a small file cannot ask for a large index.
        self.check_range(0, LEAST_STREAM_BYTES * blocks.count() as u64)?;
        let mut blobs = bytemuck::zeroed_vec(blocks.count());
        self.inflate(self.headers[position].index, &mut blobs)?;
        for (&blob, block) in blobs.iter().zip(blocks.extents()) {
            self.check_blob(blob, block.nodes() * size_of::<Node>())?;
        }
        Ok(blobs)
    }

    /// Fills `values` with a block of the section at `position`: black's wins, and white's.
    pub fn read_block(
        &self,
        position: usize,
        blob: Blob,
        values: &mut [Node],
    ) -> Result<(), FileError> {
        self.inflate(blob, values)?;
        if self.headers[position].filter == 1 {
            filter::uninterleave(values);
        }
        // No checksum covers the header's filter, but the wrong one makes both sides win.
        match values.iter().all(Node::is_disjoint) {
            true => Ok(()),
            false => {
                Err(self
                    .error(format!("the block at byte {} or its header is damaged", blob.offset)))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Compressor, slice_head};

    fn values() -> Vec<Node> {
        let mut random = fastrand::Rng::with_seed(1);
        (0..18)
            .map(|_| {
                Node(
                    [0xf0f0, 0x0f00_0f0f_0000_0f0f]
                        .map(|mask| [0; 4].map(|_| random.u64(..) & mask)),
                )
            })
            .collect()
    }

    /// A file of section 11000000, whose 18 nodes make three blocks.
    fn file(level: &str, bare: bool, version: u32, filter: u32) -> Vec<u8> {
        let section = "11000000".parse().unwrap();
        let mut compressor = Compressor::new(level.parse().unwrap());
        let mut bytes = if bare { vec![] } else { slice_head(1) };
        let header_at = bytes.len();
        bytes.resize(header_at + size_of::<SectionHeader>(), 0);
        let mut append = |plain_bytes: usize, stream: &[u8]| {
            let blob = Blob {
                plain_bytes: plain_bytes as u64,
                stream_bytes: stream.len() as u64,
                offset: bytes.len() as u64,
            };
            bytes.extend(stream);
            blob
        };
        // The compressor always interleaves, so filter 0 is made by undoing that beforehand.
        let mut stored = values();
        if filter == 0 {
            filter::uninterleave(&mut stored);
        }
        let blobs: Vec<_> = stored
            .chunks(8)
            .map(|block| append(size_of_val(block), compressor.block(block)))
            .collect();
        let index = append(size_of_val(&blobs[..]), compressor.index(&blobs));
        let mut header = SectionHeader::new(section, index);
        header.version = version;
        header.filter = filter;
        bytes[header_at..][..size_of::<SectionHeader>()]
            .copy_from_slice(bytemuck::bytes_of(&header));
        bytes
    }

    fn read(bytes: &[u8]) -> Result<Vec<Node>, FileError> {
        let saved = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&saved, bytes).unwrap();
        let file = SliceFile::open(saved.path())?;
        let mut nodes = vec![Node::default(); 18];
        if file.sections() != ["11000000".parse().unwrap()] {
            return Err(file.error("other sections"));
        }
        for (blob, block) in file.index(0)?.into_iter().zip(nodes.chunks_mut(8)) {
            file.read_block(0, blob, block)?;
        }
        Ok(nodes)
    }

    #[test]
    fn every_form_of_file_gives_the_same_nodes() {
        for level in ["0", "1", "9", "20", "26"] {
            for (bare, version, filter) in
                [(false, 3, 1), (false, 3, 0), (true, 3, 1), (true, 2, 0), (true, 2, 1)]
            {
                assert_eq!(read(&file(level, bare, version, filter)).unwrap(), values());
            }
        }
    }

    #[test]
    fn a_file_that_is_cut_anywhere_is_refused() {
        let bytes = file("6", false, 3, 1);
        for len in 20..bytes.len() {
            assert!(read(&bytes[..len]).unwrap_err().to_string().contains("cut short"), "at {len}");
        }
    }

    #[test]
    fn a_flipped_bit_never_changes_the_nodes_silently() {
        for level in ["6", "26"] {
            let bytes = file(level, false, 3, 1);
            for at in 0..bytes.len() {
                let mut damaged = bytes.clone();
                damaged[at] ^= 1 << (at % 8);
                assert!(
                    read(&damaged).ok().is_none_or(|nodes| nodes == values()),
                    "level {level}, byte {at}"
                );
            }
        }
    }
}
