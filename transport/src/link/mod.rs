//! The safe layer over a back end: it owns every buffer that the fabric is using.
//!
//! Above it nothing is refused, since what the fabric cannot take yet is queued for its peer. Below
//! it nothing is unbounded: [`crate::config`] caps what is in flight, in all and to each peer.
#![allow(unsafe_code)]

mod inbox;
mod outbox;
mod registry;

use std::collections::VecDeque;
use std::mem::ManuallyDrop;
use std::time::{Duration, Instant};

use slab::Slab;

use crate::backend::{Backend, Capabilities, Channel, Completion, Fault, Post, Posted, Span};
use crate::buffer::Carver;
use crate::wire::{Record, Short};
use crate::{Buffer, Config, Error, Payload, Pool, Shared};
use inbox::Inbox;
use outbox::Outbox;
use registry::Registry;

/// What has come of the fabric's work.
pub(crate) enum Arrival {
    /// A packet is in hand, for `next_record`.
    Packet,
    /// A payload with this tag has landed.
    Payload(Channel, u32, Buffer),
    /// A payload for this peer, queued as a delivery, has left.
    Delivered(u32),
}

/// A large payload that the fabric holds.
enum Transfer {
    Send { peer: u32, payload: Shared, delivery: bool },
    Receive(Post, Buffer),
}

/// All memory that the fabric may be touching. It is leaked unless the back end lets go of it.
struct Lent<B: Backend> {
    registry: Registry<B::Registration>,
    inbox: Inbox<B::Registration>,
    outbox: Outbox<B::Registration>,
    transfers: Slab<Transfer>,
}

pub(crate) struct Link<B: Backend> {
    backend: B,
    lent: ManuallyDrop<Lent<B>>,
    /// Operations are numbered: the inbox's buffers, then the outbox's packets, then transfers.
    first_transfer: u32,
    /// Transfers that the fabric has refused to post so far.
    unposted: VecDeque<usize>,
    completions: Vec<Completion>,
    next_completion: usize,
    /// A fault waits until the completions that came with it are read. They may tell its real cause.
    fault: Option<Fault>,
    carver: Carver,
    /// After `close`, whether the fabric let go.
    released: Option<bool>,
}

// SAFETY: the raw pointers within refer to memory that the link owns, and registrations are used
// only through the back end, which is `Send` and moves with them.
unsafe impl<B: Backend> Send for Link<B> {}

impl<B: Backend> Link<B> {
    pub(crate) fn new(backend: B, own: &Capabilities, config: &Config) -> Result<Self, Error> {
        let (me, peers) = (own.rank * config.ports + own.port, own.ranks * config.ports);
        let inbox = Inbox::new(peers, own.strategy, config.checksums)?;
        let outbox =
            Outbox::new(me, peers, inbox.operations(), config.checksums, own.most_unexpected)?;
        let first_transfer = inbox.operations() + outbox.operations();
        let lent = Lent { registry: Registry::default(), inbox, outbox, transfers: Slab::new() };
        let mut link = Self {
            backend,
            lent: ManuallyDrop::new(lent),
            first_transfer,
            unposted: VecDeque::new(),
            completions: Vec::new(),
            next_completion: 0,
            fault: None,
            carver: Carver::default(),
            released: None,
        };
        let Lent { registry, inbox, outbox, .. } = &mut *link.lent;
        outbox.open(&mut link.backend, registry)?;
        inbox.open(&mut link.backend, registry)?;
        Ok(link)
    }

    pub(crate) fn register(&mut self, pool: &Pool) -> Result<(), Fault> {
        let region = std::sync::Arc::as_ptr(&pool.0);
        self.lent.registry.find(&mut self.backend, region, || pool.0.clone()).map(drop)
    }

    /// Sends a record, at once if the fabric takes it and it is not `batched`.
    #[inline(always)]
    pub(crate) fn send(
        &mut self,
        peer: u32,
        record: &Record,
        payload: &[u8],
        batched: bool,
    ) -> Result<(), Fault> {
        self.lent.outbox.send(&mut self.backend, peer, record, payload, batched)
    }

    /// Batches a short delivery, if that takes no call to the fabric.
    #[inline(always)]
    pub(crate) fn append(
        &mut self,
        peer: u32,
        odd: bool,
        tag: u64,
        short: Short<'_>,
    ) -> Option<()> {
        self.lent.outbox.append(peer, odd, tag, short)
    }

    /// Sends a payload to a receive that the peer has promised.
    pub(crate) fn send_payload(
        &mut self,
        peer: u32,
        (channel, tag): (Channel, u32),
        payload: Payload,
        delivery: bool,
    ) -> Result<(), Fault> {
        // Some providers need even a few bytes to be registered.
        let payload = match payload.into_shared() {
            Ok(shared) => shared,
            Err(loose) => self.carver.copy(&loose).map_err(|e| e.to_string())?.freeze(),
        };
        self.lent.outbox.queue(peer, outbox::Bulk { channel, tag, payload, delivery });
        self.send_queued(peer)
    }

