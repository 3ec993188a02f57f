//! Memory that every member can write and read.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use bytemuck::Pod;

use super::{reach, reach_home};
use crate::engine::operations::{Home, Outcome};
use crate::engine::remote::{Atomic, Memory, RemoteAddress};
use crate::link::AreaId;
use crate::message::check_member;
use crate::patterns::FailOnPanic;
use crate::patterns::collectives::{agree_serving, run};
use crate::schedule::{Intent, Kind};
use crate::{
    Blocking, Buffer, Collectives, Delivery, Error, Event, Parts, Pending, Shared, Transport,
};
use fabric_contract::{Access, Operands};

/// Gives the fabric back all buffers for packets. It may wait for every member to open or close a window, and a member may
/// first wait for a packet to be received here.
fn free_inbox(port: &mut impl Transport) -> Result<(), Error> {
    port.as_port_mut().engine().absorb()
}

fn call_on_window<T>(kind: Kind, id: u32) -> Intent {
    Intent::of::<T>(kind).with_len(id as usize)
}

/// Waits until every member has made the same call on the window `id`, and has completed its accesses.
#[track_caller]
fn agree_on_window<T>(port: &mut impl Transport, kind: Kind, id: u32) -> Result<(), Error> {
    run(port, call_on_window::<T>(kind, id), async |team| team.agree().await)
}

/// What an atomic access has found.
fn word_of(outcome: Outcome) -> u64 {
    let Outcome::Word(word) = outcome else { unreachable!("an atomic access ends with a word") };
    word
}

/// One member's part.
struct Part {
    len: usize,
    area: AreaId,
}

/// An array of plain data with a part at each member, which any member can write and read.
///
/// The target's program has no part in an access. Whether its port must poll depends on the fabric, and
/// [`Info::remote_memory`](crate::Info::remote_memory) says. A port serves accesses in every call that polls or waits.
///
/// A call that waits returns once the access has taken effect. A call that starts one may wait for room, since a port
/// has 64 under way at most. Neither needs a handler: the program's events wait for it. Accesses that are under way
/// together take effect in any order. If they overlap, and one is a put, each byte has the value of one of them.
///
/// A window that is dropped keeps its memory until the port closes. [`free`](Self::free) gives it back sooner.
///
/// ```
/// use fabric_transport::{Error, Transport, Window};
///
/// /// Deals out tasks from a counter at member 0, and returns those that this member has got.
/// fn deal(port: &mut impl Transport, tasks: u64) -> Result<Vec<u64>, Error> {
///     let counter = Window::<u64>::new(port, 1)?;
///     let mut own = Vec::new();
///     loop {
///         match counter.fetch_add(port, 0, 0, 1)? {
///             task if task < tasks => own.push(task),
///             _ => return counter.free(port).map(|()| own),
///         }
///     }
/// }
/// ```
pub struct Window<T> {
    id: u32,
    home: Arc<Home>,
    parts: Vec<Part>,
    items: PhantomData<T>,
}

impl<T: Pod> Window<T> {
    /// Makes a window with `len` zeroed items at this member. All members call this together, each with its own `len`.
    #[track_caller]
    pub fn new(port: &mut impl Transport, len: usize) -> Result<Self, Error> {
        let id = reach(port, |reach| Ok(reach.next_window()))?;
        agree_on_window::<T>(port, Kind::NewWindow, id)?;
        Self::open(port, id, len)
    }

    /// As [`new`](Self::new), and gives the handler the events that come until every member has called.
    #[track_caller]
    pub fn new_with<P: Transport, E: From<Error>>(
        port: &mut P,
        len: usize,
        handle: impl FnMut(&mut P, Event) -> Result<(), E>,
    ) -> Result<Self, E> {
        let id = reach(port, |reach| Ok(reach.next_window()))?;
        agree_serving(port, call_on_window::<T>(Kind::NewWindow, id), handle)?;
        Ok(Self::open(port, id, len)?)
    }

