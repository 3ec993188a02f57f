//! One suite for every back end, provider and strategy in this build.
//!
//! Each test starts this program again as a job of three ranks, under `timeout`. `FABRIC_WRAPPER`
//! names a command to run the job under, such as Valgrind. `OFI_PROVIDERS` names libfabric's providers to test in
//! place of those that every machine has. `--job NAME` runs one test's job, under any launcher.
//!
//! On one provider of each back end, two ports meet every strategy, and the forced paths meet two. With `EVERY_VARIANT` set,
//! both meet every strategy on all.

mod cases;
mod failures;
#[path = "../shared/mixed/mod.rs"]
mod mixed;
#[path = "../shared/remote.rs"]
mod remote;
#[path = "../shared/seeds.rs"]
mod seeds;
mod support;

use std::io::Write;
use std::process::{Command, Output};
use std::time::Duration;

use fabric_backends::{AnyPort, Backend, Config, Error, Options, Strategy, run};
use libtest_mimic::{Arguments, Failed, Trial};

/// What a job is started with.
#[derive(Clone)]
struct Job {
    case: &'static str,
    backend: Backend,
    provider: &'static str,
    strategy: Option<Strategy>,
    ports: u32,
    variable: Option<(&'static str, &'static str)>,
}

impl Job {
    fn name(&self) -> String {
        let Self { case, backend, provider, .. } = self;
        let strategy = self.strategy.map_or("default".into(), |strategy| strategy.to_string());
        let variable =
            self.variable.map(|(name, value)| format!("::{name}={value}")).unwrap_or_default();
        format!("{backend}::{provider}::{strategy}::{case}::{}-port{variable}", self.ports)
    }

