//! The cases for mailboxes, collectives and ordered messages.

use fabric_backends::{AnyPort, Collectives, Mailbox, Ordered, Sum, Transport};

use crate::support::*;

/// The simulation checks the patterns in depth. This is for what only a real fabric does to their large transfers.
pub(crate) fn patterns_work_between_ports(port: &mut AnyPort) -> Outcome {
    let me = port.info().index();
    let members = port.info().members();
    let mut sums = vec![0.1 * me as f64; 400_000];
    port.all_reduce_each(&mut sums, Sum)?;
    let expected = if members == 3 { 0.1 + 0.2 } else { (0.1 + (0.2 + 0.1 * 3.0)) + (0.4 + 0.5) };
    assert!(sums.iter().all(|&sum| sum == expected), "{}", sums[0]);

    let mut arrived = 0;
    let mut mailbox = Mailbox::new(port, |out, hops: u64| {
        arrived += 1;
        if hops > 0 {
            out.send((me + 1) % members, hops - 1);
        }
    })?;
    (0..10_000 * members).try_for_each(|item| mailbox.send(port, item % members, 2))?;
    mailbox.quiesce(port)?;
    assert_eq!(arrived, 30_000 * members);
    finish(port, &mut unexpected)
}

/// The sizes travel in a packet, in fragments, in a burst on TCP, by one rendezvous, and in chunks.
pub(crate) fn ordered_messages_of_every_size_arrive_whole(port: &mut AnyPort) -> Outcome {
    let (all, me) = everyone(port);
    let next = (me + 1) % all.len();
    let last = (me + all.len() - 1) % all.len();
    for len in [100, 12_001, 150_001, 400_001, 2_200_001] {
        let own = payload(all[me], len);
        let started = port.start_receive(last, 1, Vec::new())?;
        let mut room = vec![0; len];
        port.send_receive(0, (next, &own[..]), (last, &mut room))?;
        check(all[last], len, &room);

        port.send(next, 1, &own)?;
        check(all[last], len, &started.wait(port)?);

        room.fill(0);
        port.send(next, 0, &own)?;
        port.receive(last, 0, &mut room)?;
        check(all[last], len, &room);
    }
    finish(port, &mut unexpected)
}

/// These slices are long enough to be lent to any fabric that takes them.
pub(crate) fn a_long_slice_can_be_changed_as_soon_as_its_call_returns(
    port: &mut AnyPort,
) -> Outcome {
    const BYTES: usize = 2_200_001;
    let (all, me) = everyone(port);
    let next = (me + 1) % all.len();
    let last = (me + all.len() - 1) % all.len();
    let own = payload(all[me], BYTES);
    let mut room = vec![0; BYTES];
    let mut sent = own.to_vec();
    let mut send_and_spoil = |send: &mut dyn FnMut(&[u8]) -> Outcome| {
        sent.copy_from_slice(&own);
        send(&sent).map(|()| sent.fill(0))
    };
    for _ in 0..2 {
        send_and_spoil(&mut |sent| {
            port.send_receive(0, (next, sent), (last, &mut room)).map(drop)
        })?;
        check(all[last], BYTES, &room);
        room.fill(0);

        // A chain, so that each receiver waits before its message comes.
        if me > 0 {
            port.receive(last, 1, &mut room)?;
            check(all[last], BYTES, &room);
        }
        if next > 0 {
            send_and_spoil(&mut |sent| port.send(next, 1, sent))?;
        }

        send_and_spoil(&mut |sent| {
            let mut parts = vec![&sent[..0]; all.len()];
            parts[next] = sent;
            port.all_to_all(&parts).map(|received| check(all[last], BYTES, &received))
        })?;
    }
    finish(port, &mut unexpected)
}
