//! The threads, memory and time that a rank takes when it is not told.

use std::fs::read_to_string;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, SystemTime};

/// This rank's share of the cores. A launcher may have bound it to its own already, so what is shared
/// out is its parent's mask. Ranks that are threads share this process's.
pub(crate) fn threads(ranks_on_node: u32, ranks_are_threads: bool) -> usize {
    let own = std::thread::available_parallelism().map_or(1, usize::from);
    let shared = if ranks_are_threads || ranks_on_node == 1 { None } else { parent_cores() };
    (shared.unwrap_or(own) / ranks_on_node as usize).clamp(1, own)
}

#[cfg(target_os = "linux")]
fn parent_cores() -> Option<usize> {
    Some(rustix::thread::sched_getaffinity(rustix::process::getppid()).ok()?.count() as usize)
}

#[cfg(not(target_os = "linux"))]
fn parent_cores() -> Option<usize> {
    None
}

/// This rank's share of nine tenths of the free memory, within the limits of its control groups.
/// Where the system tells neither, there is no limit.
pub(crate) fn memory_bytes(ranks_on_node: u32) -> u64 {
    let groups = read_to_string("/proc/self/cgroup").unwrap_or_default();
    let least = available_bytes()
        .into_iter()
        .chain(group_limit(&groups, Path::new("/sys/fs/cgroup")))
        .min();
    least.map_or(u64::MAX, |bytes| bytes / 10 * 9 / u64::from(ranks_on_node))
}

fn available_bytes() -> Option<u64> {
    let table = read_to_string("/proc/meminfo").ok()?;
    Some(table.split_once("MemAvailable:")?.1.split_whitespace().next()?.parse::<u64>().ok()? << 10)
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

/// The time until Slurm ends the job. Before 23.02 only `squeue` tells, and only the first task asks it.
pub(crate) fn time_left_in_job() -> Option<Duration> {
    let number = |name| std::env::var(name).ok()?.trim().parse::<u64>().ok();
    if let Some(end) = number("SLURM_JOB_END_TIME") {
        return Some(
            Duration::from_secs(end).saturating_sub(SystemTime::UNIX_EPOCH.elapsed().ok()?),
        );
    }
    let job = number("SLURM_JOB_ID").filter(|_| number("SLURM_PROCID").unwrap_or(0) == 0)?;
    let left = Command::new("squeue")
        .args(["--noheader", "--format=%L", &format!("--job={job}")])
        .output()
        .ok()?
        .stdout;
    let left = String::from_utf8_lossy(&left);
    // It leaves out the hours when there are none.
    crate::typed::duration(&left).or_else(|_| crate::typed::duration(&format!("0:{left}"))).ok()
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
