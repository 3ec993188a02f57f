//! What the program's calls on remote memory do at its port.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use super::operations::Purpose;
use super::{Ask, Claim, Claimed, OFFSET_BITS, Outcome, Place};
use crate::backend::{Access, Backend, Fault, Operands, Support};
use crate::link::{AreaId, Loan, Local, Publication};
use crate::port::driver::Driver;
use crate::protocol::Caller;
use crate::waker::Notifier;
use crate::{Buffer, Handle, Shared};

/// A slice that the fabric cannot use where it lies is copied in chunks of this size. It is also the size of the
/// buffers that emulated puts land in.
const CHUNK_BYTES: usize = 64 << 10;
/// A get into such a slice has so many chunks under way.
const CHUNKS_AHEAD: usize = 8;

/// A [`Driver`] on any back end. A fault is final.
pub(crate) trait Reach {
    /// What tells this port from others.
    fn notifier(&self) -> &Arc<Notifier>;

    /// The id of the next window.
    fn next_window(&self) -> u32;
    /// Reserves this port's part of that window, or says why it cannot.
    fn map_window(&mut self, len: usize) -> Result<(), String>;
    /// Opens it to the fabric. Returns what peers attach with, which is empty if they must ask.
    fn expose_window(&mut self, id: u32) -> Result<Vec<u8>, Fault>;
    fn add_area(&mut self, peer: u32, len: usize, key: &[u8]) -> AreaId;
    /// See [`Link::lend_window`](crate::link::Link::lend_window).
    fn lend_window(&mut self, id: u32) -> Loan;
    fn remove_area(&mut self, area: AreaId);
    fn close_window(&mut self, id: u32);

    fn publish(&mut self, me: u32, bytes: Shared) -> Result<(Claim, Handle), Fault>;
    fn start_lease(&mut self, handle: Handle) -> Result<Claim, Fault>;

    /// `shared` is the same bytes, if they lie in a pool.
    fn start_put(
        &mut self,
        place: Place,
        bytes: &[u8],
        shared: Option<&Shared>,
    ) -> Result<(), Fault>;
    /// Fills `bytes` at once, and says so, if that needs no operation.
    fn try_get(&mut self, place: Place, bytes: &mut [u8]) -> Result<bool, Fault>;
    /// Follows a `try_get` that has declined.
    fn start_get(&mut self, place: Place, buffer: Buffer) -> Result<Claim, Fault>;
    fn get(&mut self, place: Place, bytes: &mut [u8]) -> Result<(), Fault>;
    /// Returns the key of the operation, which the caller claims or awaits.
    fn start_atomic(
        &mut self,
        access: Access,
        place: Place,
        operands: Operands,
    ) -> Result<usize, Fault>;

    fn has_ended(&mut self, key: usize) -> Result<bool, Fault>;
    fn await_outcome(&mut self, key: usize) -> Result<Outcome, Fault>;
    /// Waits until every access of this port has taken effect.
    fn flush(&mut self) -> Result<(), Fault>;
}

impl<B: Backend> Driver<B> {
    /// Accesses that end at once never poll. This polls if the clock has moved, which keeps the port alive and notices
    /// dead peers, however rare the accesses are.
    #[inline(always)]
    fn stay_alive(&mut self) -> Result<(), Fault> {
        if self.link.coarse_clock() == self.coarse_clock { Ok(()) } else { self.catch_up() }
    }

    #[inline(never)]
    fn catch_up(&mut self) -> Result<(), Fault> {
        self.absorb()?;
        self.keep_up(Caller::Background)
    }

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
        place: Place,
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
                Place { offset: place.offset + start, ..place },
                Local::Source(source),
            )?;
        }
        Ok(())
    }

    #[inline(never)]
    fn get_in_chunks(&mut self, place: Place, bytes: &mut [u8]) -> Result<(), Fault> {
        let len = bytes.len();
        let mut unasked = (0..len).step_by(CHUNK_BYTES);
        let mut keys = VecDeque::new();
        for chunk in bytes.chunks_mut(CHUNK_BYTES) {
            for start in unasked.by_ref().take(CHUNKS_AHEAD - keys.len()) {
                let buffer = self.protocol.scratch(CHUNK_BYTES.min(len - start))?;
                let part = Place { offset: place.offset + start, ..place };
                keys.push_back(self.start_access(part, Local::Buffer(Access::Get, buffer))?);
            }
            let key = keys.pop_front().expect("every chunk is asked for");
            let Outcome::Buffer(buffer) = self.await_outcome(key)? else {
                unreachable!("a get ends with its buffer")
            };
            crate::buffer::copy_out(chunk, &buffer);
        }
        // A single chunk has been checked as it came.
        if len > CHUNK_BYTES { self.check_published(place, bytes) } else { Ok(()) }
    }
}

