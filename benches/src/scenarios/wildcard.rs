//! What rank 0 pays for a message that it did not expect: by the library's exact receive, by its wildcard receive, and as a
//! delivery of this transport.
//!
//! Peers send bursts. Rank 0's time runs from a burst's first possible arrival to its last. Three things make matching dearer:
//!
//! - `posted`: so many other receives stand idle, and each message that arrives is compared with them.
//! - `queued`: so many other messages wait unreceived, and each receive that is posted is compared with them.
//! - `backlog`: the burst, of so many, has arrived before rank 0 looks.
//!
//! On this transport the idle receives and the queued messages are ordered ones, as they are in a program that is ported from MPI.

use std::time::{Duration, Instant};

use fabric_backends::raw::IDLE_TAG;
use fabric_backends::{Blocking, Delivery, Event, Ordered, Pending};

use itertools::Itertools;

use crate::bench::{BLOCK_BYTES, Bench, Outcome, ensure, ignore, resident_kib, spin};
use crate::measure::{Run, Unit};
use crate::raw::{DATA, Direct};

const GO: u32 = 3;
/// The most receives that a raw burst posts.
const MOST_IN_BURST: u64 = 600;
/// The lengths of the queues, where the library has room for them.
const LENGTHS: [u64; 4] = [16, 256, 4096, 16_384];
/// The room that a library needs beside its idle receives.
const SPARE_RECEIVES: usize = 128;

#[derive(Clone, Copy)]
struct Point {
    bytes: usize,
    peers: u32,
    /// Messages from each peer.
    burst: u64,
    posted: u64,
    queued: u64,
    is_backlog: bool,
}

