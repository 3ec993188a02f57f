//! Calling an MPI that the program has started, and may end at any time, on any thread.
//!
//! `MPI_Finalize` begins by deleting the attributes of `MPI_COMM_SELF`. One of them is ours. Its callback waits for the
//! calls that ports are making, and refuses all later ones. So each call into MPI is made under a [`Permit`].
//!
//! The callback also frees the distributed windows that are still open, since MPICH on UCX aborts if it ends with one.
//! Their memory is the port's, and stays.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError, RwLock, RwLockReadGuard};
use std::thread::{self, ThreadId};
use std::time::Duration;

use mpi::ffi::{self, MPI_Comm, MPI_Win};

use crate::status::call;
use crate::window::free;

/// Longer than a tick of any kernel's coarse clock.
const COARSE_TICK: Duration = Duration::from_millis(20);

static HAS_ENDED: RwLock<bool> = RwLock::new(false);

/// Windows that `MPI_Finalize` must free, oldest first. That is the same order on every rank.
pub(crate) struct OpenWindows(pub(crate) Vec<MPI_Win>);

// SAFETY: these are only handles.
unsafe impl Send for OpenWindows {}

pub(crate) fn open_windows() -> MutexGuard<'static, OpenWindows> {
    static OPEN: Mutex<OpenWindows> = Mutex::new(OpenWindows(Vec::new()));
    OPEN.lock().unwrap_or_else(PoisonError::into_inner)
}

thread_local! {
    /// `thread::current` would count a reference on every call.
    static THIS_THREAD: ThreadId = thread::current().id();
}

/// Keeps MPI from ending. A thread holds one at most.
pub(crate) type Permit = RwLockReadGuard<'static, bool>;

/// The right of a rank's ports to call the program's MPI.
pub(crate) struct Guest {
    /// The only thread that may, unless all may.
    thread: Option<ThreadId>,
}

impl Guest {
    /// # Safety
    /// MPI may be called.
    pub(crate) unsafe fn new(is_tied_to_thread: bool) -> Result<Self, String> {
        static WATCHING: OnceLock<Result<(), String>> = OnceLock::new();
        let watch = || {
            let mut key = 0;
            // SAFETY: the caller's duty. The callbacks use none of their arguments but the flag.
            unsafe {
                call!(MPI_Comm_create_keyval(Some(never_copy), Some(end), &mut key, null_mut()))?;
                call!(MPI_Comm_set_attr(ffi::RSMPI_COMM_SELF, key, null_mut()))
            }
        };
        WATCHING.get_or_init(watch).clone()?;
        Ok(Self { thread: is_tied_to_thread.then(|| THIS_THREAD.with(|&id| id)) })
    }

    pub(crate) fn is_tied_to_thread(&self) -> bool {
        self.thread.is_some()
    }

    /// Fails unless this thread may call MPI now.
    #[inline]
    pub(crate) fn permit(&self) -> Result<Permit, String> {
        let has_ended = HAS_ENDED.read().unwrap_or_else(PoisonError::into_inner);
        if *has_ended {
            Err("MPI was ended before this port was closed".into())
        } else if self.thread.is_some_and(|thread| THIS_THREAD.with(|&id| id != thread)) {
            Err("without MPI_THREAD_MULTIPLE, a port stays on the thread that opened it".into())
        } else {
            Ok(has_ended)
        }
    }
}

unsafe extern "C" fn never_copy(
    _: MPI_Comm,
    _: c_int,
    _: *mut c_void,
    _: *mut c_void,
    _: *mut c_void,
    is_copied: *mut c_int,
) -> c_int {
    // SAFETY: MPI gives room for the flag.
    unsafe { is_copied.write(0) };
    0
}

extern "C" fn end(_: MPI_Comm, _: c_int, _: *mut c_void, _: *mut c_void) -> c_int {
    *HAS_ENDED.write().unwrap_or_else(PoisonError::into_inner) = true;
    // SAFETY: MPI may be called from this callback, and no port uses these handles again. Every rank ends MPI.
    open_windows().0.drain(..).for_each(|handle| _ = unsafe { free(handle) });
    // A put or a get of mapped memory polls only if the coarse clock has moved. The next one then does, and fails.
    thread::sleep(COARSE_TICK);
    0
}
