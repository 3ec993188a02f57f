//! What a back end says of itself. The protocol picks its ways by these facts, and never by a name.

use std::sync::Arc;

use crate::{RemoteSupport, Strategy};

/// The usual size of packets. It is below the size at which any library turns to rendezvous.
pub const PACKET_BYTES: usize = 4000;
/// The usual limit on payloads that travel in packets.
pub const EAGER_BYTES: usize = 32 << 10;
/// The largest that packets may be, which suits sockets. Open MPI sends up to 64 KiB at once, its own header included.
pub const LARGEST_PACKET_BYTES: usize = 65_400;
/// The highest limit on payloads that travel in packets: what one of those holds.
pub const LARGEST_EAGER_BYTES: usize = LARGEST_PACKET_BYTES - 64;
/// The usual size of a collective's chunks.
pub const CHUNK_BYTES: usize = 256 << 10;
/// That size where a message takes many microseconds to start.
pub const LARGE_CHUNK_BYTES: usize = 1 << 20;

/// How a receiver can get a large payload with no more help from its sender.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pull {
    /// It cannot, so the payload waits for a clear-to-send.
    Never,
    /// The payload is sent on [`Lane::Ahead`](crate::Lane::Ahead), and the library's own rendezvous fetches it when it is received.
    Rendezvous {
        /// The library may copy a payload of up to this size to the receiver before that.
        buffered_bytes: usize,
    },
    /// By [`Access::Get`](crate::Access::Get).
    Read,
}

/// From which sizes a blocking call lends the fabric the program's slice to send from, rather than copy it in chunks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SliceLending {
    /// For a call that only sends.
    pub one_way_bytes: usize,
    /// For one that also receives. It is no more than that.
    pub both_ways_bytes: usize,
    /// For a request, which would otherwise be copied whole before it left.
    pub request_bytes: usize,
}

impl SliceLending {
    /// For a fabric that sends only from registered memory.
    pub const NEVER: Self = Self::from_size(usize::MAX);
    /// A sender that waits has a core to spare for the copy. One that also receives loses by it once the data outgrows the cache.
    pub const WITHIN_NODE: Self = Self { one_way_bytes: usize::MAX, ..Self::from_size(2 << 20) };
    /// From here on a copy takes longer than the round trip that asks for the loan.
    pub const BETWEEN_NODES: Self = Self::from_size(320 << 10);

    /// Every kind of call lends from this size on.
    pub const fn from_size(bytes: usize) -> Self {
        Self { one_way_bytes: bytes, both_ways_bytes: bytes, request_bytes: bytes }
    }

    /// The size for a call.
    #[inline]
    pub fn least_bytes(self, also_receives: bool) -> usize {
        if also_receives { self.both_ways_bytes } else { self.one_way_bytes }
    }
}

/// A rank, and the job that it is in.
#[derive(Clone, Copy, Debug)]
pub struct Identity {
    /// This rank.
    pub rank: u32,
    /// The ranks in the job.
    pub ranks: u32,
    /// The ranks that share this machine, this one included.
    pub ranks_on_node: u32,
    /// The cores that those ranks have among them.
    pub cores_on_node: u32,
    /// The name of the back end.
    pub backend: &'static str,
}

