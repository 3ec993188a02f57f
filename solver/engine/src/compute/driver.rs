//! The thread that drives the transport: it serves blocks, fetches input and moves partial results.
//!
//! Between polls it computes like any worker, a few cells at a time, so it costs no core. It takes every partial result that arrives, and
//! lets a line fetch only if all of its input fits the budget, so ranks cannot deadlock on memory.

use std::collections::HashMap;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use fabric_transport::{Buffer, Event, Lease, Payload, Pending, Request, RequestId, Shared};
use pentago_files::{Activity, Span};
use pentago_game::{CELL_SIDE, Cell};

use crate::comm::communicator::Communicator;
use crate::comm::trace::Recorder;
use crate::compute::leases::{self, Reading};
use crate::compute::outbox::{Outbox, PendingSend, Sent, Wanted};
use crate::compute::scheduler::{Scheduler, Source, Task};
use crate::compute::throttle::{NOTICE_TAG, Throttle};
use crate::compute::worker::Worker;
use crate::data::arena::Cursor;
use crate::data::block::{self, Builder, PackedCell, Packer};
use crate::data::local_slice::BlockId;
use crate::{Effort, Error, Input, Settings};

/// The least that a line is charged beyond the input that it fetches. It bounds how many small or local lines are queued ahead of
/// those that become ready later.
const LINE_BYTES: usize = 512 << 10;
/// What a longer line is charged for each node, since its partial results will take memory too.
const NODE_BYTES: usize = 16;
const REPORT_EVERY: Duration = Duration::from_millis(100);
/// How long the driver computes before the next poll: after one that has found something, and after one that has not. Most steps
/// are shorter.
const BUSY_SPELL: Duration = Duration::from_micros(100);
const QUIET_SPELL: Duration = Duration::from_micros(400);

/// What a trace says of a message.
fn about(line: usize, block: u64, peer: u32, bytes: usize) -> Span {
    Span { line: line as u32, block, peer, bytes: bytes as u32, ..Span::default() }
}

/// Takes a step, and more until that time, unless a line ends. Returns `false` if there is no work.
fn compute(scheduler: &Scheduler<'_>, worker: &mut Worker, until: Instant) -> Result<bool, Error> {
    let lines_done = scheduler.lines_done();
    while worker.step(scheduler, false)? {
        if scheduler.lines_done() != lines_done || Instant::now() >= until {
            return Ok(true);
        }
    }
    Ok(false)
}

/// A line that lacks some of its input.
struct Fetching {
    task: Task,
    missing: usize,
}

pub(crate) struct Driver {
    /// The most bytes of input that lines may have fetched ahead, and of partial results that have yet to arrive elsewhere.
    budget_bytes: usize,
    /// By line.
    fetching: HashMap<usize, Fetching>,
    asked: HashMap<RequestId, Wanted>,
    leases: HashMap<Reading, Lease>,
    gets: Vec<(Wanted, Pending<Buffer>)>,
    outbox: Outbox,
    /// Whether it is worth trying to send.
    may_send: bool,
    /// The bytes of each partial result that is on its way, by its tag, and their sum.
    departing: HashMap<u64, usize>,
    departing_bytes: usize,
    throttle: Throttle,
    /// The lines of this slice that have been staged.
    staged_lines: usize,
    input_cursor: Cursor,
    /// For partial results that have long to wait, and for those that are soon read.
    partial_cursor: Cursor,
    fleeting_cursor: Cursor,
    packer: Packer,
    builder: Builder,
    cell: Cell,
    pub(crate) traffic: Effort,
    pub(crate) recorder: Recorder,
}

impl Driver {
    pub(crate) fn new(settings: &Settings, budget_bytes: usize, recorder: Recorder) -> Self {
        Self {
            budget_bytes,
            fetching: HashMap::new(),
            asked: HashMap::new(),
            leases: HashMap::new(),
            gets: Vec::new(),
            outbox: Outbox::default(),
            may_send: false,
            departing: HashMap::new(),
            departing_bytes: 0,
            throttle: Throttle::default(),
            staged_lines: 0,
            input_cursor: Cursor::default(),
            partial_cursor: Cursor::default(),
            fleeting_cursor: Cursor::default(),
            packer: Packer::new(settings.kernel),
            builder: Builder::new(),
            cell: Cell::default(),
            traffic: Effort::default(),
            recorder,
        }
    }

