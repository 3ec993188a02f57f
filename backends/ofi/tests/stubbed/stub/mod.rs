//! A layer between the back end and a real provider, which makes that provider misbehave as others do.
//!
//! Two functions take the place of libfabric's `fi_getinfo` and `fi_fabric`. Every other object is made through a table
//! of calls in its parent, so each table is copied on the way down, with some of its calls replaced.

pub(crate) mod transfers;

use std::ffi::{c_char, c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize, Ordering::Relaxed};

use ofi_sys::*;

/// `fi_cq_read` never returns.
pub(crate) static READ_HANGS: AtomicBool = AtomicBool::new(false);
/// `fi_close` of an endpoint never returns.
pub(crate) static CLOSE_HANGS: AtomicBool = AtomicBool::new(false);
/// `fi_av_open` refuses `FI_AV_UNSPEC`.
pub(crate) static NEEDS_AV_TYPE: AtomicBool = AtomicBool::new(false);
/// `fi_enable` fails.
pub(crate) static ENABLE_FAILS: AtomicBool = AtomicBool::new(false);
/// The completion queue holds an error with no context.
pub(crate) static INJECT_FAILS: AtomicBool = AtomicBool::new(false);
/// The event queue holds an error.
pub(crate) static ENDPOINT_FAILS: AtomicBool = AtomicBool::new(false);
/// The size that the completion queue was asked to have.
pub(crate) static QUEUE_SIZE: AtomicUsize = AtomicUsize::new(0);
/// No adapter has a shared receive queue.
pub(crate) static LACKS_SHARED_RECEIVES: AtomicBool = AtomicBool::new(false);
/// `fi_endpoint` fails, and leaves a wild pointer in place of its result.
pub(crate) static ENDPOINT_IS_REFUSED: AtomicBool = AtomicBool::new(false);
/// Regions must be bound to their endpoint.
pub(crate) static NEEDS_BINDING: AtomicBool = AtomicBool::new(false);
/// `fi_mr_bind` fails.
pub(crate) static BINDING_FAILS: AtomicBool = AtomicBool::new(false);
/// The regions that are registered.
pub(crate) static OPEN_REGIONS: AtomicUsize = AtomicUsize::new(0);
/// The version of the interface that was asked for.
pub(crate) static API_VERSION: AtomicU32 = AtomicU32::new(0);
/// The flags that the endpoint gives to a transfer that names none.
pub(crate) static DEFAULT_FLAGS: AtomicU64 = AtomicU64::new(0);

static REAL: OnceLock<Functions> = OnceLock::new();
static FABRIC: OnceLock<fi_ops_fabric> = OnceLock::new();
static DOMAIN: OnceLock<fi_ops_domain> = OnceLock::new();
static REGISTRATION: OnceLock<fi_ops_mr> = OnceLock::new();
static QUEUE: OnceLock<fi_ops_cq> = OnceLock::new();
static ENDPOINT: OnceLock<fi_ops> = OnceLock::new();

const INVALID: c_int = -FI_EINVAL;

/// Keeps the provider's table in `original`, and points `table` at a copy that `change` has changed.
///
/// # Safety
/// `table` points at a valid table.
unsafe fn patch<T: Copy>(table: &mut *mut T, original: &OnceLock<T>, change: impl FnOnce(&mut T)) {
    // SAFETY: the caller's duty. A table starts with its size, which may be more than is declared here.
    unsafe {
        original.get_or_init(|| **table);
        let words = table.cast::<usize>().read() / size_of::<usize>();
        let copy = std::slice::from_raw_parts(table.cast::<usize>(), words).to_vec().leak();
        *table = copy.as_mut_ptr().cast();
        change(&mut **table);
    }
}

fn hang_if(flag: &AtomicBool) {
    while flag.load(Relaxed) {
        std::thread::park();
    }
}

/// Loads libfabric, with this layer before it.
pub(crate) fn install() {
    let patch = |functions: &mut Functions| {
        REAL.set(*functions).unwrap();
        functions.fi_getinfo = get_info;
        functions.fi_fabric = open_fabric;
    };
    // SAFETY: each replacement calls the real function, and leaves its results valid.
    fabric_launch::loading_library(|| unsafe { load_and_patch(patch) }).unwrap();
}

