//! A whole job in one thread, on a virtual clock.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use fabric_sim::{Simulation, Statistics, World};
use fabric_transport::internal::with_small_pages;
use fabric_transport::{Config, Error};

use crate::AnyPort;

/// Each port's stack takes two of the mappings that Linux allows a process.
const MOST_PORTS: u64 = 24_576;

/// The end of a simulated job.
#[derive(Debug)]
#[non_exhaustive]
pub struct Simulated<T, E> {
    /// What each port returned, by rank and then port.
    pub results: Vec<Result<T, E>>,
    /// What the network saw.
    pub statistics: Statistics,
}

/// Runs `body` on every port of a simulated job, and closes the ports.
///
/// The protocol is the real one. Ports take turns on this thread whenever they poll or
/// [`sleep`](AnyPort::sleep), and virtual time passes only then. For a seed to replay, `body` must start no thread and read no clock but
/// [`now`](crate::Transport::now). It must hold no lock, that another port takes, across a poll.
///
/// ```
/// use fabric_backends::{Blocking, Collective, Config, Error, Simulation, ignore, simulate};
///
/// for seed in 0..20 {
///     let job = simulate(&Simulation::new(seed), 5, &Config::default(), |port| {
///         port.collect_with(Collective::Sum, &[2], ignore).map(|sums| sums[0])
///     })?;
///     assert_eq!(job.results, vec![Ok(10); 5], "seed {seed}");
/// }
/// # Ok::<(), Error>(())
/// ```
pub fn simulate<T, E: Display + From<Error>>(
    simulation: &Simulation,
    ranks: u32,
    config: &Config,
    body: impl Fn(&mut AnyPort) -> Result<T, E>,
) -> Result<Simulated<T, E>, Error> {
    let body = &body;
    let (results, statistics) = with_small_pages(|| {
        let (ports, world) = open(simulation, ranks, config)?;
        world.run(ports.into_iter().map(|mut port| move || port.serve(body)))
    })?;
    Ok(Simulated { results, statistics })
}

fn open(
    simulation: &Simulation,
    ranks: u32,
    config: &Config,
) -> Result<(Vec<AnyPort>, Arc<World>), Error> {
    config.check()?;
    let ports = u64::from(ranks) * u64::from(config.ports);
    if !(1..=MOST_PORTS).contains(&ports) {
        return Err(Error::Config(format!(
            "cannot simulate {ports} ports: from 1 to {MOST_PORTS} can be"
        )));
    }
    // Spinning would only spend real time.
    let mut config = config.clone();
    config.spin = Duration::ZERO;
    let (endpoints, world) = fabric_sim::open(ranks, &config, simulation)?;
    Ok((AnyPort::over(endpoints, &config)?, world))
}