    /// Posts the payloads queued for `peer`, as far as the limits and the fabric allow.
    fn send_queued(&mut self, peer: u32) -> Result<(), Fault> {
        let Lent { registry, outbox, transfers, .. } = &mut *self.lent;
        while let Some(bulk) = outbox.next_bulk(peer) {
            let span = registry.span(&mut self.backend, &bulk.payload, bulk.payload.len())?;
            let outbox::Bulk { channel, tag, payload, delivery } = bulk;
            let key = transfers.insert(Transfer::Send { peer, payload, delivery });
            let post =
                Post { op: self.first_transfer + key as u32, channel, peer: Some(peer), tag };
            // SAFETY: `transfers` keeps the read-only payload until the operation completes.
            match unsafe { self.backend.send(post, span) }? {
                Posted::Pending => outbox.bulk_posted(peer, span.len),
                Posted::Done => {
                    outbox.bulk_posted(peer, span.len);
                    self.completions.push(Completion::sent(post.op));
                }
                Posted::Again => {
                    if let Transfer::Send { payload, .. } = transfers.remove(key) {
                        outbox.requeue(peer, outbox::Bulk { channel, tag, payload, delivery });
                    }
                    break;
                }
            }
        }
        Ok(())
    }

    /// Lets a payload land in `buffer`: from `peer` with `tag`, or else the next pooled one.
    pub(crate) fn receive(
        &mut self,
        from: Option<(u32, u32)>,
        buffer: Buffer,
    ) -> Result<(), Fault> {
        let entry = self.lent.transfers.vacant_entry();
        let post = Post {
            op: self.first_transfer + entry.key() as u32,
            channel: if from.is_some() { Channel::Exact } else { Channel::Pooled },
            peer: from.map(|(peer, _)| peer),
            tag: from.map_or(0, |(_, tag)| tag),
        };
        self.unposted.push_back(entry.key());
        entry.insert(Transfer::Receive(post, buffer));
        self.post_receives()
    }

    fn post_receives(&mut self) -> Result<(), Fault> {
        let Lent { registry, transfers, .. } = &mut *self.lent;
        while let Some(Transfer::Receive(post, buffer)) =
            self.unposted.front().map(|&k| &transfers[k])
        {
            let span: Span<_> =
                registry.span(&mut self.backend, buffer.view(), buffer.capacity())?;
            // SAFETY: `transfers` keeps the buffer, unread, until the operation completes.
            if unsafe { self.backend.receive(*post, span) }? == Posted::Again {
                break;
            }
            self.unposted.pop_front();
        }
        Ok(())
    }

