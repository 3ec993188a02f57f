//! How `auto` picks a back end.
//!
//! Loading a library takes time, and may fail. So the fabrics are asked in their order of preference, and none is loaded
//! unless it is about to be picked.

use fabric_launch::Place;
use fabric_transport::{Config, Error, Strategy};

use crate::Backend;

/// libfabric's name for Slingshot, which UCX cannot use.
const SLINGSHOT: &str = "cxi";

/// The fabric libraries, the preferred one first.
pub(crate) const FABRICS: [Backend; 3] = [Backend::Ucx, Backend::Ofi, Backend::Mpi];

impl Backend {
    /// An RDMA network that the back end can use on this node.
    #[cfg_attr(not(feature = "ofi"), expect(unused_variables))]
    fn rdma(self, config: &Config, place: Place) -> Option<String> {
        match self {
            #[cfg(feature = "ofi")]
            Self::Ofi => fabric_ofi::rdma_provider(config, place).map(Into::into),
            #[cfg(feature = "ucx")]
            Self::Ucx => fabric_ucx::rdma_provider(),
            Self::Mpi if fabric_launch::has_slingshot() => Some(SLINGSHOT.into()),
            Self::Mpi => fabric_launch::adapters().pop().map(|adapter| adapter.name),
            _ => None,
        }
    }

    /// Whether the fabric has the provider and the strategy of `config`, going by their names.
    fn knows(self, config: &Config) -> bool {
        let of_provider = match config.provider.as_deref() {
            None | Some("shm" | "tcp") => self,
            Some("ucx" | "ofi") => Self::Mpi,
            #[cfg(feature = "ofi")]
            Some(name) if fabric_ofi::knows_provider(name) => Self::Ofi,
            // UCX has too many names to list.
            Some(_) => Self::Ucx,
        };
        let of_strategy = match config.receive {
            Some(Strategy::MultiRecv) => Self::Ofi,
            Some(Strategy::ActiveMessage) => Self::Ucx,
            _ => self,
        };
        self == of_provider && self == of_strategy
    }

    /// The back end to use and, if that was left open, the reason for it. Only then is its library sure to be loaded.
    pub(crate) fn choose(
        self,
        launched: Option<Place>,
        config: &Config,
    ) -> Result<(Self, Option<String>), Error> {
        let is_job = launched.is_some_and(|place| place.ranks != 1 || place.rank > 0);
        match self {
            Self::Local | Self::Sim if is_job => {
                return Err(Error::Config(format!(
                    "the job has several processes, and the {self} back end cannot join them"
                )));
            }
            Self::Mpi if config.outlives_ranks => return Err(mpi_cannot_outlive()),
            Self::Auto => {}
            named => return Ok((named, None)),
        }

        let is_compiled = |backend: &Self| Self::compiled().any(|compiled| compiled == *backend);
        let mut fabrics: Vec<_> = FABRICS.into_iter().filter(is_compiled).collect();
        if config.outlives_ranks && fabrics.len() > 1 {
            fabrics.retain(|&fabric| fabric != Self::Mpi);
        }
        let rings_will_do = config.provider.as_deref().is_none_or(|provider| provider == "shm")
            && config.receive.is_none_or(|wanted| fabric_shm::STRATEGIES.contains(&wanted));
        if !is_job && (rings_will_do || fabrics.is_empty()) {
            return Ok((Self::Local, Some("one process needs no fabric".into())));
        }
        let across_nodes = launched.filter(|place| !place.is_one_node());
        if is_compiled(&Self::Shm)
            && (rings_will_do && across_nodes.is_none() || fabrics.is_empty())
        {
            let reason = if across_nodes.is_none() {
                "the job has one node"
            } else {
                "the build has no fabric"
            };
            return Ok((Self::Shm, Some(reason.into())));
        }
        let machine = Machine {
            has_slingshot: fabric_launch::has_slingshot(),
            rdma: &|backend| backend.rdma(config, across_nodes?),
            load: &|backend| backend.load().map(drop),
        };
        match machine.best_of(&fabrics, config)? {
            (Self::Mpi, _) if config.outlives_ranks => Err(mpi_cannot_outlive()),
            (backend, reason) => Ok((backend, Some(reason))),
        }
    }
}

fn mpi_cannot_outlive() -> Error {
    Config::cannot_outlive("MPI ends with any of its ranks: use the back end shm, ofi or ucx")
}

/// What the choice among fabrics asks of a node.
struct Machine<'a> {
    has_slingshot: bool,
    /// A fabric's fast network.
    rdma: &'a dyn Fn(Backend) -> Option<String>,
    load: &'a dyn Fn(Backend) -> Result<(), Error>,
}

