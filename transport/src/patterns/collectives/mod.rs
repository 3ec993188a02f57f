//! Calls that all members of a group make together.
//!
//! Every one starts with the same exchange, by recursive doubling, in which the members compare their [`Call`]s. So a
//! mismatch is always found, and no member gets more than one call ahead. A short reduction travels in that exchange
//! and needs nothing more. Longer data follows it in chunks, which are copied through the port's buffers.

mod call;
mod group;
mod movement;
mod reducing;
mod reduction;
mod team;

use std::ops::Deref;

use bytemuck::Pod;

use call::Call;
pub(super) use call::Kind;
pub use group::{Among, Group};
pub use reduction::{Max, Min, Reduction, Sum};
use team::Team;

use crate::{Error, Transport};

/// Collectives over all ports of the job, or over a [`Group`] of them.
///
/// A member's number is its [`Info::index`](crate::Info::index), or its position in the group. All members make the
/// same calls in the same order, and none returns before all have called. Calls that differ, in kind, type, root or a
/// length that must agree, fail the job with an error that names both.
///
/// These calls need no handler: the program's other events wait for it. A reduction combines the members' values in
/// their order, and in a way that depends only on their number. So its operation need not commute, and a floating-point
/// result is the same on every member, run and back end.
///
/// ```
/// use fabric_transport::{Collectives, Error, Sum, Transport};
///
/// fn norm(port: &mut impl Transport, own: &[f64]) -> Result<f64, Error> {
///     let squares: f64 = own.iter().map(|x| x * x).sum();
///     Ok(port.all_reduce(squares, Sum)?.sqrt())
/// }
/// ```
pub trait Collectives: Members {
    /// Waits until every member has called.
    fn barrier(&mut self) -> Result<(), Error> {
        Team::run(self, |team| team.agree(Call::of::<u8>(Kind::Barrier)))
    }

    /// Copies the root's `items` over every other member's, which have the same length.
    fn broadcast<T: Pod>(&mut self, root: usize, items: &mut [T]) -> Result<(), Error> {
        Team::run(self, |team| {
            team.agree(Call::of::<T>(Kind::Broadcast).with_root(root).with_len(items.len()))?;
            team.broadcast(root, bytemuck::cast_slice_mut(items))
        })
    }

    /// Combines every member's value.
    #[inline]
    fn all_reduce<T: Pod>(&mut self, value: T, reduction: impl Reduction<T>) -> Result<T, Error> {
        let mut items = [value];
        self.all_reduce_each(&mut items, reduction).map(|()| items[0])
    }

    /// Combines the members' `items` position by position, in place.
    #[inline]
    fn all_reduce_each<T: Pod>(
        &mut self,
        items: &mut [T],
        reduction: impl Reduction<T>,
    ) -> Result<(), Error> {
        Team::run(self, |team| team.all_reduce(items, &reduction))
    }

    /// As [`all_reduce`](Self::all_reduce), but only the root gets the result.
    fn reduce<T: Pod>(
        &mut self,
        root: usize,
        value: T,
        reduction: impl Reduction<T>,
    ) -> Result<Option<T>, Error> {
        let mut items = [value];
        let is_root = Team::run(self, |team| {
            team.reduce(root, &mut items, &reduction).map(|()| team.me == root)
        })?;
        Ok(is_root.then_some(items[0]))
    }

    /// As [`all_reduce_each`](Self::all_reduce_each), but only the root's `items` change.
    fn reduce_each<T: Pod>(
        &mut self,
        root: usize,
        items: &mut [T],
        reduction: impl Reduction<T>,
    ) -> Result<(), Error> {
        Team::run(self, |team| team.reduce(root, items, &reduction))
    }

    /// Combines the values of the members up to this one, which is included.
    fn scan<T: Pod>(&mut self, value: T, reduction: impl Reduction<T>) -> Result<T, Error> {
        let mut items = [value];
        self.scan_each(&mut items, reduction).map(|()| items[0])
    }

    /// As [`scan`](Self::scan), position by position and in place.
    fn scan_each<T: Pod>(
        &mut self,
        items: &mut [T],
        reduction: impl Reduction<T>,
    ) -> Result<(), Error> {
        Team::run(self, |team| team.scan(items, &reduction))
    }

