//! The calls that jump through an object's table. In C they are inline functions, so the library does not export them.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::ptr::{null, null_mut};

use crate::*;

/// A provider fills every place of a table, if only with a call that fails.
const FILLED: &str = "the provider has left a call out of its table";

/// Declares calls that pass their arguments on as they are, each to a member of a table.
macro_rules! jumps {
    ($(#[jump($table:expr, $member:ident)] fn $name:ident($($argument:ident: $type:ty),* $(,)?) -> $result:ty;)*) => {$(
        #[inline]
        pub unsafe fn $name($($argument: $type),*) -> $result {
            // SAFETY: the caller's duty.
            unsafe { (*$table).$member.expect(FILLED)($($argument),*) }
        }
    )*};
}

jumps! {
    #[jump((*object).ops, close)]
    fn fi_close(object: *mut fid) -> c_int;
    #[jump((*object).ops, control)]
    fn fi_control(object: *mut fid, command: c_int, argument: *mut c_void) -> c_int;

    #[jump((*fabric).ops, domain)]
    fn fi_domain(
        fabric: *mut fid_fabric, wanted: *mut fi_info, made: *mut *mut fid_domain, context: *mut c_void,
    ) -> c_int;
    #[jump((*fabric).ops, passive_ep)]
    fn fi_passive_ep(
        fabric: *mut fid_fabric, wanted: *mut fi_info, made: *mut *mut fid_pep, context: *mut c_void,
    ) -> c_int;
    #[jump((*fabric).ops, eq_open)]
    fn fi_eq_open(
        fabric: *mut fid_fabric, wanted: *mut fi_eq_attr, made: *mut *mut fid_eq, context: *mut c_void,
    ) -> c_int;
    #[jump((*fabric).ops, trywait)]
    fn fi_trywait(fabric: *mut fid_fabric, objects: *mut *mut fid, count: c_int) -> c_int;

    #[jump((*domain).ops, av_open)]
    fn fi_av_open(
        domain: *mut fid_domain, wanted: *mut fi_av_attr, made: *mut *mut fid_av, context: *mut c_void,
    ) -> c_int;
    #[jump((*domain).ops, cq_open)]
    fn fi_cq_open(
        domain: *mut fid_domain, wanted: *mut fi_cq_attr, made: *mut *mut fid_cq, context: *mut c_void,
    ) -> c_int;
    #[jump((*domain).ops, endpoint)]
    fn fi_endpoint(
        domain: *mut fid_domain, wanted: *mut fi_info, made: *mut *mut fid_ep, context: *mut c_void,
    ) -> c_int;

    #[jump((*addresses).ops, insert)]
    fn fi_av_insert(
        addresses: *mut fid_av, address: *const c_void, count: usize, inserted: *mut fi_addr_t, flags: u64,
        context: *mut c_void,
    ) -> c_int;

    #[jump((*events).ops, read)]
    fn fi_eq_read(events: *mut fid_eq, kind: *mut u32, entry: *mut c_void, len: usize, flags: u64) -> isize;
    #[jump((*events).ops, readerr)]
    fn fi_eq_readerr(events: *mut fid_eq, error: *mut fi_eq_err_entry, flags: u64) -> isize;

    #[jump((*queue).ops, read)]
    fn fi_cq_read(queue: *mut fid_cq, entries: *mut c_void, count: usize) -> isize;
    #[jump((*queue).ops, readerr)]
    fn fi_cq_readerr(queue: *mut fid_cq, error: *mut fi_cq_err_entry, flags: u64) -> isize;
    #[jump((*queue).ops, strerror)]
    fn fi_cq_strerror(
        queue: *mut fid_cq, code: c_int, details: *const c_void, room: *mut c_char, len: usize,
    ) -> *const c_char;

    #[jump((*object.cast::<fid_ep>()).ops, cancel)]
    fn fi_cancel(object: *mut fid, context: *mut c_void) -> isize;
    #[jump((*object.cast::<fid_ep>()).ops, getopt)]
    fn fi_getopt(object: *mut fid, level: c_int, name: c_int, value: *mut c_void, len: *mut usize) -> c_int;
    #[jump((*object.cast::<fid_ep>()).ops, setopt)]
    fn fi_setopt(object: *mut fid, level: c_int, name: c_int, value: *const c_void, len: usize) -> c_int;

    #[jump((*object.cast::<fid_ep>()).cm, getname)]
    fn fi_getname(object: *mut fid, address: *mut c_void, len: *mut usize) -> c_int;

    #[jump((*listener).cm, listen)]
    fn fi_listen(listener: *mut fid_pep) -> c_int;
    #[jump((*listener).cm, reject)]
    fn fi_reject(listener: *mut fid_pep, request: *mut fid, data: *const c_void, len: usize) -> c_int;
    #[jump((*endpoint).cm, connect)]
    fn fi_connect(endpoint: *mut fid_ep, address: *const c_void, data: *const c_void, len: usize) -> c_int;
    #[jump((*endpoint).cm, accept)]
    fn fi_accept(endpoint: *mut fid_ep, data: *const c_void, len: usize) -> c_int;

    #[jump((*endpoint).msg, recv)]
    fn fi_recv(
        endpoint: *mut fid_ep, start: *mut c_void, len: usize, descriptor: *mut c_void, peer: fi_addr_t,
        context: *mut c_void,
    ) -> isize;
    #[jump((*endpoint).msg, recvmsg)]
    fn fi_recvmsg(endpoint: *mut fid_ep, message: *const fi_msg, flags: u64) -> isize;
    #[jump((*endpoint).msg, send)]
    fn fi_send(
        endpoint: *mut fid_ep, start: *const c_void, len: usize, descriptor: *mut c_void, peer: fi_addr_t,
        context: *mut c_void,
    ) -> isize;
    #[jump((*endpoint).msg, inject)]
    fn fi_inject(endpoint: *mut fid_ep, start: *const c_void, len: usize, peer: fi_addr_t) -> isize;

    #[jump((*endpoint).tagged, recv)]
    fn fi_trecv(
        endpoint: *mut fid_ep, start: *mut c_void, len: usize, descriptor: *mut c_void, peer: fi_addr_t,
        tag: u64, ignore: u64, context: *mut c_void,
    ) -> isize;
    #[jump((*endpoint).tagged, recvmsg)]
    fn fi_trecvmsg(endpoint: *mut fid_ep, message: *const fi_msg_tagged, flags: u64) -> isize;
    #[jump((*endpoint).tagged, send)]
    fn fi_tsend(
        endpoint: *mut fid_ep, start: *const c_void, len: usize, descriptor: *mut c_void, peer: fi_addr_t,
        tag: u64, context: *mut c_void,
    ) -> isize;
    #[jump((*endpoint).tagged, inject)]
    fn fi_tinject(endpoint: *mut fid_ep, start: *const c_void, len: usize, peer: fi_addr_t, tag: u64) -> isize;

    #[jump((*endpoint).rma, read)]
    fn fi_read(
        endpoint: *mut fid_ep, start: *mut c_void, len: usize, descriptor: *mut c_void, peer: fi_addr_t,
        address: u64, key: u64, context: *mut c_void,
    ) -> isize;
    #[jump((*endpoint).rma, writemsg)]
    fn fi_writemsg(endpoint: *mut fid_ep, message: *const fi_msg_rma, flags: u64) -> isize;

    #[jump((*endpoint).atomic, readwritemsg)]
    fn fi_fetch_atomicmsg(
        endpoint: *mut fid_ep, message: *const fi_msg_atomic, results: *mut fi_ioc,
        result_descriptors: *mut *mut c_void, result_count: usize, flags: u64,
    ) -> isize;
    #[jump((*endpoint).atomic, compwritemsg)]
    fn fi_compare_atomicmsg(
        endpoint: *mut fid_ep, message: *const fi_msg_atomic, expected: *const fi_ioc,
        expected_descriptors: *mut *mut c_void, expected_count: usize, results: *mut fi_ioc,
        result_descriptors: *mut *mut c_void, result_count: usize, flags: u64,
    ) -> isize;
    #[jump((*endpoint).atomic, readwritevalid)]
    fn fi_fetch_atomicvalid(endpoint: *mut fid_ep, datatype: c_uint, operation: c_uint, count: *mut usize) -> c_int;
    #[jump((*endpoint).atomic, compwritevalid)]
    fn fi_compare_atomicvalid(endpoint: *mut fid_ep, datatype: c_uint, operation: c_uint, count: *mut usize) -> c_int;
}

