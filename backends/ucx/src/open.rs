//! Making a rank's endpoints.

use std::ffi::CStr;

use fabric_contract::{
    CHUNK_BYTES, Capabilities, Config, Error, LARGE_CHUNK_BYTES, LARGEST_PACKET_BYTES, Library,
    Pull, RemoteSupport, SliceLending, Strategy, parent,
};
use fabric_launch::{Bootstrap, NodeWatch, Resolver, Watchdog, WatchedLibrary};

use crate::agreement::Agreement;
use crate::lanes::Facts;
use crate::resources::{self, Resources};
use crate::{Endpoint, provider};

/// The strategies of this back end, the default first.
pub const STRATEGIES: &[Strategy] = &[
    Strategy::Announce,
    Strategy::Wildcard,
    Strategy::Probe,
    Strategy::PerPeer,
    Strategy::ActiveMessage,
];

/// What one segment of UCX's shared memory or InfiniBand transports holds, after the tag.
const PACKET_BYTES: usize = 8248;
/// Over TCP alone, a rendezvous pays above this.
const SOCKET_BURST_BYTES: usize = 160 << 10;
/// UCX picks the size at which it turns to rendezvous. On those transports it is below this.
const BUFFERED_BYTES: usize = 64 << 10;

/// Loads UCX, unless that has been tried.
pub fn load() -> Result<Library, Error> {
    let loaded = fabric_launch::loading_library(ucx_sys::load)
        .map_err(|cause| Error::Config(cause.into()))?;
    // SAFETY: this gives a static string.
    let version = unsafe { CStr::from_ptr(ucx_sys::ucp_get_version_string()) };
    Ok(Library { name: format!("UCX {}", version.to_string_lossy()), file: loaded.file.clone() })
}

/// This rank's ports, once all ranks agree on `terms`, and whether they use RDMA.
pub fn open(
    bootstrap: &mut Bootstrap<'_>,
    config: &Config,
    terms: &str,
) -> Result<(Vec<Endpoint>, bool), Error> {
    let library = load()?;
    let job = &bootstrap.job.clone();
    let place = job.place;
    // UCX's shared memory reports no dead peer.
    let is_left_open = config.provider.is_none() && std::env::var_os("UCX_TLS").is_none();
    let needs_tcp = config.outlives_ranks && place.is_one_node() && is_left_open;
    let provider = config.provider.as_deref().or(needs_tcp.then_some("tcp"));
    if config.outlives_ranks && provider == Some("shm") {
        return Err(Config::cannot_outlive(
            "UCX's shared memory reports no dead peer: use the provider tcp, or the back end shm",
        ));
    }
    let strategy = config.strategy("UCX", STRATEGIES)?;
    if provider == Some("shm") && !place.is_one_node() {
        return Err(Error::Config("shared memory does not reach from one node to another".into()));
    }
    fabric_launch::make_room_for_ucx(place.ranks_on_node * config.ports);
    let settings = provider::settings(provider, place);
    let refused = |cause| match provider {
        Some(name) => Error::Config(format!(
            "UCX has no provider `{name}` that can be used here ({cause}); try shm, tcp, or a \
             transport that `ucx_info -d` lists"
        )),
        None => Error::Fabric(cause),
    };
    let mut ports = Vec::new();
    for _ in 0..config.ports {
        // Reports of a dead peer would move shared memory to TCP, so they are asked of TCP alone, unless the job needs them.
        let resources = Resources::new(
            &settings,
            place.ranks * config.ports,
            resources::features(strategy),
            provider == Some("tcp") || config.outlives_ranks,
        );
        let mut resources = resources.map_err(refused)?;
        resources.outlives_peers = config.outlives_ranks;
        ports.push(resources);
    }
    let addresses = ports.iter().map(Resources::address).collect::<Result<Vec<_>, _>>();
    bootstrap.exchange(terms, &addresses.map_err(Error::Fabric)?)?;

    // The lanes are those to a neighbour in the tree, so asking makes no contact that is not due anyway.
    // Rank 0 takes its farthest, which is the likeliest to be on another node. A lone rank takes its last port.
    let neighbour = parent(place.rank).unwrap_or(place.ranks.next_power_of_two() / 2);
    let peer = if place.ranks == 1 { config.ports - 1 } else { neighbour * config.ports };
    let address = job.address(peer, config.ports).map_err(Error::Fabric)?;
    // SAFETY: the job's records hold the addresses of its workers.
    let lanes = unsafe { ports[0].lanes(peer, &address) }.map_err(refused)?;
    let rdma = lanes.contains(':');
    let node = NodeWatch::of_job(job.clone());
    let agreement = Agreement { resources: &mut ports[0], job, node: &node, ports: config.ports };
    let facts = agreement.pool(Facts::own(&lanes)).map_err(Error::Fabric)?;
    let own = Capabilities {
        packet_bytes: if facts.is_all_tcp() { LARGEST_PACKET_BYTES } else { PACKET_BYTES },
        eager_bytes: if facts.is_all_tcp() {
            fabric_contract::LARGEST_EAGER_BYTES
        } else {
            fabric_contract::EAGER_BYTES
        },
        burst_bytes: if facts.is_all_tcp() { SOCKET_BURST_BYTES } else { 0 },
        polls_quickly: !facts.has_sockets(),
        chunk_bytes: if facts.has_sockets() { LARGE_CHUNK_BYTES } else { CHUNK_BYTES },
        receives_anywhere: !facts.has_adapters(),
        // In shared memory a send to a dead peer never ends, so its slice could not be had back.
        lending: if facts.is_all_tcp() { SliceLending::BETWEEN_NODES } else { SliceLending::NEVER },
        pull: Pull::Rendezvous {
            buffered_bytes: if facts.buffers_any_size() { usize::MAX } else { BUFFERED_BYTES },
        },
        // A fence blocks until every peer has answered.
        remote: if config.outlives_ranks && facts.needs_fence() {
            RemoteSupport::default()
        } else {
            facts.remote_support()
        },
        why_loss_is_fatal: None,
        has_cpu_atomics: provider::is_shared_memory_alone(&settings),
        library: library.name,
        is_over_tcp: lanes.starts_with("tcp"),
        provider: lanes,
        ..Capabilities::new(place.identity("ucx"), strategy)
    };
    let watched = WatchedLibrary { name: "UCX", waits_for_peers: !own.has_heartbeats };
    let watchdog = || Watchdog::start(watched, place, config, node.clone());
    let endpoint = |(port, resources)| {
        Endpoint::new(
            resources,
            Capabilities { port, ..own.clone() },
            Resolver::new(job.clone(), config.ports),
            node.clone(),
            config.ports,
            facts.needs_fence().then(watchdog).transpose()?,
        )
    };
    Ok(((0..).zip(ports).map(endpoint).collect::<Result<_, _>>()?, rdma))
}
