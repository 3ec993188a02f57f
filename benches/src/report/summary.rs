//! The first screen: the advice, and a row for each fabric.

use itertools::Itertools;

use crate::ranking::{self, COLUMNS, Ranking, SOLVE};
use crate::record::Record;
use crate::results::{Case, Choice, Results, fabric_flags};
use crate::statistics::{MARGIN, Verdict};

pub(super) struct Cell<'a> {
    pub(super) record: &'a Record,
    /// It is the best of its column, or is not known to be worse than that.
    pub(super) leads: bool,
    /// It was measured before the last run.
    is_earlier: bool,
}

impl Cell<'_> {
    pub(super) fn marks(&self) -> String {
        [(self.leads, '*'), (self.is_earlier, '†')]
            .iter()
            .filter(|mark| mark.0)
            .map(|mark| mark.1)
            .collect()
    }
}

pub(super) struct Row<'a> {
    pub(super) fabric: String,
    pub(super) cells: Vec<Option<Cell<'a>>>,
}

pub(super) fn rows<'a>(results: &'a Results) -> Vec<Row<'a>> {
    let figures = results.figures();
    let columns = COLUMNS.map(|(_, topic)| topic.by_fabric(&figures));
    let leaders = columns
        .clone()
        .map(|records| Ranking::of(records).map(|ranking| ranking.leaders()).unwrap_or_default());
    let fabrics = columns
        .iter()
        .flatten()
        .sorted_by_key(|record| (record.is_of_threads(), &record.provider, &record.backend));
    let row = |fabric: String| {
        let cell = |(records, leaders): (&Vec<&'a Record>, &Vec<&Record>)| {
            let record = *records.iter().find(|record| record.fabric() == fabric)?;
            Some(Cell {
                record,
                leads: leaders.iter().any(|leader| leader.fabric() == fabric),
                is_earlier: results.case_of(record).is_some_and(|case| results.is_earlier(case)),
            })
        };
        Row { cells: columns.iter().zip(&leaders).map(cell).collect(), fabric }
    };
    fabrics.map(|record| record.fabric()).unique().map(row).collect()
}

pub(super) fn key() -> String {
    format!(
        "* marks the best fabric of a column, and those not found to be {:.0}% worse. The threads of local are no fabric. Wildcard adds: the library's receive from \
         any sender, less its exact one, for 8 B. First contact: what a new peer adds to a round trip. Round trip and rate are \
         for 8 B, and bandwidth for 256 KiB.",
        100.0 * MARGIN
    )
}

/// The recommended flags, or else why there are none.
pub(super) fn flags(results: &Results) -> Result<String, String> {
    ranking::recommend(results).map(|recommendation| recommendation.choice.flags())
}

/// A remark on each earlier run whose figures are still used.
fn earlier_runs(results: &Results) -> Vec<String> {
    let earlier = results.standing().map(|(_, case)| case).filter(|case| results.is_earlier(case));
    let by_run = earlier.filter_map(|case| Some((case.measured.as_ref()?, case))).into_group_map();
    let mut remarks = Vec::new();
    for (run, cases) in by_run.into_iter().sorted_by_key(|&(run, _)| run) {
        let (count, all) = (cases.len(), results.cases.len());
        remarks
            .push(format!("{count} of {all} cases are from the earlier run of {} (†).", run.date));
        if run.machine != results.run.machine {
            remarks.push(format!("That was on another machine: {}.", run.machine));
        }
        let busy = cases.iter().filter(|case| case.load.is_mostly_busy()).count();
        if busy > 0 {
            remarks
                .push(format!("The machine was busy with other programs during {busy} of them."));
        }
    }
    remarks
}

/// Remarks on the cases that have failed, are outdated, or were not run.
fn missing_cases(results: &Results) -> Vec<String> {
    let names = |is_one: &dyn Fn(&str, &Case) -> bool| -> Vec<_> {
        results
            .cases
            .iter()
            .filter(|(name, case)| is_one(name, case))
            .map(|(name, _)| name)
            .collect()
    };
    let failed = names(&|_, case| case.error().is_some());
    let outdated = names(&|name, _| results.outdated_by(name).is_some());
    let unrun = names(&|_, case| case.is_unrun());
    let fabrics = failed.iter().map(|name| fabric_flags(name)).unique().join(", and with ");
    let remarks = [
        (failed, format!("failed, with {fabrics}")),
        (outdated, "are left out, since their figures are older than such a failure".into()),
        (unrun, "were not run, since the budget was spent".into()),
    ];
    let remarks = remarks.into_iter().filter(|(names, _)| !names.is_empty());
    remarks
        .map(|(names, fate)| format!("{} of {} cases {fate}.", names.len(), results.cases.len()))
        .collect()
}

/// What a reader must know beside the flags.
pub(super) fn remarks(results: &Results) -> Vec<String> {
    let figures = results.figures();
    let mut remarks = Vec::new();
    if let Some(recommendation) = &results.recommendation {
        let name = |choice: &Choice| {
            format!("{} over {} by {}", choice.backend, choice.provider, choice.receive)
        };
        if !recommendation.tied_with.is_empty() {
            remarks.push(format!(
                "The measurements cannot tell it from {}.",
                recommendation.tied_with.iter().map(name).join(", ")
            ));
        }
        if let Some(ranking) = Ranking::of(SOLVE.by_fabric(&figures)) {
            let own = ranking
                .others
                .iter()
                .find(|(record, _)| record.backend == recommendation.choice.backend);
            remarks.push(match own {
                Some((own, Verdict::Better)) => format!(
                    "A real solve disagrees: it took {} on {}, and {} on {}.",
                    own.shown(),
                    own.backend,
                    ranking.best.shown(),
                    ranking.best.backend
                ),
                _ => "In a real solve, no other fabric was found to be faster.".into(),
            });
        }
    }
    if results.load.busy_rounds > 0 {
        remarks.push(format!(
            "The machine was busy with other programs before {} of {} rounds.",
            results.load.busy_rounds, results.load.rounds
        ));
    }
    remarks.extend(earlier_runs(results));
    remarks.extend(missing_cases(results));
    if !figures.is_empty() && figures.iter().all(|record| record.one_node) {
        remarks.push("All ranks ran on one node, so nothing here shows a network.".into());
    }
    remarks
}

/// The first screen, for a terminal.
pub(crate) fn text(results: &Results) -> String {
    let rows = rows(results);
    let mut lines = Vec::new();
    if !rows.is_empty() {
        lines.push(format!(
            "{:<18}{}",
            "",
            COLUMNS.iter().map(|(title, _)| format!("{title:>13}  ")).join("")
        ));
        for Row { fabric, cells } in rows {
            let shown = |cell: &Option<Cell<'_>>| match cell {
                Some(cell) => {
                    format!("{:>13}{:<2}", cell.record.shown(), cell.marks())
                }
                None => format!("{:>13}  ", "-"),
            };
            lines.push(format!("{fabric:<18}{}", cells.iter().map(shown).join("")));
        }
        lines.push(key() + "\n");
    }
    lines.push(match flags(results) {
        Ok(flags) => format!("Recommended for a solve: {flags}"),
        Err(cause) => format!("Nothing is recommended, since {cause}."),
    });
    lines.extend(remarks(results));
    lines.iter().map(|line| line.trim_end()).join("\n")
}
