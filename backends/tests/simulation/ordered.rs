//! Ordered messages.

use std::time::Duration;

use fabric_backends::{
    AnyPort, Collectives, Config, Error, Ordered, Simulation, Transport, simulate,
};

use crate::{Outcome, calm, passes, seeds};

#[test]
fn messages_of_one_tag_keep_their_order_whatever_their_sizes() {
    let len = |number: u32| [1, 20_000, 0, 3000][number as usize % 4];
    passes(3, &Config::default(), |port, rank| {
        if rank > 0 {
            return (0..150).try_for_each(|number| {
                port.send(0, number % 3, &vec![number + rank; len(number)])
            });
        }
        let mut room = vec![0u32; 20_000];
        for (from, tag) in [(2, 2), (1, 0), (2, 0), (1, 2), (1, 1), (2, 1)] {
            for number in (tag..150).step_by(3) {
                let count = port.receive(from, tag, &mut room)?;
                assert!(room[..count] == vec![number + from as u32; len(number)]);
            }
        }
        Ok(())
    });
}

#[test]
fn receives_match_in_the_order_that_they_were_started_and_move_during_a_collective() {
    passes(2, &Config::default(), |port, rank| {
        let other = 1 - rank as usize;
        let sends = (0..40u8)
            .map(|number| port.start_send(other, 0, vec![number; 100_000]))
            .collect::<Result<Vec<_>, _>>()?;
        let receives = (0..40)
            .map(|_| port.start_receive(other, 0, Vec::<u8>::new()))
            .collect::<Result<Vec<_>, _>>()?;
        if rank == 0 {
            port.barrier()?;
        }
        for (number, receiving) in receives.into_iter().enumerate().rev() {
            assert!(receiving.wait(port)? == vec![number as u8; 100_000]);
        }
        if rank == 1 {
            port.barrier()?;
        }
        sends.into_iter().try_for_each(|sending| sending.wait(port))
    });
}

#[test]
fn a_message_that_does_not_fit_is_refused_and_kept() {
    passes(1, &Config::default(), |port, _| {
        port.send(0, 7, &[1u8, 2, 3])?;
        assert!(
            port.receive(0, 7, &mut [0u8; 2])
                .unwrap_err()
                .to_string()
                .contains("3 bytes from rank 0 does not fit the 2")
        );
        assert!(
            port.receive(0, 7, &mut [0u16; 2])
                .unwrap_err()
                .to_string()
                .contains("no whole number of `u16`")
        );
        let mut room = [0u8; 4];
        assert_eq!(port.send_receive(7, (0, &[9]), (0, &mut room))?, 3);
        assert_eq!(room, [1, 2, 3, 0]);
        assert_eq!(port.receive(0, 7, &mut room)?, 1);
        Ok(())
    });
}

#[test]
fn a_sender_waits_for_a_receiver_that_is_megabytes_behind() {
    let job = simulate(&calm(), 3, &Config::default(), |port| {
        match port.info().index() {
            0 => {
                port.receive::<u8>(2, 0, &mut [])?;
                let backlog_bytes = port.counters().received.bytes;
                assert!(backlog_bytes < 4 << 20, "{backlog_bytes}");
                (0..20_000).try_for_each(|_| port.receive(1, 0, &mut [0u8; 1000]).map(drop))?;
            }
            1 => (0..20_000).try_for_each(|_| port.send(0, 0, &[0u8; 1000]))?,
            _ => {
                port.sleep(Duration::from_secs(5));
                port.send::<u8>(0, 0, &[])?;
            }
        }
        Ok::<_, Error>(())
    });
    assert_eq!(job.unwrap().results, [Ok(()), Ok(()), Ok(())]);
}

#[test]
fn a_burst_of_sends_leaves_before_its_sender_computes() {
    // That is more than a window.
    const BURST: usize = 300;
    let job = simulate(&calm(), 2, &Config::default(), |port| {
        if port.info().index() == 0 {
            port.barrier()?;
            (0..BURST).try_for_each(|_| port.send(1, 0, &[0u8; 1000]))?;
            port.sleep(Duration::from_secs(1));
            return Ok(());
        }
        port.barrier()?;
        let start = port.now();
        (0..BURST).try_for_each(|_| port.receive(0, 0, &mut [0u8; 1000]).map(drop))?;
        assert!(port.now() - start < Duration::from_millis(50), "{:?}", port.now() - start);
        Ok::<_, Error>(())
    });
    assert_eq!(job.unwrap().results, [Ok(()), Ok(())]);
}

