//! What to solve, and how.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64};
use std::time::Duration;

use pentago_files::Level;
use pentago_game::{Kernel, Section};
use strum::{Display, EnumString, VariantNames};

/// The stones of a full board.
pub(crate) const FULL: usize = 36;
const MOST_THREADS: usize = 4096;
const MOST_SAMPLES: usize = 1 << 20;

/// How lines are dealt to ranks. Results do not depend on it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Display, EnumString, VariantNames)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
#[non_exhaustive]
pub enum Schedule {
    /// A rank takes whole planes, which are all the lines along two axes, so a block is delivered once
    /// at most. A slice with too few planes for its ranks has some cut into lines.
    #[default]
    Planes,
    /// Lines are scattered over the ranks, which makes the original solver's traffic.
    Lines,
}

/// How blocks are compressed in memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Display, EnumString, VariantNames)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
#[non_exhaustive]
pub enum Codec {
    /// The kernel's own codec.
    #[default]
    Vector,
    /// Snappy, as in the original solver.
    Snap,
}

/// The form in which a stage's output travels to another rank.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Display, EnumString, VariantNames)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
#[non_exhaustive]
pub enum Deliveries {
    /// The sender compresses.
    #[default]
    Compressed,
    /// The receiver compresses, as in the original solver.
    Plain,
}

/// How a rank reads the blocks of the slice above that other ranks hold. Results do not depend on it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Display, EnumString, VariantNames)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
#[non_exhaustive]
pub enum Input {
    /// The owner answers a request for each.
    #[default]
    Request,
    /// The reader gets each from the owner's memory, under a lease that it took at the start of the slice.
    Get,
}

/// A solve. Start from [`Settings::new`] and change fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Settings {
    /// The section to solve, in any orientation.
    pub root: Section,
    /// Where results go. All ranks must see it.
    pub folder: PathBuf,
    /// This rank's threads, the caller's included.
    pub threads: usize,
    /// This rank's memory.
    pub memory_bytes: u64,
    /// Part of that memory, which has been touched already.
    pub head_start: crate::HeadStart,
    /// How lines are dealt.
    pub schedule: Schedule,
    /// The key of the ranks' order in the partition.
    pub key: u64,
    /// How blocks are compressed in memory.
    pub codec: Codec,
    /// How outputs travel.
    pub deliveries: Deliveries,
    /// How inputs travel.
    pub input: Input,
    /// Slices with this many stones or fewer are saved.
    pub save: Option<usize>,
    /// How saved slices are compressed.
    pub level: Level,
    /// Random nodes of each section to record.
    pub samples: usize,
    /// A slice file to go on from.
    pub restart: Option<PathBuf>,
    /// The last slice to compute, if not the root's.
    pub stop_after: Option<usize>,
    /// The version of the kernel.
    pub kernel: Kernel,
    /// Whether to go on from what the folder holds, if it holds anything.
    pub resume: bool,
    /// A checkpoint is written at the first end of a slice after this long.
    pub checkpoint_every: Duration,
    /// How long the solve may take. It writes a checkpoint in time, and stops.
    pub time_limit: Option<Duration>,
    /// By how many seconds the time limit has moved since the solve began, as a batch system may do.
    pub extension_seconds: Arc<AtomicI64>,
    /// Setting this, on any rank, stops the solve.
    pub interrupt: Arc<AtomicBool>,
    /// Whether the survivors of a lost rank go on. The port must have been opened with `Config::outlives_ranks`.
    pub outlives_ranks: bool,
    /// Whether each rank writes a trace.
    pub trace: bool,
    /// The most lines of a rank that may be waiting for input from others.
    pub gather_limit: usize,
    /// The most lines of a rank that may be holding such input.
    pub line_limit: usize,
    /// Past so many bytes of waiting partial results, a rank holds their senders back. It does so sooner if its memory is short.
    pub partial_limit_bytes: usize,
}

impl Settings {
    /// One thread, no limit on memory, 256 samples, the root's slice and the next saved, and a checkpoint
    /// every ten minutes.
    pub fn new(root: Section, folder: PathBuf) -> Self {
        Self {
            root,
            folder,
            threads: 1,
            memory_bytes: u64::MAX,
            head_start: crate::HeadStart::default(),
            schedule: Schedule::default(),
            key: 0,
            codec: Codec::default(),
            deliveries: Deliveries::default(),
            input: Input::default(),
            save: Some(root.stones() + 1),
            level: Level::default(),
            samples: 256,
            restart: None,
            stop_after: None,
            kernel: Kernel::best(),
            resume: false,
            checkpoint_every: Duration::from_secs(600),
            time_limit: None,
            extension_seconds: Arc::default(),
            interrupt: Arc::default(),
            outlives_ranks: false,
            trace: false,
            gather_limit: usize::MAX,
            line_limit: usize::MAX,
            partial_limit_bytes: usize::MAX,
        }
    }

    /// Refuses what no number of ranks could solve.
    pub(crate) fn check(&self) -> Result<(), String> {
        let Settings { root, threads, samples, gather_limit, line_limit, .. } = *self;
        Err(if root.stones() == FULL {
            format!("section {} has full boards, so there is nothing to solve", root.standard())
        } else if !(1..=MOST_THREADS).contains(&threads) {
            format!("a rank can have 1 to {MOST_THREADS} threads, not {threads}")
        } else if samples > MOST_SAMPLES {
            format!("a section can have {MOST_SAMPLES} samples at most, not {samples}")
        } else if gather_limit.min(line_limit) == 0 {
            "a limit on lines must be 1 at least".into()
        } else if self.last_slice() >= FULL {
            format!(
                "the solve cannot stop after slice {}, since it starts with slice {}",
                self.last_slice(),
                FULL - 1
            )
        } else {
            return Ok(());
        })
    }

    pub(crate) fn last_slice(&self) -> usize {
        self.stop_after.unwrap_or(0).max(self.root.stones())
    }

    /// Whether the slice's blocks stay in memory once they are finished: for the next slice, or else for the
    /// checkpoint that ends a solve which stops early at a slice that is not saved.
    pub(crate) fn keeps(&self, slice: usize) -> bool {
        slice > self.last_slice() || (slice > self.root.stones() && !self.saves(slice))
    }

    pub(crate) fn saves(&self, slice: usize) -> bool {
        self.save.is_some_and(|save| slice <= save)
    }
}
