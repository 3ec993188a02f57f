//! What a completion points back at.

use std::ffi::c_void;

use ofi_sys::fi_context2;

use crate::multi_recv::Filling;

/// The record that is posted with an operation.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Context {
    /// The provider may use this, even from a thread of its own, until the operation ends.
    provider: fi_context2,
    operation: Operation,
}

/// What the endpoint remembers of an operation.
#[derive(Default)]
pub(crate) struct Operation {
    pub(crate) op: u32,
    pub(crate) peer: Option<u32>,
    /// The start of a pending receive's buffer, or else 0.
    pub(crate) start: usize,
    /// It is a send or an access that has not completed.
    pub(crate) is_sending: bool,
    pub(crate) is_get: bool,
    pub(crate) role: Role,
    pub(crate) filling: Filling,
}

/// What an operation's completion means.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Role {
    /// The protocol's operation has ended.
    #[default]
    Whole,
    /// A peek has found a message.
    Peek,
    /// A piece of the protocol's operation has ended, which may be its only one.
    Piece,
    /// A read that only made a connection has ended.
    Contact,
}

impl Operation {
    /// The endpoint's part of a context. A reference to the whole would cover the provider's part too.
    ///
    /// # Safety
    /// It is a [`Context`] of the caller's endpoint, and the reference ends before another is made.
    #[inline]
    pub(crate) unsafe fn of<'a>(context: *mut c_void) -> &'a mut Self {
        // SAFETY: the caller's duty.
        unsafe { &mut (*context.cast::<Context>()).operation }
    }

    /// Notes that the operation is over.
    #[inline]
    pub(crate) fn end(&mut self) {
        self.start = 0;
        self.is_sending = false;
    }

    pub(crate) fn is_receiving(&self) -> bool {
        self.start != 0 && self.role != Role::Peek
    }
}
