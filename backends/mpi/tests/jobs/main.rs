//! Jobs in which MPI ends early, hangs, lacks shared memory, or is another version.
#![allow(unsafe_code)]

mod guest;
mod harness;
mod stub;

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use fabric_backends::{AnyPort, Backend, Blocking, Delivery, Ordered, Transport};
use harness::{Case, Outcome, PLAIN, discard, on_each_rank, used_window};

/// Whether this rank has lent a part of a window of MPI's.
fn is_native() -> bool {
    stub::SYNCS.load(Relaxed) > 0
}

fn use_window(len: usize, must_be_native: Option<bool>) -> Outcome {
    on_each_rank(Backend::Mpi, None, |port| {
        used_window(port, len)?.free(port)?;
        must_be_native.inspect(|&expected| assert_eq!(is_native(), expected));
        Ok(())
    })
}

/// Delivers enough to each rank to fill much of MPI's segments.
fn flood(port: &mut AnyPort) -> Outcome {
    let everyone: Vec<_> = port.info().everyone().collect();
    for &to in everyone.iter().cycle().take(500 * everyone.len()) {
        port.deliver_with(to, Delivery::new(vec![1u8; 4000]), discard)?;
    }
    port.finish_with(discard)
}

/// Only Open MPI can have long packets in shared memory.
fn flood_with_packets(are_long: bool) -> Outcome {
    on_each_rank(Backend::Mpi, None, |port| {
        let is_open_mpi = port.info().library.starts_with("Open MPI");
        assert_eq!(port.info().eager_bytes > 60_000, are_long && is_open_mpi);
        flood(port)
    })
}

/// Some places take another way, on the processors that copy to them slowly.
fn receive_at_every_place_in_a_page(port: &mut AnyPort) -> Outcome {
    let message = Vec::from_iter((0..100_000).map(|index| (1 + index % 251) as u8));
    let other = 1 - port.info().index();
    for start in (0..4096).step_by(16) {
        let mut room = vec![0; start + message.len()];
        port.send_receive(0, (other, &message[..]), (other, &mut room[start..]))?;
        assert!(room[start..] == message, "{start}");
    }
    Ok(())
}

/// A rank may send its credit for these messages just as their sender enters one of MPI's collective calls.
fn use_windows_amid_messages(port: &mut AnyPort) -> Outcome {
    let me = port.info().index();
    let members = port.info().members();
    for round in 0..300 {
        let window = used_window(port, 2)?;
        let count = round % 40;
        for _ in 0..count {
            port.send((me + 1) % members, 0, &[1u8; 3000])?;
        }
        window.free(port)?;
        for _ in 0..count {
            port.receive((me + members - 1) % members, 0, &mut [0u8; 3000])?;
        }
    }
    Ok(())
}

const GUEST: Case = Case { script: "${FABRIC_MPIRUN:-mpirun} -n 2 $0", ..PLAIN };

const FROZEN: Case = Case {
    main: || {
        let timeout = Some(Duration::from_secs(2));
        on_each_rank(Backend::Mpi, timeout, |port| used_window(port, 2)?.free(port))
    },
    failure: Some("rank 1 is lost: it has kept rank 0 inside MPI"),
    ..PLAIN
};

const EMULATED: Case = Case { main: || use_window(2, Some(false)), ..PLAIN };

