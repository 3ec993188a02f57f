//! The program `pentago`.

mod arguments;
mod display;
mod machine;
mod solve;

use std::process::ExitCode;

use clap::Parser;

use arguments::{Arguments, Command};

fn main() -> ExitCode {
    tracing_subscriber::fmt().without_time().with_target(false).with_writer(std::io::stderr).init();
    let Command::Solve(arguments) = Arguments::parse().command;
    solve::run(&arguments)
}