    fn enter(
        &mut self,
        comm: &mut Communicator<'_>,
        scheduler: &Scheduler<'_>,
    ) -> Result<(), Error> {
        self.staged_lines = 0;
        self.throttle = Throttle::default();
        if scheduler.settings.input == Input::Get
            && comm.ranks > 1
            && matches!(scheduler.source, Source::Slice(_))
        {
            let (leases, published_bytes) = leases::take_all(comm, scheduler)?;
            self.leases = leases;
            self.traffic.sent_bytes += published_bytes;
        }
        comm.begin()
    }

    /// Works and serves until every rank is done with the slice.
    pub(crate) fn run(
        &mut self,
        comm: &mut Communicator<'_>,
        scheduler: &Scheduler<'_>,
        worker: &mut Worker,
        report: &mut dyn FnMut(f64) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.enter(comm, scheduler)?;
        let mut has_finished = false;
        let mut is_idle = false;
        let mut next_report = Instant::now();
        loop {
            let mut next = if is_idle { comm.poll(REPORT_EVERY)? } else { None };
            let start = Instant::now();
            if next.is_none() {
                next = comm.poll(Duration::ZERO)?;
            }
            let spell = match next {
                // A simulation must not depend on the real clock.
                _ if comm.is_simulated => Duration::ZERO,
                Some(_) => BUSY_SPELL,
                None => QUIET_SPELL,
            };
            while let Some(event) = next {
                if matches!(event, Event::Finished) {
                    worker.end_idleness();
                    return Ok(());
                }
                self.handle(comm, scheduler, event)?;
                next = comm.poll(Duration::ZERO)?;
            }
            scheduler.check()?;
            // A worker queues its partial results before its line is done, so this is read before they are.
            let is_done = scheduler.is_done();
            self.collect_partials(scheduler);
            if self.throttle.is_holding() {
                self.hold_senders(scheduler, None);
            }
            self.stage(comm, scheduler)?;
            self.send(comm)?;
            self.take_gets(comm, scheduler)?;
            if is_done && self.outbox.is_empty() && !has_finished {
                comm.port.finish()?;
                has_finished = true;
            }
            let now = Instant::now();
            worker.times.messages += now - start;
            if now >= next_report {
                next_report = now + REPORT_EVERY;
                report(scheduler.fraction_done())?;
            }
            self.note_hold_up(scheduler);
            is_idle = !compute(scheduler, worker, now + spell)?;
        }
    }

    fn note_hold_up(&self, scheduler: &Scheduler<'_>) {
        if !scheduler.settings.trace {
            return;
        }
        let hold_up = if !self.fetching.is_empty() {
            Activity::AwaitInput
        } else if self.departing_bytes > 0 || self.throttle.last_section() < usize::MAX {
            Activity::AwaitRoom
        } else {
            Activity::AwaitPartials
        };
        scheduler.hold_up.store(hold_up as u8, Ordering::Relaxed);
    }

    fn handle(
        &mut self,
        comm: &mut Communicator<'_>,
        scheduler: &Scheduler<'_>,
        event: Event,
    ) -> Result<(), Error> {
        let start_ns = self.recorder.now();
        match event {
            Event::Request { from, tag, payload, responder, .. } => {
                let packed = scheduler
                    .read(BlockId::from_tag(tag))
                    .ok_or_else(|| Error::stray("a request"))?;
                let about =
                    about(payload.read::<u64>()? as usize, tag, comm.rank_of(from), packed.len());
                self.traffic.sent_bytes += packed.len() as u64;
                comm.port.respond(responder, packed.into())?;
                self.recorder.record(Activity::Serve, start_ns, about);
            }
            Event::Response { id, result, .. } => {
                let payload = result.map_err(fabric_transport::Error::from)?;
                let answer = self.asked.remove(&id).zip(payload.into_shared().ok());
                let (wanted, packed) = answer.ok_or_else(|| Error::stray("an answer"))?;
                self.receive_input(scheduler, wanted, packed);
            }
            Event::Delivery { from, tag: NOTICE_TAG, payload, .. } => {
                self.throttle.receive(comm.rank_of(from), payload.read()?)
            }
            Event::Delivery { from, tag, payload, .. } => {
                let bytes = payload.len();
                let line = self.receive_partial(scheduler, BlockId::from_tag(tag), payload)?;
                self.hold_senders(scheduler, Some(comm.rank_of(from)));
                self.recorder.record(
                    Activity::Arrival,
                    start_ns,
                    about(line, tag, comm.rank_of(from), bytes),
                );
            }
            Event::Acknowledged { tag, .. } => {
                self.departing_bytes -= self.departing.remove(&tag).unwrap_or(0)
            }
            Event::Room { .. } => self.may_send = true,
            _ => {}
        }
        Ok(())
    }

