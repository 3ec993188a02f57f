//! The solver's mix. Every rank sends a request and a delivery at fixed times, whether or not the last
//! were answered, and a request's latency counts from when it was due.

use std::time::{Duration, Instant};

use fabric_backends::{Delivery, Event, Pool, Request, SendError, Transport};

use super::stream::Flow;
use super::wakeup::while_busy;
use crate::bench::{Bench, Outcome, ensure, hash};
use crate::measure::{Run, Unit, processor_seconds, quantile};

const RESPONSE_BYTES: usize = 92_000;
const DELIVERY_BYTES: usize = 256 << 10;
const LOAD: f64 = 0.7;
const OPEN_REQUESTS: usize = 64;

/// In microseconds.
#[derive(Default)]
struct Times {
    latencies: Vec<f64>,
    sends: Vec<f64>,
}

fn mix(bench: &mut Bench<'_>, pool: &Pool, period: Duration, count: u32) -> Outcome<Times> {
    let (rank, ranks, mut times) = (bench.rank, bench.ranks, Times::default());
    let peer = |number: u32| {
        ((rank + 1 + hash(rank.into(), number.into()) as u32 % (ranks - 1)) % ranks).into()
    };
    bench.barrier()?;
    let start = Instant::now();
    let mut handle = |bench: &mut Bench<'_>, event| match event {
        Event::Request { responder, .. } => {
            bench.port.respond(responder, bench.payload(RESPONSE_BYTES))
        }
        Event::Delivery { payload, .. } => bench.check(&payload, DELIVERY_BYTES, false),
        Event::Response { tag, result, .. } => {
            times
                .latencies
                .push(start.elapsed().saturating_sub(period * tag as u32).as_secs_f64() * 1e6);
            bench.check(&result.unwrap_or_else(|_| ().into()), RESPONSE_BYTES, tag == 0)
        }
        _ => Ok(()),
    };
    // The next request and the next delivery. Either may fall behind while its window is full.
    let mut next = [0, 0];
    while next != [count; 2] {
        let mut wait = Duration::from_millis(1);
        for (kind, number) in next.iter_mut().enumerate().filter(|(_, number)| **number < count) {
            let (now, due) = (Instant::now(), start + period * *number);
            let sent = match (now >= due)
                .then(|| if kind == 0 { pool.take().map(Some) } else { Some(None) })
            {
                None => {
                    wait = wait.min(due - now);
                    continue;
                }
                Some(None) => continue,
                Some(Some(Some(buffer))) => {
                    let request =
                        Request::new(bench.payload(8)).tag((*number).into()).answer_into(buffer);
                    was_sent(bench.port.request(peer(*number), request))
                }
                Some(Some(None)) => was_sent(
                    bench.port.deliver(peer(*number), Delivery::new(bench.payload(DELIVERY_BYTES))),
                ),
            };
            if sent? {
                times.sends.push(now.elapsed().as_secs_f64() * 1e6);
                (*number, wait) = (*number + 1, Duration::ZERO);
            }
        }
        if let Some(event) = bench.port.poll(Some(wait))? {
            handle(bench, event)?;
        }
    }
    bench.finish(&mut handle)?;
    ensure(times.latencies.len() == count as usize).map(|()| times)
}

fn was_sent<T, M>(result: Result<T, SendError<M>>) -> Outcome<bool> {
    match result {
        Err(SendError::Failed(error)) => Err(error),
        sent => Ok(sent.is_ok()),
    }
}

/// The time from one request and delivery to the next, at the load. It is set by the raw library, if there is one.
fn period(bench: &mut Bench<'_>, case: &str) -> Outcome<Duration> {
    // A run must span many time slices, or it would not meet the workers.
    const LEAST_ROUNDS: u64 = 2000;
    let least_rounds = if bench.job.quick { LEAST_ROUNDS / 10 } else { LEAST_ROUNDS };
    let flow = Flow::fan(bench, DELIVERY_BYTES, 1);
    let variants: [(&str, Run<'_>); 2] = [
        ("bandwidth", &|bench, rounds| flow.run(bench, rounds.max(least_rounds))),
        ("raw_bandwidth", &|bench, rounds| {
            bench.raw_stream(DELIVERY_BYTES, 1, rounds.max(least_rounds))
        }),
    ];
    let seconds =
        bench.measure(DELIVERY_BYTES, case, Unit::Gigabytes(DELIVERY_BYTES), &variants)?;
    let seconds_a_byte = seconds[seconds.len() - 1] / DELIVERY_BYTES as f64;
    // What a rank sends and what it receives come to the load together.
    let period_ns = 2e9 * seconds_a_byte * (RESPONSE_BYTES + DELIVERY_BYTES) as f64 / LOAD;
    Ok(Duration::from_nanos(bench.max(if bench.is_first() { period_ns as u64 } else { 1 })?))
}

fn measure(bench: &mut Bench<'_>, pool: &Pool, workers: u32) -> Outcome {
    let case = format!("workers={workers}");
    let period = period(bench, if workers == 0 { "" } else { &case })?;
    let repeats = if bench.job.quick { 3 } else { 5 };
    let seconds = if bench.job.quick { 0.04 } else { 0.5 };
    let count = (seconds / period.as_secs_f64()).ceil() as u32;
    mix(bench, pool, period, count.min(100))?;

    let processor = processor_seconds();
    let runs =
        (0..repeats).map(|_| mix(bench, pool, period, count)).collect::<Outcome<Vec<_>>>()?;
    let cpu_us = (processor_seconds() - processor) * 1e6 / f64::from(3 * repeats * count);
    let (latencies, sends): (Vec<_>, Vec<_>) =
        runs.into_iter().map(|times| (times.latencies, times.sends)).unzip();
    for (metric, limit_us) in [("within_1ms", 1e3), ("within_10ms", 1e4)] {
        let within = latencies.iter().flatten().filter(|&&latency| latency <= limit_us).count();
        bench.note(
            RESPONSE_BYTES,
            &case,
            metric,
            "%",
            100.0 * within as f64 / f64::from(repeats * count),
        );
    }
    for (metric, mut runs) in [("request_latency", latencies), ("send_returns", sends)] {
        let mut medians: Vec<_> = runs.iter_mut().map(|run| quantile(run, 0.5)).collect();
        let [low, median, high] =
            [0.25, 0.5, 0.75].map(|fraction| quantile(&mut medians, fraction));
        let mut record = bench.record(RESPONSE_BYTES, &case, metric, "us", median);
        record.p99 = Some(quantile(&mut runs.concat(), 0.99));
        record.spread = Some((high - low) / median);
        record.cpu_us = Some(cpu_us);
        bench.emit(&record);
    }
    Ok(())
}

pub(super) fn run(bench: &mut Bench<'_>) -> Outcome {
    bench.open_raw(false)?;
    let pool = Pool::new(RESPONSE_BYTES, OPEN_REQUESTS)?;
    for workers in [0, bench.job.threads] {
        bench.template.oversubscribed |= workers >= bench.cores_a_rank;
        while_busy(workers, || measure(bench, &pool, workers)).0?;
    }
    Ok(())
}
