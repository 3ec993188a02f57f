//! What a solve would take, worked out from the partition alone.

use pentago_game::{Node, Pass, Section};

use crate::data::block::BLOCK_NODES;
use crate::data::partition::Partition;
use crate::plan::memory::{self, Budget};
use crate::{Deliveries, Error, Settings, mix};

/// The most ranks that are planned for.
const MOST_RANKS: u32 = 1 << 20;
/// The blocks of a slice that are followed through the partition, to see how many change ranks.
const DRAWS: u64 = 4096;
/// The least and the most of their size that slices have been seen to keep when saved.
const SAVED_SHARES: [f64; 2] = [0.03, 0.20];

/// What one slice would take.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SliceForecast {
    /// The slice.
    pub slice: usize,
    /// Its sections.
    pub sections: usize,
    /// Its nodes.
    pub nodes: u64,
    /// What the fullest rank would hold at the slice's peak.
    pub memory_bytes: u64,
    /// What all ranks would send.
    pub sent_bytes: u64,
    /// The busiest rank's work, against an even share.
    pub balance: f64,
    /// The least and the most that its counts, samples, slice file and index would take.
    pub file_bytes: [u64; 2],
    /// What a checkpoint of it would take.
    pub checkpoint_bytes: u64,
    /// How long it would take.
    pub seconds: f64,
}

/// What a solve would take.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Forecast {
    /// In the order of solving.
    pub slices: Vec<SliceForecast>,
    /// The least memory a rank that the solve accepts. It allows for blocks that pack badly.
    pub needed_bytes: u64,
}

impl Forecast {
    /// What a rank is taken to send in a second.
    pub const BYTES_A_SECOND: f64 = 3e9;

    /// The forecast of a solve from full boards on `ranks` ranks.
    pub fn new(settings: &Settings, ranks: u32) -> Result<Self, Error> {
        let sections = checked_sections(settings, ranks)?;
        let budget = Budget::new(settings, ranks, partition(settings, &sections, ranks));
        let mut partitions = partition(settings, &sections, ranks);
        let mut above = partitions.next();
        let mut slices = Vec::new();
        for (partition, &memory_bytes) in partitions.zip(&budget.expected_bytes[1..]) {
            let slice = partition.slice().unwrap_or_default();
            let nodes = partition.nodes();
            let balance = partition.load().work;
            let sent_bytes =
                above.as_ref().map_or(0, |above| sent_bytes(settings, above, &partition));
            let a_rank = core_seconds(settings, &partition) / settings.threads as f64
                + sent_bytes as f64 / Self::BYTES_A_SECOND;
            slices.push(SliceForecast {
                slice,
                sections: partition.layouts.len(),
                nodes,
                memory_bytes,
                sent_bytes,
                balance,
                file_bytes: file_bytes(settings, &partition),
                checkpoint_bytes: memory::offer_bytes(
                    settings.codec,
                    sections[slice].iter().copied(),
                ),
                seconds: a_rank * balance / f64::from(ranks),
            });
            above = Some(partition);
        }
        Ok(Self { slices, needed_bytes: budget.needed_bytes() })
    }

    /// The fewest ranks on which the solve accepts `settings.memory_bytes`, if there are any. `trying` hears of each
    /// number that is tried.
    pub fn fewest_ranks(
        settings: &Settings,
        mut trying: impl FnMut(u32),
    ) -> Result<Option<u32>, Error> {
        let sections = checked_sections(settings, 1)?;
        let mut needed = |ranks| {
            trying(ranks);
            Budget::new(settings, ranks, partition(settings, &sections, ranks)).needed_bytes()
        };
        let memory_bytes = settings.memory_bytes;
        let mut too_few = Trial { ranks: 1, needed_bytes: needed(1) };
        if too_few.needed_bytes <= memory_bytes {
            return Ok(Some(1));
        }
        // Ranks together never need less than one alone, so the search starts at their even share.
        let mut ranks = too_few.needed_bytes.div_ceil(memory_bytes.max(1));
        let mut enough = loop {
            let tried = ranks.min(MOST_RANKS.into()) as u32;
            let trial = Trial { ranks: tried, needed_bytes: needed(tried) };
            if trial.needed_bytes <= memory_bytes {
                break trial;
            } else if tried == MOST_RANKS {
                return Ok(None);
            }
            too_few = trial;
            ranks *= 2;
        };
        let mut is_slow = false;
        while enough.ranks - too_few.ranks > 1 {
            let span = enough.ranks - too_few.ranks;
            let ranks = match is_slow {
                true => too_few.ranks.midpoint(enough.ranks),
                false => too_few.interpolate(enough, memory_bytes),
            };
            let trial = Trial { ranks, needed_bytes: needed(ranks) };
            *if trial.needed_bytes <= memory_bytes { &mut enough } else { &mut too_few } = trial;
            // Halving at every other step bounds the search, however uneven the need is.
            is_slow = !is_slow && enough.ranks - too_few.ranks > span / 2;
        }
        Ok(Some(enough.ranks))
    }