    fn receive_input(&mut self, scheduler: &Scheduler<'_>, wanted: Wanted, packed: Shared) {
        let about = about(wanted.line, wanted.block, wanted.owner, packed.len());
        self.recorder.record(Activity::Response, self.recorder.now(), about);
        let mut fetching = self
            .fetching
            .remove(&wanted.line)
            .expect("a line fetches until its last input has come");
        fetching.task.inputs.get_or_insert_default()[wanted.step] = Some(packed);
        fetching.missing -= 1;
        self.queue_once_whole(scheduler, fetching);
    }

    fn queue_once_whole(&mut self, scheduler: &Scheduler<'_>, fetching: Fetching) {
        if fetching.missing == 0 {
            scheduler.queue(fetching.task);
        } else {
            self.fetching.insert(fetching.task.line, fetching);
        }
    }

    fn take_gets(
        &mut self,
        comm: &mut Communicator<'_>,
        scheduler: &Scheduler<'_>,
    ) -> Result<(), Error> {
        for (wanted, get) in std::mem::take(&mut self.gets) {
            if get.is_ready(comm.port)? {
                self.receive_input(scheduler, wanted, get.wait(comm.port)?.freeze());
            } else {
                self.gets.push((wanted, get));
            }
        }
        Ok(())
    }

    /// Keeps a partial result, and returns the line that it is for. It stays in its sender's transit if it waits loosely. Otherwise
    /// it moves into the arena, compressed.
    fn receive_partial(
        &mut self,
        scheduler: &Scheduler<'_>,
        id: BlockId,
        payload: Payload,
    ) -> Result<usize, Error> {
        let line = scheduler.local.line(id).ok_or_else(|| Error::stray("a partial result"))?;
        let stage_before =
            id.stage.checked_sub(1).ok_or_else(|| Error::stray("a partial result"))?;
        let layout = scheduler.local.layout(id);
        let is_plain = block::is_plain(&payload);
        let may_stay = !is_plain && layout.waits_loosely(stage_before, scheduler.loose_nodes);
        if may_stay && payload.is_mapped() {
            let kept = payload.into_shared().expect("a mapped payload lies in a pool");
            return scheduler.partial(id, kept).map(|()| line);
        }
        let packed = &payload[..];
        if is_plain {
            let block = layout.blocks.extent(id.block);
            self.builder.start(block, Some(scheduler.settings.codec));
            for (index, extent) in block.grid(CELL_SIDE).extents().enumerate() {
                let cell = self.cell.shape(extent.len);
                self.packer.unpack(&PackedCell::new(packed, index), None, cell)?;
                self.packer.pack(&mut self.builder, index, cell);
            }
        }
        let packed = if is_plain { self.builder.finish() } else { packed };
        let kept = if layout.is_soon_read(stage_before) {
            self.fleeting_cursor.copy(scheduler.arena, packed)?
        } else {
            self.partial_cursor.put_away(scheduler.arena, scheduler.settings.kernel, packed)?
        };
        scheduler.partial(id, kept).map(|()| line)
    }

    /// Holds back or lets go of the ranks that send partial results here, of which `sender` has just sent one.
    fn hold_senders(&mut self, scheduler: &Scheduler<'_>, sender: Option<u32>) {
        let waiting_bytes = scheduler.waiting_partial_bytes();
        self.traffic.peak_partial_bytes = self.traffic.peak_partial_bytes.max(waiting_bytes as u64);
        // Senders are held from half of the free memory, down to a quarter.
        let free_bytes = scheduler.arena.free_bytes(4 * waiting_bytes);
        let limit_bytes = scheduler.settings.partial_limit_bytes.min(free_bytes / 2);
        let is_pressed = self.throttle.is_pressed(waiting_bytes, limit_bytes);
        let section = if is_pressed { scheduler.oldest_waiting_section() } else { None };
        for (rank, notice) in self.throttle.hold(section, sender) {
            self.enqueue(rank, PendingSend::Notice(notice));
        }
    }

