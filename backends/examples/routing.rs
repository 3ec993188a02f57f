//! Measures how a mailbox routes uniform traffic, in a calm simulation: `cargo run --release --example routing -- 4096`.

use fabric_backends::{Config, Error, Mailbox, Simulation, Transport, simulate};

const ITEMS_A_RANK: usize = 60_000;

fn main() -> Result<(), Error> {
    let ranks = std::env::args().nth(1).unwrap_or_default().parse::<u32>();
    let ranks = ranks.map_err(|_| Error::Config("give the number of ranks".into()))?;
    let mut simulation = Simulation::new(1);
    simulation.calm = true;
    let job = simulate(&simulation, ranks, &Config::default(), |port| {
        let mut random = fastrand::Rng::with_seed(port.info().index() as u64);
        let mut mailbox = Mailbox::new(port, |_, _: u64| {})?;
        for _ in 0..ITEMS_A_RANK {
            mailbox.send(port, random.usize(..ranks as usize), 0)?;
        }
        mailbox.quiesce(port).map(|()| port.counters())
    })?;
    let counters = job.results.into_iter().collect::<Result<Vec<_>, _>>()?;
    let bytes: u64 = counters.iter().map(|port| port.sent.bytes).sum();
    let batches: u64 = counters.iter().map(|port| port.sent.deliveries + port.sent.requests).sum();
    println!(
        "{ranks} ranks: {} peers at most; {} bytes a batch; {} bytes a packet of 4,000, the protocol's own packets included",
        counters.iter().map(|port| port.first_contacts).max().unwrap_or(0),
        bytes / batches.max(1),
        bytes / job.statistics.messages.max(1),
    );
    Ok(())
}
