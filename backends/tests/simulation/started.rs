//! Operations that are started, and waited for later or never.

use std::cell::Cell;
use std::fmt::Debug;
use std::time::Duration;

use fabric_backends::{
    AnyPort, Blocking, Collectives, Config, Delivery, Error, Event, Group, Mailbox, Ordered,
    Outbox, Parts, Pending, Request, Simulation, Sum, Transport, Window, ignore, simulate,
};

use crate::mixing::ends;
use crate::{Outcome, calm, echo, passes, seeds};

const A_WHILE: Duration = Duration::from_millis(300);

/// The map `x → a x + b`.
type Map = [u32; 2];

/// It is associative but does not commute, so a result shows the order of the members.
fn compose([a, b]: Map, [c, d]: Map) -> Map {
    [a.wrapping_mul(c), b.wrapping_mul(c).wrapping_add(d)]
}

fn maps(member: usize, len: usize) -> Vec<Map> {
    (0..len).map(|index| [(2 * (member + index) + 3) as u32, (7 * member + index) as u32]).collect()
}

/// The reduction over the members before `end`, if there are any.
fn composed(end: usize, len: usize) -> Option<Vec<Map>> {
    let combine = |earlier: Vec<Map>, later: Vec<Map>| {
        earlier.into_iter().zip(later).map(|(earlier, later)| compose(earlier, later)).collect()
    };
    (0..end).map(|member| maps(member, len)).reduce(combine)
}

/// Waits for an operation, and checks its result.
type Check = Box<dyn FnOnce(&mut AnyPort) -> Outcome>;

#[track_caller]
fn gives<T: PartialEq + Debug + 'static>(pending: Pending<T>, expected: T) -> Check {
    let place = std::panic::Location::caller();
    Box::new(move |port| {
        assert!(pending.wait(port)? == expected, "the result is wrong at {place}");
        Ok(())
    })
}

#[track_caller]
fn gives_parts(pending: Pending<Parts<Map>>, expected: Vec<Vec<Map>>) -> Check {
    let place = std::panic::Location::caller();
    Box::new(move |port| {
        assert!(pending.wait(port)?.by_member().eq(expected), "the parts are wrong at {place}");
        Ok(())
    })
}

fn start_every_collective(
    team: &mut impl Collectives,
    me: usize,
    size: usize,
    len: usize,
) -> Outcome<Vec<Check>> {
    let root = len % size;
    let is_root = me == root;
    let own = || maps(me, len);
    let value = maps(me, 1)[0];
    let value_before = |end| composed(end, 1).map(|items| items[0]);
    let whole = composed(size, len).unwrap();
    // Parts have different lengths, and some are empty.
    let part = |from: usize, to: usize| maps(from * size + to, len * ((from + to) % 3) / 2);
    let sent: Vec<_> = (0..size).map(|to| part(me, to)).collect();
    let sent_to = |to| (0..size).map(|from| part(from, to)).collect::<Vec<_>>();
    let shares: Vec<_> = (0..size).map(|to| maps(me, len * to / size)).collect();

    Ok(vec![
        gives(team.start_barrier()?, ()),
        gives(team.start_broadcast(root, own())?, maps(root, len)),
        gives(team.start_all_reduce(value, compose)?, value_before(size).unwrap()),
        gives(team.start_all_reduce_each(own(), compose)?, whole.clone()),
        gives(team.start_reduce(root, value, compose)?, value_before(size).filter(|_| is_root)),
        gives(team.start_reduce_each(root, own(), compose)?, is_root.then_some(whole)),
        gives(
            team.start_reduce_scatter(&shares, compose)?,
            composed(size, len * me / size).unwrap(),
        ),
        gives(team.start_scan(value, compose)?, value_before(me + 1).unwrap()),
        gives(team.start_scan_each(own(), compose)?, composed(me + 1, len).unwrap()),
        gives(team.start_exclusive_scan(value, compose)?, value_before(me)),
        gives(team.start_exclusive_scan_each(own(), compose)?, composed(me, len)),
        gives_parts(
            team.start_gather(root, part(me, root))?,
            if is_root { sent_to(root) } else { Vec::new() },
        ),
        gives_parts(team.start_all_gather(part(me, 1))?, sent_to(1)),
        gives(team.start_scatter(root, sent.clone())?, part(root, me)),
        gives_parts(team.start_all_to_all(sent)?, sent_to(me)),
    ])
}

