//! Making the endpoints of a job.

use std::sync::Arc;

use fabric_contract::{Capabilities, Config, Error, Identity, Pull, SliceLending, Strategy};

use crate::network::{Network, Weather};
use crate::{Endpoint, Simulation, World};

/// The strategies of this back end, the default first.
pub const STRATEGIES: &[Strategy] = &[Strategy::Announce, Strategy::Wildcard];

/// Every port of `ranks` ranks, by rank and then port, and the world that runs them.
pub fn open(
    ranks: u32,
    config: &Config,
    simulation: &Simulation,
) -> Result<(Vec<Endpoint>, Arc<World>), Error> {
    let strategy = config.strategy("the simulated back end", STRATEGIES)?;
    let width = simulation.ranks_on_node;
    if width == 0 {
        return Err(Error::Config(
            "`Simulation::ranks_on_node` is 0, but must be 1 at least".into(),
        ));
    }
    let nodes = (width > 1).then(|| (0..ranks).map(|rank| rank / width).collect::<Arc<_>>());
    let network = Network::new(simulation, ranks, config.ports);
    let Weather { wakes, most_unexpected, eager_bytes, pull, remote, registers_packets, .. } =
        network.weather;
    let world = Arc::new(World::new(network));
    let endpoint = |me| {
        let rank = me / config.ports;
        let ranks_on_node = width.min(ranks - rank / width * width);
        let identity =
            Identity { rank, ranks, ranks_on_node, cores_on_node: u32::MAX, backend: "sim" };
        let rank =
            Capabilities { ranks_share_process: true, ..Capabilities::new(identity, strategy) };
        let capabilities = Capabilities {
            library: "a simulation".into(),
            provider: format!("seed {}", simulation.seed),
            port: me % config.ports,
            nodes: nodes.clone(),
            wakes,
            most_unexpected,
            eager_bytes,
            stream_bytes: (!simulation.calm && simulation.seed % 7 < 2).then_some(3000),
            burst_bytes: if pull == Pull::Never { 160 << 10 } else { 0 },
            pull,
            remote,
            registers_packets,
            receives_anywhere: !registers_packets,
            lending: match simulation.seed % 3 {
                _ if simulation.calm => SliceLending::BETWEEN_NODES,
                0 => SliceLending::NEVER,
                1 => SliceLending { one_way_bytes: usize::MAX, ..SliceLending::from_size(40_000) },
                _ => SliceLending::from_size(40_000),
            },
            why_loss_is_fatal: None,
            ..rank
        };
        Endpoint::new(me, capabilities, world.clone())
    };
    Ok(((0..ranks * config.ports).map(endpoint).collect(), world))
}
