//! Programs as users write them, mistakes included. Each takes its options from the environment.
#![allow(unsafe_code)]

use std::hint::black_box;
use std::process::Command;
use std::time::Duration;

use fabric_backends::{
    AnyPort, Blocking, Collective, Delivery, Error, Event, Options, Pool, Request, Transport,
    ignore, run,
};
use nix::sys::signal::{Signal, raise};

type Outcome = Result<(), Error>;

fn job(body: impl Fn(&mut AnyPort, u32) -> Outcome + Sync) -> Outcome {
    let mut options = Options::default();
    options.config.peer_timeout = Duration::from_secs(3);
    run(&options, |port| body(port, port.info().address.rank)).map(drop)
}

fn barrier(port: &mut AnyPort) -> Outcome {
    port.collect_with(Collective::Barrier, &[], ignore).map(drop)
}

fn count(port: &mut AnyPort, rank: u32) -> Outcome {
    let ranks = port.collect_with(Collective::Sum, &[1], ignore)?[0];
    if rank == 0 {
        println!("{ranks} ranks have met on {}", port.info().backend);
    }
    Ok(())
}

/// Rank 1 ends in the middle of the job.
fn end_early(end: fn()) -> Outcome {
    job(|port, rank| {
        barrier(port)?;
        if rank == 1 {
            end();
        }
        barrier(port)
    })
}

fn start_a_child(port: &mut AnyPort, rank: u32) -> Outcome {
    if rank == 1 {
        let mut child = Command::new(std::env::current_exe().unwrap());
        let mut child =
            child.args(["--program", "count"]).env("FABRIC_RANKS", "2").spawn().unwrap();
        while child.try_wait().unwrap().is_none() {
            port.poll(Some(Duration::from_millis(10)))?;
        }
    }
    count(port, rank)
}

fn handle_sigterm() -> Outcome {
    extern "C" fn handler(_: i32) {}
    // SAFETY: the handler does nothing.
    unsafe { libc::signal(libc::SIGTERM, handler as *const () as usize) };
    job(|port, rank| {
        raise(Signal::SIGTERM).unwrap();
        std::thread::sleep(Duration::from_millis(200));
        count(port, rank)
    })
}

fn overflow(depth: u64) -> u64 {
    if black_box(depth) == u64::MAX { 0 } else { black_box([overflow(depth + 1); 64])[7] }
}

/// Delivers large payloads to every other rank, for so many rounds.
fn discard(_: &mut AnyPort, _: Event) -> Outcome {
    Ok(())
}

fn stream(port: &mut AnyPort, rank: u32, rounds: u32) -> Outcome {
    let data = Pool::new(200_000, 1)?.take_full().unwrap().freeze();
    for _ in 0..rounds {
        for peer in (0..port.info().ranks).filter(|&peer| peer != rank) {
            port.deliver_with(peer, Delivery::new(data.clone()), discard)?;
        }
        while port.poll(Some(Duration::ZERO))?.is_some() {}
    }
    Ok(())
}

fn descriptors() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

/// Runs a job that ends well, so that libraries have opened what they keep, and then one whose rank 1 dies.
fn count_descriptors_around_a_death() -> Outcome {
    job(count)?;
    let before = descriptors();
    std::thread::sleep(Duration::from_millis(500));
    let lost = job(|port, rank| {
        barrier(port)?;
        if rank == 1 {
            raise(Signal::SIGKILL).unwrap();
        }
        std::thread::sleep(Duration::from_millis(200));
        port.call_with(1, Request::new(()), ignore).map(drop)
    });
    println!("{} descriptors stay", descriptors() - before);
    lost
}

pub(crate) fn run_named(name: &str) -> Outcome {
    match name {
        "count" => job(count),
        "killed" => end_early(|| raise(Signal::SIGKILL).unwrap()),
        "exits" => end_early(|| std::process::exit(3)),
        "reads" => job(|port, rank| {
            let line = std::io::stdin().lines().next().transpose().unwrap();
            println!("rank {rank} has read {line:?}");
            barrier(port)
        }),
        "absent" => {
            let is_rank_1 = |name| std::env::var(name).is_ok_and(|rank| rank == "1");
            if ["FABRIC_RANK", "PMIX_RANK", "PMI_RANK"].into_iter().any(is_rank_1) {
                Ok(())
            } else {
                job(count)
            }
        }
        "twice" => std::thread::scope(|scope| {
            let slow = || job(|port, _| port.poll(Some(Duration::from_secs(1))).map(drop));
            let report = move || slow().unwrap_or_else(|error| println!("{error}"));
            scope.spawn(report);
            report();
            Ok(())
        }),
        "parent" => job(start_a_child),
        "handles-sigterm" => handle_sigterm(),
        "waits" => job(|port, _| {
            barrier(port)?;
            println!("{}", std::process::id());
            port.wait().map(drop)
        }),
        "overflows" => job(|_, _| Err(Error::Usage(overflow(0).to_string()))),
        "streams" => {
            job(|port, rank| stream(port, rank, 20).and_then(|()| port.finish_with(discard)))
        }
        "dies-streaming" => job(|port, rank| {
            stream(port, rank, if rank == 2 { 50 } else { u32::MAX })?;
            raise(Signal::SIGKILL).unwrap();
            Ok(())
        }),
        "descriptors" => count_descriptors_around_a_death(),
        #[cfg(feature = "mpi")]
        "thread-level" => job(|_, _| {
            println!("{:?}", mpi::environment::threading_support());
            Ok(())
        }),
        _ => panic!("there is no program `{name}`"),
    }
}
