//! Naming the ports of a job.

use std::fmt;

/// A rank, and one of its ports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Address {
    /// The rank, from 0.
    pub rank: u32,
    /// The port, from 0.
    pub port: u32,
}

impl Address {
    /// No job has so many ranks.
    const RANK_OF_CLIENTS: u32 = u32::MAX;

    /// That of a port's client with this number.
    #[doc(hidden)]
    pub fn of_client(number: u32) -> Self {
        Self { rank: Self::RANK_OF_CLIENTS, port: number }
    }

    /// Whether it stands for a client from outside the job. That tells one client from another, and nothing can be sent to it.
    pub fn is_client(self) -> bool {
        self.rank == Self::RANK_OF_CLIENTS
    }

    /// The address of the port with this number, in a job of so many ports a rank.
    #[inline]
    #[doc(hidden)]
    pub fn of_peer(peer: u32, ports: u32) -> Self {
        match ports {
            1 => peer.into(),
            _ => Self { rank: peer / ports, port: peer % ports },
        }
    }
}

impl From<u32> for Address {
    /// Port 0 of `rank`.
    fn from(rank: u32) -> Self {
        Self { rank, port: 0 }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_client() {
            return write!(f, "client {}", self.port);
        }
        write!(f, "rank {}", self.rank)?;
        if self.port > 0 { write!(f, ", port {}", self.port) } else { Ok(()) }
    }
}

/// The port above `port` in the job's binomial tree. A port is in contact with that one from the start.
pub fn parent(port: u32) -> Option<u32> {
    port.checked_sub(1).map(|before| before & port)
}
