//! A directory in a folder that all ranks see, for launchers that offer nothing better.

use std::fs;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use crate::directory::{Directory, Ending, Joined, join_timeout, not_joined};
use crate::environment::Place;

const LONGEST_NAP: Duration = Duration::from_millis(300);

struct Folder {
    path: PathBuf,
    place: Place,
    timeout: Duration,
    fences: u32,
    written: Vec<PathBuf>,
}

pub(crate) fn join(path: PathBuf, place: Place) -> Result<Joined, String> {
    fs::create_dir_all(&path)
        .map_err(|error| format!("cannot make {}: {error}", path.display()))?;
    if path.join(format!("record-{}", place.rank)).exists() {
        return Err(format!("{} holds the files of another job: remove it", path.display()));
    }
    Ok(Joined::new(
        place,
        Folder { path, place, timeout: join_timeout()?, fences: 0, written: Vec::new() },
    ))
}

impl Folder {
    fn write(&mut self, name: &str, text: &str) -> Result<(), String> {
        let draft = self.path.join(format!("draft-{}", self.place.rank));
        let path = self.path.join(name);
        let written = fs::write(&draft, text).and_then(|()| fs::rename(&draft, &path));
        written.map_err(|error| format!("cannot write {}: {error}", path.display()))?;
        self.written.push(path);
        Ok(())
    }

    fn wait_for(&self, name: &str, rank: u32) -> Result<(), String> {
        let start = Instant::now();
        while !self.path.join(name).exists() {
            if let Ok(cause) = fs::read_to_string(self.path.join("abort")) {
                return Err(cause);
            }
            if start.elapsed() > self.timeout {
                return Err(not_joined(
                    &format!("in {}, rank {rank}", self.path.display()),
                    self.timeout,
                ));
            }
            std::thread::sleep((start.elapsed() / 8).clamp(Duration::from_millis(1), LONGEST_NAP));
            self.forget_missing_names();
        }
        Ok(())
    }

    /// NFS remembers for up to a minute that a name was missing, unless its folder is opened again.
    fn forget_missing_names(&self) {
        _ = fs::File::open(&self.path);
    }
}

impl Directory for Folder {
    fn publish(&mut self, record: &str) -> Result<(), String> {
        self.write(&format!("record-{}", self.place.rank), record)
    }

    /// Rank 0 waits for all, and all wait for rank 0.
    fn fence(&mut self) -> Result<(), String> {
        self.fences += 1;
        let fence = self.fences;
        let name = |rank| format!("fence-{fence}-{rank}");
        if self.place.rank == 0 {
            (1..self.place.ranks).try_for_each(|rank| self.wait_for(&name(rank), rank))?;
        }
        self.write(&name(self.place.rank), "")?;
        self.wait_for(&name(0), 0)
    }

    /// The fence has shown that the record was written. It is missing only if its rank has left since.
    fn lookup(&mut self, rank: u32) -> Result<String, String> {
        self.forget_missing_names();
        fs::read_to_string(self.path.join(format!("record-{rank}")))
            .map_err(|error| error.to_string())
    }

    fn tell_failure(&mut self, cause: &str) {
        _ = self.write("abort", cause);
    }

    fn leave(&mut self, ending: Ending) {
        // After a failure, a peer may still need this rank's record to learn of it.
        if ending != Ending::Closed {
            return;
        }
        self.written.iter().for_each(|path| _ = fs::remove_file(path));
        // This succeeds for the last rank to leave.
        _ = fs::remove_dir(&self.path);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What each rank learns of the next, when it has these terms.
    fn exchange(terms: [&'static str; 3]) -> Vec<Result<Vec<u8>, String>> {
        let folder = tempfile::tempdir().unwrap();
        let ranks = (0..3).zip(terms).map(|(rank, terms)| {
            let path = folder.path().to_owned();
            std::thread::spawn(move || {
                let mut bootstrap = crate::Bootstrap::from(crate::Job::from(join(
                    path,
                    Place { rank, ranks: 3, ..Place::ALONE },
                )?));
                let exchanged = bootstrap
                    .exchange(terms, &[vec![rank as u8; 4]])
                    .map_err(|error| error.to_string());
                exchanged.inspect_err(|cause| bootstrap.abort(cause))?;
                bootstrap.job.address((rank + 1) % 3, 1)
            })
        });
        ranks.collect::<Vec<_>>().into_iter().map(|rank| rank.join().unwrap()).collect()
    }

    #[test]
    fn ranks_find_each_others_addresses() {
        assert_eq!(exchange(["a=1"; 3]), [1, 2, 0].map(|next| Ok(vec![next; 4])));
    }

    #[test]
    fn every_rank_hears_of_a_disagreement() {
        for result in exchange(["a=1 b=1", "a=1 b=1", "a=1 b=2"]) {
            assert!(result.unwrap_err().contains("rank 2 has b=2"));
        }
    }
}