    /// All members have agreed to make the window `id`.
    #[track_caller]
    fn open(port: &mut impl Transport, id: u32, len: usize) -> Result<Self, Error> {
        const { assert!(align_of::<T>() <= 8, "windows are aligned to 8 bytes") };
        let home = port.as_port().home.clone();
        Self::map(port, id, len)?;

        free_inbox(port)?;
        let key = reach(port, |reach| reach.expose_window(id))?;
        let mut terms = Parts::default();
        port.all_gather_into(
            &[&((len * size_of::<T>()) as u64).to_le_bytes()[..], &key].concat(),
            &mut terms,
        )?;
        let terms: Vec<_> = terms.by_member().filter_map(<[u8]>::split_first_chunk).collect();
        // An adapter's atomic accesses are not atomic with emulated ones.
        let is_native = terms.iter().all(|(_, key)| !key.is_empty());
        let parts = reach(port, |reach| {
            // Each part's bounds are in its owner's bytes, so no disagreement on a type can lead outside it.
            let part = |(member, &(&bytes, key)): (u32, &(&[u8; 8], &[u8]))| {
                let bytes = u64::from_le_bytes(bytes) as usize;
                let area = reach.add_area(member, bytes, if is_native { key } else { &[] });
                Part { len: bytes / size_of::<T>(), area }
            };
            Ok((0..).zip(&terms).map(part).collect())
        })?;
        Ok(Self { id, home, parts, items: PhantomData })
    }

    /// Reserves this member's memory. If any member has none, all fail alike and no port is harmed.
    #[track_caller]
    fn map(port: &mut impl Transport, id: u32, len: usize) -> Result<(), Error> {
        let mapped = reach(port, |reach| Ok(reach.map_window(len.saturating_mul(size_of::<T>()))))?;
        let me = port.info().address;
        let complaint = mapped.as_ref().map_or_else(
            |cause| {
                format!("{me} cannot make a window of {len} × {} bytes: {cause}", size_of::<T>())
            },
            |()| String::new(),
        );
        let mut complaints = Parts::default();
        port.all_gather_into(complaint.as_bytes(), &mut complaints)?;
        let Some(first) = complaints.by_member().find(|its| !its.is_empty()) else { return Ok(()) };
        if mapped.is_ok() {
            Self::close(port, id)?;
        }
        Err(Error::Usage(String::from_utf8_lossy(first).into()))
    }

    /// The number of items in each member's part.
    pub fn lens(&self) -> impl ExactSizeIterator<Item = usize> {
        self.parts.iter().map(|part| part.len)
    }

    /// Where an access of `bytes` starts, if it may be made.
    #[inline(always)]
    fn place(&self, member: usize, offset: usize, bytes: usize) -> Result<RemoteAddress, Error> {
        match self.parts.get(member) {
            Some(part)
                if bytes.is_multiple_of(size_of::<T>())
                    && offset <= part.len
                    && bytes / size_of::<T>() <= part.len - offset =>
            {
                let memory = Memory::Window(self.id);
                Ok(RemoteAddress {
                    memory,
                    peer: member as u32,
                    area: part.area,
                    offset: offset * size_of::<T>(),
                })
            }
            _ => Err(self.refusal(member, offset, bytes)),
        }
    }

    #[cold]
    fn refusal(&self, member: usize, offset: usize, bytes: usize) -> Error {
        let size = size_of::<T>();
        if let Err(error) = check_member(member, self.parts.len()) {
            error
        } else if bytes.is_multiple_of(size) {
            let len = self.parts[member].len;
            Error::Usage(format!(
                "{} items at {offset} lie outside the {len} that member {member} has of the window",
                bytes / size
            ))
        } else {
            Error::Usage(format!(
                "{bytes} bytes are no whole number of a window's items, which have {size}"
            ))
        }
    }

    /// Writes `items` into a member's part, from the item `offset` on. It also waits for all accesses started before.
    #[inline]
    pub fn put(
        &self,
        port: &mut impl Transport,
        member: usize,
        offset: usize,
        items: &[T],
    ) -> Result<(), Error> {
        self.start_put(port, member, offset, items)?;
        self.flush(port)
    }

    /// Starts a put of a copy of `items`. It has taken effect by the end of the next [`flush`](Self::flush), collective or
    /// phase.
    #[inline]
    pub fn start_put(
        &self,
        port: &mut impl Transport,
        member: usize,
        offset: usize,
        items: &[T],
    ) -> Result<(), Error> {
        let place = self.place(member, offset, size_of_val(items))?;
        reach_home(port, &self.home, |reach| {
            reach.start_put(place, bytemuck::cast_slice(items), None)
        })
    }

