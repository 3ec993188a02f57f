//! The communicators that a rank's ports share, and their right to call MPI.

use std::sync::Arc;
use std::thread::ThreadId;

use fabric_transport::backend::Lane;
use mpi::ffi::{self, MPI_Comm};
use mpi::traits::Communicator;

use crate::status::call;

const LANES: u32 = 4;

/// On what terms MPI may be called.
pub(crate) enum Lease {
    /// This crate has started MPI, and does not end it while this is held.
    Own { _hold: Arc<()> },
    /// The program has, and may end it at any time. It may allow one thread only.
    Guest { thread: Option<ThreadId> },
}

pub(crate) struct Communicators {
    /// By the receiving port, then the lane.
    copies: Vec<MPI_Comm>,
    lease: Lease,
}

// SAFETY: these are only handles, and `check` guards each use of MPI.
unsafe impl Send for Communicators {}
// SAFETY: as for `Send`.
unsafe impl Sync for Communicators {}

impl Communicators {
    pub(crate) fn new(
        original: &impl Communicator,
        ports: u32,
        lease: Lease,
    ) -> Result<Self, String> {
        let mut this = Self { copies: Vec::new(), lease };
        this.check()?;
        for _ in 0..ports * LANES {
            let mut copy = original.as_raw();
            // SAFETY: MPI is running, and every rank makes the same calls.
            unsafe {
                call!(MPI_Comm_dup(original.as_raw(), &mut copy))?;
                this.copies.push(copy);
                call!(MPI_Comm_set_errhandler(copy, ffi::RSMPI_ERRORS_RETURN))?;
            }
        }
        Ok(this)
    }

    #[inline]
    pub(crate) fn get(&self, port: u32, lane: Lane) -> MPI_Comm {
        self.copies[(port * LANES + lane as u32) as usize]
    }

    /// Fails unless this thread may call MPI now.
    #[inline]
    pub(crate) fn check(&self) -> Result<(), String> {
        let Lease::Guest { thread } = self.lease else { return Ok(()) };
        let mut ended = 0;
        // SAFETY: any thread may ask this, at any time.
        unsafe { ffi::MPI_Finalized(&mut ended) };
        if ended != 0 {
            Err("MPI was ended before this port was closed".into())
        } else if thread.is_some_and(|thread| thread != std::thread::current().id()) {
            Err("without MPI_THREAD_MULTIPLE, a port stays on the thread that opened it".into())
        } else {
            Ok(())
        }
    }
}

impl Drop for Communicators {
    fn drop(&mut self) {
        if self.check().is_ok() {
            // SAFETY: MPI may be called, and every endpoint has closed with no request active.
            self.copies.iter_mut().for_each(|copy| _ = unsafe { ffi::MPI_Comm_free(copy) });
        }
    }
}
