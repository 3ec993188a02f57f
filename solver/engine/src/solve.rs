//! A solve, slice by slice.

use std::sync::Arc;
use std::time::Instant;

use fabric_transport::{Config, Group};
use pentago_files::{Activity, Entry, Folder, Span};

use crate::comm::communicator::{Communicator, Port};
use crate::compute::pool::WorkerPool;
use crate::compute::scheduler::Source;
use crate::data::block::MAX_BLOCK_BYTES;
use crate::data::local_slice::LocalSlice;
use crate::data::partition::Partition;
use crate::plan::{forecast, memory};
use crate::preflight::{self, Plan};
use crate::store::background::BackgroundWriter;
use crate::store::checkpoint::{self, Timer, Verdict};
use crate::store::results::Results;
use crate::store::resume::Start;
use crate::store::saving::{Spool, Written};
use crate::{Effort, Error, Progress, Settings, Stop, Summary};

/// Sets the limits that [`solve`](crate::solve) needs of its transport.
pub fn configure(config: &mut Config) {
    config.ports = 1;
    config.delivery_bytes = MAX_BLOCK_BYTES;
    // The thread that polls also computes and writes files, and a write can stall for minutes.
    config.progress_thread = true;
    // The plan has no room for copies of blocks, so a sender waits for a buffer.
    config.kept_bytes = 0;
}

/// One attempt at a solve, by the ranks of `team`.
pub(crate) fn solve_with(
    port: &mut dyn Port,
    team: Group,
    settings: &Settings,
    observe: &mut dyn FnMut(Progress),
) -> Result<Summary, Error> {
    let start = Instant::now();
    let comm = &mut Communicator::new(port, team, settings)?;
    let (plan, folder) = preflight::check(comm, settings)?;
    let pool = WorkerPool::new(
        settings,
        &plan.budget,
        settings.trace && plan.start != Start::Done,
        &folder,
        comm,
    )?;
    let writer = BackgroundWriter::new(comm.is_simulated);
    let mut solver =
        Solver { settings, plan: &plan, folder: folder.into(), comm, pool, writer, observe };
    let mut solved = solver.all_slices();
    if matches!(solved, Err(Error::Stopped(_))) {
        solved = solver.writer.wait().and(solver.comm.close_after_stop()).and(solved);
    }
    // A trace is kept however the solve ends, since that is when it is wanted most.
    let traced = solver.pool.finish_trace();
    solved.and(traced).and_then(|()| solver.summary(start))
}

struct Solver<'a, 'port> {
    settings: &'a Settings,
    plan: &'a Plan,
    folder: Arc<Folder>,
    comm: &'a mut Communicator<'port>,
    pool: WorkerPool<'a>,
    writer: BackgroundWriter,
    observe: &'a mut dyn FnMut(Progress),
}

impl Solver<'_, '_> {
    fn nodes(&self, slice: usize) -> u64 {
        self.plan.sections[slice].iter().map(|section| section.nodes()).sum()
    }

    fn partition(&self, slice: usize) -> Partition {
        Partition::new(
            &self.plan.sections[slice],
            self.comm.ranks,
            self.settings.schedule,
            self.settings.key,
        )
    }

    fn announce(&mut self) {
        let slices = self.plan.slices.clone();
        let Plan { start, budget, .. } = self.plan;
        let planned = Progress::Planned {
            nodes: slices.clone().map(|slice| self.nodes(slice)).sum(),
            saved_nodes: slices
                .clone()
                .filter(|&slice| self.settings.saves(slice))
                .map(|slice| self.nodes(slice))
                .sum(),
            memory_bytes: budget.needed_bytes(),
            resumed: matches!(start, Start::Checkpoint(..) | Start::Saved(_))
                .then(|| slices.end() + 1),
            slices,
        };
        (self.observe)(planned);
    }

    /// The slice above the first one to compute.
    fn load(&mut self) -> Result<LocalSlice, Error> {
        let slice = self.plan.slices.end() + 1;
        let local = LocalSlice::new(self.partition(slice), self.comm.rank);
        let start_ns = self.pool.recorder().now();
        if let Start::Checkpoint(_, parts) = self.plan.start {
            self.pool.enter(self.comm, slice)?;
            checkpoint::read(self.comm, &self.folder, &self.pool.arena, &local, parts)?;
            self.pool.recorder().record(Activity::Checkpoint, start_ns, Span::default());
            return Ok(local);
        }
        let source = self.plan.restart.as_ref().map_or(Source::Nothing, Source::File);
        let mut report = |_| {
            (self.observe)(Progress::Working { slice, fraction: 0.0 });
            Ok(())
        };
        let loaded = Error::file_apart(
            self.pool.run(self.comm, &local, source, None, &mut report).map(drop),
        )?;
        // A rank that finds damage in the file still ends the phase, so that all can refuse in step.
        if loaded.is_err() {
            self.comm.finish(&mut |_, _| Ok(()))?;
        }
        self.comm.agree(loaded).map(|()| local)
    }

