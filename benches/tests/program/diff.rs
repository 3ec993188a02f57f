//! `fabric-bench diff`, on results that the tests write.

use super::*;

/// Results in which so many figures each have 12 jobs. The first is slower by `factor`.
fn write_results(path: &Path, first_round: u64, figures: u64, factor: f64) {
    let record = |figure: u64| {
        let job = |job: u64| {
            let noise = 1.0 + ((job * 7 + figure + first_round) % 12) as f64 / 100.0;
            json!({ "round": first_round + job, "value": noise * if figure == 0 { factor } else { 1.0 } })
        };
        json!({ "metric": format!("m{figure}"), "unit": "us", "jobs": (0..12).map(job).collect::<Vec<_>>() })
    };
    let records: Vec<_> = (0..figures).map(record).collect();
    let results = json!({ "version": 1, "machine": "", "date": "", "cases": { "a": { "records": records } } });
    std::fs::write(path, results.to_string()).unwrap();
}

#[test]
fn a_diff_fails_only_for_a_figure_that_is_surely_worse() {
    let folder = tempfile::tempdir().unwrap();
    let [old, new] = ["old.json", "new.json"].map(|name| folder.path().join(name));
    write_results(&old, 0, 50, 1.0);
    for (factor, code, words) in [
        (1.0, 0, "0 are worse"),
        (1.05, 0, "0 are worse"),
        (1.3, 1, "1 are worse"),
        (0.7, 0, "1 better"),
    ] {
        write_results(&new, 101, 50, factor);
        let output = run(&["diff", old.to_str().unwrap(), new.to_str().unwrap()]);
        assert!(
            output.status.code() == Some(code)
                && String::from_utf8_lossy(&output.stdout).contains(words),
            "{output:?}"
        );
    }
}

const MPI: &str = "summary --backend mpi --provider shm";
const UCX: &str = "summary --backend ucx --provider shm";

/// The status and the output of a diff from a run of two back ends to a run with these cases.
fn diff_to(cases: Value, flags: &[&str]) -> (Option<i32>, String) {
    let [old, new] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    write_run(
        old.path(),
        0,
        json!({ MPI: measured_case("mpi", 2.0), UCX: measured_case("ucx", 1.0) }),
    );
    write_run(new.path(), 0, cases);
    let paths = [&old, &new].map(|folder| folder.path().to_str().unwrap());
    let output = run(&[&["diff"], &paths[..], flags].concat());
    (output.status.code(), String::from_utf8(output.stdout).unwrap())
}

#[test]
fn a_case_that_has_lost_its_figures_is_named_and_fails_the_diff() {
    let mpi = measured_case("mpi", 2.0);
    let failed = json!({ "records": [], "failure": "it failed: no device" });
    let unrun = json!({ "records": [], "failure": "it was not run: the budget was spent" });
    let mut flaky = measured_case("ucx", 1.0);
    flaky["failure"] = "it hung".into();
    let mut partial = measured_case("ucx", 1.0);
    partial["records"].as_array_mut().unwrap().remove(0);
    for (cases, cause, has_run) in [
        (json!({ MPI: mpi, UCX: failed }), "no device", true),
        (json!({ MPI: failed, UCX: failed }), "no device", true),
        (json!({ MPI: mpi, UCX: flaky }), "it hung", true),
        (json!({ MPI: mpi, UCX: partial }), "pingpong round_trip", true),
        (json!({ MPI: mpi, UCX: unrun }), "budget", false),
        (json!({ MPI: mpi }), "was not run", false),
    ] {
        let (code, printed) = diff_to(cases.clone(), &[]);
        let is_named = printed.lines().any(|line| line.contains(UCX) && line.contains(cause));
        assert!(code == Some(1) && is_named, "{cause}: {printed}");
        assert_eq!(diff_to(cases, &["--allow-unrun"]).0, Some(has_run.into()), "{cause}");
    }
}

