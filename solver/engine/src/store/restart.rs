//! The slice file that a solve goes on from.

use std::path::Path;

use pentago_files::{Blob, FileError, SliceFile};
use pentago_game::{Node, Section};

use crate::data::local_slice::{BlockId, LocalSlice};
use crate::data::partition::Partition;

/// The slice that a solve goes on from.
pub(crate) struct Restart {
    file: SliceFile,
    /// For each of the slice's sections, its position in the file, and its index if this rank needs it.
    sections: Vec<(usize, Vec<Blob>)>,
}

impl Restart {
    /// Opens the file, and returns it with its slice.
    pub(crate) fn open(
        path: &Path,
        root: Section,
        slices: &[Vec<Section>],
    ) -> Result<(Self, usize), FileError> {
        let file = SliceFile::open(path)?;
        let slice =
            file.sections().first().ok_or_else(|| file.error("it holds no sections"))?.stones();
        if slice <= root.stones() {
            let stones = root.stones();
            return Err(file.error(format!(
                "it holds slice {slice}, and section {root} needs one above {stones}"
            )));
        }
        let mut held: Vec<_> = file.sections().iter().copied().zip(0..).collect();
        held.sort();
        if !held.iter().map(|held| &held.0).eq(&slices[slice]) {
            let lacking = slices[slice].iter().find(|section| !file.sections().contains(section));
            let cause = lacking.map_or("holds other sections too".into(), |section| {
                format!("lacks section {section}")
            });
            return Err(
                file.error(format!("this is not slice {slice} of a solve of {root}: it {cause}"))
            );
        }
        Ok((
            Self { file, sections: held.into_iter().map(|held| (held.1, Vec::new())).collect() },
            slice,
        ))
    }

    /// Reads and checks the indexes of the sections in which this rank has blocks.
    pub(crate) fn read_indexes(
        &mut self,
        partition: &Partition,
        rank: u32,
    ) -> Result<(), FileError> {
        for (section, (position, index)) in self.sections.iter_mut().enumerate() {
            if partition
                .lines_of(rank, section, partition.layouts[section].last_stage())
                .next()
                .is_some()
            {
                *index = self.file.index(*position)?;
            }
        }
        Ok(())
    }

    pub(crate) fn read(
        &self,
        local: &LocalSlice,
        id: BlockId,
        values: &mut [Node],
    ) -> Result<(), FileError> {
        let (position, index) = &self.sections[id.section];
        self.file.read_block(*position, index[local.layout(id).blocks.index(id.block)], values)
    }
}
