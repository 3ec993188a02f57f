//! The ways in which a solve fails.

use pentago_files::FileError;

/// Why a solve has stopped.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The settings or the restart file are wrong. Every rank has stopped in step, nothing was written,
    /// and the port can be closed. The first rank that saw the cause has it, and the others have `None`.
    #[error("{}", .0.as_deref().unwrap_or("another rank has refused the solve"))]
    Refused(Option<String>),
    /// The blocks compress worse than was reckoned, and have outgrown the memory.
    #[error("the blocks have outgrown the memory of {}: give each rank more, or use more ranks", bytesize::ByteSize(*.0))]
    Memory(u64),
    /// A file cannot be read or written.
    #[error(transparent)]
    File(#[from] FileError),
    /// The transport has failed.
    #[error(transparent)]
    Transport(#[from] fabric_transport::Error),
    /// Data in memory or in a message is not what it must be, or a thread has failed.
    #[error("{0}")]
    Broken(String),
}

impl Error {
    #[cold]
    pub(crate) fn stray(what: &str) -> Self {
        Self::Broken(format!("a peer sent {what} that this rank has no place for"))
    }
}
