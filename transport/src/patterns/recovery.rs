//! What the survivors of a loss do together, as in MPI's ULFM.

use super::Group;
use crate::engine::operations::{Goal, OperationId, Outcome, Verdict};
use crate::port::{Port, survivors};
use crate::{Error, Event, Pending, Transport};

/// Going on after a loss, for every [`Transport`] of a job that [outlives its ranks](crate::Config::outlives_ranks).
///
/// [`shrink`](Self::shrink) and [`agree`](Self::agree) are *agreements*. Every survivor makes the same number of them, one at a
/// time, and all get the same result. Neither fails for a loss, however many ranks die meanwhile.
///
/// ```
/// use fabric_transport::{Collectives, Error, Recovery, Sum, Transport};
///
/// /// Sums over whichever members are left. All get the same sum.
/// fn sum(port: &mut impl Transport, own: u64) -> Result<u64, Error> {
///     loop {
///         let survivors = port.shrink()?;
///         let sum = survivors.over(port).all_reduce(own, Sum);
///         if port.agree(!matches!(sum, Err(Error::PeerLost { .. })))? {
///             return sum;
///         }
///     }
/// }
/// ```
pub trait Recovery: Transport + Sized {
    /// The ranks that this port knows to be lost, in order. Other survivors may not know of all of them yet.
    fn lost_ranks(&mut self) -> Vec<u32> {
        let mut ranks =
            self.as_port_mut().engine().core_anyway().protocol.losses().ranks().to_vec();
        ranks.sort_unstable();
        ranks
    }

    /// Makes every ordered message and collective fail on every survivor, until the next agreement. So nobody waits for a port
    /// that has given up its work. It follows a loss, and never waits. What was sent before is never received.
    fn revoke(&mut self) -> Result<(), Error> {
        let mut engine = self.as_port_mut().engine();
        engine.call(|core| Ok(core.protocol.revoke()?))?;
        engine.absorb()
    }

    /// Waits until all survivors agree on who is left, and returns their group. The program's events are kept for its next poll.
    ///
    /// Phases, `collect` and new mailboxes are then those of the survivors. After a loss, every channel is in an open phase.
    #[track_caller]
    fn shrink(&mut self) -> Result<Group, Error> {
        self.start_shrink()?.wait(self)
    }

    /// As [`shrink`](Self::shrink), with a handler.
    #[track_caller]
    fn shrink_with<E: From<Error>>(
        &mut self,
        handle: impl FnMut(&mut Self, Event) -> Result<(), E>,
    ) -> Result<Group, E> {
        self.start_shrink()?.wait_with(self, handle)
    }

    /// Starts [`shrink`](Self::shrink).
    fn start_shrink(&mut self) -> Result<Pending<Group>, Error> {
        let port = self.as_port_mut();
        let operation = start(port, true)?;
        Ok(Pending::new(port, operation, None, |outcome, _| {
            let Verdict { lost_ranks, me, ranks, ports, .. } = verdict_in(outcome);
            let members = survivors(lost_ranks, ranks, ports).map(|member| member as usize);
            Group::of_member(
                (me.rank * ports + me.port) as usize,
                (ranks * ports) as usize,
                members,
            )
        }))
    }

    /// As [`shrink`](Self::shrink), but returns whether every survivor has passed `true`.
    #[track_caller]
    fn agree(&mut self, has_succeeded: bool) -> Result<bool, Error> {
        self.start_agree(has_succeeded)?.wait(self)
    }

    /// Starts [`agree`](Self::agree).
    fn start_agree(&mut self, has_succeeded: bool) -> Result<Pending<bool>, Error> {
        let port = self.as_port_mut();
        let operation = start(port, has_succeeded)?;
        Ok(Pending::new(port, operation, None, |outcome, _| Ok(verdict_in(outcome).is_unanimous)))
    }
}

impl<T: Transport> Recovery for T {}

fn start(port: &mut Port, says_yes: bool) -> Result<OperationId, Error> {
    let mut engine = port.engine();
    let operation = engine.call(|core| {
        if core.services.agreement.is_some() {
            return Err(Error::Usage("the last agreement has not ended".into()).into());
        }
        let operation =
            *core.services.agreement.insert(core.services.operations.start(Goal::Agreement));
        core.protocol.join_agreement(says_yes)?;
        Ok(operation)
    })?;
    engine.absorb().map(|()| operation)
}

fn verdict_in(outcome: Outcome) -> Verdict {
    let Outcome::Value(value) = outcome else { unreachable!("an agreement ends with a value") };
    *value.downcast().expect("an agreement ends with its verdict")
}
