//! What is known of each provider's ways, in one place. No other file asks which provider it has.

use std::ffi::c_int;
use std::sync::Once;

use fabric_contract::{
    CHUNK_BYTES, Config, EAGER_BYTES, LARGE_CHUNK_BYTES, LARGEST_EAGER_BYTES, LARGEST_PACKET_BYTES,
    PACKET_BYTES, forced,
};
use fabric_launch::set_default;

use crate::info::Info;
use crate::uuid::Uuid;

/// Providers for RDMA networks, the most specific first. `verbs` also drives Omni-Path and EFA nodes'
/// other adapters, badly.
pub(crate) const RDMA: [&str; 6] = ["cxi", "efa", "opx", "psm2", "verbs", "psm3"];
/// Those among them whose adapters carry out puts and gets.
const OFFLOADING: [&str; 2] = ["cxi", "verbs"];
/// In 1.17 and 1.18 the fast TCP provider is `net`. Later it is `tcp` again.
pub(crate) const TCP: [&str; 2] = ["net", "tcp"];
/// Keeps shm from copying straight between processes.
pub(crate) const SHM_DISABLE_CMA: &str = "FI_SHM_DISABLE_CMA";
/// Headers before 1.18 lack this.
const FI_OPT_EFA_EMULATED_READ: c_int = -(0xefa << 16) + 1;

/// How a provider departs from the manual, or from what a port would assume.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Quirks {
    /// It works through segments in `/dev/shm`, guarded by spin locks, and reaches only so many ports of one node.
    pub(crate) shared_memory_ports: Option<u32>,
    /// The most that it sends with no handshake of its own, where that is known.
    packet_bytes: Option<usize>,
    /// The processor copies what arrives, so no memory has to be pinned for it.
    pub(crate) copies_in_software: bool,
    /// Its gets are faster than a request and an answer.
    pub(crate) reads_well: bool,
    /// A get, or a put, ends while its target does not poll.
    pub(crate) reads_alone: bool,
    pub(crate) writes_alone: bool,
    /// The error of a get has no context, so that get seems to be pending for ever. We make gets only with cross-memory attach,
    /// which copies either within the call or at the target. So once the target has ended, nothing touches the get's memory.
    pub(crate) loses_failed_gets: bool,
    /// The option that tells whether software serves the reads of a device, where that varies.
    pub(crate) emulated_read_option: Option<c_int>,
    /// It refuses the first operation to a peer until that peer has polled.
    pub(crate) connects_lazily: bool,
    /// It carries accesses to remote memory over sockets, which is no faster than messages but saves their copies.
    pub(crate) is_tcp: bool,
    /// The most packets that may arrive with no receive posted.
    pub(crate) most_unexpected: Option<usize>,
    /// The ports of an adapter have that many together.
    pub(crate) shares_unexpected: bool,
    /// The fewest entries that the completion queue may have.
    pub(crate) least_completions: usize,
    /// A receive's mask is not applied to messages that arrived before it.
    pub(crate) mismatches_unexpected: bool,
    /// `FI_OPT_MIN_MULTI_RECV` must be set after `fi_enable`, where others need it before.
    pub(crate) sets_multi_recv_late: bool,
    /// It may give a multi-receive buffer back while a message is still arriving in it.
    pub(crate) closes_multi_recv_early: bool,
    /// It moves, or signals its descriptor, only while the queue is being polled. So sleeping on that is no use.
    pub(crate) never_wakes: bool,
    /// It aborts on an error that belongs to no operation, unless an event queue is bound.
    pub(crate) needs_event_queue: bool,
    /// Closing an endpoint that has lost a peer can corrupt the heap or hang.
    pub(crate) closes_badly_after_failure: bool,
    /// Its adapters may have no shared receive queue.
    may_lack_shared_receives: bool,
    /// Its adapters may be on networks that do not reach each other.
    pub(crate) may_have_split_rails: bool,
    /// The variable that holds the job's UUID. Ranks that differ in it cannot reach each other.
    pub(crate) uuid_variable: Option<&'static str>,
    /// Why it cannot carry the protocol.
    pub(crate) refusal: Option<&'static str>,
    /// The variables that size what `fi_enable` allocates.
    pub(crate) sizing_variables: &'static [&'static str],
}

