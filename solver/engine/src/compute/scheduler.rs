//! What the threads of a rank share while they solve one slice.
//!
//! A line is ready when all its partial results are in. Whichever thread brings the last one queues it, and
//! ready lines go before fresh ones, which keeps partial results few. A rank that is alone needs nothing more,
//! and its workers fetch their own input. Among several ranks, the driver fetches it ahead of them.

use std::ops::Deref;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicUsize, Ordering};

use crossbeam::channel::{Receiver, Sender, unbounded};
use crossbeam::queue::SegQueue;
use crossbeam::utils::CachePadded;
use fabric_transport::{Shared, Waker};
use pentago_files::Activity;
use pentago_game::Pass;

use crate::data::arena::Arena;
use crate::data::local_slice::{BlockId, LocalSlice};
use crate::store::restart::Restart;
use crate::store::results::Sampler;
use crate::store::saving::Spool;
use crate::{Error, Settings, lock};

/// A line for a worker.
pub(crate) struct Task {
    pub(crate) line: usize,
    /// Its input, unless the worker is to read that from this rank's own blocks.
    pub(crate) inputs: Option<Vec<Option<Shared>>>,
    /// What it takes of the driver's budget.
    pub(crate) staged_bytes: usize,
}

/// A partial result for another rank, and the line that made it.
pub(crate) struct Departure {
    pub(crate) line: usize,
    pub(crate) id: BlockId,
    pub(crate) packed: Shared,
}

/// Lines in the order of their sections, and how many of them have been taken.
struct FreshLines {
    lines: Vec<usize>,
    taken: CachePadded<AtomicUsize>,
}

impl FreshLines {
    fn new(lines: Vec<usize>) -> Self {
        Self { lines, taken: CachePadded::default() }
    }

    fn take_if(&self, is_allowed: impl Fn(usize) -> bool) -> Option<usize> {
        let advance = |taken: usize| is_allowed(*self.lines.get(taken)?).then_some(taken + 1);
        let taken = self.taken.fetch_update(Ordering::Relaxed, Ordering::Relaxed, advance).ok()?;
        Some(self.lines[taken])
    }
}

/// Where a slice's blocks come from.
#[derive(Clone, Copy)]
pub(crate) enum Source<'a> {
    /// Full boards.
    Nothing,
    /// The slice above.
    Slice(&'a LocalSlice),
    File(&'a Restart),
}

pub(crate) struct Scheduler<'a> {
    setting: Setting<'a>,
    pub(crate) sampler: Sampler,
    pub(crate) rank: u32,
    alone: bool,
    /// For each section of the slice above, how many stages of this slice read it.
    readers: Vec<u32>,
    /// The lines that wait for no partial result. Those of sections that are shared with other ranks go first, so that nobody waits
    /// for them at the end.
    fresh_shared: FreshLines,
    fresh_own: FreshLines,
    /// Among several ranks, the bytes of the partial results that wait here: for each section, and in all.
    partial_bytes: Vec<AtomicUsize>,
    all_partial_bytes: CachePadded<AtomicUsize>,
    /// Lines that have their partial results, for the driver to fetch their input.
    ready: SegQueue<usize>,
    /// `None` sends a worker home.
    tasks: (Sender<Option<Task>>, Receiver<Option<Task>>),
    pub(crate) outgoing: SegQueue<Departure>,
    /// What the driver last saw holding lines up, as an `Activity`.
    pub(crate) hold_up: AtomicU8,
    pub(crate) staged_bytes: CachePadded<AtomicUsize>,
    lines: usize,
    lines_left: CachePadded<AtomicUsize>,
    stopped: AtomicBool,
    error: Mutex<Option<Error>>,
    waker: Waker,
}

/// What a [`Scheduler`] is made from.
pub(crate) struct Setting<'a> {
    pub(crate) settings: &'a Settings,
    pub(crate) arena: &'a Arena,
    pub(crate) local: &'a LocalSlice,
    pub(crate) source: Source<'a>,
    /// Whether a later slice will read this one.
    pub(crate) keeps: bool,
    /// For [`waits_loosely`](crate::data::partition::Layout::waits_loosely).
    pub(crate) loose_nodes: u64,
    pub(crate) spool: Option<&'a Spool>,
}

impl<'a> Deref for Scheduler<'a> {
    type Target = Setting<'a>;

