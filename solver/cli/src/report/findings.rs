//! What a timeline comes to: figures of a fixed size, however many spans it has, and words.

use std::collections::HashMap;

use bytesize::ByteSize;
use pentago_files::{Activity, Span};

use super::timeline::{Timeline, activity, name};
use crate::display::{counted, time};

/// The steps that time is cut into.
pub(super) const STEPS: usize = 240;
/// Ranks are shown together if there are more.
const MOST_ROWS: usize = 16;

/// A kind of waiting is worth advice above this share of the time, and so is a gap between two ranks' work.
const NOTABLE: f64 = 0.05;
/// What the threads did that no span covers.
pub(super) const REST: &str = "messages and setting up";

/// What a thread can be doing, each with what to try if it takes much of the time.
pub(super) const STATES: [(Activity, &str); 7] = [
    (Activity::Line, ""),
    (
        Activity::AwaitInput,
        "Input came too slowly: see that every thread has a core, compare fabrics with fabric-bench, and raise any limit on lines.",
    ),
    (
        Activity::AwaitPartials,
        "Lines waited for other lines' output, so slices are small for so many threads: fewer would waste less.",
    ),
    (
        Activity::AwaitRoom,
        "Receivers took deliveries too slowly: --schedule planes and --deliveries compressed send least.",
    ),
    (
        Activity::AwaitEnd,
        "Some threads ended their slices before others, as they do when slices are small.",
    ),
    (
        Activity::Results,
        "Rank 0 gathered samples and all ranks completed slice files: lower --samples or --save, or use a faster disk.",
    ),
    (Activity::Checkpoint, "Raise --checkpoint-every, or use a faster disk."),
];

/// The kinds of message.
pub(super) const SENDS: [&str; 4] = ["requests", "responses", "deliveries", "gets"];

/// Which of those a span has started.
fn kind_of_send(span: &Span) -> Option<usize> {
    match activity(span) {
        Activity::Request if span.bytes as usize > size_of::<u64>() => Some(3),
        Activity::Request => Some(0),
        Activity::Serve => Some(1),
        Activity::Deliver => Some(2),
        _ => None,
    }
}

/// Some consecutive ranks.
pub(super) struct Row {
    pub(super) ranks: std::ops::Range<usize>,
    /// For each state and step, the share of these ranks' threads.
    pub(super) shares: [Vec<f64>; STATES.len()],
}

pub(super) struct Findings {
    pub(super) rows: Vec<Row>,
    /// For each state, its share of all threads' time.
    pub(super) shares: [f64; STATES.len()],
    /// For each kind of message and step, bytes a second.
    pub(super) bandwidth: [Vec<f64>; SENDS.len()],
    /// In seconds, rising.
    pub(super) latencies: Vec<f64>,
    pub(super) sends: Vec<f64>,
    /// For each rank, the share of its threads' time that they computed.
    busy: Vec<f64>,
}

pub(super) fn quantile(sorted: &[f64], part: f64) -> f64 {
    sorted.get((sorted.len().saturating_sub(1) as f64 * part) as usize).copied().unwrap_or(0.0)
}

/// Adds `weight` to each step, times the part of it that `span` covers.
fn spread(steps: &mut [f64], span: &Span, step_ns: f64, weight: f64) {
    let [start, end] =
        [span.start_ns, span.start_ns + span.length_ns].map(|time| time as f64 / step_ns);
    for (step, sum) in steps.iter_mut().enumerate().take(end as usize + 1).skip(start as usize) {
        *sum += weight * (end.min(step as f64 + 1.0) - start.max(step as f64));
    }
}

