//! The scenarios, and the job that each runs in.

#[cfg(feature = "mpi")]
mod by_hand;
mod collective;
mod connect;
mod contact;
mod exchange;
mod futures;
mod hub;
mod irregular;
mod overlap;
mod pentago;
mod pingpong;
mod register;
mod rma;
mod shuffle;
mod stream;
mod summary;
mod typed;
mod wakeup;
mod wildcard;

use std::time::Instant;

use fabric_backends::{Error, Options, Payload, Strategy, Transport};

use crate::arguments::{Pattern, Scenario};
use crate::bench::{self, Bench, LARGEST, Outcome};
use crate::record::{self, Record};
pub(crate) use hub::USUAL_RANKS as HUB_RANKS;
use irregular::Kernel;

type Body<'a> = &'a (dyn Fn(&mut Bench<'_>) -> Outcome + Sync);

/// Gives this thread the core of that number, if it may run on more than one.
pub(crate) fn pin(index: u32) {
    #[cfg(target_os = "linux")]
    if let Ok(allowed) = rustix::thread::sched_getaffinity(None) {
        let cores = (0..rustix::thread::CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core));
        let mut own = rustix::thread::CpuSet::new();
        cores.cycle().skip(index as usize).take(1).for_each(|core| own.set(core));
        _ = rustix::thread::sched_setaffinity(None, &own);
    }
}

pub(crate) fn run(scenario: &Scenario, started: Instant) -> Outcome {
    // The name, the job, the usual ranks, the least ranks, and the ports.
    let (name, job, [usual, least, ports], body): (_, _, _, Body<'_>) = match scenario {
        Scenario::Summary(job) => ("summary", job, [2, 2, 1], &summary::run),
        Scenario::Describe(job) => ("describe", job, [1, 1, 1], &describe),
        Scenario::Pingpong(job) => ("pingpong", job, [2, 2, 1], &pingpong::run),
        Scenario::Stream(job) => ("stream", job, [2, 2, 1], &stream::bandwidth),
        Scenario::Overlap(job) => ("overlap", job, [2, 2, 1], &overlap::run),
        Scenario::Rate(job) => ("rate", job, [2, 2, 1], &stream::rate),
        Scenario::Pairs(job) => ("pairs", job, [4, 2, 1], &stream::pairs),
        Scenario::Wildcard(job) => ("wildcard", job, [2, 2, 1], &wildcard::run),
        Scenario::Queues(job) => ("queues", job, [2, 2, 1], &wildcard::idle_receives),
        Scenario::Hub(job) => ("hub", job, [HUB_RANKS, 5, 1], &hub::run),
        Scenario::Connect(how) if how.pattern == Pattern::Pair => {
            ("connect", &how.job, [4, 2, 1], &|bench| contact::run(bench, how, started))
        }
        Scenario::Connect(how) => {
            ("connect", &how.job, [6, 3, 1], &|bench| connect::run(bench, how, started))
        }
        Scenario::Shuffle(job) => ("shuffle", job, [2, 1, job.threads], &shuffle::run),
        Scenario::Exchange(job) => ("exchange", job, [2, 2, 1], &exchange::run),
        Scenario::Register(job) => ("register", job, [2, 2, 1], &register::run),
        Scenario::Wakeup(job) => ("wakeup", job, [1, 1, 2], &wakeup::run),
        Scenario::Pentago(how) => {
            ("pentago", &how.job, [2, 2, 1], &|bench| pentago::run(bench, how.input))
        }
        Scenario::Rma(job) => ("rma", job, [2, 2, 1], &rma::run),
        Scenario::Typed(job) => ("typed", job, [2, 2, 1], &typed::run),
        Scenario::Futures(job) => ("futures", job, [2, 2, 1], &futures::run),
        Scenario::Histogram(job) => {
            ("histogram", job, [2, 1, 1], &|bench| irregular::run(bench, Kernel::Histogram))
        }
        Scenario::Gather(job) => {
            ("gather", job, [2, 1, 1], &|bench| irregular::run(bench, Kernel::Gather))
        }
        Scenario::Collective(how) => {
            ("collective", &how.job, [2, 1, 1], &|bench| collective::run(bench, how.op))
        }
    };
    if name != "collective" && job.bytes.is_some_and(|size| size.decimal_bytes() > LARGEST as u64) {
        return Err(Error::Config(format!(
            "--bytes is above 4 MiB, the largest message of {name}"
        )));
    }
    if job.wants_all_strategies() {
        return Err(Error::Config(format!(
            "`--receive all` is for wildcard, and {name} needs one strategy"
        )));
    }
    let mut options = Options::default();
    options.backend = job.backend;
    options.ranks = job.ranks.or((!fabric_backends::is_launched()).then_some(usual));
    let config = &mut options.config;
    config.provider = job.provider.clone();
    config.receive = job.strategy();
    config.ports = ports;
    config.progress_thread = job.progress_thread;
    if job.strategy().is_some_and(Strategy::pools_bulk) {
        // A delivery that fits no buffer of the pool would not meet the strategy's receives.
        config.delivery_bytes = LARGEST;
    }

    let cores = std::thread::available_parallelism().map_or(1, |cores| cores.get() as u32);

    let ran = fabric_backends::run(&options, |port| {
        let info = port.info().clone();
        if info.ranks < least {
            return Err(Error::Config(format!(
                "{name} needs {least} ranks at least, and has {}",
                info.ranks
            )));
        }
        // A launcher that has bound this rank to fewer cores than the machine has, has made room for it.
        let machine = std::fs::read_to_string("/proc/cpuinfo")
            .map_or(cores, |text| text.matches("processor").count() as u32);
        let is_bound = fabric_backends::is_launched() && cores < machine;
        let cores_a_rank = if is_bound { machine } else { cores } / info.ranks_on_node;
        let oversubscribed = ports > cores_a_rank;
        // These start threads, which would inherit the one core.
        let has_threads =
            ["wakeup", "shuffle"].contains(&name) || (name == "pentago" && cores_a_rank > 1);
        if !oversubscribed && !has_threads {
            pin(info.address.rank % info.ranks_on_node);
        }
        let template = Record {
            scenario: name.into(),
            backend: info.backend.into(),
            provider: job.provider.clone().unwrap_or("default".into()),
            strategy: info.strategy.to_string(),
            ranks: info.ranks,
            threads: job.threads,
            library: format!("{}, {}", info.library, info.provider),
            one_node: info.ranks == info.ranks_on_node,
            oversubscribed,
            ..Record::default()
        };
        if info.address == 0.into() && !job.json && job.driven.is_empty() {
            let crowd = if oversubscribed { ", oversubscribed: go by processor time" } else { "" };
            record::print(&format!(
                "{name} on {} ({}), {} ranks, receiving by {}{crowd}\n{}",
                info.backend,
                template.library,
                info.ranks,
                info.strategy,
                record::HEADS
            ));
        }
        if let Some(size) = job.bytes.filter(|_| info.address == 0.into())
            && size.decimal_bytes() != size.binary_bytes()
        {
            fabric_cli::output::message(&format!(
                "note: --bytes is {} here. A unit such as KiB or MiB gives {}",
                size.decimal_bytes(),
                size.binary_bytes()
            ));
        }
        let config = &options.config;
        let rank = info.address.rank;
        let ranks = info.ranks;
        let mut bench = Bench {
            port,
            job,
            config,
            raw: None,
            rank,
            ranks,
            cores_a_rank,
            template,
            samples: Vec::new(),
            data: bench::pattern()?,
            printed: Default::default(),
        };
        body(&mut bench).map(|()| bench.end_table())
    });
    ran.map(drop)
}

fn describe(bench: &mut Bench<'_>) -> Outcome {
    record::print(&bench.port.info().remote_memory);
    Ok(())
}

/// The sizes of a scenario that covers the whole range.
fn all_sizes(bench: &Bench<'_>) -> Vec<usize> {
    let mut sizes = vec![8, 64, 512, 4 << 10, 32 << 10, 256 << 10, LARGEST];
    if bench.job.sweep {
        let past_switches =
            [Payload::INLINE_BYTES, bench.port.info().eager_bytes, 8 << 10, 64 << 10, 256 << 10];
        sizes.extend(past_switches.map(|bytes| bytes + 1));
        sizes.extend([200, 700, 2000, 3900, 5000, 12_000, 20_000, 100_000, 1_000_000]);
        sizes.sort_unstable();
    }
    bench.sizes(&sizes)
}

/// 1, 4, 16 and so on, up to every other rank.
fn peer_counts(ranks: u32) -> impl Iterator<Item = u32> {
    (0..12)
        .map(|power| 1 << (2 * power))
        .take_while(move |&peers| peers < ranks - 1)
        .chain([ranks - 1])
}
