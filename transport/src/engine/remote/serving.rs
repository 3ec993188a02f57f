//! Answering peers' requests for this port's memory. Each is checked as if its sender had checked nothing.

use super::{Ask, Grant, OFFSET_BITS};
use crate::engine::driver::Driver;
use crate::protocol::{ChannelIndex, fault};
use crate::{Channel, Event, Payload};
use fabric_contract::{Access, Fabric, Fault, Operands};

impl<B: Fabric> Driver<B> {
    /// Handles the events of the channel of remote memory. Returns whether there were any.
    #[inline]
    pub(in crate::engine) fn serve_remote(&mut self) -> Result<bool, Fault> {
        let is_remote =
            |channel: &ChannelIndex| self.protocol.channel_at(*channel) == Channel::REMOTE;
        self.remote.channel = self
            .remote
            .channel
            .or_else(|| self.protocol.service_channels().iter().copied().find(is_remote));
        match self.remote.channel.filter(|&channel| self.protocol.has_event(channel)) {
            Some(channel) => self.serve_channel(channel).map(|()| true),
            None => Ok(false),
        }
    }

    #[inline(never)]
    fn serve_channel(&mut self, channel: ChannelIndex) -> Result<(), Fault> {
        while let Some(event) = self.protocol.poll_event(channel)? {
            match event {
                Event::Request { from, tag, payload, mut responder } => {
                    // A request that is dropped fails its asker.
                    if let Some(mut answer) =
                        self.answer(self.protocol.number_of(from), tag, &payload)?
                    {
                        responder.notifier = None;
                        self.protocol
                            .respond(responder.ticket, &mut answer, &mut self.link)?
                            .map_err(fault)?;
                    }
                }
                Event::Response { id, result, .. } => self.handle_answer(id, result)?,
                Event::Delivery { .. } => self.pace.rouse(self.link.now()),
                _ => self.send_asks()?,
            }
        }
        Ok(())
    }

    /// Carries out a request, unless it is not allowed.
    fn answer(&mut self, peer: u32, tag: u64, payload: &[u8]) -> Result<Option<Payload>, Fault> {
        if self.protocol.losses().has(peer) {
            return Ok(None);
        }
        if let Some(window) = ((tag >> OFFSET_BITS) as u32).checked_sub(1) {
            let offset = (tag & ((1 << OFFSET_BITS) - 1)) as usize;
            return Ok(self.link.serve_put(window, offset, payload).map(Payload::from));
        }
        let Ok(ask) = postcard::from_bytes(payload) else { return Ok(None) };
        Ok(match ask {
            Ask::Get { window, offset, len } => {
                let mut copy = self.protocol.scratch(len)?;
                self.link.serve(Access::Get, window, offset, &mut copy).map(|()| copy.into())
            }
            Ask::Atomic { access, window, offset, operand, expected } => {
                let mut span = self.operands(operand, expected)?;
                let served = self.link.serve(access, window, offset, &mut span);
                served.map(|()| Payload::of(&bytemuck::from_bytes::<Operands>(&span).found))
            }
            Ask::Lease { publication, nonce } => {
                Some(self.grant(peer, publication as usize, nonce)?)
            }
            Ask::GetPublished { publication, offset, len } => {
                let published = self.link.publications().get(publication as usize);
                let range = offset..offset.saturating_add(len);
                published
                    .filter(|published| {
                        !published.leases.is_empty() && range.end <= published.bytes.len()
                    })
                    .map(|published| published.bytes.slice(range).into())
            }
            Ask::Release { publication } => {
                self.release(peer, publication as usize).map(Payload::from)
            }
        })
    }

    fn grant(&mut self, peer: u32, id: usize, nonce: u64) -> Result<Payload, Fault> {
        // The program may have withdrawn the buffer just before it told the peer so.
        self.handle_drops()?;
        let published = self.link.publications().get_mut(id);
        let Some(published) = published.filter(|published| published.nonce == Some(nonce)) else {
            return Ok(().into());
        };
        published.leases.push(peer);
        let grant = Grant { len: published.bytes.len() as u32, sum: published.sum };
        Ok([bytemuck::bytes_of(&grant), &published.key].concat().into())
    }

    fn release(&mut self, peer: u32, id: usize) -> Option<()> {
        let published = self.link.publications().get_mut(id)?;
        let position = published.leases.iter().position(|&holder| holder == peer)?;
        published.leases.swap_remove(position);
        self.drop_if_unused(id);
        Some(())
    }

    /// Makes the handle of a published buffer stale.
    pub(in crate::engine) fn withdraw(&mut self, id: usize) {
        self.link.publications()[id].nonce = None;
        self.drop_if_unused(id);
    }

    fn drop_if_unused(&mut self, id: usize) {
        let publications = self.link.publications();
        if publications[id].nonce.is_none() && publications[id].leases.is_empty() {
            publications.remove(id);
        }
    }
}
