//! A fabric library between a server and one client.
//!
//! Each connection has an endpoint of its own, with no remote memory. So a client can reach nothing of the job's, and closing the
//! endpoint frees all that the client has caused.
#![allow(unsafe_code)]

use std::net::IpAddr;
use std::os::fd::BorrowedFd;

use crate::LARGEST_PACKET_BYTES;

/// UCX sends such a packet in one segment.
const RDMA_PACKET_BYTES: usize = 8000;
/// No more packets than this are ever sent and not yet polled.
pub const PAIR_PACKETS: usize = 18;
/// A packet starts with so many bytes that are no data.
pub const PAIR_HEADER_BYTES: usize = 8;

/// Which endpoint of a pair is to be opened.
#[derive(Clone, Copy, Debug)]
pub struct PairSide {
    /// The server's listens, and the client's connects to it.
    pub is_server: bool,
    /// If not, it uses the library's TCP.
    pub is_rdma: bool,
    /// This machine's address on the socket over which the two have met.
    pub own_ip: IpAddr,
}

impl PairSide {
    /// The usual size of a full packet. An adapter pins the room for each, and over TCP each costs a system call at both ends.
    pub fn packet_bytes(self) -> usize {
        if self.is_rdma { RDMA_PACKET_BYTES } else { LARGEST_PACKET_BYTES }
    }
}

/// What a back end offers to clients.
#[derive(Clone, Copy, Debug)]
pub struct PairLibrary {
    /// Whether it has connected endpoints on an RDMA adapter of this machine. With no adapter, the library is not loaded to ask.
    pub has_rdma: fn() -> bool,
    /// Has the loaded library do all that changes the process, such as its signal handlers.
    pub start: fn(),
    /// Opens one end of a connection, after `start`.
    pub open: fn(PairSide) -> Result<Box<dyn PairEndpoint>, String>,
}

/// A packet that has come.
#[derive(Debug, Default)]
pub struct PairPacket<'a> {
    /// Its header, and then the data that has not landed.
    pub bytes: &'a [u8],
    /// How much of its data has landed in the [lent](PairEndpoint::lend) vector.
    pub landed_bytes: usize,
    /// That vector, if it is now full.
    pub filled: Option<Vec<u8>>,
}

impl<'a> From<&'a [u8]> for PairPacket<'a> {
    fn from(bytes: &'a [u8]) -> Self {
        Self { bytes, ..Self::default() }
    }
}

/// One end of a connection that carries packets in order. It is closed when it is dropped, whatever the peer does.
pub trait PairEndpoint: Send {
    /// What the peer connects with.
    fn address(&self) -> Result<Vec<u8>, String>;

    /// Connects to a peer that does the same. Only this call may wait, which it does by `pause`, until that returns `false`.
    ///
    /// # Safety
    /// The address is that of an endpoint of this library, which may read it with no bound.
    unsafe fn connect(
        &mut self,
        address: &[u8],
        pause: &mut dyn FnMut() -> bool,
    ) -> Result<(), String>;

    /// The largest packet. It is longer than [usual](PairSide::packet_bytes) only if the peer can [`lend`](Self::lend) room for it.
    fn longest_packet_bytes(&self) -> usize;

    /// Whether a packet can be sent now.
    fn has_room(&self) -> bool;

    /// Sends the pieces as one packet. Returns `false` if there is no room.
    fn send(&mut self, pieces: &[&[u8]]) -> Result<bool, String>;

    /// Takes the vector out of `bytes` if the next packets can land in its spare capacity. The packet that fills it brings it back.
    fn lend(&mut self, _bytes: &mut Vec<u8>) {}

    /// Drives the library once, and hands on some of the packets that have come.
    fn poll(&mut self, take: &mut dyn FnMut(PairPacket<'_>)) -> Result<(), String>;

    /// What a connected endpoint sleeps on.
    fn descriptor(&self) -> BorrowedFd<'_>;

    /// Has the descriptor become readable once a poll has work. Returns `false` if that is now.
    fn prepare_to_sleep(&mut self) -> bool;
}
