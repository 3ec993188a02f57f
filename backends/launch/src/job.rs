//! A job that this rank has joined.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use fabric_transport::Error;

use crate::{Launcher, Place, folder, pmi, pmix};

/// Where the ranks of a job leave a card for each other. Cards are ASCII, with no spaces.
pub trait Directory: Send {
    /// Publishes this rank's card, which others can read after the next fence.
    fn publish(&mut self, card: &str) -> Result<(), String>;
    /// Waits for all ranks.
    fn fence(&mut self) -> Result<(), String>;
    /// Another rank's card.
    fn lookup(&mut self, rank: u32) -> Result<String, String>;
    /// Makes the launcher end every rank, if it can.
    fn abort(&mut self, _cause: &str) {}
    /// Tells the launcher that this rank has ended well.
    fn leave(&mut self) {}
}

/// The directory of a job of one rank.
struct Alone(String);

impl Directory for Alone {
    fn publish(&mut self, card: &str) -> Result<(), String> {
        card.clone_into(&mut self.0);
        Ok(())
    }

    fn fence(&mut self) -> Result<(), String> {
        Ok(())
    }

    fn lookup(&mut self, _: u32) -> Result<String, String> {
        Ok(self.0.clone())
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
    directory: Arc<Mutex<Box<dyn Directory>>>,
}

impl Job {
    /// A job that uses `directory`.
    pub fn new(place: Place, directory: impl Directory + 'static) -> Self {
        Self { place, directory: Arc::new(Mutex::new(Box::new(directory))) }
    }

    /// Joins the job of the launcher that [`detect`](crate::detect) found, or makes a job of one rank.
    pub fn join(launched: Option<(Launcher, Place)>) -> Result<Self, Error> {
        let joined = match launched {
            None | Some((Launcher::Other(_), Place { ranks: 1, .. })) => {
                Ok(Self::new(Place::ALONE, Alone(String::new())))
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
        joined.map_err(Error::Config)
    }

    fn directory(&self) -> MutexGuard<'_, Box<dyn Directory>> {
        self.directory.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Publishes the addresses of this rank's ports, and waits until all ranks agree on `terms`.
    pub fn meet(&self, terms: &str, addresses: &[Vec<u8>]) -> Result<(), Error> {
        let fields = [terms.as_bytes()].into_iter().chain(addresses.iter().map(Vec::as_slice));
        let card = fields.map(hex::encode).collect::<Vec<_>>().join("-");
        self.directory().publish(&card).map_err(Error::Fabric)?;
        let unmet = |cause| Error::Config(format!("{cause}. Do all ranks run the same back end?"));
        self.directory().fence().map_err(unmet)?;
        // If every rank agrees with the next, all agree, and no rank is asked by everyone.
        let (me, next) = (self.place.rank, (self.place.rank + 1) % self.place.ranks);
        let theirs = self.field(next, 0).map_err(unmet)?;
        if let Some(cause) = disagreement((me, terms), (next, &String::from_utf8_lossy(&theirs))) {
            return Err(Error::Config(cause));
        }
        self.directory().fence().map_err(Error::Config)
    }

    fn field(&self, rank: u32, index: usize) -> Result<Vec<u8>, String> {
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

    /// Releases the ranks that wait to meet this one, which has failed.
    pub fn abort(&self, cause: &str) {
        self.directory().abort(cause);
    }

    /// Tells the launcher that this rank has ended well.
    pub fn leave(&self) {
        self.directory().leave();
    }
}
