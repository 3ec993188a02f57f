//! The partition of a slice's lines to ranks, as arithmetic that any rank can do with no table of blocks.
//!
//! Sections lie end to end on a scale of cost, and each stage's lines are spread evenly over their
//! section's stretch. The scale is cut into pieces, which go to the ranks in rounds. Long pieces hold
//! whole planes and even whole sections. Pieces as short as a line scatter them.

use std::ops::Range;

use arrayvec::ArrayVec;
use pentago_game::{BLOCK_SIDE, Grid, Pass, Section};

use crate::{Schedule, mix};

/// Planes are dealt whole if a piece holds this many of the largest, which keeps ranks within 3%.
const PLANES_A_PIECE: u64 = 32;
/// More rounds even out what the costs misjudge, such as how well a section compresses.
const MOST_ROUNDS: u64 = 16;
/// Fewer rounds even out too little, so the slice gets one. A rank then has much of its input itself, since a section
/// lies about as far along its scale as its children did.
const LEAST_ROUNDS: u64 = 4;

const MOST_PIECES_TO_WEIGH: u64 = 1 << 18;

/// The lines of a section along one axis.
#[derive(Clone, Copy)]
pub(crate) struct Stage {
    pub(crate) axis: usize,
    /// The other axes, in the order that numbers the lines. The last is that of the stage's partner in
    /// a plane, if it has one, so a plane's lines are consecutive in both.
    across: [usize; 3],
    paired: bool,
}

/// What a core takes for a node of this section. The terms are fitted to the sections of five solves on AVX2, whose shares of
/// their slices they miss by 2%.
fn half_nanoseconds_a_node(section: Section) -> u64 {
    const FINISHING: u64 = 27;
    // Lopsided quadrants settle a game early, and settled nodes are packed sooner.
    let packing = 23 - 2 * section.lopsidedness() as u64 / 5;
    let stage = |pass: Pass| {
        let reading = if pass.permutes() { 23 } else { 13 };
        packing + reading * pass.child().nodes() / section.nodes()
    };
    FINISHING + (0..4).filter_map(|q| Pass::new(section, q)).map(stage).sum::<u64>()
}

/// One section's place in the partition.
pub(crate) struct Layout {
    pub(crate) section: Section,
    pub(crate) blocks: Grid,
    pub(crate) shape: [usize; 4],
    pub(crate) stages: ArrayVec<Stage, 4>,
    /// Half the cost of a node. Positions count in halves, so that a line's middle is whole.
    half_cost: u64,
    start: u64,
}

impl Layout {
    fn new(section: Section, start: u64) -> Self {
        let shape = section.shape();
        // Long axes come first, which makes planes few and large and leaves the most lines to wait.
        let mut axes = [0, 1, 2, 3];
        axes.sort_by_key(|&q| (section.empty_cells(q) == 0, std::cmp::Reverse(shape[q])));
        // A full board has no moves, and gets one stage that only finishes.
        let open = axes.iter().filter(|&&q| section.empty_cells(q) > 0).count().max(1);
        let stage = |index: usize| {
            let partner = index ^ 1;
            let paired = index ^ 1 < open;
            let mut across: ArrayVec<_, 3> = (0..4).rev().filter(|&other| other != index).collect();
            across.sort_by_key(|&other| paired && other == partner);
            Stage { axis: axes[index], across: [0, 1, 2].map(|i| axes[across[i]]), paired }
        };
        Self {
            section,
            blocks: section.blocks(),
            shape,
            stages: (0..open).map(stage).collect(),
            half_cost: half_nanoseconds_a_node(section),
            start,
        }
    }

    fn end(&self) -> u64 {
        self.start + 2 * self.half_cost * self.section.nodes()
    }

    pub(crate) fn last_stage(&self) -> usize {
        self.stages.len() - 1
    }

    /// Whether a stage's partial results wait only for the rest of their plane, which is too small to matter to memory. Those of
    /// later stages wait for lines that cross all planes of the first.
    pub(crate) fn is_soon_read(&self, stage: usize) -> bool {
        const MOST_NODES: u64 = 1 << 19;
        stage == 0 && self.span(stage, [0; 4], true).1 <= MOST_NODES
    }

