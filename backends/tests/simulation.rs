//! Random programs on the simulated back end. `SEEDS=100..200` picks the seeds, and a failure names its own.

use std::collections::HashMap;
use std::time::Duration;

use fabric_backends::{
    AnyPort, Blocking, Collective, Config, Delivery, Error, Event, Failure, Payload, Pool, Request,
    Simulated, Simulation, Strategy, Transport, ignore, simulate,
};
use fastrand::Rng;

const LARGEST: usize = 6000;
const TIMEOUT: Duration = Duration::from_secs(5);

fn seeds() -> impl Iterator<Item = u64> {
    let range = std::env::var("SEEDS").unwrap_or("0..300".into());
    let (first, end) = range.split_once("..").expect("SEEDS is a range, such as 100..200");
    first.parse().unwrap()..end.parse().unwrap()
}

/// The bytes that go with a tag, whose low 16 bits are their number.
fn bytes(tag: u64) -> Vec<u8> {
    let mut bytes = vec![0; tag as u16 as usize];
    Rng::with_seed(tag).fill(&mut bytes);
    bytes
}

/// What one port has seen of a phase.
#[derive(Default)]
struct Books {
    phase: u64,
    /// Sums of tags: deliveries sent, deliveries received, and acknowledgements that are still due.
    sums: [u64; 3],
    /// The tag of each open request, and whether it was given up.
    asked: HashMap<u64, bool>,
    /// A slow program keeps what it is given for a while.
    kept: Vec<Payload>,
}

impl Books {
    fn handle(&mut self, port: &mut AnyPort, event: Event) -> Result<(), Error> {
        match event {
            Event::Delivery { tag, payload, .. } => {
                assert!(*payload == bytes(tag) && tag >> 60 == self.phase, "a delivery is wrong");
                self.sums[1] = self.sums[1].wrapping_add(tag);
                self.kept =
                    vec![payload].into_iter().filter(|payload| payload.len() < 100).collect();
            }
            Event::Acknowledged { tag, .. } => self.sums[2] = self.sums[2].wrapping_sub(tag),
            Event::Request { tag, payload, responder, .. } => {
                assert!(*payload == bytes(tag) && tag >> 60 == self.phase, "a request is wrong");
                if tag % 7 > 0 {
                    port.respond(responder, payload)?;
                }
            }
            Event::Response { tag, result, .. } => {
                match (self.asked.remove(&tag).expect("one response a request"), result) {
                    (_, Ok(payload)) => {
                        assert!(*payload == bytes(tag) && tag % 7 > 0, "an answer is wrong")
                    }
                    (true, Err(Failure::Cancelled | Failure::Deadline)) => {}
                    // One that was given up may also be turned down unseen.
                    (given_up, Err(failure)) => assert!(
                        failure == Failure::Unanswered && (given_up || tag % 7 == 0),
                        "{failure}"
                    ),
                }
            }
            Event::Room { .. } => {}
            other => panic!("unexpected: {other:?}"),
        }
        Ok(())
    }
}

