//! Keeping two jobs out of one folder.
//!
//! The kernel's lock settles it on one machine, and ends with its process. Some network file systems do not
//! share such locks between machines, so the holder also keeps rewriting the file, and a job that finds
//! another machine's lock watches it for a while. So does one that has lost a rank, which may be frozen with the kernel's lock.

use std::fs::{self, File, TryLockError};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crate::{FileError, cache};

const BEAT: Duration = Duration::from_secs(1);
/// A lock of another machine that is still for this long is a dead job's.
const STILLNESS: Duration = Duration::from_secs(15);

/// Whose lock a job may find on its folder.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Rival {
    /// That of another job.
    Job,
    /// That of a rank which this job has given up.
    LostRank,
}

pub(crate) struct Lock {
    path: PathBuf,
    file: File,
    /// Dropping the sender ends the thread.
    heart: Option<(Sender<()>, JoinHandle<()>)>,
}

/// Whether the file changes or goes within `patience`. Each reading opens it, which makes NFS ask its server.
fn is_beating(path: &Path, before: &str, patience: Duration) -> bool {
    let holder = before.lines().next().unwrap_or("another machine").escape_debug();
    tracing::info!(
        "{} was made on {holder}: waiting up to {patience:?} to see whether that solve is alive",
        path.display()
    );
    let start = Instant::now();
    while start.elapsed() < patience {
        std::thread::sleep(BEAT / 4);
        if fs::read_to_string(path).ok().is_none_or(|now| now != before) {
            return true;
        }
    }
    false
}

impl Lock {
    pub(crate) fn take(folder: &Path, rival: Rival) -> Result<Self, FileError> {
        Self::take_within(folder, rival, STILLNESS)
    }

    /// Whether the folder's lock is still this file.
    pub(crate) fn is_held(&self) -> bool {
        cache::refresh(&self.path);
        let inode =
            |metadata: std::io::Result<fs::Metadata>| metadata.ok().map(|metadata| metadata.ino());
        inode(self.file.metadata()) == inode(fs::metadata(&self.path))
    }

    fn take_within(folder: &Path, rival: Rival, patience: Duration) -> Result<Self, FileError> {
        let path = folder.join("history.lock");
        let failed = |error| FileError::new(&path, error);
        let file =
            File::options().write(true).create(true).truncate(false).open(&path).map_err(failed)?;
        // A file system with no locks at all is left to the heartbeat.
        let locked = file.try_lock();
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let holder = fs::read_to_string(&path).unwrap_or_default();
        let mut lock =
            Self { path: path.clone(), file: file.try_clone().map_err(failed)?, heart: None };
        let is_here = holder.lines().next().is_none_or(|holder| holder == host);
        let is_blocked = matches!(locked, Err(TryLockError::WouldBlock));
        let is_settled = holder.is_empty() && !is_blocked || is_here && locked.is_ok();
        let is_surely_alive = is_here && is_blocked && rival == Rival::Job;
        let is_alive = !is_settled && (is_surely_alive || is_beating(&path, &holder, patience));
        if !lock.is_held() {
            // Its holder has ended meanwhile.
            return Self::take_within(folder, rival, patience);
        } else if is_alive {
            let place = holder
                .lines()
                .next()
                .map(|host| format!(", on {}", host.escape_debug()))
                .unwrap_or_default();
            return Err(FileError::new(
                folder,
                format!("another solve is writing to this folder{place}"),
            ));
        } else if !is_settled {
            // A new file sheds a dead machine's kernel lock, and tells a holder that was only slow.
            fs::remove_file(&path).map_err(failed)?;
            return Self::take_within(folder, rival, patience);
        }
        let beat = move |count: u64| {
            file.write_all_at(format!("{host}\n{count:020}\n").as_bytes(), 0)
                .and_then(|()| file.try_clone())
                .map(drop)
        };
        beat(0).map_err(failed)?;
        let (sender, receiver) = channel();
        let heart = move || {
            for count in
                (1..).take_while(|_| receiver.recv_timeout(BEAT) == Err(RecvTimeoutError::Timeout))
            {
                // Closing a copy of the descriptor makes NFS send the write.
                _ = beat(count);
            }
        };
        lock.heart = Some((sender, std::thread::Builder::new().spawn(heart).map_err(failed)?));
        Ok(lock)
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.heart.take() {
            drop(sender);
            _ = thread.join();
            if self.is_held() {
                _ = fs::remove_file(&self.path);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_live_lock_refuses_and_a_dead_one_is_taken_over() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("history.lock");
        let take = |patience| Lock::take_within(folder.path(), Rival::Job, patience);
        let first = take(BEAT).unwrap();
        assert!(take(BEAT).is_err_and(|error| error.to_string().contains("another solve")));
        drop(first);
        assert!(!path.exists());

        // Another machine's, whose kernel lock does not show here.
        fs::write(&path, "elsewhere\n0\n").unwrap();
        std::thread::scope(|scope| {
            let second = scope.spawn(|| take(STILLNESS).map(drop));
            for count in (1..).take_while(|_| !second.is_finished()) {
                File::options()
                    .write(true)
                    .open(&path)
                    .unwrap()
                    .write_all_at(format!("elsewhere\n{count}\n").as_bytes(), 0)
                    .unwrap();
                std::thread::sleep(BEAT / 10);
            }
            assert!(second.join().unwrap().unwrap_err().to_string().ends_with("on elsewhere"));
        });
        // Once it is still it is taken over, even if its kernel lock has outlived its machine.
        let dead = File::open(&path).unwrap();
        dead.lock().unwrap();
        assert!(take(BEAT / 2).unwrap().is_held());
    }
}
