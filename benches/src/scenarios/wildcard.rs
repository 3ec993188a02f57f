//! What rank 0 pays for a message that it did not expect, over one whose receive it has posted exactly.
//!
//! Peers send bursts. Rank 0's time runs from a burst's first possible arrival to its last. With
//! `posted`, that many other receives stand idle ahead. With `backlog`, the burst has arrived before
//! rank 0 looks.

use std::time::{Duration, Instant};

use fabric_backends::{Blocking, Delivery, Event, Pool, Request, Transport};

use crate::bench::{Bench, Outcome, ensure, ignore, resident_kib, spin};
use crate::measure::Unit;
use crate::raw::{DATA, Direct};

const GO: u32 = 3;
const IDLE: u32 = 4;
/// The most receives that a raw burst posts.
const MOST_POSTED: u64 = 600;

#[derive(Clone, Copy)]
struct Point {
    bytes: usize,
    peers: u32,
    /// Messages from each peer.
    burst: u64,
    posted: u64,
    is_backlog: bool,
}

impl Point {
    fn messages(self) -> u64 {
        self.burst * u64::from(self.peers)
    }

    /// Lets a backlog build up, and returns the time at which the clock starts.
    fn wait(self) -> Instant {
        if self.is_backlog {
            std::thread::sleep(Duration::from_micros(200 + 10 * self.messages()));
        }
        Instant::now()
    }
}

