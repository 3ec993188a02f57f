//! The first screen: the advice, and a row for each fabric.

use itertools::Itertools;

use crate::ranking::{self, COLUMNS, Ranking, SOLVE};
use crate::record::Record;
use crate::results::{Choice, Results};
use crate::statistics::{MARGIN, Verdict};

pub(super) struct Cell<'a> {
    pub(super) record: &'a Record,
    /// It is the best of its column, or is not known to be worse than that.
    pub(super) leads: bool,
}

pub(super) struct Row<'a> {
    pub(super) fabric: String,
    pub(super) cells: Vec<Option<Cell<'a>>>,
}

pub(super) fn rows<'a>(figures: &[&'a Record]) -> Vec<Row<'a>> {
    let columns = COLUMNS.map(|(_, topic)| topic.by_fabric(figures));
    let leaders = columns
        .clone()
        .map(|records| Ranking::of(records).map(|ranking| ranking.leaders()).unwrap_or_default());
    let fabrics = columns
        .iter()
        .flatten()
        .sorted_by_key(|record| (record.backend == "local", &record.provider, &record.backend));
    let row = |fabric: String| {
        let cell = |(records, leaders): (&Vec<&'a Record>, &Vec<&Record>)| {
            let record = *records.iter().find(|record| record.fabric() == fabric)?;
            Some(Cell { record, leads: leaders.iter().any(|leader| leader.fabric() == fabric) })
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
    if results.busy_rounds > 0 {
        remarks.push(format!(
            "The machine was busy with other programs before {} of {} rounds.",
            results.busy_rounds, results.rounds
        ));
    }
    let failures = results.cases.values().filter(|case| case.failure.is_some()).count();
    if failures > 0 {
        remarks
            .push(format!("{failures} of {} cases failed or were not run.", results.cases.len()));
    }
    if !figures.is_empty() && figures.iter().all(|record| record.one_node) {
        remarks.push("All ranks ran on one node, so nothing here shows a network.".into());
    }
    remarks
}

/// The first screen, for a terminal.
pub(crate) fn text(results: &Results) -> String {
    let rows = rows(&results.figures());
    let mut lines = Vec::new();
    if !rows.is_empty() {
        lines.push(format!(
            "{:<18}{}",
            "",
            COLUMNS.iter().map(|(title, _)| format!("{title:>14} ")).join("")
        ));
        for Row { fabric, cells } in rows {
            let shown = |cell: &Option<Cell<'_>>| match cell {
                Some(cell) => {
                    format!("{:>14}{}", cell.record.shown(), if cell.leads { '*' } else { ' ' })
                }
                None => format!("{:>14} ", "-"),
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
