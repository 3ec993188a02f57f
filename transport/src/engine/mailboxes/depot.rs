//! The batches of one channel that wait to leave, and those that wait for their handler.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, PoisonError};

use super::relay::Relay;
use super::routes::Routes;
use crate::buffer::Staging;
use crate::engine::matcher::Matcher;
use fabric_contract::Fault;

use crate::protocol::{ChannelIndex, Injector, Protocol, StepError, fault};
use crate::{Address, Buffer, Delivery, Error, Event, Payload, Request, Responder};

/// The batches that may be on their way to one relay.
const BATCHES_TO_RELAY: usize = 2;
/// What a batch that has arrived counts for beyond its items.
const OVERHEAD_BYTES: usize = 128;

/// A batch's tag has the type of its items, and the generation of its mailbox.
fn tag(item_type: u32, generation: u32) -> u64 {
    u64::from(item_type) << 32 | u64::from(generation)
}

fn type_in(tag: u64) -> u32 {
    (tag >> 32) as u32
}

/// The batches for one peer.
#[derive(Default)]
struct LaneQueue {
    queue: VecDeque<(u64, Buffer)>,
    /// The batches that a relay has not answered yet.
    unanswered: usize,
    /// The type that was last declared to the peer.
    declared: u32,
}

struct Arrived {
    from: Address,
    tag: u64,
    items: Payload,
}

/// What a mailbox gets when it asks for work.
pub(crate) enum Next {
    /// Items, and the member that has sent or relayed them.
    Batch(u32, Payload),
    /// A peer's mailbox has items of the type with this id.
    Foreign {
        from: Address,
        own_type: u32,
        their_type: u32,
    },
    /// The mailbox has quiesced everywhere, and can be used again.
    Quiet,
    Nothing,
}

pub(crate) struct Depot {
    channel: ChannelIndex,
    routes: Routes,
    memory: Arc<Mutex<Staging>>,
    /// The mailboxes that have been opened here, and the type of the last if it is live.
    generation: u32,
    item_type: Option<u32>,
    /// The mailboxes up to this one were given up for a loss, and their batches are dropped.
    stale_generation: u32,

    lanes: Vec<LaneQueue>,
    /// The lanes that have batches, and the memory of those.
    backed_up: Vec<usize>,
    queued_bytes: usize,
    relay: Relay,
    /// The batches that were relayed, and whose senders have not been told.
    unanswered: Vec<Responder>,

    inbox: VecDeque<Arrived>,
    /// The batches for a mailbox that is not open here yet.
    early: Vec<Arrived>,
    /// What both of those hold, and how much of it never left this port.
    arrived_bytes: usize,
    own_bytes: usize,

    /// Whether the mailbox's outbox has items that it has not handed over.
    pub(crate) has_open_items: bool,
    /// Whether the mailbox has nothing to do unless a batch comes.
    pub(crate) is_idle: bool,
    is_quiescing: bool,
    has_quiesced: bool,
}

impl Depot {
    pub(super) fn new(
        channel: ChannelIndex,
        routes: Routes,
        memory: Arc<Mutex<Staging>>,
        stale_generation: u32,
    ) -> Self {
        Self {
            channel,
            routes,
            memory,
            generation: stale_generation,
            stale_generation,
            item_type: None,
            lanes: (0..routes.lanes()).map(|_| LaneQueue::default()).collect(),
            backed_up: Vec::new(),
            queued_bytes: 0,
            relay: Relay::default(),
            unanswered: Vec::new(),
            inbox: VecDeque::new(),
            early: Vec::new(),
            arrived_bytes: 0,
            own_bytes: 0,
            has_open_items: false,
            is_idle: false,
            is_quiescing: false,
            has_quiesced: false,
        }
    }

    /// Returns the new mailbox's generation.
    pub(super) fn open(&mut self, item_type: u32) -> u32 {
        self.generation = self.generation.wrapping_add(1);
        self.item_type = Some(item_type);
        self.inbox.extend(self.early.extract_if(.., |batch| batch.tag as u32 == self.generation));
        self.generation
    }

