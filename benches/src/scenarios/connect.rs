//! First contact against later contact. The job is fresh, and pairs that are neighbours in the tree
//! of our collectives are left out, since a barrier has joined them already.

use std::time::Instant;

use fabric_backends::{Blocking, Delivery, Error, Event, Transport};

use crate::arguments::{Connect, Pattern};
use crate::bench::{Bench, Outcome, resident_kib, spin};
use crate::measure::{processor_seconds, quantile};
use crate::raw::{DATA, Direct};

const LATER_ROUNDS: usize = 9;

/// Whether `from` sends to `to` in `step`. Each step is a first contact for its pairs.
fn sends(pattern: Pattern, ranks: u32, step: u32, from: u32, to: u32) -> bool {
    let low = from.min(to);
    let high = from.max(to);
    let is_fresh = low != high && fabric_backends::raw::parent(high) != Some(low);
    is_fresh
        && match pattern {
            Pattern::Neighbours => high - low == 1 || high - low == ranks - 1,
            Pattern::Pair | Pattern::AllToAll => true,
            Pattern::FanOut => from == ranks - 1 - step && to < from,
        }
}

pub(super) fn run(bench: &mut Bench<'_>, how: &Connect, started: Instant) -> Outcome {
    let rank = bench.rank;
    let ranks = bench.ranks;
    let start_up = started.elapsed();
    let (steps, usual) = if how.pattern == Pattern::FanOut { (2, 32 << 10) } else { (1, 8) };
    let bytes = bench.sizes(&[usual])[0];
    let prefix = if how.raw { "raw_" } else { "" };
    let name = how.pattern.to_string();
    let case = name + if how.ahead { ",ahead" } else { "" };
    let start_up_us = bench.max(start_up.as_micros() as u64)?;
    if how.raw {
        bench.open_raw(false)?;
        if bench.raw.is_none() || ranks > 800 {
            return Err(Error::Config("--raw needs a fabric, and 800 ranks at most".into()));
        }
    }
    let peers = |step, outgoing| {
        let talks = move |&peer: &u32| {
            if outgoing {
                sends(how.pattern, ranks, step, rank, peer)
            } else {
                sends(how.pattern, ranks, step, peer, rank)
            }
        };
        (0..ranks).filter(talks).collect::<Vec<_>>()
    };
    let targets: Vec<_> = (0..steps).flat_map(|step| peers(step, true)).map(Into::into).collect();
    let most_peers = bench.max(targets.len() as u64)?.max(1) as f64;
    let memory_before = resident_kib();
    let processor_before = processor_seconds();
    let mut unplanted = bench.job.plant.map(|cost| cost * targets.len() as u32);

    if how.ahead {
        let start = Instant::now();
        unplanted.take().into_iter().for_each(spin);
        bench.port.connect(&targets)?;
        while !matches!(bench.port.wait()?, Event::Connected) {}
        let took_ns = bench.max(start.elapsed().as_nanos() as u64)?;
        bench.note(bytes, &case, "connect_ahead", "us", took_ns as f64 / 1e3);
    }
    // A round's time is that of its slowest rank.
    let mut rounds_us = Vec::new();
    let mut first_round = (0.0, 0.0);
    for round in 0..=LATER_ROUNDS {
        let mut total_ns = 0;
        for step in 0..steps {
            let to = peers(step, true);
            let from = peers(step, false);
            let start = Instant::now();
            unplanted.take_if(|_| !to.is_empty()).into_iter().for_each(spin);
            if how.raw { raw(bench, bytes, &to, &from) } else { ours(bench, bytes, &to, &from) }?;
            let took_ns = start.elapsed().as_nanos() as u64;
            if how.raw { bench.leave_raw() } else { bench.barrier() }?;
            (how.raw && !from.is_empty()).then(|| bench.direct().check(bytes)).transpose()?;
            total_ns += bench.max(took_ns)?;
        }
        rounds_us.push(total_ns as f64 / 1e3);
        if round == 0 {
            first_round = (resident_kib() - memory_before, processor_seconds() - processor_before);
        }
    }
    let first = rounds_us[0];
    let [low, later, high, worst] =
        [0.25, 0.5, 0.75, 0.99].map(|part| quantile(&mut rounds_us[1..], part));
    let [memory_kib, processor_ns] = [first_round.0, first_round.1 * 1e9].map(|value| value as u64);
    let memory_kib = bench.max(memory_kib)?;
    let processor_ns = bench.max(processor_ns)?;
    let record = |metric: &str, unit, value| {
        bench.record(bytes, &case, &format!("{prefix}{metric}"), unit, value)
    };
    let mut first_contact = record("first_contact", "us", first);
    let mut later_contact = record("later_contact", "us", later);
    first_contact.cpu_us = Some(processor_ns as f64 / 1e3 / most_peers);
    later_contact.p99 = Some(worst);
    later_contact.spread = Some((high - low) / later);
    let others = [
        record("cost_a_peer", "us", (first - later).max(0.0) / most_peers),
        record("memory_a_peer", "KiB", memory_kib as f64 / most_peers),
    ];
    bench.note(0, &case, "start_up", "ms", start_up_us as f64 / 1e3);
    [first_contact, later_contact].iter().chain(&others).for_each(|record| bench.emit(record));
    Ok(())
}

fn ours(bench: &mut Bench<'_>, bytes: usize, to: &[u32], from: &[u32]) -> Outcome {
    let left = std::cell::Cell::new(from.len());
    let mut take = |bench: &mut Bench<'_>, event| {
        let Event::Delivery { payload, .. } = event else { return Ok(()) };
        left.set(left.get() - 1);
        bench.check(&payload, bytes, true)
    };
    to.iter().try_for_each(|&peer| {
        bench.deliver(peer.into(), Delivery::new(bench.payload(bytes)), &mut take)
    })?;
    while left.get() > 0 {
        let event = bench.port.wait()?;
        take(bench, event)?;
    }
    Ok(())
}

fn raw(bench: &mut Bench<'_>, bytes: usize, to: &[u32], from: &[u32]) -> Outcome {
    let mut raw = bench.direct();
    (0..).zip(from).try_for_each(|(i, &peer)| {
        raw.receive(Some(peer), DATA, Direct::slot(bytes, i, from.len()))
    })?;
    to.iter().try_for_each(|&peer| raw.send(peer, DATA, 0..bytes))?;
    raw.until(|pending| pending.receives == 0).map(drop)
}
