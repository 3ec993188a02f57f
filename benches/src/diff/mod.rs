//! `fabric-bench diff`: what has changed between two results.
//!
//! Each figure that both have gets a verdict, apart from the machine's [drift]. A case of the old results is *lost* if the new ones fail at it, or lack any of its
//! figures. A worse figure and a lost case each fail the diff.

mod drift;
mod print;

use std::collections::{HashMap, HashSet};

use fabric_backends::Error;
use itertools::Itertools;
use serde::Serialize;

use crate::arguments;
use crate::bench::Outcome;
use crate::record::{self, Record};
use crate::results::{Case, Results};
use crate::statistics::{LEAST_JOBS, Verdict};
use drift::{Judgement, Side};

/// The chance that noise alone makes any figure at all look changed.
const RISK: f64 = 0.05;

/// A figure that both results have.
struct Change<'a> {
    old: &'a Record,
    new: &'a Record,
    verdict: Verdict,
    /// See [`drift::Judgement`].
    worsening: Option<f64>,
}

impl Change<'_> {
    fn is_repeated(&self) -> bool {
        self.old.jobs.len().min(self.new.jobs.len()) >= LEAST_JOBS
    }

    /// The new value over the old.
    fn ratio(&self) -> Option<f64> {
        Some(self.new.value / self.old.value).filter(|ratio| ratio.is_finite())
    }

    /// The same, beyond drift.
    fn net_ratio(&self) -> Option<f64> {
        let sign = (self.new.cost_of(2.0) - self.new.cost_of(1.0)).signum();
        Some((sign * self.worsening?).exp()).filter(|ratio| ratio.is_finite())
    }
}

#[derive(Serialize)]
struct Lost<'a> {
    case: &'a str,
    cause: String,
    /// The new results have not tried the case, so it may still work.
    unrun: bool,
}

/// A fabric whose library has changed.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
struct Library<'a> {
    fabric: String,
    old: &'a str,
    new: &'a str,
}

struct Diff<'a> {
    old: &'a Results,
    new: &'a Results,
    /// Worse figures come first, then those that are not known. Within a verdict, the worst comes first.
    changes: Vec<Change<'a>>,
    lost: Vec<Lost<'a>>,
}

fn changes<'a>(old: &'a Results, new: &Results, figures: &[&'a Record]) -> Vec<Change<'a>> {
    let old_figures = old.figures();
    let before: HashMap<_, _> = old_figures.iter().map(|&record| (record.key(), record)).collect();
    let pair = |&new: &&'a Record| {
        Some(Change {
            old: before.get(&new.key())?,
            new,
            verdict: Verdict::Unknown,
            worsening: None,
        })
    };
    // An added time is the difference of two figures that are compared themselves.
    let measured = figures.iter().filter(|record| !record.is_added_time());
    let mut changes: Vec<_> = measured.filter_map(pair).collect();
    // Bonferroni's share of the risk goes only to figures that have the jobs to make use of it.
    let risk = RISK / changes.iter().filter(|change| change.is_repeated()).count().max(1) as f64;
    let sides = [Side { results: old, figures: &old_figures }, Side { results: new, figures }];
    for change in &mut changes {
        let Judgement { verdict, worsening } = drift::judge(&sides, [change.old, change.new], risk);
        change.worsening = worsening;
        if change.is_repeated() {
            change.verdict = verdict;
        }
    }
    let order = [Verdict::Worse, Verdict::Unknown, Verdict::Better, Verdict::Equal];
    changes.sort_by(|a, b| b.worsening.unwrap_or(0.0).total_cmp(&a.worsening.unwrap_or(0.0)));
    changes.sort_by_key(|change| order.iter().position(|&verdict| verdict == change.verdict));
    changes
}

/// Whether the new results began as a copy of the old, and have not run this case again.
fn is_carried_over(old: &Results, new: &Results, case: &Case) -> bool {
    old.run != new.run
        && new.is_earlier(case)
        && old.cases.values().any(|before| before.measured == case.measured)
}

fn lost<'a>(old: &'a Results, new: &Results, figures: &[&'a Record]) -> Vec<Lost<'a>> {
    let keys: HashSet<_> = figures.iter().map(|record| record.key()).collect();
    let judge = |(name, before): (&'a String, &'a Case)| {
        let missing: Vec<_> = before
            .records
            .iter()
            .filter(|record| !record.is_added_time() && !keys.contains(&record.key()))
            .collect();
        let now = new
            .cases
            .get(name)
            .filter(|now| now.error().is_some() || !is_carried_over(old, new, now));
        let error = now.and_then(Case::error);
        // A case that failed now and then before is lost only with its figures.
        if missing.is_empty() && (error.is_none() || before.error().is_some()) {
            return None;
        }
        let (cause, unrun) = match (error, new.outdated_by(name), now) {
            (Some(error), ..) => (error.into(), false),
            (None, Some(failed), _) => (format!("`{failed}` has failed since it last ran"), false),
            (None, None, None) => ("it was not run".into(), true),
            (None, None, Some(now)) if now.is_unrun() => (now.failure.clone()?, true),
            (None, None, Some(_)) => {
                let (count, all) = (missing.len(), before.records.len());
                let first = missing.first()?.title();
                (format!("it lacks {count} of {all} figures, such as {first}"), false)
            }
        };
        Some(Lost { case: name, cause, unrun })
    };
    old.standing().filter_map(judge).collect()
}

impl<'a> Diff<'a> {
    fn new(old: &'a Results, new: &'a Results) -> Self {
        let mut figures = new.figures();
        figures.retain(|record| {
            !new.case_of(record).is_some_and(|case| is_carried_over(old, new, case))
        });
        Self { old, new, changes: changes(old, new, &figures), lost: lost(old, new, &figures) }
    }

    fn count(&self, verdict: Verdict) -> usize {
        self.changes.iter().filter(|change| change.verdict == verdict).count()
    }

    fn libraries(&self) -> Vec<Library<'a>> {
        let library = |&Change { old, new, .. }: &Change<'a>| Library {
            fabric: new.fabric(),
            old: &old.library,
            new: &new.library,
        };
        let changed = self.changes.iter().map(library).filter(|library| library.old != library.new);
        changed.sorted().dedup().collect()
    }
}

pub(crate) fn run(arguments: &arguments::Diff) -> Outcome {
    let old = Results::read(&arguments.old)?;
    let new = Results::read(&arguments.new)?;
    let diff = Diff::new(&old, &new);
    let lost = diff.lost.iter().filter(|lost| !(lost.unrun && arguments.allow_unrun)).count();
    if diff.changes.is_empty() && lost == 0 {
        return Err(Error::Config("the two results have no figure in common".into()));
    }
    record::print(&if arguments.json {
        print::json(&diff).to_string()
    } else {
        print::text(&diff)
    });
    match (diff.count(Verdict::Worse), lost) {
        (0, 0) => Ok(()),
        (0, _) if diff.lost.iter().all(|lost| lost.unrun) => Err(Error::Fabric(
            "a case was not run again. To compare only those that were, give --allow-unrun".into(),
        )),
        (0, _) => Err(Error::Fabric("a case is lost".into())),
        _ => Err(Error::Fabric("a figure has become worse".into())),
    }
}