impl<B: Backend> Reach for Driver<B> {
    #[inline(always)]
    fn notifier(&self) -> &Arc<Notifier> {
        &self.notifier
    }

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

    fn lend_window(&mut self, id: u32) -> Loan {
        self.link.lend_window(id)
    }

    fn remove_area(&mut self, area: AreaId) {
        self.link.remove_area(area);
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
        let publication = Publication { bytes, nonce: Some(nonce), leases: 0, sum, key };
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
        let key = self.begin_operation(owner, Purpose::Lease { publication })?;
        self.ask(key, Ask::Lease { publication, nonce }.into_request())?;
        Ok(self.claim(Claimed::Operation(key)))
    }

    #[inline(always)]
    fn start_put(
        &mut self,
        place: Place,
        bytes: &[u8],
        shared: Option<&Shared>,
    ) -> Result<(), Fault> {
        self.stay_alive()?;
        if self.link.put_mapped(place.area, place.offset, bytes) {
            return Ok(());
        }
        self.put_apart(place, bytes, shared)
    }

    #[inline(always)]
    fn try_get(&mut self, place: Place, bytes: &mut [u8]) -> Result<bool, Fault> {
        self.stay_alive()?;
        if !self.link.get_mapped(place.area, place.offset, bytes) {
            self.attach(place)?;
            if !self.link.get_mapped(place.area, place.offset, bytes) {
                return Ok(bytes.is_empty());
            }
        }
        fence(Ordering::Acquire);
        self.check_published(place, bytes).map(|()| true)
    }

    fn start_get(&mut self, place: Place, buffer: Buffer) -> Result<Claim, Fault> {
        let key = self.start_access(place, Local::Buffer(Access::Get, buffer))?;
        Ok(self.claim(Claimed::Operation(key)))
    }

    #[inline(always)]
    fn get(&mut self, place: Place, bytes: &mut [u8]) -> Result<(), Fault> {
        if self.try_get(place, bytes)? { Ok(()) } else { self.get_in_chunks(place, bytes) }
    }

    fn start_atomic(
        &mut self,
        access: Access,
        place: Place,
        operands: Operands,
    ) -> Result<usize, Fault> {
        self.stay_alive()?;
        self.attach(place)?;
        let span = self.operands(operands.operand, operands.expected)?;
        self.start_access(place, Local::Buffer(access, span))
    }

    fn has_ended(&mut self, key: usize) -> Result<bool, Fault> {
        // A program that asks again with no poll between must not wait for ever. One that looks over many need not poll for each.
        if self.remote.operations[key].watched_at == Some(self.polls) {
            self.absorb()?;
            self.keep_up(Caller::Polling)?;
            self.polls = self.polls.wrapping_add(1);
        }
        let operation = &mut self.remote.operations[key];
        operation.watched_at = operation.outcome.is_none().then_some(self.polls);
        Ok(operation.outcome.is_some())
    }

    fn await_outcome(&mut self, key: usize) -> Result<Outcome, Fault> {
        self.remote.operations[key].watched_at = None;
        self.await_remote(|driver| driver.remote.operations[key].outcome.is_some())?;
        Ok(self.remote.operations.remove(key).outcome.expect("it has been awaited"))
    }

    #[inline(always)]
    fn flush(&mut self) -> Result<(), Fault> {
        // Copies into mapped memory may still be in this core's store buffer.
        fence(Ordering::SeqCst);
        self.await_remote(|driver| driver.remote.under_way == 0)
    }
}
