//! A job that can never end says, for each rank, what that waits for.

use std::time::Duration;

use fabric_backends::{
    AnyPort, Blocking, Collective, Collectives, Config, Delivery, Request, Simulation, Transport,
    ignore, simulate,
};

use crate::{Outcome, discard};

/// Checks that each rank's error has these words, with 1 MiB for the payloads that a program keeps.
fn explains<const N: usize>(words: [&str; N], body: impl Fn(&mut AnyPort, u32) -> Outcome) {
    let mut simulation = Simulation::new(7);
    simulation.time_limit = Duration::from_secs(60);
    let mut config = Config::default();
    config.kept_bytes = 1 << 20;
    let job = simulate(&simulation, N as u32, &config, |port| body(port, port.info().address.rank));
    for (result, words) in job.unwrap().results.into_iter().zip(words) {
        let error = result.unwrap_err().to_string();
        assert!(error.contains("is deadlocked") && error.contains(words), "{error}");
    }
}

/// Keeps every event, and so every buffer.
fn hoard(port: &mut AnyPort) -> Outcome {
    let mut kept = Vec::new();
    loop {
        kept.push(port.wait()?);
    }
}

#[test]
fn waiting_for_nothing() {
    explains(
        ["ranks 0 to 2 wait in `wait`, at backends/tests/simulation/stalls.rs:"; 3],
        |port, _| hoard(port),
    );
}

#[test]
fn keeping_every_delivery_buffer() {
    let words = ["(FABRIC_KEPT_BYTES), and rank 1 waits", "waits for a buffer at rank 0"];
    explains(words, |port, rank| {
        (0..100 * rank)
            .try_for_each(|_| port.deliver_with(0, Delivery::new([0; 80_000]), ignore))?;
        hoard(port)
    });
}

#[test]
fn keeping_every_request_buffer() {
    explains(
        ["(FABRIC_KEPT_BYTES), and rank 1 waits", "an answer from rank 0, with 60 open"],
        |port, rank| {
            (0..60 * rank).try_for_each(|_| {
                port.request_with(0, Request::new([0; 40_000]), ignore).map(drop)
            })?;
            hoard(port)
        },
    );
}

#[test]
fn forgetting_to_begin() {
    explains(["rank 0 waits in `finish_with`", "until it calls `begin`"], |port, rank| {
        port.finish_with(ignore)?;
        if rank == 1 {
            return hoard(port);
        }
        port.begin()?;
        port.deliver_with(1, Delivery::new(()), ignore)?;
        port.finish_with(discard)
    });
}

#[test]
fn finishing_while_another_rank_collects() {
    explains(["rank 0 waits in `finish_with`", "rank 1 waits in `collect_with`"], |port, rank| {
        if rank == 0 {
            port.finish_with(ignore)
        } else {
            port.collect_with(Collective::Barrier, &[], ignore).map(drop)
        }
    });
}

#[test]
fn blocking_on_an_event_of_a_rank_that_is_in_a_collective() {
    explains(
        ["events wait for a poll, 1 in all", "rank 1 waits in `call_with` to rank 0"],
        |port, rank| {
            if rank == 1 {
                port.call_with(0, Request::new(()), ignore)??;
            }
            port.barrier()
        },
    );
}
