//! MPI windows, in one passive epoch from their making to their end.
//!
//! MPI tells that an access has taken effect only by a flush, which blocks. So accesses are posted as they come, and the
//! next progress flushes them together.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ptr::{NonNull, null_mut};

use fabric_transport::backend::{
    Access, Attachment, Exposure, Operands, RemoteKey, RemoteSupport, Support,
};
use mpi::ffi::{self, MPI_Comm, MPI_Win};

use crate::status::call;

/// Which kind of window a job gets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// None. On sockets, MPI's own emulation blocks until the target polls, and some libraries have none.
    Emulated,
    /// One whose parts all ranks map.
    Shared,
    /// One that RDMA adapters reach.
    Distributed,
}

impl Kind {
    /// All ranks call this together, and get the same answer. A window has one part a rank, so it serves one port.
    ///
    /// # Safety
    /// MPI may be called.
    pub(crate) unsafe fn choose(
        communicator: MPI_Comm,
        ports: u32,
        provider: &str,
        is_one_node: bool,
    ) -> Result<Self, String> {
        if ports > 1 || provider == "tcp" {
            return Ok(Self::Emulated);
        } else if is_one_node {
            return Ok(Self::Shared);
        }
        // SAFETY: the caller's duty.
        let without_adapter =
            unsafe { sum(communicator, fabric_launch::adapters().is_empty().into()) }?;
        Ok(if without_adapter == 0 { Self::Distributed } else { Self::Emulated })
    }

    /// MPI cannot open memory to gets without a collective call, but for a dynamic window, which few implement well.
    pub(crate) fn support(self) -> RemoteSupport {
        let windows = match self {
            Self::Emulated => Support::Emulated,
            Self::Shared => Support::Direct,
            Self::Distributed => Support::Assisted,
        };
        RemoteSupport { published: Support::Emulated, ..RemoteSupport::all(windows) }
    }
}

/// # Safety
/// MPI may be called, and all ranks call this together.
unsafe fn sum(communicator: MPI_Comm, own: u64) -> Result<u64, String> {
    let mut total = 0u64;
    // SAFETY: the caller's duty.
    unsafe {
        call!(MPI_Allreduce(
            (&raw const own).cast(),
            (&raw mut total).cast(),
            1,
            ffi::RSMPI_UINT64_T,
            ffi::RSMPI_SUM,
            communicator
        ))?;
    }
    Ok(total)
}

/// A rank's windows. Each method may be called only while MPI may.
pub(crate) struct Windows {
    kind: Kind,
    communicator: MPI_Comm,
    /// By id.
    open: Vec<Option<MPI_Win>>,
    /// The window and the rank of the accesses that wait for a flush, each once.
    unflushed: Vec<(usize, c_int)>,
}

impl Windows {
    pub(crate) fn new(kind: Kind, communicator: MPI_Comm) -> Self {
        Self { kind, communicator, open: Vec::new(), unflushed: Vec::new() }
    }

    /// All ranks call this together. If the library cannot make the window, none gets one.
    pub(crate) unsafe fn open(&mut self, id: u32, len: usize) -> Result<Option<Exposure>, String> {
        let communicator = self.communicator;
        let allocate = if self.kind == Kind::Shared {
            ffi::MPI_Win_allocate_shared
        } else {
            ffi::MPI_Win_allocate
        };
        let mut window = MaybeUninit::uninit();
        let mut start = null_mut::<u8>();
        // SAFETY: the caller's duty. The outputs are read only if MPI has filled them in.
        unsafe {
            // A file in `/dev/shm` that does not fit is made all the same, and kills the rank that touches it.
            if self.kind == Kind::Shared {
                let total = sum(communicator, len as u64)?;
                let is_short =
                    fabric_launch::free_shared_memory().is_some_and(|free| free / 2 < total);
                if sum(communicator, is_short.into())? > 0 {
                    return Ok(None);
                }
            }
            let code = allocate(
                len as _,
                1,
                ffi::RSMPI_INFO_NULL,
                communicator,
                (&raw mut start).cast(),
                window.as_mut_ptr(),
            );
            if sum(communicator, (code != 0).into())? > 0 {
                return Ok(None);
            }
            let window = window.assume_init();
            call!(MPI_Win_set_errhandler(window, ffi::RSMPI_ERRORS_RETURN))?;
            call!(MPI_Win_lock_all(ffi::MPI_MODE_NOCHECK as c_int, window))?;
            start.write_bytes(0, len);
            call!(MPI_Win_sync(window))?;
            self.open.resize(self.open.len().max(id as usize + 1), None);
            self.open[id as usize] = Some(window);
        }
        Ok(Some(Exposure { start, key: RemoteKey { address: 0, key: id.into() }.pack() }))
    }