    /// As [`start_put`](Self::start_put), with no copy.
    #[inline]
    pub fn start_put_shared(
        &self,
        port: &mut impl Transport,
        member: usize,
        offset: usize,
        bytes: &Shared,
    ) -> Result<(), Error> {
        let place = self.place(member, offset, bytes.len())?;
        reach_home(port, &self.home, |reach| reach.start_put(place, bytes, Some(bytes)))
    }

    /// Waits until every access that this port has started, to any memory, has taken effect.
    #[inline]
    pub fn flush(&self, port: &mut impl Transport) -> Result<(), Error> {
        reach_home(port, &self.home, |reach| reach.flush().and_then(|()| reach.check_windows()))
    }

    /// Starts a [`flush`](Self::flush).
    pub fn start_flush(&self, port: &mut impl Transport) -> Result<Pending<()>, Error> {
        let operation = reach_home(port, &self.home, |reach| {
            reach.check_windows().map(|()| reach.start_flush())
        })?;
        Ok(Pending::of_ending(port.as_port(), operation))
    }

    /// Notifies a member of the puts that this port has started. It gets `notice` as an [`Event::Delivery`], and by
    /// then their data is there. The notice counts in the phase, and waits for room, as any delivery does.
    #[track_caller]
    pub fn notify<P: Transport, E: From<Error>>(
        &self,
        port: &mut P,
        member: usize,
        notice: Delivery,
        handle: impl FnMut(&mut P, Event) -> Result<(), E>,
    ) -> Result<(), E> {
        check_member(member, self.parts.len())?;
        self.flush(port)?;
        port.deliver_with(port.info().address_of(member), notice, handle)
    }

    /// Fills `items` from a member's part, from the item `offset` on.
    #[inline]
    pub fn get(
        &self,
        port: &mut impl Transport,
        member: usize,
        offset: usize,
        items: &mut [T],
    ) -> Result<(), Error> {
        let place = self.place(member, offset, size_of_val(items))?;
        reach_home(port, &self.home, |reach| reach.get(place, bytemuck::cast_slice_mut(items)))
    }

    /// Starts to fill `buffer`, as long as it is, with no further copy.
    #[inline]
    pub fn start_get(
        &self,
        port: &mut impl Transport,
        member: usize,
        offset: usize,
        buffer: Buffer,
    ) -> Result<Pending<Buffer>, Error> {
        super::start_get(port, &self.home, self.place(member, offset, buffer.len())?, buffer)
    }

    /// Closes the window to accesses, and lends this member its part. All members call this together, and it opens again
    /// when all have returned. Accesses that were started before have taken effect.
    #[track_caller]
    pub fn with_own_part<R>(
        &mut self,
        port: &mut impl Transport,
        work: impl FnOnce(&mut [T]) -> R,
    ) -> Result<R, Error> {
        self.flush(port)?;

        agree_on_window::<T>(port, Kind::LendWindow, self.id)?;
        self.lend(port, work)
    }

    /// As [`with_own_part`](Self::with_own_part), and gives the handler the events that come until every member has called.
    #[track_caller]
    pub fn with_own_part_with<P: Transport, R, E: From<Error>>(
        &mut self,
        port: &mut P,
        work: impl FnOnce(&mut [T]) -> R,
        handle: impl FnMut(&mut P, Event) -> Result<(), E>,
    ) -> Result<R, E> {
        self.flush(port)?;
        agree_serving(port, call_on_window::<T>(Kind::LendWindow, self.id), handle)?;
        Ok(self.lend(port, work)?)
    }

    /// All members have ended their accesses, and agreed to lend their parts.
    #[track_caller]
    fn lend<R>(
        &mut self,
        port: &mut impl Transport,
        work: impl FnOnce(&mut [T]) -> R,
    ) -> Result<R, Error> {
        let mut loan =
            reach(port, |reach| reach.sync_window(self.id).map(|()| reach.lend_window(self.id)))?;
        // Other members may hold references to their parts, so after a panic this port must make no further access.
        let guard = FailOnPanic::new(port.as_port_mut(), "`with_own_part`");
        let result = work(bytemuck::cast_slice_mut(loan.bytes()));
        guard.disarm();
        reach(port, |reach| reach.sync_window(self.id))?;
        agree_on_window::<T>(port, Kind::ReopenWindow, self.id)?;

        Ok(result)
    }

