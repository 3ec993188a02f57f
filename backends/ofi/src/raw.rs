//! libfabric with none of the protocol, as the baseline of benchmarks.

use std::ffi::c_void;
use std::ops::Range;

use fabric_launch::Place;
use fabric_transport::backend::{Pending, RAW_PENDING, Raw, RawMemory, raw_bits};
use fabric_transport::{Config, Error};
use ofi_sys::*;

use crate::provider;
use crate::resources::{FI_ADDR_UNSPEC, Resources};
use crate::status::check;

/// Tagged messages on an endpoint of the provider that a port would use.
pub struct RawEndpoint {
    resources: Resources,
    memory: RawMemory,
    descriptor: *mut c_void,
    rank: u32,
    matches_backlog: bool,
    addresses: Vec<(Vec<u8>, fi_addr_t)>,
    free_contexts: Vec<*mut c_void>,
    entries: [fi_cq_tagged_entry; 64],
}

impl RawEndpoint {
    /// Opens an endpoint beside the rank's ports.
    pub fn new(mut memory: RawMemory, config: &Config, place: Place) -> Result<Self, Error> {
        let info = provider::choose(config, place, 0)?.ports.swap_remove(0);
        let mut roomy = config.clone();
        roomy.max_requests = 2 * RAW_PENDING;
        let mut resources = Resources::new(&info, &roomy, place, false)?;
        let (start, len) = (memory.start(&(0..0)), memory.bytes().len());
        // SAFETY: `resources` is dropped before `memory`.
        let descriptor =
            unsafe { resources.register(start, len) }.map_err(Error::Fabric)?.descriptor;
        let free_contexts =
            (0..2 * RAW_PENDING as u32).map(|op| resources.contexts.of(op).cast()).collect();
        let (rank, entries) = (place.rank, [Default::default(); 64]);
        Ok(Self {
            resources,
            memory,
            descriptor,
            rank,
            matches_backlog: !info.quirks().mismatches_unexpected,
            addresses: Vec::new(),
            free_contexts,
            entries,
        })
    }

    /// Calls `post` until the provider has room.
    #[inline]
    fn insist(&mut self, mut post: impl FnMut() -> isize) -> Result<(), String> {
        for tries in 1u32.. {
            match post() {
                again if again == -(FI_EAGAIN as isize) => self.progress().map(drop)?,
                code => return check("a post", code),
            }
            if tries > 100 {
                std::thread::yield_now();
            }
        }
        Err("the provider never had room".into())
    }
}

impl Raw for RawEndpoint {
    fn address(&self) -> Vec<u8> {
        self.resources.address().unwrap_or_default()
    }

    fn set_addresses(&mut self, addresses: Vec<Vec<u8>>) {
        self.addresses = addresses.into_iter().map(|address| (address, FI_ADDR_UNSPEC)).collect();
    }

    fn send(&mut self, peer: u32, tag: u32, bytes: Range<usize>) -> Result<(), String> {
        let (address, to) = &mut self.addresses[peer as usize];
        if *to == FI_ADDR_UNSPEC {
            *to = self.resources.insert(address)?;
        }
        let (to, endpoint, descriptor) = (*to, self.resources.endpoint, self.descriptor);
        let (start, len, bits) =
            (self.memory.start(&bytes).cast(), bytes.len(), raw_bits(Some(self.rank), tag).0);
        // SAFETY: the memory is out of reach while the send is counted as pending, and its context is free.
        unsafe {
            if len <= self.resources.inject_bytes {
                return self.insist(|| fi_tinject(endpoint, start, len, to, bits));
            }
            let context = self.free_contexts.pop().ok_or("too much is pending")?;
            self.memory.pending().sends += 1;
            self.insist(|| fi_tsend(endpoint, start, len, descriptor, to, bits, context))
        }
    }

    fn receive(&mut self, peer: Option<u32>, tag: u32, bytes: Range<usize>) -> Result<(), String> {
        let (endpoint, descriptor, (bits, ignore)) =
            (self.resources.endpoint, self.descriptor, raw_bits(peer, tag));
        let (start, context) = (
            self.memory.start(&bytes).cast(),
            self.free_contexts.pop().ok_or("too much is pending")?,
        );
        // SAFETY: as for a send.
        unsafe {
            self.memory.pending().receives += 1;
            self.insist(|| {
                fi_trecv(
                    endpoint,
                    start,
                    bytes.len(),
                    descriptor,
                    FI_ADDR_UNSPEC,
                    bits,
                    ignore,
                    context,
                )
            })
        }
    }

    fn matches_backlog(&self) -> bool {
        self.matches_backlog
    }

    fn progress(&mut self) -> Result<Pending, String> {
        // SAFETY: the entries are room for that many, and each ends one counted operation.
        unsafe {
            let count = fi_cq_read(
                self.resources.queue,
                self.entries.as_mut_ptr().cast(),
                self.entries.len(),
            );
            let pending = self.memory.pending();
            if count != -(FI_EAGAIN as isize) {
                check("fi_cq_read", count)?;
                for entry in &self.entries[..count as usize] {
                    *(if entry.flags & u64::from(FI_RECV) != 0 {
                        &mut pending.receives
                    } else {
                        &mut pending.sends
                    }) -= 1;
                    self.free_contexts.push(entry.op_context);
                }
            }
            Ok(*pending)
        }
    }

    fn memory(&mut self) -> &mut RawMemory {
        &mut self.memory
    }
}
