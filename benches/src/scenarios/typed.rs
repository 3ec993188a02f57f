//! A typed call of 8 bytes from rank 0 to rank 1, against the same as a plain request.

use std::time::{Duration, Instant};

use fabric_backends::{Blocking, Call, Calls, Event, Payload, Request, Server, Transport, ignore};

use crate::bench::{Bench, Outcome, ensure, hash};
use crate::measure::{Run, Unit};

const NEXT: Call<u64, u64> = Call::new("next");

/// Times the calls of rank 0. The numbers take all 8 bytes, since small ones are quicker to serialize.
fn time_calls(
    rank: u32,
    rounds: u64,
    mut call: impl FnMut(u64) -> Outcome<u64>,
) -> Outcome<(Duration, u64)> {
    let start = Instant::now();
    for round in 0..if rank == 0 { rounds } else { 0 } {
        let number = hash(round, 1) << 31;
        ensure(call(number)? == number + 1)?;
    }
    Ok((start.elapsed(), rounds))
}

fn untyped(bench: &mut Bench<'_>, rounds: u64) -> Outcome<(Duration, u64)> {
    let port = &mut *bench.port;
    let timed = time_calls(bench.rank, rounds, |number| {
        port.call_with(1, Request::new(Payload::of(&number)), ignore)??.read()
    })?;
    port.finish_with(|port, event| match event {
        Event::Request { payload, responder, .. } => {
            port.respond(responder, Payload::of(&(payload.read::<u64>()? + 1)))
        }
        _ => Ok(()),
    })?;
    port.begin().map(|()| timed)
}

fn typed<const SERVES: bool>(bench: &mut Bench<'_>, rounds: u64) -> Outcome<(Duration, u64)> {
    let port = &mut *bench.port;
    let mut server = Server::new(()).on(NEXT, |(), number| number + 1);
    let timed = time_calls(bench.rank, rounds, |number| {
        Ok(if SERVES {
            server.call(port, 1, NEXT, &number)?
        } else {
            port.call_to(1, NEXT, &number)?
        })
    })?;
    server.finish(port)?;
    port.begin().map(|()| timed)
}

pub(super) fn run(bench: &mut Bench<'_>) -> Outcome {
    let variants: [(&str, Run<'_>); 3] =
        [("call_to", &typed::<false>), ("server_call", &typed::<true>), ("call_with", &untyped)];
    bench.measure(8, "", Unit::Microseconds, &variants).map(drop)
}
