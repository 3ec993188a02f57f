//! Remote memory, as a port carries it out. [`crate::patterns`] has the types that programs use.
//!
//! An access takes one of three ways. If the target is mapped into this process, a put or a get is a copy, and is over
//! at once. So is an atomic access, where all are the processor's. Otherwise the fabric's own operation is used, where there is one. Failing that the access is *emulated*:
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

use serde::{Deserialize, Serialize};
use slab::Slab;

pub(crate) use calls::{Atomic, RemoteAccess};

use super::operations::OperationId;
use crate::Request;
use crate::link::AreaId;
use crate::protocol::Protocol;
use fabric_contract::{Access, Capabilities, RemoteSupport};
pub(crate) use operations::Errand;

/// Names a [`Published`](crate::Published) buffer to other ports. It is plain data, so it can travel in any message. The default names none.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Hash,
    bytemuck::Pod,
    bytemuck::Zeroable,
    Serialize,
    Deserialize,
)]
#[repr(C)]
pub struct Handle {
    pub(crate) nonce: u64,
    pub(crate) owner: u32,
    pub(crate) publication: u32,
}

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
pub(crate) struct RemoteAddress {
    pub(crate) memory: Memory,
    pub(crate) peer: u32,
    pub(crate) area: AreaId,
    pub(crate) offset: usize,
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
struct HeldLease {
    peer: u32,
    publication: u32,
    area: AreaId,
    grant: Grant,
    /// The gets that are under way, and the program's claim. The lease is released when none is left.
    users: usize,
}

pub(super) struct Remote {
    pub(super) support: RemoteSupport,
    has_cpu_atomics: bool,
    /// The position of its channel, once that is in use.
    channel: Option<crate::protocol::ChannelIndex>,
    /// The operations that end when every access has taken effect.
    flushes: Vec<OperationId>,
    /// Requests for which the protocol has had no room, with their operations.
    unsent: VecDeque<(usize, Request)>,
    /// The operation of each request that is open.
    asked: std::collections::HashMap<crate::RequestId, usize>,
    leases: Slab<HeldLease>,
    /// The peers that have been told to keep polling, and the tick of the coarse clock in which they were.
    roused: HashSet<u32>,
    roused_at: u64,
    /// The last publication's. It starts at random, so that no handle of another job is taken for one of this. Its top
    /// bit is set, so that it always takes as many bytes, and a simulation replays.
    nonce: u64,
    is_ended: bool,
}

impl Remote {
    pub(super) fn new(fabric: &Capabilities) -> Self {
        Self {
            support: fabric.remote.unless_forced(),
            has_cpu_atomics: fabric.has_cpu_atomics,
            flushes: Vec::new(),
            channel: None,
            unsent: VecDeque::new(),
            asked: Default::default(),
            leases: Slab::new(),
            roused: HashSet::new(),
            roused_at: 0,
            nonce: RandomState::new().hash_one(()) >> 2 | 1 << 63,
            is_ended: false,
        }
    }

    /// Whether this port's own accesses have ended.
    pub(super) fn is_drained(&self, protocol: &Protocol) -> bool {
        protocol.accesses() == 0 && self.unsent.is_empty()
    }

    /// The port closes, and forgets its releases. It goes on serving its peers.
    pub(super) fn end(&mut self) {
        self.asked.clear();
        self.is_ended = true;
    }
}
