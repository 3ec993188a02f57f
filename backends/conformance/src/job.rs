//! One test: a job of three ranks, which is this program started again.

use std::process::{Command, Output};
use std::time::Duration;

use fabric_backends::{AnyPort, Backend, Error, Options, Strategy, run};
use libtest_mimic::{Failed, Trial};

use crate::{cases, failures, support};

/// What a job is started with.
#[derive(Clone, Copy)]
#[allow(missing_docs, reason = "only the project's own tests use these")]
pub struct Job {
    pub case: &'static str,
    pub backend: Backend,
    pub provider: &'static str,
    pub strategy: Option<Strategy>,
    pub ports: u32,
    pub variable: Option<(&'static str, &'static str)>,
}

impl Job {
    /// The suite with default settings.
    pub fn plain(backend: Backend, provider: &'static str) -> Self {
        Self { case: "suite", backend, provider, strategy: None, ports: 1, variable: None }
    }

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
    pub fn trial(self, message: Option<&'static str>) -> Trial {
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
pub(crate) fn run_job(name: &str) -> Result<(), Error> {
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
