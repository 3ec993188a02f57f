//! `results.json`.
//!
//! Runs into one folder are merged, so its cases can be of different runs. Each case names the run that measured it, and the run
//! in which it last failed. No figure is removed by a failure. But it is *outdated*, and so out of every table and comparison,
//! once a later run has failed at its case or at its fabric's `summary`.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::Path;

use fabric_backends::{Error, Tuning};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::control::Controlled;
use crate::record::Record;
use crate::statistics::Sample;

pub(crate) const NOT_RUN: &str = "it was not run: the budget was spent";
pub(crate) const CUT_SHORT: &str = "it was cut short: the budget was spent";

/// What starts the failure of a case that its fabric has refused.
pub(crate) const NOT_OFFERED: &str = "it is not offered: ";

/// Whether a case has no result only since the budget was spent.
pub(crate) fn is_for_budget(failure: &str) -> bool {
    [NOT_RUN, CUT_SHORT].contains(&failure)
}

/// One call of `compare`.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct Run {
    /// It rises with each run into a folder. Dates cannot order runs, since the clocks of machines differ.
    #[serde(default, rename = "run")]
    pub(crate) number: u32,
    pub(crate) machine: String,
    pub(crate) date: String,
}

/// Where and how the jobs of a run were started.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Setting {
    pub(crate) hosts: Vec<String>,
    pub(crate) launcher: Option<String>,
    /// The limit on the jobs of a case.
    pub(crate) most_jobs: u32,
    /// Those that a library or this transport reads.
    pub(crate) variables: BTreeMap<String, String>,
}

/// A count of rounds, and of those before which other programs were using the processors.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Load {
    pub(crate) rounds: u32,
    pub(crate) busy_rounds: u32,
}

impl Load {
    pub(crate) fn add_round(&mut self, is_busy: bool) {
        self.rounds = self.rounds.saturating_add(1);
        self.busy_rounds = self.busy_rounds.saturating_add(is_busy.into());
    }

    pub(crate) fn is_mostly_busy(self) -> bool {
        self.busy_rounds > self.rounds / 2
    }
}

/// The part of a case's name that picks its fabric, such as `--backend ucx --provider shm`.
pub(crate) fn fabric_flags(name: &str) -> String {
    let words = name.split(' ').tuple_windows();
    let flags = words.filter(|(flag, _)| ["--backend", "--provider"].contains(flag));
    flags.map(|(flag, value)| format!("{flag} {value}")).join(" ")
}

/// The jobs of one command line.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Case {
    pub(crate) records: Vec<Record>,
    /// The run that gave the records.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) measured: Option<Run>,
    /// Of the rounds that gave the records.
    #[serde(default)]
    pub(crate) load: Load,
    /// Of the jobs that gave the records, if they ran on this machine.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) controls: Vec<Controlled>,
    /// The last one, unless a later run has measured the case.
    pub(crate) failure: Option<String>,
    /// The run of that failure.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) failed: Option<Run>,
}

impl Case {
    /// The failure, unless it is only that the budget was spent.
    pub(crate) fn error(&self) -> Option<&str> {
        self.failure.as_deref().filter(|failure| !is_for_budget(failure))
    }

    /// Why the fabric does not offer the case, if that is its failure.
    pub(crate) fn refusal(&self) -> Option<&str> {
        self.failure.as_deref()?.strip_prefix(NOT_OFFERED)
    }

    /// Whether the budget was spent before the case had a job.
    pub(crate) fn is_unrun(&self) -> bool {
        self.failure.as_deref().is_some_and(is_for_budget)
    }

    /// Whether this very record is one of the case's.
    pub(crate) fn holds(&self, record: &Record) -> bool {
        self.records.as_ptr_range().contains(&std::ptr::from_ref(record))
    }

    /// Adds the figures of one more job.
    pub(crate) fn add(&mut self, records: Vec<Record>, round: u64) {
        for new in records {
            let sample = Sample { round, value: new.value };
            let position = self.records.iter().position(|known| known.key() == new.key());
            let position = position.unwrap_or_else(|| {
                self.records.push(new);
                self.records.len() - 1
            });
            self.records[position].add_job(sample);
        }
    }

    pub(crate) fn jobs(&self) -> usize {
        self.records.first().map_or(0, |record| record.samples().len())
    }
}

/// A back end, a provider and a strategy.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Choice {
    pub(crate) backend: String,
    pub(crate) provider: String,
    pub(crate) receive: String,
}

