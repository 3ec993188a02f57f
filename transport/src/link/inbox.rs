//! The buffers that packets arrive in, and the reading of their records.
//!
//! A record is read only when the program polls, so a slow receiver leaves packets in the fabric,
//! where the senders' windows bound them.

use super::registry::{Registry, Slots};
use crate::backend::{Backend, Channel, Completion, Fault, PACKET_BYTES, Post, Posted};
use crate::config::{INBOX_MOST, INBOX_PACKETS, INBOX_PER_PEER};
use crate::wire::{Header, Record};
use crate::{Error, Strategy};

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
    payload: *const [u8],
}

impl<R: Copy> Inbox<R> {
    pub(super) fn new(peers: u32, strategy: Strategy, checksums: bool) -> Result<Self, Error> {
        let (count, slot_bytes) = match strategy {
            Strategy::PerPeer => (INBOX_PER_PEER * peers as usize, PACKET_BYTES),
            Strategy::MultiRecv => {
                (MULTI_RECV_BUFFERS, PACKET_BYTES * INBOX_PACKETS / MULTI_RECV_BUFFERS)
            }
            _ => (INBOX_PACKETS, PACKET_BYTES),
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
            payload: &[],
        })
    }

    pub(super) fn open<B: Backend<Registration = R>>(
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

    #[inline(always)]
    pub(super) fn is_reading(&self) -> bool {
        !self.rest.is_empty()
    }

    /// Hands used buffers back to the fabric, unless one is still being read.
    #[inline]
    pub(super) fn repost<B: Backend<Registration = R>>(
        &mut self,
        backend: &mut B,
    ) -> Result<(), Fault> {
        self.payload = &[];
        while let Some(&op) = self.unposted.last().filter(|_| self.rest.is_empty()) {
            let peer = self.per_peer.then(|| op % self.peers);
            let post = Post { op, channel: Channel::Packet, peer, tag: 0 };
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
        let packet = unsafe { std::slice::from_raw_parts(start, len) };
        let opened = Header::open(packet, self.checksums).filter(|(h, _)| h.sender < self.peers);
        let (header, records) =
            opened.ok_or_else(|| format!("a packet of {len} bytes has arrived damaged"))?;
        (self.sender, self.rest) = (header.sender, records);
        Ok(Some(header))
    }

    /// The next record of the packet in hand, with its sender and the length of its payload.
    #[inline(always)]
    pub(super) fn next_record(&mut self) -> Option<(u32, Record, usize)> {
        // SAFETY: `repost` keeps the slot from the fabric while any of it is left to read.
        let mut rest = unsafe { &*self.rest };
        let (record, payload) = Record::read(&mut rest)?;
        (self.rest, self.payload) = (rest, payload);
        Some((self.sender, record, payload.len()))
    }

    /// Takes the next record if it is a short delivery of this phase, and `accept` says so of its sender
    /// and length. Returns the sender, the tag and the payload.
    #[inline(always)]
    pub(super) fn next_short(
        &mut self,
        odd: bool,
        accept: impl FnOnce(u32, usize) -> bool,
    ) -> Option<(u32, u64, &[u8])> {
        // SAFETY: as for `next_record`, and the payload borrows the inbox, so no `repost` comes before its end.
        let mut rest = unsafe { &*self.rest };
        let (tag, payload) = Record::read_short(odd, &mut rest)
            .filter(|(_, payload)| accept(self.sender, payload.len()))?;
        self.rest = rest;
        Some((self.sender, tag, payload))
    }

    /// The payload of the last record, until the next `repost`.
    #[inline(always)]
    pub(super) fn payload(&self) -> &[u8] {
        // SAFETY: `repost` forgets the payload before it gives the slot back.
        unsafe { &*self.payload }
    }

    /// Drops the rest of a packet in which `next_record` finds none.
    pub(super) fn malformed(&mut self) -> Fault {
        self.rest = &[];
        Fault { peer: Some(self.sender), cause: "it sent a malformed packet".into() }
    }
}
