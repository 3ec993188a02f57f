//! A breadth-first search of a distributed graph. No rank knows who will send to it, so each level is a phase.
//!
//! `FABRIC_RANKS=3 cargo run --release --example bfs`

use std::collections::HashMap;

use fabric_backends::{
    AnyPort, Blocking, Collective, Delivery, Error, Event, Options, Payload, Transport, ignore, run,
};

/// The graph is the cube of this many dimensions, so a vertex's distance from 0 is its number of ones.
const DIMENSIONS: u32 = 14;

fn rank(port: &mut AnyPort) -> Result<(), Error> {
    let me = port.info().address.rank;
    let ranks = port.info().ranks;
    let mut distances: HashMap<u32, u32> = (me == 0).then_some((0, 0)).into_iter().collect();
    let mut frontier: Vec<u32> = distances.keys().copied().collect();
    let mut level = 0;
    let mut reached = 1;
    loop {
        level += 1;
        let mut next = Vec::new();
        let mut visit = |_: &mut AnyPort, event| {
            if let Event::Delivery { payload, .. } = event {
                let vertex = payload.read()?;
                distances.entry(vertex).or_insert_with(|| {
                    next.push(vertex);
                    level
                });
            }
            Ok::<_, Error>(())
        };
        port.begin()?;
        for vertex in frontier {
            for neighbour in (0..DIMENSIONS).map(|bit| vertex ^ 1 << bit) {
                // Batched deliveries share packets, by the hundred.
                let delivery = Delivery::new(Payload::of(&neighbour)).batched();
                port.deliver_with(neighbour % ranks, delivery, &mut visit)?;
            }
        }
        port.finish_with(visit)?;
        match port.collect_with(Collective::Sum, &[next.len() as u64], ignore)?[0] {
            0 => break,
            found => (frontier, reached) = (next, reached + found),
        }
    }
    assert!(distances.iter().all(|(vertex, &distance)| vertex.count_ones() == distance));
    assert_eq!((reached, level - 1), (1 << DIMENSIONS, DIMENSIONS));
    if me == 0 {
        println!("{reached} vertices have their right distances, in {DIMENSIONS} levels");
    }
    Ok(())
}

fn main() -> Result<(), Error> {
    run(&Options::default(), rank).map(drop)
}
