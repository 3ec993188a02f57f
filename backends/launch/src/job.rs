//! A job that this rank has joined.

use std::sync::{Arc, Mutex, MutexGuard};

use fabric_contract::Error;

use crate::directory::{Directory, Ending, Joined, SharedDirectory, Table};
use crate::record::{self, Field};
use crate::{Launcher, Place, Process, exit, folder, node_map, pmi, pmix};

/// Says how two ranks' terms differ, if they do. Terms are `name=value` words.
pub fn disagreement(mine: (u32, &str), theirs: (u32, &str)) -> Option<String> {
    let words = mine.1.split(' ').zip(theirs.1.split(' '));
    let (my_word, their_word) = words.into_iter().find(|(a, b)| a != b)?;
    Some(format!(
        "the ranks disagree: rank {} has {my_word}, and rank {} has {their_word}",
        mine.0, theirs.0
    ))
}

/// A rank's place in its job, and the means to find its peers. Clones share the directory.
#[derive(Clone)]
pub struct Job {
    /// Where this rank stands.
    pub place: Place,
    pub(crate) has_slow_lookups: bool,
    /// The map of nodes, if this rank has made it.
    pub(crate) node_map: Option<Vec<u8>>,
    directory: SharedDirectory,
}

impl From<Joined> for Job {
    fn from(Joined { place, directory }: Joined) -> Self {
        Self {
            place,
            has_slow_lookups: directory.has_slow_lookups(),
            node_map: None,
            directory: Arc::new(Mutex::new(directory)),
        }
    }
}

impl Job {
    /// Joins the job of the launcher that [`detect`](crate::detect) found, or makes a job of one rank.
    pub fn join(launched: Option<(Launcher, Place)>) -> Result<Self, Error> {
        let joined = match launched {
            None | Some((Launcher::Other(_), Place { ranks: 1, .. })) => {
                Ok(Joined::new(Place::ALONE, Table(Vec::new())))
            }
            Some((Launcher::Pmix, _)) => pmix::join(),
            Some((Launcher::Other(variable), _)) => Err(format!(
                "a launcher set {variable}, but offers neither PMIx nor PMI. Use `srun --mpi=pmix` or \
                 `--mpi=pmi2`, or set FABRIC_JOB_DIR to a folder that all ranks see, or build with \
                 `--features mpi`"
            )),
            Some((_, Place { ranks: 0, .. })) => {
                Err("the launcher does not say how many ranks there are: set FABRIC_RANKS".into())
            }
            Some((Launcher::Pmi(fd), place)) => pmi::join(fd, place),
            #[cfg(target_os = "linux")]
            Some((Launcher::Unserved(name), place)) => crate::unserved::join(&name, place),
            #[cfg(not(target_os = "linux"))]
            Some((Launcher::Unserved(_), _)) => unreachable!("only Linux has abstract sockets"),
            Some((Launcher::Folder(path), place)) => folder::join(path, place),
        };
        joined.map(Self::until_exit).map_err(Error::Config)
    }

    /// A job whose launcher is told if this process exits without leaving.
    pub(crate) fn until_exit(joined: Joined) -> Self {
        let job = Self::from(joined);
        exit::remember(job.directory.clone());
        job
    }

    pub(crate) fn directory(&self) -> MutexGuard<'_, Box<dyn Directory>> {
        crate::lock(&self.directory)
    }

    pub(crate) fn field(&self, rank: u32, field: Field) -> Result<Vec<u8>, String> {
        let record = self.directory().lookup(rank);
        let record =
            record.map_err(|cause| format!("rank {rank} has published no address: {cause}"))?;
        record::read(&record, field)
            .ok_or_else(|| format!("the address record of rank {rank} is cut or damaged"))
    }

    /// The address of `peer`, in a job of `ports` ports a rank.
    pub fn address(&self, peer: u32, ports: u32) -> Result<Vec<u8>, String> {
        self.field(peer / ports, Field::Address(peer % ports))
    }

    /// The process of a rank.
    pub fn process(&self, rank: u32) -> Result<Process, String> {
        bytemuck::try_pod_read_unaligned(&self.field(rank, Field::Process)?)
            .map_err(|_| format!("rank {rank} runs another version"))
    }

    /// The [door](crate::Bootstrap::door) of a rank.
    pub fn door(&self, rank: u32) -> Result<Vec<u8>, String> {
        self.field(rank, Field::Door)
    }

    /// The node of each rank, if the exchange was asked to [map](crate::Bootstrap::maps_nodes) them.
    pub fn nodes(&self) -> Result<Vec<u32>, String> {
        let packed = match &self.node_map {
            Some(packed) => packed,
            None => &self.field(0, Field::NodeMap)?,
        };
        node_map::unpack(packed, self.place.ranks)
            .ok_or_else(|| "rank 0 has not mapped the nodes".into())
    }

    /// Maps the nodes, from the records of all other ranks.
    pub(crate) fn map_nodes(&self) -> Result<Vec<u8>, String> {
        let process_of =
            |rank| if rank == self.place.rank { Ok(Process::own()) } else { self.process(rank) };
        Ok(node_map::pack(&(0..self.place.ranks).map(process_of).collect::<Result<Vec<_>, _>>()?))
    }

    /// Releases the ranks that wait for this one, which has failed. Where only ending the job can do that, it is
    /// ended when this process exits, so that the program can first print the cause.
    pub fn fail_to_start(&self, cause: &str) {
        self.directory().tell_failure(cause);
        exit::abort_job_at_exit();
    }

    /// Tells the launcher that this rank is done with the job.
    pub fn leave(&self, ending: Ending) {
        exit::forget();
        self.directory().leave(ending);
    }
}
