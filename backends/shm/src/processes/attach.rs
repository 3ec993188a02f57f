//! Reading and writing another process's memory, by Linux's cross-memory attach.
//!
//! Yama, a seccomp filter or a user namespace may forbid that. In another namespace of process ids, a peer's id even names
//! another process. So before its first read, a port reads a random word of the peer's, whose value it knows from the card. It does
//! that again before every write, since the id of a peer that has ended may be given to a stranger.

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use fabric_contract::{Fault, forced};

use crate::segment::{Card, Segment};

#[derive(Clone, Copy)]
enum Direction {
    Read,
    Write,
}

/// Copies between `bytes` and an address of another process.
///
/// # Safety
/// The target may be written, and the source read.
unsafe fn copy(direction: Direction, pid: u64, address: u64, bytes: *mut [u8]) -> io::Result<()> {
    let call = match direction {
        Direction::Read => libc::process_vm_readv,
        Direction::Write => libc::process_vm_writev,
    };
    let mut done = 0;
    while done < bytes.len() {
        let iov_len = bytes.len() - done;
        let own = libc::iovec { iov_base: bytes.cast::<u8>().wrapping_add(done).cast(), iov_len };
        let remote = std::ptr::without_provenance_mut(address as usize + done);
        let remote = libc::iovec { iov_base: remote, iov_len };
        // SAFETY: the kernel touches only what is left of the source and of the target.
        match unsafe { call(pid as libc::pid_t, &own, 1, &remote, 1, 0) } {
            ..=0 => return Err(io::Error::last_os_error()),
            len => done += len as usize,
        }
    }
    Ok(())
}

fn holds(pid: u64, address: u64, value: u64) -> bool {
    let mut found = [0; 8];
    // SAFETY: the bytes are this function's own.
    let is_read =
        !forced("no-cma") && unsafe { copy(Direction::Read, pid, address, &mut found[..]) }.is_ok();
    is_read && found == value.to_ne_bytes()
}

/// Whether the card's process id names the card's owner, whose memory this process may read.
fn is_proven(card: &Card) -> bool {
    holds(card.pid.load(Relaxed), card.proof_address.load(Relaxed), card.proof.load(Relaxed))
}

/// Whether this process may make the call at all, and let its peers make it.
pub(super) fn is_allowed() -> bool {
    let word = 1u64;
    !fabric_launch::is_yama_strict()
        && holds(std::process::id().into(), (&raw const word).expose_provenance() as u64, word)
}

pub(super) struct CrossMemory {
    segment: Arc<Segment>,
    /// By port, whether it may be read, once that is known.
    verdicts: Vec<Option<bool>>,
    /// The word that peers read.
    _proof: Box<u64>,
}

impl CrossMemory {
    /// Fills in the card of the port `me`. Peers read that only after a record of this port's.
    pub(super) fn new(segment: Arc<Segment>, me: u32) -> Self {
        if is_allowed() {
            fabric_launch::let_peers_read();
        }
        let proof = Box::new(RandomState::new().hash_one(me));
        let card = segment.card(me);
        card.pid.store(std::process::id().into(), Relaxed);
        card.proof_address.store((&raw const *proof).expose_provenance() as u64, Relaxed);
        card.proof.store(*proof, Relaxed);
        Self { verdicts: vec![None; segment.layout.ports as usize], segment, _proof: proof }
    }

    /// # Safety
    /// `to` may be written.
    pub(super) unsafe fn read(
        &mut self,
        peer: u32,
        address: u64,
        to: *mut [u8],
    ) -> Result<bool, Fault> {
        let card = self.segment.card(peer);
        let pid = card.pid.load(Relaxed);
        let verdict = &mut self.verdicts[peer as usize];
        if !*verdict.get_or_insert_with(|| is_proven(card)) {
            return Ok(false);
        }
        // SAFETY: the caller's duty.
        match unsafe { copy(Direction::Read, pid, address, to) } {
            Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {
                return Err(Fault { peer: Some(peer), cause: "its process has ended".into() });
            }
            // A process can change what others may do to it.
            result => *verdict = Some(result.is_ok()),
        }
        Ok(*verdict == Some(true))
    }

    /// # Safety
    /// `from` may be read, and the peer keeps that many bytes at the address for this port to write.
    pub(super) unsafe fn write(&self, peer: u32, address: u64, from: *const [u8]) -> bool {
        let card = self.segment.card(peer);
        let pid = card.pid.load(Relaxed);
        // SAFETY: the caller's duty. The process was the peer's one system call ago, which is the most that Linux lets a writer know.
        is_proven(card) && unsafe { copy(Direction::Write, pid, address, from.cast_mut()) }.is_ok()
    }
}
