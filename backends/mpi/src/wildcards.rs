//! The wildcard receives of packets.
//!
//! They are a ring of persistent requests, and never complete as operations. They match in the order in which they were started, so
//! only the oldest is tested. Its packet is lent where it has landed, and its request is started again when the next is asked for.

use std::ffi::c_int;
use std::mem::MaybeUninit;

use fabric_contract::Span;
use mpi::ffi::{self, MPI_Comm, MPI_Request};

use crate::status::call;

struct Persistent {
    /// MPI may replace a request that is started, so each handle is kept only here.
    request: MPI_Request,
    buffer: *const u8,
}

#[derive(Default)]
pub(crate) struct Wildcards {
    /// It is emptied if a call fails, since MPI may then have freed a request.
    ring: Vec<Persistent>,
    oldest: usize,
    /// Whether the oldest request has ended, and its packet is lent. All others are active.
    is_lent: bool,
    has_failed: bool,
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
    /// Adds a buffer to the ring, as its newest.
    ///
    /// # Safety
    /// MPI may be called. The buffer is the ring's until it has closed.
    #[cold]
    pub(crate) unsafe fn add(
        &mut self,
        span: Span<()>,
        communicator: MPI_Comm,
    ) -> Result<(), String> {
        // SAFETY: the caller's duty.
        let request = unsafe {
            let mut request = ffi::RSMPI_REQUEST_NULL;
            call!(MPI_Recv_init(
                span.start.cast(),
                span.len as c_int,
                ffi::RSMPI_UINT8_T,
                ffi::RSMPI_ANY_SOURCE,
                0,
                communicator,
                &mut request
            ))?;
            call!(MPI_Start(&mut request))?;
            request
        };
        self.ring.rotate_left(std::mem::take(&mut self.oldest));
        self.ring.push(Persistent { request, buffer: span.start });
        Ok(())
    }

    pub(crate) fn is_active(&self) -> bool {
        !self.ring.is_empty()
    }

    /// The next packet, if it has arrived. It stays until this is called again.
    ///
    /// # Safety
    /// MPI may be called.
    #[inline(always)]
    pub(crate) unsafe fn lend(&mut self) -> Result<Option<*const [u8]>, String> {
        if std::mem::take(&mut self.is_lent) {
            // SAFETY: that request has ended, and its packet's loan ends with this call.
            unsafe { call!(MPI_Start(&mut self.ring[self.oldest].request)) }?;
            self.oldest = if self.oldest + 1 < self.ring.len() { self.oldest + 1 } else { 0 };
        }
        let Some(oldest) = self.ring.get_mut(self.oldest) else { return Ok(None) };
        let mut done = 0;
        let mut status = MaybeUninit::uninit();
        // SAFETY: the request is active.
        unsafe { call!(MPI_Test(&mut oldest.request, &mut done, status.as_mut_ptr())) }?;
        if done == 0 {
            return Ok(None);
        }
        let mut len = 0;
        // SAFETY: the status is that of a completed receive.
        unsafe { ffi::MPI_Get_count(status.as_ptr(), ffi::RSMPI_UINT8_T, &mut len) };
        self.is_lent = true;
        Ok(Some(std::ptr::slice_from_raw_parts(oldest.buffer, len as usize)))
    }

    /// Gives up every request, after an error of `lend`. Their buffers never come back.
    #[cold]
    pub(crate) fn abandon(&mut self) {
        *self = Self { has_failed: true, ..Self::default() };
    }

    /// Cancels and frees every request. Returns whether MPI has let go of the buffers.
    ///
    /// # Safety
    /// MPI may be called.
    pub(crate) unsafe fn close(&mut self) -> bool {
        let inactive = std::mem::take(&mut self.is_lent).then_some(self.oldest);
        // SAFETY: the caller's duty. A request is freed only once it is inactive.
        let end = |(place, mut made): (usize, Persistent)| unsafe {
            (inactive == Some(place) || cancel(&mut made.request))
                && call!(MPI_Request_free(&mut made.request)).is_ok()
        };
        self.ring.drain(..).enumerate().all(end) && !self.has_failed
    }
}
