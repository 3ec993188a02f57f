//! Writing a slice file with all ranks together.
//!
//! Workers compress each block as they finish it, and append it to their rank's spool, so no values wait in memory.
//! Rank 0's spool is the draft of the file itself. At the end of the slice:
//!
//! 1. Rank 0 syncs its spool, and the other ranks copy theirs in behind it.
//! 2. Each section's index is put together by one rank. A rank takes consecutive sections, so that their headers,
//!    their indexes and their entries of the index file are one write each.
//! 3. Every rank reads back what it has written, and only then does rank 0 give the files their names.
//!
//! [`LocalSlicedDraft`] explains why this is safe on NFS.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};

use bytemuck::{Pod, Zeroable};
use pentago_files::{
    self as files, Blob, Compressor, Draft, Entry, FileError, Folder, Level, SharedDraft,
};
use pentago_game::Section;

use crate::Error;
use crate::comm::communicator::Communicator;

/// A slice file and its index file, on rank 0.
struct Drafts {
    slice: Draft,
    index: Draft,
}

enum Target {
    Drafts(Drafts),
    /// A file with no name, and the slice file that its errors are told of.
    Scratch(File, PathBuf),
}

/// One rank's compressed blocks of a slice.
pub(crate) struct Spool {
    target: Target,
    bytes: AtomicU64,
}

/// Where a block lies in the slice file.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Placement {
    section: u64,
    block: u64,
    blob: Blob,
}

/// The files of a slice that all ranks have written, and that the other ranks have read back.
pub(crate) struct Written {
    drafts: Drafts,
    own_writes: [SharedDraft; 2],
}

impl Written {
    /// Reads back what rank 0 has written, and gives the files their names.
    pub(crate) fn publish(self) -> Result<(), FileError> {
        self.own_writes.into_iter().try_for_each(SharedDraft::read_back)?;
        self.drafts.index.finish()?;
        self.drafts.slice.finish()
    }
}

/// Which rank puts together the index of each section. Ranks get runs of sections with about as many blocks each.
struct Indexers {
    /// For each section, the blocks of those before it. Last comes the sum.
    blocks_before: Vec<u64>,
    ranks: u32,
}

impl Indexers {
    fn new(sections: &[Section], ranks: u32) -> Self {
        let mut blocks_before = vec![0];
        for (position, section) in sections.iter().enumerate() {
            blocks_before.push(blocks_before[position] + section.blocks().count() as u64);
        }
        Self { blocks_before, ranks }
    }

    fn rank_of(&self, position: usize) -> u32 {
        let blocks = self.blocks_before[self.blocks_before.len() - 1];
        (self.blocks_before[position] * u64::from(self.ranks) / blocks) as u32
    }
}

/// The indexes of one rank's run of sections.
#[derive(Default)]
struct Indexes {
    /// Their entries in the index file.
    entries: Vec<u8>,
    /// Their compressed streams, end to end.
    streams: Vec<u8>,
    /// Each section, and where its index lies in `streams`.
    sections: Vec<(Section, Blob)>,
}

impl Indexes {
    /// `sections` come with their positions in the slice. `placements` must hold each of their blocks once.
    fn new(
        sections: impl Iterator<Item = (usize, Section)>,
        mut placements: Vec<Placement>,
        level: Level,
    ) -> Result<Self, Error> {
        placements.sort_unstable_by_key(|placement| (placement.section, placement.block));
        let mut placements = placements.into_iter();
        let mut compressor = Compressor::new(level);
        let mut indexes = Self::default();
        for (position, section) in sections {
            let mut blobs = Vec::new();
            for block in 0..section.blocks().count() as u64 {
                match placements.next() {
                    Some(next) if next.section == position as u64 && next.block == block => {
                        blobs.push(next.blob);
                    }
                    _ => return Err(Error::stray("an index")),
                }
            }
            let stream = compressor.index(&blobs);
            let index = Blob {
                plain_bytes: size_of_val(&blobs[..]) as u64,
                stream_bytes: stream.len() as u64,
                offset: indexes.streams.len() as u64,
            };
            indexes.sections.push((section, index));
            indexes.streams.extend_from_slice(stream);
            indexes.entries.extend(files::index_entries(&blobs));
        }
        Ok(indexes)
    }

