//! Typed messages that are gathered into batches, and handled where they arrive.
//!
//! A send appends its item to an open batch in the [`Outbox`]. The port is touched only when a batch fills: it is then
//! handed over, and whatever has arrived is run through the handler. The engine's
//! [service](crate::engine::mailboxes) moves the batches.

mod encoding;
mod lookup;
mod outbox;
mod pumping;

use bytemuck::Pod;

#[cfg(feature = "serde")]
pub use encoding::Serialized;
use encoding::next_item;
pub use encoding::{Encoding, Plain};
pub use lookup::Lookup;
use outbox::Batches;
pub use outbox::Outbox;
pub use pumping::Batching;
use pumping::{Aim, Meanwhile, Pump, Tenancy};

use super::FailOnPanic;
use crate::engine::{Core, Site};
use crate::message::item_type::ItemType;
use crate::port::Port;
use crate::{Error, Pending, Transport};

/// What is done with the items that arrive.
pub trait Handler<T, E> {
    /// Returns `None` if an item cannot be read.
    fn handle(&mut self, outbox: &mut Outbox<T, E>, items: &[u8]) -> Option<()>;
}

impl<T, E: Encoding<T>, F: FnMut(&mut Outbox<T, E>, T)> Handler<T, E> for F {
    #[inline(never)]
    fn handle(&mut self, outbox: &mut Outbox<T, E>, mut items: &[u8]) -> Option<()> {
        while let Some(item) = next_item::<T, E>(&mut items) {
            self(outbox, item);
        }
        items.is_empty().then_some(())
    }
}

/// Items for any member of the job, each handled where it arrives. The handler may send more.
///
/// A member is a port, and its number is [`Info::index`](crate::Info::index). Every member makes, quiesces and drops its
/// mailboxes in the same order. Items arrive in any order, and the handler runs only inside the mailbox's own calls. The
/// program's other events wait for it meanwhile. Dropping a mailbox that has items left fails the job.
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
    tenancy: Tenancy,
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

impl<T, H: Handler<T, E>, E: Encoding<T>> Mailbox<T, H, E> {
    fn open(port: &mut impl Transport, handler: H) -> Result<Self, Error> {
        let item_type = ItemType::of::<T>().serialized_if(E::IS_SERIALIZED);
        let (tenancy, [batches]) = Tenancy::open(port.as_port_mut(), item_type)?;
        Ok(Self { outbox: Outbox::new(batches), handler, tenancy })
    }

    /// Sends an item to a member. When that fills a batch, this handles what has arrived, and waits until there is room.
    #[track_caller]
    #[inline]
    pub fn send(&mut self, port: &mut impl Transport, to: usize, item: T) -> Result<(), Error> {
        if self.outbox.append(to, &item) { Ok(()) } else { self.send_slowly(port, to, item, None) }
    }

    /// As [`send`](Self::send), and calls `meanwhile` often while it waits.
    ///
    /// What arrives for the port's other mailboxes during a wait is kept for them, up to
    /// [`Config::mailbox_bytes`](crate::Config::mailbox_bytes). To have it handled instead, [`poll`](Self::poll) them here.
    /// To serve requests, poll the port here.
    #[track_caller]
    #[inline]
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
    #[track_caller]
    pub fn poll(&mut self, port: &mut impl Transport) -> Result<(), Error> {
        Pump::poll(self, port.as_port_mut(), &Site::here("Mailbox::poll"))
    }

    /// Waits until every member has called this, and no item is left anywhere. The mailbox can then be used again.
    #[track_caller]
    pub fn quiesce(&mut self, port: &mut impl Transport) -> Result<(), Error> {
        self.reach(port, Aim::Quiet, &Site::here("Mailbox::quiesce"), None)
    }

    /// As [`quiesce`](Self::quiesce), and calls `meanwhile` as [`send_with`](Self::send_with) does.
    #[track_caller]
    pub fn quiesce_with<P: Transport>(
        &mut self,
        port: &mut P,
        mut meanwhile: impl FnMut(&mut P) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.reach(port, Aim::Quiet, &Site::here("Mailbox::quiesce_with"), Some(&mut meanwhile))
    }

    #[track_caller]
    #[inline(never)]
    fn send_slowly<P: Transport>(
        &mut self,
        port: &mut P,
        to: usize,
        item: T,
        meanwhile: Meanwhile<'_, P>,
    ) -> Result<(), Error> {
        if self.push(port.as_port_mut(), to, item)? {
            self.reach(port, Aim::Room, &Site::here("Mailbox::send"), meanwhile)?;
        }
        Ok(())
    }
}

impl<T, H: Handler<T, E>, E: Encoding<T>> Pump for Mailbox<T, H, E> {
    const STAGES: usize = 1;

    fn tenancy(&self) -> &Tenancy {
        &self.tenancy
    }

    fn tenancy_mut(&mut self) -> &mut Tenancy {
        &mut self.tenancy
    }

    fn batches(&mut self, _: usize) -> &mut Batches {
        &mut self.outbox.batches
    }

    fn step(&mut self, port: &mut Port) -> Result<bool, Error> {
        if self.tenancy.quiet_stages > 0 {
            return Ok(false);
        }
        let Some((_, items)) = self.tenancy.exchange(port, &mut self.outbox.batches)? else {
            return Ok(false);
        };
        let guard = FailOnPanic::new(port, "a mailbox's handler");
        if self.handler.handle(&mut self.outbox, &items).is_none() {
            self.outbox.batches.note_unreadable::<T>();
        }
        guard.disarm();
        Ok(true)
    }

    fn has_work(&self, core: &mut Core<'_>) -> bool {
        self.tenancy.quiet_stages == 0
            && core.services.mailboxes.depot(self.outbox.batches.channel).has_work(core.protocol)
    }
}

impl<T, H: Handler<T, E>, E: Encoding<T>> Batching for Mailbox<T, H, E> {
    type Item = T;

    #[inline]
    fn try_append(&mut self, to: usize, item: T) -> Option<T> {
        (!self.outbox.append(to, &item)).then_some(item)
    }

    fn push(&mut self, port: &mut Port, to: usize, item: T) -> Result<bool, Error> {
        self.outbox.send_slowly(to, item)?;
        self.needs_room(port)
    }

    fn approach_room(&mut self, port: &mut Port) -> Result<Option<Pending<()>>, Error> {
        self.approach(port, Aim::Room)
    }

    fn approach_quiet(&mut self, port: &mut Port) -> Result<Option<Pending<()>>, Error> {
        self.approach(port, Aim::Quiet)
    }
}
