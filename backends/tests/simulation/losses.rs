//! A program gets the right result, or an error that says what went wrong.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use fabric_backends::{
    AnyPort, Blocking, Channel, Collectives, Config, Delivery, Error, Event, Mailbox, Ordered,
    Outbox, Request, Sum, Transport, Window, ignore, simulate,
};

use crate::{Outcome, calm, discard, passes};

/// Checks that some rank's error has all these words.
fn fails(ranks: u32, words: &[&str], body: impl Fn(&mut AnyPort, usize) -> Outcome) {
    let mut simulation = calm();
    simulation.time_limit = Duration::from_secs(60);
    let job =
        simulate(&simulation, ranks, &Config::default(), |port| body(port, port.info().index()));
    let errors: Vec<_> = job
        .unwrap()
        .results
        .into_iter()
        .filter_map(Result::err)
        .map(|error| error.to_string())
        .collect();
    assert!(errors.iter().any(|error| words.iter().all(|word| error.contains(word))), "{errors:?}");
}

/// Runs `$call` with a type `Item` of so many words. Within one function all such types have one name, as in two
/// versions of a program.
macro_rules! with_item_of {
    ($words:expr, $call:expr) => {{
        #[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
        #[repr(transparent)]
        struct Item([[u64; $words]; 1]);
        $call
    }};
}

#[test]
fn a_window_is_refused_if_its_items_differ_only_in_size() {
    fails(2, &["Item", "65536", "131072"], |port, rank| match rank {
        0 => with_item_of!(8192, Window::<Item>::new(port, 1).map(drop)),
        _ => with_item_of!(16384, Window::<Item>::new(port, 1).map(drop)),
    });
}

#[test]
fn a_mailbox_is_refused_if_its_items_differ_only_in_size() {
    fn exchange<T: bytemuck::Pod>(port: &mut AnyPort, to: usize) -> Outcome {
        let mut mailbox = Mailbox::new(port, |_: &mut Outbox<T>, _| {})?;
        (0..10).try_for_each(|_| mailbox.send(port, to, T::zeroed()))?;
        mailbox.quiesce(port)
    }
    fails(2, &["Item", "8 bytes", "16 bytes"], |port, rank| match rank {
        0 => with_item_of!(1, exchange::<Item>(port, 1)),
        _ => with_item_of!(2, exchange::<Item>(port, 0)),
    });
}

/// Sends six copies of an item to rank 1, which must get them unchanged.
fn send_serialized<T>(port: &mut AnyPort, rank: usize, item: T) -> Outcome
where
    T: Clone + PartialEq + serde::Serialize + serde::de::DeserializeOwned,
{
    let mut mailbox = Mailbox::serialized(port, |_, arrived: T| assert!(arrived == item))?;
    if rank == 0 {
        (0..6).try_for_each(|_| mailbox.send(port, 1, item.clone()))?;
    }
    mailbox.quiesce(port)
}

#[test]
fn an_item_whose_field_is_not_written_is_refused_by_that_name() {
    #[derive(Clone, PartialEq, serde::Serialize, serde::Deserialize)]
    struct Item {
        id: u32,
        #[serde(skip_serializing_if = "Option::is_none")]
        note: Option<u32>,
    }
    fails(2, &["Item", "`note` is skipped"], |port, rank| {
        send_serialized(port, rank, Item { id: 1, note: None })
    });
}

#[test]
fn a_field_that_is_not_read_is_never_taken_for_the_next_item() {
    #[derive(Clone, PartialEq, serde::Serialize, serde::Deserialize)]
    struct Item {
        id: u32,
        #[serde(skip_deserializing)]
        cache: u32,
    }
    fails(2, &["Item", "cannot be read"], |port, rank| {
        send_serialized(port, rank, Item { id: 1, cache: 0 })
    });
}

#[test]
fn an_ordered_message_of_another_type_is_refused() {
    fails(2, &["f64", "i32"], |port, rank| match rank {
        0 => port.send(1, 0, &[1f64, 2.0]),
        _ => port.receive(0, 0, &mut [0i32; 4]).map(drop),
    });
}

