//! `pentago report`. `scripts/test-pages` opens the page in a browser.

use std::collections::BTreeMap;
use std::fs;

use pentago_files::{Activity, Span, TraceWriter};
use serde_json::Value;

use crate::support::*;

#[test]
fn arrows_follow_every_request_and_delivery_forwards_across_ranks() {
    let run = solve(&format!("{SMALL} --ranks 3 --threads 2 --schedule lines --save -1 --trace"));
    has(&run.then(0, "report out"), "3 ranks with 6 threads");
    let trace: Value = serde_json::from_slice(&fs::read(run.path("trace.json")).unwrap()).unwrap();
    let mut arrows = BTreeMap::<_, Vec<_>>::new();
    for event in
        trace["traceEvents"].as_array().unwrap().iter().filter(|event| event["cat"] == "block")
    {
        arrows
            .entry((event["name"].as_str().unwrap(), event["id"].as_u64()))
            .or_default()
            .push(event);
    }
    let count =
        |kind| indicatif::HumanCount(arrows.keys().filter(|key| key.0 == kind).count() as u64);
    has(
        &run.text,
        &format!("{} blocks requested, {} delivered", count("request"), count("deliver")),
    );
    for stops in arrows.values() {
        assert_eq!(
            stops.iter().map(|stop| stop["ph"].as_str().unwrap()).collect::<String>(),
            "sttf"
        );
        assert_ne!(stops[1]["pid"], stops[2]["pid"]);
    }
    has(&solve("90094444").then(2, "report out"), "solve with --trace first");
}

#[test]
fn the_page_stays_small_on_a_million_events_and_names_the_cause() {
    let run = solve("90094444 --dir <b>");
    for rank in 0..100 {
        let kinds = [Activity::Line, Activity::Request, Activity::AwaitInput, Activity::Response];
        let span = |i: u64| {
            let activity = kinds[i as usize % 4] as u8;
            let length_ns = (i * i * (rank + 3)) % 997;
            Span {
                start_ns: 1000 * i,
                length_ns,
                block: i / 4,
                bytes: 8,
                activity,
                ..Span::default()
            }
        };
        let mut trace =
            TraceWriter::create(run.home.path().join(format!("<b>/history-{rank}.trace")), 100, 1)
                .unwrap();
        trace
            .append(&(0..10_000).map(span).collect::<Vec<_>>())
            .and_then(|()| trace.finish())
            .unwrap();
    }
    has(&run.then(0, "report <b>"), "of the time went to waiting for input");
    let page = fs::read_to_string(run.home.path().join("<b>/report.html")).unwrap();
    assert!(page.len() < 200_000, "{} bytes", page.len());
    has(&page, "1,000,000 events");
    has(&page, "The solve in &lt;b&gt;");
}

#[test]
fn gets_count_as_traffic_and_even_ranks_get_no_advice_about_a_slow_node() {
    let run = solve(&format!("{SMALL} --ranks 2 --schedule lines --input get --save -1 --trace"));
    let gets = |rank| {
        pentago_files::Trace::read(&run.path(&format!("history-{rank}.trace"))).unwrap().spans
    };
    let got: u32 = [0, 1]
        .into_iter()
        .flat_map(gets)
        .filter(|span| span.activity == Activity::Request as u8)
        .map(|span| span.bytes)
        .sum();
    assert!(got > 100_000, "{got}");

    for (second_ns, is_blamed) in [(800, false), (400, true)] {
        for (rank, busy_ns) in [(0, 800), (1, second_ns)] {
            let span = |activity: Activity, start_ns, length_ns| Span {
                start_ns,
                length_ns,
                activity: activity as u8,
                ..Span::default()
            };
            let mut trace =
                TraceWriter::create(run.path(&format!("history-{rank}.trace")), 2, 1).unwrap();
            trace
                .append(&[
                    span(Activity::Line, 0, busy_ns),
                    span(Activity::AwaitEnd, busy_ns + 100, 900 - busy_ns),
                ])
                .unwrap();
            trace.finish().unwrap();
        }
        let words = run.then(0, "report out");
        assert_eq!(words.contains("slow or shared node"), is_blamed, "{words}");
        has(&words, "10.0% of the time went to messages and setting up");
    }
}
