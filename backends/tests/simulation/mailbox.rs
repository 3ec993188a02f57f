//! Mailboxes and lookups.

use std::cell::Cell;
use std::time::Duration;

use fabric_backends::{
    AnyPort, Collectives, Config, Error, Lookup, Mailbox, Outbox, Simulation, Sum, Transport,
    simulate,
};
use fastrand::Rng;

use crate::{Outcome, calm, passes};

/// Each item causes two more at random members, until its depth is used up.
fn tree_of_items(port: &mut AnyPort, depth: u64) -> Outcome {
    let members = port.info().members();
    let handled = Cell::new(0);
    let mut random = Rng::with_seed(port.info().index() as u64);
    let mut mailbox = Mailbox::new(port, |out, left: u64| {
        handled.set(handled.get() + 1);
        (0..2).filter(|_| left > 0).for_each(|_| out.send(random.usize(..members), left - 1));
    })?;
    for round in 1..=2 {
        if port.info().index() == members - 1 {
            mailbox.send(port, 0, depth)?;
        }
        mailbox.quiesce(port)?;
        assert_eq!(port.all_reduce(handled.get(), Sum)?, round * ((2u64 << depth) - 1));
    }
    Ok(())
}

#[test]
fn handlers_send_to_any_depth_and_the_mailbox_is_used_again() {
    let mut config = Config::default();
    config.ports = 2;
    passes(3, &config, |port, _| tree_of_items(port, 15));
    passes(2, &Config::default(), |port, rank| {
        let mut last = 0;
        let mut chain = Mailbox::new(port, |out, step: usize| {
            last = step;
            if step < 5000 {
                out.send(step / 3 % 2, step + 1);
            }
        })?;
        chain.send(port, 0, 5000 * rank as usize)?;
        chain.quiesce(port)?;
        assert_eq!(port.all_reduce(last, usize::max)?, 5000);
        Ok(())
    });
}

#[test]
fn items_find_their_way_over_a_grid_with_a_short_last_row() {
    for seed in 0..4 {
        let job = simulate(&Simulation::new(seed), 275, &Config::default(), |port| {
            tree_of_items(port, 11)
        });
        assert!(job.unwrap().results.iter().all(Result::is_ok), "seed {seed}");
    }
}

#[test]
fn uniform_traffic_in_a_large_job_needs_few_peers_and_fills_its_batches() {
    let job = simulate(&calm(), 400, &Config::default(), |port| {
        let mut random = Rng::with_seed(port.info().index() as u64);
        let mut mailbox = Mailbox::new(port, |_, _: u64| {})?;
        (0..40_000).try_for_each(|_| mailbox.send(port, random.usize(..400), 0))?;
        mailbox.quiesce(port).map(|()| port.counters())
    });
    let job = job.unwrap();
    let counters: Vec<_> = job.results.into_iter().map(Result::unwrap).collect();
    // Beside its row and column, a member has its neighbours in the tree of the phase.
    assert!(counters.iter().all(|port| port.first_contacts <= 2 * 20 + 9));
    let bytes: u64 = counters.iter().map(|port| port.sent.bytes).sum();
    assert!(bytes / job.statistics.messages >= 2000, "{bytes} bytes in {:?}", job.statistics);
}

#[test]
fn every_member_floods_one_that_is_slow_within_a_small_limit() {
    let mut config = Config::default();
    config.mailbox_bytes = 2 << 20;
    for (ranks, items) in [(3, 1_000_000), (289, 30_000)] {
        let job = simulate(&calm(), ranks, &config, |port| {
            let mut handled = 0;
            let mut mailbox = Mailbox::new(port, |_, _: u64| handled += 1)?;
            if port.info().index() == 0 {
                port.sleep(Duration::from_secs(1));
            }
            (0..items).try_for_each(|item| mailbox.send(port, 0, item))?;
            mailbox.quiesce(port).map(|()| handled)
        });
        assert_eq!(job.unwrap().results[0], Ok(u64::from(ranks) * items));
    }
}

#[test]
fn a_handler_that_sends_without_end_fails_the_job_by_the_limits_name() {
    let mut config = Config::default();
    config.mailbox_bytes = 1 << 20;
    let job = simulate(&calm(), 3, &config, |port| {
        let mut mailbox = Mailbox::new(port, |out, _: u64| (0..3).for_each(|to| out.send(to, 0)))?;
        mailbox.send(port, 0, 0)?;
        mailbox.quiesce(port)
    });
    for result in job.unwrap().results {
        assert!(result.unwrap_err().to_string().contains("`Config::mailbox_bytes` = 1048576"));
    }
}

