//! The back ends by name, and what each is on this machine.

use std::fmt;
use std::str::FromStr;

use fabric_contract::{Library, PairLibrary};
use fabric_transport::{Config, Error, Strategy};

use crate::Plugged;

/// What carries a job's messages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backend {
    /// `Local` for a process that no launcher started, and `Shm` for a job of one node. Otherwise, among the fabrics that know
    /// the provider and the strategy, one that has RDMA here, and then the first that can be used of `Ucx`, `Ofi` and `Mpi`.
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
    /// One from another crate, which [`Backend::plug_in`] has returned.
    Plugged(Plugged),
}

impl Backend {
    const BUILT_IN: [Self; 7] =
        [Self::Auto, Self::Local, Self::Shm, Self::Mpi, Self::Ofi, Self::Ucx, Self::Sim];

    /// Every back end that has a name, whether this build has it or not.
    pub(crate) fn all() -> impl Iterator<Item = Self> {
        Self::BUILT_IN.into_iter().chain(Plugged::all().into_iter().map(Self::Plugged))
    }

    pub(crate) fn names() -> String {
        Self::all().map(<&str>::from).collect::<Vec<_>>().join(", ")
    }

    /// The back ends of this program that carry real messages. A machine may still lack the library of one.
    pub fn compiled() -> impl Iterator<Item = Self> {
        Self::all().filter(|backend| match backend {
            Self::Auto | Self::Sim => false,
            Self::Local | Self::Plugged(_) => true,
            Self::Shm => cfg!(target_os = "linux"),
            Self::Mpi => cfg!(feature = "mpi"),
            Self::Ofi => cfg!(feature = "ofi"),
            Self::Ucx => cfg!(feature = "ucx"),
        })
    }

    /// Loads the back end's library, if it has one. The error says why the back end cannot be used on this machine.
    pub fn load(self) -> Result<Option<Library>, Error> {
        match self {
            Self::Auto | Self::Local | Self::Sim => Ok(None),
            Self::Shm if cfg!(target_os = "linux") => Ok(None),
            Self::Shm => Err(Error::Config("the shm back end needs Linux".into())),
            #[cfg(feature = "mpi")]
            Self::Mpi => Ok(Some(fabric_mpi::linked())),
            #[cfg(feature = "ofi")]
            Self::Ofi => fabric_ofi::load().map(Some),
            #[cfg(feature = "ucx")]
            Self::Ucx => fabric_ucx::load().map(Some),
            Self::Plugged(plugged) => plugged.load(),
            #[allow(unreachable_patterns, reason = "every fabric may be compiled in")]
            _ => Err(Error::Config(format!(
                "the {self} back end is not in this build: build with `--features {self}`"
            ))),
        }
    }

    /// What the back end offers to clients, if this build has it and it can carry them.
    pub(crate) fn pairs(self) -> Option<PairLibrary> {
        match self {
            #[cfg(feature = "ofi")]
            Self::Ofi => Some(fabric_ofi::PAIRS),
            #[cfg(feature = "ucx")]
            Self::Ucx => Some(fabric_ucx::PAIRS),
            _ => None,
        }
    }

    /// The name and version of the back end's library, if it has one that can be loaded.
    pub fn library(self) -> Option<String> {
        Some(self.load().ok()??.name)
    }

    /// A line for each back end of this program, for its `--version` or a bug report. That gives the library with its
    /// version and file, or the reason why it is passed over. This loads every library.
    pub fn versions() -> String {
        let line = |backend: Self| {
            let state = match backend.load() {
                Ok(Some(Library { name, file })) => format!("{name}, from {}", file.display()),
                Ok(None) => "needs no library".into(),
                Err(error) => format!("passed over: {error}"),
            };
            format!("\n{backend:<5} {state}")
        };
        Self::compiled().map(line).collect()
    }

    /// The strategies that the back end has on this machine with the provider of `config`, the
    /// default first.
    pub fn strategies(self, config: &Config) -> Result<Vec<Strategy>, Error> {
        self.load()?;
        match self {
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
            Self::Plugged(plugged) => plugged.strategies(config),
            _ => Ok(fabric_shm::STRATEGIES.into()),
        }
    }
}

impl From<Backend> for &'static str {
    fn from(backend: Backend) -> Self {
        match backend {
            Backend::Auto => "auto",
            Backend::Local => "local",
            Backend::Mpi => "mpi",
            Backend::Ofi => "ofi",
            Backend::Ucx => "ucx",
            Backend::Sim => "sim",
            Backend::Shm => "shm",
            Backend::Plugged(plugged) => plugged.name(),
        }
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad((*self).into())
    }
}

impl FromStr for Backend {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let name = text.trim().to_lowercase();
        let name = if name == "libfabric" { "ofi" } else { &name };
        let named = Self::all().find(|&backend| name == <&str>::from(backend));
        named.ok_or_else(|| {
            Error::Config(format!("`{text}` is no back end: try one of {}", Self::names()))
        })
    }
}
