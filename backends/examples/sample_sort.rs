//! Sorts keys over all members: samples pick the splitters, and an all-to-all moves each key to its range.
//!
//! `FABRIC_RANKS=3 cargo run --release --example sample_sort`

use fabric_backends::{AnyPort, Collectives, Error, Options, Transport, run};

const KEYS: usize = 100_000;
const SAMPLES: usize = 50;

fn keys_of(member: usize) -> Vec<u64> {
    let mut random = fastrand::Rng::with_seed(member as u64);
    (0..KEYS).map(|_| random.u64(..)).collect()
}

fn member(port: &mut AnyPort) -> Result<(), Error> {
    let keys = keys_of(port.info().index());

    let mut samples = port.all_gather(&keys[..SAMPLES])?;
    samples.sort_unstable();
    let splitters: Vec<u64> = samples.into_iter().step_by(SAMPLES).skip(1).collect();
    let mut buckets = vec![Vec::new(); port.info().members()];
    for key in keys {
        buckets[splitters.partition_point(|&splitter| splitter <= key)].push(key);
    }
    let mut own = port.all_to_all(&buckets)?;
    own.sort_unstable();

    let sorted = port.gather(0, &own)?;
    if port.info().index() == 0 {
        let mut expected: Vec<u64> = (0..port.info().members()).flat_map(keys_of).collect();
        expected.sort_unstable();
        assert!(sorted == expected);
        println!("{} keys are in the right order", sorted.len());
    }
    Ok(())
}

fn main() -> Result<(), Error> {
    run(&Options::default(), member).map(drop)
}
