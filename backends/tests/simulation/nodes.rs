//! Jobs with several ranks on each node, and what they send between nodes.

use fabric_backends::{
    AnyPort, Collectives, Config, Mailbox, Statistics, Sum, Transport, simulate,
};

use crate::{Outcome, calm};

fn run(ranks: u32, ranks_on_node: u32, body: impl Fn(&mut AnyPort) -> Outcome) -> Statistics {
    let mut simulation = calm();
    simulation.ranks_on_node = ranks_on_node;
    let job = simulate(&simulation, ranks, &Config::default(), body).unwrap();
    assert!(job.results.iter().all(Result::is_ok), "{:?}", job.results);
    job.statistics
}

/// The messages and the bytes that one more call sends between nodes.
fn crossing(ranks: u32, ranks_on_node: u32, call: impl Fn(&mut AnyPort) -> Outcome) -> [u64; 2] {
    const CALLS: u64 = 8;
    let [few, more] = [1, 1 + CALLS]
        .map(|calls| run(ranks, ranks_on_node, |port| (0..calls).try_for_each(|_| call(port))));
    [
        more.messages_between_nodes - few.messages_between_nodes,
        more.bytes_between_nodes - few.bytes_between_nodes,
    ]
    .map(|added| added / CALLS)
}

#[test]
fn short_collectives_are_right_for_every_size_of_job_and_node() {
    for ranks in 3..22 {
        for ranks_on_node in 2..ranks.min(8) {
            run(ranks, ranks_on_node, |port| {
                let me = port.info().index() as u32;
                assert_eq!(port.all_gather(&[me])?, Vec::from_iter(0..ranks));
                assert_eq!(port.all_reduce(me, Sum)?, ranks * (ranks - 1) / 2);
                let node = port.split_by_node()?;
                assert_eq!(node.index() as u32, me % ranks_on_node);
                Ok(())
            });
        }
    }
}

#[test]
fn a_node_sends_one_message_a_round_of_a_short_reduction() {
    let all_reduce = |port: &mut AnyPort| port.all_reduce(1.0, Sum).map(drop);
    assert_eq!(crossing(64, 8, all_reduce)[0], 8 * 3);
    // Every rank would otherwise cross in three rounds or more.
    assert!(crossing(72, 12, all_reduce)[0] < 72 / 2);
}

#[test]
fn long_data_enters_each_node_once() {
    const BYTES: usize = 600_000;
    const NODES: u32 = 5;
    let least_bytes = u64::from(NODES - 1) * BYTES as u64;
    let broadcast = |port: &mut AnyPort| port.broadcast(8, &mut vec![0u8; BYTES]);
    let all_gather = |port: &mut AnyPort| port.all_gather(&[0u8; BYTES / 30]).map(drop);
    for bytes in [crossing(30, 30 / NODES, broadcast)[1], crossing(30, 30 / NODES, all_gather)[1]] {
        assert!((least_bytes..least_bytes * 101 / 100).contains(&bytes), "{bytes}");
    }
}

#[test]
fn an_item_of_a_large_jobs_mailbox_crosses_between_nodes_once() {
    const RANKS: usize = 300;
    type Item = [u64; 128];
    let statistics = run(RANKS as u32, 6, |port| {
        let mut received = 0;
        let mut mailbox = Mailbox::new(port, |_, _: Item| received += 1)?;
        (0..RANKS).try_for_each(|to| mailbox.send(port, to, [0; 128]))?;
        mailbox.quiesce(port)?;
        assert_eq!(received, RANKS);
        Ok(())
    });
    let once_bytes = (RANKS * RANKS * size_of::<Item>()) as u64;
    assert!(statistics.bytes_between_nodes < once_bytes * 11 / 10, "{statistics:?}");
}
