//! What the command lines of `pentago` and `fabric-bench` share, so that both read a value, fail to print, and draw a
//! report in the same way. This crate is not for direct use.
//!
//! ```
//! assert_eq!(fabric_cli::typed::duration("1:30:00"), fabric_cli::typed::duration("90M"));
//! ```

pub mod chart;
pub mod output;
pub mod typed;

use std::process::ExitCode;

use clap::Parser;

/// The status of a wrong call.
const WRONG_CALL: u8 = 2;

/// Reads the command line, and runs `program`, which returns its exit status. `libraries` follow the version number,
/// and diagnostics from `level` up go to standard error.
pub fn main<A: Parser>(
    libraries: fn() -> String,
    level: tracing::Level,
    program: impl FnOnce(A) -> u8,
) -> ExitCode {
    let matches = A::command().version(env!("CARGO_PKG_VERSION")).try_get_matches();
    let status = match matches.and_then(|matches| A::from_arg_matches(&matches)) {
        Ok(arguments) => {
            output::show_diagnostics(level);
            program(arguments)
        }
        Err(mistake) if mistake.use_stderr() => {
            _ = mistake.print();
            WRONG_CALL
        }
        Err(version) if version.kind() == clap::error::ErrorKind::DisplayVersion => {
            output::result(&format!("{}{}\n", version.to_string().trim_end(), libraries()));
            0
        }
        Err(help) => {
            output::note_result(help.print());
            0
        }
    };
    output::finish(status).into()
}

/// Prints the script that completes the arguments of `A`.
pub fn print_completions<A: Parser>(shell: clap_complete::Shell) {
    let mut command = A::command().version(env!("CARGO_PKG_VERSION"));
    let name = command.get_name().to_owned();
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, name, &mut script);
    output::result(&String::from_utf8_lossy(&script));
}
