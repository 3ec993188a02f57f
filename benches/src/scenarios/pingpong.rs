//! The round trip of a request and a response of the same size, between ranks 0 and 1.

use std::time::{Duration, Instant};

use fabric_backends::{Blocking, Event, Pool, Request, Transport, ignore};

use crate::bench::{Bench, Outcome, ensure};
use crate::measure::Unit;
use crate::raw::{DATA, Direct};

pub(super) fn run(bench: &mut Bench<'_>) -> Outcome {
    bench.open_raw(false)?;
    for bytes in super::all_sizes(bench) {
        let pool = Pool::new(bytes, 1)?;
        let ours = |bench: &mut Bench<'_>, rounds| ours(bench, &pool, rounds);
        let raw = |bench: &mut Bench<'_>, rounds| raw(bench, bytes, rounds);
        bench.measure(
            bytes,
            "",
            Unit::Microseconds,
            &[("round_trip", &ours), ("raw_round_trip", &raw)],
        )?;
    }
    Ok(())
}

/// Answers a request with its own payload.
#[inline]
pub(super) fn echo(bench: &mut Bench<'_>, event: Event) -> Outcome {
    match event {
        Event::Request { payload, responder, .. } => bench.port.respond(responder, payload),
        _ => Ok(()),
    }
}

fn ours(bench: &mut Bench<'_>, pool: &Pool, rounds: u64) -> Outcome<(Duration, u64)> {
    let (bytes, start) = (pool.buffer_bytes(), Instant::now());
    let (is_small, mut last) = (bytes <= bench.port.info().eager_bytes, start);
    for round in 0..if bench.rank == 0 { rounds } else { 0 } {
        let mut request = Request::new(bench.payload(bytes));
        if !is_small {
            request = request.answer_into(bench.port.take_with(pool, ignore)?);
        }
        bench.port.request_with(1, request, ignore)?;
        match &bench.port.poll(None) {
            Ok(Some(Event::Response { result: Ok(answer), .. })) => {
                bench.check(answer, bytes, round + 1 == rounds)?
            }
            Err(error) => return Err(error.clone()),
            _ => ensure(false)?,
        }
        let now = Instant::now();
        bench.sample(now - std::mem::replace(&mut last, now));
    }
    bench.finish(&mut echo)?;
    Ok((last - start, rounds))
}

fn raw(bench: &mut Bench<'_>, bytes: usize, rounds: u64) -> Outcome<(Duration, u64)> {
    let (rank, start) = (bench.rank, Instant::now());
    let (slot, mut last) = (Direct::slot(bytes, 0, 1), start);
    for _ in 0..if rank < 2 { rounds } else { 0 } {
        let mut raw = bench.direct();
        if rank == 0 {
            raw.send(1, DATA, 0..bytes)?;
        }
        raw.receive(Some(1 - rank), DATA, slot.clone())?;
        raw.drain()?;
        if rank == 0 {
            let now = Instant::now();
            bench.sample(now - std::mem::replace(&mut last, now));
        } else {
            raw.send(0, DATA, slot.clone())?;
        }
    }
    bench.leave_raw()?;
    if rank < 2 {
        bench.direct().check(bytes)?;
    }
    Ok((last - start, rounds))
}
