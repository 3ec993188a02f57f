//! Everything that can be refused before any work, and the ranks' agreement on it.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::RangeInclusive;
use std::path::Path;

use bytesize::ByteSize;
use fabric_transport::Collective;
use pentago_files::{Blob, Entry, FileError, Folder, SliceFile};
use pentago_game::{Node, Section};

use crate::memory::Budget;
use crate::partition::Partition;
use crate::post::Post;
use crate::resume::{self, Start};
use crate::settings::FULL;
use crate::share::{Place, Share};
use crate::{Error, Settings};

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

/// Refuses what no number of ranks could solve.
pub(crate) fn check_settings(settings: &Settings) -> Result<(), String> {
    let Settings { root, threads, samples, gather_limit, line_limit, .. } = *settings;
    Err(if root.stones() == FULL {
        format!("section {} has full boards, so there is nothing to solve", root.standard())
    } else if !(1..=MOST_THREADS).contains(&threads) {
        format!("a rank can have 1 to {MOST_THREADS} threads, not {threads}")
    } else if samples > MOST_SAMPLES {
        format!("a section can have {MOST_SAMPLES} samples at most, not {samples}")
    } else if gather_limit.min(line_limit) == 0 {
        "a limit on lines must be 1 at least".into()
    } else if settings.last_slice() >= FULL {
        format!(
            "the solve cannot stop after slice {}, since it starts with slice {}",
            settings.last_slice(),
            FULL - 1
        )
    } else {
        return Ok(());
    })
}

/// A solve that may start.
pub(crate) struct Plan {
    /// The sections of each slice.
    pub(crate) sections: Vec<Vec<Section>>,
    /// The slices to compute. The one above them is loaded, or has full boards.
    pub(crate) slices: RangeInclusive<usize>,
    pub(crate) start: Start,
    pub(crate) restart: Option<Restart>,
    pub(crate) budget: Budget,
}

impl Plan {
    fn new(settings: &Settings, start: Start, post: &Post<'_>) -> Result<Self, String> {
        let (root, last) = (settings.root.standard(), settings.last_slice());
        let sections = root.descendants();
        let (file, top) = match start {
            Start::Afresh => (settings.restart.clone(), FULL),
            Start::Saved(slice) => {
                (Some(Folder::join(&settings.folder).file(Entry::Slice, slice)), slice)
            }
            Start::Checkpoint(slice, _) => (None, slice),
            Start::Done => (None, last),
        };
        let restart = file.map(|path| Restart::open(&path, root, &sections)).transpose();
        let (mut restart, slice) = restart.map_err(|error| error.to_string())?.unzip();
        let top = slice.unwrap_or(top);
        if last >= top && start != Start::Done {
            return Err(format!(
                "the solve cannot stop after slice {last}, since it starts with slice {}",
                top - 1
            ));
        }

        let partition = |slice: usize| {
            Partition::new(&sections[slice], post.ranks, settings.schedule, settings.key)
        };
        let budget = Budget::new(settings, post.ranks, (last..=top).rev().map(partition));
        if budget.needed_bytes() > settings.memory_bytes && start != Start::Done {
            return Err(format!(
                "{} of memory a rank is too little for section {root}: {} would do, or more ranks",
                ByteSize(settings.memory_bytes),
                crate::memory_flag(budget.needed_bytes())
            ));
        }
        if let Some(restart) = &mut restart {
            restart.read_indexes(&partition(top), post.rank).map_err(|error| error.to_string())?;
        }
        Ok(Self {
            slices: last + usize::from(start == Start::Done)
                ..=top - usize::from(start != Start::Done),
            sections,
            start,
            restart,
            budget,
        })
    }
}

/// Checks the settings on all ranks, and claims the folder. It ends the port's open phase.
pub(crate) fn check(post: &mut Post<'_>, settings: &Settings) -> Result<(Plan, Folder), Error> {
    post.exchange::<u8>([])?;
    let (Settings { schedule, key, save, samples, stop_after, resume, trace, .. }, mut hasher) =
        (settings, DefaultHasher::new());
    (
        settings.root.standard(),
        schedule,
        key,
        save,
        samples,
        stop_after,
        resume,
        trace,
        settings.restart.is_some(),
    )
        .hash(&mut hasher);
    let extremes = post.collect(Collective::Max, &[hasher.finish(), !hasher.finish()])?;
    post.agree(if extremes[0] != !extremes[1] {
        Err("the ranks were given different sections or settings".into())
    } else if post.is_simulated && settings.threads > 1 {
        Err("a simulated rank has one thread".into())
    } else {
        check_settings(settings)
    })?;

    // A folder that is not there yet is made last, so that a refusal leaves nothing behind.
    let (path, is_first) = (&settings.folder, post.rank == 0);
    let found = (is_first && *resume && path.is_dir()).then(|| {
        let folder = Folder::claim(path, true)?;
        let start = Start::find(&folder, settings)?;
        resume::mend_indexes(&folder)?;
        Ok::<_, FileError>((folder, start))
    });
    let (folder, start) = post.agree(found.transpose())?.unzip();
    let start =
        Start::decode(&post.collect(Collective::Max, &start.unwrap_or(Start::Afresh).encode())?);
    let plan = post.agree(Plan::new(settings, start, post))?;
    let claim = || if is_first { Folder::claim(path, *resume) } else { Ok(Folder::join(path)) };
    let folder = post.agree(folder.map_or_else(claim, Ok))?;
    let unseen = format!(
        "{}: rank {} does not see this folder, and all ranks write to it",
        path.display(),
        post.rank
    );
    post.agree(path.is_dir().then_some(()).ok_or(unseen))?;
    Ok((plan, folder))
}
