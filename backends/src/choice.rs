//! The back ends, and how `auto` picks one.

use std::fmt;
use std::str::FromStr;

use fabric_launch::Place;
use fabric_transport::{Config, Error, Strategy};
use strum::{IntoStaticStr, VariantArray};

/// What carries a job's messages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum Backend {
    /// `Local` for a process that no launcher started, and `Shm` for a job of one node. Otherwise, among the fabrics that know
    /// the provider and the strategy, one that has RDMA here, and then the first that is compiled in of `Ucx`, `Ofi` and `Mpi`.
    #[default]
    Auto,
    /// Ranks are threads of one process.
    Local,
    /// MPI, with the cargo feature `mpi`.
    Mpi,
    /// libfabric, with the cargo feature `ofi`.
    Ofi,
    /// UCX, with the cargo feature `ucx`.
    Ucx,
    /// A [simulation](crate::simulate), from the seed in `FABRIC_SEED`.
    Sim,
    /// Ranks are processes of one node, which share memory. It needs Linux, and no library.
    Shm,
}

impl Backend {
    /// The back ends of this build that carry real messages.
    pub fn compiled() -> impl Iterator<Item = Self> {
        let all = [
            (Self::Local, true),
            (Self::Shm, cfg!(target_os = "linux")),
            (Self::Mpi, cfg!(feature = "mpi")),
            (Self::Ofi, cfg!(feature = "ofi")),
            (Self::Ucx, cfg!(feature = "ucx")),
        ];
        all.into_iter().filter_map(|(backend, compiled)| compiled.then_some(backend))
    }

    /// The name and version of the back end's library, if it has one in this build.
    pub fn library(self) -> Option<String> {
        match self {
            #[cfg(feature = "mpi")]
            Self::Mpi => Some(fabric_mpi::library()),
            #[cfg(feature = "ofi")]
            Self::Ofi => Some(fabric_ofi::library()),
            #[cfg(feature = "ucx")]
            Self::Ucx => Some(fabric_ucx::library()),
            _ => None,
        }
    }

    /// Each back end of this build and its library, a line each, for a program's `--version`.
    pub fn versions() -> String {
        let line = |backend: Self| {
            let own = if backend == Self::Shm { "processes" } else { "threads" };
            format!("\n{backend:<6}{}", backend.library().unwrap_or(own.into()))
        };
        Self::compiled().map(line).collect()
    }

    /// The strategies that the back end has on this machine with the provider of `config`, the
    /// default first.
    #[cfg_attr(not(feature = "ofi"), expect(unused_variables))]
    pub fn strategies(self, config: &Config) -> Result<Vec<Strategy>, Error> {
        match self {
            Self::Auto | Self::Local | Self::Shm => Ok(fabric_shm::STRATEGIES.into()),
            Self::Sim => Ok(fabric_sim::STRATEGIES.into()),
            #[cfg(feature = "mpi")]
            Self::Mpi => Ok(fabric_mpi::STRATEGIES.into()),
            #[cfg(feature = "ofi")]
            Self::Ofi => {
                // libfabric reads the size of the job once, at its first call, which this may be.
                let ranks = fabric_launch::detect()?.map_or(1, |(_, place)| place.ranks);
                fabric_ofi::strategies(config, ranks)
            }
            #[cfg(feature = "ucx")]
            Self::Ucx => Ok(fabric_ucx::STRATEGIES.into()),
            #[allow(unreachable_patterns, reason = "every fabric may be compiled in")]
            _ => Err(self.missing()),
        }
    }

    pub(crate) fn missing(self) -> Error {
        if self == Self::Shm {
            return Error::Config("the shm back end needs Linux".into());
        }
        Error::Config(format!(
            "the {self} back end is not in this build: build with `--features {self}`"
        ))
    }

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
            Some(name) if name.contains(';') || LIBFABRIC_PROVIDERS.contains(&name) => Self::Ofi,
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

