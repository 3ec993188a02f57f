//! The program `fabric-bench`.

mod arguments;
mod bench;
mod compare;
mod findings;
mod measure;
mod page;
mod raw;
mod record;
mod scenarios;

use std::alloc::System;
use std::io::Write;
use std::process::ExitCode;
use std::time::Instant;

use clap::{CommandFactory, FromArgMatches};
use fabric_backends::{Backend, Config, Error};
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};

use arguments::{Arguments, Command};

/// Counts allocations, to show that a message needs none.
#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

/// The providers that every machine has.
fn providers(backend: Backend) -> &'static [&'static str] {
    if backend == Backend::Local { &["shm"] } else { &["shm", "tcp"] }
}

fn strategies(backend: Backend, provider: Option<&str>) -> Vec<String> {
    let mut config = Config::default();
    config.provider = provider.map(Into::into);
    backend.strategies(&config).unwrap_or_default().iter().map(ToString::to_string).collect()
}

fn info(json: bool) {
    let describe = |backend: Backend| {
        let all =
            providers(backend).iter().flat_map(|&provider| strategies(backend, Some(provider)));
        let all: Vec<_> = itertools::Itertools::unique(all).collect();
        if !json {
            let library = backend.library().unwrap_or("threads".into());
            record::print(&format!(
                "{backend:<6}{library:<18}{:<10}{}",
                providers(backend).join(", "),
                all.join(", ")
            ));
        }
        serde_json::json!({
            "name": backend.to_string(), "library": backend.library(), "providers": providers(backend), "strategies": all,
        })
    };
    let backends: Vec<_> = Backend::compiled().map(describe).collect();
    if json {
        record::print(&serde_json::json!({ "backends": backends }).to_string());
    }
}

fn main() -> ExitCode {
    let started = Instant::now();
    let version = format!("{}{}", env!("CARGO_PKG_VERSION"), Backend::versions());
    let mut parser = Arguments::command().version(&*version.leak());
    let arguments =
        Arguments::from_arg_matches(&parser.get_matches_mut()).unwrap_or_else(|error| error.exit());
    let outcome = match arguments.command {
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut parser, "fabric-bench", &mut script);
            record::print(String::from_utf8_lossy(&script).trim_end());
            Ok(())
        }
        Command::Info { json } => {
            info(json);
            Ok(())
        }
        Command::Compare(arguments) => compare::run(&arguments),
        Command::Scenario(scenario) => scenarios::run(&scenario, started),
    };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    // One write, so that the lines of ranks do not mix.
    _ = std::io::stderr().write_all(format!("error: {error}\n").as_bytes());
    if matches!(error, Error::Config(_)) { 2 } else { 1 }.into()
}
