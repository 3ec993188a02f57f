//! Random programs that mix every pattern end well. Broken on purpose, they end in the right error.

use std::time::Duration;

use fabric_backends::{Config, Error, Simulation, simulate};
use fastrand::Rng;

use crate::{Outcome, seeds};
use fabric_conformance::mixed::{Call, Program, execute, generate};

/// A program takes as long as several of the other random tests' jobs.
fn some_seeds() -> impl Iterator<Item = u64> {
    seeds().take(seeds().count().div_ceil(5))
}

fn program_of(seed: u64) -> Program {
    generate(seed, Rng::with_seed(!seed).usize(2..=6))
}

/// Half of the jobs have the default limits, and the others small ones.
fn run(seed: u64, program: &Program, checks_values: bool) -> Vec<Outcome> {
    let mut random = Rng::with_seed(seed ^ 1);
    let mut config = Config::default();
    if random.bool() {
        config.unasked_bytes = 1 << random.u32(10..22);
        config.max_requests = random.usize(1..4);
        config.delivery_buffers = random.usize(1..4);
        config.kept_bytes = 0;
        config.progress_thread = random.bool();
    }
    let mut simulation = Simulation::new(seed);
    simulation.time_limit = Duration::from_secs(600);
    simulation.ranks_on_node = random.u32(1..4);
    let ranks = program.calls.len() as u32;
    let job = || {
        simulate(&simulation, ranks, &config, |port| execute(port, program, checks_values)).unwrap()
    };
    std::panic::catch_unwind(job).unwrap_or_else(|_| panic!("seed {seed} has failed")).results
}

#[test]
fn a_program_that_is_correct_on_mpi_ends_with_every_value_right() {
    for seed in some_seeds() {
        let results = run(seed, &program_of(seed), true);
        assert!(results.iter().all(Result::is_ok), "seed {seed}: {results:#?}");
    }
}

/// A member and a position among its calls, picked among those that `is_wanted`.
fn pick(seed: u64, program: &Program, is_wanted: impl Fn(&Call) -> bool) -> Option<(usize, usize)> {
    let mut places = Vec::new();
    for (member, calls) in program.calls.iter().enumerate() {
        places.extend(
            (0..calls.len())
                .filter(|&position| is_wanted(&calls[position]))
                .map(|position| (member, position)),
        );
    }
    Rng::with_seed(seed).choice(places)
}

/// Whether the error reports a deadlock, with a line of the program and these words.
fn is_deadlock(error: &Error, words: &str) -> bool {
    matches!(error, Error::Deadlock(report) if report.contains("mixed/") && report.contains(words))
}

fn is_mismatch(error: &Error) -> bool {
    matches!(error, Error::Aborted(cause) if cause.contains("the collectives differ"))
}

/// Breaks each program that can be, and checks that some rank has an error that `is_right`.
fn fails(damage: impl Fn(u64, &mut Program) -> Option<()>, is_right: impl Fn(&Error) -> bool) {
    let mut broken = 0;
    for seed in some_seeds().step_by(4) {
        let mut program = program_of(seed);
        if damage(seed, &mut program).is_none() {
            continue;
        }
        let results = run(seed, &program, false);
        assert!(
            results.iter().any(|result| result.as_ref().is_err_and(&is_right)),
            "seed {seed}: {results:#?}"
        );
        broken += 1;
    }
    assert!(broken > 0);
}

fn without(is_wanted: impl Fn(&Call) -> bool) -> impl Fn(u64, &mut Program) -> Option<()> {
    move |seed, program| {
        pick(seed, program, &is_wanted)
            .map(|(member, position)| _ = program.calls[member].remove(position))
    }
}

#[test]
fn a_send_that_is_left_out_is_a_deadlock_that_names_its_tag() {
    fails(without(|call| matches!(call, Call::Send { .. } | Call::StartSend { .. })), |error| {
        is_deadlock(error, "with tag")
    });
}

#[test]
fn a_receive_that_is_left_out_is_a_loss_or_else_a_deadlock_that_names_its_tag() {
    fails(
        without(|call| matches!(call, Call::Receive { .. } | Call::StartReceive { .. })),
        |error| {
            is_deadlock(error, "with tag")
                || matches!(error, Error::Lost(what) if what.contains("never received"))
        },
    );
}

#[test]
fn a_collective_that_is_left_out_is_a_mismatch_or_a_deadlock() {
    let is_of_all = |call: &Call| matches!(call, Call::Collective(its) | Call::StartCollective(its) if its.group == 0);
    fails(without(is_of_all), |error| is_mismatch(error) || is_deadlock(error, ""));
}

#[test]
fn a_quiesce_that_is_left_out_is_a_deadlock_that_names_it() {
    fails(without(|call| matches!(call, Call::Quiesce { .. })), |error| {
        is_deadlock(error, "`Mailbox::quiesce`")
    });
}

#[test]
fn two_collectives_that_are_swapped_are_a_mismatch() {
    let algorithm_of = |call: &Call| match call {
        Call::Collective(its) if its.group == 0 => Some(its.algorithm),
        _ => None,
    };
    let swap = |seed, program: &mut Program| {
        let (member, first) = pick(seed, program, |call| algorithm_of(call).is_some())?;
        let calls = &mut program.calls[member];
        let differs =
            |call| algorithm_of(call).is_some_and(|its| Some(its) != algorithm_of(&calls[first]));
        let second = calls.iter().position(differs)?;
        calls.swap(first, second);
        Some(())
    };
    fails(swap, is_mismatch);
}