    /// Whether a stage's partial results are few enough for time to matter more than memory, given that `loose_nodes` are. They are then
    /// packed quickly, into more bytes, and a near rank leaves them in their sender's transit.
    pub(crate) fn waits_loosely(&self, stage: usize, loose_nodes: u64) -> bool {
        self.is_soon_read(stage) || self.waiting_nodes() <= loose_nodes
    }

    pub(crate) fn lines(&self, stage: usize) -> usize {
        self.blocks.count() / self.blocks_a_line(stage)
    }

    pub(crate) fn blocks_a_line(&self, stage: usize) -> usize {
        self.blocks.shape()[self.stages[stage].axis]
    }

    /// The number of the stage's line that `block` lies in.
    pub(crate) fn line_of(&self, stage: usize, block: [usize; 4]) -> usize {
        self.stages[stage]
            .across
            .iter()
            .fold(0, |line, &q| line * self.blocks.shape()[q] + block[q])
    }

    pub(crate) fn first_block(&self, stage: usize, mut line: usize) -> [usize; 4] {
        let mut block = [0; 4];
        for &q in self.stages[stage].across.iter().rev() {
            (line, block[q]) = (line / self.blocks.shape()[q], line % self.blocks.shape()[q]);
        }
        block
    }

    /// The nodes before the line or the plane that `block` lies in, and those in it.
    fn span(&self, stage: usize, block: [usize; 4], whole_planes: bool) -> (u64, u64) {
        let Stage { across, paired, .. } = self.stages[stage];
        let mut before = 0;
        let mut nodes = self.shape.iter().product::<usize>() as u64;
        for &q in &across[..if whole_planes && paired { 2 } else { 3 }] {
            let first = BLOCK_SIDE * block[q];
            let entry_nodes = nodes / self.shape[q] as u64;
            before += first as u64 * entry_nodes;
            nodes = BLOCK_SIDE.min(self.shape[q] - first) as u64 * entry_nodes;
        }
        (before, nodes)
    }

    /// The middle, on the scale of cost, of the line or the plane that `block` lies in.
    fn position(&self, stage: usize, block: [usize; 4], whole_planes: bool) -> u64 {
        let (before, nodes) = self.span(stage, block, whole_planes);
        self.start + self.half_cost * (2 * before + nodes)
    }

    /// About how long a core takes for a node.
    pub(crate) fn nanoseconds_a_node(&self) -> f64 {
        self.half_cost as f64 / 2.0
    }

    /// The nodes of a stage's lines before `line`.
    fn nodes_before(&self, stage: usize, line: usize) -> u64 {
        if line == self.lines(stage) {
            return self.section.nodes();
        }
        self.span(stage, self.first_block(stage, line), false).0
    }

    /// The nodes whose partial results all wait for the last stage at once, on a rank that is alone.
    pub(crate) fn waiting_nodes(&self) -> u64 {
        let is_open = |q| self.stages.len() > 1 && self.stages.iter().any(|stage| stage.axis == q);
        (0..4)
            .map(|q| if is_open(q) { self.shape[q] } else { self.shape[q].min(BLOCK_SIDE) } as u64)
            .product()
    }

    /// The nodes of the largest line, or plane, of any stage.
    pub(crate) fn largest_nodes(&self, whole_planes: bool) -> u64 {
        let first = |stage| self.span(stage, [0; 4], whole_planes).1;
        (0..self.stages.len()).map(first).max().unwrap_or(0)
    }
}

/// What a rank gets of a slice.
#[derive(Clone, Copy, Default)]
pub(crate) struct Load {
    /// Its work, and the nodes that it keeps, against an even share.
    pub(crate) work: f64,
    pub(crate) nodes: f64,
    /// The parts of sections that it keeps, added up.
    pub(crate) sections: f64,
}

