//! Programs that are correct on MPI end here too, whichever patterns they mix.

use std::cell::Cell;
use std::time::Duration;

use fabric_backends::{
    AnyPort, Blocking, Collectives, Config, Delivery, Mailbox, Ordered, Outbox, Sum, Transport,
    Window, ignore, simulate,
};

use crate::{Outcome, calm};

pub(crate) const MIB: usize = 1 << 20;

/// Runs two ranks, for a minute of virtual time at most.
pub(crate) fn ends_with(config: &Config, body: impl Fn(&mut AnyPort, usize) -> Outcome) {
    let mut simulation = calm();
    simulation.time_limit = Duration::from_secs(60);
    let job = simulate(&simulation, 2, config, |port| body(port, port.info().index()));
    assert_eq!(job.unwrap().results, [Ok(()), Ok(())]);
}

pub(crate) fn ends(body: impl Fn(&mut AnyPort, usize) -> Outcome) {
    ends_with(&Config::default(), body);
}

/// Receives messages of rank 0, each of which is filled with its number.
pub(crate) fn receive_all(port: &mut impl Transport, count: usize, len: usize) -> Outcome {
    let mut room = vec![0u8; len];
    for index in 0..count {
        assert_eq!(port.receive(0, 0, &mut room)?, len);
        assert!(room.iter().all(|&byte| byte == index as u8));
    }
    Ok(())
}

#[test]
fn small_sends_pass_a_receiver_that_waits_for_a_delivery() {
    ends(|port, rank| {
        if rank == 1 {
            port.wait()?;
            return receive_all(port, 2000, 1000);
        }
        (0..2000).try_for_each(|index| port.send(1, 0, &[index as u8; 1000]))?;
        port.deliver_with(1, Delivery::new(()), ignore)
    });
}

#[test]
fn sends_before_a_barrier_are_received_after_the_phase() {
    ends(|port, rank| {
        if rank == 0 {
            (0..25).try_for_each(|index| port.send(1, 0, &[index as u8; 40_000]))?;
        } else {
            port.sleep(Duration::from_millis(300));
        }
        port.barrier()?;
        port.finish_with(ignore)?;
        receive_all(port, 25 * rank, 40_000)
    });
}

#[test]
fn started_sends_move_while_their_sender_finishes() {
    for (count, len) in [(3, MIB), (100, 15_000), (400, 8000), (10_000, 8)] {
        ends(|port, rank| {
            if rank == 1 {
                receive_all(port, count, len)?;
                return port.finish_with(ignore);
            }
            let sends: Vec<_> = (0..count)
                .map(|index| port.start_send(1, 0, vec![index as u8; len]))
                .collect::<Outcome<_>>()?;
            port.finish_with(ignore)?;
            sends.into_iter().try_for_each(|send| send.wait(port))
        });
    }
}

#[test]
fn a_progress_thread_moves_started_sends_while_their_sender_computes() {
    const COMPUTING: Duration = Duration::from_secs(3);
    let mut config = Config::default();
    config.progress_thread = true;
    ends_with(&config, |port, rank| {
        if rank == 1 {
            let start = port.now();
            receive_all(port, 400, 8000)?;
            assert!(port.now() - start < COMPUTING / 2);
            return Ok(());
        }
        let sends: Vec<_> = (0..400)
            .map(|index| port.start_send(1, 0, vec![index as u8; 8000]))
            .collect::<Outcome<_>>()?;
        port.sleep(COMPUTING);
        sends.into_iter().try_for_each(|send| send.wait(port))
    });
}

#[test]
fn started_sends_arrive_though_their_sender_returns() {
    ends(|port, rank| match rank {
        0 => {
            (0..400).try_for_each(|index| port.start_send(1, 0, vec![index as u8; 8000]).map(drop))
        }
        _ => receive_all(port, 400, 8000),
    });
}

#[test]
fn posted_receives_take_their_messages_while_the_phase_ends() {
    ends(|port, rank| {
        let receives: Vec<_> = (0..3 * rank)
            .map(|_| port.start_receive(0, 0, vec![0u8; MIB]))
            .collect::<Outcome<_>>()?;
        port.barrier()?;
        (0..3 - 3 * rank).try_for_each(|_| port.send(1, 0, &vec![7u8; MIB]))?;
        port.finish_with(ignore)?;
        for receive in receives {
            assert!(receive.wait(port)? == vec![7; MIB]);
        }
        Ok(())
    });
}

#[test]
fn an_all_to_all_takes_items_of_a_mebibyte() {
    type Item = [[u64; 4096]; 32];
    ends(|port, rank| {
        let words = vec![rank as u64; 8 * MIB / 8];
        let part: &[Item] = bytemuck::cast_slice(&words);
        let received = port.all_to_all(&[part, part])?;
        assert_eq!((received.len(), received[7][0][0], received[8][31][4095]), (16, 0, 1));
        Ok(())
    });
}

#[test]
fn a_full_mailbox_does_not_block_a_collective() {
    const ITEMS: u64 = 600_000;
    ends(|port, rank| {
        let handled = Cell::new(0);
        let mut mailbox =
            Mailbox::new(port, |_: &mut Outbox<u64>, _| handled.set(handled.get() + 1))?;
        if rank == 0 {
            (0..ITEMS).try_for_each(|item| mailbox.send(port, 1, item))?;
        }
        assert_eq!(port.all_reduce(1, Sum)?, 2);
        mailbox.quiesce(port)?;
        assert_eq!(handled.get(), ITEMS * rank as u64);
        Ok(())
    });
}

#[test]
fn a_window_is_freed_between_sends_and_their_receives() {
    ends(|port, rank| {
        let window = Window::<u8>::new(port, 1)?;
        if rank == 0 {
            (0..25).try_for_each(|index| port.send(1, 0, &[index as u8; 40_000]))?;
        } else {
            port.sleep(Duration::from_millis(300));
        }
        window.free(port)?;
        receive_all(port, 25 * rank, 40_000)
    });
}

#[test]
fn a_port_sends_to_itself_before_it_receives() {
    for (count, len) in [(8, MIB), (30_000, 0)] {
        ends(|port, rank| {
            let count = count * (1 - rank);
            (0..count).try_for_each(|index| port.send(0, 0, &vec![index as u8; len]))?;
            receive_all(port, count, len)
        });
    }
}

#[test]
fn a_rank_that_is_late_for_a_broadcast_is_waited_for() {
    ends(|port, rank| {
        let mut items = [rank + 5];
        port.sleep(Duration::from_secs(35) * (1 - rank as u32));
        port.broadcast(0, &mut items)?;
        assert_eq!(items, [5]);
        Ok(())
    });
}
