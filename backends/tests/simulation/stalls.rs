//! A job that can never end says, for each rank, what that waits for. One that may yet go on is left alone.

use std::time::Duration;

use fabric_backends::{
    AnyPort, Blocking, Channel, Collective, Collectives, Config, Delivery, Error, Event, Failure,
    Group, Ordered, Request, Simulation, Sum, Transport, ignore, simulate,
};

use crate::{Outcome, calm, discard, passes};

/// Far longer than it takes to find a deadlock.
const LONG: Duration = Duration::from_secs(10);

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
        ["(FABRIC_KEPT_BYTES), and rank 1 waits", "an answer from rank 0 (open requests: 60)"],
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

#[test]
fn waiting_for_several_operations_is_named_as_the_program_called_it() {
    explains(
        ["ranks 0 and 2 wait in `wait_all` for", "rank 1 waits in `wait_all_with` for", file!()],
        |port, rank| {
            let receives = [port.start_receive(0, 0, vec![0u8])?];
            if rank == 1 { port.wait_all_with(receives, ignore) } else { port.wait_all(receives) }
                .map(drop)
        },
    );
}

#[test]
fn waiting_for_a_started_collective_that_a_member_never_starts() {
    let words =
        ["ranks 0 and 1 wait in `wait` for `all_reduce`", "rank 2 waits in `receive`", file!()];
    explains(words, |port, rank| match rank {
        2 => port.receive(0, 0, &mut [0u8]).map(drop),
        _ => port.start_all_reduce(1.0, Sum)?.wait(port).map(drop),
    });
}

#[test]
fn waiting_in_groups_that_form_a_circle() {
    explains(["`barrier`", "group", file!()], |port, rank| {
        let me = rank as usize;
        let pair = Group::new(port, [me, (me + 1) % 3])?;
        pair.over(port).start_barrier()?.wait(port)
    });
}

#[test]
fn sending_far_ahead_of_a_rank_that_waits_for_the_last_tag() {
    let words = ["`receive` from rank 1 with tag 1", "`send` for its message to rank 0 with tag 0"];
    explains(words, |port, rank| {
        if rank == 0 {
            return port.receive(1, 1, &mut [0u8]).map(drop);
        }
        (0..20).try_for_each(|_| port.send(0, 0, &vec![0u8; 1 << 20]))?;
        port.send(0, 1, &[0u8])
    });
}

#[test]
fn a_rank_that_computes_is_no_deadlock() {
    passes(3, &Config::default(), |port, rank| {
        for late in 0..3 {
            if rank == late {
                port.sleep(LONG);
            }
            port.barrier()?;
        }
        Ok(())
    });
}

#[test]
fn a_rank_that_polls_with_a_timeout_is_no_deadlock() {
    passes(3, &Config::default(), |port, rank| {
        if rank == 2 {
            assert!(port.poll(Some(LONG))?.is_none());
        }
        port.barrier()
    });
}

#[test]
fn a_rank_whose_request_has_a_deadline_is_no_deadlock() {
    passes(3, &Config::default(), |port, rank| {
        if rank == 2 {
            let answer = port.call_with(0, Request::new(()).deadline(LONG), ignore)?;
            assert_eq!(answer.err(), Some(Failure::Deadline));
        }
        port.barrier()?;
        port.finish_with(discard)
    });
}

/// Whether three ranks that wait for ever are found deadlocked before the simulation gives up.
fn is_found_deadlocked(body: impl Fn(&mut AnyPort, usize) -> Outcome) -> bool {
    let mut simulation = calm();
    simulation.time_limit = LONG;
    let job = simulate(&simulation, 3, &Config::default(), |port| body(port, port.info().index()));
    let job = job.unwrap();
    let is_found = job.statistics.elapsed < LONG;
    assert!(!is_found || matches!(job.results[0], Err(Error::Deadlock(_))), "{job:?}");
    is_found
}

#[test]
fn a_job_is_no_deadlock_for_as_long_as_a_rank_holds_a_waker() {
    for is_held in [true, false] {
        let is_found = is_found_deadlocked(|port, rank| {
            let _waker = Some(port.waker()).filter(|_| is_held && rank == 2);
            port.poll(None).map(drop)
        });
        assert_eq!(is_found, !is_held);
    }
}

#[test]
fn a_job_is_no_deadlock_for_as_long_as_a_rank_holds_a_responder() {
    for is_held in [true, false] {
        let is_found = is_found_deadlocked(|port, rank| {
            let mut responders = Vec::new();
            if rank == 1 {
                port.request_with(2, Request::new(()), ignore)?;
            }
            loop {
                if let Event::Request { responder, .. } = port.wait()?
                    && is_held
                {
                    responders.push(responder);
                }
            }
        });
        assert_eq!(is_found, !is_held);
    }
}

#[test]
fn flushing_to_a_rank_that_never_begins_while_holding_its_early_message() {
    let mut simulation = calm();
    simulation.time_limit = LONG;
    let job = simulate(&simulation, 2, &Config::default(), |port| -> Outcome {
        let other = 1 - port.info().address.rank;
        let channels = [Channel::named("first"), Channel::named("second")];
        for channel in channels {
            port.on(channel)?.finish_with(ignore)?;
        }
        let mut port = port.on(channels[other as usize])?;
        port.begin()?;
        port.deliver_with(other, Delivery::new([0; 80_000]), ignore)?;
        port.flush_with(ignore)
    });
    let job = job.unwrap();
    assert!(job.statistics.elapsed < LONG, "{job:?}");
    let error = job.results[0].clone().unwrap_err().to_string();
    assert!(error.contains("ranks 0 and 1 wait in `flush_with`"), "{error}");
}