const CASES: &[Case] = &[
    Case { name: "a_lent_shared_window_outlives_mpi", main: guest::end_while_lent, ..GUEST },
    Case {
        name: "a_lent_distributed_window_outlives_mpi",
        script: "FABRIC_FORCE=distributed ${FABRIC_MPIRUN:-mpirun} -n 2 $0",
        main: guest::end_while_lent,
        ..GUEST
    },
    Case {
        name: "the_lent_window_of_a_lone_rank_outlives_mpi",
        script: "${FABRIC_MPIRUN:-mpirun} -n 1 $0",
        main: guest::end_while_lent,
        ..GUEST
    },
    Case {
        name: "a_put_or_get_after_mpi_has_ended_fails",
        main: guest::end_before_access,
        ..GUEST
    },
    Case {
        name: "ending_mpi_waits_for_a_call_on_another_thread",
        main: guest::end_during_a_call,
        ..GUEST
    },
    Case {
        name: "a_rank_that_probes_takes_unbuffered_packets_while_it_makes_or_frees_a_window",
        script: "FABRIC_FORCE=synchronous FABRIC_RECEIVE=probe FABRIC_RANKS=3 $0",
        main: || on_each_rank(Backend::Mpi, None, use_windows_amid_messages),
        ..PLAIN
    },
    Case {
        name: "windows_between_nodes_are_native",
        script: "STUB_LIBRARY='Open MPI v5.0.10' FABRIC_FORCE=distributed FABRIC_RANKS=2 $0",
        main: || use_window(2, Some(true)),
        ..PLAIN
    },
    Case {
        name: "windows_between_nodes_are_emulated_where_open_mpi_ties_them_to_a_thread",
        script: "STUB_LIBRARY='Open MPI v5.0.9' FABRIC_FORCE=distributed FABRIC_RANKS=2 $0",
        ..EMULATED
    },
    Case {
        name: "windows_between_nodes_are_emulated_on_a_part_of_an_open_mpi_4_job",
        script: "STUB_LIBRARY='Open MPI v4.1.8' FABRIC_FORCE=distributed ${FABRIC_MPIRUN:-mpirun} -n 4 $0",
        main: guest::use_windows_in_halves,
        ..PLAIN
    },
    Case {
        name: "a_window_with_a_separate_public_copy_is_emulated",
        script: "STUB=separate FABRIC_RANKS=2 $0",
        ..EMULATED
    },
    Case {
        name: "a_window_between_nodes_may_be_larger_than_dev_shm",
        script: "mount -t tmpfs -o size=48m none /dev/shm && FABRIC_FORCE=distributed FABRIC_RANKS=2 $0",
        has_namespaces: true,
        main: || use_window(4 << 20, None),
        ..PLAIN
    },
    Case {
        name: "a_long_message_arrives_at_any_place_in_a_page",
        main: || on_each_rank(Backend::Mpi, None, receive_at_every_place_in_a_page),
        ..PLAIN
    },
    Case {
        name: "open_mpi_gets_long_fragments",
        script: "mount -t tmpfs -o size=256m none /dev/shm && FABRIC_RANKS=4 $0",
        has_namespaces: true,
        main: || flood_with_packets(true),
        ..PLAIN
    },
    Case {
        name: "a_users_eager_limit_is_left_alone",
        script: "OMPI_MCA_btl_vader_eager_limit=8192 FABRIC_RANKS=2 $0",
        main: || flood_with_packets(false),
        ..PLAIN
    },
    Case {
        name: "a_job_runs_with_a_small_dev_shm",
        script: "mount -t tmpfs -o size=8m none /dev/shm && FABRIC_RANKS=16 $0",
        has_namespaces: true,
        main: || flood_with_packets(false),
        ..PLAIN
    },
    Case {
        name: "a_running_mpi_that_has_overbooked_dev_shm_is_refused",
        script: "mount -t tmpfs -o size=5m none /dev/shm && ${FABRIC_MPIRUN:-mpirun} -n 4 $0",
        has_namespaces: true,
        main: guest::deliver,
        // MPICH on UCX fails as it starts, in words of its own.
        failure: Some("/dev/shm "),
    },
    Case {
        name: "a_rank_frozen_in_a_flush_is_named",
        script: "STUB=flush FABRIC_FORCE=distributed FABRIC_RANKS=2 $0",
        ..FROZEN
    },
    Case {
        name: "a_rank_frozen_as_a_window_opens_is_named",
        script: "STUB=open FABRIC_RANKS=2 $0",
        ..FROZEN
    },
    Case {
        name: "a_rank_frozen_as_a_window_is_freed_is_named",
        script: "STUB=free FABRIC_RANKS=2 $0",
        ..FROZEN
    },
    Case {
        name: "a_rank_frozen_as_its_port_closes_is_named",
        script: "STUB=close FABRIC_RANKS=2 $0",
        ..FROZEN
    },
    Case {
        name: "a_rank_frozen_as_mpi_ends_is_named",
        script: "STUB=finalize FABRIC_RANKS=2 $0",
        ..FROZEN
    },
    Case {
        name: "the_join_timeout_bounds_the_start_of_mpi",
        script: "STUB=init FABRIC_JOIN_TIMEOUT=1 FABRIC_RANKS=2 $0",
        failure: Some("has not joined the job within 1s, which FABRIC_JOIN_TIMEOUT sets"),
        ..EMULATED
    },
    Case {
        name: "soft_limits_are_raised",
        script: "ulimit -Sl 64 && ulimit -Sn 200 && FABRIC_RANKS=2 $0",
        main: || on_each_rank(Backend::Mpi, None, harness::check_limits_are_raised),
        ..PLAIN
    },
];

fn main() {
    harness::main(CASES);
}
