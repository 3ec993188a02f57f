//! The program `fabric-bench`, as a library for those who write a back end.
//!
//! A program that calls `Backend::plug_in` and then [`main`] has every scenario on that back end too. This crate sets the
//! program's global allocator.

mod arguments;
mod bench;
mod compare;
mod control;
mod diff;
mod everyday;
mod info;
mod links;
mod measure;
mod metrics;
mod ranking;
mod raw;
mod record;
mod report;
mod results;
mod rounds;
mod scenarios;
mod statistics;
mod trials;

use std::alloc::System;
use std::process::ExitCode;
use std::time::Instant;

use fabric_backends::{Backend, Error};
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};

use arguments::{Arguments, Command, Scenario};

/// Counts allocations, to show that a message needs none.
#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

fn run(command: Command, started: Instant) -> Result<(), Error> {
    match command {
        Command::Completions { shell } => fabric_cli::print_completions::<Arguments>(shell),
        Command::Info { json } => info::run(json)?,
        Command::Diff(arguments) => diff::run(&arguments)?,
        Command::Calibrate(arguments) => trials::calibrate(&arguments)?,
        Command::Compare(arguments) => compare::run(&arguments)?,
        Command::Host => compare::setting::print_host(),
        Command::Links(arguments) => links::run(&arguments)?,
        Command::Everyday(arguments) => everyday::run(&arguments)?,
        Command::EverydayJob(job) => everyday::ours::run(&job)?,
        Command::Scenario(Scenario::Wildcard(job)) if job.wants_all_strategies() => {
            trials::compare_strategies(&job)?
        }
        Command::Scenario(scenario) => scenarios::run(&scenario, started)?,
    }
    Ok(())
}

/// Runs the program on this process's command line.
pub fn main() -> ExitCode {
    let started = Instant::now();
    fabric_cli::main(Backend::versions, tracing::Level::WARN, |arguments: Arguments| {
        let Err(error) = run(arguments.command, started) else { return 0 };
        fabric_cli::output::message(&format!("error: {error}"));
        if matches!(error, Error::Config(_)) { 2 } else { 1 }
    })
}
