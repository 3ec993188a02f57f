//! Making a rank's endpoints.

use fabric_launch::{Bootstrap, NodeWatch, Resolver, Watchdog, WatchedLibrary};
use fabric_transport::backend::{Capabilities, Pull, RemoteSupport};
use fabric_transport::{Config, Error, Strategy};

use crate::provider::SHM_ADVICE;
use crate::resources::Resources;
use crate::siblings::Membership;
use crate::{Endpoint, provider, remote};

const WATCHED: WatchedLibrary = WatchedLibrary { name: "libfabric", waits_for_peers: false };

/// The library's name and version.
pub fn library() -> String {
    // SAFETY: this has no preconditions.
    let version = unsafe { ofi_sys::fi_version() };
    format!("libfabric {}.{}", version >> 16, version & 0xffff)
}

/// This rank's ports, once all ranks agree on `terms`, and whether they use RDMA.
pub fn open(
    bootstrap: &mut Bootstrap<'_>,
    config: &Config,
    terms: &str,
) -> Result<(Vec<Endpoint>, bool), Error> {
    let job = bootstrap.job.clone();
    let place = job.place;
    let mut choice = provider::choose(config, place, 0)?;
    let provider = choice.ports[0].provider();
    let strategy = match config.receive {
        // Every provider has these, and asking after the others takes time.
        None => Strategy::Announce,
        Some(plain @ (Strategy::Announce | Strategy::Wildcard | Strategy::PerPeer)) => plain,
        Some(_) => {
            let name = format!("libfabric's {provider} provider");
            let strategy = config.strategy(&name, &provider::strategies_at(config, place)?)?;
            choice = provider::choose(config, place, provider::capabilities(Some(strategy)))?;
            strategy
        }
    };
    let quirks = choice.ports[0].quirks();
    let needed = provider::capabilities(Some(strategy));
    let asked = provider::add_remote(&mut choice, config, place, needed);
    let is_shm = quirks.shared_memory_ports.is_some();
    if is_shm {
        // SAFETY: this has no preconditions.
        let user = unsafe { libc::getuid() };
        fabric_launch::remove_shared_memory_at_exit(&format!("{}:{user}:*", std::process::id()));
    }

    let node = NodeWatch::of_job(job.clone());
    let mut endpoints = Vec::new();
    let mut addresses = Vec::new();
    let mut reads = false;
    let mut remote = RemoteSupport::default();
    for (port, info) in (0..).zip(&choice.ports) {
        let mut resources = Resources::new(info, config, place, strategy == Strategy::MultiRecv)?;
        resources.membership = is_shm.then(Membership::enter);
        addresses.push(resources.address()?);
        reads = resources.is_readable;
        remote = remote::support(&resources, quirks, asked);
        let capabilities = Capabilities {
            port,
            // A message that only a peek would find makes no completion.
            wakes: resources.descriptor.is_some() && strategy != Strategy::Probe,
            most_unexpected: quirks.most_unexpected,
            packet_bytes: quirks.packet_bytes(),
            eager_bytes: quirks.eager_bytes(),
            registers_packets: resources.needs_local_regions,
            pull: if reads { Pull::Read } else { Pull::Never },
            remote,
            ..Capabilities::new(place.numbers(), "ofi", [library(), info.name()], strategy)
        };
        let watchdog =
            Watchdog::start(WATCHED, place, config, node.clone()).map_err(Error::Fabric)?;
        endpoints.push(Endpoint::new(
            quirks,
            resources,
            capabilities,
            Resolver::new(job.clone(), config.ports),
            config.ports,
            watchdog,
            node.clone(),
        )?);
    }

    let expected_shm = config.provider.is_none() && place.is_one_node();
    let mut terms = format!(
        "{terms} libfabric={provider} reads={reads} puts={:?} atomics={:?}",
        remote.put, remote.atomics
    );
    if let Some(variable) = quirks.uuid_variable {
        terms += &format!(" {variable}={}", std::env::var(variable).unwrap_or_default());
    }
    match bootstrap.exchange(&terms, &addresses) {
        Err(error) if expected_shm && error.to_string().contains("libfabric=shm") => {
            return Err(Error::Config(format!("{error}. {SHM_ADVICE}")));
        }
        met => met?,
    }
    if is_shm {
        let first_address = job.address(0, config.ports).map_err(Error::Fabric)?;
        endpoints.iter().for_each(|endpoint| endpoint.name_job(&first_address));
    }
    if expected_shm && !is_shm && place.rank == 0 {
        tracing::warn!("the ranks of this node talk over {provider}. {SHM_ADVICE}");
    }
    Ok((endpoints, choice.is_rdma))
}
