//! Large jobs: the limits that a program sees are those of a small one, and no cost is quadratic.

use std::time::Duration;

use fabric_backends::{Blocking, Collective, Config, Delivery, Error, Transport, ignore, simulate};

use crate::{Outcome, calm, discard};

#[test]
fn sixteen_thousand_ranks_have_the_eager_limit_and_the_batching_of_two() {
    const DELIVERIES: u64 = 200_000;
    for ranks in [2, 16_384] {
        let [idle, busy] = [0, DELIVERIES].map(|count| {
            simulate(&calm(), ranks, &Config::default(), |port| {
                let start = port.now();
                if port.info().index() == 1 {
                    (0..count).try_for_each(|_| {
                        port.deliver_with(0, Delivery::new([0; 8]).batched(), ignore)
                    })?;
                    port.flush_with(ignore)?;
                }
                while port.info().index() == 0 && port.counters().received.deliveries < count {
                    port.wait()?;
                }
                // All ranks close at the same time in both jobs, so that takes about the same packets.
                port.sleep(Duration::from_millis(90) - (port.now() - start));
                Ok::<_, Error>(port.info().eager_bytes)
            })
            .unwrap()
        });
        assert!(busy.results.iter().all(|eager_bytes| *eager_bytes == Ok(32 << 10)));
        let [idle, busy] = [idle, busy].map(|job| job.statistics.messages);
        assert!(busy < idle + DELIVERIES / 50, "{busy} packets, and {idle} with no deliveries");
    }
}

#[test]
fn a_thousand_senders_share_one_budget_and_all_get_their_turn() {
    let mut config = Config::default();
    config.unasked_bytes = 1 << 20;
    let job = simulate(&calm(), 1000, &config, |port| {
        (0..20).try_for_each(|_| port.deliver_with(0, Delivery::new([0; 3000]), discard))?;
        port.finish_with(discard).map(|()| port.counters().received.deliveries)
    });
    let job = job.unwrap();
    assert_eq!(job.results[0], Ok(20_000));
    assert!(job.statistics.most_unasked_bytes < config.unasked_bytes, "{:?}", job.statistics);
}

#[test]
fn after_an_all_to_all_waiting_and_failing_take_a_few_messages_a_rank() {
    const RANKS: u32 = 256;
    let messages = |fails: bool| {
        let job = simulate(&calm(), RANKS, &Config::default(), |port| -> Outcome {
            (0..RANKS).try_for_each(|to| port.deliver_with(to, Delivery::new(()), discard))?;
            port.finish_with(discard)?;
            if fails && port.info().index() == 77 {
                port.poll(Some(Duration::from_secs(5)))?;
                return Err(Error::Usage("it gave up".into()));
            }
            port.collect_with(Collective::Barrier, &[], ignore).map(drop)
        });
        let job = job.unwrap();
        let names_the_cause = |result: &Outcome| {
            result.as_ref().is_err_and(|error| error.to_string().contains("it gave up"))
        };
        assert!(job.results.iter().all(|result| names_the_cause(result) == fails));
        job.statistics.messages
    };
    assert!(messages(true) < messages(false) + 50 * u64::from(RANKS));
}
