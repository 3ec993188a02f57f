//! Memory stays bounded, and a program that keeps little does not die at a limit.

use std::cell::Cell;
use std::time::{Duration, Instant};

use fabric_backends::{Collectives, Config, Error, Lookup, Mailbox, Ordered, Outbox};

use crate::Outcome;
use crate::mixing::{MIB, ends, ends_with, receive_all};

/// How many messages of a mebibyte may have left their sender before a receive has taken them.
const MOST_AHEAD: usize = 8;

#[test]
fn a_lookup_with_long_values_answers_far_more_than_a_mailbox_may_hold() {
    const KEYS: u64 = 10_000;
    let mut config = Config::default();
    config.mailbox_bytes = 8 * MIB;
    ends_with(&config, |port, rank| {
        let mut right = 0;
        let take = |key: u64, value: [u64; 512]| right += u64::from(value == [key; 512]);
        let mut table = Lookup::new(port, |key: u64| [key; 512], take)?;
        (0..KEYS).try_for_each(|key| table.ask(port, 1 - rank, key, key))?;
        table.quiesce(port)?;
        assert_eq!(right, KEYS);
        Ok(())
    });
}

#[test]
fn items_that_trickle_to_a_member_that_computes_count_for_their_own_size() {
    const ITEMS: u64 = 20_000;
    ends(|port, rank| {
        let handled = Cell::new(0);
        let mut mailbox = Mailbox::new(port, |outbox: &mut Outbox<u64>, item| {
            handled.set(handled.get() + 1);
            if rank == 0 {
                outbox.send(1, item);
            }
            if rank == 0 && item < ITEMS {
                outbox.send(0, item + 1);
            }
        })?;
        if rank == 0 {
            mailbox.send(port, 0, 1)?;
            while handled.get() < ITEMS {
                mailbox.poll(port)?;
            }
        } else {
            port.sleep(Duration::from_secs(2));
        }
        mailbox.quiesce(port)?;
        assert_eq!(handled.get(), ITEMS);
        Ok(())
    });
}

#[test]
fn a_send_above_the_limit_is_refused_at_its_start_and_those_around_it_arrive() {
    let mut config = Config::default();
    config.message_bytes = MIB;
    ends_with(&config, |port, rank| {
        if rank == 1 {
            return receive_all(port, 400, 8000);
        }
        let mut sends = Vec::new();
        for index in 0..400 {
            if index == 399 {
                let refused = port.start_send(1, 0, vec![0u8; 2 * MIB]).map(drop);
                assert!(
                    matches!(refused, Err(Error::Usage(text)) if text.contains("MESSAGE_BYTES"))
                );
            }
            sends.push(port.start_send(1, 0, vec![index as u8; 8000])?);
        }
        sends.into_iter().try_for_each(|send| send.wait(port))
    });
}

#[test]
fn testing_another_receive_does_not_let_a_sender_run_ahead() {
    const MESSAGES: usize = 60;
    let sent = Cell::new(0);
    ends(|port, rank| {
        let mut items = vec![0u8; MIB];
        if rank == 1 {
            for _ in 0..MESSAGES {
                port.send(0, 0, &items)?;
                sent.set(sent.get() + 1);
            }
            return port.send(0, 1, &[7u8]);
        }
        let last = port.start_receive(1, 1, vec![0u8])?;
        for received in 0..MESSAGES {
            for _ in 0..10 {
                port.sleep(Duration::from_micros(500));
                last.is_ready(port)?;
            }
            assert!(sent.get() <= received + MOST_AHEAD, "{sent:?} for {received}");
            port.receive(1, 0, &mut items)?;
        }
        assert_eq!(last.wait(port)?, [7]);
        Ok(())
    });
}

#[test]
fn waiting_for_the_last_tag_leaves_the_messages_before_it_at_their_sender() {
    const MESSAGES: usize = 40;
    ends(|port, rank| {
        if rank == 0 {
            port.receive(1, 1, &mut [0u8])?;
            port.barrier()?;
            port.barrier()?;
            let mut items = vec![0u8; MIB];
            return (0..MESSAGES).try_for_each(|_| port.receive(1, 0, &mut items).map(drop));
        }
        let sends: Vec<_> =
            (0..MESSAGES).map(|_| port.start_send(0, 0, vec![0u8; MIB])).collect::<Outcome<_>>()?;
        port.start_send(0, 1, [7u8])?.wait(port)?;
        port.barrier()?;
        port.sleep(Duration::from_secs(1));
        let mut left = 0;
        for send in &sends {
            left += usize::from(send.is_ready(port)?);
        }
        assert!(left <= MOST_AHEAD, "{left} messages have left");
        port.barrier()?;
        sends.into_iter().try_for_each(|send| send.wait(port))
    });
}

#[test]
fn very_many_tags_are_received_in_reverse() {
    const TAGS: u32 = 200_000;
    /// In real time. A search through the queue for each receive would take minutes.
    const HANG: Duration = Duration::from_secs(60);
    let start = Instant::now();
    ends(|port, rank| {
        if rank == 1 {
            let sends: Vec<_> = (0..TAGS)
                .map(|tag| port.start_send(0, tag, tag.to_ne_bytes()))
                .collect::<Outcome<_>>()?;
            return sends.into_iter().try_for_each(|send| send.wait(port));
        }
        for tag in (0..TAGS).rev() {
            let mut item = [0];
            port.receive(1, tag, &mut item)?;
            assert_eq!(item, [tag]);
            assert!(start.elapsed() < HANG, "{tag} receives are left");
        }
        Ok(())
    });
}
