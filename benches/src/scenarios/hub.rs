//! What set-up costs one rank, the *hub*, as its peers grow.
//!
//! The hub meets one new peer after another. For each it makes a first round trip and a later one, and the difference is that
//! peer's set-up. This runs on the transport, and then with another hub on the raw library.
//!
//! Where ranks share cores, each peer has its own *slot* on the clock, and sleeps outside it. So the two that meet have the
//! processors to themselves. Collectives of few bytes join a rank only with those that differ from it in one bit, or that lie a
//! power of two away. Such ranks are no peers of a hub's.

use std::time::{Duration, Instant, SystemTime};

use fabric_backends::{Blocking, Event, Request, Transport, ignore};

use super::pingpong::echo;
use crate::bench::{Bench, Outcome, resident_kib};
use crate::raw::Direct;

const MOST_PEERS: usize = 1024;
/// So many give each hub 64 peers.
pub(crate) const USUAL_RANKS: u32 = 80;
const BYTES: usize = 8;
const SLOT: Duration = Duration::from_millis(8);
/// A peer wakes so long before its slot.
const EARLY: Duration = Duration::from_millis(2);
/// By then every rank has learnt when the first slot starts.
const LEAD: Duration = Duration::from_millis(200);

/// One way to make a round trip.
trait Way {
    const PREFIX: &str;
    fn call(bench: &mut Bench<'_>, peer: u32) -> Outcome;
    fn answer(bench: &mut Bench<'_>, hub: u32) -> Outcome;
}

struct Ours;

impl Way for Ours {
    const PREFIX: &str = "";

    fn call(bench: &mut Bench<'_>, peer: u32) -> Outcome {
        let answer = bench.port.call_with(peer, Request::new(bench.payload(BYTES)), ignore)??;
        bench.check(&answer, BYTES, true)
    }

    /// It never sleeps, so that the time to wake is no part of the figures.
    fn answer(bench: &mut Bench<'_>, _: u32) -> Outcome {
        loop {
            match bench.port.poll(Some(Duration::ZERO))? {
                Some(request @ Event::Request { .. }) => return echo(bench, request),
                _ => std::thread::yield_now(),
            }
        }
    }
}

struct Library;

impl Way for Library {
    const PREFIX: &str = "raw_";

    fn call(bench: &mut Bench<'_>, peer: u32) -> Outcome {
        let mut raw = bench.direct();
        raw.send(peer, crate::raw::DATA, 0..BYTES)?;
        receive(&mut raw, peer)
    }

    fn answer(bench: &mut Bench<'_>, hub: u32) -> Outcome {
        let mut raw = bench.direct();
        receive(&mut raw, hub)?;
        raw.send(hub, crate::raw::DATA, 0..BYTES)?;
        raw.drain()
    }
}

fn receive(raw: &mut Direct<'_>, peer: u32) -> Outcome {
    raw.receive(Some(peer), crate::raw::DATA, Direct::slot(BYTES, 0, 1))?;
    raw.drain()?;
    raw.check(BYTES)
}

/// The ranks that nothing has joined with `hub`.
fn strangers(hub: u32, ranks: u32) -> impl Iterator<Item = u32> {
    let is_stranger = move |&peer: &u32| {
        let apart = hub.abs_diff(peer);
        let are_in_tree = fabric_backends::raw::parent(hub.max(peer)) == Some(hub.min(peer));
        apart > 0
            && !are_in_tree
            && [apart, ranks - apart, hub ^ peer].iter().all(|step| !step.is_power_of_two())
    };
    (0..ranks).filter(is_stranger)
}

fn sleep_until(time: SystemTime) {
    std::thread::sleep(time.duration_since(SystemTime::now()).unwrap_or_default());
}

fn measure<W: Way>(bench: &mut Bench<'_>, hub: u32) -> Outcome {
    let mut peers: Vec<_> = strangers(hub, bench.ranks).take(MOST_PEERS).collect();
    let counts: Vec<_> =
        (0..).map(|power| 1 << (2 * power)).take_while(|&count| count <= peers.len()).collect();
    peers.truncate(counts.last().copied().unwrap_or(0));

    let has_slots = bench.max(bench.template.oversubscribed.into())? > 0;
    let now_ns = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
    let first_slot = SystemTime::UNIX_EPOCH + Duration::from_nanos(bench.max(now_ns)?) + LEAD;
    let await_slot = |number: usize, early| {
        if has_slots {
            sleep_until(first_slot + SLOT * number as u32 - early);
        }
    };
    // After each peer, the nanoseconds and the bytes so far.
    let mut totals = vec![[0; 2]; peers.len()];
    if bench.rank == hub {
        let before_kib = resident_kib();
        let mut set_up = Duration::ZERO;
        for (number, &peer) in peers.iter().enumerate() {
            await_slot(number, Duration::ZERO);
            let start = Instant::now();
            W::call(bench, peer)?;
            let first = start.elapsed();
            W::call(bench, peer)?;
            set_up += first.saturating_sub(start.elapsed() - first);
            totals[number] =
                [set_up.as_nanos() as u64, (1024.0 * (resident_kib() - before_kib)) as u64];
        }
    } else if let Some(number) = peers.iter().position(|&peer| peer == bench.rank) {
        await_slot(number, EARLY);
        (0..2).try_for_each(|_| W::answer(bench, hub))?;
    }
    await_slot(peers.len(), Duration::ZERO);

    for count in counts {
        let case = format!("peers={count}");
        let [nanoseconds, bytes] = totals[count - 1];
        let figures = [
            ("set_up_time", "us", bench.max(nanoseconds)? as f64 / 1e3),
            ("set_up_memory", "KiB", bench.max(bytes)? as f64 / 1024.0),
        ];
        for (metric, unit, value) in figures {
            bench.note(BYTES, &case, &format!("{}{metric}", W::PREFIX), unit, value);
        }
    }
    Ok(())
}

pub(super) fn run(bench: &mut Bench<'_>) -> Outcome {
    measure::<Ours>(bench, bench.ranks - 1)?;
    bench.open_raw(false)?;
    if bench.raw.is_some() {
        // The first touch of this page would count as set-up.
        bench.direct().bytes(Direct::slot(BYTES, 0, 1)).fill(0);
        measure::<Library>(bench, bench.ranks - 2)?;
        bench.leave_raw()?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_usual_job_gives_each_hub_64_peers() {
        for hub in [USUAL_RANKS - 1, USUAL_RANKS - 2] {
            assert!(strangers(hub, USUAL_RANKS).count() >= 64);
        }
    }
}
