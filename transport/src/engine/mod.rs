//! The engine: one wait loop, and the services that it runs.
//!
//! | Module | Job |
//! |---|---|
//! | [`entering`] | The start and the end of every call |
//! | [`driver`], [`pace`], [`timekeeping`] | The wait loop, how it passes idle time, and its timers |
//! | [`transmitting`] | Handing the protocol's output to the fabric |
//! | [`services`], [`operations`] | What every wait runs, and the table of what is under way |
//! | [`matcher`], [`collectives`], [`mailboxes`], [`remote`] | The services |
//! | [`clients`] | Messages from outside the job |
//! | [`matching`] | The short way for a matched message |
//! | [`site`] | Where the program waits, for reports |
//! | [`ending`] | Closing, and failing |
//!
//! A service holds only data that can be sent between threads, and runs none of the program's handlers. So it can run in
//! any call, and on the port's own thread. The layers above reach it all through [`Engine`], which hides the back end.

pub(crate) mod clients;
pub(crate) mod collectives;
mod driver;
mod ending;
mod entering;
pub(crate) mod mailboxes;
pub(crate) mod matcher;
mod matching;
pub(crate) mod operations;
mod pace;
pub(crate) mod remote;
mod requesting;
mod services;
mod site;
pub(crate) mod suspending;
mod timekeeping;
mod transmitting;

use std::io::Write;
use std::time::{Duration, Instant};

use crate::protocol::{ChannelIndex, StepError};
use crate::schedule::{Directly, Pieces};

use crate::{
    Address, Config, Counters, Delivery, Error, Event, Payload, Pool, Request, RequestId, Responder,
};
use clients::ClientService;
use driver::Driver;
pub(crate) use driver::Wait;
use fabric_contract::{Capabilities, Fabric, RemoteSupport, Ring};
use matcher::{Outgoing, Selector};
pub(crate) use matching::Departure;
use matching::Take;
use operations::OperationId;
use remote::RemoteAccess;
pub(crate) use services::Core;
pub(crate) use site::{Site, Subject};

/// Prints a warning where a program with no `tracing` subscriber shows it too.
fn warn(text: &str) {
    // One write, so that the lines of ranks do not mix.
    _ = std::io::stderr().write_all(format!("warning: {text}\n").as_bytes());
}

/// An engine over an endpoint that was opened with the same `config`, and how it reaches remote memory.
pub(crate) fn open<B: Fabric + 'static>(
    backend: B,
    fabric: &Capabilities,
    config: &Config,
) -> Result<(Box<dyn Engine>, RemoteSupport), Error> {
    let driver = Driver::new(backend, fabric, config)?;
    let support = driver.remote.support;
    Ok((Box::new(driver), support))
}

/// What the port's own thread has found.
pub(crate) enum Tended {
    /// Something has arrived or left.
    Moved,
    /// Something is on its way.
    Moving,
    Idle,
}

/// An engine on any back end. Once it has failed, every call fails in the same way.
pub(crate) trait Engine: RemoteAccess + Send {
    /// The protocol and the services even after a failure, for calls that send nothing.
    fn core_anyway(&mut self) -> Core<'_>;
    /// Sends what a call has caused, and makes a fault final.
    fn conclude(&mut self, result: Result<(), StepError>) -> Result<(), Error>;
    /// Fails the port, unless it has failed, and tells the other ranks why. Returns what every call now fails with.
    fn fail(&mut self, error: Error) -> Error;
    fn failure(&self) -> Option<&Error>;