/// Which rank writes the samples of each section of a slice.
///
/// In a small job rank 0 writes all, behind the solve. Otherwise each other rank writes a run of sections.
pub(crate) struct SampleWriters {
    sections: usize,
    /// The ranks after rank 0 that write.
    others: usize,
}

impl SampleWriters {
    const FEW_RANKS: u32 = 8;
    const FEW_SAMPLES: usize = 1 << 18;

    pub(crate) fn new(sections: usize, samples_each: usize, ranks: u32) -> Self {
        let is_small = ranks <= Self::FEW_RANKS && sections * samples_each <= Self::FEW_SAMPLES;
        Self { sections, others: if is_small { 0 } else { ranks as usize - 1 } }
    }

    pub(crate) fn is_shared(&self) -> bool {
        self.others > 0
    }

    pub(crate) fn rank_of(&self, section: usize) -> u32 {
        if self.is_shared() { 1 + (section * self.others / self.sections) as u32 } else { 0 }
    }

    pub(crate) fn most_sections(&self) -> usize {
        self.sections.div_ceil(self.others.max(1))
    }
}

/// The partition of one slice.
pub(crate) struct Partition {
    pub(crate) layouts: Vec<Layout>,
    ranks: u64,
    key: u64,
    piece: u64,
    whole_planes: bool,
    scattered: bool,
}

impl Partition {
    pub(crate) fn new(sections: &[Section], ranks: u32, schedule: Schedule, key: u64) -> Self {
        let mut layouts: Vec<Layout> = Vec::with_capacity(sections.len());
        for &section in sections {
            layouts.push(Layout::new(section, layouts.last().map_or(0, Layout::end)));
        }
        let ranks = u64::from(ranks);
        let scattered = schedule == Schedule::Lines;
        let share = layouts.last().map_or(1, Layout::end).div_ceil(ranks);
        let largest = |planes| {
            layouts.iter().map(|l| 2 * l.half_cost * l.largest_nodes(planes)).max().unwrap_or(1)
        };
        let rounds_of_planes = share / largest(true) / PLANES_A_PIECE;
        let rounds = match schedule {
            Schedule::Lines => (share / largest(false)).max(1),
            Schedule::Planes if rounds_of_planes < LEAST_ROUNDS => 1,
            Schedule::Planes => rounds_of_planes.min(MOST_ROUNDS),
        };
        let whole_planes = !scattered && rounds_of_planes > 0;
        Self { layouts, ranks, key, piece: share.div_ceil(rounds), whole_planes, scattered }
    }

    pub(crate) fn find(&self, section: Section) -> Option<usize> {
        self.layouts.binary_search_by_key(&section, |layout| layout.section).ok()
    }

    pub(crate) fn slice(&self) -> Option<usize> {
        self.layouts.first().map(|layout| layout.section.stones())
    }

    pub(crate) fn nodes(&self) -> u64 {
        self.layouts.iter().map(|layout| layout.section.nodes()).sum()
    }

    /// The rank that gets the first piece of a round.
    fn leader(&self, round: u64, stage: usize) -> u64 {
        mix(mix(self.key) ^ (4 * round + if self.scattered { stage as u64 } else { 0 }))
            % self.ranks
    }

    /// The rank that computes the stage's line through `block`. The last stage's rank keeps the block.
    pub(crate) fn rank(&self, section: usize, stage: usize, block: [usize; 4]) -> u32 {
        if self.ranks == 1 {
            return 0;
        }
        self.owner(
            self.layouts[section].position(stage, block, self.whole_planes) / self.piece,
            stage,
        )
    }

    fn owner(&self, piece: u64, stage: usize) -> u32 {
        ((piece + self.leader(piece / self.ranks, stage)) % self.ranks) as u32
    }

