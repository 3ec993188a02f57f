//! Options with nothing left open, and the ports that they make.

use fabric_launch::{Bootstrap, Place};
use fabric_transport::{Config, Error, Transport};

use crate::{AnyPort, Backend, Options};

pub(crate) struct ResolvedOptions {
    pub(crate) backend: Backend,
    pub(crate) ranks: Option<u32>,
    pub(crate) config: Config,
    /// Why the back end is this one.
    reasons: Vec<String>,
}

impl Options {
    /// Decides, for a rank at `place` or for a process that is no rank yet.
    pub(crate) fn resolve(&self, place: Option<Place>) -> Result<ResolvedOptions, Error> {
        let mut options = self.with_environment(place.is_some())?;
        let is_several = place.map_or(options.ranks > Some(1), |place| place.ranks != 1);
        let spans_nodes = place.is_some_and(|place| !place.is_one_node());
        let tuning = options.tuning.take().filter(|_| is_several);
        let tuned = tuning.map(|tuning| tuning.apply(&mut options, spans_nodes)).transpose()?;
        let (backend, reason) = options.backend.choose(place, &options.config)?;
        let reason = reason.map(|reason| format!("picked the {backend} back end: {reason}"));
        let reasons = tuned.into_iter().chain(reason).collect();
        Ok(ResolvedOptions { backend, ranks: options.ranks, config: options.config, reasons })
    }
}

impl ResolvedOptions {
    /// What every rank must agree on.
    pub(crate) fn terms(&self) -> String {
        format!("backend={} {}", self.backend, self.config.terms())
    }

    /// This rank's ports on a fabric that has no launcher of its own, and whether they use RDMA.
    #[cfg_attr(not(any(feature = "ofi", feature = "ucx")), expect(unused_variables))]
    pub(crate) fn open_fabric(
        &self,
        bootstrap: &mut Bootstrap<'_>,
    ) -> Result<(Vec<AnyPort>, bool), Error> {
        let config = &self.config;
        let terms = &self.terms();
        match self.backend {
            #[cfg(feature = "ofi")]
            Backend::Ofi => {
                let (endpoints, rdma) = fabric_ofi::open(bootstrap, config, terms)?;
                Ok((AnyPort::over(endpoints, config)?, rdma))
            }
            #[cfg(feature = "ucx")]
            Backend::Ucx => {
                let (endpoints, rdma) = fabric_ucx::open(bootstrap, config, terms)?;
                Ok((AnyPort::over(endpoints, config)?, rdma))
            }
            other => Err(Error::Config(format!("the {other} back end cannot join a running job"))),
        }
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
            let is_tcp =
                ["tcp", "net", "sockets"].iter().any(|slow| info.provider.starts_with(slow));
            if is_tcp && info.ranks_on_node < info.ranks {
                tracing::warn!("nodes talk over TCP, which is many times slower than RDMA");
            }
            fabric_launch::locked_memory_advice()
                .filter(|_| rdma)
                .inspect(|advice| tracing::warn!("{advice}"));
        }
        Ok(())
    }
}