/// Runs jobs of 1 to 7 ranks, each with items from none to a few hundred kilobytes.
fn at_every_size(body: impl Fn(&mut AnyPort, usize) -> Outcome) {
    for seed in seeds().take(seeds().count().div_ceil(10)) {
        let ranks = 1 + (seed % 7) as u32;
        let len = [0, 1, 1001, 40_003][seed as usize % 4];
        let job =
            simulate(&Simulation::new(seed), ranks, &Config::default(), |port| body(port, len));
        let results = job.unwrap().results;
        assert!(results.iter().all(Result::is_ok), "seed {seed}: {results:?}");
    }
}

#[test]
fn every_collective_is_under_way_at_once_over_the_job_and_a_group_and_is_waited_for_in_any_order() {
    at_every_size(|port, len| {
        let me = port.info().index();
        let members = port.info().members();
        let alike = Group::new(port, (me % 2..members).step_by(2).rev())?;
        let mut checks = start_every_collective(port, me, members, len)?;
        let among = &mut alike.over(port);
        checks.extend(start_every_collective(among, alike.index(), alike.members(), len)?);
        fastrand::Rng::with_seed(me as u64).shuffle(&mut checks);
        checks.into_iter().try_for_each(|check| check(port))
    });
}

#[test]
fn a_reduce_scatter_and_an_exclusive_scan_combine_the_members_in_order() {
    at_every_size(|port, len| {
        let me = port.info().index();
        let members = port.info().members();
        let shares: Vec<_> = (0..members).map(|to| maps(me, len * to / members)).collect();
        assert!(
            Some(port.reduce_scatter(&shares, compose)?) == composed(members, len * me / members)
        );

        assert_eq!(port.exclusive_scan(me + 1, Sum)?, (me > 0).then_some(me * (me + 1) / 2));
        let mut items = maps(me, len);
        assert_eq!(port.exclusive_scan_each(&mut items, compose)?, me > 0);
        assert!(items == composed(me, len).unwrap_or_else(|| maps(me, len)));
        Ok(())
    });
}

#[test]
fn members_start_the_collectives_of_two_groups_in_different_orders() {
    passes(3, &Config::default(), |port, rank| {
        let forwards = Group::new(port, [0, 1, 2])?;
        let backwards = Group::new(port, [2, 1, 0])?;
        let mut groups = [(&forwards, [0, 1, 2]), (&backwards, [2, 1, 0])];
        groups.rotate_left(rank as usize % 2);
        let first = groups[0].0.over(port).start_all_gather(vec![rank])?;
        let second = groups[1].0.over(port).start_all_gather(vec![rank])?;
        assert_eq!(*first.wait(port)?, groups[0].1);
        assert_eq!(*second.wait(port)?, groups[1].1);
        Ok(())
    });
}

#[test]
fn a_started_collective_advances_during_any_other_call() {
    const LEN: usize = 100_000;
    // Each of these ends only when rank 0 has called it.
    let calls: [fn(&mut AnyPort) -> Outcome; 6] = [
        |port| port.barrier(),
        |port| port.finish_with(ignore),
        |port| Mailbox::new(port, |_: &mut Outbox<u8>, _| {})?.quiesce(port),
        |port| Window::<u8>::new(port, 1)?.free(port),
        |port| match port.info().index() {
            0 => (1..5).try_for_each(|to| port.send(to, 0, &[1u8])),
            _ => port.receive(0, 0, &mut [0u8]).map(drop),
        },
        |port| match port.info().index() {
            0 => (1..5).try_for_each(|to| port.deliver_with(to, Delivery::new(()), ignore)),
            _ => port.wait().map(drop),
        },
    ];
    for (number, call) in calls.into_iter().enumerate() {
        let job = simulate(&calm(), 5, &Config::default(), |port| {
            let me = port.info().index();
            let sums = port.start_all_reduce_each(vec![me; LEN], Sum)?;
            if me > 0 {
                call(port)?;
            }
            assert!(sums.wait(port)? == [10; LEN]);
            if me == 0 { call(port) } else { Ok(()) }
        });
        assert_eq!(job.unwrap().results, vec![Ok(()); 5], "call {number}");
    }
}