    /// The lines of a stage that lie before `position`.
    fn lines_before(&self, layout: &Layout, stage: usize, position: u64) -> usize {
        if position <= layout.start {
            return 0;
        }
        if position >= layout.end() {
            return layout.lines(stage);
        }
        // Find the line or the plane that `position` lies in, one axis at a time.
        let Stage { across, paired, .. } = layout.stages[stage];
        let is_plane = self.whole_planes && paired;
        let mut node = (position - layout.start) / (2 * layout.half_cost);
        let mut nodes = layout.shape.iter().product::<usize>() as u64;
        let mut block = [0; 4];
        for &q in &across[..if is_plane { 2 } else { 3 }] {
            let entry_nodes = nodes / layout.shape[q] as u64;
            block[q] = (node / entry_nodes) as usize / BLOCK_SIDE;
            let first = BLOCK_SIDE * block[q];
            node -= first as u64 * entry_nodes;
            nodes = BLOCK_SIDE.min(layout.shape[q] - first) as u64 * entry_nodes;
        }
        let first_line = layout.line_of(stage, block);
        if layout.position(stage, block, self.whole_planes) >= position {
            return first_line;
        }
        first_line + if is_plane { layout.blocks.shape()[across[2]] } else { 1 }
    }

    /// When a section is in hand, as parts of the slice's time, if all ranks keep pace.
    pub(crate) fn window(&self, layout: &Layout) -> [f64; 2] {
        let round = self.piece * self.ranks;
        let total = self.layouts.last().map_or(1, Layout::end);
        let [first, last] = [layout.start, layout.end() - 1];
        let time = |at: u64, within: u64| {
            (at / round * self.piece + within) as f64 / (total.div_ceil(round) * self.piece) as f64
        };
        match self.ranks == 1 || first / self.piece == last / self.piece {
            true => [time(first, first % self.piece), time(last, last % self.piece + 1)],
            false => [time(first, 0), time(last, self.piece)],
        }
    }

    /// The nodes of a section whose partial results wait at once on all ranks together. Ranks with long pieces are at
    /// different places of the section, and each piece can reach into two lots of [`Layout::waiting_nodes`].
    pub(crate) fn waiting_nodes(&self, layout: &Layout) -> u64 {
        let piece_nodes = self.piece.div_ceil(2 * layout.half_cost);
        let nodes = layout.section.nodes();
        let ranks = self.ranks.min(nodes.div_ceil(piece_nodes));
        let alone = layout.waiting_nodes();
        (ranks * piece_nodes.min(2 * alone)).clamp(alone, nodes)
    }

    /// The most that any rank gets.
    pub(crate) fn load(&self) -> Load {
        let sections = self.layouts.len() as f64;
        let pieces = self.layouts.last().map_or(1, Layout::end) / self.piece;
        if self.ranks == 1 {
            return Load { work: 1.0, nodes: 1.0, sections };
        } else if pieces > MOST_PIECES_TO_WEIGH {
            // Each piece is about a line, so a rank's share errs as a sum of so many draws does. A piece may also hold
            // a run of tiny sections.
            let share = 1.0 + 2.0 / ((pieces / self.ranks).max(1) as f64).sqrt();
            let sections = sections.min(2.0 * sections / self.ranks as f64 + 64.0);
            return Load { work: share, nodes: share, sections };
        }
        let mut loads = vec![Load::default(); self.ranks as usize];
        for layout in &self.layouts {
            for stage in 0..layout.stages.len() {
                let mut before = 0;
                for piece in layout.start / self.piece..layout.end().div_ceil(self.piece) {
                    let end = layout.nodes_before(
                        stage,
                        self.lines_before(layout, stage, (piece + 1) * self.piece),
                    );
                    let nodes = (end - std::mem::replace(&mut before, end)) as f64;
                    let load = &mut loads[self.owner(piece, stage) as usize];
                    load.work += nodes * layout.nanoseconds_a_node() / layout.stages.len() as f64;
                    if stage == layout.last_stage() {
                        load.nodes += nodes;
                        load.sections += nodes / layout.section.nodes() as f64;
                    }
                }
            }
        }
        let most = |of: fn(&Load) -> f64| loads.iter().map(of).fold(0.0, f64::max);
        let against_even = |of| most(of) * self.ranks as f64 / loads.iter().map(of).sum::<f64>();
        Load {
            work: against_even(|load| load.work),
            nodes: against_even(|load| load.nodes),
            sections: most(|load| load.sections),
        }
    }

