//! The suite that every back end must pass.
//!
//! A back end from another crate gets it as a test with `harness = false`, whose `main` calls [`test()`]:
//!
//! ```ignore
//! fn main() -> Result<(), fabric_backends::Error> {
//!     fabric_conformance::test(fabric_backends::Backend::plug_in::<MyFabric>()?)
//! }
//! ```
//!
//! Each test starts the program again as a job of three ranks, under `timeout`. `FABRIC_WRAPPER` names a command to run the
//! job under, such as Valgrind. `--job NAME` runs one test's job, under any launcher.

mod cases;
mod failures;
mod job;
#[doc(hidden)]
pub mod mixed;
#[doc(hidden)]
pub mod outliving;
mod patterns;
#[doc(hidden)]
pub mod remote;
mod requests;
#[doc(hidden)]
pub mod seeds;
mod support;

use std::io::Write;

use fabric_backends::raw::Profile;
use fabric_backends::{Backend, Config, Strategy};
#[doc(hidden)]
pub use job::Job;
use libtest_mimic::{Arguments, Trial};

/// Runs the suite on a back end with its default provider, and exits. It takes the arguments that `cargo test` does.
pub fn test(backend: Backend) -> ! {
    main(|| {
        let plain = Job::plain(backend, "default");
        let mut trials = common_trials(plain);
        for strategy in strategies(plain).into_iter().map(Some) {
            trials.extend([1, 2].map(|ports| Job { strategy, ports, ..plain }.trial(None)));
        }
        trials
    })
}

/// Runs the job that the command line names, or else the tests.
#[doc(hidden)]
pub fn main(trials: impl FnOnce() -> Vec<Trial>) -> ! {
    if let [_, flag, name] = &std::env::args().collect::<Vec<_>>()[..]
        && flag == "--job"
    {
        let Err(error) = job::run_job(name) else { std::process::exit(0) };
        // One write, so that the lines of ranks do not mix.
        _ = std::io::stderr().write_all(format!("{error}\n").as_bytes());
        std::process::exit(1)
    }
    libtest_mimic::run(&Arguments::from_args(), trials()).exit()
}

/// Those of the job's back end and provider.
#[doc(hidden)]
pub fn strategies(job: Job) -> Vec<Strategy> {
    let mut config = Config::default();
    config.provider = (job.provider != "default").then(|| job.provider.into());
    job.backend.strategies(&config).unwrap_or_else(|error| panic!("{error}"))
}

/// The tests that need only the default strategy: a progress thread, random programs, and the ways in which a job fails.
#[doc(hidden)]
pub fn common_trials(plain: Job) -> Vec<Trial> {
    let mut trials = Vec::from(["threaded", "mixed"].map(|case| Job { case, ..plain }.trial(None)));
    for (case, message) in failures::CASES {
        // Threads share their settings, and freeze together.
        if Profile::of(plain.backend).joins_processes || !["disagreement", "frozen"].contains(&case)
        {
            let variable = (case == "woken").then_some(("FABRIC_FORCE", "endless-sleep"));
            trials.push(Job { case, variable, ..plain }.trial(Some(message)));
        }
    }
    trials
}
