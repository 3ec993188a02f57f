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
use std::collections::BTreeMap;
use std::process::ExitCode;
use std::time::Instant;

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

/// Lists each back end's providers, and the strategies of each.
fn info(json: bool) {
    let mut backends = Vec::new();
    for backend in Backend::compiled() {
        let by_provider: BTreeMap<_, _> = providers(backend)
            .iter()
            .map(|&provider| (provider, strategies(backend, Some(provider))))
            .collect();
        if !json {
            let library = backend.library().unwrap_or("threads".into());
            for (provider, strategies) in &by_provider {
                let strategies = strategies.join(", ");
                record::print(&format!("{backend:<6}{library:<18}{provider:<5}{strategies}"));
            }
        }
        let all: Vec<_> = itertools::Itertools::unique(by_provider.values().flatten()).collect();
        backends.push(serde_json::json!({
            "name": backend.to_string(), "library": backend.library(), "providers": providers(backend),
            "strategies": all, "strategies_by_provider": by_provider,
        }));
    }
    if json {
        record::print(&serde_json::json!({ "backends": backends }).to_string());
    }
}

fn run(command: Command, started: Instant) -> Result<(), Error> {
    match command {
        Command::Completions { shell } => fabric_cli::print_completions::<Arguments>(shell),
        Command::Info { json } => info(json),
        Command::Compare(arguments) => compare::run(&arguments)?,
        Command::Scenario(scenario) => scenarios::run(&scenario, started)?,
    }
    Ok(())
}

fn main() -> ExitCode {
    let started = Instant::now();
    fabric_cli::main(&Backend::versions(), tracing::Level::WARN, |arguments: Arguments| {
        let Err(error) = run(arguments.command, started) else { return 0 };
        fabric_cli::output::message(&format!("error: {error}"));
        if matches!(error, Error::Config(_)) { 2 } else { 1 }
    })
}
