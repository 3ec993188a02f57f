//! Where clients from outside the job meet a port.
//!
//! Clients share nothing with ranks: no packet, credit, phase or window. Their connections are a [`ClientService`]'s, which the
//! wait loop asks for one message at a time, and only while the program polls the channel. So what a client sends beyond that
//! stays in its connection.

use fabric_contract::{Fabric, Ring};

use super::driver::Driver;
use crate::protocol::ChannelIndex;
use crate::waker::NUDGED;
use crate::{Address, Event, Payload};

/// What has come from a client.
#[allow(missing_docs, reason = "the fields are those of an `Event`")]
pub enum FromClient {
    Request {
        client: Address,
        tag: u64,
        payload: Payload,
        ticket: u64,
    },
    Delivery {
        client: Address,
        tag: u64,
        payload: Payload,
    },
    Left(Address),
    /// A part of a message, or a frame that the program does not see.
    Progress,
}

/// The connections of a port's clients. No call waits.
pub trait ClientService: Send {
    /// The next thing that has come from any client.
    fn poll(&mut self) -> Option<FromClient>;

    /// Answers a request unless it has ended, or with `None` tells its client that it was dropped.
    fn respond(&mut self, ticket: u64, answer: Option<Payload>);

    /// Sends more of the answers that wait for room. Returns whether any has moved.
    fn flush(&mut self) -> bool;

    /// Stops polling the connections that have been idle since the last call, which comes at least with every tick.
    fn sweep(&mut self);

    /// Has the port rung when there is room for an answer, and if it `takes_messages` when one comes. Returns `false` if that is now.
    fn prepare_to_sleep(&mut self, takes_messages: bool) -> bool;
}

pub(super) struct Clients {
    channel: ChannelIndex,
    pub(super) service: Box<dyn ClientService>,
}

impl Clients {
    pub(super) fn prepare_to_sleep(&mut self, polling: Option<ChannelIndex>) -> bool {
        self.service.prepare_to_sleep(polling == Some(self.channel))
    }
}

impl<B: Fabric> Driver<B> {
    /// What ends this port's sleep, from any thread.
    pub(super) fn ring_for_clients(&self) -> Ring {
        let notifier = self.notifier.clone();
        // A client may come at any time, so the job is never deadlocked while this lives.
        let token = self.services.home.waker_token.clone();
        std::sync::Arc::new(move || {
            let _ = &token;
            notifier.signal(NUDGED)
        })
    }

    pub(super) fn set_clients(
        &mut self,
        channel: ChannelIndex,
        service: Option<Box<dyn ClientService>>,
    ) {
        self.clients = service.map(|service| Clients { channel, service });
    }

    /// Moves the clients' answers on. Returns whether any has moved.
    pub(super) fn answer_clients(&mut self) -> bool {
        let Some(Clients { service, .. }) = &mut self.clients else { return false };
        for ticket in self.protocol.dropped_client_tickets.drain(..) {
            service.respond(ticket, None);
        }
        let has_moved = service.flush();
        if has_moved {
            self.pace.note_work();
        }
        has_moved
    }

    /// Does that, and queues a message of theirs for a program that is `polling` their channel.
    #[inline(never)]
    pub(super) fn serve_clients(&mut self, polling: Option<ChannelIndex>) {
        self.answer_clients();
        let Some(Clients { channel, service }) = &mut self.clients else { return };
        if polling != Some(*channel) || self.protocol.has_event(*channel) {
            return;
        }
        let Some(arrived) = service.poll() else { return };
        self.pace.note_work();
        let event = match arrived {
            FromClient::Request { client, tag, payload, ticket } => Event::Request {
                from: client,
                tag,
                payload,
                responder: self.protocol.responder(ticket),
            },
            FromClient::Delivery { client, tag, payload } => {
                Event::Delivery { from: client, tag, payload }
            }
            FromClient::Left(client) => Event::ClientLeft { client },
            FromClient::Progress => return,
        };
        self.protocol.queue_event(*channel, event);
    }
}
