//! A solve, slice by slice.

use std::time::{Duration, Instant};

use crossbeam::channel::{Sender, bounded};
use fabric_transport::{Collective, Config, Transport};
use pentago_files::{Draft, FileError, Folder};
use pentago_game::{Section, Wins};

use crate::arena::Arena;
use crate::block::MAX_BLOCK_BYTES;
use crate::driver::Driver;
use crate::flow::{Flow, Setting, Source};
use crate::partition::Partition;
use crate::preflight::{self, Plan};
use crate::results::{Findings, Results};
use crate::saving::Spool;
use crate::share::Share;
use crate::worker::Worker;
use crate::{Error, Progress, Settings, Summary, Times, memory, talk};

/// Saving a node takes about this many times as long as computing it, for the estimate of time left.
const SAVING_COST: u64 = 20;

/// Sets the limits that [`solve`] needs of its transport.
pub fn configure(config: &mut Config) {
    config.ports = 1;
    config.delivery_bytes = MAX_BLOCK_BYTES;
}

/// The files of a slice, for rank 0 to finish while the next slice is computed.
type Writing = (Option<[Draft; 2]>, Results);

struct Solver<'a> {
    settings: &'a Settings,
    plan: &'a Plan,
    folder: &'a Folder,
    arena: Arena,
    workers: Vec<Worker>,
    driver: Driver,
}

/// Solves `settings.root` with all ranks of `port`, which was opened as [`configure`] asks. Every rank
/// calls this, with the same settings but for its threads, memory and kernel.
pub fn solve(
    port: &mut impl Transport,
    settings: &Settings,
    observe: &mut dyn FnMut(Progress),
) -> Result<Summary, Error> {
    let start = Instant::now();
    let (plan, folder) = preflight::check(port, settings)?;
    let mut solver = Solver {
        settings,
        plan: &plan,
        folder: &folder,
        arena: Arena::new(settings.memory_bytes - plan.budget.fixed_bytes, settings.memory_bytes),
        workers: (0..settings.threads).map(|_| Worker::new(settings)).collect(),
        driver: Driver::new(settings, plan.budget.staging_bytes),
    };
    let root = std::thread::scope(|scope| {
        let (sender, receiver) = bounded::<Writing>(plan.sections.len());
        let scribe = scope.spawn(|| {
            receiver.into_iter().try_for_each(|(drafts, results)| {
                drafts.into_iter().flatten().rev().try_for_each(Draft::finish)?;
                results.write(&folder)
            })
        });
        let root = solver.all_slices(port, sender, observe);
        let join = || scribe.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        // If the scribe has failed, that is why the solve stopped.
        let written: Result<(), FileError> =
            if root.is_ok() { talk::while_polling(port, join)? } else { join() };
        written?;
        root
    })?;
    solver.summary(port, root, start.elapsed())
}

