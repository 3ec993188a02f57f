//! Starting and ending jobs. Each test runs this program again as one of [`programs`], under `timeout`.

mod limits;
mod liveness;
mod outliving;
mod programs;

use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use fabric_backends::Backend;
use libtest_mimic::{Arguments, Trial};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use limits::*;
use liveness::*;
use outliving::*;

/// `prefix` is variables and then any wrapper, as `env` takes them.
fn start(prefix: &str, program: &str) -> Child {
    let mut command = Command::new("timeout");
    command.args(["--foreground", "--kill-after=5", "90", "env"]).args(prefix.split_whitespace());
    command.arg(std::env::current_exe().unwrap()).args(["--program", program]);
    command.envs([("OMPI_ALLOW_RUN_AS_ROOT", "1"), ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1")]);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command.process_group(0).spawn().unwrap()
}

/// Checks the exit code, where `None` is death by a signal, and that the text is printed. Returns all that was.
#[track_caller]
fn ends(child: Child, code: Option<i32>, expected: &str) -> String {
    let output = child.wait_with_output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.code() == code && text.contains(expected), "{}:\n{text}", output.status);
    text
}

/// Reads the standard error of a job that is still running, up to a line with this text.
#[track_caller]
fn await_warning(child: &mut Child, expected: &str) -> String {
    let mut before = Vec::new();
    for line in BufReader::new(child.stderr.as_mut().unwrap()).lines().map(Result::unwrap) {
        if line.contains(expected) {
            return line;
        }
        before.push(line);
    }
    panic!("the job has ended without `{expected}`:\n{}", before.join("\n"));
}

fn a_batch_script_or_an_interactive_step_can_start_ranks(job: &str) {
    for slurm in ["SLURM_PROCID=0", "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 SLURM_JOB_ID=7"] {
        ends(start(&format!("{job} {slurm}"), "count"), Some(0), "3 ranks have met");
    }
}

fn a_rank_that_dies_exits_or_never_joins_is_named(job: &str) {
    ends(start(job, "killed"), Some(1), "rank 1 was ended by signal: 9");
    let mut exits = start(job, "exits");
    // Open MPI's launcher gives a status of its own if it sees the rank's connection close before it sees the rank end.
    let is_mpiruns_own = job.contains("=mpi") && exits.wait().unwrap().code() == Some(1);
    ends(exits, Some(if is_mpiruns_own { 1 } else { 3 }), "rank 1 exited before the job was done");
    ends(start(job, "absent"), Some(1), "rank 1 has exited without joining");
}

fn rank_0_reads_the_standard_input(job: &str) {
    let mut child = start(job, "reads");
    child.stdin.take().unwrap().write_all(b"hello\n").unwrap();
    assert!(
        ends(child, Some(0), "rank 0 has read Some(\"hello\")").contains("rank 1 has read None")
    );
}

fn a_second_job_at_once_is_refused(job: &str) {
    ends(start(job, "twice"), Some(0), "another thread of this process is running a job");
}

fn the_child_of_a_rank_is_no_rank(job: &str) {
    let of_child =
        if job.contains("=mpi") { "MPI would take it for that rank" } else { "2 ranks have met" };
    assert!(ends(start(job, "parent"), Some(0), of_child).contains("3 ranks have met"));
}

fn a_signal_that_the_program_handles_harms_nothing(job: &str) {
    ends(start(job, "handles-sigterm"), Some(0), "3 ranks have met");
}

fn ctrl_z_stops_every_rank_until_the_job_is_continued(job: &str) {
    let mut child = start(job, "waits");
    let ranks: Vec<_> = BufReader::new(child.stdout.as_mut().unwrap())
        .lines()
        .take(3)
        .map(Result::unwrap)
        .collect();
    let is_stopped = |pid: &String| {
        std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap().contains("State:\tT")
    };
    let group = Pid::from_raw(-(child.id() as i32));
    for (signal, stops) in [(Signal::SIGTSTP, true), (Signal::SIGCONT, false)] {
        kill(group, signal).unwrap();
        let start = Instant::now();
        while ranks.iter().any(|pid| is_stopped(pid) != stops) {
            assert!(
                start.elapsed() < Duration::from_secs(30),
                "{signal} has not reached every rank"
            );
            std::thread::sleep(Duration::from_millis(100));
        }
        std::thread::sleep(Duration::from_millis(200));
    }
    kill(Pid::from_raw(ranks[0].parse().unwrap()), Signal::SIGKILL).unwrap();
    ends(child, Some(1), "was ended by signal: 9");
}

/// Starts each rank apart, so that no launcher ends the others when one dies.
fn apart(job: &str, ranks: u32, program: &str) -> (Vec<Child>, tempfile::TempDir) {
    let folder = tempfile::tempdir().unwrap();
    let shared = format!(
        "{job} FABRIC_JOB_DIR={} FABRIC_RANKS={ranks} FABRIC_RANKS_ON_NODE={ranks}",
        folder.path().display()
    );
    let rank = |rank| start(&format!("{shared} FABRIC_RANK={rank}"), program);
    ((0..ranks).map(rank).collect(), folder)
}

/// Starts each rank apart, with only the variables that plain `srun` sets.
fn ranks_of_one_node_meet_under_a_launcher_with_no_directory(job: &str) {
    let step = |number: u32, of_rank_2: &str| {
        let shared = format!(
            "{job} env -u FABRIC_BACKEND SLURM_JOB_ID={} SLURM_STEP_ID={number} SLURM_STEP_NUM_TASKS=3 \
             SLURM_STEP_TASKS_PER_NODE=3 SLURM_NODEID=0",
            std::process::id()
        );
        [(2, of_rank_2), (1, ""), (0, "")]
            .map(|(rank, more)| start(&format!("{shared} SLURM_PROCID={rank} {more}"), "node"))
    };
    for rank in step(0, "") {
        ends(rank, Some(0), "of 3 on its node");
    }
    let [mistyped, others @ ..] = step(1, "FABRIC_RECEIVE=anounce");
    for rank in others {
        ends(rank, Some(1), "");
    }
    assert!(!mistyped.wait_with_output().unwrap().status.success());
}

fn the_survivors_of_a_killed_rank_name_it(job: &str) {
    for program in ["dies-streaming", "dies-shifting"] {
        let (mut ranks, _folder) = apart(job, 3, program);
        ends(ranks.pop().unwrap(), None, "");
        ranks.into_iter().for_each(|rank| _ = ends(rank, Some(1), "rank 2 is lost"));
    }
}

fn a_call_returns_its_slices_though_its_partner_is_killed_amid_them(job: &str) {
    let (mut ranks, _folder) = apart(job, 2, "dies-swapping");
    ends(ranks.pop().unwrap(), None, "");
    let text = ends(ranks.pop().unwrap(), Some(1), "rank 1 is lost");
    // A rank that dies in a get on libfabric's shm keeps a lock, on which the survivor's next call then spins.
    let was_locked_in =
        job.contains("FABRIC_PROVIDER=shm") && text.contains("kept rank 0 inside libfabric");
    assert!(text.contains("the call has returned") || was_locked_in, "{text}");
}

fn an_error_amid_long_messages_ends_the_job_with_its_cause(job: &str) {
    ends(start(job, "gives-up-shifting"), Some(1), "the input is bad");
}

fn a_port_that_has_lost_its_peer_leaves_no_descriptor(job: &str) {
    let (mut ranks, _folder) = apart(job, 2, "descriptors");
    ends(ranks.pop().unwrap(), None, "");
    let text = ends(ranks.pop().unwrap(), Some(1), "rank 1 is lost");
    assert!(text.contains("\n0 descriptors stay"), "{text}");
}

fn a_stack_overflow_has_rusts_own_message(job: &str) {
    ends(start(job, "overflows"), None, "has overflowed its stack");
}

fn a_rank_that_panics_is_named(job: &str) {
    ends(start(job, "panics"), Some(101), "thread 'rank 2'");
}

fn an_error_is_shown_while_the_other_ranks_still_compute(job: &str) {
    let mut child = start(job, "gives-up");
    assert!(await_warning(&mut child, "the input is bad").contains("rank 1"));
    ends(child, Some(1), "");
}

fn the_ranks_of_one_machine_are_the_group_of_its_node(job: &str) {
    ends(start(job, "node"), Some(0), "rank 2 is member 2 of 3 on its node");
}

fn a_window_is_freed_between_sends_and_their_receives(job: &str) {
    let two_ranks = format!("{job} FABRIC_RANKS=2");
    ends(start(&two_ranks, "frees"), Some(0), "2 ranks have met");
}

fn tasks_sleep_on_a_port_of_an_mpi_that_allows_one_thread(job: &str) {
    let mpirun = std::env::var("FABRIC_MPIRUN").unwrap_or("mpirun".into());
    let here = "OMPI_MCA_rmaps_base_oversubscribe=1 OMPI_MCA_oob_tcp_if_include=lo OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,vader";
    ends(start(&format!("{job} {here} {mpirun} -n 3"), "drives"), Some(0), "3 ranks have met");
}

fn a_filter_on_process_vm_readv_is_met_in_silence(job: &str) {
    let filter = "strace -f -o /dev/null --seccomp-bpf -e trace=process_vm_readv -e inject=process_vm_readv:error=EPERM";
    assert_eq!(ends(start(&format!("{job} {filter}"), "streams"), Some(0), ""), "");
}

fn an_open_mpi_that_mishandles_serialized_on_ucx_is_asked_for_multiple(job: &str) {
    let library = Backend::Mpi.library().unwrap();
    let is_affected = library.starts_with("Open MPI v4.1.4");
    let ucx =
        "FABRIC_PROVIDER=ucx OMPI_MCA_pml_ucx_tls=any OMPI_MCA_pml_ucx_devices=any UCX_TLS=sm,self";
    // On its own shared memory, Open MPI 4 would take locks that one thread at a time does not need.
    let in_turns = if library.starts_with("Open MPI v4") { "Single" } else { "Serialized" };
    ends(start(job, "thread-level"), Some(0), in_turns);
    if is_affected {
        ends(start(&format!("{job} {ucx}"), "thread-level"), Some(0), "Multiple");
    } else {
        eprintln!("skipped the rest, which is known only of Open MPI 4.1.4");
    }
}

fn main() {
    if let [_, flag, name] = &std::env::args().collect::<Vec<_>>()[..]
        && flag == "--program"
    {
        return programs::run_named(name).unwrap_or_else(|error| {
            _ = std::io::stderr().write_all(format!("{error}\n").as_bytes());
            std::process::exit(1)
        });
    }

    let mut trials = Vec::new();
    macro_rules! test {
        ($backend:expr, $more:expr; $($test:ident),*) => {$({
            let backend = $backend;
            let job = format!("FABRIC_BACKEND={backend} FABRIC_RANKS=3 {}", $more);
            let name = format!("{backend}::{} {}", stringify!($test), $more);
            let trial = Trial::test(name.trim(), move || Ok($test(&job)));
            trials.push(trial.with_ignored_flag(!Backend::compiled().any(|compiled| compiled == backend)));
        })*};
    }
    test!(Backend::Local, "";
        a_stack_overflow_has_rusts_own_message,
        a_rank_that_panics_is_named,
        an_error_is_shown_while_the_other_ranks_still_compute,
        the_ranks_of_one_machine_are_the_group_of_its_node,
        a_limit_that_is_mistyped_is_refused_by_name,
        a_limit_from_the_environment_is_named_by_the_error_that_it_causes,
        a_limit_from_the_environment_is_named_by_the_stall_that_it_causes
    );
    for backend in [Backend::Shm, Backend::Mpi, Backend::Ofi, Backend::Ucx] {
        test!(backend, "";
            a_batch_script_or_an_interactive_step_can_start_ranks,
            a_rank_that_dies_exits_or_never_joins_is_named,
            rank_0_reads_the_standard_input,
            a_second_job_at_once_is_refused,
            an_error_amid_long_messages_ends_the_job_with_its_cause,
            the_child_of_a_rank_is_no_rank,
            a_signal_that_the_program_handles_harms_nothing,
            ctrl_z_stops_every_rank_until_the_job_is_continued,
            the_ranks_of_one_machine_are_the_group_of_its_node
        );
        test!(backend, "FABRIC_PEER_TIMEOUT=1";
            a_rank_that_computes_or_runs_a_slow_handler_is_waited_for,
            a_job_that_is_stopped_as_a_whole_goes_on,
            a_rank_that_a_debugger_holds_is_waited_for,
            a_rank_that_alone_is_frozen_is_named_with_the_limit
        );
    }
    test!(Backend::Mpi, "FABRIC_PEER_TIMEOUT=never";
        a_death_is_noticed_on_its_node_though_mpirun_lets_the_job_go_on
    );
    test!(Backend::Shm, "FABRIC_PEER_TIMEOUT=never";
        ranks_of_one_node_meet_under_a_launcher_with_no_directory,
        a_death_is_noticed_on_its_node_with_no_launcher,
        the_survivors_of_a_killed_rank_name_it,
        a_call_returns_its_slices_though_its_partner_is_killed_amid_them,
        a_port_that_has_lost_its_peer_leaves_no_descriptor
    );
    for backend in [Backend::Ofi, Backend::Ucx] {
        test!(backend, "FABRIC_PEER_TIMEOUT=never"; a_death_is_noticed_on_its_node_with_no_launcher);
        for provider in ["FABRIC_PROVIDER=shm", "FABRIC_PROVIDER=tcp"] {
            test!(backend, provider;
                a_call_returns_its_slices_though_its_partner_is_killed_amid_them,
                the_survivors_of_a_killed_rank_name_it,
                a_port_that_has_lost_its_peer_leaves_no_descriptor
            );
        }
    }
    let rxm = "FABRIC_PROVIDER=tcp;ofi_rxm";
    for (backend, more) in [
        (Backend::Shm, ""),
        (Backend::Ofi, ""),
        (Backend::Ofi, rxm),
        (Backend::Ucx, ""),
        (Backend::Ucx, "FABRIC_FORCE=route"),
    ] {
        test!(backend, format!("FABRIC_RANKS=4 FABRIC_PEER_TIMEOUT=1 {more}");
            the_survivors_of_killed_ranks_go_on,
            a_frozen_rank_is_left_behind_and_then_killed,
            a_rank_that_wakes_too_late_fails_alone
        );
    }
    test!(Backend::Shm, "FABRIC_RANKS=4"; a_job_fails_in_the_end_if_it_has_no_survivor_or_a_bug);
    for backend in [Backend::Mpi, Backend::Ofi, Backend::Ucx] {
        test!(backend, "FABRIC_PROVIDER=shm"; outliving_is_refused_with_the_reason);
    }
    for rxm in ["FABRIC_PROVIDER=tcp;ofi_rxm", "FABRIC_PROVIDER=tcp;ofi_rxm FI_OFI_RXM_USE_SRX=0"] {
        test!(Backend::Ofi, rxm; the_survivors_of_a_killed_rank_name_it);
    }
    test!(Backend::Mpi, "";
        a_window_is_freed_between_sends_and_their_receives,
        a_filter_on_process_vm_readv_is_met_in_silence,
        an_open_mpi_that_mishandles_serialized_on_ucx_is_asked_for_multiple
    );
    if cfg!(feature = "mpi") {
        // This needs strace, which a machine with Rust alone lacks.
        test!(Backend::Shm, ""; a_filter_on_process_vm_readv_is_met_in_silence);
    }
    if cfg!(feature = "futures") {
        test!(Backend::Mpi, ""; tasks_sleep_on_a_port_of_an_mpi_that_allows_one_thread);
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}
