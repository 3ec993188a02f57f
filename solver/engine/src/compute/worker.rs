//! Computing one line, in steps short enough for the driver to poll between them.

use std::ops::Range;
use std::time::Instant;

use fabric_transport::Shared;
use pentago_files::{Activity, Compressor, Span};
use pentago_game::{CELL_SIDE, Cell, Extent, Finisher, Grid, Kernel, Node, Pass, Tile};

use crate::comm::trace::Recorder;
use crate::compute::scheduler::{Departure, Scheduler, Source, Task};
use crate::data::arena::Cursor;
use crate::data::block::{BLOCK_NODES, Builder, CELLS_A_STEP, PackedCell, Packer, Row};
use crate::data::local_slice::BlockId;
use crate::store::restart::Restart;
use crate::store::results::{Draw, Findings};
use crate::{Deliveries, Effort, Error, Settings};

/// Where a block goes from its line.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Destination {
    /// It is finished, and stays here as offers.
    Store,
    /// Its next stage is at this rank, at one that reads this rank's transit, or at any other.
    Here,
    Near,
    Far,
}

/// One block of the line in hand.
struct Output {
    id: BlockId,
    destination: Destination,
    cells: Grid,
    samples: Vec<Draw>,
}

/// The line in hand.
struct Job {
    line: usize,
    start_ns: u64,
    staged_bytes: usize,
    axis: usize,
    pass: Option<Pass>,
    is_last_stage: bool,
    /// For each output, its partial result from the stage before.
    partials: Vec<Option<Shared>>,
    /// The cells of the first block that start a tile.
    tiles: Grid,
    /// The cells that fill a tile, and those that are computed from it.
    cells: [usize; 2],
    /// One for each tile, or for each block if they are loaded; then one for each block to save.
    parts: [usize; 2],
    part: usize,
    /// How many of both kinds of cell are done, of the tile in hand.
    cells_done: usize,
}

/// One thread's scratch space, and what it has found.
pub(crate) struct Worker {
    kernel: Kernel,
    packer: Packer,
    job: Option<Job>,
    inputs: Vec<Option<Shared>>,
    outputs: Vec<Output>,
    tile: Tile,
    finisher: Finisher,
    cell: Cell,
    values: Cell,
    block: Vec<Node>,
    /// For each output: its offers or partial result, and its values if they are to be saved.
    builders: Vec<[Builder; 2]>,
    finished_cursor: Cursor,
    partial_cursor: Cursor,
    /// For partial results that leave or are soon read, whose segments are soon free.
    fleeting_cursor: Cursor,
    /// The same two in the transit, for the partial results of near ranks.
    near_partial_cursor: Cursor,
    near_fleeting_cursor: Cursor,
    near_ranks: Vec<u32>,
    is_one_node: bool,
    compressor: Compressor,
    pub(crate) findings: Findings,
    pub(crate) times: Effort,
    pub(crate) recorder: Recorder,
    /// Since when the thread has had no work, and why.
    idle: Option<(u64, Activity)>,
}

impl Worker {
    pub(crate) fn new(
        settings: &Settings,
        near_ranks: &[u32],
        is_one_node: bool,
        recorder: Recorder,
    ) -> Self {
        Self {
            kernel: settings.kernel,
            packer: Packer::new(settings.kernel),
            job: None,
            inputs: Vec::new(),
            outputs: Vec::new(),
            tile: Tile::default(),
            finisher: Finisher::new(settings.root),
            cell: Cell::default(),
            values: Cell::default(),
            block: Vec::new(),
            builders: Vec::new(),
            finished_cursor: Cursor::default(),
            partial_cursor: Cursor::default(),
            fleeting_cursor: Cursor::default(),
            near_partial_cursor: Cursor::in_transit(),
            near_fleeting_cursor: Cursor::in_transit(),
            near_ranks: near_ranks.into(),
            is_one_node,
            compressor: Compressor::new(settings.level),
            findings: Findings::default(),
            times: Effort { threads: 1, ..Effort::default() },
            recorder,
            idle: None,
        }
    }

    /// Works until the slice is over.
    pub(crate) fn run(&mut self, scheduler: &Scheduler<'_>) -> Result<(), Error> {
        while self.step(scheduler, false)?
            || !scheduler.is_stopped() && self.step(scheduler, true)?
        {}
        self.end_idleness();
        Ok(())
    }

