//! Calls whose request is the program's own slice.

use std::time::Duration;

use fabric_backends::{AnyPort, Blocking, Config, Error, Failure, Transport, ignore, simulate};

use crate::{calm, echo, passes};

const LONG_BYTES: usize = 400_001;

fn numbered(len: usize, first: u32) -> Vec<u8> {
    (first..).take(len).map(|number| (number % 251) as u8).collect()
}

#[test]
fn ports_that_call_each_other_and_themselves_get_their_slices_back_whatever_the_size() {
    let mut checked = Config::default();
    checked.checksums = true;
    for config in [Config::default(), checked] {
        passes(3, &config, |port, rank| {
            for len in [0, 8, 700, 9000, 39_000, 70_000, LONG_BYTES] {
                let request = numbered(len, rank);
                for server in 0..3 {
                    assert!(*port.call_with(server, &request[..], echo)?? == request);
                }
                port.sleep(Duration::from_micros(30) * rank);
            }
            port.finish_with(echo)
        });
    }
}

#[test]
fn a_long_request_is_lent_to_a_server_that_waits_and_copied_for_one_that_computes() {
    for (computing, lent_bytes) in [(Duration::ZERO, LONG_BYTES), (Duration::from_millis(5), 0)] {
        let job = simulate(&calm(), 2, &Config::default(), |port| {
            if port.info().index() == 0 {
                let request = numbered(LONG_BYTES, 0);
                assert!(*port.call_with(1, &request[..], ignore)?? == request);
            } else {
                port.sleep(computing);
            }
            port.finish_with(echo)
        });
        let job = job.unwrap();
        assert_eq!(job.results, [Ok(()), Ok(())]);
        assert_eq!(job.statistics.lent_bytes, lent_bytes as u64);
    }
}

#[test]
fn a_long_request_to_a_port_that_closes_fails_alone() {
    let job = simulate(&calm(), 2, &Config::default(), |port| match port.info().index() {
        0 => port.call_with(1, numbered(LONG_BYTES, 0), ignore).map(Result::err),
        _ => Ok(None),
    });
    assert_eq!(job.unwrap().results[0], Ok(Some(Failure::Unanswered)));
}

#[test]
fn a_caller_gets_an_error_whenever_its_server_is_killed() {
    let call_for_ever = |port: &mut AnyPort| -> Result<(), Error> {
        let request = numbered(LONG_BYTES, 0);
        loop {
            port.call_with(1 - port.info().address.rank, &request[..], echo)??;
        }
    };
    for moment_us in 0..40 {
        let mut simulation = calm();
        simulation.kill = Some((1, Duration::from_micros(3 * moment_us)));
        let job = simulate(&simulation, 2, &Config::default(), call_for_ever).unwrap();
        assert!(matches!(job.results[0], Err(Error::PeerLost { .. })), "{:?}", job.results);
    }
}
