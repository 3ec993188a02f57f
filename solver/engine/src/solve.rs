//! A solve, slice by slice.

use std::sync::Arc;
use std::time::Instant;

use fabric_transport::{Collective, Config, Transport};
use pentago_files::{Activity, Entry, Folder, Span};

use crate::block::MAX_BLOCK_BYTES;
use crate::checkpoint::{self, Timer, Verdict};
use crate::crew::Crew;
use crate::flow::Source;
use crate::partition::Partition;
use crate::post::Post;
use crate::preflight::{self, Plan};
use crate::results::Results;
use crate::resume::Start;
use crate::saving::{Spool, Written};
use crate::scribe::Scribe;
use crate::share::Share;
use crate::{Effort, Error, Progress, Settings, Stop, Summary, forecast, memory};

/// Sets the limits that [`solve`] needs of its transport.
pub fn configure(config: &mut Config) {
    config.ports = 1;
    config.delivery_bytes = MAX_BLOCK_BYTES;
    // The thread that polls also computes and writes files, and a write can stall for minutes.
    config.progress_thread = true;
}

/// Solves `settings.root` with all ranks of `port`, which was opened as [`configure`] asks. Every rank
/// calls this, with the same settings but for its threads, memory, kernel and limits.
pub fn solve(
    port: &mut impl Transport,
    settings: &Settings,
    observe: &mut dyn FnMut(Progress),
) -> Result<Summary, Error> {
    let start = Instant::now();
    let post = &mut Post::new(port, settings)?;
    let (plan, folder) = preflight::check(post, settings)?;
    let (crew, scribe) =
        (Crew::new(settings, &plan, &folder, post)?, Scribe::new(post.is_simulated));
    let mut solver =
        Solver { settings, plan: &plan, folder: folder.into(), post, crew, scribe, observe };
    let mut solved = solver.all_slices();
    if matches!(solved, Err(Error::Stopped(_))) {
        solved = solver.scribe.wait().and(solved);
    }
    // A trace is kept however the solve ends, since that is when it is wanted most.
    let traced = solver.crew.finish_trace();
    solved.and(traced).and_then(|()| solver.summary(start))
}

struct Solver<'a, 'port> {
    settings: &'a Settings,
    plan: &'a Plan,
    folder: Arc<Folder>,
    post: &'a mut Post<'port>,
    crew: Crew<'a>,
    scribe: Scribe,
    observe: &'a mut dyn FnMut(Progress),
}

impl Solver<'_, '_> {
    fn nodes(&self, slice: usize) -> u64 {
        self.plan.sections[slice].iter().map(|section| section.nodes()).sum()
    }

    fn partition(&self, slice: usize) -> Partition {
        Partition::new(
            &self.plan.sections[slice],
            self.post.ranks,
            self.settings.schedule,
            self.settings.key,
        )
    }

