//! Making and ending one MPI window, which is in one passive epoch all its life.
//!
//! The program borrows its part, and copies straight to the parts that are mapped. If it has started MPI, it can also
//! end MPI meanwhile, which unmaps what MPI has allocated. So a guest is never given an address of MPI's.
//!
//! | Kind | If this crate has started MPI | For a guest |
//! |---|---|---|
//! | Shared | `MPI_Win_allocate_shared` | The same, reached through an [`Alias`] |
//! | Distributed | `MPI_Win_allocate`, if it fits in `/dev/shm` | `MPI_Win_create` on the pages that the port offers |
//!
//! A distributed window that does not fit is made as a guest's is. If any rank cannot have its part, no rank gets a
//! window, and the port emulates it.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ptr::{NonNull, null, null_mut};

use mpi::ffi::{self, MPI_Comm, MPI_Win};

use crate::alias::Alias;
use crate::guest::open_windows;
use crate::kind::Kind;
use crate::status::call;

/// How a rank makes its windows.
#[derive(Clone, Copy)]
pub(crate) struct Plan {
    pub(crate) kind: Kind,
    pub(crate) communicator: MPI_Comm,
    pub(crate) is_guest: bool,
    /// What MPI's messages may yet take of `/dev/shm`.
    pub(crate) promised_bytes: u64,
}

