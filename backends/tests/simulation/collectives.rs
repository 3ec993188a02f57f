//! Each collective against its sequential definition, and calls that do not match.

use std::time::Duration;

use fabric_backends::{
    AnyPort, Blocking, Collectives, Config, Delivery, Error, Event, Group, Max, Min, Ordered,
    Parts, Simulation, Sum, Transport, ignore, simulate,
};
use fastrand::Rng;

use crate::{Outcome, calm, passes, seeds};

/// Empty, short or several chunks long, by turns.
fn any_len(seed: u64) -> usize {
    let mut random = Rng::with_seed(seed);
    [0, random.usize(..4), random.usize(..3000), random.usize(..50_000)][random.usize(..4)]
}

/// Items of a size that divides no chunk.
fn items(seed: u64, len: usize) -> Vec<[u32; 3]> {
    (0..len as u32).map(|i| [seed as u32 | 1, i, (seed >> 32) as u32]).collect()
}

/// Composes two affine maps. It is associative, and does not commute.
fn compose([a, b, c]: [u32; 3], [d, e, f]: [u32; 3]) -> [u32; 3] {
    [a.wrapping_mul(d), b.wrapping_mul(d).wrapping_add(e), c ^ f]
}

fn every_collective(team: &mut impl Collectives, me: usize, size: usize, seed: u64) -> Outcome {
    let key = |from: usize, to: usize| Rng::with_seed(seed << 16 | (from << 8 | to) as u64).u64(..);
    let part = |from, to| items(key(from, to), any_len(key(from, to)));
    let root = seed as usize % size;
    let equal = |member| items(key(member, 0), any_len(seed));
    let up_to = |end| {
        (1..end).fold(equal(0), |sums, member| {
            sums.into_iter().zip(equal(member)).map(|(a, b)| compose(a, b)).collect()
        })
    };

    team.barrier()?;
    let mut own = equal(me);
    team.broadcast(root, &mut own)?;
    assert!(own == equal(root), "broadcast");
    own = equal(me);
    team.all_reduce_each(&mut own, compose)?;
    assert!(own == up_to(size), "all_reduce_each");
    own = equal(me);
    team.reduce_each(root, &mut own, compose)?;
    assert!(own == if me == root { up_to(size) } else { equal(me) }, "reduce_each");
    own = equal(me);
    team.scan_each(&mut own, compose)?;
    assert!(own == up_to(me + 1), "scan_each");

    assert_eq!(team.all_reduce(me as i32 - 1, Min)?, -1);
    assert_eq!(team.reduce(root, me as f32, Max)?, (me == root).then_some(size as f32 - 1.0));
    assert_eq!(team.scan(1u128 << 64, Sum)?, (me as u128 + 1) << 64);

    let all: Vec<_> = (0..size).map(|member| part(member, 0)).collect();
    assert!(team.all_gather(&all[me])? == all.concat(), "all_gather");
    assert!(
        team.gather(root, &all[me])? == if me == root { all.concat() } else { Vec::new() },
        "gather"
    );
    assert!(team.scatter(root, if me == root { &all } else { &all[..0] })? == all[me], "scatter");
    let mut parts = Parts::default();
    team.all_gather_into(&all[me], &mut parts)?;
    team.all_to_all_into(&(0..size).map(|to| part(me, to)).collect::<Vec<_>>(), &mut parts)?;
    assert!(parts.by_member().eq((0..size).map(|from| part(from, me))), "all_to_all");
    Ok(())
}

#[test]
fn every_collective_gives_its_sequential_result_on_the_job_and_on_groups() {
    for seed in seeds().take(seeds().count().div_ceil(5)) {
        let mut random = Rng::with_seed(seed);
        let mut config = Config::default();
        config.ports = random.u32(1..3);
        config.unasked_bytes = 1 << random.u32(10..24);
        // The program's own limits do not bind the collectives.
        config.delivery_bytes = 100;
        config.delivery_buffers = 1;
        config.max_requests = 1;
        let mut simulation = Simulation::new(seed);
        simulation.ranks_on_node = random.u32(1..5);
        let job = simulate(&simulation, random.u32(1..8), &config, |port| {
            let me = port.info().index();
            let size = port.info().members();
            every_collective(port, me, size, seed)?;
            let group = Group::new(port, (0..size).rev().filter(|member| member % 3 == me % 3))?;
            every_collective(&mut group.over(port), group.index(), group.members(), !seed >> 20)
        });
        let results = job.unwrap().results;
        assert!(results.iter().all(Result::is_ok), "seed {seed}: {results:?}");
    }
}

#[test]
fn a_floating_point_sum_is_the_same_on_every_member_and_run_at_every_length_root_and_placement() {
    let value =
        |member: usize| Rng::with_seed(member as u64).f64() * 10f64.powi(member as i32 % 5 * 4);
    let mut sums = Vec::new();
    for seed in 0..11 {
        let mut simulation = Simulation::new(seed);
        simulation.ranks_on_node = seed as u32 + 1;
        let job = simulate(&simulation, 11, &Config::default(), |port| {
            let own = value(port.info().index());
            let mut long = vec![own; 20_000];
            port.all_reduce_each(&mut long, Sum)?;
            long.push(port.all_reduce(own, Sum)?);
            long.extend(port.reduce(seed as usize, own, Sum)?);
            Ok::<_, Error>(long)
        });
        sums.extend(job.unwrap().results.into_iter().flat_map(Result::unwrap));
    }
    sums.dedup();
    assert_eq!(sums.len(), 1);
    assert!((sums[0] / (0..11).map(value).sum::<f64>() - 1.0).abs() < 1e-14);
}

