//! Lending the program's own slice to the fabric, for the time of one call.
//!
//! Every other operation owns its buffer. A blocking call instead lends its slice, which saves a copy. That is sound
//! only if the call cannot return or unwind while the fabric has the slice. So a [`LentSlice`] is counted, and [`lend`] ends the
//! process if one is still out when its borrow ends.

use std::sync::Arc;
use std::time::Duration;

/// About how long a copy of so many bytes takes, and so how long a loan of them is worth waiting for.
pub(crate) fn copying_time(len: usize) -> Duration {
    const BYTES_A_NANOSECOND: u64 = 8;
    Duration::from_nanos(len as u64 / BYTES_A_NANOSECOND)
}

/// The right to use a slice as its pointer allows. Whoever holds it drops it only when the fabric has let go.
pub(crate) struct LentSlice<P> {
    bytes: P,
    _claim: Arc<()>,
}

/// The slice of a receive.
pub(crate) type LentRoom = LentSlice<*mut [u8]>;
/// The slice of a send.
pub(crate) type LentData = LentSlice<*const [u8]>;

// SAFETY: the slice is plain bytes, and stays borrowed exclusively for as long as the loan exists.
unsafe impl Send for LentRoom {}
// SAFETY: the same, with a shared borrow.
unsafe impl Send for LentData {}

impl<P: Copy> LentSlice<P> {
    pub(crate) fn bytes(&self) -> P {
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

fn count_loan<P, R>(bytes: P, borrower: impl FnOnce(LentSlice<P>) -> R) -> R {
    let borrow = Borrow(Arc::new(()));
    borrower(LentSlice { bytes, _claim: borrow.0.clone() })
}

/// Runs `borrower`, which must have dropped the loan by the time it returns.
pub(crate) fn lend<R>(room: &mut [u8], borrower: impl FnOnce(LentRoom) -> R) -> R {
    count_loan(room as _, borrower)
}

/// The same for a slice that is only read.
pub(crate) fn lend_to_read<R>(data: &[u8], borrower: impl FnOnce(LentData) -> R) -> R {
    count_loan(data as _, borrower)
}
