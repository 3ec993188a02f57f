//! How much a port can have in its fabric's hands.
#![allow(missing_docs, reason = "one comment describes each pair")]

/// Packets that a port can have in the fabric's hands, in all and to one peer.
pub const PACKETS_IN_FLIGHT: usize = 128;
pub const PACKETS_TO_PEER: usize = 64;
/// Large payloads that a port can have in the fabric's hands, in all and to one peer. cxi can
/// deadlock above 256 rendezvous sends.
pub const BULK_IN_FLIGHT: usize = 96;
pub const BULK_TO_PEER: usize = 8;
/// No further payload leaves for a peer while this much is in flight to it, so that a packet never
/// queues behind more.
pub const BULK_BYTES_TO_PEER: usize = 512 << 10;
/// Large deliveries that a port can have waiting or in flight, in all and to one peer.
pub const OFFERS: usize = 256;
pub const OFFERS_TO_PEER: usize = 16;
/// Shorter ones need a deeper pipeline, so a peer may have up to this many while they come to less than this much.
pub const SHORT_OFFERS_TO_PEER: usize = 64;
pub const SHORT_OFFER_BYTES_TO_PEER: usize = 3 << 20;
/// The vectors of started receives that the fabric fills at once. Further messages pass through the port's memory.
pub const VECTORS_IN_FLIGHT: usize = 16;
/// Packet buffers that a port keeps posted, unless they are posted for each peer.
pub const INBOX_PACKETS: usize = 32;
/// Packet buffers for each peer under [`Strategy::PerPeer`](crate::Strategy::PerPeer), and the most in all.
pub const INBOX_PER_PEER: usize = 2;
pub const INBOX_MOST: usize = 512;
