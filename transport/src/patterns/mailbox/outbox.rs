//! Items on their way out: an open batch for each way, and the full ones that the port has not had yet.

use std::marker::PhantomData;
use std::sync::{Arc, Mutex, PoisonError};

use super::encoding::{Encoding, Plain};
use crate::buffer::{Appender, Appenders, Staging};
use crate::engine::Core;
use crate::engine::mailboxes::{Mailboxes, Routes, empty_batch, relay_header};
use crate::message::check_member;
use crate::port::Port;
use crate::protocol::Protocol;
use crate::{Address, Buffer, Error};

/// What a mailbox's handler sends through.
pub struct Outbox<T, E = Plain> {
    pub(super) batches: Batches,
    items: PhantomData<fn(T, E)>,
}

impl<T, E: Encoding<T>> Outbox<T, E> {
    pub(super) fn new(batches: Batches) -> Self {
        Self { batches, items: PhantomData }
    }

    /// Sends an item to a member. This never waits: items queue, up to
    /// [`Config::mailbox_bytes`](crate::Config::mailbox_bytes). A fault is reported by the call that runs the handler.
    #[inline]
    pub fn send(&mut self, to: usize, item: T) {
        if !self.append(to, &item)
            && let Err(error) = self.send_slowly(to, item)
        {
            self.batches.fault.get_or_insert(error);
        }
    }

    /// Adds the item to its open batch, if there is one with room and the item needs no relay.
    #[inline]
    pub(super) fn append(&mut self, to: usize, item: &T) -> bool {
        let write = |room: &mut [u8]| E::write(item, room);
        if !E::IS_SERIALIZED && E::LEAST_BYTES <= Appenders::SHORT_BYTES {
            return self.batches.direct.append_short_with(to, E::LEAST_BYTES, write);
        }
        self.batches.direct.get_mut(to).is_some_and(|batch| batch.append_with(write))
    }

    /// Sends a run of items to one member, until they end or so much waits. The place in their batch stays in a register.
    #[inline]
    pub(super) fn send_all(
        &mut self,
        to: usize,
        mut items: impl Iterator<Item = T>,
        most_bytes: usize,
    ) {
        while self.batches.waiting_bytes() < most_bytes
            && let Some(first) = items.next()
        {
            let mut next = Some(first);
            if let Some(batch) = self.batches.direct.get_mut(to) {
                batch.append_with(|room| {
                    let mut len = 0;
                    while let Some(written) =
                        next.as_ref().and_then(|item| E::write(item, &mut room[len..]))
                    {
                        len += written;
                        next = items.next();
                    }
                    Some(len)
                });
            }
            match next {
                Some(item) => self.send(to, item),
                None => return,
            }
        }
    }

    /// Opens a batch if need be. An item for a relay follows a header.
    #[inline(never)]
    pub(super) fn send_slowly(&mut self, to: usize, item: T) -> Result<(), Error> {
        let routes = self.batches.routes;
        check_member(to, routes.members)?;
        self.batches.check_not_lost(to)?;
        let len = E::len(&item).map_err(Error::Usage)?;
        let header = if routes.is_direct() { Default::default() } else { relay_header(to, len) };
        let batch = self.batches.room_for(routes.way_to(to), header.len() + len)?;
        let is_written = batch.append_with(|room| {
            let (front, rest) = room.split_at_mut(header.len());
            front.copy_from_slice(&header);
            (E::write(&item, rest)? == len).then_some(header.len() + len)
        });
        if is_written {
            Ok(())
        } else {
            Err(Error::Usage("an item has changed its length while it was serialized".into()))
        }
    }
}

/// The part of an outbox that knows nothing of its items.
pub(super) struct Batches {
    /// The number of its channel, among those of mailboxes.
    pub(super) channel: usize,
    routes: Routes,
    batch_bytes: usize,
    /// The open batches by way out, in one of the two. The first is looked at without asking the routes.
    direct: Appenders,
    routed: Appenders,
    open_ways: Vec<usize>,
    /// Whether the port was last told that there are open batches.
    has_told_of_open: bool,
    /// The full batches with their ways, their memory, and that of those which wait at the port.
    full: Vec<(usize, Buffer)>,
    full_bytes: usize,
    backlog_bytes: usize,
    pub(super) limit_bytes: usize,
    memory: Arc<Mutex<Staging>>,
    /// The ranks that were lost before the mailbox was opened, in order.
    lost_ranks: Vec<u32>,
    ports_a_rank: u32,
    /// What has gone wrong in a handler, which cannot return it.
    pub(super) fault: Option<Error>,
}

