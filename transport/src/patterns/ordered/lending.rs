//! Sending a long slice from where it lies.
//!
//! The sender opens the message with a short chunk, and waits a moment for its receiver to invite the rest. The matcher's module
//! `inviting` has the reason for that. A port that also receives does the same for its own sender meanwhile. It fetches only once
//! it has lent, so that both transfers run at once.

use std::time::Duration;

use bytemuck::Pod;

use super::reception::Reception;
use crate::Error;
use crate::buffer::{copying_time, lend_to_read};
use crate::engine::matcher::Selector;
use crate::engine::{Engine, Site, Wait};
use crate::patterns::matching;
use crate::port::Port;
use crate::schedule::{Directly, Leaving};

/// The first chunk of a slice that may be lent. It fits any packet.
pub(super) const OPENING_BYTES: usize = 2048;
/// A sender waits for an invitation for as long as a copy would take, within this bound.
const INVITATION_PATIENCE: Duration = Duration::from_micros(500);

#[inline(always)]
pub(in crate::patterns) fn is_worth_lending(port: &Port, len: usize, also_receives: bool) -> bool {
    len >= port.lending.least_bytes(also_receives) && len > OPENING_BYTES
}

/// Sends a short chunk, and gives the receiver a moment to invite the rest. Returns that rest.
pub(super) fn offer_rest<'a, T: Pod>(
    engine: &mut (dyn Engine + 'static),
    (to, item_type): (Selector, u32),
    bytes: &'a [u8],
    mut reception: Option<&mut Reception<'_, T>>,
    site: &Site<'_>,
) -> Result<&'a [u8], Error> {
    engine.core()?.services.matcher.note_opening(to);
    let (first, rest) = bytes.split_at(OPENING_BYTES);
    if engine.send_directly(&to, item_type, &[first, &[], &[]]) == Directly::Declined {
        return Ok(bytes);
    }
    let is_hopeful = engine.core()?.services.matcher.may_await_invitation(to);
    let longest = if is_hopeful { INVITATION_PATIENCE } else { Duration::ZERO };
    let patience = copying_time(bytes.len()).min(longest);
    let mut wait = Wait::new(site, Some(patience));
    loop {
        // The port that sends to this one may be waiting in the same way.
        if let Some(reception) = &mut reception {
            reception.catch_up(engine, OPENING_BYTES)?;
        }
        let has_news = engine.wait_until(&mut wait, &mut |core| {
            let matcher = &core.services.matcher;
            let due = reception.as_ref().and_then(|reception| reception.due_chunk(matcher));
            matcher.is_invited(to) || due.is_some_and(|due| due.chunk_bytes <= OPENING_BYTES)
        })?;
        if !has_news || engine.core()?.services.matcher.is_invited(to) {
            reception.map(|reception| reception.catch_up(engine, OPENING_BYTES)).transpose()?;
            return Ok(rest);
        }
    }
}

/// Has the fabric send `rest` from where it lies, if its receiver has invited that, and ends `reception` meanwhile. Returns
/// whether it has.
pub(super) fn lend_rest<T: Pod>(
    engine: &mut (dyn Engine + 'static),
    (to, item_type): (Selector, u32),
    rest: &[u8],
    reception: Option<&mut Reception<'_, T>>,
    site: &Site<'_>,
) -> Result<bool, Error> {
    if !engine.core()?.services.matcher.is_invited(to) {
        return Ok(false);
    }
    lend_to_read(rest, |loan| {
        let send = |loan| {
            let Some(departure) = engine.send_lent(to, item_type, rest, loan)? else {
                return Ok(false);
            };
            // Its error comes again when the caller ends it. A failure of the port ends the next wait too.
            reception.map(|reception| reception.finish(engine));
            matching::await_departure(engine, Leaving::Until(departure), site).map(|()| true)
        };
        let sent = send(loan);
        sent.map_err(|error| engine.fail_while_lending(error))
    })
}
