//! Patterns that show whose data arrived, and loops that every case needs.

use std::time::Duration;

use fabric_backends::{
    Address, AnyPort, Blocking, Collective, Delivery, Error, Event, Payload, Pool, SendError,
    Transport, Values,
};

pub(crate) type Outcome = Result<(), Error>;

pub(crate) const LARGEST: usize = 4 << 20;
pub(crate) const DELIVERY_BUFFERS: usize = 4;

/// Every port of the job, and this one's place among them.
pub(crate) fn everyone(port: &AnyPort) -> (Vec<Address>, usize) {
    (port.info().everyone().collect(), port.info().index())
}

/// Each side of where this protocol, libfabric's providers, UCX and Open MPI change their ways.
pub(crate) fn sizes(port: &AnyPort) -> Vec<usize> {
    let ours = [1, Payload::INLINE_BYTES, port.info().eager_bytes, 1 << 20];
    let packets = [64, 128, 256].map(|inject| inject - 20);
    let theirs = [4 << 10, 8 << 10, 16 << 10, 64 << 10, 128 << 10, 256 << 10];
    let edges = ours.into_iter().chain(packets).chain(theirs);
    edges.flat_map(|edge| [edge - 1, edge, edge + 1]).chain([LARGEST - 1, LARGEST]).collect()
}

/// A prime, so that bytes which land whole pages away from their place are seen.
const PERIOD: usize = 8191;

/// The bytes that a payload repeats.
fn pattern(from: Address, len: usize) -> Vec<u8> {
    let seed = len as u32 + 7 * from.rank + 3 * from.port;
    let byte = |i: u32| (i.wrapping_add(seed).wrapping_mul(0x9e37_79b1) >> 24) as u8;
    (0..len.min(PERIOD) as u32).map(byte).collect()
}

/// `len` bytes that depend on their sender and length. Short ones are inline, and the others are
/// on the heap, shared or owned by turns. Each has a pool of its own, so regions come and go.
pub(crate) fn payload(from: Address, len: usize) -> Payload {
    let mut buffer = Pool::new(len, 1).unwrap().take_full().unwrap();
    let pattern = pattern(from, len);
    buffer.chunks_mut(PERIOD).for_each(|part| part.copy_from_slice(&pattern[..part.len()]));
    match len % 3 {
        _ if len <= Payload::INLINE_BYTES => buffer[..].into(),
        0 => buffer[..].into(),
        1 => buffer.freeze().into(),
        _ => buffer.into(),
    }
}

pub(crate) fn check(from: Address, len: usize, payload: &[u8]) {
    assert_eq!(payload.len(), len, "from {from}");
    let pattern = pattern(from, len);
    let is_whole = payload.chunks(PERIOD).all(|part| pattern.starts_with(part));
    assert!(is_whole, "{len} bytes from {from} are damaged");
}

/// Delivers, handling events until there is room. Returns whether it had to wait.
pub(crate) fn deliver(
    port: &mut AnyPort,
    to: Address,
    mut delivery: Delivery,
    handle: &mut impl FnMut(&mut AnyPort, Event) -> Outcome,
) -> Result<bool, Error> {
    let mut waited = false;
    loop {
        match port.deliver(to, delivery) {
            Err(SendError::Full(back)) => (delivery, waited) = (back, true),
            sent => return Ok(sent.map(|()| waited)?),
        }
        until(port, |event| matches!(event, Event::Room { to: room, .. } if *room == to), handle)?;
    }
}

/// Handles events up to one that `is_last`, which is returned.
pub(crate) fn until(
    port: &mut AnyPort,
    is_last: impl Fn(&Event) -> bool,
    handle: &mut impl FnMut(&mut AnyPort, Event) -> Outcome,
) -> Result<Event, Error> {
    loop {
        match port.wait()? {
            event if is_last(&event) => return Ok(event),
            Event::Room { .. } => {}
            event => handle(port, event)?,
        }
    }
}

/// Ends the phase, and begins the next.
pub(crate) fn finish(
    port: &mut AnyPort,
    handle: &mut impl FnMut(&mut AnyPort, Event) -> Outcome,
) -> Outcome {
    port.finish_with(|port, event| match event {
        Event::Room { .. } => Ok(()),
        event => handle(port, event),
    })?;
    port.begin()
}

pub(crate) fn unexpected(_: &mut AnyPort, event: Event) -> Outcome {
    assert!(matches!(event, Event::Room { .. }), "unexpected: {event:?}");
    Ok(())
}

pub(crate) fn collect(
    port: &mut AnyPort,
    collective: Collective,
    values: &[u64],
) -> Result<Values, Error> {
    port.collect_with(collective, values, unexpected)
}

/// The resident memory of this process, where the system tells it.
pub(crate) fn resident_bytes() -> Option<usize> {
    let pages: usize =
        std::fs::read_to_string("/proc/self/statm").ok()?.split(' ').nth(1)?.parse().ok()?;
    Some(pages * rustix::param::page_size())
}

pub(crate) const A_WHILE: Duration = Duration::from_millis(30);
