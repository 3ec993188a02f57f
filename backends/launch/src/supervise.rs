//! Watching the ranks that were started here, as a launcher would.
//!
//! Signals to the starter go on to the ranks, and Ctrl-Z stops them all. The job ends when a rank fails, or has exited
//! while the others wait for it to join. A rank that could not say why it ended is named.
//!
//! A job that outlives its ranks ends with the last of them instead, and the survivors give it its status.

use std::io::{self, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, ExitStatus};
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use fabric_contract::{Error, ProcessState};
use nix::sys::signal::{SigSet, SigmaskHow, Signal, kill, raise};
use nix::unistd::Pid;

use crate::Process;
use crate::starter::{Server, Stage};

const TICK: Duration = Duration::from_millis(10);
/// The rank that knows the cause of a failure may be this far behind the one that gave up first.
const LAST_WORDS: Duration = Duration::from_millis(300);
/// How long `mpirun` may take to start a rank, and the rank to reach `run`.
const START_UP: Duration = Duration::from_secs(5);

const FORWARDED: [Signal; 5] =
    [Signal::SIGINT, Signal::SIGTERM, Signal::SIGUSR1, Signal::SIGALRM, Signal::SIGTSTP];

/// The signals that come to the starter.
pub(crate) struct Signals {
    received: Receiver<Signal>,
    /// The mask that the program had set.
    pub(crate) held_by_program: SigSet,
}

impl Signals {
    /// Call this before any other thread starts, so that none of them takes a signal.
    pub(crate) fn listen() -> io::Result<Self> {
        // The end of a child only cuts a wait short.
        let forwarded = SigSet::from_iter(FORWARDED) | Signal::SIGCHLD;
        let held_by_program = forwarded.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        let (sender, received) = channel();
        let listen =
            move || while forwarded.wait().is_ok_and(|signal| sender.send(signal).is_ok()) {};
        std::thread::Builder::new().spawn(listen)?;
        Ok(Self { received, held_by_program })
    }

    /// Waits for a tick at most. Returns the signal to forward, if one has come.
    fn next(&self) -> Option<Signal> {
        self.received.recv_timeout(TICK).ok().filter(|&signal| signal != Signal::SIGCHLD)
    }
}

fn send(signal: Signal, pids: &[u32]) {
    for &pid in pids {
        _ = kill(Pid::from_raw(pid as i32), signal);
    }
}

fn forward(signal: Signal, pids: &[u32]) {
    if signal != Signal::SIGTSTP {
        return send(signal, pids);
    }
    send(Signal::SIGSTOP, pids);
    // This process stops in `raise`, as the shell expects, and returns from it when it is continued.
    _ = SigSet::from(signal).thread_unblock();
    _ = raise(signal);
    _ = SigSet::from(signal).thread_block();
    send(Signal::SIGCONT, pids);
}

/// The processes below `pid` that run this program.
fn ranks_below(pid: u32) -> Vec<u32> {
    let own = std::env::current_exe().ok();
    let mut ranks = Vec::new();
    for thread in std::fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten() {
        let children = std::fs::read_to_string(thread.path().join("children")).unwrap_or_default();
        for child in children.split_whitespace().filter_map(|child| child.parse().ok()) {
            if std::fs::read_link(format!("/proc/{child}/exe")).ok() == own {
                ranks.push(child);
            } else {
                ranks.extend(ranks_below(child));
            }
        }
    }
    ranks
}

fn warn(text: &str) {
    _ = io::stderr().write_all(format!("warning: {text}\n").as_bytes());
}

fn never_joined(rank: usize) -> Error {
    Error::Fabric(format!(
        "rank {rank} has exited without joining the job, for which the other ranks wait"
    ))
}

