//! Keeping a shm endpoint open for as long as another endpoint of this process may write into it.
//!
//! A peer in another process maps an endpoint's segment for itself. One in the same process uses the owner's mapping, which
//! closing the endpoint removes. So an endpoint that is done is only parked here. It is closed with the last endpoint of
//! its job in this process, whichever rank or thread that belongs to.
//!
//! An endpoint is entered before its address is published, and learns its job afterwards. Until then it counts as part of
//! every job.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::resources::Resources;

struct Member {
    /// The address of the job's first port.
    job: Option<Vec<u8>>,
    parked: Option<Box<Resources>>,
}

impl Member {
    fn may_write_into(&self, other: &Self) -> bool {
        self.parked.is_none()
            && (self.job.is_none() || other.job.is_none() || self.job == other.job)
    }
}

type Members = BTreeMap<u64, Member>;

fn members() -> MutexGuard<'static, Members> {
    static MEMBERS: Mutex<Members> = Mutex::new(Members::new());
    MEMBERS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// An endpoint's place among those of this process.
pub(crate) struct Membership(u64);

impl Membership {
    pub(crate) fn enter() -> Self {
        let mut members = members();
        let key = members.last_key_value().map_or(0, |(last, _)| last + 1);
        members.insert(key, Member { job: None, parked: None });
        Self(key)
    }

    pub(crate) fn name_job(&self, first_address: &[u8]) {
        self.change(|member| member.job = Some(first_address.into()));
    }

    /// Closes the endpoint as soon as that is safe, which may be now. It is not polled any more.
    pub(crate) fn park(self, resources: Resources) {
        self.change(|member| member.parked = Some(Box::new(resources)));
    }

    /// Changes this member, and closes the parked endpoints that none can write into any more.
    fn change(&self, change: impl FnOnce(&mut Member)) {
        let mut members = members();
        change(members.get_mut(&self.0).expect("a member stays until it is parked"));
        let is_free = |member: &Member| !members.values().any(|other| other.may_write_into(member));
        let free: Vec<_> =
            members.iter().filter(|(_, member)| is_free(member)).map(|(&key, _)| key).collect();
        let closing: Vec<_> = free.iter().map(|key| members.remove(key)).collect();
        // Closing can wait for a peer's spin lock, so it must not hold this one.
        drop(members);
        drop(closing);
    }
}
