//! Ports for processes that are already running, and have their own means to talk.

use std::fmt::Display;

use fabric_launch::{AllGather, Bootstrap};
use fabric_transport::Error;

use crate::resolved::ResolvedOptions;
use crate::{AnyPort, Backend, Options};

/// Opens this process's ports as rank `rank` of a job that no launcher knows of.
///
/// `all_gather` is the program's own exchange: it takes this rank's bytes, and returns every rank's, in
/// order. All ranks call it together, twice. Ranks on several nodes need libfabric or UCX.
///
/// [`close`](crate::Transport::close) each port at the end: one that is only dropped fails the others.
///
/// ```
/// use fabric_backends::{Error, Options, Transport, join};
///
/// let mut ports = join(&Options::default(), 0, |own| Ok::<_, Error>(vec![own.to_vec()]))?;
/// assert_eq!(ports[0].info().ranks, 1);
/// ports[0].close()?;
/// # Ok::<(), Error>(())
/// ```
pub fn join<E: Display>(
    options: &Options,
    rank: u32,
    mut all_gather: impl FnMut(&[u8]) -> Result<Vec<Vec<u8>>, E>,
) -> Result<Vec<AnyPort>, Error> {
    let refusal = "the mpi back end needs a communicator: call `join_mpi`, or choose ofi or ucx";
    let all_gather = &mut |own: &[u8]| all_gather(own).map_err(|error| error.to_string());
    gathered(options, rank, all_gather, |_, _| Err(Error::Config(refusal.into())))
}

/// Opens this process's ports as a rank of `communicator`, on any back end. All its ranks call this together.
///
/// The program's own MPI calls go on working, since the mpi back end uses copies of the communicator, and
/// the others use it only here. No thread may call MPI unasked, so a port on the mpi back end moves only in its own
/// calls. End a phase or [`flush`](crate::Transport::flush) before a blocking MPI call, or else set `Config::progress_thread`.
///
/// [`close`](crate::Transport::close) each port before MPI ends. On the mpi back end, several ports, a progress
/// thread or a port on another thread need `MPI_THREAD_MULTIPLE`.
///
/// ```
/// use fabric_backends::{Collectives, Error, Options, Sum, Transport, join_mpi};
///
/// fn count_ranks(world: &impl mpi::traits::Communicator) -> Result<u32, Error> {
///     let mut port = join_mpi(&Options::default(), world)?.remove(0);
///     let ranks = port.all_reduce(1, Sum)?;
///     port.close()?;
///     Ok(ranks)
/// }
/// ```
#[cfg(feature = "mpi")]
pub fn join_mpi(
    options: &Options,
    communicator: &impl mpi::traits::Communicator,
) -> Result<Vec<AnyPort>, Error> {
    let all_gather = &mut |own: &[u8]| Ok(fabric_mpi::all_gather(communicator, own));
    gathered(options, communicator.rank() as u32, all_gather, |choice, bootstrap| {
        choice.route(bootstrap, |bootstrap| {
            bootstrap.exchange(&choice.terms(), &[])?;
            Ok((fabric_mpi::open(communicator, bootstrap.job.place, &choice.config)?, false))
        })
    })
}

fn gathered(
    options: &Options,
    rank: u32,
    all_gather: AllGather<'_>,
    open_mpi: impl Fn(&ResolvedOptions, &mut Bootstrap<'_>) -> Result<(Vec<AnyPort>, bool), Error>,
) -> Result<Vec<AnyPort>, Error> {
    let mut bootstrap = Bootstrap::by_gathering(rank, all_gather)?;
    let place = bootstrap.job.place;
    let mut open = || {
        let choice = options.resolve(Some(place))?;
        let backend = choice.backend;
        let config = &choice.config;

        let (ports, rdma) = match backend {
            Backend::Local => (AnyPort::of_threads(1, config)?, false),
            Backend::Mpi => open_mpi(&choice, &mut bootstrap)?,
            _ => choice.open_fabric(&mut bootstrap)?,
        };
        choice.announce(&ports[0], rdma).map(|()| ports)
    };
    open().inspect_err(|error| bootstrap.abort(&error.to_string()))
}
