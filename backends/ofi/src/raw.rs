//! libfabric with none of the protocol, as the baseline of benchmarks.

use std::ffi::c_void;
use std::ops::Range;

use fabric_contract::{
    Access, Config, Error, InFlight, RAW_PENDING, Raw, RawMemory, RemoteKey, Span, raw_bits,
};
use fabric_launch::Place;
use ofi_sys::*;

use crate::info::ATOMICS;
use crate::quirks::Quirks;
use crate::resources::{Region, Resources};
use crate::status::check;
use crate::{provider, remote};

/// Tagged messages on an endpoint of the provider that a port would use.
pub struct RawEndpoint {
    resources: Resources,
    memory: RawMemory,
    region: Region,
    has_atomics: bool,
    /// Peers write it, so it is never read here.
    window: Option<RawMemory>,
    window_bytes: usize,
    target: Option<(fi_addr_t, RemoteKey)>,
    rank: u32,
    quirks: Quirks,
    room: usize,
    addresses: Vec<(Vec<u8>, fi_addr_t)>,
    free_contexts: Vec<*mut c_void>,
    entries: [fi_cq_tagged_entry; 64],
}

impl RawEndpoint {
    /// Opens an endpoint beside the rank's ports.
    pub fn new(mut memory: RawMemory, config: &Config, place: Place) -> Result<Self, Error> {
        crate::load()?;
        let mut choice = provider::choose(config, place, 0)?;
        let asked = provider::add_remote(&mut choice, config, place, 0);
        let info = choice.ports.swap_remove(0);
        let mut roomy = config.clone();
        roomy.max_requests = 2 * RAW_PENDING;
        let mut resources = Resources::new(&info, &roomy, place, false)?;
        let start = memory.start(&(0..0));
        let len = memory.bytes().len();
        // SAFETY: `resources` is dropped before `memory`.
        let region = unsafe { resources.register(start, len) }.map_err(Error::Fabric)?;
        let free_contexts =
            (0..2 * RAW_PENDING as u32).map(|op| resources.contexts.of(op).cast()).collect();
        let has_atomics = asked == ATOMICS && remote::has_atomics(&resources);
        let rank = place.rank;
        let entries = [Default::default(); 64];
        Ok(Self {
            resources,
            memory,
            region,
            has_atomics,
            window: None,
            window_bytes: 0,
            target: None,
            rank,
            quirks: info.quirks(),
            room: info
                .receive_queue()
                .min(info.quirks().most_unexpected.unwrap_or(usize::MAX))
                .min(RAW_PENDING),
            addresses: Vec::new(),
            free_contexts,
            entries,
        })
    }

    #[inline]
    fn resolve(&mut self, peer: u32) -> Result<fi_addr_t, String> {
        let (address, resolved) = &mut self.addresses[peer as usize];
        if *resolved == FI_ADDR_UNSPEC {
            *resolved = self.resources.insert(address)?;
        }
        Ok(*resolved)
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
        let to = self.resolve(peer)?;
        let endpoint = self.resources.endpoint;
        let descriptor = self.region.descriptor;
        let start = self.memory.start(&bytes).cast();
        let len = bytes.len();
        let bits = raw_bits(Some(self.rank), tag).0;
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
        let endpoint = self.resources.endpoint;
        let descriptor = self.region.descriptor;
        let (bits, ignore) = raw_bits(peer, tag);
        let start = self.memory.start(&bytes).cast();
        let context = self.free_contexts.pop().ok_or("too much is pending")?;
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
        !self.quirks.mismatches_unexpected
    }

    fn passes_unmatched(&self) -> bool {
        !self.quirks.is_tcp
    }

    fn room(&self) -> usize {
        self.room
    }

    fn open_window(&mut self, len: usize) -> Result<Option<Vec<u8>>, String> {
        if !self.has_atomics || self.window.is_some() {
            return Ok(None);
        }
        let start = self
            .window
            .insert(RawMemory::new(len).map_err(|error| error.to_string())?)
            .start(&(0..len));
        self.window_bytes = len;
        // SAFETY: `resources` is dropped before `window`.
        let region = unsafe {
            self.resources.register_window(0, std::ptr::slice_from_raw_parts_mut(start, len))
        }?;
        Ok(Some(region.remote_key(start).pack()))
    }

    unsafe fn attach(&mut self, peer: u32, key: &[u8]) -> Result<(), String> {
        self.target =
            Some((self.resolve(peer)?, RemoteKey::unpack(key).map_err(|fault| fault.cause)?.0));
        Ok(())
    }

    fn access(&mut self, access: Access, bytes: Range<usize>) -> Result<(), String> {
        let (peer, target) = self.target.ok_or("no window is attached")?;
        let start = self.memory.start_of_access(access, &bytes, self.window_bytes);
        let span = Span { start, len: bytes.len(), registration: self.region };
        let endpoint = self.resources.endpoint;
        let context = self.free_contexts.pop().ok_or("too much is pending")?;
        // SAFETY: as for a send, and the target is in bounds.
        unsafe {
            self.memory.pending().sends += 1;
            self.insist(|| remote::post(endpoint, access, span, peer, target, context))
        }
    }

    fn flush(&mut self) -> Result<(), String> {
        while self.progress()?.sends > 0 {}
        Ok(())
    }

    fn progress(&mut self) -> Result<InFlight, String> {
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
                    *(if entry.flags & FI_RECV != 0 {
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

    fn bytes(&mut self) -> &mut [u8] {
        self.memory.bytes()
    }
}
