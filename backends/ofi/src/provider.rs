//! Choosing a provider and an adapter, and what is known of each provider's ways.

use std::ptr::{null, null_mut};

use fabric_launch::Place;
use fabric_transport::backend::{TagBits, forced};
use fabric_transport::{Config, Error, Strategy};
use ofi_sys::*;

use crate::resources::Resources;
use crate::status::text;

/// The version of the interface that this code is written for.
const API_VERSION: u32 = 1 << 16 | 15;

/// Providers for RDMA networks, the most specific first. `verbs` also drives Omni-Path and EFA nodes'
/// other adapters, badly.
const RDMA: [&str; 6] = ["cxi", "efa", "opx", "psm2", "verbs", "psm3"];
/// In 1.17 and 1.18 the fast TCP provider is `net`. Later it is `tcp` again.
const TCP: [&str; 2] = ["net", "tcp"];

/// One entry of `fi_getinfo`, or hints for it.
pub(crate) struct Info(pub(crate) *mut fi_info);

impl Drop for Info {
    fn drop(&mut self) {
        // SAFETY: the pointer is from `fi_dupinfo` or `fi_getinfo`, or null.
        unsafe { fi_freeinfo(self.0) };
    }
}

impl Info {
    /// Such as `shm`, or `verbs;ofi_rxm`.
    pub(crate) fn provider(&self) -> String {
        // SAFETY: an entry has all its attributes.
        unsafe { text((*(*self.0).fabric_attr).prov_name) }
    }

    /// The adapter or interface.
    pub(crate) fn domain(&self) -> String {
        // SAFETY: an entry has all its attributes.
        unsafe { text((*(*self.0).domain_attr).name) }
    }

    fn is(&self, name: &str) -> bool {
        let provider = self.provider();
        provider.eq_ignore_ascii_case(name) || provider.split(';').next() == Some(name)
    }

    /// Whether `FI_OPT_MIN_MULTI_RECV` must wait until after `fi_enable`. Before libfabric 2, setting it
    /// earlier crashes shm. From then on, setting it later hangs shm and rxm.
    pub(crate) fn sets_multi_recv_late(&self) -> bool {
        self.is_old_shm()
    }

    /// Before libfabric 2, shm has a fixed pool for unexpected messages, and crashes past its end.
    pub(crate) fn most_unexpected(&self) -> Option<usize> {
        // SAFETY: an entry has all its attributes.
        self.is_old_shm().then(|| unsafe { (*(*self.0).rx_attr).size })
    }

    /// Whether a receive's mask holds for messages that arrived before it. 1.17's shm applies the mask of
    /// some earlier receive instead, so a wildcard can miss its message, and an exact receive take another's.
    pub(crate) fn masks_unexpected(&self) -> bool {
        !self.is_old_shm()
    }

    fn is_old_shm(&self) -> bool {
        // SAFETY: this has no preconditions.
        self.is("shm") && unsafe { fi_version() } >> 16 < 2
    }
}

/// Every entry that can carry this protocol, with `caps` besides.
fn entries(caps: u64, largest_bytes: usize) -> Vec<Info> {
    // SAFETY: `fi_allocinfo` makes every attribute, and the list is walked only to its null end.
    unsafe {
        let (hints, mut list) = (Info(fi_allocinfo()), Info(null_mut()));
        let Some(wanted) = hints.0.as_mut() else { return Vec::new() };
        wanted.caps = u64::from(FI_MSG | FI_TAGGED) | caps;
        // Only the mode and registration bits that the code honours.
        wanted.mode = FI_CONTEXT | FI_CONTEXT2;
        (*wanted.domain_attr).mr_mode =
            (FI_MR_LOCAL | FI_MR_ENDPOINT | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_VIRT_ADDR)
                as i32;
        (*wanted.domain_attr).threading = FI_THREAD_DOMAIN;
        (*wanted.domain_attr).resource_mgmt = FI_RM_ENABLED;
        (*wanted.ep_attr).type_ = FI_EP_RDM;
        fi_getinfo(API_VERSION, null(), null(), 0, hints.0, &mut list.0);
        let all = std::iter::successors(list.0.as_ref(), |entry| entry.next.as_ref());
        let usable = all.filter(|entry| {
            let fi_ep_attr { max_msg_size, mem_tag_format, .. } = *entry.ep_attr;
            // Leading zeros are tag bits that the provider keeps for itself.
            max_msg_size >= largest_bytes
                && (mem_tag_format == 0 || mem_tag_format >> TagBits::BITS > 0)
        });
        usable.map(|entry| Info(fi_dupinfo(entry))).filter(|copy| !copy.0.is_null()).collect()
    }
}

