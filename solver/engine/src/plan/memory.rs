//! How much memory a rank will take, how much it must be allowed, and how that is split.

use pentago_game::{Node, Section, Tile};

use crate::data::arena::SEGMENT_BYTES;
use crate::data::block::{BLOCK_NODES, Builder, LINE_BLOCKS, MAX_BLOCK_BYTES};
use crate::data::partition::{Partition, SampleWriters};
use crate::{Codec, Input, Schedule, Settings};

/// The program, its tables, the transport's pools and a fabric library: as a rule, and at most.
const PROGRAM_BYTES: [u64; 2] = [18 << 20, 48 << 20];
/// The bookkeeping for each block at each stage, and the block's own header and padding.
const BLOCK_BYTES: u64 = 256;
/// A sample at the rank that takes it, and again at the rank that writes it.
const SAMPLE_BYTES: u64 = 200;
/// The moments of a slice at which its memory is added up.
const MOMENTS: usize = 96;

/// What a thread may have fetched ahead, however short its lines are.
const LEAST_STAGING_BYTES: u64 = 1 << 20;
/// With memory to spare, a rank fetches so many times as far ahead as it needs to.
const MOST_STAGING_FACTOR: u64 = 4;
/// What a byte that is fetched ahead takes of the arena, with the partial results that follow it and the gaps in segments.
const STAGING_COST: u64 = 3;
/// For each thread, the least transit that pays, and the most that it fills.
const TRANSIT_BYTES: [u64; 2] = [32 << 20, 256 << 20];
/// Quickly packed, so many nodes take about 100 MiB more. Larger sections stay as small as they can, since they set a solve's peak.
const MOST_LOOSE_NODES: u64 = 1 << 24;

/// What a node may take beyond [`node_bytes`], over a whole slice.
const MARGIN_BYTES: f64 = 3.0;

/// The bytes that a node of offers, and one of partial results, packs to as a rule. These are straight lines through
/// the sections of twelve solves: lopsided quadrants settle a game early, and settled nodes pack well.
pub(crate) fn node_bytes(codec: Codec, section: Section) -> [f64; 2] {
    let scale = match codec {
        Codec::Vector => 1.0,
        Codec::Snap => 0.85,
    };
    let open = (0..4).filter(|&q| section.empty_cells(q) > 0).count();
    // A partial result packs better with each stage, and the last one counts.
    [0.45, 0.48 - 0.033 * open as f64].map(|even| {
        (even - 0.011 * section.lopsidedness() as f64).max(0.22) * scale * size_of::<Node>() as f64
    })
}

pub(crate) fn offer_bytes(codec: Codec, sections: impl Iterator<Item = Section>) -> u64 {
    sections.map(|section| node_bytes(codec, section)[0] * section.nodes() as f64).sum::<f64>()
        as u64
}

/// How the ranks go through a section.
#[derive(Clone, Copy)]
enum Pace {
    /// From one end to the other, as one rank does.
    Together,
    /// Each at its own place. More partial results then wait, and the slowest reader keeps the offers above to the end.
    Spread,
}