    fn all_slices(&mut self) -> Result<(), Error> {
        self.announce();
        if self.plan.start == Start::Done {
            return Ok(());
        }
        let settings = self.settings;
        let plan = self.plan;
        let mut timer = Timer::new(self.settings, self.comm.now());
        let costs: Vec<_> = (0..=*plan.slices.end())
            .map(|slice| forecast::core_seconds(settings, &self.partition(slice)))
            .collect();
        let total = costs[plan.slices.clone()].iter().sum::<f64>();
        let mut done = 0.0;
        let mut above = self.load()?;
        for slice in plan.slices.clone().rev() {
            let start = self.comm.now();
            above = self.one_slice(slice, above, &|part| (done + part * costs[slice]) / total)?;
            done += costs[slice];
            if slice == *plan.slices.start() {
                if settings.keeps(slice) {
                    self.checkpoint(&above, &mut timer)?;
                }
                break;
            }
            timer.solved(self.comm.now() - start, costs[slice]);
            let next_bytes =
                memory::offer_bytes(settings.codec, plan.sections[slice - 1].iter().copied())
                    / u64::from(self.comm.ranks);
            let own = timer.verdict(
                self.comm.now(),
                self.comm.deadline(),
                (costs[slice - 1], next_bytes),
            );
            let verdict = self.comm.max(&[own as u64])?[0];
            if verdict >= Verdict::Checkpoint as u64 {
                self.checkpoint(&above, &mut timer)?;
            }
            if verdict == Verdict::CheckpointAndStop as u64 {
                return Err(Error::Stopped(Stop::TimeLimit));
            }
        }
        self.pool.recorder().align(self.comm)
    }

    /// Computes a slice, and starts writing its files. `fraction` turns a part of it into a part of the solve.
    fn one_slice(
        &mut self,
        slice: usize,
        above: LocalSlice,
        fraction: &dyn Fn(f64) -> f64,
    ) -> Result<LocalSlice, Error> {
        let start = Instant::now();
        let settings = self.settings;
        let sections = &self.plan.sections[slice];
        let local = LocalSlice::new(self.partition(slice), self.comm.rank);
        // A checkpoint whose slice is computed again has lost its results, and would be in the way of the new one.
        if self.comm.rank == 0 {
            self.folder.remove_checkpoint(slice)?;
        }
        let spool = settings
            .saves(slice)
            .then(|| Spool::new(&self.folder, self.comm.rank, sections))
            .transpose()?;
        let mut report = |part| {
            (self.observe)(Progress::Working { slice, fraction: fraction(part) });
            self.writer.check()
        };
        let findings =
            self.pool.run(self.comm, &local, Source::Slice(&above), spool.as_ref(), &mut report)?;

        let start_ns = self.pool.recorder().now();
        let saved = spool.map(|spool| {
            spool.complete(self.comm, &self.folder, sections, settings.level, &findings.blobs)
        });
        let (saved_bytes, written) = saved.transpose()?.unzip();
        if let Some(results) =
            Results::gather(self.comm, &self.folder, sections, settings.samples, &findings)?
        {
            let folder = self.folder.clone();
            self.writer.write(move || {
                folder.check_lock()?;
                written.flatten().map_or(Ok(()), Written::publish)?;
                results.write(&folder)
            })?;
        }
        self.pool.recorder().record(Activity::Results, start_ns, Span::default());
        let sections = sections.len();
        let nodes = self.nodes(slice);
        let elapsed = start.elapsed();
        (self.observe)(Progress::Solved { slice, sections, nodes, elapsed, saved_bytes });
        Ok(local)
    }

    /// A checkpoint gets its name only after the results before it, and the last one goes only after that.
    fn checkpoint(&mut self, local: &LocalSlice, timer: &mut Timer) -> Result<(), Error> {
        let slice = local.slice();
        let start = self.comm.now();
        let start_ns = self.pool.recorder().now();
        let bytes = checkpoint::write(self.comm, &self.folder, self.settings.root, local)?;
        if self.comm.rank == 0 {
            self.writer.wait()?;
            self.folder.commit_checkpoint(slice)?;
            let folder = self.folder.clone();
            self.writer.write(move || folder.remove_checkpoints_above(slice))?;
        }
        let now = self.comm.now();
        timer.written([start, now], bytes / u64::from(self.comm.ranks));
        self.pool.waited_for_files(now - start);
        self.pool.recorder().record(Activity::Checkpoint, start_ns, Span::default());
        (self.observe)(Progress::Checkpointed { slice, bytes, elapsed: now - start });
        Ok(())
    }

    fn summary(&mut self, start: Instant) -> Result<Summary, Error> {
        let last = self.settings.last_slice();
        let mut root = None;
        if self.comm.rank == 0 {
            self.writer.wait()?;
            // A solve that stops early, at a slice that is not saved, can only be taken further from a checkpoint.
            if last == self.settings.root.stones() || self.settings.saves(last) {
                self.folder.remove_checkpoints_above(last)?;
            }
            let counts = pentago_files::read_counts(&self.folder.file(Entry::Counts, last))?;
            root = counts.first().copied().filter(|_| last == self.settings.root.stones());
        }
        let own =
            Effort { peak_memory_bytes: memory::peak_bytes().unwrap_or(0), ..self.pool.effort() };
        // This also leaves no vote open.
        let all = self.comm.gather_at_first(&own.encode())?;
        let efforts = match self.comm.rank {
            0 => all.as_chunks().0.iter().copied().map(Effort::decode).collect(),
            _ => vec![own],
        };
        let nodes = self.plan.slices.clone().map(|slice| self.nodes(slice)).sum();
        Ok(Summary { root, nodes, elapsed: start.elapsed(), efforts })
    }
}