/// The job's exit code, given that this rank was the first to end badly.
fn name_casualty(rank: usize, stage: Stage, status: ExitStatus) -> Result<i32, Error> {
    let Some(code) = status.code() else {
        return Err(Error::Fabric(format!("rank {rank} was ended by {status}")));
    };
    if stage != Stage::Left {
        let message = format!(
            "error: rank {rank} exited before the job was done, which ends with status {code}\n"
        );
        _ = io::stderr().write_all(message.as_bytes());
    }
    Ok(code)
}

/// The processes that were started, in order. Dropping it ends those that still run.
#[derive(Default)]
pub(crate) struct Children(Vec<Child>);

impl Drop for Children {
    fn drop(&mut self) {
        self.0.iter_mut().for_each(|child| _ = child.kill());
        self.0.iter_mut().for_each(|child| _ = child.wait());
    }
}

impl Children {
    pub(crate) fn add(&mut self, child: Child) {
        self.0.push(child);
    }

    /// How each has ended, if it has.
    fn statuses(&mut self) -> Result<Vec<Option<ExitStatus>>, Error> {
        let statuses: io::Result<_> = self.0.iter_mut().map(Child::try_wait).collect();
        statuses.map_err(|error| Error::Fabric(format!("cannot wait for the ranks: {error}")))
    }

    /// The processes of those that have not ended.
    fn running(&self, statuses: &[Option<ExitStatus>]) -> Vec<u32> {
        let running = self.0.iter().zip(statuses).filter(|(_, status)| status.is_none());
        running.map(|(child, _)| child.id()).collect()
    }

    /// Waits for a tick, and forwards a signal that comes. Returns how each has ended, if it has.
    fn tick(&mut self, signals: &Signals) -> Result<Vec<Option<ExitStatus>>, Error> {
        let signal = signals.next();
        let statuses = self.statuses()?;
        signal.inspect(|&signal| forward(signal, &self.running(&statuses)));
        Ok(statuses)
    }

    /// Waits until every rank has ended, or is frozen after the survivors have closed. Returns the job's exit code.
    fn supervise_survivors(mut self, server: &Server, signals: &Signals) -> Result<i32, Error> {
        /// The status of a Rust program that has panicked.
        const PANIC: i32 = 101;

        let is_frozen = |&pid: &u32| {
            Process::with_id(pid).is_some_and(|process| process.state() == ProcessState::Stopped)
        };
        let mut is_named = vec![false; self.0.len()];
        loop {
            let statuses = self.tick(signals)?;
            let has_closed = server.roll().has_closed.clone();
            let ended =
                statuses.iter().enumerate().filter_map(|(rank, status)| Some((rank, (*status)?)));
            let (survivors, lost): (Vec<_>, Vec<_>) =
                ended.partition(|&(rank, _)| has_closed[rank]);
            for &(rank, status) in &lost {
                if !std::mem::replace(&mut is_named[rank], true) {
                    warn(&format!("rank {rank} is lost: it has ended with {status}"));
                }
            }
            let running = self.running(&statuses);
            if !running.is_empty() && (survivors.is_empty() || !running.iter().all(is_frozen)) {
                continue;
            }
            for rank in (0..statuses.len()).filter(|&rank| statuses[rank].is_none()) {
                warn(&format!("rank {rank} is lost: it is frozen, and is now killed"));
            }
            let code_of = |(_, status): &(usize, ExitStatus)| status.code().unwrap_or(1);
            let of_lost = lost.iter().map(code_of).fold(1, i32::max);
            let has_bug =
                server.roll().has_own_error || lost.iter().any(|ended| code_of(ended) == PANIC);
            let of_survivors = survivors.iter().map(code_of).max();
            return Ok(of_survivors.filter(|_| !has_bug).unwrap_or(of_lost));
        }
    }

