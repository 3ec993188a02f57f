//! The calls that programs make every day, against the same calls in a plain MPI program.
//!
//! That *twin* is a process of its own, at `MPI_THREAD_SINGLE`. A *round* runs one job of ours and one of each twin, for one
//! call after another, in an order that changes. A machine has slow spells, so each ratio is taken within a round.

pub(crate) mod ours;
mod programs;
mod table;
mod twin;

use std::process::Command;
use std::time::Duration;

use fabric_backends::Error;
use strum::VariantArray;

use crate::arguments::Everyday;
use crate::bench::Outcome;
use crate::record::Record;
use crate::rounds::run_job;
use table::{Row, Table};
use twin::Twin;

/// What starts the line on which our job names its back end.
const ON: &str = "on ";
/// A line that our job prints if its messages pass through TCP.
const OVER_TCP: &str = "over TCP";
/// This only detects a hang.
const TIMEOUT: Duration = Duration::from_secs(600);

const QUICK_SIZES: &[usize] = &[8, 700, 5000, 20_000, 100_000, 1_000_000, 16_000_000];
const PROGRAM_SIZES: &[usize] = &[8000, 100_000, 1_000_000, 16_000_000];
/// The others are just past where some library, or our protocol, changes its way.
const FURTHER_SIZES: &[usize] =
    &[64, 4104, 8264, 12_296, 16_392, 32_776, 65_544, 131_080, 262_152, 4 << 20, 64_000_000];

#[derive(
    Clone, Copy, PartialEq, Eq, strum::Display, strum::EnumString, strum::VariantNames, VariantArray,
)]
#[strum(serialize_all = "snake_case")]
pub(crate) enum Call {
    SendAndReceive,
    #[expect(clippy::enum_variant_names, reason = "it is the method's name")]
    CallWith,
    SendReceive,
    Broadcast,
    AllReduce,
    AllGather,
    AllToAll,
    Barrier,
    /// These are whole programs, which run only if they are named.
    SampleSort,
    ConjugateGradient,
}

impl Call {
    fn is_program(self) -> bool {
        matches!(self, Self::SampleSort | Self::ConjugateGradient)
    }

    /// Whether a rank's result has a part from each.
    fn has_parts(self) -> bool {
        matches!(self, Self::AllGather | Self::AllToAll)
    }
}

/// Whether a figure can stand beside those of other jobs. The twins' times share a name, and the totals are of one job's calls.
pub(crate) fn can_be_repeated(record: &Record) -> bool {
    record.scenario != "everyday" || ["time", "ratio"].contains(&record.metric.as_str())
}

/// The calls that run unless others are named.
pub(crate) fn usual_calls() -> Vec<Call> {
    Call::VARIANTS.iter().copied().filter(|call| !call.is_program()).collect()
}

fn outnumber_cores(ranks: u32) -> bool {
    std::thread::available_parallelism().is_ok_and(|cores| cores.get() < ranks as usize)
}

fn sizes_of(call: Call, arguments: &Everyday) -> Vec<usize> {
    let mut sizes = match arguments.bytes {
        _ if call == Call::Barrier => vec![0],
        Some(size) => vec![size.decimal_bytes() as usize],
        None if call.is_program() => PROGRAM_SIZES.into(),
        None if arguments.quick => QUICK_SIZES.into(),
        None => [QUICK_SIZES, FURTHER_SIZES].concat(),
    };
    sizes.sort_unstable();
    sizes
}

fn our_command(arguments: &Everyday) -> Outcome<Command> {
    let program = std::env::current_exe()
        .map_err(|error| Error::Fabric(format!("cannot find this program: {error}")))?;
    let mut command = Command::new(program);
    command.arg("everyday-job").args(arguments.fabric.flags());
    Ok(command)
}

/// Runs a job. Returns the microseconds of each size, and what else it has printed.
fn time(
    mut command: Command,
    name: &str,
    call: Call,
    sizes: &[usize],
) -> Outcome<(Vec<f64>, String)> {
    command.arg(call.to_string()).args(sizes.iter().map(usize::to_string));
    let failed = |cause: String| Error::Fabric(format!("{call} of {name}: {cause}"));
    let printed = run_job(&mut command, TIMEOUT)
        .map_err(|error| error.to_string())
        .flatten()
        .map_err(failed)?;
    let time_of = |bytes: &usize| {
        printed.lines().find_map(|line| line.strip_prefix(&format!("{bytes} "))?.parse().ok())
    };
    let times = sizes
        .iter()
        .map(time_of)
        .collect::<Option<_>>()
        .ok_or_else(|| failed("it gave no figures".into()))?;
    Ok((times, printed))
}

pub(crate) fn run(arguments: &Everyday) -> Outcome {
    if fabric_backends::is_launched() {
        return Err(Error::Config(
            "everyday starts its own jobs, on this machine: run it without a launcher".into(),
        ));
    }
    let twins = Twin::build_all(&arguments.mpicc, arguments.fabric.ranks)?;
    let rounds = arguments.rounds.unwrap_or(if arguments.quick { 3 } else { 7 }) as usize;
    let mut table = Table::new(arguments, twins.iter().map(|twin| twin.name.clone()).collect());
    let usual = usual_calls();
    // Our job runs first, so the twins go by what it has said.
    let mut is_over_tcp = false;
    for &call in if arguments.calls.is_empty() { &usual } else { &arguments.calls } {
        let sizes = sizes_of(call, arguments);
        let mut rows: Vec<_> =
            sizes.iter().map(|&bytes| Row::new(call, bytes, twins.len())).collect();
        for round in 0..rounds {
            // Program 0 is ours.
            for program in (0..=twins.len()).map(|turn| (turn + round) % (twins.len() + 1)) {
                let (times, printed) = match program.checked_sub(1).map(|index| &twins[index]) {
                    None => time(our_command(arguments)?, "ours", call, &sizes)?,
                    Some(twin) => {
                        let command = twin.command(arguments.fabric.ranks, is_over_tcp);
                        time(command, &twin.name, call, &sizes)?
                    }
                };
                is_over_tcp |= printed.lines().any(|line| line == OVER_TCP);
                printed
                    .lines()
                    .filter_map(|line| line.strip_prefix(ON))
                    .for_each(|fabric| table.name_fabric(fabric));
                rows.iter_mut().zip(times).for_each(|(row, time)| row.times[program].push(time));
            }
        }
        rows.into_iter().for_each(|row| table.print(&row));
    }
    table.end();
    Ok(())
}