impl Quirks {
    /// Those of a provider such as `verbs;ofi_rxm`, which has the quirks of both its layers.
    pub(crate) fn of(provider: &str, major_version: u32) -> Self {
        // Tests give any provider the quirks of one that needs hardware.
        let pretended =
            ["cxi", "efa", "verbs"].into_iter().filter(|name| forced(&format!("as-{name}")));
        let mut quirks = Self::default();
        for layer in provider.split(';').chain(pretended) {
            quirks.reads_well |= ["shm", "ofi_rxm"].contains(&layer) || RDMA.contains(&layer);
            quirks.reads_alone |= layer == "shm" || OFFLOADING.contains(&layer);
            quirks.loses_failed_gets |= layer == "shm";
            quirks.writes_alone |= OFFLOADING.contains(&layer);
            quirks.may_have_split_rails |= ["psm3", "verbs"].contains(&layer);
            quirks.connects_lazily |= ["shm", "ofi_rxm"].contains(&layer);
            quirks.is_tcp |= TCP.contains(&layer);
            quirks.closes_multi_recv_early |= TCP.contains(&layer);
            quirks.copies_in_software |= layer == "shm" || TCP.contains(&layer);
            quirks.packet_bytes = match layer {
                "shm" => Some(4096),
                "net" | "tcp" => Some(LARGEST_PACKET_BYTES),
                "ofi_rxm" => Some(16_320),
                _ => None,
            };
            match layer {
                "shm" if major_version < 2 => {
                    // It crashes past the end of a fixed pool, which leaves each of 64 ports the least window.
                    quirks.most_unexpected = Some(1024);
                    quirks.shared_memory_ports = Some(64);
                    quirks.mismatches_unexpected = true;
                    quirks.sets_multi_recv_late = true;
                }
                "shm" => quirks.shared_memory_ports = Some(256),
                "ofi_rxm" => {
                    // Each holds a buffer of 16 KiB, however short it is.
                    quirks.most_unexpected = Some(2048);
                    quirks.closes_badly_after_failure = true;
                    quirks.sizing_variables =
                        &["FI_UNIVERSE_SIZE", "FI_OFI_RXM_MSG_TX_SIZE", "FI_OFI_RXM_MSG_RX_SIZE"];
                }
                "cxi" => {
                    // Each takes events of the hardware's queue, which is as long as the completion queue.
                    quirks.most_unexpected = Some(16_384);
                    quirks.shares_unexpected = true;
                    // A size of ours overrides the variable with which sites cure an overflow.
                    let of_site = std::env::var("FI_CXI_DEFAULT_CQ_SIZE").ok();
                    let of_site = of_site.and_then(|size| size.trim().parse().ok());
                    quirks.least_completions = of_site.unwrap_or(0).max(131_072);
                }
                "efa" => {
                    quirks.needs_event_queue = true;
                    quirks.emulated_read_option = Some(FI_OPT_EFA_EMULATED_READ);
                }
                "ofi_rxd" => {
                    quirks.refusal = Some("its layer rxd stalls under a flood of messages")
                }
                "opx" => quirks.uuid_variable = Some("FI_OPX_UUID"),
                "psm2" | "psm3" => {
                    quirks.never_wakes = true;
                    quirks.uuid_variable =
                        Some(if layer == "psm2" { "FI_PSM2_UUID" } else { "FI_PSM3_UUID" });
                }
                "verbs" => quirks.may_lack_shared_receives = true,
                _ => {}
            }
        }
        quirks
    }

    pub(crate) fn packet_bytes(&self) -> usize {
        self.packet_bytes.unwrap_or(PACKET_BYTES)
    }

    pub(crate) fn burst_bytes(&self) -> usize {
        /// Above this, a clear-to-send costs less than the copies of so many packets.
        const SOCKET_BURST_BYTES: usize = 160 << 10;
        if self.packet_bytes() == LARGEST_PACKET_BYTES { SOCKET_BURST_BYTES } else { 0 }
    }

