//! What the figures say, in words.

use fabric_backends::Tuning;
use itertools::Itertools;

use crate::compare::Results;
use crate::record::{Record, figure};

const BLOCK_BYTES: usize = 256 << 10;
/// No difference below this is believed, however steady the repeats were.
const LEAST_NOISE: f64 = 0.05;

/// Whether two figures differ by less than their repeats do.
fn is_tie(a: &Record, b: &Record) -> bool {
    let noise = (a.spread.unwrap_or(0.0) + b.spread.unwrap_or(0.0)).max(LEAST_NOISE);
    (a.value - b.value).abs() <= noise * a.value.min(b.value)
}

fn shown(record: &Record) -> String {
    format!("{} {}", figure(record.value), record.unit.replace("us", "µs"))
}

/// `a` beside `b`, with their ratio or the word tie.
fn against(a: &Record, b: &Record) -> String {
    let verdict = if is_tie(a, b) { "a tie".into() } else { format!("{:.2}×", a.value / b.value) };
    format!("{} against {} ({verdict})", shown(a), shown(b))
}

/// The figures of one job.
#[derive(Clone, Copy)]
struct Job<'a>(&'a [Record]);

impl<'a> Job<'a> {
    fn get(self, metric: &str, bytes: Option<usize>) -> Option<&'a Record> {
        self.0.iter().find(|record| {
            record.metric == metric && bytes.is_none_or(|bytes| record.bytes == bytes)
        })
    }

    fn compare(self, [a, b]: [&str; 2], bytes: Option<usize>) -> Option<String> {
        Some(against(self.get(a, bytes)?, self.get(b, bytes)?))
    }
}

/// For each fabric and strategy, the scenario's job that has the fewest ranks and is plainest.
fn jobs<'a>(results: &'a Results, scenario: &str) -> Vec<Job<'a>> {
    let cases = results
        .cases
        .iter()
        .filter(|(_, case)| case.records.first().is_some_and(|record| record.scenario == scenario));
    let plainest = cases
        .sorted_by_key(|(name, case)| (case.records[0].ranks, name.len()))
        .map(|(_, case)| Job(&case.records));
    plainest
        .unique_by(|job| (job.0[0].fabric(), &job.0[0].strategy))
        .sorted_by_key(|job| job.0[0].fabric())
        .collect()
}

/// Each strategy's time for a message of `bytes`, beside the exact receive's in the same job.
pub(crate) fn wildcard_costs(results: &Results, bytes: usize) -> Vec<(&Record, &Record)> {
    jobs(results, "wildcard")
        .into_iter()
        .filter_map(|job| job.get("strategy", Some(bytes)).zip(job.get("raw_exact", Some(bytes))))
        .collect()
}

fn wildcards(results: &Results) -> Vec<String> {
    let mut sentences = Vec::new();
    for (bytes, size) in [(8, "8 B"), (BLOCK_BYTES, "256 KiB")] {
        for (fabric, costs) in
            &wildcard_costs(results, bytes).into_iter().chunk_by(|(ours, _)| ours.fabric())
        {
            let costs: Vec<_> = costs
                .sorted_by(|a, b| (a.0.value / a.1.value).total_cmp(&(b.0.value / b.1.value)))
                .collect();
            let best = costs[0];
            let worst = costs[costs.len() - 1];
            let [best, worst] = [best, worst]
                .map(|(ours, exact)| format!("{} takes {}", ours.strategy, against(ours, exact)));
            sentences.push(format!("{fabric}, {size}: at best {best}, and at worst {worst}."));
        }
    }
    sentences
}

/// The fabric and strategy that take a block soonest. Among ties, the quickest for a small message.
pub(crate) fn recommendation(results: &Results) -> Option<Tuning> {
    let jobs = jobs(results, "wildcard").into_iter().filter(|job| job.0[0].backend != "local");
    let times: Vec<_> = jobs
        .filter_map(|job| job.get("strategy", Some(BLOCK_BYTES)).zip(job.get("strategy", Some(8))))
        .collect();
    // What was measured between nodes goes before what was measured within one.
    let (best, _) = times
        .iter()
        .min_by(|a, b| a.0.one_node.cmp(&b.0.one_node).then(a.0.value.total_cmp(&b.0.value)))?;
    let ties =
        times.iter().filter(|(block, _)| block.one_node == best.one_node && is_tie(block, best));
    let (winner, _) = ties.min_by(|a, b| a.1.value.total_cmp(&b.1.value))?;
    Some(Tuning::new(
        [&winner.backend, &winner.provider, &winner.strategy].map(Clone::clone),
        winner.one_node,
    ))
}

