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
}

impl Effort {
    pub(crate) fn encode(self) -> [u64; 9] {
        let [a, b, c, d] = [self.input, self.compute, self.files, self.messages]
            .map(|time| time.as_micros() as u64);
        [
            self.threads,
            a,
            b,
            c,
            d,
            self.requests,
            self.deliveries,
            self.sent_bytes,
            self.peak_memory_bytes,
        ]
    }

    pub(crate) fn decode(
        [threads, a, b, c, d, requests, deliveries, sent_bytes, peak_memory_bytes]: [u64; 9],
    ) -> Self {
        let [input, compute, files, messages] = [a, b, c, d].map(Duration::from_micros);
        Self {
            threads,
            input,
            compute,
            files,
            messages,
            requests,
            deliveries,
            sent_bytes,
            peak_memory_bytes,
        }
    }
}

impl std::iter::Sum for Effort {
    fn sum<I: Iterator<Item = Self>>(efforts: I) -> Self {
        efforts.fold(Self::default(), |sum, next| {
            let added = Self::decode(std::array::from_fn(|i| sum.encode()[i] + next.encode()[i]));
            Self { peak_memory_bytes: sum.peak_memory_bytes.max(next.peak_memory_bytes), ..added }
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
