//! Recording what threads do, and setting the ranks' clocks against rank 0's.

use std::time::{Duration, Instant};

use fabric_transport::{Event, Payload, Request};
use pentago_files::{Activity, Span};

use crate::Error;
use crate::comm::communicator::Communicator;

/// The round trips of one reading of rank 0's clock. The shortest counts.
const ROUND_TRIPS: usize = 6;

/// One thread's spans, until the end of the slice.
#[derive(Default)]
pub(crate) struct Recorder {
    /// The start of the rank's clock, if it traces.
    epoch: Option<Instant>,
    thread: u16,
    pub(crate) slice: u8,
    pub(crate) spans: Vec<Span>,
}

impl Recorder {
    pub(crate) fn new(epoch: Option<Instant>, thread: usize) -> Self {
        Self { epoch, thread: thread as u16, ..Self::default() }
    }

    /// The time, or 0 if nothing is traced.
    pub(crate) fn now(&self) -> u64 {
        self.epoch.map_or(0, |epoch| epoch.elapsed().as_nanos() as u64)
    }

    /// Records what has lasted from `start_ns` until now. `about` has the line, block, peer and bytes.
    pub(crate) fn record(&mut self, activity: Activity, start_ns: u64, about: Span) {
        if self.epoch.is_some() {
            let length_ns = self.now() - start_ns;
            let activity = activity as u8;
            self.spans.push(Span {
                start_ns,
                length_ns,
                activity,
                thread: self.thread,
                slice: self.slice,
                ..about
            });
        }
    }

    /// Reads rank 0's clock, in a phase of its own.
    pub(crate) fn align(&mut self, comm: &mut Communicator<'_>) -> Result<(), Error> {
        if self.epoch.is_none() {
            return Ok(());
        }
        let mut left = if comm.rank > 0 { ROUND_TRIPS } else { 0 };
        let mut asked_ns = 0;
        let mut best = None::<Span>;
        let mut is_due = true;
        comm.begin()?;
        loop {
            if std::mem::take(&mut is_due) {
                asked_ns = self.now();
                match left {
                    0 => comm.port.finish()?,
                    _ => drop(
                        comm.port
                            .request(comm.address(0), Request::new(()))
                            .map_err(fabric_transport::Error::from)?,
                    ),
                }
            }
            match comm.poll(Duration::MAX)? {
                Some(Event::Request { responder, .. }) => {
                    comm.port.respond(responder, Payload::of(&self.now()))?
                }
                Some(Event::Response { result, .. }) => {
                    let length_ns = self.now() - asked_ns;
                    let block = result.map_err(fabric_transport::Error::from)?.read()?;
                    let reading = Span {
                        start_ns: asked_ns + length_ns / 2,
                        length_ns,
                        block,
                        slice: self.slice,
                        ..Span::default()
                    };
                    best =
                        best.into_iter().chain([reading]).min_by_key(|reading| reading.length_ns);
                    left -= 1;
                    is_due = true;
                }
                Some(Event::Finished) => break,
                _ => {}
            }
        }
        self.spans.extend(best.map(|reading| Span { activity: Activity::Clock as u8, ..reading }));
        Ok(())
    }
}
