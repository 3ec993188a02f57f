//! Starting the ranks of a job on this machine, as copies of this program.
//!
//! As under `mpirun`, rank 0 gets the standard input. [`supervise`](crate::supervise) does the rest.

use std::io::{self, BufReader, IsTerminal};
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStdin, Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use fabric_contract::Error;
use nix::sys::signal::{SigSet, Signal};

use crate::environment::STARTER_VARIABLE;
use crate::mpi_variables::ON_THIS_MACHINE;
use crate::starter::Server;
use crate::supervise::{Children, Signals};

/// A command that inherits neither this process's rank nor the defaults that it has set for its own libraries.
fn fresh_command(program: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut command = Command::new(program);
    for name in crate::environment::rank_variables().chain(crate::variables::defaults()) {
        command.env_remove(name);
    }
    command
}

/// Runs `command` with this program's arguments, with `blocked` as its signal mask, and with `socket` open.
#[allow(unsafe_code)]
fn start(mut command: Command, blocked: SigSet, socket: Option<UnixStream>) -> io::Result<Child> {
    command.args(std::env::args_os().skip(1));
    let parent = rustix::process::getpid();
    let prepare = move || {
        if let Some(socket) = &socket {
            rustix::io::fcntl_setfd(socket, rustix::io::FdFlags::empty())?;
        }
        blocked.thread_set_mask()?;
        // On TERM, unlike KILL, `mpirun` ends its ranks and a rank can stop in good order.
        #[cfg(target_os = "linux")]
        rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::TERM))?;
        let is_orphan = rustix::process::getppid() != Some(parent);
        if is_orphan { Err(io::ErrorKind::Interrupted.into()) } else { Ok(()) }
    };
    // SAFETY: `prepare` makes only system calls, which are safe between fork and exec.
    unsafe { command.pre_exec(prepare) }.spawn()
}

/// Runs `ranks` copies of this program, and returns the job's exit code. The first rank to fail ends
/// the others, unless the job outlives its ranks. If this process dies, the kernel ends them.
///
/// `check` runs while the ranks start, and none is answered before it has passed. So its error is printed once, and not by every rank.
pub fn spawn(
    ranks: u32,
    outlives_ranks: bool,
    check: impl FnOnce() -> Result<(), Error>,
) -> Result<i32, Error> {
    let failed = |error| Error::Fabric(format!("cannot run {ranks} ranks: {error}"));
    let signals = Signals::listen().map_err(failed)?;
    let server = Arc::new(Server::new(ranks));
    let mut sockets = Vec::new();
    // They are ended before their sockets close, which they would report.
    let mut children = Children::default();
    for rank in 0..ranks {
        let (ours, theirs) = UnixStream::pair().map_err(failed)?;
        let numbers = [
            (STARTER_VARIABLE, std::process::id()),
            ("PMI_FD", theirs.as_raw_fd() as u32),
            ("FABRIC_RANK", rank),
            ("FABRIC_RANKS", ranks),
            ("FABRIC_RANK_ON_NODE", rank),
            ("FABRIC_RANKS_ON_NODE", ranks),
        ];
        let mut command = fresh_command(std::env::current_exe().map_err(failed)?);
        command.envs(numbers.map(|(name, value)| (name, value.to_string())));
        command.stdin(if rank == 0 { Stdio::inherit() } else { Stdio::null() });
        // A signal that the program holds back must wait in a rank too, until the rank is ready for it.
        children.add(start(command, signals.held_by_program, Some(theirs)).map_err(failed)?);
        sockets.push(ours);
    }
    check()?;
    for (rank, ours) in (0..).zip(sockets.drain(..)) {
        let server = server.clone();
        let serve = move || server.serve(rank, BufReader::new(ours));
        std::thread::Builder::new().spawn(serve).map_err(failed)?;
    }
    children.supervise_ranks(&server, &signals, outlives_ranks)
}

/// Runs `ranks` copies of this program through `mpirun` (or `FABRIC_MPIRUN`), and returns its exit code.
pub fn spawn_mpirun(ranks: u32) -> Result<i32, Error> {
    let failed = |error| Error::Fabric(format!("cannot run {ranks} ranks: {error}"));
    let signals = Signals::listen().map_err(failed)?;
    let server = Arc::new(Server::new(ranks));
    let folder = tempfile::Builder::new().prefix("fabric-").tempdir().map_err(failed)?;
    let socket = folder.path().join("starter");
    take_calls(UnixListener::bind(&socket).map_err(failed)?, server.clone()).map_err(failed)?;

    let program = std::env::var_os("FABRIC_MPIRUN").unwrap_or("mpirun".into());
    let mut command = fresh_command(&program);
    command
        .envs(ON_THIS_MACHINE.iter().copied().filter(|(name, _)| std::env::var_os(name).is_none()));
    command.env(STARTER_VARIABLE, socket).env_remove("FABRIC_RANKS");
    command.args(["-n", &ranks.to_string()]).arg(std::env::current_exe().map_err(failed)?);
    // In a group of its own, `mpirun` is spared the terminal's interrupt, but cannot read the terminal.
    command.process_group(0);
    if io::stdin().is_terminal() {
        command.stdin(Stdio::piped());
    }
    let mut mpirun = start(command, SigSet::empty(), None).map_err(|error| {
        Error::Config(format!("cannot run {program:?}: {error}. FABRIC_MPIRUN names another"))
    })?;
    let input = mpirun.stdin.take();
    let mut children = Children::default();
    children.add(mpirun);
    if let Some(input) = input {
        std::thread::Builder::new().spawn(|| pass_terminal_on(input)).map_err(failed)?;
    }
    children.supervise_mpirun(&server, &signals, folder)
}

fn take_calls(listener: UnixListener, server: Arc<Server>) -> io::Result<()> {
    let accept = move || {
        for socket in listener.incoming().map_while(Result::ok) {
            let server = server.clone();
            _ = std::thread::Builder::new().spawn(move || server.serve_caller(socket));
        }
    };
    std::thread::Builder::new().spawn(accept).map(drop)
}

/// Copies what is typed, whenever this job is in the foreground.
fn pass_terminal_on(mut input: ChildStdin) {
    // A read from the background then fails, where it would have stopped the job.
    _ = SigSet::from(Signal::SIGTTIN).thread_block();
    let is_in_background = |error: io::Error| error.raw_os_error() == Some(libc::EIO);
    while io::copy(&mut io::stdin(), &mut input).is_err_and(is_in_background) {
        std::thread::sleep(Duration::from_millis(200));
    }
}