pub unsafe fn fi_allocinfo() -> *mut fi_info {
    // SAFETY: a copy of nothing is an empty entry.
    unsafe { fi_dupinfo(null()) }
}

pub unsafe fn fi_enable(endpoint: *mut fid_ep) -> c_int {
    // SAFETY: the caller's duty.
    unsafe { fi_control(endpoint.cast(), FI_ENABLE, null_mut()) }
}

pub unsafe fn fi_ep_bind(endpoint: *mut fid_ep, other: *mut fid, flags: u64) -> c_int {
    // SAFETY: the caller's duty.
    unsafe { bind(endpoint.cast(), other, flags) }
}

pub unsafe fn fi_pep_bind(listener: *mut fid_pep, other: *mut fid, flags: u64) -> c_int {
    // SAFETY: the caller's duty.
    unsafe { bind(listener.cast(), other, flags) }
}

pub unsafe fn fi_mr_reg(
    domain: *mut fid_domain,
    start: *const c_void,
    len: usize,
    access: u64,
    offset: u64,
    key: u64,
    flags: u64,
    made: *mut *mut fid_mr,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the caller's duty.
    unsafe {
        let register = (*(*domain).mr).reg.expect(FILLED);
        register(domain.cast(), start, len, access, offset, key, flags, made, context)
    }
}

pub unsafe fn fi_mr_bind(region: *mut fid_mr, other: *mut fid, flags: u64) -> c_int {
    // SAFETY: the caller's duty.
    unsafe { bind(region.cast(), other, flags) }
}

pub unsafe fn fi_mr_enable(region: *mut fid_mr) -> c_int {
    // SAFETY: the caller's duty.
    unsafe { fi_control(region.cast(), FI_ENABLE, null_mut()) }
}

unsafe fn bind(object: *mut fid, other: *mut fid, flags: u64) -> c_int {
    // SAFETY: the caller's duty.
    unsafe { (*(*object).ops).bind.expect(FILLED)(object, other, flags) }
}
