//! Typed messages that are gathered into batches, and handled where they arrive.
//!
//! A send appends its item to an open batch in the [`Outbox`]. The port is touched only when a batch fills: it is then
//! handed over, and whatever has arrived is run through the handler. Quiescence is the end of a phase of the mailbox's own
//! channel, whose waves the mailbox joins only when it holds no item.

mod encoding;
mod exchange;
mod grid;
mod lookup;
mod outbox;

use std::time::Duration;

use bytemuck::Pod;

#[cfg(feature = "serde")]
pub use encoding::Serialized;
pub use encoding::{Encoding, Plain};
pub(super) use exchange::Slot;
use exchange::{Arrival, Exchange};
pub use lookup::Lookup;
pub use outbox::Outbox;

use super::{fail_job, type_hash};
use crate::{Blocking, Error, Transport};

/// A relay of heavy traffic sends its last, partial batches only after this much silence, since more may come to fill them.
const LINGER: Duration = Duration::from_micros(100);
/// A mailbox that waits looks after the port's others this often.
const SHORTEST_NAP: Duration = Duration::from_micros(10);
const LONGEST_NAP: Duration = Duration::from_millis(1);

/// What is done with the items that arrive.
pub trait Handler<T, E> {
    /// Returns `None` if an item cannot be read.
    fn handle(&mut self, outbox: &mut Outbox<T, E>, items: &[u8]) -> Option<()>;
}

impl<T, E: Encoding<T>, F: FnMut(&mut Outbox<T, E>, T)> Handler<T, E> for F {
    #[inline(never)]
    fn handle(&mut self, outbox: &mut Outbox<T, E>, mut items: &[u8]) -> Option<()> {
        while !items.is_empty() {
            self(outbox, E::read(&mut items)?);
        }
        Some(())
    }
}

/// Items for any member of the job, each handled where it arrives. The handler may send more.
///
/// A member is a port, and its number is [`Info::index`](crate::Info::index). Every member makes, quiesces and drops its
/// mailboxes in the same order. Items arrive in any order, and the handler runs only inside the mailbox's own calls. The
/// program's other events wait for it meanwhile.
///
/// ```
/// use fabric_transport::{Error, Mailbox, Transport};
///
/// /// Counts how often each value occurs in the job. A member keeps the counts of every `members`-th value.
/// fn histogram(port: &mut impl Transport, values: &[usize], counts: &mut [u64]) -> Result<(), Error> {
///     let members = port.info().members();
///     let mut add = Mailbox::new(port, |_, bin: usize| counts[bin] += 1)?;
///     for value in values {
///         add.send(port, value % members, value / members)?;
///     }
///     add.quiesce(port)
/// }
/// ```
pub struct Mailbox<T, H, E = Plain> {
    outbox: Outbox<T, E>,
    handler: H,
    exchange: Exchange,
    /// Whether it has relayed a sizeable batch since it last sent all that it held.
    is_relaying_much: bool,
}

impl<T: Pod, H: FnMut(&mut Outbox<T>, T)> Mailbox<T, H> {
    /// A mailbox for plain data. No message is sent.
    pub fn new(port: &mut impl Transport, handler: H) -> Result<Self, Error> {
        Self::open(port, handler)
    }
}

#[cfg(feature = "serde")]
impl<T: serde::Serialize + serde::de::DeserializeOwned, H: FnMut(&mut Outbox<T, Serialized>, T)>
    Mailbox<T, H, Serialized>
{
    /// A mailbox for any `serde` type. No message is sent.
    pub fn serialized(port: &mut impl Transport, handler: H) -> Result<Self, Error> {
        Self::open(port, handler)
    }
}

/// What a mailbox does besides while it waits, if anything.
type Meanwhile<'a, P> = Option<&'a mut dyn FnMut(&mut P) -> Result<(), Error>>;

impl<T, H: Handler<T, E>, E: Encoding<T>> Mailbox<T, H, E> {
    fn open(port: &mut impl Transport, handler: H) -> Result<Self, Error> {
        let (exchange, batches) = Exchange::open(port, type_hash::<(T, E)>())?;
        Ok(Self { outbox: Outbox::new(batches), handler, exchange, is_relaying_much: false })
    }

    /// Sends an item to a member. When that fills a batch, this handles what has arrived, and waits until there is room.
    #[inline(always)]
    pub fn send(&mut self, port: &mut impl Transport, to: usize, item: T) -> Result<(), Error> {
        if self.outbox.append(to, &item) { Ok(()) } else { self.send_slowly(port, to, item, None) }
    }

    /// As [`send`](Self::send), and calls `meanwhile` often while it waits.
    ///
    /// What arrives for the port's other mailboxes during a wait is kept for them, up to
    /// [`Config::mailbox_bytes`](crate::Config::mailbox_bytes). To have it handled instead, [`poll`](Self::poll) them here.
    #[inline(always)]
    pub fn send_with<P: Transport>(
        &mut self,
        port: &mut P,
        to: usize,
        item: T,
        mut meanwhile: impl FnMut(&mut P) -> Result<(), Error>,
    ) -> Result<(), Error> {
        if self.outbox.append(to, &item) {
            Ok(())
        } else {
            self.send_slowly(port, to, item, Some(&mut meanwhile))
        }
    }

    /// Sends the items that wait for their batch to fill, and handles what has arrived. This never waits.
    pub fn poll(&mut self, port: &mut impl Transport) -> Result<(), Error> {
        self.outbox.batches.close_all();
        self.work(port)
    }

