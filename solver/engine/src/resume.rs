//! How far the solve in a folder has come.

use pentago_files::{Entry, FileError, Folder, PartReader, SliceFile};
use pentago_game::Section;

use crate::Settings;

/// What a solve goes on from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Start {
    /// Full boards, or the restart file.
    Afresh,
    /// A slice's checkpoint, and its number of parts.
    Checkpoint(usize, u32),
    /// A slice that was saved.
    Saved(usize),
    /// Nothing is left to do.
    Done,
}

impl Start {
    /// As numbers, which are zeros for `Afresh`.
    pub(crate) fn encode(self) -> [u64; 3] {
        match self {
            Self::Afresh => [0; 3],
            Self::Checkpoint(slice, parts) => [1, slice as u64, parts.into()],
            Self::Saved(slice) => [2, slice as u64, 0],
            Self::Done => [3, 0, 0],
        }
    }

    pub(crate) fn decode(numbers: &[u64]) -> Self {
        match *numbers {
            [1, slice, parts] => Self::Checkpoint(slice as usize, parts as u32),
            [2, slice, _] => Self::Saved(slice as usize),
            [3, ..] => Self::Done,
            _ => Self::Afresh,
        }
    }

    /// The lowest slice that the solve can go on from. It refuses the results of another solve.
    pub(crate) fn find(folder: &Folder, settings: &Settings) -> Result<Self, FileError> {
        let (root, last) = (settings.root.standard(), settings.last_slice());
        let (slices, solved, saved) =
            (root.descendants(), folder.list(Entry::Counts)?, folder.list(Entry::Slice)?);
        let foreign = |entry, slice| {
            FileError::new(
                &folder.file(entry, slice),
                format!("it is of a solve of another section than {root}"),
            )
        };
        let check = |entry, slice: usize, held: &[Section]| {
            slices.get(slice).filter(|own| *own == held).ok_or_else(|| foreign(entry, slice))
        };
        for &slice in &saved {
            check(
                Entry::Slice,
                slice,
                SliceFile::open(&folder.file(Entry::Slice, slice))?.sections(),
            )?;
        }
        for &slice in &solved {
            let counts = pentago_files::read_counts(&folder.file(Entry::Counts, slice))?;
            let sections = check(
                Entry::Counts,
                slice,
                &counts.iter().map(|count| count.0).collect::<Vec<_>>(),
            )?
            .len();
            let samples = pentago_files::read_samples(&folder.file(Entry::Samples, slice))?.len()
                / sections.max(1);
            let flag = if samples != settings.samples {
                format!("--samples {samples}")
            } else if settings.saves(slice) && !saved.contains(&slice) {
                format!("a --save below {slice}")
            } else {
                continue;
            };
            return Err(FileError::new(
                folder.path(),
                format!("slice {slice} was solved with {flag}: resume with the same"),
            ));
        }
        if solved.contains(&last) {
            return Ok(Self::Done);
        }
        let lowest = |slices: &[usize]| {
            slices.iter().copied().find(|slice| *slice > last && solved.contains(slice))
        };
        match (lowest(&folder.list(Entry::Checkpoint)?), lowest(&saved)) {
            (Some(slice), saved) if saved.is_none_or(|saved| slice <= saved) => {
                let head = PartReader::open(&folder.part(slice, 0))?.head();
                let is_own = (head.root, head.slice as usize) == (root.signature(), slice);
                is_own
                    .then_some(Self::Checkpoint(slice, head.parts))
                    .ok_or_else(|| foreign(Entry::Checkpoint, slice))
            }
            (_, saved) => Ok(saved.map_or(Self::Afresh, Self::Saved)),
        }
    }
}