    pub(super) fn abandon(&mut self) {
        self.lanes.iter_mut().for_each(|lane| lane.queue.clear());
        self.backed_up.clear();
        self.queued_bytes = 0;
        self.relay = Relay::default();
        self.inbox.clear();
        self.own_bytes = 0;
        self.resume(self.generation);
    }

    /// Leaves no mailbox open, and drops the batches up to this generation.
    pub(super) fn resume(&mut self, stale_generation: u32) {
        self.generation = stale_generation;
        self.stale_generation = stale_generation;
        self.item_type = None;
        self.early.retain(|batch| batch.tag as u32 > stale_generation);
        self.arrived_bytes =
            self.early.iter().map(|batch| batch.items.len() + OVERHEAD_BYTES).sum();
        self.has_open_items = false;
        self.is_idle = false;
        self.is_quiescing = false;
        self.has_quiesced = false;
    }

    pub(super) fn handle_drop(&mut self, protocol: &mut Protocol) -> Result<(), Fault> {
        let what = match self.inbox.front() {
            _ if self.item_type.take().is_none() => return Ok(()),
            _ if self.has_open_items => "items that it had not sent".into(),
            Some(batch) => format!("items from {} that it had not handled", batch.from),
            None if self.is_quiescing => "its `quiesce` unfinished".into(),
            None => return Ok(()),
        };
        Err(lost(protocol, &what))
    }

    pub(super) fn note_losses(&self, protocol: &mut Protocol) {
        if self.has_open_items {
            protocol.note_loss(|| "items that a mailbox had not sent".into());
        }
        // After a loss, an early batch may be for a mailbox that could not be opened here.
        let early = self
            .early
            .iter()
            .filter(|_| protocol.losses().unsettled().is_none())
            .collect::<Vec<_>>();
        for batch in self.inbox.iter().chain(early) {
            protocol.note_loss(|| {
                format!("items from {} for a mailbox, which it never handled", batch.from)
            });
        }
    }

    /// The memory of the batches that wait for room.
    pub(crate) fn queued_bytes(&self) -> usize {
        self.queued_bytes
    }

    /// The same, with those that this port has sent itself.
    pub(crate) fn backlog_bytes(&self) -> usize {
        self.queued_bytes + self.own_bytes
    }

    pub(super) fn is_full(&self, protocol: &Protocol) -> bool {
        self.arrived_bytes >= protocol.config().mailbox_bytes
    }

    /// Whether items wait here for their batch to fill, and whether more are likely to come.
    pub(crate) fn relays(&self) -> Option<bool> {
        (!self.relay.is_empty()).then_some(self.relay.is_busy)
    }

    /// Whether [`next`](Self::next) may find something.
    pub(crate) fn has_work(&self, protocol: &Protocol) -> bool {
        !self.inbox.is_empty()
            || self.has_quiesced
            || (protocol.has_event(self.channel) && !self.is_full(protocol))
    }

    #[inline]
    pub(super) fn is_restless(&self) -> bool {
        self.is_quiescing
    }

    /// Takes a batch of the live mailbox, for one of the [ways out](Routes::ways_out).
    pub(crate) fn submit(
        &mut self,
        protocol: &mut Protocol,
        way: usize,
        batch: Buffer,
    ) -> Result<(), Fault> {
        let tag = tag(self.item_type.expect("the mailbox is live"), self.generation);
        match self.routes.lane_of_way(way) {
            Some(lane) => self.enqueue(protocol, lane, tag, batch),
            None => self.relay(protocol, tag, &batch),
        }
    }

    fn enqueue(
        &mut self,
        protocol: &mut Protocol,
        index: usize,
        tag: u64,
        batch: Buffer,
    ) -> Result<(), Fault> {
        if self.routes.is_own(index) {
            // A batch that is nearly empty must not hold all its memory while it waits.
            let items = if batch.len() < batch.capacity() / 2 {
                protocol.copy_body(&batch)?
            } else {
                batch.into()
            };
            self.own_bytes += items.len();
            return self.accept(protocol, Arrived { from: protocol.own_address(), tag, items });
        }
        let queue = &mut self.lanes[index].queue;
        match queue.back_mut() {
            Some((its_tag, last))
                if *its_tag == tag && last.len() + batch.len() <= last.capacity() =>
            {
                last.extend_from_slice(&batch);
                return Ok(());
            }
            Some(_) => {}
            None => self.backed_up.push(index),
        }
        self.queued_bytes += batch.capacity();
        queue.push_back((tag, batch));
        Ok(())
    }

