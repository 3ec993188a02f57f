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
        /// The slices to compute, which go from the highest down. There are none if a resumed solve is done.
        slices: RangeInclusive<usize>,
        /// Their nodes.
        nodes: u64,
        /// The nodes of those that will be saved.
        saved_nodes: u64,
        /// The memory that a rank is reckoned to need.
        memory_bytes: u64,
        /// The slice in the folder that the solve resumes from.
        resumed: Option<usize>,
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
    /// A checkpoint is on disk.
    #[non_exhaustive]
    Checkpointed {
        /// The slice that it holds.
        slice: usize,
        /// Its size.
        bytes: u64,
        /// How long it took.
        elapsed: Duration,
    },
    /// Ranks are lost, and the survivors start again from what the folder holds.
    #[non_exhaustive]
    Shrunk {
        /// This rank's number among the survivors.
        rank: u32,
        /// How many they are.
        ranks: u32,
    },
}

/// What one rank has done, or all ranks.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Effort {
    /// The threads. They waited for what is left of their time after the next four.
    pub threads: u64,
    /// Decompressing input, and undoing its symmetry.
    pub input: Duration,
    /// Moves, five in a row, counts, and compressing the output.
    pub compute: Duration,
    /// Compressing, reading and writing slice files and checkpoints.
    pub files: Duration,
    /// Driving the transport.
    pub messages: Duration,
    /// Blocks that were asked of other ranks.
    pub requests: u64,
    /// Blocks that were delivered to other ranks.
    pub deliveries: u64,
    /// The bytes of the blocks that were sent.
    pub sent_bytes: u64,
    /// The most memory that one process has had resident, or 0 if the system does not tell.
    pub peak_memory_bytes: u64,
    /// The most bytes of partial results that waited at one rank when another came from a peer.
    pub peak_partial_bytes: u64,
}

impl Effort {
    pub(crate) fn encode(self) -> [u64; 10] {
        let micros = |time: Duration| time.as_micros() as u64;
        [
            self.threads,
            micros(self.input),
            micros(self.compute),
            micros(self.files),
            micros(self.messages),
            self.requests,
            self.deliveries,
            self.sent_bytes,
            self.peak_memory_bytes,
            self.peak_partial_bytes,
        ]
    }

    pub(crate) fn decode(words: [u64; 10]) -> Self {
        Self {
            threads: words[0],
            input: Duration::from_micros(words[1]),
            compute: Duration::from_micros(words[2]),
            files: Duration::from_micros(words[3]),
            messages: Duration::from_micros(words[4]),
            requests: words[5],
            deliveries: words[6],
            sent_bytes: words[7],
            peak_memory_bytes: words[8],
            peak_partial_bytes: words[9],
        }
    }
}

impl std::iter::Sum for Effort {
    fn sum<I: Iterator<Item = Self>>(efforts: I) -> Self {
        efforts.fold(Self::default(), |sum, next| Self {
            peak_memory_bytes: sum.peak_memory_bytes.max(next.peak_memory_bytes),
            peak_partial_bytes: sum.peak_partial_bytes.max(next.peak_partial_bytes),
            ..Self::decode(std::array::from_fn(|i| sum.encode()[i] + next.encode()[i]))
        })
    }
}

/// A finished solve.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Summary {
    /// On rank 0, the standard root and its counts, if the solve went that far.
    pub root: Option<(Section, Wins)>,
    /// The nodes computed, by all ranks.
    pub nodes: u64,
    /// This rank's wall time.
    pub elapsed: Duration,
    /// On rank 0 that of each rank, and on the others their own.
    pub efforts: Vec<Effort>,
}