    /// Waits until every member has called this, and no item is left anywhere. The mailbox can then be used again.
    pub fn quiesce(&mut self, port: &mut impl Transport) -> Result<(), Error> {
        self.drain(port, None)
    }

    /// As [`quiesce`](Self::quiesce), and calls `meanwhile` as [`send_with`](Self::send_with) does.
    pub fn quiesce_with<P: Transport>(
        &mut self,
        port: &mut P,
        mut meanwhile: impl FnMut(&mut P) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.drain(port, Some(&mut meanwhile))
    }

    #[inline(never)]
    fn send_slowly<P: Transport>(
        &mut self,
        port: &mut P,
        to: usize,
        item: T,
        mut meanwhile: Meanwhile<'_, P>,
    ) -> Result<(), Error> {
        self.outbox.send_slowly(to, item)?;
        while self.outbox.batches.queued_bytes > 0 {
            self.work(port)?;
            if self.outbox.batches.queued_bytes > 0 {
                self.wait(port, false, &mut meanwhile)?;
            }
        }
        Ok(())
    }

    fn drain<P: Transport>(
        &mut self,
        port: &mut P,
        mut meanwhile: Meanwhile<'_, P>,
    ) -> Result<(), Error> {
        let channel = self.exchange.channel(port)?;
        port.on(channel)?.quiesce()?;
        loop {
            self.work(port)?;
            let is_backed_up = self.outbox.batches.queued_bytes > 0;
            if is_backed_up || !self.outbox.batches.has_open() {
                if self.wait(port, !is_backed_up, &mut meanwhile)? == Step::Finished {
                    self.outbox.batches.memory().shrink();
                    return port.on(channel)?.begin();
                }
            } else if !self.is_relaying_much || self.step(port, Some(LINGER), false)? == Step::Idle
            {
                self.is_relaying_much = false;
                self.outbox.batches.close_all();
            }
        }
    }

    /// Does all that can be done without waiting.
    fn work(&mut self, port: &mut impl Transport) -> Result<(), Error> {
        while self.step(port, Some(Duration::ZERO), false)? != Step::Idle {}
        Ok(())
    }

    /// Waits for an arrival, and handles it.
    fn wait<P: Transport>(
        &mut self,
        port: &mut P,
        is_idle: bool,
        meanwhile: &mut Meanwhile<'_, P>,
    ) -> Result<Step, Error> {
        let is_alone = meanwhile.is_none() && !self.exchange.has_others(port);
        let mut nap = SHORTEST_NAP;
        loop {
            match self.step(port, (!is_alone).then_some(nap), is_idle)? {
                Step::Idle if is_idle || self.outbox.batches.queued_bytes > 0 => {}
                step => return Ok(step),
            }
            meanwhile.as_mut().map_or(Ok(()), |meanwhile| meanwhile(port))?;
            nap = if self.exchange.stash_for_others(port)? {
                SHORTEST_NAP
            } else {
                LONGEST_NAP.min(2 * nap)
            };
        }
    }

    fn step(
        &mut self,
        port: &mut impl Transport,
        timeout: Option<Duration>,
        is_idle: bool,
    ) -> Result<Step, Error> {
        let step = self.try_step(port, timeout, is_idle);
        self.outbox.batches.has_failed |= step.is_err();
        step
    }

    /// Sends what is full, and handles a batch of this member's own and an arrival, if there are any.
    fn try_step(
        &mut self,
        port: &mut impl Transport,
        mut timeout: Option<Duration>,
        is_idle: bool,
    ) -> Result<Step, Error> {
        let channel = self.exchange.channel(port)?;
        let port = &mut *port.on(channel)?;
        self.exchange.transmit(port, &mut self.outbox.batches)?;
        let mut step = Step::Idle;
        if let Some(batch) = self.outbox.batches.own.pop_front() {
            self.outbox.batches.queued_bytes -= batch.capacity();
            self.handle(&batch);
            step = Step::Worked;
            timeout = Some(Duration::ZERO);
        }
        if let Some(arrival) = self.exchange.next(port, timeout, is_idle)? {
            step = Step::Worked;
            match arrival {
                Arrival::Batch(batch) if batch.is_for_relay => self.relay(&batch.items),
                Arrival::Batch(batch) => self.handle(&batch.items),
                Arrival::Answer(lane) => self.outbox.batches.lanes[lane].unanswered -= 1,
                Arrival::Room => {}
                Arrival::Finished => step = Step::Finished,
            }
        }
        // Items have been lost, so no result can be trusted.
        self.outbox
            .batches
            .fault
            .take()
            .map_or(Ok(step), |fault| Err(fail_job(port, fault.to_string())))
    }

    fn handle(&mut self, items: &[u8]) {
        if self.handler.handle(&mut self.outbox, items).is_none() {
            self.note_unreadable();
        }
    }

    fn relay(&mut self, mut items: &[u8]) {
        self.is_relaying_much |= items.len() > outbox::PACKET_BYTES / 8;
        while let Some((to, rest)) = items.split_first_chunk() {
            items = rest;
            let Some(item) = E::read(&mut items) else { return self.note_unreadable() };
            self.outbox.send(u32::from_le_bytes(*to) as usize, item);
        }
    }

    #[cold]
    fn note_unreadable(&mut self) {
        let cause =
            format!("an item of a mailbox cannot be read as `{}`", std::any::type_name::<T>());
        self.outbox.batches.fault.get_or_insert(Error::Usage(cause));
    }
}

#[derive(PartialEq, Eq)]
enum Step {
    Idle,
    Worked,
    Finished,
}
