//! Jobs that go on without a rank.

use std::time::Duration;

use fabric_backends::{
    AnyPort, Blocking, Collectives, Config, Delivery, Error, Event, Failure, Group, Lease, Ordered,
    Pool, Published, Recovery, Request, Simulation, Sum, Transport, Window, simulate,
};
use fabric_conformance::outliving;

use crate::{Outcome, calm, discard, echo, seeds};

const SECOND: Duration = Duration::from_secs(1);

fn config() -> Config {
    let mut config = Config::default();
    config.outlives_ranks = true;
    config.peer_timeout = SECOND;
    config.report_stalls = false;
    config
}

fn few_seeds() -> impl Iterator<Item = u64> {
    seeds().take(seeds().count().div_ceil(5))
}

fn killing(seed: u64, rank: u32, at: Duration) -> Simulation {
    let mut simulation = Simulation::new(seed);
    simulation.kill = Some((rank, at));
    simulation
}

fn is_killed<T>(result: &Outcome<T>) -> bool {
    result.as_ref().is_err_and(|error| error.to_string().contains("has killed this rank"))
}

/// Returns what the ports have returned that were not killed. Each of those must end well.
#[track_caller]
fn survivors<T>(
    simulation: &Simulation,
    ranks: u32,
    config: &Config,
    body: impl Fn(&mut AnyPort) -> Outcome<T>,
) -> Vec<T> {
    let run = std::panic::AssertUnwindSafe(|| simulate(simulation, ranks, config, body).unwrap());
    let job = std::panic::catch_unwind(run).unwrap_or_else(|_| panic!("{simulation:?}"));
    let alive = job.results.into_iter().enumerate().filter(|(_, result)| !is_killed(result));
    alive
        .map(|(port, result)| {
            result.unwrap_or_else(|error| panic!("{simulation:?}, at {port}: {error}"))
        })
        .collect()
}

#[track_caller]
fn assert_lost<T>(result: Outcome<T>, rank: u32) {
    match result {
        Err(Error::PeerLost { peer, .. }) => assert_eq!(peer.rank, rank),
        other => panic!("{:?}", other.map(drop)),
    }
}

fn members_of(group: &Group) -> Vec<usize> {
    (0..group.members()).filter_map(|position| group.member_at(position)).collect()
}

/// Waits until the simulation kills this port.
fn await_death(port: &mut AnyPort) -> Outcome {
    port.sleep(10 * SECOND);
    port.wait().map(drop)
}

fn agree_twice(simulation: &Simulation, ranks: u32) {
    let body = |port: &mut AnyPort| {
        let group = members_of(&port.shrink()?);
        let is_unanimous = port.agree(port.info().index() != 3)?;
        Ok((group, is_unanimous))
    };
    let results = survivors(simulation, ranks, &config(), body);
    assert!(results.iter().all(|result| *result == results[0]), "{simulation:?}: {results:?}");
    assert!(results[0].0.len() >= results.len());
    let has_dissenter_survived = simulation.kills_by_count.iter().all(|kill| kill.0 != 3);
    assert!(!(has_dissenter_survived && results[0].1), "{simulation:?}");
}

#[test]
fn the_survivors_agree_whichever_rank_dies_at_whichever_message() {
    const RANKS: u32 = 7;
    let run = |port: &mut AnyPort| port.shrink().and_then(|_| port.agree(true));
    let messages = simulate(&calm(), RANKS, &config(), run).unwrap().statistics.messages;
    for (rank, count) in (0..RANKS).flat_map(|rank| (0..=messages).map(move |count| (rank, count)))
    {
        let mut simulation = calm();
        simulation.kills_by_count = vec![(rank, count)];
        agree_twice(&simulation, RANKS);
    }
}

#[test]
fn the_survivors_agree_though_the_next_roots_die_at_each_message_of_the_repair() {
    for seed in few_seeds().take(6) {
        for later in 0..90 {
            let mut simulation = Simulation::new(seed);
            let first = 4 + seed * 2;
            simulation.kills_by_count =
                vec![(0, first), (1, first + later), (2, first + later + seed * 7)];
            agree_twice(&simulation, 6);
        }
    }
}

