//! Some of a job's members.

use std::sync::{Arc, OnceLock};

use super::Members;
use crate::message::check_member;
use crate::port::Port;
use crate::schedule::{Locality, Roster};
use crate::{Error, Transport};

/// Members that make collectives among themselves, such as a row of a grid.
///
/// ```
/// use fabric_transport::{Collectives, Error, Group, Sum, Transport};
///
/// /// Sums over this member's row, in a grid of this width.
/// fn row_sum(port: &mut impl Transport, width: usize, value: f64) -> Result<f64, Error> {
///     let first = port.info().index() / width * width;
///     let row = Group::new(port, first..first + width)?;
///     row.over(port).all_reduce(value, Sum)
/// }
/// ```
#[derive(Clone, Debug)]
pub struct Group {
    members: Arc<[u32]>,
    position: usize,
    /// The highest member.
    last: usize,
    pub(super) hash: u32,
    /// It is worked out by the first collective.
    locality: OnceLock<Option<Arc<Locality>>>,
}

impl Group {
    /// The group of these members, of which this port is one. Each lists the same ones in the same order, and a root is
    /// a position in that list. No message is sent, so all groups that are made from one list are one group.
    pub fn new(
        port: &impl Transport,
        members: impl IntoIterator<Item = usize>,
    ) -> Result<Self, Error> {
        Self::of_member(port.info().index(), port.info().members(), members)
    }

    /// The same for the member `me` of a job of this size.
    pub(in crate::patterns) fn of_member(
        me: usize,
        job_size: usize,
        members: impl IntoIterator<Item = usize>,
    ) -> Result<Self, Error> {
        let checked = |member| check_member(member, job_size).map(|()| member as u32);
        let members =
            members.into_iter().take(job_size + 1).map(checked).collect::<Result<Vec<_>, _>>()?;
        let mut sorted = members.clone();
        sorted.sort_unstable();
        if let Some(pair) = sorted.windows(2).find(|pair| pair[0] == pair[1]) {
            return Err(Error::Usage(format!("a group lists member {} twice", pair[0])));
        }
        let Some(position) = members.iter().position(|&member| member as usize == me) else {
            return Err(Error::Usage(format!("member {me} makes a group that it is not in")));
        };
        Ok(Self {
            hash: crate::message::channel::hash(bytemuck::cast_slice(&members)) | 1,
            members: members.into(),
            position,
            last: sorted[sorted.len() - 1] as usize,
            locality: OnceLock::new(),
        })
    }

    /// The number of members.
    pub fn members(&self) -> usize {
        self.members.len()
    }

    /// This port's position among them.
    pub fn index(&self) -> usize {
        self.position
    }

    /// The member of the job at a position, if there is one.
    pub fn member_at(&self, position: usize) -> Option<usize> {
        self.members.get(position).map(|&member| member as usize)
    }

    /// Its members, unless it was made for another port.
    #[inline]
    pub(super) fn roster(&self, port: &Port) -> Option<Roster> {
        let job = port.roster();
        let locality = || port.locality_among(self.members.iter().copied(), self.position);
        let is_own = self.members[self.position] as usize == job.me && self.last < job.size;
        is_own.then(|| Roster {
            peers: Some(self.members.clone()),
            locality: self.locality.get_or_init(locality).clone(),
            me: self.position,
            size: self.members.len(),
            ..job
        })
    }

    /// The [`Collectives`](super::Collectives) of this group, over the port that it was made for.
    pub fn over<'a, T: Transport>(&'a self, port: &'a mut T) -> Among<'a, T> {
        Among { port, group: self }
    }
}

/// A port whose [`Collectives`](super::Collectives) are those of a [`Group`].
pub struct Among<'a, T> {
    port: &'a mut T,
    group: &'a Group,
}

impl<T: Transport> Members for Among<'_, T> {
    type Port = T;

    fn port_and_group(&mut self) -> (&mut T, Option<&Group>) {
        (self.port, Some(self.group))
    }
}
