//! Counts and samples. They are taken as cells are finished, and written at the end of the slice.
//!
//! Counts are added up over a tree. Each sample goes to the rank that [`SampleWriters`] names, and has a fixed place in the
//! file. So in a large job, rank 0 hears from its children in the tree and from no others.

use std::sync::OnceLock;

use bytemuck::{Pod, Zeroable};
use pentago_files::{Blob, Draft, Entry, FileError, Folder, Sample, SharedDraft};
use pentago_game::{Extent, Node, Section, Wins};

use crate::comm::communicator::Communicator;
use crate::data::local_slice::{BlockId, LocalSlice};
use crate::data::partition::SampleWriters;
use crate::{Error, mix};

/// A node to record.
#[derive(Clone)]
pub(crate) struct Draw {
    /// The index of its block in the section.
    block: usize,
    pub(crate) at: [usize; 4],
    number: u64,
}

/// The node of a sample. It depends on nothing but the section.
fn draw(section: Section, number: u64) -> [usize; 4] {
    let shape = section.shape();
    let seed = mix(section.signature());
    std::array::from_fn(|q| {
        (mix(seed.wrapping_add(4 * number + q as u64)) % shape[q] as u64) as usize
    })
}

/// This rank's samples of each section, by block. A section's are drawn when it first needs them.
pub(crate) struct Sampler {
    count: u64,
    sections: Vec<OnceLock<Vec<Draw>>>,
}

impl Sampler {
    pub(crate) fn new(local: &LocalSlice, count: usize) -> Self {
        Self {
            count: count as u64,
            sections: local.partition.layouts.iter().map(|_| OnceLock::new()).collect(),
        }
    }

    /// The samples of a block, which has none before its last stage.
    pub(crate) fn within(&self, local: &LocalSlice, id: BlockId) -> &[Draw] {
        let layout = local.layout(id);
        if id.stage != layout.last_stage() {
            return &[];
        }
        let draws = self.sections[id.section].get_or_init(|| {
            let mut draws = Vec::new();
            for number in 0..self.count {
                let at = draw(layout.section, number);
                let block = layout.blocks.piece_of(at);
                if local.line(BlockId { block, ..id }).is_some() {
                    draws.push(Draw { block: layout.blocks.index(block), at, number });
                }
            }
            draws.sort_unstable_by_key(|draw| draw.block);
            draws
        });
        let block = layout.blocks.index(id.block);
        let rest = &draws[draws.partition_point(|draw| draw.block < block)..];
        &rest[..rest.iter().take_while(|draw| draw.block == block).count()]
    }
}

/// A sample on its way to the rank that writes it.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Taken {
    section: u64,
    number: u64,
    values: [[u64; 4]; 2],
}

/// What one thread has found in a slice.
#[derive(Default)]
pub(crate) struct Findings {
    wins: Vec<Wins>,
    samples: Vec<Taken>,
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
        let Node(values) = values[cell.offset(draw.at)];
        self.samples.push(Taken { section: section as u64, number: draw.number, values });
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

enum Samples {
    Rows(Vec<Sample>),
    /// Other ranks have written them, and have read them back.
    Written(Draft),
}

/// The counts and samples of a slice, on rank 0.
pub(crate) struct Results {
    counts: Vec<(Section, Wins)>,
    samples: Samples,
}

/// The rows of a rank's sections, which must have all their samples.
fn rows(
    mut taken: Vec<Taken>,
    own: &[usize],
    sections: &[Section],
    samples_each: usize,
) -> Result<Vec<Sample>, Error> {
    taken.sort_unstable_by_key(|sample| (sample.section, sample.number));
    let due = own
        .iter()
        .flat_map(|&section| (0..samples_each as u64).map(move |number| (section as u64, number)));
    if !taken.iter().map(|sample| (sample.section, sample.number)).eq(due) {
        return Err(Error::stray("a sample"));
    }
    let row = |sample: &Taken| {
        let section = sections[sample.section as usize];
        let mut row = [section.board(draw(section, sample.number)); 9];
        row[1..].copy_from_slice(sample.values.as_flattened());
        row
    };
    Ok(taken.iter().map(row).collect())
}

impl Results {
    /// Puts together what all ranks have found.
    pub(crate) fn gather(
        comm: &mut Communicator<'_>,
        folder: &Folder,
        sections: &[Section],
        samples_each: usize,
        findings: &Findings,
    ) -> Result<Option<Self>, Error> {
        let path = folder.file(Entry::Samples, sections[0].stones());
        let writers = SampleWriters::new(sections.len(), samples_each, comm.ranks);
        let is_first = comm.rank == 0;
        // The draft is there before any rank's exchange ends.
        let draft =
            (is_first && writers.is_shared()).then(|| Draft::create(path.clone())).transpose()?;
        let addressed = findings
            .samples
            .iter()
            .map(|&sample| (writers.rank_of(sample.section as usize), sample));
        let taken = comm.exchange(addressed)?;
        let own: Vec<_> =
            (0..sections.len()).filter(|&section| writers.rank_of(section) == comm.rank).collect();
        let rows = rows(taken, &own, sections, samples_each)?;

        if writers.is_shared() {
            let head = pentago_files::samples_head(sections.len() * samples_each);
            let piece = match own.first() {
                Some(first) => {
                    let offset = head.len() + first * samples_each * size_of::<Sample>();
                    Some((offset as u64, bytemuck::cast_slice(&rows).to_vec()))
                }
                None => is_first.then_some((0, head)),
            };
            let mut file = None;
            if let Some((offset, bytes)) = piece {
                file.insert(SharedDraft::open(path, comm.ranks)?).write(offset, bytes)?;
            }
            comm.barrier()?;
            file.map_or(Ok(()), SharedDraft::read_back)?;
        }

        let mut wins: Vec<_> = findings.wins.iter().map(|wins| [wins.black, wins.white]).collect();
        wins.resize(sections.len(), [0; 2]);
        comm.sum_at_first(wins.as_flattened_mut())?;
        let counts = sections
            .iter()
            .zip(wins)
            .map(|(&section, [black, white])| (section, Wins { black, white }));
        let samples = draft.map_or(Samples::Rows(rows), Samples::Written);
        Ok(is_first.then(|| Self { counts: counts.collect(), samples }))
    }

