//! What the kernel knows of a rank's process.
//!
//! A process id means something only on one kernel and in one namespace, and is used again after its process has
//! ended. So a [`Process`] also names those, and the time at which it started. A process in another network namespace
//! counts as one on another node, since its link can be cut while it runs.

use std::cell::Cell;
use std::fs;
use std::path::Path;

use bytemuck::{Pod, Zeroable};
use fabric_contract::ProcessState;

/// Names a process to the other ranks of its job.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Process {
    /// All zero if the system does not tell.
    node: Node,
    pid: u64,
    /// In ticks since the kernel started.
    start_time: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
struct Node {
    boot_id: [u8; 16],
    pid_namespace: u64,
    network_namespace: u64,
}

impl Node {
    fn own() -> Option<Self> {
        let namespace = |name| Some(rustix::fs::stat(format!("/proc/self/ns/{name}")).ok()?.st_ino);
        let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
        Some(Self {
            boot_id: hex::decode(boot_id.trim().replace('-', "")).ok()?.try_into().ok()?,
            pid_namespace: namespace("pid")?,
            network_namespace: namespace("net")?,
        })
    }
}

/// A name for this node. A process in another network namespace has another.
pub(crate) fn host() -> String {
    let name = rustix::system::uname().nodename().to_string_lossy().into_owned();
    format!("{name}/{}", Node::own().unwrap_or_default().network_namespace)
}

/// Lifts Yama's usual rule, by which only a process's ancestors may read its memory, as UCX and Open MPI do. Other users
/// still may not.
pub fn let_peers_read() {
    // It fails on a kernel without Yama, which needs nothing.
    #[cfg(target_os = "linux")]
    let _ = rustix::process::set_ptracer(rustix::process::PTracer::Any);
}

/// Whether Yama ignores [`let_peers_read`], as it does from mode 2 on.
pub fn is_yama_strict() -> bool {
    let mode = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope");
    mode.is_ok_and(|mode| ["2", "3"].contains(&mode.trim()))
}

/// The fields of `/proc/PID/stat` that matter here.
struct Stat {
    state: char,
    threads: u64,
    start_time: u64,
}

impl Stat {
    fn parse(text: &[u8]) -> Option<Self> {
        // The command's name comes first, in brackets, and may hold any bytes.
        let after_name = text.rsplit(|&byte| byte == b')').next()?;
        let fields: Vec<_> = str::from_utf8(after_name).ok()?.split_whitespace().collect();
        Some(Self {
            state: fields.first()?.chars().next()?,
            threads: fields.get(17)?.parse().ok()?,
            start_time: fields.get(19)?.parse().ok()?,
        })
    }
}

impl Process {
    /// This process.
    pub fn own() -> Self {
        thread_local! {
            static OWN: Cell<Process> = Cell::default();
        }
        // A child of `fork` has another id.
        if OWN.get().pid != u64::from(std::process::id()) {
            OWN.set(Self::with_id(std::process::id()).unwrap_or_default());
        }
        OWN.get()
    }

    pub(crate) fn with_id(pid: u32) -> Option<Self> {
        let stat = Stat::parse(&fs::read(format!("/proc/{pid}/stat")).ok()?)?;
        Some(Self { node: Node::own()?, pid: pid.into(), start_time: stat.start_time })
    }

    /// Whether this process can ask its kernel about `other`.
    pub(crate) fn can_see(&self, other: &Self) -> bool {
        self.node == other.node && self.node != Node::default()
    }

    /// Its kernel and its network namespace, if the system tells. Processes that have both in common are on one node.
    pub fn site(&self) -> Option<([u8; 16], u64)> {
        (self.node != Node::default()).then_some((self.node.boot_id, self.node.network_namespace))
    }

    #[cfg(test)]
    pub(crate) fn on_node(number: u32) -> Self {
        let node = Node { network_namespace: u64::from(number) + 1, ..Node::default() };
        Self { node, ..Self::default() }
    }

