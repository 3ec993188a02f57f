//! The communicators that a rank's ports share, and their right to call MPI.

use std::sync::Arc;

use fabric_contract::Lane;
use mpi::ffi::{self, MPI_Comm};
use mpi::traits::Communicator;

use crate::guest::{Guest, Permit};
use crate::status::call;

const LANES: u32 = 4;

/// On what terms MPI may be called.
pub(crate) enum Lease {
    /// This crate has started MPI, and does not end it while this is held.
    Own { _hold: Arc<()> },
    /// The program has, and may end it at any time.
    Guest(Guest),
}

pub(crate) struct Communicators {
    /// By the receiving port, then the lane.
    copies: Vec<MPI_Comm>,
    lease: Lease,
}

// SAFETY: these are only handles, and each use of MPI is made under `permit`.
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

    /// Fails unless this thread may call MPI now. It then may for as long as it holds the result.
    #[inline]
    pub(crate) fn permit(&self) -> Result<Option<Permit>, String> {
        match &self.lease {
            Lease::Own { .. } => Ok(None),
            Lease::Guest(guest) => guest.permit().map(Some),
        }
    }
}

impl Drop for Communicators {
    fn drop(&mut self) {
        if let Ok(_permit) = self.permit() {
            // SAFETY: MPI may be called, and every endpoint has closed with no request active.
            self.copies.iter_mut().for_each(|copy| _ = unsafe { ffi::MPI_Comm_free(copy) });
        }
    }
}