/// Who a back end's endpoint is, and what it can do.
///
/// Later versions add fields. So make one from another, as in `Capabilities { wakes: false, ..seat.capabilities }`.
#[derive(Clone, Debug)]
pub struct Capabilities {
    /// This rank.
    pub rank: u32,
    /// The ranks in the job.
    pub ranks: u32,
    /// This port, among those of its rank.
    pub port: u32,
    /// The ranks that share this machine, this one included.
    pub ranks_on_node: u32,
    /// The cores that those ranks have among them.
    pub cores_on_node: u32,
    /// Whether all ranks are in this process.
    pub ranks_share_process: bool,
    /// The name of the back end.
    pub backend: &'static str,
    /// The name and version of its library.
    pub library: String,
    /// The provider or lanes in use.
    pub provider: String,
    /// Whether messages between nodes pass through the kernel's TCP, of which users are warned.
    pub is_over_tcp: bool,
    /// How unexpected data is received.
    pub strategy: Strategy,
    /// The node of each rank, if messages within a node are much cheaper. This must be the same on every port.
    pub nodes: Option<Arc<[u32]>>,
    /// The ranks of this node that may map this one's pools, in order.
    pub near_ranks: Vec<u32>,
    /// Whether an arriving message ends `wait`. If not, the protocol waits in short naps.
    pub wakes: bool,
    /// Whether a poll that finds nothing takes only a few nanoseconds. A wait then makes many more in a row.
    pub polls_quickly: bool,
    /// The most packets that the fabric can hold with no receive posted, if there is a limit.
    pub most_unexpected: Option<usize>,
    /// A packet above this size is on its way once it is posted, though its send ends only when its receiver polls.
    pub instant_bytes: usize,
    /// The largest packet, which must be the same on every port.
    pub packet_bytes: usize,
    /// The largest payload that travels in packets, which must also be.
    pub eager_bytes: usize,
    /// A longer ordered message or chunk travels in packets too, up to this size, if its receiver has credit for it at once.
    /// That pays where a rendezvous takes longer than several packets.
    pub burst_bytes: usize,
    /// The size at which the time to start a message no longer matters, which must also be. Collectives cut long data
    /// into such chunks.
    pub chunk_bytes: usize,
    /// If packets carry long data sooner than a rendezvous does, the size of the chunks in which a blocking call sends it. It
    /// fits a packet, and must also be the same on every port.
    pub stream_bytes: Option<usize>,
    /// Whether a payload can be received or read into memory that was never registered. See [`Fabric::take_back`](crate::Fabric::take_back).
    pub receives_anywhere: bool,
    /// If it can, when a payload is sent from such memory too. `take_back` must then work for sends.
    pub lending: SliceLending,
    /// Whether even a packet must be sent from registered memory.
    pub registers_packets: bool,
    /// This too must be the same on every port.
    pub pull: Pull,
    /// Who carries out accesses to remote memory.
    pub remote: RemoteSupport,
    /// Whether no adapter ever makes an atomic access to a window, and no library under a lock of its own. One that is mapped
    /// is then made by the processor, through [`Fabric::access_mapped`](crate::Fabric::access_mapped). This must be the same
    /// on every port.
    pub has_cpu_atomics: bool,
    /// Whether, on every rank, a thread of the port's own may call the fabric while the program does not. Silence then
    /// means that a peer is lost. This must be the same on every port.
    pub has_heartbeats: bool,
    /// Whether only the thread that opened the endpoint may call it.
    pub is_tied_to_thread: bool,
    /// Why the endpoint cannot go on once a peer is lost, unless it can. One that can keeps the rules of
    /// [`Fabric::abandon`](crate::Fabric::abandon).
    pub why_loss_is_fatal: Option<&'static str>,
}

impl Capabilities {
    /// Port 0 of a rank, on a fabric that wakes a sleeper and holds any number of unexpected packets.
    pub fn new(
        Identity { rank, ranks, ranks_on_node, cores_on_node, backend }: Identity,
        strategy: Strategy,
    ) -> Self {
        Self {
            rank,
            ranks,
            port: 0,
            ranks_on_node,
            cores_on_node,
            ranks_share_process: false,
            backend,
            is_over_tcp: false,
            library: String::new(),
            provider: String::new(),
            strategy,
            nodes: None,
            near_ranks: Vec::new(),
            wakes: true,
            polls_quickly: false,
            most_unexpected: None,
            packet_bytes: PACKET_BYTES,
            instant_bytes: usize::MAX,
            eager_bytes: EAGER_BYTES,
            burst_bytes: 0,
            chunk_bytes: CHUNK_BYTES,
            stream_bytes: None,
            receives_anywhere: false,
            lending: SliceLending::NEVER,
            registers_packets: false,
            pull: Pull::Never,
            remote: RemoteSupport::default(),
            has_cpu_atomics: false,
            has_heartbeats: true,
            is_tied_to_thread: false,
            why_loss_is_fatal: Some("the back end does not say that it can outlive a peer"),
        }
    }
}
