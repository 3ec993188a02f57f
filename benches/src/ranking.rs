//! Picking figures out of results, and ranking them.

use fabric_backends::raw::Profile;
use itertools::Itertools;

use crate::bench::BLOCK_BYTES;
use crate::record::Record;
use crate::results::{Case, Choice, Recommendation, Results};
use crate::statistics::{LEAST_JOBS, MARGIN, Verdict};

/// One kind of figure.
#[derive(Clone, Copy)]
pub(crate) struct Topic {
    pub(crate) scenario: &'static str,
    pub(crate) metric: &'static str,
    pub(crate) bytes: Option<usize>,
    /// The start of the case.
    pub(crate) case: &'static str,
}

impl Topic {
    pub(crate) const fn new(
        scenario: &'static str,
        metric: &'static str,
        bytes: usize,
        case: &'static str,
    ) -> Self {
        Self { scenario, metric, bytes: if bytes == 0 { None } else { Some(bytes) }, case }
    }

    pub(crate) const fn with_metric(self, metric: &'static str) -> Self {
        Self { metric, ..self }
    }

    /// What was measured between nodes hides what was measured within one.
    pub(crate) fn all<'a>(self, figures: &[&'a Record]) -> Vec<&'a Record> {
        let is_one = |record: &&Record| {
            record.scenario == self.scenario
                && record.metric == self.metric
                && self.bytes.is_none_or(|bytes| bytes == record.bytes)
                && (record.case == self.case
                    || !self.case.ends_with(char::is_numeric) && record.case.starts_with(self.case))
        };
        figures.iter().copied().filter(is_one).min_set_by_key(|record| record.one_node)
    }

    /// For each fabric and strategy, the figure of the job with the fewest ranks.
    pub(crate) fn by_choice<'a>(self, figures: &[&'a Record]) -> Vec<&'a Record> {
        let all = self
            .all(figures)
            .into_iter()
            .sorted_by_key(|record| (record.fabric(), !is_usual(record), record.ranks));
        all.unique_by(|record| (record.fabric(), &record.strategy)).collect()
    }

    /// The same for each fabric's usual strategy.
    pub(crate) fn by_fabric<'a>(self, figures: &[&'a Record]) -> Vec<&'a Record> {
        self.by_choice(figures).into_iter().unique_by(|record| record.fabric()).collect()
    }

    /// For each fabric's usual strategy, the figure with the greatest number in its case.
    pub(crate) fn furthest<'a>(self, figures: &[&'a Record]) -> Vec<&'a Record> {
        let usual = self.all(figures).into_iter().filter(|record| is_usual(record));
        usual
            .sorted_by(|a, b| b.number().total_cmp(&a.number()))
            .unique_by(|record| record.fabric())
            .collect()
    }
}

pub(crate) fn is_usual(record: &Record) -> bool {
    record.strategy == "announce"
}

pub(crate) const WILDCARD: Topic = Topic::new("wildcard", "wildcard_adds", 8, "peers=1");
/// These two are against the number of idle receives, and of peers.
pub(crate) const CROWDED_WILDCARD: Topic = Topic::new("wildcard", "raw_wildcard", 8, "posted=");
pub(crate) const SET_UP: Topic = Topic::new("hub", "raw_set_up_time", 8, "peers=");
pub(crate) const FIRST_CONTACT: Topic = Topic::new("connect", "cost_a_peer", 8, "pair");
pub(crate) const ROUND_TRIP: Topic = Topic::new("pingpong", "round_trip", 8, "");
pub(crate) const BANDWIDTH: Topic = Topic::new("stream", "bandwidth", BLOCK_BYTES, "");
pub(crate) const RATE: Topic = Topic::new("rate", "round_robin", 8, "peers=1");
/// The time to take an unexpected block, and a small message. The recommendation goes by these.
pub(crate) const BLOCK: Topic = Topic::new("wildcard", "strategy", BLOCK_BYTES, "peers=1");
pub(crate) const SMALL: Topic = Topic::new("wildcard", "strategy", 8, "peers=1");
pub(crate) const SOLVE: Topic = Topic::new("solve", "time", 0, "");

/// The columns of the summary.
pub(crate) const COLUMNS: [(&str, Topic); 4] = [
    ("First contact", FIRST_CONTACT),
    ("Round trip", ROUND_TRIP),
    ("Bandwidth", BANDWIDTH),
    ("Message rate", RATE),
];

/// The figure with the least cost, and how it stands to each of the others.
pub(crate) struct Ranking<'a> {
    pub(crate) best: &'a Record,
    /// From the next best on.
    pub(crate) others: Vec<(&'a Record, Verdict)>,
}

impl<'a> Ranking<'a> {
    /// Threads of one process are no fabric, so they are ranked only if there is nothing else.
    pub(crate) fn of(records: Vec<&'a Record>) -> Option<Self> {
        let records = records.into_iter().min_set_by_key(|record| record.is_of_threads());
        let mut records = records.into_iter().sorted_by(|a, b| a.cost().total_cmp(&b.cost()));
        let best = records.next()?;
        Some(Self { best, others: records.map(|other| (other, best.against(other))).collect() })
    }