    pub(crate) fn end_idleness(&mut self) {
        if let Some((start_ns, cause)) = self.idle.take() {
            self.recorder.record(cause, start_ns, Span::default());
        }
    }

    /// Does one step of the line in hand, or of the next. Returns whether there was one.
    pub(crate) fn step(&mut self, scheduler: &Scheduler<'_>, wait: bool) -> Result<bool, Error> {
        let job = self
            .job
            .take()
            .or_else(|| scheduler.next_task(wait).map(|task| self.begin(scheduler, task)));
        let Some(mut job) = job else {
            // A wait that has come to have another cause is a new one.
            let cause = scheduler.idleness();
            if self.idle.is_none_or(|(_, before)| before != cause) {
                self.end_idleness();
                self.idle = Some((self.recorder.now(), cause));
            }
            return Ok(false);
        };
        let start = Instant::now();
        let [computing, saving] = job.parts;
        match (job.part.checked_sub(computing), scheduler.source) {
            (None, Source::File(restart)) => {
                self.load(scheduler, restart, job.part)?;
                self.times.files += start.elapsed();
            }
            (None, _) => self.advance_tile(scheduler, &mut job, start)?,
            (Some(output), _) => {
                self.save(scheduler, output)?;
                self.times.files += start.elapsed();
            }
        }
        if job.cells_done > 0 {
            self.job = Some(job);
            return Ok(true);
        }
        job.part += 1;
        if job.part == computing {
            let start = Instant::now();
            job.partials.clear();
            self.hand_over(scheduler, &job)?;
            self.times.compute += start.elapsed();
        }
        if job.part == computing + saving {
            self.recorder.record(
                Activity::Line,
                job.start_ns,
                Span { line: job.line as u32, block: self.outputs[0].id.tag(), ..Span::default() },
            );
            scheduler.line_done(job.staged_bytes);
        } else {
            self.job = Some(job);
        }
        Ok(true)
    }

    fn begin(
        &mut self,
        scheduler: &Scheduler<'_>,
        Task { line, inputs, staged_bytes }: Task,
    ) -> Job {
        self.end_idleness();
        let local = scheduler.local;
        let head = scheduler.local.lines[line].head;
        let layout = local.layout(head);
        let axis = layout.stages[head.stage].axis;
        let is_last_stage = head.stage == layout.last_stage();
        let waits_loosely = layout.waits_loosely(head.stage, scheduler.loose_nodes);
        match inputs {
            Some(inputs) => self.inputs = inputs,
            None => self.inputs.extend(
                scheduler.inputs(line).into_iter().flat_map(|i| i.1).map(|id| scheduler.read(id)),
            ),
        }

        self.outputs.clear();
        for (step, id) in local.ids(line).enumerate() {
            if self.builders.len() == step {
                self.builders.push([Builder::new(), Builder::new()]);
            }
            let block = layout.blocks.extent(id.block);
            let destination = self.destination_of(scheduler, id);
            let [finished, values] = &mut self.builders[step];
            let is_sent = matches!(destination, Destination::Near | Destination::Far);
            let is_plain = scheduler.settings.deliveries == Deliveries::Plain && is_sent;
            finished.start(block, (!is_plain).then_some(scheduler.settings.codec));
            finished.is_quick = match destination {
                Destination::Store => false,
                Destination::Here | Destination::Near => waits_loosely,
                // Between nodes, bytes cost more than packing does.
                Destination::Far => waits_loosely && self.is_one_node,
            };
            if scheduler.spool.is_some() {
                values.is_quick = true;
                values.start(block, Some(crate::Codec::Vector));
            }
            self.outputs.push(Output {
                id,
                destination,
                cells: block.grid(CELL_SIDE),
                samples: scheduler.sampler.within(local, id).into(),
            });
        }
        if is_last_stage {
            self.finisher.aim(layout.section);
            self.finisher.makes_offers = scheduler.keeps;
        }

        let mut face = layout.blocks.extent(head.block);
        let blocks = self.outputs.len();
        face.len[axis] = 1;
        let tiles = face.grid(CELL_SIDE);
        let computing =
            if matches!(scheduler.source, Source::File(_)) { blocks } else { tiles.count() };
        let saving = if is_last_stage && scheduler.spool.is_some() { blocks } else { 0 };
        let pass = scheduler.pass(line);
        let inputs = pass.as_ref().map_or(0, |pass| pass.child().shape()[pass.child_axis(axis)]);
        Job {
            line,
            start_ns: self.recorder.now(),
            staged_bytes,
            axis,
            pass,
            is_last_stage,
            partials: (0..blocks).map(|step| scheduler.take_partial(line, step)).collect(),
            tiles,
            cells: [inputs, layout.shape[axis]].map(|entries| entries.div_ceil(CELL_SIDE)),
            parts: [computing, saving],
            part: 0,
            cells_done: 0,
        }
    }

