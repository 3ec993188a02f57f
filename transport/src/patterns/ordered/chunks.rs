//! Sending a long slice in chunks, so that one travels while the next is copied.
//!
//! While its receiver takes chunks, the sender keeps only a few ahead, so its buffers stay in the cache. It never waits for
//! a receiver that takes none. Each chunk is then twice as long as the last, so a message that nobody takes yet has few.
//!
//! Where packets are quicker than a rendezvous, the slice is first *streamed*: each chunk is written into a packet, and read
//! from there. That goes on for as long as the receiver makes room.
//!
//! Where a copy costs more than it gains, the sender asks to [lend](super::lending) its slice instead. It copies only until it is invited.

use std::time::Duration;

use bytemuck::Pod;
use fabric_contract::LARGE_CHUNK_BYTES;

use super::lending::{OPENING_BYTES, is_worth_lending, lend_rest, offer_rest};
use super::reception::Reception;
use super::{check_message, expecting};
use crate::Error;
use crate::engine::matcher::{Outgoing, Selector};
use crate::engine::operations::{Claimant, OperationId, Operations};
use crate::engine::{Departure, Engine, Site, Wait};
use crate::message::item_type::ItemType;
use crate::patterns::matching;
use crate::port::Port;
use crate::protocol::wire::Class;
use crate::schedule::{Directly, Leaving};

/// A receiver is behind once so many chunks have not left.
const USUAL_BACKLOG: usize = 4;
/// A receiver that takes longer than this for each byte of a chunk is not waited for.
const PATIENCE_A_BYTE: Duration = Duration::from_nanos(1);

/// A stream ends once its receiver has made no room for this long: at first, and after it has made some.
const FIRST_STREAM_PATIENCE: Duration = Duration::from_micros(30);
const STREAM_PATIENCE: Duration = Duration::from_micros(500);
/// A port that streams both ways sends so many chunks before it takes one.
const STREAMED_AHEAD: usize = 2;

/// Within a node, a port that also receives has no core to spare for an overlap, and each chunk only costs time.
#[inline(always)]
fn chunk_bytes(port: &Port, also_receives: bool) -> usize {
    if also_receives { LARGE_CHUNK_BYTES } else { port.chunk_bytes }
}

#[inline(always)]
pub(super) fn are_worth_while(port: &Port, to: Selector, len: usize, also_receives: bool) -> bool {
    let is_long = match port.stream_bytes {
        Some(_) => len > port.info.eager_bytes,
        None => {
            len >= 2 * chunk_bytes(port, also_receives)
                || is_worth_lending(port, len, also_receives)
        }
    };
    is_long && to.peer as usize != port.info.index()
}

/// The chunks of a message that have not left.
struct Backlog {
    chunks: Vec<OperationId>,
    /// Whether a send may return before they have.
    is_buffered: bool,
    /// Whether one has left since the sender last waited in vain.
    is_draining: bool,
}

impl Backlog {
    fn prune(&mut self, operations: &mut Operations) {
        let before = self.chunks.len();
        self.chunks.retain(|&chunk| operations.take_if_ended(chunk).is_none());
        self.is_draining |= self.chunks.len() < before;
    }

    fn await_all(self, port: &mut Port, site: &Site<'_>) -> Result<(), Error> {
        let engine = &mut **port.polling_engine();
        self.chunks
            .into_iter()
            .try_for_each(|chunk| matching::await_departure(engine, Leaving::Until(chunk), site))
    }

    fn forget(self, port: &mut Port) {
        let mut engine = port.engine();
        let operations = &mut engine.core_anyway().services.operations;
        self.chunks.into_iter().for_each(|chunk| operations.hand_to(chunk, Claimant::Nobody));
    }
}

/// Streams as much of `rest` as the receiver makes room for, and returns what is left. Between chunks it takes those of
/// `reception`.
fn stream<'a, T: Pod>(
    engine: &mut (dyn Engine + 'static),
    (to, item_type): (Selector, u32),
    mut rest: &'a [u8],
    stream_bytes: usize,
    mut reception: Option<&mut Reception<'_, T>>,
    site: &Site<'_>,
) -> Result<&'a [u8], Error> {
    let mut sent = 0;
    // A port that also receives must wait for a peer anyway.
    let mut patience = if reception.is_some() { STREAM_PATIENCE } else { FIRST_STREAM_PATIENCE };
    let mut refused_at = None;
    while !rest.is_empty() {
        let (chunk, later) = rest.split_at(stream_bytes.min(rest.len()));
        let is_sent =
            engine.send_directly(&to, item_type, &[chunk, &[], &[]]) != Directly::Declined;
        let has_taken = match &mut reception {
            Some(reception) if !reception.is_whole && (sent >= STREAMED_AHEAD || !is_sent) => {
                // A wait may have parked chunks, and none after those can be taken in place.
                reception.take_in_place(engine, Some(Duration::ZERO))
                    || reception.catch_up(engine, stream_bytes)?
            }
            _ => false,
        };
        if is_sent {
            rest = later;
            sent += 1;
            if refused_at.take().is_some() {
                patience = STREAM_PATIENCE;
            }
        } else if !has_taken {
            let now = engine.now();
            let Some(left) = patience.checked_sub(now - *refused_at.get_or_insert(now)) else {
                break;
            };
            // Whatever happens next may bring room.
            let mut has_waited = false;
            let mut wait = Wait::new(site, Some(left.min(FIRST_STREAM_PATIENCE)));
            engine.wait_until(&mut wait, &mut |_| std::mem::replace(&mut has_waited, true))?;
        }
    }
    Ok(rest)
}

