//! A mailbox's batches, as messages on its channel.
//!
//! A batch for its final member is a delivery, and is always taken. A batch for a relay is a request, which the relay
//! answers only once it has passed all its full batches on. That carries back-pressure over both hops, and cannot deadlock,
//! since the second hop waits for nothing.
//!
//! A mailbox cannot run the handler of another. So while it waits, it moves what arrives for the others into their *stash*,
//! and their senders go on.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::grid::Grid;
use super::outbox::Batches;
use crate::backend::Awaited;
use crate::buffer::Staging;
use crate::patterns::fail_job;
use crate::{
    Address, Blocking, Channel, Delivery, Error, Event, Payload, Request, Responder, SendError,
    Transport,
};

/// The batches that may be on their way to one relay.
const BATCHES_TO_RELAY: usize = 2;
/// A sender could keep a stash growing, so the mailbox looks at its own channel again after this many arrivals.
const STASHED_AT_ONCE: usize = 4;

/// A place for one live mailbox at a port. Every member takes the first that is free.
#[derive(Default)]
pub(in crate::patterns) struct Slot {
    /// The mailbox holds this too, for as long as it lives.
    memory: Arc<Mutex<Staging>>,
    stash: VecDeque<Arrival>,
    stash_bytes: usize,
}

impl Slot {
    fn is_taken(&self) -> bool {
        Arc::strong_count(&self.memory) > 1
    }
}

pub(super) struct Batch {
    from: Address,
    item_type: u32,
    pub(super) is_for_relay: bool,
    pub(super) items: Payload,
}

pub(super) enum Arrival {
    Batch(Batch),
    /// The relay of this lane has taken a batch.
    Answer(usize),
    Room,
    Finished,
}

/// A message's tag has the type of its items, and the sender's lane.
fn tag(item_type: u32, lane: usize) -> u64 {
    u64::from(item_type) << 32 | lane as u64
}

/// What an event of a mailbox's channel means, and the responder of a batch for a relay.
fn interpret(event: Event) -> (Arrival, Option<Responder>) {
    let batch = |from, tag: u64, items, is_for_relay| {
        Arrival::Batch(Batch { from, item_type: (tag >> 32) as u32, is_for_relay, items })
    };
    match event {
        Event::Delivery { from, tag, payload } => (batch(from, tag, payload, false), None),
        Event::Request { from, tag, payload, responder } => {
            (batch(from, tag, payload, true), Some(responder))
        }
        // One that has failed was for a member that closed, which the end of the phase reports.
        Event::Response { tag, .. } => (Arrival::Answer(tag as u32 as usize), None),
        Event::Finished => (Arrival::Finished, None),
        _ => (Arrival::Room, None),
    }
}

/// Polls without declaring that the mailbox has nothing left to do.
fn poll_while_busy(
    port: &mut impl Transport,
    timeout: Option<Duration>,
) -> Result<Option<Event>, Error> {
    port.reserve(Awaited::Finished);
    let event = port.poll(timeout);
    port.release();
    event
}

pub(super) struct Exchange {
    slot: usize,
    /// The port that the mailbox was made on.
    member: usize,
    item_type: u32,
    unanswered: Vec<Responder>,
}

impl Exchange {
    pub(super) fn open(
        port: &mut impl Transport,
        item_type: u32,
    ) -> Result<(Self, Batches), Error> {
        let member = port.info().index();
        let grid = Grid::new(member, port.info().members());
        let patterns = port.patterns();
        let slot = patterns
            .mailboxes
            .iter()
            .position(|slot| !slot.is_taken())
            .unwrap_or(patterns.mailboxes.len());
        if slot == Channel::MAILBOXES {
            return Err(Error::Usage(format!(
                "a port can have {} mailboxes at once",
                Channel::MAILBOXES
            )));
        }
        if slot == patterns.mailboxes.len() {
            patterns.mailboxes.push(Slot::default());
        }
        let batches =
            Batches::new(grid, patterns.mailbox_bytes, patterns.mailboxes[slot].memory.clone());
        Ok((Self { slot, member, item_type, unanswered: Vec::new() }, batches))
    }

    /// The mailbox's channel, if this is its port. Every other call here is made on that channel.
    pub(super) fn channel(&self, port: &mut impl Transport) -> Result<Channel, Error> {
        if port.info().index() != self.member || self.slot >= port.patterns().mailboxes.len() {
            return Err(Error::Usage("a mailbox is used on the port that it was made on".into()));
        }
        Ok(Channel::of_mailbox(self.slot))
    }

