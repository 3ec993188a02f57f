//! Criterion groups named by fabric. Criterion stays outside the job, and asks rank 0 for each run.

use std::io::{Read, Write};
use std::os::unix::net::UnixListener;
use std::process::{Command, Stdio};
use std::time::Duration;

use criterion::measurement::WallTime;
use criterion::{BenchmarkGroup, Criterion, SamplingMode, Throughput};
use fabric_backends::{Backend, Config};

fn job(backend: Backend, arguments: &str) -> Command {
    let mut command = Command::new("timeout");
    command.args(["600", env!("CARGO_BIN_EXE_fabric-bench")]).args(arguments.split(' '));
    command.args(["--backend", &backend.to_string(), "--provider", "shm"]);
    command.envs([("OMPI_ALLOW_RUN_AS_ROOT", "1"), ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1")]);
    command
}

/// A benchmark of `metric` in one job, which starts only if the benchmark is selected.
fn driven(
    group: &mut BenchmarkGroup<'_, WallTime>,
    backend: Backend,
    name: &str,
    arguments: &str,
    metric: &str,
) {
    let folder = tempfile::tempdir().unwrap();
    let mut running = None;
    group.bench_function(name, |bencher| {
        let (_, socket) = running.get_or_insert_with(|| {
            let path = folder.path().join("socket");
            let listener = UnixListener::bind(&path).unwrap();
            listener.set_nonblocking(true).unwrap();
            let mut child = job(backend, arguments)
                .args(["--driven", metric])
                .arg(path)
                .stdout(Stdio::null())
                .spawn()
                .unwrap();
            loop {
                if let Ok((socket, _)) = listener.accept() {
                    socket.set_nonblocking(false).unwrap();
                    break (child, socket);
                }
                assert!(child.try_wait().unwrap().is_none(), "the job has ended");
                std::thread::sleep(Duration::from_millis(10));
            }
        });
        bencher.iter_custom(|rounds| {
            let mut nanoseconds = [0; 8];
            socket
                .write_all(&rounds.to_le_bytes())
                .and_then(|()| socket.read_exact(&mut nanoseconds))
                .unwrap();
            Duration::from_nanos(u64::from_le_bytes(nanoseconds))
        });
    });
    if let Some((mut child, socket)) = running {
        drop(socket);
        assert!(child.wait().unwrap().success());
    }
}

/// A figure of a fresh job.
fn contact(backend: Backend, metric: &str) -> Duration {
    let output = job(backend, "connect --ranks 4 --json").output().unwrap();
    let records =
        serde_json::Deserializer::from_slice(&output.stdout).into_iter::<serde_json::Value>();
    let record = records
        .flatten()
        .find(|record| record["metric"] == metric)
        .expect("the job gives the figure");
    Duration::from_secs_f64(record["value"].as_f64().unwrap() / 1e6)
}

fn main() {
    let brief = Criterion::default()
        .sample_size(10)
        .warm_up_time(Duration::from_millis(200))
        .measurement_time(Duration::from_secs(1));
    let mut criterion = brief.configure_from_args();
    for backend in Backend::compiled() {
        let mut group = criterion.benchmark_group(backend.to_string());
        driven(&mut group, backend, "round trip", "pingpong --bytes 8", "round_trip");
        for (strategy, peers) in
            itertools::iproduct!(backend.strategies(&Config::default()).unwrap(), [1, 2, 4])
        {
            let arguments =
                format!("wildcard --bytes 8 --receive {strategy} --ranks {}", peers + 1);
            driven(
                &mut group,
                backend,
                &format!("receive/{strategy}/{peers} peers"),
                &arguments,
                "strategy",
            );
        }
        for metric in ["first_contact", "later_contact"] {
            // Each sample is one fresh job, however many rounds criterion reckons that it stands for.
            group.sampling_mode(SamplingMode::Flat).bench_function(
                metric.replace('_', " "),
                |bencher| {
                    bencher.iter_custom(|rounds| contact(backend, metric).mul_f64(rounds as f64));
                },
            );
        }
        group.sampling_mode(SamplingMode::Auto).throughput(Throughput::Bytes(256 << 10));
        driven(&mut group, backend, "delivery throughput", "stream --bytes 262144", "bandwidth");
        for metric in ["pooled", "fresh"] {
            driven(
                &mut group,
                backend,
                &format!("registration/{metric}"),
                "register --bytes 262144",
                metric,
            );
        }
        group.finish();

        let mut group = criterion.benchmark_group(format!("{backend} patterns"));
        for op in ["barrier", "allreduce", "broadcast", "allgather", "alltoall"] {
            for bytes in if op == "barrier" { &["8"][..] } else { &["8", "1MiB"] } {
                driven(
                    &mut group,
                    backend,
                    &format!("{op}/{bytes}"),
                    &format!("collective --op {op} --bytes {bytes}"),
                    "time",
                );
            }
        }
        group.throughput(Throughput::Elements(1));
        for kernel in ["histogram", "gather"] {
            driven(&mut group, backend, kernel, kernel, "rate");
        }
        group.finish();
    }
    criterion.final_summary();
}
