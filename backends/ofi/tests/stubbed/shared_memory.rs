//! The shm provider among ranks that share a process, and among ranks that may not read each other's memory.

use std::sync::{Barrier, Mutex};
use std::time::Duration;

use fabric_backends::{AnyPort, Blocking, Collective, Delivery, Error, Transport, ignore, join};

use crate::transfers::{expect_reads, put_and_get};
use crate::{Case, Outcome, PASSING, is_rank, options};

/// Joins two threads as a job. Rank 1 fails at the end of its last exchange if `fails`.
fn join_threads(fails: bool) -> [Result<AnyPort, Error>; 2] {
    let table = Mutex::new(vec![Vec::new(); 2]);
    let meeting = Barrier::new(2);
    let join_as = |rank: usize| {
        let mut exchanges = 0;
        let all_gather = |own: &[u8]| {
            table.lock().unwrap()[rank] = own.to_vec();
            meeting.wait();
            let all = table.lock().unwrap().clone();
            meeting.wait();
            exchanges += 1;
            if fails && (rank, exchanges) == (1, 2) { Err("it broke") } else { Ok(all) }
        };
        Ok(join(&options(), rank as u32, all_gather)?.remove(0))
    };
    std::thread::scope(|scope| {
        let second = scope.spawn(|| join_as(1));
        [join_as(0), second.join().unwrap()]
    })
}

/// The segments that this process has in `/dev/shm`.
fn segments() -> usize {
    let prefix = format!("{}:", std::process::id());
    let files = std::fs::read_dir("/dev/shm").unwrap().flatten();
    files.filter(|file| file.file_name().to_string_lossy().starts_with(&prefix)).count()
}

fn send_to_a_thread_that_has_dropped_its_port() -> Outcome {
    let other_job = join_threads(false);
    let [first, second] = join_threads(false);
    let (mut first, mut second) = (first?, second?);
    std::thread::scope(|scope| {
        scope.spawn(move || second.collect_with(Collective::Barrier, &[], ignore).map(drop));
        // This may already hear that the other has gone.
        _ = first.collect_with(Collective::Barrier, &[], ignore);
    });
    let sent = first.deliver_with(1, Delivery::new(()), ignore);
    let outcome = sent.and_then(|()| first.wait());
    assert!(matches!(outcome, Err(Error::PeerLost { .. })), "{outcome:?}");
    drop(first);
    assert_eq!(segments(), other_job.len());
    drop(other_job);
    assert_eq!(segments(), 0);
    Ok(())
}

fn send_to_a_thread_that_has_failed_to_join() -> Outcome {
    let [first, second] = join_threads(true);
    assert!(second.is_err());
    let mut first = first?;
    first.deliver_with(1, Delivery::new(()), ignore)?;
    first.poll(Some(Duration::ZERO))?;
    drop(first);
    assert_eq!(segments(), 0);
    Ok(())
}

/// Does what the seccomp filter of a container does.
fn forbid_cross_memory_calls() {
    let step = |code: u32, k: u32, jt| libc::sock_filter { code: code as u16, jt, jf: 0, k };
    let is_call = libc::BPF_JMP | libc::BPF_JEQ;
    let mut steps = [
        step(libc::BPF_LD | libc::BPF_ABS, 0, 0),
        step(is_call, libc::SYS_process_vm_readv as u32, 2),
        step(is_call, libc::SYS_process_vm_writev as u32, 1),
        step(libc::BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
        step(libc::BPF_RET, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32, 0),
    ];
    let filter = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    // SAFETY: the kernel copies the filter during the call.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1usize, 0usize, 0usize, 0usize), 0);
        assert_eq!(
            libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER as usize, &filter),
            0
        );
    }
}

/// Makes the kernel guard rank 1 as Yama's stricter modes guard every process.
fn forbid_tracing_rank_1() {
    const CAP_SYS_PTRACE: usize = 19;
    // SAFETY: these take no pointers. The first fails unless the test runs as root, and is then not needed.
    unsafe {
        libc::prctl(libc::PR_CAPBSET_DROP, CAP_SYS_PTRACE);
        libc::prctl(libc::PR_SET_DUMPABLE, usize::from(!is_rank(1)));
    }
}

fn expect_fallback(port: &mut AnyPort, rank: u32) -> Outcome {
    let ways = &port.info().remote_memory;
    assert!(!ways.split("; ").any(|way| way.ends_with("native")), "{ways}");
    expect_reads::<false>(port, rank)?;
    put_and_get(port, rank)
}

const SHM: Case = Case { variables: "FABRIC_PROVIDER=shm", ..PASSING };

pub(crate) const CASES: &[Case] = &[
    Case {
        name: "a_thread_that_drops_its_port_is_a_lost_peer_and_its_segment_goes_with_the_job",
        alone: Some(send_to_a_thread_that_has_dropped_its_port),
        ..SHM
    },
    Case {
        name: "the_segment_of_a_thread_that_fails_to_join_stays_for_its_peers",
        alone: Some(send_to_a_thread_that_has_failed_to_join),
        ..SHM
    },
    Case {
        name: "all_ranks_fall_back_if_one_has_turned_cross_memory_attach_off",
        prepare: || {
            if is_rank(1) {
                fabric_launch::set_variable("FI_SHM_DISABLE_CMA", "yes");
            }
        },
        body: expect_fallback,
        ..SHM
    },
    Case {
        name: "all_ranks_fall_back_if_one_may_not_be_traced",
        prepare: forbid_tracing_rank_1,
        body: expect_fallback,
        ..SHM
    },
    Case {
        name: "all_ranks_fall_back_if_a_container_forbids_cross_memory_attach",
        prepare: forbid_cross_memory_calls,
        body: expect_fallback,
        ..SHM
    },
];