    fn enqueue(&mut self, rank: u32, pending: PendingSend) {
        self.outbox.push(rank, pending);
        self.may_send = true;
    }

    fn collect_partials(&mut self, scheduler: &Scheduler<'_>) {
        while let Some(departure) = scheduler.outgoing.pop() {
            self.departing.insert(departure.id.tag(), departure.packed.len());
            self.departing_bytes += departure.packed.len();
            self.enqueue(scheduler.local.rank(departure.id), PendingSend::Partial(departure));
        }
    }

    fn may_stage(&self, scheduler: &Scheduler<'_>) -> bool {
        scheduler.staged_bytes.load(Ordering::Relaxed) + self.departing_bytes < self.budget_bytes
            && self.fetching.len() < scheduler.settings.gather_limit
            && self.staged_lines.saturating_sub(scheduler.lines_done())
                < scheduler.settings.line_limit
    }

    /// Starts fetching for as many lines as the budget allows.
    fn stage(
        &mut self,
        comm: &mut Communicator<'_>,
        scheduler: &Scheduler<'_>,
    ) -> Result<(), Error> {
        while self.may_stage(scheduler)
            && let Some(line) = scheduler.next_to_stage(self.throttle.last_section())
        {
            let Some((above, ids)) = scheduler.inputs(line) else { continue };
            let mut inputs = Vec::new();
            let mut staged_bytes = LINE_BYTES.max(NODE_BYTES * scheduler.local.nodes_of(line));
            let mut missing = 0;
            for (step, id) in ids.enumerate() {
                let owner = above.rank(id);
                if owner == scheduler.rank {
                    inputs.push(scheduler.read(id));
                    continue;
                }
                let most_bytes = block::max_bytes(above.layout(id).blocks.extent(id.block));
                staged_bytes += self.fetch(
                    comm,
                    scheduler,
                    Wanted { line, step, block: id.tag(), owner },
                    most_bytes,
                )?;
                missing += 1;
                inputs.push(None);
            }
            self.staged_lines += 1;
            scheduler.staged_bytes.fetch_add(staged_bytes, Ordering::Relaxed);
            self.queue_once_whole(
                scheduler,
                Fetching { task: Task { line, inputs: Some(inputs), staged_bytes }, missing },
            );
        }
        Ok(())
    }

    /// Starts a get of a block, or else queues a request for it. Returns the memory that it takes.
    fn fetch(
        &mut self,
        comm: &mut Communicator<'_>,
        scheduler: &Scheduler<'_>,
        wanted: Wanted,
        most_bytes: usize,
    ) -> Result<usize, Error> {
        self.traffic.requests += 1;
        let Some(lease) =
            self.leases.remove(&Reading { line: wanted.line as u32, step: wanted.step as u32 })
        else {
            // The payload only joins the two ends in a trace.
            let request = Request::new(Payload::of(&(wanted.line as u64)))
                .tag(wanted.block)
                .answer_into(self.input_cursor.allocate(scheduler.arena, most_bytes)?);
            self.enqueue(wanted.owner, PendingSend::Request(wanted, request));
            return Ok(most_bytes);
        };
        let start_ns = self.recorder.now();
        let buffer = self.input_cursor.allocate(scheduler.arena, lease.len())?;
        self.gets.push((wanted, lease.start_get(comm.port, 0, buffer)?));
        self.recorder.record(
            Activity::Request,
            start_ns,
            about(wanted.line, wanted.block, wanted.owner, lease.len()),
        );
        Ok(lease.len())
    }

    fn send(&mut self, comm: &mut Communicator<'_>) -> Result<(), Error> {
        if !std::mem::take(&mut self.may_send) {
            return Ok(());
        }
        let mut start_ns = self.recorder.now();
        self.outbox.send(comm, |sent| {
            match sent {
                Sent::Request(wanted, id) => {
                    self.asked.insert(id, wanted);
                    let about = about(wanted.line, wanted.block, wanted.owner, size_of::<u64>());
                    self.recorder.record(Activity::Request, start_ns, about);
                }
                Sent::Partial(rank, departure) => {
                    self.traffic.deliveries += 1;
                    self.traffic.sent_bytes += departure.packed.len() as u64;
                    let about =
                        about(departure.line, departure.id.tag(), rank, departure.packed.len());
                    self.recorder.record(Activity::Deliver, start_ns, about);
                }
            }
            start_ns = self.recorder.now();
        })
    }
}
