//! Handing one operation to libfabric, with the context by which its completion is known.

use std::ffi::c_void;
use std::ptr::null_mut;

use fabric_contract::{Access, Fault, Lane, Post, Posted, RemoteKey, Span, Strategy};
use ofi_sys::*;

use super::pieces::MORE;
use super::{AGAIN, Endpoint};
use crate::context::{Operation, Role};
use crate::remote;
use crate::resources::Region;
use crate::status::check;

impl Endpoint {
    /// Whether a test wants this post to meet `FI_EAGAIN`: three in seven do. They follow no period, with which a
    /// polling loop could fall in step.
    #[inline]
    pub(super) fn refuses(&mut self) -> bool {
        self.posts.as_mut().is_some_and(|posts| {
            *posts = posts.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            (*posts >> 16) % 7 < 3
        })
    }

    /// The context of an operation that is about to be posted.
    #[inline]
    pub(super) fn context(&mut self, post: Post, start: *mut u8, role: Role) -> *mut c_void {
        let context = self.resources.contexts.of(post.op).cast();
        let operation = Operation {
            op: post.op,
            peer: post.peer,
            start: start.addr(),
            role,
            ..Operation::default()
        };
        // SAFETY: it is one of this endpoint's.
        unsafe { *Operation::of(context) = operation };
        context
    }

    pub(super) fn contexts_where(
        &self,
        is_wanted: impl Fn(&Operation) -> bool,
    ) -> Vec<*mut c_void> {
        let all = self.resources.contexts.all().iter().map(|context| context.cast());
        // SAFETY: each is one of this endpoint's.
        all.filter(|&context| is_wanted(unsafe { Operation::of(context) })).collect()
    }

    #[inline]
    pub(super) fn is_untagged(&self, post: Post) -> bool {
        post.lane == Lane::Packet && self.capabilities.strategy == Strategy::MultiRecv
    }

    /// Posts a send to a peer that has been looked up, and whose adapter takes so much.
    ///
    /// # Safety
    /// As for [`Fabric::send`].
    #[inline(always)]
    pub(super) unsafe fn post_send(
        &mut self,
        post: Post,
        span: Span<Region>,
        tag: u64,
        role: Role,
    ) -> Result<Posted, Fault> {
        if self.refuses() {
            return Ok(Posted::Again);
        }
        let peer = post.peer.unwrap_or_default();
        let to = self.peers[peer as usize].address;
        let endpoint = self.resources.endpoint;
        let untagged = self.is_untagged(post);
        let start = span.start.cast();
        let len = span.len;
        let descriptor = span.registration.descriptor;
        let injected = len <= self.resources.inject_bytes && role == Role::Whole;
        let context = if injected { null_mut() } else { self.context(post, null_mut(), role) };
        // SAFETY: the caller keeps the span valid while the send is pending.
        let code = self.watchdog.watch_send(peer, || unsafe {
            match (injected, untagged) {
                (true, true) => fi_inject(endpoint, start, len, to),
                (true, false) => fi_tinject(endpoint, start, len, to, tag),
                (false, true) => fi_send(endpoint, start, len, descriptor, to, context),
                (false, false) => fi_tsend(endpoint, start, len, descriptor, to, tag, context),
            }
        });
        if code == 0 && !injected {
            // SAFETY: the context is one of this endpoint's.
            unsafe { Operation::of(context).is_sending = true };
        }
        let success = if injected { Posted::Done } else { Posted::Pending };
        posted("a send", code, success).map_err(|cause| Fault { peer: post.peer, cause })
    }

    /// The same for an access.
    ///
    /// # Safety
    /// As for [`Fabric::access`].
    #[inline]
    pub(super) unsafe fn post_access(
        &mut self,
        access: Access,
        post: Post,
        span: Span<Region>,
        target: RemoteKey,
        role: Role,
    ) -> Result<Posted, Fault> {
        if self.refuses() {
            return Ok(Posted::Again);
        }
        let peer = post.peer.unwrap_or_default();
        let address = self.peers[peer as usize].address;
        let context = self.context(post, null_mut(), role);
        // SAFETY: the caller's duty.
        let code = self.watchdog.watch_send(peer, || unsafe {
            remote::post(self.resources.endpoint, access, span, address, target, context)
        });
        // SAFETY: the context is one of this endpoint's.
        let operation = unsafe { Operation::of(context) };
        operation.is_sending = code == 0;
        operation.is_get = access == Access::Get;
        posted("an access to its memory", code, Posted::Pending)
            .map_err(|cause| Fault { peer: post.peer, cause })
    }

    /// Posts a receive, a peek (`FI_PEEK`), or the receive of what a peek has claimed (`FI_CLAIM`).
    ///
    /// # Safety
    /// As for [`Fabric::receive`].
    #[inline]
    pub(super) unsafe fn post_receive(
        &mut self,
        post: Post,
        span: Span<Region>,
        (tag, mut ignore): (u64, u64),
        flags: u64,
    ) -> Result<Posted, Fault> {
        // A provider that mismatches a late exact receive never refuses one.
        if self.refuses() && !(self.quirks.mismatches_unexpected && post.lane == Lane::Exact) {
            return Ok(Posted::Again);
        }
        let peeking = flags & FI_PEEK != 0;
        let role = match post.lane {
            _ if peeking => Role::Peek,
            Lane::Packet => Role::Whole,
            _ => Role::Piece,
        };
        // The provider that mishandles masks has no limit on a transfer.
        if post.lane != Lane::Packet && !self.quirks.mismatches_unexpected {
            ignore |= MORE;
        }
        let endpoint = self.resources.endpoint;
        let context = self.context(post, span.start, role);
        let addr = FI_ADDR_UNSPEC;
        let buffer = iovec { iov_base: span.start.cast(), iov_len: span.len };
        let mut descriptor = span.registration.descriptor;
        let msg_iov = &raw const buffer;
        let desc = &raw mut descriptor;
        let iov_count = usize::from(!peeking);
        // SAFETY: the caller's duty. An array of one element is read during the call.
        let code = self.watchdog.watch(|| unsafe {
            if self.is_untagged(post) {
                let message = fi_msg { msg_iov, desc, iov_count, addr, context, data: 0 };
                fi_recvmsg(endpoint, &message, FI_MULTI_RECV)
            } else if flags == 0 {
                fi_trecv(
                    endpoint,
                    buffer.iov_base,
                    span.len,
                    descriptor,
                    addr,
                    tag,
                    ignore,
                    context,
                )
            } else {
                let message =
                    fi_msg_tagged { msg_iov, desc, iov_count, addr, tag, ignore, context, data: 0 };
                fi_trecvmsg(endpoint, &message, flags)
            }
        });
        if code != 0 {
            self.context(post, null_mut(), Role::Whole);
        }
        Ok(posted("a receive", code, Posted::Pending)?)
    }
}

#[inline]
pub(super) fn posted(what: &str, code: isize, success: Posted) -> Result<Posted, String> {
    if code == AGAIN { Ok(Posted::Again) } else { check(what, code).map(|()| success) }
}
