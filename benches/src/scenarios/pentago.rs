//! The solver's mix. Every rank sends a request and a delivery at fixed times, whether or not the last
//! were answered, and a request's latency counts from when it was due.

use std::time::{Duration, Instant};

use fabric_backends::{Delivery, Event, Pool, Request, SendError, Transport};

use super::stream::Flow;
use super::wakeup::while_busy;
use crate::bench::{Bench, Outcome, ensure, hash};
use crate::measure::{Unit, processor_seconds, quantile};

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

pub(super) fn run(bench: &mut Bench<'_>) -> Outcome {
    let (flow, pool) =
        (Flow::fan(bench, DELIVERY_BYTES, 1), Pool::new(RESPONSE_BYTES, OPEN_REQUESTS)?);
    let stream = |bench: &mut Bench<'_>, rounds| flow.run(bench, rounds);
    let seconds = bench.measure(
        DELIVERY_BYTES,
        "",
        Unit::Gigabytes(DELIVERY_BYTES),
        &[("bandwidth", &stream)],
    )?[0];
    // What a rank sends and what it receives come to the load together.
    let period =
        2.0 * seconds * (RESPONSE_BYTES + DELIVERY_BYTES) as f64 / DELIVERY_BYTES as f64 / LOAD;
    let period = Duration::from_nanos(bench.max(if bench.is_first() {
        (period * 1e9) as u64
    } else {
        1
    })?);
    let (repeats, length) = if bench.job.quick { (3, 0.04) } else { (5, 0.5) };
    let count = (length / period.as_secs_f64()).ceil() as u32;
    mix(bench, &pool, period, count.min(100))?;

    for workers in [0, bench.job.threads] {
        bench.template.oversubscribed |= workers >= bench.cores_a_rank;
        let processor = processor_seconds();
        let (runs, _) = while_busy(workers, || {
            (0..repeats).map(|_| mix(bench, &pool, period, count)).collect::<Outcome<Vec<_>>>()
        });
        let (runs, case) = (runs?, format!("workers={workers}"));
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
            (record.p99, record.spread, record.cpu_us) = (
                Some(quantile(&mut runs.concat(), 0.99)),
                Some((high - low) / median),
                Some(cpu_us),
            );
            bench.emit(&record);
        }
    }
    Ok(())
}