pub(super) fn run(bench: &mut Bench<'_>) -> Outcome {
    bench.open_raw(false)?;
    // A provider may leave room for fewer open requests than are wanted as idle receives.
    let asks = if bench.rank == 0 { 100 } else { 0 };
    let room =
        (0..asks).take_while(|_| bench.port.request(1.into(), Request::new(())).is_ok()).count();
    bench.barrier()?;
    let most_posted = bench.max(room as u64)?;
    let before = resident_kib();
    for bytes in bench.sizes(&[8, 256 << 10]) {
        let burst = if bytes > 1024 { 8 } else { 64 };
        let plain = Point { bytes, peers: 1, burst, posted: 0, is_backlog: false };
        let by_peers = super::peer_counts(bench.ranks.min(MOST_POSTED as u32)).map(|peers| {
            (
                format!("peers={peers}"),
                Point { peers, burst: burst.min(MOST_POSTED / u64::from(peers)), ..plain },
            )
        });
        let by_posted = [most_posted / 5, most_posted]
            .map(|posted| (format!("posted={posted}"), Point { posted, ..plain }));
        let by_backlog = [burst / 4, burst]
            .map(|burst| (format!("backlog={burst}"), Point { burst, is_backlog: true, ..plain }));
        let skip = usize::from(bench.job.quick);
        let others = by_posted.into_iter().skip(skip).chain(by_backlog.into_iter().skip(skip));
        let mut points: Vec<_> = by_peers.chain(others).collect();
        if !bench.job.driven.is_empty() {
            points.retain(|(case, _)| *case == format!("peers={}", bench.ranks - 1));
        }
        let idle = Pool::new(8 << 10, 100)?;
        for (case, point) in points {
            let variants = [
                (
                    "strategy",
                    &(|bench: &mut Bench<'_>, rounds| ours(bench, point, &idle, rounds)) as _,
                ),
                (
                    "raw_exact",
                    &(|bench: &mut Bench<'_>, rounds| raw(bench, point, true, false, rounds)) as _,
                ),
                (
                    "raw_wildcard",
                    &(|bench: &mut Bench<'_>, rounds| raw(bench, point, false, false, rounds)) as _,
                ),
            ];
            let would_hang =
                point.is_backlog && bench.raw.as_ref().is_some_and(|raw| !raw.matches_backlog());
            let variants = &variants[..variants.len() - usize::from(would_hang)];
            bench.measure(bytes, &case, Unit::Microseconds, variants)?;
        }
        let posts = [true, false].map(|exact| {
            move |bench: &mut Bench<'_>, rounds| raw(bench, plain, exact, true, rounds)
        });
        bench.measure(
            bytes,
            "",
            Unit::Microseconds,
            &[("raw_post_exact", &posts[0]), ("raw_post_wildcard", &posts[1])],
        )?;
        bench.note(bytes, "", "memory", "KiB", resident_kib() - before);
    }
    Ok(())
}

fn ours(bench: &mut Bench<'_>, point: Point, idle: &Pool, rounds: u64) -> Outcome<(Duration, u64)> {
    let mut time = Duration::ZERO;
    let mut kept = Vec::new();
    if bench.rank == 0 {
        // Requests that wait for their answers are what keeps receives posted.
        for buffer in (0..point.posted).filter_map(|_| idle.take()) {
            bench.port.request(1.into(), Request::new(()).answer_into(buffer))?;
        }
        for round in 0..rounds {
            (1..=point.peers)
                .try_for_each(|peer| bench.deliver(peer.into(), Delivery::new(()), &mut ignore))?;
            let start = point.wait();
            let mut left = point.messages();
            let mut last = None;
            while left > 0 {
                if let Event::Delivery { payload, .. } = bench.port.wait()? {
                    bench.check(&payload, point.bytes, false)?;
                    bench.job.plant.into_iter().for_each(spin);
                    left -= 1;
                    last = (left == 0 && round == 0).then_some(payload);
                }
            }
            time += start.elapsed();
            last.iter().try_for_each(|payload| bench.check(payload, point.bytes, true))?;
        }
    } else if bench.rank <= point.peers {
        let mut round = 0;
        while round < rounds || bench.rank == 1 && (kept.len() as u64) < point.posted {
            match bench.port.wait()? {
                Event::Delivery { .. } => round += 1,
                other => {
                    kept.extend(matches!(other, Event::Request { .. }).then_some(other));
                    continue;
                }
            }
            let mut keep = |_: &mut Bench<'_>, event| {
                kept.extend(matches!(event, Event::Request { .. }).then_some(event));
                Ok(())
            };
            (0..point.burst).try_for_each(|_| {
                bench.deliver(0.into(), Delivery::new(bench.payload(point.bytes)), &mut keep)
            })?;
        }
        kept.clear();
    }
    bench.finish(&mut |_, event| ensure(!matches!(event, Event::Delivery { .. })))?;
    Ok((time, rounds * point.messages()))
}

/// With `posting`, the time is that of posting the receives alone.
fn raw(
    bench: &mut Bench<'_>,
    point: Point,
    exact: bool,
    posting: bool,
    rounds: u64,
) -> Outcome<(Duration, u64)> {
    let rank = bench.rank;
    let mut time = Duration::ZERO;
    let Point { bytes, peers, posted, .. } = point;
    let mut raw = bench.direct();
    let spare = Direct::slot(1, 1 << 16, 1 << 17);
    let post = |raw: &mut Direct<'_>| {
        let source = |i| exact.then_some(1 + (i % u64::from(peers)) as u32);
        (0..point.messages()).try_for_each(|i| {
            raw.receive(source(i), DATA, Direct::slot(bytes, i, MOST_POSTED as usize))
        })
    };
    if rank == 0 {
        (0..posted).try_for_each(|_| raw.receive(exact.then_some(1), IDLE, spare.clone()))?;
        for _ in 0..rounds {
            let before = Instant::now();
            (!point.is_backlog).then(|| post(&mut raw)).transpose()?;
            let post_time = before.elapsed();
            (1..=peers).try_for_each(|peer| raw.send(peer, GO, 0..1))?;
            let start = point.wait();
            point
                .is_backlog
                .then(|| raw.until(|_| true).and_then(|_| post(&mut raw)))
                .transpose()?;
            raw.until(|pending| pending.receives as u64 == posted)?;
            time += if posting { post_time } else { start.elapsed() };
        }
        raw.send(1, GO, 0..1)?;
    } else if rank <= peers {
        for round in 0..rounds + u64::from(rank == 1) {
            raw.receive(Some(0), GO, spare.clone())?;
            raw.drain()?;
            let (count, tag, len) =
                if round < rounds { (point.burst, DATA, bytes) } else { (posted, IDLE, 1) };
            (0..count).try_for_each(|_| raw.send(0, tag, 0..len))?;
        }
    }
    bench.leave_raw()?;
    if rank == 0 {
        bench.direct().check(bytes)?;
    }
    Ok((time, rounds * point.messages()))
}
