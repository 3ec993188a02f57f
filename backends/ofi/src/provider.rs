//! Choosing a provider, and an adapter for each port.

use fabric_contract::{Config, Error, Strategy, forced};
use fabric_launch::Place;
use ofi_sys::*;

use crate::info::{ATOMICS, Info, READING, WRITING};
use crate::quirks::{RDMA, TCP};
use crate::rail::{Rail, keep_first_rail};
use crate::resources::Resources;

/// Why shm may be missing, or missing on some ranks of a node only.
pub(crate) const SHM_ADVICE: &str = "libfabric offers shm only while /dev/shm has room for about 16 MiB a core: \
     enlarge /dev/shm, or choose the provider tcp";

/// Whether this is the name of one of libfabric's own providers, and of no other library's.
pub fn knows_provider(name: &str) -> bool {
    name.contains(';') || RDMA.contains(&name) || ["net", "sockets", "udp"].contains(&name)
}

/// The best provider for an RDMA network that this node has. With no adapter, the library is not loaded to ask.
pub fn rdma_provider(config: &Config, place: Place) -> Option<&'static str> {
    let has_adapter = fabric_launch::has_slingshot() || !fabric_launch::adapters().is_empty();
    if !has_adapter || crate::load().is_err() {
        return None;
    }
    rdma_among(&Info::all(config, place.ranks, 0))
}

fn rdma_among(entries: &[Info]) -> Option<&'static str> {
    // psm3 also offers itself on plain Ethernet.
    let real = |name| name != "psm3" || !fabric_launch::adapters().is_empty();
    let usable = entries.iter().filter(|entry| entry.quirks().refusal.is_none());
    RDMA.into_iter().find(|&name| real(name) && usable.clone().any(|entry| entry.is(name)))
}

/// Which of the adapters a port takes, given which are near its rank. The ports of a node take those in turn.
fn adapter_for(is_near: &[bool], port_on_node: usize) -> usize {
    let any_is_near = is_near.contains(&true);
    let mut candidates = (0..is_near.len()).filter(|&adapter| is_near[adapter] || !any_is_near);
    let count = candidates.clone().count();
    candidates.nth(port_on_node % count).unwrap_or(0)
}

/// The entries of this rank's ports, in order.
pub(crate) struct Choice {
    pub(crate) ports: Vec<Info>,
    pub(crate) is_rdma: bool,
    /// The adapters that the ports of this node share.
    pub(crate) adapters: usize,
}

fn not_offered(wanted: &str, usable: &[Info], refused: &[Info]) -> Error {
    let mut present: Vec<_> = usable.iter().map(Info::provider).collect();
    present.sort();
    present.dedup();
    let present = present.join(", ");
    if let Some(entry) = refused.iter().find(|entry| entry.is(wanted))
        && let Some(reason) = entry.quirks().refusal
    {
        let provider = entry.provider();
        return Error::Config(format!(
            "{provider} is not supported, since {reason}. libfabric also has {present}"
        ));
    }
    let advice = if wanted == "shm" { format!(". {SHM_ADVICE}") } else { String::new() };
    Error::Config(format!(
        "libfabric has no provider `{wanted}` that can be used here; it has {present}{advice}"
    ))
}

/// Whether shm is the provider of a job that names none.
pub(crate) fn prefers_shm(config: &Config, place: Place) -> bool {
    place.is_one_node() && !config.outlives_ranks
}