impl Solver<'_> {
    fn nodes(&self, slice: usize) -> u64 {
        self.plan.sections[slice].iter().map(|section| section.nodes()).sum()
    }

    fn cost(&self, slice: usize) -> u64 {
        self.nodes(slice) * if self.settings.saves(slice) { SAVING_COST } else { 1 }
    }

    fn share(&self, port: &impl Transport, slice: usize) -> Share {
        let Settings { schedule, key, .. } = *self.settings;
        let partition =
            Partition::new(&self.plan.sections[slice], port.info().ranks, schedule, key);
        Share::new(partition, port.info().address.rank)
    }

    fn all_slices(
        &mut self,
        port: &mut impl Transport,
        scribe: Sender<Writing>,
        observe: &mut dyn FnMut(Progress),
    ) -> Result<Option<(Section, Wins)>, Error> {
        let (settings, plan, rank) = (self.settings, self.plan, port.info().address.rank);
        let slices = || plan.slices.clone().rev();
        observe(Progress::Planned {
            slices: plan.slices.clone(),
            nodes: slices().map(|slice| self.nodes(slice)).sum(),
            saved_nodes: slices()
                .filter(|&slice| settings.saves(slice))
                .map(|slice| self.nodes(slice))
                .sum(),
            memory_bytes: plan.budget.needed_bytes(),
        });

        let top = plan.slices.end() + 1;
        let (mut above, source) =
            (self.share(port, top), plan.restart.as_ref().map_or(Source::Nothing, Source::File));
        let mut loading = |_| observe(Progress::Working { slice: top, fraction: 0.0 });
        let loaded = self.one_slice(port, &above, source, None, &mut loading);
        preflight::agree(port, loaded?.map_err(|damage| damage.to_string()))?;

        let (total, mut done, mut root) =
            (slices().map(|slice| self.cost(slice)).sum::<u64>() as f64, 0.0, None);
        for slice in slices() {
            let (start, sections, cost) =
                (Instant::now(), &plan.sections[slice], self.cost(slice) as f64);
            let share = self.share(port, slice);
            let spool = settings
                .saves(slice)
                .then(|| Spool::new(self.folder, rank, sections))
                .transpose()?;
            let mut report =
                |part| observe(Progress::Working { slice, fraction: (done + part * cost) / total });
            let findings =
                self.one_slice(port, &share, Source::Slice(&above), spool.as_ref(), &mut report)??;
            (above, done) = (share, done + cost);

            let saved = spool.map(|spool| {
                spool.complete(port, self.folder, sections, settings.level, &findings.blobs)
            });
            let (saved_bytes, drafts) = saved.transpose()?.unzip();
            if let Some(results) = Results::gather(port, sections, settings.samples, &findings)? {
                root = Some(results.counts[0]).filter(|_| slice == settings.root.stones());
                scribe
                    .send((drafts.flatten(), results))
                    .map_err(|_| Error::Broken("the writer has stopped".into()))?;
            }
            let (sections, nodes) = (sections.len(), self.nodes(slice));
            observe(Progress::Solved {
                slice,
                sections,
                nodes,
                elapsed: start.elapsed(),
                saved_bytes,
            });
        }
        Ok(root)
    }

    /// Runs all threads through one slice. The inner error is damage in the restart file, after which
    /// the ranks are still in step.
    fn one_slice(
        &mut self,
        port: &mut impl Transport,
        share: &Share,
        source: Source<'_>,
        spool: Option<&Spool>,
        report: &mut dyn FnMut(f64),
    ) -> Result<Result<Findings, FileError>, Error> {
        let keeps = share.partition.layouts[0].section.stones() > *self.plan.slices.start();
        let setting =
            Setting { settings: self.settings, arena: &self.arena, share, source, keeps, spool };
        let flow = &Flow::new(setting, port.info().address.rank, port.info().ranks, port.waker());
        let [own, others @ ..] = &mut self.workers[..] else { unreachable!("a rank has a thread") };
        let outcome = std::thread::scope(|scope| {
            let _sends_workers_home = OnDrop(|| flow.stop());
            for worker in others {
                let work = move || {
                    let panicked = || flow.fail(Error::Broken("a worker has panicked".into()));
                    let _wakes_the_driver =
                        OnDrop(|| std::thread::panicking().then(panicked).unwrap_or_default());
                    worker.run(flow).unwrap_or_else(|error| flow.fail(error));
                };
                let spawned = std::thread::Builder::new().spawn_scoped(scope, work);
                spawned
                    .map_err(|error| Error::Broken(format!("cannot start a worker: {error}")))?;
            }
            self.driver.run(port, flow, own, report)
        });
        match (outcome, source) {
            (Err(Error::File(damage)), Source::File(_)) => {
                talk::exchange::<u8>(port, []).map(|_| Err(damage))
            }
            (outcome, _) => {
                let findings =
                    self.workers.iter_mut().map(|worker| std::mem::take(&mut worker.findings));
                outcome.map(|()| Ok(findings.fold(Findings::default(), Findings::merge)))
            }
        }
    }

    fn summary(
        &self,
        port: &mut impl Transport,
        root: Option<(Section, Wins)>,
        elapsed: Duration,
    ) -> Result<Summary, Error> {
        let mut own = Times::default();
        self.workers.iter().for_each(|worker| own += worker.times);
        let micros =
            [own.input, own.compute, own.files, own.messages].map(|time| time.as_micros() as u64);
        let micros = talk::collect(port, Collective::Sum, &micros)?;
        let [input, compute, files, messages] =
            [0, 1, 2, 3].map(|i| Duration::from_micros(micros[i]));
        let traffic = &self.driver.traffic;
        let own =
            [self.settings.threads as u64, traffic.requests, traffic.deliveries, traffic.bytes];
        let sums = talk::collect(port, Collective::Sum, &own)?;
        let peak = talk::collect(port, Collective::Max, &[memory::peak_bytes().unwrap_or(0)])?[0];
        Ok(Summary {
            root,
            nodes: self.plan.slices.clone().map(|slice| self.nodes(slice)).sum(),
            elapsed,
            threads: sums[0],
            times: Times { input, compute, files, messages },
            requests: sums[1],
            deliveries: sums[2],
            sent_bytes: sums[3],
            peak_memory_bytes: (peak > 0).then_some(peak),
        })
    }
}

/// Runs a closure when it is dropped, also in a panic.
struct OnDrop<F: FnMut()>(F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        self.0();
    }
}
