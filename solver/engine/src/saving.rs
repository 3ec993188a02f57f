//! Writing a slice file with all ranks together.
//!
//! Workers compress each block as they finish it, and append it to their rank's spool, so no values
//! wait in memory. Rank 0's spool is the file itself. At the slice's end the others copy theirs in
//! behind it, and each section's index is put together by one rank.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};

use fabric_transport::Collective;
use pentago_files::{self as files, Blob, Compressor, Draft, Entry, FileError, Folder, Level};
use pentago_game::Section;

use crate::Error;
use crate::post::Post;

enum Target {
    /// The slice file and its index file.
    Drafts([Draft; 2]),
    /// A file with no name, in this folder.
    Scratch(File, PathBuf),
}

pub(crate) struct Spool {
    target: Target,
    bytes: AtomicU64,
}

impl Spool {
    pub(crate) fn new(folder: &Folder, rank: u32, sections: &[Section]) -> Result<Self, FileError> {
        let slice = sections[0].stones();
        if rank > 0 {
            let file = tempfile::tempfile_in(folder.path())
                .map_err(|error| FileError::new(folder.path(), error))?;
            return Ok(Self {
                target: Target::Scratch(file, folder.file(Entry::Slice, slice)),
                bytes: 0.into(),
            });
        }
        let [file, index] = [
            Draft::create(folder.file(Entry::Slice, slice))?,
            Draft::create(folder.file(Entry::Index, slice))?,
        ];
        file.write(0, &files::slice_head(sections.len()))?;
        index.write(0, &files::index_head(slice))?;
        Ok(Self {
            target: Target::Drafts([file, index]),
            bytes: files::section_header_offset(sections.len()).into(),
        })
    }

    /// Adds a block's stream. The offset is within the spool.
    pub(crate) fn append(&self, plain_bytes: usize, stream: &[u8]) -> Result<Blob, FileError> {
        let offset = self.bytes.fetch_add(stream.len() as u64, Ordering::Relaxed);
        match &self.target {
            Target::Drafts([file, _]) => file.write(offset, stream)?,
            Target::Scratch(file, path) => {
                file.write_all_at(stream, offset).map_err(|e| FileError::new(path, e))?
            }
        }
        Ok(Blob { plain_bytes: plain_bytes as u64, stream_bytes: stream.len() as u64, offset })
    }

    /// Completes the files. Returns the slice file's size and, on rank 0, the drafts to finish.
    pub(crate) fn complete(
        self,
        post: &mut Post<'_>,
        folder: &Folder,
        sections: &[Section],
        level: Level,
        blobs: &[(usize, usize, Blob)],
    ) -> Result<(u64, Option<[Draft; 2]>), Error> {
        let (rank, ranks, slice) = (post.rank, post.ranks, sections[0].stones());
        let (start, blocks_end) = post.offsets(self.bytes.into_inner())?;
        let records =
            blobs.iter().map(|&(section, block, Blob { plain_bytes, stream_bytes, offset })| {
                (
                    section as u32 % ranks,
                    [section as u64, block as u64, plain_bytes, stream_bytes, start + offset],
                )
            });
        let mut records = post.exchange(records)?;

        let drafts = match self.target {
            Target::Drafts(drafts) => drafts,
            Target::Scratch(spool, _) => {
                let file = Draft::join(folder.file(Entry::Slice, slice))?;
                file.copy(start, &spool)?;
                [file, Draft::join(folder.file(Entry::Index, slice))?]
            }
        };
        records.sort_unstable();
        let (mut rest, mut blocks_before) = (&records[..], 0);
        let (mut compressor, mut indexes) = (Compressor::new(level), Vec::new());
        for (position, section) in sections.iter().enumerate() {
            let blocks = section.blocks().count();
            if position as u32 % ranks == rank {
                let is_whole = |own: &&[[u64; 5]]| {
                    own.iter().zip(0..).all(|(r, block)| r[..2] == [position as u64, block])
                };
                let own = rest
                    .split_off(..blocks)
                    .filter(is_whole)
                    .ok_or_else(|| Error::stray("an index"))?;
                let blob = |&[_, _, plain_bytes, stream_bytes, offset]: &[u64; 5]| Blob {
                    plain_bytes,
                    stream_bytes,
                    offset,
                };
                let blobs: Vec<_> = own.iter().map(blob).collect();
                let (offset, entries) = files::index_entries(blocks_before, &blobs);
                drafts[1].write(offset, &entries)?;
                indexes.push((
                    position,
                    size_of_val(&blobs[..]) as u64,
                    compressor.index(&blobs).to_vec(),
                ));
            }
            blocks_before += blocks as u64;
        }

        let (start, index_bytes) =
            post.offsets(indexes.iter().map(|index| index.2.len() as u64).sum())?;

        let mut offset = blocks_end + start;
        for (position, plain_bytes, stream) in indexes {
            let blob = Blob { plain_bytes, stream_bytes: stream.len() as u64, offset };
            drafts[0].write(offset, &stream)?;
            drafts[0].write(
                files::section_header_offset(position),
                &files::section_header(sections[position], blob),
            )?;
            offset += blob.stream_bytes;
        }
        let drafts = match rank {
            0 => Some(drafts),
            _ => drafts.into_iter().try_for_each(Draft::finish).map(|()| None)?,
        };
        post.collect(Collective::Barrier, &[])?;
        Ok((blocks_end + index_bytes, drafts))
    }
}
