//! Printing: results go to standard output, and all else to standard error.
//!
//! No failed write stops the work. A result that could not be written fails the program at its end, unless the reader
//! has closed the pipe, as `head` does. A message that could not be written is only lost.

use std::io::{self, Write};
use std::sync::OnceLock;

/// The status of a failure.
const FAILURE: u8 = 1;

/// Why the first result that was lost could not be written.
static LOST_RESULT: OnceLock<io::Error> = OnceLock::new();

/// Prints a line to standard error, in one write, so that the lines of ranks do not mix.
pub fn message(line: &str) {
    _ = io::stderr().write_all(format!("{line}\n").as_bytes());
}

/// Prints whole lines to standard output.
pub fn result(lines: &str) {
    note_result(io::stdout().write_all(lines.as_bytes()));
}

pub(crate) fn note_result(written: io::Result<()>) {
    if let Err(error) = written
        && error.kind() != io::ErrorKind::BrokenPipe
    {
        _ = LOST_RESULT.set(error);
    }
}

/// The status to exit with, for a program that has ended with `status`.
pub(crate) fn finish(status: u8) -> u8 {
    note_result(io::stdout().flush());
    let Some(error) = LOST_RESULT.get() else { return status };
    message(&format!("error: cannot write to standard output: {error}"));
    if status == 0 { FAILURE } else { status }
}

pub(crate) fn show_diagnostics(level: tracing::Level) {
    tracing_subscriber::fmt()
        .with_max_level(level)
        .without_time()
        .with_target(false)
        .with_writer(io::stderr)
        // It would report a failed write by `eprintln!`, which panics when that fails too.
        .log_internal_errors(false)
        .init();
}
