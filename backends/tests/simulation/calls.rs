//! What each call promises, under any order of events.

use std::time::Duration;

use fabric_backends::{
    AnyPort, Blocking, Channel, Collective, Config, Delivery, Error, Event, Failure, Payload, Pool,
    Request, SendError, Simulation, Transport, ignore, simulate,
};

use crate::{Outcome, calm, discard, echo, passes};

#[test]
fn a_delivery_that_a_closing_port_drops_is_not_acknowledged() {
    passes(2, &Config::default(), |port, rank| {
        if rank == 1 {
            return Ok(());
        }
        for len in [8, 100_000] {
            port.deliver_with(1, Delivery::new(vec![0u8; len]).acknowledged().tag(7), ignore)?;
            assert!(matches!(port.wait()?, Event::Undelivered { tag: 7, .. }));
        }
        Ok(())
    });
}

#[test]
fn a_rank_that_closes_fails_a_collective_that_waits_for_it() {
    for seed in 0..30 {
        let closer = seed as u32 % 5;
        let job = simulate(&Simulation::new(seed), 5, &Config::default(), |port| {
            if port.info().address.rank != closer {
                port.collect_with(Collective::Barrier, &[], ignore)?;
            }
            Ok::<_, Error>(())
        });
        for result in job.unwrap().results {
            let error = result.unwrap_err().to_string();
            assert!(error.contains(&format!("rank {closer} has closed")), "seed {seed}: {error}");
        }
    }
}

#[test]
fn a_call_inside_a_handler_leaves_the_outer_call_its_answer() {
    passes(3, &Config::default(), |port, rank| match rank {
        0 => {
            let ask_the_slow_rank = |port: &mut AnyPort, event| -> Outcome {
                if matches!(event, Event::Delivery { .. }) {
                    assert_eq!(*port.call_with(2, Request::new("inner"), discard)??, *b"inner");
                }
                Ok(())
            };
            assert_eq!(*port.call_with(1, Request::new("outer"), ask_the_slow_rank)??, *b"outer");
            port.finish_with(ask_the_slow_rank)
        }
        1 => {
            let request = port.wait()?;
            port.deliver_with(0, Delivery::new(()).acknowledged(), ignore)?;
            port.wait()?;
            echo(port, request)?;
            port.finish_with(ignore)
        }
        _ => {
            port.sleep(Duration::from_secs(1));
            port.finish_with(echo)
        }
    });
}

#[test]
fn messages_of_any_size_need_no_configuration_and_no_buffer() {
    let large: Vec<u32> = (0..300_000).collect();
    passes(2, &Config::default(), |port, rank| {
        let mut delivered = Vec::<u32>::new();
        let mut handle = |port: &mut AnyPort, event| match event {
            Event::Delivery { payload, .. } => {
                delivered = payload.cast()?.to_vec();
                Ok(())
            }
            event => echo(port, event),
        };
        port.deliver_with(1 - rank, Delivery::new(&large[..]), &mut handle)?;
        for words in [1250, large.len()] {
            let answer = port.call_with(1 - rank, Request::new(&large[..words]), &mut handle)??;
            assert!(*answer.cast::<u32>()? == large[..words]);
        }
        port.finish_with(handle)?;
        assert!(delivered == large);
        Ok(())
    });
}

#[test]
fn a_message_above_its_limit_is_refused_by_that_limits_name() {
    let mut config = Config::default();
    config.message_bytes = 500_000;
    passes(1, &config, |port, _| {
        let delivered = port.deliver_with(0, Delivery::new(vec![0u8; 500_001]), ignore);
        assert!(delivered.unwrap_err().to_string().contains("`Config::message_bytes` = 500000"));
        let asked = port.request_with(0, Request::new(vec![0u8; 500_001]), ignore);
        assert!(asked.unwrap_err().to_string().contains("FABRIC_MESSAGE_BYTES"));
        let answer = port.call_with(0, Request::new(()), |port, event| {
            let Event::Request { responder, .. } = event else { return Ok::<_, Error>(()) };
            let answered = port.respond(responder, vec![0u8; 500_001].into());
            assert!(answered.unwrap_err().to_string().contains("an answer of 500001 bytes"));
            Ok(())
        })?;
        assert_eq!(answer.unwrap_err(), Failure::TooLarge);
        Ok(())
    });
}

#[test]
fn a_large_request_that_times_out_ends_its_phase_at_once_though_its_responder_is_kept() {
    for deadline_us in 0..30 {
        let job = simulate(&calm(), 2, &Config::default(), |port| {
            let start = port.now();
            let mut kept = Vec::new();
            if port.info().index() == 0 {
                let request = Request::new(vec![0u8; 40_000])
                    .deadline(Duration::from_nanos(300 * deadline_us));
                port.request_with(1, request, ignore)?;
            }
            port.finish_with(|_, event| {
                kept.push(event);
                Ok::<_, Error>(())
            })?;
            Ok::<_, Error>(port.now() - start)
        });
        assert!(
            job.unwrap().results.into_iter().all(|took| took.unwrap() < Duration::from_millis(20))
        );
    }
}

