//! From a process's start to its ports, and back.

use std::cell::Cell;
use std::fmt::Display;
use std::sync::atomic::{AtomicBool, Ordering};

use fabric_launch::{Bootstrap, Ending, Job, Launcher, Place};
use fabric_transport::{Config, Error, Transport};

use crate::errors::{Errors, Running};
use crate::resolved::ResolvedOptions;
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
/// Such a job behaves as one under `mpirun` does. Rank 0 reads the standard input. SIGINT, SIGTERM, SIGUSR1 and SIGALRM
/// go on to the ranks, and Ctrl-Z stops them all. A rank that dies, or exits without joining, is named.
///
/// A process can be a rank of one job at a time, and can start MPI once. A process that a rank starts is no rank: it
/// runs a job of its own, on any back end but MPI.
///
/// If `body` fails on one port, all others fail too, and the
/// first error is returned. In a job that [outlives its ranks](Config::outlives_ranks), the other ranks first go on to their end. Which back end was picked, and any warnings, go to `tracing`.
///
/// ```
/// use fabric_backends::{Collectives, Error, Options, Sum, run};
///
/// let mut options = Options::default();
/// options.ranks = Some(3);
/// let sums = run(&options, |port| port.all_reduce(2, Sum))?;
/// assert!(sums.iter().all(|&sum| sum == 6));
/// # Ok::<(), Error>(())
/// ```
pub fn run<T: Send, E: Send + Display + From<Error>>(
    options: &Options,
    body: impl Fn(&mut AnyPort) -> Result<T, E> + Sync,
) -> Result<Vec<T>, E> {
    let launched = fabric_launch::detect()?;
    let place = launched.as_ref().map(|(_, place)| *place);
    let resolved =
        options.resolve(place).inspect_err(|error| fail_to_start(launched.clone(), error))?;
    let config = &resolved.config;
    let ranks = resolved.ranks.filter(|_| place.is_none()).unwrap_or(1);
    if resolved.backend == Backend::Sim {
        let seed = crate::options::variable("SEED", "a number", |word| word.parse().ok())?;
        return run_simulated(&Simulation::new(seed.unwrap_or(0)), ranks, config, body);
    }
    if !(1..=MOST_RANKS_HERE).contains(&ranks) {
        let cause = format!("cannot start {ranks} ranks here: from 1 to {MOST_RANKS_HERE} can");
        return Err(Error::Config(cause).into());
    }
    let has_lost_a_peer = AtomicBool::new(false);
    let body = |port: &mut AnyPort| {
        body(port)
            .inspect_err(|_| has_lost_a_peer.store(port.0.has_lost_a_peer(), Ordering::Relaxed))
    };
    let serve = |ports: Vec<AnyPort>, rdma| {
        resolved.announce(&ports[0], rdma)?;
        drive(ports, &body, config.outlives_ranks && resolved.backend == Backend::Local)
    };
    if resolved.backend == Backend::Local {
        return serve(AnyPort::of_threads(ranks, config)?, false);
    }

    let is_mpi = resolved.backend == Backend::Mpi;
    if is_mpi && fabric_launch::is_child_of_a_rank() {
        let cause = "a rank started this process, and MPI would take it for that rank: choose another back end";
        return Err(Error::Config(cause.into()).into());
    }
    let _turn =
        if launched.is_some() || ranks > 1 || is_mpi { Some(TurnAtFabric::take()?) } else { None };
    if ranks > 1 {
        std::process::exit(start_ranks(&resolved, ranks)?);
    }
    if launched.is_some() {
        fabric_launch::claim_rank();
    }
    if config.outlives_ranks && std::env::var_os("HYDI_CONTROL_FD").is_some() {
        fabric_launch::ignore_hydras_word_of_a_death();
    }

    let on_fabric = |mut bootstrap: Bootstrap<'_>| {
        let opened = resolved.open_fabric(&mut bootstrap);
        let (ports, rdma) = opened.inspect_err(|error| bootstrap.abort(&error.to_string()))?;
        let results = serve(ports, rdma);
        let is_own_error = results.is_err() && !has_lost_a_peer.load(Ordering::Relaxed);
        bootstrap.job.leave(if is_own_error { Ending::Erred } else { ending_of(&results) });
        results
    };
    #[cfg(feature = "mpi")]
    if is_mpi {
        let provider = config.provider.as_deref();
        let has_threads = config.ports > 1 || config.progress_thread;
        return with_mpi(place, provider, has_threads, |world| {
            let rdma = place.is_some_and(|place| !place.is_one_node())
                && !fabric_launch::adapters().is_empty();
            serve(resolved.open_world(world)?, rdma)
        });
    }
    #[cfg(feature = "mpi")]
    if let Some((launcher, place)) = &launched
        && needs_mpi(launcher)
    {
        return with_mpi(Some(*place), None, false, |world| {
            on_fabric(Bootstrap::by_gathering(place.rank, &mut |own| Ok(world.all_gather(own)))?)
        });
    }
    on_fabric(Job::join(launched)?.into())
}

/// Returns the first error that is not the echo of another, as a job of threads does.
fn run_simulated<T, E: Display + From<Error>>(
    simulation: &Simulation,
    ranks: u32,
    config: &Config,
    body: impl Fn(&mut AnyPort) -> Result<T, E>,
) -> Result<Vec<T>, E> {
    let cause = Cell::new(None);
    let noting_the_cause = |port: &mut AnyPort| {
        body(port).inspect_err(|_| {
            cause.set(cause.get().or((!port.0.has_lost_a_peer()).then(|| port.info().index())))
        })
    };
    let mut results = crate::simulate(simulation, ranks, config, noting_the_cause)?.results;
    results.swap(0, cause.get().unwrap_or(0));
    results.into_iter().collect()
}

