//! Running cases as jobs of their own, round after round.
//!
//! Figures differ more between jobs than within one, and a machine has slow spells. So a round runs each case once, with those
//! that will be compared next to each other, and in an order that changes.

use std::collections::HashSet;
use std::fs;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant, SystemTime};

use fabric_backends::Error;
use itertools::Itertools;
use rustix::process::{Pid, Signal, kill_process};

use crate::bench::{Outcome, hash};
use crate::control::{Control, Controlled};
use crate::record::Record;
use crate::results::{CUT_SHORT, Case, NOT_OFFERED, NOT_RUN, Results, is_for_budget};

/// A job that is asked to end has this long.
const GRACE: Duration = Duration::from_secs(5);

/// The exit status of a job that asks for what cannot be had.
const WRONG_CALL: i32 = 2;

/// What a job has printed, or why it has failed.
pub(crate) type Printed = Result<String, String>;

/// Runs one job. Its output goes to files, so that a straggler that keeps them open holds nothing up.
pub(crate) fn run_job(command: &mut Command, timeout: Duration) -> std::io::Result<Printed> {
    let out = tempfile::NamedTempFile::new()?;
    let errors = tempfile::NamedTempFile::new()?;
    let mut child =
        command.stdin(Stdio::null()).stdout(out.reopen()?).stderr(errors.reopen()?).spawn()?;
    let start = Instant::now();
    let mut has_hung = false;
    let status = loop {
        if let Some(status) = child.try_wait()? {
            break status;
        } else if start.elapsed() > timeout + GRACE {
            child.kill()?;
        } else if start.elapsed() > timeout && !has_hung {
            // A launcher that is asked first can end its ranks.
            kill_process(Pid::from_child(&child), Signal::TERM)?;
            has_hung = true;
        }
        std::thread::sleep(Duration::from_millis(10));
    };
    let [out, errors] = [fs::read(&out)?, fs::read(&errors)?]
        .map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    if has_hung {
        return Ok(Err(format!("it hung, and was ended after {timeout:.0?}")));
    } else if status.success() {
        return Ok(Ok(out + &errors));
    }
    let refusal = errors.lines().find_map(|line| line.strip_prefix("error: "));
    if let Some(refusal) = refusal.filter(|_| status.code() == Some(WRONG_CALL)) {
        return Ok(Err(format!("{NOT_OFFERED}{refusal}")));
    }
    let said = errors
        .lines()
        .find(|line| line.contains("error"))
        .or(errors.lines().find(|line| line.contains(char::is_alphabetic)));
    Ok(Err(format!("it failed ({status}): {}", said.unwrap_or("it said nothing"))))
}

/// Whether other programs are using so much of the processors that two ranks cannot each have one.
fn is_machine_busy() -> bool {
    let ticks = || {
        let table = fs::read_to_string("/proc/stat").ok()?;
        let cores = table.lines().filter(|line| line.starts_with("cpu")).count() - 1;
        let ticks: Vec<f64> = table
            .split_whitespace()
            .skip(1)
            .take(8)
            .filter_map(|field| field.parse().ok())
            .collect();
        Some([cores as f64, ticks.get(3)? + ticks.get(4)?, ticks.iter().sum()])
    };
    let before = ticks();
    std::thread::sleep(Duration::from_millis(100));
    before.zip(ticks()).is_some_and(|([cores, idle, all], [_, idle_after, all_after])| {
        cores * (idle_after - idle) / (all_after - all) < cores.min(2.0) - 0.5
    })
}

pub(crate) struct Rounds {
    /// The words before a job's program.
    launcher: Vec<String>,
    timeout: Duration,
    pub(crate) deadline: Instant,
    /// It differs from that of any other run, whose jobs are so never paired with these.
    round: u64,
    /// The cases that have given figures in this run, and those that have failed.
    pub(crate) measured: HashSet<String>,
    failed: HashSet<String>,
}