/// The bytes of blocks that all ranks hold at each moment of a slice: as a rule, and at most.
///
/// A section's partial results pile up until its last stage, which turns them into offers. A section of the slice
/// above goes while its last reader reads it.
fn held_bytes(
    codec: Codec,
    above: Option<&Partition>,
    slice: &Partition,
    keeps: bool,
    pace: Pace,
) -> Vec<[f64; 2]> {
    let mut held = vec![[0.0; 2]; MOMENTS + 1];
    let mut ramp = |[start, end]: [f64; 2], node_bytes: f64, nodes: f64| {
        for (moment, held) in
            held.iter_mut().enumerate().skip((start.max(0.0) * MOMENTS as f64) as usize)
        {
            let nodes = nodes
                * ((moment as f64 / MOMENTS as f64 - start) / (end - start).max(1e-9))
                    .clamp(0.0, 1.0);
            *held = [held[0] + nodes * node_bytes, held[1] + nodes * (node_bytes + MARGIN_BYTES)];
        }
    };
    let mut last_reading = vec![[0.0; 2]; above.map_or(0, |above| above.layouts.len())];
    for layout in &slice.layouts {
        let [start, end] = slice.window(layout);
        let nodes = layout.section.nodes() as f64;
        let waiting = match pace {
            Pace::Together => layout.waiting_nodes(),
            Pace::Spread => slice.waiting_nodes(layout),
        } as f64;
        // The last stage starts when its first lines have their partial results.
        let turn = start
            + (end - start) * waiting / nodes * layout.last_stage() as f64
                / layout.stages.len() as f64;
        let drain = end - (end - start) * waiting / nodes / layout.stages.len() as f64;
        let [offer, partial] = node_bytes(codec, layout.section);
        if layout.stages.len() > 1 {
            ramp([start, turn], partial, waiting);
            ramp([drain, end], partial, -waiting);
        }
        ramp([turn, end], offer, if keeps { nodes } else { 0.0 });
        for (number, stage) in layout.stages.iter().enumerate() {
            let [first, last] =
                if number == layout.last_stage() { [turn, end] } else { [start, drain] };
            // Beyond a plane, blocks are read in another order than they were made in, so segments empty late.
            let reading = match pace {
                _ if layout.stages.len() <= 2 => [first, last],
                Pace::Together => [last - (last - first) / 8.0, last],
                Pace::Spread => [end, end],
            };
            if let Some(child) =
                layout.section.child(stage.axis).and_then(|child| above?.find(child))
            {
                last_reading[child] =
                    std::cmp::max_by(last_reading[child], reading, |a, b| a[1].total_cmp(&b[1]));
            }
        }
    }
    for (layout, reading) in above.iter().flat_map(|above| &above.layouts).zip(last_reading) {
        let offer = node_bytes(codec, layout.section)[0];
        let nodes = layout.section.nodes() as f64;
        ramp([-1.0, 0.0], offer, nodes);
        ramp(reading, offer, -nodes);
    }
    held
}

/// The memory of the fullest rank.
#[derive(Default)]
pub(crate) struct Budget {
    /// The most that lies outside the arena.
    pub(crate) fixed_bytes: u64,
    /// The most that the arena is reckoned to need.
    arena_bytes: u64,
    /// The part of that for fetched input and departing partial results.
    least_staging_bytes: usize,
    /// What the rank is expected to hold at the peak of each slice.
    pub(crate) expected_bytes: Vec<u64>,
}

impl Budget {
    /// `slices` are in the order of solving. The first is loaded, or has full boards.
    pub(crate) fn new(
        settings: &Settings,
        ranks: u32,
        slices: impl Iterator<Item = Partition>,
    ) -> Self {
        let threads = settings.threads as u64;
        let mut this = Self::default();
        let mut above = None;
        let mut above_share = 1.0;
        let mut above_blocks = 0;
        for slice in slices {
            let layouts = || slice.layouts.iter();
            let keeps = slice.slice().is_none_or(|slice| settings.keeps(slice));
            let held = |pace| held_bytes(settings.codec, above.as_ref(), &slice, keeps, pace);
            // Among several ranks the partition is not quite even, some blocks pack worse, and some ranks run ahead.
            let load = slice.load();
            let share = load.nodes;
            let luck = match (ranks, settings.schedule) {
                (1, _) => [1.0; 2],
                (_, Schedule::Planes) => [1.1, 1.4],
                (_, Schedule::Lines) => [1.3, 1.7],
            };
            let of_a_rank = |held: &[[f64; 2]], case: usize, luck: f64| {
                let peak = held.iter().map(|held| held[case]).fold(0.0, f64::max);
                (peak * luck * share.max(above_share) / f64::from(ranks)) as u64
            };
            // That allowance falls short if a few sections are so large that the ranks are spread over each.
            let together = held(Pace::Together);
            let spread = if ranks > 1 { held(Pace::Spread) } else { Vec::new() };
            let usual = of_a_rank(&together, 0, luck[0]);
            let most = of_a_rank(&together, 1, luck[1]).max(of_a_rank(&spread, 1, 1.1));

            let line_bytes = layouts().map(|layout| layout.largest_nodes(false)).max().unwrap_or(0)
                * size_of::<Node>() as u64;
            let blocks = layouts()
                .map(|layout| (layout.blocks.count() * layout.stages.len()) as u64)
                .sum::<u64>()
                .div_ceil(ranks.into());
            let leases = if ranks > 1 && settings.input == Input::Get { blocks } else { 0 };
            let written =
                SampleWriters::new(slice.layouts.len(), settings.samples, ranks).most_sections();
            let samples = ((load.sections + written as f64) * settings.samples as f64) as u64;
            let books = (blocks + above_blocks + leases) * BLOCK_BYTES + samples * SAMPLE_BYTES;
            let staging =
                if ranks > 1 { (threads + 2) * line_bytes.max(LEAST_STAGING_BYTES) } else { 0 };
            let thread = (2 * line_bytes).min((2 * LINE_BLOCKS * Builder::BYTES) as u64) // a line's output, and its values
                + Tile::MAX_BYTES as u64 // its input
                + 16 * (BLOCK_NODES * size_of::<Node>()) as u64; // a block to save, and its compressor
            // Each cursor holds a segment, and pins another that it has left.
            let cursors = (3 * threads + 3) * SEGMENT_BYTES as u64;
            // The last line may overshoot the budget, its partial results follow, and segments end in a gap.
            let moving = (2 * staging + (threads + 2) * line_bytes)
                * (SEGMENT_BYTES + MAX_BLOCK_BYTES) as u64
                / SEGMENT_BYTES as u64;
            this.fixed_bytes = this.fixed_bytes.max(PROGRAM_BYTES[1] + threads * thread + books);
            this.arena_bytes = this.arena_bytes.max(most + moving + 2 * cursors);
            this.least_staging_bytes = this.least_staging_bytes.max(staging as usize);

            this.expected_bytes.push(
                PROGRAM_BYTES[0]
                    + usual
                    + staging
                    + books * 3 / 4
                    + threads * line_bytes
                    + cursors / 2,
            );
            above = Some(slice);
            above_share = share;
            above_blocks = blocks;
        }
        this
    }

