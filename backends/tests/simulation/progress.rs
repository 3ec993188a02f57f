//! What moves, and who is found dead, while ranks compute or are flooded. Times are virtual.

use std::time::Duration;

use fabric_backends::{
    AnyPort, Blocking, Collective, Config, Delivery, Error, Event, Simulation, Transport, ignore,
    simulate,
};

use crate::{Outcome, calm, discard, passes};

const COMPUTING: Duration = Duration::from_secs(10);

/// Rank 0 sends, calls `then`, and computes. Rank 1 must get the message long before that ends.
fn send_and_compute(
    port: &mut AnyPort,
    len: usize,
    then: impl Fn(&mut AnyPort) -> Outcome,
) -> Outcome {
    let start = port.now();
    if port.info().index() == 0 {
        port.deliver_with(1, Delivery::new(vec![0u8; len]), ignore)?;
        then(port)?;
        port.sleep(COMPUTING);
    } else {
        assert!(matches!(port.wait()?, Event::Delivery { .. }));
        assert!(port.now() - start < COMPUTING / 2, "{len} bytes waited for their sender");
    }
    port.finish_with(ignore)?;
    port.begin()
}

#[test]
fn a_payload_is_pulled_while_its_sender_computes() {
    let rank = |port: &mut AnyPort| {
        [8, 8000, 256_000].into_iter().try_for_each(|len| send_and_compute(port, len, |_| Ok(())))
    };
    assert_eq!(simulate(&calm(), 2, &Config::default(), rank).unwrap().results, [Ok(()), Ok(())]);
}

#[test]
fn on_any_fabric_a_flush_or_the_progress_thread_gets_a_message_out() {
    let mut config = Config::default();
    for len in [8, 256_000] {
        config.progress_thread = false;
        passes(2, &config, |port, _| send_and_compute(port, len, |port| port.flush_with(ignore)));
    }
    config.progress_thread = true;
    passes(2, &config, |port, _| send_and_compute(port, 256_000, |_| Ok(())));
}

#[test]
fn a_rank_that_computes_for_long_is_not_lost() {
    let mut config = Config::default();
    config.peer_timeout = COMPUTING / 4;
    for progress_thread in [false, true] {
        config.progress_thread = progress_thread;
        let job = simulate(&calm(), 2, &config, |port| {
            port.sleep(COMPUTING * port.info().address.rank);
            port.finish_with(ignore)
        });
        assert_eq!(job.unwrap().results, [Ok(()), Ok(())]);
    }
}

#[test]
fn a_rank_that_computes_after_a_collective_keeps_no_other_from_its_result() {
    passes(7, &Config::default(), |port, _| {
        let start = port.now();
        port.collect_with(Collective::Barrier, &[], ignore)?;
        assert!(port.now() - start < COMPUTING / 2);
        port.sleep(COMPUTING);
        Ok(())
    });
}

#[test]
fn a_sender_that_stalls_does_not_hold_every_buffer() {
    passes(3, &Config::default(), |port, rank| {
        let start = port.now();
        port.collect_with(Collective::Barrier, &[], ignore)?;
        match rank {
            0 => {
                while !matches!(port.wait()?, Event::Delivery { tag: 2, .. }) {}
                assert!(port.now() - start < COMPUTING / 2);
            }
            1 => {
                port.sleep(Duration::from_millis(200));
                (0..16)
                    .try_for_each(|_| port.deliver_with(0, Delivery::new([0; 33_000]), ignore))?;
                port.sleep(COMPUTING);
            }
            _ => {
                port.sleep(Duration::from_secs(1));
                port.deliver_with(0, Delivery::new([0; 33_000]).tag(2), ignore)?;
            }
        }
        port.finish_with(discard)
    });
}

#[test]
fn a_port_that_is_flooded_still_finds_a_dead_peer() {
    let mut config = Config::default();
    config.peer_timeout = Duration::from_secs(1);
    for seed in 0..8 {
        let mut simulation = Simulation::new(seed);
        simulation.kill = Some((2, Duration::from_millis(500)));
        let job = simulate(&simulation, 3, &config, |port| -> Outcome {
            loop {
                if port.info().index() == 1 {
                    port.deliver_with(0, Delivery::new([0; 1000]), ignore)?;
                } else {
                    port.wait()?;
                    port.sleep(Duration::from_millis(1));
                }
            }
        });
        let job = job.unwrap();
        assert!(
            matches!(&job.results[0], Err(Error::PeerLost { peer, .. }) if peer.rank == 2),
            "{job:?}"
        );
        assert!(job.statistics.elapsed < Duration::from_secs(3), "seed {seed}: {job:?}");
    }
}
