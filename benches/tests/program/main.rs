//! The program, run as a user would run it. No test judges a time.

mod diff;
mod loading;
mod merging;

use std::path::Path;
use std::process::{Command, Output};

use fabric_backends::Backend;
use itertools::Itertools;
use serde_json::{Value, json};

fn run(arguments: &[&str]) -> Output {
    let mut command = Command::new("timeout");
    command.args(["--kill-after=5", "300", env!("CARGO_BIN_EXE_fabric-bench")]).args(arguments);
    command
        .envs([("OMPI_ALLOW_RUN_AS_ROOT", "1"), ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1")])
        .env("UCX_LOG_LEVEL", "warn")
        .output()
        .unwrap()
}

fn lines(arguments: &str) -> Vec<Value> {
    let output = run(&arguments.split(' ').collect::<Vec<_>>());
    assert!(output.status.success(), "{arguments}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout)
        .unwrap()
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

#[test]
fn scenarios_keep_within_what_a_provider_over_tcp_can_do() {
    for backend in Backend::compiled() {
        let provider = if backend.library().is_none() { "shm" } else { "tcp" };
        for (scenario, metric) in [("wildcard", "strategy"), ("rma", "fetch_add_latency")] {
            let flags = format!("--backend {backend} --provider {provider} --quick --json");
            let records = lines(&format!("{scenario} --bytes 8 {flags}"));
            assert!(records.iter().any(|record| record["metric"] == metric), "{scenario} {flags}");
        }
    }
}

#[test]
#[cfg_attr(not(feature = "mpi"), ignore = "skipped without --features mpi")]
fn everyday_has_our_time_and_mpis_for_every_call() {
    let mpicc = std::env::var("MPICC").unwrap_or("mpicc".into());
    let records =
        lines(&format!("everyday --backend local --bytes 40KB --rounds 1 --mpicc {mpicc} --json"));
    let values = |metric| {
        records
            .iter()
            .filter(move |record| record["metric"] == metric)
            .map(|record| record["value"].as_f64().unwrap())
    };
    let ratios: Vec<_> =
        values("time").zip(values("mpi_time")).map(|(ours, its)| ours / its).collect();
    assert_eq!(ratios.len(), 8);
    assert!(values("ratio").eq(ratios.iter().copied()));
    assert!(values("worst_ratio").eq(ratios.into_iter().reduce(f64::max)));
}

#[test]
fn everyday_names_a_compiler_that_it_cannot_use() {
    let output = run(&["everyday", "--mpicc", "no-such-mpicc"]);
    assert_eq!(output.status.code(), Some(2));
    assert!(String::from_utf8_lossy(&output.stderr).contains("with `no-such-mpicc`"));
}

#[test]
fn every_scenario_gives_its_figures_on_every_back_end() {
    // A build with libraries leaves the other back ends to the build without.
    for backend in Backend::compiled().max_set_by_key(|backend| backend.library().is_some()) {
        for (scenario, metric, unit, has_raw) in [
            ("pingpong --bytes 100000", "round_trip", "us", true),
            ("stream --bytes 100KB", "bandwidth", "GB/s", true),
            ("rate --bytes 8 --ranks 3", "round_robin", "M/s", true),
            ("wildcard --bytes 8 --ranks 3", "strategy", "us", true),
            ("connect --pattern fan-out --ahead --ranks 4", "first_contact", "us", false),
            ("connect --pattern pair", "set_up", "us", false),
            ("summary", "round_trip", "us", true),
            ("pairs --bytes 8", "message", "us", false),
            ("shuffle --threads 2", "shared_port", "GB/s", backend == Backend::Mpi),
            ("exchange", "notified_put", "us", false),
            ("register --bytes 50000", "fresh", "us", false),
            ("histogram", "rate", "M/s", backend == Backend::Mpi),
            ("gather --bytes 16 --ranks 3", "rate", "M/s", backend == Backend::Mpi),
            (
                "collective --op AllToAll --bytes 5MB --ranks 3",
                "time",
                "us",
                backend == Backend::Mpi,
            ),
            ("collective --bytes 8", "time", "us", backend == Backend::Mpi),
            ("wakeup", "waker", "us", false),
            ("pentago", "request_latency", "us", true),
            ("pentago --input get", "request_latency", "us", true),
            ("rma --bytes 8", "fetch_add_latency", "us", true),
            ("typed", "call_to", "us", false),
            ("futures", "awaited", "us", false),
            ("overlap --bytes 8000", "arrival", "us", true),
            ("overlap --bytes 8000 --progress-thread", "arrival", "us", false),
        ] {
            let records =
                lines(&format!("{scenario} --backend {backend} --provider shm --quick --json"));
            let record = records.iter().find(|record| record["metric"] == metric).expect(scenario);
            assert_eq!(
                [&record["unit"], &record["backend"], &record["provider"]],
                [unit, &backend.to_string(), "shm"]
            );
            assert!(record["value"].as_f64().unwrap() > 0.0, "{record}");
            let raw =
                records.iter().any(|record| record["metric"].as_str().unwrap().starts_with("raw_"));
            assert_eq!(raw, has_raw && backend.library().is_some(), "{scenario} on {backend}");
        }
    }
}

#[test]
fn a_hub_sums_the_set_up_of_its_peers_on_the_transport_and_on_the_library() {
    let backend = Backend::compiled().last().unwrap();
    let records = lines(&format!("hub --ranks 14 --backend {backend} --provider shm --json"));
    for (metric, is_due) in
        [("set_up_time", true), ("raw_set_up_time", backend.library().is_some())]
    {
        let totals: Vec<_> = records.iter().filter(|record| record["metric"] == metric).collect();
        assert!(
            totals
                .iter()
                .map(|total| &total["case"])
                .eq(["peers=1", "peers=4"].iter().filter(|_| is_due)),
            "{totals:?}"
        );
        assert!(totals.is_sorted_by_key(|total| total["value"].as_f64()));
    }
}

#[test]
fn info_lists_what_is_compiled_in() {
    let backends = lines("info --json").remove(0)["backends"].clone();
    assert_eq!(backends.as_array().unwrap().len(), Backend::compiled().count());
    assert_eq!(backends[0]["strategies"], json!(["announce", "wildcard"]));
    assert_eq!(
        backends[0]["remote_memory_by_provider"]["shm"],
        "put, get, atomics, published get: native"
    );
}

#[test]
fn a_wrong_call_exits_2_with_its_cause() {
    for (arguments, cause) in [
        ("pingpong --ranks 1", "needs 2 ranks"),
        ("stream --bytes 0", "--bytes"),
        ("stream --bytes 5MiB", "above 4 MiB"),
        ("histogram --bytes 9", "an item has 8, 16"),
        ("stream --receive all", "is for wildcard"),
        ("diff nowhere nowhere", "nowhere"),
        ("connect --raw", "needs a fabric"),
        ("compare --out . --only pingpong,pigeon", "'pigeon'"),
    ] {
        let output = run(&arguments.split(' ').collect::<Vec<_>>());
        assert_eq!(output.status.code(), Some(2));
        assert!(String::from_utf8_lossy(&output.stderr).contains(cause), "{arguments}");
    }
}

fn compare(folder: &Path, more: &[&str]) -> (Option<i32>, Value, String) {
    let output =
        run(&[&["compare", "--jobs", "2", "--out", folder.to_str().unwrap()], more].concat());
    let read = |name| std::fs::read_to_string(folder.join(name)).unwrap();
    (
        output.status.code(),
        serde_json::from_str(&read("results.json")).unwrap(),
        read("report.html"),
    )
}

#[test]
fn a_comparison_keeps_to_its_budget_and_merges_with_what_is_there() {
    let folder = tempfile::tempdir().unwrap();
    let earlier = r#"{"version": 1, "machine": "", "date": "", "cases": {"<script>": {"records": [], "failure": "<b>"}}}"#;
    std::fs::write(folder.path().join("results.json"), earlier).unwrap();
    let (code, results, page) = compare(folder.path(), &["--only", "Wakeup, wakeup"]);
    assert_eq!(code, Some(0));
    assert_eq!(results["cases"]["<script>"]["failure"], "<b>");
    let cases = results["cases"].as_object().unwrap();
    let record = &cases["wakeup --backend local --provider shm --ranks 1"]["records"][0];
    assert!(record["jobs"].as_array().unwrap().len() == 2 && record["interval"].is_array());
    assert!(results["recommendation"].is_null() && page.contains("Nothing is recommended"));
    assert_eq!(cases.keys().filter(|name| !name.starts_with("wakeup")).count(), 1);
    let setting = &results["settings"]["1"];
    assert!(
        setting["hosts"][0].is_string() && setting["variables"]["UCX_LOG_LEVEL"] == "warn",
        "{setting}"
    );
    let table = std::fs::read_to_string(folder.path().join("results.csv")).unwrap();
    assert!(table.starts_with("scenario,metric,") && table.contains("\nwakeup,waker,"), "{table}");
    assert!(page.contains("&lt;script&gt;: &lt;b&gt;") && !page.contains("<script"));
    let (_, results, _) = compare(&folder.path().join("spent"), &["--budget", "0s", "--quick"]);
    assert!(
        results["cases"]
            .as_object()
            .unwrap()
            .values()
            .all(|case| case["failure"] == "it was not run: the budget was spent")
    );
}

#[test]
#[cfg_attr(
    not(any(feature = "mpi", feature = "ofi", feature = "ucx")),
    ignore = "skipped without a fabric"
)]
fn a_comparison_goes_on_past_jobs_that_fail_or_hang() {
    let folder = tempfile::tempdir().unwrap();
    let launcher = r#"sh -c 'case "$1 $2" in "wakeup --backend") exec sleep 9;; esac; echo error: no nodes >&2; exit 3'"#;
    let (code, _, page) = compare(
        folder.path(),
        &["--launcher", launcher, "--timeout", "300ms", "--only", "wakeup,pairs"],
    );
    assert_eq!(code, Some(1));
    assert!(
        page.contains("it hung")
            && page.contains("error: no nodes")
            && page.contains("pairs --backend")
    );
    let refusing = "sh -c 'echo error: too few nodes >&2; exit 2'";
    let (_, _, page) =
        compare(&folder.path().join("refused"), &["--launcher", refusing, "--only", "pairs"]);
    assert!(
        page.contains("Not offered: pairs")
            && page.contains("since too few nodes")
            && !page.contains("cases failed")
    );
    let more = ["--launcher", launcher, "--only", "wakeup", "--budget", "2s"];
    let (_, _, page) = compare(&folder.path().join("cut"), &more);
    assert!(page.contains("it was cut short") && !page.contains("it hung"));
}

#[test]
fn sizes_times_and_names_are_read_as_pentago_reads_them() {
    let output = run(&[
        "connect",
        "--quick",
        "--provider",
        " SHM",
        "--pattern",
        "Neighbors",
        "--bytes",
        "2K",
    ]);
    assert!(String::from_utf8_lossy(&output.stdout).contains("2000 B  neighbours"), "{output:?}");
    assert_eq!(String::from_utf8_lossy(&output.stderr).matches("KiB or MiB gives 2048").count(), 1);
    let folder = tempfile::tempdir().unwrap();
    let (_, results, _) =
        compare(folder.path(), &["--quick", "--budget", "0:00:00", "--timeout", "1H"]);
    assert!(!results["cases"].as_object().unwrap().is_empty());
}

#[test]
fn figures_that_cannot_be_written_fail_the_program() {
    let mut command = Command::new(env!("CARGO_BIN_EXE_fabric-bench"));
    command.args(["pingpong", "--quick", "--bytes", "8", "--json"]);
    let output = command.stdout(std::fs::File::create("/dev/full").unwrap()).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stderr).contains("cannot write to standard output"));
}

