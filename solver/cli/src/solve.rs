//! `pentago solve`.

use std::sync::Mutex;
use std::time::Instant;

use fabric_backends::{AnyPort, Options, Transport};
use pentago_engine::{Error, Settings, Toucher};

use crate::arguments::Solve;
use crate::exit::{Exit, Outcome, STOPPED};
use crate::log::Log;
use crate::{batch, cores, memory, signals};

pub(crate) fn run(arguments: &Solve) -> Outcome {
    let start = Instant::now();
    let mut settings = arguments.work.settings()?;
    settings.folder = arguments.dir.clone().unwrap_or(settings.folder);
    settings.kernel = arguments.kernel.unwrap_or(settings.kernel);
    settings.resume = arguments.resume;
    settings.restart = arguments.restart.clone();
    settings.trace = arguments.trace;
    settings.outlives_ranks = arguments.outlive_ranks;
    settings.checkpoint_every = arguments.checkpoint_every;
    settings.gather_limit = arguments.gather_limit.unwrap_or(settings.gather_limit);
    settings.line_limit = arguments.line_limit.unwrap_or(settings.line_limit);

    let mut options = Options::default();
    options.backend = arguments.backend;
    options.ranks = arguments.ranks;
    options.tuning = arguments.tuning.clone();
    let config = &mut options.config;
    config.provider = arguments.provider.clone();
    config.receive = arguments.receive;
    config.peer_timeout = arguments.peer_timeout;
    config.checksums = arguments.checksums.unwrap_or(!fabric_backends::raw::is_one_node());
    config.outlives_ranks = arguments.outlive_ranks;
    pentago_engine::configure(config);

    memory::fit_allocator_to_limit();
    // A process that only starts ranks must leave the signals to `run`, which passes them on.
    fabric_backends::is_launched().then(signals::interrupt);
    let toucher = Mutex::new(memory::start_touching(settings.root, arguments.work.memory));
    let codes = fabric_backends::run(&options, |port| {
        let mut settings = settings.clone();
        let own = toucher.lock().ok().and_then(|mut only| only.take());
        settings.head_start = own.map(Toucher::finish).unwrap_or_default();
        rank(port, arguments, settings, start)
    })?;
    match codes.into_iter().max() {
        Some(code @ 1..) => Err(Exit { code, cause: None }),
        _ => Ok(()),
    }
}

/// One rank's solve. A refusal or a stop is an exit code rather than an error, so that the ranks close in
/// step and no launcher ends the one that has the cause before it has spoken.
fn rank(
    port: &mut AnyPort,
    arguments: &Solve,
    mut settings: Settings,
    start: Instant,
) -> Result<u8, Error> {
    let info = port.info().clone();
    settings.interrupt = signals::interrupt();
    let node = cores::Node::survey(port, settings.head_start.touched_bytes)?;
    if arguments.work.threads.is_none() && info.address.rank == 0 {
        node.warn_of_idle_cores();
    }
    settings.threads = arguments.work.threads.unwrap_or(node.threads);

    let ranks_in_process = if info.ranks_share_process { info.ranks } else { 1 };
    let own_share =
        || memory::share_bytes(node.ranks, ranks_in_process, settings.threads, node.taken_bytes);
    settings.memory_bytes = arguments.work.memory.unwrap_or_else(own_share);
    settings.time_limit = match arguments.time_limit {
        Some(limit) => Some(limit.saturating_sub(start.elapsed())),
        // One rank's limit stops all, so the batch system is asked only once.
        None if info.address.rank == 0 => {
            batch::follow_limit(port, settings.extension_seconds.clone())?
        }
        None => None,
    };
    port.begin()?;

    let mut log = Log::new(&info, &settings, arguments);
    match pentago_engine::solve(port, &settings, &mut |progress| log.show(&progress)) {
        Ok(summary) => log.finish(&summary),
        Err(Error::Stopped(stop)) => {
            log.stopped(stop);
            return Ok(STOPPED);
        }
        Err(Error::Refused(cause)) if log.has_shrunk() => {
            let cause = cause.map(|cause| format!("the survivors cannot go on: {cause}"));
            return Ok(Exit { cause, ..Exit::failure("") }.tell());
        }
        Err(refusal @ Error::Refused(_)) => return Ok(Exit::from(refusal).tell()),
        Err(error) => {
            log.keep(&format!("error: {error}"));
            return Err(error);
        }
    }
    Ok(0)
}
