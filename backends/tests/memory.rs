//! What a port takes from the heap. The allocator counts for the whole process, so these run one after the other.

use std::alloc::System;

use fabric_backends::{
    AnyPort, Backend, Blocking, Config, Delivery, Error, Event, Options, Pool, Request, Simulation,
    Transport, run, simulate,
};
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

fn echo(port: &mut AnyPort, event: Event) -> Result<(), Error> {
    match event {
        Event::Request { payload, responder, .. } => port.respond(responder, payload),
        _ => Ok(()),
    }
}

/// No other rank runs until rank 0 polls, so what is allocated is that rank's, or the simulated network's.
fn batches_for_ten_thousand_peers_take_less_than_a_packet_each() {
    const PEERS: u32 = 10_000;
    let mut simulation = Simulation::new(1);
    simulation.calm = true;
    let job = simulate(&simulation, PEERS, &Config::default(), |port| {
        let heap = Region::new(ALLOCATOR);
        if port.info().index() == 0 {
            (0..PEERS).try_for_each(|peer| {
                port.deliver_with(peer, Delivery::new([0; 8]).batched(), echo)
            })?;
        }
        let change = heap.change();
        port.finish_with(echo).map(|()| change.bytes_allocated - change.bytes_deallocated)
    });
    let bytes_a_peer = job.unwrap().results[0].clone().unwrap() / PEERS as usize;
    println!("{bytes_a_peer} bytes a peer");
    assert!(bytes_a_peer < 1500, "that is a third of a packet for each peer");
}

fn a_warm_port_allocates_nothing_for_a_message_of_any_size() {
    let mut options = Options::default();
    options.backend = Backend::Local;
    let data = Pool::new(1 << 20, 1).unwrap().take_full().unwrap().freeze();
    let allocations = run(&options, |port| {
        let mut round = || {
            let heap = Region::new(ALLOCATOR);
            for len in [8, 100, 5000, 32 << 10, 40_000, 256 << 10, 1 << 20] {
                for _ in 0..100 {
                    port.deliver_with(0, Delivery::new(data.slice(0..len)), echo)?;
                    port.call_with(0, Request::new(data.slice(0..len)), echo)??;
                }
            }
            Ok::<_, Error>(heap.change().allocations + heap.change().reallocations)
        };
        round().and_then(|_| round())
    });
    // A queue may still grow once. One allocation for each message of any one size would make a hundred.
    assert!(allocations.as_ref().is_ok_and(|counts| counts[0] < 20), "{allocations:?}");
}

#[test]
fn memory_follows_what_is_in_flight() {
    batches_for_ten_thousand_peers_take_less_than_a_packet_each();
    a_warm_port_allocates_nothing_for_a_message_of_any_size();
}
