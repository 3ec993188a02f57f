//! Accesses to a peer's memory.

use std::ffi::c_void;
use std::mem::offset_of;

use fabric_contract::{Access, Operands, RemoteKey, RemoteSupport, Span, Support};
use ofi_sys::*;

use crate::info::{ATOMICS, WRITING};
use crate::quirks::Quirks;
use crate::resources::{Region, Resources};

/// The flags of an access that writes. Without them it may complete before the owner of the memory can see it.
const DELIVERED: u64 = FI_COMPLETION | FI_DELIVERY_COMPLETE;

/// What the provider does by itself, given the capabilities that were asked of it.
pub(crate) fn support(resources: &Resources, quirks: Quirks, asked: u64) -> RemoteSupport {
    let has = |needed: u64| asked & needed == needed;
    let way = |is_native, is_direct| match (is_native, is_direct) {
        (false, _) => Support::Emulated,
        (true, false) => Support::Assisted,
        (true, true) => Support::Direct,
    };
    RemoteSupport {
        put: way(has(WRITING), quirks.writes_alone),
        get: way(has(WRITING), quirks.reads_alone),
        // Most providers carry these out in software.
        atomics: way(has(ATOMICS) && has_atomics(resources), false),
        published: way(resources.is_readable, quirks.reads_alone),
    }
}

pub(crate) fn has_atomics(resources: &Resources) -> bool {
    let mut count = 0;
    // SAFETY: the endpoint is open.
    unsafe {
        fi_fetch_atomicvalid(resources.endpoint, FI_UINT64, FI_SUM, &mut count) == 0
            && fi_compare_atomicvalid(resources.endpoint, FI_UINT64, FI_CSWAP, &mut count) == 0
    }
}

/// Posts an access, whose completion means that it has taken effect. Returns libfabric's code.
///
/// # Safety
/// As for [`Fabric::access`](fabric_contract::Fabric::access). The endpoint is open, and the context is free.
#[inline]
pub(crate) unsafe fn post(
    endpoint: *mut fid_ep,
    access: Access,
    span: Span<Region>,
    peer: fi_addr_t,
    RemoteKey { address, key }: RemoteKey,
    context: *mut c_void,
) -> isize {
    let mut descriptor = span.registration.descriptor;
    // SAFETY: the caller's duty. Arrays of one element are read during the call.
    unsafe {
        match access {
            Access::Get => fi_read(
                endpoint,
                span.start.cast(),
                span.len,
                descriptor,
                peer,
                address,
                key,
                context,
            ),
            Access::Put => {
                let source = iovec { iov_base: span.start.cast(), iov_len: span.len };
                let target = fi_rma_iov { addr: address, len: span.len, key };
                let message = fi_msg_rma {
                    msg_iov: &source,
                    desc: &mut descriptor,
                    iov_count: 1,
                    addr: peer,
                    rma_iov: &target,
                    rma_iov_count: 1,
                    context,
                    data: 0,
                };
                fi_writemsg(endpoint, &message, DELIVERED)
            }
            Access::FetchAdd | Access::CompareSwap => {
                let word_at = |offset| fi_ioc { addr: span.start.add(offset).cast(), count: 1 };
                let operand = word_at(offset_of!(Operands, operand));
                let expected = word_at(offset_of!(Operands, expected));
                let mut found = word_at(offset_of!(Operands, found));
                let target = fi_rma_ioc { addr: address, count: 1, key };
                let desc = &raw mut descriptor;
                let message = fi_msg_atomic {
                    msg_iov: &operand,
                    desc,
                    iov_count: 1,
                    addr: peer,
                    rma_iov: &target,
                    rma_iov_count: 1,
                    datatype: FI_UINT64,
                    op: if access == Access::FetchAdd { FI_SUM } else { FI_CSWAP },
                    context,
                    data: 0,
                };
                if access == Access::FetchAdd {
                    fi_fetch_atomicmsg(endpoint, &message, &mut found, desc, 1, DELIVERED)
                } else {
                    fi_compare_atomicmsg(
                        endpoint, &message, &expected, desc, 1, &mut found, desc, 1, DELIVERED,
                    )
                }
            }
        }
    }
}
