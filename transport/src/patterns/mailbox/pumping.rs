//! What a mailbox or a lookup does in its calls, apart from handling items.
//!
//! Both have *stages*, each with a channel and an outbox: a mailbox has one, and a lookup has its questions and then its
//! answers. A call [advances](Pump::advance) towards its [`Aim`] as far as it can without waiting. Then it waits until
//! there is more to do, in place or as a task, and advances again. To quiesce is to end a phase of each stage's channel in
//! turn, whose waves the stage joins only while it holds no item.

use std::time::Duration;

use super::outbox::Batches;
use crate::engine::mailboxes::Next;
use crate::engine::operations::{Claim, Claimed, Goal, Outcome};
use crate::engine::{Core, Site, Wait};
use crate::message::item_type::ItemType;
use crate::port::Port;
use crate::protocol::Protocol;
use crate::{Address, Error, Payload, Pending, Transport};

/// A relay of heavy traffic sends its last, partial batches only after this much silence, since more may come to fill them.
const LINGER: Duration = Duration::from_micros(100);
/// A call that has something else to do while it waits does that this often.
const SHORTEST_NAP: Duration = Duration::from_micros(10);
const LONGEST_NAP: Duration = Duration::from_millis(1);
/// The name of a peer's type may come a little after its first batch.
const AWAITING_A_NAME: Duration = Duration::from_secs(1);

/// What a call waits for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Aim {
    /// What the program has sent no longer waits for room.
    Room,
    /// No item is left anywhere.
    Quiet,
}

/// What a mailbox does besides while it waits, if anything.
pub(super) type Meanwhile<'a, P> = Option<&'a mut dyn FnMut(&mut P) -> Result<(), Error>>;

/// Fails if a rank has been lost after so many, which ends every mailbox.
#[inline]
pub(super) fn check_no_loss(protocol: &Protocol, earlier_losses: usize) -> Result<(), Error> {
    protocol.losses().after(earlier_losses).map_or(Ok(()), |lost| Err(protocol.loss_of(lost)))
}

/// A mailbox's place at its port.
pub(super) struct Tenancy {
    claim: Claim,
    slot: usize,
    /// The ranks that were lost before it was opened.
    losses: usize,
    /// The stages that have quiesced, in the `quiesce` that is under way.
    pub(super) quiet_stages: usize,
}

impl Tenancy {
    /// Takes a slot, and returns an outbox for each stage.
    pub(super) fn open<const STAGES: usize>(
        port: &mut Port,
        item_type: ItemType,
    ) -> Result<(Self, [Batches; STAGES]), Error> {
        let mut engine = port.engine();
        engine.take_drops()?;
        let Core { protocol, services } = engine.core()?;
        let id = services.matcher.types.id_of(item_type);
        let slot = services.mailboxes.open(protocol, &[id; STAGES])?;
        let batches = std::array::from_fn(|stage| {
            Batches::new(&services.mailboxes, protocol, 2 * slot + stage)
        });
        let losses = protocol.losses().ranks().len();
        let claim = Claim::new(&services.home, Claimed::Mailbox { slot, losses });
        Ok((Self { claim, slot, losses, quiet_stages: 0 }, batches))
    }

    fn wait<'a>(&self, site: &'a Site<'a>, timeout: Option<Duration>) -> Wait<'a> {
        let mut wait = Wait::new(site, timeout);
        wait.attends = 1 << self.slot;
        wait
    }

    /// Hands a stage's full batches to the port, and returns the next that has arrived for it, with its sender.
    pub(super) fn exchange(
        &mut self,
        port: &mut Port,
        batches: &mut Batches,
    ) -> Result<Option<(u32, Payload)>, Error> {
        batches.hand_over(port)?;
        let next = port.engine().call(|Core { protocol, services }| {
            services.mailboxes.depot(batches.channel).next(protocol, &services.matcher)
        })?;
        match next {
            Next::Batch(from, items) => return Ok(Some((from, items))),
            Next::Foreign { from, own_type, their_type } => {
                return Err(self.mismatch(port, from, [own_type, their_type]));
            }
            Next::Quiet => self.quiet_stages += 1,
            Next::Nothing => {}
        }
        Ok(None)
    }

