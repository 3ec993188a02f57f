//! What a port has done so far.

/// Messages of each kind, and the bytes of their payloads, in one direction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// Requests.
    pub requests: u64,
    /// Responses, those that tell of a failure included.
    pub responses: u64,
    /// Deliveries. An ordered message counts too, and a long one once for each of its chunks.
    pub deliveries: u64,
    /// The payloads of all three.
    pub bytes: u64,
}

/// What a port has done since it opened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// What the port has accepted for sending.
    pub sent: Traffic,
    /// What has arrived.
    pub received: Traffic,
    /// Sends that were refused because a window was full.
    pub stalls: u64,
    /// Peers that this port has sent to, for the program or for the protocol.
    pub first_contacts: u64,
    /// Passes over the tree that ending phases has taken.
    pub waves: u64,
    /// The most of [`Config::delivery_buffers`](crate::Config::delivery_buffers) that were posted or
    /// held at once.
    pub peak_delivery_buffers: usize,
    /// The same for [`Config::request_buffers`](crate::Config::request_buffers).
    pub peak_request_buffers: usize,
}