    /// The lines of a stage that `rank` computes, in rising runs.
    pub(crate) fn lines_of(
        &self,
        rank: u32,
        section: usize,
        stage: usize,
    ) -> impl Iterator<Item = Range<usize>> {
        let layout = &self.layouts[section];
        let round_cost = self.piece * self.ranks;
        let lines_before = move |position| self.lines_before(layout, stage, position);
        let runs =
            (layout.start / round_cost..layout.end().div_ceil(round_cost)).map(move |round| {
                let place = (u64::from(rank) + self.ranks - self.leader(round, stage)) % self.ranks;
                let start = round * round_cost + place * self.piece;
                lines_before(start)..lines_before(start + self.piece)
            });
        runs.filter(|run| !run.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn slice(root: &str, stones: usize) -> Vec<Section> {
        root.parse::<Section>().unwrap().descendants().swap_remove(stones)
    }

    #[test]
    fn each_line_is_listed_by_the_one_rank_that_it_is_dealt_to() {
        for (schedule, ranks) in
            [(Schedule::Planes, 3), (Schedule::Planes, 50), (Schedule::Lines, 7)]
        {
            let partition = Partition::new(&slice("61166116", 33), ranks, schedule, 5);
            for (section, layout) in partition.layouts.iter().enumerate() {
                for stage in 0..layout.stages.len() {
                    let mut listed = 0;
                    for rank in 0..ranks {
                        for line in partition.lines_of(rank, section, stage).flatten() {
                            let block = layout.first_block(stage, line);
                            assert_eq!(
                                (
                                    partition.rank(section, stage, block),
                                    layout.line_of(stage, block)
                                ),
                                (rank, line)
                            );
                            listed += 1;
                        }
                    }
                    assert_eq!(listed, layout.lines(stage));
                }
            }
        }
    }

    #[test]
    fn a_plane_stays_on_one_rank_when_there_are_enough() {
        let partition = Partition::new(&slice("44444444", 32), 4, Schedule::Planes, 0);
        let blocks = partition.layouts[0].blocks;
        let mut owned = [0; 4];
        for block in (0..blocks.count()).map(|index| blocks.piece(index)) {
            let ranks = [0, 1, 2, 3].map(|stage| partition.rank(0, stage, block));
            assert_eq!((ranks[0], ranks[2]), (ranks[1], ranks[3]));
            owned[ranks[3] as usize] += 1;
        }
        assert!(owned.iter().all(|&own| own * 100 < blocks.count() * 26), "{owned:?}");
    }

    #[test]
    fn two_ranks_share_only_one_section_of_a_slice_that_is_too_small_for_several_rounds() {
        let partition = Partition::new(&slice("61166116", 32), 2, Schedule::Planes, 0);
        let has_lines = |rank, section| partition.lines_of(rank, section, 0).next().is_some();
        let shared = (0..partition.layouts.len())
            .filter(|&section| has_lines(0, section) && has_lines(1, section));
        assert_eq!(shared.count(), 1);
    }

    #[test]
    fn the_third_stage_of_a_long_section_is_not_soon_read_however_small_its_planes() {
        let layout = Layout::new("33336116".parse().unwrap(), 0);
        assert_eq!(layout.waiting_nodes(), layout.section.nodes());
        assert!(layout.span(2, [0; 4], true).1 < 1 << 19 && !layout.is_soon_read(2));
    }

    #[test]
    fn a_rank_of_the_whole_game_finds_a_fair_share_of_its_largest_slice() {
        let partition = Partition::new(&slice("00000000", 24), 16_384, Schedule::Planes, 0);
        let mut blocks = 0;
        for (section, layout) in partition.layouts.iter().enumerate() {
            let stage = layout.last_stage();
            blocks += partition.lines_of(12_345, section, stage).flatten().count()
                * layout.blocks_a_line(stage);
        }
        let fair =
            partition.layouts.iter().map(|layout| layout.blocks.count()).sum::<usize>() / 16_384;
        assert!((fair / 2..fair * 2).contains(&blocks), "{blocks} against {fair}");
    }
}
