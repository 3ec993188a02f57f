//! Receiving by [`Strategy::Probe`](fabric_contract::Strategy::Probe).
//!
//! Buffers for packets and for pooled payloads wait unposted, in a queue each. The first of a queue is posted as a peek that
//! claims a message. If that finds one, the buffer is posted again, to receive it.

use fabric_contract::{Completion, Fault, Posted, TagBits};
use ofi_sys::{FI_CLAIM, FI_PEEK};

use super::Endpoint;

/// How far the first spare of a queue has got.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Peek {
    Idle,
    Posted,
    Found,
}

impl Endpoint {
    pub(super) fn probe_and_read(
        &mut self,
        completions: &mut Vec<Completion>,
    ) -> Result<(), Fault> {
        // A message takes a round to be peeked at, and another to be claimed.
        for _ in 0..2 {
            self.probe(0)?;
            self.probe(1)?;
            while self.read_queue(completions)? {}
        }
        Ok(())
    }

    /// Takes the first spare of a queue one step on: to a peek, or from a find to its receive.
    fn probe(&mut self, queue: usize) -> Result<(), Fault> {
        let Some(&(post, span)) = self.spares.0[queue].front() else { return Ok(()) };
        let (flags, next) = match self.peeks[queue] {
            Peek::Idle => (FI_PEEK | FI_CLAIM, Peek::Posted),
            Peek::Posted => return Ok(()),
            Peek::Found => (FI_CLAIM, Peek::Idle),
        };
        // SAFETY: a spare is a pending receive.
        if unsafe { self.post_receive(post, span, TagBits::of_receive(post), flags) }?
            == Posted::Pending
        {
            self.peeks[queue] = next;
            if next == Peek::Idle {
                self.spares.0[queue].pop_front();
            }
        }
        Ok(())
    }

    /// Posts the receives of what peeks have found, and says whether none is left. 1.17's `net` loses a
    /// short message if any other receive is posted between its peek and its claim.
    pub(super) fn claim_finds(&mut self) -> Result<bool, Fault> {
        for queue in 0..self.peeks.len() {
            if self.peeks[queue] == Peek::Found {
                self.probe(queue)?;
            }
        }
        Ok(!self.peeks.contains(&Peek::Found))
    }

    pub(super) fn peek_ended(&mut self, op: u32, next: Peek) {
        let is_packet = self.spares.0[0].front().is_some_and(|(post, _)| post.op == op);
        self.peeks[usize::from(!is_packet)] = next;
    }
}
