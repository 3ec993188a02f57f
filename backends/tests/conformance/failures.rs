//! Jobs that must end, with a message that names the cause.

use std::time::Duration;

use fabric_backends::{AnyPort, Blocking, Collective, Config, Delivery, Error, Transport};

use crate::support::{Outcome, collect};

/// Each case, and what its job must print.
pub(crate) const CASES: [(&str, &str); 5] = [
    ("slow", "every delivery was taken"),
    ("frozen", "rank 2 is lost: it has not answered"),
    ("failed", "rank 2 gave up"),
    ("disagreement", "delivery_bytes=12345"),
    ("mismatch", "called different collectives"),
];

const SLOW_DELIVERIES: usize = 60;

pub(crate) fn configure(case: &str, config: &mut Config) {
    let is_rank_2 = |name| std::env::var(name).is_ok_and(|rank| rank == "2");
    match case {
        "frozen" | "slow" => config.peer_timeout = Duration::from_secs(1),
        "disagreement" if ["FABRIC_RANK", "PMIX_RANK", "PMI_RANK"].into_iter().any(is_rank_2) => {
            config.delivery_bytes = 12345;
        }
        _ => {}
    }
}

pub(crate) fn run(case: &str, port: &mut AnyPort) -> Outcome {
    // The slow rank's signs of life are its first contacts, which some fabrics make only when polled.
    if case != "slow" {
        collect(port, Collective::Barrier, &[])?;
    }
    match (case, port.info().address.rank) {
        ("frozen", 2) => std::thread::sleep(Duration::from_secs(3)),
        // For twice the timeout, rank 0 is behind with its events. It polls, so it is not lost.
        ("slow", 0) => {
            for _ in 0..2 * SLOW_DELIVERIES {
                port.wait()?;
                std::thread::sleep(Duration::from_millis(20));
            }
            return Err(Error::Usage("every delivery was taken".into()));
        }
        ("slow", _) => (0..SLOW_DELIVERIES)
            .try_for_each(|_| port.deliver(0.into(), Delivery::new(()).batched()))?,
        ("failed", 2) => return Err(Error::Usage("rank 2 gave up".into())),
        ("mismatch", rank) => {
            port.collect(if rank == 2 { Collective::Max } else { Collective::Sum }, &[1])?
        }
        _ => {}
    }
    port.wait().map(|event| panic!("unexpected: {event:?}"))
}
