//! The first contact of one pair, as the first thing that its job does.
//!
//! In a job of four or more the pair is ranks 1 and 2, which neither our start-up nor a library's has had cause to join. The
//! other ranks sleep, so that each of the two has a core.

use std::time::{Duration, Instant};

use fabric_backends::{Blocking, Error, Event, Request, Transport, ignore};

use super::pingpong::echo;
use crate::arguments::Connect;
use crate::bench::{Bench, Outcome, resident_kib, spin};
use crate::measure::quantile;

/// By then every rank has its port open.
const SETTLING: Duration = Duration::from_millis(60);
const LATER_ROUNDS: usize = 9;

#[derive(Default)]
struct Contact {
    set_up: Duration,
    first_message: Duration,
    later: Duration,
    memory_kib: u64,
}

fn call(bench: &mut Bench<'_>, peer: u32, bytes: usize) -> Outcome<Duration> {
    let start = Instant::now();
    let answer = bench.port.call_with(peer, Request::new(bench.payload(bytes)), ignore)??;
    let time = start.elapsed();
    bench.check(&answer, bytes, true).map(|()| time)
}

fn make_contact(bench: &mut Bench<'_>, peer: u32, bytes: usize) -> Outcome<Contact> {
    std::thread::sleep(SETTLING);
    let memory_before = resident_kib();
    let start = Instant::now();
    bench.job.plant.into_iter().for_each(spin);
    bench.port.connect(&[peer.into()])?;
    while !matches!(bench.port.wait()?, Event::Connected) {}
    let set_up = start.elapsed();
    let first_message = call(bench, peer, bytes)?;
    let memory_kib = (resident_kib() - memory_before) as u64;
    let later = (0..LATER_ROUNDS).map(|_| call(bench, peer, bytes).map(|time| time.as_secs_f64()));
    let later = Duration::from_secs_f64(quantile(&mut later.collect::<Outcome<Vec<_>>>()?, 0.5));
    Ok(Contact { set_up, first_message, later, memory_kib })
}

/// It spins, so that the time to wake is no part of the figures.
fn answer(bench: &mut Bench<'_>) -> Outcome {
    let mut answered = 0;
    while answered <= LATER_ROUNDS {
        if let Some(event) = bench.port.poll(Some(Duration::ZERO))? {
            answered += usize::from(matches!(event, Event::Request { .. }));
            echo(bench, event)?;
        }
    }
    Ok(())
}

pub(super) fn run(bench: &mut Bench<'_>, how: &Connect, started: Instant) -> Outcome {
    let start_up = started.elapsed();
    if how.raw || how.ahead {
        return Err(Error::Config("--pattern pair times `connect` and the first message apart, and takes neither --raw nor --ahead".into()));
    }
    let bytes = bench.sizes(&[8])[0];
    let caller = u32::from(bench.ranks >= 4);
    let mut contact = Contact::default();
    if (caller..caller + 2).contains(&bench.rank) {
        super::pin(bench.rank % bench.port.info().ranks_on_node);
    }
    match bench.rank {
        rank if rank == caller => contact = make_contact(bench, caller + 1, bytes)?,
        rank if rank == caller + 1 => answer(bench)?,
        _ => std::thread::sleep(2 * SETTLING),
    }

    bench.template.oversubscribed = std::thread::available_parallelism()
        .is_ok_and(|cores| cores.get() == 1)
        && bench.cores_a_rank == 0;
    let first_contact = contact.set_up + contact.first_message;
    for (metric, time) in [
        ("set_up", contact.set_up),
        ("first_message", contact.first_message),
        ("first_contact", first_contact),
        ("later_contact", contact.later),
        ("cost_a_peer", first_contact.saturating_sub(contact.later)),
    ] {
        let nanoseconds = bench.max(time.as_nanos() as u64)?;
        bench.note(bytes, "pair", metric, "us", nanoseconds as f64 / 1e3);
    }
    let memory_kib = bench.max(contact.memory_kib)?;
    bench.note(bytes, "pair", "memory_a_peer", "KiB", memory_kib as f64);
    let start_up_us = bench.max(start_up.as_micros() as u64)?;
    bench.note(0, "pair", "start_up", "ms", start_up_us as f64 / 1e3);
    Ok(())
}
