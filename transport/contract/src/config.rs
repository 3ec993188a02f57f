//! The limits of a port, which all ranks must agree on.

use std::time::Duration;

use crate::limits::{
    BULK_IN_FLIGHT, INBOX_MOST, INBOX_PACKETS, INBOX_PER_PEER, PACKETS_IN_FLIGHT, VECTORS_IN_FLIGHT,
};
use crate::{Error, LARGEST_PACKET_BYTES, MAX_TAG};

/// How a port receives what it does not expect.
///
/// Small messages travel unasked, in packets. A large one is announced, and stays at its sender
/// until the receiver has a buffer for it. The strategy decides how each meets its buffer.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString, strum::VariantNames,
)]
#[strum(serialize_all = "kebab-case", ascii_case_insensitive)]
#[non_exhaustive]
pub enum Strategy {
    /// Packets meet a few wildcard receives. The receiver pulls a large payload where the fabric can, and
    /// otherwise posts a receive just for it.
    Announce,
    /// Packets and large payloads meet pools of wildcard receives, which are kept posted.
    Wildcard,
    /// Nothing is posted. Packets and large payloads are found by a matched probe.
    Probe,
    /// Packets meet receives posted for each peer. Large payloads are as under `Announce`.
    PerPeer,
    /// Packets fill libfabric's multi-receive buffers. Large payloads are as under `Announce`.
    MultiRecv,
    /// Packets and large payloads arrive as UCX active messages.
    #[strum(to_string = "active-message", serialize = "am")]
    ActiveMessage,
}

impl Strategy {
    /// Whether a large delivery lands in whichever buffer of the pool is next.
    #[doc(hidden)]
    pub fn pools_bulk(self) -> bool {
        matches!(self, Self::Wildcard | Self::Probe | Self::ActiveMessage)
    }
}

/// The choices and limits of a job's ports. Start from the default and change fields.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Config {
    /// Ports a rank. Default: 1.
    pub ports: u32,
    /// `shm`, `tcp`, or a name of the fabric library's own. Default: the best that is present.
    pub provider: Option<String>,
    /// Default: the first that the back end lists.
    pub receive: Option<Strategy>,
    /// The size of the buffers that large deliveries land in. A larger one gets memory of its own. Default: 256 KiB.
    pub delivery_bytes: usize,
    /// The number of those buffers, which is also how many large deliveries can wait for a poll. Default: 16.
    pub delivery_buffers: usize,
    /// The size of the buffers that large requests land in. Default: 64 KiB.
    pub request_bytes: usize,
    /// Their number. Default: 4.
    pub request_buffers: usize,
    /// What the program may keep of a channel's large deliveries, or of its large requests, beyond those buffers. Senders
    /// then wait. Default: 256 MiB.
    pub kept_bytes: usize,
    /// Requests of a port that can be open at once. Default: 128.
    pub max_requests: usize,
    /// What all peers together may send a channel of a port unasked. Half is shared out evenly, with 512 B at least
    /// for each peer, and half is lent to the peers that are sending. Default: 8 MiB.
    pub unasked_bytes: usize,
    /// A peer that is frozen or cut off for this long is lost. One that computes never is. `Duration::MAX` waits for ever.
    /// Default: 30 s.
    pub peer_timeout: Duration,
    /// How long an idle `poll` spins before it sleeps. Default: 100 µs.
    pub spin: Duration,
    /// Whether every message carries a CRC-32. A damaged one then fails its receiver. Default: no.
    pub checksums: bool,
    /// The largest delivery, request, answer or ordered message. It is below 2 GiB. Default: 1 GiB.
    pub message_bytes: usize,
    /// Whether a thread takes over each port's messages within 8 ms of the program's last poll. Otherwise that takes 200 ms,
    /// and on MPI never happens. Default: no.
    pub progress_thread: bool,
    /// Whether a port that has waited for `peer_timeout` among live peers says why, on standard error. Default: yes.
    pub report_stalls: bool,
    /// What may wait in one mailbox, each way. A handler that sends more fails the job. Senders wait
    /// while this much has arrived during other calls. Default: 256 MiB.
    pub mailbox_bytes: usize,
    /// Whether the job goes on when a rank is lost. Only the operations that involve that rank then fail. Default: no.
    pub outlives_ranks: bool,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            ports: 1,
            provider: None,
            receive: None,
            delivery_bytes: 256 << 10,
            delivery_buffers: 16,
            request_bytes: 64 << 10,
            request_buffers: 4,
            kept_bytes: 256 << 20,
            max_requests: 128,
            unasked_bytes: 8 << 20,
            peer_timeout: Duration::from_secs(30),
            spin: Duration::from_micros(100),
            checksums: false,
            message_bytes: 1 << 30,
            progress_thread: false,
            report_stalls: true,
            mailbox_bytes: 256 << 20,
            outlives_ranks: false,
        }
    }
}

