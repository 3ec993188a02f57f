//! A solve's folder, and the names in it.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use crate::{Draft, FileError};

/// The folder that a solve writes to.
pub struct Folder {
    path: PathBuf,
    /// Holds the lock, which ends with the process.
    _lock: Option<File>,
}

impl Folder {
    /// A folder that another rank has claimed.
    pub fn join(path: &Path) -> Self {
        Self { path: path.into(), _lock: None }
    }

    /// Makes the folder if need be, and checks that it is writable, holds no results, and is no
    /// other solve's.
    pub fn claim(path: &Path) -> Result<Self, FileError> {
        let error = |cause: &dyn std::fmt::Display| FileError::new(path, cause);
        if path.is_file() {
            return Err(error(&"this is a file, and results need a folder"));
        }
        let lock =
            fs::create_dir_all(path).and_then(|()| File::open(path)).map_err(|e| error(&e))?;
        // Some network file systems have no locks, and that is no reason to refuse them.
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            return Err(error(&"another solve is writing to this folder"));
        }
        for entry in fs::read_dir(path).map_err(|e| error(&e))? {
            let name = entry.map_err(|e| error(&e))?.file_name().to_string_lossy().into_owned();
            let is_ours =
                ["counts-", "sparse-", "slice-"].iter().any(|start| name.starts_with(start));
            if is_ours && [".npy", ".pentago", ".index"].iter().any(|end| name.ends_with(end)) {
                return Err(error(&format!(
                    "the folder already holds results, such as {name}: choose another"
                )));
            }
        }
        let folder = Self { path: path.into(), _lock: Some(lock) };
        Draft::create(folder.counts(35))?.write(0, b"a test of the disk")?;
        Ok(folder)
    }

    /// The folder itself.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The counts of a slice.
    pub fn counts(&self, slice: usize) -> PathBuf {
        self.path.join(format!("counts-{slice}.npy"))
    }

    /// The samples of a slice.
    pub fn samples(&self, slice: usize) -> PathBuf {
        self.path.join(format!("sparse-{slice}.npy"))
    }

    /// The values of a slice.
    pub fn slice(&self, slice: usize) -> PathBuf {
        self.path.join(format!("slice-{slice}.pentago"))
    }

    /// The index of a slice's blocks.
    pub fn index(&self, slice: usize) -> PathBuf {
        self.path.join(format!("slice-{slice}.pentago.index"))
    }
}
