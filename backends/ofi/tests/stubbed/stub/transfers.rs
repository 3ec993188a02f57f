//! The stub's part in an endpoint's sends and accesses: it limits their size, and counts them.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use ofi_sys::*;

use super::patch;

/// The provider's `max_msg_size`. It refuses any larger transfer.
pub(crate) static LARGEST_BYTES: AtomicUsize = AtomicUsize::new(usize::MAX);
/// What efa answers when it is asked whether it emulates reads.
pub(crate) static EMULATES_READS: AtomicBool = AtomicBool::new(false);
/// The reads that were posted, and those that were refused for the moment.
pub(crate) static READS: AtomicUsize = AtomicUsize::new(0);
pub(crate) static REFUSED_READS: AtomicUsize = AtomicUsize::new(0);
/// The atomic accesses that were to complete only once their target could see them.
pub(crate) static DELIVERED_ATOMICS: AtomicUsize = AtomicUsize::new(0);
/// The message that fills a multi-receive buffer completes before the one in front of it, as if that came from a slow peer.
pub(crate) static OVERTAKES: AtomicBool = AtomicBool::new(false);
/// How often that has happened.
pub(crate) static OVERTAKEN: AtomicUsize = AtomicUsize::new(0);

static TAGGED: OnceLock<fi_ops_tagged> = OnceLock::new();
static RMA: OnceLock<fi_ops_rma> = OnceLock::new();
static ATOMIC: OnceLock<fi_ops_atomic> = OnceLock::new();
static OPTIONS: OnceLock<fi_ops_ep> = OnceLock::new();

/// # Safety
/// The endpoint has just been made.
pub(super) unsafe fn patch_calls(endpoint: &mut fid_ep) {
    // SAFETY: each table that the endpoint has is valid.
    unsafe {
        patch(&mut endpoint.ops, &OPTIONS, |calls| calls.getopt = Some(get_option));
        patch(&mut endpoint.tagged, &TAGGED, |calls| calls.send = Some(send));
        if !endpoint.rma.is_null() {
            patch(&mut endpoint.rma, &RMA, |calls| {
                calls.read = Some(read);
                calls.writemsg = Some(write);
            });
        }
        if !endpoint.atomic.is_null() {
            patch(&mut endpoint.atomic, &ATOMIC, |calls| {
                calls.readwritemsg = Some(fetch);
                calls.compwritemsg = Some(compare);
            });
        }
    }
}

pub(super) fn overtake(entries: &mut [fi_cq_tagged_entry]) {
    for index in 1..entries.len() {
        let fills_buffer = entries[index].flags & FI_MULTI_RECV != 0;
        if fills_buffer && entries[index].op_context == entries[index - 1].op_context {
            entries.swap(index - 1, index);
            OVERTAKEN.fetch_add(1, Relaxed);
        }
    }
}

fn if_it_fits(len: usize, post: impl FnOnce() -> isize) -> isize {
    if len > LARGEST_BYTES.load(Relaxed) { -(FI_EMSGSIZE as isize) } else { post() }
}

fn count_atomic(flags: u64, code: isize) -> isize {
    let is_delivered = code == 0 && flags & FI_DELIVERY_COMPLETE != 0;
    DELIVERED_ATOMICS.fetch_add(is_delivered.into(), Relaxed);
    code
}

unsafe extern "C" fn get_option(
    endpoint: *mut fid,
    level: c_int,
    name: c_int,
    value: *mut c_void,
    len: *mut usize,
) -> c_int {
    const FI_OPT_EFA_EMULATED_READ: c_int = -0xefa_0000 + 1;
    // SAFETY: that option is a `bool`. Here and below, the provider's own call gets the arguments as they came.
    unsafe {
        if name != FI_OPT_EFA_EMULATED_READ {
            return OPTIONS.wait().getopt.unwrap()(endpoint, level, name, value, len);
        }
        *value.cast() = EMULATES_READS.load(Relaxed);
    }
    0
}

unsafe extern "C" fn send(
    endpoint: *mut fid_ep,
    start: *const c_void,
    len: usize,
    descriptor: *mut c_void,
    peer: fi_addr_t,
    tag: u64,
    context: *mut c_void,
) -> isize {
    let real = TAGGED.wait().send.unwrap();
    // SAFETY: as in `get_option`.
    if_it_fits(len, || unsafe { real(endpoint, start, len, descriptor, peer, tag, context) })
}

unsafe extern "C" fn read(
    endpoint: *mut fid_ep,
    start: *mut c_void,
    len: usize,
    descriptor: *mut c_void,
    peer: fi_addr_t,
    address: u64,
    key: u64,
    context: *mut c_void,
) -> isize {
    let real = RMA.wait().read.unwrap();
    // SAFETY: as in `get_option`.
    let code = if_it_fits(len, || unsafe {
        real(endpoint, start, len, descriptor, peer, address, key, context)
    });
    (if code == 0 { &READS } else { &REFUSED_READS }).fetch_add(1, Relaxed);
    code
}

unsafe extern "C" fn write(endpoint: *mut fid_ep, message: *const fi_msg_rma, flags: u64) -> isize {
    let real = RMA.wait().writemsg.unwrap();
    // SAFETY: as in `get_option`.
    unsafe { if_it_fits((*(*message).rma_iov).len, || real(endpoint, message, flags)) }
}

unsafe extern "C" fn fetch(
    endpoint: *mut fid_ep,
    message: *const fi_msg_atomic,
    results: *mut fi_ioc,
    descriptors: *mut *mut c_void,
    count: usize,
    flags: u64,
) -> isize {
    let real = ATOMIC.wait().readwritemsg.unwrap();
    // SAFETY: as in `get_option`.
    count_atomic(flags, unsafe { real(endpoint, message, results, descriptors, count, flags) })
}

unsafe extern "C" fn compare(
    endpoint: *mut fid_ep,
    message: *const fi_msg_atomic,
    expected: *const fi_ioc,
    its_descriptors: *mut *mut c_void,
    its_count: usize,
    results: *mut fi_ioc,
    descriptors: *mut *mut c_void,
    count: usize,
    flags: u64,
) -> isize {
    let real = ATOMIC.wait().compwritemsg.unwrap();
    // SAFETY: as in `get_option`.
    count_atomic(flags, unsafe {
        real(
            endpoint,
            message,
            expected,
            its_descriptors,
            its_count,
            results,
            descriptors,
            count,
            flags,
        )
    })
}
