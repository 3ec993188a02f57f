//! Steps in which each rank writes to a few others, who do not know that it will.

use std::time::{Duration, Instant};

use fabric_backends::{AnyPort, Blocking, Delivery, Event, Transport, Window};

use crate::bench::{Bench, Outcome, ensure, hash};
use crate::measure::{Run, Unit};

const NEIGHBOURS: u32 = 4;

/// The ranks that `rank` writes to in `step`: a run of them, from where a hash says.
fn targets(rank: u32, ranks: u32, step: u64) -> impl Iterator<Item = u32> {
    let first = (hash(rank.into(), step) % u64::from(ranks)) as u32;
    (0..NEIGHBOURS.min(ranks)).map(move |i| (first + i) % ranks)
}

fn sources(rank: u32, ranks: u32, step: u64) -> impl Iterator<Item = u32> {
    (0..ranks).filter(move |&source| targets(source, ranks, step).any(|target| target == rank))
}

pub(super) fn run(bench: &mut Bench<'_>) -> Outcome {
    let bytes = bench.sizes(&[1024])[0];
    let phases = |bench: &mut Bench<'_>, steps| phases(bench, bytes, steps);
    let window = Window::new(bench.port, bytes * bench.ranks as usize)?;
    let notified = |bench: &mut Bench<'_>, steps| notified(bench, &window, bytes, steps);
    let variants: Vec<(&str, Run<'_>)> = vec![("phase", &phases), ("notified_put", &notified)];
    #[cfg(feature = "mpi")]
    let windows = [false, true]
        .map(|kept| move |bench: &mut Bench<'_>, steps| windows(bench, bytes, kept, steps));
    #[cfg(feature = "mpi")]
    let variants = if bench.runs_mpi() && !bench.job.progress_thread {
        [variants, vec![("put_new_window", &windows[0]), ("put_kept_window", &windows[1])]].concat()
    } else {
        variants
    };
    bench.measure(bytes, "", Unit::Microseconds, &variants).map(drop)
}

fn phases(bench: &mut Bench<'_>, bytes: usize, steps: u64) -> Outcome<(Duration, u64)> {
    let rank = bench.rank;
    let ranks = bench.ranks;
    let mut time = Duration::ZERO;
    for step in 0..steps {
        let start = Instant::now();
        let mut arrived = 0;
        let mut take = |bench: &mut Bench<'_>, event| {
            let Event::Delivery { tag, payload, .. } = event else { return Ok(()) };
            arrived += 1;
            ensure(tag == step).and(bench.check(&payload, bytes, true))
        };
        targets(rank, ranks, step).try_for_each(|to| {
            bench.deliver(to.into(), Delivery::new(bench.payload(bytes)).tag(step), &mut take)
        })?;
        bench.finish(&mut take)?;
        let took = start.elapsed();
        bench.sample(took);
        time += took;
        ensure(arrived == sources(rank, ranks, step).count())?;
    }
    Ok((time, steps))
}

/// Each rank has a slot in every part of the window, since none knows who will write. A slot is read within its phase,
/// and so before it is written again.
fn notified(
    bench: &mut Bench<'_>,
    window: &Window<u8>,
    bytes: usize,
    steps: u64,
) -> Outcome<(Duration, u64)> {
    let me = bench.rank as usize;
    let data = bench.data.slice(0..bytes);
    let mut slot = vec![0; bytes];
    let mut time = Duration::ZERO;
    for step in 0..steps {
        let start = Instant::now();
        let mut arrived = 0;
        let mut take = |port: &mut AnyPort, event| {
            let Event::Delivery { from, tag, .. } = event else { return Ok(()) };
            arrived += 1;
            window.get(port, me, bytes * from.rank as usize, &mut slot)?;
            ensure(tag == step && slot == *data)
        };
        for to in targets(bench.rank, bench.ranks, step) {
            window.start_put_shared(bench.port, to as usize, bytes * me, &data)?;
        }
        for to in targets(bench.rank, bench.ranks, step) {
            window.notify(bench.port, to as usize, Delivery::new(()).tag(step), &mut take)?;
        }
        bench.port.finish_with(&mut take)?;
        bench.port.begin()?;
        let took = start.elapsed();
        bench.sample(took);
        time += took;
        ensure(arrived == sources(bench.rank, bench.ranks, step).count())?;
    }
    Ok((time, steps))
}

/// The same with MPI's own windows and fences.
#[cfg(feature = "mpi")]
#[allow(unsafe_code)]
fn windows(
    bench: &mut Bench<'_>,
    bytes: usize,
    kept: bool,
    steps: u64,
) -> Outcome<(Duration, u64)> {
    use fabric_backends::Error;
    let rank = bench.rank;
    let ranks = bench.ranks;
    let words = bytes.div_ceil(8);
    let open = || {
        // SAFETY: this is the port's thread, and every window is dropped before this returns.
        unsafe { fabric_backends::raw::Window::new(words * ranks as usize) }.map_err(Error::Fabric)
    };
    let mut window = kept.then(open).transpose()?;
    let mut data = vec![0; words];
    let mut time = Duration::ZERO;
    for step in 0..steps {
        let start = Instant::now();
        let mut own = window.take().map_or_else(open, Ok)?;
        data.fill(step + 1);
        let slots = own
            .step(&data, words * rank as usize, targets(rank, ranks, step))
            .map_err(Error::Fabric)?;
        let written = slots.chunks(words).filter(|&slot| slot == data).count();
        window = kept.then_some(own);
        let took = start.elapsed();
        bench.sample(took);
        time += took;
        ensure(written == sources(rank, ranks, step).count())?;
    }
    Ok((time, steps))
}