#[test]
fn a_channel_works_while_another_is_full_and_never_sees_its_events() {
    const LIBRARY: Channel = Channel::named("library");
    passes(3, &Config::default(), |port, rank| {
        let next = (rank + 1) % 3;
        let mut sent = 0;
        for len in [200, 100_000] {
            let payload = Payload::from(vec![0u8; len]);
            while !matches!(
                port.deliver(next.into(), Delivery::new(&payload[..])),
                Err(SendError::Full(_))
            ) {
                sent += 1;
            }
        }

        let mut library = port.on(LIBRARY)?;
        let serve = |port: &mut AnyPort, event| {
            assert!(matches!(event, Event::Request { .. }), "{event:?}");
            echo(port, event)
        };
        assert_eq!(
            library.call_with(next, Request::new(vec![1u8; 100_000]), serve)??.len(),
            100_000
        );
        library.finish_with(serve)?;
        let all_sent = library.collect_with(Collective::Sum, &[sent], serve)?[0];
        drop(library);

        port.finish_with(discard)?;
        let received = port.counters().received.deliveries;
        assert_eq!(port.collect_with(Collective::Sum, &[received], ignore)?[0], all_sent);
        Ok(())
    });
}

#[test]
fn detached_payloads_can_all_be_kept() {
    passes(2, &Config::default(), |port, rank| {
        let mut kept = Vec::new();
        let mut keep = |_: &mut AnyPort, event| -> Outcome {
            if let Event::Delivery { payload, .. } = event {
                kept.push(payload.detach());
            }
            Ok(())
        };
        for _ in 0..40 {
            port.deliver_with(1 - rank, Delivery::new([3; 40_000]), &mut keep)?;
        }
        port.finish_with(keep)?;
        assert!(kept.len() == 40 && kept.iter().all(|payload| **payload == [3; 40_000]));
        Ok(())
    });
}

#[test]
fn a_pool_that_was_registered_and_dropped_is_unmapped() {
    // No other test maps so much in one piece.
    const BYTES: usize = 1500 << 20;
    let is_mapped = || {
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        let bounds = maps.lines().filter_map(|line| line.split_once(' ')?.0.split_once('-'));
        let address = |text| usize::from_str_radix(text, 16).unwrap();
        bounds.into_iter().any(|(start, end)| address(end) - address(start) >= BYTES)
    };
    let job = simulate(&calm(), 1, &Config::default(), |port| {
        port.register(&Pool::new(BYTES, 1)?)?;
        let was_mapped = is_mapped();
        port.poll(Some(Duration::from_secs(5)))?;
        Ok::<_, Error>([was_mapped, is_mapped()])
    });
    assert_eq!(job.unwrap().results, [Ok([true, false])]);
}

#[test]
fn a_port_that_spins_for_ever_closes() {
    let mut options = fabric_backends::Options::default();
    options.backend = fabric_backends::Backend::Local;
    options.config.ports = 2;
    options.config.spin = Duration::MAX;
    assert_eq!(fabric_backends::run(&options, |port| port.finish_with(ignore)), Ok(vec![(); 2]));
}

#[test]
fn counters_tell_what_was_sent_and_what_arrived() {
    let job = simulate(&Simulation::new(1), 2, &Config::default(), |port| {
        if port.info().index() == 0 {
            (0..100).try_for_each(|_| port.deliver_with(1, Delivery::new([1; 40_000]), echo))?;
            (0..50)
                .try_for_each(|_| port.deliver_with(1, Delivery::new([1; 8]).batched(), echo))?;
            port.call_with(1, Request::new("five."), echo)??;
        }
        port.finish_with(echo).map(|()| port.counters())
    });
    let [sender, receiver] =
        [0, 1].map(|rank| job.as_ref().unwrap().results[rank].clone().unwrap());
    assert_eq!((sender.sent, sender.received), (receiver.received, receiver.sent));
    assert_eq!(
        [sender.sent.deliveries, sender.sent.requests, sender.sent.bytes, sender.received.bytes],
        [150, 1, 4_000_405, 5]
    );
    assert!(
        sender.stalls > 0 && sender.first_contacts == 1 && receiver.peak_delivery_buffers > 0,
        "{sender:?} {receiver:?}"
    );
}

#[test]
fn a_port_that_is_alone_closes_with_its_own_messages_under_way() {
    passes(1, &Config::default(), |port, _| {
        port.request_with(0, Request::new(vec![0u8; 100_000]), ignore)?;
        port.call_with(0, Request::new(vec![0u8; 100_000]), echo)?.map(drop).map_err(Error::from)
    });
}
