//! Sending and receiving through the matcher, for ordered messages and for collectives.

use crate::Error;
use crate::engine::matcher::{Matched, Preview, Selector};
use crate::engine::operations::{OperationId, Outcome};
use crate::engine::{Engine, Site, Subject, Wait};
use crate::schedule::{Leaving, Received};

/// Waits until a message needs no more polling here.
#[inline]
pub(super) fn await_departure(
    engine: &mut (dyn Engine + 'static),
    leaving: Leaving<OperationId>,
    site: &Site<'_>,
) -> Result<(), Error> {
    match leaving {
        Leaving::InPacket { peer } => engine.await_packets(peer, &site.about(Subject::Peer(peer))),
        Leaving::Until(operation) => {
            engine.await_operation(operation, &site.about(Subject::Operation(operation))).map(drop)
        }
    }
}

/// Waits until the next message that fits is known, and leaves it. Returns `None` if its sender has closed, or is cut off.
#[inline(never)]
pub(super) fn preview(
    engine: &mut (dyn Engine + 'static),
    from: Selector,
    item_type: u32,
    site: &Site<'_>,
) -> Result<Option<Preview>, Error> {
    let mut preview = None;
    engine.wait_until(&mut Wait::new(site, None), &mut |core| {
        preview = core.services.matcher.preview(from, item_type);
        preview.is_some() || core.services.matcher.has_ended(core.protocol, from)
    })?;
    Ok(preview)
}

/// Waits for the next message that fits.
#[inline(never)]
pub(super) fn receive(
    engine: &mut (dyn Engine + 'static),
    from: Selector,
    item_type: u32,
    site: &Site<'_>,
) -> Result<Received, Error> {
    let matched = engine.call(|core| {
        Ok(core.services.matcher.receive(
            core.protocol,
            &mut core.services.operations,
            from,
            item_type,
        )?)
    })?;
    match matched {
        Matched::Now(received) => Ok(received),
        Matched::Later(operation) => match engine.await_operation(operation, site)? {
            Outcome::Message(received) => Ok(received),
            _ => unreachable!("a receive ends with its message"),
        },
    }
}