/// Between chunks it takes those of `reception`.
fn send_chunks<T: Pod>(
    port: &mut Port,
    message @ (to, item_type): (Selector, u32),
    mut rest: &[u8],
    mut reception: Option<&mut Reception<'_, T>>,
    site: &Site<'_>,
) -> Result<Backlog, Error> {
    let chunk_bytes = chunk_bytes(port, reception.is_some());
    let is_lent = is_worth_lending(port, rest.len(), reception.is_some());
    let stream_bytes = port.stream_bytes;
    let engine = &mut **port.polling_engine();
    // The members of a collective know the length. Started collectives may also send between its chunks, which a heading forbids.
    let is_buffered = to.class == Class::Ordered
        && engine.call(|core| {
            Ok(core.services.matcher.send_heading(core.protocol, to, item_type, rest.len())?)
        })?;
    let mut backlog = Backlog { chunks: Vec::new(), is_buffered, is_draining: false };
    if is_lent {
        rest = offer_rest(engine, message, rest, reception.as_deref_mut(), site)?;
        if lend_rest(engine, message, rest, reception.as_deref_mut(), site)? {
            return Ok(backlog);
        }
    }
    if let Some(stream_bytes) = stream_bytes {
        rest = stream(engine, message, rest, stream_bytes, reception.as_deref_mut(), site)?;
    }
    // Fetching a chunk may mean waiting for its sender to poll, which must not hold up a third port.
    let is_mutual = reception.as_ref().is_some_and(|reception| reception.from.peer == to.peer);
    let most_taken_bytes = if is_mutual { usize::MAX } else { OPENING_BYTES };
    while !rest.is_empty() {
        engine.keep_up()?;
        if is_lent && lend_rest(engine, message, rest, reception.as_deref_mut(), site)? {
            break;
        }
        if let Some(reception) = &mut reception {
            reception.catch_up(engine, most_taken_bytes)?;
        }
        backlog.prune(&mut engine.core()?.services.operations);
        if backlog.chunks.len() >= USUAL_BACKLOG && backlog.is_draining {
            let mut wait = Wait::new(site, Some(PATIENCE_A_BYTE * chunk_bytes as u32));
            backlog.is_draining = engine.wait_until(&mut wait, &mut |core| {
                let is_due = |reception: &&mut Reception<'_, T>| {
                    let due = reception.due_chunk(&core.services.matcher);
                    due.is_some_and(|due| due.chunk_bytes <= most_taken_bytes)
                };
                core.services.operations.has_ended(backlog.chunks[0])
                    || reception.as_ref().is_some_and(is_due)
            })?;
            continue;
        }
        let len = chunk_bytes << backlog.chunks.len().saturating_sub(USUAL_BACKLOG);
        let (chunk, later) = rest.split_at(len.min(rest.len()));
        rest = later;
        backlog.chunks.extend(engine.send_matched(
            to,
            item_type,
            Outgoing::Borrowed(chunk),
            Departure::Always,
        )?);
    }
    Ok(backlog)
}

#[inline(never)]
pub(super) fn send<T: Pod>(
    port: &mut Port,
    to: Selector,
    items: &[T],
    site: &Site<'_>,
) -> Result<(), Error> {
    let bytes = bytemuck::cast_slice(items);
    let item_type = check_message(&mut **port.engine(), ItemType::loosely::<T>(), bytes.len())?;
    let backlog = send_chunks::<T>(port, (to, item_type), bytes, None, site)?;
    if !backlog.is_buffered {
        return backlog.await_all(port, site);
    }
    backlog.forget(port);
    port.engine().end_send(Some(to.peer), site)
}

#[inline(never)]
pub(super) fn send_receive<T: Pod>(
    port: &mut Port,
    (to, outgoing): (Selector, &[T]),
    (from, incoming): (Option<Selector>, &mut [T]),
    site: &Site<'_>,
) -> Result<usize, Error> {
    let bytes = bytemuck::cast_slice(outgoing);
    let item_type = check_message(&mut **port.engine(), ItemType::loosely::<T>(), bytes.len())?;
    expecting(port, from, size_of_val(incoming), |port| {
        let reception = from.map(|from| Reception::new(from, item_type, incoming, site));
        exchange(port, (to, item_type), bytes, reception, site)
    })
}

/// Sends bytes unless there are none, and ends `reception`. Returns its number of items, once all has left too.
pub(in crate::patterns) fn exchange<T: Pod>(
    port: &mut Port,
    message @ (to, _): (Selector, u32),
    bytes: &[u8],
    mut reception: Option<Reception<'_, T>>,
    site: &Site<'_>,
) -> Result<usize, Error> {
    if let Some(reception) = &mut reception {
        reception.sent_bytes = bytes.len();
    }
    let backlog = match bytes {
        [] => None,
        _ => Some(send_chunks(port, message, bytes, reception.as_mut(), site)?),
    };
    let received =
        reception.map_or(Ok(0), |mut reception| reception.finish(&mut **port.polling_engine()));
    match backlog {
        Some(backlog) if received.is_err() => backlog.forget(port),
        Some(backlog) => {
            backlog.await_all(port, site)?;
            port.polling_engine().await_packets(to.peer, site)?;
        }
        None => {}
    }
    received
}
