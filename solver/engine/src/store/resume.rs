//! How far the solve in a folder has come.

use pentago_files::{Entry, FileError, Folder, PartReader, SliceFile, Survey};
use pentago_game::Section;

use crate::Settings;
use crate::settings::FULL;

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

    /// The lowest slice that the solve can go on from. It refuses the results of another solve, and a folder with
    /// a gap that going on would leave.
    pub(crate) fn find(folder: &Folder, settings: &Settings) -> Result<Self, FileError> {
        let survey = Survey::of(folder)?;
        check_results(folder, &survey, settings)?;
        let last = settings.last_slice();
        let is_kept = |slice| survey.checkpointed.contains(&slice) || survey.saved.contains(&slice);
        let lowest = (last..FULL)
            .find(|&slice| survey.is_solved(slice) && (slice == last || is_kept(slice)));
        let Some(lowest) = lowest else { return Ok(Self::Afresh) };

        let highest = survey.slices().map_or(lowest, |slices| *slices.end());
        for slice in (lowest..=highest).rev() {
            if let Some(gap) = survey.gap(slice) {
                let remedy = match survey.counted.contains(&slice)
                    && !settings.saves(slice)
                    && survey.indexed.contains(&slice)
                {
                    true => format!("--resume --save {slice} --stop-after {slice}"),
                    false => format!("--resume --stop-after {slice}"),
                };
                return Err(
                    gap.with_advice(format!("Restore it, or compute it again with {remedy}"))
                );
            }
        }
        if lowest == last {
            return Ok(Self::Done);
        }
        if !survey.checkpointed.contains(&lowest) {
            return Ok(Self::Saved(lowest));
        }
        let head = PartReader::open(&folder.part(lowest, 0))?.head();
        if head.root != settings.root.standard().signature() || head.slice as usize != lowest {
            return Err(foreign(folder, Entry::Checkpoint, lowest, settings));
        }
        Ok(Self::Checkpoint(lowest, head.parts))
    }
}

fn foreign(folder: &Folder, entry: Entry, slice: usize, settings: &Settings) -> FileError {
    let cause = format!("it is of a solve of another section than {}", settings.root.standard());
    FileError::new(&folder.file(entry, slice), cause)
}

/// Checks that the folder's results are of this section, and of these settings.
fn check_results(folder: &Folder, survey: &Survey, settings: &Settings) -> Result<(), FileError> {
    let slices = settings.root.standard().descendants();
    let check_sections = |entry, slice: usize, held: &[Section]| {
        let is_own = slices.get(slice).is_some_and(|own| own == held);
        if is_own { Ok(()) } else { Err(foreign(folder, entry, slice, settings)) }
    };
    for &slice in &survey.saved {
        let file = SliceFile::open(&folder.file(Entry::Slice, slice))?;
        check_sections(Entry::Slice, slice, file.sections())?;
    }
    for &slice in &survey.counted {
        let counts = pentago_files::read_counts(&folder.file(Entry::Counts, slice))?;
        let sections: Vec<_> = counts.iter().map(|count| count.0).collect();
        check_sections(Entry::Counts, slice, &sections)?;
        if !survey.is_solved(slice) {
            continue;
        }
        let rows = pentago_files::read_samples(&folder.file(Entry::Samples, slice))?.len();
        let samples = rows / sections.len().max(1);
        let flag = if samples != settings.samples {
            format!("--samples {samples}")
        } else if settings.saves(slice) && !survey.saved.contains(&slice) {
            format!("a --save below {slice}")
        } else {
            continue;
        };
        let cause = format!("slice {slice} was solved with {flag}: resume with the same");
        return Err(FileError::new(folder.path(), cause));
    }
    Ok(())
}

/// Makes the index files agree with the slice files, from which they follow.
pub(crate) fn mend_indexes(folder: &Folder) -> Result<(), FileError> {
    let survey = Survey::of(folder)?;
    for &slice in &survey.saved {
        let file = SliceFile::open(&folder.file(Entry::Slice, slice))?;
        let index = folder.file(Entry::Index, slice);
        if !survey.indexed.contains(&slice) || !file.has_index(&index)? {
            tracing::warn!(
                "{} is missing or is not its slice file's, so it is written again",
                index.display()
            );
            file.write_index(index)?;
        }
    }
    // A job that was killed while it named a slice's files can leave the index alone.
    for &slice in &survey.indexed {
        let index = folder.file(Entry::Index, slice);
        if !survey.saved.contains(&slice) && !survey.counted.contains(&slice) && index.is_file() {
            std::fs::remove_file(&index).map_err(|error| FileError::new(&index, error))?;
        }
    }
    Ok(())
}
