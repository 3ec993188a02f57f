//! Requests whose data stays the program's. They have no tag, no deadline and no buffer for their answer.

use super::rpc::Answer;
use super::wire::{Envelope, Purpose};
use super::{ChannelIndex, Injector, Protocol, fault};
use crate::RequestId;
use fabric_contract::Fault;

impl Protocol {
    #[inline(always)]
    fn open_plain_request(
        &mut self,
        channel: ChannelIndex,
        peer: u32,
        len: usize,
    ) -> (RequestId, Envelope) {
        let id = self.client.open(peer, channel, 0, Answer::Anywhere, None);
        let purpose = Purpose::Request { id: id.0 as u32, capacity: None };
        (id, self.count_request(channel, peer, purpose, 0, len))
    }

    /// Sends an accepted request of up to `eager_bytes`.
    #[inline(always)]
    pub(crate) fn request_eagerly(
        &mut self,
        channel: ChannelIndex,
        peer: u32,
        bytes: &[u8],
        fabric: &mut impl Injector,
    ) -> RequestId {
        let (id, envelope) = self.open_plain_request(channel, peer, bytes.len());
        self.send_eagerly(channel, peer, envelope, bytes, fabric);
        id
    }

    /// Announces a longer one, whose bytes the link is lent.
    pub(crate) fn announce_lent_request(
        &mut self,
        channel: ChannelIndex,
        peer: u32,
        bytes: &[u8],
    ) -> RequestId {
        let (id, envelope) = self.open_plain_request(channel, peer, bytes.len());
        self.offer_lent(channel, peer, envelope, bytes);
        id
    }

    /// Whether that request still needs its loan.
    pub(crate) fn has_lent_request(&self) -> bool {
        self.offers.has_lent_request()
    }

    /// Whether its server has neither asked for it nor declined it.
    pub(crate) fn is_lent_request_unsent(&self) -> bool {
        self.offers.is_lent_request_unsent()
    }

    /// If so, has a copy of its bytes wait in their place.
    pub(crate) fn copy_lent_request(&mut self, bytes: &[u8]) -> Result<(), Fault> {
        if self.is_lent_request_unsent() {
            let copy = self.staging.copy(bytes).map_err(fault)?;
            self.offers.replace_lent_request(copy.freeze());
        }
        Ok(())
    }
}
