//! PMIx, loaded at run time, so that a build needs none of it and a job gets its launcher's own.
//!
//! The declarations follow the PMIx standard's ABI, which versions 2 to 5 share.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::{null, null_mut};
use std::time::Duration;

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};

use crate::directory::{CANNOT_START, Directory, Ending, Joined, join_timeout, not_joined};
use crate::environment::Place;

const KEY: &CStr = c"fabric.record";
const ALL_RANKS: u32 = u32::MAX - 1;
const SCOPE_GLOBAL: u8 = 3;
const STRING: u16 = 3;
const INT: u16 = 6;
const UINT16: u16 = 13;
const UINT32: u16 = 14;
/// How long a look-up waits for a record that a rank on another back end will never publish.
const LOOKUP: Duration = Duration::from_secs(10);
const ERROR_TIMEOUT: c_int = -24;

#[derive(Clone, Copy)]
#[repr(C)]
struct Process {
    space: [c_char; 256],
    rank: u32,
}

#[repr(C)]
union Data {
    string: *mut c_char,
    int: c_int,
    uint16: u16,
    uint32: u32,
    /// The size of the largest member.
    whole: [u64; 3],
}

#[repr(C)]
struct Value {
    kind: u16,
    data: Data,
}

#[repr(C)]
struct Info {
    key: [u8; 512],
    flags: u32,
    value: Value,
}

impl Info {
    fn timeout(timeout: Duration) -> Self {
        let seconds = c_int::try_from(timeout.as_secs()).unwrap_or(c_int::MAX);
        let mut info = Self {
            key: [0; 512],
            flags: 0,
            value: Value { kind: INT, data: Data { int: seconds } },
        };
        info.key[..12].copy_from_slice(b"pmix.timeout");
        info
    }
}

struct Calls {
    init: unsafe extern "C" fn(*mut Process, *const Info, usize) -> c_int,
    put: unsafe extern "C" fn(u8, *const c_char, *const Value) -> c_int,
    commit: unsafe extern "C" fn() -> c_int,
    fence: unsafe extern "C" fn(*const Process, usize, *const Info, usize) -> c_int,
    get: unsafe extern "C" fn(
        *const Process,
        *const c_char,
        *const Info,
        usize,
        *mut *mut Value,
    ) -> c_int,
    abort: unsafe extern "C" fn(c_int, *const c_char, *const Process, usize) -> c_int,
    finalize: unsafe extern "C" fn(*const Info, usize) -> c_int,
    describe: unsafe extern "C" fn(c_int) -> *const c_char,
}

impl Calls {
    fn load() -> Result<Self, libloading::Error> {
        let name = std::env::var_os("FABRIC_PMIX_LIBRARY").unwrap_or("libpmix.so.2".into());
        // SAFETY: the symbols have these types in the standard, and the library is never unloaded.
        unsafe {
            // Its plug-ins need its symbols to be global.
            let library = Box::leak(Box::new(Library::open(Some(name), RTLD_NOW | RTLD_GLOBAL)?));
            Ok(Self {
                init: *library.get(b"PMIx_Init")?,
                put: *library.get(b"PMIx_Put")?,
                commit: *library.get(b"PMIx_Commit")?,
                fence: *library.get(b"PMIx_Fence")?,
                get: *library.get(b"PMIx_Get")?,
                abort: *library.get(b"PMIx_Abort")?,
                finalize: *library.get(b"PMIx_Finalize")?,
                describe: *library.get(b"PMIx_Error_string")?,
            })
        }
    }
}

struct Client {
    calls: Calls,
    me: Process,
    join_timeout: Duration,
}

/// Whether a PMIx library can be loaded. Open MPI 4 may have its own built in, under other names.
pub fn has_pmix() -> bool {
    Calls::load().is_ok()
}

