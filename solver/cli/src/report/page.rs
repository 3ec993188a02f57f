//! `report.html`: one page that needs nothing else, and no script.

use std::path::Path;

use bytesize::ByteSize;
use fabric_cli::chart::{self, Frame};
use maud::{Markup, html};
use pentago_files::Activity;

use super::chart::{COLOURS, MARGIN, clock, histogram};
use super::findings::{Findings, REST, SENDS, STATES, STEPS};
use super::timeline::{Timeline, activity, name};
use crate::display::{counted, time};

fn overview(timeline: &Timeline, findings: &Findings) -> Markup {
    let length_ns = timeline.length_ns as f64;
    let row_height = (240.0 / findings.rows.len() as f64).clamp(22.0, 80.0).round();
    let height = row_height * findings.rows.len() as f64;
    let rows = html! {
        @for (number, row) in findings.rows.iter().enumerate() {
            @let top = number as f64 * row_height;
            @let first = row.ranks.start;
            @let last = row.ranks.end - 1;
            (chart::stack(&row.shares, &COLOURS, 1.0, top..top + row_height - 3.0))
            (chart::side_label(top + row_height / 2.0, &if first == last { format!("rank {first}") } else { format!("ranks {first}–{last}") }))
        }
        (chart::side_label(-8.0, "slice"))
        @for slice in timeline.ranks[0].spans.iter().filter(|span| activity(span) == Activity::Slice).take(64) {
            @let has_room = slice.length_ns as f64 / length_ns > 0.05;
            (chart::marker(slice.start_ns as f64 / length_ns, height, &if has_room { slice.slice.to_string() } else { String::new() }))
        }
    };
    Frame { title: "What the threads of each rank did over time", margin: MARGIN, height }
        .around(clock(length_ns / 1e9), rows)
}

fn bandwidth(timeline: &Timeline, findings: &Findings) -> Markup {
    const HEIGHT: f64 = 160.0;
    let peak = (0..STEPS)
        .map(|step| findings.bandwidth.iter().map(|kind| kind[step]).sum())
        .fold(1.0, f64::max);
    let areas = html! {
        (chart::stack(&findings.bandwidth, &COLOURS, peak, 0.0..HEIGHT))
        (chart::side_label(0.0, &format!("{}/s", ByteSize(peak as u64)))) (chart::side_label(HEIGHT, "0"))
    };
    Frame { title: "Bytes a second over time", margin: MARGIN, height: HEIGHT }
        .around(clock(timeline.length_ns as f64 / 1e9), areas)
}

fn idleness(timeline: &Timeline, findings: &Findings) -> Markup {
    let most = findings.shares[1..].iter().copied().fold(1e-9, f64::max);
    let thread_seconds = timeline.length_ns as f64 / 1e9 * timeline.threads() as f64;
    html! {
        table {
            @for (((state, _), share), colour) in STATES.iter().zip(findings.shares).zip(COLOURS).skip(1) {
                tr {
                    td { (name(*state)) } td { (if share > 0.0 { time(share * thread_seconds) } else { "none".into() }) }
                    td { i style=(format!("background:{colour};width:{:.0}px", 300.0 * share / most)) {} (format!("{:.1}%", 100.0 * share)) }
                }
            }
        }
    }
}

pub(super) fn render(folder: &Path, timeline: &Timeline, findings: &Findings) -> String {
    let title = format!("The solve in {}", folder.display());
    let times = [("Request latency", &findings.latencies), ("Time inside sends", &findings.sends)];
    let body = html! {
        h2 { "What held the run back" }
        ul { @for sentence in findings.words(timeline) { li { (sentence) } } }
        h2 { "Timeline" }
        (chart::legend(STATES.iter().map(|state| name(state.0)).zip(COLOURS).chain([(REST, "#fff;outline:1px solid #a9b2c1")])))
        (overview(timeline, findings))
        p.note {
            "A row's height is all of its threads. Thread 0 also moves messages while it computes. trace.json has all "
            (counted(timeline.spans().count() as u64, "event")) "."
            @if timeline.ranks.len() > 1 { " Clocks are aligned to within " (time(timeline.clock_error_ns as f64 / 1e9)) "." }
        }
        h2 { "Idle time by cause, over all threads" }
        div.wide { (idleness(timeline, findings)) }
        h2 { "Bandwidth" }
        @if findings.sends.is_empty() { p { "No block travelled between ranks." } } @else {
            (chart::legend(SENDS.into_iter().zip(COLOURS)))
            (bandwidth(timeline, findings))
        }
        @for (title, times) in times.into_iter().filter(|(_, times)| !times.is_empty()) {
            h2 { (title) } (histogram(title, times))
        }
    };
    chart::page(&title, body)
}
