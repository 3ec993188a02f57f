//! Jobs that meet the machine's limits, or that UCX runs on other lanes than the default.
#![allow(unsafe_code)]

#[path = "../../../mpi/tests/jobs/harness.rs"]
mod harness;
mod stub;

use std::sync::atomic::Ordering::Relaxed;

use fabric_backends::{AnyPort, Backend, Blocking, Delivery, Pool, Transport, Window};
use harness::{Case, Outcome, PLAIN, discard, used_window};

fn on_each_rank(body: impl Fn(&mut AnyPort) -> Outcome + Sync) -> Outcome {
    harness::on_each_rank(Backend::Ucx, None, body)
}

fn shared_mappings() -> usize {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    maps.lines().filter(|line| line.contains(" rw-s ")).count()
}

fn use_many_windows(port: &mut AnyPort) -> Outcome {
    used_window(port, 2)?.free(port)?;
    let before = shared_mappings();
    // The second round gets memory that the first has written.
    let mut kept = Vec::new();
    for _ in 0..2 {
        let windows: Result<Vec<_>, _> =
            (0..3000).map(|index| used_window(port, 2 + index % 3 * 600)).collect();
        let mappings = shared_mappings() - before;
        assert!(mappings < 30, "{mappings} mappings");
        let mut windows = windows?.into_iter();
        kept.extend(windows.next());
        windows.try_for_each(|window| window.free(port))?;
    }
    kept.into_iter().try_for_each(|window| window.free(port))?;
    assert_eq!(shared_mappings(), before);
    Ok(())
}

fn send_from_a_large_pool(port: &mut AnyPort) -> Outcome {
    const BUFFER_BYTES: usize = 100_000;
    let pool = Pool::new(BUFFER_BYTES, 10_000)?;
    let buffers: Vec<_> = std::iter::from_fn(|| pool.take_full()).collect();
    let before = stub::REGISTERED_BYTES.load(Relaxed);
    let registered = || stub::REGISTERED_BYTES.load(Relaxed) - before;
    let next = port.info().address_of((port.info().index() + 1) % 2);
    for buffer in buffers.into_iter().step_by(9_999) {
        port.deliver_with(next, Delivery::new(buffer), discard)?;
    }
    port.finish_with(discard)?;
    assert!(registered() < 3_000 * BUFFER_BYTES, "{} bytes", registered());
    port.register(&pool)?;
    assert!(registered() >= 10_000 * BUFFER_BYTES);
    Ok(())
}

fn check_access(port: &mut AnyPort, expected: &str) -> Outcome {
    assert_eq!(port.info().remote_memory, expected);
    used_window(port, 2)?.free(port)
}

fn meet_in_tree(port: &mut AnyPort) -> Outcome {
    port.finish_with(discard)?;
    port.begin()
}

/// Ranks 1 and 3 are no neighbours in the tree, so they first meet here.
fn meet_a_peer_with_no_file_left(port: &mut AnyPort) -> Outcome {
    meet_in_tree(port)?;
    let rank = port.info().address.rank;
    let open = || std::fs::File::open("/").ok().filter(|_| rank == 1);
    let _all_files: Vec<_> = std::iter::from_fn(open).collect();
    meet_in_tree(port)?;
    if rank == 1 {
        port.deliver_with(3, Delivery::new(()), discard)?;
    }
    port.finish_with(discard)
}

const OVER_TCP: &str = "put, get: native while the target polls; atomics, published get: emulated";

fn fence_puts(port: &mut AnyPort) -> Outcome {
    let window = Window::<u64>::new(port, 8)?;
    let next = (port.info().index() + 1) % 2;
    window.get(port, next, 0, &mut [0])?;
    assert_eq!(stub::FENCES.load(Relaxed), 0);
    (0..8).try_for_each(|offset| window.start_put(port, next, offset, &[1]))?;
    window.flush(port)?;
    assert!(stub::FENCES.load(Relaxed) > 0);
    window.free(port)
}

const CASES: &[Case] = &[
    Case {
        name: "many_windows_share_few_segments",
        // A failure must not use up the machine's segments.
        has_namespaces: true,
        main: || on_each_rank(use_many_windows),
        ..PLAIN
    },
    Case {
        name: "a_send_registers_only_a_piece_of_a_large_pool",
        main: || on_each_rank(send_from_a_large_pool),
        ..PLAIN
    },
    Case {
        name: "shared_memory_that_the_user_has_chosen_is_native",
        script: "UCX_TLS=sm,self FABRIC_RANKS=3 $0",
        main: || {
            on_each_rank(|port| {
                check_access(port, "put, get, atomics: native; published get: emulated")
            })
        },
        ..PLAIN
    },
    Case {
        name: "one_rank_on_tcp_decides_the_kind_of_access_for_all",
        script: r#"export FABRIC_JOB_DIR=$(mktemp -d) FABRIC_RANKS=3 FABRIC_RANKS_ON_NODE=3 UCX_NET_DEVICES=lo
            trap 'rm -r $FABRIC_JOB_DIR' EXIT
            FABRIC_RANK=0 UCX_TLS=sm,tcp,self $0 & first=$!
            FABRIC_RANK=1 UCX_TLS=sm,tcp,self $0 & second=$!
            FABRIC_RANK=2 UCX_TLS=tcp,self $0 && wait $first && wait $second"#,
        main: || on_each_rank(|port| check_access(port, OVER_TCP)),
        ..PLAIN
    },
    Case {
        name: "with_several_adapters_a_put_ends_only_after_a_fence",
        script: "FABRIC_FORCE=fence FABRIC_PROVIDER=tcp FABRIC_RANKS=2 $0",
        main: || on_each_rank(fence_puts),
        ..PLAIN
    },
    Case {
        name: "a_job_runs_with_a_small_dev_shm",
        script: "mount -t tmpfs -o size=8m none /dev/shm && FABRIC_RANKS=4 $0",
        has_namespaces: true,
        main: || on_each_rank(|port| used_window(port, 2 << 20)?.free(port)),
        ..PLAIN
    },
    Case {
        name: "soft_limits_are_raised",
        script: "ulimit -Sl 64 && ulimit -Sn 200 && FABRIC_RANKS=2 $0",
        main: || on_each_rank(harness::check_limits_are_raised),
        ..PLAIN
    },
    Case {
        name: "a_rank_that_runs_out_of_files_names_the_limit",
        script: "ulimit -n 100 && FABRIC_PROVIDER=tcp FABRIC_RANKS=4 $0",
        main: || on_each_rank(meet_a_peer_with_no_file_left),
        failure: Some("`ulimit -n` is 100"),
        ..PLAIN
    },
    Case {
        name: "a_job_that_meets_few_peers_needs_few_files",
        script: "ulimit -n 36 && FABRIC_PROVIDER=tcp FABRIC_RANKS=16 $0",
        main: || on_each_rank(meet_in_tree),
        ..PLAIN
    },
];

fn main() {
    stub::install();
    harness::main(CASES);
}
