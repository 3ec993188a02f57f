//! Where each call of [`Engine`] enters the driver.
//!
//! A call first checks that the port has not failed. It ends by sending what it has caused, and a fault on the way fails the port.

use std::time::{Duration, Instant};

use fabric_contract::{Fabric, Fault, Ring};

use super::clients::ClientService;
use super::driver::{Driver, MOST_ABSORBING_POLLS};
use super::matcher::{Outgoing, Selector};
use super::matching::Take;
use super::operations::{Claimant, Goal, OperationId};
use super::{Core, Departure, Engine, Site, Tended, Wait, mailboxes};
use crate::buffer::LentData;
use crate::protocol::{CLIENT_TICKET, ChannelIndex, StepError};
use crate::schedule::{Directly, Pieces};
use crate::waker::WOKEN;
use crate::{
    Address, Counters, Delivery, Error, Event, Payload, Pool, Request, RequestId, Responder,
};

impl<B: Fabric> Driver<B> {
    #[inline]
    pub(super) fn usable(&self) -> Result<(), Error> {
        match &self.failure {
            None => Ok(()),
            Some(failure) => Err(failure.clone()),
        }
    }

    /// Sends what a call to the protocol has caused, and passes its result on.
    #[inline]
    pub(super) fn settle<T>(&mut self, result: Result<T, Fault>) -> Result<T, Error> {
        let result = result.and_then(|value| self.transmit().map(|()| value));
        result.map_err(|fault| self.fail_with_fault(fault))
    }

    /// The same for a call that sends one message.
    #[inline(always)]
    pub(super) fn settle_send<T>(&mut self, result: Result<T, Fault>) -> Result<T, Error> {
        let result = result.and_then(|value| self.transmit_directly().map(|()| value));
        result.map_err(|fault| self.fail_with_fault(fault))
    }

    #[inline(never)]
    fn accept_and_deliver(
        &mut self,
        channel: ChannelIndex,
        peer: u32,
        delivery: &mut Delivery,
    ) -> Result<bool, Error> {
        self.usable()?;
        if self.protocol.losses().has(peer) {
            return Err(self.protocol.loss_of(peer));
        }
        if !self.protocol.accept_payload(channel, peer, &delivery.payload)? {
            return Ok(false);
        }
        let sent = self.protocol.deliver(channel, peer, delivery, &mut self.link);
        self.settle_send(sent).map(|()| true)
    }

    #[inline]
    fn deadline_of(&self, request: &Request) -> Option<Instant> {
        let after = Duration::from_nanos(request.deadline_ns?.get());
        self.link.now().checked_add(after)
    }

    /// Makes a call that may meet a fault, unless the port has failed.
    #[inline]
    pub(super) fn attempt<T>(
        &mut self,
        call: impl FnOnce(&mut Self) -> Result<T, Fault>,
    ) -> Result<T, Error> {
        self.usable()?;
        let result = call(self);
        self.settle(result)
    }
}