    /// The back end to use and, if that was left open, the reason for it.
    pub(crate) fn choose(
        self,
        launched: Option<Place>,
        config: &Config,
    ) -> Result<(Self, Option<String>), Error> {
        let is_compiled = |backend: &Self| Self::compiled().any(|compiled| compiled == *backend);
        let is_job = launched.is_some_and(|place| place.ranks != 1 || place.rank > 0);
        match self {
            Self::Local | Self::Sim if is_job => {
                return Err(Error::Config(format!(
                    "the job has several processes, and the {self} back end cannot join them"
                )));
            }
            Self::Sim => return Ok((self, None)),
            Self::Auto => {}
            named => {
                return if is_compiled(&named) { Ok((named, None)) } else { Err(named.missing()) };
            }
        }

        let fabrics: Vec<_> =
            [Self::Ucx, Self::Ofi, Self::Mpi].into_iter().filter(is_compiled).collect();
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
        let rdma = |backend: Self| backend.rdma(config, across_nodes?);
        let (backend, reason) = best_of(&fabrics, config, rdma).ok_or_else(|| {
            Error::Config(
                "a launcher started several processes, and this build cannot join them: build with \
                 `--features mpi`, `ofi` or `ucx`"
                    .into(),
            )
        })?;
        Ok((backend, Some(reason)))
    }
}

/// libfabric's name for Slingshot, which UCX cannot use.
const SLINGSHOT: &str = "cxi";
const LIBFABRIC_PROVIDERS: [&str; 9] =
    [SLINGSHOT, "efa", "opx", "psm2", "psm3", "verbs", "net", "sockets", "udp"];

/// The best of `fabrics`, which are in order of preference, and the reason. `rdma` tells each one's fast network.
fn best_of(
    fabrics: &[Backend],
    config: &Config,
    rdma: impl Fn(Backend) -> Option<String>,
) -> Option<(Backend, String)> {
    let able = fabrics.iter().copied().filter(|backend| backend.knows(config));
    let with_rdma = able.clone().filter_map(|backend| Some((backend, rdma(backend)?)));
    // A verbs adapter beside Slingshot is the node's way to its storage.
    if let Some((backend, network)) = with_rdma.min_by_key(|(_, network)| network != SLINGSHOT) {
        return Some((backend, format!("it has RDMA through {network}")));
    }
    // If none is able, the first says what it lacks.
    let first = able.chain(fabrics.iter().copied()).next()?;
    Some((first, "it is the first of ucx, ofi and mpi that can do the job".into()))
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.into())
    }
}

impl FromStr for Backend {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let name = text.trim().to_lowercase().replace("libfabric", "ofi");
        let named = Self::VARIANTS.iter().copied().find(|backend| name == <&str>::from(backend));
        named.ok_or_else(|| {
            Error::Config(format!(
                "`{text}` is no back end: try auto, local, shm, mpi, ofi, ucx or sim"
            ))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::Backend::{Mpi, Ofi, Ucx};
    use super::*;

    #[test]
    fn auto_goes_by_the_provider_and_then_by_the_fastest_network() {
        let best = |fabrics: &[Backend], provider: Option<&str>, networks: &[(Backend, &str)]| {
            let mut config = Config::default();
            config.provider = provider.map(Into::into);
            let rdma = |backend| Some(networks.iter().find(|known| known.0 == backend)?.1.into());
            best_of(fabrics, &config, rdma).unwrap().0
        };
        let all = [Ucx, Ofi, Mpi];
        for (provider, backend) in
            [("cxi", Ofi), ("tcp;ofi_rxm", Ofi), ("ofi", Mpi), ("rc", Ucx), ("tcp", Ucx)]
        {
            assert_eq!(best(&all, Some(provider), &[]), backend, "{provider}");
        }
        assert_eq!(best(&all, None, &[(Ucx, "mlx5_0"), (Ofi, "verbs"), (Mpi, "mlx5_0")]), Ucx);
        assert_eq!(best(&all, None, &[(Ucx, "mlx5_0"), (Ofi, "cxi"), (Mpi, "cxi")]), Ofi);
        assert_eq!(best(&[Ucx, Mpi], None, &[(Mpi, "cxi")]), Mpi);
    }
}
