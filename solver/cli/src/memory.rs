//! The memory that a rank takes when it is not told.

use std::fs::read_to_string;
use std::path::Path;

use pentago_engine::Toucher;
use pentago_game::Section;
use rustix::process::{Resource, getrlimit};

/// The address space of a thread's stack.
const STACK_BYTES: u64 = 2 << 20;
/// The threads of a rank that do not compute: for signals, the lock, files and messages.
const HELPERS: usize = 4;

/// This rank's share of nine tenths of the free memory, within the limits of its control groups and of its process.
/// Where the system tells none of these, there is no limit. The node's ranks have taken `taken_bytes` of their shares already.
pub(crate) fn share_bytes(
    ranks_on_node: u32,
    ranks_in_process: u32,
    threads: usize,
    taken_bytes: u64,
) -> u64 {
    let groups = read_to_string("/proc/self/cgroup").unwrap_or_default();
    let free = kib_in("/proc/meminfo", "MemAvailable:").into_iter();
    let of_node = free.map(|bytes| bytes + taken_bytes);
    let of_node = of_node.chain(group_limit(&groups, Path::new("/sys/fs/cgroup"))).min();
    let of_node = of_node.map(|bytes| bytes / u64::from(ranks_on_node));
    let stacks_bytes = (threads + HELPERS) as u64 * STACK_BYTES;
    let of_process = unmapped_bytes()
        .map(|bytes| (bytes / u64::from(ranks_in_process)).saturating_sub(stacks_bytes));
    of_node.into_iter().chain(of_process).min().map_or(u64::MAX, |bytes| bytes / 10 * 9)
}

/// Starts touching a rank's first memory, for as long as its fabric takes to start. Under a limit on the address space, the
/// fabric's library may need what is left.
pub(crate) fn start_touching(root: Section, given_bytes: Option<u64>) -> Option<Toucher> {
    let place = fabric_backends::raw::place()?;
    if place.ranks == 0 || unmapped_bytes().is_some() {
        return None;
    }
    // Not every launcher says how many ranks share the node.
    let most_on_node = place.ranks.min(256).max(place.ranks_on_node);
    let bytes = given_bytes.unwrap_or_else(|| share_bytes(most_on_node, 1, 1, 0));
    Toucher::start(root, place.ranks, bytes)
}

/// What `ulimit -v` and `ulimit -d` still let this process map.
fn unmapped_bytes() -> Option<u64> {
    let left = |(resource, used)| {
        Some(
            getrlimit(resource)
                .current?
                .saturating_sub(kib_in("/proc/self/status", used).unwrap_or(0)),
        )
    };
    [(Resource::As, "VmSize:"), (Resource::Data, "VmData:")].into_iter().filter_map(left).min()
}

/// glibc reserves 64 MiB of address space for each thread's heap. Under `ulimit -v`, all threads share one heap.
#[allow(unsafe_code)]
pub(crate) fn fit_allocator_to_limit() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    if getrlimit(Resource::As).current.is_some() {
        // SAFETY: this binding takes two integers, and no other thread runs yet.
        unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
    }
}

/// The bytes in a line such as `MemAvailable:  1024 kB`.
fn kib_in(path: &str, label: &str) -> Option<u64> {
    let table = read_to_string(path).ok()?;
    Some(table.split_once(label)?.1.split_whitespace().next()?.parse::<u64>().ok()? << 10)
}

/// The least limit on any of these groups or their ancestors. Slurm sets it on the job, not the task.
fn group_limit(groups: &str, root: &Path) -> Option<u64> {
    let files =
        groups.lines().filter_map(|line| match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => Some((root.to_owned(), group, "memory.max")),
            [_, "memory", group] => Some((root.join("memory"), group, "memory.limit_in_bytes")),
            _ => None,
        });
    let limits = files.flat_map(|(mount, group, file)| {
        let ancestors = Path::new(group.trim_start_matches('/')).ancestors();
        ancestors.filter_map(move |group| {
            read_to_string(mount.join(group).join(file)).ok()?.trim().parse().ok()
        })
    });
    limits.min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_limit_on_the_job_holds_for_its_tasks() {
        let root = tempfile::tempdir().unwrap();
        for (group, limit) in
            [("slurm", "max\n"), ("slurm/job", "4096\n"), ("slurm/job/task", "max\n")]
        {
            std::fs::create_dir(root.path().join(group)).unwrap();
            std::fs::write(root.path().join(group).join("memory.max"), limit).unwrap();
        }
        assert_eq!(group_limit("0::/slurm/job/task\n", root.path()), Some(4096));
        assert_eq!(group_limit("0::/slurm\n", root.path()), None);
    }
}
