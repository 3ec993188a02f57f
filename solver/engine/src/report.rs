//! What a solve tells of itself.

use std::ops::RangeInclusive;
use std::time::Duration;

use pentago_game::{Section, Wins};

/// How far a solve has come.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Progress {
    /// Every check has passed.
    #[non_exhaustive]
    Planned {
        /// The slices to compute, which go from the highest down.
        slices: RangeInclusive<usize>,
        /// Their nodes.
        nodes: u64,
        /// The nodes of those that will be saved.
        saved_nodes: u64,
        /// The memory that a rank is reckoned to need.
        memory_bytes: u64,
    },
    /// This comes about ten times a second.
    #[non_exhaustive]
    Working {
        /// The slice in hand.
        slice: usize,
        /// The part of the whole solve that is done, from 0 to 1, going by this rank.
        fraction: f64,
    },
    /// A slice is done.
    #[non_exhaustive]
    Solved {
        /// The slice.
        slice: usize,
        /// Its sections.
        sections: usize,
        /// Its nodes.
        nodes: u64,
        /// How long it took.
        elapsed: Duration,
        /// The size of its file, if it was saved.
        saved_bytes: Option<u64>,
    },
}

/// Where threads have spent their time.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Times {
    /// Decompressing input, and undoing its symmetry.
    pub input: Duration,
    /// Moves, five in a row, counts, and compressing the output.
    pub compute: Duration,
    /// Compressing, reading and writing slice files.
    pub files: Duration,
    /// Driving the transport.
    pub messages: Duration,
}

impl std::ops::AddAssign for Times {
    fn add_assign(&mut self, other: Self) {
        self.input += other.input;
        self.compute += other.compute;
        self.files += other.files;
        self.messages += other.messages;
    }
}

/// A finished solve. Figures are for all ranks together.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Summary {
    /// On rank 0, the standard root and its counts, if the solve went that far.
    pub root: Option<(Section, Wins)>,
    /// The nodes computed.
    pub nodes: u64,
    /// This rank's wall time.
    pub elapsed: Duration,
    /// The threads of all ranks.
    pub threads: u64,
    /// What they did. The rest of their time they waited.
    pub times: Times,
    /// Blocks that one rank asked of another.
    pub requests: u64,
    /// Blocks that one rank delivered to another.
    pub deliveries: u64,
    /// The bytes of both.
    pub sent_bytes: u64,
    /// The most memory that any one process has had resident, where the system tells it.
    pub peak_memory_bytes: Option<u64>,
}
