//! Rank 0 sends one message and then computes. Rank 1 times its arrival from the barrier before it, so the figure
//! includes how far apart the two ranks leave that.

use std::time::{Duration, Instant};

use fabric_backends::{Blocking, Delivery, Event, ignore};

use crate::bench::{Bench, Outcome, ensure, spin};
use crate::measure::quantile;
use crate::raw::{DATA, Direct};

/// One try. Returns, on rank 1, when the message arrived.
type Try = fn(&mut Bench<'_>, usize, Duration) -> Outcome<Duration>;

fn ours(bench: &mut Bench<'_>, bytes: usize, computing: Duration) -> Outcome<Duration> {
    let start = Instant::now();
    let mut arrival = Duration::ZERO;
    if bench.rank == 0 {
        bench.port.deliver_with(1, Delivery::new(bench.payload(bytes)), ignore)?;
        spin(computing);
    } else if bench.rank == 1 {
        let event = bench.port.wait()?;
        arrival = start.elapsed();
        ensure(
            matches!(event, Event::Delivery { payload, .. } if *payload == bench.data[..bytes]),
        )?;
    }
    bench.barrier().map(|()| arrival)
}

fn raw(bench: &mut Bench<'_>, bytes: usize, computing: Duration) -> Outcome<Duration> {
    let start = Instant::now();
    let mut arrival = Duration::ZERO;
    if bench.rank == 0 {
        bench.direct().send(1, DATA, 0..bytes)?;
        spin(computing);
    } else if bench.rank == 1 {
        bench.direct().receive(Some(0), DATA, Direct::slot(bytes, 0, 1))?;
        bench.direct().drain()?;
        arrival = start.elapsed();
        bench.direct().check(bytes)?;
    }
    bench.leave_raw().map(|()| arrival)
}

pub(super) fn run(bench: &mut Bench<'_>) -> Outcome {
    bench.open_raw(false)?;
    let computing = Duration::from_millis(if bench.job.quick { 20 } else { 500 });
    let mut variants: Vec<(&str, Try)> = vec![("arrival", ours)];
    if bench.raw.is_some() {
        variants.push(("raw_arrival", raw));
    }
    for bytes in bench.sizes(&[8000, 256_000]) {
        for &(metric, send) in &variants {
            // This makes contact.
            send(bench, bytes, Duration::ZERO)?;
            let mut times_us = Vec::new();
            for _ in 0..5 {
                let arrival = send(bench, bytes, computing)?;
                times_us.push(bench.max(arrival.as_nanos() as u64)? as f64 / 1e3);
            }
            let case = format!("busy={}ms", computing.as_millis());
            let mut record = bench.record(bytes, &case, metric, "us", quantile(&mut times_us, 0.5));
            record.p99 = Some(quantile(&mut times_us, 0.99));
            bench.emit(&record);
        }
    }
    Ok(())
}