    fn destination_of(&self, scheduler: &Scheduler<'_>, id: BlockId) -> Destination {
        if id.stage == scheduler.local.layout(id).last_stage() {
            return Destination::Store;
        }
        match scheduler.local.rank(BlockId { stage: id.stage + 1, ..id }) {
            rank if rank == scheduler.rank => Destination::Here,
            rank if self.near_ranks.binary_search(&rank).is_ok() => Destination::Near,
            _ => Destination::Far,
        }
    }

    /// Does the next cells of the tile in hand. Once it is whole, none count as done.
    fn advance_tile(
        &mut self,
        scheduler: &Scheduler<'_>,
        job: &mut Job,
        start: Instant,
    ) -> Result<(), Error> {
        let tile = job.tiles.piece(job.part);
        let [inputs, outputs] = job.cells;
        let first = job.cells_done;
        let end = (first + CELLS_A_STEP).min(inputs + outputs);
        if first < inputs {
            self.fill_tile(job, tile, first..end.min(inputs))?;
        }
        let filled = Instant::now();
        if end > inputs {
            self.compute_tile(scheduler, job, tile, first.saturating_sub(inputs)..end - inputs)?;
        }
        self.times.input += filled - start;
        self.times.compute += filled.elapsed();
        job.cells_done = if end == inputs + outputs { 0 } else { end };
        Ok(())
    }

    /// Unpacks these cells of the input that lies in line with cell `tile` of the first block.
    fn fill_tile(&mut self, job: &Job, tile: [usize; 4], range: Range<usize>) -> Result<(), Error> {
        let Some(pass) = &job.pass else { return Ok(()) };
        let first = self.outputs[0].cells.extent(tile);
        if range.start == 0 {
            self.tile.aim(pass, first);
        }
        let axis = pass.child_axis(job.axis);
        let first = Extent { start: pass.to_child(first.start), len: pass.to_child(first.len) };
        let row = Row::new(pass.child().shape(), axis, first);
        let inputs = row.packed_cells(range.clone(), &self.inputs);
        for (number, step) in range.enumerate() {
            let input =
                inputs.get(number).ok_or_else(|| Error::Broken("a line lacks input".into()))?;
            let cell = self.cell.shape(row.extent(step).len);
            self.packer.unpack(input, inputs.get(number + 1), cell)?;
            self.kernel.spread(&mut self.tile, step * CELL_SIDE, cell);
        }
        Ok(())
    }

    fn compute_tile(
        &mut self,
        scheduler: &Scheduler<'_>,
        job: &Job,
        tile: [usize; 4],
        range: Range<usize>,
    ) -> Result<(), Error> {
        let shape = scheduler.local.layout(self.outputs[0].id).shape;
        let row = Row::new(shape, job.axis, self.outputs[0].cells.extent(tile));
        let partials = row.packed_cells(range.clone(), &job.partials);
        for (number, step) in range.enumerate() {
            let (output, index) = row.place(step).expect("the range lies in the row");
            let extent = row.extent(step);
            let cell = self.cell.shape(extent.len);
            let partial = partials.get(number);
            if let Some(partial) = partial {
                self.packer.unpack(partial, partials.get(number + 1), cell)?;
            }
            let first = step * CELL_SIDE;
            match job.pass {
                Some(_) => self.kernel.gather(&self.tile, first, cell, partial.is_some()),
                None => cell.fill(Finisher::NO_MOVES),
            }
            if job.is_last_stage {
                self.finish_cell(scheduler, output, index, extent);
            } else {
                self.packer.pack(&mut self.builders[output][0], index, cell);
            }
        }
        Ok(())
    }

