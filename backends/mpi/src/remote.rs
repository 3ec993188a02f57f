//! Accesses to a rank's windows.
//!
//! MPI tells that an access has taken effect only by a flush, which blocks. So accesses are posted as they come, and the
//! next progress flushes them together.

use std::ffi::c_int;
use std::ptr::NonNull;

use fabric_contract::{Access, Attachment, Exposure, Operands, RemoteKey};
use mpi::ffi;

use crate::status::{call, check};
use crate::window::{Plan, Window};

/// A rank's windows. Each method may be called only while MPI may.
pub(crate) struct Windows {
    plan: Plan,
    /// By id.
    open: Vec<Option<Window>>,
    /// The window and the rank of the accesses that wait for a flush, each once.
    unflushed: Vec<(usize, c_int)>,
}

impl Windows {
    pub(crate) fn new(plan: Plan) -> Self {
        Self { plan, open: Vec::new(), unflushed: Vec::new() }
    }

    /// All ranks call this together, and then [`expose`](Self::expose).
    ///
    /// # Safety
    /// As for [`Window::open`].
    pub(crate) unsafe fn open(
        &mut self,
        id: u32,
        len: usize,
        offered: Option<NonNull<u8>>,
    ) -> Result<(), String> {
        self.open.resize_with(self.open.len().max(id as usize + 1), || None);
        // SAFETY: the caller's duty.
        self.open[id as usize] = unsafe { Window::open(&self.plan, len, offered) }?;
        Ok(())
    }

    /// Zeroes this rank's part of a new window and returns it, unless the ranks could not make that window.
    pub(crate) unsafe fn expose(&self, id: u32) -> Result<Option<Exposure>, String> {
        let Ok(window) = self.window(id as usize) else { return Ok(None) };
        // SAFETY: the caller's duty, and no peer has the key yet.
        unsafe { window.clear() }?;
        let key = RemoteKey { address: 0, key: id.into() }.pack();
        Ok(Some(Exposure { start: window.start, key }))
    }

    pub(crate) fn window(&self, id: usize) -> Result<&Window, String> {
        self.open.get(id).and_then(Option::as_ref).ok_or_else(|| format!("there is no window {id}"))
    }

    pub(crate) unsafe fn attach(&self, rank: u32, key: RemoteKey) -> Result<Attachment, String> {
        // SAFETY: the caller's duty.
        Ok(Attachment { key, mapping: unsafe { self.window(key.key as usize)?.mapping(rank) }? })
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
        let window = self.window(id)?.handle;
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

    /// Waits until every access that was posted has taken effect. `watch` makes each wait, and is told for which rank.
    #[inline]
    pub(crate) unsafe fn flush(
        &mut self,
        watch: impl Fn(u32, &dyn Fn() -> c_int) -> c_int,
    ) -> Result<(), String> {
        while let Some((id, rank)) = self.unflushed.pop() {
            let window = self.window(id)?.handle;
            // SAFETY: the caller's duty.
            let flush = || unsafe { ffi::MPI_Win_flush(rank, window) };
            check("MPI_Win_flush", watch(rank as u32, &flush))?;
        }
        Ok(())
    }

    /// All ranks call this together. Returns whether it went well.
    pub(crate) unsafe fn close(&mut self, id: u32) -> bool {
        // SAFETY: the caller's duty, and the window is forgotten here.
        self.open[id as usize].take().is_none_or(|window| unsafe { window.close() }.is_ok())
    }

    /// The same for all that are open.
    pub(crate) unsafe fn close_all(&mut self) -> bool {
        // SAFETY: the caller's duty.
        (0..self.open.len() as u32).all(|id| unsafe { self.close(id) })
    }
}
