//! Counts the k-mers of reads from a genome, each at the member that it picks. Between its sends, the job sums how many it
//! has read, and stops when they cover the genome ten times.
//!
//! `FABRIC_RANKS=3 cargo run --release --example kmer_count`

use std::collections::HashMap;

use fabric_backends::{AnyPort, Collectives, Error, Mailbox, Options, Sum, Transport, run};

const K: usize = 21;
const GENOME_BASES: usize = 10_000;
const COVERAGE: usize = 10;
const READS_A_ROUND: usize = 50;

/// The k-mers of the reads that a member takes in a round, with two bits for a base.
fn kmers_of(genome: &[u8], member: usize, round: usize) -> Vec<u64> {
    let mut random = fastrand::Rng::with_seed((member as u64) << 32 | round as u64);
    let reads = (0..READS_A_ROUND).map(|_| {
        let len = random.usize(50..150);
        &genome[random.usize(..genome.len() - len)..][..len]
    });
    let pack = |bases: &[u8]| bases.iter().fold(0, |kmer, &base| kmer << 2 | u64::from(base));
    reads.flat_map(|read| read.windows(K)).map(pack).collect()
}

fn member(port: &mut AnyPort) -> Result<(), Error> {
    let me = port.info().index();
    let members = port.info().members();
    let owner = |kmer: u64| kmer as usize % members;
    let mut random = fastrand::Rng::with_seed(1);
    let genome: Vec<_> = (0..GENOME_BASES).map(|_| random.u8(..4)).collect();

    let mut counts = HashMap::<u64, usize>::new();
    let mut count = Mailbox::new(port, |_, kmer: u64| *counts.entry(kmer).or_default() += 1)?;
    let mut total = 0;
    let mut rounds = 0;
    while total < COVERAGE * GENOME_BASES {
        let kmers = kmers_of(&genome, me, rounds);
        for &kmer in &kmers {
            count.send(port, owner(kmer), kmer)?;
        }
        total += port.all_reduce(kmers.len(), Sum)?;
        rounds += 1;
    }
    count.quiesce(port)?;

    let mut expected = HashMap::<u64, usize>::new();
    for reader in 0..members {
        let kmers = (0..rounds).flat_map(|round| kmers_of(&genome, reader, round));
        for kmer in kmers.filter(|&kmer| owner(kmer) == me) {
            *expected.entry(kmer).or_default() += 1;
        }
    }
    assert!(counts == expected);
    assert_eq!(port.all_reduce(counts.values().sum::<usize>(), Sum)?, total);
    println!("member {me}: the k-mer counts are right after {rounds} rounds");
    Ok(())
}

fn main() -> Result<(), Error> {
    run(&Options::default(), member).map(drop)
}