#[test]
fn a_program_of_every_pattern_has_the_right_result_whenever_ranks_die() {
    for seed in seeds().take(seeds().count().div_ceil(3)) {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut config = config();
        config.ports = 1 + u32::from(seed % 8 == 7);
        // Loans then run out.
        config.unasked_bytes >>= 7 * (seed % 3 / 2);
        let ranks = random.u32(2..8);
        let mut simulation = Simulation::new(seed);
        simulation.ranks_on_node = random.u32(1..3);
        let mut victims: Vec<_> = (0..ranks).collect();
        random.shuffle(&mut victims);
        let program = |port: &mut AnyPort| outliving::rounds(port, 2, |_, _| ());
        let most = simulate(&simulation, ranks, &config, program).unwrap().statistics.messages;
        let kills = victims[..random.usize(1..ranks as usize)].iter();
        simulation.kills_by_count = kills.map(|&rank| (rank, random.u64(..most))).collect();
        let teams = survivors(&simulation, ranks, &config, program);
        assert!(teams.iter().all(|team| *team == teams[0]), "{simulation:?}");
    }
}

#[test]
fn a_mailbox_of_a_large_job_finds_other_relays() {
    let mut simulation = calm();
    simulation.kills_by_count = vec![(0, 0), (18, 0), (35, 0)];
    survivors(&simulation, 270, &config(), |port| {
        while port.finish_with(discard).is_err() {
            port.shrink()?;
        }
        let group = port.shrink()?;
        assert_eq!(group.members(), 267);
        outliving::mail(port, &group, 1)
    });
}

#[test]
fn each_operation_with_the_lost_rank_fails_alone_and_its_buffers_are_replaced() {
    for seed in few_seeds() {
        survivors(&killing(seed, 2, SECOND), 3, &config(), |port| {
            let me = port.info().index();
            if me == 2 {
                // Its own thread answers pings, but nothing takes what is sent.
                return await_death(port);
            }
            let pair = Group::new(port, [0, 1])?;
            let pool = Pool::new(1 << 20, 2)?;
            let lost = port.info().address_of(2);
            port.request_with(lost, Request::new(()).answer_into(pool.take_full().unwrap()), echo)?;
            port.deliver_with(
                lost,
                Delivery::new(pool.take_full().unwrap()).tag(7).acknowledged(),
                echo,
            )?;
            let receive = port.start_receive::<u8>(2, 0, Vec::new())?;
            let barrier = port.start_barrier()?;
            let sum = pair.over(port).start_all_reduce(1, Sum)?;
            let mut events = Vec::new();
            let mut keep = |_: &mut AnyPort, event| {
                events.push(event);
                Ok(())
            };
            let flood = (0..)
                .try_for_each(|_| port.deliver_with(lost, Delivery::new([0u8; 40]), &mut keep));
            assert_lost(flood, 2);
            assert_lost(receive.wait(port), 2);
            assert_lost(barrier.wait(port), 2);
            assert_lost(port.send(2, 0, &[1u8]), 2);
            assert_lost(port.finish(), 2);
            assert_eq!(sum.wait(port)?, 2);
            assert_eq!(pair.over(port).all_reduce(2, Sum)?, 4);
            while let Some(event) = port.poll(Some(Duration::ZERO))? {
                events.push(event);
            }
            let has = |is_it: &dyn Fn(&Event) -> bool| {
                events.iter().filter(|event| is_it(event)).count() == 1
            };
            assert!(has(&|event| matches!(event, Event::PeerLost { peer, .. } if *peer == lost)));
            assert!(has(&|event| matches!(event, Event::Undelivered { tag: 7, .. })));
            assert!(has(
                &|event| matches!(event, Event::Response { result: Err(Failure::PeerLost(peer)), .. } if *peer == lost)
            ));
            assert_eq!(pool.available(), 2);

            pair.over(port).barrier()?;
            let long = vec![me as u8; 1 << 20];
            let request = Request::new(&long[..]).answer_into(pool.take_full().unwrap());
            assert_eq!(*port.call_with(1 - me as u32, request, echo)??, long);
            assert_eq!(port.lost_ranks(), [2]);
            port.shrink_with(echo).map(drop)
        });
    }
}

