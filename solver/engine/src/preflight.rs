//! Everything that can be refused before any work, and the ranks' agreement on it.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::RangeInclusive;
use std::path::Path;

use bytesize::ByteSize;
use fabric_transport::{Collective, Transport};
use pentago_files::{Blob, FileError, Folder, SliceFile};
use pentago_game::{Node, Section};

use crate::memory::Budget;
use crate::partition::Partition;
use crate::share::{Place, Share};
use crate::{Error, Settings, talk};

/// The stones of a full board.
const FULL: usize = 36;
const MOST_THREADS: usize = 4096;
const MOST_SAMPLES: usize = 1 << 20;

/// The slice that a solve goes on from.
pub(crate) struct Restart {
    file: SliceFile,
    /// For each of the slice's sections, its position in the file, and its index if this rank needs it.
    sections: Vec<(usize, Vec<Blob>)>,
}

impl Restart {
    /// Opens the file, and returns it with its slice.
    fn open(
        path: &Path,
        root: Section,
        slices: &[Vec<Section>],
    ) -> Result<(Self, usize), FileError> {
        let file = SliceFile::open(path)?;
        let slice =
            file.sections().first().ok_or_else(|| file.error("it holds no sections"))?.stones();
        if slice <= root.stones() {
            let stones = root.stones();
            return Err(file.error(format!(
                "it holds slice {slice}, and section {root} needs one above {stones}"
            )));
        }
        let mut held: Vec<_> = file.sections().iter().copied().zip(0..).collect();
        held.sort();
        if !held.iter().map(|held| &held.0).eq(&slices[slice]) {
            let lacking = slices[slice].iter().find(|section| !file.sections().contains(section));
            let cause = lacking.map_or("holds other sections too".into(), |section| {
                format!("lacks section {section}")
            });
            return Err(
                file.error(format!("this is not slice {slice} of a solve of {root}: it {cause}"))
            );
        }
        Ok((
            Self { file, sections: held.into_iter().map(|held| (held.1, Vec::new())).collect() },
            slice,
        ))
    }

    /// Reads and checks the indexes of the sections in which this rank has blocks.
    fn read_indexes(&mut self, partition: &Partition, rank: u32) -> Result<(), FileError> {
        for (section, (position, index)) in self.sections.iter_mut().enumerate() {
            if partition
                .lines_of(rank, section, partition.layouts[section].last_stage())
                .next()
                .is_some()
            {
                *index = self.file.index(*position)?;
            }
        }
        Ok(())
    }

    pub(crate) fn read(
        &self,
        share: &Share,
        place: Place,
        values: &mut [Node],
    ) -> Result<(), FileError> {
        let (position, index) = &self.sections[place.section];
        self.file.read_block(
            *position,
            index[share.layout(place).blocks.index(place.block)],
            values,
        )
    }
}

/// A solve that may start.
pub(crate) struct Plan {
    /// The sections of each slice.
    pub(crate) sections: Vec<Vec<Section>>,
    /// The slices to compute. The one above them is loaded, or has full boards.
    pub(crate) slices: RangeInclusive<usize>,
    pub(crate) restart: Option<Restart>,
    pub(crate) budget: Budget,
}

impl Plan {
    fn new(settings: &Settings, rank: u32, ranks: u32) -> Result<Self, String> {
        let (root, stones) = (settings.root.standard(), settings.root.stones());
        if stones == FULL {
            return Err(format!("section {root} has full boards, so there is nothing to solve"));
        } else if !(1..=MOST_THREADS).contains(&settings.threads) {
            return Err(format!(
                "a rank can have 1 to {MOST_THREADS} threads, not {}",
                settings.threads
            ));
        } else if settings.samples > MOST_SAMPLES {
            return Err(format!(
                "a section can have {MOST_SAMPLES} samples at most, not {}",
                settings.samples
            ));
        }
        let sections = root.descendants();
        let restart = settings.restart.as_ref().map(|path| Restart::open(path, root, &sections));
        let (mut restart, top) = restart.transpose().map_err(|error| error.to_string())?.unzip();
        let (top, last) = (top.unwrap_or(FULL), settings.stop_after.unwrap_or(stones).max(stones));
        if last >= top {
            return Err(format!(
                "the solve cannot stop after slice {last}, since it starts with slice {}",
                top - 1
            ));
        }

        let partition =
            |slice: usize| Partition::new(&sections[slice], ranks, settings.schedule, settings.key);
        let budget = Budget::new(settings, ranks, (last..=top).rev().map(partition));
        if budget.needed_bytes() > settings.memory_bytes {
            let needed_mib = budget.needed_bytes().div_ceil(1 << 20);
            let needed = if needed_mib < 10 << 10 {
                format!("{needed_mib}M")
            } else {
                format!("{}G", needed_mib.div_ceil(1 << 10))
            };
            return Err(format!(
                "{} of memory a rank is too little for section {root}: {needed} would do, or more ranks",
                ByteSize(settings.memory_bytes)
            ));
        }
        if let Some(restart) = &mut restart {
            restart.read_indexes(&partition(top), rank).map_err(|error| error.to_string())?;
        }
        Ok(Self { slices: last..=top - 1, sections, restart, budget })
    }
}

/// Passes `own` on if every rank's is good. Otherwise all ranks refuse, and the first to fail has the cause.
pub(crate) fn agree<T>(port: &mut impl Transport, own: Result<T, String>) -> Result<T, Error> {
    let precedence = u64::MAX - u64::from(port.info().address.rank);
    let first =
        talk::collect(port, Collective::Max, &[if own.is_err() { precedence } else { 0 }])?[0];
    match own {
        Ok(own) if first == 0 => Ok(own),
        own => Err(Error::Refused(own.err().filter(|_| first == precedence))),
    }
}

/// Checks the settings on all ranks, and then claims the folder. It ends the port's open phase.
pub(crate) fn check(
    port: &mut impl Transport,
    settings: &Settings,
) -> Result<(Plan, Folder), Error> {
    let (rank, ranks) = (port.info().address.rank, port.info().ranks);
    talk::exchange::<u8>(port, [])?;

    let (Settings { schedule, key, save, samples, stop_after, .. }, mut hasher) =
        (settings, DefaultHasher::new());
    (
        settings.root.standard(),
        schedule,
        key,
        save,
        samples,
        stop_after,
        settings.restart.is_some(),
    )
        .hash(&mut hasher);
    let extremes = talk::collect(port, Collective::Max, &[hasher.finish(), !hasher.finish()])?;
    let plan = match extremes[0] == !extremes[1] {
        true => talk::while_polling(port, || Plan::new(settings, rank, ranks))?,
        false => Err("the ranks were given different sections or settings".into()),
    };
    let plan = agree(port, plan)?;

    let claim = || {
        if rank == 0 { Folder::claim(&settings.folder) } else { Ok(Folder::join(&settings.folder)) }
    };
    let folder = talk::while_polling(port, claim)?.map_err(|error| error.to_string());
    let folder = agree(port, folder)?;
    let is_shared = folder.path().is_dir() || !settings.saves(*plan.slices.start());
    let unseen = || {
        format!(
            "{}: rank {rank} does not see this folder, and all ranks write slices",
            folder.path().display()
        )
    };
    agree(port, is_shared.then_some(()).ok_or_else(unseen))?;
    Ok((plan, folder))
}
