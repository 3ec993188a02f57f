//! What the program's calls on remote memory do at its port.

use std::collections::VecDeque;

use std::sync::atomic::{Ordering, fence};

use super::operations::Errand;
use super::{Ask, OFFSET_BITS, RemoteAddress};
use crate::engine::driver::Driver;
use crate::engine::operations::{Claim, Claimant, Claimed, Goal, OperationId, Outcome};
use crate::link::{AreaId, LentPart, Local, Publication};
use fabric_contract::copying::copy_out;
use fabric_contract::{Access, Fabric, Fault, Operands, Support};

use super::Handle;
use crate::{Buffer, Shared};

/// A slice that the fabric cannot use where it lies is copied in chunks of this size. It is also the size of the
/// buffers that emulated puts land in.
const CHUNK_BYTES: usize = 64 << 10;
/// A get into such a slice has so many chunks under way.
const CHUNKS_AHEAD: usize = 8;

/// What has become of an atomic access.
pub(crate) enum Atomic {
    Found(u64),
    /// The caller claims or awaits this.
    UnderWay(OperationId),
}

/// A [`Driver`] on any back end. A fault is final.
pub(crate) trait RemoteAccess {
    /// The id of the next window.
    fn next_window(&self) -> u32;
    /// Reserves this port's part of that window, or says why it cannot.
    fn map_window(&mut self, len: usize) -> Result<(), String>;
    /// Opens it to the fabric. Returns what peers attach with, which is empty if they must ask.
    fn expose_window(&mut self, id: u32) -> Result<Vec<u8>, Fault>;
    fn add_area(&mut self, peer: u32, len: usize, key: &[u8]) -> AreaId;
    /// See [`Link::lend_window`](crate::link::Link::lend_window).
    fn lend_window(&mut self, id: u32) -> LentPart;
    fn remove_area(&mut self, area: AreaId);
    fn close_window(&mut self, id: u32);
    fn sync_window(&mut self, id: u32) -> Result<(), Fault>;

    fn publish(&mut self, me: u32, bytes: Shared) -> Result<(Claim, Handle), Fault>;
    fn start_lease(&mut self, handle: Handle) -> Result<Claim, Fault>;

    /// `shared` is the same bytes, if they lie in a pool.
    fn start_put(
        &mut self,
        place: RemoteAddress,
        bytes: &[u8],
        shared: Option<&Shared>,
    ) -> Result<(), Fault>;
    /// Fills `bytes` at once, and says so, if that needs no operation.
    fn try_get(&mut self, place: RemoteAddress, bytes: &mut [u8]) -> Result<bool, Fault>;
    /// Follows a `try_get` that has declined.
    fn start_get(&mut self, place: RemoteAddress, buffer: Buffer) -> Result<Claim, Fault>;
    fn get(&mut self, place: RemoteAddress, bytes: &mut [u8]) -> Result<(), Fault>;
    fn start_atomic(
        &mut self,
        access: Access,
        place: RemoteAddress,
        operands: Operands,
    ) -> Result<Atomic, Fault>;

    fn await_outcome(&mut self, key: usize) -> Result<Outcome, Fault>;
    /// Waits until every access of this port has taken effect.
    fn flush(&mut self) -> Result<(), Fault>;
    /// Fails if a member of the windows is lost.
    fn check_windows(&self) -> Result<(), Fault>;
    /// An operation that ends when every access has taken effect, unless that is now.
    fn start_flush(&mut self) -> Option<OperationId>;
}

impl<B: Fabric> Driver<B> {
    /// The span of an atomic access.
    pub(super) fn operands(&mut self, operand: u64, expected: u64) -> Result<Buffer, Fault> {
        let mut span = self.protocol.scratch(size_of::<Operands>())?;
        span.copy_from_slice(bytemuck::bytes_of(&Operands { operand, expected, found: 0 }));
        Ok(span)
    }