    fn next_event(
        &mut self,
        channel: ChannelIndex,
        wait: &mut Wait<'_>,
    ) -> Result<Option<Event>, Error>;
    /// The payload of the next event, if that is a short delivery in the packet in hand. It sets the sender and the tag.
    ///
    /// The caller can then build the event right where its handler reads it. Moving one takes as long as receiving it.
    fn next_short_delivery(
        &mut self,
        channel: ChannelIndex,
        from: &mut Address,
        tag: &mut u64,
    ) -> Option<&[u8]>;
    /// Waits until `is_done`, and keeps the program's events. Returns `false` if the wait ends first.
    fn wait_until(
        &mut self,
        wait: &mut Wait<'_>,
        is_done: &mut dyn FnMut(Core<'_>) -> bool,
    ) -> Result<bool, Error>;
    /// See [`Driver::send_directly`].
    fn send_directly(&mut self, to: &Selector, item_type: u32, pieces: &Pieces<'_>) -> Directly;
    /// See [`Driver::await_packets`].
    fn await_packets(&mut self, peer: u32, site: &Site<'_>) -> Result<(), Error>;
    /// See [`Driver::end_send`].
    fn end_send(&mut self, leaving_for: Option<u32>, site: &Site<'_>) -> Result<(), Error>;
    /// See [`Driver::send_matched`].
    fn send_matched(
        &mut self,
        to: Selector,
        item_type: u32,
        data: Outgoing<'_>,
        departure: Departure,
    ) -> Result<Option<OperationId>, Error>;

    /// See [`Driver::send_lent`].
    fn send_lent(
        &mut self,
        to: Selector,
        item_type: u32,
        rest: &[u8],
        loan: crate::buffer::LentData,
    ) -> Result<Option<OperationId>, Error>;
    /// See [`Driver::fail_while_lending`].
    fn fail_while_lending(&mut self, error: Error) -> Error;

    /// See [`Driver::receive_in_place`]. A fault fails the port, which the next call reports.
    fn receive_in_place(
        &mut self,
        from: &Selector,
        item_type: u32,
        wait: &mut Wait<'_>,
        take: Take<'_>,
    ) -> bool;

    /// Says which long message a blocking call is about to [`fetch`](Self::fetch), or that none is any more.
    fn expect(&mut self, from: Option<Selector>);
    /// See [`Driver::fetch`].
    fn fetch(&mut self, from: Selector, room: &mut [u8], site: &Site<'_>) -> Result<bool, Error>;

    /// Sends the batches of the mailbox channel with this number that there is room for. Returns the bytes of those that are left.
    fn transmit_batches(&mut self, number: usize) -> Result<usize, Error>;

    /// Handles all that has arrived, without waiting.
    fn absorb(&mut self) -> Result<(), Error>;
    /// The same once in a few milliseconds, for a call that may be the only kind that the program makes.
    fn keep_up(&mut self) -> Result<(), Error>;
    /// Whether an operation has ended. If not, its end makes the program's next poll return.
    fn test(&mut self, operation: OperationId, site: &Site<'_>) -> Result<bool, Error>;
    /// Lets go of what the program has dropped.
    fn take_drops(&mut self) -> Result<(), Error>;
    /// Moves everything on, while the program is away.
    fn tend(&mut self) -> Tended;

    /// Takes what it needs of a request, unless there is no room for it. These three calls borrow, since moving a message
    /// into a call takes as long as sending it.
    fn request(
        &mut self,
        channel: ChannelIndex,
        peer: u32,
        request: &mut Request,
    ) -> Result<Option<RequestId>, Error>;
    /// See [`Driver::request_from`].
    fn request_from(
        &mut self,
        channel: ChannelIndex,
        peer: u32,
        bytes: &[u8],
        site: &Site<'_>,
    ) -> Result<Option<RequestId>, Error>;
    /// Sends a request as soon as there is room, as the call with this name. Its answer ends the operation.
    #[cfg_attr(not(feature = "serde"), allow(dead_code, reason = "only typed calls use it"))]
    fn start_call(
        &mut self,
        channel: ChannelIndex,
        peer: u32,
        request: Request,
        name: &'static str,
    ) -> Result<OperationId, Error>;
    /// Returns `false` if there is no room.
    fn deliver(
        &mut self,
        channel: ChannelIndex,
        peer: u32,
        delivery: &mut Delivery,
    ) -> Result<bool, Error>;
    fn respond(&mut self, responder: &mut Responder, payload: &mut Payload) -> Result<(), Error>;
    fn register(&mut self, pool: &Pool) -> Result<(), Error>;
    /// See [`Driver::ring_for_clients`]. It fails if the port has clients already.
    fn ring_for_clients(&self) -> Result<Ring, Error>;
    fn set_clients(&mut self, channel: ChannelIndex, service: Option<Box<dyn ClientService>>);
    fn close(&mut self, site: &Site<'_>) -> Result<(), Error>;

    fn counters(&self) -> Counters;
    fn now(&self) -> Instant;
    fn sleep(&mut self, duration: Duration);
}

impl dyn Engine + '_ {
    /// The protocol and the services. [`conclude`](Engine::conclude) must follow whatever makes them send.
    #[inline(always)]
    pub(crate) fn core(&mut self) -> Result<Core<'_>, Error> {
        match self.failure() {
            None => Ok(self.core_anyway()),
            Some(failure) => Err(failure.clone()),
        }
    }

    /// Makes a call on the protocol or a service, and sends what that causes.
    #[inline]
    pub(crate) fn call<T>(
        &mut self,
        call: impl FnOnce(Core<'_>) -> Result<T, StepError>,
    ) -> Result<T, Error> {
        match call(self.core()?) {
            Ok(value) => self.conclude(Ok(())).map(|()| value),
            Err(error) => Err(self.refuse(error)),
        }
    }

    /// The error of a call that has failed.
    #[cold]
    pub(crate) fn refuse(&mut self, error: StepError) -> Error {
        self.conclude(Err(error)).expect_err("an error stays one")
    }

    /// Waits for an operation, and forgets it.
    #[inline]
    pub(crate) fn await_operation(
        &mut self,
        id: OperationId,
        site: &Site<'_>,
    ) -> Result<operations::Outcome, Error> {
        self.wait_until(&mut Wait::new(site, None), &mut |core| {
            core.services.operations.has_ended(id)
        })?;
        let core = self.core_anyway();
        // A started collective has named the line that started it.
        let is_blamed =
            matches!(core.services.operations.goal(id), operations::Goal::Collective(_));
        match core.services.operations.take(id) {
            operations::Outcome::Failed(refusal @ Error::Usage(_)) => Err(refusal),
            operations::Outcome::Failed(error) if is_blamed => Err(self.fail(error)),
            operations::Outcome::Failed(error) => {
                let error = site.blame(core.protocol.own_address(), error);
                Err(self.fail(error))
            }
            outcome => Ok(outcome),
        }
    }
}
