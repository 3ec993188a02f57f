//! Sending a blocking call's request from the program's own slice.
//!
//! A short or medium one is written straight into packets. A long one is *lent*, which needs care, since a send cannot be taken back:
//!
//! 1. The request is announced with the route `Push`, so the fabric does not have the slice yet.
//! 2. The server's `ClearToSend` shows that it has posted its receive. The slice is sent, and the call waits until it has left.
//! 3. If that has not come in the time that a copy takes, the slice is copied after all, and the copy is sent in its place.
//!
//! The program's events are kept meanwhile, so none of its handlers runs while the slice is lent.

use fabric_contract::{Fabric, Fault};

use super::driver::Driver;
use super::{Site, Wait};
use crate::buffer::{copying_time, lend_to_read};
use crate::protocol::ChannelIndex;
use crate::{Error, RequestId};

impl<B: Fabric> Driver<B> {
    /// Returns `None`, with nothing sent, if the bytes must first become a request of their own.
    #[inline]
    pub(super) fn request_from(
        &mut self,
        channel: ChannelIndex,
        peer: u32,
        bytes: &[u8],
        site: &Site<'_>,
    ) -> Result<Option<RequestId>, Error> {
        self.usable()?;
        let is_eager = bytes.len() <= self.protocol.eager_bytes();
        let is_worth_lending = bytes.len() >= self.services.matcher.lending().request_bytes;
        if !(is_eager || is_worth_lending)
            || self.protocol.losses().has(peer)
            || !self.protocol.accept_request(channel, peer, bytes.len())?
        {
            return Ok(None);
        }
        if !is_eager {
            return self.lend_request(channel, peer, bytes, site).map(Some);
        }
        let id = self.protocol.request_eagerly(channel, peer, bytes, &mut self.link);
        self.settle_send(Ok(Some(id)))
    }

    #[inline(never)]
    fn lend_request(
        &mut self,
        channel: ChannelIndex,
        peer: u32,
        bytes: &[u8],
        site: &Site<'_>,
    ) -> Result<RequestId, Error> {
        lend_to_read(bytes, |loan| {
            self.link.keep_loan(loan);
            let id = self.protocol.announce_lent_request(channel, peer, bytes);
            let sent = self.await_loan(bytes, site);
            sent.map(|()| id).map_err(|fault| self.fault_while_lending(fault))
        })
    }

    /// Returns once the slice has been sent, copied or declined.
    fn await_loan(&mut self, bytes: &[u8], site: &Site<'_>) -> Result<(), Fault> {
        let mut wait = Wait::new(site, Some(copying_time(bytes.len())));
        self.wait_until(&mut wait, |driver| !driver.protocol.is_lent_request_unsent())?;
        self.protocol.copy_lent_request(bytes)?;
        self.wait_until(&mut Wait::new(site, None), |driver| !driver.protocol.has_lent_request())?;
        self.link.drop_unsent_loan();
        Ok(())
    }
}