#[test]
fn a_started_collective_advances_while_the_other_members_compute() {
    const COMPUTING: Duration = Duration::from_secs(10);
    let job = simulate(&calm(), 5, &Config::default(), |port| {
        let start = port.now();
        let sum = port.start_all_reduce(1, Sum)?;
        if port.info().index() > 0 {
            port.sleep(COMPUTING);
        }
        sum.wait(port).map(|sum| (sum, port.now() - start < COMPUTING))
    });
    assert_eq!(job.unwrap().results[0], Ok((5, true)));
}

#[test]
fn a_started_barrier_is_ready_only_once_the_last_member_has_started_it() {
    let started = Cell::new(0);
    let job = simulate(&calm(), 4, &Config::default(), |port| {
        port.sleep(A_WHILE * port.info().address.rank);
        let barrier = port.start_barrier()?;
        started.set(started.get() + 1);
        while !barrier.is_ready(port)? {
            port.poll(None)?;
        }
        assert_eq!(started.get(), 4);
        barrier.wait(port)
    });
    assert_eq!(job.unwrap().results, vec![Ok(()); 4]);
}

#[test]
fn waiting_for_any_gives_the_one_that_has_ended_whatever_its_kind() {
    passes(2, &Config::default(), |port, rank| {
        let window = Window::<u64>::new(port, 1)?;
        if rank == 1 {
            port.receive::<u8>(0, 0, &mut [])?;
            port.start_all_reduce(2, Sum)?.wait(port)?;
            port.receive::<u8>(0, 0, &mut [])?;
            port.send(0, 1, &[0.5])?;
            return window.free(port);
        }
        let message = port.start_receive::<f64>(1, 1, Vec::new())?;
        let sum = port.start_all_reduce(1, Sum)?;
        let count = window.start_fetch_add(port, 1, 0, 1)?;
        assert_eq!(port.wait_any(&[&message, &sum, &count])?, 2);
        port.send::<u8>(1, 0, &[])?;
        assert_eq!(port.wait_any(&[&message, &sum])?, 1);
        port.send::<u8>(1, 0, &[])?;
        assert_eq!(port.wait_any(&[&message])?, 0);
        assert_eq!(port.wait_all((message, sum, count))?, (vec![0.5], 3, 0));
        assert!(matches!(port.wait_any(&[]), Err(Error::Usage(_))));
        window.free(port)
    });
}

#[test]
fn waiting_for_all_gives_the_results_in_their_shape_and_keeps_the_programs_events() {
    passes(3, &Config::default(), |port, rank| {
        port.deliver_with((rank + 1) % 3, Delivery::new("kept"), ignore)?;
        let receives: Vec<_> =
            (0..3).map(|from| port.start_receive(from, 0, vec![9u32])).collect::<Outcome<_>>()?;
        let sends: Vec<_> =
            (0..3).map(|to| port.start_send(to, 0, vec![rank])).collect::<Outcome<_>>()?;
        let sums = [port.start_all_reduce(1, Sum)?, port.start_scan(1, Sum)?];
        let (received, _, sums) = port.wait_all((receives, sends, sums))?;
        assert_eq!(received, [[0], [1], [2]]);
        assert_eq!(sums, [3, rank + 1]);
        assert!(matches!(port.wait()?, Event::Delivery { payload, .. } if *payload == *b"kept"));
        Ok(())
    });
}

