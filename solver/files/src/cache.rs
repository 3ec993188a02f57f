//! Seeing the names that another machine has made.
//!
//! An NFS client remembers what it has found under a name, and also that it has found nothing. It trusts that for up to a
//! minute, whichever program looked. Opening a folder makes it ask the server whether the folder has changed, and forget the
//! folder's names if so.
//!
//! A rank does that once when it takes up a [`Folder`](crate::Folder), and again only when an access fails. So a file that
//! is found at once costs no further request. The lock's holder also does it each time it checks the lock.

use std::fs;
use std::io;
use std::path::Path;

/// Ends a loop of symbolic links.
const MOST_LINKS: u32 = 8;

/// Makes this machine forget what it has cached of the names that lead to `path`, and of those in it.
pub(crate) fn refresh(path: &Path) {
    refresh_through_links(path, MOST_LINKS);
}

/// Returns how many more links may be followed.
fn refresh_through_links(path: &Path, mut links_left: u32) -> u32 {
    let Ok(path) = std::path::absolute(path) else { return links_left };
    // From the root down, since each folder is found by a name in the one above.
    for step in path.ancestors().collect::<Vec<_>>().into_iter().rev() {
        if links_left > 0
            && let Some((folder, target)) = step.parent().zip(fs::read_link(step).ok())
        {
            links_left = refresh_through_links(&folder.join(target), links_left - 1);
        }
        // This opens only a folder, so it never waits at a pipe. The access that follows reports any error.
        _ = fs::read_dir(step);
    }
    links_left
}

/// Runs `access` on a path that another machine may have made. A failure counts only once the server has confirmed it.
pub(crate) fn confirmed<T>(path: &Path, access: impl Fn(&Path) -> io::Result<T>) -> io::Result<T> {
    access(path).or_else(|_| {
        refresh(path);
        access(path)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_that_is_truly_missing_or_is_a_loop_of_links_keeps_its_error() {
        let folder = tempfile::tempdir().unwrap();
        let looped = folder.path().join("loop");
        std::os::unix::fs::symlink("loop/loop", &looped).unwrap();
        for path in [looped, folder.path().join("no/such/file"), "".into()] {
            let error = confirmed(&path, |path| fs::metadata(path)).unwrap_err();
            assert_eq!(error.kind(), fs::metadata(&path).unwrap_err().kind());
        }
    }
}
