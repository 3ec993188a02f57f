//! What only other providers, other hardware and other kernels do, acted out by a [`stub`] over TCP and shared memory.
//!
//! Each test runs this program again as a job, under `timeout`.
#![allow(unsafe_code)]

mod failures;
mod settings;
mod shared_memory;
mod stub;
mod transfers;

use std::io::Write;
use std::process::Command;
use std::time::Duration;

use fabric_backends::{
    AnyPort, Backend, Blocking, Collective, Config, Error, Options, Transport, ignore, run,
};
use fabric_launch::Job;
use libtest_mimic::{Arguments, Trial};

type Outcome = Result<(), Error>;

struct Case {
    name: &'static str,
    ranks: u32,
    /// Variables, as `env` takes them.
    variables: &'static str,
    /// What each process does first.
    prepare: fn(),
    /// What each rank does once all have met.
    body: fn(&mut AnyPort, u32) -> Outcome,
    /// What one process does, in place of a job.
    alone: Option<fn() -> Outcome>,
    code: i32,
    printed: &'static [&'static str],
}

const PASSING: Case = Case {
    name: "",
    ranks: 2,
    variables: "FABRIC_PROVIDER=tcp",
    prepare: || {},
    body: |_, _| Ok(()),
    alone: None,
    code: 0,
    printed: &[],
};
const FAILING: Case = Case { code: 1, ..PASSING };

fn options() -> Options {
    let mut options = Options::default();
    options.backend = Backend::Ofi;
    options
}

/// Whether this process is that rank, which it can tell before it has a port.
fn is_rank(rank: u32) -> bool {
    fabric_launch::detect().unwrap().is_some_and(|(_, place)| place.rank == rank)
}

/// The first endpoint of a job of one rank over TCP, with no protocol above it.
fn open_alone(ports: u32) -> Result<fabric_ofi::Endpoint, Error> {
    let mut config = Config::default();
    config.provider = Some("tcp".into());
    config.ports = ports;
    Ok(fabric_ofi::open(&mut Job::join(None)?.into(), &config, "")?.0.remove(0))
}

fn run_case(case: &Case) -> Outcome {
    stub::install();
    (case.prepare)();
    if let Some(alone) = case.alone {
        return alone();
    }
    let mut options = options();
    options.ranks = Some(case.ranks);
    if case.code != 0 {
        options.config.peer_timeout = Duration::from_secs(2);
    }
    let rank = |port: &mut AnyPort| {
        port.collect_with(Collective::Barrier, &[], ignore)?;
        (case.body)(port, port.info().address.rank)
    };
    run(&options, rank).map(drop)
}

fn test(case: &Case) {
    let mut command = Command::new("timeout");
    command.args(["--kill-after=5", "40", "env"]).args(case.variables.split(' '));
    command.arg(std::env::current_exe().unwrap());
    let output = command.env("STUBBED_CASE", case.name).output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert_eq!(output.status.code(), Some(case.code), "{text}");
    assert!(case.printed.iter().all(|expected| text.contains(expected)), "{text}");
}

fn main() {
    let cases = [failures::CASES, settings::CASES, shared_memory::CASES, transfers::CASES];
    let mut cases = cases.into_iter().flatten();
    if let Ok(name) = std::env::var("STUBBED_CASE") {
        let case = cases.find(|case| case.name == name).unwrap();
        return run_case(case).unwrap_or_else(|error| {
            _ = std::io::stderr().write_all(format!("{error}\n").as_bytes());
            std::process::exit(1)
        });
    }
    let trial = |case: &'static Case| {
        Trial::test(case.name, move || {
            test(case);
            Ok(())
        })
    };
    libtest_mimic::run(&Arguments::from_args(), cases.map(trial).collect()).exit();
}
