//! Sending and receiving through the matcher, for ordered messages and for collectives.

use crate::Error;
use crate::engine::matcher::{Matched, Outgoing, Preview, Selector};
use crate::engine::operations::{OperationId, Outcome};
use crate::engine::{Engine, Site, Wait};
use crate::schedule::Received;

/// When the sender wants to know that its message has left.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Departure {
    Always,
    /// Only if its receiver is too far behind for it to be buffered.
    UnlessBuffered,
}

/// Sends a message, and returns the operation to wait for, if there is one.
#[inline]
pub(super) fn send(
    engine: &mut (dyn Engine + 'static),
    to: Selector,
    item_type: u32,
    data: Outgoing<'_>,
    departure: Departure,
) -> Result<Option<OperationId>, Error> {
    let sent = engine.call(|core| {
        Ok(core.services.matcher.send(
            core.protocol,
            &mut core.services.operations,
            to,
            item_type,
            data,
        )?)
    })?;
    let mut operation = None;
    if departure == Departure::Always || !sent.is_buffered {
        let core = engine.core_anyway();
        operation =
            core.services.matcher.departure(core.protocol, &mut core.services.operations, sent);
    }
    if sent.needs_polling() {
        engine.absorb()?;
    }
    Ok(operation)
}

/// Claims the next message that fits.
#[inline]
pub(super) fn post(
    engine: &mut (dyn Engine + 'static),
    from: Selector,
    item_type: u32,
) -> Result<Matched, Error> {
    engine.call(|core| {
        Ok(core.services.matcher.receive(
            core.protocol,
            &mut core.services.operations,
            from,
            item_type,
        )?)
    })
}

/// Waits for a message, and takes it unless `check` refuses it.
#[inline]
pub(super) fn receive(
    engine: &mut (dyn Engine + 'static),
    from: Selector,
    item_type: u32,
    site: &Site<'_>,
    check: impl FnOnce(Preview) -> Result<(), Error>,
) -> Result<Received, Error> {
    let mut preview = None;
    engine.wait_until(&mut Wait::new(site, None), &mut |core| {
        preview = core.services.matcher.preview(from, item_type);
        preview.is_some() || core.services.matcher.has_ended(from)
    })?;
    preview.map_or(Ok(()), check)?;
    match post(engine, from, item_type)? {
        Matched::Now(received) => Ok(received),
        Matched::Later(operation) => engine.await_operation(operation, site).map(message_of),
    }
}

pub(super) fn message_of(outcome: Outcome) -> Received {
    let Outcome::Message(received) = outcome else {
        unreachable!("a receive ends with its message")
    };
    received
}
