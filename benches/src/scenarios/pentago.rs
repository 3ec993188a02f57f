//! The solver's mix. Every rank reads a block and sends a delivery at fixed times, whether or not the last
//! have ended, and a read's latency counts from when it was due.

use std::time::{Duration, Instant};

use fabric_backends::{
    Buffer, Collectives, Delivery, Event, Lease, Pending, Pool, Published, Request, SendError,
    Transport,
};

use super::stream::Flow;
use super::wakeup::while_busy;
use crate::arguments::Input;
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

/// Where blocks come from, and the buffers that they land in.
struct Blocks {
    pool: Pool,
    /// On each rank's block, if they are read by get.
    leases: Vec<Lease>,
}

/// One run of the mix at one rank.
struct Mix<'a> {
    blocks: &'a Blocks,
    start: Instant,
    period: Duration,
    gets: Vec<(u32, Pending<Buffer>)>,
    times: Times,
}

impl Mix<'_> {
    fn peer(bench: &Bench<'_>, number: u32) -> u32 {
        (bench.rank + 1 + hash(bench.rank.into(), number.into()) as u32 % (bench.ranks - 1))
            % bench.ranks
    }

    /// Starts to read a block. Returns whether there was room.
    fn read(&mut self, bench: &mut Bench<'_>, number: u32) -> Outcome<bool> {
        let Some(buffer) = self.blocks.pool.take_full() else { return Ok(false) };
        let peer = Self::peer(bench, number);
        let Some(lease) = self.blocks.leases.get(peer as usize) else {
            let request = Request::new(bench.payload(8)).tag(number.into()).answer_into(buffer);
            return was_sent(bench.port.request(peer.into(), request));
        };
        self.gets.push((number, lease.start_get(bench.port, 0, buffer)?));
        Ok(true)
    }

    fn deliver(&mut self, bench: &mut Bench<'_>, number: u32) -> Outcome<bool> {
        let delivery = Delivery::new(bench.payload(DELIVERY_BYTES));
        was_sent(bench.port.deliver(Self::peer(bench, number).into(), delivery))
    }

    fn take_block(&mut self, bench: &Bench<'_>, number: u32, block: &[u8]) -> Outcome {
        let latency = self.start.elapsed().saturating_sub(self.period * number);
        self.times.latencies.push(latency.as_secs_f64() * 1e6);
        bench.check(block, RESPONSE_BYTES, number == 0)
    }

    fn take_gets(&mut self, bench: &mut Bench<'_>) -> Outcome {
        for index in (0..self.gets.len()).rev() {
            if self.gets[index].1.is_ready(bench.port)? {
                let (number, get) = self.gets.swap_remove(index);
                let block = get.wait(bench.port)?;
                self.take_block(bench, number, &block)?;
            }
        }
        Ok(())
    }

    fn handle(&mut self, bench: &mut Bench<'_>, event: Event) -> Outcome {
        match event {
            Event::Request { responder, .. } => {
                bench.port.respond(responder, bench.payload(RESPONSE_BYTES))
            }
            Event::Delivery { payload, .. } => bench.check(&payload, DELIVERY_BYTES, false),
            Event::Response { tag, result, .. } => self.take_block(bench, tag as u32, &result?),
            _ => Ok(()),
        }
    }
}

fn mix(bench: &mut Bench<'_>, blocks: &Blocks, period: Duration, count: u32) -> Outcome<Times> {
    bench.barrier()?;
    let mut mix =
        Mix { blocks, start: Instant::now(), period, gets: Vec::new(), times: Times::default() };
    // The next read and the next delivery. Either may fall behind while its window is full.
    let mut next = [0, 0];
    while next != [count; 2] || !mix.gets.is_empty() {
        let mut wait = Duration::from_millis(1);
        for (number, send) in
            next.iter_mut().zip([Mix::read, Mix::deliver]).filter(|its| *its.0 < count)
        {
            let now = Instant::now();
            let due = mix.start + period * *number;
            if now < due {
                wait = wait.min(due - now);
            } else if send(&mut mix, bench, *number)? {
                mix.times.sends.push(now.elapsed().as_secs_f64() * 1e6);
                *number += 1;
                wait = Duration::ZERO;
            }
        }
        mix.take_gets(bench)?;
        if let Some(event) = bench.port.poll(Some(wait))? {
            mix.handle(bench, event)?;
        }
    }
    bench.finish(&mut |bench, event| mix.handle(bench, event))?;
    ensure(mix.times.latencies.len() == count as usize).map(|()| mix.times)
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

fn measure(bench: &mut Bench<'_>, blocks: &Blocks, workers: u32) -> Outcome {
    let case = format!("workers={workers}");
    let period = period(bench, if workers == 0 { "" } else { &case })?;
    let repeats = if bench.job.quick { 3 } else { 5 };
    let seconds = if bench.job.quick { 0.04 } else { 0.5 };
    let count = (seconds / period.as_secs_f64()).ceil() as u32;
    mix(bench, blocks, period, count.min(100))?;

    let processor = processor_seconds();
    let runs =
        (0..repeats).map(|_| mix(bench, blocks, period, count)).collect::<Outcome<Vec<_>>>()?;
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

pub(super) fn run(bench: &mut Bench<'_>, input: Input) -> Outcome {
    bench.open_raw(false)?;
    let mut blocks = Blocks { pool: Pool::new(RESPONSE_BYTES, OPEN_REQUESTS)?, leases: Vec::new() };
    let published = Published::new(bench.port, bench.data.slice(0..RESPONSE_BYTES))?;
    if input == Input::Get {
        for handle in bench.port.all_gather(&[published.handle()])? {
            blocks.leases.push(Lease::new(bench.port, handle)?);
        }
    }
    for workers in [0, bench.job.threads] {
        bench.template.oversubscribed |= workers >= bench.cores_a_rank;
        while_busy(workers, || measure(bench, &blocks, workers)).0?;
    }
    Ok(())
}
