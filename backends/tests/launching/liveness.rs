//! A healthy job is never killed, and a rank that is dead or frozen is named.
#![allow(unsafe_code)]

use std::io::{BufRead, BufReader};
use std::process::Child;
use std::ptr::null_mut;

use fabric_backends::Backend;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::programs::PAUSE;
use crate::{apart, ends, start};

/// Starts three ranks that meet until [`ends`] closes their input. Returns their processes, by rank.
fn start_meeting(job: &str) -> (Child, [Pid; 3]) {
    let mut child = start(job, "meets");
    let mut pids = [None; 3];
    for line in BufReader::new(child.stdout.as_mut().unwrap()).lines().take(3).map(Result::unwrap) {
        let (rank, pid) = line.split_once(' ').unwrap();
        pids[rank.parse::<usize>().unwrap()] = Some(Pid::from_raw(pid.parse().unwrap()));
    }
    (child, pids.map(|pid| pid.expect("every rank has started")))
}

/// Holds every thread of a process as a debugger does, until it is dropped.
struct Debugger {
    threads: Vec<libc::pid_t>,
}

impl Debugger {
    fn attach(pid: Pid) -> Self {
        let tasks = std::fs::read_dir(format!("/proc/{pid}/task")).unwrap();
        let threads: Vec<libc::pid_t> = tasks
            .map(|task| task.unwrap().file_name().to_str().unwrap().parse().unwrap())
            .collect();
        for &thread in &threads {
            for request in [libc::PTRACE_SEIZE, libc::PTRACE_INTERRUPT] {
                // SAFETY: these requests touch no memory.
                let status = unsafe { libc::ptrace(request, thread, 0usize, 0usize) };
                assert_eq!(status, 0, "ptrace: {}", std::io::Error::last_os_error());
            }
            // SAFETY: the status may be null.
            assert_eq!(unsafe { libc::waitpid(thread, null_mut(), libc::__WALL) }, thread);
        }
        Self { threads }
    }
}

impl Drop for Debugger {
    fn drop(&mut self) {
        // A thread that has been killed meanwhile cannot be detached, and its parent waits until it is reaped here.
        for &thread in self.threads.iter().rev() {
            // SAFETY: this request touches no memory, and the status may be null.
            unsafe {
                if libc::ptrace(libc::PTRACE_DETACH, thread, 0usize, 0usize) != 0 {
                    libc::waitpid(thread, null_mut(), libc::__WALL);
                }
            }
        }
    }
}

pub(crate) fn a_rank_that_computes_or_runs_a_slow_handler_is_waited_for(job: &str) {
    ends(start(job, "keeps-waiting"), Some(0), "3 ranks have met");
}

pub(crate) fn a_job_that_is_stopped_as_a_whole_goes_on(job: &str) {
    let (child, ranks) = start_meeting(job);
    ranks.into_iter().for_each(|rank| kill(rank, Signal::SIGSTOP).unwrap());
    std::thread::sleep(PAUSE);
    // A launcher continues its ranks one by one, so the first finds the others still stopped.
    for rank in ranks {
        kill(rank, Signal::SIGCONT).unwrap();
        std::thread::sleep(PAUSE / 40);
    }
    ends(child, Some(0), "3 ranks have met");
}

pub(crate) fn a_rank_that_a_debugger_holds_is_waited_for(job: &str) {
    let (child, ranks) = start_meeting(job);
    let debugger = Debugger::attach(ranks[1]);
    std::thread::sleep(PAUSE);
    drop(debugger);
    ends(child, Some(0), "3 ranks have met");
}

pub(crate) fn a_rank_that_alone_is_frozen_is_named_with_the_limit(job: &str) {
    let (mut child, ranks) = start_meeting(job);
    let _input = child.stdin.take();
    kill(ranks[1], Signal::SIGSTOP).unwrap();
    let text = ends(child, Some(1), "rank 1 is lost");
    assert!(text.contains("FABRIC_PEER_TIMEOUT"), "{text}");
}

pub(crate) fn a_death_is_noticed_on_its_node_though_mpirun_lets_the_job_go_on(job: &str) {
    if !Backend::Mpi.library().unwrap().starts_with("Open MPI v4") {
        return eprintln!("skipped, since this is how Open MPI 4 is told to go on");
    }
    // The exit code is then `mpirun`'s own choice, so it is not checked.
    let child = start(&format!("{job} OMPI_MCA_orte_enable_recovery=1"), "killed");
    let text = String::from_utf8(child.wait_with_output().unwrap().stderr).unwrap();
    assert!(text.contains("rank 1 is lost: its process has ended"), "{text}");
}

pub(crate) fn a_death_is_noticed_on_its_node_with_no_launcher(job: &str) {
    for (program, code) in [("killed", None), ("exits-well", Some(0))] {
        let (mut ranks, _folder) = apart(job, 3, program);
        ends(ranks.remove(1), code, "");
        ranks.into_iter().for_each(|rank| _ = ends(rank, Some(1), "rank 1 is lost"));
    }
}
