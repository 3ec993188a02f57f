//! Lending the program's own slice to the fabric, for the time of one call.
//!
//! Every other operation owns its buffer. A blocking receive instead lends its slice, which saves a copy. That is sound
//! only if the call cannot return or unwind while the fabric may write. So a [`LentSlice`] is counted, and [`lend`] ends the
//! process if one is still out when its borrow ends.

use std::sync::Arc;

/// The right to write a slice. Whoever holds it drops it only when the fabric has let go.
pub(crate) struct LentSlice {
    bytes: *mut [u8],
    _claim: Arc<()>,
}

// SAFETY: the slice is plain bytes, and `lend` keeps its exclusive borrow for as long as the loan exists.
unsafe impl Send for LentSlice {}

impl LentSlice {
    pub(crate) fn bytes(&self) -> *mut [u8] {
        self.bytes
    }
}

struct Borrow(Arc<()>);

impl Drop for Borrow {
    fn drop(&mut self) {
        if Arc::get_mut(&mut self.0).is_none() {
            std::process::abort();
        }
    }
}

/// Runs `borrower`, which must have dropped the loan by the time it returns.
pub(crate) fn lend<R>(bytes: &mut [u8], borrower: impl FnOnce(LentSlice) -> R) -> R {
    let borrow = Borrow(Arc::new(()));
    borrower(LentSlice { bytes, _claim: borrow.0.clone() })
}