/// Phases of random deliveries and requests. Returns the sum of all tags that were delivered.
fn program(seed: u64, port: &mut AnyPort) -> Result<u64, Error> {
    let (everyone, mut total) = (port.info().everyone().collect::<Vec<_>>(), 0u64);
    let (mut random, pool) =
        (Rng::with_seed(seed << 16 | port.info().index() as u64), Pool::new(LARGEST, 3)?);
    for phase in 0..3 {
        let mut books = Books { phase, ..Books::default() };
        port.begin()?;
        // Some phases are floods of one port, and some have no message.
        let (count, flood) = (random.usize(..=200) >> random.u32(..8), random.bool());
        for tag in (0..if flood && random.u8(..4) == 0 { 600 } else { 0 })
            .map(|turn| phase << 60 | turn << 16 | 200)
        {
            books.sums[0] = books.sums[0].wrapping_add(tag);
            port.deliver_with(
                everyone[0],
                Delivery::new(&bytes(tag)[..]).tag(tag),
                |port, event| books.handle(port, event),
            )?;
        }
        for _ in 0..count {
            let to = everyone[if flood { 0 } else { random.usize(..everyone.len()) }];
            let tag = phase << 60
                | random.u64(..1 << 40) << 16
                | random.u64(..=LARGEST as u64) >> random.u32(..12);
            let payload = Payload::from(&bytes(tag)[..]);
            if random.u8(..3) > 0 {
                let (mut delivery, acknowledged) =
                    (Delivery::new(payload).tag(tag), random.u8(..4) == 0);
                delivery = if acknowledged { delivery.acknowledged() } else { delivery };
                delivery = if random.bool() { delivery.batched() } else { delivery };
                books.sums[0] = books.sums[0].wrapping_add(tag);
                books.sums[2] = books.sums[2].wrapping_add(if acknowledged { tag } else { 0 });
                port.deliver_with(to, delivery, |port, event| books.handle(port, event))?;
                continue;
            }
            let (needs_buffer, fate) =
                (payload.len() > port.info().eager_bytes || random.bool(), random.u8(..6));
            let mut request = Request::new(payload).tag(tag);
            if needs_buffer {
                request = request
                    .answer_into(port.take_with(&pool, |port, event| books.handle(port, event))?);
            }
            request = if fate == 0 {
                request.deadline(Duration::from_micros(random.u64(..300)))
            } else {
                request
            };
            books.asked.insert(tag, fate < 2);
            let id = port.request_with(to, request, |port, event| books.handle(port, event))?;
            if fate == 1 {
                port.cancel(id)?;
            }
        }
        port.finish_with(|port, event| books.handle(port, event))?;
        assert!(books.asked.is_empty() && books.sums[2] == 0, "the phase ended before its answers");
        assert_eq!(pool.available(), 3, "a buffer has not come back");
        let sums = port.collect_with(Collective::Sum, &books.sums, ignore)?;
        assert_eq!(sums[0], sums[1], "the phase ended before its deliveries");
        total = total.wrapping_add(sums[0]);
    }
    Ok(total)
}

/// A job of a few ports with small limits, down to the least that are legal.
fn job(simulation: &Simulation, checksums: bool) -> (Simulated<u64, Error>, Config) {
    let (seed, mut config) = (simulation.seed, Config::default());
    let mut random = Rng::with_seed(!seed);
    (config.delivery_bytes, config.request_bytes) = (LARGEST, LARGEST);
    (config.delivery_buffers, config.request_buffers, config.max_requests) =
        (random.usize(1..4), random.usize(1..3), random.usize(1..6));
    (config.unasked_bytes, config.ports) = (1 << random.u32(..18), random.u32(1..3));
    (config.peer_timeout, config.checksums) = (TIMEOUT, checksums || random.bool());
    config.receive = random.bool().then_some(Strategy::Wildcard);
    let run =
        || simulate(simulation, 2 + seed as u32 % 4, &config, |port| program(seed, port)).unwrap();
    (std::panic::catch_unwind(run).unwrap_or_else(|_| panic!("seed {seed} has failed")), config)
}

#[test]
fn every_message_arrives_once_in_its_phase_within_bounded_memory() {
    for seed in seeds() {
        let (Simulated { results, statistics, .. }, config) = job(&Simulation::new(seed), false);
        assert!(
            results.iter().all(|result| result.is_ok() && *result == results[0]),
            "seed {seed}: {results:?}"
        );
        // A window of deliveries, one of requests, the answers to this port's, and the protocol's own records.
        let window = (config.unasked_bytes / results.len()).max(512);
        let bound = results.len() * (2 * window + 4096) + config.max_requests * window / 2;
        assert!(statistics.most_unasked_bytes <= bound, "seed {seed}: {statistics:?}");
    }
}

#[test]
fn a_seed_replays() {
    let digest = |seed| job(&Simulation::new(seed), false).0.statistics.digest;
    let digests: Vec<_> = (0..20).map(digest).collect();
    assert_eq!((0..20).map(digest).collect::<Vec<_>>(), digests);
    assert_ne!(digests[0], digests[4]);
}

