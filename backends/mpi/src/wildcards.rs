//! The wildcard receives of packets.
//!
//! Each is a persistent request, since the same buffers are posted again and again. They match in the order in which they
//! were started, so only the oldest is tested.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ptr::null_mut;

use fabric_contract::{Completion, Span};
use mpi::ffi::{self, MPI_Comm, MPI_Request};

use crate::status::call;

struct Persistent {
    request: MPI_Request,
    /// It is null while there is no request that may be used.
    buffer: (*mut u8, usize),
}

impl Persistent {
    /// # Safety
    /// MPI may be called, and the request is inactive.
    unsafe fn free(&mut self) -> Result<(), String> {
        if std::mem::replace(&mut self.buffer.0, null_mut()).is_null() {
            return Ok(());
        }
        // SAFETY: the caller's duty.
        unsafe { call!(MPI_Request_free(&mut self.request)) }
    }
}

#[derive(Default)]
pub(crate) struct Wildcards {
    /// By operation. MPI may free a request that has failed, or replace one that is started, so each handle is kept only here.
    made: Vec<Persistent>,
    /// The operations whose requests are active, oldest first.
    active: VecDeque<u32>,
    /// The tests in a row that have found a packet.
    streak: u32,
}

/// Cancels a receive and waits for it. Returns whether that has worked.
///
/// # Safety
/// MPI may be called, and the request is an active receive.
pub(crate) unsafe fn cancel(request: &mut MPI_Request) -> bool {
    // SAFETY: the caller's duty.
    unsafe {
        ffi::MPI_Cancel(request) == 0 && ffi::MPI_Wait(request, ffi::RSMPI_STATUS_IGNORE) == 0
    }
}

impl Wildcards {
    /// # Safety
    /// As for `Fabric::receive`, and MPI may be called.
    #[inline(always)]
    pub(crate) unsafe fn post(
        &mut self,
        op: u32,
        span: Span<()>,
        communicator: MPI_Comm,
    ) -> Result<(), String> {
        let is_made = |made: &Persistent| made.buffer == (span.start, span.len);
        // SAFETY: the caller's duty. The operation is not pending, so its request is inactive.
        unsafe {
            if !self.made.get(op as usize).is_some_and(is_made) {
                self.make(op, span, communicator)?;
            }
            call!(MPI_Start(&mut self.made[op as usize].request))?;
        }
        self.active.push_back(op);
        Ok(())
    }

    /// # Safety
    /// As for `post`.
    #[cold]
    unsafe fn make(
        &mut self,
        op: u32,
        span: Span<()>,
        communicator: MPI_Comm,
    ) -> Result<(), String> {
        // SAFETY: the caller's duty, and the operation's last request is inactive.
        unsafe {
            let unmade =
                || Persistent { request: ffi::RSMPI_REQUEST_NULL, buffer: (null_mut(), 0) };
            self.made.resize_with(self.made.len().max(op as usize + 1), unmade);
            let made = &mut self.made[op as usize];
            made.free()?;
            let start = span.start.cast();
            let len = span.len as c_int;
            let source = ffi::RSMPI_ANY_SOURCE;
            call!(MPI_Recv_init(
                start,
                len,
                ffi::RSMPI_UINT8_T,
                source,
                0,
                communicator,
                &mut made.request
            ))?;
            made.buffer = (span.start, span.len);
        }
        Ok(())
    }

    pub(crate) fn is_active(&self) -> bool {
        !self.active.is_empty()
    }

    /// Takes the packets that have arrived. A test that fails would delay a lone packet, so more than one is looked for
    /// only in a stream of them.
    ///
    /// # Safety
    /// MPI may be called.
    #[inline(always)]
    pub(crate) unsafe fn test(&mut self, completions: &mut Vec<Completion>) -> Result<(), String> {
        const STREAM: u32 = 8;
        while let Some(&op) = self.active.front() {
            let made = &mut self.made[op as usize];
            let mut done = 0;
            let mut status = MaybeUninit::uninit();
            let mut len = 0;
            // SAFETY: the request is active.
            let tested =
                unsafe { call!(MPI_Test(&mut made.request, &mut done, status.as_mut_ptr())) };
            if let Err(cause) = tested {
                // The port fails, and never gets this buffer back.
                made.buffer.0 = null_mut();
                self.active.pop_front();
                return Err(cause);
            }
            if done == 0 {
                self.streak = 0;
                break;
            }
            // SAFETY: the status is that of a completed receive.
            unsafe { ffi::MPI_Get_count(status.as_ptr(), ffi::RSMPI_UINT8_T, &mut len) };
            completions.push(Completion::received(op, 0, len as usize));
            self.active.pop_front();
            self.streak += 1;
            if self.streak < STREAM {
                break;
            }
        }
        Ok(())
    }

    /// Cancels and frees every request. Returns whether MPI has let go of the buffers.
    ///
    /// # Safety
    /// MPI may be called.
    pub(crate) unsafe fn close(&mut self) -> bool {
        // SAFETY: the caller's duty. A request is freed only once it is inactive.
        unsafe {
            self.active.drain(..).all(|op| cancel(&mut self.made[op as usize].request))
                && self.made.iter_mut().all(|made| made.free().is_ok())
        }
    }
}
