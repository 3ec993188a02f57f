//! Starting the ranks of a job on this machine, as copies of this program.

use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use fabric_transport::Error;
use nix::sys::signal::{SigSet, Signal, kill};
use nix::unistd::Pid;

use crate::pmi;

/// These keep fabric libraries from taking over signals, and from leaving backtrace files.
const QUIET_LIBRARIES: [(&str, &str); 3] =
    [("IPATH_NO_BACKTRACE", "1"), ("UCX_ERROR_SIGNALS", ""), ("UCX_DEBUG_SIGNO", "0")];

/// For Open MPI and for Hydra: any number of ranks, unbound, and only loopback.
const ON_THIS_MACHINE: [(&str, &str); 7] = [
    ("OMPI_MCA_rmaps_base_oversubscribe", "1"),
    ("OMPI_MCA_hwloc_base_binding_policy", "none"),
    ("OMPI_MCA_oob_tcp_if_include", "lo"),
    ("OMPI_MCA_orte_execute_quiet", "1"),
    ("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe"),
    ("PRTE_MCA_hwloc_default_binding_policy", "none"),
    ("HYDRA_IFACE", "lo"),
];

fn with_defaults(command: &mut Command, defaults: &[(&str, &str)]) {
    command.envs(defaults.iter().copied().filter(|(name, _)| std::env::var_os(name).is_none()));
}

/// The signals that the starter passes on to its ranks.
fn forwarded() -> SigSet {
    [Signal::SIGINT, Signal::SIGTERM, Signal::SIGUSR1].into_iter().collect()
}

/// The processes from `pid` down that run this program. `mpirun` would answer a signal by killing them.
fn ranks_from(pid: u32) -> Vec<u32> {
    if std::fs::read_link(format!("/proc/{pid}/exe")).ok() == std::env::current_exe().ok() {
        return vec![pid];
    }
    let threads = std::fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let children: String = threads
        .filter_map(|thread| std::fs::read_to_string(thread.path().join("children")).ok())
        .collect();
    children
        .split_whitespace()
        .filter_map(|child| child.parse().ok())
        .flat_map(ranks_from)
        .collect()
}

fn forward(signal: Signal, child: &Child) {
    let ranks = Some(ranks_from(child.id())).filter(|ranks| !ranks.is_empty());
    for pid in ranks.unwrap_or(vec![child.id()]) {
        _ = kill(Pid::from_raw(pid as i32), signal);
    }
}

/// Runs `ranks` copies of this program through `mpirun` (or `FABRIC_MPIRUN`), and returns its exit code.
pub fn spawn_mpirun(ranks: u32) -> Result<i32, Error> {
    let program = std::env::var_os("FABRIC_MPIRUN").unwrap_or("mpirun".into());
    let failed = |error| {
        Error::Config(format!("cannot run {program:?}: {error}. FABRIC_MPIRUN names another"))
    };
    let mut command = Command::new(&program);
    with_defaults(&mut command, &ON_THIS_MACHINE);
    command.args(["-n", &ranks.to_string()]).arg(std::env::current_exe().map_err(failed)?);
    // In a group of its own, it is spared the terminal's interrupt.
    command.env_remove("FABRIC_RANKS").process_group(0);
    supervise(Ranks(vec![("mpirun".into(), start(command, None).map_err(failed)?)]))
}

/// The ranks that have not been waited for. Dropping it ends them.
struct Ranks(Vec<(String, Child)>);

impl Drop for Ranks {
    fn drop(&mut self) {
        self.0.iter_mut().for_each(|(_, child)| _ = child.kill());
        self.0.iter_mut().for_each(|(_, child)| _ = child.wait());
    }
}

/// Runs `command` with this program's arguments and, if it is given, with `socket` open.
#[allow(unsafe_code)]
fn start(mut command: Command, socket: Option<UnixStream>) -> io::Result<Child> {
    command.args(std::env::args_os().skip(1)).stdin(Stdio::null());
    with_defaults(&mut command, &QUIET_LIBRARIES);
    let parent = rustix::process::getpid();
    let prepare = move || {
        socket
            .iter()
            .try_for_each(|socket| rustix::io::fcntl_setfd(socket, rustix::io::FdFlags::empty()))?;
        forwarded().thread_unblock()?;
        // On TERM, unlike KILL, `mpirun` ends its ranks and a rank can stop in good order.
        #[cfg(target_os = "linux")]
        rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::TERM))?;
        let orphan = rustix::process::getppid() != Some(parent);
        if orphan { Err(io::ErrorKind::Interrupted.into()) } else { Ok(()) }
    };
    // SAFETY: `prepare` makes only system calls, which are safe between fork and exec.
    unsafe { command.pre_exec(prepare) }.spawn()
}

/// Runs `ranks` copies of this program, and returns the job's exit code. The first rank to fail ends
/// the others. If this process dies, the kernel ends them.
pub fn spawn(ranks: u32) -> Result<i32, Error> {
    let failed = |error| Error::Fabric(format!("cannot run {ranks} ranks: {error}"));
    // Before any thread starts, so that none of them takes a signal.
    forwarded().thread_block().map_err(|error| failed(error.into()))?;
    let (space, mut running) = (Arc::new(pmi::Space::new(ranks)), Ranks(Vec::new()));
    for rank in 0..ranks {
        let ((ours, theirs), space) = (UnixStream::pair().map_err(failed)?, space.clone());
        let numbers = [
            ("PMI_FD", theirs.as_raw_fd() as u32),
            ("FABRIC_RANK", rank),
            ("FABRIC_RANKS", ranks),
            ("FABRIC_RANK_ON_NODE", rank),
            ("FABRIC_RANKS_ON_NODE", ranks),
        ];
        let mut command = Command::new(std::env::current_exe().map_err(failed)?);
        command.envs(numbers.map(|(name, value)| (name, value.to_string())));
        running.0.push((format!("rank {rank}"), start(command, Some(theirs)).map_err(failed)?));
        std::thread::Builder::new().spawn(move || pmi::serve(&ours, &space)).map_err(failed)?;
    }
    supervise(running)
}

fn supervise(mut running: Ranks) -> Result<i32, Error> {
    let failed = |error| Error::Fabric(format!("cannot wait for the ranks: {error}"));
    let (sender, signals) = std::sync::mpsc::channel();
    forwarded().thread_block().map_err(|error| failed(error.into()))?;
    let listen =
        move || while forwarded().wait().is_ok_and(|signal| sender.send(signal).is_ok()) {};
    std::thread::Builder::new().spawn(listen).map_err(failed)?;
    while !running.0.is_empty() {
        if let Ok(signal) = signals.recv_timeout(Duration::from_millis(10)) {
            running.0.iter().for_each(|(_, child)| forward(signal, child));
        }
        let mut code = 0;
        for index in (0..running.0.len()).rev() {
            let Some(status) = running.0[index].1.try_wait().map_err(failed)? else { continue };
            let (name, _) = running.0.remove(index);
            if status.signal().is_some() {
                return Err(Error::Fabric(format!("{name} was ended by {status}")));
            }
            code = code.max(status.code().unwrap_or(1));
        }
        if code != 0 {
            // The rank that knows the cause may be a moment behind the one that gave up first.
            std::thread::sleep(Duration::from_millis(300));
            let codes =
                running.0.iter_mut().filter_map(|(_, child)| child.try_wait().ok()??.code());
            return Ok(codes.fold(code, i32::max));
        }
    }
    Ok(0)
}
