//! Choosing UCX's transports. It chooses its own adapters, by their speed and their distance from the rank.

use std::ffi::CStr;

use fabric_launch::{Adapter, Place};

const SHARED_MEMORY: &str = "sm,self";

/// UCX has no transport for iWARP, and Omni-Path and EFA are libfabric's.
fn is_driven_well(adapter: &Adapter) -> bool {
    !adapter.is_iwarp && !["hfi1", "efa"].contains(&adapter.driver.as_str())
}

/// The RDMA adapters that UCX can use on this node.
pub(crate) fn adapters() -> impl Iterator<Item = Adapter> {
    fabric_launch::adapters().into_iter().filter(is_driven_well)
}

/// An RDMA adapter that UCX can use on this node.
pub fn rdma_provider() -> Option<String> {
    adapters().next().map(|adapter| adapter.name)
}

/// Whether `ucp_worker_fence` can wait until writes are in their target's memory.
pub(crate) fn has_strong_fence() -> bool {
    ucx_sys::load().is_ok_and(|library| library.version >= ucx_sys::Version(1, 14))
}

/// The settings for a provider. What the user's own `UCX_*` variables say is left alone, unless a
/// provider is named.
pub(crate) fn settings(provider: Option<&str>, place: Place) -> Vec<(&'static CStr, String)> {
    let is_set = |name| std::env::var_os(name).is_some();
    let by_default = (place.is_one_node() && !is_set("UCX_TLS")).then_some("shm");
    let mut settings = settings_on(provider.or(by_default), place, rdma_provider().is_some());
    settings.retain(|&(name, _)| name != c"NET_DEVICES" || !is_set("UCX_NET_DEVICES"));
    // UCX would turn to its rendezvous at about 24 KB, which over TCP doubles the time of a longer packet.
    if provider == Some("tcp") && !is_set("UCX_RNDV_THRESH") {
        settings.push((c"RNDV_THRESH", "256K".into()));
    }
    if has_strong_fence() {
        settings.push((c"FENCE_MODE", "strong".into()));
    }
    settings
}

pub(crate) fn is_shared_memory_alone(settings: &[(&CStr, String)]) -> bool {
    settings.iter().any(|(name, value)| *name == c"TLS" && value == SHARED_MEMORY)
}

fn settings_on(
    provider: Option<&str>,
    place: Place,
    has_rdma: bool,
) -> Vec<(&'static CStr, String)> {
    let mut settings = Vec::new();
    match provider {
        None => {}
        Some("shm") => settings.push((c"TLS", SHARED_MEMORY.into())),
        Some("tcp") => settings.push((c"TLS", "tcp,self".into())),
        // The ranks of a node still share memory, unless they are the whole job and so mean to try this transport.
        Some(name) if place.is_one_node() => settings.push((c"TLS", format!("{name},self"))),
        Some(name) => settings.push((c"TLS", format!("{name},sm,self"))),
    }
    // TCP within one node stays on loopback.
    if place.is_one_node() && provider != Some("shm") && (provider == Some("tcp") || !has_rdma) {
        settings.push((c"NET_DEVICES", "lo".into()));
    }
    settings
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn between_nodes_no_adapter_is_forced_and_a_node_keeps_its_shared_memory() {
        let place = Place { rank: 1, ranks: 16, rank_on_node: 1, ranks_on_node: 8 };
        assert_eq!(settings_on(None, place, true), []);
        assert_eq!(settings_on(Some("rc"), place, true), [(c"TLS", "rc,sm,self".into())]);
        assert_eq!(settings_on(Some("tcp"), Place::ALONE, true)[1], (c"NET_DEVICES", "lo".into()));
    }

    #[test]
    fn an_iwarp_adapter_is_not_taken_for_one_that_ucx_can_use() {
        let adapter = Adapter {
            name: "irdma0".into(),
            driver: "ice".into(),
            link: "Ethernet".into(),
            is_iwarp: true,
        };
        assert!(!is_driven_well(&adapter));
    }
}
