//! Shows the shared memory that a rank takes, and the time of a poll that finds nothing, once every pair has talked.
//!
//! `FABRIC_BACKEND=shm FABRIC_RANKS=128 cargo run --release --example footprint`

use std::time::{Duration, Instant};

use fabric_backends::{
    AnyPort, Blocking, Collectives, Delivery, Error, Event, Options, Sum, Transport, run,
};

/// This is more than a ring holds, so that every page of each is touched.
const BYTES_A_PAIR: usize = 600_000;
const POLLS: u32 = 100_000;

/// This process's share of the shared pages that it has touched.
fn shared_kib() -> u64 {
    let memory = std::fs::read_to_string("/proc/self/smaps_rollup").unwrap_or_default();
    let line = memory.lines().find_map(|line| line.strip_prefix("Pss_Shmem:"));
    line.and_then(|line| line.split_whitespace().next()?.parse().ok()).unwrap_or(0)
}

fn member(port: &mut AnyPort) -> Result<(), Error> {
    let ranks = port.info().ranks;
    let me = port.info().address.rank;
    let discard = |_: &mut AnyPort, _: Event| Ok::<_, Error>(());
    for to in (0..ranks).map(|distance| (me + distance) % ranks) {
        for _ in 0..BYTES_A_PAIR / 10_000 {
            port.deliver_with(to, Delivery::new([0; 10_000]), discard)?;
        }
    }
    port.finish_with(discard)?;
    let total_kib = port.all_reduce(shared_kib(), Sum)?;
    if me == 0 {
        // The others are asleep in the barrier by then.
        std::thread::sleep(Duration::from_millis(50));
        let start = Instant::now();
        (0..POLLS).try_for_each(|_| port.poll(Some(Duration::ZERO)).map(drop))?;
        let poll = start.elapsed() / POLLS;
        println!("{ranks} ranks: {} KiB a rank, and {poll:?} a poll", total_kib / u64::from(ranks));
    }
    port.barrier()
}

fn main() -> Result<(), Error> {
    run(&Options::default(), member).map(drop)
}
