//! Jobs that must end, with a message that names the cause.

use std::time::Duration;

use fabric_backends::{
    AnyPort, Blocking, Collective, Config, Delivery, Error, Transport, Window, ignore,
};

use crate::support::{DELIVERY_BUFFERS, Outcome, finish, unexpected};

/// Each case, and what its job must print.
pub(crate) const CASES: [(&str, &str); 9] = [
    ("woken", "the waker has ended the sleep"),
    ("stalled", "the program keeps payloads up to `Config::kept_bytes`"),
    ("ignored", "the handler `ignore` has dropped a message from rank 1"),
    ("slow", "every delivery was taken"),
    ("frozen", "rank 2 is lost"),
    ("locked", "rank 2 gave up its lock"),
    ("failed", "rank 2 gave up"),
    ("disagreement", "delivery_bytes=12345"),
    ("mismatch", "the collectives differ"),
];

const SLOW_DELIVERIES: usize = 60;

pub(crate) fn configure(case: &str, config: &mut Config) {
    let is_rank_2 = |name| std::env::var(name).is_ok_and(|rank| rank == "2");
    match case {
        "frozen" | "slow" => config.peer_timeout = Duration::from_secs(1),
        "stalled" => config.peer_timeout = Duration::from_millis(500),
        // No timer of the port's ends a sleep before the test's own timeout.
        "woken" => config.peer_timeout = Duration::from_secs(86_400),
        "disagreement" if ["FABRIC_RANK", "PMIX_RANK", "PMI_RANK"].into_iter().any(is_rank_2) => {
            config.delivery_bytes = 12345;
        }
        _ => {}
    }
}

pub(crate) fn run(case: &str, port: &mut AnyPort) -> Outcome {
    // The slow rank's signs of life are its first contacts, which some fabrics make only when polled.
    if !["slow", "woken"].contains(&case) {
        finish(port, &mut unexpected)?;
    }
    if case == "locked" {
        return spin_on_the_memory_of_a_rank_that_fails(port);
    }
    match (case, port.info().address.rank) {
        ("frozen", 2) => {
            rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::STOP)
                .unwrap()
        }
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
        ("woken", _) => {
            let waker = port.waker();
            std::thread::spawn(move || {
                std::thread::sleep(Duration::from_millis(100));
                waker.wake();
            });
            assert!(port.poll(None)?.is_none());
            return Err(Error::Usage("the waker has ended the sleep".into()));
        }
        ("stalled", 0) => {
            let _kept =
                (0..DELIVERY_BUFFERS).map(|_| port.wait()).collect::<Result<Vec<_>, _>>()?;
            port.poll(Some(Duration::from_secs(2)))?;
            return Err(Error::Usage("rank 0 gave up".into()));
        }
        ("stalled", 1) => {
            (0..=DELIVERY_BUFFERS)
                .try_for_each(|_| port.deliver_with(0, Delivery::new([0; 100_000]), ignore))?;
        }
        ("ignored", rank) => {
            if rank == 1 {
                port.deliver_with(0, Delivery::new(()), ignore)?;
            }
            port.finish_with(ignore)?;
        }
        ("failed", 2) => return Err(Error::Usage("rank 2 gave up".into())),
        ("mismatch", rank) => {
            port.collect(if rank == 2 { Collective::Max } else { Collective::Sum }, &[1])?
        }
        _ => {}
    }
    port.wait().map(|event| panic!("unexpected: {event:?}"))
}

fn spin_on_the_memory_of_a_rank_that_fails(port: &mut AnyPort) -> Outcome {
    let window = Window::<u64>::new(port, 1)?;
    if port.info().address.rank == 2 {
        while window.fetch_add(port, 2, 0, 0)? < 2 {}
        return Err(Error::Usage("rank 2 gave up its lock".into()));
    }
    window.fetch_add(port, 2, 0, 1)?;
    loop {
        window.get(port, 2, 0, &mut [0])?;
    }
}
