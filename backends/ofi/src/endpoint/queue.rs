//! Reading the completion queue, and sleeping on it.

use std::os::fd::BorrowedFd;
use std::ptr::null_mut;
use std::time::{Duration, Instant};

use fabric_contract::{Completion, Fault, Strategy, TagBits};
use ofi_sys::*;

use super::probing::Peek;
use super::{AGAIN, Endpoint};
use crate::context::{Operation, Role};
use crate::status::{check, describe, text};

const ERROR_AVAILABLE: isize = -(FI_EAVAIL as isize);

/// A sleep that ends sooner was none, and so many of those in a row end the trust in the descriptor.
const NO_SLEEP: Duration = Duration::from_micros(20);
const FALSE_ALARMS: u32 = 16;

impl Endpoint {
    /// Reads the completion queue. Returns whether it held anything.
    #[inline]
    pub(super) fn read_queue(&mut self, completions: &mut Vec<Completion>) -> Result<bool, Fault> {
        // SAFETY: the entries are room for that many, in the queue's format.
        let count = self.watchdog.watch(|| unsafe {
            fi_cq_read(self.resources.queue, self.entries.as_mut_ptr().cast(), self.entries.len())
        });
        match count {
            AGAIN => return Ok(false),
            ERROR_AVAILABLE => return self.read_error(completions).map(|()| true),
            _ => check("fi_cq_read", count)?,
        }
        self.false_alarms = 0;
        let multi_recv = self.capabilities.strategy == Strategy::MultiRecv;
        for index in 0..count as usize {
            let fi_cq_tagged_entry { op_context, flags, len, buf, tag, .. } = self.entries[index];
            // SAFETY: every operation that completes was posted with one of this endpoint's contexts.
            let operation = unsafe { Operation::of(op_context) };
            let Operation { op, start, role, .. } = *operation;
            let mut completion = Completion::received(op, TagBits::tag(tag), len);
            match role {
                Role::Whole => {}
                Role::Contact => continue,
                Role::Peek => {
                    self.peek_ended(op, Peek::Found);
                    continue;
                }
                Role::Piece => {
                    operation.end();
                    completions.extend(self.pieces.handle_ended(op, tag, len));
                    continue;
                }
            }
            if multi_recv && start != 0 && flags & FI_TAGGED == 0 {
                // The entry that gives the buffer back may hold no message.
                let has_message = flags & FI_RECV != 0 && len > 0;
                (completion.offset, completion.len) =
                    if has_message { (buf.addr() - start, len) } else { (0, 0) };
                let closes = flags & FI_MULTI_RECV != 0;
                completion.last = if self.quirks.closes_multi_recv_early {
                    operation.filling.handle_completion(completion.offset, completion.len, closes)
                } else {
                    closes
                };
            }
            if completion.last {
                operation.end();
            }
            completions.push(completion);
        }
        Ok(true)
    }

    fn read_error(&mut self, completions: &mut Vec<Completion>) -> Result<(), Fault> {
        let mut error = fi_cq_err_entry::default();
        // SAFETY: a zeroed entry asks the provider to keep its own details.
        if unsafe { fi_cq_readerr(self.resources.queue, &mut error, 0) } < 1 {
            return Ok(());
        }
        // The context of an inject's error is null, or the endpoint's.
        let contacts = self.resources.contact.iter().flat_map(|memory| memory.contexts.all());
        let mut all = self.resources.contexts.all().iter().chain(contacts);
        let known = all.find(|ours| ours.cast() == error.op_context);
        let operation = known.map(|&context| {
            // SAFETY: it is one of this endpoint's.
            let operation = unsafe { Operation::of(context.cast()) };
            operation.end();
            (operation.op, operation.peer, operation.role)
        });
        if let Some((op, _, Role::Peek)) = operation.filter(|_| error.err == FI_ENOMSG) {
            self.peek_ended(op, Peek::Idle);
            return Ok(());
        }
        // SAFETY: the details are valid until the queue is next read.
        let detail = unsafe {
            text(fi_cq_strerror(
                self.resources.queue,
                error.prov_errno,
                error.err_data,
                null_mut(),
                0,
            ))
        };
        let cause = format!("a transfer failed: {} ({detail})", describe(error.err.abs()));
        match operation {
            Some((_, peer @ Some(_), _)) => return Err(Fault { peer, cause }),
            // A sender has died halfway through a packet. The buffer is needed for the next.
            Some((op, None, Role::Whole)) if self.outlives_ranks => {
                completions.push(Completion::sent(op))
            }
            _ => _ = self.unattributed.get_or_insert(cause),
        }
        Ok(())
    }

    pub(super) fn sleep_on_queue(&mut self, timeout: Duration, also: &[BorrowedFd<'_>]) {
        // No completion tells that the provider has room for a piece.
        let timeout = if self.pieces.are_due() { timeout.min(NO_SLEEP) } else { timeout };
        // The descriptor of 1.17's `net` can stay ready with nothing to read. Naps then take its place.
        if let Some(naps) = self.false_alarms.checked_sub(FALSE_ALARMS) {
            self.false_alarms += u32::from(naps < 64);
            self.doorbell.wait(None, also, timeout.min(NO_SLEEP * (1 << (naps / 8))));
            return;
        }
        let mut queue = self.resources.queue.cast();
        let start = Instant::now();
        let descriptor = self.resources.descriptor.filter(|_| self.capabilities.wakes);
        // SAFETY: the queue is open, and owns the descriptor.
        unsafe {
            let mut try_wait = || fi_trywait(self.resources.fabric, &mut queue, 1);
            if descriptor.is_none() || self.watchdog.watch(&mut try_wait) == 0 {
                self.doorbell.wait(descriptor.map(|fd| BorrowedFd::borrow_raw(fd)), also, timeout);
            }
        }
        let was_cut_short = descriptor.is_some() && start.elapsed() < NO_SLEEP.min(timeout);
        self.false_alarms = if was_cut_short { self.false_alarms + 1 } else { 0 };
    }
}