    /// The next arrival. `is_idle` declares that the mailbox has nothing to send unless one comes.
    pub(super) fn next(
        &mut self,
        port: &mut impl Transport,
        timeout: Option<Duration>,
        is_idle: bool,
    ) -> Result<Option<Arrival>, Error> {
        let slot = &mut port.patterns().mailboxes[self.slot];
        let arrival = if let Some(stashed) = slot.stash.pop_front() {
            if let Arrival::Batch(batch) = &stashed {
                slot.stash_bytes -= batch.items.len();
            }
            stashed
        } else {
            let event = if is_idle { port.poll(timeout) } else { poll_while_busy(port, timeout) };
            let Some((arrival, responder)) = event?.map(interpret) else { return Ok(None) };
            self.unanswered.extend(responder);
            arrival
        };
        if let Arrival::Batch(batch) = &arrival
            && batch.item_type != self.item_type
        {
            let me = port.info().address;
            let cause = format!(
                "the mailboxes of {me} and {} differ: every member makes and drops them in the same order",
                batch.from
            );
            return Err(fail_job(port, cause));
        }
        Ok(Some(arrival))
    }

    /// Hands the port every full batch that it has room for.
    pub(super) fn transmit(
        &mut self,
        port: &mut impl Transport,
        batches: &mut Batches,
    ) -> Result<(), Error> {
        let mut position = 0;
        while let Some(&lane) = batches.backed_up.get(position) {
            self.transmit_lane(port, batches, lane)?;
            if batches.lanes[lane].full.is_empty() {
                batches.backed_up.swap_remove(position);
            } else {
                position += 1;
            }
        }
        let has_passed_all_on = || {
            batches.own.is_empty()
                && batches.backed_up.iter().all(|&lane| batches.grid.leads_to_relay(lane))
        };
        if !self.unanswered.is_empty() && has_passed_all_on() {
            self.unanswered
                .drain(..)
                .try_for_each(|responder| port.respond(responder, ().into()))?;
        }
        Ok(())
    }

    fn transmit_lane(
        &self,
        port: &mut impl Transport,
        batches: &mut Batches,
        index: usize,
    ) -> Result<(), Error> {
        let to = port.info().address_of(batches.grid.end_of(index));
        let tag = tag(self.item_type, index);
        let is_for_relay = batches.grid.leads_to_relay(index);
        let lane = &mut batches.lanes[index];
        while lane.unanswered < BATCHES_TO_RELAY
            && let Some((items, memory_bytes)) = lane.full.pop_front()
        {
            let refused = if is_for_relay {
                refusal(port.request(to, Request::new(items).tag(tag)))?
                    .map(|request| request.payload)
            } else {
                refusal(port.deliver(to, Delivery::new(items).tag(tag)))?
                    .map(Delivery::into_payload)
            };
            if let Some(items) = refused {
                lane.full.push_front((items, memory_bytes));
                break;
            }
            lane.unanswered += usize::from(is_for_relay);
            batches.queued_bytes -= memory_bytes;
        }
        Ok(())
    }

    pub(super) fn has_others(&self, port: &mut impl Transport) -> bool {
        port.patterns().mailboxes.iter().filter(|slot| slot.is_taken()).count() > 1
    }

    /// Stashes some of what has arrived for the port's other mailboxes. Returns whether anything had.
    pub(super) fn stash_for_others(&self, port: &mut impl Transport) -> Result<bool, Error> {
        let mut has_stashed = false;
        for other in (0..port.patterns().mailboxes.len()).filter(|&other| other != self.slot) {
            let port = &mut *port.on(Channel::of_mailbox(other))?;
            for _ in 0..STASHED_AT_ONCE {
                let Some(event) = poll_while_busy(port, Some(Duration::ZERO))? else { break };
                let (mut arrival, responder) = interpret(event);
                responder.map_or(Ok(()), |responder| port.respond(responder, ().into()))?;
                let limit_bytes = port.patterns().mailbox_bytes;
                let slot = &mut port.patterns().mailboxes[other];
                if let Arrival::Batch(batch) = arrival {
                    slot.stash_bytes += batch.items.len();
                    arrival = Arrival::Batch(Batch { items: batch.items.detach(), ..batch });
                }
                slot.stash.push_back(arrival);
                has_stashed = true;
                if slot.stash_bytes > limit_bytes {
                    return Err(fail_job(
                        port,
                        format!(
                            "the items that came for one mailbox while another waited have passed `Config::mailbox_bytes` = {limit_bytes}: poll it meanwhile, through `send_with` and `quiesce_with`"
                        ),
                    ));
                }
            }
        }
        Ok(has_stashed)
    }
}

/// The message, if the port had no room for it.
fn refusal<T, M>(sent: Result<T, SendError<M>>) -> Result<Option<M>, Error> {
    match sent {
        Ok(_) => Ok(None),
        Err(SendError::Full(message)) => Ok(Some(message)),
        Err(SendError::Failed(error)) => Err(error),
    }
}
