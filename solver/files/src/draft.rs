//! A file that takes its name only when it is whole.

use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use crate::FileError;

/// `NAME.draft`, on its way to being `NAME`. Its creator removes it if it is dropped unpublished.
pub struct Draft {
    file: File,
    path: PathBuf,
    draft: PathBuf,
    owned: bool,
}

pub(crate) const SUFFIX: &str = ".draft";

pub(crate) fn name(path: &Path) -> PathBuf {
    let mut draft = path.as_os_str().to_owned();
    draft.push(SUFFIX);
    draft.into()
}

impl Draft {
    fn open(path: PathBuf, owned: bool) -> Result<Self, FileError> {
        let draft = name(&path);
        let file = File::options().write(true).create(owned).truncate(owned).open(&draft);
        let file = file.map_err(|error| FileError::new(&draft, error))?;
        Ok(Self { file, path, draft, owned })
    }

    /// Starts the file that will be `path`.
    pub fn create(path: PathBuf) -> Result<Self, FileError> {
        Self::open(path, true)
    }

    /// Opens the draft of `path` that another rank has created.
    pub fn join(path: PathBuf) -> Result<Self, FileError> {
        Self::open(path, false)
    }

    /// Writes a whole file in order, and finishes it.
    pub fn write_whole(
        path: PathBuf,
        fill: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> Result<(), FileError> {
        let draft = Self::create(path)?;
        let mut file = io::BufWriter::with_capacity(1 << 16, &draft.file);
        draft.named(fill(&mut file).and_then(|()| file.flush()))?;
        drop(file);
        draft.finish()
    }

    fn named<T>(&self, result: io::Result<T>) -> Result<(), FileError> {
        result.map(drop).map_err(|error| FileError::new(&self.path, error))
    }

    /// Writes at `offset`. Any thread may do so.
    pub fn write(&self, offset: u64, bytes: &[u8]) -> Result<(), FileError> {
        self.named(self.file.write_all_at(bytes, offset))
    }

    /// Copies the rest of `source` to `offset`.
    pub fn copy(&self, offset: u64, mut source: &File) -> Result<(), FileError> {
        let mut file = &self.file;
        self.named(
            file.seek(SeekFrom::Start(offset)).and_then(|_| io::copy(&mut source, &mut file)),
        )
    }

    /// Waits until what was written is on disk, and gives the creator's draft its name.
    pub fn finish(mut self) -> Result<(), FileError> {
        self.named(self.file.sync_data())?;
        if self.owned {
            self.named(fs::rename(&self.draft, &self.path))?;
            self.owned = false;
        }
        Ok(())
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if self.owned {
            _ = fs::remove_file(&self.draft);
        }
    }
}