#[test]
fn info_lists_for_each_provider_just_the_strategies_that_it_accepts() {
    for backend in lines("info --json").remove(0)["backends"].as_array().unwrap() {
        let listed = backend["strategies_by_provider"]["shm"].as_array().unwrap();
        let name = backend["name"].as_str().unwrap();
        let flags =
            format!("pingpong --quick --bytes 8 --backend {name} --provider shm --receive probe");
        let output = run(&flags.split(' ').collect::<Vec<_>>());
        assert_eq!(output.status.success(), listed.contains(&"probe".into()), "{output:?}");
    }
}

#[test]
fn a_table_explains_its_metrics_and_all_strategies_end_with_a_verdict() {
    let printed = |arguments: &str| {
        String::from_utf8(run(&arguments.split(' ').collect::<Vec<_>>()).stdout).unwrap()
    };
    let sizes = printed("pingpong --quick");
    assert!(
        sizes.contains("a request and its response")
            && sizes.contains("bytes  round_trip us\n       8 "),
        "{sizes}"
    );
    let compared = printed("wildcard --receive ALL --quick");
    assert!(
        compared.contains("over 8 jobs")
            && compared.lines().last().unwrap().starts_with("Verdict: "),
        "{compared}"
    );
}

/// A case with 12 jobs, in which this back end takes an unexpected message and a round trip in `time_us`.
fn measured_case(backend: &str, time_us: f64) -> Value {
    let job =
        |round: u32| json!({ "round": round, "value": time_us * (1.0 + f64::from(round) / 1e3) });
    let record = |(scenario, metric, case, bytes)| {
        json!({
            "scenario": scenario, "metric": metric, "case": case, "bytes": bytes, "unit": "us", "value": time_us,
            "backend": backend, "provider": "shm", "strategy": "announce", "library": format!("{backend} 1.0"),
            "ranks": 2, "threads": 1, "one_node": true, "jobs": (0..12).map(job).collect::<Vec<_>>(),
        })
    };
    let records = [
        ("pingpong", "round_trip", "", 8),
        ("wildcard", "strategy", "peers=1", 8),
        ("wildcard", "strategy", "peers=1", 256 << 10),
    ];
    json!({ "records": records.map(record) })
}

const OLD_DATE: &str = "2020-01-02T03:04:05Z";

/// Writes the `results.json` of a run in which the machine was busy before so many of 12 rounds.
fn write_run(folder: &Path, busy_rounds: u32, cases: Value) {
    let results = json!({
        "version": 1, "machine": "old machine", "date": OLD_DATE, "rounds": 12, "busy_rounds": busy_rounds, "cases": cases,
    });
    std::fs::write(folder.join("results.json"), results.to_string()).unwrap();
}