unsafe extern "C" fn get_info(
    version: u32,
    node: *const c_char,
    service: *const c_char,
    flags: u64,
    hints: *const fi_info,
    list: *mut *mut fi_info,
) -> c_int {
    // SAFETY: libfabric's own call gets the arguments as they came, and each entry has all its attributes.
    unsafe {
        let code = (REAL.wait().fi_getinfo)(version, node, service, flags, hints, list);
        for entry in std::iter::successors((*list).as_ref(), |entry| entry.next.as_ref()) {
            if LACKS_SHARED_RECEIVES.load(Relaxed) {
                (*entry.domain_attr).max_ep_srx_ctx = 0;
            }
            if NEEDS_BINDING.load(Relaxed) {
                (*entry.domain_attr).mr_mode |= FI_MR_ENDPOINT;
            }
            let largest_bytes = &mut (*entry.ep_attr).max_msg_size;
            *largest_bytes = transfers::LARGEST_BYTES.load(Relaxed).min(*largest_bytes);
        }
        code
    }
}

unsafe extern "C" fn open_fabric(
    wanted: *mut fi_fabric_attr,
    made: *mut *mut fid_fabric,
    context: *mut c_void,
) -> c_int {
    // SAFETY: here and below, libfabric's own call gets the arguments as they came, and what it made is patched.
    unsafe {
        assert_eq!((REAL.wait().fi_fabric)(wanted, made, context), 0);
        API_VERSION.store((*wanted).api_version, Relaxed);
        patch(&mut (**made).ops, &FABRIC, |calls| {
            calls.domain = Some(open_domain);
            calls.eq_open = Some(open_events);
        });
    }
    0
}

unsafe extern "C" fn open_domain(
    fabric: *mut fid_fabric,
    info: *mut fi_info,
    made: *mut *mut fid_domain,
    context: *mut c_void,
) -> c_int {
    // SAFETY: as in `open_fabric`.
    unsafe {
        assert_eq!(FABRIC.wait().domain.unwrap()(fabric, info, made, context), 0);
        patch(&mut (**made).ops, &DOMAIN, |calls| {
            calls.av_open = Some(open_addresses);
            calls.cq_open = Some(open_queue);
            calls.endpoint = Some(open_endpoint);
        });
        if NEEDS_BINDING.load(Relaxed) {
            patch(&mut (**made).mr, &REGISTRATION, |calls| calls.reg = Some(register));
        }
    }
    0
}

unsafe extern "C" fn register(
    domain: *mut fid,
    start: *const c_void,
    len: usize,
    access: u64,
    offset: u64,
    key: u64,
    flags: u64,
    made: *mut *mut fid_mr,
    context: *mut c_void,
) -> c_int {
    static REGION: OnceLock<fi_ops> = OnceLock::new();
    unsafe extern "C" fn bind(_: *mut fid, _: *mut fid, _: u64) -> c_int {
        if BINDING_FAILS.load(Relaxed) { INVALID } else { 0 }
    }
    unsafe extern "C" fn enable(_: *mut fid, _: c_int, _: *mut c_void) -> c_int {
        0
    }
    unsafe extern "C" fn close(region: *mut fid) -> c_int {
        OPEN_REGIONS.fetch_sub(1, Relaxed);
        // SAFETY: as in `open_fabric`.
        unsafe { REGION.wait().close.unwrap()(region) }
    }
    OPEN_REGIONS.fetch_add(1, Relaxed);
    // SAFETY: as in `open_fabric`.
    unsafe {
        let real = REGISTRATION.wait().reg.unwrap();
        assert_eq!(real(domain, start, len, access, offset, key, flags, made, context), 0);
        patch(&mut (**made).fid.ops, &REGION, |calls| {
            calls.bind = Some(bind);
            calls.control = Some(enable);
            calls.close = Some(close);
        });
    }
    0
}

unsafe extern "C" fn open_events(
    fabric: *mut fid_fabric,
    wanted: *mut fi_eq_attr,
    made: *mut *mut fid_eq,
    context: *mut c_void,
) -> c_int {
    unsafe extern "C" fn read_error(_: *mut fid_eq, entry: *mut fi_eq_err_entry, _: u64) -> isize {
        if !ENDPOINT_FAILS.swap(false, Relaxed) {
            return -(FI_EAGAIN as isize);
        }
        // SAFETY: the caller gives room for an entry.
        unsafe { (*entry).err = FI_ENOMEM };
        size_of::<fi_eq_err_entry>() as isize
    }
    static EVENTS: OnceLock<fi_ops_eq> = OnceLock::new();
    // SAFETY: as in `open_fabric`.
    unsafe {
        assert_eq!(FABRIC.wait().eq_open.unwrap()(fabric, wanted, made, context), 0);
        patch(&mut (**made).ops, &EVENTS, |calls| calls.readerr = Some(read_error));
    }
    0
}

