//! `report.html`: the answer first, then a section for each question, then every figure.

use itertools::Itertools;
use maud::{Markup, html};

use super::headline::{HEADLINES, of_fabrics};
use super::plots::{self, colour, plot};
use super::questions::QUESTIONS;
use super::{against_mpi, summary};
use crate::ranking::COLUMNS;
use crate::record::{Record, figure};
use crate::results::{Case, Results};
use crate::statistics::{LEAST_JOBS, MARGIN};

fn first_screen(results: &Results, figures: &[&Record]) -> Markup {
    let rows = summary::rows(results);
    let of_fabrics = of_fabrics(figures);
    html! {
        @for sentence in HEADLINES.iter().filter_map(|headline| headline.sentence(&of_fabrics)) { p.answer { (sentence) } }
        div.pair {
            @for headline in &HEADLINES {
                @if let Some(plot) = plots::headline(headline, &of_fabrics) { div { h3 { (headline.title) } (plot) } }
            }
        }
        @match summary::advice(results) {
            Ok(lines) => @for (work, line) in lines { p.advice { "For " (work) ", use " code { (line) } } },
            Err(cause) => p.advice { "Nothing is recommended, since " (cause) "." },
        }
        p { (summary::remarks(results).join(" ")) }
        @if !rows.is_empty() {
            div.wide { table.summary {
                tr { th { "Fabric" } @for (title, _) in COLUMNS { th { (title) } } }
                @for row in &rows {
                    tr {
                        th { @for cell in row.cells.iter().flatten().take(1) { i style={ "background:" (colour(cell.record, figures)) } {} } (row.fabric) }
                        @for cell in &row.cells {
                            @match cell {
                                Some(cell) => td.best[cell.leads] {
                                    (cell.record.shown()) " " (cell.marks()) small { (cell.record.shown_interval()) }
                                },
                                None => td { "–" },
                            }
                        }
                    }
                }
            } }
            p.note { (summary::key()) " Under each figure is its 95% interval." }
        }
    }
}

fn table(records: &[Record]) -> Markup {
    let optional = |value: Option<f64>| value.map(figure).unwrap_or_default();
    html! {
        div.wide { table {
            tr { @for name in ["bytes", "case", "metric", "value", "interval", "jobs", "p99", "processor µs"] { th { (name) } } }
            @for record in records {
                tr {
                    td { (record.bytes) } td { (record.case) } td { (record.metric) } td { (record.shown()) }
                    td { (record.shown_interval()) } td { (record.samples().len()) }
                    td { (optional(record.p99)) } td { (optional(record.cpu_us)) }
                }
            }
        } }
    }
}

/// When and under what load a case was measured, and whether its figures still count.
fn origin(results: &Results, name: &str, case: &Case) -> Markup {
    html! {
        p.note {
            @if let Some(run) = &case.measured { "Measured at " (run.date) " on " (run.machine) ". " }
            @if case.load.busy_rounds > 0 {
                "The machine was busy before " (case.load.busy_rounds) " of " (case.load.rounds) " rounds. "
            }
            @if let Some(failed) = results.outdated_by(name) {
                "These figures are not used, since " code { (failed) } " has failed in a later run."
            }
        }
    }
}

pub(crate) fn page(results: &Results) -> String {
    let figures = results.figures();
    let libraries = figures
        .iter()
        .filter(|record| !record.library.is_empty())
        .unique_by(|record| record.fabric());
    let failures: Vec<_> = results
        .cases
        .iter()
        .filter_map(|(name, case)| Some((name, case.failure.as_ref()?, case.failed.as_ref()?)))
        .collect();
    let body = html! {
        (first_screen(results, &figures))
        @if let Some(section) = against_mpi::section(&figures) { (section) }
        @for question in QUESTIONS {
            @if let Some((answer, plot)) = question.answer(&figures).zip(plot(question, &figures)) {
                h2 { (question.title) }
                (plot)
                p { (answer) " " (question.meaning) }
            }
        }
        h2 { "Machine, libraries and method" }
        ul {
            li { "The last run: " (results.run.machine) ", at " (results.run.date) }
            @if let Some(setting) = results.setting() {
                li { "Hosts: " (setting.hosts.join(", ")) }
                @if let Some(launcher) = &setting.launcher { li { "Launcher: " code { (launcher) } } }
                @for (name, value) in &setting.variables { li { code { (name) "=" (value) } } }
            }
            @for record in libraries.sorted_by_key(|record| record.fabric()) { li { (record.fabric()) ": " (record.library) } }
        }
        p {
            "Each figure is the centre of whole jobs, which took turns across the fabrics. A bar is its 95% interval or, with "
            "fewer than six jobs, their range. A verdict needs " (LEAST_JOBS) " jobs. Figures are equal if they surely differ "
            "by less than " (100.0 * MARGIN) "%."
        }
        @if !failures.is_empty() {
            details {
                summary { "Cases that have no figures from their last try" }
                ul { @for (name, failure, run) in failures { li { (name) ": " (failure) " (" (run.date) ")." } } }
            }
        }
        details {
            summary { "Every figure" }
            @for (name, case) in results.cases.iter().filter(|(_, case)| !case.records.is_empty()) {
                details {
                    summary { code { (name) } @if case.records[0].oversubscribed { " (more ranks than cores: go by processor time)" } }
                    (origin(results, name, case))
                    (table(&case.records))
                }
            }
        }
    };
    fabric_cli::chart::page("Fabric comparison", body)
}
