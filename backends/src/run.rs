//! From a process's start to its ports, and back.

use std::fmt::Display;
use std::sync::{Mutex, PoisonError};

use fabric_launch::{Launcher, Place};
use fabric_transport::backend::{Backend as Endpoint, Port};
use fabric_transport::{Config, Error, Transport};

use crate::any::Inner;
use crate::{AnyPort, Backend, Tuning};

/// How to start a job. Start from the default and change fields.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// What carries the messages.
    pub backend: Backend,
    /// How many ranks to start on this machine; by default one. Under a launcher it must be the
    /// launcher's number, if it is given.
    pub ranks: Option<u32>,
    /// The ports' choices and limits.
    pub config: Config,
    /// Fills in the back end, provider and strategy of a job of several ranks, where they are left open.
    pub tuning: Option<Tuning>,
}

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
/// A process can run one job on a fabric. If `body` fails on one port, all others fail too, and the
/// first error is returned. Which back end was picked, and any warnings, go to `tracing`.
pub fn run<T: Send, E: Send + Display + From<Error>>(
    options: &Options,
    body: impl Fn(&mut AnyPort) -> Result<T, E> + Sync,
) -> Result<Vec<T>, E> {
    options.config.check()?;
    let launched = fabric_launch::detect()?;
    let place = launched.as_ref().map(|(_, place)| *place);
    let (mut options, is_several) =
        (options.clone(), place.map_or(options.ranks > Some(1), |place| place.ranks != 1));
    let spans_nodes = place.is_some_and(|place| !place.is_one_node());
    let tuned = options
        .tuning
        .take()
        .filter(|_| is_several)
        .map(|tuning| tuning.apply(&mut options, spans_nodes));
    let (tuned, Options { backend, ranks, config, .. }) = (tuned.transpose()?, &options);
    let (backend, reason) = backend.choose(place, config)?;
    if let Some(ranks) =
        ranks.filter(|ranks| place.is_none() && !(1..=MOST_RANKS_HERE).contains(ranks))
    {
        return Err(Error::Config(format!(
            "cannot start {ranks} ranks here: from 1 to {MOST_RANKS_HERE} can"
        ))
        .into());
    }
    if let Some(ranks) =
        ranks.filter(|&ranks| ranks > 1 && place.is_none() && backend != Backend::Local)
    {
        // What can be refused is refused once, rather than by every rank.
        config.strategy(&format!("the {backend} back end"), &backend.strategies(config)?)?;
        if backend == Backend::Mpi {
            return Err(fabric_launch::become_mpirun(ranks).into());
        }
        std::process::exit(fabric_launch::spawn(ranks)?);
    }

    let serve = |ports: Vec<AnyPort>, rdma: bool| {
        let info = ports[0].info();
        if let Some(ranks) = ranks.filter(|&ranks| ranks != info.ranks) {
            return Err(Error::Config(format!(
                "{ranks} ranks were asked for, but the job has {}",
                info.ranks
            ))
            .into());
        }
        if info.address.rank == 0 {
            tuned.iter().for_each(|verdict| tracing::info!("{verdict}"));
            reason
                .iter()
                .for_each(|reason| tracing::info!("picked the {backend} back end: {reason}"));
            let spans_nodes = info.ranks_on_node < info.ranks;
            if spans_nodes
                && ["tcp", "net", "sockets"].iter().any(|slow| info.provider.starts_with(slow))
            {
                tracing::warn!("nodes talk over TCP, which is many times slower than RDMA");
            }
            fabric_launch::locked_memory_advice()
                .filter(|_| rdma)
                .inspect(|advice| tracing::warn!("{advice}"));
        }
        drive(ports, &body)
    };
    let terms = format!("backend={backend} {}", config.terms());
    match backend {
        Backend::Local => {
            let ranks = if place.is_some() { 1 } else { ranks.unwrap_or(1) };
            serve(ports(fabric_local::open(ranks, config)?, config, Inner::Local)?, false)
        }
        #[cfg(feature = "mpi")]
        Backend::Mpi => {
            let world = fabric_mpi::World::start(place, config.provider.as_deref(), config.ports)?;
            let rdma = place.is_some_and(|place| !place.is_one_node())
                && !fabric_launch::adapters().is_empty();
            let results = serve(ports(world.open(config, &terms)?, config, Inner::Mpi)?, rdma)?;
            world.finish()?;
            Ok(results)
        }
        #[cfg(feature = "ofi")]
        Backend::Ofi => in_job(launched, serve, |job| {
            let (endpoints, rdma) = fabric_ofi::open(job, config, &terms)?;
            Ok((ports(endpoints, config, Inner::Ofi)?, rdma))
        }),
        #[cfg(feature = "ucx")]
        Backend::Ucx => in_job(launched, serve, |job| {
            let (endpoints, rdma) = fabric_ucx::open(job, config, &terms)?;
            Ok((ports(endpoints, config, Inner::Ucx)?, rdma))
        }),
        _ => {
            drop(terms);
            Err(backend.missing().into())
        }
    }
}

fn ports<B: Endpoint>(
    endpoints: Vec<B>,
    config: &Config,
    wrap: fn(Box<Port<B>>) -> Inner,
) -> Result<Vec<AnyPort>, Error> {
    endpoints
        .into_iter()
        .map(|endpoint| Ok(AnyPort(wrap(Port::new(endpoint, config)?.into()))))
        .collect()
}

/// Joins the launcher's job for a fabric that has no launcher of its own, and leaves it afterwards.
#[cfg_attr(not(any(feature = "ofi", feature = "ucx")), expect(dead_code))]
fn in_job<T, E: From<Error>>(
    launched: Option<(Launcher, Place)>,
    serve: impl FnOnce(Vec<AnyPort>, bool) -> Result<T, E>,
    open: impl FnOnce(&fabric_launch::Job) -> Result<(Vec<AnyPort>, bool), Error>,
) -> Result<T, E> {
    let work = |job: fabric_launch::Job| {
        let (ports, rdma) = open(&job).inspect_err(|error| job.abort(&error.to_string()))?;
        serve(ports, rdma).inspect(|_| job.leave())
    };
    #[cfg(feature = "mpi")]
    if let Some((Launcher::Other(_), place)) = launched {
        let world = fabric_mpi::World::start(Some(place), None, 1)?;
        let results = work(world.job())?;
        world.finish()?;
        return Ok(results);
    }
    work(fabric_launch::Job::join(launched)?)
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
    let one = |mut port: AnyPort| {
        let result = body(&mut port).and_then(|result| Ok(port.close().map(|()| result)?));
        // A launcher may end this process before it has spoken, so its peers repeat the cause.
        result.inspect_err(|error| port.give_cause(error.to_string())).map_err(fail).ok()
    };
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