impl Findings {
    pub(super) fn new(timeline: &Timeline) -> Self {
        let ranks = timeline.ranks.len();
        let length_ns = timeline.length_ns as f64;
        let each = ranks.div_ceil(MOST_ROWS);
        let step_ns = length_ns / STEPS as f64;
        let row = |first: usize| Row {
            ranks: first..ranks.min(first + each),
            shares: STATES.map(|_| vec![0.0; STEPS]),
        };
        let mut this = Self {
            rows: (0..ranks).step_by(each).map(row).collect(),
            shares: [0.0; STATES.len()],
            bandwidth: SENDS.map(|_| vec![0.0; STEPS]),
            latencies: Vec::new(),
            sends: Vec::new(),
            busy: vec![0.0; ranks],
        };
        let all_threads = timeline.threads() as f64;
        for (rank, trace) in timeline.ranks.iter().enumerate() {
            let row = &mut this.rows[rank / each];
            let mut asked = HashMap::new();
            let row_threads = f64::from(
                timeline.ranks[row.ranks.clone()].iter().map(|rank| rank.threads).sum::<u32>(),
            );
            for span in &trace.spans {
                let activity = activity(span);
                let part = span.length_ns as f64 / length_ns;
                if let Some(state) = STATES.iter().position(|state| state.0 == activity) {
                    // Between slices one thread records, and all wait.
                    let threads = if matches!(activity, Activity::Results | Activity::Checkpoint) {
                        trace.threads.into()
                    } else {
                        1.0
                    };
                    spread(&mut row.shares[state], span, step_ns, threads / row_threads);
                    this.shares[state] += part * threads / all_threads;
                    this.busy[rank] +=
                        if state == 0 { part / f64::from(trace.threads) } else { 0.0 };
                } else if let Some(kind) = kind_of_send(span) {
                    this.bandwidth[kind]
                        [((span.start_ns as f64 / step_ns) as usize).min(STEPS - 1)] +=
                        f64::from(span.bytes) / step_ns * 1e9;
                    this.sends.push(span.length_ns as f64 / 1e9);
                }
                match (activity, (span.slice, span.line, span.block)) {
                    (Activity::Request, key) => drop(asked.insert(key, span.start_ns)),
                    (Activity::Response, key) => this
                        .latencies
                        .extend(asked.remove(&key).map(|at| (span.start_ns - at) as f64 / 1e9)),
                    _ => {}
                }
            }
        }
        [&mut this.latencies, &mut this.sends]
            .into_iter()
            .for_each(|times| times.sort_unstable_by(f64::total_cmp));
        this
    }

    /// What held the run back, and the figures behind that.
    pub(super) fn words(&self, timeline: &Timeline) -> Vec<String> {
        let seconds = timeline.length_ns as f64 / 1e9;
        let percent = |share: f64| format!("{:.1}%", 100.0 * share);
        let ranks = counted(timeline.ranks.len() as u64, "rank");
        let threads = counted(timeline.threads(), "thread");
        let mut words = vec![format!(
            "{ranks} with {threads} in all ran for {}, and had a line in hand for {} of that.",
            time(seconds),
            percent(self.shares[0])
        )];
        let mut losses: Vec<_> = self
            .shares
            .into_iter()
            .zip(STATES)
            .skip(1)
            .filter(|(share, _)| *share >= NOTABLE)
            .collect();
        losses.sort_by(|a, b| b.0.total_cmp(&a.0));
        words.extend(losses.iter().map(|(share, (state, advice))| {
            format!(
                "{} of the time went to {}. {advice}",
                percent(*share),
                name(*state).replace("checkpoint", "checkpoints")
            )
        }));
        if losses.is_empty() {
            words.push("No kind of waiting took 5% of the time, so computing and saving set the pace: only more or faster cores would help.".into());
        }
        let rest = 1.0 - self.shares.iter().sum::<f64>();
        if rest >= NOTABLE {
            words.push(format!("{} of the time went to {REST}.", percent(rest)));
        }
        let by_work = |a: &(usize, &f64), b: &(usize, &f64)| a.1.total_cmp(b.1);
        let ends =
            itertools::Itertools::minmax_by(self.busy.iter().enumerate(), by_work).into_option();
        words.extend(ends.filter(|_| self.busy.len() > 1).map(|(least, most)| {
            let advice = if most.1 - least.1 >= NOTABLE {
                " Look for a slow or shared node, or try --schedule lines."
            } else {
                ""
            };
            format!(
                "Rank {} was the busiest, at {}, and rank {} the least busy, at {}.{advice}",
                most.0,
                percent(*most.1),
                least.0,
                percent(*least.1)
            )
        }));
        let spread = |times: &[f64]| {
            format!(
                "{} as a rule, {} at the 99th percentile and {} at most",
                time(quantile(times, 0.5)),
                time(quantile(times, 0.99)),
                time(quantile(times, 1.0))
            )
        };
        if !self.latencies.is_empty() {
            let quick = self.latencies.partition_point(|&latency| latency <= 0.01) as f64
                / self.latencies.len() as f64;
            words.push(format!(
                "Requests were answered in {}; {} within 10 ms.",
                spread(&self.latencies),
                percent(quick)
            ));
        }
        if !self.sends.is_empty() {
            let totals =
                (0..STEPS).map(|step| self.bandwidth.iter().map(|kind| kind[step]).sum::<f64>());
            let [mean, peak] =
                [totals.clone().sum::<f64>() / STEPS as f64, totals.fold(0.0, f64::max)]
                    .map(|rate| ByteSize(rate as u64));
            let inside =
                percent(self.sends.iter().sum::<f64>() / seconds / timeline.threads() as f64);
            words.push(format!("Sends returned in {}, and took {inside} of the time. All ranks sent {mean} a second, and {peak} at the peak.", spread(&self.sends)));
        }
        if timeline.cut_short > 0 {
            words.push(format!(
                "The traces of {} end with the last slice that was completed, since the job died.",
                counted(timeline.cut_short as u64, "rank")
            ));
        }
        words
    }
}