#[test]
fn a_rank_that_dies_is_named_by_every_other_in_time() {
    let mut named = 0;
    for seed in seeds() {
        let (mut simulation, mut random) = (Simulation::new(seed), Rng::with_seed(seed));
        let (victim, at) =
            (random.u32(..2), job(&simulation, false).0.statistics.elapsed.mul_f64(random.f64()));
        simulation.kill = Some((victim, at));
        let (Simulated { results, statistics, .. }, config) = job(&simulation, false);
        for (port, result) in (0..).zip(&results).filter(|(port, _)| port / config.ports != victim)
        {
            let is_named =
                matches!(result, Err(Error::PeerLost { peer, .. }) if peer.rank == victim);
            assert!(result.is_ok() || is_named, "seed {seed}, port {port}: {result:?}");
            named += usize::from(is_named);
        }
        // A port that is closing lingers for a few seconds more.
        assert!(statistics.elapsed < at + 2 * TIMEOUT, "seed {seed}: {statistics:?}");
    }
    assert!(named > 0);
}

#[test]
fn a_flipped_bit_in_any_message_fails_the_job_and_reaches_no_program() {
    let mut caught = 0;
    for seed in seeds() {
        let mut simulation = Simulation::new(seed);
        simulation.flip =
            Some(Rng::with_seed(seed).u64(..job(&simulation, true).0.statistics.messages));
        // The program checks all that it is given. An empty message has no bit to flip.
        let results = job(&simulation, true).0.results;
        let is_caught = results.iter().any(|result| {
            result.as_ref().is_err_and(|error| error.to_string().contains("damaged"))
        });
        assert!(is_caught || results.iter().all(Result::is_ok), "seed {seed}: {results:?}");
        caught += usize::from(is_caught);
    }
    assert!(2 * caught >= seeds().count());
}

#[test]
fn sixteen_thousand_ranks_fit_the_mappings_of_one_process() {
    let mut simulation = Simulation::new(1);
    simulation.calm = true;
    let job = simulate(&simulation, 16_384, &Config::default(), |port| {
        port.collect_with(Collective::Sum, &[1], ignore).map(|sums| sums[0])
    });
    assert!(job.unwrap().results.iter().all(|sum| *sum == Ok(16_384)));
}

#[test]
fn a_deadlock_is_reported_with_its_seed() {
    let job =
        simulate(&Simulation::new(7), 3, &Config::default(), |port| port.wait().map(drop)).unwrap();
    assert!(job.results[0].as_ref().unwrap_err().to_string().contains("seed 7 is deadlocked"));
}

#[test]
fn counters_tell_what_was_sent_and_what_arrived() {
    let job = simulate(&Simulation::new(1), 2, &Config::default(), |port| {
        let echo = |port: &mut AnyPort, event| match event {
            Event::Request { payload, responder, .. } => port.respond(responder, payload),
            _ => Ok(()),
        };
        if port.info().index() == 0 {
            (0..20).try_for_each(|_| port.deliver_with(1, Delivery::new([1; 10_000]), echo))?;
            (0..50)
                .try_for_each(|_| port.deliver_with(1, Delivery::new([1; 8]).batched(), echo))?;
            port.call_with(1, Request::new("five."), echo)??;
        }
        port.finish_with(echo).map(|()| port.counters())
    });
    let [sender, receiver] =
        [0, 1].map(|rank| job.as_ref().unwrap().results[rank].clone().unwrap());
    assert_eq!((sender.sent, sender.received), (receiver.received, receiver.sent));
    assert_eq!(
        [sender.sent.deliveries, sender.sent.requests, sender.sent.bytes, sender.received.bytes],
        [70, 1, 200_405, 5]
    );
    assert!(
        sender.stalls > 0 && sender.first_contacts == 1 && receiver.peak_delivery_buffers > 0,
        "{sender:?} {receiver:?}"
    );
}
