//! The solver's side of the tables in docs/performance.md.
//!
//! `cargo bench --bench table --features mpi,ofi,ucx -- [GROUP...]`, where a group is `roots`, `ranks`,
//! `deliveries`, `safety`, `scaling` or `large`. The cases of a group take turns, so that noise falls on all alike.

use std::process::Command;
use std::time::Instant;

use fabric_backends::Backend;

const GROUPS: [&str; 6] = ["roots", "ranks", "deliveries", "safety", "scaling", "large"];
const ROUNDS: usize = 3;

/// The wall time of the whole process, and its peak memory.
fn solve(arguments: &str) -> (f64, String) {
    let folder = tempfile::tempdir().unwrap();
    let mut command = Command::new("timeout");
    command.args(["900", env!("CARGO_BIN_EXE_pentago"), "solve", "--dir"]).arg(folder.path());
    command
        .args(arguments.split(' '))
        .args(["--save", "-1"].into_iter().filter(|_| !arguments.contains("--save")));
    command.envs([("OMPI_ALLOW_RUN_AS_ROOT", "1"), ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1")]);
    let start = Instant::now();
    let output = command.output().unwrap();
    let seconds = start.elapsed().as_secs_f64();
    assert!(output.status.success(), "{arguments}: {}", String::from_utf8_lossy(&output.stderr));
    let summary = String::from_utf8_lossy(&output.stdout);
    let memory = summary
        .lines()
        .find_map(|line| Some(line.strip_prefix("memory")?.split_once(" at")?.0.trim()));
    (seconds, memory.unwrap_or("?").into())
}

fn cases(group: &str) -> Vec<String> {
    let fabrics = || Backend::compiled().filter(|&backend| backend != Backend::Local);
    let two_ranks = |root, backend, provider| {
        format!("{root} --ranks 2 --threads 1 --backend {backend} --provider {provider}")
    };
    let mut cases = Vec::new();
    match group {
        "roots" => {
            let roots = ["72273333", "62267117", "80083443", "81182222", "61166116", "90090000"];
            cases.extend(roots.map(|root| format!("{root} --threads 2")));
            cases.push("72273333 --threads 1".into());
            cases.push("72273333 --threads 2 --codec snap".into());
            if pentago_game::Kernel::best().isa() == pentago_game::Isa::Avx512 {
                cases.extend(
                    roots[..5].iter().map(|root| format!("{root} --threads 2 --kernel avx2")),
                );
            }
        }
        "ranks" => {
            cases.push("61166116 --threads 2".into());
            for (backend, schedule) in
                fabrics().flat_map(|backend| [(backend, "planes"), (backend, "lines")])
            {
                cases.push(format!(
                    "{} --schedule {schedule}",
                    two_ranks("61166116", backend, "shm")
                ));
            }
        }
        "deliveries" => {
            for (backend, provider) in
                fabrics().flat_map(|backend| [(backend, "shm"), (backend, "tcp")])
            {
                let ranks = two_ranks("62267117", backend, provider);
                cases.extend(
                    ["compressed", "plain"]
                        .map(|form| format!("{ranks} --schedule lines --deliveries {form}")),
                );
            }
        }
        "safety" => {
            let ranks = two_ranks("81182222", fabrics().last().unwrap_or(Backend::Local), "shm");
            let lines = format!("{ranks} --schedule lines");
            cases.extend(
                ["--checksums on", "--trace", "--checkpoint-every 0"]
                    .map(|flag| format!("{ranks} {flag}")),
            );
            cases.extend([ranks, format!("{lines} --checksums on"), lines]);
        }
        "scaling" => {
            let cores = std::thread::available_parallelism().unwrap().get();
            for count in (0..=cores.ilog2()).map(|power| 1 << power) {
                cases.push(format!("61166116 --threads {count}"));
                for backend in fabrics().filter(|_| count > 1) {
                    cases.push(format!("61166116 --ranks {count} --threads 1 --backend {backend}"));
                }
            }
        }
        "large" => {
            cases = vec![
                "44444444 --threads 2 --memory 20G".into(),
                "72273333 --threads 2 --save 35".into(),
            ]
        }
        _ => panic!("`{group}` is no group: there are {GROUPS:?}"),
    }
    cases
}

fn main() {
    let mut groups: Vec<_> =
        std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    if groups.is_empty() {
        groups = GROUPS.map(Into::into).into();
    }
    println!("median  least   most  (seconds)  peak memory of a process");
    for group in groups {
        let cases = cases(&group);
        let mut runs = vec![Vec::new(); cases.len()];
        // A few percent show only over many runs.
        for _ in 0..match group.as_str() {
            "large" => 1,
            "safety" => 5 * ROUNDS,
            _ => ROUNDS,
        } {
            cases.iter().zip(&mut runs).for_each(|(case, runs)| runs.push(solve(case)));
        }
        for (case, mut runs) in cases.iter().zip(runs) {
            runs.sort_by(|a, b| a.0.total_cmp(&b.0));
            let (median, memory) = &runs[runs.len() / 2];
            let least = runs[0].0;
            let most = runs[runs.len() - 1].0;
            println!("{median:6.2} {least:6.2} {most:6.2} {memory:>11}  {case}");
        }
    }
}