#[test]
fn windows_become_unusable_and_so_do_only_the_lost_ranks_buffers() {
    for seed in few_seeds() {
        survivors(&killing(seed, 2, 5 * SECOND), 3, &config(), |port| {
            let me = port.info().index();
            let window = Window::<u64>::new(port, 1 << 15)?;
            let published = Published::new(port, Pool::new(100, 1)?.take_full().unwrap().freeze())?;
            let handles = port.all_gather(&[published.handle()])?;
            if me == 2 {
                return await_death(port);
            }
            let [of_survivor, of_lost] =
                [Lease::new(port, handles[1 - me])?, Lease::new(port, handles[2])?];
            let mut items = vec![0; 1 << 15];
            let accesses = (0..).try_for_each(|_| {
                window.start_put(port, 2, 0, &items)?;
                window.get(port, 2, 0, &mut items)?;
                port.sleep(SECOND / 2);
                window.fetch_add(port, 2, 0, 1).map(drop)
            });
            assert_lost(accesses, 2);
            assert_lost(window.put(port, 1 - me, 0, &[1]), 2);
            assert_lost(of_lost.get(port, 0, &mut [0u8; 100]), 2);
            of_survivor.get(port, 0, &mut [0u8; 100])?;
            assert_lost(window.free(port), 2);
            port.shrink().map(drop)
        });
    }
}

#[test]
fn a_rank_that_wakes_after_it_was_declared_lost_fails_and_changes_nothing() {
    for seed in few_seeds() {
        let victim = (seed % 4) as u32;
        let mut simulation = Simulation::new(seed);
        simulation.freeze = Some((victim, SECOND / 2..3 * SECOND));
        let pause = |port: &mut AnyPort, _| port.sleep(SECOND / 3);
        let job =
            simulate(&simulation, 4, &config(), |port| outliving::rounds(port, 12, pause)).unwrap();
        for (rank, result) in (0..).zip(job.results) {
            match result {
                Ok(team) => assert!(rank != victim && team.len() == 3, "seed {seed}"),
                Err(error) => assert!(
                    rank == victim
                        && error
                            .to_string()
                            .contains(&format!("has gone on without rank {victim}")),
                    "seed {seed}, rank {rank}: {error}"
                ),
            }
        }
    }
}

#[test]
fn a_rank_whose_program_fails_is_lost_at_once() {
    let job = simulate(&calm(), 3, &config(), |port| {
        if port.info().index() == 0 {
            return Err(Error::Usage("the input is bad".into()));
        }
        let start = port.now();
        let error = port.barrier().unwrap_err();
        assert!(port.now() - start < SECOND / 2);
        Ok((error.to_string(), members_of(&port.shrink()?)))
    });
    assert_eq!(
        job.unwrap().results[2],
        Ok(("rank 0 is lost: the input is bad".into(), vec![1, 2]))
    );
}

#[test]
fn survivors_that_forget_to_revoke_get_the_report_of_a_deadlock() {
    let job = simulate(&killing(1, 0, Duration::ZERO), 3, &config(), |port| {
        let me = port.info().index();
        if port.receive(me.saturating_sub(1), 0, &mut [0u8]).is_err() {
            port.shrink()?;
        }
        Ok::<_, Error>(())
    });
    let report = job.unwrap().results.pop().unwrap().unwrap_err().to_string();
    assert!(
        report.contains("rank 1 waits in an agreement")
            && report.contains("rank 2 waits in `receive` from rank 1"),
        "{report}"
    );
}

#[test]
fn a_revocation_needs_a_loss_and_agreements_take_turns() {
    survivors(&calm(), 2, &config(), |port| {
        assert!(matches!(port.revoke(), Err(Error::Usage(_))));
        port.sleep(SECOND * port.info().index() as u32);
        let first = port.start_agree(true)?;
        assert!(port.info().index() == 1 || matches!(port.shrink(), Err(Error::Usage(_))));
        first.wait(port)
    });
}
