//! Counts and samples: taken as cells are finished, gathered on rank 0, and written behind the solve.

use std::sync::OnceLock;

use pentago_files::{Blob, Entry, FileError, Folder, Sample};
use pentago_game::{CELL_SIDE, Extent, Node, Section, Wins};

use crate::post::Post;
use crate::share::Share;
use crate::{Error, mix};

/// A node to record.
pub(crate) struct Draw {
    /// The first node of its cell.
    cell: u64,
    at: [usize; 4],
    number: u64,
}

fn key(at: [usize; 4]) -> u64 {
    at.iter().fold(0, |key, &entry| key << 16 | (entry / CELL_SIDE) as u64)
}

/// The node of a sample. It depends on nothing but the section.
fn draw(section: Section, number: u64) -> [usize; 4] {
    let (shape, seed) = (section.shape(), mix(section.signature()));
    std::array::from_fn(|q| {
        (mix(seed.wrapping_add(4 * number + q as u64)) % shape[q] as u64) as usize
    })
}

/// The samples of each section, by cell. A section's are drawn when this rank first needs them.
pub(crate) struct Sampler {
    count: u64,
    sections: Vec<(Section, OnceLock<Vec<Draw>>)>,
}

impl Sampler {
    pub(crate) fn new(share: &Share, count: usize) -> Self {
        let sections =
            share.partition.layouts.iter().map(|layout| (layout.section, OnceLock::new()));
        Self { count: count as u64, sections: sections.collect() }
    }

    pub(crate) fn within(&self, section: usize, cell: Extent) -> &[Draw] {
        let (section, draws) = &self.sections[section];
        let draws = draws.get_or_init(|| {
            let nodes = (0..self.count).map(|number| (draw(*section, number), number));
            let mut draws: Vec<_> =
                nodes.map(|(at, number)| Draw { cell: key(at), at, number }).collect();
            draws.sort_unstable_by_key(|draw| draw.cell);
            draws
        });
        let cell = key(cell.start);
        let rest = &draws[draws.partition_point(|draw| draw.cell < cell)..];
        &rest[..rest.iter().take_while(|draw| draw.cell == cell).count()]
    }
}

/// A section, then a sample's number and node, or else [`COUNTS`] and each side's wins.
type Record = [u64; 10];
const COUNTS: u64 = u64::MAX;

/// What one thread has found in a slice.
#[derive(Default)]
pub(crate) struct Findings {
    wins: Vec<Wins>,
    samples: Vec<Record>,
    /// A section, one of its blocks, and where that lies in this rank's spool.
    pub(crate) blobs: Vec<(usize, usize, Blob)>,
}

impl Findings {
    pub(crate) fn count(&mut self, section: usize, wins: Wins) {
        if self.wins.len() <= section {
            self.wins.resize(section + 1, Wins::default());
        }
        self.wins[section] += wins;
    }

    pub(crate) fn sample(&mut self, section: usize, draw: &Draw, cell: Extent, values: &[Node]) {
        let mut record = [section as u64, draw.number, 0, 0, 0, 0, 0, 0, 0, 0];
        record[2..].copy_from_slice(values[cell.offset(draw.at)].0.as_flattened());
        self.samples.push(record);
    }

    pub(crate) fn saved(&mut self, section: usize, block: usize, blob: Blob) {
        self.blobs.push((section, block, blob));
    }

    pub(crate) fn merge(mut self, other: Self) -> Self {
        other.wins.into_iter().enumerate().for_each(|(section, wins)| self.count(section, wins));
        self.samples.extend(other.samples);
        self.blobs.extend(other.blobs);
        self
    }
}

/// The counts and samples of a slice, on rank 0.
pub(crate) struct Results {
    slice: usize,
    pub(crate) counts: Vec<(Section, Wins)>,
    samples: Vec<Record>,
}

impl Results {
    /// Brings every rank's findings to rank 0.
    pub(crate) fn gather(
        post: &mut Post<'_>,
        sections: &[Section],
        samples_each: usize,
        findings: &Findings,
    ) -> Result<Option<Self>, Error> {
        let counted =
            findings.wins.iter().enumerate().filter(|(_, wins)| **wins != Wins::default());
        let counts = counted.map(|(section, wins)| {
            [section as u64, COUNTS, wins.black, wins.white, 0, 0, 0, 0, 0, 0]
        });
        let records = counts.chain(findings.samples.iter().copied()).map(|record| (0, record));
        let (counted, samples): (Vec<_>, Vec<_>) =
            post.exchange(records)?.into_iter().partition(|r| r[1] == COUNTS);
        if post.rank > 0 {
            return Ok(None);
        }
        let is_stray = |record: &Record| record[0] >= sections.len() as u64;
        if samples.len() != sections.len() * samples_each
            || counted.iter().chain(&samples).any(is_stray)
        {
            return Err(Error::stray("counts or samples"));
        }
        let mut counts: Vec<_> =
            sections.iter().map(|&section| (section, Wins::default())).collect();
        counted.iter().for_each(|record| {
            counts[record[0] as usize].1 += Wins { black: record[2], white: record[3] }
        });
        Ok(Some(Self { slice: sections[0].stones(), counts, samples }))
    }

    /// The counts go last, so a slice that has them has all its files.
    pub(crate) fn write(mut self, folder: &Folder) -> Result<(), FileError> {
        self.samples.sort_unstable_by_key(|record| (record[0], record[1]));
        let row = |&[section, number, ref node @ ..]: &Record| -> Sample {
            let section = self.counts[section as usize].0;
            std::array::from_fn(|i| {
                if i == 0 { section.board(draw(section, number)) } else { node[i - 1] }
            })
        };
        pentago_files::write_samples(
            folder.file(Entry::Samples, self.slice),
            &self.samples.iter().map(row).collect::<Vec<_>>(),
        )?;
        pentago_files::write_counts(folder.file(Entry::Counts, self.slice), &self.counts)
    }
}
