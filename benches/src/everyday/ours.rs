//! One job of our calls, written as a user's program would be: plain vectors, and the default settings.
//!
//! Each rank sends what it has just received, so no data stays in its sender's cache. A repeat is enough calls to take
//! [`LEAST_SECONDS`] at the slowest rank, and a figure is the median of [`REPEATS`]. `twin.c` does the same on MPI.

use std::time::Instant;

use fabric_backends::{
    AnyPort, Blocking, Collectives, Event, Max, Options, Ordered, Parts, Sum, Transport, ignore,
};

use super::Call;
use super::programs::{ConjugateGradient, SampleSort};
use crate::arguments::EverydayJob;
use crate::bench::{Outcome, ensure};
use crate::measure::quantile;

const REPEATS: usize = 3;
const LEAST_SECONDS: f64 = 0.004;

struct Buffers {
    items: Vec<f64>,
    room: Vec<f64>,
    /// What the last all-gather or all-to-all has brought, and the room for the next.
    parts: [Parts<f64>; 2],
    sort: SampleSort,
    gradient: ConjugateGradient,
}

impl Buffers {
    fn new(port: &mut AnyPort, call: Call, bytes: usize) -> Outcome<Self> {
        // A sum of these stays what it is.
        let items = vec![f64::INFINITY; (bytes / size_of::<f64>()).max(1)];
        let mut parts = [Parts::default(), Parts::default()];
        if call.has_parts() {
            port.all_gather_into(&items, &mut parts[0])?;
        }
        let count_for = |program| if call == program { items.len() } else { 0 };
        let sort = SampleSort::new(count_for(Call::SampleSort), port.info().members());
        let gradient = ConjugateGradient::new(count_for(Call::ConjugateGradient));
        Ok(Self { room: vec![0.0; items.len()], items, parts, sort, gradient })
    }

    fn make(&mut self, port: &mut AnyPort, call: Call, turn: usize) -> Outcome {
        let me = port.info().index();
        let members = port.info().members();
        let next = (me + 1) % members;
        let Self { items, room, parts, sort, gradient } = self;
        let [received, free] = parts;
        match call {
            Call::SendAndReceive if me == 0 => {
                port.send(1, 0, items)?;
                port.receive(1, 0, items)?;
            }
            Call::SendAndReceive if me == 1 => {
                port.receive(0, 0, items)?;
                port.send(0, 0, items)?;
            }
            Call::CallWith if me == 0 => {
                let answer = port.call_with(1, &items[..], ignore)??;
                items.copy_from_slice(answer.cast()?);
            }
            Call::CallWith if me == 1 => {
                let Event::Request { payload, responder, .. } = port.wait()? else {
                    return ensure(false);
                };
                port.respond(responder, payload)?;
            }
            Call::SendAndReceive | Call::CallWith => {}
            Call::SendReceive => {
                port.send_receive(
                    0,
                    (next, &items[..]),
                    ((me + members - 1) % members, &mut room[..]),
                )?;
                std::mem::swap(items, room);
            }
            Call::Broadcast => port.broadcast(turn % members, items)?,
            Call::AllReduce => port.all_reduce_each(items, Sum)?,
            Call::AllGather => {
                port.all_gather_into(&received[next * items.len()..][..items.len()], free)?;
                std::mem::swap(received, free);
            }
            Call::AllToAll => {
                port.all_to_all_into(&Vec::from_iter(received.by_member()), free)?;
                std::mem::swap(received, free);
            }
            Call::Barrier => port.barrier()?,
            Call::SampleSort => sort.run(port, turn)?,
            Call::ConjugateGradient => gradient.run(port)?,
        }
        Ok(())
    }

    /// The seconds that the slowest rank takes for so many calls.
    fn time(&mut self, port: &mut AnyPort, call: Call, turns: usize) -> Outcome<f64> {
        port.barrier()?;
        let start = Instant::now();
        (0..turns).try_for_each(|turn| self.make(port, call, turn))?;
        port.all_reduce(start.elapsed().as_secs_f64(), Max)
    }
}

/// The microseconds of one call.
fn measure(port: &mut AnyPort, call: Call, bytes: usize) -> Outcome<f64> {
    let mut buffers = Buffers::new(port, call, bytes)?;
    let mut turns = port.info().members();
    buffers.time(port, call, turns)?;
    while buffers.time(port, call, turns)? < LEAST_SECONDS {
        turns *= 2;
    }
    let mut seconds =
        (0..REPEATS).map(|_| buffers.time(port, call, turns)).collect::<Outcome<Vec<_>>>()?;
    ensure(buffers.items.iter().chain(&*buffers.parts[0]).all(|item| item.is_infinite()))?;
    Ok(1e6 * quantile(&mut seconds, 0.5) / turns as f64)
}

/// Prints each size and its time, and then the back end.
pub(crate) fn run(job: &EverydayJob) -> Outcome {
    let mut options = Options::default();
    options.backend = job.fabric.backend;
    options.ranks = Some(job.fabric.ranks);
    options.config.provider = job.fabric.provider.clone();

    let rank = |port: &mut AnyPort| {
        let info = port.info().clone();
        if !super::outnumber_cores(info.ranks) {
            crate::scenarios::pin(info.address.rank);
        }
        let mut lines = String::new();
        for &bytes in &job.sizes {
            lines += &format!("{bytes} {}\n", measure(port, job.call, bytes)?);
        }
        if info.index() == 0 {
            if info.is_over_tcp {
                crate::record::print(super::OVER_TCP);
            }
            crate::record::print(&format!(
                "{lines}{}{} {}, {}",
                super::ON,
                info.backend,
                info.library,
                info.provider
            ));
        }
        Ok(())
    };
    fabric_backends::run(&options, rank).map(drop)
}
