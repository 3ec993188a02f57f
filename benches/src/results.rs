//! `results.json`.

use std::collections::BTreeMap;
use std::path::Path;

use fabric_backends::{Error, Tuning};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::record::Record;
use crate::statistics::Sample;

/// The jobs of one command line.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Case {
    pub(crate) records: Vec<Record>,
    pub(crate) failure: Option<String>,
}

impl Case {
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
    pub(crate) machine: String,
    pub(crate) date: String,
    pub(crate) recommendation: Option<Recommendation>,
    /// The rounds of the last run, and those before which other programs were using the processors.
    #[serde(default)]
    pub(crate) rounds: u32,
    #[serde(default)]
    pub(crate) busy_rounds: u32,
    /// By command line, so that a later run replaces only the cases that it repeats.
    pub(crate) cases: BTreeMap<String, Case>,
}

impl Results {
    pub(crate) fn read(path: &Path) -> Result<Self, Error> {
        let refusal = |cause: String| Error::Config(format!("{}: {cause}", path.display()));
        let text = std::fs::read_to_string(path).map_err(|error| refusal(error.to_string()))?;
        let results: Self =
            serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|error| {
                refusal(format!("these are no results of `fabric-bench compare`: {error}"))
            })?;
        if results.version > Tuning::VERSION {
            return Err(refusal(format!("version {} needs a newer build", results.version)));
        }
        Ok(results)
    }

    /// Each figure once, from the case that has repeated it most.
    pub(crate) fn figures(&self) -> Vec<&Record> {
        let cases = self.cases.values().sorted_by_key(|case| std::cmp::Reverse(case.jobs()));
        cases.flat_map(|case| &case.records).unique_by(|record| record.key()).collect()
    }
}
