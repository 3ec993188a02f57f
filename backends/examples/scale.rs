//! Measures how memory a rank and the time to end a phase grow with the job, in a calm simulation:
//! `cargo run --release --example scale -- 16384`.

use fabric_backends::{
    AnyPort, Blocking, Config, Delivery, Error, Event, Simulation, Transport, simulate,
};

const PHASES: u32 = 4;
const PEERS: u32 = 4;

fn resident_kib() -> f64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let kib = status
        .split_once("VmHWM:")
        .and_then(|(_, rest)| rest.split_whitespace().next()?.parse().ok());
    kib.unwrap_or(f64::NAN)
}

fn discard(_: &mut AnyPort, _: Event) -> Result<(), Error> {
    Ok(())
}

fn main() -> Result<(), Error> {
    let ranks = std::env::args().nth(1).unwrap_or_default().parse::<u32>();
    let ranks = ranks.map_err(|_| Error::Config("give the number of ranks".into()))?;
    let mut simulation = Simulation::new(1);
    let before = resident_kib();
    simulation.calm = true;
    let job = simulate(&simulation, ranks, &Config::default(), |port| {
        let me = port.info().address.rank;
        let start = port.now();
        for _ in 0..PHASES {
            port.begin()?;
            for step in 1..=PEERS {
                port.deliver_with(
                    (me + step * step * 1009) % ranks,
                    Delivery::new([0; 8]),
                    discard,
                )?;
            }
            port.finish_with(discard)?;
        }
        Ok::<_, Error>(((port.now() - start) / PHASES, port.counters()))
    })?;
    let ports = job.results.into_iter().collect::<Result<Vec<_>, _>>()?;
    let (time, counters) = ports[0];
    println!(
        "{ranks} ranks: {:.0} KiB a rank; a phase takes {time:.1?} and {:.2} waves; a rank contacts {} peers at most",
        (resident_kib() - before) / f64::from(ranks),
        counters.waves as f64 / f64::from(PHASES),
        ports.iter().map(|port| port.1.first_contacts).max().unwrap_or(0),
    );
    Ok(())
}
