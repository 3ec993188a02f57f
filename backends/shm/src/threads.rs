//! Ports that are threads of one process. Each can use the others' addresses as they are.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crossbeam::sync::Parker;
use fabric_contract::copying::Stores;
use fabric_contract::{
    Attachment, Capabilities, Config, Error, Exposure, Fault, Identity, ProcessState, RemoteKey,
    SliceLending,
};
use memmap2::MmapOptions;

use crate::endpoint::{Endpoint, MemoryLocks, capabilities};
use crate::mates::Mates;
use crate::mesh::{Bells, Mesh};
use crate::payloads::Payloads;
use crate::segment::{Layout, Segment};

struct Threads {
    me: u32,
    parker: Parker,
    /// By port, whether it has been dropped.
    are_gone: Arc<[AtomicBool]>,
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.are_gone[self.me as usize].store(true, Ordering::Release);
    }
}

impl Mates for Threads {
    fn sleep(&mut self, timeout: Duration) {
        self.parker.park_timeout(timeout);
    }

    fn has_ended(&mut self, peer: u32) -> bool {
        self.are_gone[peer as usize].load(Ordering::Acquire)
    }

    unsafe fn read(
        &mut self,
        _: u32,
        address: u64,
        to: *mut [u8],
        stores: Stores,
    ) -> Result<bool, Fault> {
        let from = RemoteKey { address, key: 0 }.pointer();
        // SAFETY: the caller's duty.
        unsafe { stores.copy_raw(to.cast(), from, to.len()) };
        Ok(true)
    }

    unsafe fn write(&mut self, _: u32, address: u64, from: *const [u8], stores: Stores) -> bool {
        let to = RemoteKey { address, key: 0 }.pointer();
        // SAFETY: the caller's duty.
        unsafe { stores.copy_raw(to, from.cast(), from.len()) };
        true
    }

    fn open_window(&mut self, _: u32, offered: *mut [u8]) -> Option<Exposure> {
        Some(Exposure::by_address(offered))
    }

    fn attach(&mut self, key: RemoteKey) -> Result<Attachment, Fault> {
        Ok(Attachment { key, mapping: NonNull::new(key.pointer()) })
    }

    /// A thread cannot be killed or frozen alone, and one that ends drops its port.
    fn process_state(&mut self, _: u32) -> ProcessState {
        ProcessState::Running
    }
}

/// Every port of `ranks` ranks that are threads, by rank and then port.
pub fn open(ranks: u32, config: &Config) -> Result<Vec<Endpoint>, Error> {
    let identity = Identity {
        rank: 0,
        ranks,
        ranks_on_node: ranks,
        cores_on_node: fabric_launch::cores_of([None]),
        backend: "local",
    };
    let first = Capabilities {
        library: "threads".into(),
        ranks_share_process: true,
        lending: SliceLending::WITHIN_NODE,
        ..capabilities(identity, config)?
    };
    let layout = Layout::new(ranks * config.ports, config.outlives_ranks);
    let map = MmapOptions::new().len(layout.bytes()).no_reserve_swap().map_anon();
    let map = map.map_err(|error| {
        Error::Fabric(format!("cannot map the rings of {} ports: {error}", layout.ports))
    })?;
    let segment = Arc::new(Segment::new(map.into(), layout));
    let parkers: Vec<_> = (0..layout.ports).map(|_| Parker::new()).collect();
    let unparkers: Vec<_> = parkers.iter().map(|parker| parker.unparker().clone()).collect();
    let bells: Bells = Arc::new(move |port| unparkers[port as usize].unpark());
    let memory_locks: MemoryLocks = parkers.iter().map(|_| Default::default()).collect();
    let are_gone: Arc<[AtomicBool]> = parkers.iter().map(|_| Default::default()).collect();
    let endpoint = |(me, parker)| Endpoint {
        capabilities: Capabilities {
            rank: me / config.ports,
            port: me % config.ports,
            ..first.clone()
        },
        // SAFETY: the segment is new, and each port has its own number.
        mesh: unsafe { Mesh::new(segment.clone(), me, bells.clone()) },
        payloads: Payloads::default(),
        mates: Box::new(Threads { me, parker, are_gone: are_gone.clone() }),
        memory_locks: Some(memory_locks.clone()),
    };
    Ok((0..).zip(parkers).map(endpoint).collect())
}