#[test]
fn a_diff_lists_each_figure_with_its_ratio_and_each_library_that_has_changed() {
    let mut ucx = measured_case("ucx", 3.0);
    for record in ucx["records"].as_array_mut().unwrap() {
        record["library"] = "ucx 2.0".into();
        record["jobs"].as_array_mut().unwrap().truncate(3);
    }
    let cases = json!({ MPI: measured_case("mpi", 2.0), UCX: ucx });
    let (code, printed) = diff_to(cases.clone(), &[]);
    let first_row: Vec<_> = printed.lines().nth(1).unwrap_or_default().split_whitespace().collect();
    assert!(
        first_row.join(" ").starts_with("not known 1.00 µs 3.00 µs 3.00 3.00 ucx"),
        "{printed}"
    );
    assert!(code == Some(0) && printed.contains("from ucx 1.0 to ucx 2.0"), "{printed}");
    assert!(!printed.contains("mpi 1.0"), "{printed}");

    let diff: Value = serde_json::from_str(&diff_to(cases, &["--json"]).1).unwrap();
    let figure = &diff["figures"][0];
    assert_eq!([&figure["old"], &figure["new"], &figure["ratio"]], [1.0, 3.0, 3.0]);
    assert_eq!([&figure["backend"], &figure["verdict"]], ["ucx", "not known"]);
    assert_eq!(
        diff["libraries"],
        json!([{ "fabric": "ucx over shm", "old": "ucx 1.0", "new": "ucx 2.0" }])
    );
    assert_eq!((diff["figures"].as_array().unwrap().len(), &diff["lost"]), (6, &json!([])));
}

#[test]
fn a_case_that_a_later_run_only_carried_over_is_not_compared_with_itself() {
    let [old, new] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    compare(old.path(), &["--only", "wakeup,pairs"]);
    std::fs::copy(old.path().join("results.json"), new.path().join("results.json")).unwrap();
    compare(new.path(), &["--only", "wakeup"]);
    let output = run(&["diff", old.path().to_str().unwrap(), new.path().to_str().unwrap()]);
    let printed = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.code() == Some(1) && printed.contains("Lost: pairs"), "{printed}");
}

/// What a job's figure and its control take, as multiples of the usual: the figure, the round trip between cores, and a step.
type JobState = [f64; 3];

/// The status of a diff between two runs of 24 jobs on UCX, whose states these give by the job's number.
fn diff_of_states(states: [&dyn Fn(u32) -> JobState; 2]) -> Option<i32> {
    let folders = states.map(|state| {
        let noisy = |round: u32| state(round).map(|part| part * (1.0 + f64::from(round * 7 % 5) / 100.0));
        let control = |round| {
            let [_, round_trip, step] = noisy(round);
            let control = json!({ "round_trip_ns": 70.0 * round_trip, "step_ns": step });
            json!({ "round": round, "before": control, "after": control })
        };
        let job = |round| json!({ "round": round, "value": noisy(round)[0] });
        let record = json!({ "backend": "ucx", "unit": "us", "jobs": Vec::from_iter((0..24).map(job)) });
        let folder = tempfile::tempdir().unwrap();
        write_run(folder.path(), 0, json!({ UCX: { "records": [record], "controls": Vec::from_iter((0..24).map(control)) } }));
        folder
    });
    let [old, new] = folders.each_ref().map(|folder| folder.path().to_str().unwrap());
    run(&["diff", old, new]).status.code()
}

#[test]
fn drift_that_the_control_shares_is_no_change_and_hides_none() {
    const NEAR: JobState = [1.0; 3];
    const FAR: JobState = [3.0, 6.0, 1.0];
    let slower = |[figure, round_trip, step]: JobState| [1.2 * figure, round_trip, step];
    let mostly_near = |job: u32| if job < 18 { NEAR } else { FAR };
    let mostly_far = |job: u32| if job < 6 { NEAR } else { FAR };
    assert_eq!(diff_of_states([&|_| NEAR, &|_| FAR]), Some(0));
    assert_eq!(diff_of_states([&|_| NEAR, &|_| [1.25, 1.0, 1.25]]), Some(0));
    assert_eq!(diff_of_states([&mostly_near, &mostly_far]), Some(0));
    assert_eq!(diff_of_states([&mostly_far, &|job| slower(mostly_near(job))]), Some(1));
    assert_eq!(diff_of_states([&|_| NEAR, &|_| slower([0.97, 1.0, 0.97])]), Some(1));
}

