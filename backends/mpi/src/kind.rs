//! Which kind of window a job gets.

use fabric_contract::{RemoteSupport, Support, forced};

use crate::provider::open_mpi_version;

/// How the ranks reach each other's parts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// Not through MPI. On sockets, its own emulation blocks until the target polls, and some libraries have none.
    Emulated,
    /// All ranks map all parts.
    Shared,
    /// RDMA adapters reach them.
    Distributed,
}

/// What the choice depends on, as one rank sees it.
pub(crate) struct Setting<'a> {
    pub(crate) library: &'a str,
    pub(crate) provider: &'a str,
    pub(crate) ports: u32,
    pub(crate) is_one_node: bool,
    /// Whether the ports' communicator has every rank of `MPI_COMM_WORLD`.
    pub(crate) is_whole_world: bool,
    pub(crate) is_tied_to_thread: bool,
}

impl Setting<'_> {
    /// Whether this library can damage what a window between nodes holds.
    fn has_unsafe_windows(&self) -> bool {
        match open_mpi_version(self.library) {
            // It names a window's file by the communicator's id, which disjoint communicators can share.
            Some([..5, _, _]) => !self.is_whole_world,
            // Its windows on UCX get workers for one thread. mlx5 then omits a flush that a change of thread needs.
            Some([5, 0, ..10]) => !self.is_tied_to_thread,
            _ => false,
        }
    }
}

impl Kind {
    /// The kind that this rank can have. A window has one part a rank, so it serves one port.
    pub(crate) fn possible(setting: &Setting<'_>) -> Self {
        let acts_as_cluster = forced("distributed");
        let has_adapter = acts_as_cluster || !fabric_launch::adapters().is_empty();
        if setting.ports > 1 || setting.provider == "tcp" {
            Self::Emulated
        } else if setting.is_one_node && !acts_as_cluster {
            Self::Shared
        } else if has_adapter && !setting.has_unsafe_windows() {
            Self::Distributed
        } else {
            Self::Emulated
        }
    }

    /// MPI cannot open memory to gets without a collective call, but for a dynamic window, which few implement well.
    pub(crate) fn support(self) -> RemoteSupport {
        let windows = match self {
            Self::Emulated => Support::Emulated,
            Self::Shared => Support::Direct,
            Self::Distributed => Support::Assisted,
        };
        RemoteSupport { published: Support::Emulated, ..RemoteSupport::all(windows) }
    }
}
