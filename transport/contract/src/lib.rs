//! The contract between `fabric-transport` and its back ends. It is for those who write a back end. Programs do not use
//! this crate: the transport re-exports the names that they need.
//!
//! A back end implements [`Fabric`] for its endpoint. It moves bytes between buffers that the transport owns, and reports
//! completions. Credit, order, rendezvous, phases and liveness are written once, above it.
//!
//! A fabric that only sends and receives packets implements the safe trait [`PacketFabric`] instead, and [`OverPackets`] keeps the
//! rules below for it. Either way, a [`Plugin`] tells how to open the endpoints.
//!
//! # What a back end must do
//!
//! 1. **Never wait for a peer.** A post is over at once, is pending, or is refused for the moment with [`Posted::Again`].
//!    Only [`Fabric::wait`] sleeps. Opening and closing a window, and closing the endpoint, may wait for the same call on
//!    the other ports.
//! 2. **Lose nothing, and say so if it must.** Each message arrives whole and once, or some call returns a [`Fault`]. A
//!    fault is final for the port, unless the job [outlives](Fabric::abandon) the peer that it names.
//! 3. **Complete what is pending, and nothing else.** An operation has one last [`Completion`], after which its number
//!    and its memory are the transport's again.
//! 4. **Keep within a [`Span`].** It only reads one that is sent. If it cannot be sure that the fabric has let go of
//!    memory, it returns `false` from `close`, and the transport leaks that memory.
//! 5. **Keep [`Lane`]s apart.** A message matches only a receive on its own lane.
//! 6. **Make progress in [`Fabric::progress`].** It may need that call for anything, at either end.
//! 7. **Connect on first use**, so that a port's memory grows with the peers that it meets.
//! 8. **Tell the truth in [`Capabilities`].** Those that shape the protocol must be the same on every port.
//! 9. **Touch a payload only if it is the processor's memory.** A payload's [`Span`] is a range of addresses with a
//!    registration, and [`MemoryKind`] says what was registered. A back end refuses a kind that it does not know. Packets,
//!    and spans with the default registration, are always the processor's.
//!
//! # What it may rely on
//!
//! - One thread calls it at a time, and only the thread that opened it if it says so. Only its [`Ring`] is called from
//!   other threads.
//! - It need not keep messages in order, and needs no flow control. The transport bounds what is in flight, as [`limits`]
//!   says, and the packets that arrive with no receive posted.
//! - Memory is registered before it is used, unless [`Capabilities`] say that it need not be. It stays mapped while it is
//!   registered.
//! - An access to remote memory lies within its target, which its owner keeps meanwhile.
//! - It need not find a dead peer, though a [`Fault`] that names one ends the job sooner.
//! - Peers are numbered `rank * ports + port`.

mod address;
mod capabilities;
mod config;
pub mod copying;
mod error;
mod fabric;
pub mod limits;
mod mapping;
mod packets;
mod pair;
mod plugin;
mod raw;
mod remote;
mod support;

pub use address::{Address, parent};
pub use capabilities::{
    CHUNK_BYTES, Capabilities, EAGER_BYTES, Identity, LARGE_CHUNK_BYTES, LARGEST_EAGER_BYTES,
    LARGEST_PACKET_BYTES, PACKET_BYTES, Pull, SliceLending,
};
pub use config::{Config, Strategy};
pub use error::{Error, Failure};
pub use fabric::{
    AHEAD_TAGS, Completion, Fabric, Fault, Lane, MAX_TAG, MemoryKind, Post, Posted, ProcessState,
    Ring, Span,
};
pub use mapping::{HUGE_PAGE_BYTES, Mapping, map_pages};
pub use packets::{OverPackets, PacketFabric};
#[doc(hidden)]
pub use pair::{PAIR_HEADER_BYTES, PAIR_PACKETS, PairEndpoint, PairLibrary, PairPacket, PairSide};
pub use plugin::{AddressBook, Joining, Library, Plugin, Seat};
#[doc(hidden)]
pub use raw::{IDLE_TAG, InFlight, RAW_PENDING, Raw, RawMemory, raw_bits};
pub use remote::{
    Access, Attachment, Exposure, MOST_ACCESSES, Operands, RemoteKey, RemoteSupport, Support,
};
pub use support::{Contexts, Doorbell, Spares, TagBits};
#[doc(hidden)]
pub use support::{check_forced, forced};

/// The version of the packets' format, which all ranks must share.
pub const WIRE_VERSION: u8 = 5;