impl Config {
    /// The memory that the pools of one port with one channel can come to.
    pub fn pool_bytes(&self) -> usize {
        self.delivery_bytes * self.delivery_buffers // large deliveries
            + self.request_bytes * self.request_buffers // large requests
            + LARGEST_PACKET_BYTES * PACKETS_IN_FLIGHT // packets on their way out
            + LARGEST_PACKET_BYTES * self.inbox_packets() // packets on their way in
    }

    /// The limits of the channels that the library's own patterns use. Their services bound what they keep.
    #[doc(hidden)]
    pub fn for_patterns(&self) -> Self {
        Self { message_bytes: i32::MAX as usize, kept_bytes: usize::MAX, ..Self::default() }
    }

    fn inbox_packets(&self) -> usize {
        if self.receive == Some(Strategy::PerPeer) { INBOX_MOST } else { INBOX_PACKETS }
    }

    /// The most receives that a port posts at once, in a job of `ranks`.
    #[doc(hidden)]
    pub fn max_receives(&self, ranks: u32) -> usize {
        let per_peer = INBOX_PER_PEER * (ranks * self.ports) as usize;
        self.inbox_packets().min(per_peer.max(INBOX_PACKETS))
            + self.max_requests
            + self.delivery_buffers
            + self.request_buffers
            + VECTORS_IN_FLIGHT
    }

    /// The most sends that a port posts at once.
    #[doc(hidden)]
    pub fn max_sends(&self) -> usize {
        PACKETS_IN_FLIGHT + BULK_IN_FLIGHT
    }

    /// The strategy to use, among those that `fabric` has, the default first.
    #[doc(hidden)]
    pub fn strategy(&self, fabric: &str, available: &[Strategy]) -> Result<Strategy, Error> {
        match self.receive {
            None => Ok(available[0]),
            Some(wanted) if available.contains(&wanted) => Ok(wanted),
            Some(wanted) => {
                let names: Vec<_> = available.iter().map(Strategy::to_string).collect();
                Err(Error::Config(format!(
                    "{fabric} cannot receive by `{wanted}`; it has {}",
                    names.join(", ")
                )))
            }
        }
    }

    /// The error of a job that is to outlive its ranks, and cannot for this reason.
    #[doc(hidden)]
    pub fn cannot_outlive(reason: &str) -> Error {
        Error::Config(format!("the job is to outlive its ranks, but {reason}"))
    }

    /// Refuses limits that no back end can keep.
    #[doc(hidden)]
    pub fn check(&self) -> Result<(), Error> {
        if let Some(strategy) =
            self.receive.filter(|strategy| self.outlives_ranks && *strategy != Strategy::Announce)
        {
            return Err(Self::cannot_outlive(&format!(
                "under `{strategy}` a lost rank could spoil buffers that others need: receive by `announce`"
            )));
        }
        let tags = MAX_TAG as usize / 4;
        let limits = [
            ("ports", self.ports as usize, 1024),
            // MPI counts in C ints.
            ("delivery_bytes", self.delivery_bytes, i32::MAX as usize),
            ("request_bytes", self.request_bytes, i32::MAX as usize),
            ("message_bytes", self.message_bytes, i32::MAX as usize),
            ("mailbox_bytes", self.mailbox_bytes, usize::MAX),
            ("delivery_buffers", self.delivery_buffers, tags),
            ("request_buffers", self.request_buffers, tags),
            ("max_requests", self.max_requests, tags),
            (
                "peer_timeout in ms",
                self.peer_timeout.as_millis().try_into().unwrap_or(usize::MAX),
                usize::MAX,
            ),
        ];
        match limits.into_iter().find(|&(_, value, most)| !(1..=most).contains(&value)) {
            Some((name, value, most)) => {
                Err(Error::Config(format!("{name} is {value}, but must be from 1 to {most}")))
            }
            None => Ok(()),
        }
    }

    /// What every rank must agree on, as `name=value` words.
    #[doc(hidden)]
    pub fn terms(&self) -> String {
        format!(
            "protocol={} ports={} provider={} receive={} delivery_bytes={} request_bytes={} message_bytes={} unasked_bytes={} checksums={} outlives_ranks={}",
            crate::WIRE_VERSION,
            self.ports,
            self.provider.as_deref().unwrap_or("default").replace(' ', ""),
            self.receive.map_or("default".into(), |strategy| strategy.to_string()),
            self.delivery_bytes,
            self.request_bytes,
            self.message_bytes,
            self.unasked_bytes,
            self.checksums,
            self.outlives_ranks
        )
    }
}
