//! MPI with none of the protocol, as the baseline of benchmarks. It is for use while a port is open.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ops::Range;

use fabric_contract::{Access, IDLE_TAG, InFlight, Raw, RawMemory, RemoteKey};
use mpi::ffi::{self, MPI_Request, MPI_Win};

use crate::kind::Kind;
use crate::remote::Windows;
use crate::status::{call, check};
use crate::window::Plan;

/// Active requests, the oldest first.
#[derive(Default)]
struct Requests(VecDeque<MPI_Request>);

impl Requests {
    /// Tests them in order, as `MPI_Wait` on each would. Returns how many are left.
    #[inline]
    fn test(&mut self) -> Result<usize, String> {
        while let Some(request) = self.0.front_mut() {
            let mut done = 0;
            // SAFETY: the request is active.
            unsafe { call!(MPI_Test(request, &mut done, ffi::RSMPI_STATUS_IGNORE)) }?;
            if done == 0 {
                break;
            }
            self.0.pop_front();
        }
        Ok(self.0.len())
    }
}

/// Sends and receives on `MPI_COMM_WORLD`.
pub struct RawEndpoint {
    memory: RawMemory,
    synchronous: bool,
    sends: Requests,
    receives: Requests,
    idle_receives: Requests,
    windows: Windows,
    window_bytes: usize,
    target: u32,
}

impl RawEndpoint {
    /// With `synchronous`, sends are `MPI_Issend`.
    ///
    /// # Safety
    /// MPI runs, and this thread alone calls it, for as long as the endpoint is used.
    pub unsafe fn new(memory: RawMemory, synchronous: bool, shares_memory: bool) -> Self {
        let kind = if shares_memory { Kind::Shared } else { Kind::Distributed };
        // SAFETY: this is a constant of the library.
        let communicator = unsafe { ffi::RSMPI_COMM_WORLD };
        let windows = Windows::new(Plan { kind, communicator, is_guest: false, promised_bytes: 0 });
        Self {
            memory,
            synchronous,
            sends: Requests::default(),
            receives: Requests::default(),
            idle_receives: Requests::default(),
            windows,
            window_bytes: 0,
            target: 0,
        }
    }
}

impl Drop for RawEndpoint {
    fn drop(&mut self) {
        // SAFETY: MPI may be called, and all ranks drop their endpoints together.
        unsafe { self.windows.close_all() };
    }
}

impl Raw for RawEndpoint {
    fn address(&self) -> Vec<u8> {
        Vec::new()
    }

    fn set_addresses(&mut self, _: Vec<Vec<u8>>) {}

    fn send(&mut self, peer: u32, tag: u32, bytes: Range<usize>) -> Result<(), String> {
        let start = self.memory.start(&bytes).cast();
        let len = bytes.len() as c_int;
        let send = if self.synchronous { ffi::MPI_Issend } else { ffi::MPI_Isend };
        // SAFETY: the memory is out of reach while the send is counted as pending.
        unsafe {
            let mut request = ffi::RSMPI_REQUEST_NULL;
            let kind = ffi::RSMPI_UINT8_T;
            let world = ffi::RSMPI_COMM_WORLD;
            check(
                "MPI_Isend",
                send(start, len, kind, peer as c_int, tag as c_int, world, &mut request),
            )?;
            self.sends.0.push_back(request);
            self.memory.pending().sends += 1;
        }
        Ok(())
    }

    fn receive(&mut self, peer: Option<u32>, tag: u32, bytes: Range<usize>) -> Result<(), String> {
        let start = self.memory.start(&bytes).cast();
        let len = bytes.len() as c_int;
        // SAFETY: the memory is out of reach while the receive is counted as pending.
        unsafe {
            let mut request = ffi::RSMPI_REQUEST_NULL;
            let source = peer.map_or(ffi::RSMPI_ANY_SOURCE, |p| p as c_int);
            call!(MPI_Irecv(
                start,
                len,
                ffi::RSMPI_UINT8_T,
                source,
                tag as c_int,
                ffi::RSMPI_COMM_WORLD,
                &mut request
            ))?;
            let list = if tag == IDLE_TAG { &mut self.idle_receives } else { &mut self.receives };
            list.0.push_back(request);
            self.memory.pending().receives += 1;
        }
        Ok(())
    }

    fn send_blocking(
        &mut self,
        peer: u32,
        tag: u32,
        bytes: Range<usize>,
    ) -> Option<Result<(), String>> {
        let start = self.memory.start(&bytes).cast();
        // SAFETY: the bytes are within the memory, which is borrowed until the call returns.
        Some(unsafe {
            call!(MPI_Send(
                start,
                bytes.len() as c_int,
                ffi::RSMPI_UINT8_T,
                peer as c_int,
                tag as c_int,
                ffi::RSMPI_COMM_WORLD
            ))
        })
    }

