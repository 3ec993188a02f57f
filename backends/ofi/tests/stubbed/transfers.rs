//! How payloads and accesses travel: their route, their pieces and their flags.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use fabric_backends::{
    AnyPort, Blocking, Collectives, Delivery, Event, Pool, Request, Transport, Window, ignore,
};

use crate::stub::transfers::{
    DELIVERED_ATOMICS, EMULATES_READS, LARGEST_BYTES, OVERTAKEN, OVERTAKES, READS, REFUSED_READS,
};
use crate::{Case, Outcome, PASSING, is_rank};

const LIMIT_BYTES: usize = 100_000;
/// Around one piece and two, within a delivery's buffer and beyond it.
const SIZES: [usize; 6] =
    [LIMIT_BYTES - 1, LIMIT_BYTES, LIMIT_BYTES + 1, 2 * LIMIT_BYTES, 256 << 10, 1_000_003];

fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|index| ((index + len) % 251) as u8).collect()
}

/// Rank 1's adapter takes less than rank 0's.
fn limit_transfers() {
    LARGEST_BYTES.store(if is_rank(1) { LIMIT_BYTES } else { 3 * LIMIT_BYTES }, Relaxed);
}

/// Each of two ranks sends the other a delivery, a request and an answer of every size.
pub(crate) fn exchange_messages(port: &mut AnyPort, rank: u32) -> Outcome {
    let mut arrived = 0;
    let mut handle = |port: &mut AnyPort, event| -> Outcome {
        match event {
            Event::Delivery { tag, payload, .. } => {
                assert!(*payload == pattern(tag as usize));
                arrived += 1;
            }
            Event::Request { payload, responder, .. } => {
                port.respond(responder, payload[..].into())?
            }
            _ => {}
        }
        Ok(())
    };
    for len in SIZES {
        let bytes = pattern(len);
        port.deliver_with(1 - rank, Delivery::new(&bytes[..]).tag(len as u64), &mut handle)?;
        let room = Pool::new(len, 1)?.take_full().unwrap();
        for request in [Request::new(&bytes[..]), Request::new(&bytes[..]).answer_into(room)] {
            assert!(*port.call_with(1 - rank, request, &mut handle)?.unwrap() == bytes);
        }
    }
    port.finish_with(handle)?;
    assert_eq!(arrived, SIZES.len());
    port.begin()
}

/// Each of two ranks puts every size into the other's window, and gets it back.
pub(crate) fn put_and_get(port: &mut AnyPort, rank: u32) -> Outcome {
    let window = Window::<u8>::new(port, 1 << 20)?;
    for len in SIZES {
        let mut found = vec![0; len];
        window.put(port, 1 - rank as usize, 3, &pattern(len))?;
        window.get(port, 1 - rank as usize, 3, &mut found)?;
        assert!(found == pattern(len));
    }
    window.free(port)
}

fn move_everything(port: &mut AnyPort, rank: u32) -> Outcome {
    exchange_messages(port, rank)?;
    put_and_get(port, rank)
}

pub(crate) fn expect_reads<const ARE_READ: bool>(port: &mut AnyPort, rank: u32) -> Outcome {
    exchange_messages(port, rank)?;
    assert_eq!(READS.load(Relaxed) > 0, ARE_READ);
    Ok(())
}

/// A provider refuses an access until its target has accepted a connection, which a rank that computes does not do.
fn get_from_every_rank(port: &mut AnyPort, _: u32) -> Outcome {
    let window = Window::<u64>::new(port, 1)?;
    REFUSED_READS.store(0, Relaxed);
    (0..window.lens().len()).try_for_each(|member| window.get(port, member, 0, &mut [0]))?;
    assert_eq!(REFUSED_READS.load(Relaxed), 0);
    port.finish_with(ignore)
}

