//! Tests that each run this program again as a job, under `timeout`. The UCX back end's tests use this too.

use std::io::Write;
use std::process::Command;
use std::time::Duration;

use fabric_backends::{AnyPort, Backend, Error, Event, Options, Transport, Window, run};
use libtest_mimic::{Arguments, Trial};

pub(crate) type Outcome = Result<(), Error>;

/// These let `mpirun` run as root, on few cores, and keep it on loopback.
const VARIABLES: [(&str, &str); 6] = [
    ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
    ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
    ("OMPI_MCA_rmaps_base_oversubscribe", "1"),
    ("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe"),
    ("OMPI_MCA_oob_tcp_if_include", "lo"),
    ("HYDRA_IFACE", "lo"),
];

const IN_NAMESPACES: [&str; 4] = ["unshare", "--map-root-user", "--mount", "--ipc"];

#[derive(Clone, Copy)]
pub(crate) struct Case {
    pub(crate) name: &'static str,
    /// The shell's commands that start the job. `$0` is this program.
    pub(crate) script: &'static str,
    /// Whether the job gets mounts and System V segments of its own.
    pub(crate) has_namespaces: bool,
    /// What each process of the job does.
    pub(crate) main: fn() -> Outcome,
    /// What a job that must fail prints. Any other job must end well, and print no error.
    pub(crate) failure: Option<&'static str>,
}

pub(crate) const PLAIN: Case = Case {
    name: "",
    script: "FABRIC_RANKS=2 $0",
    has_namespaces: false,
    main: || Ok(()),
    failure: None,
};

/// Runs `body` on each rank of the job.
pub(crate) fn on_each_rank(
    backend: Backend,
    peer_timeout: Option<Duration>,
    body: impl Fn(&mut AnyPort) -> Outcome + Sync,
) -> Outcome {
    let mut options = Options::default();
    options.backend = backend;
    options.config.peer_timeout = peer_timeout.unwrap_or(options.config.peer_timeout);
    run(&options, body).map(drop)
}

/// Makes a window, and checks that a put and an addition reach the next rank's part.
pub(crate) fn used_window(port: &mut AnyPort, len: usize) -> Result<Window<u64>, Error> {
    let mut window = Window::<u64>::new(port, len)?;
    let next = (port.info().index() + 1) % port.info().members();
    window.put(port, next, len - 1, &[7])?;
    assert_eq!(window.fetch_add(port, next, 0, 5)?, 0);
    assert_eq!(window.with_own_part(port, |own| [own[0], own[len - 1]])?, [5, 7]);
    Ok(window)
}

pub(crate) fn discard(_: &mut AnyPort, _: Event) -> Outcome {
    Ok(())
}

/// Checks that this process's soft limits on open files and locked memory are its hard ones.
pub(crate) fn check_limits_are_raised(_: &mut AnyPort) -> Outcome {
    let limits = std::fs::read_to_string("/proc/self/limits").unwrap();
    let numbers = |name| {
        let line = limits.lines().find_map(|line| line.strip_prefix(name)).unwrap();
        line.split_whitespace().collect::<Vec<_>>()
    };
    let locked = numbers("Max locked memory");
    assert_eq!(locked[0], locked[1]);
    assert_ne!(numbers("Max open files")[0], "200");
    Ok(())
}

fn check(case: Case) {
    let mut command = Command::new("timeout");
    command
        .args(["--kill-after=5", "90"])
        .args(IN_NAMESPACES.iter().filter(|_| case.has_namespaces));
    command.args(["sh", "-c", case.script]).arg(std::env::current_exe().unwrap());
    let output = command.envs(VARIABLES).env("JOB_CASE", case.name).output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    let is_as_expected = match case.failure {
        None => output.status.success() && !text.to_lowercase().contains("error"),
        Some(cause) => {
            matches!(output.status.code(), Some(1..124))
                && text.contains(cause)
                && !text.contains("SIG")
        }
    };
    assert!(is_as_expected, "{}\n{text:.4000}", output.status);
}

fn trial(case: Case) -> Trial {
    let may_unshare = || {
        let unshared =
            Command::new(IN_NAMESPACES[0]).args(&IN_NAMESPACES[1..]).arg("true").output();
        unshared.is_ok_and(|output| output.status.success())
    };
    let is_skipped = case.has_namespaces && !may_unshare();
    let note = if is_skipped { ": skipped without the right to make namespaces" } else { "" };
    let test = move || {
        check(case);
        Ok(())
    };
    Trial::test(format!("{}{note}", case.name), test).with_ignored_flag(is_skipped)
}

/// Runs the tests, or this process's part in the job of one.
pub(crate) fn main(cases: &[Case]) {
    let Ok(name) = std::env::var("JOB_CASE") else {
        let trials = cases.iter().copied().map(trial).collect();
        libtest_mimic::run(&Arguments::from_args(), trials).exit()
    };
    if let Err(error) = (cases.iter().find(|case| case.name == name).unwrap().main)() {
        _ = std::io::stderr().write_all(format!("{error}\n").as_bytes());
        std::process::exit(1)
    }
}
