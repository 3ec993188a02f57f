//! The two questions that a comparison exists for: what a wildcard costs as queues grow, and what set-up costs as peers grow.

use itertools::Itertools;

use crate::ranking::{CROWDED_WILDCARD, SET_UP, Topic};
use crate::record::Record;

pub(super) struct Headline {
    pub(super) title: &'static str,
    /// The library's figure, and this transport's in the same situation.
    pub(super) topics: [Topic; 2],
    /// What the number in a case counts.
    pub(super) counted: &'static str,
    /// The start of the sentence, with `#` for that number, and then what the two figures are.
    phrases: [&'static str; 3],
    /// The columns of its table, with their metrics.
    columns: &'static [(&'static str, &'static str)],
}

pub(super) const HEADLINES: [Headline; 2] = [
    Headline {
        title: "An unexpected message of 8 B",
        topics: [CROWDED_WILDCARD, CROWDED_WILDCARD.with_metric("strategy")],
        counted: "idle receives",
        phrases: [
            "Behind # idle receives",
            "a library's wildcard receive takes",
            "this transport takes",
        ],
        columns: &[
            ("Exact receive", "raw_exact"),
            ("Wildcard", "raw_wildcard"),
            ("This transport", "strategy"),
        ],
    },
    Headline {
        title: "Set-up with all of a rank's peers",
        topics: [SET_UP, SET_UP.with_metric("set_up_time")],
        counted: "peers",
        phrases: ["With # new peers", "a library's set-up takes", "this transport's takes"],
        columns: &[
            ("Library", "raw_set_up_time"),
            ("Its memory", "raw_set_up_memory"),
            ("This transport", "set_up_time"),
            ("Its memory", "set_up_memory"),
        ],
    },
];

/// Threads are no fabric, so they are shown only if there is nothing else.
pub(super) fn of_fabrics<'a>(figures: &[&'a Record]) -> Vec<&'a Record> {
    figures.iter().copied().min_set_by_key(|record| record.is_of_threads())
}

fn thousands(number: f64) -> String {
    let digits = format!("{number:.0}");
    digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).join(",")
}

fn range(records: &[&Record]) -> Option<String> {
    let on = |record: &Record| format!("{} on {}", record.shown(), record.fabric());
    let (least, most) =
        records.iter().minmax_by(|a, b| a.value.total_cmp(&b.value)).into_option()?;
    Some(if records.len() == 1 { on(least) } else { format!("from {} to {}", on(least), on(most)) })
}

impl Headline {
    /// It is about the fabrics that have reached the greatest number.
    pub(super) fn sentence(&self, figures: &[&Record]) -> Option<String> {
        let [mut library, mut ours] = self.topics.map(|topic| topic.furthest(figures));
        let most = library.first().or(ours.first())?.number();
        library.retain(|record| record.number() == most);
        ours.retain(|record| record.number() == most);
        let [start, of_library, of_ours] = self.phrases;
        let clauses = [(of_library, &library), (of_ours, &ours)]
            .into_iter()
            .filter_map(|(subject, records)| Some(format!("{subject} {}", range(records)?)));
        Some(format!("{}, {}.", start.replace('#', &thousands(most)), clauses.format(", and ")))
    }

    /// Where it differs by fabric how far the measurement has gone, and whether ranks shared cores.
    pub(super) fn caveats(&self, figures: &[&Record]) -> Vec<String> {
        let furthest = self.topics[1].furthest(figures);
        let most = furthest.first().map(|record| record.number());
        let short = furthest.iter().filter(|record| Some(record.number()) < most);
        let mut short = short
            .map(|record| format!("{} on {}", thousands(record.number()), record.fabric()))
            .peekable();
        let limits = short
            .peek()
            .is_some()
            .then(|| format!("The {} stop at {}.", self.counted, short.format(", and at ")));
        let shared = furthest
            .iter()
            .any(|record| record.oversubscribed)
            .then(|| "Ranks shared cores.".into());
        limits.into_iter().chain(shared).collect()
    }

    /// The heads, and then a row for each fabric, at the greatest number that it has reached.
    pub(super) fn table(&self, figures: &[&Record]) -> Vec<Vec<String>> {
        let row = |ours: &Record| {
            let cell = |&(_, metric): &(&str, &'static str)| {
                let is_beside =
                    |record: &&Record| record.fabric() == ours.fabric() && record.case == ours.case;
                self.topics[0]
                    .with_metric(metric)
                    .furthest(figures)
                    .into_iter()
                    .find(is_beside)
                    .map_or("-".into(), Record::shown)
            };
            [ours.fabric(), thousands(ours.number())]
                .into_iter()
                .chain(self.columns.iter().map(cell))
                .collect()
        };
        let heads =
            ["", self.counted].into_iter().chain(self.columns.iter().map(|column| column.0));
        let rows = super::plots::in_order(self.topics[1].furthest(figures)).map(row);
        [heads.map(Into::into).collect()].into_iter().chain(rows).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_sentence_is_about_the_longest_queue_and_a_caveat_names_the_fabric_that_stops_short() {
        let record = |(backend, metric, posted, value): (&str, &str, u32, f64)| Record {
            scenario: "wildcard".into(),
            backend: backend.into(),
            provider: "shm".into(),
            strategy: "announce".into(),
            metric: metric.into(),
            case: format!("posted={posted}"),
            unit: "us".into(),
            bytes: 8,
            value,
            ..Record::default()
        };
        let records = [
            ("ucx", "raw_wildcard", 16, 0.05),
            ("ucx", "raw_wildcard", 16_384, 53.0),
            ("ucx", "strategy", 16_384, 0.1),
            ("mpi", "raw_wildcard", 16_384, 1200.0),
            ("ofi", "raw_wildcard", 896, 3.0),
            ("ofi", "strategy", 896, 0.01),
        ]
        .map(record);
        let figures = &records.each_ref();
        assert_eq!(
            HEADLINES[0].sentence(figures).unwrap(),
            "Behind 16,384 idle receives, a library's wildcard receive takes from 53.0 µs on ucx over shm to 1.20 ms on mpi over shm, \
             and this transport takes 0.100 µs on ucx over shm."
        );
        assert_eq!(
            HEADLINES[0].caveats(figures),
            ["The idle receives stop at 896 on ofi over shm."]
        );
        assert_eq!(
            HEADLINES[0].table(figures)[1],
            ["ofi over shm", "896", "-", "3.00 µs", "0.010 µs"]
        );
        assert_eq!(HEADLINES[1].sentence(figures), None);
    }
}