pub(crate) fn choose(config: &Config, place: Place, caps: u64) -> Result<Choice, Error> {
    let entries = Info::all(config, place.ranks, caps).into_iter();
    let (mut all, refused): (Vec<_>, Vec<_>) =
        entries.partition(|entry| entry.quirks().refusal.is_none());
    let names = match config.provider.as_deref() {
        Some("tcp") => TCP.to_vec(),
        Some(name) => vec![name],
        None if prefers_shm(config, place) && all.iter().any(|entry| entry.is("shm")) => {
            vec!["shm"]
        }
        None => rdma_among(&all).map_or(TCP.to_vec(), |name| vec![name]),
    };
    // Of a provider's forms, the one with no layer above it is the fastest.
    let matching = names.iter().flat_map(|&name| all.iter().filter(move |entry| entry.is(name)));
    let Some(provider) = matching.map(Info::provider).min_by_key(|name| name.contains(';')) else {
        return Err(not_offered(config.provider.as_deref().unwrap_or("tcp"), &all, &refused));
    };
    all.retain(|entry| entry.provider() == provider);
    let rdma = RDMA.iter().any(|name| all[0].is(name));
    if !rdma && all.iter().any(|entry| (entry.domain() == "lo") == place.is_one_node()) {
        all.retain(|entry| (entry.domain() == "lo") == place.is_one_node());
    } else if !rdma && place.is_one_node() && !all[0].is("shm") {
        return Err(Error::Config(format!(
            "{provider} does not offer the loopback interface here"
        )));
    }
    if let Some(most_ports) = all[0].quirks().shared_memory_ports
        && (!place.is_one_node() || place.ranks * config.ports > most_ports)
    {
        return Err(Error::Config(format!(
            "this libfabric's shm reaches {most_ports} ports at most, all on one node"
        )));
    }

    // verbs also lists a node's Ethernet adapter for management.
    let adapters = fabric_launch::adapters();
    let is_fast = |entry: &Info| adapters.iter().any(|adapter| adapter.name == entry.domain());
    if all.iter().any(is_fast) {
        all.retain(is_fast);
    }
    // An adapter has an entry for each of its addresses. Keep its first, and IPv4 before IPv6, whose
    // link-local addresses reach no other node.
    // SAFETY: each is an entry.
    all.sort_by_key(|entry| unsafe { (*entry.0).addr_format } == FI_SOCKADDR_IN6);
    let mut seen = std::collections::HashSet::new();
    all.retain(|entry| seen.insert(entry.domain()));
    if all[0].quirks().may_have_split_rails {
        // Every node must take the same adapter for its first.
        all.sort_by_key(Info::domain);
        keep_first_rail(&mut all, Rail::of);
    }
    let is_near: Vec<_> = all.iter().map(Info::is_near).collect();
    let mut ports = Vec::new();
    for port in 0..config.ports {
        let port_on_node = (place.rank_on_node * config.ports + port) as usize;
        let info = all[if rdma { adapter_for(&is_near, port_on_node) } else { 0 }].duplicate();
        check_queues(&info, config, place)?;
        if forced("context") {
            // SAFETY: it is an entry, and asking a provider for a mode that it does not need is allowed.
            unsafe { (*info.0).mode |= FI_CONTEXT | FI_CONTEXT2 };
        }
        ports.push(info);
    }
    Ok(Choice { ports, is_rdma: rdma, adapters: if rdma { all.len() } else { 1 } })
}

/// Chooses again, for as much of remote memory as the same provider has beside `needed`. Returns those capabilities.
pub(crate) fn add_remote(choice: &mut Choice, config: &Config, place: Place, needed: u64) -> u64 {
    let quirks = choice.ports[0].quirks();
    if !quirks.reads_well && !quirks.is_tcp {
        return 0;
    }
    for remote in [ATOMICS, WRITING, READING] {
        if let Ok(richer) = choose(config, place, needed | remote)
            && richer.ports[0].provider() == choice.ports[0].provider()
        {
            *choice = richer;
            return remote;
        }
    }
    0
}

fn check_queues(info: &Info, config: &Config, place: Place) -> Result<(), Error> {
    // SAFETY: an entry has all its attributes.
    let sends = unsafe { (*(*info.0).tx_attr).size };
    let receives = info.receive_queue();
    if sends >= config.max_sends() && receives >= config.max_receives(place.ranks) {
        return Ok(());
    }
    Err(Error::Config(format!(
        "{} queues {sends} sends and {receives} receives, and these limits need {} and {}",
        info.provider(),
        config.max_sends(),
        config.max_receives(place.ranks)
    )))
}

/// What a strategy asks of a provider.
pub(crate) fn capabilities(strategy: Option<Strategy>) -> u64 {
    if strategy == Some(Strategy::MultiRecv) { FI_MULTI_RECV } else { 0 }
}

/// The strategies of the provider that `config` names, the default first.
pub fn strategies(config: &Config, ranks: u32) -> Result<Vec<Strategy>, Error> {
    crate::load()?;
    crate::quirks::set_defaults(config, ranks);
    strategies_at(config, Place::ALONE)
}

pub(crate) fn strategies_at(config: &Config, place: Place) -> Result<Vec<Strategy>, Error> {
    let info = choose(config, place, 0)?.ports.swap_remove(0);
    let mut strategies = vec![Strategy::Announce, Strategy::Wildcard];
    // No capability tells whether a provider can peek, so it is tried.
    if Resources::new(&info, config, place, false).is_ok_and(|mut resources| resources.can_peek()) {
        strategies.push(Strategy::Probe);
    }
    strategies.push(Strategy::PerPeer);
    let multi = choose(config, place, capabilities(Some(Strategy::MultiRecv)));
    if multi.is_ok_and(|multi| multi.ports[0].provider() == info.provider()) {
        strategies.push(Strategy::MultiRecv);
    }
    Ok(strategies)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ports_take_the_near_adapters_in_turn_or_else_all() {
        let taken = |is_near: [bool; 4]| [0, 1, 2, 3].map(|port| adapter_for(&is_near, port));
        assert_eq!(taken([false, false, true, true]), [2, 3, 2, 3]);
        assert_eq!(taken([false; 4]), [0, 1, 2, 3]);
    }
}