    /// The best if it has the jobs for a verdict, and the next ones as far as they are within the margin of it.
    pub(crate) fn marked(&self) -> Vec<&'a Record> {
        let all = [self.best].into_iter().chain(self.others.iter().map(|&(record, _)| record));
        all.take_while(|record| {
            record.samples().len() >= LEAST_JOBS
                && record.cost() - self.best.cost() < MARGIN.ln_1p()
        })
        .collect()
    }

    /// The best, and those that it is not known to beat. Noise decides which of them is best, so their order does not depend on
    /// that: the usual strategy comes first, and then what needs no library.
    pub(crate) fn leaders(&self) -> Vec<&'a Record> {
        let unbeaten = self.others.iter().filter(|(_, verdict)| *verdict != Verdict::Better);
        let leaders = [self.best].into_iter().chain(unbeaten.map(|&(record, _)| record));
        leaders
            .sorted_by_key(|record| {
                (
                    !is_usual(record),
                    Profile::named(&record.backend).has_baseline,
                    record.fabric(),
                    &record.strategy,
                )
            })
            .collect()
    }

    /// The figures that more jobs might settle.
    pub(crate) fn open(&self) -> Vec<&'a Record> {
        let unknown = self.others.iter().filter(|(_, verdict)| *verdict == Verdict::Unknown);
        unknown.flat_map(|&(record, _)| [self.best, record]).collect()
    }
}

/// Among the choices that take a block soonest, those that take a small message soonest.
pub(crate) fn winners<'a>(blocks: Vec<&'a Record>, figures: &[&'a Record]) -> Vec<&'a Record> {
    let leaders = Ranking::of(blocks).map(|ranking| ranking.leaders()).unwrap_or_default();
    let is_leader =
        |small: &&Record| leaders.iter().any(|block| Choice::of(block) == Choice::of(small));
    let small = Ranking::of(SMALL.by_choice(figures).into_iter().filter(is_leader).collect());
    small.map_or(leaders.clone(), |ranking| ranking.leaders())
}

/// The choice for a solve, or why there is none.
pub(crate) fn recommend(results: &Results) -> Result<Recommendation, String> {
    let figures = results.figures();
    let mut blocks = BLOCK.by_choice(&figures);
    blocks.retain(|record| !record.is_of_threads());
    let is_repeated = |record: &Record| record.samples().len() >= LEAST_JOBS;
    let is_unrun = |(name, case): (&String, &Case)| name.starts_with("summary") && case.is_unrun();
    if results.cases.iter().any(is_unrun)
        || blocks.iter().any(|record| is_usual(record) && !is_repeated(record))
    {
        let has_few_jobs =
            results.setting().is_some_and(|setting| (setting.most_jobs as usize) < LEAST_JOBS);
        let limit = if has_few_jobs { "--jobs" } else { "--budget" };
        return Err(format!(
            "too little has run: each fabric needs {LEAST_JOBS} jobs, so give a larger {limit}"
        ));
    }
    blocks.retain(|record| is_repeated(record));
    let small = SMALL.by_choice(&figures);
    let is_candidate =
        |small: &&Record| blocks.iter().any(|block| Choice::of(block) == Choice::of(small));
    let evidence = small.into_iter().filter(is_candidate).chain(blocks.iter().copied());
    if evidence.filter_map(|record| results.case_of(record)).any(|case| case.load.is_mostly_busy())
    {
        return Err("other programs were using the processors for most of a fabric's jobs".into());
    }
    let winners = winners(blocks, &figures);
    let (first, tied) = winners.split_first().ok_or("no fabric was measured")?;
    Ok(Recommendation {
        choice: Choice::of(first),
        one_node: first.one_node,
        tied_with: tied.iter().map(|record| Choice::of(record)).collect(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::results::Load;

    /// Each back end's times for a block and for a small message, over so many jobs that differ by a few percent.
    fn results(jobs: u64, times: &[(&str, f64, f64)]) -> Results {
        let mut results = Results::default();
        for (round, &(backend, block, small)) in itertools::iproduct!(0..jobs, times) {
            let record = |bytes, value: f64| Record {
                scenario: "wildcard".into(),
                metric: "strategy".into(),
                case: "peers=1".into(),
                backend: backend.into(),
                provider: "shm".into(),
                strategy: "announce".into(),
                bytes,
                value: value
                    * (1.0 + (crate::bench::hash(round, value.to_bits()) % 40) as f64 / 1000.0),
                ..Record::default()
            };
            results
                .cases
                .entry(backend.into())
                .or_default()
                .add(vec![record(8, small), record(BLOCK_BYTES, block)], round);
        }
        results
    }

    const TIMES: [(&str, f64, f64); 5] = [
        ("local", 1.0, 0.01),
        ("mpi", 20.0, 0.3),
        ("ofi", 40.0, 0.05),
        ("ucx", 20.5, 0.1),
        ("vendor", 20.6, 0.096),
    ];

    #[test]
    fn small_messages_break_a_tie_on_blocks_and_what_is_left_is_listed() {
        let recommendation = recommend(&results(12, &TIMES)).unwrap();
        assert_eq!(
            recommendation.choice.flags(),
            "--backend ucx --provider shm --receive announce"
        );
        assert_eq!(
            recommendation.tied_with.iter().map(|tied| &tied.backend).collect::<Vec<_>>(),
            ["vendor"]
        );
    }

    #[test]
    fn nothing_is_recommended_after_too_few_jobs_or_on_a_busy_machine() {
        assert!(recommend(&results(7, &TIMES)).is_err_and(|cause| cause.contains("too little")));
        let mut busy = results(12, &TIMES);
        busy.cases.get_mut("mpi").unwrap().load = Load { rounds: 12, busy_rounds: 7 };
        assert!(recommend(&busy).is_err_and(|cause| cause.contains("other programs")));
    }
}
