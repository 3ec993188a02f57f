//! A solve that goes on when it loses a rank.
//!
//! Each survivor gives up its attempt, and all that is in memory. They agree on who is left, end a phase to be rid of the attempt's
//! messages, and then resume from the folder, as a new job would.

use fabric_transport::{Blocking, Group, Recovery, Transport};

use crate::solve::solve_with;
use crate::{Error, Progress, Settings, Summary};

/// Whether a loss may be the cause. A survivor that has given up drops requests, maybe before this rank hears why.
fn follows_a_loss(error: &Error) -> bool {
    matches!(
        error,
        Error::Transport(
            fabric_transport::Error::PeerLost { .. } | fabric_transport::Error::Request(_)
        )
    )
}

/// Agrees with the other survivors. Returns them, in an open phase with no message left, and whether all `have_begun` to write.
fn regroup(
    port: &mut impl Transport,
    have_begun: bool,
) -> Result<(Group, bool), fabric_transport::Error> {
    let drop_events = |_: &mut _, _| Ok(());
    let have_begun = port.start_agree(have_begun)?.wait_with(port, drop_events)?;
    let mut survivors = port.shrink_with(drop_events)?;
    loop {
        match port.finish_with(drop_events) {
            Ok(()) => port.begin()?,
            Err(fabric_transport::Error::PeerLost { .. }) => {}
            Err(error) => return Err(error),
        }
        // After one more loss the phase may have ended for some survivors alone. So all go by an agreement.
        let left = port.shrink()?;
        if left.members() == survivors.members() {
            return Ok((survivors, have_begun));
        }
        survivors = left;
    }
}

/// Solves `settings.root` with all ranks of `port`, which was opened as [`configure`](crate::configure) asks. Every rank
/// calls this, with the same settings but for its threads, memory, kernel and limits.
pub fn solve(
    port: &mut impl Transport,
    settings: &Settings,
    observe: &mut dyn FnMut(Progress),
) -> Result<Summary, Error> {
    let start = port.now();
    let mut team = Group::new(port, 0..port.info().ranks as usize)?;
    let mut attempt = settings.clone();
    loop {
        let mut has_begun = false;
        let solved = solve_with(port, team.clone(), &attempt, &mut |progress| {
            has_begun |= matches!(progress, Progress::Planned { .. });
            observe(progress);
        });
        let is_in_step =
            solved.as_ref().err().is_none_or(|error| matches!(error, Error::Refused(_)));
        if !settings.outlives_ranks || !(is_in_step || solved.as_ref().is_err_and(follows_a_loss)) {
            return solved;
        }
        if !is_in_step {
            // It is refused only if this rank has not heard of the loss, and then another has revoked.
            _ = port.revoke();
        }
        if port.start_shrink()?.wait_with(port, |_, _| Ok::<_, Error>(()))?.members()
            == team.members()
        {
            return solved;
        }
        let have_begun;
        (team, have_begun) = regroup(port, has_begun)?;
        // Until all have begun, whatever the folder holds is of an earlier job.
        attempt.resume |= have_begun;
        attempt.time_limit =
            settings.time_limit.map(|limit| limit.saturating_sub(port.now() - start));
        observe(Progress::Shrunk { rank: team.index() as u32, ranks: team.members() as u32 });
    }
}
