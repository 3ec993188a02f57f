//! The irregular kernels on plain MPI: each rank sorts a batch of accesses by rank, and all swap them by `MPI_Alltoallv`.

use std::time::{Duration, Instant};

use fabric_backends::raw::RawCollectives;

use super::irregular::{
    Access, check_counts, check_values, empty_bins, item, room, stretches, table,
};
use crate::bench::{Bench, Outcome};

const BATCH: usize = 8192;

/// Items sorted by rank. Each rank has room for a whole batch, so sorting takes one pass.
struct Buckets<T> {
    items: Vec<T>,
    counts: Vec<i32>,
}

impl<T: bytemuck::Pod> Buckets<T> {
    fn new(ranks: u32) -> Self {
        Self { items: vec![T::zeroed(); BATCH * ranks as usize], counts: vec![0; ranks as usize] }
    }

    /// Returns where the item lies.
    #[inline(always)]
    fn push(&mut self, rank: u32, item: T) -> usize {
        let count = &mut self.counts[rank as usize];
        let place = BATCH * rank as usize + *count as usize;
        *count += 1;
        self.items[place] = item;
        place
    }

    fn places(&self) -> impl Iterator<Item = std::ops::Range<usize>> {
        self.counts
            .iter()
            .enumerate()
            .map(|(rank, &count)| BATCH * rank..BATCH * rank + count as usize)
    }

    /// `incoming` has its counts already.
    fn send(&self, mpi: &RawCollectives, incoming: &mut Self) {
        let words = (size_of::<T>() / 8) as i32;
        let in_words =
            |counts: &[i32]| counts.iter().map(|count| count * words).collect::<Vec<_>>();
        let starts: Vec<_> =
            (0..self.counts.len()).map(|rank| (BATCH * rank) as i32 * words).collect();
        mpi.all_to_all_varying(
            &starts,
            (bytemuck::cast_slice(&self.items), &in_words(&self.counts)),
            (bytemuck::cast_slice_mut(&mut incoming.items), &in_words(&incoming.counts)),
        );
    }
}

pub(super) fn histogram<const WORDS: usize>(
    bench: &mut Bench<'_>,
    accesses: &[Access],
    rounds: u64,
) -> Outcome<(Duration, u64)> {
    let mpi = bench.raw_collectives();
    let mut counts = empty_bins();
    let mut outgoing = Buckets::<[u64; WORDS]>::new(bench.ranks);
    let mut incoming = Buckets::new(bench.ranks);
    mpi.barrier();
    let start = Instant::now();
    for batch in stretches(accesses, rounds).flat_map(|stretch| stretch.chunks(BATCH)) {
        outgoing.counts.fill(0);
        for access in batch {
            outgoing.push(access.rank, item(access.bin.into()));
        }
        mpi.all_to_all(&outgoing.counts, &mut incoming.counts);
        outgoing.send(&mpi, &mut incoming);
        for places in incoming.places() {
            incoming.items[places].iter().for_each(|bin| counts[bin[0] as usize] += 1);
        }
    }
    let time = start.elapsed();
    check_counts(bench, &counts, rounds).map(|()| (time, rounds))
}

/// Values come back in the order of their questions, so no index travels.
pub(super) fn gather<const WORDS: usize>(
    bench: &mut Bench<'_>,
    accesses: &[Access],
    rounds: u64,
) -> Outcome<(Duration, u64)> {
    let mpi = bench.raw_collectives();
    let own = table::<WORDS>(bench.rank);
    let mut values = room::<WORDS>(rounds);
    let mut places = vec![0u32; BATCH];
    let [mut questions, mut asked] = [(); 2].map(|()| Buckets::<u64>::new(bench.ranks));
    let [mut found, mut answers] = [(); 2].map(|()| Buckets::<[u64; WORDS]>::new(bench.ranks));
    mpi.barrier();
    let start = Instant::now();
    for stretch in stretches(accesses, rounds) {
        for (batch, values) in stretch.chunks(BATCH).zip(values.chunks_mut(BATCH)) {
            questions.counts.fill(0);
            for (access, place) in batch.iter().zip(&mut places) {
                *place = questions.push(access.rank, access.bin.into()) as u32;
            }
            mpi.all_to_all(&questions.counts, &mut asked.counts);
            questions.send(&mpi, &mut asked);
            for range in asked.places() {
                for (value, &bin) in found.items[range.clone()].iter_mut().zip(&asked.items[range])
                {
                    *value = own[bin as usize];
                }
            }
            found.counts.copy_from_slice(&asked.counts);
            answers.counts.copy_from_slice(&questions.counts);
            found.send(&mpi, &mut answers);
            for (value, &place) in values.iter_mut().zip(&places[..batch.len()]) {
                *value = answers.items[place as usize];
            }
        }
    }
    let time = start.elapsed();
    check_values(accesses, &values).map(|()| (time, rounds))
}
