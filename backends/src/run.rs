//! From a process's start to its ports, and back.

use std::fmt::Display;
use std::sync::{Mutex, PoisonError};

use fabric_launch::{Job, Meeting};
use fabric_transport::Error;

use crate::any::Inner;
use crate::settled::Settled;
use crate::{AnyPort, Backend, Options, Simulation};

/// Whether a launcher, or [`run`] itself, started this process as a rank of a job.
pub fn is_launched() -> bool {
    !matches!(fabric_launch::detect(), Ok(None))
}

/// The most ranks that are started on one machine.
const MOST_RANKS_HERE: u32 = 4096;

/// Runs `body` on every port of this process, closes the ports, and returns the results in order.
///
/// Under a launcher, the process joins that job as one rank. Otherwise the local back end makes
/// each rank a thread. A fabric with several ranks runs this program again, with the same arguments,
/// once for each rank. This process then only waits for them, and **exits** with their status.
///
/// The wait passes SIGINT, SIGTERM and SIGUSR1 on to the ranks.
///
/// A process can run one job on a fabric. Call this before starting threads, since MPI is steered through
/// the environment.
///
/// If `body` fails on one port, all others fail too, and the
/// first error is returned. Which back end was picked, and any warnings, go to `tracing`.
pub fn run<T: Send, E: Send + Display + From<Error>>(
    options: &Options,
    body: impl Fn(&mut AnyPort) -> Result<T, E> + Sync,
) -> Result<Vec<T>, E> {
    let launched = fabric_launch::detect()?;
    let place = launched.as_ref().map(|(_, place)| *place);
    let settled = options.settle(place)?;
    let (backend, config) = (settled.backend, &settled.config);
    let ranks = settled.ranks.filter(|_| place.is_none()).unwrap_or(1);
    if backend == Backend::Sim {
        let seed = crate::options::variable("SEED", "a number", |word| word.parse().ok())?;
        let job = crate::simulate(&Simulation::new(seed.unwrap_or(0)), ranks, config, body)?;
        return job.results.into_iter().collect();
    } else if !(1..=MOST_RANKS_HERE).contains(&ranks) {
        return Err(Error::Config(format!(
            "cannot start {ranks} ranks here: from 1 to {MOST_RANKS_HERE} can"
        ))
        .into());
    } else if ranks > 1 && backend != Backend::Local {
        std::process::exit(start_ranks(&settled, ranks)?);
    }

    let serve = |ports: Vec<AnyPort>, rdma| {
        settled.announce(&ports[0], rdma)?;
        drive(ports, &body)
    };
    let on_fabric = |mut meeting: Meeting<'_>| {
        let opened = settled.open_fabric(&mut meeting);
        let (ports, rdma) = opened.inspect_err(|error| meeting.abort(&error.to_string()))?;
        serve(ports, rdma).inspect(|_| meeting.job.leave())
    };
    match (backend, launched) {
        (Backend::Local, _) => {
            serve(AnyPort::over(fabric_local::open(ranks, config)?, config, Inner::Local)?, false)
        }
        #[cfg(feature = "mpi")]
        (Backend::Mpi, _) => {
            let world = fabric_mpi::World::start(place, config.provider.as_deref(), config.ports)?;
            let rdma = place.is_some_and(|place| !place.is_one_node())
                && !fabric_launch::adapters().is_empty();
            let results = serve(
                AnyPort::over(world.open(config, &settled.terms())?, config, Inner::Mpi)?,
                rdma,
            )?;
            Ok(world.finish().map(|()| results)?)
        }
        #[cfg(feature = "mpi")]
        (_, Some((fabric_launch::Launcher::Other(_), place))) => {
            let world = fabric_mpi::World::start(Some(place), None, 1)?;
            let results =
                on_fabric(Meeting::by_gathering(
                    place.rank,
                    &mut |own| Ok(world.all_gather(own)),
                )?)?;
            Ok(world.finish().map(|()| results)?)
        }
        (_, launched) => on_fabric(Job::join(launched)?.into()),
    }
}

/// Runs this program again for each rank, and returns the job's exit code.
fn start_ranks(Settled { backend, config, .. }: &Settled, ranks: u32) -> Result<i32, Error> {
    // What can be refused is refused once, rather than by every rank. The usual choices need no trial.
    if config.receive.is_some() || config.provider.as_deref().is_some_and(|name| name != "shm") {
        config.strategy(&format!("the {backend} back end"), &backend.strategies(config)?)?;
    }
    if *backend == Backend::Mpi {
        fabric_launch::spawn_mpirun(ranks)
    } else {
        fabric_launch::spawn(ranks)
    }
}

/// Runs `body` on each port, the first on this thread.
fn drive<T: Send, E: Send + Display + From<Error>>(
    ports: Vec<AnyPort>,
    body: &(impl Fn(&mut AnyPort) -> Result<T, E> + Sync),
) -> Result<Vec<T>, E> {
    let first_error = Mutex::new(None);
    let fail =
        |error| _ = first_error.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(error);
    // A port is dropped, which fails the others, only after its own error has been kept.
    let one = |mut port: AnyPort| port.serve(body).map_err(fail).ok();
    let results: Vec<_> = std::thread::scope(|scope| {
        let mut ports = ports.into_iter();
        let first = ports.next();
        let spawned =
            ports.map(|port| std::thread::Builder::new().spawn_scoped(scope, || one(port)));
        let refused =
            |error| fail(Error::Fabric(format!("cannot start a port's thread: {error}")).into());
        let threads: Vec<_> = spawned.filter_map(|thread| thread.map_err(refused).ok()).collect();
        let join = |thread: std::thread::ScopedJoinHandle<'_, _>| {
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        };
        first.and_then(one).into_iter().chain(threads.into_iter().filter_map(join)).collect()
    });
    first_error.into_inner().unwrap_or_else(PoisonError::into_inner).map_or(Ok(results), Err)
}
