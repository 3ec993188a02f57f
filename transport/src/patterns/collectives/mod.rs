//! Calls that all members of a group make together.
//!
//! Each call here only says what its members must agree on, and which [schedule](crate::schedule) it runs.

mod grid;
mod group;
mod running;
mod split;

use bytemuck::Pod;

pub use grid::{Grid, Periodic};
pub use group::{Among, Group};
use running::start;
pub(super) use running::{agree_serving, run};
use split::Split;

use crate::schedule::{Intent, Kind, Parts, Reduction};
use crate::{Error, Pending, Transport};

/// Collectives over all ports of the job, or over a [`Group`] of them.
///
/// A member's number is its [`Info::index`](crate::Info::index), or its position in the group. All members make the
/// same calls in the same order, and none returns before all have called. Calls that differ, in kind, type, root or a
/// length that must agree, fail the job with an error that names both. A collective first completes the port's puts.
///
/// Each has a `start_` form, which owns its data and returns a [`Pending`]. Any number of those can be under way, and they
/// advance during any other call. All members of a group start them in the same order.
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
    #[track_caller]
    fn barrier(&mut self) -> Result<(), Error> {
        run(self, Intent::of::<u8>(Kind::Barrier), async |team| team.agree().await)
    }

    /// Copies the root's `items` over every other member's, which have the same length.
    #[track_caller]
    fn broadcast<T: Pod>(&mut self, root: usize, items: &mut [T]) -> Result<(), Error> {
        run(
            self,
            Intent::of::<T>(Kind::Broadcast).with_root(root).with_len(items.len()),
            async |team| team.broadcast(root, bytemuck::cast_slice_mut(items)).await,
        )
    }

    /// Combines every member's value.
    #[track_caller]
    #[inline]
    fn all_reduce<T: Pod>(&mut self, value: T, reduction: impl Reduction<T>) -> Result<T, Error> {
        let mut items = [value];
        self.all_reduce_each(&mut items, reduction).map(|()| items[0])
    }

    /// Combines the members' `items` position by position, in place.
    #[inline]
    #[track_caller]
    fn all_reduce_each<T: Pod>(
        &mut self,
        items: &mut [T],
        reduction: impl Reduction<T>,
    ) -> Result<(), Error> {
        run(self, Intent::reducing(Kind::AllReduce, items.len(), &reduction), async |team| {
            team.all_reduce(items, &reduction).await
        })
    }

    /// As [`all_reduce`](Self::all_reduce), but only the root gets the result.
    #[track_caller]
    #[inline]
    fn reduce<T: Pod>(
        &mut self,
        root: usize,
        value: T,
        reduction: impl Reduction<T>,
    ) -> Result<Option<T>, Error> {
        let mut items = [value];
        let is_root = run(
            self,
            Intent::reducing(Kind::Reduce, 1, &reduction).with_root(root),
            async |team| team.reduce(root, &mut items, &reduction).await,
        )?;
        Ok(is_root.then_some(items[0]))
    }

    /// As [`all_reduce_each`](Self::all_reduce_each), but only the root's `items` change.
    #[track_caller]
    fn reduce_each<T: Pod>(
        &mut self,
        root: usize,
        items: &mut [T],
        reduction: impl Reduction<T>,
    ) -> Result<(), Error> {
        run(
            self,
            Intent::reducing(Kind::Reduce, items.len(), &reduction).with_root(root),
            async |team| team.reduce(root, items, &reduction).await,
        )
        .map(drop)
    }

    /// Combines the members' `parts` position by position, and returns the part for this member. There is one for each
    /// member, and the members agree on their lengths.
    #[track_caller]
    fn reduce_scatter<T: Pod>(
        &mut self,
        parts: &[impl AsRef<[T]>],
        reduction: impl Reduction<T>,
    ) -> Result<Vec<T>, Error> {
        let (items, lens) = end_to_end(parts);
        run(
            self,
            Intent::reducing(Kind::ReduceScatter, items.len(), &reduction).with_layout(&lens),
            async |team| team.reduce_scatter(items, &lens, &reduction).await,
        )
    }

    /// Combines the values of the members up to this one, which is included.
    #[track_caller]
    #[inline]
    fn scan<T: Pod>(&mut self, value: T, reduction: impl Reduction<T>) -> Result<T, Error> {
        let mut items = [value];
        self.scan_each(&mut items, reduction).map(|()| items[0])
    }

    /// As [`scan`](Self::scan), position by position and in place.
    #[track_caller]
    fn scan_each<T: Pod>(
        &mut self,
        items: &mut [T],
        reduction: impl Reduction<T>,
    ) -> Result<(), Error> {
        run(self, Intent::reducing(Kind::Scan, items.len(), &reduction), async |team| {
            team.scan(items, &reduction).await
        })
    }

    /// Combines the values of the members before this one. The first gets `None`.
    #[track_caller]
    #[inline]
    fn exclusive_scan<T: Pod>(
        &mut self,
        value: T,
        reduction: impl Reduction<T>,
    ) -> Result<Option<T>, Error> {
        let mut items = [value];
        let has_result = self.exclusive_scan_each(&mut items, reduction)?;
        Ok(has_result.then_some(items[0]))
    }

    /// As [`exclusive_scan`](Self::exclusive_scan), position by position and in place. The first member gets `false`, and
    /// its `items` do not change.
    #[track_caller]
    fn exclusive_scan_each<T: Pod>(
        &mut self,
        items: &mut [T],
        reduction: impl Reduction<T>,
    ) -> Result<bool, Error> {
        run(self, Intent::reducing(Kind::ExclusiveScan, items.len(), &reduction), async |team| {
            team.exclusive_scan(items, &reduction).await
        })
    }

    /// Every member's `items`, of any lengths, in order. All but the root get none.
    #[track_caller]
    fn gather<T: Pod>(&mut self, root: usize, items: &[T]) -> Result<Vec<T>, Error> {
        let mut received = Parts::default();
        self.gather_into(root, items, &mut received).map(|()| received.into_vec())
    }

    /// As [`gather`](Self::gather), into memory that is reused and tells whose each item is.
    #[track_caller]
    fn gather_into<T: Pod>(
        &mut self,
        root: usize,
        items: &[T],
        gathered: &mut Parts<T>,
    ) -> Result<(), Error> {
        run(self, Intent::of::<T>(Kind::Gather).with_root(root), async |team| {
            team.gather(root, items, gathered).await
        })
    }

    /// Every member's `items`, of any lengths, in order.
    #[track_caller]
    fn all_gather<T: Pod>(&mut self, items: &[T]) -> Result<Vec<T>, Error> {
        let mut received = Parts::default();
        self.all_gather_into(items, &mut received).map(|()| received.into_vec())
    }

    /// As [`all_gather`](Self::all_gather), into memory that is reused and tells whose each item is.
    #[track_caller]
    fn all_gather_into<T: Pod>(
        &mut self,
        items: &[T],
        gathered: &mut Parts<T>,
    ) -> Result<(), Error> {
        run(self, Intent::of::<T>(Kind::AllGather), async |team| {
            team.all_gather(items, gathered).await
        })
    }

    /// This member's part of the root's `parts`, which has one of any length for each. The others' are not read.
    #[track_caller]
    fn scatter<T: Pod>(&mut self, root: usize, parts: &[impl AsRef<[T]>]) -> Result<Vec<T>, Error> {
        run(self, Intent::of::<T>(Kind::Scatter).with_root(root), async |team| {
            team.scatter(root, parts).await
        })
    }

    /// Sends each member its part, of any length. Returns what the members have sent here, in their order.
    #[track_caller]
    fn all_to_all<T: Pod>(&mut self, parts: &[impl AsRef<[T]>]) -> Result<Vec<T>, Error> {
        let mut received = Parts::default();
        self.all_to_all_into(parts, &mut received).map(|()| received.into_vec())
    }

    /// As [`all_to_all`](Self::all_to_all), into memory that is reused and tells whose each item is.
    #[track_caller]
    fn all_to_all_into<T: Pod>(
        &mut self,
        parts: &[impl AsRef<[T]>],
        received: &mut Parts<T>,
    ) -> Result<(), Error> {
        run(self, Intent::of::<T>(Kind::AllToAll).with_len(parts.len()), async |team| {
            team.all_to_all(parts, received).await
        })
    }

    /// The group of the members that give the same `colour`. They are in the order of their `key`s, and then as they were.
    #[track_caller]
    fn split(&mut self, colour: usize, key: usize) -> Result<Group, Error> {
        let split = Split::new(self.port_and_group().0.as_port_mut(), Some(colour), key);
        run(self, Intent::of::<u8>(Kind::Split), async |team| split.run(team).await)
    }

    /// The group of the members that are on this one's node.
    #[track_caller]
    fn split_by_node(&mut self) -> Result<Group, Error> {
        let split = Split::new(self.port_and_group().0.as_port_mut(), None, 0);
        run(self, Intent::of::<u8>(Kind::SplitByNode), async |team| split.run(team).await)
    }

    /// Starts [`split`](Self::split).
    #[track_caller]
    fn start_split(&mut self, colour: usize, key: usize) -> Result<Pending<Group>, Error> {
        let split = Split::new(self.port_and_group().0.as_port_mut(), Some(colour), key);
        start(self, Intent::of::<u8>(Kind::Split), |team| split.run_to_end(team))
    }

    /// Starts [`split_by_node`](Self::split_by_node).
    #[track_caller]
    fn start_split_by_node(&mut self) -> Result<Pending<Group>, Error> {
        let split = Split::new(self.port_and_group().0.as_port_mut(), None, 0);
        start(self, Intent::of::<u8>(Kind::SplitByNode), |team| split.run_to_end(team))
    }

    /// Starts [`barrier`](Self::barrier).
    #[track_caller]
    fn start_barrier(&mut self) -> Result<Pending<()>, Error> {
        start(self, Intent::of::<u8>(Kind::Barrier), move |mut team| async move {
            let result = team.agree().await;
            team.end(result).await
        })
    }

    /// Starts [`broadcast`](Self::broadcast). It ends with `items`.
    #[track_caller]
    fn start_broadcast<T: Pod + Send + Sync>(
        &mut self,
        root: usize,
        mut items: Vec<T>,
    ) -> Result<Pending<Vec<T>>, Error> {
        start(
            self,
            Intent::of::<T>(Kind::Broadcast).with_root(root).with_len(items.len()),
            move |mut team| async move {
                let result = team.broadcast(root, bytemuck::cast_slice_mut(&mut items)).await;
                team.end(result).await.map(|()| items)
            },
        )
    }

    /// Starts [`all_reduce`](Self::all_reduce).
    #[track_caller]
    fn start_all_reduce<T: Pod + Send + Sync>(
        &mut self,
        value: T,
        reduction: impl Reduction<T> + Send + Sync + 'static,
    ) -> Result<Pending<T>, Error> {
        start(self, Intent::reducing(Kind::AllReduce, 1, &reduction), move |mut team| async move {
            let mut items = [value];
            let result = team.all_reduce(&mut items, &reduction).await;
            team.end(result).await.map(|()| items[0])
        })
    }

    /// Starts [`all_reduce_each`](Self::all_reduce_each). It ends with `items`.
    #[track_caller]
    fn start_all_reduce_each<T: Pod + Send + Sync>(
        &mut self,
        mut items: Vec<T>,
        reduction: impl Reduction<T> + Send + Sync + 'static,
    ) -> Result<Pending<Vec<T>>, Error> {
        start(
            self,
            Intent::reducing(Kind::AllReduce, items.len(), &reduction),
            move |mut team| async move {
                let result = team.all_reduce(&mut items, &reduction).await;
                team.end(result).await.map(|()| items)
            },
        )
    }

    /// Starts [`reduce`](Self::reduce).
    #[track_caller]
    fn start_reduce<T: Pod + Send + Sync>(
        &mut self,
        root: usize,
        value: T,
        reduction: impl Reduction<T> + Send + Sync + 'static,
    ) -> Result<Pending<Option<T>>, Error> {
        start(
            self,
            Intent::reducing(Kind::Reduce, 1, &reduction).with_root(root),
            move |mut team| async move {
                let mut items = [value];
                let result = team.reduce(root, &mut items, &reduction).await;
                team.end(result).await.map(|is_root| is_root.then_some(items[0]))
            },
        )
    }

    /// Starts [`reduce_each`](Self::reduce_each). It ends with `Some` at the root alone.
    #[track_caller]
    fn start_reduce_each<T: Pod + Send + Sync>(
        &mut self,
        root: usize,
        mut items: Vec<T>,
        reduction: impl Reduction<T> + Send + Sync + 'static,
    ) -> Result<Pending<Option<Vec<T>>>, Error> {
        start(
            self,
            Intent::reducing(Kind::Reduce, items.len(), &reduction).with_root(root),
            move |mut team| async move {
                let result = team.reduce(root, &mut items, &reduction).await;
                team.end(result).await.map(|is_root| is_root.then_some(items))
            },
        )
    }

    /// Starts [`reduce_scatter`](Self::reduce_scatter).
    #[track_caller]
    fn start_reduce_scatter<T: Pod + Send + Sync>(
        &mut self,
        parts: &[impl AsRef<[T]>],
        reduction: impl Reduction<T> + Send + Sync + 'static,
    ) -> Result<Pending<Vec<T>>, Error> {
        let (items, lens) = end_to_end(parts);
        start(
            self,
            Intent::reducing(Kind::ReduceScatter, items.len(), &reduction).with_layout(&lens),
            move |mut team| async move {
                let result = team.reduce_scatter(items, &lens, &reduction).await;
                team.end(result).await
            },
        )
    }

    /// Starts [`scan`](Self::scan).
    #[track_caller]
    fn start_scan<T: Pod + Send + Sync>(
        &mut self,
        value: T,
        reduction: impl Reduction<T> + Send + Sync + 'static,
    ) -> Result<Pending<T>, Error> {
        start(self, Intent::reducing(Kind::Scan, 1, &reduction), move |mut team| async move {
            let mut items = [value];
            let result = team.scan(&mut items, &reduction).await;
            team.end(result).await.map(|()| items[0])
        })
    }

    /// Starts [`scan_each`](Self::scan_each). It ends with `items`.
    #[track_caller]
    fn start_scan_each<T: Pod + Send + Sync>(
        &mut self,
        mut items: Vec<T>,
        reduction: impl Reduction<T> + Send + Sync + 'static,
    ) -> Result<Pending<Vec<T>>, Error> {
        start(
            self,
            Intent::reducing(Kind::Scan, items.len(), &reduction),
            move |mut team| async move {
                let result = team.scan(&mut items, &reduction).await;
                team.end(result).await.map(|()| items)
            },
        )
    }

    /// Starts [`exclusive_scan`](Self::exclusive_scan).
    #[track_caller]
    fn start_exclusive_scan<T: Pod + Send + Sync>(
        &mut self,
        value: T,
        reduction: impl Reduction<T> + Send + Sync + 'static,
    ) -> Result<Pending<Option<T>>, Error> {
        start(
            self,
            Intent::reducing(Kind::ExclusiveScan, 1, &reduction),
            move |mut team| async move {
                let mut items = [value];
                let result = team.exclusive_scan(&mut items, &reduction).await;
                team.end(result).await.map(|has_result| has_result.then_some(items[0]))
            },
        )
    }

    /// Starts [`exclusive_scan_each`](Self::exclusive_scan_each). It ends with `items`, or at the first member with `None`.
    #[track_caller]
    fn start_exclusive_scan_each<T: Pod + Send + Sync>(
        &mut self,
        mut items: Vec<T>,
        reduction: impl Reduction<T> + Send + Sync + 'static,
    ) -> Result<Pending<Option<Vec<T>>>, Error> {
        start(
            self,
            Intent::reducing(Kind::ExclusiveScan, items.len(), &reduction),
            move |mut team| async move {
                let result = team.exclusive_scan(&mut items, &reduction).await;
                team.end(result).await.map(|has_result| has_result.then_some(items))
            },
        )
    }

    /// Starts [`gather`](Self::gather).
    #[track_caller]
    fn start_gather<T: Pod + Send + Sync>(
        &mut self,
        root: usize,
        items: Vec<T>,
    ) -> Result<Pending<Parts<T>>, Error> {
        start(self, Intent::of::<T>(Kind::Gather).with_root(root), move |mut team| async move {
            let mut received = Parts::default();
            let result = team.gather(root, &items, &mut received).await;
            team.end(result).await.map(|()| received)
        })
    }

    /// Starts [`all_gather`](Self::all_gather).
    #[track_caller]
    fn start_all_gather<T: Pod + Send + Sync>(
        &mut self,
        items: Vec<T>,
    ) -> Result<Pending<Parts<T>>, Error> {
        start(self, Intent::of::<T>(Kind::AllGather), move |mut team| async move {
            let mut received = Parts::default();
            let result = team.all_gather(&items, &mut received).await;
            team.end(result).await.map(|()| received)
        })
    }

    /// Starts [`scatter`](Self::scatter).
    #[track_caller]
    fn start_scatter<T: Pod + Send + Sync>(
        &mut self,
        root: usize,
        parts: Vec<Vec<T>>,
    ) -> Result<Pending<Vec<T>>, Error> {
        start(self, Intent::of::<T>(Kind::Scatter).with_root(root), move |mut team| async move {
            let result = team.scatter(root, &parts).await;
            team.end(result).await
        })
    }

    /// Starts [`all_to_all`](Self::all_to_all).
    #[track_caller]
    fn start_all_to_all<T: Pod + Send + Sync>(
        &mut self,
        parts: Vec<Vec<T>>,
    ) -> Result<Pending<Parts<T>>, Error> {
        start(
            self,
            Intent::of::<T>(Kind::AllToAll).with_len(parts.len()),
            move |mut team| async move {
                let mut received = Parts::default();
                let result = team.all_to_all(&parts, &mut received).await;
                team.end(result).await.map(|()| received)
            },
        )
    }
}

impl<T: Members> Collectives for T {}

/// The items of all parts, and the length of each.
fn end_to_end<T: Pod>(parts: &[impl AsRef<[T]>]) -> (Vec<T>, Vec<usize>) {
    let parts: Vec<&[T]> = parts.iter().map(AsRef::as_ref).collect();
    (parts.concat(), parts.iter().map(|part| part.len()).collect())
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

    #[inline]
    fn port_and_group(&mut self) -> (&mut T, Option<&Group>) {
        (self, None)
    }
}
