//! The first screen: the headlines, the advice, and a row for each fabric.

use itertools::Itertools;

use super::headline::{HEADLINES, of_fabrics};
use crate::ranking::{self, BANDWIDTH, COLUMNS, ROUND_TRIP, Ranking, SOLVE, Topic};
use crate::record::Record;
use crate::results::{Case, Choice, Results, fabric_flags};
use crate::statistics::{LEAST_JOBS, MARGIN, Verdict};

pub(super) struct Cell<'a> {
    pub(super) record: &'a Record,
    /// It is the best of its column, or is within the margin of that.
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
    let columns = COLUMNS.map(|(_, topic)| of_fabrics(&topic.by_fabric(&figures)));
    let leaders = columns
        .clone()
        .map(|records| Ranking::of(records).map(|ranking| ranking.marked()).unwrap_or_default());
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
        "* marks the best of a column, and what is within {:.0}% of it, once there are {LEAST_JOBS} jobs. First contact is what a new \
         peer adds to a round trip. Round trip and rate are for 8 B, and bandwidth for 256 KiB.",
        100.0 * MARGIN
    )
}

/// For each kind of work, what to paste. Otherwise, why nothing is recommended.
pub(super) fn advice(results: &Results) -> Result<Vec<(&'static str, String)>, String> {
    let for_solve = ranking::recommend(results)?.choice.flags();
    let figures = results.figures();
    let line = |(work, topic): (&'static str, Topic)| {
        let leaders = Ranking::of(topic.by_fabric(&figures))?.leaders();
        Some((work, Choice::of(leaders.first()?).variables()))
    };
    let works = [("short calls and messages", ROUND_TRIP), ("bulk data", BANDWIDTH)];
    Ok(works.into_iter().filter_map(line).chain([("a solve", for_solve)]).collect())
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

/// Remarks on the cases that have failed, are outdated, were not run, or are not offered.
fn missing_cases(results: &Results) -> Vec<String> {
    let names = |is_one: &dyn Fn(&str, &Case) -> bool| -> Vec<_> {
        results
            .cases
            .iter()
            .filter(|(name, case)| is_one(name, case))
            .map(|(name, _)| name)
            .collect()
    };
    let failed = names(&|_, case| case.error().is_some() && case.refusal().is_none());
    let outdated = names(&|name, _| results.outdated_by(name).is_some());
    let unrun = names(&|_, case| case.is_unrun());
    let fabrics = failed.iter().map(|name| fabric_flags(name)).unique().join(", and with ");
    let remarks = [
        (failed, format!("failed, with {fabrics}")),
        (outdated, "are left out, since their figures are older than such a failure".into()),
        (unrun, "were not run, since the budget was spent".into()),
    ];
    let remarks = remarks.into_iter().filter(|(names, _)| !names.is_empty());
    let remarks = remarks
        .map(|(names, fate)| format!("{} of {} cases {fate}.", names.len(), results.cases.len()));
    let refused = results.cases.iter().filter_map(|(name, case)| Some((name, case.refusal()?)));
    let refusals = refused.unique_by(|&(_, reason)| reason).map(|(name, reason)| {
        format!("Not offered: {name}, since {}.", reason.trim_end_matches('.'))
    });
    remarks.chain(refusals).collect()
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
                "For a solve, the measurements cannot tell that from {}.",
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

/// The first column is at the left, and the others at the right.
fn lay_out(rows: &[Vec<String>]) -> String {
    let line = |row: &Vec<String>| {
        format!("{:<16}{}", row[0], row[1..].iter().map(|cell| format!("{cell:>16}")).join(""))
    };
    rows.iter().map(line).join("\n")
}

/// The first screen, for a terminal.
pub(crate) fn text(results: &Results) -> String {
    let figures = of_fabrics(&results.figures());
    let mut paragraphs = Vec::new();
    for headline in &HEADLINES {
        if let Some(sentence) = headline.sentence(&figures) {
            paragraphs.push([sentence].into_iter().chain(headline.caveats(&figures)).join(" "));
            paragraphs.push(lay_out(&headline.table(&figures)));
        }
    }
    let rows = rows(results);
    if !rows.is_empty() {
        let shown = |cell: &Option<Cell<'_>>| {
            cell.as_ref()
                .map_or("-  ".into(), |cell| format!("{}{:<2}", cell.record.shown(), cell.marks()))
        };
        let heads = [String::new()]
            .into_iter()
            .chain(COLUMNS.map(|(title, _)| format!("{title}  ")))
            .collect();
        let rows = rows.iter().map(|row| {
            [row.fabric.clone()].into_iter().chain(row.cells.iter().map(shown)).collect()
        });
        paragraphs.push(format!(
            "{}\n{}",
            lay_out(&[heads].into_iter().chain(rows).collect_vec()),
            key()
        ));
    }
    let advice = match advice(results) {
        Ok(lines) => {
            lines.iter().map(|(work, line)| format!("Recommended for {work}: {line}")).collect()
        }
        Err(cause) => vec![format!("Nothing is recommended, since {cause}.")],
    };
    paragraphs.push(advice.into_iter().chain(remarks(results)).join("\n"));
    paragraphs.join("\n\n").lines().map(str::trim_end).join("\n")
}
