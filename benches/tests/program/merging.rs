//! A second `compare` into one folder.

use super::*;

const SUMMARY: &str = "summary --backend local --provider shm --ranks 2";
/// No job can start in this time.
const FAILING: [&str; 4] = ["--only", "summary", "--timeout", "1ns"];
const NO_BUDGET: [&str; 3] = ["--quick", "--budget", "0s"];

/// The page up to the first question.
fn first_screen(page: &str) -> &str {
    page.split("<h2").next().unwrap()
}

#[test]
fn results_of_the_first_release_are_merged_whole_and_keep_their_date() {
    let released = include_str!("../stored/results-1.json");
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("results.json"), released).unwrap();
    let (_, results, page) = compare(folder.path(), &NO_BUDGET);
    let released: Value = serde_json::from_str(released).unwrap();
    for (name, case) in released["cases"].as_object().unwrap() {
        let merged = &results["cases"][name];
        assert!(case.as_object().unwrap().iter().all(|(field, value)| merged[field] == *value));
        assert_eq!(merged["measured"]["date"], released["date"]);
    }
    assert!(page.contains("How long is a round trip?"));
    assert!(first_screen(&page).contains(released["date"].as_str().unwrap()));
}

#[test]
fn a_failure_is_kept_and_takes_the_earlier_figures_out_of_the_summary() {
    let folder = tempfile::tempdir().unwrap();
    let other = "pingpong --backend local --provider shm --ranks 2";
    let case = measured_case("local", 777.0);
    write_run(folder.path(), 0, json!({ SUMMARY: case, other: case }));
    for flags in [&FAILING[..], &NO_BUDGET] {
        let (_, results, page) = compare(folder.path(), flags);
        let case = &results["cases"][SUMMARY];
        assert!(
            case["failure"].as_str().is_some_and(|failure| failure.contains("hung")),
            "{flags:?}"
        );
        assert_eq!(case["records"][0]["value"], 777.0);
        assert!(case["measured"]["date"] == OLD_DATE && case["failed"]["date"] != OLD_DATE);
        assert!(!first_screen(&page).contains("777 µs"), "{}", first_screen(&page));
        assert!(first_screen(&page).contains("--backend local") && page.contains("it hung"));
    }
    let (_, results, _) = compare(folder.path(), &["--only", "summary"]);
    assert!(results["cases"][SUMMARY]["failure"].is_null());
}

#[test]
fn new_figures_go_before_old_ones_of_more_jobs_and_old_ones_are_marked() {
    let folder = tempfile::tempdir().unwrap();
    write_run(folder.path(), 0, json!({ "earlier": measured_case("local", 0.777) }));
    let (_, _, page) = compare(folder.path(), &["--only", "wakeup"]);
    assert!(first_screen(&page).contains("0.777 µs *†"), "{}", first_screen(&page));
    let (_, _, page) = compare(folder.path(), &["--only", "summary"]);
    assert!(!first_screen(&page).contains("†<small>"), "{}", first_screen(&page));
}

#[test]
fn figures_of_a_busy_machine_recommend_nothing_after_a_later_run() {
    for (busy_rounds, is_recommended) in [(0, true), (9, false)] {
        let folder = tempfile::tempdir().unwrap();
        write_run(folder.path(), busy_rounds, json!({ "earlier": measured_case("ucx", 1.0) }));
        let (_, results, page) = compare(folder.path(), &["--only", "wakeup", "--budget", "0s"]);
        assert_eq!(results["recommendation"].is_object(), is_recommended);
        assert_eq!(first_screen(&page).contains("other programs"), !is_recommended);
        assert_eq!(results["cases"]["earlier"]["load"]["busy_rounds"], busy_rounds);
    }
}
