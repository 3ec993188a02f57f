//! How much memory a rank needs, and how its allowance is split.

use pentago_game::{Node, Tile};

use crate::arena::SEGMENT_BYTES;
use crate::block::{BLOCK_NODES, Builder, MAX_BLOCK_BYTES};
use crate::partition::Partition;
use crate::worker::LINE_BLOCKS;
use crate::{Codec, Settings};

/// The program, its tables, the transport's pools and a fabric library.
const PROGRAM_BYTES: u64 = 48 << 20;
/// The bookkeeping for each block at each stage, and the block's own header and padding.
const BLOCK_BYTES: u64 = 256;
/// A sample, as it is drawn, gathered and written.
const SAMPLE_BYTES: u64 = 400;

/// What packed nodes are reckoned to take. Whole slices have been seen to take up to this much.
fn packed_bytes(codec: Codec, nodes: u64) -> u64 {
    let percent = match codec {
        Codec::Vector => 30,
        Codec::Snap => 40,
    };
    nodes * size_of::<Node>() as u64 * percent / 100
}

/// The memory of one rank.
pub(crate) struct Budget {
    /// All that lies outside the arena.
    pub(crate) fixed_bytes: u64,
    /// What the arena is reckoned to need.
    pub(crate) arena_bytes: u64,
    /// The part of that for fetched input and departing carries.
    pub(crate) staging_bytes: usize,
}

impl Budget {
    /// `slices` are in the order of solving. The first is loaded, or has full boards.
    pub(crate) fn new(
        settings: &Settings,
        ranks: u32,
        slices: impl Iterator<Item = Partition>,
    ) -> Self {
        let (threads, ranks) = (settings.threads as u64, u64::from(ranks));
        let (mut above, mut most_nodes, mut most_blocks, mut most_sections, mut line_nodes) =
            (0, 0, 0, 0, 0);
        let mut slices = slices.peekable();
        while let Some(partition) = slices.next() {
            let layouts = || partition.layouts.iter();
            let own = partition.nodes().div_ceil(ranks);
            // Carries last for a plane, or for a whole section if it has two planes' worth of stages.
            // Their segments are reused late, so they are counted beside the blocks that replace them,
            // and they take up to a third more than offers.
            let carried = layouts().map(|l| match l.stages.len() {
                1 => 0,
                2 if ranks == 1 => l.largest_nodes(true),
                _ => (l.section.nodes() + l.largest_nodes(true)).min(own + own / 2),
            });
            let kept = if slices.peek().is_some() { own } else { 0 };
            let line = layouts().map(|layout| layout.largest_nodes(false)).max().unwrap_or(0);
            // Among several ranks, the deal is not quite even, and some blocks compress worse.
            let held = (above + kept + carried.max().unwrap_or(0) * 4 / 3)
                * if ranks > 1 { 23 } else { 20 }
                / 20;
            most_nodes = most_nodes.max(held + 2 * threads * line);
            let blocks = layouts()
                .map(|layout| (layout.blocks.count() * layout.stages.len()) as u64)
                .sum::<u64>();
            most_blocks = most_blocks.max(blocks.div_ceil(ranks));
            most_sections = most_sections.max(partition.layouts.len() as u64);
            (above, line_nodes) = (own, line_nodes.max(line));
        }

        let line_bytes = line_nodes * size_of::<Node>() as u64;
        let staging = if ranks > 1 { (threads + 2) * line_bytes.max(4 << 20) } else { 0 };
        let builders = (2 * line_bytes).min((2 * LINE_BLOCKS * Builder::BYTES) as u64);
        let thread = builders                               // a line's output, and its values
            + Tile::MAX_BYTES as u64                        // its input
            + 16 * (BLOCK_NODES * size_of::<Node>()) as u64; // a block to save, and its compressor
        let fixed_bytes = PROGRAM_BYTES
            + threads * thread
            + 2 * most_blocks * BLOCK_BYTES
            + most_sections * settings.samples as u64 * SAMPLE_BYTES;
        let arena_bytes = packed_bytes(settings.codec, most_nodes)
            // The last line may overshoot the budget, its carries follow, and segments end in a gap.
            + (2 * staging + 2 * line_bytes) * (SEGMENT_BYTES + MAX_BLOCK_BYTES) as u64 / SEGMENT_BYTES as u64
            // Each cursor holds a segment, and pins another that it has left.
            + 4 * (threads + 1) * SEGMENT_BYTES as u64;
        Self { fixed_bytes, arena_bytes, staging_bytes: staging as usize }
    }

    pub(crate) fn needed_bytes(&self) -> u64 {
        self.fixed_bytes + self.arena_bytes
    }
}

/// The most memory that this process has had resident.
pub(crate) fn peak_bytes() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    Some(status.split_once("VmHWM:")?.1.split_whitespace().next()?.parse::<u64>().ok()? << 10)
}