unsafe extern "C" fn open_addresses(
    domain: *mut fid_domain,
    wanted: *mut fi_av_attr,
    made: *mut *mut fid_av,
    context: *mut c_void,
) -> c_int {
    // SAFETY: as in `open_fabric`.
    unsafe {
        if NEEDS_AV_TYPE.load(Relaxed) && (*wanted).type_ == FI_AV_UNSPEC {
            return INVALID;
        }
        DOMAIN.wait().av_open.unwrap()(domain, wanted, made, context)
    }
}

unsafe extern "C" fn open_queue(
    domain: *mut fid_domain,
    wanted: *mut fi_cq_attr,
    made: *mut *mut fid_cq,
    context: *mut c_void,
) -> c_int {
    unsafe extern "C" fn read(queue: *mut fid_cq, entries: *mut c_void, count: usize) -> isize {
        hang_if(&READ_HANGS);
        if INJECT_FAILS.load(Relaxed) {
            return -(FI_EAVAIL as isize);
        }
        // SAFETY: as in `open_fabric`. The entries that were read have the queue's format.
        unsafe {
            let read = QUEUE.wait().read.unwrap()(queue, entries, count);
            if read > 0 && transfers::OVERTAKES.load(Relaxed) {
                transfers::overtake(std::slice::from_raw_parts_mut(entries.cast(), read as usize));
            }
            read
        }
    }
    unsafe extern "C" fn read_error(
        queue: *mut fid_cq,
        entry: *mut fi_cq_err_entry,
        flags: u64,
    ) -> isize {
        // SAFETY: as in `open_fabric`.
        unsafe {
            if !INJECT_FAILS.swap(false, Relaxed) {
                return QUEUE.wait().readerr.unwrap()(queue, entry, flags);
            }
            (*entry).err = FI_EIO;
        }
        1
    }
    // SAFETY: as in `open_fabric`.
    unsafe {
        QUEUE_SIZE.store((*wanted).size, Relaxed);
        let code = DOMAIN.wait().cq_open.unwrap()(domain, wanted, made, context);
        if code == 0 {
            patch(&mut (**made).ops, &QUEUE, |calls| {
                calls.read = Some(read);
                calls.readerr = Some(read_error);
            });
        }
        code
    }
}

unsafe extern "C" fn open_endpoint(
    domain: *mut fid_domain,
    info: *mut fi_info,
    made: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    unsafe extern "C" fn close(endpoint: *mut fid) -> c_int {
        hang_if(&CLOSE_HANGS);
        // SAFETY: as in `open_fabric`.
        unsafe { ENDPOINT.wait().close.unwrap()(endpoint) }
    }
    unsafe extern "C" fn control(
        endpoint: *mut fid,
        command: c_int,
        argument: *mut c_void,
    ) -> c_int {
        if ENABLE_FAILS.load(Relaxed) && command == FI_ENABLE {
            return INVALID;
        }
        // SAFETY: as in `open_fabric`.
        unsafe { ENDPOINT.wait().control.unwrap()(endpoint, command, argument) }
    }
    // SAFETY: as in `open_fabric`.
    unsafe {
        if ENDPOINT_IS_REFUSED.load(Relaxed) {
            *made = std::ptr::dangling_mut();
            return INVALID;
        }
        assert_eq!(DOMAIN.wait().endpoint.unwrap()(domain, info, made, context), 0);
        // A provider may open connected endpoints for itself.
        if (*(*info).ep_attr).type_ != FI_EP_RDM {
            return 0;
        }
        patch(&mut (**made).fid.ops, &ENDPOINT, |calls| {
            calls.close = Some(close);
            calls.control = Some(control);
        });
        DEFAULT_FLAGS.store((*(*info).tx_attr).op_flags, Relaxed);
        transfers::patch_calls(&mut **made);
    }
    0
}