    /// Posts what is queued, and asks the fabric for completions, up to `tries` times. Returns whether
    /// there are any.
    #[inline(always)]
    pub(crate) fn progress(&mut self, mut tries: u32) -> Result<bool, Fault> {
        if self.next_completion == self.completions.len() {
            self.completions.clear();
            self.next_completion = 0;
        }
        self.lent.inbox.repost(&mut self.backend)?;
        if self.has_refused_work() {
            self.retry()?;
            tries = 1;
        }
        for _ in 0..tries {
            if let Err(fault) = self.backend.progress(&mut self.completions) {
                self.fault.get_or_insert(fault);
            }
            if !self.completions.is_empty() || self.fault.is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Moves sends on while arrivals are unread. No packet buffer goes back, so the unread come to an end.
    pub(crate) fn push_sends(&mut self) -> Result<(), Fault> {
        if self.fault.is_none() {
            self.fault = self.backend.progress(&mut self.completions).err();
        }
        let packets = self.lent.inbox.operations()..self.first_transfer;
        let is_sent_packet = |completion: &mut Completion| packets.contains(&completion.op);
        for sent in self.completions.extract_if(self.next_completion.., is_sent_packet) {
            self.lent.outbox.complete(sent.op);
        }
        if self.fault.is_none() { self.retry() } else { Ok(()) }
    }

    #[inline(never)]
    fn retry(&mut self) -> Result<(), Fault> {
        self.post_receives()?;
        for _ in 0..self.lent.outbox.waiting_peers() {
            let peer = self.lent.outbox.next_waiting_peer();
            self.lent.outbox.flush(&mut self.backend, peer)?;
            self.send_queued(peer)?;
            self.lent.outbox.note_waiting(peer);
        }
        Ok(())
    }

    /// The next record of the packet in hand, with its sender and the length of its payload.
    #[inline(always)]
    pub(crate) fn next_record(&mut self) -> Option<(u32, Record, usize)> {
        self.lent.inbox.next_record()
    }

    /// See [`Inbox::next_short`].
    #[inline(always)]
    pub(crate) fn next_short(
        &mut self,
        odd: bool,
        accept: impl FnOnce(u32, usize) -> bool,
    ) -> Option<(u32, u64, &[u8])> {
        self.lent.inbox.next_short(odd, accept)
    }

    /// The payload of the last record, until the next `progress`.
    #[inline(always)]
    pub(crate) fn record_bytes(&self) -> &[u8] {
        self.lent.inbox.payload()
    }

    /// A copy of [`record_bytes`](Self::record_bytes).
    #[inline]
    pub(crate) fn record_payload(&mut self) -> Result<Payload, Fault> {
        Ok(self.carver.payload(self.lent.inbox.payload()).map_err(|error| error.to_string())?)
    }

    /// Takes the next completion in hand, if it is a packet. The last packet has been read to its end.
    #[inline(always)]
    pub(crate) fn next_if_packet(&mut self) -> Result<bool, Fault> {
        let Lent { inbox, outbox, .. } = &mut *self.lent;
        let next = self.completions.get(self.next_completion);
        let Some(&completion) = next.filter(|next| next.op < inbox.operations()) else {
            return Ok(false);
        };
        self.next_completion += 1;
        if let Some(header) = inbox.complete(completion)? {
            outbox.arrived(header, !inbox.is_reading());
        }
        Ok(true)
    }

    /// The next of the arrivals that `progress` found, once `next_record` has no more.
    #[inline(always)]
    pub(crate) fn next(&mut self) -> Result<Option<Arrival>, Fault> {
        loop {
            if self.lent.inbox.is_reading() {
                return Err(self.lent.inbox.malformed());
            } else if self.next_if_packet()? {
                return Ok(Some(Arrival::Packet));
            }
            let Some(&completion) = self.completions.get(self.next_completion) else {
                return self.fault.take().map_or(Ok(None), Err);
            };
            self.next_completion += 1;
            if completion.op < self.first_transfer {
                self.lent.outbox.complete(completion.op);
            } else if let Some(arrival) = self.complete_transfer(completion)? {
                return Ok(Some(arrival));
            }
        }
    }

    fn complete_transfer(&mut self, completion: Completion) -> Result<Option<Arrival>, Fault> {
        match self.lent.transfers.remove((completion.op - self.first_transfer) as usize) {
            Transfer::Send { peer, payload, delivery } => {
                self.lent.outbox.bulk_sent(peer, payload.len());
                self.send_queued(peer)?;
                Ok(delivery.then_some(Arrival::Delivered(peer)))
            }
            Transfer::Receive(post, mut buffer) => {
                buffer.set_len(completion.len.min(buffer.capacity()));
                let tag = if post.channel == Channel::Exact { post.tag } else { completion.tag };
                Ok(Some(Arrival::Payload(post.channel, tag, buffer)))
            }
        }
    }

    #[inline(always)]
    pub(crate) fn is_reading(&self) -> bool {
        self.lent.inbox.is_reading()
    }

    /// Whether arrivals wait for the program to poll.
    #[inline(always)]
    pub(crate) fn has_unread(&self) -> bool {
        self.fault.is_some()
            || self.lent.inbox.is_reading()
            || self.next_completion < self.completions.len()
    }

    pub(crate) fn has_unposted_receives(&self) -> bool {
        !self.unposted.is_empty()
    }

    /// Whether something waits to be posted.
    #[inline]
    pub(crate) fn has_refused_work(&self) -> bool {
        self.lent.outbox.waiting_peers() > 0
            || !self.unposted.is_empty()
            || self.lent.inbox.is_short()
    }

    /// Whether a send is queued or in flight.
    pub(crate) fn is_sending(&self) -> bool {
        self.lent.outbox.is_sending()
    }

    pub(crate) fn is_sending_to(&self, peer: u32) -> bool {
        self.lent.outbox.is_sending_to(peer)
    }

    /// The peers that have been sent to, in the order of first contact.
    pub(crate) fn contacts(&self) -> &[u32] {
        &self.lent.outbox.contacts
    }

    #[inline(always)]
    pub(crate) fn now(&self) -> Instant {
        self.backend.now()
    }

    #[inline(always)]
    pub(crate) fn jiffy(&self) -> u64 {
        self.backend.jiffy()
    }

    pub(crate) fn unattributed_error(&mut self) -> Option<String> {
        self.backend.unattributed_error()
    }

    pub(crate) fn note_lost(&mut self, peer: u32) {
        self.backend.note_lost(peer);
    }

    pub(crate) fn yield_now(&mut self) {
        self.backend.yield_now();
    }

    pub(crate) fn wait(&mut self, timeout: Duration) -> Result<(), Fault> {
        self.backend.wait(timeout)
    }

    /// Ends the endpoint. The port makes no call after this one.
    pub(crate) fn close(&mut self, orderly: bool) {
        if self.released.is_none() {
            self.released = Some(self.backend.close(orderly));
        }
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.released.is_some()
    }
}

impl<B: Backend> Drop for Link<B> {
    fn drop(&mut self) {
        self.close(false);
        if self.released == Some(true) {
            // SAFETY: the fabric has let go of this memory, and it is not used again.
            unsafe { ManuallyDrop::drop(&mut self.lent) };
        }
    }
}