    fn relay(&mut self, protocol: &mut Protocol, tag: u64, batch: &[u8]) -> Result<(), Fault> {
        if tag != self.relay.tag {
            self.close_relay(protocol)?;
            self.relay.tag = tag;
        }
        let mut full = Vec::new();
        let mut memory = self.memory.lock().unwrap_or_else(PoisonError::into_inner);
        self.relay.split(batch, self.routes, &mut memory, &mut full).map_err(fault)?;
        drop(memory);
        full.into_iter().try_for_each(|(row, batch)| self.enqueue(protocol, row, tag, batch))
    }

    fn close_relay(&mut self, protocol: &mut Protocol) -> Result<(), Fault> {
        let mut full = Vec::new();
        self.relay.close_all(&mut full);
        full.into_iter()
            .try_for_each(|(row, batch)| self.enqueue(protocol, row, self.relay.tag, batch))
    }

    /// Sends the items that wait at this relay for their batch to fill.
    pub(crate) fn flush_relay(
        &mut self,
        protocol: &mut Protocol,
        matcher: &Matcher,
    ) -> Result<(), Fault> {
        self.close_relay(protocol)?;
        self.transmit(protocol, matcher, &mut ())
    }

    /// Keeps a batch for the mailbox of its generation.
    fn accept(&mut self, protocol: &mut Protocol, batch: Arrived) -> Result<(), Fault> {
        if self.stale_generation > 0 && batch.tag as u32 <= self.stale_generation {
            return Ok(());
        }
        self.arrived_bytes += batch.items.len() + OVERHEAD_BYTES;
        match (batch.tag as u32).wrapping_sub(self.generation) as i32 {
            0 if self.item_type.is_some() => self.inbox.push_back(batch),
            1.. => self.early.push(batch),
            _ => {
                return Err(lost(
                    protocol,
                    &format!("items from {} still on their way to it", batch.from),
                ));
            }
        }
        Ok(())
    }

    /// Hands the protocol every batch that it has room for.
    pub(in crate::engine) fn transmit(
        &mut self,
        protocol: &mut Protocol,
        matcher: &Matcher,
        fabric: &mut impl Injector,
    ) -> Result<(), Fault> {
        let mut position = 0;
        while let Some(&lane) = self.backed_up.get(position) {
            self.transmit_lane(protocol, matcher, lane, fabric)?;
            if self.lanes[lane].queue.is_empty() {
                self.backed_up.swap_remove(position);
            } else {
                position += 1;
            }
        }
        let has_passed_all_on = self.backed_up.iter().all(|&lane| self.routes.leads_to_relay(lane));
        while has_passed_all_on && let Some(mut responder) = self.unanswered.pop() {
            responder.notifier = None;
            protocol.respond(responder.ticket, &mut ().into(), &mut ())?.map_err(fault)?;
        }
        Ok(())
    }

    fn transmit_lane(
        &mut self,
        protocol: &mut Protocol,
        matcher: &Matcher,
        index: usize,
        fabric: &mut impl Injector,
    ) -> Result<(), Fault> {
        let Some(peer) = self
            .routes
            .ends_of(index)
            .map(|end| end as u32)
            .find(|&end| !protocol.losses().has(end))
        else {
            self.queued_bytes -=
                self.lanes[index].queue.drain(..).map(|(_, batch)| batch.capacity()).sum::<usize>();
            return Ok(());
        };
        let is_for_relay = self.routes.leads_to_relay(index);
        let accept =
            if is_for_relay { Protocol::accept_request } else { Protocol::accept_delivery };
        let lane = &mut self.lanes[index];
        while lane.unanswered < BATCHES_TO_RELAY
            && let Some((_, next)) = lane.queue.front()
            && accept(protocol, self.channel, peer, next.len()).map_err(fault)?
            && let Some((tag, batch)) = lane.queue.pop_front()
        {
            if std::mem::replace(&mut lane.declared, type_in(tag)) != type_in(tag) {
                matcher.announce_type(protocol, peer, type_in(tag));
            }
            self.queued_bytes -= batch.capacity();
            if is_for_relay {
                lane.unanswered += 1;
                protocol.request(
                    self.channel,
                    peer,
                    &mut Request::new(batch).tag(tag),
                    None,
                    fabric,
                )?;
            } else {
                protocol.deliver(self.channel, peer, &mut Delivery::new(batch).tag(tag), fabric)?;
            }
        }
        Ok(())
    }