#[test]
fn a_halo_is_exchanged_with_no_neighbour_past_the_edge() {
    passes(3, &Config::default(), |port, rank| {
        let grid = fabric_backends::Grid::new(port, [0], fabric_backends::Periodic::No)?;
        let mut ghost = [9];
        let count = port.send_receive(
            0,
            (grid.neighbour([1]), &[rank]),
            (grid.neighbour([-1]), &mut ghost),
        )?;
        assert_eq!((count, ghost), if rank == 0 { (0, [9]) } else { (1, [rank - 1]) });
        Ok(())
    });
}

#[test]
fn long_data_moves_from_slice_to_slice_with_no_copy() {
    const BYTES: usize = 3 << 20;
    type Call = fn(&mut AnyPort, usize, &mut [u8]) -> Outcome;
    let ping_pong: Call = |port, other, room| {
        if other == 1 {
            port.send(other, 0, room)?;
        }
        port.receive(other, 0, room)?;
        if other == 0 { port.send(other, 0, room) } else { Ok(()) }
    };
    let halo: Call =
        |port, other, room| port.send_receive(0, (other, &vec![1; BYTES]), (other, room)).map(drop);
    let broadcasts: Call = |port, _, room| (0..2).try_for_each(|root| port.broadcast(root, room));
    let all_gather: Call = |port, _, room| port.all_gather(room).map(drop);
    let started: Call = |port, other, room| {
        let receiving = port.start_receive(other, 0, Vec::<u8>::new())?;
        port.send(other, 0, room)?;
        receiving.wait(port).map(drop)
    };
    // A started receive may not be polled, so it invites no loan.
    let lent_to_blocking = [ping_pong, halo, broadcasts, all_gather].map(|call| (call, true));
    for (call, is_lent) in lent_to_blocking.into_iter().chain([(started, false)]) {
        let job = simulate(&calm(), 2, &Config::default(), |port| {
            call(port, 1 - port.info().index(), &mut vec![1; BYTES])
        });
        let job = job.unwrap();
        assert_eq!(job.results, [Ok(()), Ok(())]);
        // The first chunks of a collective may come while their receiver is still in its first exchange.
        assert!(job.statistics.uncopied_bytes >= 2 * BYTES as u64 * 9 / 10, "{:?}", job.statistics);
        let lent_share = job.statistics.lent_bytes as f64 / (2 * BYTES) as f64;
        assert!(if is_lent { lent_share > 0.99 } else { lent_share == 0.0 }, "{lent_share}");
    }
}

/// Several chunks, of which the last is short. Its items straddle their bounds.
fn long_message(number: u32) -> Vec<[u32; 3]> {
    (0..180_000 + number).map(|index| [index, number, !index]).collect()
}

#[test]
fn a_message_in_chunks_is_one_message_to_every_kind_of_receive() {
    passes(2, &Config::default(), |port, rank| {
        if rank == 0 {
            port.receive::<u8>(1, 1, &mut [])?;
            return (0..6).try_for_each(|number| {
                port.send(1, 0, &long_message(number))?;
                port.send(1, 0, &[number])
            });
        }
        let early = port.start_receive(0, 0, vec![[0u32; 3]; 7])?;
        port.send::<u8>(0, 1, &[])?;
        let mut room = vec![[0u32; 3]; 200_000];
        for number in 0..6 {
            match number {
                0 => {}
                1 => drop(port.start_receive(0, 0, Vec::<u32>::new())?),
                2 => {
                    let error =
                        port.start_receive(0, 0, Vec::<f32>::new())?.wait(port).unwrap_err();
                    assert!(
                        error.to_string().contains("2160024 bytes has items of `u32`"),
                        "{error}"
                    );
                }
                3 => {
                    port.sleep(Duration::from_secs(1));
                    let late = port.start_receive(0, 0, room.clone())?;
                    assert!(late.wait(port)? == long_message(number));
                }
                _ => {
                    let error = port.receive(0, 0, &mut room[..100_000]).unwrap_err();
                    assert!(error.to_string().contains("does not fit the 1200000"), "{error}");
                    let count = port.receive(0, 0, &mut room)?;
                    assert!(room[..count] == long_message(number));
                }
            }
            let mut after = [u32::MAX];
            port.receive(0, 0, &mut after)?;
            assert_eq!(after, [number]);
        }
        assert!(early.wait(port)? == long_message(0));
        Ok(())
    });
}

