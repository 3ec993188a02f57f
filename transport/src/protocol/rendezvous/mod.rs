//! Large messages, whose payloads travel apart from their records and are never copied.
//!
//! The sender announces a payload with `ReadyToSend`, and keeps it. The receiver picks when it comes, and into which
//! buffer, so a slow receiver holds only announcements. The announcement names one of four routes:
//!
//! | Route | The receiver, once it has a buffer | The sender lets go |
//! |---|---|---|
//! | Mapped | needs none: it takes a view of the sender's pool, and sends `Taken`. If it cannot, this is a push | on `Taken` |
//! | Read | reads the payload, and sends `Taken` | on `Taken` |
//! | Ahead | posts a receive, which matches the send that was posted with the announcement | when that send ends |
//! | Push | posts a receive, and sends `ClearToSend` | when the send that follows ends |
//!
//! On the first three the sender need not poll. A library may copy a short payload that is sent ahead, so those have an
//! allowance for each peer, which `Landed` gives back. A payload that finds none is pushed.

mod incoming;
mod outgoing;

use super::wire::Control;
use fabric_contract::{AHEAD_TAGS, Pull};

pub(crate) use incoming::{Fetch, IncomingOffer, Source};
pub(super) use incoming::{Landings, ReceivePool};
pub(super) use outgoing::{Offers, OutgoingOffer};

/// What a library holds of a payload that stays at its sender.
const HEADER_CHARGE: u32 = 256;

/// The payloads that are sent ahead between this port and one peer.
#[derive(Default)]
pub(super) struct AheadTags {
    /// The tags in use towards the peer, a bit each, and their charge.
    used: u32,
    charged: u32,
    /// The tags of the peer's that have landed, and their charge, until `Landed` tells of them.
    owed: u32,
    owed_charge: u32,
    /// The charge of the peer's payloads that wait for a buffer here.
    waiting_charge: usize,
}

impl AheadTags {
    fn take(&mut self, charge: u32, allowance: u32) -> Option<u32> {
        let tag = self.used.trailing_ones();
        if tag == AHEAD_TAGS || self.charged + charge > allowance {
            return None;
        }
        self.used |= 1 << tag;
        self.charged += charge;
        Some(tag)
    }

    pub(super) fn handle_landed(&mut self, tags: u32, charge: u32) -> Option<()> {
        self.charged = self.charged.checked_sub(charge).filter(|_| self.used & tags == tags)?;
        self.used &= !tags;
        Some(())
    }

    /// The record that gives back what is owed, if anything is.
    pub(super) fn repayment(&mut self) -> Option<Control<'static>> {
        let tags = std::mem::take(&mut self.owed);
        (tags != 0).then(|| Control::Landed { tags, charge: std::mem::take(&mut self.owed_charge) })
    }
}

/// How this port's payloads are pulled.
#[derive(Clone, Copy)]
pub(super) struct Policy {
    pull: Pull,
    /// What a library may be holding of one peer's payloads, without a loan.
    allowance: u32,
}

impl Policy {
    pub(super) fn new(pull: Pull, budget_bytes: usize, peers: u32) -> Self {
        Self { pull, allowance: (budget_bytes / 2 / peers as usize).clamp(512, 1 << 20) as u32 }
    }

    fn charge(self, len: u32) -> u32 {
        match self.pull {
            Pull::Rendezvous { buffered_bytes } if len as usize <= buffered_bytes => len,
            _ => HEADER_CHARGE,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tag_is_not_used_again_until_it_has_landed_and_the_allowance_holds() {
        let mut tags = AheadTags::default();
        let taken: Vec<_> = std::iter::from_fn(|| tags.take(10, 1000)).collect();
        assert!(taken.into_iter().eq(0..AHEAD_TAGS));
        tags.handle_landed(1 << 5, 10).unwrap();
        assert_eq!(tags.handle_landed(1 << 5, 10), None);
        assert_eq!([tags.take(700, 1000), tags.take(690, 1000)], [None, Some(5)]);
    }
}