    /// Waits for children that are the ranks, and returns the job's exit code.
    pub(crate) fn supervise_ranks(
        mut self,
        server: &Server,
        signals: &Signals,
        outlives_ranks: bool,
    ) -> Result<i32, Error> {
        loop {
            let statuses = self.tick(signals)?;
            // Until all have met, no rank can go on without another.
            if outlives_ranks && server.roll().barriers > 0 {
                return self.supervise_survivors(server, signals);
            }
            let ended =
                statuses.iter().enumerate().filter_map(|(rank, status)| Some((rank, (*status)?)));
            let failed = ended.clone().filter(|(_, status)| !status.success());
            if let Some((rank, status)) = failed.min_by_key(|(_, status)| status.signal().is_none())
            {
                let stage = server.roll().stages[rank];
                let code = name_casualty(rank, stage, status)?;
                std::thread::sleep(LAST_WORDS);
                let codes = self.statuses()?.into_iter().filter_map(|status| status?.code());
                return Ok(codes.fold(code, i32::max));
            }
            if statuses.iter().all(Option::is_some) {
                return Ok(0);
            }
            if let Some((rank, _)) = ended.clone().next()
                && server.roll().waiting > 0
            {
                return Err(never_joined(rank));
            }
        }
    }

    /// Waits for the one child, which is `mpirun`. `socket_folder` is removed once every rank has called.
    pub(crate) fn supervise_mpirun(
        mut self,
        server: &Server,
        signals: &Signals,
        socket_folder: tempfile::TempDir,
    ) -> Result<i32, Error> {
        let mpirun = self.0[0].id();
        let started = Instant::now();
        let mut socket_folder = Some(socket_folder);
        let mut last_seen_starting = started;
        let mut pending = Vec::new();
        loop {
            pending.extend(signals.next());
            let ended = self.statuses()?[0];
            let stages = server.roll().stages.clone();
            let joined = stages.iter().filter(|&&stage| stage != Stage::Started).count();
            let absent = stages.iter().position(|&stage| stage == Stage::Started);
            if let Some(status) = ended {
                return verdict_of_mpirun(server, status, absent.filter(|_| joined > 0));
            }

            // A signal that the program holds back waits until the ranks hold it back too.
            let is_starting = absent.is_some() && started.elapsed() < START_UP;
            let is_due =
                |signal: &mut Signal| !is_starting || !signals.held_by_program.contains(*signal);
            for signal in pending.extract_if(.., is_due) {
                // `mpirun` would answer a signal by killing its ranks.
                let mut pids = ranks_below(mpirun);
                if pids.is_empty() || signal == Signal::SIGTSTP {
                    pids.push(mpirun);
                }
                forward(signal, &pids);
                last_seen_starting = Instant::now();
            }

            let Some(absent) = absent else {
                drop(socket_folder.take());
                continue;
            };
            let running = ranks_below(mpirun);
            if joined == 0 || running.len() != joined {
                last_seen_starting = Instant::now();
            } else if last_seen_starting.elapsed() > START_UP {
                // `mpirun` then ends by itself, and removes its files.
                send(Signal::SIGKILL, &running);
                _ = self.0[0].wait();
                return Err(never_joined(absent));
            }
        }
    }
}

/// `mpirun` exits with the status of the first rank that failed, or with 128 more than the signal that ended it.
fn verdict_of_mpirun(
    server: &Server,
    status: ExitStatus,
    absent: Option<usize>,
) -> Result<i32, Error> {
    let Some(code) = status.code() else {
        return Err(Error::Fabric(format!("mpirun was ended by {status}")));
    };
    let roll = server.roll();
    let Some(rank) = roll.first_casualty.filter(|_| code != 0) else { return Ok(code) };
    let stage = roll.stages[rank as usize];
    if stage == Stage::Left {
        return Ok(code);
    }
    match (Signal::try_from(code - 128), absent) {
        (Ok(signal), _) => name_casualty(rank as usize, stage, ExitStatus::from_raw(signal as i32)),
        (Err(_), Some(absent)) => name_casualty(absent, Stage::Started, status),
        (Err(_), None) => name_casualty(rank as usize, stage, status),
    }
}