    /// Every member's `items`, of any lengths, in order. All but the root get none.
    fn gather<T: Pod>(&mut self, root: usize, items: &[T]) -> Result<Vec<T>, Error> {
        let mut parts = Parts::default();
        self.gather_into(root, items, &mut parts).map(|()| parts.items)
    }

    /// As [`gather`](Self::gather), into memory that is reused and tells whose each item is.
    fn gather_into<T: Pod>(
        &mut self,
        root: usize,
        items: &[T],
        gathered: &mut Parts<T>,
    ) -> Result<(), Error> {
        Team::run(self, |team| team.gather(root, items, gathered))
    }

    /// Every member's `items`, of any lengths, in order.
    fn all_gather<T: Pod>(&mut self, items: &[T]) -> Result<Vec<T>, Error> {
        let mut parts = Parts::default();
        self.all_gather_into(items, &mut parts).map(|()| parts.items)
    }

    /// As [`all_gather`](Self::all_gather), into memory that is reused and tells whose each item is.
    fn all_gather_into<T: Pod>(
        &mut self,
        items: &[T],
        gathered: &mut Parts<T>,
    ) -> Result<(), Error> {
        Team::run(self, |team| team.all_gather(items, gathered))
    }

    /// This member's part of the root's `parts`, which has one of any length for each. The others' are not read.
    fn scatter<T: Pod>(&mut self, root: usize, parts: &[impl AsRef<[T]>]) -> Result<Vec<T>, Error> {
        Team::run(self, |team| team.scatter(root, parts))
    }

    /// Sends each member its part, of any length. Returns what the members have sent here, in their order.
    fn all_to_all<T: Pod>(&mut self, parts: &[impl AsRef<[T]>]) -> Result<Vec<T>, Error> {
        let mut received = Parts::default();
        self.all_to_all_into(parts, &mut received).map(|()| received.items)
    }

    /// As [`all_to_all`](Self::all_to_all), into memory that is reused and tells whose each item is.
    fn all_to_all_into<T: Pod>(
        &mut self,
        parts: &[impl AsRef<[T]>],
        received: &mut Parts<T>,
    ) -> Result<(), Error> {
        Team::run(self, |team| team.all_to_all(parts, received))
    }
}

impl<T: Members> Collectives for T {}

/// Waits until every member has made the same call on the window `id`.
pub(super) fn agree_on_window<T>(
    port: &mut impl Transport,
    kind: Kind,
    id: u32,
) -> Result<(), Error> {
    Team::run(port, |team| team.agree(Call::of::<T>(kind).on_window(id)))
}

/// A port, and the group that its collectives are over, unless that is the whole job.
pub trait Members: Sized {
    /// The port's type.
    type Port: Transport;

    #[doc(hidden)]
    fn port_and_group(&mut self) -> (&mut Self::Port, Option<&Group>);
}

impl<T: Transport> Members for T {
    type Port = T;

    #[inline(always)]
    fn port_and_group(&mut self) -> (&mut T, Option<&Group>) {
        (self, None)
    }
}

/// Items from several members, in their order. It dereferences to all of them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Parts<T> {
    items: Vec<T>,
    /// Where each member's items start, and then where the last one's end.
    bounds: Vec<usize>,
}

impl<T> Default for Parts<T> {
    fn default() -> Self {
        Self { items: Vec::new(), bounds: Vec::new() }
    }
}

impl<T: Pod> Parts<T> {
    /// The items of each member, in order.
    pub fn by_member(&self) -> impl ExactSizeIterator<Item = &[T]> {
        self.bounds.windows(2).map(|bounds| &self.items[bounds[0]..bounds[1]])
    }

    /// Makes room for so many items of each member.
    fn lay_out(&mut self, counts: &[u64]) -> Result<(), Error> {
        self.bounds = movement::bounds(counts, 1);
        let total = self.bounds[counts.len()];
        if total > self.items.capacity() {
            self.items = zeroed(total)?;
        }
        self.items.resize(total, T::zeroed());
        Ok(())
    }
}

impl<T> Deref for Parts<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.items
    }
}

/// Fresh pages are zero already, so this touches none.
fn zeroed<T: Pod>(len: usize) -> Result<Vec<T>, Error> {
    bytemuck::try_zeroed_vec(len).map_err(|()| {
        Error::Fabric(format!("there is no memory for the {len} items of a collective"))
    })
}
