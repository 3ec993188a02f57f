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
    /// `Local` for a process that no launcher started. Otherwise a fabric that has RDMA here, and
    /// then the first that is compiled in of `Ucx`, `Ofi` and `Mpi`.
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
}

impl Backend {
    /// The back ends of this build that carry real messages.
    pub fn compiled() -> impl Iterator<Item = Self> {
        let all = [
            (Self::Local, true),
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
            format!("\n{backend:<6}{}", backend.library().unwrap_or("threads".into()))
        };
        Self::compiled().map(line).collect()
    }

    /// The strategies that the back end has on this machine with the provider of `config`, the
    /// default first.
    #[cfg_attr(not(feature = "ofi"), expect(unused_variables))]
    pub fn strategies(self, config: &Config) -> Result<Vec<Strategy>, Error> {
        match self {
            Self::Auto | Self::Local => Ok(fabric_local::STRATEGIES.into()),
            Self::Sim => Ok(fabric_sim::STRATEGIES.into()),
            #[cfg(feature = "mpi")]
            Self::Mpi => Ok(fabric_mpi::STRATEGIES.into()),
            #[cfg(feature = "ofi")]
            Self::Ofi => fabric_ofi::strategies(config, Place::ALONE),
            #[cfg(feature = "ucx")]
            Self::Ucx => Ok(fabric_ucx::STRATEGIES.into()),
            #[allow(unreachable_patterns, reason = "every fabric may be compiled in")]
            _ => Err(self.missing()),
        }
    }

    pub(crate) fn missing(self) -> Error {
        Error::Config(format!(
            "the {self} back end is not in this build: build with `--features {self}`"
        ))
    }

    /// An RDMA network that the back end can use on this node.
    fn rdma(self) -> Option<String> {
        match self {
            #[cfg(feature = "ofi")]
            Self::Ofi => fabric_ofi::rdma_provider().map(Into::into),
            #[cfg(feature = "ucx")]
            Self::Ucx => fabric_ucx::rdma_provider(),
            Self::Mpi => fabric_launch::adapters().pop().map(|adapter| adapter.name),
            _ => None,
        }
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

        let fabrics = [Self::Ucx, Self::Ofi, Self::Mpi].into_iter().filter(is_compiled);
        let local_will_do = config.provider.as_deref().is_none_or(|provider| provider == "shm")
            && config.receive.is_none_or(|wanted| fabric_local::STRATEGIES.contains(&wanted));
        let able = |backend: &Self| match config.receive {
            Some(Strategy::MultiRecv) => *backend == Self::Ofi,
            Some(Strategy::ActiveMessage) => *backend == Self::Ucx,
            _ => true,
        };
        let Some(first) = fabrics
            .clone()
            .find(able)
            .or(fabrics.clone().next())
            .filter(|_| is_job || !local_will_do)
        else {
            if is_job {
                return Err(Error::Config(
                    "a launcher started several processes, and this build cannot join them: build with \
                     `--features mpi`, `ofi` or `ucx`"
                        .into(),
                ));
            }
            return Ok((Self::Local, Some("one process needs no fabric".into())));
        };
        let spans_nodes = launched.is_some_and(|place| !place.is_one_node());
        let mut rdma =
            fabrics.filter(able).filter(|_| spans_nodes).filter_map(|b| Some((b, b.rdma()?)));
        Ok(match rdma.next() {
            Some((backend, network)) => (backend, Some(format!("it has RDMA through {network}"))),
            None => (first, Some("it is the first of ucx, ofi and mpi that can do the job".into())),
        })
    }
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
            Error::Config(format!("`{text}` is no back end: try auto, local, mpi, ofi, ucx or sim"))
        })
    }
}