impl Point {
    fn plain(bytes: usize) -> Self {
        Self {
            bytes,
            peers: 1,
            burst: if bytes > 1024 { 8 } else { 64 },
            posted: 0,
            queued: 0,
            is_backlog: false,
        }
    }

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

#[derive(Clone, Copy, PartialEq, Eq)]
enum Receive {
    Exact,
    Wildcard,
}

/// What a raw run has taken.
#[derive(Default)]
struct Times {
    posting: Duration,
    receiving: Duration,
}

fn measure(bench: &mut Bench<'_>, case: &str, point: Point) -> Outcome {
    let raw = |bench: &mut Bench<'_>, receive, rounds| {
        let times = raw(bench, point, receive, rounds)?;
        Ok((
            times.receiving + if point.queued > 0 { times.posting } else { Duration::ZERO },
            rounds * point.messages(),
        ))
    };
    let variants: [(&str, Run<'_>); 3] = [
        ("strategy", &|bench, rounds| ours(bench, point, rounds)),
        ("raw_exact", &|bench, rounds| raw(bench, Receive::Exact, rounds)),
        ("raw_wildcard", &|bench, rounds| raw(bench, Receive::Wildcard, rounds)),
    ];
    let would_hang =
        point.is_backlog && bench.raw.as_ref().is_some_and(|raw| !raw.matches_backlog());
    let seconds = bench.measure(
        point.bytes,
        case,
        Unit::Microseconds,
        &variants[..if would_hang { 2 } else { 3 }],
    )?;
    if let [_, exact, wildcard] = seconds[..] {
        let added_us = 1e6 * (wildcard - exact).max(0.0);
        let mut record = bench.record(point.bytes, case, "wildcard_adds", "us", added_us);
        record.added_to = Some(1e6 * exact);
        bench.emit(&record);
    }
    Ok(())
}

pub(super) fn one_peer(bench: &mut Bench<'_>, bytes: usize) -> Outcome {
    measure(bench, "peers=1", Point::plain(bytes))
}

/// The most receives, or messages, that may wait in the library.
fn most_waiting(bench: &Bench<'_>) -> u64 {
    bench.raw.as_ref().map_or(u64::MAX, |raw| raw.room().saturating_sub(SPARE_RECEIVES) as u64)
}

/// The points with idle receives or queued messages, with their names.
fn crowded_points(bench: &Bench<'_>, bytes: usize) -> Vec<(String, Point)> {
    let plain = Point::plain(bytes);
    let is_small = bytes <= 1024;
    let lengths = if is_small { &LENGTHS[..] } else { &LENGTHS[..1] };
    let lengths = lengths.iter().map(|&length| length.min(most_waiting(bench))).dedup();
    let can_queue = is_small && bench.raw.as_ref().is_none_or(|raw| raw.passes_unmatched());
    let posted =
        lengths.clone().map(|posted| (format!("posted={posted}"), Point { posted, ..plain }));
    let queued = lengths.map(|queued| (format!("queued={queued}"), Point { queued, ..plain }));
    posted.chain(queued.filter(|_| can_queue)).collect()
}

/// Only the idle receives, which are the first plot of a comparison.
pub(super) fn idle_receives(bench: &mut Bench<'_>) -> Outcome {
    bench.open_raw(false)?;
    bench.template.scenario = "wildcard".into();
    let bytes = bench.sizes(&[8])[0];
    let mut points = crowded_points(bench, bytes).into_iter().filter(|(_, point)| point.posted > 0);
    points.try_for_each(|(case, point)| measure(bench, &case, point))
}

/// The points of one size, with their names.
fn points(bench: &Bench<'_>, bytes: usize) -> Vec<(String, Point)> {
    let plain = Point::plain(bytes);
    let mut points = Vec::new();
    for peers in super::peer_counts(bench.ranks.min(MOST_IN_BURST as u32)) {
        let burst = plain.burst.min(MOST_IN_BURST / u64::from(peers));
        points.push((format!("peers={peers}"), Point { peers, burst, ..plain }));
    }
    if !bench.job.driven.is_empty() {
        return points.split_off(points.len() - 1);
    }
    let is_small = bytes <= 1024;
    points.extend(crowded_points(bench, bytes));
    let most = most_waiting(bench);
    for burst in if is_small { [64, 512.min(most)] } else { [2, 8] } {
        points.push((format!("backlog={burst}"), Point { burst, is_backlog: true, ..plain }));
    }
    points
}

pub(super) fn run(bench: &mut Bench<'_>) -> Outcome {
    bench.open_raw(false)?;
    let before = resident_kib();
    for bytes in bench.sizes(&[8, BLOCK_BYTES]) {
        if bench.job.plain {
            one_peer(bench, bytes)?;
            continue;
        }
        for (case, point) in points(bench, bytes) {
            measure(bench, &case, point)?;
        }
        let plain = Point::plain(bytes);
        let posting = |bench: &mut Bench<'_>, receive, rounds| {
            Ok((raw(bench, plain, receive, rounds)?.posting, rounds * plain.messages()))
        };
        let variants: [(&str, Run<'_>); 2] = [
            ("raw_post_exact", &|bench, rounds| posting(bench, Receive::Exact, rounds)),
            ("raw_post_wildcard", &|bench, rounds| posting(bench, Receive::Wildcard, rounds)),
        ];
        bench.measure(bytes, "", Unit::Microseconds, &variants)?;
        bench.note(bytes, "", "memory", "KiB", resident_kib() - before);
    }
    Ok(())
}

/// Leaves rank 0 with its queued messages, and with the idle receives that this returns.
fn crowd(bench: &mut Bench<'_>, point: Point) -> Outcome<Vec<Pending<Vec<u8>>>> {
    let port = &mut *bench.port;
    if bench.rank == 0 {
        port.receive::<u8>(1, GO, &mut [])?;
        return (0..point.posted).map(|_| port.start_receive(1, IDLE_TAG, Vec::new())).collect();
    } else if bench.rank == 1 {
        (0..point.queued).try_for_each(|_| port.start_send(0, IDLE_TAG, vec![0u8]).map(drop))?;
        port.send::<u8>(0, GO, &[])?;
    }
    Ok(Vec::new())
}

/// Ends what [`crowd`] has started.
fn clear(bench: &mut Bench<'_>, point: Point, idle: Vec<Pending<Vec<u8>>>) -> Outcome {
    let port = &mut *bench.port;
    if bench.rank == 0 {
        port.send::<u8>(1, GO, &[])?;
        (0..point.queued).try_for_each(|_| port.receive(1, IDLE_TAG, &mut [0u8]).map(drop))?;
        port.wait_all(idle)?;
    } else if bench.rank == 1 {
        port.receive::<u8>(0, GO, &mut [])?;
        (0..point.posted).try_for_each(|_| port.send(0, IDLE_TAG, &[0u8]))?;
    }
    Ok(())
}

fn ours(bench: &mut Bench<'_>, point: Point, rounds: u64) -> Outcome<(Duration, u64)> {
    let idle = crowd(bench, point)?;
    // Filling the queues takes so long that a peer falls asleep, and that few rounds are asked for.
    let (unmeasured, rounds) =
        if point.posted + point.queued > 0 { (1, rounds.max(32)) } else { (0, rounds) };
    let mut time = Duration::ZERO;
    if bench.rank == 0 {
        for round in 0..unmeasured + rounds {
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
            if round >= unmeasured {
                time += start.elapsed();
            }
            last.iter().try_for_each(|payload| bench.check(payload, point.bytes, true))?;
        }
    } else if bench.rank <= point.peers {
        for _ in 0..unmeasured + rounds {
            while !matches!(bench.port.wait()?, Event::Delivery { .. }) {}
            for _ in 0..point.burst {
                bench.deliver(0.into(), Delivery::new(bench.payload(point.bytes)), &mut ignore)?;
            }
        }
    }
    clear(bench, point, idle)?;
    bench.finish(&mut |_, event| ensure(!matches!(event, Event::Delivery { .. })))?;
    Ok((time, rounds * point.messages()))
}

fn spare() -> std::ops::Range<usize> {
    Direct::slot(1, 1 << 16, 1 << 17)
}

fn raw_receiver(
    raw: &mut Direct<'_>,
    point: Point,
    receive: Receive,
    rounds: u64,
) -> Outcome<Times> {
    let source = |peer: u32| (receive == Receive::Exact).then_some(peer);
    let post = |raw: &mut Direct<'_>| {
        (0..point.messages()).try_for_each(|i| {
            let peer = 1 + (i % u64::from(point.peers)) as u32;
            raw.receive(source(peer), DATA, Direct::slot(point.bytes, i, MOST_IN_BURST as usize))
        })
    };
    // This follows the messages that are to be queued.
    raw.receive(Some(1), GO, spare())?;
    raw.drain()?;
    (0..point.posted).try_for_each(|_| raw.receive(source(1), IDLE_TAG, spare()))?;
    let mut times = Times::default();
    for _ in 0..rounds {
        let before = Instant::now();
        if !point.is_backlog {
            post(raw)?;
        }
        times.posting += before.elapsed();
        (1..=point.peers).try_for_each(|peer| raw.send(peer, GO, 0..1))?;
        let start = point.wait();
        if point.is_backlog {
            raw.until(|_| true)?;
            post(raw)?;
        }
        raw.until(|pending| pending.receives as u64 == point.posted)?;
        times.receiving += start.elapsed();
    }
    raw.send(1, GO, 0..1)?;
    (0..point.queued).try_for_each(|_| raw.receive(Some(1), IDLE_TAG, spare()))?;
    Ok(times)
}

