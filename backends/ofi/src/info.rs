//! The entries of `fi_getinfo`: one for each provider, adapter and address.

use std::ffi::CStr;
use std::net::{IpAddr, SocketAddr};
use std::ptr::{null, null_mut};

use fabric_contract::{Config, PAIR_PACKETS};
use ofi_sys::*;

use crate::endpoint::pieces::{LEAST_PIECE_BYTES, TAG_BITS};
use crate::quirks::{self, Quirks};
use crate::status::text;

/// The capabilities that pulling a payload needs.
pub(crate) const READING: u64 = FI_RMA | FI_READ | FI_REMOTE_READ;
/// Those that a window needs.
pub(crate) const WRITING: u64 = READING | FI_WRITE | FI_REMOTE_WRITE;
/// Those that a window with native atomic accesses needs.
pub(crate) const ATOMICS: u64 = WRITING | FI_ATOMIC;

/// The newest interface that this code is written for. From this one on, efa uses the RDMA of every device that has it.
const NEWEST_API: u32 = 1 << 16 | 18;

/// One entry of `fi_getinfo`, or hints for it.
pub(crate) struct Info(pub(crate) *mut fi_info);

impl Drop for Info {
    fn drop(&mut self) {
        // SAFETY: the pointer is from `fi_dupinfo` or `fi_getinfo`, or null.
        unsafe { fi_freeinfo(self.0) };
    }
}

impl Info {
    /// Every entry that can carry the protocol in a job of `ranks`, and has `caps` besides.
    pub(crate) fn all(config: &Config, ranks: u32, caps: u64) -> Vec<Self> {
        quirks::set_defaults(config, ranks);
        // SAFETY: the hints, and each entry, have every attribute.
        unsafe {
            let hints = Self(fi_allocinfo());
            let Some(wanted) = hints.0.as_mut() else { return Vec::new() };
            wanted.caps = FI_MSG | FI_TAGGED | caps;
            // Only the mode and registration bits that the code honours.
            wanted.mode = FI_CONTEXT | FI_CONTEXT2;
            (*wanted.domain_attr).mr_mode =
                FI_MR_LOCAL | FI_MR_ENDPOINT | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_VIRT_ADDR;
            // Without this, opx writes no completion for a read.
            (*wanted.tx_attr).op_flags = FI_COMPLETION;
            (*wanted.domain_attr).threading = FI_THREAD_DOMAIN;
            (*wanted.domain_attr).resource_mgmt = FI_RM_ENABLED;
            (*wanted.ep_attr).type_ = FI_EP_RDM;
            let mut entries =
                fabric_launch::keeping_signal_handlers(|| Self::matching(&hints, None));
            entries.retain(|entry| {
                let fi_ep_attr { max_msg_size, mem_tag_format, .. } = *(*entry.0).ep_attr;
                // Leading zeros are tag bits that the provider keeps for itself.
                max_msg_size >= LEAST_PIECE_BYTES
                    && (mem_tag_format == 0 || mem_tag_format >> (TAG_BITS - 1) > 0)
            });
            entries
        }
    }

    /// Every entry for connected endpoints, on which rxm builds.
    pub(crate) fn connected() -> Vec<Self> {
        let mut entries =
            fabric_launch::keeping_signal_handlers(|| Self::matching(&Self(null_mut()), None));
        // SAFETY: an entry has all its attributes.
        entries.retain(|entry| unsafe { (*(*entry.0).ep_attr).type_ } == FI_EP_MSG);
        entries
    }

    /// A provider's entries for a connected endpoint with messages alone. They lead to `peer`, if there is one. No other provider is
    /// asked, so none sets a signal handler.
    pub(crate) fn for_pairs(provider: &CStr, peer: Option<SocketAddr>) -> Vec<Self> {
        // SAFETY: the hints have every attribute.
        unsafe {
            let hints = Self(fi_allocinfo());
            let Some(wanted) = hints.0.as_mut() else { return Vec::new() };
            (*wanted.fabric_attr).prov_name = libc::strdup(provider.as_ptr());
            wanted.caps = FI_MSG;
            wanted.mode = FI_CONTEXT | FI_CONTEXT2;
            (*wanted.domain_attr).mr_mode =
                FI_MR_LOCAL | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_VIRT_ADDR;
            (*wanted.tx_attr).size = 2 * PAIR_PACKETS;
            (*wanted.rx_attr).size = 2 * PAIR_PACKETS;
            (*wanted.ep_attr).type_ = FI_EP_MSG;
            Self::matching(&hints, peer)
        }
    }