pub(crate) fn join() -> Result<Joined, String> {
    let calls = Calls::load().map_err(|error| {
        format!("the launcher speaks PMIx, but {error}. Set FABRIC_PMIX_LIBRARY to its libpmix, or build with `--features mpi`")
    })?;
    let mut client =
        Client { calls, me: Process { space: [0; 256], rank: 0 }, join_timeout: join_timeout()? };
    // SAFETY: `me` is room for the result, and no directives are passed.
    let status = unsafe { (client.calls.init)(&raw mut client.me, null(), 0) };
    client.check("PMIx_Init", status)?;
    let number =
        |rank, key| client.get(rank, key)?.parse().map_err(|_| format!("{key:?} is no number"));
    let place = Place {
        rank: client.me.rank,
        ranks: number(ALL_RANKS, c"pmix.job.size")?,
        rank_on_node: number(client.me.rank, c"pmix.lrank").unwrap_or(0),
        ranks_on_node: number(ALL_RANKS, c"pmix.local.size").unwrap_or(1),
    };
    Ok(Joined::new(place, client))
}

impl Client {
    fn check(&self, call: &str, status: c_int) -> Result<(), String> {
        // SAFETY: any status gives a static string.
        let cause = || unsafe { CStr::from_ptr((self.calls.describe)(status)) }.to_string_lossy();
        if status == 0 { Ok(()) } else { Err(format!("{call} failed: {}", cause())) }
    }

    /// A string or a number, as text.
    fn get(&self, rank: u32, key: &CStr) -> Result<String, String> {
        let timeout = Info::timeout(LOOKUP);
        let process = Process { rank, ..self.me };
        let mut value = null_mut();
        // SAFETY: the arguments outlive the call. On success the value, and its string, are ours to
        // free, and `kind` tells which member is set.
        unsafe {
            self.check(
                "PMIx_Get",
                (self.calls.get)(&process, key.as_ptr(), &timeout, 1, &mut value),
            )?;
            let text = match (*value).kind {
                STRING => {
                    let text = CStr::from_ptr((*value).data.string).to_string_lossy().into_owned();
                    libc::free((*value).data.string.cast());
                    text
                }
                UINT16 => (*value).data.uint16.to_string(),
                UINT32 => (*value).data.uint32.to_string(),
                _ => String::new(),
            };
            libc::free(value.cast::<c_void>());
            Ok(text)
        }
    }
}

impl Directory for Client {
    fn publish(&mut self, record: &str) -> Result<(), String> {
        let record = CString::new(record).map_err(|error| error.to_string())?;
        let value = Value { kind: STRING, data: Data { string: record.as_ptr().cast_mut() } };
        // SAFETY: PMIx copies the value during the call.
        unsafe {
            self.check("PMIx_Put", (self.calls.put)(SCOPE_GLOBAL, KEY.as_ptr(), &value))?;
            self.check("PMIx_Commit", (self.calls.commit)())
        }
    }

    /// No data is collected: each record is fetched when it is first needed.
    fn fence(&mut self) -> Result<(), String> {
        let timeout = Info::timeout(self.join_timeout);
        // SAFETY: no processes means all of the job, and the directive outlives the call.
        match unsafe { (self.calls.fence)(null(), 0, &timeout, 1) } {
            ERROR_TIMEOUT => Err(not_joined("a rank", self.join_timeout)),
            status => self.check("PMIx_Fence", status),
        }
    }

    fn lookup(&mut self, rank: u32) -> Result<String, String> {
        self.get(rank, KEY)
    }

    fn has_slow_lookups(&self) -> bool {
        true
    }

    fn abort(&mut self) {
        // SAFETY: the message is a C string, and no processes means all of the job.
        unsafe { (self.calls.abort)(CANNOT_START, c"a rank cannot start".as_ptr(), null(), 0) };
    }

    /// Slurm kills every rank as soon as one exits without this, so a rank that has failed calls it too.
    fn leave(&mut self, _: Ending) {
        // SAFETY: this matches the one `PMIx_Init`.
        unsafe { (self.calls.finalize)(null(), 0) };
    }
}