    /// A put to an area that is not yet known to be mapped.
    #[inline(never)]
    fn put_apart(
        &mut self,
        place: RemoteAddress,
        bytes: &[u8],
        shared: Option<&Shared>,
    ) -> Result<(), Fault> {
        self.attach(place)?;
        if self.link.put_mapped(place.area, place.offset, bytes) {
            return Ok(());
        }
        let is_whole = shared.is_some() && self.support(Access::Put, place) != Support::Emulated;
        let chunk_bytes = if is_whole { bytes.len().max(1) } else { CHUNK_BYTES };
        for (index, chunk) in bytes.chunks(chunk_bytes).enumerate() {
            let start = index * chunk_bytes;
            let source = match shared {
                Some(shared) => shared.slice(start..start + chunk.len()),
                None => {
                    let mut copy = self.protocol.scratch(chunk.len())?;
                    copy.copy_from_slice(chunk);
                    copy.freeze()
                }
            };
            self.start_access(
                RemoteAddress { offset: place.offset + start, ..place },
                Local::Source(source),
            )?;
        }
        Ok(())
    }

    #[inline(never)]
    fn get_in_chunks(&mut self, place: RemoteAddress, bytes: &mut [u8]) -> Result<(), Fault> {
        let len = bytes.len();
        let mut unasked = (0..len).step_by(CHUNK_BYTES);
        let mut keys = VecDeque::new();
        for chunk in bytes.chunks_mut(CHUNK_BYTES) {
            for start in unasked.by_ref().take(CHUNKS_AHEAD - keys.len()) {
                let buffer = self.protocol.scratch(CHUNK_BYTES.min(len - start))?;
                let part = RemoteAddress { offset: place.offset + start, ..place };
                keys.push_back(self.start_access(part, Local::Buffer(Access::Get, buffer))?);
            }
            let key = keys.pop_front().expect("every chunk is asked for");
            let outcome = self.await_outcome(key).inspect_err(|_| {
                keys.drain(..)
                    .for_each(|key| self.services.operations.hand_to(key, Claimant::Nobody))
            });
            let Outcome::Buffer(buffer) = outcome? else {
                unreachable!("a get ends with its buffer")
            };
            copy_out(chunk, &buffer);
        }
        // A single chunk has been checked as it came.
        if len > CHUNK_BYTES { self.check_published(place, bytes) } else { Ok(()) }
    }
}

impl<B: Fabric> RemoteAccess for Driver<B> {
    fn next_window(&self) -> u32 {
        self.link.next_window()
    }

    fn map_window(&mut self, len: usize) -> Result<(), String> {
        if len as u64 >= 1 << OFFSET_BITS {
            return Err("a member's part must be below 1 TiB".into());
        }
        self.link.map_window(len)
    }

    fn expose_window(&mut self, id: u32) -> Result<Vec<u8>, Fault> {
        if self.remote.support.put == Support::Emulated {
            Ok(Vec::new())
        } else {
            self.link.expose_window(id)
        }
    }

    fn add_area(&mut self, peer: u32, len: usize, key: &[u8]) -> AreaId {
        self.link.add_area(peer, len, key)
    }

    fn lend_window(&mut self, id: u32) -> LentPart {
        self.link.lend_window(id)
    }

    fn remove_area(&mut self, area: AreaId) {
        self.link.remove_area(area);
    }

    fn sync_window(&mut self, id: u32) -> Result<(), Fault> {
        self.link.sync_window(id)
    }

    fn close_window(&mut self, id: u32) {
        self.link.close_window(id);
    }

    fn publish(&mut self, me: u32, bytes: Shared) -> Result<(Claim, Handle), Fault> {
        self.handle_drops()?;
        let is_native = self.remote.support.published != Support::Emulated;
        let key = if is_native { self.link.export(&bytes)? } else { Vec::new() };
        self.remote.nonce = self.remote.nonce.wrapping_add(1);
        let nonce = self.remote.nonce;
        let sum = self.protocol.checksum(&bytes);
        let publication = Publication { bytes, nonce: Some(nonce), leases: Vec::new(), sum, key };
        let id = self.link.publications().insert(publication);
        Ok((
            self.claim(Claimed::Publication(id)),
            Handle { nonce, owner: me, publication: id as u32 },
        ))
    }