    fn receive_blocking(
        &mut self,
        peer: u32,
        tag: u32,
        bytes: Range<usize>,
    ) -> Option<Result<(), String>> {
        let start = self.memory.start(&bytes).cast();
        // SAFETY: as for a send.
        Some(unsafe {
            call!(MPI_Recv(
                start,
                bytes.len() as c_int,
                ffi::RSMPI_UINT8_T,
                peer as c_int,
                tag as c_int,
                ffi::RSMPI_COMM_WORLD,
                ffi::RSMPI_STATUS_IGNORE
            ))
        })
    }

    fn open_window(&mut self, len: usize) -> Result<Option<Vec<u8>>, String> {
        self.window_bytes = len;
        // SAFETY: MPI may be called.
        unsafe {
            self.windows.open(0, len, None)?;
            Ok(self.windows.expose(0)?.map(|exposure| exposure.key))
        }
    }

    unsafe fn attach(&mut self, peer: u32, _: &[u8]) -> Result<(), String> {
        self.target = peer;
        Ok(())
    }

    fn access(&mut self, access: Access, bytes: Range<usize>) -> Result<(), String> {
        let start = self.memory.start_of_access(access, &bytes, self.window_bytes);
        let span = std::ptr::slice_from_raw_parts_mut(start, bytes.len());
        // SAFETY: as for a send, and the target is in bounds.
        unsafe {
            self.memory.pending().sends += 1;
            self.windows.post(access, span, self.target, RemoteKey::default())
        }
    }

    fn flush(&mut self) -> Result<(), String> {
        // SAFETY: MPI may be called, and only the sends in the list are then pending.
        unsafe {
            self.windows.flush(|_, flush| flush())?;
            self.memory.pending().sends = self.sends.0.len();
        }
        Ok(())
    }

    fn progress(&mut self) -> Result<InFlight, String> {
        let pending = InFlight {
            sends: self.sends.test()?,
            receives: self.receives.test()? + self.idle_receives.test()?,
        };
        // SAFETY: that is what the lists hold.
        unsafe { *self.memory.pending() = pending };
        Ok(pending)
    }

    fn bytes(&mut self) -> &mut [u8] {
        self.memory.bytes()
    }
}

/// A window of words on `MPI_COMM_WORLD`. All ranks make it, step it and drop it together.
pub struct Window {
    window: MPI_Win,
    start: *mut u64,
    words: usize,
}

impl Window {
    /// # Safety
    /// MPI runs, and this thread alone calls it, until the window is dropped. All ranks give the same `words`.
    pub unsafe fn new(words: usize) -> Result<Self, String> {
        if !(1..=c_int::MAX as usize).contains(&words) {
            return Err(format!("a window cannot have {words} words"));
        }
        let mut window = MaybeUninit::uninit();
        let mut start = std::ptr::null_mut::<u64>();
        // SAFETY: the caller's duty. MPI fills in both outputs.
        unsafe {
            let info = ffi::RSMPI_INFO_NULL;
            let world = ffi::RSMPI_COMM_WORLD;
            let base = (&raw mut start).cast();
            call!(MPI_Win_allocate((8 * words) as _, 8, info, world, base, window.as_mut_ptr()))?;
            start.write_bytes(0, words);
            Ok(Self { window: window.assume_init(), start, words })
        }
    }

    /// Puts `data` at word `at` of each target's window, between two fences. Returns this rank's.
    pub fn step(
        &mut self,
        data: &[u64],
        at: usize,
        targets: impl Iterator<Item = u32>,
    ) -> Result<&[u64], String> {
        assert!(at <= self.words && data.len() <= self.words - at);
        // A panic between the fences would leave puts pending.
        let targets: Vec<_> = targets.collect();
        // SAFETY: `data` outlives the second fence, since an error on this window ends the job. After that fence no
        // rank writes until the next step.
        unsafe {
            let len = data.len() as c_int;
            let kind = ffi::RSMPI_UINT64_T;
            call!(MPI_Win_fence(0, self.window))?;
            for target in targets {
                call!(MPI_Put(
                    data.as_ptr().cast(),
                    len,
                    kind,
                    target as c_int,
                    at as _,
                    len,
                    kind,
                    self.window
                ))?;
            }
            call!(MPI_Win_fence(0, self.window))?;
            Ok(std::slice::from_raw_parts(self.start, self.words))
        }
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        // SAFETY: the window is open, and no put is pending.
        unsafe { ffi::MPI_Win_free(&mut self.window) };
    }
}
