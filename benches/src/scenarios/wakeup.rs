//! A worker tells the transport's thread that work is done. Port 1 of rank 0 is the worker, and port 0
//! the transport's thread.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{LazyLock, OnceLock};
use std::time::{Duration, Instant};

use fabric_backends::{Blocking, Delivery, Event, Transport, Waker, ignore};

use crate::bench::{Bench, Outcome, hash};
use crate::measure::Unit;

/// Long enough for an idle port to fall asleep.
const WORK: Duration = Duration::from_micros(300);

static WAKER: OnceLock<Waker> = OnceLock::new();
static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);
/// When the work was done, in nanoseconds from the epoch, or 0 once that has been seen.
static DONE_AT: AtomicU64 = AtomicU64::new(0);

#[derive(Clone, Copy, PartialEq)]
enum Way {
    Waker,
    SendToSelf,
    Polling,
}

fn signals(bench: &mut Bench<'_>, way: Way, rounds: u64) -> Outcome<(Duration, u64)> {
    let me = bench.port.info().address;
    let start = Instant::now();
    for _ in 0..if me.rank == 0 { rounds } else { 0 } {
        if me.port == 1 {
            std::thread::sleep(WORK);
            DONE_AT.store(EPOCH.elapsed().as_nanos() as u64 | 1, Ordering::Release);
            match way {
                Way::Waker => WAKER.wait().wake(),
                Way::SendToSelf => bench.port.deliver_with(0, Delivery::new(()), ignore)?,
                Way::Polling => {}
            }
            while DONE_AT.load(Ordering::Acquire) != 0 {
                bench.port.poll(Some(Duration::ZERO))?;
                std::thread::yield_now();
            }
            continue;
        }
        loop {
            let event = bench.port.poll((way == Way::Polling).then_some(Duration::ZERO))?;
            let done_at = DONE_AT.load(Ordering::Acquire);
            if done_at != 0
                && (way != Way::SendToSelf || matches!(event, Some(Event::Delivery { .. })))
            {
                bench.sample(EPOCH.elapsed().saturating_sub(Duration::from_nanos(done_at)));
                break DONE_AT.store(0, Ordering::Release);
            }
        }
    }
    bench.barrier().map(|()| (start.elapsed(), rounds))
}

/// Runs `body` while `threads` threads compute. Returns its result, and the steps that they made.
pub(super) fn while_busy<T>(threads: u32, body: impl FnOnce() -> T) -> (T, u64) {
    let stop = AtomicBool::new(false);
    let steps = AtomicU64::new(0);
    let work = || {
        let mut own = 0;
        while !stop.load(Ordering::Relaxed) {
            std::hint::black_box((0..1000).fold(std::hint::black_box(own), hash));
            own += 1;
        }
        steps.fetch_add(own, Ordering::Relaxed);
    };
    let result = std::thread::scope(|scope| {
        (0..threads).for_each(|_| _ = scope.spawn(work));
        let result = body();
        stop.store(true, Ordering::Relaxed);
        result
    });
    (result, steps.into_inner())
}

/// The workers' steps, while the transport's thread is absent, waits in `poll`, or spins on it.
fn beside_workers(
    bench: &mut Bench<'_>,
    timeout: Option<Duration>,
    workers: u32,
    rounds: u64,
) -> Outcome<(Duration, u64)> {
    let start = Instant::now();
    let length = Duration::from_millis(5 * rounds);
    let (polled, steps) = while_busy(if bench.is_first() { workers } else { 0 }, || {
        while let Some(left) = length.checked_sub(start.elapsed()) {
            match timeout.filter(|_| bench.is_first()) {
                Some(timeout) => bench.port.poll(Some(timeout.min(left))).map(drop)?,
                None => std::thread::sleep(left),
            }
        }
        Ok(())
    });
    let time = start.elapsed();
    polled.and_then(|()| bench.barrier()).map(|()| (time, steps))
}

pub(super) fn run(bench: &mut Bench<'_>) -> Outcome {
    if bench.is_first() {
        WAKER.get_or_init(|| bench.port.waker());
    }
    let [a, b, c] = [Way::Waker, Way::SendToSelf, Way::Polling]
        .map(|way| move |bench: &mut Bench<'_>, rounds| signals(bench, way, rounds));
    bench.measure(
        0,
        "",
        Unit::Microseconds,
        &[("waker", &a), ("send_to_self", &b), ("polling", &c)],
    )?;

    let cores = std::thread::available_parallelism().map_or(1, |cores| cores.get() as u32);
    let workers = if bench.job.threads > 1 { bench.job.threads } else { cores };
    let [a, b, c] = [None, Some(Duration::MAX), Some(Duration::ZERO)].map(|timeout| {
        move |bench: &mut Bench<'_>, rounds| beside_workers(bench, timeout, workers, rounds)
    });
    let variants = [
        ("work_alone", &a as _),
        ("work_beside_sleeping", &b as _),
        ("work_beside_spinning", &c as _),
    ];
    bench.measure(0, &format!("workers={workers}"), Unit::MillionsASecond, &variants).map(drop)
}