impl Rounds {
    pub(crate) fn new(launcher: Vec<String>, timeout: Duration, budget: Duration) -> Self {
        const FOR_EVER: Duration = Duration::from_secs(1 << 30);
        Self {
            launcher,
            timeout: timeout.min(FOR_EVER),
            deadline: Instant::now() + budget.min(FOR_EVER),
            round: SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_millis() as u64),
            measured: HashSet::new(),
            failed: HashSet::new(),
        }
    }

    /// On this machine.
    pub(crate) fn here(budget: Duration) -> Self {
        Self::new(Vec::new(), Duration::from_secs(60), budget)
    }

    pub(crate) fn is_spent(&self) -> bool {
        Instant::now() >= self.deadline
    }

    pub(crate) fn time_left(&self) -> Duration {
        self.deadline.saturating_duration_since(Instant::now())
    }

    /// Whether a case has had fewer than so many jobs in this run, and none has failed.
    pub(crate) fn wants(&self, results: &Results, case: &str, jobs: usize) -> bool {
        !self.failed.contains(case)
            && (!self.measured.contains(case) || results.cases[case].jobs() < jobs)
    }

    /// Runs `program` under the launcher, within the budget.
    pub(crate) fn launch<'a>(
        &self,
        program: &std::path::Path,
        arguments: impl Iterator<Item = &'a str>,
    ) -> Outcome<Printed> {
        let left = self.time_left();
        if left.is_zero() {
            return Ok(Err(NOT_RUN.into()));
        }
        let mut words = self.launcher.iter().map(AsRef::as_ref).chain([program.as_os_str()]);
        let mut command = Command::new(words.next().expect("there is a program"));
        let ended = run_job(command.args(words).args(arguments), self.timeout.min(left));
        let ended = ended.map_err(|error| {
            Error::Config(format!("cannot run `{}`: {error}", command.get_program().display()))
        })?;
        Ok(ended.map_err(|failure| if self.is_spent() { CUT_SHORT.into() } else { failure }))
    }

    /// Runs this program.
    pub(crate) fn launch_own(&self, arguments: &str) -> Outcome<Printed> {
        let program = std::env::current_exe()
            .map_err(|error| Error::Fabric(format!("cannot find this program: {error}")))?;
        self.launch(&program, arguments.split_whitespace())
    }

    /// The figures of one job of a scenario.
    fn scenario(&self, case: &str) -> Outcome<Result<Vec<Record>, String>> {
        let parse = |line: &str| serde_json::from_str(&line[line.find('{')?..]).ok();
        let records = |printed: String| {
            printed.lines().filter_map(parse).filter(crate::everyday::can_be_repeated).collect()
        };
        Ok(self.launch_own(&format!("{case} --json --quick"))?.map(records))
    }

    /// Runs one job of each case, which is a scenario's arguments.
    pub(crate) fn run(&mut self, results: &mut Results, cases: &[&str]) -> Outcome {
        self.run_with(results, cases, Self::scenario)
    }

    pub(crate) fn run_with(
        &mut self,
        results: &mut Results,
        cases: &[&str],
        job: impl Fn(&Self, &str) -> Outcome<Result<Vec<Record>, String>>,
    ) -> Outcome {
        self.round += 1;
        let is_busy = !self.is_spent() && self.launcher.is_empty() && is_machine_busy();
        if !self.is_spent() {
            results.load.add_round(is_busy);
        }
        for group in
            cases.chunk_by(|a, b| a.split(" --backend").next() == b.split(" --backend").next())
        {
            let round = self.round;
            for (_, &name) in (0..).zip(group).sorted_by_key(|&(position, _)| hash(position, round))
            {
                let before = self.control();
                match job(self, name)? {
                    Ok(records) if !records.is_empty() => {
                        let controls = before
                            .zip(self.control())
                            .map(|(before, after)| Controlled { round, before, after });
                        self.keep(results, name, records, is_busy).controls.extend(controls);
                    }
                    ended => {
                        self.fail(results, name, ended.err().unwrap_or("it gave no figures".into()))
                    }
                }
            }
        }
        Ok(())
    }

    /// Under a launcher, the jobs run elsewhere.
    fn control(&self) -> Option<Control> {
        (self.launcher.is_empty() && !self.is_spent()).then(Control::measure)?
    }

    fn keep<'a>(
        &mut self,
        results: &'a mut Results,
        name: &str,
        records: Vec<Record>,
        is_busy: bool,
    ) -> &'a mut Case {
        let case = results.cases.entry(name.into()).or_default();
        if self.measured.insert(name.into()) {
            *case = Case { measured: Some(results.run.clone()), ..Case::default() };
        }
        case.load.add_round(is_busy);
        case.add(records, self.round);
        case
    }

    fn fail(&mut self, results: &mut Results, name: &str, failure: String) {
        self.failed.insert(name.into());
        let case = results.cases.entry(name.into()).or_default();
        if !is_for_budget(&failure) {
            fabric_cli::output::message(&format!("{name}: {failure}"));
        } else if !case.records.is_empty() || case.error().is_some() {
            // A spent budget tells less than what is known of the case.
            return;
        }
        case.failure = Some(failure);
        case.failed = Some(results.run.clone());
    }
}
