//! The ways in which a solve fails.

use pentago_files::FileError;

/// Why a solve was cut short on purpose.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Stop {
    /// Some rank's [`Settings::interrupt`](crate::Settings::interrupt) was set.
    #[error("the solve was interrupted")]
    Interrupt,
    /// The time limit is near, or the next slice would pass it.
    #[error("the solve has stopped before its time limit")]
    TimeLimit,
}

/// Why a solve has not ended well.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The settings or the files to go on from are wrong. Every rank has stopped in step, nothing was written,
    /// and the port can be closed. The first rank that saw the cause has it, and the others have `None`.
    #[error("{}", .0.as_deref().unwrap_or("another rank has refused the solve"))]
    Refused(Option<String>),
    /// Every rank has stopped in step, and the port can be closed. The last checkpoint is kept.
    #[error("{0}")]
    Stopped(Stop),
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
    pub(crate) fn no_thread(cause: std::io::Error) -> Self {
        Self::Broken(format!("cannot start a thread: {cause}"))
    }

    /// Sets a file's error apart from the others.
    pub(crate) fn file_apart(result: Result<(), Self>) -> Result<Result<(), FileError>, Self> {
        match result {
            Err(Self::File(error)) => Ok(Err(error)),
            other => other.map(Ok),
        }
    }

    #[cold]
    pub(crate) fn stray(what: &str) -> Self {
        Self::Broken(format!("a peer sent {what} that this rank has no place for"))
    }
}