#[test]
fn bytes_match_any_type_and_an_array_matches_its_items() {
    passes(1, &Config::default(), |port, _| {
        port.send(0, 0, &[1u8, 0, 0, 0])?;
        port.send(0, 0, &[[2u32, 3]])?;
        port.send(0, 0, &[4u32])?;
        let mut words = [0u32; 3];
        port.receive(0, 0, &mut words[..1])?;
        port.receive(0, 0, &mut words[1..])?;
        assert_eq!(words, [u32::from_ne_bytes([1, 0, 0, 0]), 2, 3]);
        assert_eq!(port.receive(0, 0, &mut [0u8; 4])?, 4);
        Ok(())
    });
}

#[test]
fn a_panic_in_a_reduction_fails_the_job() {
    fails(4, &["panicked"], |port, rank| {
        let add = |a: u32, b: u32| {
            assert!(rank >= 2);
            a + b
        };
        _ = catch_unwind(AssertUnwindSafe(|| port.all_reduce(1000, add)));
        port.all_reduce(1u32, Sum).map(drop)
    });
}

#[test]
fn a_collective_that_one_rank_had_refused_is_not_matched_with_its_next() {
    fails(2, &["reduce"], |port, rank| {
        _ = port.reduce(if rank == 0 { 9 } else { 0 }, 1000, Sum);
        let sum = port.reduce(0, 1, Sum)?;
        assert!(sum.is_none_or(|sum| sum == 2), "{sum:?}");
        Ok(())
    });
}

#[test]
fn ordered_messages_on_two_channels_stay_apart() {
    const LIBRARY: Channel = Channel::named("library");
    passes(2, &Config::default(), |port, rank| {
        if rank == 0 {
            port.on(LIBRARY)?.send(1, 0, &[1])?;
            return port.send(1, 0, &[2]);
        }
        let mut items = [0; 2];
        port.receive(0, 0, &mut items[..1])?;
        port.on(LIBRARY)?.receive(0, 0, &mut items[1..])?;
        assert_eq!(items, [2, 1]);
        Ok(())
    });
}

#[test]
fn the_items_of_a_dropped_mailbox_are_reported_and_never_reach_the_next() {
    fails(2, &["mailbox", "dropped"], |port, rank| {
        let mut first = Mailbox::new(port, |_: &mut Outbox<u64>, _| {})?;
        if rank == 0 {
            (0..5).try_for_each(|item| first.send(port, 1, item))?;
            first.poll(port)?;
        }
        drop(first);
        Mailbox::new(port, |_: &mut Outbox<u64>, item| panic!("{item} has strayed"))?.quiesce(port)
    });
}

#[test]
fn a_delivery_to_a_rank_that_has_returned_is_reported() {
    fails(2, &["lost a delivery"], |port, rank| {
        if rank == 1 {
            return Ok(());
        }
        port.deliver_with(1, Delivery::new(()), ignore)?;
        port.finish_with(ignore)
    });
}

#[test]
fn a_sum_of_nans_has_the_same_bits_everywhere() {
    passes(2, &Config::default(), |port, rank| {
        let sum = port.all_reduce(if rank == 0 { f64::NAN } else { -f64::NAN }, Sum)?;
        let all = port.all_gather(&[sum.to_bits()])?;
        assert_eq!(all[0], all[1]);
        Ok(())
    });
}

#[test]
fn a_barrier_ends_the_puts_that_were_started_before_it() {
    const LEN: usize = 1 << 20;
    passes(2, &Config::default(), |port, rank| {
        let window = Window::<u8>::new(port, LEN)?;
        if rank == 0 {
            window.start_put(port, 1, 0, &vec![7; LEN])?;
        }
        port.barrier()?;
        let mut last = [0];
        window.get(port, 1, LEN - 1, &mut last)?;
        assert_eq!(last, [7]);
        window.free(port)
    });
}

#[test]
fn the_size_of_a_buffer_does_not_limit_a_delivery() {
    let mut config = Config::default();
    config.delivery_bytes = 1 << 20;
    passes(1, &config, |port, _| {
        port.deliver_with(0, Delivery::new(vec![0u8; 2 << 20]), ignore)?;
        port.finish_with(discard)?;
        assert_eq!(port.counters().received.bytes, 2 << 20);
        Ok(())
    });
}

#[test]
fn receives_that_wait_for_each_other_are_named_with_their_line() {
    fails(
        2,
        &["the job is deadlocked", "`receive` from rank 1 with tag 4711", file!()],
        |port, rank| port.receive(1 - rank, 4711, &mut [0u8]).map(drop),
    );
}

