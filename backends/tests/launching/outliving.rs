//! Jobs of real processes that go on without a rank.

use std::process::Command;
use std::time::Duration;

use fabric_backends::{AnyPort, Backend, Error, Options, Recovery, Transport, run};
use fabric_conformance::outliving::rounds;
use nix::sys::signal::{Signal, raise};

use crate::{ends, start};

/// Runs rounds of every pattern. In the second attempt, each of `victims` calls `harm` on a thread, at a moment of chance.
fn job(count: u32, victims: &[u32], harm: fn()) -> Result<(), Error> {
    let mut options = Options::default();
    options.config.outlives_ranks = true;
    let before = |port: &mut AnyPort, attempt| {
        if attempt == 2 && victims.contains(&port.info().address.rank) {
            std::thread::spawn(move || {
                std::thread::sleep(Duration::from_micros(fastrand::u64(..20_000)));
                harm();
            });
        }
        if attempt > 2 {
            port.sleep(Duration::from_millis(100));
        }
    };
    for team in run(&options, |port| rounds(port, count, before))? {
        println!("the survivors are {team:?}");
    }
    Ok(())
}

fn die() {
    raise(Signal::SIGKILL).unwrap();
}

fn freeze() {
    raise(Signal::SIGSTOP).unwrap();
}

fn freeze_for_a_while() {
    let script = format!("sleep $((2 * FABRIC_PEER_TIMEOUT)); kill -CONT {}", std::process::id());
    let mut waker = Command::new("sh").args(["-c", &script]).spawn().unwrap();
    freeze();
    waker.wait().unwrap();
}

/// Rank 1 ends by `mistake`.
fn mistaken(mistake: fn() -> Result<(), Error>) -> Result<(), Error> {
    let mut options = Options::default();
    options.config.outlives_ranks = true;
    run(&options, |port| {
        if port.info().address.rank == 1 {
            mistake()?;
        }
        println!("{} are left", port.shrink()?.members());
        Ok(())
    })
    .map(drop)
}

pub(crate) fn run_named(name: &str) -> Result<(), Error> {
    match name {
        "outlives-deaths" => job(5, &[0, 2], die),
        "outlives-all-deaths" => job(50, &[0, 1, 2, 3], die),
        "outlives-an-error" => mistaken(|| Err(Error::Usage("a bug".into()))),
        "outlives-a-panic" => mistaken(|| panic!("a bug")),
        "outlives-freezing" => job(5, &[1], freeze),
        "outlives-waking" => job(25, &[0], freeze_for_a_while),
        _ => panic!("there is no program `{name}`"),
    }
}

pub(crate) fn the_survivors_of_killed_ranks_go_on(job: &str) {
    let text = ends(start(job, "outlives-deaths"), Some(0), "warning: rank 2 is lost");
    assert_eq!(text.matches("the survivors are [1, 3]").count(), 2, "{text}");
}

pub(crate) fn a_job_fails_in_the_end_if_it_has_no_survivor_or_a_bug(job: &str) {
    ends(start(job, "outlives-an-error"), Some(1), "3 are left");
    ends(start(job, "outlives-a-panic"), Some(101), "3 are left");
    ends(start(job, "outlives-all-deaths"), Some(1), "rank 3 is lost");
}

pub(crate) fn a_frozen_rank_is_left_behind_and_then_killed(job: &str) {
    let text = ends(start(job, "outlives-freezing"), Some(0), "rank 1 is lost: it is frozen");
    assert_eq!(text.matches("the survivors are [0, 2, 3]").count(), 3, "{text}");
}

pub(crate) fn a_rank_that_wakes_too_late_fails_alone(job: &str) {
    let text = ends(start(job, "outlives-waking"), Some(0), "the job has gone on without rank 0");
    assert_eq!(text.matches("the survivors are").count(), 3, "{text}");
}

pub(crate) fn outliving_is_refused_with_the_reason(job: &str) {
    let reason = if job.contains(&format!("={}", Backend::Mpi)) {
        "MPI ends with any of its ranks"
    } else {
        "use the provider tcp"
    };
    ends(start(job, "outlives-deaths"), Some(1), reason);
}