#[test]
fn a_slow_member_holds_a_long_broadcast_and_a_ring_of_long_parts_back() {
    passes(5, &Config::default(), |port, rank| {
        let mut table = vec![rank as u8; 5_000_000];
        port.broadcast(2, &mut table)?;
        assert!(table == vec![2; 5_000_000]);
        let mut parts = vec![&table[..0]; 5];
        parts[(rank as usize + 1) % 5] = &table;
        assert!(port.all_to_all(&parts)? == table);
        Ok(())
    });
}

#[test]
fn the_programs_events_wait_and_a_member_that_computes_afterwards_holds_nobody_up() {
    passes(6, &Config::default(), |port, rank| {
        let start = port.now();
        port.deliver_with((rank + 1) % 6, Delivery::new([0; 50_000]), ignore)?;
        assert_eq!(port.all_gather(&[0u8; 40_000])?.len(), 240_000);
        assert!(port.now() - start < Duration::from_secs(5));
        port.sleep(Duration::from_secs(10));
        assert!(matches!(port.wait()?, Event::Delivery { .. }));
        port.finish_with(ignore)
    });
}

/// Checks that every one of five members fails with these words, when member 3 makes the second call.
fn all_fail_with(
    words: [&str; 2],
    usual: fn(&mut AnyPort) -> Outcome,
    odd: fn(&mut AnyPort) -> Outcome,
) {
    let job = simulate(&calm(), 5, &Config::default(), |port| {
        if port.info().index() == 3 { odd(port) } else { usual(port) }
    });
    for result in job.unwrap().results {
        let error = result.unwrap_err().to_string();
        assert!(words.iter().all(|words| error.contains(words)), "{error}");
    }
}

#[test]
fn calls_that_differ_fail_with_both_names() {
    all_fail_with(
        ["called `barrier`", "rank 3 called `all_gather`"],
        |port| port.barrier(),
        |port| port.all_gather(&[1]).map(drop),
    );
    all_fail_with(
        ["`broadcast` of 2 × 4 bytes with root 0", "rank 3 called `broadcast` of 3 × 4 bytes"],
        |port| port.broadcast(0, &mut [0; 2]),
        |port| port.broadcast(0, &mut [0; 3]),
    );
    all_fail_with(
        ["with root 3", "with root 0"],
        |port| port.broadcast(3, &mut [0]),
        |port| port.broadcast(0, &mut [0]),
    );
    all_fail_with(
        ["by `Sum`", "by `Max`"],
        |port| port.all_reduce(1, Sum).map(drop),
        |port| port.all_reduce(1, Max).map(drop),
    );
    all_fail_with(
        ["rank 3", "of another type"],
        |port| port.all_reduce(1u64, Sum).map(drop),
        |port| port.all_reduce(1f64, Sum).map(drop),
    );
}

#[test]
fn waiting_for_a_rank_that_has_closed_names_the_call_and_its_line() {
    let barrier = concat!("called `barrier` at ", file!());
    all_fail_with(["has closed", barrier], |port| port.barrier(), |_| Ok(()));
    let receive = concat!("called `receive` at ", file!());
    all_fail_with(
        ["has closed", receive],
        |port| port.receive(3, 0, &mut [0]).map(drop),
        |_| Ok(()),
    );
}

#[test]
fn a_wrong_root_group_or_number_of_parts_is_refused_and_harms_nothing() {
    passes(2, &Config::default(), |port, rank| {
        let me = rank as usize;
        let refusals = [
            port.broadcast(2, &mut [0]).unwrap_err(),
            port.all_to_all(&[[0]]).unwrap_err(),
            Group::new(port, [me, me]).unwrap_err(),
            Group::new(port, [1 - me]).unwrap_err(),
            Group::new(port, 0..).unwrap_err(),
        ];
        for (refusal, words) in
            refusals.iter().zip(["no member 2", "given 1 parts", "twice", "not in", "no member 2"])
        {
            assert!(refusal.to_string().contains(words), "{refusal}");
        }
        port.barrier()
    });
}

#[test]
fn started_collectives_that_differ_name_a_line_of_the_program() {
    let job = simulate(&calm(), 2, &Config::default(), |port| {
        let own = vec![0u8; 1 + port.info().index()];
        port.start_broadcast(0, own)?.wait(port).map(drop)
    });
    for result in job.unwrap().results {
        let error = result.unwrap_err().to_string();
        let line = concat!("called `broadcast` at ", file!());
        assert!(error.contains("differ") && error.contains(line), "{error}");
    }
}

#[test]
fn a_collective_may_be_longer_than_any_message() {
    let mut config = Config::default();
    config.message_bytes = 1 << 20;
    passes(2, &config, |port, rank| {
        let mut bytes = vec![rank as u8; 3 << 20];
        port.broadcast(1, &mut bytes)?;
        assert!(bytes.iter().all(|&byte| byte == 1));
        Ok(())
    });
}