impl Batches {
    pub(super) fn new(mailboxes: &Mailboxes, protocol: &Protocol, channel: usize) -> Self {
        let mut lost_ranks = protocol.losses().ranks().to_vec();
        lost_ranks.sort_unstable();
        let routes = mailboxes.routes;
        let no_batches =
            |is_used: bool| Appenders::new(if is_used { routes.ways_out() } else { 0 });
        Self {
            channel,
            routes,
            batch_bytes: routes.batch_bytes(),
            direct: no_batches(routes.is_direct()),
            routed: no_batches(!routes.is_direct()),
            open_ways: Vec::new(),
            has_told_of_open: false,
            full: Vec::new(),
            full_bytes: 0,
            backlog_bytes: 0,
            limit_bytes: protocol.config().mailbox_bytes,
            lost_ranks,
            ports_a_rank: protocol.config().ports,
            memory: mailboxes.memory.clone(),
            fault: None,
        }
    }

    fn open(&mut self, way: usize) -> &mut Appender {
        let batches = if self.routes.is_direct() { &mut self.direct } else { &mut self.routed };
        batches.get_mut(way).expect("each way has an appender")
    }

    #[inline]
    fn check_not_lost(&self, member: usize) -> Result<(), Error> {
        if self.lost_ranks.is_empty() {
            return Ok(());
        }
        let address = Address::of_peer(member as u32, self.ports_a_rank);
        match self.lost_ranks.binary_search(&address.rank) {
            Ok(_) => Err(Error::peer_lost(address, "a mailbox can send it no item".into())),
            Err(_) => Ok(()),
        }
    }

    /// The memory of the full batches, here and at the port.
    #[inline]
    pub(super) fn waiting_bytes(&self) -> usize {
        self.full_bytes + self.backlog_bytes
    }

    /// The open batch of a way, or a new one if that has no room for `len` bytes.
    fn room_for(&mut self, way: usize, len: usize) -> Result<&mut Appender, Error> {
        if self.open(way).room_bytes() < len {
            if self.waiting_bytes().saturating_add(len) > self.limit_bytes {
                return Err(Error::Usage(format!(
                    "the items that wait in a mailbox have passed `Config::mailbox_bytes` = {} (FABRIC_MAILBOX_BYTES)",
                    self.limit_bytes
                )));
            }
            let mut memory = self.memory.lock().unwrap_or_else(PoisonError::into_inner);
            let batch = empty_batch(&mut memory, len.max(self.batch_bytes))?;
            drop(memory);
            match std::mem::replace(self.open(way), Appender::new(batch)).into_buffer() {
                Some(full) => self.add_full(way, full),
                None => self.open_ways.push(way),
            }
        }
        Ok(self.open(way))
    }

    fn add_full(&mut self, way: usize, batch: Buffer) {
        self.full_bytes += batch.capacity();
        self.full.push((way, batch));
    }

    pub(super) fn are_direct(&self) -> bool {
        self.routes.is_direct()
    }

    pub(super) fn has_full(&self) -> bool {
        !self.full.is_empty()
    }

    /// Whether [`hand_over`](Self::hand_over) has anything to tell.
    pub(super) fn has_news(&self) -> bool {
        self.has_full() || self.has_told_of_open == self.open_ways.is_empty()
    }

    /// Closes every batch, however little it has. Returns whether there were any.
    pub(super) fn close_all(&mut self) -> bool {
        let had_open = !self.open_ways.is_empty();
        while let Some(way) = self.open_ways.pop() {
            if let Some(batch) = std::mem::take(self.open(way)).into_buffer() {
                self.add_full(way, batch);
            }
        }
        had_open
    }

    /// Gives the port the full batches, and learns how many wait there.
    pub(super) fn hand_over(&mut self, port: &mut Port) -> Result<(), Error> {
        let mut engine = port.engine();
        super::pumping::check_no_loss(engine.core()?.protocol, self.lost_ranks.len())?;
        // Items have been lost, so no result can be trusted.
        if let Some(fault) = self.fault.take() {
            return Err(engine.fail(Error::Aborted(fault.to_string())));
        }
        self.has_told_of_open = !self.open_ways.is_empty();
        self.full_bytes = 0;
        engine.call(|Core { protocol, services }| {
            let depot = services.mailboxes.depot(self.channel);
            depot.has_open_items = self.has_told_of_open;
            depot.is_idle &= self.full.is_empty() && !self.has_told_of_open;
            for (way, batch) in self.full.drain(..) {
                depot.submit(protocol, way, batch)?;
            }
            Ok(())
        })?;
        self.backlog_bytes = engine.transmit_batches(self.channel)?;
        Ok(())
    }

    #[cold]
    pub(super) fn note_unreadable<T>(&mut self) {
        let cause =
            format!("an item of a mailbox cannot be read as `{}`", std::any::type_name::<T>());
        self.fault.get_or_insert(Error::Usage(cause));
    }
}