/// Checks that a wake outlasts `wait`, in which rank 0 waits for rank 1, and ends the next poll.
fn check_wake_outlasts(wait: fn(&mut AnyPort) -> Outcome) {
    const TIMEOUT: Duration = Duration::from_secs(2);
    passes(2, &Config::default(), |port, rank| {
        port.waker().wake();
        port.sleep(Duration::from_millis(300) * rank);
        wait(port)?;
        let start = port.now();
        assert!(port.poll(Some(TIMEOUT))?.is_none());
        assert!(port.now() - start < TIMEOUT / 2);
        Ok(())
    });
}

fn poll_without_waiting(port: &mut AnyPort) -> Outcome {
    port.poll(Some(Duration::ZERO)).map(|event| assert!(event.is_none()))
}

#[test]
fn a_wake_outlasts_a_barrier() {
    check_wake_outlasts(|port| port.barrier());
}

#[test]
fn a_wake_outlasts_a_mailbox_whose_closure_polls() {
    check_wake_outlasts(|port| {
        Mailbox::new(port, |_, _: u8| ())?.quiesce_with(port, poll_without_waiting)
    });
}

#[test]
fn a_wake_outlasts_a_call_whose_handler_polls() {
    check_wake_outlasts(|port| {
        let me = port.info().address;
        let answer = port.call_with(me, &[0u8][..], |port, event| {
            let Event::Request { responder, .. } = event else { unreachable!("{event:?}") };
            poll_without_waiting(port)?;
            port.respond(responder, ().into())
        });
        Ok(answer?.map(drop)?)
    });
}

#[test]
fn a_mistake_that_fails_the_port_is_not_reported_as_a_harmless_one() {
    let job = simulate(&calm(), 2, &Config::default(), |port| {
        let mut items = vec![0u32; 1 + port.info().index()];
        let mistake = port.all_reduce_each(&mut items, Sum).unwrap_err();
        assert!(port.poll(Some(Duration::ZERO)).is_err());
        Err::<(), _>(mistake)
    });
    for result in job.unwrap().results {
        assert!(matches!(result, Err(Error::Aborted(_) | Error::PeerLost { .. })), "{result:?}");
    }
}

#[test]
fn a_started_send_keeps_the_type_of_its_items() {
    fails(2, &["i64", "f64"], |port, rank| match rank {
        0 => port.start_send(1, 0, vec![1i64])?.wait(port),
        _ => port.receive(0, 0, &mut [0f64]).map(drop),
    });
}

#[test]
fn two_splits_with_the_same_members_start_their_collectives_in_any_order() {
    passes(2, &Config::default(), |port, rank| {
        let twins = [(port.split(0, 0)?, 1), (port.start_split(0, 0)?.wait(port)?, 100)];
        let order = if rank == 0 { [0, 1] } else { [1, 0] };
        let mut sums = Vec::new();
        for (group, value) in order.map(|index| &twins[index]) {
            sums.push((group.over(port).start_all_reduce(*value, Sum)?, 2 * value));
        }
        for (sum, expected) in sums {
            assert_eq!(sum.wait(port)?, expected);
        }
        Ok(())
    });
}

#[test]
fn a_split_by_node_is_not_taken_for_another_split() {
    fails(2, &["`split_by_node`", "`split`", file!()], |port, rank| match rank {
        0 => port.split_by_node().map(drop),
        _ => port.split(0, 0).map(drop),
    });
}

#[test]
fn blocking_sends_that_wait_for_each_other_name_the_bound() {
    fails(2, &["deadlocked", "buffers no more than 2 MiB"], |port, rank| {
        (0..9).try_for_each(|_| port.send(1 - rank, 0, &vec![0u8; 1 << 20]))
    });
}

#[test]
fn a_request_whose_asker_has_closed_still_reaches_its_server() {
    passes(2, &Config::default(), |port, rank| {
        if rank == 0 {
            return port.request_with(1, Request::new(vec![7u8; 100_000]), ignore).map(drop);
        }
        port.sleep(Duration::from_secs(1));
        assert!(matches!(port.wait()?, Event::Request { payload, .. } if *payload == [7; 100_000]));
        Ok(())
    });
}