    #[cold]
    fn mismatch(&self, port: &mut Port, from: Address, [own_type, their_type]: [u32; 2]) -> Error {
        let me = port.info.address;
        let mut engine = port.polling_engine();
        let site = Site::served("a mailbox");
        _ = engine.wait_until(&mut self.wait(&site, Some(AWAITING_A_NAME)), &mut |core| {
            core.services.matcher.types.find(their_type).is_some()
        });
        let types = &engine.core_anyway().services.matcher.types;
        let difference = if own_type == their_type {
            String::new()
        } else {
            format!(
                ", with items of {} and of {}",
                types.describe(own_type),
                types.describe(their_type)
            )
        };
        engine.fail(Error::Aborted(format!(
            "the mailboxes of {me} and {from} differ{difference}: every member makes and drops the same ones, in the same order"
        )))
    }
}

/// How far a call has come.
pub(super) enum Progress {
    Done,
    /// Its relay holds items, and more may come.
    Lingering,
    Blocked,
}

pub(super) trait Pump {
    const STAGES: usize;

    fn tenancy(&self) -> &Tenancy;
    fn tenancy_mut(&mut self) -> &mut Tenancy;
    fn batches(&mut self, stage: usize) -> &mut Batches;
    /// Handles some items, if any can be. Returns whether it has.
    fn step(&mut self, port: &mut Port) -> Result<bool, Error>;
    /// Whether a step may now do something.
    fn has_work(&self, core: &mut Core<'_>) -> bool;
    /// Whether it has stopped in the middle of a batch.
    fn is_paused(&self) -> bool {
        false
    }

    /// Does all that can be done without waiting.
    fn work(&mut self, port: &mut Port, site: &Site<'_>) -> Result<(), Error> {
        port.check_home(&self.tenancy().claim.home, "a mailbox")?;
        loop {
            check_no_loss(port.engine().core()?.protocol, self.tenancy().losses)?;
            while self.step(port)? {}
            let mut wait = self.tenancy().wait(site, Some(Duration::ZERO));
            if !port
                .polling_engine()
                .wait_until(&mut wait, &mut |mut core| self.has_work(&mut core))?
            {
                return Ok(());
            }
        }
    }

    /// Sends every item that waits here for its batch to fill. Returns whether there were any.
    fn flush(&mut self, port: &mut Port) -> Result<bool, Error> {
        let mut had_items = false;
        for stage in 0..Self::STAGES {
            let batches = self.batches(stage);
            had_items |= batches.close_all();
            batches.hand_over(port)?;
            had_items |= port.engine().call(|Core { protocol, services }| {
                let depot = services.mailboxes.depot(batches.channel);
                let was_relaying = depot.relays().is_some();
                depot.flush_relay(protocol, &services.matcher)?;
                Ok(was_relaying)
            })?;
        }
        Ok(had_items)
    }

    fn poll(&mut self, port: &mut Port, site: &Site<'_>) -> Result<(), Error> {
        port.check_home(&self.tenancy().claim.home, "a mailbox")?;
        self.flush(port)?;
        self.work(port, site)
    }

    /// Whether the aim is reached, or a step may bring it nearer.
    fn can_advance(&self, aim: Aim, core: &mut Core<'_>) -> bool {
        let has_room = core.services.mailboxes.depot(2 * self.tenancy().slot).backlog_bytes() == 0;
        let has_failed = core.protocol.losses().after(self.tenancy().losses).is_some();
        (aim == Aim::Room && has_room) || has_failed || self.has_work(core)
    }

    fn advance(
        &mut self,
        port: &mut Port,
        aim: Aim,
        may_linger: bool,
        site: &Site<'_>,
    ) -> Result<Progress, Error> {
        loop {
            self.work(port, site)?;
            if aim == Aim::Room {
                let channel = self.batches(0).channel;
                let has_room =
                    port.engine().core()?.services.mailboxes.depot(channel).backlog_bytes() == 0;
                return Ok(if has_room { Progress::Done } else { Progress::Blocked });
            }
            let stage = self.tenancy().quiet_stages;
            if stage == Self::STAGES {
                self.tenancy_mut().quiet_stages = 0;
                return Ok(Progress::Done);
            }
            let channel = self.batches(stage).channel;
            let is_relaying_much = port.engine().call(|Core { protocol, services }| {
                let depot = services.mailboxes.depot(channel);
                depot.quiesce(protocol)?;
                Ok(depot.relays() == Some(true))
            })?;
            if is_relaying_much && may_linger {
                return Ok(Progress::Lingering);
            }
            if !self.flush(port)? {
                port.engine().core()?.services.mailboxes.depot(channel).is_idle = !self.is_paused();
                return Ok(Progress::Blocked);
            }
        }
    }

    /// Advances, and waits in place, until the aim is reached.
    fn reach<P: Transport>(
        &mut self,
        port: &mut P,
        aim: Aim,
        site: &Site<'_>,
        mut meanwhile: Meanwhile<'_, P>,
    ) -> Result<(), Error> {
        let mut endless = self.tenancy().wait(site, None);
        let mut nap = SHORTEST_NAP;
        let mut may_linger = true;
        loop {
            let mut brief;
            let wait = match self.advance(port.as_port_mut(), aim, may_linger, site)? {
                Progress::Done => return Ok(()),
                Progress::Blocked if meanwhile.is_none() => &mut endless,
                progress => {
                    let timeout =
                        if matches!(progress, Progress::Lingering) { LINGER } else { nap };
                    brief = self.tenancy().wait(site, Some(timeout));
                    &mut brief
                }
            };
            let has_come = port
                .as_port_mut()
                .polling_engine()
                .wait_until(wait, &mut |mut core| self.can_advance(aim, &mut core))?;
            may_linger = has_come;
            nap = if has_come { SHORTEST_NAP } else { LONGEST_NAP.min(2 * nap) };
            if let Some(meanwhile) = meanwhile.as_mut().filter(|_| !has_come) {
                let was_in_wait =
                    std::mem::replace(&mut port.as_port_mut().is_in_mailbox_wait, true);
                let outcome = meanwhile(port);
                port.as_port_mut().is_in_mailbox_wait = was_in_wait;
                outcome?;
            }
        }
    }

    /// Advances. Unless that reaches the aim, returns what a task awaits before it advances again.
    fn approach(&mut self, port: &mut Port, aim: Aim) -> Result<Option<Pending<()>>, Error> {
        if let Progress::Done = self.advance(port, aim, false, &Site::served("a mailbox"))? {
            return Ok(None);
        }
        let mut engine = port.engine();
        let mut core = engine.core()?;
        let watcher = (!self.can_advance(aim, &mut core))
            .then(|| core.services.operations.start(Goal::Mailbox));
        if let Some(earlier) = core.services.mailboxes.watch(self.tenancy().slot, watcher) {
            core.services.operations.end(earlier, Outcome::Nothing);
        }
        drop(engine);
        Ok(Some(Pending::of_ending(port, watcher)))
    }

    /// Tells the port what a send has done. Returns whether that has filled a batch.
    fn needs_room(&mut self, port: &mut Port) -> Result<bool, Error> {
        let is_full = self.batches(0).has_full();
        if self.batches(0).has_news() {
            port.check_home(&self.tenancy().claim.home, "a mailbox")?;
            self.batches(0).hand_over(port)?;
        }
        Ok(is_full)
    }
}

/// A [`Mailbox`](crate::Mailbox) or a [`Lookup`](crate::Lookup), as a task drives it. No call here waits.
#[doc(hidden)]
pub trait Batching {
    /// What is sent to a member.
    type Item;

    /// Adds an item to its open batch. Gives it back if that needs the port.
    fn try_append(&mut self, to: usize, item: Self::Item) -> Option<Self::Item>;
    /// Adds an item. Returns whether the sender must now wait for room.
    fn push(&mut self, port: &mut Port, to: usize, item: Self::Item) -> Result<bool, Error>;
    /// Works until there is room. If there is none yet, returns what to await before the next call.
    fn approach_room(&mut self, port: &mut Port) -> Result<Option<Pending<()>>, Error>;
    /// The same until no item is left anywhere.
    fn approach_quiet(&mut self, port: &mut Port) -> Result<Option<Pending<()>>, Error>;
}
