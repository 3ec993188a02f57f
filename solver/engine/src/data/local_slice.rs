//! This rank's lines of one slice, and the blocks that it holds for them.

use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering};

use fabric_transport::Shared;

use crate::data::partition::{Layout, Partition};
use crate::lock;

/// A block at one stage of its section. It names the block in a message's tag.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct BlockId {
    pub(crate) section: usize,
    pub(crate) stage: usize,
    pub(crate) block: [usize; 4],
}

impl BlockId {
    /// Bits 56 and up stay zero.
    pub(crate) fn tag(self) -> u64 {
        let block = u32::from_le_bytes(self.block.map(|coordinate| coordinate as u8));
        u64::from(block) | (self.stage as u64) << 32 | (self.section as u64) << 40
    }

    pub(crate) fn from_tag(tag: u64) -> Self {
        let block = (tag as u32).to_le_bytes().map(usize::from);
        Self { section: (tag >> 40) as u16 as usize, stage: (tag >> 32) as u8 as usize, block }
    }
}

pub(crate) struct Line {
    /// Its first block.
    pub(crate) head: BlockId,
    first_slot: usize,
    /// Blocks that the stage before has yet to hand over.
    missing: AtomicU32,
}

/// A block's partial result until its line starts. After a last stage, its offers until their last reader.
#[derive(Default)]
struct Slot {
    packed: Option<Shared>,
    reads: u32,
}

/// Consecutive line numbers of a stage, and where they start in [`LocalSlice::lines`].
type Run = (Range<usize>, usize);

pub(crate) struct LocalSlice {
    pub(crate) partition: Partition,
    /// By section, stage and number.
    pub(crate) lines: Vec<Line>,
    /// For each section and stage.
    runs: Vec<[Vec<Run>; 4]>,
    slots: Vec<Mutex<Slot>>,
}

impl LocalSlice {
    pub(crate) fn new(partition: Partition, rank: u32) -> Self {
        let mut lines = Vec::new();
        let mut slots = 0;
        let mut runs = vec![<[Vec<_>; 4]>::default(); partition.layouts.len()];
        for (section, layout) in partition.layouts.iter().enumerate() {
            for (stage, runs) in runs[section][..layout.stages.len()].iter_mut().enumerate() {
                let blocks = layout.blocks_a_line(stage);
                for run in partition.lines_of(rank, section, stage) {
                    runs.push((run.clone(), lines.len()));
                    for block in run.map(|line| layout.first_block(stage, line)) {
                        let missing = AtomicU32::new(if stage == 0 { 0 } else { blocks as u32 });
                        lines.push(Line {
                            head: BlockId { section, stage, block },
                            first_slot: slots,
                            missing,
                        });
                        slots += blocks;
                    }
                }
            }
        }
        Self { partition, lines, runs, slots: (0..slots).map(|_| Mutex::default()).collect() }
    }

    pub(crate) fn slice(&self) -> usize {
        self.partition.slice().unwrap_or_default()
    }

    pub(crate) fn layout(&self, id: BlockId) -> &Layout {
        &self.partition.layouts[id.section]
    }

    /// The places of a line's blocks.
    pub(crate) fn ids(&self, line: usize) -> impl Iterator<Item = BlockId> + use<> {
        let head = self.lines[line].head;
        let axis = self.layout(head).stages[head.stage].axis;
        let blocks = self.layout(head).blocks_a_line(head.stage);
        (0..blocks).map(move |step| {
            let mut id = head;
            id.block[axis] = step;
            id
        })
    }

    pub(crate) fn nodes_of(&self, line: usize) -> usize {
        self.ids(line).map(|id| self.layout(id).blocks.extent(id.block).nodes()).sum()
    }

    pub(crate) fn rank(&self, id: BlockId) -> u32 {
        self.partition.rank(id.section, id.stage, id.block)
    }

    /// The line through `id` and the block's slot, if the place exists and is this rank's.
    fn locate(&self, id: BlockId) -> Option<(usize, &Mutex<Slot>)> {
        let layout = self.partition.layouts.get(id.section)?;
        let axis = layout.stages.get(id.stage)?.axis;
        if id.block.iter().zip(layout.blocks.shape()).any(|(&at, len)| at >= len) {
            return None;
        }
        let number = layout.line_of(id.stage, id.block);
        let runs = &self.runs[id.section][id.stage];
        let (run, first) = runs.get(runs.partition_point(|(run, _)| run.end <= number))?;
        let line = first + number.checked_sub(run.start)?;
        Some((line, &self.slots[self.lines[line].first_slot + id.block[axis]]))
    }

    /// The line through `id`, if that is this rank's.
    pub(crate) fn line(&self, id: BlockId) -> Option<usize> {
        Some(self.locate(id)?.0)
    }

    /// Keeps a block's offers, if it is this rank's.
    pub(crate) fn keep(&self, id: BlockId, packed: Shared) -> Option<()> {
        lock(self.locate(id)?.1).packed = Some(packed);
        Some(())
    }

    /// The blocks that this rank keeps, with their offers if it has them.
    pub(crate) fn kept(&self) -> impl Iterator<Item = (BlockId, Option<Shared>)> {
        let is_last =
            |(_, line): &(usize, &Line)| line.head.stage == self.layout(line.head).last_stage();
        self.lines.iter().enumerate().filter(is_last).flat_map(|(number, line)| {
            self.ids(number)
                .zip(&self.slots[line.first_slot..])
                .map(|(id, slot)| (id, lock(slot).packed.clone()))
        })
    }

    /// Keeps a block's partial result. Returns its line, and whether that now has all its partial results.
    pub(crate) fn partial(&self, id: BlockId, packed: Shared) -> Option<(usize, bool)> {
        let (line, slot) = self.locate(id)?;
        lock(slot).packed = Some(packed);
        Some((line, self.lines[line].missing.fetch_sub(1, Ordering::AcqRel) == 1))
    }

    /// The partial result of a line's block.
    pub(crate) fn take_partial(&self, line: usize, step: usize) -> Option<Shared> {
        lock(&self.slots[self.lines[line].first_slot + step]).packed.take()
    }

    /// Keeps the offers of a line's block.
    pub(crate) fn store(&self, line: usize, step: usize, packed: Shared) {
        lock(&self.slots[self.lines[line].first_slot + step]).packed = Some(packed);
    }

    /// A block's offers, for one of its `readers`. The last takes them away.
    pub(crate) fn read(&self, id: BlockId, readers: u32) -> Option<Shared> {
        let mut slot = lock(self.locate(id)?.1);
        slot.reads += 1;
        if slot.reads == readers { slot.packed.take() } else { slot.packed.clone() }
    }
}
