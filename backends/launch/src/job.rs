//! A job that this rank has joined.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use fabric_transport::Error;

use crate::{Launcher, Place, exit, folder, pmi, pmix};

/// Where the ranks of a job leave a card for each other. Cards are ASCII, with no spaces.
pub(crate) trait Directory: Send {
    /// Publishes this rank's card, which others can read after the next fence.
    fn publish(&mut self, card: &str) -> Result<(), String>;
    /// Waits for all ranks.
    fn fence(&mut self) -> Result<(), String>;
    /// Another rank's card.
    fn lookup(&mut self, rank: u32) -> Result<String, String>;
    /// Whether a lookup may have to ask another node.
    fn has_slow_lookups(&self) -> bool {
        false
    }
    /// Tells the ranks that wait to meet this one that it has failed, if that ends no process.
    fn tell_failure(&mut self, _cause: &str) {}
    /// Makes the launcher end every rank, this one included.
    fn abort(&mut self) {}
    /// Tells the launcher that this rank is done with the job.
    fn leave(&mut self, _ending: Ending) {}
}

/// How a rank's part in a job has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// Every port has closed.
    Closed,
    /// The rank has an error, and tells of it by itself.
    Failed,
}

/// How long ranks wait for each other at the start, under a launcher that might never end them.
pub(crate) fn join_timeout() -> Result<Duration, String> {
    let Ok(text) = std::env::var("FABRIC_JOIN_TIMEOUT") else {
        return Ok(Duration::from_secs(600));
    };
    let seconds = text.trim().parse::<std::num::NonZeroU32>();
    let wrong = |_| format!("FABRIC_JOIN_TIMEOUT is `{text}`, but must be a number of seconds");
    Ok(Duration::from_secs(seconds.map_err(wrong)?.get().into()))
}

pub(crate) fn not_joined(who: &str, timeout: Duration) -> String {
    format!("{who} has not joined the job within {timeout:?}, which FABRIC_JOIN_TIMEOUT sets")
}

/// Every rank's card, at hand. A job of one rank starts with none.
pub(crate) struct Table(pub(crate) Vec<String>);

impl Directory for Table {
    fn publish(&mut self, card: &str) -> Result<(), String> {
        self.0 = vec![card.into()];
        Ok(())
    }

    fn fence(&mut self) -> Result<(), String> {
        Ok(())
    }

    fn lookup(&mut self, rank: u32) -> Result<String, String> {
        self.0.get(rank as usize).cloned().ok_or_else(|| "there is no such rank".into())
    }
}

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
    directory: Arc<Mutex<Box<dyn Directory>>>,
}

impl Job {
    /// A job that uses `directory`.
    pub(crate) fn new(place: Place, directory: impl Directory + 'static) -> Self {
        Self {
            place,
            has_slow_lookups: directory.has_slow_lookups(),
            directory: Arc::new(Mutex::new(Box::new(directory))),
        }
    }

    /// Joins the job of the launcher that [`detect`](crate::detect) found, or makes a job of one rank.
    pub fn join(launched: Option<(Launcher, Place)>) -> Result<Self, Error> {
        let joined = match launched {
            None | Some((Launcher::Other(_), Place { ranks: 1, .. })) => {
                Ok(Self::new(Place::ALONE, Table(Vec::new())))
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
            Some((Launcher::Folder(path), place)) => folder::join(path, place),
        };
        joined.inspect(exit::remember).map_err(Error::Config)
    }

    pub(crate) fn directory(&self) -> MutexGuard<'_, Box<dyn Directory>> {
        crate::lock(&self.directory)
    }

    pub(crate) fn field(&self, rank: u32, index: usize) -> Result<Vec<u8>, String> {
        let card = self.directory().lookup(rank);
        let card =
            card.map_err(|cause| format!("rank {rank} has published no address: {cause}"))?;
        let field = card.split('-').nth(index).and_then(|field| hex::decode(field).ok());
        field.ok_or_else(|| format!("rank {rank} has published a malformed address"))
    }

    /// The address of `peer`, in a job of `ports` ports a rank.
    pub fn address(&self, peer: u32, ports: u32) -> Result<Vec<u8>, String> {
        self.field(peer / ports, 1 + (peer % ports) as usize)
    }

    /// The directory, unless another thread is using it.
    pub(crate) fn idle_directory(&self) -> Option<MutexGuard<'_, Box<dyn Directory>>> {
        self.directory.try_lock().ok()
    }

    /// Releases the ranks that wait to meet this one, which has failed. Where only ending the job can do that, it is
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
