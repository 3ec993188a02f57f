//! Making a rank's endpoints.

use std::ffi::CStr;

use fabric_launch::{Bootstrap, NodeWatch, Place, Resolver};
use fabric_transport::backend::{Capabilities, Pull, RemoteSupport, Support, parent};
use fabric_transport::{Config, Error, Strategy};

use crate::resources::Resources;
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
/// UCX picks the size at which it turns to rendezvous. On those transports it is below this.
const BUFFERED_BYTES: usize = 64 << 10;

/// The library's name and version.
pub fn library() -> String {
    // SAFETY: this gives a static string.
    let version = unsafe { CStr::from_ptr(ucx_sys::ucp_get_version_string()) };
    format!("UCX {}", version.to_string_lossy())
}

/// UCX picks the way of each access, and falls back on messages of its own. So this only has to be a good guess, but the
/// same one on every port.
fn remote_support(settings: &[(&CStr, String)], place: Place) -> RemoteSupport {
    let transports =
        settings.iter().find(|setting| setting.0 == c"TLS").map(|setting| &setting.1[..]);
    match transports {
        // Only memory that UCX has allocated can be mapped, and a published buffer is not.
        Some("sm,self") if place.is_one_node() => {
            RemoteSupport { published: Support::Emulated, ..RemoteSupport::all(Support::Direct) }
        }
        _ if transports.is_some_and(|names| names.starts_with("tcp"))
            || provider::rdma_provider().is_none() =>
        {
            // UCX 1.22 has no atomic access over TCP.
            RemoteSupport {
                atomics: Support::Emulated,
                published: Support::Emulated,
                ..RemoteSupport::all(Support::Assisted)
            }
        }
        _ => RemoteSupport { atomics: Support::Assisted, ..RemoteSupport::all(Support::Direct) },
    }
}

/// This rank's ports, once all ranks agree on `terms`, and whether they use RDMA.
pub fn open(
    bootstrap: &mut Bootstrap<'_>,
    config: &Config,
    terms: &str,
) -> Result<(Vec<Endpoint>, bool), Error> {
    let job = &bootstrap.job.clone();
    let place = job.place;
    let provider = config.provider.as_deref();
    let strategy = config.strategy("UCX", STRATEGIES)?;
    if provider == Some("shm") && !place.is_one_node() {
        return Err(Error::Config("shared memory does not reach from one node to another".into()));
    }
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
        // Reports of a dead peer would move shared memory to TCP, so they are asked of TCP alone.
        let resources = Resources::new(
            &settings,
            place.ranks * config.ports,
            strategy,
            provider == Some("tcp"),
        );
        ports.push(resources.map_err(refused)?);
    }
    let addresses = ports.iter().map(Resources::address).collect::<Result<Vec<_>, _>>();
    bootstrap.exchange(terms, &addresses.map_err(Error::Fabric)?)?;

    // The lanes are those to a neighbour in the tree, so asking makes no contact that is not due anyway.
    // Rank 0 takes its farthest, which is the likeliest to be on another node.
    let rank = place.rank;
    let ranks = place.ranks;
    let neighbour = parent(rank).unwrap_or(ranks.next_power_of_two() / 2);
    let address = job.address(neighbour * config.ports, config.ports).map_err(Error::Fabric)?;
    let lanes = ports[0].lanes(neighbour * config.ports, &address).map_err(refused)?;
    let rdma = lanes.contains(':');
    // On TCP, or at the user's word, UCX may send a payload of any size before its receive is posted.
    let is_unbounded = provider == Some("tcp") || std::env::var_os("UCX_RNDV_THRESH").is_some();
    let own = Capabilities {
        packet_bytes: PACKET_BYTES,
        pull: Pull::Rendezvous {
            buffered_bytes: if is_unbounded { usize::MAX } else { BUFFERED_BYTES },
        },
        remote: remote_support(&settings, place),
        ..Capabilities::new(place.numbers(), "ucx", [library(), lanes], strategy)
    };
    let node = NodeWatch::of_job(job.clone());
    let endpoint = |(port, resources)| {
        Endpoint::new(
            resources,
            Capabilities { port, ..own.clone() },
            Resolver::new(job.clone(), config.ports),
            node.clone(),
            config.ports,
        )
    };
    Ok(((0..).zip(ports).map(endpoint).collect::<Result<_, _>>()?, rdma))
}