    pub(crate) fn chunk_bytes(&self) -> usize {
        if self.is_tcp { LARGE_CHUNK_BYTES } else { CHUNK_BYTES }
    }

    /// On shared memory, a read beats more than four packets.
    pub(crate) fn eager_bytes(&self) -> usize {
        match self.packet_bytes() {
            _ if self.shared_memory_ports.is_some() => 12 << 10,
            LARGEST_PACKET_BYTES => LARGEST_EAGER_BYTES,
            _ => EAGER_BYTES,
        }
    }
}

/// Gives defaults to the variables that providers read, for a job of so many ranks. libfabric reads some of them only
/// once, so this comes before the first `fi_getinfo`.
pub(crate) fn set_defaults(config: &Config, ranks: u32) {
    // rxm opens a queue of 256 entries for each of these, and its default of 1,024 is too long for some adapters.
    // The floor serves a process that opens a small job after it has only listed the providers.
    set_default("FI_UNIVERSE_SIZE", &ranks.saturating_mul(config.ports).max(64).to_string());
    // A first send waits for its peer, and aborts when this runs out. The watchdog must come first, to name the peer.
    let seconds = (2 * config.peer_timeout.as_secs().min(1 << 20) + 10).to_string();
    set_default("FI_PSM2_CONN_TIMEOUT", &seconds);
    set_default("FI_PSM3_CONN_TIMEOUT", &seconds);
    if let Some(uuid) = Uuid::of_job(ranks) {
        set_default("FI_OPX_UUID", &uuid.digits());
        set_default("FI_PSM2_UUID", &uuid.hyphenated());
        set_default("FI_PSM3_UUID", &uuid.hyphenated());
    }
    set_defaults_of_any_process();
}

/// Those that do not depend on a job.
pub(crate) fn set_defaults_of_any_process() {
    // Addresses are never looked up by name, and that server would listen on every interface.
    set_default("FI_PSM2_NAME_SERVER", "0");
    set_default("FI_PSM3_NAME_SERVER", "0");
    // cxi ignores descriptors and searches this cache, so a pool that does not fit is mapped for each transfer.
    if fabric_launch::has_slingshot() || forced("as-cxi") {
        set_default("FI_MR_CACHE_MAX_SIZE", "-1");
        // In the default mode, an adapter that runs out of match entries can seem to hang.
        set_default("FI_CXI_RX_MATCH_MODE", "hybrid");
    }
    // Before Linux 5.13, efa otherwise aborts at a `fork`. It also aborts if it is given both of these.
    if !is_on("FI_EFA_USE_HUGE_PAGE") {
        set_default("FI_EFA_FORK_SAFE", "1");
    }
    raise_limit_on_locked_memory();

    // This asks libfabric, so it comes last.
    static SHARING: Once = Once::new();
    SHARING.call_once(share_receive_queue_if_possible);
}

/// Whether libfabric takes this variable for true.
pub(crate) fn is_on(variable: &str) -> bool {
    let value = std::env::var(variable).unwrap_or_default().to_lowercase();
    ["1", "true", "yes", "on"].contains(&value.as_str())
}

/// RDMA providers lock their queues, and every region that is registered.
fn raise_limit_on_locked_memory() {
    let mut limits = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: each call takes one `rlimit`.
    unsafe {
        if libc::getrlimit(libc::RLIMIT_MEMLOCK, &mut limits) == 0 {
            limits.rlim_cur = limits.rlim_max;
            libc::setrlimit(libc::RLIMIT_MEMLOCK, &limits);
        }
    }
}

/// Without a shared queue each connection of rxm pins 2 MiB, and rxm reposts those buffers on a connection that it has just
/// freed. But rxm does not offer an adapter that lacks the queue that it is told to use.
fn share_receive_queue_if_possible() {
    let has_adapters = !fabric_launch::adapters().is_empty() || forced("as-verbs");
    let lacks_queue =
        |entry: &Info| entry.quirks().may_lack_shared_receives && !entry.has_shared_receive_queue();
    if !has_adapters || !Info::connected().iter().any(lacks_queue) {
        set_default("FI_OFI_RXM_USE_SRX", "1");
    }
}