    /// The least and the most bytes that so many nodes take in slice files.
    pub fn saved_bytes(nodes: u64) -> [u64; 2] {
        SAVED_SHARES.map(|share| (share * nodes as f64 * size_of::<Node>() as f64) as u64)
    }
}

/// What a rank needs in a job of some size.
#[derive(Clone, Copy)]
struct Trial {
    ranks: u32,
    needed_bytes: u64,
}

impl Trial {
    /// The size between two trials that would need `bytes`, if the need were a fixed part and an even share.
    fn interpolate(self, larger: Self, bytes: u64) -> u32 {
        let part =
            (self.needed_bytes - bytes) as f64 / (self.needed_bytes - larger.needed_bytes) as f64;
        let share = (1.0 - part) / f64::from(self.ranks) + part / f64::from(larger.ranks);
        ((1.0 / share).round() as u32).clamp(self.ranks + 1, larger.ranks - 1)
    }
}

fn checked_sections(settings: &Settings, ranks: u32) -> Result<Vec<Vec<Section>>, Error> {
    let wrong = (!(1..=MOST_RANKS).contains(&ranks))
        .then(|| format!("a plan is for 1 to {MOST_RANKS} ranks, not {ranks}"));
    match wrong.or(settings.check().err()) {
        None => Ok(settings.root.descendants()),
        cause => Err(Error::Refused(cause)),
    }
}

/// Each slice's partition, from the full boards down.
fn partition(
    settings: &Settings,
    sections: &[Vec<Section>],
    ranks: u32,
) -> impl Iterator<Item = Partition> {
    sections[settings.last_slice()..]
        .iter()
        .rev()
        .map(move |sections| Partition::new(sections, ranks, settings.schedule, settings.key))
}

/// About how long one core would take to compute and save a slice.
pub(crate) fn core_seconds(settings: &Settings, partition: &Partition) -> f64 {
    let saves = partition.slice().is_some_and(|slice| settings.saves(slice));
    let saving = if saves { settings.level.nanoseconds_a_node() as f64 } else { 0.0 };
    partition
        .layouts
        .iter()
        .map(|layout| (layout.nanoseconds_a_node() + saving) * layout.section.nodes() as f64)
        .sum::<f64>()
        / 1e9
}

fn file_bytes(settings: &Settings, partition: &Partition) -> [u64; 2] {
    let arrays = 2 * 128 + (partition.layouts.len() * (32 + 72 * settings.samples)) as u64;
    let index = 12 * partition.nodes().div_ceil(BLOCK_NODES as u64);
    let saves = partition.slice().is_some_and(|slice| settings.saves(slice));
    Forecast::saved_bytes(partition.nodes())
        .map(|values| arrays + if saves { values + index } else { 0 })
}

/// Follows nodes that are spread evenly over the slice, and adds up their inputs and partial results that travel.
fn sent_bytes(settings: &Settings, above: &Partition, slice: &Partition) -> u64 {
    let stride = slice.nodes().div_ceil(DRAWS);
    let mut before = 0u64;
    let mut bytes = 0.0;
    for (section, layout) in slice.layouts.iter().enumerate() {
        let partial = match settings.deliveries {
            Deliveries::Plain => size_of::<Node>() as f64,
            Deliveries::Compressed => memory::node_bytes(settings.codec, layout.section)[1],
        };
        let draws = before.div_ceil(stride)..(before + layout.section.nodes()).div_ceil(stride);
        before += layout.section.nodes();
        for (draw, (number, stage)) in
            draws.flat_map(|draw| layout.stages.iter().enumerate().map(move |stage| (draw, stage)))
        {
            let entry = |q: usize, len: usize| (mix(5 * draw + q as u64) % len as u64) as usize;
            let block = layout.blocks.piece_of(std::array::from_fn(|q| entry(q, layout.shape[q])));
            let rank = slice.rank(section, number, block);
            if number > 0 && slice.rank(section, number - 1, block) != rank {
                bytes += partial;
            }
            let Some(pass) = Pass::new(layout.section, stage.axis) else { continue };
            let (Some(child), axis, mut input) =
                (above.find(pass.child()), pass.child_axis(stage.axis), pass.to_child(block))
            else {
                continue;
            };
            input[axis] = entry(4, pass.child().shape()[axis]) / pentago_game::BLOCK_SIDE;
            if above.rank(child, above.layouts[child].last_stage(), input) != rank {
                bytes += memory::node_bytes(settings.codec, pass.child())[0]
                    * pass.child().nodes() as f64
                    / layout.section.nodes() as f64;
            }
        }
    }
    (bytes * stride as f64) as u64
}