/// The right to be a rank of a job, or its starter. A process has only one identity and one exit status.
struct TurnAtFabric;

static IS_TAKEN: AtomicBool = AtomicBool::new(false);

impl TurnAtFabric {
    fn take() -> Result<Self, Error> {
        if IS_TAKEN.swap(true, Ordering::Acquire) {
            return Err(Error::Config(
                "another thread of this process is running a job on a fabric, and only one can at a time. For tests, \
                 use the local back end or `simulate`, or give each its own process"
                    .into(),
            ));
        }
        Ok(Self)
    }
}

impl Drop for TurnAtFabric {
    fn drop(&mut self) {
        IS_TAKEN.store(false, Ordering::Release);
    }
}

fn ending_of<T, E>(result: &Result<T, E>) -> Ending {
    if result.is_ok() { Ending::Closed } else { Ending::Failed }
}

/// Keeps the other ranks from waiting for this one, which has failed before it knew its back end.
fn fail_to_start(launched: Option<(Launcher, Place)>, error: &Error) {
    let Some((_, place)) = launched else { return };
    if let Some(job) = fabric_launch::report_to_starter(place).or_else(|| Job::join(launched).ok())
    {
        job.fail_to_start(&error.to_string());
    }
}

/// Whether only MPI can exchange addresses under this launcher.
#[cfg(feature = "mpi")]
fn needs_mpi(launcher: &Launcher) -> bool {
    match launcher {
        Launcher::Other(_) => true,
        Launcher::Pmix => !fabric_launch::has_pmix(),
        Launcher::Folder(_) | Launcher::Pmi(_) | Launcher::Unserved(_) => false,
    }
}

/// Starts MPI, runs `work`, and ends MPI if that has gone well.
#[cfg(feature = "mpi")]
fn with_mpi<T, E: From<Error>>(
    place: Option<Place>,
    provider: Option<&str>,
    has_threads: bool,
    work: impl FnOnce(&fabric_mpi::World) -> Result<T, E>,
) -> Result<T, E> {
    let starter = place.and_then(fabric_launch::report_to_starter);
    let world = fabric_mpi::World::start(place, provider, has_threads).map_err(E::from);
    let worked = world.and_then(|world| Ok((work(&world)?, world)));
    if let Some(starter) = starter {
        starter.leave(ending_of(&worked));
    }
    let (result, world) = worked?;
    Ok(world.finish().map(|()| result)?)
}

/// Runs this program again for each rank, and returns the job's exit code.
fn start_ranks(
    ResolvedOptions { backend, config, .. }: &ResolvedOptions,
    ranks: u32,
) -> Result<i32, Error> {
    // What can be refused is refused once, rather than by every rank. The usual choices need no trial.
    if config.receive.is_some() || config.provider.as_deref().is_some_and(|name| name != "shm") {
        let provider = config.provider.as_ref().map(|name| format!("the {name} provider of "));
        let name = format!("{}the {backend} back end", provider.unwrap_or_default());
        config.strategy(&name, &backend.strategies(config)?)?;
    }
    if *backend == Backend::Mpi {
        backend.load()?;
        fabric_launch::spawn_mpirun(ranks)
    } else {
        fabric_launch::spawn(ranks, config.outlives_ranks, || backend.load().map(drop))
    }
}

/// Runs `body` on each port, the first on this thread. Returns the first error that is not the echo of another.
fn drive<T: Send, E: Send + Display + From<Error>>(
    ports: Vec<AnyPort>,
    body: &(impl Fn(&mut AnyPort) -> Result<T, E> + Sync),
    outlive_each_other: bool,
) -> Result<Vec<T>, E> {
    let errors = Errors::new();
    let one = |mut port: AnyPort, running: Running<'_, E>| {
        let result = port.serve(body);
        let is_echo = port.0.has_lost_a_peer();
        let address = port.info().address;
        drop(port);
        let fail = |error| {
            if outlive_each_other {
                eprintln!("warning: {address} is lost: {error}");
                errors.keep(error, is_echo)
            } else {
                running.fail(address, error, is_echo)
            }
        };
        result.map_err(fail).ok()
    };
    let ports: Vec<_> = ports.into_iter().map(|port| (port, errors.start())).collect();
    let results: Vec<_> = std::thread::scope(|scope| {
        let mut ports = ports.into_iter();
        let first = ports.next();
        let spawned = ports.map(|(port, running)| {
            let thread = std::thread::Builder::new().name(port.info().address.to_string());
            thread.spawn_scoped(scope, || one(port, running))
        });
        let refused = |error| {
            errors
                .keep(Error::Fabric(format!("cannot start a port's thread: {error}")).into(), false)
        };
        let threads: Vec<_> = spawned.filter_map(|thread| thread.map_err(refused).ok()).collect();
        let join = |thread: std::thread::ScopedJoinHandle<'_, _>| {
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        };
        let first = first.and_then(|(port, running)| one(port, running));
        first.into_iter().chain(threads.into_iter().filter_map(join)).collect()
    });
    errors.into_cause().map_or(Ok(results), Err)
}