/// The best provider for an RDMA network that this node has.
pub fn rdma_provider() -> Option<&'static str> {
    rdma_among(&entries(0, 0))
}

fn rdma_among(entries: &[Info]) -> Option<&'static str> {
    // psm3 also offers itself on plain Ethernet.
    let real = |name| name != "psm3" || !fabric_launch::adapters().is_empty();
    RDMA.into_iter().find(|&name| real(name) && entries.iter().any(|entry| entry.is(name)))
}

/// The entry for this rank, and whether it is RDMA.
pub(crate) fn choose(config: &Config, place: Place, caps: u64) -> Result<(Info, bool), Error> {
    let mut all = entries(caps, config.delivery_bytes.max(config.request_bytes));
    let names = match config.provider.as_deref() {
        Some("tcp") => TCP.to_vec(),
        Some(name) => vec![name],
        None if place.is_one_node() && all.iter().any(|entry| entry.is("shm")) => vec!["shm"],
        None => rdma_among(&all).map_or(TCP.to_vec(), |name| vec![name]),
    };
    // Of a provider's forms, the one with no layer above it is the fastest.
    let matching = names.iter().flat_map(|&name| all.iter().filter(move |entry| entry.is(name)));
    let Some(provider) = matching.map(Info::provider).min_by_key(|name| name.contains(';')) else {
        let mut present: Vec<_> = all.iter().map(Info::provider).collect();
        present.sort();
        present.dedup();
        let wanted = config.provider.as_deref().unwrap_or("tcp");
        return Err(Error::Config(format!(
            "libfabric has no provider `{wanted}` that can be used here; it has {}",
            present.join(", ")
        )));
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
    // The old shm's 1,024 unexpected messages leave each of 64 ports the least window that works.
    let most_ports = if all[0].is_old_shm() { 64 } else { 256 };
    if provider == "shm" && (!place.is_one_node() || place.ranks * config.ports > most_ports) {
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
    let adapter = if rdma { place.rank_on_node as usize % all.len() } else { 0 };
    let info = all.swap_remove(adapter);
    // SAFETY: it is an entry, and asking a provider for a mode that it does not need is allowed.
    unsafe {
        let (sends, receives) = ((*(*info.0).tx_attr).size, (*(*info.0).rx_attr).size);
        if sends < config.max_sends() || receives < config.max_receives(place.ranks) {
            return Err(Error::Config(format!(
                "{provider} queues {sends} sends and {receives} receives, and these limits need {} and {}",
                config.max_sends(),
                config.max_receives(place.ranks)
            )));
        }
        if forced("context") {
            (*info.0).mode |= FI_CONTEXT | FI_CONTEXT2;
        }
    }
    Ok((info, rdma))
}

/// What a strategy asks of a provider.
pub(crate) fn capabilities(strategy: Option<Strategy>) -> u64 {
    if strategy == Some(Strategy::MultiRecv) { FI_MULTI_RECV.into() } else { 0 }
}

/// The strategies of the provider that `config` names, the default first.
pub fn strategies(config: &Config, place: Place) -> Result<Vec<Strategy>, Error> {
    let (info, _) = choose(config, place, 0)?;
    let mut strategies = vec![Strategy::Announce, Strategy::Wildcard];
    // No capability tells whether a provider can peek, so it is tried.
    if Resources::new(&info, config, place, false).is_ok_and(|mut resources| resources.can_peek()) {
        strategies.push(Strategy::Probe);
    }
    strategies.push(Strategy::PerPeer);
    let multi = choose(config, place, capabilities(Some(Strategy::MultiRecv)));
    if multi.is_ok_and(|(multi, _)| multi.provider() == info.provider()) {
        strategies.push(Strategy::MultiRecv);
    }
    Ok(strategies)
}
