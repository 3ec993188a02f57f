//! The wildcard receives of packets.
//!
//! Each is a persistent request, since the same buffers are posted again and again. They match in the order in which they
//! were started, so only the oldest is tested.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::mem::MaybeUninit;

use fabric_contract::{Completion, Span};
use mpi::ffi::{self, MPI_Comm, MPI_Request};

use crate::status::call;

struct Persistent {
    request: MPI_Request,
    buffer: (*mut u8, usize),
}

#[derive(Default)]
pub(crate) struct Wildcards {
    /// By operation.
    made: Vec<Option<Persistent>>,
    /// The active requests, oldest first, with their operations.
    active: VecDeque<(MPI_Request, u32)>,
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
        let mut request = match self.made.get(op as usize) {
            Some(Some(made)) if made.buffer == (span.start, span.len) => made.request,
            // SAFETY: the caller's duty.
            _ => unsafe { self.make(op, span, communicator) }?,
        };
        // SAFETY: the operation is not pending, so its request is inactive.
        unsafe { call!(MPI_Start(&mut request)) }?;
        // Open MPI may put a new request in the place of one that it has not finished with.
        self.made[op as usize] = Some(Persistent { request, buffer: (span.start, span.len) });
        self.active.push_back((request, op));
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
    ) -> Result<MPI_Request, String> {
        self.made.resize_with(self.made.len().max(op as usize + 1), || None);
        // SAFETY: the caller's duty, and the operation's last request is inactive.
        unsafe {
            if let Some(mut old) = self.made[op as usize].take() {
                call!(MPI_Request_free(&mut old.request))?;
            }
            let start = span.start.cast();
            let len = span.len as c_int;
            let source = ffi::RSMPI_ANY_SOURCE;
            let mut request = ffi::RSMPI_REQUEST_NULL;
            call!(MPI_Recv_init(
                start,
                len,
                ffi::RSMPI_UINT8_T,
                source,
                0,
                communicator,
                &mut request
            ))?;
            Ok(request)
        }
    }

    /// Takes the packets that have arrived. A test that fails would delay a lone packet, so more than one is looked for
    /// only in a stream of them.
    ///
    /// # Safety
    /// MPI may be called.
    #[inline(always)]
    pub(crate) unsafe fn test(&mut self, completions: &mut Vec<Completion>) -> Result<(), String> {
        const STREAM: u32 = 8;
        while let Some((request, op)) = self.active.front_mut() {
            let mut done = 0;
            let mut status = MaybeUninit::uninit();
            let mut len = 0;
            // SAFETY: the request is active.
            unsafe { call!(MPI_Test(request, &mut done, status.as_mut_ptr())) }?;
            if done == 0 {
                self.streak = 0;
                break;
            }
            // SAFETY: the status is that of a completed receive.
            unsafe { ffi::MPI_Get_count(status.as_ptr(), ffi::RSMPI_UINT8_T, &mut len) };
            completions.push(Completion::received(*op, 0, len as usize));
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
            self.active.drain(..).all(|(mut request, _)| cancel(&mut request))
                && self
                    .made
                    .drain(..)
                    .flatten()
                    .all(|mut made| ffi::MPI_Request_free(&mut made.request) == 0)
        }
    }
}
