//! A layer between the back end and MPI, which acts out other libraries and frozen ranks.
//!
//! These functions take the place of MPI's, and reach it through its profiling interface. `STUB` lists what they do.

use std::ffi::{c_char, c_int, c_void};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

use mpi::ffi::*;

/// The calls of `MPI_Win_sync`. An emulated window makes none.
pub(crate) static SYNCS: AtomicU32 = AtomicU32::new(0);

/// Whether the thread named `slow` has begun an `MPI_Test`, which takes it long.
pub(crate) static IS_INSIDE: AtomicBool = AtomicBool::new(false);

fn is_asked(behaviour: &str) -> bool {
    std::env::var("STUB").is_ok_and(|list| list.split(',').any(|listed| listed == behaviour))
}

fn hang() -> ! {
    loop {
        std::thread::park();
    }
}

/// If asked, rank 1 freezes in this call, and the others wait for it with no limit.
fn freeze_in(call: &str) {
    if is_asked(call) {
        let mut rank = 0;
        // SAFETY: MPI is running, and a signal has no preconditions.
        unsafe {
            PMPI_Comm_rank(RSMPI_COMM_WORLD, &mut rank);
            if rank == 1 {
                libc::raise(libc::SIGSTOP);
            }
        }
        hang();
    }
}

/// Defines MPI's functions as a statement, and then the real call.
macro_rules! before {
    ($($name:ident = $real:ident($($argument:ident: $kind:ty),*) $first:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $kind),*) -> c_int {
            $first
            // SAFETY: the arguments are passed on as they came.
            unsafe { $real($($argument),*) }
        }
    )*};
}

before! {
    MPI_Init_thread = PMPI_Init_thread(
        count: *mut c_int, arguments: *mut *mut *mut c_char, wanted: c_int, provided: *mut c_int
    ) {
        if is_asked("init") {
            hang();
        }
    }
    MPI_Win_flush = PMPI_Win_flush(rank: c_int, window: MPI_Win) {
        freeze_in("flush");
    }
    MPI_Win_sync = PMPI_Win_sync(window: MPI_Win) { SYNCS.fetch_add(1, Relaxed); }
    MPI_Win_lock_all = PMPI_Win_lock_all(mode: c_int, window: MPI_Win) { freeze_in("open"); }
    MPI_Win_free = PMPI_Win_free(window: *mut MPI_Win) { freeze_in("free"); }
    MPI_Comm_free = PMPI_Comm_free(communicator: *mut MPI_Comm) {
        if SYNCS.load(Relaxed) > 0 {
            freeze_in("close");
        }
    }
    MPI_Finalize = PMPI_Finalize() { freeze_in("finalize"); }
    MPI_Win_allocate = PMPI_Win_allocate(
        len: MPI_Aint, unit: c_int, info: MPI_Info, communicator: MPI_Comm, start: *mut c_void, window: *mut MPI_Win
    ) {
        // MPICH makes a sparse file however little room there is, and the rank that touches it dies.
        assert!(fabric_launch::free_shared_memory().is_none_or(|free| free > 2 * len as u64));
    }
    MPI_Test = PMPI_Test(request: *mut MPI_Request, done: *mut c_int, status: *mut MPI_Status) {
        if std::thread::current().name() == Some("slow") {
            IS_INSIDE.store(true, Relaxed);
            std::thread::sleep(std::time::Duration::from_millis(500));
        }
    }
    MPI_Win_get_attr = PMPI_Win_get_attr(window: MPI_Win, key: c_int, value: *mut c_void, found: *mut c_int) {
        // `MPI_WIN_SEPARATE`, in Open MPI and in MPICH.
        static SEPARATE: c_int = 1;
        if key == MPI_WIN_MODEL as c_int && is_asked("separate") {
            // SAFETY: the caller gives room for a pointer and a flag.
            unsafe {
                value.cast::<*const c_int>().write(&SEPARATE);
                found.write(1);
            }
            return 0;
        }
    }
    MPI_Get_library_version = PMPI_Get_library_version(text: *mut c_char, len: *mut c_int) {
        if let Ok(version) = std::env::var("STUB_LIBRARY") {
            // SAFETY: the caller gives room for a far longer text.
            unsafe {
                text.copy_from(format!("{version}\0").as_ptr().cast(), version.len() + 1);
                len.write(version.len() as c_int);
            }
            return 0;
        }
    }
}