impl<B: Fabric> Engine for Driver<B> {
    fn core_anyway(&mut self) -> Core<'_> {
        self.parts()
    }

    fn conclude(&mut self, result: Result<(), StepError>) -> Result<(), Error> {
        match result {
            Ok(()) => self.settle(Ok(())),
            Err(StepError::Misuse(error)) => self.settle(Ok(())).and(Err(error)),
            Err(StepError::Fault(fault)) => self.settle(Err(fault)),
        }
    }

    fn fail(&mut self, error: Error) -> Error {
        self.fail_with(error)
    }

    fn failure(&self) -> Option<&Error> {
        self.failure.as_ref()
    }

    fn next_event(
        &mut self,
        channel: ChannelIndex,
        wait: &mut Wait<'_>,
    ) -> Result<Option<Event>, Error> {
        self.usable()?;
        Driver::next_event(self, channel, wait)
    }

    fn next_short_delivery(
        &mut self,
        channel: ChannelIndex,
        from: &mut Address,
        tag: &mut u64,
    ) -> Option<&[u8]> {
        let is_clear = self.link.has_record()
            && self.failure.is_none()
            && !self.protocol.has_event(channel)
            && self.link.coarse_clock() == self.coarse_clock;
        if !is_clear {
            return None;
        }
        self.link.take_message_if(
            #[inline(always)]
            |peer, envelope, body| {
                let is_admitted = body.len() <= Payload::INLINE_BYTES
                    && self.protocol.admit_usual(channel, peer, envelope, body.len());
                *from = self.protocol.address(peer);
                *tag = envelope.tag;
                is_admitted
            },
        )
    }

    fn wait_until(
        &mut self,
        wait: &mut Wait<'_>,
        is_done: &mut dyn FnMut(Core<'_>) -> bool,
    ) -> Result<bool, Error> {
        self.attempt(|driver| Driver::wait_until(driver, wait, |driver| is_done(driver.parts())))
    }

    fn send_matched(
        &mut self,
        to: Selector,
        item_type: u32,
        data: Outgoing<'_>,
        departure: Departure,
    ) -> Result<Option<OperationId>, Error> {
        self.usable()?;
        Driver::send_matched(self, to, item_type, data, departure)
            .map_err(|fault| self.fail_with_fault(fault))
    }

    fn send_lent(
        &mut self,
        to: Selector,
        item_type: u32,
        rest: &[u8],
        loan: LentData,
    ) -> Result<Option<OperationId>, Error> {
        self.attempt(|driver| Ok(Driver::send_lent(driver, to, item_type, rest, loan)))
    }

    fn fail_while_lending(&mut self, error: Error) -> Error {
        Driver::fail_while_lending(self, error)
    }

    fn send_directly(&mut self, to: &Selector, item_type: u32, pieces: &Pieces<'_>) -> Directly {
        Driver::send_directly(self, to, item_type, pieces)
    }

    fn end_send(&mut self, leaving_for: Option<u32>, site: &Site<'_>) -> Result<(), Error> {
        self.attempt(|driver| Driver::end_send(driver, leaving_for, site))
    }

    fn await_packets(&mut self, peer: u32, site: &Site<'_>) -> Result<(), Error> {
        self.attempt(|driver| Driver::await_packets(driver, peer, &mut Wait::new(site, None)))
    }

    fn receive_in_place(
        &mut self,
        from: &Selector,
        item_type: u32,
        wait: &mut Wait<'_>,
        take: Take<'_>,
    ) -> bool {
        self.failure.is_none()
            && Driver::receive_in_place(self, *from, item_type, wait, take)
                .map_err(|fault| self.fail_with_fault(fault))
                .unwrap_or(false)
    }

    fn expect(&mut self, from: Option<Selector>) {
        self.services.matcher.expect(from);
    }

    fn fetch(&mut self, from: Selector, room: &mut [u8], site: &Site<'_>) -> Result<bool, Error> {
        self.usable()?;
        if !self.services.matcher.expects(from) {
            return Ok(false);
        }
        Driver::fetch(self, from, room, &mut Wait::new(site, None))
    }

    fn transmit_batches(&mut self, number: usize) -> Result<usize, Error> {
        self.usable()?;
        let depot = self.services.mailboxes.depot(number);
        let sent = depot.transmit(&mut self.protocol, &self.services.matcher, &mut self.link);
        let backlog_bytes = depot.backlog_bytes();
        self.settle(sent).map(|()| backlog_bytes)
    }

    fn absorb(&mut self) -> Result<(), Error> {
        self.attempt(|driver| Driver::absorb(driver).map(drop))
    }

    fn keep_up(&mut self) -> Result<(), Error> {
        self.attempt(|driver| Driver::keep_up(driver, None))
    }

    fn test(&mut self, operation: OperationId, site: &Site<'_>) -> Result<bool, Error> {
        self.attempt(|driver| {
            // A program that asks again with no poll between must not wait for ever. One that looks over many need not
            // poll for each.
            let operations = &driver.services.operations;
            let is_fresh = match operations.asked_at_poll(operation) {
                Some(poll) => poll != driver.polls,
                // An access is asked about right after its start, too soon for a poll to be worth while.
                None => matches!(operations.goal(operation), Goal::Remote { .. }),
            };
            if !is_fresh && !operations.has_ended(operation) {
                Driver::absorb(driver)?;
                Driver::keep_up(driver, Some(&mut Wait::new(site, Some(Duration::ZERO))))?;
                driver.polls = driver.polls.wrapping_add(1);
            }
            let has_ended = driver.services.operations.has_ended(operation);
            if !has_ended {
                let claimant =
                    Claimant::Program { signals: WOKEN, asked_at_poll: Some(driver.polls) };
                driver.services.operations.hand_to(operation, claimant);
            }
            Ok(has_ended)
        })
    }

    fn take_drops(&mut self) -> Result<(), Error> {
        self.attempt(Self::handle_drops)
    }

    fn tend(&mut self) -> Tended {
        if self.link.is_closed() {
            return Tended::Idle;
        }
        if self.failure.is_some() {
            // A peer that has lent its slice waits only briefly to be refused, and its offer may lie behind many records.
            // A back end takes those by itself, so a poll with no arrival does not show that none is left.
            (0..MOST_ABSORBING_POLLS).for_each(|_| self.send_last_words());
            return Tended::Idle;
        }
        self.services.mailboxes.attended = mailboxes::MailboxSet::MAX;
        // The program learns of a failure at its next call.
        let has_moved = self.attempt(|driver| {
            let has_moved = Driver::absorb(driver)?;
            driver.keep_time(driver.link.now(), None).map(|_| has_moved)
        });
        self.services.mailboxes.attended = 0;
        match has_moved {
            Ok(has_moved) if has_moved || self.pace.is_roused(self.link.now()) => Tended::Moved,
            Ok(_) if self.link.is_streaming() => Tended::Moved,
            Ok(_) if self.protocol.is_moving() => Tended::Moving,
            _ => Tended::Idle,
        }
    }

    fn request(
        &mut self,
        channel: ChannelIndex,
        peer: u32,
        request: &mut Request,
    ) -> Result<Option<RequestId>, Error> {
        self.usable()?;
        if !self.protocol.accept_request(channel, peer, request.payload.len())? {
            return Ok(None);
        }
        let deadline = self.deadline_of(request);
        let id = self.protocol.request(channel, peer, request, deadline, &mut self.link);
        self.settle_send(id).map(Some)
    }

    fn request_from(
        &mut self,
        channel: ChannelIndex,
        peer: u32,
        bytes: &[u8],
        site: &Site<'_>,
    ) -> Result<Option<RequestId>, Error> {
        Driver::request_from(self, channel, peer, bytes, site)
    }

    fn start_call(
        &mut self,
        channel: ChannelIndex,
        peer: u32,
        request: Request,
        name: &'static str,
    ) -> Result<OperationId, Error> {
        self.usable()?;
        let deadline = self.deadline_of(&request);
        let claimant = || self.services.operations.start(Goal::Call { peer, name });
        match self.protocol.start_claimed(
            channel,
            peer,
            request,
            deadline,
            claimant,
            &mut self.link,
        ) {
            Ok(operation) => self.settle_send(Ok(operation)),
            Err(StepError::Misuse(error)) => Err(error),
            Err(StepError::Fault(fault)) => Err(self.fail_with_fault(fault)),
        }
    }

    fn deliver(
        &mut self,
        channel: ChannelIndex,
        peer: u32,
        delivery: &mut Delivery,
    ) -> Result<bool, Error> {
        if self.failure.is_none()
            && self.protocol.deliver_usual(channel, peer, delivery, &mut self.link)
        {
            return self.settle_send(Ok(true));
        }
        self.accept_and_deliver(channel, peer, delivery)
    }

    fn respond(&mut self, responder: &mut Responder, payload: &mut Payload) -> Result<(), Error> {
        self.protocol.disarm(responder);
        self.usable()?;
        if responder.ticket & CLIENT_TICKET != 0 {
            if let Some(clients) = &mut self.clients {
                clients.service.respond(responder.ticket, Some(payload.take()));
            }
            return Ok(());
        }
        let answered = self.protocol.respond(responder.ticket, payload, &mut self.link);
        self.settle_send(answered)?
    }

    fn ring_for_clients(&self) -> Result<Ring, Error> {
        self.usable()?;
        if self.clients.is_some() {
            return Err(Error::Usage("the port is listening already".into()));
        }
        Ok(Driver::ring_for_clients(self))
    }

    fn set_clients(&mut self, channel: ChannelIndex, service: Option<Box<dyn ClientService>>) {
        Driver::set_clients(self, channel, service);
    }

    fn register(&mut self, pool: &Pool) -> Result<(), Error> {
        self.attempt(|driver| driver.link.register(pool))
    }

    fn close(&mut self, site: &Site<'_>) -> Result<(), Error> {
        if self.link.is_closed() {
            return Ok(());
        }
        self.usable()?;
        Driver::close(self, site).map_err(|fault| self.fail_with_fault(fault))?;
        self.failure = Some(Error::Usage("the port is closed".into()));
        self.protocol.check_nothing_lost()
    }

    fn counters(&self) -> Counters {
        self.protocol.counters()
    }

    fn now(&self) -> Instant {
        self.link.now()
    }

    fn sleep(&mut self, duration: Duration) {
        self.link.sleep(duration);
    }
}
