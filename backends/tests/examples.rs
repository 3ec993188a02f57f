//! The examples, on every back end of this build. `cargo test` builds them, and each checks its own result.

use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use fabric_backends::Backend;

fn program(example: &str) -> PathBuf {
    let program =
        std::env::current_exe().unwrap().parent().unwrap().with_file_name("examples").join(example);
    assert!(
        program.exists(),
        "build {} first, with `cargo test` or `cargo build --examples`",
        program.display()
    );
    program
}

/// Runs an example under `timeout`, and returns whether it ended well, and all that it printed.
fn run(prefix: &str, example: &str, arguments: &[&str]) -> (bool, String) {
    let mut command = Command::new("timeout");
    command
        .args(["--kill-after=5", "90", "env"])
        .args(prefix.split_whitespace())
        .arg(program(example))
        .args(arguments);
    let output = command
        .envs([("OMPI_ALLOW_RUN_AS_ROOT", "1"), ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1")])
        .output()
        .unwrap();
    assert!(!matches!(output.status.code(), Some(124 | 137)), "{example} hung under {prefix}");
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

fn says(prefix: &str, example: &str, arguments: &[&str], ends_well: bool, expected: &str) {
    let (success, text) = run(prefix, example, arguments);
    assert!(success == ends_well && text.contains(expected), "{example} under {prefix}:\n{text}");
}

fn examples_pass_on(backend: Backend) {
    let job = format!("FABRIC_BACKEND={backend} FABRIC_RANKS=3");
    says(&job, "histogram", &[], true, "member 2: all 10000 counts are right");
    says(&job, "shortest_paths", &[], true, "member 2: the distances are right");
    says(&job, "sample_sort", &[], true, "300000 keys are in the right order");
    says(&job, "conjugate_gradient", &[], true, "the solution is right at all 960 points");
    says(&job, "pipelined_cg", &[], true, "the pipelined solution is right at all 3000 points");
    says(&job, "matrix_product", &[], true, "all 2500 entries are right on a grid of 3 by 1");
    says(&job, "kmer_count", &[], true, "member 2: the k-mer counts are right");
    says(&job, "first", &[], true, "rank 2 got: hello from rank 0");
    says(&job, "kv", &[], true, "rank 2: 500 values were right");
    says(&job, "kv", &["lose"], false, "the server at rank 2 is lost");
    says(&job, "shuffle", &[], true, "1200000 rows have reached the right threads");
    says(&job, "bfs", &[], true, "16384 vertices have their right distances");
    if matches!(backend, Backend::Shm | Backend::Ofi | Backend::Ucx) {
        says(
            &job,
            "own_exchange",
            &[],
            true,
            &format!("rank 2 has joined on {backend}, and the ranks sum to 3"),
        );
    }
    if cfg!(feature = "mpi") && ![Backend::Local, Backend::Sim].contains(&backend) {
        let mpirun = std::env::var("FABRIC_MPIRUN").unwrap_or("mpirun".into());
        let here = "OMPI_MCA_rmaps_base_oversubscribe=1 OMPI_MCA_oob_tcp_if_include=lo OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,vader";
        says(
            &format!("{here} FABRIC_BACKEND={backend} {mpirun} -n 4"),
            "with_mpi",
            &[],
            true,
            &format!("MPI and the {backend} back end agree on 4"),
        );
    }
}

#[test]
fn the_examples_pass_on_threads_on_shared_memory_and_in_a_simulation() {
    [Backend::Local, Backend::Shm, Backend::Sim].into_iter().for_each(examples_pass_on);
}

#[test]
fn matrices_are_multiplied_on_a_grid_of_any_shape() {
    for (ranks, shape) in [(1, "1 by 1"), (4, "2 by 2"), (12, "4 by 3"), (53, "53 by 1")] {
        let job = format!("FABRIC_BACKEND=sim FABRIC_RANKS={ranks}");
        let expected = format!("all 2500 entries are right on a grid of {shape}");
        says(&job, "matrix_product", &[], true, &expected);
    }
}

#[test]
#[cfg_attr(not(feature = "mpi"), ignore = "skipped without --features mpi")]
fn the_examples_pass_on_mpi() {
    examples_pass_on(Backend::Mpi);
}

#[test]
#[cfg_attr(not(feature = "ofi"), ignore = "skipped without --features ofi")]
fn the_examples_pass_on_libfabric() {
    examples_pass_on(Backend::Ofi);
}

#[test]
#[cfg_attr(not(feature = "ucx"), ignore = "skipped without --features ucx")]
fn the_examples_pass_on_ucx() {
    examples_pass_on(Backend::Ucx);
}

#[test]
#[cfg_attr(not(feature = "serde"), ignore = "skipped without --features serde")]
fn words_are_counted_on_every_back_end() {
    for backend in Backend::compiled().chain([Backend::Sim]) {
        says(
            &format!("FABRIC_BACKEND={backend} FABRIC_RANKS=3"),
            "word_count",
            &[],
            true,
            "member 2: the counts of",
        );
    }
}

#[test]
#[cfg_attr(not(feature = "futures"), ignore = "skipped without --features futures")]
fn the_service_on_tokio_runs_on_every_back_end_but_the_simulation() {
    for backend in Backend::compiled() {
        let job = format!("FABRIC_BACKEND={backend} FABRIC_RANKS=3");
        says(&job, "kv_tokio", &[], true, "rank 2: 500 tasks got their values back");
    }
    says("FABRIC_BACKEND=sim", "kv_tokio", &[], false, "cannot run futures");
    assert!(include_str!("../examples/kv_tokio.rs").lines().count() < 60);
}

#[test]
fn a_mistyped_variable_is_refused_by_name() {
    for (variable, cause) in [
        ("FABRIC_BACKEND=ucz", "FABRIC_BACKEND is `ucz`, but must be one of auto, local"),
        ("FABRIC_RECEIVE=anounce", "FABRIC_RECEIVE is `anounce`"),
        ("FABRIC_RANKS=two", "FABRIC_RANKS is `two`"),
        ("FABRIC_BACKEND=local FABRIC_PROVIDER=pigeon", "no provider `pigeon`"),
        ("FABRIC_BAKEND=local", "did you mean FABRIC_BACKEND?"),
        ("FABRIC_FORCE=nocma", "FABRIC_FORCE lists `nocma`"),
    ] {
        says(variable, "first", &[], false, cause);
    }
    says(
        "FABRIC_BACKEND=LOCAL FABRIC_RECEIVE=Wildcard FABRIC_PROVIDER=",
        "first",
        &[],
        true,
        "hello from rank 0",
    );
}

#[test]
fn ranks_that_cannot_join_all_say_why() {
    says("FABRIC_BACKEND=local", "own_exchange", &[], false, "cannot join them");
}

#[test]
fn the_readme_shows_the_first_example_as_it_is() {
    let readme =
        std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../README.md")).unwrap();
    let (_, program) = include_str!("../examples/first.rs").split_once("\n\n").unwrap();
    assert!(readme.contains(program) && program.lines().count() <= 25);
}

/// Whether a rank has opened its port, and so has a progress thread.
fn has_joined(rank: &Child) -> bool {
    let mut threads = std::fs::read_dir(format!("/proc/{}/task", rank.id())).unwrap().flatten();
    threads.any(|thread| {
        std::fs::read(thread.path().join("comm"))
            .is_ok_and(|name| name.starts_with(b"fabric-keeper"))
    })
}

#[test]
#[cfg_attr(not(feature = "serde"), ignore = "skipped without --features serde")]
fn the_farm_has_the_right_sum_though_all_workers_but_one_are_killed() {
    for backend in
        Backend::compiled().filter(|backend| ![Backend::Local, Backend::Mpi].contains(backend))
    {
        let folder = tempfile::tempdir().unwrap();
        let start = |rank: u32| {
            let mut farm = Command::new(program("farm"));
            farm.arg("300")
                .env("FABRIC_JOB_DIR", folder.path())
                .env("FABRIC_BACKEND", backend.to_string());
            farm.envs([
                ("FABRIC_RANKS", "5"),
                ("FABRIC_RANKS_ON_NODE", "5"),
                ("FABRIC_RANK", &rank.to_string()),
            ]);
            farm.stdout(Stdio::piped()).spawn().unwrap()
        };
        let mut ranks: Vec<_> = (0..5).map(start).collect();
        let deadline = Instant::now() + Duration::from_secs(90);
        let pause = || {
            std::thread::sleep(Duration::from_millis(50));
            Instant::now() < deadline
        };
        while !ranks.iter().all(has_joined) && pause() {}
        for worker in [3, 1, 4] {
            pause();
            assert!(
                ranks[worker].try_wait().unwrap().is_none(),
                "{backend}: the farm has ended early"
            );
            ranks[worker].kill().unwrap();
        }
        while ranks.iter_mut().any(|rank| rank.try_wait().unwrap().is_none()) && pause() {}
        let end = |mut rank: Child| rank.kill().and_then(|()| rank.wait_with_output()).unwrap();
        let outputs: Vec<_> = ranks.into_iter().map(end).collect();
        assert!(outputs[0].stdout.ends_with(b"sum 8955050\n"), "{backend}: {outputs:?}");
        assert!(
            outputs[0].status.success() && outputs[2].status.success(),
            "{backend}: {outputs:?}"
        );
    }
}