    fn deref(&self) -> &Setting<'a> {
        &self.setting
    }
}

impl<'a> Scheduler<'a> {
    pub(crate) fn new(setting: Setting<'a>, rank: u32, ranks: u32, waker: Waker) -> Self {
        let Setting { settings, local, source, .. } = setting;
        let mut readers = Vec::new();
        if let Source::Slice(above) = source {
            readers.resize(above.partition.layouts.len(), 0);
            let children = local
                .partition
                .layouts
                .iter()
                .flat_map(|l| (0..4).filter_map(|q| l.section.child(q)));
            children
                .filter_map(|child| above.partition.find(child))
                .for_each(|child| readers[child] += 1);
        }

        // A file holds finished blocks, so only the lines that keep them have work.
        let loading = matches!(source, Source::File(_));
        let head = |line: usize| local.lines[line].head;
        let is_fresh = |&line: &usize| {
            head(line).stage == if loading { local.layout(head(line)).last_stage() } else { 0 }
        };
        let fresh: Vec<_> = (0..local.lines.len()).filter(is_fresh).collect();
        let lines = if loading { fresh.len() } else { local.lines.len() };
        let mut own = vec![0; local.partition.layouts.len()];
        fresh.iter().for_each(|&line| own[head(line).section] += 1);
        let (fresh_own, fresh_shared) = fresh
            .iter()
            .partition(|&&line| own[head(line).section] == local.layout(head(line)).lines(0));

        let samples = if matches!(source, Source::Slice(_)) { settings.samples } else { 0 };
        Self {
            setting,
            sampler: Sampler::new(local, samples),
            rank,
            alone: ranks == 1 || !matches!(source, Source::Slice(_)),
            readers,
            fresh_shared: FreshLines::new(fresh_shared),
            fresh_own: FreshLines::new(fresh_own),
            partial_bytes: own.iter().map(|_| AtomicUsize::new(0)).collect(),
            all_partial_bytes: CachePadded::default(),
            ready: SegQueue::new(),
            tasks: unbounded(),
            outgoing: SegQueue::new(),
            hold_up: (Activity::AwaitPartials as u8).into(),
            staged_bytes: CachePadded::default(),
            lines,
            lines_left: AtomicUsize::new(lines).into(),
            stopped: AtomicBool::new(false),
            error: Mutex::new(None),
            waker,
        }
    }

    /// The moves of a line, unless it is loaded or its boards are full.
    pub(crate) fn pass(&self, line: usize) -> Option<Pass> {
        let head = self.local.lines[line].head;
        let layout = self.local.layout(head);
        Pass::new(layout.section, layout.stages[head.stage].axis)
            .filter(|_| matches!(self.source, Source::Slice(_)))
    }

    /// The slice above, and the places in it of the blocks that a line reads.
    pub(crate) fn inputs(
        &self,
        line: usize,
    ) -> Option<(&'a LocalSlice, impl Iterator<Item = BlockId> + Clone + use<>)> {
        let (Source::Slice(above), pass) = (self.source, self.pass(line)?) else { return None };
        let head = self.local.lines[line].head;
        let section = above.partition.find(pass.child())?;
        let child = &above.partition.layouts[section];
        let axis = self.local.layout(head).stages[head.stage].axis;
        let first =
            BlockId { section, stage: child.last_stage(), block: pass.to_child(head.block) };
        let axis = pass.child_axis(axis);
        let ids = (0..child.blocks.shape()[axis]).map(move |step| {
            let mut id = first;
            id.block[axis] = step;
            id
        });
        Some((above, ids))
    }

    /// One reading of a block of the slice above, if this rank has it.
    pub(crate) fn read(&self, id: BlockId) -> Option<Shared> {
        let Source::Slice(above) = self.source else { return None };
        above.read(id, *self.readers.get(id.section)?)
    }

    /// The next line that waits for no partial result, of a section up to `last_section`.
    fn take_fresh(&self, last_section: usize) -> Option<usize> {
        let is_allowed = |line: usize| self.local.lines[line].head.section <= last_section;
        self.fresh_shared.take_if(is_allowed).or_else(|| self.fresh_own.take_if(is_allowed))
    }

    /// The next line whose input the driver should fetch. No section after `last_section` is started.
    pub(crate) fn next_to_stage(&self, last_section: usize) -> Option<usize> {
        if self.alone { None } else { self.ready.pop().or_else(|| self.take_fresh(last_section)) }
    }

