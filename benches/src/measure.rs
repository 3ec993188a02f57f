//! Timing: the variants of one point take turns, so that noise falls on all alike.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use fabric_backends::Error;
use rustix::time::{ClockId, clock_gettime};

use crate::bench::{Bench, Outcome};

/// How a time a message is reported.
#[derive(Clone, Copy)]
pub(crate) enum Unit {
    Microseconds,
    /// For messages of this many bytes.
    Gigabytes(usize),
    MillionsASecond,
}

impl Unit {
    fn of(self, seconds: f64) -> (f64, &'static str) {
        match self {
            Self::Microseconds => (seconds * 1e6, "us"),
            Self::Gigabytes(bytes) => (bytes as f64 / seconds / 1e9, "GB/s"),
            Self::MillionsASecond => (1e-6 / seconds, "M/s"),
        }
    }
}

/// Does so many rounds on every port. Returns, on the first, the time and the number of messages.
pub(crate) type Run<'a> = &'a dyn Fn(&mut Bench<'_>, u64) -> Outcome<(Duration, u64)>;

/// The most operations of one run that are timed singly.
const MOST_SAMPLES: usize = 1 << 20;

pub(crate) fn processor_seconds() -> f64 {
    let time = clock_gettime(ClockId::ThreadCPUTime);
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

/// The value at `fraction` of the way through `values`, which this sorts.
pub(crate) fn quantile(values: &mut [f64], fraction: f64) -> f64 {
    values.sort_unstable_by(f64::total_cmp);
    values
        .get((values.len().saturating_sub(1) as f64 * fraction).round() as usize)
        .copied()
        .unwrap_or(0.0)
}

#[derive(Default)]
struct Tally {
    rounds: u64,
    /// Seconds a message, for each repeat and for each operation.
    repeats: Vec<f64>,
    samples: Vec<f64>,
    processor: Vec<f64>,
    allocations: Vec<f64>,
}

impl Bench<'_> {
    /// Notes the time of one operation, with no allocation.
    #[inline]
    pub(crate) fn sample(&mut self, time: Duration) {
        if self.samples.len() < MOST_SAMPLES {
            self.samples.push(time.as_secs_f64());
        }
    }

    /// Measures and reports the variants of one point. Those whose metric starts with `raw_` are left
    /// out if there is no library below. Returns each one's median time a message, on the first port.
    pub(crate) fn measure(
        &mut self,
        bytes: usize,
        case: &str,
        unit: Unit,
        variants: &[(&str, Run<'_>)],
    ) -> Outcome<Vec<f64>> {
        let variants: Vec<_> = variants
            .iter()
            .filter(|(metric, _)| self.raw.is_some() || !metric.starts_with("raw_"))
            .collect();
        if let [metric, socket] = &self.job.driven[..] {
            let driven = variants.iter().find(|variant| variant.0 == metric);
            return driven
                .map_or(Ok(()), |(_, run)| self.obey(socket, *run))
                .map(|()| vec![1.0; variants.len()]);
        }
        self.samples.reserve(MOST_SAMPLES);
        let (repeats, target_us) = if self.job.quick { (5, 2000) } else { (15, 15_000) };
        let mut tallies: Vec<_> =
            variants.iter().map(|_| Tally { rounds: 1, ..Tally::default() }).collect();
        for ((_, run), tally) in variants.iter().zip(&mut tallies) {
            // The first run makes contact and faults pages in, and the next ones find a length.
            run(self, 2)?;
            loop {
                let start = std::time::Instant::now();
                run(self, tally.rounds)?;
                let took_us = self
                    .max(if self.is_first() { start.elapsed().as_micros() as u64 } else { 0 })?
                    .max(1);
                tally.rounds =
                    (tally.rounds * target_us / took_us).clamp(tally.rounds, 16 * tally.rounds);
                if 4 * took_us >= target_us {
                    break;
                }
            }
        }
        for _ in 0..repeats {
            for ((_, run), tally) in variants.iter().zip(&mut tallies) {
                self.barrier()?;
                self.samples.clear();
                let processor = processor_seconds();
                let heap = stats_alloc::Region::new(crate::ALLOCATOR);
                let (time, messages) = run(self, tally.rounds)?;
                let processor = processor_seconds() - processor;
                let heap = heap.change();
                let messages = messages.max(1) as f64;
                let mean = time.as_secs_f64() / messages;
                tally.repeats.push(if self.samples.is_empty() {
                    mean
                } else {
                    quantile(&mut self.samples, 0.5)
                });
                tally.samples.extend(&self.samples);
                tally.processor.push(processor / messages);
                tally.allocations.push((heap.allocations + heap.reallocations) as f64 / messages);
            }
        }
        let report = |((metric, _), mut tally): (&&(&str, _), Tally)| {
            let [low, median, high] =
                [0.25, 0.5, 0.75].map(|fraction| quantile(&mut tally.repeats, fraction));
            let slow = quantile(
                if tally.samples.is_empty() { &mut tally.repeats } else { &mut tally.samples },
                0.99,
            );
            let mut record = self.record(bytes, case, metric, unit.of(median).1, unit.of(median).0);
            record.p99 = Some(unit.of(slow).0);
            record.spread = Some((high - low) / median);
            record.cpu_us = Some(quantile(&mut tally.processor, 0.5) * 1e6);
            record.allocations = Some(quantile(&mut tally.allocations, 0.5));
            self.emit(&record);
            median
        };
        Ok(variants.iter().zip(tallies).map(report).collect())
    }

    /// Runs as many messages as criterion asks for, until it hangs up, and answers with nanoseconds.
    fn obey(&mut self, socket: &str, run: Run<'_>) -> Outcome {
        let mut socket = self.is_first().then(|| UnixStream::connect(socket).ok()).flatten();
        loop {
            let mut asked = [0; 8];
            let asked = socket
                .as_mut()
                .and_then(|socket| socket.read_exact(&mut asked).ok())
                .map_or(0, |()| u64::from_le_bytes(asked));
            let rounds = self.max(asked)?;
            if rounds == 0 {
                return Ok(());
            }
            let (time, messages) = run(self, rounds)?;
            let nanoseconds =
                (time.as_nanos() * u128::from(rounds) / u128::from(messages.max(1))) as u64;
            socket
                .iter_mut()
                .try_for_each(|socket| socket.write_all(&nanoseconds.to_le_bytes()))
                .map_err(|e| Error::Fabric(e.to_string()))?;
        }
    }
}
