//! What a port needs of the others on its node, beside their rings.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use fabric_contract::copying::Stores;
use fabric_contract::{Attachment, Exposure, Fault, ProcessState, RemoteKey};

/// The other ports of the node, which are threads or processes. Calls with no comment are those of the contract.
pub(crate) trait Mates: Send {
    /// Sleeps until this port's bell rings, or for `timeout`. It may return early.
    fn sleep(&mut self, timeout: Duration);

    /// What such a sleep waits on, for a port that sleeps elsewhere.
    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        Vec::new()
    }

    /// A peer whose process the last sleep has found to have ended.
    fn casualty(&self) -> Option<u32> {
        None
    }

    /// Whether a port is gone, and so touches no memory any more.
    fn has_ended(&mut self, peer: u32) -> bool;

    /// Fills `to` from an address of the peer's. Returns `false` if the system forbids that. Only threads can choose their `stores`.
    ///
    /// # Safety
    /// `to` may be written, and the peer keeps that many bytes at the address unchanged.
    unsafe fn read(
        &mut self,
        peer: u32,
        address: u64,
        to: *mut [u8],
        stores: Stores,
    ) -> Result<bool, Fault>;

    /// Copies `from` to an address of the peer's. Returns `false` if the system forbids that, or the peer has ended.
    ///
    /// # Safety
    /// `from` may be read, and the peer keeps that many bytes at the address for this port to write.
    unsafe fn write(&mut self, peer: u32, address: u64, from: *const [u8], stores: Stores) -> bool;

    fn open_window(&mut self, id: u32, offered: *mut [u8]) -> Option<Exposure>;

    fn close_window(&mut self, _id: u32) {}

    fn attach(&mut self, key: RemoteKey) -> Result<Attachment, Fault>;

    fn detach(&mut self, _attachment: Attachment) {}

    fn process_state(&mut self, rank: u32) -> ProcessState;

    fn abandon(&mut self, _peer: u32) {}

    fn note_closing(&mut self) {}
}
