//! Whether the ranks of a node may copy straight from each other's memory, by Linux's cross-memory attach (CMA).
//!
//! shm does so where it can. Elsewhere it silently has the target of a read make the copy, so the read waits for a rank that
//! sleeps or computes. Yama, a container's seccomp filter, separate namespaces and `FI_SHM_DISABLE_CMA` each forbid CMA.
//!
//! Ranks must choose alike, and they exchange only one record. So each has the kernel's rules tried on itself beforehand,
//! and publishes the outcome as its [`group`]. The job relies on CMA if all ranks are in one group.

use std::os::unix::fs::MetadataExt;
use std::process::{Command, Stdio};

use crate::quirks::{self, SHM_DISABLE_CMA};

/// The group of a rank that cannot take part.
pub(crate) const NO_GROUP: u64 = 0;

/// A number that this process shares with those that may read it, and that it may read. `has_peers` opens it to them.
///
/// This must come before libfabric's first call, which reads the variable that turns CMA off.
pub(crate) fn group(has_peers: bool) -> u64 {
    if quirks::is_on(SHM_DISABLE_CMA) || !may_make_the_call() || (has_peers && !opens_to_peers()) {
        // shm tries one pair of ranks, and takes the outcome for all.
        fabric_launch::set_default(SHM_DISABLE_CMA, "1");
        return NO_GROUP;
    }
    let namespace =
        |name| std::fs::metadata(format!("/proc/self/ns/{name}")).map_or(0, |file| file.ino());
    // SAFETY: these have no preconditions.
    let (user, group) = unsafe { (libc::geteuid(), libc::getegid()) };
    let identity = [namespace("user"), namespace("pid"), user.into(), group.into()];
    crate::uuid::hash(identity.map(u64::to_le_bytes).as_flattened()) as u64 | 1
}

/// A seccomp filter refuses the call even for this process's own memory.
#[cfg(target_os = "linux")]
fn may_make_the_call() -> bool {
    let mut bytes = [0u8; 2];
    let [from, to] = bytes
        .each_mut()
        .map(|byte| libc::iovec { iov_base: std::ptr::from_mut(byte).cast(), iov_len: 1 });
    // SAFETY: the call copies one of the bytes to the other.
    unsafe { libc::process_vm_readv(libc::getpid(), &to, 1, &from, 1, 0) == 1 }
}

/// Only Linux has the call.
#[cfg(not(target_os = "linux"))]
fn may_make_the_call() -> bool {
    false
}

/// Returns whether a process that is no ancestor may then read this one.
fn opens_to_peers() -> bool {
    fabric_launch::let_peers_read();
    // The kernel checks the opening of this file as it checks CMA. A `fork` would be slow in a large process.
    let mut child = Command::new("/bin/sh");
    child.args(["-c", "exec < /proc/$PPID/mem"]).stdin(Stdio::null()).stderr(Stdio::null());
    // With no shell, Yama's mode is all there is to go by.
    child.status().map_or_else(|_| !fabric_launch::is_yama_strict(), |status| status.success())
}