/// Rank 0 dawdles, so that it finds the packets of several peers at once.
fn flood_rank_zero(port: &mut AnyPort, rank: u32) -> Outcome {
    const DELIVERIES: usize = 200;
    const LEN: usize = 30_000;
    port.barrier()?;
    if rank != 0 {
        let bytes = pattern(LEN);
        for _ in 0..DELIVERIES {
            port.deliver_with(0, Delivery::new(&bytes[..]), ignore)?;
        }
        return port.finish_with(ignore);
    }
    let mut arrived = 0;
    port.finish_with(|_, event| -> Outcome {
        if let Event::Delivery { payload, .. } = event {
            assert!(*payload == pattern(LEN));
            arrived += 1;
            std::thread::sleep(Duration::from_micros(200));
        }
        Ok(())
    })?;
    assert_eq!(arrived, DELIVERIES * (port.info().ranks as usize - 1));
    assert!(OVERTAKEN.load(Relaxed) > 0);
    Ok(())
}

const LIMITED: Case = Case { prepare: limit_transfers, body: move_everything, ..PASSING };

pub(crate) const CASES: &[Case] = &[
    Case { name: "transfers_above_the_providers_limit_arrive_whole", ..LIMITED },
    Case {
        name: "transfers_above_the_providers_limit_arrive_whole_by_reads_and_among_refusals",
        variables: "FABRIC_PROVIDER=tcp;ofi_rxm FABRIC_FORCE=as-verbs,local-mr,eagain",
        ..LIMITED
    },
    Case {
        name: "transfers_above_the_providers_limit_arrive_whole_in_wildcard_receives",
        variables: "FABRIC_PROVIDER=tcp;ofi_rxm FABRIC_RECEIVE=wildcard FABRIC_FORCE=eagain",
        ..LIMITED
    },
    Case {
        name: "transfers_above_the_providers_limit_arrive_whole_by_probes",
        variables: "FABRIC_PROVIDER=tcp FABRIC_RECEIVE=probe FABRIC_FORCE=eagain",
        ..LIMITED
    },
    Case {
        name: "a_multi_receive_buffer_is_kept_until_its_slowest_message_has_arrived",
        ranks: 4,
        variables: "FABRIC_PROVIDER=tcp FABRIC_RECEIVE=multi-recv",
        prepare: || OVERTAKES.store(true, Relaxed),
        body: flood_rank_zero,
        ..PASSING
    },
    Case {
        name: "payloads_are_not_read_where_their_sender_would_have_to_serve_the_read",
        variables: "FABRIC_PROVIDER=tcp;ofi_rxm",
        body: expect_reads::<false>,
        ..PASSING
    },
    Case {
        name: "payloads_are_read_on_an_efa_device_with_rdma",
        variables: "FABRIC_PROVIDER=tcp FABRIC_FORCE=as-efa",
        body: expect_reads::<true>,
        ..PASSING
    },
    Case {
        name: "payloads_are_not_read_on_an_efa_device_without_rdma",
        variables: "FABRIC_PROVIDER=tcp FABRIC_FORCE=as-efa",
        prepare: || EMULATES_READS.store(true, Relaxed),
        body: expect_reads::<false>,
        ..PASSING
    },
    Case {
        name: "an_atomic_access_completes_only_once_its_target_can_see_it",
        variables: "FABRIC_PROVIDER=tcp;ofi_rxm",
        body: |port, rank| {
            let window = Window::<u64>::new(port, 1)?;
            assert_eq!(window.fetch_add(port, 1 - rank as usize, 0, 5)?, 0);
            assert_eq!(window.compare_swap(port, 1 - rank as usize, 0, 5, 7)?, 5);
            assert_eq!(DELIVERED_ATOMICS.load(Relaxed), 2);
            window.free(port)
        },
        ..PASSING
    },
    Case {
        name: "a_first_access_on_verbs_waits_for_no_connection",
        ranks: 5,
        variables: "FABRIC_PROVIDER=tcp;ofi_rxm FABRIC_FORCE=as-verbs",
        body: get_from_every_rank,
        ..PASSING
    },
];
