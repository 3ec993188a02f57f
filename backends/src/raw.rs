//! The libraries under a port with none of the protocol, for benchmarks. No part of the public interface.
#![allow(unsafe_code, missing_docs)]

use fabric_contract::RawMemory;
pub use fabric_contract::{Access, IDLE_TAG, InFlight, Operands, Raw, parent};
pub use fabric_launch::{mpi_variables, spawn_settled};
#[cfg(feature = "mpi")]
pub use fabric_mpi::{RawCollectives, Window};
use fabric_transport::{Config, Error};

use crate::{AnyPort, Backend};

/// What `auto` picks, and why, for a launcher's job on one node or on several.
pub fn auto_choice(spans_nodes: bool) -> Result<(Backend, String), Error> {
    let place = fabric_launch::Place {
        rank: 0,
        ranks: 2,
        rank_on_node: 0,
        ranks_on_node: if spans_nodes { 1 } else { 2 },
    };
    let (backend, reason) = Backend::Auto.choose(Some(place), &Config::default())?;
    Ok((backend, reason.unwrap_or_default()))
}

/// What benchmarks need to know of a back end before they start a job on it.
#[derive(Clone, Copy)]
pub struct Profile {
    /// The providers that it has on every machine. `None` stands for its default.
    pub providers: &'static [Option<&'static str>],
    /// Whether it has a library that [`open`] can measure alone.
    pub has_baseline: bool,
    /// Whether a port keeps MPI running, so that MPI's own calls can be measured beside it.
    pub runs_mpi: bool,
    /// Whether its ranks can be processes, and whether those can be on several nodes.
    pub joins_processes: bool,
    pub joins_nodes: bool,
}

impl Profile {
    pub fn of(backend: Backend) -> Self {
        let fabric = Self {
            providers: &[Some("shm"), Some("tcp")],
            has_baseline: true,
            runs_mpi: false,
            joins_processes: true,
            joins_nodes: true,
        };
        let rings =
            Self { providers: &[Some("shm")], has_baseline: false, joins_nodes: false, ..fabric };
        match backend {
            Backend::Ofi | Backend::Ucx => fabric,
            Backend::Mpi => Self { runs_mpi: true, ..fabric },
            Backend::Shm => rings,
            Backend::Auto | Backend::Local | Backend::Sim => {
                Self { joins_processes: false, ..rings }
            }
            Backend::Plugged(_) => Self { providers: &[None], has_baseline: false, ..fabric },
        }
    }

    /// That of the back end with this name. A name from another program's results is taken for a fabric's.
    pub fn named(name: &str) -> Self {
        Self::of(name.parse().unwrap_or(Backend::Ucx))
    }
}

/// Whether the launcher, if there is one, has put all ranks on this node.
pub fn is_one_node() -> bool {
    fabric_launch::detect()
        .is_ok_and(|launched| launched.is_none_or(|(_, place)| place.is_one_node()))
}

/// This process's place in its job, if a launcher has started it. Its `ranks` is 0 if the launcher does not say.
pub fn place() -> Option<fabric_launch::Place> {
    Some(fabric_launch::detect().ok()??.1)
}

/// The RDMA devices of this node.
pub fn rdma_devices() -> Vec<String> {
    let adapters = fabric_launch::adapters().into_iter();
    let named =
        adapters.map(|adapter| format!("{} ({}, {})", adapter.name, adapter.driver, adapter.link));
    named.chain(fabric_launch::has_slingshot().then(|| "cxi (Slingshot)".into())).collect()
}

/// An endpoint of the library under `port`, if it has one.
///
/// # Safety
/// It is used only on the port's thread, while the port is open. On MPI the port has no progress thread.
#[allow(unused_variables, reason = "the build may have no fabric")]
pub unsafe fn open(
    port: &AnyPort,
    config: &Config,
    bytes: usize,
    synchronous: bool,
) -> Result<Option<Box<dyn Raw>>, Error> {
    let memory = RawMemory::new(bytes)?;
    let info = fabric_transport::Transport::info(port);
    let rank_on_node = fabric_launch::detect()?.map_or(0, |(_, place)| place.rank_on_node);
    let place = fabric_launch::Place {
        rank: info.address.rank,
        ranks: info.ranks,
        rank_on_node,
        ranks_on_node: info.ranks_on_node,
    };
    Ok(match info.backend.parse::<Backend>()? {
        #[cfg(feature = "mpi")]
        Backend::Mpi => {
            let shares_memory = place.is_one_node() && !info.is_over_tcp;
            // SAFETY: the caller's duty.
            Some(Box::new(unsafe {
                fabric_mpi::RawEndpoint::new(memory, synchronous, shares_memory)
            }))
        }
        #[cfg(feature = "ofi")]
        Backend::Ofi => Some(Box::new(fabric_ofi::RawEndpoint::new(memory, config, place)?)),
        #[cfg(feature = "ucx")]
        Backend::Ucx => Some(Box::new(fabric_ucx::RawEndpoint::new(memory, config, place)?)),
        _ => None,
    })
}