fn raw_sender(raw: &mut Direct<'_>, point: Point, is_first: bool, rounds: u64) -> Outcome {
    let await_word =
        |raw: &mut Direct<'_>| raw.receive(Some(0), GO, spare()).and_then(|()| raw.drain());
    if is_first {
        (0..point.queued).try_for_each(|_| raw.send(0, IDLE_TAG, 0..1))?;
        raw.send(0, GO, 0..1)?;
    }
    for _ in 0..rounds {
        await_word(raw)?;
        (0..point.burst).try_for_each(|_| raw.send(0, DATA, 0..point.bytes))?;
    }
    if is_first {
        await_word(raw)?;
        (0..point.posted).try_for_each(|_| raw.send(0, IDLE_TAG, 0..1))?;
    }
    Ok(())
}

fn raw(bench: &mut Bench<'_>, point: Point, receive: Receive, rounds: u64) -> Outcome<Times> {
    let rank = bench.rank;
    let mut times = Times::default();
    if rank == 0 {
        times = raw_receiver(&mut bench.direct(), point, receive, rounds)?;
    } else if rank <= point.peers {
        raw_sender(&mut bench.direct(), point, rank == 1, rounds)?;
    }
    bench.leave_raw()?;
    if rank == 0 {
        bench.direct().check(point.bytes)?;
    }
    Ok(times)
}