    fn start_lease(
        &mut self,
        Handle { nonce, owner, publication }: Handle,
    ) -> Result<Claim, Fault> {
        let key = self.begin_operation(owner, Errand::Lease { publication })?;
        self.ask(key, Ask::Lease { publication, nonce }.into_request())?;
        Ok(self.claim(Claimed::Operation(key)))
    }

    #[inline(always)]
    fn start_put(
        &mut self,
        place: RemoteAddress,
        bytes: &[u8],
        shared: Option<&Shared>,
    ) -> Result<(), Fault> {
        self.keep_up(None)?;
        self.check_reachable(place)?;
        if self.link.put_mapped(place.area, place.offset, bytes) {
            return Ok(());
        }
        self.put_apart(place, bytes, shared)
    }

    #[inline(always)]
    fn try_get(&mut self, place: RemoteAddress, bytes: &mut [u8]) -> Result<bool, Fault> {
        self.keep_up(None)?;
        self.check_reachable(place)?;
        if !self.link.get_mapped(place.area, place.offset, bytes) {
            self.attach(place)?;
            if !self.link.get_mapped(place.area, place.offset, bytes) {
                return Ok(bytes.is_empty());
            }
        }
        fence(Ordering::Acquire);
        self.check_published(place, bytes).map(|()| true)
    }

    fn start_get(&mut self, place: RemoteAddress, buffer: Buffer) -> Result<Claim, Fault> {
        let key = self.start_access(place, Local::Buffer(Access::Get, buffer))?;
        Ok(self.claim(Claimed::Operation(key)))
    }

    #[inline(always)]
    fn get(&mut self, place: RemoteAddress, bytes: &mut [u8]) -> Result<(), Fault> {
        if self.try_get(place, bytes)? { Ok(()) } else { self.get_in_chunks(place, bytes) }
    }

    fn start_atomic(
        &mut self,
        access: Access,
        place: RemoteAddress,
        operands: Operands,
    ) -> Result<Atomic, Fault> {
        self.keep_up(None)?;
        self.check_reachable(place)?;
        self.attach(place)?;
        if self.remote.has_cpu_atomics
            && let Some(found) = self.link.atomic_mapped(access, place.area, place.offset, operands)
        {
            return Ok(Atomic::Found(found));
        }
        let span = self.operands(operands.operand, operands.expected)?;
        self.start_access(place, Local::Buffer(access, span)).map(Atomic::UnderWay)
    }

    fn await_outcome(&mut self, key: usize) -> Result<Outcome, Fault> {
        self.await_remote(|driver| driver.services.operations.has_ended(key))?;
        let outcome = self.services.operations.take(key);
        if let Outcome::Failed(error) = &outcome
            && let Some(lost) = self.protocol.outlived_in(error)
        {
            return Err(self.protocol.fault_of(lost));
        }
        Ok(outcome)
    }

    #[inline(always)]
    fn check_windows(&self) -> Result<(), Fault> {
        self.protocol.losses().after(0).map_or(Ok(()), |lost| Err(self.protocol.fault_of(lost)))
    }

    fn start_flush(&mut self) -> Option<OperationId> {
        fence(Ordering::SeqCst);
        let flush =
            (self.protocol.accesses() > 0).then(|| self.services.operations.start(Goal::Flush));
        flush.inspect(|&flush| self.remote.flushes.push(flush))
    }

    #[inline(always)]
    fn flush(&mut self) -> Result<(), Fault> {
        // Copies into mapped memory may still be in this core's store buffer.
        fence(Ordering::SeqCst);
        self.await_remote(|driver| driver.protocol.accesses() == 0)
    }
}
