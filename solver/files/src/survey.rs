//! What a folder holds of each slice, and what it lacks. `verify` and `--resume` both go by this.
//!
//! A folder is whole if every slice from its lowest to its highest is. A slice is whole if it has its counts, its
//! samples, and the slice file of any index. Folders of published results have no samples, or only slice files, so a
//! kind of file that no slice has is not missed. A restart file may stand alone above the rest.

use std::ops::RangeInclusive;
use std::path::PathBuf;

use crate::{Entry, FileError, Folder};

/// The stones of a full board. Higher numbers in a name are no slices.
const LAST_SLICE: usize = 36;

/// The slices that a folder has each kind of entry for, rising.
pub struct Survey {
    folder: PathBuf,
    /// The slices with counts.
    pub counted: Vec<usize>,
    sampled: Vec<usize>,
    /// The slices with a slice file.
    pub saved: Vec<usize>,
    /// The slices with an index file.
    pub indexed: Vec<usize>,
    /// The slices with a checkpoint.
    pub checkpointed: Vec<usize>,
}

impl Survey {
    /// Lists the folder. No file is opened.
    pub fn of(folder: &Folder) -> Result<Self, FileError> {
        let list = |entry| {
            let mut slices = folder.list(entry)?;
            slices.retain(|&slice| slice <= LAST_SLICE);
            Ok::<_, FileError>(slices)
        };
        Ok(Self {
            folder: folder.path().into(),
            counted: list(Entry::Counts)?,
            sampled: list(Entry::Samples)?,
            saved: list(Entry::Slice)?,
            indexed: list(Entry::Index)?,
            checkpointed: list(Entry::Checkpoint)?,
        })
    }

    /// From the lowest slice that has any entry to the highest.
    pub fn slices(&self) -> Option<RangeInclusive<usize>> {
        let lists = [&self.counted, &self.sampled, &self.saved, &self.indexed, &self.checkpointed];
        let all = lists.into_iter().flatten().copied();
        Some(all.clone().min()?..=all.max()?)
    }

    /// The first file that keeps this slice from being whole.
    pub fn gap(&self, slice: usize) -> Option<FileError> {
        let missing = |entry, cause| {
            Some(FileError::new(&Folder::join(&self.folder).file(entry, slice), cause))
        };
        let is_saved = self.saved.contains(&slice);
        let is_sampled = self.sampled.contains(&slice);
        let is_highest = self.slices().is_some_and(|slices| slice == *slices.end());
        let stands_alone = is_saved && !is_sampled && (is_highest || self.counted.is_empty());

        if self.indexed.contains(&slice) && !is_saved {
            return missing(Entry::Slice, "it is missing, though its index is there");
        }
        if !self.counted.contains(&slice) {
            return if stands_alone { None } else { missing(Entry::Counts, "it is missing") };
        }
        if !is_sampled && !self.sampled.is_empty() {
            return missing(Entry::Samples, "it is missing");
        }
        None
    }

    /// Whether the slice has been computed, and has all its files.
    pub fn is_solved(&self, slice: usize) -> bool {
        self.counted.contains(&slice) && self.gap(slice).is_none()
    }
}
