//! A file that takes its name only when it is whole.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use crate::FileError;

/// `NAME.draft`, on its way to being `NAME`. It is removed if it is dropped unpublished.
pub struct Draft {
    file: File,
    path: PathBuf,
    draft: PathBuf,
    is_published: bool,
}

pub(crate) const SUFFIX: &str = ".draft";

pub(crate) fn name(path: &Path) -> PathBuf {
    let mut draft = path.as_os_str().to_owned();
    draft.push(SUFFIX);
    draft.into()
}

impl Draft {
    /// Starts the file that will be `path`.
    pub fn create(path: PathBuf) -> Result<Self, FileError> {
        let draft = name(&path);
        let file = File::options().read(true).write(true).create(true).truncate(true).open(&draft);
        let file = file.map_err(|error| FileError::new(&draft, error))?;
        Ok(Self { file, path, draft, is_published: false })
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

    /// The open file, to read what has been written.
    pub fn file(&self) -> &File {
        &self.file
    }

    /// Waits until what was written is on disk.
    pub fn sync(&self) -> Result<(), FileError> {
        self.named(self.file.sync_data())
    }

    /// Syncs the draft, and gives it its name.
    pub fn finish(mut self) -> Result<(), FileError> {
        self.sync()?;
        self.named(fs::rename(&self.draft, &self.path))?;
        self.is_published = true;
        Ok(())
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if !self.is_published {
            _ = fs::remove_file(&self.draft);
        }
    }
}
