//! `pentago solve`.

use std::time::Instant;

use fabric_backends::{AnyPort, Options, Transport};
use pentago_engine::{Error, Settings};

use crate::arguments::Solve;
use crate::exit::{Exit, Outcome, STOPPED};
use crate::log::Log;
use crate::{machine, signals};

pub(crate) fn run(arguments: &Solve) -> Outcome {
    let (start, mut settings) = (Instant::now(), arguments.work.settings()?);
    settings.folder = arguments.dir.clone().unwrap_or(settings.folder);
    settings.kernel = arguments.kernel.unwrap_or(settings.kernel);
    (settings.resume, settings.restart, settings.trace) =
        (arguments.resume, arguments.restart.clone(), arguments.trace);
    settings.checkpoint_every = arguments.checkpoint_every;
    settings.time_limit = arguments.time_limit.or_else(machine::time_left_in_job);
    settings.gather_limit = arguments.gather_limit.unwrap_or(settings.gather_limit);
    settings.line_limit = arguments.line_limit.unwrap_or(settings.line_limit);

    let mut options = Options::default();
    (options.backend, options.ranks, options.tuning) =
        (arguments.backend, arguments.ranks, arguments.tuning.clone());
    let config = &mut options.config;
    (config.provider, config.receive) = (arguments.provider.clone(), arguments.receive);
    (config.peer_timeout, config.checksums) = (arguments.peer_timeout, arguments.checksums);
    pentago_engine::configure(config);

    // A process that only starts ranks must leave the signals to `run`, which passes them on.
    signals::hold();
    fabric_backends::is_launched().then(signals::interrupt);
    let codes =
        fabric_backends::run(&options, |port| rank(port, arguments, settings.clone(), start))?;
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
    let cores = || {
        if info.backend == "sim" {
            1
        } else {
            machine::threads(info.ranks_on_node, info.backend == "local")
        }
    };
    settings.threads = arguments.work.threads.unwrap_or_else(cores);
    settings.memory_bytes =
        arguments.work.memory.unwrap_or_else(|| machine::memory_bytes(info.ranks_on_node));
    settings.time_limit = settings.time_limit.map(|limit| limit.saturating_sub(start.elapsed()));
    settings.interrupt = signals::interrupt();

    let mut log = Log::new(&info, &settings, arguments);
    match pentago_engine::solve(port, &settings, &mut |progress| log.show(&progress)) {
        Ok(summary) => log.finish(&summary),
        Err(Error::Stopped(stop)) => {
            log.stopped(stop);
            return Ok(STOPPED);
        }
        Err(refusal @ Error::Refused(_)) => return Ok(Exit::from(refusal).tell()),
        Err(error) => {
            log.keep(&format!("error: {error}"));
            return Err(error);
        }
    }
    Ok(0)
}