#[test]
fn each_wait_with_a_handler_serves_the_requests_that_its_operations_wait_behind() {
    type Wait = fn(&mut AnyPort, Pending<Vec<u8>>, Pending<u32>) -> Outcome<(Vec<u8>, u32)>;
    let waits: [Wait; 3] = [
        |port, message, sum| Ok((message.wait_with(port, echo)?, sum.wait_with(port, echo)?)),
        |port, message, sum| port.wait_all_with((message, sum), echo),
        |port, message, sum| {
            assert_eq!(port.wait_any_with(&[&sum, &message], echo)?, 1);
            assert_eq!(port.wait_any_with(&[&sum], echo)?, 0);
            port.wait_all((message, sum))
        },
    ];
    for wait in waits {
        passes(2, &Config::default(), |port, rank| {
            if rank == 0 {
                let message = port.start_receive(1, 0, Vec::new())?;
                let sum = port.start_all_reduce(1, Sum)?;
                assert_eq!(wait(port, message, sum)?, (b"hello".to_vec(), 3));
                return Ok(());
            }
            let answer = port.call_with(0, Request::new("hello"), ignore)??;
            port.send(0, 0, &answer)?;
            port.sleep(A_WHILE);
            port.call_with(0, Request::new(()), ignore)??;
            port.start_all_reduce(2u32, Sum)?.wait(port).map(drop)
        });
    }
}

#[test]
fn an_operation_takes_effect_though_it_is_dropped_or_forgotten() {
    const LEN: usize = 100_000;
    fn abandon<T>(pending: Pending<T>, forgets: bool) {
        if forgets { std::mem::forget(pending) } else { drop(pending) }
    }
    for forgets in [false, true] {
        passes(2, &Config::default(), |port, rank| {
            let window = Window::<u64>::new(port, 1)?;
            if rank == 0 {
                abandon(window.start_fetch_add(port, 1, 0, 5)?, forgets);
                abandon(port.start_send(1, 0, vec![7u8; LEN])?, forgets);
                abandon(port.start_receive::<u8>(1, 0, Vec::new())?, forgets);
                abandon(port.start_all_reduce_each(vec![1u8; LEN], Sum)?, forgets);
                let mut second = [0u8];
                port.receive(1, 0, &mut second)?;
                assert_eq!(second, [2]);
            } else {
                assert!(port.start_receive::<u8>(0, 0, Vec::new())?.wait(port)? == [7; LEN]);
                assert!(port.start_all_reduce_each(vec![2u8; LEN], Sum)?.wait(port)? == [3; LEN]);
                port.send(0, 0, &vec![1u8; LEN])?;
                port.send(0, 0, &[2u8])?;
            }
            assert_eq!(port.start_all_reduce(1, Sum)?.wait(port)?, 2);
            assert_eq!(window.fetch_add(port, 1, 0, 0)?, 5);
            window.free(port)
        });
    }
}

#[test]
fn a_collective_ends_for_the_others_though_a_member_drops_it_and_returns() {
    passes(5, &Config::default(), |port, rank| {
        let sums = port.start_all_reduce_each(vec![rank; 20_000], Sum)?;
        if rank == 3 {
            assert!(sums.wait(port)? == [10; 20_000]);
        }
        Ok(())
    });
}

#[test]
fn a_started_collective_ends_the_puts_that_were_started_before_it() {
    const LEN: usize = 1 << 20;
    ends(|port, rank| {
        let window = Window::<u8>::new(port, LEN)?;
        if rank == 0 {
            window.start_put(port, 1, 0, &vec![7; LEN])?;
        }
        port.start_barrier()?.wait(port)?;
        let mut last = [0];
        window.get(port, 1, LEN - 1, &mut last)?;
        assert_eq!(last, [7]);
        window.free(port)
    });
}

#[test]
fn a_started_collective_goes_on_between_the_chunks_of_a_long_blocking_one() {
    passes(2, &Config::default(), |port, rank| {
        let started = port.start_all_reduce_each(vec![1u32; 300_000], Sum)?;
        let gathered = port.all_gather(&vec![rank; 200_000])?;
        assert!(gathered == [vec![0; 200_000], vec![1; 200_000]].concat());
        assert!(started.wait(port)? == vec![2; 300_000]);
        Ok(())
    });
}
