//! Taking a lease on every block that this rank will get from another in a slice.
//!
//! An owner frees a block after its last reader, and cannot see a get. So each reading has a publication of its own, which
//! counts as that reading, and which keeps the block until its lease is released. All are taken before the slice starts, so
//! that no get has to wait for its owner.

use std::collections::HashMap;

use bytemuck::{Pod, Zeroable};
use fabric_transport::{Handle, Lease, Published};

use crate::Error;
use crate::comm::communicator::Communicator;
use crate::compute::scheduler::Scheduler;
use crate::data::local_slice::BlockId;

/// One input of one of the reader's lines.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Reading {
    pub(crate) line: u32,
    pub(crate) step: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Wish {
    reading: Reading,
    block: u64,
    reader: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Grant {
    reading: Reading,
    handle: Handle,
}

/// All ranks call this together. Returns the leases, and the bytes that this rank has published.
pub(crate) fn take_all(
    comm: &mut Communicator<'_>,
    scheduler: &Scheduler<'_>,
) -> Result<(HashMap<Reading, Lease>, u64), Error> {
    let mut wishes = Vec::new();
    for line in 0..scheduler.local.lines.len() {
        let Some((above, ids)) = scheduler.inputs(line) else { continue };
        for (step, id) in (0..).zip(ids).filter(|&(_, id)| above.rank(id) != scheduler.rank) {
            let reading = Reading { line: line as u32, step };
            wishes.push((
                above.rank(id),
                Wish { reading, block: id.tag(), reader: scheduler.rank.into() },
            ));
        }
    }

    let mut publications = Vec::new();
    let mut grants = Vec::new();
    let mut published_bytes = 0;
    for Wish { reading, block, reader } in comm.exchange(wishes)? {
        let packed =
            scheduler.read(BlockId::from_tag(block)).ok_or_else(|| Error::stray("a request"))?;
        published_bytes += packed.len() as u64;
        let published = Published::new(comm.port, packed)?;
        grants.push((reader as u32, Grant { reading, handle: published.handle() }));
        publications.push(published);
    }

    let mut started = Vec::new();
    for Grant { reading, handle } in comm.exchange(grants)? {
        started.push((reading, Lease::start(comm.port, handle)?));
    }
    let mut leases = HashMap::new();
    for (reading, lease) in started {
        leases.insert(reading, lease.wait(comm.port)?);
    }
    // From here on, only the leases keep the blocks.
    comm.barrier()?;
    drop(publications);
    Ok((leases, published_bytes))
}
