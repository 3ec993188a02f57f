//! Rank 0 accesses the memory of rank 1, which waits in a barrier or, in one case, computes.

use std::time::{Duration, Instant};

use fabric_backends::raw::{Access, Operands};
use fabric_backends::{Collectives, Lease, Pending, Pool, Published, Window};

use crate::bench::{Bench, LARGEST, Outcome, check, ensure, spin};
use crate::measure::{Run, Unit};
use crate::raw::{DATA, Direct};

const TARGET: usize = 1;
const BLOCK_BYTES: usize = 92_000;
/// How long the target computes, and for how much of that time it is read.
const COMPUTING: Duration = Duration::from_millis(10);
const READING: Duration = Duration::from_millis(4);

/// The accesses of this size that are under way together, as many as 4 MiB hold.
fn depth(bytes: usize) -> u64 {
    (LARGEST / bytes).min(32) as u64
}

/// Times `work` on rank 0, while the others wait.
fn timed(bench: &mut Bench<'_>, work: impl FnOnce(&mut Bench<'_>) -> Outcome) -> Outcome<Duration> {
    let start = Instant::now();
    if bench.rank == 0 {
        work(bench)?;
    }
    let time = start.elapsed();
    bench.barrier().map(|()| time)
}

/// `rounds` times, `depth` raw accesses and a flush.
fn raw(
    bench: &mut Bench<'_>,
    access: Access,
    bytes: usize,
    depth: u64,
    rounds: u64,
) -> Outcome<(Duration, u64)> {
    let rank = bench.rank;
    let mut raw = bench.direct();
    let slot = Direct::slot(bytes, 0, 1);
    if access == Access::FetchAdd {
        raw.bytes(slot.clone()).fill(0);
    }
    let start = Instant::now();
    for _ in 0..if rank == 0 { rounds } else { 0 } {
        for number in 0..depth {
            let span = if access == Access::Put {
                0..bytes
            } else {
                Direct::slot(bytes, number, depth as usize)
            };
            raw.access(access, span)?;
        }
        raw.flush()?;
    }
    let time = start.elapsed();
    match rank {
        0 if access == Access::Get => raw.check(bytes).and_then(|()| raw.send(1, DATA, 0..1))?,
        0 => raw.send(1, DATA, 0..1)?,
        1 => raw.receive(Some(0), DATA, Direct::slot(1, 0, 1))?,
        _ => {}
    }
    bench.leave_raw().map(|()| (time, rounds * depth))
}

fn latencies(bench: &mut Bench<'_>, window: &Window<u64>, bytes: usize) -> Outcome {
    let data = bench.data.slice(0..bytes);
    let words: &[u64] = bytemuck::cast_slice(&data);
    let put = |bench: &mut Bench<'_>, rounds| {
        let time = timed(bench, |bench| {
            (0..rounds).try_for_each(|_| window.put(bench.port, TARGET, 0, words))
        });
        Ok((time?, rounds))
    };
    let get = |bench: &mut Bench<'_>, rounds| {
        let mut got = vec![0; words.len()];
        let time = timed(bench, |bench| {
            (0..rounds).try_for_each(|_| window.get(bench.port, TARGET, 0, &mut got))
        })?;
        ensure(bench.rank != 0 || got == words).map(|()| (time, rounds))
    };
    let fetch_add = |bench: &mut Bench<'_>, rounds| {
        let counter = LARGEST / size_of::<u64>();
        let time = timed(bench, |bench| {
            let first = window.fetch_add(bench.port, TARGET, counter, 1)?;
            (1..rounds).try_for_each(|round| {
                ensure(window.fetch_add(bench.port, TARGET, counter, 1)? == first + round)
            })
        });
        Ok((time?, rounds))
    };
    let variants: [(&str, Run<'_>); 6] = [
        ("put_latency", &put),
        ("raw_put_latency", &|bench, rounds| raw(bench, Access::Put, bytes, 1, rounds)),
        ("get_latency", &get),
        ("raw_get_latency", &|bench, rounds| raw(bench, Access::Get, bytes, 1, rounds)),
        ("fetch_add_latency", &fetch_add),
        ("raw_fetch_add_latency", &|bench, rounds| {
            raw(bench, Access::FetchAdd, size_of::<Operands>(), 1, rounds)
        }),
    ];
    let is_word = bytes == size_of::<u64>();
    bench.measure(bytes, "", Unit::Microseconds, &variants[..if is_word { 6 } else { 4 }]).map(drop)
}