/// `MPI_WIN_UNIFIED`. MPICH has it in an enum, whose bindings get another name.
#[allow(dead_code, unused_imports, reason = "each library uses one of the two")]
fn unified_model() -> c_int {
    const MPI_WIN_UNIFIED: c_int = 2;
    {
        // The library's own constant hides MPICH's value.
        use ffi::*;
        MPI_WIN_UNIFIED as _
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

impl Plan {
    /// # Safety
    /// As for [`sum`].
    unsafe fn is_so_on_every_rank(&self, is_so_here: bool) -> Result<bool, String> {
        // SAFETY: the caller's duty.
        Ok(unsafe { sum(self.communicator, (!is_so_here).into()) }? == 0)
    }

    /// Whether every node has room for its ranks' parts. MPI allocates them in a sparse file in `/dev/shm`, whatever the
    /// kind. A file that does not fit kills the rank that touches it.
    ///
    /// # Safety
    /// As for [`sum`].
    unsafe fn has_room(&self, len: usize) -> Result<bool, String> {
        // SAFETY: the caller's duty. The node's communicator is freed after its one use.
        unsafe {
            let mut node = self.communicator;
            if self.kind == Kind::Distributed {
                let by_node = ffi::RSMPI_COMM_TYPE_SHARED;
                call!(MPI_Comm_split_type(node, by_node, 0, ffi::RSMPI_INFO_NULL, &mut node))?;
            }
            let node_bytes = sum(node, len as u64)?;
            if self.kind == Kind::Distributed {
                call!(MPI_Comm_free(&mut node))?;
            }
            let fits = |free: u64| node_bytes <= free.saturating_sub(self.promised_bytes) / 2;
            self.is_so_on_every_rank(fabric_launch::free_shared_memory().is_none_or(fits))
        }
    }
}

/// Ends a window's epoch, and the window.
///
/// # Safety
/// As for [`sum`]. The handle is not used again.
pub(crate) unsafe fn free(mut handle: MPI_Win) -> Result<(), String> {
    // SAFETY: the caller's duty.
    unsafe {
        call!(MPI_Win_unlock_all(handle))?;
        call!(MPI_Win_free(&mut handle))
    }
}

/// An open window. Each method may be called only while MPI may.
pub(crate) struct Window {
    pub(crate) handle: MPI_Win,
    /// This rank's part, at the address that the port may use.
    pub(crate) start: *mut u8,
    /// The bytes that MPI has allocated for it.
    allocated_bytes: usize,
    is_shared: bool,
    alias: Option<Alias>,
}

impl Window {
    /// All ranks call this together, and then [`clear`](Self::clear). Either all of them offer pages, or none does.
    ///
    /// # Safety
    /// `offered` has `len` zeroed bytes, which stay mapped until the window is closed.
    pub(crate) unsafe fn open(
        plan: &Plan,
        len: usize,
        offered: Option<NonNull<u8>>,
    ) -> Result<Option<Self>, String> {
        // SAFETY: the caller's duty. Every rank takes the same branches, since they follow from votes.
        unsafe {
            let Some(mut this) = Self::make(plan, len, offered)? else { return Ok(None) };
            call!(MPI_Win_set_errhandler(this.handle, ffi::RSMPI_ERRORS_RETURN))?;
            call!(MPI_Win_lock_all(ffi::MPI_MODE_NOCHECK as c_int, this.handle))?;
            let is_addressable = !(plan.is_guest && this.is_shared) || this.move_to_alias(plan)?;
            let is_aligned = this.start.cast::<u64>().is_aligned();
            if plan.is_so_on_every_rank(is_addressable && is_aligned && this.is_unified()?)? {
                if plan.is_guest && !this.is_shared {
                    open_windows().0.push(this.handle);
                }
                return Ok(Some(this));
            }
            this.close().map(|()| None)
        }
    }

    /// # Safety
    /// As for [`open`](Self::open).
    unsafe fn make(
        plan: &Plan,
        len: usize,
        offered: Option<NonNull<u8>>,
    ) -> Result<Option<Self>, String> {
        let is_shared = plan.kind == Kind::Shared;
        let mut handle = MaybeUninit::uninit();
        let mut start = null_mut::<u8>();
        let mut allocated_bytes = 0;
        // SAFETY: the caller's duty. The outputs are read only if MPI has filled them in.
        unsafe {
            let info = ffi::RSMPI_INFO_NULL;
            let communicator = plan.communicator;
            let code = if (is_shared || !plan.is_guest) && plan.has_room(len)? {
                let allocate =
                    if is_shared { ffi::MPI_Win_allocate_shared } else { ffi::MPI_Win_allocate };
                allocated_bytes = len;
                allocate(
                    len as _,
                    1,
                    info,
                    communicator,
                    (&raw mut start).cast(),
                    handle.as_mut_ptr(),
                )
            } else if let Some(offered) = offered.filter(|_| !is_shared) {
                start = offered.as_ptr();
                ffi::MPI_Win_create(
                    start.cast(),
                    len as _,
                    1,
                    info,
                    communicator,
                    handle.as_mut_ptr(),
                )
            } else {
                return Ok(None);
            };
            // A window that only some ranks have cannot be freed. No access ever reaches it.
            if !plan.is_so_on_every_rank(code == 0)? {
                return Ok(None);
            }
            let handle = handle.assume_init();
            Ok(Some(Self { handle, start, allocated_bytes, is_shared, alias: None }))
        }
    }

    /// Whether the bytes that accesses reach are the very ones at `start`. MPI may keep a copy for them instead.
    unsafe fn is_unified(&self) -> Result<bool, String> {
        let mut model = null::<c_int>();
        let mut is_found = 0;
        let key = ffi::MPI_WIN_MODEL as c_int;
        // SAFETY: the window is open, and this attribute is a pointer to an integer.
        unsafe {
            call!(MPI_Win_get_attr(self.handle, key, (&raw mut model).cast(), &mut is_found))?;
            Ok(is_found != 0 && *model == unified_model())
        }
    }

    /// A rank's part of a shared window, where MPI has mapped it.
    unsafe fn query(&self, rank: c_int) -> Result<(*mut u8, usize), String> {
        let mut start = null_mut::<u8>();
        let mut len = 0;
        // SAFETY: the window is open and shared.
        unsafe {
            call!(MPI_Win_shared_query(
                self.handle,
                rank,
                &mut len,
                &mut 0,
                (&raw mut start).cast()
            ))
        }?;
        Ok((start, len as usize))
    }

    /// Maps all parts of a new shared window a second time. Returns whether it could.
    unsafe fn move_to_alias(&mut self, plan: &Plan) -> Result<bool, String> {
        let mut ranks = 0;
        // SAFETY: the parts are contiguous by default, and no rank uses this one's yet.
        unsafe {
            call!(MPI_Comm_size(plan.communicator, &mut ranks))?;
            let (first, _) = self.query(0)?;
            let (last, last_bytes) = self.query(ranks - 1)?;
            self.alias = Alias::new(first..last.wrapping_add(last_bytes), self.start);
        }
        let own =
            self.alias.as_ref().and_then(|its| its.translate(self.start, self.allocated_bytes));
        Ok(own.inspect(|own| self.start = own.as_ptr()).is_some())
    }

    /// Zeroes this rank's part, before any rank accesses it. It waits for no rank, but may take long.
    pub(crate) unsafe fn clear(&self) -> Result<(), String> {
        // SAFETY: the part has so many bytes, and the window is open.
        unsafe {
            self.start.write_bytes(0, self.allocated_bytes);
            self.sync()
        }
    }

    /// Orders this rank's loads and stores in its part with the accesses of others.
    pub(crate) unsafe fn sync(&self) -> Result<(), String> {
        // SAFETY: the window is open, and in its epoch.
        unsafe { call!(MPI_Win_sync(self.handle)) }
    }

    /// A rank's part, if the port may copy to it and from it.
    pub(crate) unsafe fn mapping(&self, rank: u32) -> Result<Option<NonNull<u8>>, String> {
        if !self.is_shared {
            return Ok(None);
        }
        // SAFETY: the window is open and shared.
        let (start, len) = unsafe { self.query(rank as c_int) }?;
        Ok(self.alias.as_ref().map_or(NonNull::new(start), |alias| alias.translate(start, len)))
    }

    /// All ranks call this together.
    ///
    /// # Safety
    /// No address within the window is used again.
    pub(crate) unsafe fn close(self) -> Result<(), String> {
        open_windows().0.retain(|&handle| handle != self.handle);
        // SAFETY: the caller's duty.
        unsafe {
            free(self.handle)?;
            if let Some(alias) = self.alias {
                alias.unmap();
            }
        }
        Ok(())
    }
}
