//! Every thread sends acknowledged buffers to threads that a hash picks, and takes what it is sent.

use std::time::{Duration, Instant};

use fabric_backends::{Address, Delivery, Event, Transport};

use crate::bench::{Bench, Outcome, ensure, hash};
use crate::measure::Unit;
use crate::raw::Direct;

/// A thread's sends that may be unacknowledged, in the raw run.
const WINDOW: usize = 8;

#[derive(Clone, Copy)]
struct Shuffle {
    bytes: usize,
    threads: u32,
    /// The threads of all ranks.
    all: u32,
}

impl Shuffle {
    fn target(self, sender: u32, round: u64) -> Address {
        let thread = (hash(sender.into(), round) % u64::from(self.all)) as u32;
        Address { rank: thread / self.threads, port: thread % self.threads }
    }

    fn count(self, rounds: u64, is_mine: impl Fn(Address) -> bool) -> u64 {
        itertools::iproduct!(0..self.all, 0..rounds)
            .filter(|&(sender, round)| is_mine(self.target(sender, round)))
            .count() as u64
    }

    /// Delivers what `next` gives, until the phase ends with `expected` deliveries taken and all acknowledged.
    fn exchange(
        self,
        bench: &mut Bench<'_>,
        expected: u64,
        next: impl Iterator<Item = (Address, Delivery)>,
    ) -> Outcome {
        let mut sent = 0;
        let mut arrived = 0;
        let mut acknowledged = 0;
        let mut take = |bench: &mut Bench<'_>, event| {
            acknowledged += u64::from(matches!(event, Event::Acknowledged { .. }));
            let Event::Delivery { payload, .. } = event else { return Ok(()) };
            arrived += 1;
            bench.check(&payload, self.bytes, arrived == 1)
        };
        for (to, delivery) in next {
            bench.deliver(to, delivery.acknowledged(), &mut take)?;
            sent += 1;
        }
        bench.finish(&mut take)?;
        ensure((arrived, acknowledged) == (expected, sent))
    }

    fn port_a_thread(self, bench: &mut Bench<'_>, rounds: u64) -> Outcome<(Duration, u64)> {
        let me = bench.port.info().address;
        let data = bench.data.slice(0..self.bytes);
        let expected = self.count(rounds, |to| to == me);
        let start = Instant::now();
        let next = (0..rounds).map(|round| {
            (self.target(me.rank * self.threads + me.port, round), Delivery::new(data.clone()))
        });
        self.exchange(bench, expected, next)
            .map(|()| (start.elapsed(), rounds * u64::from(self.all)))
    }

    /// The threads hand their buffers to port 0 of their rank.
    fn shared_port(self, bench: &mut Bench<'_>, rounds: u64) -> Outcome<(Duration, u64)> {
        let me = bench.port.info().address;
        let data = &bench.data.slice(0..self.bytes);
        let expected = self.count(rounds, |to| me == to.rank.into());
        let start = Instant::now();
        std::thread::scope(|scope| {
            let (sender, receiver) = crossbeam::channel::bounded(WINDOW * self.threads as usize);
            for (thread, sender) in
                (0..self.threads).filter(|_| me.port == 0).zip(std::iter::repeat(sender))
            {
                let target =
                    move |round| self.target(me.rank * self.threads + thread, round).rank.into();
                scope.spawn(move || {
                    (0..rounds).try_for_each(|round| {
                        sender.send((target(round), Delivery::new(data.clone()))).ok()
                    })
                });
            }
            self.exchange(bench, expected, receiver.into_iter())
        })?;
        Ok((start.elapsed(), rounds * u64::from(self.all)))
    }

    /// All threads call MPI on one communicator, with `MPI_Issend` and wildcard receives.
    fn mpi_multiple(self, bench: &mut Bench<'_>, rounds: u64) -> Outcome<(Duration, u64)> {
        let me = bench.port.info().address;
        let expected = self.count(rounds, |to| to == me);
        let start = Instant::now();
        let mut raw = bench.direct();
        let mut sent = 0;
        let mut posted = 0;
        while sent < rounds || posted < expected {
            let pending = raw.until(|p| {
                sent < rounds && p.sends < WINDOW || posted < expected && p.receives < WINDOW
            })?;
            if posted < expected && pending.receives < WINDOW {
                raw.receive(None, me.port, Direct::slot(self.bytes, posted, WINDOW))?;
                posted += 1;
            }
            if sent < rounds && pending.sends < WINDOW {
                let to = self.target(me.rank * self.threads + me.port, sent);
                raw.send(to.rank, to.port, 0..self.bytes)?;
                sent += 1;
            }
        }
        bench.leave_raw()?;
        let time = start.elapsed();
        (expected > 0).then(|| bench.direct().check(self.bytes)).transpose()?;
        Ok((time, rounds * u64::from(self.all)))
    }
}

pub(super) fn run(bench: &mut Bench<'_>) -> Outcome {
    if bench.runs_mpi() {
        bench.open_raw(true)?;
    }
    let bytes = bench.sizes(&[128 << 10])[0];
    let threads = bench.job.threads;
    let shuffle = Shuffle { bytes, threads, all: bench.ranks * threads };
    let variants = [
        (
            "port_a_thread",
            &(|bench: &mut Bench<'_>, rounds| shuffle.port_a_thread(bench, rounds)) as _,
        ),
        ("shared_port", &(|bench: &mut Bench<'_>, rounds| shuffle.shared_port(bench, rounds)) as _),
        ("raw_issend", &(|bench: &mut Bench<'_>, rounds| shuffle.mpi_multiple(bench, rounds)) as _),
    ];
    bench
        .measure(bytes, &format!("{}x{threads}", bench.ranks), Unit::Gigabytes(bytes), &variants)
        .map(drop)
}