fn bandwidths(bench: &mut Bench<'_>, window: &Window<u64>, bytes: usize) -> Outcome {
    let depth = depth(bytes);
    let data = bench.data.slice(0..bytes);
    let pool = Pool::new(LARGEST, 1)?;
    let put = |bench: &mut Bench<'_>, rounds| {
        let time = timed(bench, |bench| {
            for _ in 0..rounds {
                (0..depth)
                    .try_for_each(|_| window.start_put_shared(bench.port, TARGET, 0, &data))?;
                window.flush(bench.port)?;
            }
            Ok(())
        });
        Ok((time?, rounds * depth))
    };
    let get = |bench: &mut Bench<'_>, rounds| {
        let mut room = pool.take_full().expect("the last run has given it back");
        let mut buffers: Vec<_> = (0..depth).map(|_| room.split_to(bytes)).collect();
        let mut gets: Vec<Pending<_>> = Vec::with_capacity(buffers.len());
        buffers[0][bytes - 1] = 0;
        let time = timed(bench, |bench| {
            for _ in 0..rounds {
                for buffer in buffers.drain(..) {
                    gets.push(window.start_get(bench.port, TARGET, 0, buffer)?);
                }
                for get in gets.drain(..) {
                    buffers.push(get.wait(bench.port)?);
                }
            }
            Ok(())
        })?;
        ensure(bench.rank != 0 || *buffers[0] == *data).map(|()| (time, rounds * depth))
    };
    let variants: [(&str, Run<'_>); 4] = [
        ("put_bandwidth", &put),
        ("raw_put_bandwidth", &|bench, rounds| raw(bench, Access::Put, bytes, depth, rounds)),
        ("get_bandwidth", &get),
        ("raw_get_bandwidth", &|bench, rounds| raw(bench, Access::Get, bytes, depth, rounds)),
    ];
    bench.measure(bytes, "", Unit::Gigabytes(bytes), &variants).map(drop)
}

/// Times single gets of a block, while the target computes or waits.
fn block_gets(
    bench: &mut Bench<'_>,
    is_target_busy: bool,
    start_get: impl Fn(
        &mut Bench<'_>,
        fabric_backends::Buffer,
    ) -> Outcome<Pending<fabric_backends::Buffer>>,
) -> Outcome<(Duration, u64)> {
    let mut buffer = Pool::new(BLOCK_BYTES, 1)?.take_full().expect("a new pool has a buffer");
    bench.port.barrier()?;
    let start = Instant::now();
    let mut gets = 0;
    if bench.rank == 1 && is_target_busy {
        spin(COMPUTING);
    }
    while bench.rank == 0 && start.elapsed() < READING {
        let asked = Instant::now();
        buffer = start_get(bench, buffer)?.wait(bench.port)?;
        bench.sample(asked.elapsed());
        check(&buffer, &bench.data[..BLOCK_BYTES], gets == 0)?;
        gets += 1;
    }
    let time = start.elapsed();
    bench.barrier().map(|()| (time, gets))
}

fn blocks(bench: &mut Bench<'_>, window: &Window<u64>) -> Outcome {
    if bench.rank == 0 {
        window.put(bench.port, TARGET, 0, bytemuck::cast_slice(&bench.data[..BLOCK_BYTES]))?;
    }
    let published = Published::new(bench.port, bench.data.slice(0..BLOCK_BYTES))?;
    let handles = bench.port.all_gather(&[published.handle()])?;
    let lease = Lease::new(bench.port, handles[TARGET])?;
    for (case, is_busy) in [("target=polling", false), ("target=busy", true)] {
        let variants: [(&str, Run<'_>); 2] = [
            ("window_get", &|bench, _| {
                block_gets(bench, is_busy, |bench, buffer| {
                    window.start_get(bench.port, TARGET, 0, buffer)
                })
            }),
            ("published_get", &|bench, _| {
                block_gets(bench, is_busy, |bench, buffer| lease.start_get(bench.port, 0, buffer))
            }),
        ];
        bench.measure(BLOCK_BYTES, case, Unit::Microseconds, &variants)?;
    }
    Ok(())
}

pub(super) fn run(bench: &mut Bench<'_>) -> Outcome {
    bench.open_raw_window()?;
    let window = Window::<u64>::new(bench.port, LARGEST / size_of::<u64>() + 1)?;
    // The items are words.
    let whole = |bytes: usize| bytes.next_multiple_of(size_of::<u64>());
    for bytes in bench.sizes(&[8]) {
        latencies(bench, &window, whole(bytes))?;
    }
    for bytes in bench.sizes(&[4 << 10, 32 << 10, 256 << 10, LARGEST]) {
        bandwidths(bench, &window, whole(bytes))?;
    }
    if bench.job.bytes.is_none() {
        blocks(bench, &window)?;
    }
    window.free(bench.port)
}
