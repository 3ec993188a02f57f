//! The program `pentago`.

mod arguments;
mod batch;
mod cores;
mod counts;
mod display;
mod exit;
mod log;
mod memory;
mod notation;
mod plan;
mod query;
mod report;
mod signals;
mod solve;
mod verify;

use std::process::ExitCode;

use fabric_backends::Backend;

use arguments::{Arguments, Command};

fn run(command: Command) -> exit::Outcome {
    if !matches!(command, Command::Solve(_)) {
        signals::release();
    }
    match command {
        Command::Solve(arguments) => solve::run(&arguments),
        Command::Plan(arguments) => plan::run(&arguments),
        Command::Query(arguments) => query::run(&arguments),
        Command::Counts { dir } => counts::run(&dir),
        Command::Verify { dir, against } => verify::run(&dir, against.as_deref()),
        Command::Report { dir } => report::run(&dir),
        Command::Completions { shell } => {
            fabric_cli::print_completions::<Arguments>(shell);
            Ok(())
        }
    }
}

fn main() -> ExitCode {
    signals::hold();
    fabric_cli::main(Backend::versions, tracing::Level::INFO, |arguments: Arguments| {
        run(arguments.command).err().map_or(0, exit::Exit::tell)
    })
}
