//! The buffers that packets arrive in, and the reading of their records.
//!
//! A record is read only when the program polls, so a slow receiver leaves packets in the fabric,
//! where the senders' windows bound them.

use super::registry::{Registry, Slots};
use crate::protocol::wire::{Envelope, Head, Header};
use crate::{Error, Strategy};
use fabric_contract::limits::{INBOX_MOST, INBOX_PACKETS, INBOX_PER_PEER};
use fabric_contract::{Capabilities, Completion, Fabric, Fault, Lane, Post, Posted};

/// The buffers that take the inbox's memory under [`Strategy::MultiRecv`].
const MULTI_RECV_BUFFERS: usize = 4;

pub(super) struct Inbox<R> {
    slots: Slots<R>,
    count: u32,
    slot_bytes: usize,
    per_peer: bool,
    peers: u32,
    checksums: bool,
    /// Slots that the fabric has given back. The packet being read may be in one.
    unposted: Vec<u32>,
    /// The packet being read: its sender, and the records that are left.
    sender: u32,
    rest: *const [u8],
}

impl<R: Copy> Inbox<R> {
    pub(super) fn new(peers: u32, fabric: &Capabilities, checksums: bool) -> Result<Self, Error> {
        let Capabilities { strategy, packet_bytes, .. } = *fabric;
        let (count, slot_bytes) = match strategy {
            Strategy::PerPeer => (INBOX_PER_PEER * peers as usize, packet_bytes),
            Strategy::MultiRecv => {
                (MULTI_RECV_BUFFERS, packet_bytes * INBOX_PACKETS / MULTI_RECV_BUFFERS)
            }
            _ => (INBOX_PACKETS, packet_bytes),
        };
        if count > INBOX_MOST {
            return Err(Error::Config(format!(
                "`per-peer` would post {count} receives for {peers} peers, and the budget is \
                 {INBOX_MOST}: choose another strategy"
            )));
        }
        Ok(Self {
            slots: Slots::new(slot_bytes, count)?,
            count: count as u32,
            slot_bytes,
            per_peer: strategy == Strategy::PerPeer,
            peers,
            checksums,
            unposted: (0..count as u32).rev().collect(),
            sender: 0,
            rest: &[],
        })
    }

    pub(super) fn open<B: Fabric<Registration = R>>(
        &mut self,
        backend: &mut B,
        registry: &mut Registry<R>,
    ) -> Result<(), Fault> {
        self.slots.register(backend, registry)?;
        self.repost(backend)
    }

    #[inline]
    pub(super) fn operations(&self) -> u32 {
        self.count
    }

    #[inline]
    pub(super) fn is_short(&self) -> bool {
        !self.unposted.is_empty()
    }

    #[inline]
    pub(super) fn is_reading(&self) -> bool {
        !self.rest.is_empty()
    }

    pub(super) fn skip(&mut self) {
        self.rest = &[];
    }

    pub(super) fn sender(&self) -> u32 {
        self.sender
    }

    /// Hands used buffers back to the fabric, unless one is still being read.
    #[inline(always)]
    pub(super) fn repost<B: Fabric<Registration = R>>(
        &mut self,
        backend: &mut B,
    ) -> Result<(), Fault> {
        while let Some(&op) = self.unposted.last().filter(|_| self.rest.is_empty()) {
            let peer = self.per_peer.then(|| op % self.peers);
            let post = Post { op, lane: Lane::Packet, peer, tag: 0 };
            // SAFETY: the slot is neither posted nor being read, and the link keeps it mapped.
            if unsafe { backend.receive(post, self.slots.span(op, self.slot_bytes)) }?
                == Posted::Again
            {
                break;
            }
            self.unposted.pop();
        }
        Ok(())
    }

    /// Starts on the packet that has arrived. The one before it has been read to its end.
    #[inline(always)]
    pub(super) fn complete(&mut self, completion: Completion) -> Result<Option<Header>, Fault> {
        let Completion { op, offset, len, last, .. } = completion;
        if last {
            self.unposted.push(op);
        }
        // A multi-receive buffer can come back with no message.
        if len == 0 {
            return Ok(None);
        }
        let start = self.slots.span(op, offset + len).start.wrapping_add(offset);
        // SAFETY: the fabric is done with these bytes of the slot until it is posted again.
        unsafe { self.start_reading(std::ptr::slice_from_raw_parts(start, len)) }.map(Some)
    }

    /// # Safety
    /// The packet stays valid and unchanged while any of its records is left or borrowed.
    #[inline(always)]
    pub(super) unsafe fn start_reading(&mut self, packet: *const [u8]) -> Result<Header, Fault> {
        // SAFETY: the caller's duty.
        let packet = unsafe { &*packet };
        let len = packet.len();
        let opened = Header::open(packet, self.checksums).filter(|(h, _)| h.sender < self.peers);
        let (header, records) =
            opened.ok_or_else(|| format!("a packet of {len} bytes has arrived damaged"))?;
        self.sender = header.sender;
        self.rest = records;
        Ok(header)
    }

    /// As `next_record`, if that is a whole message.
    #[inline]
    pub(super) fn next_message(&mut self) -> Option<(u32, Envelope, &[u8])> {
        // SAFETY: as in `next_record`.
        let mut rest = unsafe { &*self.rest };
        let (envelope, body) = Head::read_message(&mut rest)?;
        self.rest = rest;
        Some((self.sender, envelope, body))
    }

    /// The body of the next record, if that is a whole message and `accept` takes it. Any other record stays.
    #[inline(always)]
    pub(super) fn take_message_if(
        &mut self,
        accept: impl FnOnce(u32, &Envelope, &[u8]) -> bool,
    ) -> Option<&[u8]> {
        // SAFETY: as in `next_record`.
        let mut rest = unsafe { &*self.rest };
        let (envelope, body) = Head::read_message(&mut rest)?;
        accept(self.sender, &envelope, body).then(|| self.rest = rest)?;
        Some(body)
    }

    /// The next record of the packet in hand, which must have one left, with its sender and its body.
    pub(super) fn next_record(&mut self) -> Result<(u32, Head, &[u8]), Fault> {
        #[cold]
        fn malformed(sender: u32) -> Fault {
            Fault { peer: Some(sender), cause: "it sent a malformed packet".into() }
        }
        // SAFETY: see `start_reading`. Nothing gives a packet back while the body is borrowed.
        let mut rest = unsafe { &*self.rest };
        let Some((head, body)) = Head::read(&mut rest) else {
            self.rest = &[];
            return Err(malformed(self.sender));
        };
        self.rest = rest;
        Ok((self.sender, head, body))
    }
}
