//! Losing a solve, and going on with it.

use std::fs;
use std::path::Path;

use crate::support::*;

/// A solve that fails at its last file, and so leaves the checkpoint of the slice before.
fn broken(arguments: &str, last: usize) -> Run {
    let home = tempfile::tempdir().unwrap();
    let obstacle = format!("slice-{last}.pentago.index");
    fs::create_dir_all(home.path().join("out").join(&obstacle)).unwrap();
    let run =
        launch_in(home, "", &format!("{arguments} --save {last} --resume --checkpoint-every 0"));
    assert_eq!(run.code, Some(1), "{}", run.text);
    has(&run.text, &format!("out/{obstacle}: Is a directory"));
    fs::remove_dir(run.path(&obstacle)).unwrap();
    run
}

#[test]
fn a_checkpoint_resumes_on_any_number_of_ranks() {
    let whole = solve(&format!("{SMALL} --save 30"));
    for (before, after) in
        [("--ranks 3", "--ranks 1"), ("--codec snap", "--ranks 5 --schedule lines")]
    {
        let run = broken(&format!("{SMALL} {before}"), 30);
        assert_eq!(
            run.files()
                .iter()
                .filter(|name| name.starts_with("check") || name.ends_with("draft"))
                .collect::<Vec<_>>(),
            ["checkpoint-31"]
        );
        has(&run.then(0, "verify out"), "checkpoint of slice 31");
        let run = run.again(&format!("{SMALL} --save 30 --resume {after}")).succeeded();
        has(&run.text, "solving slices 30 to 30");
        assert_eq!(run.files(), whole.files());
        run.agrees_with(&whole);
    }
}

#[test]
fn one_command_starts_goes_on_and_finds_the_solve_complete() {
    let command = format!("{SMALL} --save 33 --resume");
    let run = solve(&format!("{command} --stop-after 33")).again(&command).succeeded();
    has(&run.text, "resuming from slice 33");
    let early = solve(&format!("{SMALL} --save -1 --stop-after 32"));
    has(
        &early.again(&format!("{SMALL} --save -1 --resume")).succeeded().text,
        "resuming from slice 32",
    );
    let run = run.again(&command).succeeded();
    has(&run.text, "is complete");
    has(&run.text, SMALL_RESULT);
    run.agrees_with(&solve(&format!("{SMALL} --save 33")));
}

#[test]
fn a_damaged_or_foreign_folder_is_refused_and_kept() {
    let mut run = broken(&format!("{SMALL} --ranks 2"), 30);
    let before = run.files();
    run.flip("checkpoint-31/part-1", 100);
    for (arguments, cause) in [
        (format!("{SMALL} --save 30"), "or give --resume"),
        ("80083443 --resume".into(), "of another section"),
        (format!("{SMALL} --save 30 --resume --samples 9"), "--samples 256"),
        (format!("{SMALL} --save 35 --resume"), "a --save below 31"),
        (format!("{SMALL} --save 30 --resume"), "part-1: it is damaged"),
        (format!("{SMALL} --save 30 --resume --ranks 3"), "Remove out/checkpoint-31"),
    ] {
        run = run.again(&arguments);
        has(&run.text, cause);
        assert_eq!((run.code, run.files()), (Some(2), before.clone()));
    }
    has(&run.then(1, "verify out"), "part-1: it is damaged");
}

#[test]
fn a_time_limit_or_the_end_of_a_slurm_job_exits_75() {
    for (launcher, limit) in [("", "--time-limit 0"), ("env SLURM_JOB_END_TIME=1", "--ranks 3")] {
        let run = launch(launcher, &format!("{SMALL} {limit}"));
        assert_eq!(run.code, Some(75), "{}", run.text);
        has(&run.text, "run the same command with --resume");
        has(&run.again(&format!("{SMALL} --resume")).succeeded().text, SMALL_RESULT);
    }
}

