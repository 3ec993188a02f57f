//! Making a rank's endpoints.

use fabric_launch::Meeting;
use fabric_transport::backend::Capabilities;
use fabric_transport::{Config, Error, Strategy};

use crate::resources::Resources;
use crate::watchdog::Watchdog;
use crate::{Endpoint, provider};

/// The library's name and version.
pub fn library() -> String {
    // SAFETY: this has no preconditions.
    let version = unsafe { ofi_sys::fi_version() };
    format!("libfabric {}.{}", version >> 16, version & 0xffff)
}

/// This rank's ports, once all ranks agree on `terms`, and whether they use RDMA.
pub fn open(
    meeting: &mut Meeting<'_>,
    config: &Config,
    terms: &str,
) -> Result<(Vec<Endpoint>, bool), Error> {
    let (job, place) = (meeting.job.clone(), meeting.job.place);
    let (mut info, rdma) = provider::choose(config, place, 0)?;
    let strategy = match config.receive {
        // Every provider has these, and asking after the others takes time.
        None => Strategy::Announce,
        Some(plain @ (Strategy::Announce | Strategy::Wildcard | Strategy::PerPeer)) => plain,
        Some(_) => {
            let name = format!("libfabric's {} provider", info.provider());
            let strategy = config.strategy(&name, &provider::strategies(config, place)?)?;
            (info, _) = provider::choose(config, place, provider::capabilities(Some(strategy)))?;
            strategy
        }
    };
    let (provider, domain) = (info.provider(), info.domain());
    if provider == "shm" {
        // SAFETY: this has no preconditions.
        let user = unsafe { libc::getuid() };
        fabric_launch::remove_shared_memory_at_exit(&format!("{}:{user}:*", std::process::id()));
    }
    let name = if domain == provider { domain } else { format!("{provider} on {domain}") };
    let own = Capabilities::new(place.numbers(), "ofi", [library(), name], strategy);
    let (mut endpoints, mut addresses) = (Vec::new(), Vec::new());
    for port in 0..config.ports {
        let resources = Resources::new(&info, config, place, strategy == Strategy::MultiRecv)?;
        addresses.push(resources.address()?);
        let capabilities = Capabilities {
            port,
            // A message that only a peek would find makes no completion.
            wakes: resources.descriptor.is_some() && strategy != Strategy::Probe,
            most_unexpected: info.most_unexpected(),
            ..own.clone()
        };
        let watchdog = match provider == "shm" {
            true => Watchdog::for_shm(job.clone(), config).map_err(Error::Fabric)?,
            false => Watchdog::default(),
        };
        let (job, ports) = (job.clone(), config.ports);
        endpoints.push(Endpoint::new(&info, resources, capabilities, job, ports, watchdog)?);
    }
    meeting.meet(&format!("{terms} libfabric={provider}"), &addresses)?;
    Ok((endpoints, rdma))
}
