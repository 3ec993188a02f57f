//! Choosing UCX's transports and this rank's adapter.

use std::ffi::CStr;

use fabric_launch::{Adapter, Place};

/// The adapters that UCX drives well. Omni-Path and EFA are libfabric's.
fn adapters() -> Vec<Adapter> {
    let mut adapters = fabric_launch::adapters();
    adapters.retain(|adapter| !["hfi1", "efa"].contains(&adapter.driver.as_str()));
    adapters
}

/// An RDMA adapter that UCX can use on this node.
pub fn rdma_provider() -> Option<String> {
    adapters().into_iter().next().map(|adapter| adapter.name)
}

/// The settings for a provider. What the user's own `UCX_*` variables say is left alone, unless a
/// provider is named.
pub(crate) fn settings(provider: Option<&str>, place: Place) -> Vec<(&'static CStr, String)> {
    let unset = |name| std::env::var_os(name).is_none();
    let by_default = (place.is_one_node() && unset("UCX_TLS")).then_some("shm");
    let provider = provider.or(by_default);
    let transports =
        provider.map(|name| if name == "shm" { "sm,self".into() } else { format!("{name},self") });
    let devices = match provider {
        _ if !unset("UCX_NET_DEVICES") => None,
        Some("shm") => None,
        Some("tcp") => place.is_one_node().then(|| "lo".to_owned()),
        _ => {
            own_adapter(&adapters(), place).or_else(|| place.is_one_node().then(|| "lo".to_owned()))
        }
    };
    let settings = [(c"TLS", transports), (c"NET_DEVICES", devices)];
    settings.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
}

/// The adapters of this rank: its share of the node's.
fn own_adapter(adapters: &[Adapter], place: Place) -> Option<String> {
    let shares = adapters.len().min(place.ranks_on_node as usize);
    let own =
        adapters.iter().skip((place.rank_on_node as usize).checked_rem(shares)?).step_by(shares);
    Some(
        own.map(|adapter| format!("{}:{}", adapter.name, adapter.port))
            .collect::<Vec<_>>()
            .join(","),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ranks_of_a_node_spread_over_its_adapters() {
        let adapter = |i| Adapter {
            name: format!("mlx5_{i}"),
            port: "1".into(),
            driver: "".into(),
            link: "".into(),
        };
        let adapters: Vec<_> = (0..4).map(adapter).collect();
        let own = |rank_on_node, ranks_on_node| {
            own_adapter(&adapters, Place { rank_on_node, ranks_on_node, ..Place::ALONE }).unwrap()
        };
        assert_eq!([own(0, 8), own(5, 8)], ["mlx5_0:1", "mlx5_1:1"]);
        assert_eq!(own(1, 2), "mlx5_1:1,mlx5_3:1");
        assert_eq!(own_adapter(&[], Place::ALONE), None);
    }
}
