//! One collective over all ranks, again and again. The size is that of a rank's whole buffer, of `f64` items.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use fabric_backends::{Collectives, Parts, Sum};

use crate::arguments::Operation;
use crate::bench::{Bench, Outcome, ensure, resident_kib};
use crate::measure::{Run, Unit};

/// Every rank's memory, which is touched before any call.
struct Buffers {
    operation: Operation,
    /// The items that a rank gives each other, where the operation divides its buffer.
    share: usize,
    own: Vec<f64>,
    parts: Parts<f64>,
}

impl Buffers {
    fn refill(&mut self, rank: u32) {
        self.own.fill(f64::from(rank + 1));
    }

    /// Checks the result of one call.
    fn check(&self, result: &[f64], ranks: u32) -> Outcome {
        let is_from_each = || {
            result
                .chunks(self.share)
                .zip(1..)
                .all(|(part, from)| part.iter().all(|&item| item == f64::from(from)))
        };
        ensure(match self.operation {
            Operation::Barrier => true,
            Operation::Broadcast => result.iter().all(|&item| item == 1.0),
            Operation::AllReduce => {
                result.iter().all(|&item| item == f64::from(ranks * (ranks + 1) / 2))
            }
            Operation::AllGather | Operation::AllToAll => {
                result.len() == self.own.len() && is_from_each()
            }
        })
    }

    /// Calls the operation so many times.
    fn call(&mut self, bench: &mut Bench<'_>, rounds: u64) -> Outcome {
        let port = &mut *bench.port;
        let mut rounds = 0..rounds;
        match self.operation {
            Operation::Barrier => rounds.try_for_each(|_| port.barrier())?,
            Operation::Broadcast => rounds.try_for_each(|_| port.broadcast(0, &mut self.own))?,
            Operation::AllReduce => {
                rounds.try_for_each(|_| port.all_reduce_each(&mut self.own, Sum))?
            }
            Operation::AllGather => rounds
                .try_for_each(|_| port.all_gather_into(&self.own[..self.share], &mut self.parts))?,
            Operation::AllToAll => {
                let parts: Vec<_> = self.own.chunks(self.share).collect();
                rounds.try_for_each(|_| port.all_to_all_into(&parts, &mut self.parts))?;
            }
        }
        Ok(())
    }

    fn run(&mut self, bench: &mut Bench<'_>, rounds: u64) -> Outcome<(Duration, u64)> {
        self.refill(bench.rank);
        bench.port.barrier()?;
        let start = Instant::now();
        self.call(bench, rounds)?;
        // A root may return before the others have their data.
        bench.port.barrier()?;
        Ok((start.elapsed(), rounds))
    }

    #[cfg(feature = "mpi")]
    fn run_on_mpi(
        &mut self,
        bench: &mut Bench<'_>,
        result: &mut [f64],
        rounds: u64,
    ) -> Outcome<(Duration, u64)> {
        let mpi = bench.raw_collectives();
        self.refill(bench.rank);
        mpi.barrier();
        let start = Instant::now();
        for _ in 0..rounds {
            match self.operation {
                Operation::Barrier => mpi.barrier(),
                Operation::Broadcast => mpi.broadcast(&mut self.own),
                Operation::AllReduce => mpi.all_reduce(&self.own, result),
                Operation::AllGather => mpi.all_gather(&self.own[..self.share], result),
                Operation::AllToAll => mpi.all_to_all(&self.own, result),
            }
        }
        mpi.barrier();
        let time = start.elapsed();
        self.check(
            if self.operation == Operation::Broadcast { &self.own } else { result },
            bench.ranks,
        )
        .map(|()| (time, rounds))
    }
}

fn measure(bench: &mut Bench<'_>, operation: Operation, bytes: usize) -> Outcome {
    let case = operation.to_string();
    let parts = if operation.divides() { bench.ranks as usize } else { 1 };
    let share = (bytes / size_of::<f64>() / parts).max(1);
    let mut buffers =
        Buffers { operation, share, own: vec![0.0; share * parts], parts: Parts::default() };
    buffers.refill(bench.rank);

    let before_kib = resident_kib();
    buffers.call(bench, 1)?;
    let grown_bytes = (resident_kib() - before_kib) * 1024.0 - size_of_val(&*buffers.parts) as f64;
    let extra_mb = bench.max(grown_bytes as u64)? as f64 / 1e6;
    buffers.check(if operation.divides() { &buffers.parts } else { &buffers.own }, bench.ranks)?;

    let buffers = RefCell::new(buffers);
    let ours = |bench: &mut Bench<'_>, rounds| buffers.borrow_mut().run(bench, rounds);
    #[cfg_attr(not(feature = "mpi"), expect(unused_mut))]
    let mut variants: Vec<(&str, Run<'_>)> = vec![("time", &ours)];
    #[cfg(feature = "mpi")]
    let result = RefCell::new(vec![0.0; share * parts]);
    #[cfg(feature = "mpi")]
    let raw = |bench: &mut Bench<'_>, rounds| {
        buffers.borrow_mut().run_on_mpi(bench, &mut result.borrow_mut(), rounds)
    };
    #[cfg(feature = "mpi")]
    if bench.open_raw_on_mpi()? {
        variants.push(("raw_time", &raw));
    }
    let seconds = bench.measure(bytes, &case, Unit::Microseconds, &variants)?;
    if let Some(seconds) = seconds.first().filter(|_| bytes > 0) {
        bench.note(bytes, &case, "buffer_bandwidth", "GB/s", bytes as f64 / seconds / 1e9);
    }
    bench.note(bytes, &case, "extra_memory", "MB", extra_mb);
    Ok(())
}

pub(super) fn run(bench: &mut Bench<'_>, operation: Operation) -> Outcome {
    let sizes = if operation == Operation::Barrier {
        vec![0]
    } else {
        bench.sizes(&[8, 64, 1 << 10, 8 << 10, 128 << 10, 1 << 20, 16 << 20])
    };
    sizes.into_iter().try_for_each(|bytes| measure(bench, operation, bytes))
}
