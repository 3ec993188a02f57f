//! Remote memory, as a port carries it out. [`crate::patterns`] has the types that programs use.
//!
//! An access takes one of three ways. If the target is mapped into this process, a put or a get is a copy, and is over
//! at once. Otherwise the fabric's own operation is used, where there is one. Failing that the access is *emulated*:
//! it becomes a request on [`Channel::REMOTE`](crate::Channel), which the target's driver answers inside any call.
//!
//! | Module | Job |
//! |---|---|
//! | [`calls`] | What the program's calls do |
//! | [`operations`] | Accesses and leases that are under way |
//! | [`serving`] | Answering peers |

mod calls;
mod operations;
mod serving;

use std::collections::{HashSet, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use slab::Slab;

pub(crate) use calls::Reach;

use crate::backend::{Access, Fault, RemoteSupport};
use crate::link::AreaId;
pub(crate) use crate::waker::Claimed;
use crate::waker::{NUDGED, Notifier};
use crate::{Buffer, Request};

/// A call on a port's remote memory.
pub struct RemoteCall<'a>(pub(crate) &'a mut dyn FnMut(&mut dyn Reach) -> Result<(), Fault>);

/// What an access is aimed at.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Memory {
    /// The window with this id.
    Window(u32),
    /// The published buffer that this port has this lease on.
    Lease(usize),
}

/// The first byte of an access. The access must lie within its area.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub(crate) memory: Memory,
    pub(crate) peer: u32,
    pub(crate) area: AreaId,
    pub(crate) offset: usize,
}

/// What an operation gives the program.
pub(crate) enum Outcome {
    /// What a get has filled.
    Buffer(Buffer),
    /// What an atomic access has found.
    Word(u64),
    Leased {
        claim: Claim,
        peer: u32,
        area: AreaId,
        len: usize,
    },
    /// The owner knows no such handle.
    Stale {
        peer: u32,
    },
    Nothing,
}

/// The program's hold on something [`Claimed`]. Dropping it, on any thread, tells the port.
#[derive(Debug)]
pub(crate) struct Claim {
    pub(crate) port: Arc<Notifier>,
    /// It is `None` once the port needs no telling.
    pub(crate) claimed: Option<Claimed>,
}

impl Drop for Claim {
    fn drop(&mut self) {
        if let Some(claimed) = self.claimed {
            self.port.dropped.push(claimed);
            self.port.signal(NUDGED);
        }
    }
}

/// A request on the channel of remote memory, with tag 0. A put is its data alone, and its tag says where that goes.
#[derive(Serialize, Deserialize)]
enum Ask {
    Get {
        window: u32,
        offset: usize,
        len: usize,
    },
    Atomic {
        access: Access,
        window: u32,
        offset: usize,
        operand: u64,
        expected: u64,
    },
    /// The answer is a [`Grant`] and then the key, or else is empty.
    Lease {
        publication: u32,
        nonce: u64,
    },
    GetPublished {
        publication: u32,
        offset: usize,
        len: usize,
    },
    Release {
        publication: u32,
    },
}

impl Ask {
    fn into_request(self) -> Request {
        let mut room = [0; crate::Payload::INLINE_BYTES];
        Request::new(&*postcard::to_slice(&self, &mut room).expect("every ask fits inline"))
    }
}

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Grant {
    len: u32,
    sum: u32,
}

/// A put's tag has its offset in so many bits, and its window, plus one, above them.
const OFFSET_BITS: u32 = 40;

/// This port's lease on a peer's buffer.
struct Held {
    peer: u32,
    publication: u32,
    area: AreaId,
    grant: Grant,
    /// The gets that are under way, and the program's claim. The lease is released when none is left.
    users: usize,
}

pub(super) struct Remote {
    pub(super) support: RemoteSupport,
    operations: Slab<operations::Operation>,
    /// Those that have not ended, but for releases. Nothing waits for a release, since its target may be busy.
    under_way: usize,
    /// Requests for which the protocol has had no room, with their operations.
    unsent: VecDeque<(usize, Request)>,
    /// The operation of each request that is open.
    asked: std::collections::HashMap<crate::RequestId, usize>,
    leases: Slab<Held>,
    /// The peers that have been told to keep polling, and the tick of the coarse clock in which they were.
    roused: HashSet<u32>,
    roused_at: u64,
    /// The last publication's. It starts at random, so that no handle of another job is taken for one of this. Its top
    /// bit is set, so that it always takes as many bytes, and a simulation replays.
    nonce: u64,
    is_ended: bool,
}

impl Remote {
    pub(super) fn new(support: RemoteSupport) -> Self {
        Self {
            support,
            operations: Slab::new(),
            under_way: 0,
            unsent: VecDeque::new(),
            asked: Default::default(),
            leases: Slab::new(),
            roused: HashSet::new(),
            roused_at: 0,
            nonce: RandomState::new().hash_one(()) >> 2 | 1 << 63,
            is_ended: false,
        }
    }
}
