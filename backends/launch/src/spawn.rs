//! Starting the ranks of a job on this machine, as copies of this program.

use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use fabric_transport::Error;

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

/// Replaces this process by `mpirun` (or `FABRIC_MPIRUN`) running `ranks` copies of it.
pub fn become_mpirun(ranks: u32) -> Error {
    let mut command = Command::new(std::env::var_os("FABRIC_MPIRUN").unwrap_or("mpirun".into()));
    with_defaults(&mut command, &QUIET_LIBRARIES);
    with_defaults(&mut command, &ON_THIS_MACHINE);
    let error = std::env::current_exe().map_or_else(std::convert::identity, |program| {
        command
            .args(["-n", &ranks.to_string()])
            .arg(program)
            .args(std::env::args_os().skip(1))
            .exec()
    });
    Error::Config(format!(
        "cannot run {:?}: {error}. FABRIC_MPIRUN names another",
        command.get_program()
    ))
}

/// The ranks that have not been waited for. Dropping it ends them.
struct Ranks(Vec<(u32, Child)>);

impl Drop for Ranks {
    fn drop(&mut self) {
        self.0.iter_mut().for_each(|(_, child)| _ = child.kill());
        for (_, child) in &mut self.0 {
            _ = child.wait();
            remove_shared_memory(child.id());
        }
    }
}

/// libfabric names its segments by process, and a killed process cannot remove them.
fn remove_shared_memory(pid: u32) {
    let prefix = format!("{pid}:{}:", rustix::process::getuid().as_raw());
    for entry in std::fs::read_dir("/dev/shm").into_iter().flatten().flatten() {
        if entry.file_name().to_string_lossy().starts_with(&prefix) {
            _ = std::fs::remove_file(entry.path());
        }
    }
}

#[allow(unsafe_code)]
fn start(rank: u32, ranks: u32, socket: UnixStream) -> io::Result<Child> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args(std::env::args_os().skip(1)).stdin(Stdio::null());
    with_defaults(&mut command, &QUIET_LIBRARIES);
    let numbers = [
        ("PMI_FD", socket.as_raw_fd() as u32),
        ("FABRIC_RANK", rank),
        ("FABRIC_RANKS", ranks),
        ("FABRIC_RANK_ON_NODE", rank),
        ("FABRIC_RANKS_ON_NODE", ranks),
    ];
    command.envs(numbers.map(|(name, value)| (name, value.to_string())));
    let parent = rustix::process::getpid();
    let prepare = move || {
        rustix::io::fcntl_setfd(&socket, rustix::io::FdFlags::empty())?;
        // On TERM, unlike KILL, libfabric removes its shared memory.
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
    let (space, mut running) = (Arc::new(pmi::Space::new(ranks)), Ranks(Vec::new()));
    for rank in 0..ranks {
        let ((ours, theirs), space) = (UnixStream::pair().map_err(failed)?, space.clone());
        running.0.push((rank, start(rank, ranks, theirs).map_err(failed)?));
        std::thread::Builder::new().spawn(move || pmi::serve(&ours, &space)).map_err(failed)?;
    }
    while !running.0.is_empty() {
        std::thread::sleep(Duration::from_millis(10));
        let mut code = 0;
        for index in (0..running.0.len()).rev() {
            let Some(status) = running.0[index].1.try_wait().map_err(failed)? else { continue };
            let (rank, child) = running.0.remove(index);
            remove_shared_memory(child.id());
            if status.signal().is_some() {
                return Err(Error::Fabric(format!("rank {rank} was ended by {status}")));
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