    /// The counts go last, so a slice that has them has all its files.
    pub(crate) fn write(self, folder: &Folder) -> Result<(), FileError> {
        let slice = self.counts[0].0.stones();
        match self.samples {
            Samples::Rows(rows) => {
                pentago_files::write_samples(folder.file(Entry::Samples, slice), &rows)?
            }
            Samples::Written(draft) => draft.finish()?,
        }
        pentago_files::write_counts(folder.file(Entry::Counts, slice), &self.counts)
    }
}

#[cfg(test)]
mod tests {
    use fabric_backends::{Config, Simulation, Transport, simulate};

    use super::*;
    use crate::Settings;

    #[test]
    fn rank_0_gets_the_results_of_all_ranks_from_a_logarithmic_number_of_them() {
        let root: Section = "61166116".parse().unwrap();
        let sections = root.descendants().swap_remove(33);
        for ranks in [64, 256, 1024] {
            let home = tempfile::tempdir().unwrap();
            let folder = Folder::join(home.path());
            let mut simulation = Simulation::new(1);
            simulation.calm = true;
            let job = simulate(&simulation, ranks, &Config::default(), |port| {
                let rank = port.info().address.rank;
                let mut findings = Findings::default();
                for section in 0..sections.len() {
                    findings.count(section, Wins { black: 1, white: 0 });
                }
                let values = [[rank.into(); 4], [0; 4]];
                findings.samples.push(Taken {
                    section: rank as u64 % 44,
                    number: rank as u64 / 44,
                    values,
                });
                let samples_each = ranks as usize / 44;
                findings.samples.retain(|sample| sample.number < samples_each as u64);
                let all = fabric_backends::Group::new(port, 0..ranks as usize)?;
                let comm =
                    &mut Communicator::new(port, all, &Settings::new(root, home.path().into()))?;
                if let Some(results) =
                    Results::gather(comm, &folder, &sections, samples_each, &findings)?
                {
                    assert!(results.counts.iter().all(|(_, wins)| wins.black == u64::from(ranks)));
                    results.write(&folder)?;
                }
                Ok::<_, Error>(port.counters())
            });
            let first = job.unwrap().results.swap_remove(0).unwrap();
            println!(
                "{ranks} ranks: rank 0 has {} contacts, and gets {} deliveries",
                first.first_contacts, first.received.deliveries
            );
            assert!(
                first.first_contacts.max(first.received.deliveries) <= 2 * u64::from(ranks.ilog2())
            );
            let rows = pentago_files::read_samples(&folder.file(Entry::Samples, 33)).unwrap();
            assert!(rows.iter().map(|row| row[1]).eq((0..44).flat_map(|section| {
                (0..u64::from(ranks) / 44).map(move |number| 44 * number + section)
            })));
        }
    }
}
