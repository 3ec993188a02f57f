//! `trace.json`, in the Trace Event Format. A rank is a process.
//!
//! An arrow runs from each request through its response to the line that wanted it, and from each line
//! through its deliveries to the lines that take them.

use std::collections::HashMap;
use std::io::{self, Write};

use pentago_files::{Activity, Span};

use super::timeline::{Timeline, activity, name};

struct Micros(u64);

impl std::fmt::Display for Micros {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}.{:03}", self.0 / 1000, self.0 % 1000)
    }
}

/// What names one span of a message or a line: its rank, slice and activity, its peer, line and block.
type Key = (u32, u8, Activity, u32, u32, u64);

fn key(rank: u32, span: &Span) -> Key {
    match activity(span) {
        Activity::Line => (rank, span.slice, Activity::Line, 0, span.line, 0),
        // Its sender does not know which line it is for.
        Activity::Arrival => (rank, span.slice, Activity::Arrival, span.peer, 0, span.block),
        other => (rank, span.slice, other, span.peer, span.line, span.block),
    }
}

/// The stops of the arrow that the message sent in `span` belongs to, as far as they were recorded.
fn stops<'a>(spans: &HashMap<Key, &'a Span>, rank: u32, span: &'a Span) -> Vec<(u32, &'a Span)> {
    let find = |key: Key| spans.get(&key).map(|&span| (key.0, span));
    let Span { slice, peer, line, block, .. } = *span;
    let own = Some((rank, span));
    let line_of = |rank, line| find((rank, slice, Activity::Line, 0, line, 0));
    let stops = match activity(span) {
        Activity::Request => [
            own,
            find((peer, slice, Activity::Serve, rank, line, block)),
            find((rank, slice, Activity::Response, peer, line, block)),
            line_of(rank, line),
        ],
        Activity::Deliver => {
            let arrival = find((peer, slice, Activity::Arrival, rank, 0, block));
            [
                line_of(rank, line),
                own,
                arrival,
                arrival.and_then(|(_, arrival)| line_of(peer, arrival.line)),
            ]
        }
        _ => [None; 4],
    };
    stops.into_iter().flatten().collect()
}

pub(super) fn write(timeline: &Timeline, file: &mut dyn Write) -> io::Result<()> {
    write!(file, r#"{{"displayTimeUnit":"ns","traceEvents":["#)?;
    for (rank, trace) in timeline.ranks.iter().enumerate() {
        // Viewers keep the number 0 for the idle task, so processes and threads count from 1.
        let pid = rank + 1;
        let comma = if rank > 0 { "," } else { "" };
        write!(
            file,
            r#"{comma}{{"ph":"M","name":"process_name","pid":{pid},"args":{{"name":"rank {rank}"}}}}"#
        )?;
        for thread in 0..trace.threads {
            let tid = thread + 1;
            let role = if thread == 0 { " and transport" } else { "" };
            write!(
                file,
                r#",{{"ph":"M","name":"thread_name","pid":{pid},"tid":{tid},"args":{{"name":"worker {thread}{role}"}}}}"#
            )?;
        }
    }
    let place = |rank: u32, span: &Span| {
        format!(
            r#""pid":{},"tid":{},"ts":{}"#,
            rank + 1,
            u32::from(span.thread) + 1,
            Micros(span.start_ns)
        )
    };
    for (rank, span) in timeline.spans() {
        let Span { slice, line, peer, bytes, .. } = span;
        write!(
            file,
            ",\n{{\"ph\":\"X\",{},\"dur\":{},",
            place(rank, span),
            Micros(span.length_ns.max(1))
        )?;
        match (activity(span), name(activity(span))) {
            (Activity::Slice, name) => write!(file, r#""name":"{name} {slice}"}}"#),
            (Activity::Line, name) => write!(file, r#""name":"{name}","args":{{"line":{line}}}}}"#),
            (_, name) if *bytes == 0 => write!(file, r#""name":"{name}"}}"#),
            (_, name) => {
                write!(file, r#""name":"{name}","args":{{"peer":{peer},"bytes":{bytes}}}}}"#)
            }
        }?;
    }
    let spans: HashMap<_, _> =
        timeline.spans().map(|(rank, span)| (key(rank, span), span)).collect();
    for (id, (rank, span)) in timeline.spans().enumerate() {
        let stops = stops(&spans, rank, span);
        for (number, &(rank, stop)) in stops.iter().enumerate().filter(|_| stops.len() > 1) {
            let phase = if number == 0 {
                "s"
            } else if number + 1 < stops.len() {
                "t"
            } else {
                "f"
            };
            let kind = name(activity(span));
            write!(
                file,
                ",\n{{\"ph\":\"{phase}\",\"bp\":\"e\",\"cat\":\"block\",\"name\":\"{kind}\",\"id\":{id},{}}}",
                place(rank, stop)
            )?;
        }
    }
    writeln!(file, "]}}")
}