    fn output(&self) -> Result<Output, Failed> {
        let wrapper = std::env::var("FABRIC_WRAPPER").unwrap_or_default();
        let mut command = Command::new("timeout");
        command.args(["--kill-after=5", if wrapper.is_empty() { "90" } else { "900" }]);
        command
            .args(wrapper.split_whitespace())
            .arg(std::env::current_exe()?)
            .arg("--job")
            .arg(self.name());
        command.envs([("OMPI_ALLOW_RUN_AS_ROOT", "1"), ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1")]);
        Ok(command.envs(self.variable).output()?)
    }

    /// A test that the job ends well, or else fails with `message`.
    fn trial(self, message: Option<&'static str>) -> Trial {
        Trial::test(self.name(), move || {
            let Output { status, stdout, stderr } = self.output()?;
            let text = String::from_utf8_lossy(&[stdout, stderr].concat()).into_owned();
            let timed_out = matches!(status.code(), Some(124 | 137));
            match message {
                None if status.success() && text.contains(cases::PASSED) => Ok(()),
                Some(message) if !status.success() && !timed_out && text.contains(message) => {
                    Ok(())
                }
                _ => Err(format!("{status}\n{text}").into()),
            }
        })
    }
}

/// Runs the ranks of the job with this name.
fn run_job(name: &str) -> Result<(), Error> {
    let [backend, provider, strategy, case, ports] =
        name.split("::").take(5).collect::<Vec<_>>()[..]
    else {
        panic!("`{name}` names no job");
    };
    let mut options = Options::default();
    options.backend = backend.parse()?;
    options.ranks = Some(3);
    options.config.provider = (provider != "default").then(|| provider.into());
    options.config.receive = strategy.parse().ok();
    options.config.ports = ports.trim_end_matches("-port").parse().unwrap();
    if case == "mixed" {
        return run(&options, cases::mixed_programs).map(drop);
    }
    if case == "threaded" {
        // This job also has the default buffers, which its larger messages do not fit.
        options.config.progress_thread = true;
        options.config.peer_timeout = Duration::from_secs(2);
    } else {
        options.config.delivery_bytes = support::LARGEST;
        options.config.request_bytes = support::LARGEST;
    }
    options.config.message_bytes = support::LARGEST;
    options.config.delivery_buffers = support::DELIVERY_BUFFERS;
    // A receiver that keeps its buffers then holds its senders back at once.
    options.config.kept_bytes = 0;
    options.config.checksums = options.config.ports > 1;
    failures::configure(case, &mut options.config);
    let rank = |port: &mut AnyPort| match case {
        "suite" => cases::all(port),
        "threaded" => cases::a_rank_that_computes_is_not_lost_and_its_messages_move(port)
            .and_then(|()| cases::all(port)),
        _ => failures::run(case, port),
    };
    run(&options, rank).map(drop)
}

fn trials_of(backend: Backend, provider: &'static str) -> Vec<Trial> {
    let mut config = Config::default();
    config.provider = Some(provider.into());
    let strategies = backend.strategies(&config).expect("the provider works here");
    assert!(
        backend.library().is_none() || strategies.len() >= 3,
        "{backend} on {provider}: {strategies:?}"
    );
    let plain = Job { case: "suite", backend, provider, strategy: None, ports: 1, variable: None };

    // The paths that only other hardware, or other sizes, would take.
    let variables: &[_] = match backend {
        Backend::Shm => &[("FABRIC_FORCE", "no-cma")],
        Backend::Mpi => &[("FABRIC_FORCE", "synchronous")],
        Backend::Ofi => &[("FABRIC_FORCE", "local-mr,endpoint-mr,context,eagain")],
        Backend::Ucx => &[("UCX_RNDV_THRESH", "0"), ("UCX_RNDV_THRESH", "inf")],
        _ => &[],
    };
    // libfabric's shm lacks a strategy.
    let is_chief_provider = provider == if backend == Backend::Ofi { "tcp" } else { "shm" };
    let has_every_variant = std::env::var_os("EVERY_VARIANT").is_some();
    let mut trials = Vec::new();
    for strategy in strategies.into_iter().map(Some) {
        trials.push(Job { strategy, ..plain }.trial(None));
        let has_variants = has_every_variant || strategy == Some(Strategy::Announce);
        if has_variants || is_chief_provider {
            trials.push(Job { strategy, ports: 2, ..plain }.trial(None));
        }
        // Pooled payloads take other paths than announced ones.
        if has_variants || (is_chief_provider && strategy == Some(Strategy::Wildcard)) {
            trials.extend(
                variables.iter().map(|&variable| {
                    Job { strategy, variable: Some(variable), ..plain }.trial(None)
                }),
            );
        }
    }
    trials.push(Job { case: "threaded", ..plain }.trial(None));
    trials.push(Job { case: "mixed", ..plain }.trial(None));
    if is_chief_provider {
        trials.push(Job { variable: Some(("FABRIC_FORCE", "emulate")), ..plain }.trial(None));
    }
    if backend.library().is_some() {
        // Ranks 0 and 1 are taken for one node, and rank 2 for another.
        let routed = Job { variable: Some(("FABRIC_FORCE", "route")), ..plain };
        let ports = if is_chief_provider { 2 } else { 1 };
        trials.push(Job { ports, ..routed }.trial(None));
        if provider == "tcp" {
            trials.push(Job { case: "mixed", ..routed }.trial(None));
        }
    }
    if backend == Backend::Ofi {
        trials
            .push(Job { variable: Some(("FABRIC_FORCE", "local-mr,grant")), ..plain }.trial(None));
    }
    if provider.ends_with("ofi_rxm") {
        trials.push(Job { variable: Some(("FI_OFI_RXM_USE_SRX", "0")), ..plain }.trial(None));
        trials.push(Job { variable: Some(("FABRIC_FORCE", "as-verbs")), ..plain }.trial(None));
    }
    if (backend, provider) == (Backend::Ofi, "tcp") {
        trials.push(Job { variable: Some(("FABRIC_FORCE", "as-cxi,as-efa")), ..plain }.trial(None));
    }
    for (case, message) in failures::CASES {
        // Threads share their settings, and freeze together.
        if backend != Backend::Local || !["disagreement", "frozen"].contains(&case) {
            let variable = (case == "woken").then_some(("FABRIC_FORCE", "endless-sleep"));
            trials.push(Job { case, variable, ..plain }.trial(Some(message)));
        }
        if case == "woken" && backend == Backend::Ucx {
            let variable = Some(("FABRIC_FORCE", "endless-sleep,route"));
            trials.push(Job { case, variable, ..plain }.trial(Some(message)));
        }
    }
    trials
}

fn main() {
    if let [_, flag, name] = &std::env::args().collect::<Vec<_>>()[..]
        && flag == "--job"
    {
        return run_job(name).unwrap_or_else(|error| {
            // One write, so that the lines of ranks do not mix.
            _ = std::io::stderr().write_all(format!("{error}\n").as_bytes());
            std::process::exit(1)
        });
    }
    let mut trials = Vec::new();
    for backend in [Backend::Local, Backend::Shm, Backend::Mpi, Backend::Ofi, Backend::Ucx] {
        if !Backend::compiled().any(|compiled| compiled == backend) {
            let skipped =
                Trial::test(format!("{backend}: skipped without --features {backend}"), || {
                    Err("not built".into())
                });
            trials.push(skipped.with_ignored_flag(true));
            continue;
        }
        let providers = match (backend, std::env::var("OFI_PROVIDERS")) {
            (Backend::Local | Backend::Shm, _) => "shm",
            (Backend::Ofi, Ok(providers)) => providers.leak(),
            // The layer rxm is what verbs needs.
            (Backend::Ofi, _) => "shm tcp tcp;ofi_rxm",
            _ => "shm tcp",
        };
        trials
            .extend(providers.split_whitespace().flat_map(|provider| trials_of(backend, provider)));
        let wrong = Job {
            case: "suite",
            backend,
            provider: "pigeon",
            strategy: None,
            ports: 1,
            variable: None,
        };
        let lacking =
            if backend == Backend::Ucx { Strategy::MultiRecv } else { Strategy::ActiveMessage };
        trials.push(
            Job { provider: "shm", strategy: Some(lacking), ..wrong }
                .trial(Some("it has announce, wildcard")),
        );
        trials.push(wrong.trial(Some("no provider `pigeon`")));
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}
