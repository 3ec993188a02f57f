//! The program `pentago`.

mod arguments;
mod display;
mod exit;
mod log;
mod machine;
mod plan;
mod query;
mod report;
mod signals;
mod solve;
mod typed;
mod verify;

use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches};
use fabric_backends::Backend;

use arguments::{Arguments, Command};

fn main() -> ExitCode {
    let version = format!("{}{}", env!("CARGO_PKG_VERSION"), Backend::versions());
    let mut parser = Arguments::command().version(&*version.leak());
    let arguments =
        Arguments::from_arg_matches(&parser.get_matches_mut()).unwrap_or_else(|error| error.exit());
    tracing_subscriber::fmt().without_time().with_target(false).with_writer(std::io::stderr).init();
    let outcome = match arguments.command {
        Command::Solve(arguments) => solve::run(&arguments),
        Command::Plan(arguments) => plan::run(&arguments),
        Command::Query { board, dir, json } => query::run(&board.join(" "), &dir, json),
        Command::Verify { dir, against } => verify::run(&dir, against.as_deref()),
        Command::Report { dir } => report::run(&dir),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut parser, "pentago", &mut script);
            display::result(&String::from_utf8_lossy(&script));
            Ok(())
        }
    };
    outcome.err().map_or(0, exit::Exit::tell).into()
}
