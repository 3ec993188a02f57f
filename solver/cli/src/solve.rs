//! `pentago solve`.

use std::fmt::Display;
use std::process::ExitCode;

use fabric_backends::{AnyPort, Error as TransportError, Options, Transport};
use pentago_engine::{Error, Settings};
use pentago_game::Section;

use crate::arguments::Solve;
use crate::{display, machine};

const FAILURE: u8 = 1;
const WRONG_CALL: u8 = 2;

fn complain(cause: &dyn Display, code: u8) -> u8 {
    display::line(&format!("error: {cause}"));
    code
}

pub(crate) fn run(arguments: &Solve) -> ExitCode {
    let typed = arguments.section.join(" ");
    let root = match typed.parse::<Section>() {
        Ok(root) => root,
        Err(cause) => {
            return complain(
                &format!("`{}` is no section: {cause}", typed.escape_debug()),
                WRONG_CALL,
            )
            .into();
        }
    };
    let mut options = Options::default();
    (options.backend, options.ranks) = (arguments.backend, arguments.ranks);
    (options.config.provider, options.config.receive) =
        (arguments.provider.clone(), arguments.receive);
    options.tuning.clone_from(&arguments.tuning);
    pentago_engine::configure(&mut options.config);
    let code = match fabric_backends::run(&options, |port| rank(port, arguments, root)) {
        Ok(codes) => codes.into_iter().max().unwrap_or_default(),
        Err(Error::Transport(cause @ TransportError::Config(_))) => complain(&cause, WRONG_CALL),
        Err(cause) => complain(&cause, FAILURE),
    };
    code.into()
}

/// One rank's solve. A refusal is an exit code rather than an error, so that the ranks close in step
/// and no launcher ends the one that has the cause before it has spoken.
fn rank(port: &mut AnyPort, arguments: &Solve, root: Section) -> Result<u8, Error> {
    let info = port.info().clone();
    let folder = arguments.dir.clone().unwrap_or_else(|| format!("pentago-{root}").into());
    let mut settings = Settings::new(root, folder);
    settings.threads = arguments
        .threads
        .unwrap_or_else(|| machine::threads(info.ranks_on_node, info.backend == "local"));
    settings.memory_bytes =
        arguments.memory.unwrap_or_else(|| machine::memory_bytes(info.ranks_on_node));
    settings.save = arguments.save.map_or(settings.save, |save| save.try_into().ok());
    settings.kernel = arguments.kernel.unwrap_or(settings.kernel);
    (settings.schedule, settings.key) = (arguments.schedule, arguments.randomize);
    (settings.codec, settings.deliveries) = (arguments.codec, arguments.deliveries);
    (settings.level, settings.samples) = (arguments.level, arguments.samples);
    (settings.restart, settings.stop_after) = (arguments.restart.clone(), arguments.stop_after);

    let mut log = (info.address.rank == 0).then(|| display::Log::new(&info, &settings));
    let solved = pentago_engine::solve(port, &settings, &mut |progress| {
        log.iter_mut().for_each(|log| log.show(&progress));
    });
    match solved {
        Ok(summary) => {
            log.into_iter().for_each(|log| log.finish(&summary));
            Ok(0)
        }
        Err(Error::Refused(cause)) => {
            Ok(cause.map_or(WRONG_CALL, |cause| complain(&cause, WRONG_CALL)))
        }
        Err(error) => Err(error),
    }
}
