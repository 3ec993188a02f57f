//! The ways in which the program ends without its result.

use std::fmt::Display;

use fabric_cli::output;
use pentago_engine::Error;
use pentago_files::FileError;

/// An exit status, and the cause, unless another rank tells it.
pub(crate) struct Exit {
    pub(crate) code: u8,
    pub(crate) cause: Option<String>,
}

pub(crate) type Outcome<T = ()> = Result<T, Exit>;

const FAILURE: u8 = 1;
const WRONG_CALL: u8 = 2;
/// `EX_TEMPFAIL`.
pub(crate) const STOPPED: u8 = 75;

impl Exit {
    pub(crate) fn failure(cause: impl Display) -> Self {
        Self { code: FAILURE, cause: Some(cause.to_string()) }
    }

    pub(crate) fn wrong(cause: impl Display) -> Self {
        Self { code: WRONG_CALL, cause: Some(cause.to_string()) }
    }

    /// Prints the cause, and returns the status.
    pub(crate) fn tell(self) -> u8 {
        self.cause.inspect(|cause| output::message(&format!("error: {cause}")));
        self.code
    }
}

/// A file that was to be read is a wrong input.
impl From<FileError> for Exit {
    fn from(error: FileError) -> Self {
        Self::wrong(error)
    }
}

impl From<Error> for Exit {
    fn from(error: Error) -> Self {
        match error {
            Error::Refused(cause) => Self { code: WRONG_CALL, cause },
            Error::Transport(cause @ fabric_backends::Error::Config(_)) => Self::wrong(cause),
            other => Self::failure(other),
        }
    }
}
