//! Making the endpoints of a job.

use std::sync::Arc;

use crossbeam::sync::Parker;
use fabric_contract::{
    Capabilities, Config, EAGER_PACKET_BYTES, Error, Identity, Pull, RemoteSupport, Strategy,
    Support,
};

use crate::endpoint::{Endpoint, Mailbox};

/// The strategies of this back end, the default first.
pub const STRATEGIES: &[Strategy] = &[Strategy::Announce, Strategy::Wildcard];

/// Every port of `ranks` ranks, by rank and then port.
pub fn open(ranks: u32, config: &Config) -> Result<Vec<Endpoint>, Error> {
    let strategy = config.strategy("the local back end", STRATEGIES)?;
    if let Some(provider) = config.provider.as_deref().filter(|&provider| provider != "shm") {
        return Err(Error::Config(format!(
            "the local back end has no provider `{provider}`, only shm"
        )));
    }
    let parkers: Vec<_> = (0..ranks * config.ports).map(|_| Parker::new()).collect();
    let mailboxes: Arc<[_]> = parkers.iter().map(Mailbox::new).collect();
    let endpoint = |(me, parker)| {
        let identity =
            Identity { rank: me / config.ports, ranks, ranks_on_node: ranks, backend: "local" };
        let rank = Capabilities::new(identity, strategy);
        let capabilities = Capabilities {
            library: "threads".into(),
            provider: "shm".into(),
            port: me % config.ports,
            packet_bytes: EAGER_PACKET_BYTES,
            pull: Pull::Rendezvous { buffered_bytes: 0 },
            remote: RemoteSupport::all(Support::Direct),
            has_cpu_atomics: true,
            receives_anywhere: true,
            ..rank
        };
        Endpoint::new(me, capabilities, mailboxes.clone(), parker)
    };
    Ok((0..).zip(parkers).map(endpoint).collect())
}