    /// Takes the cell in hand from the OR of its moves to its offers, counts, samples and values.
    fn finish_cell(
        &mut self,
        scheduler: &Scheduler<'_>,
        output: usize,
        index: usize,
        extent: Extent,
    ) {
        let section = self.outputs[output].id.section;
        let [finished, saved] = &mut self.builders[output];
        let cell = self.cell.shape(extent.len);
        let values = self.values.shape(extent.len);
        let samples = self.outputs[output].samples.iter().filter(|draw| extent.contains(draw.at));
        let wanted = scheduler.spool.is_some() || samples.clone().next().is_some();
        let wins =
            self.kernel.finish(&mut self.finisher, extent, cell, wanted.then_some(&mut values[..]));
        self.findings.count(section, wins);
        samples.for_each(|sample| self.findings.sample(section, sample, extent, values));
        if scheduler.keeps {
            self.packer.pack(finished, index, cell);
        }
        if scheduler.spool.is_some() {
            self.packer.pack(saved, index, values);
        }
    }

    /// Moves the line's blocks into the arena: to stay, or to go on to their next stage.
    fn hand_over(&mut self, scheduler: &Scheduler<'_>, job: &Job) -> Result<(), Error> {
        self.inputs.clear();
        let head = self.outputs[0].id;
        let is_soon_read = scheduler.local.layout(head).is_soon_read(head.stage);
        for (step, (output, [built, _])) in self.outputs.iter().zip(&self.builders).enumerate() {
            let next = BlockId { stage: output.id.stage + 1, ..output.id };
            let put_away =
                |cursor: &mut Cursor| cursor.put_away(scheduler.arena, self.kernel, built.finish());
            let send =
                |packed| scheduler.outgoing.push(Departure { line: job.line, id: next, packed });
            match output.destination {
                Destination::Store if !scheduler.keeps => {}
                Destination::Store => {
                    scheduler.local.store(job.line, step, put_away(&mut self.finished_cursor)?);
                }
                Destination::Here if is_soon_read => {
                    scheduler.partial(next, put_away(&mut self.fleeting_cursor)?)?;
                }
                Destination::Here => {
                    scheduler.partial(next, put_away(&mut self.partial_cursor)?)?
                }
                Destination::Near if is_soon_read => {
                    send(put_away(&mut self.near_fleeting_cursor)?)
                }
                Destination::Near => send(put_away(&mut self.near_partial_cursor)?),
                Destination::Far => send(put_away(&mut self.fleeting_cursor)?),
            }
        }
        Ok(())
    }

    /// The extent of an output, with `block` sized to hold it in row-major order.
    fn whole_block(&mut self, scheduler: &Scheduler<'_>, output: usize) -> Extent {
        let id = self.outputs[output].id;
        let block = scheduler.local.layout(id).blocks.extent(id.block);
        self.block.resize(BLOCK_NODES, Node::default());
        block
    }

    fn load(
        &mut self,
        scheduler: &Scheduler<'_>,
        restart: &Restart,
        output: usize,
    ) -> Result<(), Error> {
        let block = self.whole_block(scheduler, output);
        restart.read(scheduler.local, self.outputs[output].id, &mut self.block[..block.nodes()])?;
        for (index, extent) in self.outputs[output].cells.extents().enumerate() {
            for (row, at) in
                self.cell.shape(extent.len).chunks_mut(extent.len[3]).zip(extent.rows())
            {
                for (node, &values) in row.iter_mut().zip(&self.block[block.offset(at)..]) {
                    *node = self.finisher.moves_for(values);
                }
            }
            self.finish_cell(scheduler, output, index, extent);
        }
        Ok(())
    }

    fn save(&mut self, scheduler: &Scheduler<'_>, output: usize) -> Result<(), Error> {
        let block = self.whole_block(scheduler, output);
        let Output { id, cells, .. } = &self.outputs[output];
        for (index, extent) in cells.extents().enumerate() {
            let cell = self.cell.shape(extent.len);
            let packed = PackedCell::new(self.builders[output][1].finish(), index);
            self.packer.unpack(&packed, None, cell)?;
            for (row, at) in cell.chunks(extent.len[3]).zip(extent.rows()) {
                self.block[block.offset(at)..][..row.len()].copy_from_slice(row);
            }
        }
        let values = &self.block[..block.nodes()];
        if let Some(spool) = scheduler.spool {
            let blob = spool.append(size_of_val(values), self.compressor.block(values))?;
            self.findings.saved(
                id.section,
                scheduler.local.layout(*id).blocks.index(id.block),
                blob,
            );
        }
        Ok(())
    }
}