impl Choice {
    pub(crate) fn of(record: &Record) -> Self {
        Self {
            backend: record.backend.clone(),
            provider: record.provider.clone(),
            receive: record.strategy.clone(),
        }
    }

    /// The same for any program's environment.
    pub(crate) fn variables(&self) -> String {
        let provider =
            (self.provider != "default").then(|| format!(" FABRIC_PROVIDER={}", self.provider));
        format!(
            "FABRIC_BACKEND={}{} FABRIC_RECEIVE={}",
            self.backend,
            provider.unwrap_or_default(),
            self.receive
        )
    }

    pub(crate) fn flags(&self) -> String {
        let names = [&self.backend, &self.provider, &self.receive].map(String::clone);
        Tuning::new(names, false).to_string()
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Recommendation {
    #[serde(flatten)]
    pub(crate) choice: Choice,
    pub(crate) one_node: bool,
    /// The choices that the measurements cannot tell from it.
    #[serde(default)]
    pub(crate) tied_with: Vec<Choice>,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Results {
    pub(crate) version: u32,
    /// The last run.
    #[serde(flatten)]
    pub(crate) run: Run,
    pub(crate) recommendation: Option<Recommendation>,
    /// Of the last run.
    #[serde(flatten)]
    pub(crate) load: Load,
    /// By the number of the run.
    #[serde(default)]
    pub(crate) settings: BTreeMap<u32, Setting>,
    /// By command line, so that a later run replaces only the cases that it repeats.
    pub(crate) cases: BTreeMap<String, Case>,
}

impl Results {
    pub(crate) fn read(path: &Path) -> Result<Self, Error> {
        let path = &Tuning::file_of(path);
        let refusal = |cause: String| Error::Config(format!("{}: {cause}", path.display()));
        let text = std::fs::read_to_string(path).map_err(|error| refusal(error.to_string()))?;
        let mut results: Self =
            serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|error| {
                refusal(format!("these are no results of `fabric-bench compare`: {error}"))
            })?;
        if results.version > Tuning::VERSION {
            return Err(refusal(format!("version {} needs a newer build", results.version)));
        }
        // A file whose cases name no run tells only of its last one.
        for case in results.cases.values_mut() {
            if case.measured.is_none() && !case.records.is_empty() {
                case.measured = Some(results.run.clone());
                case.load = results.load;
            }
            if case.failure.is_some() {
                case.failed.get_or_insert_with(|| results.run.clone());
            }
        }
        Ok(results)
    }

    /// That of the last run, unless the file is older than settings are.
    pub(crate) fn setting(&self) -> Option<&Setting> {
        self.settings.get(&self.run.number)
    }

    /// If a case's figures are outdated, the name of the case whose failure has made them so.
    pub(crate) fn outdated_by(&self, name: &str) -> Option<&str> {
        let measured = self.cases.get(name)?.measured.as_ref()?;
        let has_failed_since = |case: &Case| {
            case.error().is_some() && case.failed.as_ref().is_some_and(|run| run > measured)
        };
        let bears_on_it = |other: &str| {
            other == name
                || other.starts_with("summary") && fabric_flags(other) == fabric_flags(name)
        };
        let mut failed = self.cases.iter().filter(|(_, case)| has_failed_since(case));
        failed.find(|(other, _)| bears_on_it(other)).map(|(other, _)| other.as_str())
    }

    /// The cases that have figures which are not outdated, with their names.
    pub(crate) fn standing(&self) -> impl Iterator<Item = (&String, &Case)> {
        let stands =
            |name, case: &Case| !case.records.is_empty() && self.outdated_by(name).is_none();
        self.cases.iter().filter(move |(name, case)| stands(name.as_str(), case))
    }

    /// Each figure once: from the latest run that has it, and there from the case that has repeated it most.
    pub(crate) fn figures(&self) -> Vec<&Record> {
        let cases = self.standing().map(|(_, case)| case);
        let cases = cases.sorted_by_key(|case| Reverse((&case.measured, case.jobs())));
        cases.flat_map(|case| &case.records).unique_by(|record| record.key()).collect()
    }

    /// The case that one of the `figures` is from.
    pub(crate) fn case_of(&self, record: &Record) -> Option<&Case> {
        self.cases.values().find(|case| case.holds(record))
    }

    /// Whether the case was measured before the last run.
    pub(crate) fn is_earlier(&self, case: &Case) -> bool {
        case.measured.as_ref().is_some_and(|run| *run != self.run)
    }
}
