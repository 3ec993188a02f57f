//! What the lanes that UCX has picked mean for accesses to remote memory.
//!
//! UCX picks lanes for each pair of ranks, and falls back on messages of its own for what they cannot do. Each rank
//! notes [`Facts`] about the lanes to its parent in the tree. The ranks then pool their facts, so all draw the same
//! conclusions. The tree joins all ranks, so some edge of it meets each kind of link that the job needs.

use std::ops::BitOr;

use fabric_contract::{RemoteSupport, Support, forced};

use crate::provider;

/// The transports through which a rank maps its peer's windows.
const MAPPING: [&str; 4] = ["self/", "posix/", "sysv/", "xpmem/"];
/// The transports on which an adapter carries out accesses.
const RDMA: [&str; 2] = ["rc_", "dc_"];

/// A set of things that are so on one rank, or on some rank of the job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Facts(pub(crate) u8);

impl BitOr for Facts {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl Facts {
    /// Only messages reach the peer, as on TCP.
    const ONLY_MESSAGES: Self = Self(1);
    const RDMA: Self = Self(2);
    const SEVERAL_ADAPTERS: Self = Self(4);
    /// UCX has no fence that waits for the target's memory.
    const WEAK_FENCE: Self = Self(8);
    /// The user has set the size at which UCX turns to rendezvous.
    const OWN_THRESHOLD: Self = Self(16);
    /// The peer is reached by something other than TCP.
    const NOT_TCP: Self = Self(32);

    /// This rank's, given lanes such as `posix/memory, cma/memory`.
    pub(crate) fn own(lanes: &str) -> Self {
        Self::of_lanes(lanes)
            | Self::SEVERAL_ADAPTERS.when(provider::adapters().count() > 1)
            | Self::WEAK_FENCE.when(!provider::has_strong_fence())
            | Self::OWN_THRESHOLD.when(std::env::var_os("UCX_RNDV_THRESH").is_some())
    }

    fn of_lanes(lanes: &str) -> Self {
        let has = |kinds: &[&str]| {
            lanes.split(", ").any(|lane| kinds.iter().any(|kind| lane.starts_with(kind)))
        };
        let is_tcp = lanes.split(", ").all(|lane| lane.starts_with("tcp/"));
        Self::RDMA.when(has(&RDMA))
            | Self::ONLY_MESSAGES.when(!has(&RDMA) && !has(&MAPPING))
            | Self::NOT_TCP.when(!is_tcp)
    }

    fn when(self, is_so: bool) -> Self {
        if is_so { self } else { Self(0) }
    }

    fn has(self, facts: Self) -> bool {
        self.0 & facts.0 == facts.0
    }

    /// Whether a message can pass a write that UCX has flushed. The flush ends when the target's adapter has the data.
    /// A message through another adapter may then reach memory first.
    pub(crate) fn needs_fence(self) -> bool {
        self.has(Self::RDMA | Self::SEVERAL_ADAPTERS) || forced("fence")
    }

    /// Whether some ranks reach each other only through sockets.
    pub(crate) fn has_sockets(self) -> bool {
        self.has(Self::ONLY_MESSAGES)
    }

    pub(crate) fn is_all_tcp(self) -> bool {
        !self.has(Self::NOT_TCP)
    }

    /// Whether memory may have to be pinned before it is used.
    pub(crate) fn has_adapters(self) -> bool {
        self.has(Self::RDMA)
    }

    /// Whether UCX may send a payload of any size before its receive is posted.
    pub(crate) fn buffers_any_size(self) -> bool {
        self.has(Self::ONLY_MESSAGES) || self.has(Self::OWN_THRESHOLD)
    }

    pub(crate) fn remote_support(self) -> RemoteSupport {
        let support = if self.has(Self::ONLY_MESSAGES) {
            // UCX 1.22 has no atomic access over TCP.
            RemoteSupport {
                put: Support::Assisted,
                get: Support::Assisted,
                ..RemoteSupport::default()
            }
        } else if self.has(Self::RDMA) {
            RemoteSupport { atomics: Support::Assisted, ..RemoteSupport::all(Support::Direct) }
        } else {
            // Only memory that UCX has allocated can be mapped, and a published buffer is not.
            RemoteSupport { published: Support::Emulated, ..RemoteSupport::all(Support::Direct) }
        };
        if self.has(Self::RDMA | Self::SEVERAL_ADAPTERS | Self::WEAK_FENCE) {
            return RemoteSupport { published: support.published, ..RemoteSupport::default() };
        }
        support
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const INFINIBAND: &str = "rc_mlx5/mlx5_0:1, tcp/eth0";

    #[test]
    fn an_adapter_counts_only_if_a_lane_accesses_memory_through_it() {
        let gets = |lanes| Facts::of_lanes(lanes).remote_support().published;
        assert_eq!(gets(INFINIBAND), Support::Direct);
        assert_eq!(gets("tcp/ib0"), Support::Emulated);
        assert_eq!(gets("ud_mlx5/mlx5_0:1"), Support::Emulated);
    }

    #[test]
    fn a_job_is_all_tcp_only_if_no_rank_has_another_lane() {
        let tcp = Facts::of_lanes("tcp/eth0, tcp/eth1");
        assert!(tcp.is_all_tcp());
        assert!(!(tcp | Facts::of_lanes("sysv/memory")).is_all_tcp());
        assert!(!Facts::of_lanes(INFINIBAND).is_all_tcp());
    }

    #[test]
    fn several_adapters_need_a_fence_and_without_one_windows_are_emulated() {
        let one = Facts::of_lanes(INFINIBAND) | Facts::of_lanes("sysv/memory, cma/memory");
        let several = one | Facts::SEVERAL_ADAPTERS;
        assert!(several.needs_fence() && !one.needs_fence());
        assert!(!(Facts::of_lanes("sysv/memory") | Facts::SEVERAL_ADAPTERS).needs_fence());
        assert_eq!(several.remote_support().put, Support::Direct);
        assert_eq!((one | Facts::WEAK_FENCE).remote_support().put, Support::Direct);
        assert_eq!((several | Facts::WEAK_FENCE).remote_support().put, Support::Emulated);
    }
}
