//! `results.csv`: a row for each figure that is not outdated.

use crate::results::Results;

const HEADS: [&str; 18] = [
    "scenario",
    "metric",
    "case",
    "bytes",
    "backend",
    "provider",
    "strategy",
    "ranks",
    "threads",
    "one_node",
    "oversubscribed",
    "value",
    "unit",
    "low",
    "high",
    "jobs",
    "library",
    "date",
];

pub(crate) fn csv(results: &Results) -> std::io::Result<String> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record(HEADS)?;
    for record in results.figures() {
        let [low, high] = record.interval.unwrap_or([record.value; 2]);
        let run = results.case_of(record).and_then(|case| case.measured.as_ref());
        writer.serialize((
            (&record.scenario, &record.metric, &record.case, record.bytes),
            (&record.backend, &record.provider, &record.strategy),
            (record.ranks, record.threads, record.one_node, record.oversubscribed),
            (record.value, &record.unit, low, high, record.samples().len()),
            (&record.library, run.map(|run| &run.date)),
        ))?;
    }
    let bytes = writer.into_inner().map_err(csv::IntoInnerError::into_error)?;
    String::from_utf8(bytes).map_err(std::io::Error::other)
}
