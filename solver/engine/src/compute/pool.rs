//! A rank's threads, and running them through one slice.

use std::time::{Duration, Instant};

use pentago_files::{Activity, Entry, Folder, Span, TraceWriter};

use crate::comm::communicator::Communicator;
use crate::comm::trace::Recorder;
use crate::compute::driver::Driver;
use crate::compute::scheduler::{Scheduler, Setting, Source};
use crate::compute::worker::Worker;
use crate::data::arena::Arena;
use crate::data::local_slice::LocalSlice;
use crate::plan::memory::Budget;
use crate::store::results::Findings;
use crate::store::saving::Spool;
use crate::{Effort, Error, Settings};

pub(crate) struct WorkerPool<'a> {
    settings: &'a Settings,
    pub(crate) arena: Arena,
    loose_nodes: u64,
    workers: Vec<Worker>,
    driver: Driver,
    trace: Option<TraceWriter>,
}

/// A rank's resident size counts what it reads of its peers' transits. So none has a larger one than any rank can afford.
fn agree_on_transit_bytes(
    comm: &mut Communicator<'_>,
    settings: &Settings,
    budget: &Budget,
) -> Result<u64, Error> {
    let near_ranks = comm.near_ranks.len();
    let own_bytes = budget.transit_bytes(settings, near_ranks);
    let bound_bytes = if near_ranks > 1 { own_bytes } else { u64::MAX };
    let least_bytes = u64::MAX - comm.max(&[u64::MAX - bound_bytes])?[0];
    Ok(own_bytes.min(least_bytes))
}

impl<'a> WorkerPool<'a> {
    /// All ranks call this together.
    pub(crate) fn new(
        settings: &'a Settings,
        budget: &Budget,
        traces: bool,
        folder: &Folder,
        comm: &mut Communicator<'_>,
    ) -> Result<Self, Error> {
        let epoch = traces.then(Instant::now);
        let path = folder.file(Entry::Trace, comm.rank as usize);
        // An earlier run's trace must not be taken for this one's.
        epoch.inspect(|_| _ = std::fs::remove_file(&path));
        let transit_bytes = agree_on_transit_bytes(comm, settings, budget)?;
        let arena = Arena::new(
            settings.memory_bytes.saturating_sub(budget.fixed_bytes),
            transit_bytes,
            settings.memory_bytes,
            &settings.head_start,
        )?;
        let near_ranks = if arena.has_transit() { &comm.near_ranks[..] } else { &[] };
        Ok(Self {
            settings,
            arena,
            loose_nodes: budget.loose_nodes(settings, comm.near_ranks.len()),
            workers: (0..settings.threads)
                .map(|thread| {
                    let recorder = Recorder::new(epoch, thread);
                    Worker::new(settings, near_ranks, comm.is_one_node, recorder)
                })
                .collect(),
            driver: Driver::new(settings, budget.staging_bytes(settings), Recorder::new(epoch, 0)),
            trace: epoch
                .map(|_| TraceWriter::create(path, comm.ranks, settings.threads as u32))
                .transpose()?,
        })
    }

    /// That of the thread that drives the transport.
    pub(crate) fn recorder(&mut self) -> &mut Recorder {
        &mut self.driver.recorder
    }

    /// Writes the spans so far, and turns the recorders to `slice`.
    fn flush(&mut self, slice: usize) -> Result<(), Error> {
        let workers = self.workers.iter_mut().map(|worker| &mut worker.recorder);
        for recorder in workers.chain([&mut self.driver.recorder]) {
            self.trace.iter_mut().try_for_each(|trace| trace.append(&recorder.spans))?;
            recorder.spans.clear();
            recorder.slice = slice as u8;
        }
        Ok(())
    }

    /// Starts on a slice, with all ranks.
    pub(crate) fn enter(&mut self, comm: &mut Communicator<'_>, slice: usize) -> Result<(), Error> {
        self.flush(slice).and_then(|()| self.recorder().align(comm))
    }

    pub(crate) fn finish_trace(&mut self) -> Result<(), Error> {
        self.flush(0)?;
        Ok(self.trace.take().map_or(Ok(()), TraceWriter::finish)?)
    }

    /// Runs all threads through the slice of `local`.
    pub(crate) fn run(
        &mut self,
        comm: &mut Communicator<'_>,
        local: &LocalSlice,
        source: Source<'_>,
        spool: Option<&Spool>,
        report: &mut dyn FnMut(f64) -> Result<(), Error>,
    ) -> Result<Findings, Error> {
        self.enter(comm, local.slice())?;
        let keeps = self.settings.keeps(local.slice());
        let start_ns = self.recorder().now();
        let Self { settings, ref arena, loose_nodes, .. } = *self;
        let setting = Setting { settings, arena, local, source, keeps, loose_nodes, spool };
        let scheduler = &Scheduler::new(setting, comm.rank, comm.ranks, comm.waker.clone());
        let [own, others @ ..] = &mut self.workers[..] else { unreachable!("a rank has a thread") };
        let outcome = std::thread::scope(|scope| {
            let _sends_workers_home = OnDrop(|| scheduler.stop());
            for worker in others {
                let work = move || {
                    let panicked = || scheduler.fail(Error::Broken("a worker has panicked".into()));
                    let _wakes_the_driver =
                        OnDrop(|| std::thread::panicking().then(panicked).unwrap_or_default());
                    worker.run(scheduler).unwrap_or_else(|error| scheduler.fail(error));
                };
                std::thread::Builder::new().spawn_scoped(scope, work).map_err(Error::no_thread)?;
            }
            self.driver.run(comm, scheduler, own, report)
        });
        self.driver.recorder.record(Activity::Slice, start_ns, Span::default());
        let findings = self.workers.iter_mut().map(|worker| std::mem::take(&mut worker.findings));
        outcome.map(|()| findings.fold(Findings::default(), Findings::merge))
    }

    pub(crate) fn waited_for_files(&mut self, time: Duration) {
        self.driver.traffic.files += time * self.workers.len() as u32;
    }

    pub(crate) fn effort(&self) -> Effort {
        self.workers.iter().map(|worker| worker.times).chain([self.driver.traffic]).sum()
    }
}

/// Runs a closure when it is dropped, also in a panic.
struct OnDrop<F: FnMut()>(F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        self.0();
    }
}

#[cfg(test)]
mod tests {
    use fabric_backends::{Group, Options, Transport};

    use super::*;

    /// The transits of two near ranks with so many MiB, in MiB.
    fn transits(memories: [u64; 2]) -> Vec<u64> {
        let mut options = Options::default();
        options.ranks = Some(2);
        let job = fabric_backends::run(&options, |port| {
            let mut settings = Settings::new("90094444".parse().unwrap(), "unused".into());
            settings.memory_bytes = memories[port.info().address.rank as usize] << 20;
            let team = Group::new(port, 0..2)?;
            let comm = &mut Communicator::new(port, team, &settings)?;
            agree_on_transit_bytes(comm, &settings, &Budget::default()).map(|bytes| bytes >> 20)
        });
        job.unwrap()
    }

    #[test]
    fn no_rank_has_a_larger_transit_than_its_poorest_peer_can_afford() {
        assert_eq!(transits([3000, 3000]), [256, 256]);
        assert_eq!(transits([3000, 120]), [40, 40]);
        assert_eq!(transits([30, 3000]), [0, 0]);
    }
}
