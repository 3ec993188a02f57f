//! The traces of all ranks, on rank 0's clock.

use pentago_files::{Activity, Entry, FileError, Folder, Span, Trace};

pub(super) fn activity(span: &Span) -> Activity {
    Activity::from_repr(span.activity).expect("the reader has checked it")
}

pub(super) fn name(activity: Activity) -> &'static str {
    match activity {
        Activity::Slice => "slice",
        Activity::Line => "computing",
        Activity::Request => "request",
        Activity::Serve => "respond",
        Activity::Response => "response",
        Activity::Deliver => "deliver",
        Activity::Arrival => "delivery",
        Activity::Results => "gathering results",
        Activity::Checkpoint => "checkpoint",
        Activity::AwaitInput => "waiting for input",
        Activity::AwaitPartials => "waiting for the stage before",
        Activity::AwaitRoom => "waiting to deliver",
        Activity::AwaitEnd => "waiting for the slice to end",
        _ => "other",
    }
}

pub(super) struct Timeline {
    /// By rank. Spans are in order of their starts, and the first starts at 0.
    pub(super) ranks: Vec<Trace>,
    pub(super) length_ns: u64,
    /// How far any rank's clock may still be from rank 0's.
    pub(super) clock_error_ns: u64,
    /// The ranks that died before they finished their traces.
    pub(super) cut_short: usize,
}

/// Moves a time onto rank 0's clock, along straight lines between `readings`, so that drift goes too.
fn aligned(readings: &[Span], time_ns: u64) -> i64 {
    let next = readings.partition_point(|reading| reading.start_ns < time_ns);
    let Some(after) = readings.get(next).or(readings.last()) else { return time_ns as i64 };
    let before = &readings[next.saturating_sub(1)];
    let offset = |reading: &Span| reading.block as f64 - reading.start_ns as f64;
    let part = time_ns.saturating_sub(before.start_ns) as f64
        / (after.start_ns - before.start_ns).max(1) as f64;
    time_ns as i64 + (offset(before) + (offset(after) - offset(before)) * part.min(1.0)) as i64
}

impl Timeline {
    pub(super) fn read(folder: &Folder) -> Result<Self, FileError> {
        let mut ranks = Vec::<Trace>::new();
        let mut cut_short = 0;
        while ranks.first().is_none_or(|first| ranks.len() < first.ranks as usize) {
            let whole = folder.file(Entry::Trace, ranks.len());
            let draft = folder.draft(Entry::Trace, ranks.len());
            if ranks.is_empty() && !whole.exists() && !draft.exists() {
                return Err(FileError::new(
                    folder.path(),
                    "it holds no trace: solve with --trace first",
                ));
            }
            let path = if draft.exists() { &draft } else { &whole };
            cut_short += usize::from(*path == draft);
            ranks.push(Trace::read(path)?);
            if ranks[0].ranks != ranks[ranks.len() - 1].ranks {
                return Err(FileError::new(path, "it is of another run than rank 0's"));
            }
        }
        Ok(Self::new(ranks, cut_short))
    }

    fn new(mut ranks: Vec<Trace>, cut_short: usize) -> Self {
        let is_reading = |span: &mut Span| activity(span) == Activity::Clock;
        let mut readings: Vec<Vec<_>> =
            ranks.iter_mut().map(|rank| rank.spans.extract_if(.., is_reading).collect()).collect();
        readings.iter_mut().for_each(|readings| readings.sort_by_key(|reading| reading.start_ns));
        let starts = ranks.iter().zip(&readings).flat_map(|(rank, readings)| {
            rank.spans.iter().map(|span| aligned(readings, span.start_ns))
        });
        let first = starts.min().unwrap_or(0);
        let mut length_ns = 1;
        for (rank, readings) in ranks.iter_mut().zip(&readings) {
            for span in &mut rank.spans {
                let [start, end] = [span.start_ns, span.start_ns + span.length_ns]
                    .map(|time| (aligned(readings, time) - first).max(0) as u64);
                span.start_ns = start;
                span.length_ns = end.saturating_sub(start);
                length_ns = length_ns.max(end).max(start);
            }
            rank.spans
                .sort_unstable_by_key(|span| (span.start_ns, std::cmp::Reverse(span.length_ns)));
        }
        let clock_error_ns =
            readings.iter().flatten().map(|reading| reading.length_ns / 2).max().unwrap_or(0);
        Self { ranks, length_ns, clock_error_ns, cut_short }
    }

    /// Every span, with its rank.
    pub(super) fn spans(&self) -> impl Iterator<Item = (u32, &Span)> {
        (0..)
            .zip(&self.ranks)
            .flat_map(|(rank, trace)| trace.spans.iter().map(move |span| (rank, span)))
    }

    pub(super) fn threads(&self) -> u64 {
        self.ranks.iter().map(|rank| u64::from(rank.threads)).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_clock_that_is_behind_and_drifts_is_set_right() {
        let reading = |start_ns, block| Span { start_ns, block, ..Span::default() };
        let readings = [reading(1000, 6000), reading(3000, 8200)];
        assert_eq!(
            [0, 1000, 2000, 3000, 4000].map(|time| aligned(&readings, time)),
            [5000, 6000, 7100, 8200, 9200]
        );
        assert_eq!(aligned(&[], 7), 7);
    }
}
