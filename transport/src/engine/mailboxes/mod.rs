//! The batches of mailboxes, as messages on their channels. Nothing here knows the type of an item.
//!
//! A batch for its final member is a delivery. A batch for a relay is a request, which the relay answers only once it has
//! passed all its full batches on. That carries back-pressure over both hops, and cannot deadlock, since the second hop
//! waits for no third.
//!
//! Only a mailbox's own calls can run its handler. So what arrives is credited in one of three ways:
//!
//! 1. While the program computes, or is in that mailbox's calls, credit follows handling.
//! 2. In any other wait, the service takes batches and credits them, so that their senders can reach that wait's end.
//! 3. Once it holds `Config::mailbox_bytes`, senders wait. If that deadlocks the job, the report names the limit.
//!
//! Mailboxes use a channel one after another, and each batch has the *generation* of its mailbox. So items never reach a
//! later mailbox, and those of one that was dropped are reported as lost.

mod depot;
mod relay;
mod routes;

use std::sync::{Arc, Mutex};

use super::matcher::Matcher;
use super::operations::{OperationId, Operations, Outcome};
use crate::buffer::Staging;
use crate::protocol::Protocol;
use crate::{Buffer, Channel, Error};
pub(crate) use depot::{Depot, Next};
use fabric_contract::Fault;
pub(crate) use relay::header as relay_header;
pub(crate) use routes::Routes;

/// This much fits a packet of any fabric.
const PACKET_BYTES: usize = 3900;

/// A lost rank may have been some generations ahead of every survivor.
const LEAD_OF_THE_LOST: u32 = 1024;

/// A set of mailboxes, a bit for each slot.
pub(crate) type MailboxSet = u32;
const _: () = assert!(Channel::MAILBOXES <= MailboxSet::BITS as usize);

pub(crate) fn empty_batch(memory: &mut Staging, capacity: usize) -> Result<Buffer, Error> {
    let mut batch = memory.take(capacity)?.split_to(capacity);
    batch.set_len(0);
    Ok(batch)
}

/// A mailbox has a *slot*, which is the first that is free, and each slot has two channels.
pub(crate) struct Mailboxes {
    pub(crate) routes: Routes,
    /// By the number of their channel.
    depots: Vec<Option<Box<Depot>>>,
    taken: MailboxSet,
    /// The mailboxes whose own calls are waiting. While the program computes, that is all.
    pub(super) attended: MailboxSet,
    /// The service channels that have been looked at.
    known_channels: usize,
    /// The mailboxes up to this generation were given up for a loss.
    stale_generation: u32,
    /// By slot, an operation that ends when anything happens to its mailbox.
    watchers: [Option<OperationId>; Channel::MAILBOXES],
    /// The memory of batches, which outboxes share.
    pub(crate) memory: Arc<Mutex<Staging>>,
}

impl Mailboxes {
    pub(super) fn new(routes: Routes) -> Self {
        Self {
            routes,
            depots: Vec::new(),
            taken: 0,
            attended: 0,
            known_channels: 0,
            stale_generation: 0,
            watchers: [None; Channel::MAILBOXES],
            memory: Arc::default(),
        }
    }

    /// Takes the first free slot, and opens a channel of it for items of each of these types.
    pub(crate) fn open(
        &mut self,
        protocol: &mut Protocol,
        item_types: &[u32],
    ) -> Result<usize, Error> {
        protocol.check_settled()?;
        let slot = self.taken.trailing_ones() as usize;
        if slot == Channel::MAILBOXES {
            return Err(Error::Usage(format!(
                "a port can have {} mailboxes at once",
                Channel::MAILBOXES
            )));
        }
        for number in (2 * slot..).take(item_types.len()) {
            protocol.channel_index(Channel::of_mailbox(number).0)?;
        }
        self.add_new_channels(protocol);
        for (number, &item_type) in (2 * slot..).zip(item_types) {
            let generation = self.depot(number).open(item_type);
            protocol.mailbox_generation = protocol.mailbox_generation.max(generation);
        }
        self.taken |= 1 << slot;
        Ok(slot)
    }

    /// The state of the channel with this number, which has been opened.
    pub(crate) fn depot(&mut self, number: usize) -> &mut Depot {
        self.depots[number].as_mut().expect("the channel is open")
    }