    pub(crate) fn needed_bytes(&self) -> u64 {
        self.fixed_bytes + self.arena_bytes
    }

    /// The [transit](crate::data::arena) comes out of the memory that a rank can spare. A rank's resident size also counts what it
    /// has read of its peers' transits, so it must be able to spare all of them.
    pub(crate) fn transit_bytes(&self, settings: &Settings, near_ranks: usize) -> u64 {
        let [least, most] = TRANSIT_BYTES.map(|bytes| bytes * settings.threads as u64);
        let bytes = (self.spare_bytes(settings) / (near_ranks as u64 + 1)).min(most);
        if near_ranks > 1 && bytes >= least { bytes } else { 0 }
    }

    /// How many nodes of partial results may wait [loosely](crate::data::partition::Layout::waits_loosely). Even unpacked, they fit in
    /// what the transits leave spare.
    pub(crate) fn loose_nodes(&self, settings: &Settings, near_ranks: usize) -> u64 {
        let transits = near_ranks as u64 * self.transit_bytes(settings, near_ranks);
        ((self.spare_bytes(settings) - transits) / size_of::<Node>() as u64).min(MOST_LOOSE_NODES)
    }

    /// What may be fetched ahead and be on its way. Spare memory multiplies that, so that a rank has work while a peer stalls in a page fault.
    pub(crate) fn staging_bytes(&self, settings: &Settings) -> usize {
        self.least_staging_bytes + self.further_staging_bytes(settings) as usize
    }

    fn further_staging_bytes(&self, settings: &Settings) -> u64 {
        let unneeded_bytes = settings.memory_bytes.saturating_sub(self.needed_bytes());
        let wanted_bytes = (MOST_STAGING_FACTOR - 1) * self.least_staging_bytes as u64;
        (unneeded_bytes / 4 / STAGING_COST).min(wanted_bytes)
    }

    fn spare_bytes(&self, settings: &Settings) -> u64 {
        let staged_bytes = STAGING_COST * self.further_staging_bytes(settings);
        settings.memory_bytes.saturating_sub(self.needed_bytes() + staged_bytes)
    }
}

/// The most memory that this process has had resident. Of memory that several have mapped, it counts its share.
pub(crate) fn peak_bytes() -> Option<u64> {
    let bytes = |file: &str, field: &str| {
        let text = std::fs::read_to_string(format!("/proc/self/{file}")).ok()?;
        Some(text.split_once(field)?.1.split_whitespace().next()?.parse::<u64>().ok()? << 10)
    };
    let shared = bytes("status", "RssShmem:").unwrap_or(0);
    let share = bytes("smaps_rollup", "Pss_Shmem:").unwrap_or(shared);
    Some((bytes("status", "VmHWM:")? + share).saturating_sub(shared))
}

/// A size as a user would give it for the memory, rounded up.
pub fn memory_flag(bytes: u64) -> String {
    if bytes < 10 << 30 {
        format!("{}M", bytes.div_ceil(1 << 20))
    } else {
        format!("{}G", bytes.div_ceil(1 << 30))
    }
}