    pub(crate) fn queue(&self, task: Task) {
        // `self` holds a receiver, so this cannot fail.
        _ = self.tasks.0.send(Some(task));
    }

    /// The next task. With `wait`, `None` means that the slice is over.
    pub(crate) fn next_task(&self, wait: bool) -> Option<Task> {
        if self.is_stopped() {
            return None;
        }
        let fresh = || {
            self.alone.then(|| self.take_fresh(usize::MAX))?.map(|line| Task {
                line,
                inputs: None,
                staged_bytes: 0,
            })
        };
        match self.tasks.1.try_recv() {
            Ok(task) => task,
            Err(_) => fresh().or_else(|| wait.then(|| self.tasks.1.recv().ok())??),
        }
    }

    /// Keeps a partial result for one of this rank's lines.
    pub(crate) fn partial(&self, id: BlockId, packed: Shared) -> Result<(), Error> {
        if !self.alone {
            let of_section = self
                .partial_bytes
                .get(id.section)
                .ok_or_else(|| Error::stray("a partial result"))?;
            of_section.fetch_add(packed.len(), Ordering::Relaxed);
            self.all_partial_bytes.fetch_add(packed.len(), Ordering::Relaxed);
        }
        match self.local.partial(id, packed).ok_or_else(|| Error::stray("a partial result"))? {
            (line, true) if self.alone => self.queue(Task { line, inputs: None, staged_bytes: 0 }),
            (line, true) => self.ready.push(line),
            (_, false) => {}
        }
        Ok(())
    }

    /// The partial result of a line's block, as the line starts.
    pub(crate) fn take_partial(&self, line: usize, step: usize) -> Option<Shared> {
        let packed = self.local.take_partial(line, step)?;
        if !self.alone {
            self.partial_bytes[self.local.lines[line].head.section]
                .fetch_sub(packed.len(), Ordering::Relaxed);
            self.all_partial_bytes.fetch_sub(packed.len(), Ordering::Relaxed);
        }
        Some(packed)
    }

    pub(crate) fn waiting_partial_bytes(&self) -> usize {
        self.all_partial_bytes.load(Ordering::Relaxed)
    }

    /// The first section of which a partial result waits here.
    pub(crate) fn oldest_waiting_section(&self) -> Option<usize> {
        self.partial_bytes.iter().position(|bytes| bytes.load(Ordering::Relaxed) > 0)
    }

    pub(crate) fn line_done(&self, staged_bytes: usize) {
        if staged_bytes > 0 {
            self.staged_bytes.fetch_sub(staged_bytes, Ordering::Relaxed);
        }
        self.lines_left.fetch_sub(1, Ordering::Release);
        self.waker.wake();
    }

    pub(crate) fn lines_done(&self) -> usize {
        self.lines - self.lines_left.load(Ordering::Relaxed)
    }

    /// Why a thread finds no work.
    pub(crate) fn idleness(&self) -> Activity {
        let hold_up = Activity::from_repr(self.hold_up.load(Ordering::Relaxed));
        hold_up
            .filter(|_| self.lines - self.lines_done() >= self.settings.threads)
            .unwrap_or(Activity::AwaitEnd)
    }

    pub(crate) fn is_done(&self) -> bool {
        self.lines_left.load(Ordering::Acquire) == 0
    }

    pub(crate) fn fraction_done(&self) -> f64 {
        self.lines_done() as f64 / self.lines.max(1) as f64
    }

    /// Sends the workers home. The driver takes no task after this.
    pub(crate) fn stop(&self) {
        self.stopped.store(true, Ordering::Relaxed);
        (1..self.settings.threads).for_each(|_| _ = self.tasks.0.send(None));
    }

    pub(crate) fn is_stopped(&self) -> bool {
        self.stopped.load(Ordering::Relaxed)
    }

    pub(crate) fn fail(&self, error: Error) {
        lock(&self.error).get_or_insert(error);
        self.stopped.store(true, Ordering::Release);
        self.waker.wake();
    }

    /// The error of a worker, if one has failed.
    pub(crate) fn check(&self) -> Result<(), Error> {
        if self.stopped.load(Ordering::Acquire)
            && let Some(error) = lock(&self.error).take()
        {
            return Err(error);
        }
        Ok(())
    }
}