    /// A descriptor that can be read once the process has ended, if this one can see it.
    #[cfg(target_os = "linux")]
    pub fn descriptor(&self) -> Option<std::os::fd::OwnedFd> {
        let pid = rustix::process::Pid::from_raw(self.pid as i32)?;
        Self::own().can_see(self).then_some(())?;
        rustix::process::pidfd_open(pid, rustix::process::PidfdFlags::empty()).ok()
    }

    /// What has become of the process. One that this process cannot see is elsewhere.
    pub fn state(&self) -> ProcessState {
        if !Self::own().can_see(self) {
            return ProcessState::Elsewhere;
        }
        let stat = fs::read(format!("/proc/{}/stat", self.pid)).ok();
        let Some(stat) = stat.as_deref().and_then(Stat::parse) else {
            // `/proc` may hide the process, or this one may have run out of descriptors.
            return if self.exists() { ProcessState::Elsewhere } else { ProcessState::Ended };
        };
        match stat.state {
            _ if stat.start_time != self.start_time => ProcessState::Ended,
            'Z' | 'X' if stat.threads <= 1 => ProcessState::Ended,
            't' => ProcessState::Debugged,
            'T' => ProcessState::Stopped,
            _ if self.is_in_frozen_cgroup() => ProcessState::Stopped,
            _ => ProcessState::Running,
        }
    }

    fn exists(&self) -> bool {
        let pid = rustix::process::Pid::from_raw(self.pid as i32);
        pid.is_some_and(|pid| {
            rustix::process::test_kill_process(pid) != Err(rustix::io::Errno::SRCH)
        })
    }

    /// A process that a cgroup has frozen shows as one that sleeps.
    fn is_in_frozen_cgroup(&self) -> bool {
        let groups = fs::read_to_string(format!("/proc/{}/cgroup", self.pid)).unwrap_or_default();
        let Some(group) = groups.lines().find_map(|line| line.strip_prefix("0::/")) else {
            return false;
        };
        let events = Path::new("/sys/fs/cgroup").join(group).join("cgroup.events");
        fs::read_to_string(events).is_ok_and(|events| events.contains("frozen 1"))
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use std::process::{Child, Command};
    use std::time::{Duration, Instant};

    use nix::sys::signal::{Signal, kill};
    use nix::unistd::Pid;

    use super::*;

    /// A process to watch, which is ended when this is dropped.
    pub(crate) struct Sleeper {
        child: Child,
        pub(crate) process: Process,
    }

    impl Sleeper {
        pub(crate) fn start() -> Self {
            let child = Command::new("sleep").arg("600").spawn().unwrap();
            Self { process: Process::with_id(child.id()).unwrap(), child }
        }

        /// Sends the signal, and waits until the process shows this state.
        pub(crate) fn bring_to(&self, signal: Signal, state: ProcessState) {
            kill(Pid::from_raw(self.child.id() as i32), signal).unwrap();
            let start = Instant::now();
            while self.process.state() != state {
                assert!(start.elapsed() < Duration::from_secs(60), "it never became {state:?}");
                std::thread::yield_now();
            }
        }
    }

    impl Drop for Sleeper {
        fn drop(&mut self) {
            _ = self.child.kill();
            _ = self.child.wait();
        }
    }

    #[test]
    fn a_process_that_runs_is_stopped_or_has_ended_unreaped_is_told_apart() {
        let sleeper = Sleeper::start();
        assert!(Process::own().can_see(&sleeper.process));
        sleeper.bring_to(Signal::SIGSTOP, ProcessState::Stopped);
        sleeper.bring_to(Signal::SIGCONT, ProcessState::Running);
        sleeper.bring_to(Signal::SIGKILL, ProcessState::Ended);
        let process = sleeper.process;
        drop(sleeper);
        assert_eq!(process.state(), ProcessState::Ended);
    }

    #[test]
    fn a_later_process_with_the_same_id_is_not_taken_for_the_rank() {
        let own = Process::own();
        assert_eq!(own.state(), ProcessState::Running);
        assert_eq!(Process { start_time: own.start_time + 1, ..own }.state(), ProcessState::Ended);
    }
}
