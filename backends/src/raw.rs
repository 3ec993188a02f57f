//! The libraries under a port with none of the protocol, for benchmarks. No part of the public interface.
#![allow(unsafe_code)]

#[cfg(feature = "mpi")]
pub use fabric_mpi::{RawCollectives, Window};
use fabric_transport::backend::RawMemory;
pub use fabric_transport::backend::{Access, Operands, Pending, Raw, parent};
use fabric_transport::{Config, Error};

use crate::AnyPort;

/// An endpoint of the library under `port`, unless that is the local back end.
///
/// # Safety
/// It is used only on the port's thread, while the port is open.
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
    Ok(match info.backend {
        #[cfg(feature = "mpi")]
        "mpi" => {
            let shares_memory = place.is_one_node() && info.provider != "tcp";
            // SAFETY: the caller's duty.
            Some(Box::new(unsafe {
                fabric_mpi::RawEndpoint::new(memory, synchronous, shares_memory)
            }))
        }
        #[cfg(feature = "ofi")]
        "ofi" => Some(Box::new(fabric_ofi::RawEndpoint::new(memory, config, place)?)),
        #[cfg(feature = "ucx")]
        "ucx" => Some(Box::new(fabric_ucx::RawEndpoint::new(memory, config, place)?)),
        _ => None,
    })
}