    fn matching(hints: &Self, peer: Option<SocketAddr>) -> Vec<Self> {
        let texts = peer.map(|peer| [format!("{}\0", peer.ip()), format!("{}\0", peer.port())]);
        let [node, service] = texts
            .as_ref()
            .map_or([null(); 2], |texts| texts.each_ref().map(|text| text.as_ptr().cast()));
        let mut list = Self(null_mut());
        // SAFETY: the hints are whole or null, and the list is walked only to its null end.
        unsafe {
            // A library refuses an interface that is newer than itself.
            let version = NEWEST_API.min(fi_version());
            fi_getinfo(version, node, service, 0, hints.0, &mut list.0);
            let all = std::iter::successors(list.0.as_ref(), |entry| entry.next.as_ref());
            all.map(|entry| Self(fi_dupinfo(entry))).filter(|copy| !copy.0.is_null()).collect()
        }
    }

    pub(crate) fn duplicate(&self) -> Self {
        // SAFETY: it is an entry.
        let copy = Self(unsafe { fi_dupinfo(self.0) });
        assert!(!copy.0.is_null(), "there is no memory for an fi_info");
        copy
    }

    /// Such as `shm`, or `verbs;ofi_rxm`.
    pub(crate) fn provider(&self) -> String {
        // SAFETY: an entry has all its attributes.
        unsafe { text((*(*self.0).fabric_attr).prov_name) }
    }

    /// The most receives that may be posted.
    pub(crate) fn receive_queue(&self) -> usize {
        // SAFETY: an entry has all its attributes.
        unsafe { (*(*self.0).rx_attr).size }
    }

    pub(crate) fn has_shared_receive_queue(&self) -> bool {
        // SAFETY: an entry has all its attributes.
        unsafe { (*(*self.0).domain_attr).max_ep_srx_ctx > 0 }
    }

    /// The provider's name for the network.
    pub(crate) fn fabric(&self) -> String {
        // SAFETY: an entry has all its attributes.
        unsafe { text((*(*self.0).fabric_attr).name) }
    }

    /// The address that an endpoint would have, if it is an IP address.
    pub(crate) fn ip_address(&self) -> Option<IpAddr> {
        // SAFETY: it is an entry, and in these formats its address is null or a socket address.
        unsafe {
            let is_socket =
                [FI_SOCKADDR, FI_SOCKADDR_IN, FI_SOCKADDR_IN6].contains(&(*self.0).addr_format);
            if is_socket { crate::rail::ip_address((*self.0).src_addr.cast()) } else { None }
        }
    }

    /// The adapter or interface.
    pub(crate) fn domain(&self) -> String {
        // SAFETY: an entry has all its attributes.
        unsafe { text((*(*self.0).domain_attr).name) }
    }

    /// Such as `shm`, or `verbs;ofi_rxm on mlx5_0`.
    pub(crate) fn name(&self) -> String {
        let provider = self.provider();
        let domain = self.domain();
        if domain == provider { domain } else { format!("{provider} on {domain}") }
    }

    /// Whether this is the provider's whole name, or that of its lowest layer.
    pub(crate) fn is(&self, name: &str) -> bool {
        let provider = self.provider();
        provider.eq_ignore_ascii_case(name) || provider.split(';').next() == Some(name)
    }

    pub(crate) fn quirks(&self) -> Quirks {
        // SAFETY: this has no preconditions.
        Quirks::of(&self.provider(), unsafe { fi_version() } >> 16)
    }

    /// Whether the adapter is on a NUMA node of this process, as far as the provider tells where it is.
    pub(crate) fn is_near(&self) -> bool {
        // SAFETY: an entry's `nic` and its attributes are null or valid, and the type tells the union's member.
        let pci = unsafe {
            let bus = (*self.0).nic.as_ref().and_then(|nic| nic.bus_attr.as_ref());
            bus.filter(|bus| bus.bus_type == FI_BUS_PCI).map(|bus| bus.attr.pci)
        };
        pci.is_some_and(|fi_pci_attr { domain_id, bus_id, device_id, function_id }| {
            fabric_launch::is_near(&format!(
                "{domain_id:04x}:{bus_id:02x}:{device_id:02x}.{function_id:x}"
            ))
        })
    }
}