#[test]
fn a_file_that_cannot_grow_is_named_and_none_is_left_half_written() {
    for (arguments, file) in
        [("--save 35", "slice-35.pentago"), ("--save -1 --checkpoint-every 0", "part-0")]
    {
        let run = launch("prlimit --fsize=200000", &format!("{ROOT} {arguments}"));
        assert_eq!(run.code, Some(1), "{}", run.text);
        has(&run.text, &format!("{file}: File too large"));
        assert!(
            run.files().iter().all(|name| name.ends_with(".npy") || name.ends_with(".draft")),
            "{:?}",
            run.files()
        );
        has(&run.again(&format!("{ROOT} --save -1 --resume")).succeeded().text, ROOT_RESULT);
    }
}

/// `tests/stored` holds what the first version of each format wrote.
#[test]
fn a_checkpoint_and_a_trace_of_version_1_are_still_read() {
    let stored = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stored");
    let home = tempfile::tempdir().unwrap();
    fs::create_dir_all(home.path().join("out/checkpoint-35")).unwrap();
    for name in [
        "counts-35.npy",
        "sparse-35.npy",
        "checkpoint-35/part-0",
        "checkpoint-35/part-1",
        "history-0.trace",
        "history-1.trace",
    ] {
        fs::copy(stored.join(name), home.path().join("out").join(name)).unwrap();
    }
    let run = launch_in(home, "", "90097117 --samples 2 --save 34 --resume").succeeded();
    has(&run.text, "resuming from slice 35");
    solve("90097117 --samples 2 --save 34").agrees_with(&run);
    has(&run.then(0, "report out"), "2 ranks with 2 threads");
}

/// Solves on three ranks, and sends the first a signal once there is a checkpoint. Returns how the second has ended.
fn lose_a_rank(signal: &str, arguments: &str) -> Run {
    use std::process::{Command, Stdio};

    let home = tempfile::tempdir().unwrap();
    let meeting = tempfile::tempdir().unwrap();
    let start = |rank: u32| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_pentago"));
        command.args(format!("solve 81182222 --dir out --save -1 --threads 1 --outlive-ranks --checkpoint-every 0 {arguments}").split_whitespace());
        command.env("FABRIC_JOB_DIR", meeting.path()).env("FABRIC_RANK", rank.to_string());
        command.envs([("FABRIC_RANKS", "3"), ("FABRIC_RANKS_ON_NODE", "3")]);
        command
            .current_dir(home.path())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap()
    };
    let [mut first, second, third] = [0, 1, 2].map(start);
    let lines = std::io::BufRead::lines(std::io::BufReader::new(first.stderr.as_mut().unwrap()));
    lines.map(Result::unwrap).find(|line| line.starts_with("checkpoint of slice")).unwrap();
    assert!(
        Command::new("sh")
            .args(["-c", &format!("kill {signal} {}", first.id())])
            .status()
            .unwrap()
            .success()
    );
    let [second, third] = [second, third].map(|rank| rank.wait_with_output().unwrap());
    first.kill().and_then(|()| first.wait()).unwrap();
    assert_eq!(second.status, third.status);
    Run {
        code: second.status.code(),
        text: String::from_utf8([second.stdout, second.stderr].concat()).unwrap(),
        home,
    }
}

#[test]
fn the_survivors_go_on_from_the_last_checkpoint_if_their_memory_allows() {
    let run = lose_a_rank("-KILL", "").succeeded();
    for said in
        ["has lost 1 rank", "2 ranks of 1 thread", "resuming from slice", "black wins 42,156,918"]
    {
        has(&run.text, said);
    }
    has(&std::fs::read_to_string(run.home.path().join("out/log")).unwrap(), "has lost 1 rank");
    run.agrees_with(&solve("81182222 --save -1"));

    let plan = run.then(0, "plan 81182222 --save -1 --threads 1 --ranks 3");
    let least = plan.split_once("accepts --memory ").unwrap().1.split(' ').next().unwrap();
    let cramped = lose_a_rank("-KILL", &format!("--memory {least}"));
    assert_eq!(cramped.code, Some(1), "{}", cramped.text);
    has(&cramped.text, "the survivors cannot go on");
}

#[test]
fn the_survivors_take_the_folder_over_from_a_first_rank_that_is_frozen() {
    let run = lose_a_rank("-STOP", "--peer-timeout 2s").succeeded();
    has(&run.text, "black wins 42,156,918");
}
