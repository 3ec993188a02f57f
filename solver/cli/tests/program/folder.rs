//! `verify`, `query` and `--resume` agree on what a whole folder is.

use std::fs;

use crate::support::*;

#[test]
fn the_index_of_another_run_misleads_no_query_and_is_named_and_mended() {
    let flags = "81184433 --level 0";
    let run = solve(&format!("{flags} --ranks 2"));
    let other = solve(&format!("{flags} --ranks 3"));
    let index = "slice-32.pentago.index";
    fs::copy(other.path(index), run.path(index)).unwrap();
    has(&run.then(1, "verify out"), "slice-32.pentago.index: it does not match");

    let away = run.home.path().join("away");
    fs::rename(run.path("slice-33.pentago"), &away).unwrap();
    has(&run.then(0, "query 2770892156524627129 --dir out"), "and ties with perfect play");
    fs::rename(&away, run.path("slice-33.pentago")).unwrap();

    let run = run.again(&format!("{flags} --resume")).succeeded();
    has(&run.text, "slice-32.pentago.index is missing or is not its slice file's");
    run.then(0, "verify out");
}

#[test]
fn a_missing_file_is_named_and_the_advice_mends_it() {
    let whole = solve(&format!("{SMALL} --save 32"));
    let mut run = solve(&format!("{SMALL} --save 32"));
    for name in ["counts-35.npy", "sparse-33.npy", "slice-31.pentago"] {
        fs::remove_file(run.path(name)).unwrap();
        let gap = format!("{name}: it is missing");
        let verdict = run.then(1, "verify out");
        has(&verdict, &gap);
        has(&verdict, "--resume");
        run = run.again(&format!("{SMALL} --save 32 --resume"));
        assert_eq!(run.code, Some(2), "{}", run.text);
        has(&run.text, &gap);

        let advice = run.text.rsplit_once("again with ").unwrap().1.to_owned();
        run = run.again(&format!("{SMALL} --save 32 {advice}")).succeeded();
        run = run.again(&format!("{SMALL} --save 32 --resume")).succeeded();
        run.then(0, "verify out");
        assert_eq!(run.files(), whole.files());
        run.agrees_with(&whole);
    }
}

#[test]
fn a_part_that_was_copied_over_another_is_named() {
    // Both parts have as many blocks, so that no count gives it away.
    let flags = "90094444 --save -1 --ranks 2 --stop-after 35 --checkpoint-every 0";
    let run = solve(flags);
    fs::copy(run.path("checkpoint-35/part-0"), run.path("checkpoint-35/part-1")).unwrap();
    has(&run.then(1, "verify out"), "part-1: it holds a block that an earlier part holds too");
    let run = run.again("90094444 --save -1 --resume");
    assert_eq!(run.code, Some(2), "{}", run.text);
    has(&run.text, "checkpoint-35: it lacks blocks");
}

#[test]
fn a_checkpoint_that_has_lost_its_counts_is_replaced() {
    let flags = format!("{SMALL} --save -1 --checkpoint-every 0 --resume");
    let run = solve(&format!("{flags} --stop-after 34"));
    assert!(run.path("checkpoint-34").is_dir());
    fs::remove_file(run.path("counts-34.npy")).unwrap();
    let run = run.again(&flags).succeeded();
    has(&run.text, SMALL_RESULT);
    run.then(0, "verify out");
}

#[test]
fn a_solve_says_that_it_saves_nothing_or_waits_for_a_lock() {
    let run = solve("90094444 --save 18");
    has(&run.text, "no slice is saved: the last to be computed is 34, and --save is 18");
    fs::write(run.path("history.lock"), "elsewhere\n0\n").unwrap();
    let run = launch_in(run.home, "timeout --signal=KILL 3", "90094444 --save 18 --resume");
    has(&run.text, "was made on elsewhere: waiting up to 15s");
}
