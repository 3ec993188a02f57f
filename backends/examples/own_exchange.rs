//! Ranks that no launcher knows of, with an exchange of the program's own. Here they are threads, and it
//! is a shared table; a program would use its coordinator or its database.
//!
//! `FABRIC_BACKEND=ucx cargo run --features ucx --example own_exchange`

use std::sync::{Barrier, Mutex};

use fabric_backends::{Blocking, Collective, Error, Options, Transport, ignore, join};

const RANKS: u32 = 3;

fn main() -> Result<(), Error> {
    let table = Mutex::new(vec![Vec::new(); RANKS as usize]);
    let barrier = Barrier::new(RANKS as usize);
    let rank = |rank: u32| {
        let all_gather = |own: &[u8]| {
            table.lock().unwrap()[rank as usize] = own.to_vec();
            barrier.wait();
            let all = table.lock().unwrap().clone();
            barrier.wait();
            Ok::<_, Error>(all)
        };
        let mut port = join(&Options::default(), rank, all_gather)?.remove(0);
        let sum = port.collect_with(Collective::Sum, &[rank.into()], ignore)?[0];
        println!("rank {rank} has joined on {}, and the ranks sum to {sum}", port.info().backend);
        port.close()
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..RANKS).map(|number| scope.spawn(move || rank(number))).collect();
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())
    })
}
