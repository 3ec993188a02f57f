//! A solve's folder, and the names in it.
//!
//! The original's checker rejects names that it does not know, unless they start with `history`. So those
//! of this program's own files that can outlast a solve start so.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use crate::lock::{Lock, Rival};
use crate::{Draft, FileError, cache};

/// The kinds of entry that a folder has one of for each slice, or for each rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Entry {
    /// The counts of a slice.
    Counts,
    /// The samples of a slice.
    Samples,
    /// The values of a slice.
    Slice,
    /// The index of a slice's blocks.
    Index,
    /// The folder of a slice's checkpoint.
    Checkpoint,
    /// The trace of a rank.
    Trace,
}

impl Entry {
    /// All that a solve would be sorry to lose.
    const RESULTS: [Self; 5] =
        [Self::Counts, Self::Samples, Self::Slice, Self::Index, Self::Checkpoint];

    /// What stands before and after the number.
    fn affixes(self) -> (&'static str, &'static str) {
        match self {
            Self::Counts => ("counts-", ".npy"),
            Self::Samples => ("sparse-", ".npy"),
            Self::Slice => ("slice-", ".pentago"),
            Self::Index => ("slice-", ".pentago.index"),
            Self::Checkpoint => ("checkpoint-", ""),
            Self::Trace => ("history-", ".trace"),
        }
    }

    fn number(self, name: &str) -> Option<usize> {
        let digits = name.strip_prefix(self.affixes().0)?.strip_suffix(self.affixes().1)?;
        digits.parse().ok().filter(|number: &usize| number.to_string() == digits)
    }
}

/// The folder of a solve.
pub struct Folder {
    path: PathBuf,
    lock: Option<Lock>,
}

fn named<T>(path: &Path, result: std::io::Result<T>) -> Result<T, FileError> {
    result.map_err(|error| FileError::new(path, error))
}

impl Folder {
    /// A folder to read, or one that another rank has claimed. What other machines have made in it until now is seen.
    pub fn join(path: &Path) -> Self {
        cache::refresh(path);
        Self { path: path.into(), lock: None }
    }

    /// Makes the folder if need be, and checks that it is writable and no other job's. It may hold
    /// results only if it is to `resume`. The drafts of a dead job are removed.
    pub fn claim(path: &Path, resume: bool, rival: Rival) -> Result<Self, FileError> {
        let mut folder = Self::join(path);
        if path.is_file() {
            return Err(FileError::new(path, "this is a file, and results need a folder"));
        }
        named(path, fs::create_dir_all(path))?;
        folder.lock = Some(Lock::take(path, rival)?);
        let names = folder.names()?;
        let is_result =
            |name: &str| Entry::RESULTS.iter().any(|entry| entry.number(name).is_some());
        if let Some(name) = names.iter().find(|name| !resume && is_result(name)) {
            let cause = format!(
                "the folder already holds results, such as {name}: choose another, or give --resume"
            );
            return Err(FileError::new(path, cause));
        }
        for name in names
            .iter()
            .filter(|name| name.strip_suffix(crate::draft::SUFFIX).is_some_and(is_result))
        {
            let draft = path.join(name);
            named(
                &draft,
                if draft.is_dir() { fs::remove_dir_all(&draft) } else { fs::remove_file(&draft) },
            )?;
        }
        Draft::create(folder.file(Entry::Counts, 35))?.write(0, b"a test of the disk")?;
        Ok(folder)
    }

    /// Fails unless the folder is there, and can be read.
    pub fn check_exists(&self) -> Result<(), FileError> {
        named(&self.path, cache::confirmed(&self.path, |path| fs::read_dir(path))).map(drop)
    }

    fn names(&self) -> Result<Vec<String>, FileError> {
        let name = |entry: fs::DirEntry| entry.file_name().to_string_lossy().into_owned();
        named(
            &self.path,
            fs::read_dir(&self.path)
                .and_then(|entries| entries.map(|entry| entry.map(name)).collect()),
        )
    }

    /// Fails if this job was still for so long that another has taken the folder over.
    pub fn check_lock(&self) -> Result<(), FileError> {
        match self.lock.as_ref().is_none_or(Lock::is_held) {
            true => Ok(()),
            false => Err(FileError::new(&self.path, "another solve has taken this folder over")),
        }
    }

    /// The folder itself.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The entry of a slice, or of a rank.
    pub fn file(&self, entry: Entry, number: usize) -> PathBuf {
        let (before, after) = entry.affixes();
        self.path.join(format!("{before}{number}{after}"))
    }

    /// What that entry is called until it is whole.
    pub fn draft(&self, entry: Entry, number: usize) -> PathBuf {
        crate::draft::name(&self.file(entry, number))
    }

    /// The numbers that the folder has an entry for, rising.
    pub fn list(&self, entry: Entry) -> Result<Vec<usize>, FileError> {
        let mut numbers: Vec<_> =
            self.names()?.iter().filter_map(|name| entry.number(name)).collect();
        numbers.sort_unstable();
        Ok(numbers)
    }

    /// A part of a slice's checkpoint.
    pub fn part(&self, slice: usize, part: u32) -> PathBuf {
        self.file(Entry::Checkpoint, slice).join(format!("part-{part}"))
    }

    /// Where that part is written. This makes the checkpoint's draft, if no rank has yet.
    pub fn draft_part(&self, slice: usize, part: u32) -> Result<PathBuf, FileError> {
        let draft = self.draft(Entry::Checkpoint, slice);
        let made = cache::confirmed(&draft, |draft| fs::create_dir_all(draft));
        named(&draft, made).map(|()| draft.join(format!("part-{part}")))
    }

    /// Gives a checkpoint its name, once its parts and all that was named before are on disk.
    pub fn commit_checkpoint(&self, slice: usize) -> Result<(), FileError> {
        let sync = |path: &Path| named(path, File::open(path).and_then(|folder| folder.sync_all()));
        let draft = self.draft(Entry::Checkpoint, slice);
        let path = self.file(Entry::Checkpoint, slice);
        self.check_lock()?;
        sync(&draft).and_then(|()| sync(&self.path))?;
        named(&path, fs::rename(&draft, &path)).and_then(|()| sync(&self.path))
    }

    /// Removes the checkpoint of this slice, if there is one.
    pub fn remove_checkpoint(&self, slice: usize) -> Result<(), FileError> {
        let path = self.file(Entry::Checkpoint, slice);
        if !path.exists() {
            return Ok(());
        }
        named(&self.path, File::open(&self.path).and_then(|folder| folder.sync_all()))?;
        // Half of one must never stand under its name.
        let draft = self.draft(Entry::Checkpoint, slice);
        named(&path, fs::rename(&path, &draft).and_then(|()| fs::remove_dir_all(&draft)))
    }

    /// Removes the checkpoints of higher slices than this, whose own results must be whole.
    pub fn remove_checkpoints_above(&self, slice: usize) -> Result<(), FileError> {
        let mut above = self.list(Entry::Checkpoint)?.into_iter().filter(|&old| old > slice);
        above.try_for_each(|old| self.remove_checkpoint(old))
    }
}