    fn window(&self, id: usize) -> Result<MPI_Win, String> {
        self.open.get(id).copied().flatten().ok_or_else(|| format!("there is no window {id}"))
    }

    pub(crate) unsafe fn attach(&self, rank: u32, key: RemoteKey) -> Result<Attachment, String> {
        let mut start = null_mut::<u8>();
        if self.kind == Kind::Shared {
            let window = self.window(key.key as usize)?;
            // SAFETY: the caller's duty, and the window is a shared one.
            unsafe {
                call!(MPI_Win_shared_query(
                    window,
                    rank as c_int,
                    &mut 0,
                    &mut 0,
                    (&raw mut start).cast()
                ))
            }?;
        }
        Ok(Attachment { key, mapping: NonNull::new(start) })
    }

    /// Posts an access, which lasts until the next [`flush`](Self::flush). The span must too.
    #[inline]
    pub(crate) unsafe fn post(
        &mut self,
        access: Access,
        span: *mut [u8],
        rank: u32,
        target: RemoteKey,
    ) -> Result<(), String> {
        let id = target.key as usize;
        let window = self.window(id)?;
        let rank = rank as c_int;
        if !self.unflushed.contains(&(id, rank)) {
            self.unflushed.push((id, rank));
        }
        let len = span.len() as c_int;
        let at = target.address as _;
        let operands = span.cast::<Operands>();
        // SAFETY: the caller's duty.
        unsafe {
            let byte = ffi::RSMPI_UINT8_T;
            let word = ffi::RSMPI_UINT64_T;
            let operand = || (&raw const (*operands).operand).cast();
            let found = || (&raw mut (*operands).found).cast();
            match access {
                Access::Put => call!(MPI_Put(span.cast(), len, byte, rank, at, len, byte, window)),
                Access::Get => call!(MPI_Get(span.cast(), len, byte, rank, at, len, byte, window)),
                Access::FetchAdd => call!(MPI_Fetch_and_op(
                    operand(),
                    found(),
                    word,
                    rank,
                    at,
                    ffi::RSMPI_SUM,
                    window
                )),
                Access::CompareSwap => {
                    let expected = (&raw const (*operands).expected).cast();
                    call!(MPI_Compare_and_swap(
                        operand(),
                        expected,
                        found(),
                        word,
                        rank,
                        at,
                        window
                    ))
                }
            }
        }
    }

    /// Waits until every access that was posted has taken effect.
    #[inline]
    pub(crate) unsafe fn flush(&mut self) -> Result<(), String> {
        while let Some((id, rank)) = self.unflushed.pop() {
            // SAFETY: the caller's duty.
            unsafe { call!(MPI_Win_flush(rank, self.window(id)?)) }?;
        }
        Ok(())
    }

    /// All ranks call this together. Returns whether it went well.
    pub(crate) unsafe fn close(&mut self, id: u32) -> bool {
        // SAFETY: the caller's duty, and the window is forgotten here.
        self.open[id as usize].take().is_none_or(|mut window| unsafe {
            ffi::MPI_Win_unlock_all(window) == 0 && ffi::MPI_Win_free(&mut window) == 0
        })
    }

    /// The same for all that are open.
    pub(crate) unsafe fn close_all(&mut self) -> bool {
        // SAFETY: the caller's duty.
        (0..self.open.len() as u32).all(|id| unsafe { self.close(id) })
    }
}
