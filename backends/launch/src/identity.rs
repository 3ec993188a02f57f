//! Telling a rank from a process that a rank has started.
//!
//! A child inherits the launcher's variables, and would take itself for its parent. So a process that joins a job
//! claims its rank: it binds an abstract socket, whose name is its process id and a hash of those variables. A process
//! with the same hash under an ancestor's id is no rank. A wrapper script claims nothing, so the program that it
//! starts is still the rank.

use fabric_contract::Error;

use crate::environment::{self, Launcher, Place};

/// The launcher that started this process, if any. A `ranks` of 0 means that it did not say.
pub fn detect() -> Result<Option<(Launcher, Place)>, Error> {
    Ok(environment::detect()?.filter(|_| !is_inherited()))
}

#[cfg(target_os = "linux")]
mod linux {
    use std::hash::{DefaultHasher, Hash, Hasher};
    use std::os::linux::net::SocketAddrExt;
    use std::os::unix::net::{SocketAddr, UnixDatagram};
    use std::sync::Mutex;

    fn name_of_claim(pid: u32) -> std::io::Result<SocketAddr> {
        let mut hasher = DefaultHasher::new();
        for variable in crate::environment::rank_variables() {
            std::env::var_os(variable).hash(&mut hasher);
        }
        SocketAddr::from_abstract_name(format!("fabric-rank/{pid}/{:x}", hasher.finish()))
    }

    fn parent_of(pid: u32) -> Option<u32> {
        let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        status.lines().find_map(|line| line.strip_prefix("PPid:")?.trim().parse().ok())
    }

    /// Marks this process as the rank that its launcher's variables name, until it exits.
    pub fn claim_rank() {
        static CLAIMS: Mutex<Vec<UnixDatagram>> = Mutex::new(Vec::new());
        let claim =
            name_of_claim(std::process::id()).and_then(|name| UnixDatagram::bind_addr(&name));
        crate::lock(&CLAIMS).extend(claim);
    }

    /// Whether the launcher's variables that this process has are those of a rank that started it.
    pub fn is_inherited() -> bool {
        let has_claimed = |pid| UnixDatagram::unbound()?.connect_addr(&name_of_claim(pid)?);
        let mut ancestors =
            std::iter::successors(parent_of(std::process::id()), |&pid| parent_of(pid));
        ancestors.any(|pid| has_claimed(pid).is_ok())
    }
}

#[cfg(target_os = "linux")]
pub use linux::{claim_rank, is_inherited};

/// Only Linux has the means.
#[cfg(not(target_os = "linux"))]
pub fn claim_rank() {}

/// Only Linux has the means.
#[cfg(not(target_os = "linux"))]
pub fn is_inherited() -> bool {
    false
}
