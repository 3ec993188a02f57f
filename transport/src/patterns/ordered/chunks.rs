//! Sending a long slice in chunks, so that one travels while the next is copied.
//!
//! The sender never waits between chunks. While its receiver keeps up, a few buffers are reused and stay in the cache. Once the
//! receiver is behind, each chunk is twice as long as the last, so a message that nobody takes yet has few.

use bytemuck::Pod;

use super::reception::Reception;
use super::{check_message, expecting};
use crate::Error;
use crate::engine::matcher::{Outgoing, Selector};
use crate::engine::operations::{Claimant, OperationId};
use crate::engine::{Departure, Engine, Site};
use crate::message::item_type::ItemType;
use crate::patterns::matching;
use crate::port::Port;
use crate::schedule::Leaving;

/// A receiver is behind while more chunks than this have not left.
const USUAL_BACKLOG: usize = 4;

#[inline(always)]
pub(super) fn are_worth_while(port: &Port, to: Selector, len: usize) -> bool {
    len >= 2 * port.chunk_bytes && to.peer as usize != port.info.index()
}

/// The chunks of a message that have not left.
struct Backlog {
    chunks: Vec<OperationId>,
    /// Whether a send may return before they have.
    is_buffered: bool,
}

impl Backlog {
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

/// Calls `between` after each chunk.
fn send_chunks<T: Pod>(
    port: &mut Port,
    to: Selector,
    items: &[T],
    mut between: impl FnMut(&mut (dyn Engine + 'static)) -> Result<(), Error>,
) -> Result<Backlog, Error> {
    let chunk_bytes = port.chunk_bytes;
    let engine = &mut **port.polling_engine();
    let mut rest: &[u8] = bytemuck::cast_slice(items);
    let item_type = check_message(engine, ItemType::loosely::<T>(), rest.len())?;
    let is_buffered = engine.call(|core| {
        Ok(core.services.matcher.send_heading(core.protocol, to, item_type, rest.len())?)
    })?;
    let mut chunks = Vec::new();
    while !rest.is_empty() {
        let len = chunk_bytes << chunks.len().saturating_sub(USUAL_BACKLOG);
        let (chunk, later) = rest.split_at(len.min(rest.len()));
        rest = later;
        chunks.extend(engine.send_matched(
            to,
            item_type,
            Outgoing::Borrowed(chunk),
            Departure::Always,
        )?);
        between(engine)?;
        engine.keep_up()?;
        let operations = &mut engine.core()?.services.operations;
        chunks.retain(|&chunk| operations.take_if_ended(chunk).is_none());
    }
    Ok(Backlog { chunks, is_buffered })
}

#[inline(never)]
pub(super) fn send<T: Pod>(
    port: &mut Port,
    to: Selector,
    items: &[T],
    site: &Site<'_>,
) -> Result<(), Error> {
    let backlog = send_chunks(port, to, items, |_| Ok(()))?;
    if !backlog.is_buffered {
        return backlog.await_all(port, site);
    }
    backlog.forget(port);
    Ok(())
}

#[inline(never)]
pub(super) fn send_receive<T: Pod>(
    port: &mut Port,
    (to, outgoing): (Selector, &[T]),
    (from, incoming): (Option<Selector>, &mut [T]),
    site: &Site<'_>,
) -> Result<usize, Error> {
    let item_type = port.engine().core()?.services.matcher.types.id_of(ItemType::loosely::<T>());
    let (backlog, received) = expecting(port, from, size_of_val(incoming), |port| {
        let mut reception = from.map(|from| Reception::new(from, item_type, incoming, *site));
        let catch_up = |engine: &mut _| {
            reception.as_mut().map_or(Ok(()), |reception| reception.catch_up(engine))
        };
        let backlog = send_chunks(port, to, outgoing, catch_up)?;
        let received =
            reception.map_or(Ok(0), |reception| reception.finish(&mut **port.polling_engine()));
        Ok::<_, Error>((backlog, received))
    })?;
    if received.is_err() {
        backlog.forget(port);
    } else {
        backlog.await_all(port, site)?;
    }
    received
}
