//! An error that names its file.

use std::fmt::Display;
use std::fs::File;
use std::path::{Path, PathBuf};

use crate::cache;

/// What is wrong with a file or folder.
#[derive(Debug, thiserror::Error)]
#[error("{}: {cause}", path.display())]
pub struct FileError {
    path: PathBuf,
    cause: String,
}

/// Opens a regular file, and returns it with its size. Opening a pipe would wait for a writer.
pub(crate) fn open_file(path: &Path) -> Result<(File, u64), FileError> {
    let failed = |error| FileError::new(path, error);
    let metadata = cache::confirmed(path, |path| std::fs::metadata(path)).map_err(failed)?;
    if !metadata.is_file() {
        return Err(FileError::new(path, "this is not a file"));
    }
    let file = cache::confirmed(path, |path| File::open(path)).map_err(failed)?;
    // The size by name may be a cached one. Opening has fetched the server's.
    let bytes = file.metadata().map_err(failed)?.len();
    Ok((file, bytes))
}

impl FileError {
    /// An error about `path`.
    pub fn new(path: &Path, cause: impl Display) -> Self {
        Self { path: path.into(), cause: cause.to_string() }
    }

    /// The same error, followed by what to do about it.
    pub fn with_advice(self, advice: impl Display) -> Self {
        Self { cause: format!("{}. {advice}", self.cause), ..self }
    }
}