    /// The sections' headers, if the streams lie at `start` in the slice file.
    fn headers(&self, start: u64) -> Vec<u8> {
        let header = |&(section, index): &(Section, Blob)| {
            files::section_header(section, Blob { offset: start + index.offset, ..index })
        };
        self.sections.iter().flat_map(header).collect()
    }
}

impl Spool {
    pub(crate) fn new(folder: &Folder, rank: u32, sections: &[Section]) -> Result<Self, FileError> {
        let slice = sections[0].stones();
        let path = folder.file(Entry::Slice, slice);
        if rank > 0 {
            let file = tempfile::tempfile_in(folder.path())
                .map_err(|error| FileError::new(folder.path(), error))?;
            return Ok(Self { target: Target::Scratch(file, path), bytes: 0.into() });
        }
        let drafts = Drafts {
            slice: Draft::create(path)?,
            index: Draft::create(folder.file(Entry::Index, slice))?,
        };
        let headers_end = files::section_header_offset(sections.len());
        Ok(Self { target: Target::Drafts(drafts), bytes: headers_end.into() })
    }

    /// Adds a block's stream. The offset is within the spool.
    pub(crate) fn append(&self, plain_bytes: usize, stream: &[u8]) -> Result<Blob, FileError> {
        let offset = self.bytes.fetch_add(stream.len() as u64, Ordering::Relaxed);
        match &self.target {
            Target::Drafts(drafts) => drafts.slice.write(offset, stream)?,
            Target::Scratch(file, path) => {
                file.write_all_at(stream, offset).map_err(|e| FileError::new(path, e))?
            }
        }
        Ok(Blob { plain_bytes: plain_bytes as u64, stream_bytes: stream.len() as u64, offset })
    }

    /// Completes the files. Returns the slice file's size and, on rank 0, the files to publish.
    pub(crate) fn complete(
        self,
        comm: &mut Communicator<'_>,
        folder: &Folder,
        sections: &[Section],
        level: Level,
        blobs: &[(usize, usize, Blob)],
    ) -> Result<(u64, Option<Written>), Error> {
        let slice = sections[0].stones();
        let spool_bytes = self.bytes.into_inner();
        if let Target::Drafts(drafts) = &self.target
            && comm.ranks > 1
        {
            drafts.slice.sync()?;
        }
        // No rank learns where to write before rank 0 has synced.
        let (spool_start, blocks_end) = comm.offsets(spool_bytes)?;
        let mut slice_file = SharedDraft::open(folder.file(Entry::Slice, slice), comm.ranks)?;
        let mut index_file = SharedDraft::open(folder.file(Entry::Index, slice), comm.ranks)?;
        match &self.target {
            Target::Scratch(spool, _) => slice_file.copy(spool_start, spool, spool_bytes)?,
            Target::Drafts(drafts) => {
                let start = files::section_header_offset(sections.len());
                slice_file.expect_edges(start, drafts.slice.file(), start..spool_bytes)?;
                slice_file.write(0, files::slice_head(sections.len()))?;
                index_file.write(0, files::index_head(slice))?;
            }
        }

        let indexers = Indexers::new(sections, comm.ranks);
        let placements = blobs.iter().map(|&(section, block, blob)| {
            let blob = Blob { offset: spool_start + blob.offset, ..blob };
            let placement = Placement { section: section as u64, block: block as u64, blob };
            (indexers.rank_of(section), placement)
        });
        let placements = comm.exchange(placements)?;
        let rank = comm.rank;
        let all = sections.iter().copied().enumerate();
        let mut own = all.filter(|&(position, _)| indexers.rank_of(position) == rank);
        let indexes = Indexes::new(own.clone(), placements, level)?;
        let (index_start, index_bytes) = comm.offsets(indexes.streams.len() as u64)?;
        if let Some((first, _)) = own.next() {
            let start = blocks_end + index_start;
            slice_file.write(files::section_header_offset(first), indexes.headers(start))?;
            slice_file.write(start, indexes.streams)?;
            index_file
                .write(files::index_entry_offset(indexers.blocks_before[first]), indexes.entries)?;
        }
        comm.barrier()?;

        let own_writes = [slice_file, index_file];
        let written = match self.target {
            Target::Drafts(drafts) => Some(Written { drafts, own_writes }),
            Target::Scratch(..) => {
                own_writes.into_iter().try_for_each(SharedDraft::read_back)?;
                None
            }
        };
        comm.barrier()?;
        Ok((blocks_end + index_bytes, written))
    }
}
