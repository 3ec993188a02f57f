//! `fabric-bench diff`.

use std::collections::HashMap;
use std::path::Path;

use fabric_backends::Error;
use itertools::Itertools;

use crate::bench::Outcome;
use crate::record;
use crate::results::Results;
use crate::statistics::{LEAST_JOBS, MARGIN, Verdict};

/// The chance that noise alone makes any figure at all look changed.
const RISK: f64 = 0.05;

fn read(path: &Path) -> Outcome<Results> {
    Results::read(&if path.is_dir() { path.join("results.json") } else { path.into() })
}

pub(crate) fn run(old: &Path, new: &Path) -> Outcome {
    let old = read(old)?;
    let new = read(new)?;
    let before: HashMap<_, _> =
        old.figures().into_iter().map(|record| (record.key(), record)).collect();
    // An added time is the difference of two figures that are compared themselves.
    let measured = new.figures().into_iter().filter(|record| !record.is_added_time());
    let pairs: Vec<_> =
        measured.filter_map(|record| Some((*before.get(&record.key())?, record))).collect();
    if pairs.is_empty() {
        return Err(Error::Config("the two results have no figure in common".into()));
    }
    // Bonferroni's share of the risk goes only to figures that have the jobs to make use of it.
    let repeated =
        pairs.iter().filter(|(old, new)| old.jobs.len().min(new.jobs.len()) >= LEAST_JOBS).count();
    let risk = RISK / repeated.max(1) as f64;
    let mut verdicts = Vec::new();
    for (old, new) in &pairs {
        let is_repeated = old.jobs.len().min(new.jobs.len()) >= LEAST_JOBS;
        let verdict = if is_repeated { new.against_at(old, risk) } else { Verdict::Unknown };
        if matches!(verdict, Verdict::Better | Verdict::Worse) {
            let what = [&new.scenario, &new.metric, &new.case]
                .into_iter()
                .filter(|name| !name.is_empty())
                .join(" ");
            record::print(&format!(
                "{verdict:<7}{}, {}: {what}, {} B: from {} to {}",
                new.fabric(),
                new.strategy,
                new.bytes,
                old.shown(),
                new.shown()
            ));
        }
        verdicts.push(verdict);
    }
    let count = |wanted| verdicts.iter().filter(|&&verdict| verdict == wanted).count();
    record::print(&format!(
        "Of {} figures, {} are worse, {} better, {} equal within {:.0}%, and {} not known.",
        pairs.len(),
        count(Verdict::Worse),
        count(Verdict::Better),
        count(Verdict::Equal),
        100.0 * MARGIN,
        count(Verdict::Unknown)
    ));
    if repeated < pairs.len() {
        record::print(&format!(
            "{} have fewer than {LEAST_JOBS} jobs on one side, which is too few to tell.",
            pairs.len() - repeated
        ));
    }
    if old.machine != new.machine {
        record::print(&format!("The machines differ: {}, and {}.", old.machine, new.machine));
    }
    if count(Verdict::Worse) > 0 {
        Err(Error::Fabric("a figure has become worse".into()))
    } else {
        Ok(())
    }
}
