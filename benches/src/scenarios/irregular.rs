//! The two standard kernels of irregular communication, on a table that is spread over the ranks.
//!
//! `histogram` adds 1 to a random bin of a random rank. `gather` reads such a bin, and stores its value at the index of the
//! read. An item is `WORDS` words long, of which the first counts.

use std::time::{Duration, Instant};

use fabric_backends::{Collectives, Error, Lookup, Mailbox, Sum};

use crate::bench::{Bench, Outcome, ensure, hash};
use crate::measure::{Run, Unit};

const BINS: usize = 100_000;
/// The accesses of a rank, which a run goes through again and again.
const ACCESSES: usize = 1 << 20;

#[derive(Clone, Copy)]
pub(super) struct Access {
    pub(super) rank: u32,
    pub(super) bin: u32,
}

/// What `gather` finds in a bin.
pub(super) fn value_of(access: Access) -> u64 {
    u64::from(access.rank) << 32 | u64::from(access.bin)
}

#[inline(always)]
pub(super) fn item<const WORDS: usize>(first: u64) -> [u64; WORDS] {
    [first; WORDS]
}

/// The accesses of a run of so many rounds, in stretches.
pub(super) fn stretches(
    accesses: &[Access],
    rounds: u64,
) -> impl Iterator<Item = &[Access]> + Clone {
    (0..rounds as usize)
        .step_by(accesses.len())
        .map(move |done| &accesses[..accesses.len().min(rounds as usize - done)])
}

pub(super) fn check_counts(bench: &mut Bench<'_>, counts: &[u64], rounds: u64) -> Outcome {
    ensure(
        bench.port.all_reduce(counts.iter().sum::<u64>(), Sum)? == rounds * u64::from(bench.ranks),
    )
}

pub(super) fn check_values<const WORDS: usize>(
    accesses: &[Access],
    values: &[[u64; WORDS]],
) -> Outcome {
    ensure(accesses.iter().zip(values).all(|(&access, value)| value[0] == value_of(access)))
}

pub(super) fn table<const WORDS: usize>(rank: u32) -> Vec<[u64; WORDS]> {
    (0..BINS as u32).map(|bin| item(value_of(Access { rank, bin }))).collect()
}

/// Empty bins. Their memory is touched, so that no run is charged for its page faults.
pub(super) fn empty_bins() -> Vec<u64> {
    let mut counts = std::hint::black_box(vec![1; BINS]);
    counts.fill(0);
    counts
}

/// Memory for the values of a run, already touched.
pub(super) fn room<const WORDS: usize>(rounds: u64) -> Vec<[u64; WORDS]> {
    vec![item(u64::MAX); ACCESSES.min(rounds as usize)]
}

fn histogram<const WORDS: usize>(
    bench: &mut Bench<'_>,
    accesses: &[Access],
    rounds: u64,
) -> Outcome<(Duration, u64)> {
    let mut counts = empty_bins();
    let port = &mut *bench.port;
    port.barrier()?;
    let start = Instant::now();
    let mut add = Mailbox::new(port, |_, bin: [u64; WORDS]| counts[bin[0] as usize] += 1)?;
    for stretch in stretches(accesses, rounds) {
        for access in stretch {
            add.send(port, access.rank as usize, item(access.bin.into()))?;
        }
    }
    add.quiesce(port)?;
    let time = start.elapsed();
    check_counts(bench, &counts, rounds).map(|()| (time, rounds))
}

fn gather<const WORDS: usize>(
    bench: &mut Bench<'_>,
    accesses: &[Access],
    rounds: u64,
) -> Outcome<(Duration, u64)> {
    let own = table::<WORDS>(bench.rank);
    let mut values = room::<WORDS>(rounds);
    let port = &mut *bench.port;
    port.barrier()?;
    let start = Instant::now();
    let mut lookup = Lookup::new(
        port,
        |bin: u64| own[bin as usize],
        |index: usize, value| values[index] = value,
    )?;
    for stretch in stretches(accesses, rounds) {
        for (index, access) in stretch.iter().enumerate() {
            lookup.ask(port, access.rank as usize, access.bin.into(), index)?;
        }
    }
    lookup.quiesce(port)?;
    let time = start.elapsed();
    check_values(accesses, &values).map(|()| (time, rounds))
}

#[derive(Clone, Copy)]
pub(super) enum Kernel {
    Histogram,
    Gather,
}

fn measure<const WORDS: usize>(bench: &mut Bench<'_>, kernel: Kernel) -> Outcome {
    let random = |index: usize, below: usize| {
        (hash(hash(bench.rank.into(), below as u64), hash(index as u64, 0)) as usize % below) as u32
    };
    let accesses: Vec<_> = (0..ACCESSES)
        .map(|index| Access { rank: random(index, bench.ranks as usize), bin: random(index, BINS) })
        .collect();
    // Fewer would measure the start and the end.
    let least_rounds = if bench.job.quick { ACCESSES / 4 } else { 2 * ACCESSES } as u64;
    let ours = |bench: &mut Bench<'_>, rounds: u64| match kernel {
        Kernel::Histogram => histogram::<WORDS>(bench, &accesses, rounds.max(least_rounds)),
        Kernel::Gather => gather::<WORDS>(bench, &accesses, rounds.max(least_rounds)),
    };
    #[cfg_attr(not(feature = "mpi"), expect(unused_mut))]
    let mut variants: Vec<(&str, Run<'_>)> = vec![("rate", &ours)];
    #[cfg(feature = "mpi")]
    let by_hand = |bench: &mut Bench<'_>, rounds: u64| match kernel {
        Kernel::Histogram => {
            super::by_hand::histogram::<WORDS>(bench, &accesses, rounds.max(least_rounds))
        }
        Kernel::Gather => {
            super::by_hand::gather::<WORDS>(bench, &accesses, rounds.max(least_rounds))
        }
    };
    #[cfg(feature = "mpi")]
    if bench.open_raw_on_mpi()? {
        variants.push(("raw_by_hand", &by_hand));
    }
    bench.measure(8 * WORDS, "", Unit::MillionsASecond, &variants).map(drop)
}

pub(super) fn run(bench: &mut Bench<'_>, kernel: Kernel) -> Outcome {
    match bench.sizes(&[8])[0] {
        8 => measure::<1>(bench, kernel),
        16 => measure::<2>(bench, kernel),
        32 => measure::<4>(bench, kernel),
        64 => measure::<8>(bench, kernel),
        128 => measure::<16>(bench, kernel),
        bytes => {
            Err(Error::Config(format!("--bytes is {bytes}, but an item has 8, 16, 32, 64 or 128")))
        }
    }
}
