//! What UCX calls back. A callback never calls UCX, and never unwinds.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::ffi::c_void;
use std::ptr::{null, null_mut};

use fabric_contract::{Completion, Spares, TagBits};
use ucx_sys::*;

/// An active message that came when no spare buffer could take it.
pub(crate) enum Parked {
    /// Its bytes are in [`Inbox::overflow`].
    Copied(usize),
    /// UCX's description of data that is still at the sender, and its length.
    Rendezvous(*mut c_void, usize),
}

/// What callbacks leave for the endpoint. It is never borrowed across a call to UCX.
#[derive(Default)]
pub(crate) struct Inbox {
    pub(crate) ended: Vec<(Completion, ucs_status_t)>,
    pub(crate) spares: Spares<ucp_mem_h>,
    /// For each queue of spares: messages, with their tags.
    pub(crate) parked: [VecDeque<(u32, Parked)>; 2],
    pub(crate) overflow: [VecDeque<u8>; 2],
    /// The endpoints that have failed.
    pub(crate) broken: Vec<(ucp_ep_h, ucs_status_t)>,
}

/// What the callback of an operation is given.
pub(crate) struct Context {
    pub(crate) inbox: *const RefCell<Inbox>,
    pub(crate) op: u32,
    pub(crate) peer: Option<u32>,
    /// An active message's header, which must last as long as its send.
    pub(crate) tag: u32,
    /// Null unless the operation is pending.
    pub(crate) request: *mut c_void,
    pub(crate) is_tag_receive: bool,
}

impl Default for Context {
    fn default() -> Self {
        Self {
            inbox: null(),
            op: 0,
            peer: None,
            tag: 0,
            request: null_mut(),
            is_tag_receive: false,
        }
    }
}

/// # Safety
/// `context` is the [`Context`] of a pending operation.
unsafe fn end(context: *mut c_void, status: ucs_status_t, tag: Option<u32>, len: usize) {
    // SAFETY: the caller's duty. The inbox outlives the worker.
    let (inbox, Context { op, tag: own, .. }) = unsafe {
        let context = context.cast::<Context>().read();
        (&*context.inbox, context)
    };
    inbox.borrow_mut().ended.push((Completion::received(op, tag.unwrap_or(own), len), status));
}

pub(crate) unsafe extern "C" fn sent(_: *mut c_void, status: ucs_status_t, context: *mut c_void) {
    // SAFETY: UCX gives back what the operation was posted with.
    unsafe { end(context, status, None, 0) }
}

pub(crate) unsafe extern "C" fn received(
    _: *mut c_void,
    status: ucs_status_t,
    info: *const ucp_tag_recv_info_t,
    context: *mut c_void,
) {
    // SAFETY: UCX gives back what the operation was posted with, and `info` is valid on success.
    unsafe {
        let (bits, len) =
            if status == UCS_OK { ((*info).sender_tag, (*info).length) } else { (0, 0) };
        end(context, status, Some(TagBits::tag(bits)), len);
    }
}

pub(crate) unsafe extern "C" fn fetched(
    _: *mut c_void,
    status: ucs_status_t,
    len: usize,
    context: *mut c_void,
) {
    // SAFETY: UCX gives back what the operation was posted with.
    unsafe { end(context, status, None, len) }
}

pub(crate) unsafe extern "C" fn broken(
    inbox: *mut c_void,
    endpoint: ucp_ep_h,
    status: ucs_status_t,
) {
    // SAFETY: the handler was set with the inbox, which outlives the worker.
    unsafe { &*inbox.cast::<RefCell<Inbox>>() }.borrow_mut().broken.push((endpoint, status));
}

/// The handler of the active messages for one queue of spares. Any size may come either way.
pub(crate) unsafe extern "C" fn active_message<const QUEUE: usize>(
    inbox: *mut c_void,
    header: *const c_void,
    header_bytes: usize,
    data: *mut c_void,
    len: usize,
    param: *const ucp_am_recv_param_t,
) -> ucs_status_t {
    // SAFETY: the handler was set with the inbox, and UCX's pointers are valid during the call.
    unsafe {
        let mut inbox = (*inbox.cast::<RefCell<Inbox>>()).borrow_mut();
        let tag = if header_bytes == size_of::<u32>() {
            header.cast::<u32>().read_unaligned()
        } else {
            0
        };
        if (*param).recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV != 0 {
            inbox.parked[QUEUE].push_back((tag, Parked::Rendezvous(data, len)));
            return UCS_INPROGRESS;
        }
        let message =
            if len == 0 { &[] } else { std::slice::from_raw_parts(data.cast::<u8>(), len) };
        if let Some(spare) = inbox.spares.0[QUEUE].pop_front() {
            inbox.ended.push((Completion::land(&[message], tag, spare), UCS_OK));
        } else {
            inbox.overflow[QUEUE].extend(message);
            inbox.parked[QUEUE].push_back((tag, Parked::Copied(len)));
        }
        UCS_OK
    }
}