/// Each of two ranks floods another mailbox, so each waits in one that the other is not serving.
fn flood_two_mailboxes(port: &mut AnyPort, rank: usize, polls_the_other: bool) -> Outcome {
    const ITEMS: u64 = 600_000;
    let handled = Cell::new(0);
    let count = |_: &mut Outbox<u64>, _| handled.set(handled.get() + 1);
    let mut mailboxes = [Mailbox::new(port, count)?, Mailbox::new(port, count)?];
    let [own, other] = mailboxes.get_disjoint_mut([rank, 1 - rank]).unwrap();
    for item in 0..ITEMS {
        own.send_with(port, 1 - rank, item, |port| {
            if polls_the_other { other.poll(port) } else { Ok(()) }
        })?;
    }
    let [first, second] = &mut mailboxes;
    first.quiesce_with(port, |port| if polls_the_other { second.poll(port) } else { Ok(()) })?;
    second.quiesce(port)?;
    assert_eq!(handled.get(), ITEMS);
    Ok(())
}

#[test]
fn waiting_on_one_mailbox_does_not_block_another() {
    let mut config = Config::default();
    passes(2, &config, |port, rank| flood_two_mailboxes(port, rank as usize, false));
    config.mailbox_bytes = 2 << 20;
    passes(2, &config, |port, rank| flood_two_mailboxes(port, rank as usize, true));
    // With no poll, all that the other has sent must fit.
    config.mailbox_bytes = 5 << 20;
    passes(2, &config, |port, rank| flood_two_mailboxes(port, rank as usize, false));
}

#[test]
fn a_lookup_gives_each_value_with_its_label_and_may_be_made_again_and_again() {
    passes(3, &Config::default(), |port, rank| {
        for count in [20_000].into_iter().chain(0..40) {
            let mut values = vec![0; count];
            let mut table = Lookup::new(
                port,
                |key: u16| u64::from(key) * 10 + u64::from(rank),
                |index: usize, value| values[index] = value,
            )?;
            (0..count).try_for_each(|index| table.ask(port, index % 3, index as u16, index))?;
            table.quiesce(port)?;
            assert!(values.into_iter().eq((0..count as u64).map(|index| index * 10 + index % 3)));
        }
        Ok(())
    });
}

#[test]
fn mailboxes_that_differ_or_a_member_that_does_not_exist_are_named() {
    let errors = |body: fn(&mut AnyPort) -> Outcome| {
        let results = simulate(&calm(), 2, &Config::default(), body).unwrap().results;
        results.into_iter().map(|result| result.unwrap_err().to_string())
    };
    assert!(
        errors(|port| {
            if port.info().index() == 1 {
                return Mailbox::new(port, |_, _: f64| {})?.quiesce(port);
            }
            let mut mailbox = Mailbox::new(port, |_, _: u64| {})?;
            mailbox.send(port, 1, 0).and_then(|()| mailbox.quiesce(port))
        })
        .all(|error| error.contains("the mailboxes of rank 1 and rank 0 differ"))
    );
    assert!(
        errors(|port| {
            let mut mailbox = Mailbox::new(port, |out, _: u8| out.send(9, 0))?;
            assert!(matches!(mailbox.send(port, 2, 0), Err(Error::Usage(_))));
            mailbox.send(port, 1, 0).and_then(|()| mailbox.quiesce(port))
        })
        .all(|error| error.contains("there is no member 9"))
    );
}

#[test]
fn serialized_items_may_be_empty_or_larger_than_a_batch() {
    passes(2, &Config::default(), |port, rank| {
        let mut lengths = Vec::new();
        let mut table = Lookup::serialized(
            port,
            |key: String| key.repeat(2),
            |(): (), value: String| lengths.push(value.len()),
        )?;
        for len in [0, 10, 300_000, 7] {
            table.ask(port, 1 - rank as usize, "x".repeat(len), ())?;
        }
        table.quiesce(port)?;
        lengths.sort_unstable();
        assert_eq!(lengths, [0, 14, 20, 600_000]);
        Ok(())
    });
}
