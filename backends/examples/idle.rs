//! Measures the processor time of an idle rank: `cargo run --release --example idle -- BACKEND PROVIDER`.

use std::time::{Duration, Instant};

use fabric_backends::{Error, Options, Transport, run};
use rustix::time::{ClockId, clock_gettime};

fn processor_seconds() -> f64 {
    let time = clock_gettime(ClockId::ProcessCPUTime);
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

fn main() -> Result<(), Error> {
    let mut options = Options::default();
    let mut words = std::env::args().skip(1);
    options.backend = words.next().as_deref().unwrap_or("auto").parse()?;
    options.config.provider = words.next();
    options.ranks = Some(2);
    run(&options, |port| {
        let start = Instant::now();
        let before = processor_seconds();
        port.poll(Some(Duration::from_secs(4)))?;
        let percent = 100.0 * (processor_seconds() - before) / start.elapsed().as_secs_f64();
        let info = port.info();
        println!(
            "{} on {} over {}: {percent:.2}% of a core",
            info.address, info.library, info.provider
        );
        Ok(())
    })
    .map(drop)
}
