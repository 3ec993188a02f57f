//! Shortest paths in a random graph. Each improvement of a distance sends on to the vertex's neighbours.
//!
//! `FABRIC_RANKS=3 cargo run --release --example shortest_paths`

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use fabric_backends::{AnyPort, Error, Mailbox, Options, Transport, run};

const VERTICES: usize = 20_000;

/// The neighbours of a vertex, and the lengths of the edges to them.
fn edges(vertex: usize) -> impl Iterator<Item = (usize, usize)> {
    let mut random = fastrand::Rng::with_seed(vertex as u64);
    (0..5).map(move |_| (random.usize(..VERTICES), random.usize(1..100)))
}

fn member(port: &mut AnyPort) -> Result<(), Error> {
    let me = port.info().index();
    let members = port.info().members();

    let mut distances = vec![usize::MAX; VERTICES.div_ceil(members)];
    let mut relax = Mailbox::new(port, |out, [vertex, distance]: [usize; 2]| {
        if distance < distances[vertex / members] {
            distances[vertex / members] = distance;
            for (next, length) in edges(vertex) {
                out.send(next % members, [next, distance + length]);
            }
        }
    })?;
    if me == 0 {
        relax.send(port, 0, [0, 0])?;
    }
    relax.quiesce(port)?;

    assert!(dijkstra().into_iter().skip(me).step_by(members).zip(distances).all(|(a, b)| a == b));
    println!("member {me}: the distances are right");
    Ok(())
}

fn dijkstra() -> Vec<usize> {
    let mut distances = vec![usize::MAX; VERTICES];
    let mut queue = BinaryHeap::from([Reverse((0, 0))]);
    while let Some(Reverse((distance, vertex))) = queue.pop() {
        if distance < distances[vertex] {
            distances[vertex] = distance;
            queue.extend(edges(vertex).map(|(next, length)| Reverse((distance + length, next))));
        }
    }
    distances
}

fn main() -> Result<(), Error> {
    run(&Options::default(), member).map(drop)
}
