//! Options with nothing left open, and the ports that they make.

use fabric_contract::{check_forced, forced};
use fabric_launch::{Bootstrap, Place};
use fabric_transport::{Config, Error, Transport};

use crate::{AnyPort, Backend, Options};

pub(crate) struct ResolvedOptions {
    pub(crate) backend: Backend,
    pub(crate) ranks: Option<u32>,
    pub(crate) config: Config,
    /// Whether ranks on one node use shared memory, and only the others the fabric.
    routes: bool,
    /// Why the back end is this one.
    reasons: Vec<String>,
}

impl Options {
    /// Decides, for a rank at `place` or for a process that is no rank yet.
    pub(crate) fn resolve(&self, place: Option<Place>) -> Result<ResolvedOptions, Error> {
        check_forced()?;
        let mut options = self.with_environment(place.is_some())?;
        let is_several = place.map_or(options.ranks > Some(1), |place| place.ranks != 1);
        let spans_nodes = place.is_some_and(|place| !place.is_one_node());
        let is_left_open = options.backend == Backend::Auto
            && options.config.provider.is_none()
            && options.config.receive.is_none();
        let routes = (is_left_open && spans_nodes || forced("route")) && cfg!(target_os = "linux");
        let tuning = options.tuning.take().filter(|_| is_several);
        let tuned = tuning.map(|tuning| tuning.apply(&mut options, spans_nodes)).transpose()?;
        let (backend, reason) = options.backend.choose(place, &options.config)?;
        // A starter loads it while its ranks do, which saves libfabric a quarter of a second.
        if place.is_some() || !is_several {
            backend.load()?;
        }
        let reason = reason.map(|reason| format!("picked the {backend} back end: {reason}"));
        let reasons = tuned.into_iter().chain(reason).collect();
        Ok(ResolvedOptions {
            backend,
            ranks: options.ranks,
            config: options.config,
            routes,
            reasons,
        })
    }
}

impl ResolvedOptions {
    /// What every rank must agree on.
    pub(crate) fn terms(&self) -> String {
        format!("backend={} routes={} {}", self.backend, self.routes, self.config.terms())
    }

    /// This rank's ports on a fabric that has no launcher of its own, and whether they use RDMA.
    pub(crate) fn open_fabric(
        &self,
        bootstrap: &mut Bootstrap<'_>,
    ) -> Result<(Vec<AnyPort>, bool), Error> {
        let config = &self.config;
        let terms = &self.terms();
        match self.backend {
            #[cfg(target_os = "linux")]
            Backend::Shm => {
                let endpoints = fabric_shm::open_processes(bootstrap, config, terms)?;
                Ok((AnyPort::over(endpoints, config)?, false))
            }
            #[cfg(feature = "ofi")]
            Backend::Ofi => {
                self.route(bootstrap, |bootstrap| fabric_ofi::open(bootstrap, config, terms))
            }
            #[cfg(feature = "ucx")]
            Backend::Ucx => {
                self.route(bootstrap, |bootstrap| fabric_ucx::open(bootstrap, config, terms))
            }
            Backend::Plugged(plugged) => Ok((plugged.open(bootstrap, config, terms)?, false)),
            other => Err(Error::Config(format!("the {other} back end cannot join a running job"))),
        }
    }

    /// The ports over the endpoints that `open` makes, with its exchange. It also says whether they use RDMA.
    #[cfg(any(feature = "mpi", feature = "ofi", feature = "ucx"))]
    pub(crate) fn route<B: fabric_contract::Fabric + 'static>(
        &self,
        bootstrap: &mut Bootstrap<'_>,
        open: impl FnOnce(&mut Bootstrap<'_>) -> Result<(Vec<B>, bool), Error>,
    ) -> Result<(Vec<AnyPort>, bool), Error> {
        #[cfg(target_os = "linux")]
        if self.routes {
            let routing = fabric_shm::Routing::begin(bootstrap)?;
            let (far, rdma) = open(bootstrap)?;
            return Ok((
                AnyPort::over(routing.end(&bootstrap.job, far, &self.config)?, &self.config)?,
                rdma,
            ));
        }
        let (far, rdma) = open(bootstrap)?;
        Ok((self.alone(far)?, rdma))
    }

    /// The ports over a fabric that is used alone. They have the type of those that route, so the engine is compiled once.
    #[cfg(any(feature = "mpi", feature = "ofi", feature = "ucx"))]
    fn alone<B: fabric_contract::Fabric + 'static>(
        &self,
        far: Vec<B>,
    ) -> Result<Vec<AnyPort>, Error> {
        AnyPort::over(far.into_iter().map(fabric_shm::Routed::alone).collect(), &self.config)
    }

    /// This rank's ports on an MPI that [`run`](crate::run) has started.
    #[cfg(feature = "mpi")]
    pub(crate) fn open_world(&self, world: &fabric_mpi::World) -> Result<Vec<AnyPort>, Error> {
        let terms = self.terms();
        let far = world.open(&self.config, &terms)?;
        if !self.routes {
            return self.alone(far);
        }
        let all_gather = &mut |own: &[u8]| Ok(world.all_gather(own));
        let exchange =
            |bootstrap: &mut Bootstrap<'_>| bootstrap.exchange(&terms, &[]).map(|()| (far, false));
        Ok(self.route(&mut Bootstrap::by_gathering(world.rank(), all_gather)?, exchange)?.0)
    }

    /// Checks the job's size, and has rank 0 tell what was picked and what will be slow.
    pub(crate) fn announce(&self, port: &AnyPort, rdma: bool) -> Result<(), Error> {
        let info = port.info();
        if let Some(ranks) = self.ranks.filter(|&ranks| ranks != info.ranks) {
            return Err(Error::Config(format!(
                "{ranks} ranks were asked for, but the job has {}",
                info.ranks
            )));
        }
        if info.address.rank == 0 {
            self.reasons.iter().for_each(|reason| tracing::info!("{reason}"));
            if info.is_over_tcp && info.ranks_on_node < info.ranks {
                tracing::warn!("nodes talk over TCP, which is many times slower than RDMA");
            }
            fabric_launch::locked_memory_advice()
                .filter(|_| rdma)
                .inspect(|advice| tracing::warn!("{advice}"));
        }
        Ok(())
    }
}
