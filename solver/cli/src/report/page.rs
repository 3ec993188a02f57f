//! `report.html`: one page that needs nothing else, and no script.

use std::path::Path;

use bytesize::ByteSize;
use maud::{DOCTYPE, Markup, PreEscaped, html};
use pentago_files::Activity;

use super::chart::{self, COLOURS};
use super::findings::{Findings, SENDS, STATES, STEPS};
use super::timeline::{Timeline, activity, name};
use crate::display::{counted, time};

const STYLE: &str = "body{font:15px/1.5 system-ui,sans-serif;max-width:62rem;margin:2rem auto;padding:0 1rem;color:#1c2330}\
h1{font-size:1.5rem;overflow-wrap:anywhere}h2{margin:1.6rem 0 .3rem;font-size:1.15rem}ul{margin:0;padding-left:1.2rem}\
svg{width:100%;height:auto;font-size:13px;fill:#1c2330}.floor{fill:#f2f4f8}.tick{stroke:#5a6475}.marker{stroke:#1c2330;stroke-width:.5}\
.legend,.note{margin:.2rem 0;color:#5a6475;font-size:13px}.legend span{white-space:nowrap;margin-right:.8rem}\
i{display:inline-block;width:.7rem;height:.7rem;margin-right:.3rem}td{padding-right:.8rem;white-space:nowrap}";

fn overview(timeline: &Timeline, findings: &Findings) -> Markup {
    let length_ns = timeline.length_ns as f64;
    let row_height = (240.0 / findings.rows.len() as f64).clamp(22.0, 80.0).round();
    let height = row_height * findings.rows.len() as f64;
    let rows = html! {
        @for (number, row) in findings.rows.iter().enumerate() {
            @let (top, first, last) = (number as f64 * row_height, row.ranks.start, row.ranks.end - 1);
            (chart::stack(&row.shares, 1.0, top, row_height - 3.0))
            (chart::side_label(top + row_height / 2.0, &if first == last { format!("rank {first}") } else { format!("ranks {first}–{last}") }))
        }
        (chart::side_label(-8.0, "slice"))
        @for slice in timeline.ranks[0].spans.iter().filter(|span| activity(span) == Activity::Slice).take(64) {
            (chart::marker(slice.start_ns as f64 / length_ns, slice.length_ns as f64 / length_ns, height, slice.slice.into()))
        }
    };
    chart::frame(
        "What the threads of each rank did over time",
        height,
        chart::clock(length_ns / 1e9),
        rows,
    )
}

fn bandwidth(timeline: &Timeline, findings: &Findings) -> Markup {
    const HEIGHT: f64 = 160.0;
    let peak = (0..STEPS)
        .map(|step| findings.bandwidth.iter().map(|kind| kind[step]).sum())
        .fold(1.0, f64::max);
    let areas = html! {
        (chart::stack(&findings.bandwidth, peak, 0.0, HEIGHT))
        (chart::side_label(0.0, &format!("{}/s", ByteSize(peak as u64)))) (chart::side_label(HEIGHT, "0"))
    };
    chart::frame(
        "Bytes a second over time",
        HEIGHT,
        chart::clock(timeline.length_ns as f64 / 1e9),
        areas,
    )
}

fn idleness(timeline: &Timeline, findings: &Findings) -> Markup {
    let most = findings.shares[1..].iter().copied().fold(1e-9, f64::max);
    let thread_seconds = timeline.length_ns as f64 / 1e9 * timeline.threads() as f64;
    html! {
        table {
            @for (((state, _), share), colour) in STATES.iter().zip(findings.shares).zip(COLOURS).skip(1) {
                tr {
                    td { (name(*state)) } td { (if share > 0.0 { time(share * thread_seconds) } else { "none".into() }) }
                    td { i style=(format!("background:{colour};width:{:.0}px", 400.0 * share / most)) {} (format!("{:.1}%", 100.0 * share)) }
                }
            }
        }
    }
}

pub(super) fn render(folder: &Path, timeline: &Timeline, findings: &Findings) -> String {
    let title = format!("The solve in {}", folder.display());
    let times = [("Request latency", &findings.latencies), ("Time inside sends", &findings.sends)];
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8"; meta name="viewport" content="width=device-width";
                title { (title) } style { (PreEscaped(STYLE)) }
            }
            body {
                h1 { (title) }
                h2 { "What held the run back" }
                ul { @for sentence in findings.words(timeline) { li { (sentence) } } }
                h2 { "Timeline" }
                (chart::legend(STATES.iter().map(|state| name(state.0))))
                (overview(timeline, findings))
                p.note {
                    "A row's height is all of its threads. Thread 0 also moves messages while it computes. trace.json has all "
                    (counted(timeline.spans().count() as u64, "event")) "."
                    @if timeline.ranks.len() > 1 { " Clocks are aligned to within " (time(timeline.clock_error_ns as f64 / 1e9)) "." }
                }
                h2 { "Idle time by cause, over all threads" }
                (idleness(timeline, findings))
                h2 { "Bandwidth" }
                @if findings.sends.is_empty() { p { "No block travelled between ranks." } } @else {
                    (chart::legend(SENDS.iter().map(|send| send.1)))
                    (bandwidth(timeline, findings))
                }
                @for (title, times) in times.into_iter().filter(|(_, times)| !times.is_empty()) {
                    h2 { (title) } (chart::histogram(title, times))
                }
            }
        }
    };
    page.into_string()
}