    /// Sets the operation that ends when anything happens to a mailbox, and returns the one that did.
    pub(crate) fn watch(
        &mut self,
        slot: usize,
        watcher: Option<OperationId>,
    ) -> Option<OperationId> {
        std::mem::replace(&mut self.watchers[slot], watcher)
    }

    fn all(&mut self) -> impl Iterator<Item = &mut Depot> {
        self.depots.iter_mut().flatten().map(|depot| &mut **depot)
    }

    /// A peer's batch may open a channel before the program does.
    #[inline]
    fn add_new_channels(&mut self, protocol: &Protocol) {
        for &index in &protocol.service_channels()[self.known_channels..] {
            self.known_channels += 1;
            if let Some(number) = protocol.channel_at(index).mailbox() {
                self.depots.resize_with(self.depots.len().max(number + 1), || None);
                self.depots[number] = Some(Box::new(Depot::new(
                    index,
                    self.routes,
                    self.memory.clone(),
                    self.stale_generation,
                )));
            }
        }
    }

    /// A member is lost, so no mailbox can quiesce. Each drops its items, and gives up its slot.
    pub(super) fn abandon(&mut self, operations: &mut Operations) {
        self.taken = 0;
        self.all().for_each(Depot::abandon);
        self.watchers
            .iter_mut()
            .filter_map(Option::take)
            .for_each(|watcher| operations.end(watcher, Outcome::Nothing));
    }

    /// The survivors have agreed on the latest generation that any of them has had. Their next mailboxes follow that.
    pub(super) fn resume(&mut self, protocol: &mut Protocol, latest_generation: u32) {
        let stale_generation = latest_generation.wrapping_add(LEAD_OF_THE_LOST);
        self.stale_generation = stale_generation;
        protocol.mailbox_generation = stale_generation;
        self.all().for_each(|depot| depot.resume(stale_generation));
    }

    /// The program has dropped the mailbox in this slot.
    pub(super) fn handle_drop(
        &mut self,
        protocol: &mut Protocol,
        slot: usize,
    ) -> Result<(), Fault> {
        self.taken &= !(1 << slot);
        self.depots
            .iter_mut()
            .skip(2 * slot)
            .take(2)
            .flatten()
            .try_for_each(|depot| depot.handle_drop(protocol))
    }

    /// Whether [`serve`](Self::serve) may have work that no event announces.
    #[inline]
    pub(super) fn is_restless(&self) -> bool {
        self.depots.iter().flatten().any(|depot| depot.is_restless())
    }

    /// Returns whether anything has happened.
    #[inline]
    pub(super) fn serve(
        &mut self,
        protocol: &mut Protocol,
        matcher: &Matcher,
        operations: &mut Operations,
    ) -> Result<bool, Fault> {
        self.add_new_channels(protocol);
        let mut has_worked = false;
        for (number, depot) in self.depots.iter_mut().enumerate() {
            let Some(depot) = depot else { continue };
            let is_attended = self.attended >> (number / 2) & 1 == 1;
            if depot.serve(protocol, matcher, is_attended)? {
                has_worked = true;
                if let Some(watcher) = self.watchers[number / 2].take() {
                    operations.end(watcher, Outcome::Nothing);
                }
            }
        }
        Ok(has_worked)
    }

    /// Sends the items that wait at this relay for their batch to fill.
    pub(super) fn flush_relays(
        &mut self,
        protocol: &mut Protocol,
        matcher: &Matcher,
    ) -> Result<(), Fault> {
        self.all().try_for_each(|depot| depot.flush_relay(protocol, matcher))
    }

    /// Whether the protocol has had every batch.
    pub(super) fn is_drained(&mut self) -> bool {
        self.all().all(|depot| depot.queued_bytes() == 0)
    }

    /// Counts what is left as lost. The protocol turns down what comes from now on.
    pub(super) fn close(&mut self, protocol: &mut Protocol) {
        self.all().for_each(|depot| depot.note_losses(protocol));
        self.depots.clear();
    }

    /// Names a mailbox that holds its senders back, if there is one.
    pub(super) fn describe_full(&self, protocol: &Protocol) -> Option<String> {
        let limit_bytes = protocol.config().mailbox_bytes;
        self.depots.iter().flatten().any(|depot| depot.is_full(protocol)).then(|| {
            format!("a mailbox has kept `Config::mailbox_bytes` = {limit_bytes} (FABRIC_MAILBOX_BYTES) during other calls: poll it meanwhile, or raise the limit")
        })
    }
}