/// Each topic that has figures, with its sentences.
pub(crate) fn all(results: &Results) -> Vec<(&'static str, Vec<String>)> {
    let each = |scenario, say: &dyn Fn(Job<'_>) -> Option<String>| {
        let crowd = |job: Job<'_>| if job.0[0].oversubscribed { " Oversubscribed." } else { "" };
        jobs(results, scenario)
            .into_iter()
            .filter_map(|job| Some(format!("{}: {}.{}", job.0[0].fabric(), say(job)?, crowd(job))))
            .collect()
    };
    let connection = |job: Job<'_>| {
        let [cost, memory, start] = ["cost_a_peer", "memory_a_peer", "start_up"]
            .map(|metric| job.get(metric, None).map(shown));
        let rounds = job.compare(["first_contact", "later_contact"], None)?;
        Some(format!(
            "a new peer costs {} and {}. The first all-to-all takes {rounds} later, and start-up {}",
            cost?, memory?, start?
        ))
    };
    let pair = |scenario, text: &'static str, metrics, bytes| {
        each(scenario, &|job| Some(format!("{text} {}", job.compare(metrics, bytes)?)))
    };
    let latency = |job: Job<'_>| {
        let [within, latency] =
            ["within_10ms", "request_latency"].map(|metric| job.get(metric, None).map(shown));
        Some(format!("requests take {}, and {} are answered within 10 ms", latency?, within?))
    };
    let pairs = |job: Job<'_>| {
        Some(format!(
            "with all pairs against one, a block takes {}",
            against(job.0.last()?, job.get("message", Some(BLOCK_BYTES))?)
        ))
    };
    let advice = results
        .recommendation
        .iter()
        .map(|tuning| format!("pentago solve {tuning}, or --tuning results.json."));
    let failures = results
        .cases
        .iter()
        .filter_map(|(name, case)| Some(format!("{name}: {}.", case.failure.as_ref()?)));
    let topics = [
        ("Wildcard cost, against exactly pre-posted receives", wildcards(results)),
        ("Connection cost", each("connect", &connection)),
        ("Recommended for a solve", advice.collect()),
        ("Cases with no result", failures.collect()),
        (
            "Latency over the raw library",
            pair("pingpong", "an 8 B round trip takes", ["round_trip", "raw_round_trip"], Some(8)),
        ),
        (
            "Bandwidth beside the raw library",
            pair("stream", "256 KiB move at", ["bandwidth", "raw_bandwidth"], Some(BLOCK_BYTES)),
        ),
        (
            "Message rate beside the raw library",
            pair("rate", "8 B go at", ["round_robin", "raw_round_robin"], Some(8)),
        ),
        (
            "Batching, against the raw rate",
            pair("rate", "batched, 8 B go at", ["round_robin_batched", "raw_round_robin"], Some(8)),
        ),
        ("The solver's mix", each("pentago", &latency)),
        (
            "A port a thread, against a shared port",
            pair("shuffle", "the shuffle moves", ["port_a_thread", "shared_port"], None),
        ),
        (
            "A phase, against a new MPI window",
            pair("exchange", "a step takes", ["phase", "put_new_window"], None),
        ),
        (
            "Fresh buffers, against a pool",
            pair("register", "256 KiB take", ["fresh", "pooled"], Some(BLOCK_BYTES)),
        ),
        (
            "The waker, against a send to self",
            pair("wakeup", "waking takes", ["waker", "send_to_self"], None),
        ),
        ("All pairs at once", each("pairs", &pairs)),
    ];
    topics.into_iter().filter(|(_, sentences): &(_, Vec<String>)| !sentences.is_empty()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::compare::Case;

    fn time(value: f64, spread: f64) -> Record {
        Record { value, spread: Some(spread), unit: "us".into(), ..Record::default() }
    }

    #[test]
    fn a_difference_inside_the_noise_is_a_tie() {
        assert_eq!(against(&time(1.2, 0.15), &time(1.0, 0.1)), "1.20 µs against 1.00 µs (a tie)");
        assert_eq!(against(&time(1.2, 0.05), &time(1.0, 0.05)), "1.20 µs against 1.00 µs (1.20×)");
    }

    #[test]
    fn small_messages_break_a_tie_on_blocks() {
        let mut results = Results::default();
        for (backend, block, small) in
            [("local", 1.0, 0.01), ("mpi", 20.0, 0.3), ("ofi", 40.0, 0.05), ("ucx", 20.5, 0.1)]
        {
            let record = |bytes, value| {
                let [scenario, metric, backend, provider, strategy] =
                    ["wildcard", "strategy", backend, "shm", "probe"].map(Into::into);
                Record { scenario, metric, backend, provider, strategy, bytes, ..time(value, 0.0) }
            };
            results.cases.insert(
                backend.into(),
                Case { records: vec![record(8, small), record(BLOCK_BYTES, block)], failure: None },
            );
        }
        assert_eq!(
            recommendation(&results).unwrap().to_string(),
            "--backend ucx --provider shm --receive probe"
        );
    }
}
