//! Handing the fabric what the protocol has for it: commands first, then packets, then payloads.

use fabric_contract::{Fabric, Fault};

use super::driver::Driver;
use crate::link::{PayloadOperation, Sending};
use crate::protocol::{Command, Packet};

impl<B: Fabric> Driver<B> {
    #[inline(always)]
    pub(super) fn transmit(&mut self) -> Result<(), Fault> {
        if self.protocol.has_output() { self.transmit_all() } else { Ok(()) }
    }

    /// The same after a call that has most likely injected one packet, or else made one.
    #[inline(always)]
    pub(super) fn transmit_directly(&mut self) -> Result<(), Fault> {
        if self.protocol.has_output() { self.transmit_direct_packet() } else { Ok(()) }
    }

    #[inline(never)]
    fn transmit_direct_packet(&mut self) -> Result<(), Fault> {
        if let Some(packet) = self.protocol.poll_direct_packet() {
            self.transmit_packet(packet)?;
        }
        self.transmit()
    }

    /// Receives are posted before the packets that ask for their payloads, and payloads follow their announcements.
    #[inline(never)]
    fn transmit_all(&mut self) -> Result<(), Fault> {
        while let Some(operation) = self.protocol.poll_command() {
            self.perform(operation)?;
        }
        if !self.link.has_unposted_wildcard() {
            self.transmit_packets()?;
        }
        while let Some(transfer) = self.protocol.poll_transfer() {
            self.link.start_transfer(transfer)?;
        }
        Ok(())
    }

    #[inline(always)]
    pub(super) fn transmit_packets(&mut self) -> Result<(), Fault> {
        while let Some(packet) = self.protocol.poll_packet() {
            self.transmit_packet(packet)?;
        }
        Ok(())
    }

    #[inline(always)]
    fn transmit_packet(&mut self, packet: Packet) -> Result<(), Fault> {
        match self.link.send_packet(packet)? {
            Sending::Done(packet) => self.protocol.handle_packet_sent(packet),
            Sending::Refused(packet) => self.protocol.handle_packet_refused(packet),
            Sending::Pending => {}
        }
        Ok(())
    }

    #[inline(never)]
    fn perform(&mut self, operation: Command) -> Result<(), Fault> {
        match operation {
            Command::Receive { peer, lane, tag, buffer, target } => {
                self.link.start(PayloadOperation::Receive { peer, lane, tag, buffer, target })
            }
            Command::Read { peer, from, len, buffer, target } => {
                self.link.start(PayloadOperation::Read { peer, from, len, buffer, target })
            }
            Command::Mapped { key, payload } => self.protocol.handle_payload(key, payload.into()),
            Command::SetAside { peer } => self.link.set_aside(peer),
            Command::Fill(into) => self.link.start(PayloadOperation::FillVector(into)),
            Command::Expose { peer, key, payload } => {
                self.protocol.handle_exposed(key, self.link.expose(peer, &payload)?);
                Ok(())
            }
        }
    }
}
