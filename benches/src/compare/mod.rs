//! `fabric-bench compare`: which cases get the budget, and saving the results after each round.
//!
//! The cases of the first screen run first, until verdicts are possible. Then come the other scenarios, and the solves. What
//! is left of the budget goes to the comparisons that are not yet known.

mod cases;
pub(crate) mod setting;
mod solve;

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use fabric_backends::{Error, Tuning};
use itertools::Itertools;

use crate::arguments::Compare;
use crate::bench::Outcome;
use crate::ranking::{self, BLOCK, COLUMNS, Ranking};
use crate::record;
use crate::report;
use crate::results::{Results, Run};
use crate::rounds::Rounds;
use crate::statistics::LEAST_JOBS;
use cases::{Batch, Cases, Fabric};

const BUDGET: Duration = Duration::from_secs(20 * 60);
const QUICK_BUDGET: Duration = Duration::from_secs(170);

fn machine() -> String {
    let system = rustix::system::uname();
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let table = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let model =
        table.lines().find_map(|line| Some(line.strip_prefix("model name")?.split_once(": ")?.1));
    let [name, release, kind] =
        [system.sysname(), system.release(), system.machine()].map(|text| text.to_string_lossy());
    format!("{}, {cores} cores, {name} {release}", model.unwrap_or(&kind))
}

struct Comparison<'a> {
    out: &'a Path,
    most_jobs: usize,
    /// When the budget is spent.
    end: Instant,
    results: Results,
    rounds: Rounds,
}

impl Comparison<'_> {
    fn save(&mut self) -> std::io::Result<()> {
        self.results.recommendation = ranking::recommend(&self.results).ok();
        let files = [
            ("results.json", serde_json::to_string_pretty(&self.results)?),
            ("results.csv", report::csv(&self.results)?),
            ("report.html", report::page(&self.results)),
        ];
        for (name, text) in files {
            let draft = self.out.join(format!("{name}.draft"));
            fs::write(&draft, text)?;
            fs::rename(draft, self.out.join(name))?;
        }
        Ok(())
    }

    /// Runs rounds of the cases that `is_wanted` picks, each of which has had fewer than `jobs`, until there are none.
    fn repeat(
        &mut self,
        cases: &[String],
        jobs: usize,
        is_wanted: impl Fn(&Results, &str) -> bool,
    ) -> Outcome {
        loop {
            let jobs = jobs.min(self.most_jobs);
            let is_due = |case: &&str| {
                self.rounds.wants(&self.results, case, jobs) && is_wanted(&self.results, case)
            };
            let due: Vec<_> = cases.iter().map(String::as_str).filter(is_due).collect();
            let Some(first) = due.first() else { return Ok(()) };
            if !self.rounds.is_spent() {
                fabric_cli::output::message(&format!(
                    "round {}: {} jobs of {}, with {} left at most",
                    self.results.load.rounds + 1,
                    due.len(),
                    due.iter().filter_map(|case| case.split(' ').next()).dedup().join(", "),
                    humantime::format_duration(Duration::from_secs(
                        self.end.saturating_duration_since(Instant::now()).as_secs()
                    ))
                ));
            }
            if first.starts_with("solve") {
                self.rounds.run_with(&mut self.results, &due, |rounds, case| {
                    solve::job(rounds, case, self.out)
                })?;
            } else {
                self.rounds.run(&mut self.results, &due)?;
            }
            self.save()
                .map_err(|error| Error::Fabric(format!("{}: {error}", self.out.display())))?;
            if self.rounds.is_spent() {
                return Ok(());
            }
        }
    }

    /// Runs one batch after another, until `deadline` at the latest.
    fn run_until(&mut self, deadline: Instant, batches: &[Batch]) -> Outcome {
        self.rounds.deadline = deadline;
        for Batch { cases, jobs } in batches {
            self.repeat(cases, *jobs, |_, _| true)?;
            let is_refused = |case: &&String| {
                self.results.cases.get(*case).is_some_and(|case| case.refusal().is_some())
            };
            let smaller: Vec<_> =
                cases.iter().filter(is_refused).filter_map(|case| cases::smaller(case)).collect();
            self.repeat(&smaller, *jobs, |_, _| true)?;
        }
        Ok(())
    }
}

/// Whether a figure of this case is in a comparison of the first screen whose verdict is not known.
fn is_unsettled(results: &Results, case: &str) -> bool {
    let figures = results.figures();
    let columns = COLUMNS.iter().map(|(_, topic)| topic.by_fabric(&figures));
    let rankings = columns.chain([BLOCK.by_choice(&figures)]).filter_map(Ranking::of);
    let own = results.cases.get(case);
    rankings
        .flat_map(|ranking| ranking.open())
        .any(|record| own.is_some_and(|own| own.holds(record)))
}

pub(crate) fn run(arguments: &Compare) -> Outcome {
    let Compare { out, quick, .. } = arguments;
    let launcher = shlex::split(arguments.launcher.as_deref().unwrap_or_default());
    let launcher = launcher.ok_or_else(|| Error::Config("--launcher has an open quote".into()))?;
    let is_launched = !launcher.is_empty();
    let budget = arguments.budget.unwrap_or(if *quick { QUICK_BUDGET } else { BUDGET });
    let rounds = Rounds::new(launcher, arguments.timeout, budget);
    let fabrics = Fabric::all(is_launched);
    if fabrics.is_empty() {
        return Err(Error::Config(
            "a launcher needs a fabric: build with `--features mpi`, `ofi` or `ucx`".into(),
        ));
    }
    let Cases { first, others } = Cases::new(arguments, &fabrics, is_launched);
    let solves = if *quick || !arguments.only.is_empty() {
        Vec::new()
    } else {
        solve::cases(&fabrics, is_launched)
    };

    let path = out.join("results.json");
    let earlier = if path.exists() { Results::read(&path)? } else { Results::default() };
    let mut results = Results {
        version: Tuning::VERSION,
        run: Run {
            number: earlier.run.number.saturating_add(1),
            machine: machine(),
            date: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
        },
        settings: earlier.settings,
        cases: earlier.cases,
        ..Results::default()
    };
    results.settings.insert(results.run.number, setting::find(&rounds, arguments)?);
    let end = rounds.deadline;
    let mut comparison =
        Comparison { out, most_jobs: arguments.jobs as usize, end, results, rounds };
    fs::create_dir_all(out)
        .and_then(|()| comparison.save())
        .map_err(|error| Error::Config(format!("{}: {error}", out.display())))?;

    // A tenth of the budget is kept for the comparisons that are still open, and another for the solves at the end.
    let tenth = if solves.is_empty() {
        Duration::ZERO
    } else {
        end.saturating_duration_since(Instant::now()) / 10
    };
    comparison.run_until(end - tenth, &first)?;
    comparison.run_until(end - 2 * tenth, &others)?;
    comparison.rounds.deadline = end - tenth;
    let all: Vec<_> =
        first.into_iter().chain(others).flat_map(|batch| batch.cases).unique().collect();
    comparison.repeat(&all, usize::MAX, is_unsettled)?;
    comparison.run_until(end, &[Batch { cases: solves, jobs: LEAST_JOBS }])?;

    record::print(&report::text(&comparison.results));
    record::print(&format!("The report is {}", out.join("report.html").display()));
    if comparison.rounds.measured.is_empty() {
        Err(Error::Fabric("no case ran".into()))
    } else {
        Ok(())
    }
}
