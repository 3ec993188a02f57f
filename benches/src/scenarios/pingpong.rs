//! The round trip of a request and a response of the same size, between ranks 0 and 1.

use std::time::{Duration, Instant};

use fabric_backends::{Blocking, Event, Pool, Request, Transport, ignore};

use crate::bench::{Bench, Outcome, ensure};
use crate::measure::Unit;
use crate::raw::Direct;

pub(super) fn run(bench: &mut Bench<'_>) -> Outcome {
    bench.open_raw(false)?;
    super::all_sizes(bench).into_iter().try_for_each(|bytes| one_size(bench, bytes))
}

pub(super) fn one_size(bench: &mut Bench<'_>, bytes: usize) -> Outcome {
    let pool = Pool::new(bytes, 1)?;
    let ours = |bench: &mut Bench<'_>, rounds| ours(bench, &pool, rounds);
    let raw = |bench: &mut Bench<'_>, rounds| raw(bench, bytes, rounds);
    bench
        .measure(bytes, "", Unit::Microseconds, &[("round_trip", &ours), ("raw_round_trip", &raw)])
        .map(drop)
}

/// Answers a request with its own payload.
#[inline]
pub(super) fn echo(bench: &mut Bench<'_>, event: Event) -> Outcome {
    match event {
        Event::Request { payload, responder, .. } => bench.port.respond(responder, payload),
        _ => Ok(()),
    }
}

/// Times each round trip from one send to the next, so that the clock is read while a message is in flight.
#[derive(Default)]
struct Laps(Option<Instant>);

impl Laps {
    #[inline(always)]
    fn mark(&mut self, bench: &mut Bench<'_>) {
        let now = Instant::now();
        if let Some(last) = self.0.replace(now) {
            bench.sample(now - last);
        }
    }
}

fn ours(bench: &mut Bench<'_>, pool: &Pool, rounds: u64) -> Outcome<(Duration, u64)> {
    let bytes = pool.buffer_bytes();
    let is_small = bytes <= bench.port.info().eager_bytes;
    let mut laps = Laps::default();
    let start = Instant::now();
    for round in 0..if bench.rank == 0 { rounds } else { 0 } {
        if is_small {
            bench.port.request_with(1, Request::new(bench.payload(bytes)), ignore)?;
        } else {
            let buffer = bench.port.take_with(pool, ignore)?;
            bench.port.request_with(
                1,
                Request::new(bench.payload(bytes)).answer_into(buffer),
                ignore,
            )?;
        }
        laps.mark(bench);
        match &bench.port.poll(None) {
            Ok(Some(Event::Response { result: Ok(answer), .. })) => {
                bench.check(answer, bytes, round + 1 == rounds)?
            }
            Err(error) => return Err(error.clone()),
            _ => ensure(false)?,
        }
    }
    let time = start.elapsed();
    bench.finish(&mut echo)?;
    Ok((time, rounds))
}

fn raw(bench: &mut Bench<'_>, bytes: usize, rounds: u64) -> Outcome<(Duration, u64)> {
    let rank = bench.rank;
    let slot = Direct::slot(bytes, 0, 1);
    let mut laps = Laps::default();
    let start = Instant::now();
    for _ in 0..if rank < 2 { rounds } else { 0 } {
        if rank == 0 {
            bench.direct().send_alone(1, 0..bytes)?;
            laps.mark(bench);
            bench.direct().receive_alone(1, slot.clone())?;
        } else {
            bench.direct().receive_alone(0, slot.clone())?;
            bench.direct().send_alone(0, slot.clone())?;
        }
    }
    let time = start.elapsed();
    bench.leave_raw()?;
    if rank < 2 {
        bench.direct().check(bytes)?;
    }
    Ok((time, rounds))
}
