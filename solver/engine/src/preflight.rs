//! Everything that can be refused before any work, and the ranks' agreement on it.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::RangeInclusive;

use bytesize::ByteSize;
use pentago_files::{Entry, FileError, Folder, Rival};
use pentago_game::Section;

use crate::comm::communicator::Communicator;
use crate::data::partition::Partition;
use crate::plan::memory::Budget;
use crate::settings::FULL;
use crate::store::restart::Restart;
use crate::store::resume::{self, Start};
use crate::{Error, Settings};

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
    fn new(settings: &Settings, start: Start, comm: &Communicator<'_>) -> Result<Self, String> {
        let root = settings.root.standard();
        let last = settings.last_slice();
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
            Partition::new(&sections[slice], comm.ranks, settings.schedule, settings.key)
        };
        let budget = Budget::new(settings, comm.ranks, (last..=top).rev().map(partition));
        if budget.needed_bytes() > settings.memory_bytes && start != Start::Done {
            return Err(format!(
                "{} of memory a rank is too little for section {root}: {} would do, or more ranks",
                ByteSize(settings.memory_bytes),
                crate::memory_flag(budget.needed_bytes())
            ));
        }
        if let Some(restart) = &mut restart {
            restart.read_indexes(&partition(top), comm.rank).map_err(|error| error.to_string())?;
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
pub(crate) fn check(
    comm: &mut Communicator<'_>,
    settings: &Settings,
) -> Result<(Plan, Folder), Error> {
    comm.exchange::<u8>([])?;
    let Settings { schedule, key, input, save, samples, stop_after, resume, trace, .. } = settings;
    let mut hasher = DefaultHasher::new();
    (
        settings.root.standard(),
        schedule,
        key,
        input,
        save,
        samples,
        stop_after,
        resume,
        trace,
        settings.restart.is_some(),
    )
        .hash(&mut hasher);
    let extremes = comm.max(&[hasher.finish(), !hasher.finish()])?;
    comm.agree(if extremes[0] != !extremes[1] {
        Err("the ranks were given different sections or settings".into())
    } else if comm.is_simulated && settings.threads > 1 {
        Err("a simulated rank has one thread".into())
    } else {
        settings.check()
    })?;

    // A folder that is not there yet is made last, so that a refusal leaves nothing behind.
    let path = &settings.folder;
    let is_first = comm.rank == 0;
    let rival = if comm.ranks < comm.port.info().ranks { Rival::LostRank } else { Rival::Job };
    let found = (is_first && *resume && Folder::join(path).check_exists().is_ok()).then(|| {
        let folder = Folder::claim(path, true, rival)?;
        let start = Start::find(&folder, settings)?;
        resume::mend_indexes(&folder)?;
        Ok::<_, FileError>((folder, start))
    });
    let (folder, start) = comm.agree(found.transpose())?.unzip();
    let start = Start::decode(&comm.max(&start.unwrap_or(Start::Afresh).encode())?);
    let plan = comm.agree(Plan::new(settings, start, comm))?;
    let claimed = is_first.then(|| folder.map_or_else(|| Folder::claim(path, *resume, rival), Ok));
    // The others look only once the folder is made, since NFS would remember their miss.
    let folder = comm.agree(claimed.transpose())?.unwrap_or_else(|| Folder::join(path));
    check_all_see(comm, &folder)?;
    Ok((plan, folder))
}

/// Refuses the solve if a rank does not see the folder. Rank 0 names the first such rank, since its output is the one that
/// is read. That rank adds its system's error.
fn check_all_see(comm: &mut Communicator<'_>, folder: &Folder) -> Result<(), Error> {
    let seen = folder.check_exists();
    let precedence = if seen.is_err() { comm.ranks - comm.rank } else { 0 };
    let highest = comm.max(&[precedence.into()])?[0];
    if highest == 0 {
        return Ok(());
    }
    let first = u64::from(comm.ranks) - highest;
    let cause = match seen {
        Err(error) if first == u64::from(comm.rank) => Some(format!("on rank {first}, {error}")),
        _ if comm.rank == 0 => Some(format!(
            "{}: rank {first} does not see this folder, and all ranks write to it",
            folder.path().display()
        )),
        _ => None,
    };
    Err(Error::Refused(cause))
}
