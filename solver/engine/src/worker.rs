//! Computing one line, in steps short enough for the driver to poll between them.

use std::time::Instant;

use fabric_transport::Shared;
use pentago_files::{Activity, Compressor, Span};
use pentago_game::{BLOCK_SIDE, CELL_SIDE, Cell, Extent, Finisher, Grid, Kernel, Node, Pass, Tile};

use crate::arena::Cursor;
use crate::block::{BLOCK_NODES, Builder, Packer, Row, packed_cell};
use crate::flow::{Flow, Source, Task};
use crate::preflight::Restart;
use crate::results::Findings;
use crate::share::Place;
use crate::trace::Recorder;
use crate::{Deliveries, Effort, Error, Settings};

/// The most blocks in a line.
pub(crate) const LINE_BLOCKS: usize = 420usize.div_ceil(BLOCK_SIDE);

/// One block of the line in hand.
struct Output {
    place: Place,
    cells: Grid,
    carry: Option<Shared>,
}

/// The line in hand.
struct Job {
    line: usize,
    start_ns: u64,
    staged_bytes: usize,
    axis: usize,
    pass: Option<Pass>,
    is_last_stage: bool,
    /// The cells of the first block that start a tile.
    tiles: Grid,
    /// One for each tile, or for each block if they are loaded; then one for each block to save.
    steps: [usize; 2],
    step: usize,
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
    /// For each output: its offers or carry, and its values if they are to be saved.
    builders: Vec<[Builder; 2]>,
    /// For carries, for offers, and for carries that leave, whose segments are soon free and still warm.
    cursors: [Cursor; 3],
    compressor: Compressor,
    pub(crate) findings: Findings,
    pub(crate) times: Effort,
    pub(crate) recorder: Recorder,
    /// Since when the thread has had no work, and why.
    idle: Option<(u64, Activity)>,
}

