//! The protocol on the simulated back end. `SEEDS=100..200` picks the seeds, and a failure names its own.

mod borrowed;
mod bounds;
mod calls;
mod collectives;
mod groups;
mod losses;
mod mailbox;
mod mixed;
mod mixing;
mod nodes;
mod ordered;
mod outliving;
mod progress;
mod random;
mod remote;
mod scale;
mod stalls;
mod started;
#[cfg(feature = "serde")]
mod typed;

use fabric_backends::{AnyPort, Config, Error, Event, Simulation, Transport, simulate};

type Outcome<T = ()> = Result<T, Error>;

fn seeds() -> impl Iterator<Item = u64> {
    fabric_conformance::seeds::seeds("0..120")
}

fn calm() -> Simulation {
    let mut simulation = Simulation::new(1);
    simulation.calm = true;
    simulation
}

/// Runs a job under a tenth of the seeds. Every port must end well.
fn passes(ranks: u32, config: &Config, body: impl Fn(&mut AnyPort, u32) -> Outcome) {
    for seed in seeds().take(seeds().count().div_ceil(10)) {
        let rank = |port: &mut AnyPort| body(port, port.info().address.rank);
        let run = std::panic::AssertUnwindSafe(|| {
            simulate(&Simulation::new(seed), ranks, config, rank).unwrap()
        });
        let job =
            std::panic::catch_unwind(run).unwrap_or_else(|_| panic!("seed {seed} has failed"));
        assert!(job.results.iter().all(Result::is_ok), "seed {seed}: {:?}", job.results);
    }
}

fn discard(_: &mut AnyPort, _: Event) -> Outcome {
    Ok(())
}

fn echo(port: &mut AnyPort, event: Event) -> Outcome {
    match event {
        Event::Request { payload, responder, .. } => port.respond(responder, payload),
        _ => Ok(()),
    }
}
