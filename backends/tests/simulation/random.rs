//! Random programs, under random limits.

use std::collections::HashMap;
use std::time::Duration;

use fabric_backends::{
    Address, AnyPort, Blocking, Channel, Collective, Config, Delivery, Error, Event, Failure,
    Payload, Pool, Request, Simulated, Simulation, Strategy, Transport, ignore, simulate,
};
use fastrand::Rng;

use crate::seeds;

const LARGEST: usize = 60_000;
const TIMEOUT: Duration = Duration::from_secs(5);
const CHANNELS: [Channel; 2] = [Channel::MAIN, Channel::named("other")];
/// These bits of a tag say how many more times its delivery is passed on.
const HOP: u64 = 1 << 56;
const HOPS: u64 = 7 * HOP;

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
    /// Sums of the tags of deliveries.
    sent: u64,
    received: u64,
    unacknowledged: u64,
    /// The tag of each open request, and whether it was given up.
    asked: HashMap<u64, bool>,
    /// A slow program keeps what it is given for a while.
    kept: Option<Payload>,
    /// Tags that are to be passed on as soon as there is room.
    to_pass_on: Vec<u64>,
}

impl Books {
    fn pass_on(&mut self, port: &mut AnyPort) {
        while let Some(&tag) = self.to_pass_on.last() {
            let to = (tag >> 16) as u32 % port.info().ranks;
            if port.deliver(to.into(), Delivery::new(bytes(tag)).tag(tag)).is_err() {
                return;
            }
            self.sent = self.sent.wrapping_add(tag);
            self.to_pass_on.pop();
        }
    }

    fn handle(&mut self, port: &mut AnyPort, event: Event) -> Result<(), Error> {
        match event {
            Event::Delivery { tag, payload, .. } => {
                assert!(*payload == bytes(tag) && tag >> 60 == self.phase, "a delivery is wrong");
                self.received = self.received.wrapping_add(tag);
                self.kept = Some(payload.detach());
                if tag & HOPS > 0 {
                    self.to_pass_on.push((tag - HOP) ^ 1 << 16);
                }
            }
            Event::Acknowledged { tag, .. } => {
                self.unacknowledged = self.unacknowledged.wrapping_sub(tag)
            }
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
        self.pass_on(port);
        Ok(())
    }

    fn deliver(
        &mut self,
        port: &mut AnyPort,
        to: Address,
        tag: u64,
        random: &mut Rng,
    ) -> Result<(), Error> {
        let mut delivery = Delivery::new(bytes(tag)).tag(tag);
        if random.u8(..4) == 0 {
            delivery = delivery.acknowledged();
            self.unacknowledged = self.unacknowledged.wrapping_add(tag);
        }
        if random.bool() {
            delivery = delivery.batched();
        }
        self.sent = self.sent.wrapping_add(tag);
        port.deliver_with(to, delivery, |port, event| self.handle(port, event))
    }

    fn request(
        &mut self,
        port: &mut AnyPort,
        to: Address,
        tag: u64,
        pool: &Pool,
        random: &mut Rng,
    ) -> Result<(), Error> {
        let mut request = Request::new(bytes(tag)).tag(tag);
        if random.bool() {
            request =
                request.answer_into(port.take_with(pool, |port, event| self.handle(port, event))?);
        }
        let fate = random.u8(..6);
        if fate == 0 {
            request = request.deadline(Duration::from_micros(random.u64(..300)));
        }
        self.asked.insert(tag, fate < 2);
        let id = port.request_with(to, request, |port, event| self.handle(port, event))?;
        if fate == 1 {
            port.cancel(id)?;
        }
        Ok(())
    }
}

/// One phase of random deliveries and requests. Returns the sum of all tags that were delivered.
fn phase(port: &mut AnyPort, phase: u64, quiesces: bool, random: &mut Rng) -> Result<u64, Error> {
    let everyone: Vec<_> = port.info().everyone().collect();
    let pool = Pool::new(LARGEST, 3)?;
    let mut books = Books { phase, ..Books::default() };
    port.begin()?;

    // Some phases are floods of one port, and some have no message.
    let is_flood = random.bool();
    if is_flood && random.u8(..4) == 0 {
        for turn in 0..600 {
            books.deliver(port, everyone[0], phase << 60 | turn << 16 | 200, random)?;
        }
    }
    for _ in 0..random.usize(..=200) >> random.u32(..8) {
        let to = everyone[if is_flood { 0 } else { random.usize(..everyone.len()) }];
        let len = random.u64(..=LARGEST as u64) >> random.u32(..14);
        let tag = phase << 60 | random.u64(..1 << 40) << 16 | len;
        let hops = if quiesces { random.u64(..4) * HOP } else { 0 };
        match random.u8(..60) {
            0 => port.flush_with(|port, event| books.handle(port, event))?,
            1..20 => books.request(port, to, tag, &pool, random)?,
            _ => books.deliver(port, to, tag | hops, random)?,
        }
    }
    if quiesces {
        port.quiesce_with(|port, event| books.handle(port, event))?;
    } else {
        port.finish_with(|port, event| books.handle(port, event))?;
    }

    assert!(
        books.asked.is_empty() && books.unacknowledged == 0,
        "the phase ended before its answers"
    );
    assert!(books.to_pass_on.is_empty(), "the phase ended before its handlers");
    assert_eq!(pool.available(), 3, "a buffer has not come back");
    let sums = port.collect_with(Collective::Sum, &[books.sent, books.received], ignore)?;
    assert_eq!(sums[0], sums[1], "the phase ended before its deliveries");
    port.sleep(Duration::from_micros(random.u64(..1000)));
    Ok(sums[0])
}

fn program(seed: u64, port: &mut AnyPort) -> Result<u64, Error> {
    let mut agreed = Rng::with_seed(seed);
    let mut random = Rng::with_seed(seed << 16 | port.info().index() as u64);
    let mut total = 0u64;
    for number in 0..3 {
        let mut port = port.on(CHANNELS[agreed.usize(..CHANNELS.len())])?;
        total = total.wrapping_add(phase(&mut port, number, agreed.bool(), &mut random)?);
    }
    Ok(total)
}

/// A job of a few ports with small limits, down to the least that are legal.
fn job(simulation: &Simulation, checksums: bool) -> (Simulated<u64, Error>, Config) {
    let seed = simulation.seed;
    let mut random = Rng::with_seed(!seed);
    let mut config = Config::default();
    config.delivery_bytes = LARGEST;
    config.request_bytes = LARGEST;
    config.delivery_buffers = random.usize(1..4);
    config.request_buffers = random.usize(1..3);
    config.max_requests = random.usize(1..6);
    config.unasked_bytes = 1 << random.u32(..20);
    config.ports = random.u32(1..3);
    config.peer_timeout = TIMEOUT;
    config.checksums = random.bool() || checksums;
    config.receive = (random.u8(..4) == 0).then_some(Strategy::Wildcard);
    config.progress_thread = random.bool();
    let ranks = random.u32(2..6);
    let run = || simulate(simulation, ranks, &config, |port| program(seed, port)).unwrap();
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
        // The budget, which is one loan at least, the answers to this port's requests, and for each peer its least
        // window and the protocol's own records.
        let bound = config.unasked_bytes.max(66_000)
            + config.max_requests * 33_000
            + results.len() * (512 + 4096);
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
        let mut simulation = Simulation::new(seed);
        let mut random = Rng::with_seed(seed);
        let victim = random.u32(..2);
        let at = job(&simulation, false).0.statistics.elapsed.mul_f64(random.f64());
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