#[test]
fn two_messages_in_chunks_need_no_receive_and_a_third_waits_for_one() {
    let job = simulate(&calm(), 2, &Config::default(), |port| {
        let mut items = vec![1u8; 5 << 20];
        if port.info().index() == 1 {
            port.barrier()?;
            port.sleep(Duration::from_secs(3));
            return (0..3).try_for_each(|_| port.receive(0, 0, &mut items).map(drop));
        }
        (0..2).try_for_each(|_| port.send(1, 0, &items))?;
        assert!(port.flush()?);
        port.barrier()?;
        let start = port.now();
        port.send(1, 0, &items)?;
        assert!(port.now() - start > Duration::from_secs(2));
        Ok(())
    });
    assert_eq!(job.unwrap().results, [Ok(()), Ok(())]);
}

#[test]
fn an_exchange_of_chunks_does_not_wait_for_an_answer_that_needs_them_all() {
    passes(2, &Config::default(), |port, rank| {
        let mut room = vec![[0u32; 3]; 180_000];
        if rank == 1 {
            port.receive(0, 0, &mut room)?;
            return port.send(0, 0, &room);
        }
        port.send_receive(0, (1, &long_message(0)), (1, &mut room))?;
        assert!(room == long_message(0));
        Ok(())
    });
}

#[test]
fn a_slow_source_does_not_hold_up_the_target_of_an_exchange() {
    // Under these seeds a payload moves only while its sender polls.
    [3, 7, 11, 15, 19, 23].into_iter().for_each(exchange_past_a_slow_source);
}

fn exchange_past_a_slow_source(seed: u64) {
    let mut simulation = Simulation::new(seed);
    simulation.slow = Some((0, Duration::from_secs(2)));
    let job = simulate(&simulation, 3, &Config::default(), |port| {
        let mut room = vec![[0u32; 3]; 180_000];
        let rank = port.info().index();
        if rank == 0 {
            // The first two fill the receiver, so the third stays here until it is matched.
            for tag in [2, 2, 0] {
                drop(port.start_send(1, tag, long_message(0))?);
            }
            port.send::<u8>(1, 1, &[])?;
            port.sleep(Duration::from_secs(20));
        } else if rank == 1 {
            port.receive::<u8>(0, 1, &mut [])?;
            let start = port.now();
            port.send_receive(0, (2, &long_message(0)), (0, &mut room))?;
            (0..2).try_for_each(|_| port.receive(0, 2, &mut room).map(drop))?;
            return Ok(start);
        } else {
            port.receive(1, 0, &mut room)?;
        }
        Ok::<_, Error>(port.now())
    });
    let times: Vec<_> = job.unwrap().results.into_iter().map(Result::unwrap).collect();
    let taken = times[2] - times[1];
    assert!(taken < Duration::from_millis(500), "seed {seed}: {taken:?}");
}

#[test]
fn a_receiver_holds_no_more_of_many_messages_in_chunks_than_of_whole_ones() {
    let items = vec![1u8; 40 << 20];
    let job = simulate(&calm(), 11, &Config::default(), |port| {
        if port.info().index() > 0 {
            return port.send(0, 0, &items);
        }
        port.sleep(Duration::from_secs(5));
        let held_bytes = port.counters().received.bytes;
        assert!((200 << 20..300 << 20).contains(&held_bytes), "{held_bytes}");
        let mut room = items.clone();
        (1..11).try_for_each(|from| port.receive(from, 0, &mut room).map(drop))
    });
    assert!(job.unwrap().results.iter().all(Result::is_ok));
}

#[test]
fn a_receive_gets_its_slice_back_whenever_its_sender_dies() {
    for seed in seeds() {
        let mut simulation = Simulation::new(seed);
        simulation.kill = Some((1, Duration::from_micros(seed * seed % 20_000)));
        let job = simulate(&simulation, 2, &Config::default(), |port| -> Outcome {
            let other = 1 - port.info().index();
            loop {
                port.send_receive(0, (other, &[1u8; 70_000]), (other, &mut vec![0; 70_000]))?;
            }
        });
        let result = &job.unwrap().results[0];
        assert!(matches!(result, Err(Error::PeerLost { .. })), "seed {seed}: {result:?}");
    }
}