#[test]
fn a_control_that_alone_has_changed_raises_no_alarm() {
    assert_eq!(diff_of_states([&|_| [1.0, 1.0, 1.22], &|_| [1.05, 1.0, 1.0]]), Some(0));
}

#[test]
fn a_long_message_may_drift_as_the_kernels_copy_does() {
    let status = |figure: f64, copy: f64| {
        let folders = [[1.0, 1.0], [figure, copy]].map(|[figure, copy]| {
            let control = json!({ "round_trip_ns": 70.0, "step_ns": 1.0, "copy_ns": 9e4 * copy });
            let control = |round| json!({ "round": round, "before": control, "after": control });
            let job = |round| json!({ "round": round, "value": figure + f64::from(round) / 1e3 });
            let jobs = Vec::from_iter((0..22).map(job));
            let record = json!({ "backend": "ucx", "bytes": 1 << 18, "unit": "us", "jobs": jobs });
            let controls = Vec::from_iter((0..22).map(control));
            let folder = tempfile::tempdir().unwrap();
            write_run(
                folder.path(),
                0,
                json!({ UCX: { "records": [record], "controls": controls } }),
            );
            folder
        });
        let [old, new] = folders.each_ref().map(|folder| folder.path().to_str().unwrap());
        run(&["diff", old, new]).status.code()
    };
    assert_eq!([status(1.3, 1.3), status(1.3, 1.0)], [Some(0), Some(1)]);
}

#[test]
fn results_with_no_control_are_allowed_the_drift_of_threads() {
    const LOCAL: &str = "summary --backend local --provider shm";
    for (on_threads, code) in [(1.5, 0), (1.0, 1)] {
        let folders = [[1.0, 1.0], [on_threads, 1.5]].map(|[local, ucx]| {
            let folder = tempfile::tempdir().unwrap();
            write_run(
                folder.path(),
                0,
                json!({ LOCAL: measured_case("local", local), UCX: measured_case("ucx", ucx) }),
            );
            folder
        });
        let [old, new] = folders.each_ref().map(|folder| folder.path().to_str().unwrap());
        assert_eq!(run(&["diff", old, new]).status.code(), Some(code));
    }
}

#[test]
fn a_round_trip_over_tcp_is_judged_against_a_bare_socket_in_any_state() {
    /// The round trip between cores in ns, a step in ns, and a bare socket's round trip in µs.
    type Machine = [f64; 3];
    const NEAR: Machine = [80.0, 1.1, 9.8];
    const FAR: Machine = [450.0, 1.1, 14.0];
    const SHARED: Machine = [80.0, 1.7, 14.5];

    let write = |[round_trip_ns, step_ns, socket_us]: Machine, slowing: f64| {
        let control = json!({ "round_trip_ns": round_trip_ns, "step_ns": step_ns, "socket_ns": 1e3 * socket_us });
        let controls =
            (0..22).map(|round| json!({ "round": round, "before": control, "after": control }));
        let time_us = slowing * (socket_us + 3.0 * step_ns);
        let jobs = (0..22)
            .map(|round| json!({ "round": round, "value": time_us + f64::from(round) / 100.0 }));
        let record = json!({
            "scenario": "pingpong", "provider": "tcp", "bytes": 8, "unit": "us", "jobs": Vec::from_iter(jobs),
        });
        let folder = tempfile::tempdir().unwrap();
        write_run(
            folder.path(),
            0,
            json!({ UCX: { "records": [record], "controls": Vec::from_iter(controls) } }),
        );
        folder
    };
    for (old, new) in itertools::iproduct!([NEAR, FAR, SHARED], [NEAR, FAR, SHARED]) {
        for (slowing, code) in [(1.0, 0), (1.2, 1)] {
            let folders = [write(old, 1.0), write(new, slowing)];
            let [before, after] = folders.each_ref().map(|folder| folder.path().to_str().unwrap());
            let status = run(&["diff", before, after]).status;
            assert_eq!(status.code(), Some(code), "from {old:?} to {new:?}, by {slowing}");
        }
    }
}
