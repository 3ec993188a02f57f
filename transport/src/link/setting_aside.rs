//! What the fabric holds for a peer that the port has outlived.
//!
//! Such an operation may never end, or may still touch its memory much later. So it is *set aside*: it stays here under its
//! number, and its pool gets another buffer. A *stand-in*, which the fabric never sees, ends in its place.

use fabric_contract::{Completion, Fabric, Fault};

use super::{Link, Local, PayloadOperation};
use crate::protocol::{Transfer, TransferData, fault};

impl<B: Fabric> Link<B> {
    #[inline(always)]
    pub(super) fn is_lost(&self, peer: u32) -> bool {
        !self.lost.is_empty() && self.lost.contains(&peer)
    }

    /// Keeps a fault for its turn among the arrivals, unless it tells nothing new.
    #[cold]
    pub(super) fn defer(&mut self, fault: Fault) {
        let is_known = fault.peer.is_some_and(|peer| self.is_lost(peer));
        if !is_known && self.faults.iter().all(|kept| kept.peer != fault.peer) {
            self.faults.push_back(fault);
        }
    }

    /// The same for the fault of a call, if the job may outlive it. Otherwise returns it.
    #[cold]
    pub(super) fn defer_loss(&mut self, fault: Fault) -> Result<(), Fault> {
        if !self.outlives_ranks || fault.peer.is_none() {
            return Err(fault);
        }
        self.defer(fault);
        Ok(())
    }

    /// Ends every operation with a peer that is lost.
    pub(crate) fn set_aside(&mut self, peer: u32) -> Result<(), Fault> {
        self.lost.insert(peer);
        self.backend.abandon(peer);
        if self.lent.inbox.sender() == peer {
            self.skip_packet();
        }
        let completed = &self.completions[self.next_completion..];
        let is_pending = |op| completed.iter().all(|completion| completion.op != op);
        let packets = self
            .lent
            .packets
            .iter()
            .filter(|(key, packet)| packet.peer == peer && is_pending(self.packet_op(*key)));
        let packets: Vec<_> = packets.map(|(key, _)| key).collect();
        let payloads =
            self.lent.bulks.iter().filter(|(key, bulk)| {
                bulk.peer() == Some(peer) && is_pending(self.payload_op(*key))
            });
        let payloads: Vec<_> = payloads.map(|(key, _)| key).collect();
        packets.into_iter().for_each(|key| self.set_aside_packet(key));
        payloads.into_iter().try_for_each(|key| self.set_aside_payload(key))?;
        self.lent.exposed.replace_leased_to(peer).map_err(fault)
    }

    #[cold]
    pub(super) fn set_aside_packet(&mut self, key: usize) {
        self.set_aside.insert(self.packet_op(key));
        let stand_in = self.lent.packets[key].clone();
        let key = self.lent.packets.insert(stand_in);
        self.completions.push(Completion::sent(self.packet_op(key)));
    }

    fn set_aside_payload(&mut self, key: usize) -> Result<(), Fault> {
        let op = self.payload_op(key);
        if let Some(position) = self.unposted.iter().position(|&unposted| unposted == key) {
            self.unposted.remove(position);
            self.completions.push(Completion::sent(op));
            return Ok(());
        }
        self.set_aside.insert(op);
        let (memory, stand_in) = match &self.lent.bulks[key] {
            PayloadOperation::Send(
                transfer @ Transfer { payload: TransferData::Pooled(bytes), .. },
            ) => (bytes, Some(PayloadOperation::Send(transfer.clone()))),
            PayloadOperation::Receive { buffer, .. } | PayloadOperation::Read { buffer, .. } => {
                (buffer.view(), None)
            }
            &PayloadOperation::Access { peer, target, ref local, ticket } => {
                let nothing = Local::Source(local.view().empty());
                (
                    local.view(),
                    Some(PayloadOperation::Access { peer, target, local: nothing, ticket }),
                )
            }
            _ => unreachable!(
                "a job that outlives its ranks lends the fabric none of the program's memory"
            ),
        };
        memory.replace_in_pool().map_err(fault)?;
        stand_in.map_or(Ok(()), |stand_in| self.start(stand_in))
    }
}