    /// Gives the memory back. All members call this together.
    #[track_caller]
    pub fn free(self, port: &mut impl Transport) -> Result<(), Error> {
        self.detach(port)?;
        agree_on_window::<T>(port, Kind::FreeWindow, self.id)?;
        Self::close(port, self.id)
    }

    /// As [`free`](Self::free), and gives the handler the events that come until every member has called.
    #[track_caller]
    pub fn free_with<P: Transport, E: From<Error>>(
        self,
        port: &mut P,
        handle: impl FnMut(&mut P, Event) -> Result<(), E>,
    ) -> Result<(), E> {
        self.detach(port)?;
        agree_serving(port, call_on_window::<T>(Kind::FreeWindow, self.id), handle)?;
        Ok(Self::close(port, self.id)?)
    }

    fn detach(&self, port: &mut impl Transport) -> Result<(), Error> {
        self.flush(port)?;
        reach(port, |reach| {
            self.parts.iter().for_each(|part| reach.remove_area(part.area));
            Ok(())
        })
    }

    fn close(port: &mut impl Transport, id: u32) -> Result<(), Error> {
        free_inbox(port)?;
        reach(port, |reach| {
            reach.close_window(id);
            Ok(())
        })
    }
}

/// These are atomic with each other, from whichever member. They need not be with a put or a get of the same item.
impl Window<u64> {
    /// Adds to an item, with wrapping, and returns it as it was. Adding 0 reads it.
    pub fn fetch_add(
        &self,
        port: &mut impl Transport,
        member: usize,
        offset: usize,
        amount: u64,
    ) -> Result<u64, Error> {
        let operands = Operands { operand: amount, ..Operands::default() };
        self.atomic(port, Access::FetchAdd, self.place(member, offset, 8)?, operands)
    }

    /// Stores `new` in an item if that is `expected`. Returns the item as it was.
    pub fn compare_swap(
        &self,
        port: &mut impl Transport,
        member: usize,
        offset: usize,
        expected: u64,
        new: u64,
    ) -> Result<u64, Error> {
        let operands = Operands { operand: new, expected, found: 0 };
        self.atomic(port, Access::CompareSwap, self.place(member, offset, 8)?, operands)
    }

    /// Starts a [`fetch_add`](Self::fetch_add).
    pub fn start_fetch_add(
        &self,
        port: &mut impl Transport,
        member: usize,
        offset: usize,
        amount: u64,
    ) -> Result<Pending<u64>, Error> {
        let operands = Operands { operand: amount, ..Operands::default() };
        self.start_atomic(port, Access::FetchAdd, self.place(member, offset, 8)?, operands)
    }

    /// Starts a [`compare_swap`](Self::compare_swap).
    pub fn start_compare_swap(
        &self,
        port: &mut impl Transport,
        member: usize,
        offset: usize,
        expected: u64,
        new: u64,
    ) -> Result<Pending<u64>, Error> {
        let operands = Operands { operand: new, expected, found: 0 };
        self.start_atomic(port, Access::CompareSwap, self.place(member, offset, 8)?, operands)
    }

    fn atomic(
        &self,
        port: &mut impl Transport,
        access: Access,
        place: RemoteAddress,
        operands: Operands,
    ) -> Result<u64, Error> {
        reach_home(port, &self.home, |reach| match reach.start_atomic(access, place, operands)? {
            Atomic::Found(word) => Ok(word),
            Atomic::UnderWay(operation) => reach.await_outcome(operation).map(word_of),
        })
    }

    fn start_atomic(
        &self,
        port: &mut impl Transport,
        access: Access,
        place: RemoteAddress,
        operands: Operands,
    ) -> Result<Pending<u64>, Error> {
        Ok(
            match reach_home(port, &self.home, |reach| reach.start_atomic(access, place, operands))?
            {
                Atomic::Found(word) => Pending::ready(Ok(word)),
                Atomic::UnderWay(operation) => {
                    Pending::new(port.as_port(), operation, None, |outcome, _| Ok(word_of(outcome)))
                }
            },
        )
    }
}

impl<T> fmt::Debug for Window<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Window({} of `{}`)", self.id, std::any::type_name::<T>())
    }
}
