//! Deliveries: their bandwidth, their rate as peers grow, and their rate as pairs are added.

use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use fabric_backends::{AnyPort, Blocking, Delivery, Event, Payload, Transport};

use crate::bench::{Bench, Outcome, check, ensure};
use crate::measure::{Run, Unit};

/// Ending a phase among many ranks on few cores takes milliseconds, which fewer rounds would not outweigh.
const LEAST_ROUNDS: u64 = 2048;

/// Who sends to whom, and how.
pub(super) struct Flow {
    pub(super) bytes: usize,
    /// The ranks that this rank sends to.
    targets: Option<RangeInclusive<u32>>,
    receives: bool,
    /// How many messages go to a peer before the next has its turn.
    run: u64,
    batched: bool,
}

impl Flow {
    /// From rank 0 to ranks 1 to `peers`, round robin.
    pub(super) fn fan(bench: &Bench<'_>, bytes: usize, peers: u32) -> Self {
        let targets = (bench.rank == 0).then_some(1..=peers);
        let receives = (1..=peers).contains(&bench.rank);
        Self { bytes, targets, receives, run: 1, batched: false }
    }

    /// Between ranks 0 and 1, in both directions at once.
    fn both_ways(bench: &Bench<'_>, bytes: usize) -> Self {
        let other = 1u32.checked_sub(bench.rank);
        Self {
            bytes,
            targets: other.map(|other| other..=other),
            receives: other.is_some(),
            run: 1,
            batched: false,
        }
    }

    pub(super) fn run(&self, bench: &mut Bench<'_>, rounds: u64) -> Outcome<(Duration, u64)> {
        self.run_with(bench, rounds, |bench| Ok(bench.payload(self.bytes)))
    }

    #[inline]
    pub(super) fn run_with(
        &self,
        bench: &mut Bench<'_>,
        rounds: u64,
        payload: impl Fn(&mut Bench<'_>) -> Outcome<Payload>,
    ) -> Outcome<(Duration, u64)> {
        let start = Instant::now();
        let turns = rounds.div_ceil(self.run);
        let data = bench.data.slice(0..self.bytes);
        let mut sent = 0;
        let mut arrived = 0;
        let mut receive = |_: &mut AnyPort, event| {
            let Event::Delivery { payload, .. } = &event else { return Ok(()) };
            arrived += 1;
            check(payload, &data, arrived == rounds)
        };
        for targets in self.targets.iter().flat_map(|targets| (0..turns).map(|_| targets.clone())) {
            for target in targets {
                for _ in 0..self.run {
                    let payload = payload(bench)?;
                    if self.batched {
                        bench.port.deliver_with(
                            target,
                            Delivery::new(payload).batched(),
                            &mut receive,
                        )?;
                    } else {
                        bench.port.deliver_with(target, Delivery::new(payload), &mut receive)?;
                    }
                }
                sent += self.run;
            }
        }
        bench.port.finish_with(receive)?;
        bench.port.begin()?;
        ensure(arrived == if self.receives { turns * self.run } else { 0 })?;
        Ok((start.elapsed(), sent))
    }
}

/// The first half of [`bandwidth`], at one size.
pub(super) fn one_way(bench: &mut Bench<'_>, bytes: usize) -> Outcome {
    let flow = Flow::fan(bench, bytes, 1);
    let variants: [(&str, Run<'_>); 2] = [
        ("bandwidth", &|bench, rounds| flow.run(bench, rounds)),
        ("raw_bandwidth", &|bench, rounds| bench.raw_stream(bytes, 1, rounds)),
    ];
    bench.measure(bytes, "", Unit::Gigabytes(bytes), &variants).map(drop)
}

/// The first point of [`rate`], unbatched.
pub(super) fn rate_to_one_peer(bench: &mut Bench<'_>, bytes: usize) -> Outcome {
    let flow = Flow::fan(bench, bytes, 1);
    let variants: [(&str, Run<'_>); 2] = [
        ("round_robin", &|bench, rounds| flow.run(bench, rounds.max(LEAST_ROUNDS))),
        ("raw_round_robin", &|bench, rounds| bench.raw_stream(bytes, 1, rounds.max(LEAST_ROUNDS))),
    ];
    bench.measure(bytes, "peers=1", Unit::MillionsASecond, &variants).map(drop)
}

pub(super) fn bandwidth(bench: &mut Bench<'_>) -> Outcome {
    bench.open_raw(false)?;
    for bytes in super::all_sizes(bench) {
        let one_way = Flow::fan(bench, bytes, 1);
        let both_ways = Flow::both_ways(bench, bytes);
        let variants: [(&str, Run<'_>); 4] = [
            ("bandwidth", &|bench, rounds| one_way.run(bench, rounds)),
            ("raw_bandwidth", &|bench, rounds| bench.raw_stream(bytes, 1, rounds)),
            ("both_ways", &|bench, rounds| both_ways.run(bench, rounds)),
            ("raw_both_ways", &|bench, rounds| bench.raw_both_ways(bytes, rounds)),
        ];
        bench.measure(bytes, "", Unit::Gigabytes(bytes), &variants)?;
    }
    Ok(())
}

pub(super) fn rate(bench: &mut Bench<'_>) -> Outcome {
    bench.open_raw(false)?;
    for (bytes, peers) in itertools::iproduct!(
        bench.sizes(&[1, 8, 128]),
        super::peer_counts(bench.ranks).collect::<Vec<_>>()
    ) {
        let flows = [(1, false), (256, false), (1, true), (256, true)].map(|(run, batched)| Flow {
            run,
            batched,
            ..Flow::fan(bench, bytes, peers)
        });
        let [a, b, c, d] = flows.each_ref().map(|flow| {
            move |bench: &mut Bench<'_>, rounds: u64| flow.run(bench, rounds.max(LEAST_ROUNDS))
        });
        let raw = |bench: &mut Bench<'_>, rounds: u64| {
            bench.raw_stream(bytes, peers, rounds.max(LEAST_ROUNDS))
        };
        let mut variants = vec![
            ("round_robin", &a as _),
            ("peer_by_peer", &b as _),
            ("round_robin_batched", &c as _),
            ("peer_by_peer_batched", &d as _),
        ];
        // The raw run posts a receive for each peer's credit.
        variants.extend((peers <= 256).then_some(("raw_round_robin", &raw as _)));
        bench.measure(bytes, &format!("peers={peers}"), Unit::MillionsASecond, &variants)?;
    }
    Ok(())
}

/// Each rank of the first half sends to its match in the second, which under a launcher is on another
/// node. The figure is for one pair, and waits for the slowest.
pub(super) fn pairs(bench: &mut Bench<'_>) -> Outcome {
    let rank = bench.rank;
    let half = bench.ranks / 2;
    for (bytes, pairs) in itertools::iproduct!(
        bench.sizes(&[8, 256 << 10]),
        super::peer_counts(half + 1).collect::<Vec<_>>()
    ) {
        let targets = (rank < pairs).then_some(rank + half..=rank + half);
        let receives = (half..half + pairs).contains(&rank);
        let flow = Flow { bytes, targets, receives, run: 1, batched: false };
        bench.measure(
            bytes,
            &format!("pairs={pairs}"),
            Unit::Microseconds,
            &[("message", &|bench, rounds| flow.run(bench, rounds))],
        )?;
    }
    Ok(())
}