impl Worker {
    pub(crate) fn new(settings: &Settings, recorder: Recorder) -> Self {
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
            cursors: Default::default(),
            compressor: Compressor::new(settings.level),
            findings: Findings::default(),
            times: Effort { threads: 1, ..Effort::default() },
            recorder,
            idle: None,
        }
    }

    /// Works until the slice is over.
    pub(crate) fn run(&mut self, flow: &Flow<'_>) -> Result<(), Error> {
        while self.step(flow, false)? || !flow.is_stopped() && self.step(flow, true)? {}
        self.end_idleness();
        Ok(())
    }

    pub(crate) fn end_idleness(&mut self) {
        if let Some((start_ns, cause)) = self.idle.take() {
            self.recorder.record(cause, start_ns, Span::default());
        }
    }

    /// Does one step of the line in hand, or of the next. Returns whether there was one.
    pub(crate) fn step(&mut self, flow: &Flow<'_>, wait: bool) -> Result<bool, Error> {
        let job =
            self.job.take().or_else(|| flow.next_task(wait).map(|task| self.begin(flow, task)));
        let Some(mut job) = job else {
            // A wait that has come to have another cause is a new one.
            let cause = flow.idleness();
            if self.idle.is_none_or(|(_, before)| before != cause) {
                self.end_idleness();
                self.idle = Some((self.recorder.now(), cause));
            }
            return Ok(false);
        };
        let (start, [computing, saving]) = (Instant::now(), job.steps);
        match (job.step.checked_sub(computing), flow.source) {
            (None, Source::File(restart)) => {
                self.load(flow, restart, job.step)?;
                self.times.files += start.elapsed();
            }
            (None, _) => {
                let tile = job.tiles.piece(job.step);
                self.fill_tile(&job, tile)?;
                let filled = Instant::now();
                self.compute_tile(flow, &job, tile)?;
                self.times.input += filled - start;
                self.times.compute += filled.elapsed();
            }
            (Some(output), _) => {
                self.save(flow, output)?;
                self.times.files += start.elapsed();
            }
        }
        job.step += 1;
        if job.step == computing {
            let start = Instant::now();
            self.hand_over(flow, &job)?;
            self.times.compute += start.elapsed();
        }
        if job.step == computing + saving {
            self.recorder.record(
                Activity::Line,
                job.start_ns,
                Span {
                    line: job.line as u32,
                    block: self.outputs[0].place.tag(),
                    ..Span::default()
                },
            );
            flow.line_done(job.staged_bytes);
        } else {
            self.job = Some(job);
        }
        Ok(true)
    }

    fn begin(&mut self, flow: &Flow<'_>, Task { line, inputs, staged_bytes }: Task) -> Job {
        self.end_idleness();
        let (share, head) = (flow.share, flow.share.lines[line].head);
        let layout = share.layout(head);
        let (axis, is_last_stage) =
            (layout.stages[head.stage].axis, head.stage == layout.last_stage());
        match inputs {
            Some(inputs) => self.inputs = inputs,
            None => self.inputs.extend(
                flow.inputs(line).into_iter().flat_map(|i| i.1).map(|place| flow.read(place)),
            ),
        }

        self.outputs.clear();
        for (step, place) in share.places(line).enumerate() {
            if self.builders.len() == step {
                self.builders.push([Builder::new(), Builder::new()]);
            }
            let (block, [offers, values]) =
                (layout.blocks.extent(place.block), &mut self.builders[step]);
            let is_sent = || {
                !is_last_stage && share.rank(Place { stage: place.stage + 1, ..place }) != flow.rank
            };
            let is_plain = flow.settings.deliveries == Deliveries::Plain && is_sent();
            offers.start(block, (!is_plain).then_some(flow.settings.codec));
            if flow.spool.is_some() {
                values.start(block, Some(crate::Codec::Vector));
            }
            self.outputs.push(Output {
                place,
                cells: block.grid(CELL_SIDE),
                carry: share.take_carry(line, step),
            });
        }
        if is_last_stage {
            self.finisher.aim(layout.section);
        }

        let (mut face, blocks) = (layout.blocks.extent(head.block), self.outputs.len());
        face.len[axis] = 1;
        let tiles = face.grid(CELL_SIDE);
        let computing = if matches!(flow.source, Source::File(_)) { blocks } else { tiles.count() };
        let saving = if is_last_stage && flow.spool.is_some() { blocks } else { 0 };
        Job {
            line,
            start_ns: self.recorder.now(),
            staged_bytes,
            axis,
            pass: flow.pass(line),
            is_last_stage,
            tiles,
            steps: [computing, saving],
            step: 0,
        }
    }

    /// Unpacks the input for the cells in line with cell `tile` of the first block.
    fn fill_tile(&mut self, job: &Job, tile: [usize; 4]) -> Result<(), Error> {
        let Some(pass) = &job.pass else { return Ok(()) };
        let first = self.outputs[0].cells.extent(tile);
        self.tile.aim(pass, first);
        let (axis, first) = (
            pass.child_axis(job.axis),
            Extent { start: pass.to_child(first.start), len: pass.to_child(first.len) },
        );
        let row = Row::new(pass.child().shape(), axis, first);
        let input =
            |block: usize| self.inputs.get(block).and_then(Option::as_deref).unwrap_or_default();
        let mut cells = row.cells().peekable();
        while let Some((block, index, extent)) = cells.next() {
            let upcoming =
                cells.peek().map_or(&[][..], |&(block, index, _)| packed_cell(input(block), index));
            let cell = self.cell.shape(extent.len);
            self.packer.unpack(input(block), index, upcoming, cell)?;
            self.kernel.spread(&mut self.tile, extent.start[axis], cell);
        }
        Ok(())
    }

    fn compute_tile(&mut self, flow: &Flow<'_>, job: &Job, tile: [usize; 4]) -> Result<(), Error> {
        let shape = flow.share.layout(self.outputs[0].place).shape;
        let mut cells =
            Row::new(shape, job.axis, self.outputs[0].cells.extent(tile)).cells().peekable();
        while let Some((output, index, extent)) = cells.next() {
            let carry = |output: usize| self.outputs[output].carry.as_deref();
            let cell = self.cell.shape(extent.len);
            if let Some(packed) = carry(output) {
                let upcoming = cells
                    .peek()
                    .and_then(|&(output, index, _)| Some(packed_cell(carry(output)?, index)));
                self.packer.unpack(packed, index, upcoming.unwrap_or_default(), cell)?;
            }
            match job.pass {
                Some(_) => self.kernel.gather(
                    &self.tile,
                    extent.start[job.axis],
                    cell,
                    carry(output).is_some(),
                ),
                None => cell.fill(Finisher::NO_MOVES),
            }
            if job.is_last_stage {
                self.finish_cell(flow, output, index, extent);
            } else {
                self.packer.pack(&mut self.builders[output][0], index, cell);
            }
        }
        Ok(())
    }

    /// Takes the cell in hand from the OR of its moves to its offers, counts, samples and values.
    fn finish_cell(&mut self, flow: &Flow<'_>, output: usize, index: usize, extent: Extent) {
        let (section, [offers, saved]) =
            (self.outputs[output].place.section, &mut self.builders[output]);
        let (cell, values) = (self.cell.shape(extent.len), self.values.shape(extent.len));
        let samples = flow.sampler.within(section, extent);
        let wanted = flow.spool.is_some() || !samples.is_empty();
        let wins =
            self.kernel.finish(&mut self.finisher, extent, cell, wanted.then_some(&mut values[..]));
        self.findings.count(section, wins);
        samples.iter().for_each(|sample| self.findings.sample(section, sample, extent, values));
        if flow.keeps {
            self.packer.pack(offers, index, cell);
        }
        if flow.spool.is_some() {
            self.packer.pack(saved, index, values);
        }
    }

    /// Moves the line's blocks into the arena: to stay, or to be carried to their next stage.
    fn hand_over(&mut self, flow: &Flow<'_>, job: &Job) -> Result<(), Error> {
        self.inputs.clear();
        for (step, (output, [built, _])) in self.outputs.iter_mut().zip(&self.builders).enumerate()
        {
            output.carry = None;
            if job.is_last_stage && !flow.keeps {
                continue;
            }
            let next = Place { stage: output.place.stage + 1, ..output.place };
            let mut copy = |cursor: usize| self.cursors[cursor].copy(flow.arena, built.finish());
            if job.is_last_stage {
                flow.share.store(job.line, step, copy(1)?);
            } else if flow.share.rank(next) == flow.rank {
                flow.carry(next, copy(0)?)?;
            } else {
                flow.outgoing.push((job.line, next, copy(2)?));
            }
        }
        Ok(())
    }

    /// The extent of an output, with `block` sized to hold it in row-major order.
    fn whole_block(&mut self, flow: &Flow<'_>, output: usize) -> Extent {
        let place = self.outputs[output].place;
        let block = flow.share.layout(place).blocks.extent(place.block);
        self.block.resize(BLOCK_NODES, Node::default());
        block
    }

    fn load(&mut self, flow: &Flow<'_>, restart: &Restart, output: usize) -> Result<(), Error> {
        let block = self.whole_block(flow, output);
        restart.read(flow.share, self.outputs[output].place, &mut self.block[..block.nodes()])?;
        for (index, extent) in self.outputs[output].cells.extents().enumerate() {
            for (row, at) in
                self.cell.shape(extent.len).chunks_mut(extent.len[3]).zip(extent.rows())
            {
                for (node, &values) in row.iter_mut().zip(&self.block[block.offset(at)..]) {
                    *node = self.finisher.moves_for(values);
                }
            }
            self.finish_cell(flow, output, index, extent);
        }
        Ok(())
    }

    fn save(&mut self, flow: &Flow<'_>, output: usize) -> Result<(), Error> {
        let (block, Output { place, cells, .. }) =
            (self.whole_block(flow, output), &self.outputs[output]);
        for (index, extent) in cells.extents().enumerate() {
            let cell = self.cell.shape(extent.len);
            self.packer.unpack(self.builders[output][1].finish(), index, &[], cell)?;
            for (row, at) in cell.chunks(extent.len[3]).zip(extent.rows()) {
                self.block[block.offset(at)..][..row.len()].copy_from_slice(row);
            }
        }
        let values = &self.block[..block.nodes()];
        if let Some(spool) = flow.spool {
            let blob = spool.append(size_of_val(values), self.compressor.block(values))?;
            self.findings.saved(
                place.section,
                flow.share.layout(*place).blocks.index(place.block),
                blob,
            );
        }
        Ok(())
    }
}