    fn handle_event(
        &mut self,
        protocol: &mut Protocol,
        matcher: &Matcher,
        event: Event,
    ) -> Result<(), Fault> {
        match event {
            Event::Delivery { from, tag, payload } => {
                return self.accept(protocol, Arrived { from, tag, items: payload });
            }
            Event::Request { tag, payload, responder, .. } => {
                self.unanswered.push(responder);
                self.relay(protocol, tag, &payload)?;
            }
            // One that has failed was for a member that closed, which reports the loss.
            Event::Response { from, .. } => {
                self.lanes[self.routes.lane_to_relay(protocol.number_of(from) as usize)]
                    .unanswered -= 1;
            }
            Event::Finished => self.has_quiesced = self.is_quiescing,
            _ => {}
        }
        self.transmit(protocol, matcher, &mut ())
    }

    /// Sends what there is room for. Unless the mailbox's own call is waiting, it also takes what has arrived.
    pub(super) fn serve(
        &mut self,
        protocol: &mut Protocol,
        matcher: &Matcher,
        is_attended: bool,
    ) -> Result<bool, Fault> {
        let mut has_worked = false;
        while protocol.has_event(self.channel) {
            let event = if is_attended || self.is_full(protocol) {
                protocol.poll_event_past_messages(self.channel)
            } else {
                protocol.poll_event(self.channel)?
            };
            let Some(event) = event else { break };
            self.handle_event(protocol, matcher, event)?;
            has_worked = true;
        }
        if self.is_idle && self.inbox.is_empty() && self.queued_bytes == 0 && self.relay.is_empty()
        {
            protocol.handle_idle(self.channel)?;
        }
        Ok(has_worked)
    }

    /// Starts to quiesce, unless that has begun.
    pub(crate) fn quiesce(&mut self, protocol: &mut Protocol) -> Result<(), StepError> {
        if std::mem::replace(&mut self.is_quiescing, true) {
            Ok(())
        } else {
            protocol.end_phase(self.channel, true)
        }
    }

    /// The next piece of work for the live mailbox.
    pub(crate) fn next(
        &mut self,
        protocol: &mut Protocol,
        matcher: &Matcher,
    ) -> Result<Next, StepError> {
        while self.inbox.is_empty()
            && !self.is_full(protocol)
            && let Some(event) = protocol.poll_event(self.channel)?
        {
            self.handle_event(protocol, matcher, event)?;
        }
        let Some(own_type) = self.item_type else { return Ok(Next::Nothing) };
        if let Some(Arrived { from, tag, items }) = self.inbox.pop_front() {
            self.is_idle = false;
            self.arrived_bytes -= items.len() + OVERHEAD_BYTES;
            if from == protocol.own_address() {
                self.own_bytes -= items.len();
            }
            let their_type = type_in(tag);
            return Ok(if their_type == own_type {
                Next::Batch(protocol.number_of(from), items)
            } else {
                Next::Foreign { from, own_type, their_type }
            });
        }
        if !std::mem::take(&mut self.has_quiesced) {
            return Ok(Next::Nothing);
        }
        // Its sender has quiesced a later mailbox than this port has.
        if let Some(&Arrived { from, tag, .. }) = self.early.first() {
            return Ok(Next::Foreign { from, own_type, their_type: type_in(tag) });
        }
        self.is_quiescing = false;
        self.is_idle = false;
        protocol.begin(self.channel).map(|()| Next::Quiet)
    }
}

#[cold]
fn lost(protocol: &mut Protocol, what: &str) -> Fault {
    let me = protocol.own_address();
    protocol.doom(Error::Lost(format!(
        "a mailbox was dropped with {what}, at {me}: call `quiesce` first"
    )))
}
