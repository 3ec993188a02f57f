//! What a port keeps for one channel: its events, its phases, its loans and its buffers.
//!
//! A message that the program cannot have yet is *parked*, as its record or, if it is long, as its payload. That is when it
//! belongs to the next phase, or when the port reads on for another channel, for its timers or on its progress thread.
//! A parked message has not been given credit for, so the senders' windows bound them.

use std::collections::VecDeque;

use super::claims::Backlogged;
use super::credit::Lender;
use super::outbound::ChannelName;
use super::rendezvous::ReceivePool;
use super::termination::Phase;
use super::tree::Waves;

use super::wire::Head;
use crate::{Config, Error, Event, Payload};

/// An empty queue of parked records keeps this much memory at most.
const KEPT_BYTES: usize = 1 << 20;
/// A longer body is parked as the payload that the program will get, which saves a copy. A shorter one takes less memory in its record.
pub(super) const MOST_RECORDED_BYTES: usize = 4 << 10;
/// This bit of a sender's number says that the record's body is such a payload.
const IS_APART: u32 = 1 << 31;

/// The body of a parked record.
pub(super) enum ParkedBody<'a> {
    Bytes(&'a [u8]),
    Payload(Payload),
}

/// Records, each after its sender's number, in order.
#[derive(Default)]
pub(super) struct Parked {
    /// These are being read, from `read` on.
    front: Vec<u8>,
    read: usize,
    back: Vec<u8>,
    payloads: VecDeque<Payload>,
    count: usize,
}

impl Parked {
    #[inline]
    pub(super) fn len(&self) -> usize {
        self.count
    }

    pub(super) fn push(&mut self, peer: u32, head: &Head, body: ParkedBody<'_>) {
        let (sender, bytes) = match body {
            ParkedBody::Bytes(bytes) => (peer, bytes),
            ParkedBody::Payload(payload) => {
                self.payloads.push_back(payload);
                (peer | IS_APART, &[][..])
            }
        };
        self.back.extend_from_slice(&sender.to_le_bytes());
        head.write(bytes, &mut self.back);
        self.count += 1;
    }

    #[inline]
    pub(super) fn pop(&mut self) -> Option<(u32, Head, ParkedBody<'_>)> {
        self.count = self.count.checked_sub(1)?;
        if self.read == self.front.len() {
            self.front.clear();
            self.front.shrink_to(KEPT_BYTES);
            self.read = 0;
            std::mem::swap(&mut self.front, &mut self.back);
        }
        let (sender, mut rest) = self.front[self.read..].split_first_chunk()?;
        let sender = u32::from_le_bytes(*sender);
        let (head, bytes) = Head::read(&mut rest)?;
        self.read = self.front.len() - rest.len();
        let body = if sender & IS_APART == 0 {
            ParkedBody::Bytes(bytes)
        } else {
            ParkedBody::Payload(self.payloads.pop_front()?)
        };
        Some((sender & !IS_APART, head, body))
    }
}

/// An event that waits for the program.
pub(super) struct Queued {
    pub(super) event: Event,
    /// The sender of a delivery that is acknowledged once the program has it.
    pub(super) acknowledge_to: Option<u32>,
    /// Whether its payload has landed in one of the channel's pools.
    pub(super) has_landed: bool,
}

impl From<Event> for Queued {
    fn from(event: Event) -> Self {
        Self { event, acknowledge_to: None, has_landed: false }
    }
}

pub(super) struct ChannelState {
    pub(super) name: ChannelName,
    pub(super) events: VecDeque<Queued>,
    /// Messages of the open phase.
    pub(super) parked: Parked,
    /// Messages and offers of the next phase, from ports that have begun it.
    pub(super) early: Parked,
    pub(super) phase: Phase,
    pub(super) waves: Waves,
    pub(super) lender: Lender,
    /// The longest message.
    pub(super) message_bytes: usize,
    pub(super) requests: ReceivePool,
    pub(super) deliveries: ReceivePool,
    /// Large deliveries that have not left yet.
    pub(super) offers: usize,
    /// Sends that were refused, and have had no `Event::Room` yet.
    pub(super) refusals: usize,
    /// The peers among those that a limit on the whole port has refused, oldest first.
    pub(super) crowded_out: VecDeque<u32>,
    pub(super) backlog: VecDeque<Backlogged>,
    /// Whether something has ended since then that may have made room for them.
    pub(super) may_have_room: bool,
}

impl ChannelState {
    /// `posts_deliveries` keeps every free delivery buffer posted as a wildcard receive.
    pub(super) fn new(
        name: ChannelName,
        config: &Config,
        posts_deliveries: bool,
    ) -> Result<Self, Error> {
        Ok(Self {
            name,
            events: VecDeque::new(),
            parked: Parked::default(),
            early: Parked::default(),
            phase: Phase::new(),
            waves: Waves::default(),
            lender: Lender::default(),
            message_bytes: config.message_bytes,
            requests: ReceivePool::new(
                config.request_bytes,
                config.request_buffers,
                config.kept_bytes,
                false,
            )?,
            deliveries: ReceivePool::new(
                config.delivery_bytes,
                config.delivery_buffers,
                config.kept_bytes,
                posts_deliveries,
            )?,
            offers: 0,
            refusals: 0,
            crowded_out: VecDeque::new(),
            backlog: VecDeque::new(),
            may_have_room: false,
        })
    }

    pub(super) fn pool(&mut self, of_requests: bool) -> &mut ReceivePool {
        if of_requests { &mut self.requests } else { &mut self.deliveries }
    }

    pub(super) fn queue(&mut self, event: Event) {
        self.events.push_back(event.into());
    }

    /// Whether the program has something to poll for.
    #[inline]
    pub(super) fn has_backlog(&self) -> bool {
        !self.events.is_empty() || self.parked.len() > 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parked_records_come_back_in_order_while_more_are_added() {
        let mut parked = Parked::default();
        let mut popped = Vec::new();
        let pop = |parked: &mut Parked| match parked.pop()? {
            (peer, _, ParkedBody::Bytes(bytes)) => Some((peer, bytes.len() as u32)),
            (peer, _, ParkedBody::Payload(payload)) => Some((peer, payload.len() as u32)),
        };
        for peer in 0..50 {
            let bytes = vec![7u8; peer as usize];
            let body = if peer % 4 == 0 {
                ParkedBody::Payload(bytes.clone().into())
            } else {
                ParkedBody::Bytes(&bytes)
            };
            parked.push(peer, &Head::Control, body);
            if peer % 3 == 0 {
                popped.extend(pop(&mut parked));
            }
        }
        popped.extend(std::iter::from_fn(|| pop(&mut parked)));
        assert!(popped.into_iter().eq((0..50).zip(0..50)));
    }
}
