//! What rank 0 pays for a message that it did not expect, in three parts: the library's exact receive, what a wildcard adds
//! to that, and what our protocol adds.
//!
//! Peers send bursts. Rank 0's time runs from a burst's first possible arrival to its last. Three things make matching dearer:
//!
//! - `posted`: so many other receives stand idle, and each message that arrives is compared with them.
//! - `queued`: so many other messages wait unreceived, and each receive that is posted is compared with them.
//! - `backlog`: the burst, of so many, has arrived before rank 0 looks.

use std::time::{Duration, Instant};

use fabric_backends::raw::IDLE_TAG;
use fabric_backends::{
    Backend, Blocking, Channel, Config, Delivery, Event, Pool, Request, Transport,
};

use crate::bench::{BLOCK_BYTES, Bench, Outcome, ensure, ignore, resident_kib, spin};
use crate::measure::{Run, Unit};
use crate::raw::{DATA, Direct};

const GO: u32 = 3;
/// The most receives that a raw burst posts.
const MOST_IN_BURST: u64 = 600;
const MOST_IDLE: usize = 4096;
/// Where the messages wait that rank 0 does not take.
const ASIDE: Channel = Channel::named("aside");

/// The most receives that a port keeps posted.
pub(super) fn most_posted(backend: Backend, config: &Config) -> usize {
    fabric_backends::raw::most_requests(backend, config).unwrap_or(MOST_IDLE)
}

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
    // A request whose answer is above this has its receive posted.
    let idle = Pool::new(bench.port.info().eager_bytes + 1, point.posted.max(1) as usize)?;
    let raw = |bench: &mut Bench<'_>, receive, rounds| {
        let times = raw(bench, point, receive, rounds)?;
        Ok((
            times.receiving + if point.queued > 0 { times.posting } else { Duration::ZERO },
            rounds * point.messages(),
        ))
    };
    let variants: [(&str, Run<'_>); 3] = [
        ("strategy", &|bench, rounds| ours(bench, point, &idle, rounds)),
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
    if let [ours, exact, wildcard] = seconds[..] {
        for (metric, base, whole) in
            [("wildcard_adds", exact, wildcard), ("protocol_adds", wildcard, ours)]
        {
            let mut record = bench.record(point.bytes, case, metric, "us", 1e6 * (whole - base));
            record.added_to = Some(1e6 * base);
            bench.emit(&record);
        }
    }
    Ok(())
}

pub(super) fn one_peer(bench: &mut Bench<'_>, bytes: usize) -> Outcome {
    measure(bench, "peers=1", Point::plain(bytes))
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
    let room = bench.raw.as_ref().map_or(usize::MAX, |raw| raw.room().saturating_sub(128));
    let most = bench.config.max_requests.min(room) as u64;
    let is_small = bytes <= 1024;
    let mut counts = if is_small { vec![16, 256.min(most), most] } else { vec![16] };
    counts.dedup();
    points.extend(
        counts.iter().map(|&posted| (format!("posted={posted}"), Point { posted, ..plain })),
    );
    let can_queue = bench.raw.as_ref().is_none_or(|raw| raw.passes_unmatched());
    for &queued in counts.iter().filter(|_| is_small && can_queue) {
        points.push((format!("queued={queued}"), Point { queued, ..plain }));
    }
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

/// Leaves rank 0 with its idle receives and its queued messages. Returns the requests that rank 1 has to keep meanwhile.
fn crowd(bench: &mut Bench<'_>, point: Point, idle: &Pool) -> Outcome<Vec<Event>> {
    let mut kept = Vec::new();
    if bench.rank == 0 {
        for buffer in (0..point.posted).filter_map(|_| idle.take_full()) {
            bench.port.request(1.into(), Request::new(()).answer_into(buffer))?;
        }
        bench.port.wait()?;
    } else if bench.rank == 1 {
        while (kept.len() as u64) < point.posted {
            kept.push(bench.port.wait()?);
        }
        let mut aside = bench.port.on(ASIDE)?;
        (0..point.queued)
            .try_for_each(|_| aside.deliver_with(0, Delivery::new(()), fabric_backends::ignore))?;
        drop(aside);
        bench.deliver(0.into(), Delivery::new(()), &mut ignore)?;
    }
    Ok(kept)
}

fn ours(bench: &mut Bench<'_>, point: Point, idle: &Pool, rounds: u64) -> Outcome<(Duration, u64)> {
    let kept = crowd(bench, point, idle)?;
    let mut time = Duration::ZERO;
    if bench.rank == 0 {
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
        // Only now may rank 1 let go of the idle receives.
        bench.deliver(1.into(), Delivery::new(()), &mut ignore)?;
        (0..point.queued).try_for_each(|_| bench.port.on(ASIDE)?.wait().map(drop))?;
    } else if bench.rank <= point.peers {
        for round in 0..rounds + u64::from(bench.rank == 1) {
            while !matches!(bench.port.wait()?, Event::Delivery { .. }) {}
            for _ in 0..if round < rounds { point.burst } else { 0 } {
                bench.deliver(0.into(), Delivery::new(bench.payload(point.bytes)), &mut ignore)?;
            }
        }
    }
    drop(kept);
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