impl Machine<'_> {
    /// The best of `fabrics`, which are in order of preference, and the reason.
    fn best_of(&self, fabrics: &[Backend], config: &Config) -> Result<(Backend, String), Error> {
        let mut able: Vec<_> =
            fabrics.iter().copied().filter(|backend| backend.knows(config)).collect();
        if able.is_empty() {
            // The first that can be loaded says what it lacks.
            able = fabrics.to_vec();
        }
        let with_rdma = |is_wanted: fn(&str) -> bool| {
            able.iter().filter_map(move |&backend| {
                let network = (self.rdma)(backend).filter(|network| is_wanted(network))?;
                Some((backend, format!("it has RDMA through {network}")))
            })
        };
        // A verbs adapter beside Slingshot is the node's way to its storage.
        let on_slingshot = self.has_slingshot.then(|| with_rdma(|network| network == SLINGSHOT));
        let first = "it is the first of ucx, ofi and mpi that can do the job";
        let any = able.iter().map(|&backend| (backend, first.to_owned()));

        let mut refusals = Vec::new();
        for (backend, reason) in
            on_slingshot.into_iter().flatten().chain(with_rdma(|_| true)).chain(any)
        {
            match (self.load)(backend).map_err(|error| error.to_string()) {
                Ok(()) => return Ok((backend, [vec![reason], refusals].concat().join(". "))),
                Err(refusal) if refusals.contains(&refusal) => {}
                Err(refusal) => refusals.push(refusal),
            }
        }
        Err(Error::Config(if refusals.is_empty() {
            "a launcher started several processes, and this build cannot join them: build with \
             `--features mpi`, `ofi` or `ucx`"
                .into()
        } else {
            format!("the job needs a fabric, and none can be loaded. {}", refusals.join(". "))
        }))
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::Backend::{Mpi, Ofi, Ucx};
    use super::*;

    /// What is picked, and the libraries that were loaded for that.
    fn pick(
        fabrics: &[Backend],
        provider: Option<&str>,
        networks: &[(Backend, &str)],
        missing: &[Backend],
    ) -> (Result<(Backend, String), Error>, Vec<Backend>) {
        let mut config = Config::default();
        config.provider = provider.map(Into::into);
        let loaded = RefCell::new(Vec::new());
        let machine = Machine {
            has_slingshot: networks.iter().any(|known| known.1 == SLINGSHOT),
            rdma: &|backend| Some(networks.iter().find(|known| known.0 == backend)?.1.into()),
            load: &|backend| {
                if missing.contains(&backend) {
                    return Err(Error::Config(format!("{backend} is missing")));
                }
                loaded.borrow_mut().push(backend);
                Ok(())
            },
        };
        (machine.best_of(fabrics, &config), loaded.take())
    }

    #[test]
    fn auto_goes_by_the_provider_and_then_by_the_fastest_network_and_loads_only_its_choice() {
        let best = |fabrics: &[Backend], provider, networks: &[(Backend, &str)]| {
            let (picked, loaded) = pick(fabrics, provider, networks, &[]);
            assert_eq!(loaded, [picked.unwrap().0]);
            loaded[0]
        };
        for (provider, backend) in [("ofi", Mpi), ("rc", Ucx), ("tcp", Ucx)] {
            assert_eq!(best(&FABRICS, Some(provider), &[]), backend, "{provider}");
        }
        #[cfg(feature = "ofi")]
        for provider in ["cxi", "tcp;ofi_rxm"] {
            assert_eq!(best(&FABRICS, Some(provider), &[]), Ofi, "{provider}");
        }
        assert_eq!(best(&FABRICS, None, &[(Ucx, "mlx5_0"), (Ofi, "verbs"), (Mpi, "mlx5_0")]), Ucx);
        assert_eq!(best(&FABRICS, None, &[(Ucx, "mlx5_0"), (Ofi, "cxi"), (Mpi, "cxi")]), Ofi);
        assert_eq!(best(&[Ucx, Mpi], None, &[(Mpi, "cxi")]), Mpi);
    }

    #[test]
    fn auto_passes_over_a_missing_library_and_says_so() {
        let picked = pick(&FABRICS, None, &[(Ucx, "mlx5_0"), (Ofi, "verbs")], &[Ucx]).0.unwrap();
        assert_eq!(picked, (Ofi, "it has RDMA through verbs. ucx is missing".into()));
        let refusal = pick(&[Ucx, Ofi], None, &[(Ucx, "mlx5_0")], &[Ucx, Ofi]).0.unwrap_err();
        assert!(
            refusal.to_string().ends_with("none can be loaded. ucx is missing. ofi is missing")
        );
    }
}