    fn announce(&mut self) {
        let (slices, Plan { start, budget, .. }) = (self.plan.slices.clone(), self.plan);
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
    fn load(&mut self) -> Result<Share, Error> {
        let slice = self.plan.slices.end() + 1;
        let (share, start_ns) =
            (Share::new(self.partition(slice), self.post.rank), self.crew.recorder().now());
        if let Start::Checkpoint(_, parts) = self.plan.start {
            self.crew.enter(self.post, slice)?;
            checkpoint::read(self.post, &self.folder, &self.crew.arena, &share, parts)?;
            self.crew.recorder().record(Activity::Checkpoint, start_ns, Span::default());
            return Ok(share);
        }
        let source = self.plan.restart.as_ref().map_or(Source::Nothing, Source::File);
        let mut report = |_| {
            (self.observe)(Progress::Working { slice, fraction: 0.0 });
            Ok(())
        };
        let loaded = Error::file_apart(
            self.crew.run(self.post, &share, source, None, &mut report).map(drop),
        )?;
        // A rank that finds damage in the file still ends the phase, so that all can refuse in step.
        if loaded.is_err() {
            self.post.finish(&mut |_, _| Ok(()))?;
        }
        self.post.agree(loaded).map(|()| share)
    }

    fn all_slices(&mut self) -> Result<(), Error> {
        self.announce();
        if self.plan.start == Start::Done {
            return Ok(());
        }
        let (settings, plan, mut timer) =
            (self.settings, self.plan, Timer::new(self.settings, self.post.now()));
        let costs: Vec<_> = (0..=*plan.slices.end())
            .map(|slice| forecast::core_seconds(settings, &self.partition(slice)))
            .collect();
        let (total, mut done) = (costs[plan.slices.clone()].iter().sum::<f64>(), 0.0);
        let mut above = self.load()?;
        for slice in plan.slices.clone().rev() {
            let start = self.post.now();
            above = self.one_slice(slice, above, &|part| (done + part * costs[slice]) / total)?;
            done += costs[slice];
            if slice == *plan.slices.start() {
                if settings.keeps(slice) {
                    self.checkpoint(&above, &mut timer)?;
                }
                break;
            }
            timer.solved(self.post.now() - start, costs[slice]);
            let next_bytes =
                memory::offer_bytes(settings.codec, plan.sections[slice - 1].iter().copied())
                    / u64::from(self.post.ranks);
            let own = timer.verdict(
                self.post.now(),
                self.post.deadline(),
                (costs[slice - 1], next_bytes),
            );
            let verdict = self.post.collect(Collective::Max, &[own as u64])?[0];
            if verdict >= Verdict::Checkpoint as u64 {
                self.checkpoint(&above, &mut timer)?;
            }
            if verdict == Verdict::CheckpointAndStop as u64 {
                return Err(Error::Stopped(Stop::TimeLimit));
            }
        }
        self.crew.recorder().align(self.post)
    }

    /// Computes a slice, and starts writing its files. `fraction` turns a part of it into a part of the solve.
    fn one_slice(
        &mut self,
        slice: usize,
        above: Share,
        fraction: &dyn Fn(f64) -> f64,
    ) -> Result<Share, Error> {
        let (start, settings, sections) =
            (Instant::now(), self.settings, &self.plan.sections[slice]);
        let share = Share::new(self.partition(slice), self.post.rank);
        // A checkpoint whose slice is computed again has lost its results, and would be in the way of the new one.
        if self.post.rank == 0 {
            self.folder.remove_checkpoint(slice)?;
        }
        let spool = settings
            .saves(slice)
            .then(|| Spool::new(&self.folder, self.post.rank, sections))
            .transpose()?;
        let mut report = |part| {
            (self.observe)(Progress::Working { slice, fraction: fraction(part) });
            self.scribe.check()
        };
        let findings =
            self.crew.run(self.post, &share, Source::Slice(&above), spool.as_ref(), &mut report)?;

        let start_ns = self.crew.recorder().now();
        let saved = spool.map(|spool| {
            spool.complete(self.post, &self.folder, sections, settings.level, &findings.blobs)
        });
        let (saved_bytes, written) = saved.transpose()?.unzip();
        if let Some(results) = Results::gather(self.post, sections, settings.samples, &findings)? {
            let folder = self.folder.clone();
            self.scribe.write(move || {
                folder.check_lock()?;
                written.flatten().map_or(Ok(()), Written::publish)?;
                results.write(&folder)
            })?;
        }
        self.crew.recorder().record(Activity::Results, start_ns, Span::default());
        let (sections, nodes, elapsed) = (sections.len(), self.nodes(slice), start.elapsed());
        (self.observe)(Progress::Solved { slice, sections, nodes, elapsed, saved_bytes });
        Ok(share)
    }

    /// A checkpoint gets its name only after the results before it, and the last one goes only after that.
    fn checkpoint(&mut self, share: &Share, timer: &mut Timer) -> Result<(), Error> {
        let (slice, start, start_ns) = (share.slice(), self.post.now(), self.crew.recorder().now());
        let bytes = checkpoint::write(self.post, &self.folder, self.settings.root, share)?;
        if self.post.rank == 0 {
            self.scribe.wait()?;
            self.folder.commit_checkpoint(slice)?;
            let folder = self.folder.clone();
            self.scribe.write(move || folder.remove_checkpoints_above(slice))?;
        }
        let now = self.post.now();
        timer.written([start, now], bytes / u64::from(self.post.ranks));
        self.crew.waited_for_files(now - start);
        self.crew.recorder().record(Activity::Checkpoint, start_ns, Span::default());
        (self.observe)(Progress::Checkpointed { slice, bytes, elapsed: now - start });
        Ok(())
    }

    fn summary(&mut self, start: Instant) -> Result<Summary, Error> {
        let (last, mut root) = (self.settings.last_slice(), None);
        if self.post.rank == 0 {
            self.scribe.wait()?;
            // A solve that stops early, at a slice that is not saved, can only be taken further from a checkpoint.
            if last == self.settings.root.stones() || self.settings.saves(last) {
                self.folder.remove_checkpoints_above(last)?;
            }
            let counts = pentago_files::read_counts(&self.folder.file(Entry::Counts, last))?;
            root = counts.first().copied().filter(|_| last == self.settings.root.stones());
        }
        let own =
            Effort { peak_memory_bytes: memory::peak_bytes().unwrap_or(0), ..self.crew.effort() };
        let record = |rank: u32| -> [u64; 10] {
            std::array::from_fn(|i| if i == 0 { rank.into() } else { own.encode()[i - 1] })
        };
        let mut records = self.post.exchange([(0, record(self.post.rank))])?;
        // No rank may leave while a vote is open.
        self.post.collect(Collective::Barrier, &[])?;
        records.sort_unstable();
        let efforts = records.into_iter().map(|[_, effort @ ..]| Effort::decode(effort));
        let efforts = efforts.chain((self.post.rank > 0).then_some(own)).collect();
        let nodes = self.plan.slices.clone().map(|slice| self.nodes(slice)).sum();
        Ok(Summary { root, nodes, elapsed: start.elapsed(), efforts })
    }
}
