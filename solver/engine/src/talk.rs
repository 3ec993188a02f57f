//! What ranks do together between slices.

use std::collections::BTreeMap;

use bytemuck::Pod;
use fabric_transport::{Collective, Delivery, Event, Pool, SendError, Transport, Values};

use crate::Error;

const PARCEL_BYTES: usize = 64 << 10;
const PARCELS: usize = 8;

pub(crate) fn collect(
    port: &mut impl Transport,
    collective: Collective,
    values: &[u64],
) -> Result<Values, Error> {
    port.collect(collective, values)?;
    loop {
        if let Some(Event::Collected(values)) = port.poll(None)? {
            return Ok(values);
        }
    }
}

/// The sum of `value` over the ranks before this one, and over all.
pub(crate) fn offsets(port: &mut impl Transport, value: u64) -> Result<(u64, u64), Error> {
    Ok((
        collect(port, Collective::ExclusiveScan, &[value])?[0],
        collect(port, Collective::Sum, &[value])?[0],
    ))
}

/// Sends each record to its rank, in a phase of its own, and returns those that came here.
pub(crate) fn exchange<R: Pod>(
    port: &mut impl Transport,
    records: impl IntoIterator<Item = (u32, R)>,
) -> Result<Vec<R>, Error> {
    let mut by_rank = BTreeMap::<u32, Vec<R>>::new();
    records.into_iter().for_each(|(rank, record)| by_rank.entry(rank).or_default().push(record));
    let mut received = by_rank.remove(&port.info().address.rank).unwrap_or_default();
    let mut poll = |port: &mut dyn Transport, timeout| {
        let event = port.poll(timeout)?;
        if let Some(Event::Delivery { payload, .. }) = &event {
            received.extend(
                payload.chunks_exact(size_of::<R>()).map(bytemuck::pod_read_unaligned::<R>),
            );
        }
        Ok::<_, Error>(matches!(event, Some(Event::Finished)))
    };

    port.begin()?;
    let pool = Pool::new(PARCEL_BYTES, PARCELS)?;
    for (&rank, records) in &by_rank {
        for parcel in records.chunks(PARCEL_BYTES / size_of::<R>()) {
            // No event tells that a parcel's buffer is free again, so the wait is short.
            while !pool.take().map_or(Ok(false), |buffer| {
                offer(port, rank, buffer, bytemuck::cast_slice(parcel))
            })? {
                poll(port, Some(std::time::Duration::from_micros(50)))?;
            }
        }
    }
    port.finish()?;
    while !poll(port, None)? {}
    Ok(received)
}

/// Delivers `bytes`, if there is room.
fn offer(
    port: &mut impl Transport,
    rank: u32,
    mut buffer: fabric_transport::Buffer,
    bytes: &[u8],
) -> Result<bool, Error> {
    buffer.set_len(bytes.len());
    buffer.copy_from_slice(bytes);
    match port.deliver(rank.into(), Delivery::new(buffer)) {
        Err(SendError::Failed(error)) => Err(error.into()),
        sent => Ok(sent.is_ok()),
    }
}

/// Runs slow work on another thread while the port polls, so that no peer takes this rank for lost.
/// It is for the time between phases, when no event can come.
pub(crate) fn while_polling<T: Send>(
    port: &mut impl Transport,
    work: impl FnOnce() -> T + Send,
) -> Result<T, Error> {
    let (waker, (sender, receiver)) = (port.waker(), crossbeam::channel::bounded(1));
    std::thread::scope(|scope| {
        let thread = scope.spawn(move || {
            _ = sender.send(work());
            waker.wake();
        });
        // If the work panics, the scope passes that on.
        while receiver.is_empty() && !thread.is_finished() {
            port.poll(Some(std::time::Duration::from_millis(100)))?;
        }
        receiver.recv().map_err(|_| Error::Broken("a thread has panicked".into()))
    })
}
