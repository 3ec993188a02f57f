//! `pentago solve`, from start to end.

use std::fs;

use crate::support::*;

#[test]
fn a_section_is_all_that_a_user_must_give() {
    let run = solve(SMALL);
    has(&run.text, SMALL_RESULT);
    has(&run.text, "section 90093333 is solved in its standard form, 33093390");
    let slices: Vec<_> = run.files().into_iter().filter(|name| name.starts_with("slice")).collect();
    assert_eq!(
        slices,
        ["30.pentago", "30.pentago.index", "31.pentago", "31.pentago.index"]
            .map(|n| format!("slice-{n}"))
    );
    assert_eq!(run.files().len(), 4 + 2 * 6);
    assert_eq!(fs::metadata(run.path("sparse-30.npy")).unwrap().len(), 128 + 256 * 72);
    solve("33 09 33 90 --save 31").agrees_with(&run);
}

#[test]
fn results_do_not_depend_on_how_they_are_computed() {
    let plain = solve(&format!("{ROOT} --threads 1 --save 33 --level 1"));
    has(&plain.text, ROOT_RESULT);
    for variant in [
        "--threads 5 --save 33 --level 0",
        "--ranks 3 --save 33 --level 1",
        "--ranks 4 --threads 2 --schedule lines --deliveries plain --save -1",
        "--ranks 7 --randomize 9 --receive wildcard --save -1",
        "--ranks 2 --schedule lines --codec snap --kernel portable --save -1",
    ] {
        solve(&format!("{ROOT} {variant}")).agrees_with(&plain);
    }
}

#[test]
fn the_originals_flags_work() {
    let run = solve(&format!(
        "-t 2 -m 1.5GB -s 30 -b 8 --ranks 2 --level 26 --samples 256 --randomize 17 --gather-limit 1 --line-limit 2 --per-rank-times --log-all {SMALL}"
    ));
    has(&run.text, SMALL_RESULT);
    has(&run.text, "\nrank 1  ");
    has(&fs::read_to_string(run.path("log-0")).unwrap(), SMALL_RESULT);
    has(&fs::read_to_string(run.path("log-1")).unwrap(), "slice 31: 2 sections");
    has(&fs::read_to_string(solve(SMALL).path("log")).unwrap(), SMALL_RESULT);
}

#[test]
fn the_version_names_the_back_ends_and_completions_name_the_flags() {
    let run = solve("90094444");
    has(&run.then(0, "--version"), "\nlocal needs no library");
    has(&run.then(0, "completions bash"), "--checkpoint-every");
}

#[test]
fn ranks_with_no_work_do_their_part() {
    solve("90094444 --ranks 60 --level 21").agrees_with(&solve("90094444"));
}

#[test]
fn a_restart_gives_what_an_unbroken_solve_gives() {
    let whole = solve(&format!("{SMALL} --save 35"));
    let first = solve(&format!("{SMALL} --save 33 --stop-after 33 --level 20"));
    assert_eq!(first.files().first().unwrap(), "counts-33.npy");
    first.agrees_with(&whole);
    for ranks in [1, 3] {
        let rest = solve(&format!(
            "{SMALL} --save 35 --ranks {ranks} --restart {}",
            first.path("slice-33.pentago").display()
        ));
        assert_eq!(rest.files().len(), 4 * 3, "slices 32 to 30: {:?}", rest.files());
        rest.agrees_with(&whole);
    }
}

#[test]
fn a_wrong_call_is_refused_with_its_cause() {
    for (arguments, cause) in [
        ("4444444", "eight digits"),
        ("55444444", "quadrant 0 would hold 10 stones"),
        ("44444442", "16 black and 14 white stones cannot occur"),
        ("90099009", "nothing to solve"),
        ("90093333 --threads 0", "1 to 4096 threads"),
        ("90093333 --ranks 0", "cannot start 0 ranks"),
        ("90093333 --level 15", "0 to 9 for zlib"),
        ("90093333 --memory 3", "one of the units"),
        ("90093333 --stop-after 36", "it starts with slice 35"),
        ("90093333 --backend pigeon", "no back end"),
        ("90093333 --backend local --receive probe", "it has announce, wildcard"),
        ("90093333 --restart nowhere", "nowhere: No such file"),
        ("90093333 --dir /dev/null/out", "/dev/null/out"),
        ("00000000 --memory 1T", "too little"),
        ("90093333 --meaningless 3", "--meaningless"),
        ("90093333 --test restart", "hook of the original"),
        ("90093333 -b 4", "can only be 8"),
        ("90093333 --line-limit 0", "1 at least"),
        ("90093333 --time-limit 4", "a time has units"),
        ("90093333 --backend sim --threads 2", "one thread"),
    ] {
        has(&refusal(arguments), cause);
    }
    if !cfg!(feature = "ucx") {
        has(&refusal("90093333 --backend ucx"), "--features ucx");
    }
    has(&launch("env PALS_RANKID=1", "90093333 --backend local").refused(), "cannot join");
}

#[test]
fn the_memory_that_is_said_to_do_does() {
    for variant in ["--threads 2", "--ranks 3 --threads 1 --schedule lines --deliveries plain"] {
        let text = refusal(&format!("{ROOT} --save -1 {variant} --memory 20M"));
        assert_eq!(text.matches("error").count(), 1, "one rank speaks: {text}");
        let enough = text.split(" would do").next().unwrap().rsplit(' ').next().unwrap();
        has(&solve(&format!("{ROOT} --save -1 {variant} --memory {enough}")).text, ROOT_RESULT);
    }
}

#[test]
fn a_folder_that_holds_results_is_left_alone() {
    let first = solve("90094444");
    let copy = solve("90094444");
    has(&refusal(&format!("{SMALL} --dir {}", first.path("").display())), "already holds results");
    assert_eq!(first.files(), copy.files());
    first.agrees_with(&copy);
}

#[test]
fn a_cut_damaged_or_foreign_restart_file_is_refused() {
    let first = solve(&format!("{SMALL} --save 33 --stop-after 33"));
    let good = fs::read(first.path("slice-33.pentago")).unwrap();
    let bad = first.home.path().join("bad");
    let mut damaged = good.clone();
    damaged[good.len() / 2..][..8].fill(0x55);
    for (root, bytes, cause) in [
        (SMALL, &good[..good.len() - 1], "cut short"),
        (SMALL, &damaged, "is damaged"),
        (SMALL, b"some other file, of some length", "not a pentago slice file"),
        ("80083443", &good, "it lacks section"),
        ("90094444", &good, "needs one above 34"),
    ] {
        fs::write(&bad, bytes).unwrap();
        for ranks in [1, 3] {
            has(&refusal(&format!("{root} --ranks {ranks} --restart {}", bad.display())), cause);
        }
    }
}

#[test]
fn a_tuning_chooses_for_several_ranks_only() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let winner =
        r#"{"backend": "local", "provider": "shm", "receive": "wildcard", "one_node": true}"#;
    fs::write(&file, format!(r#"{{"version": 1, "recommendation": {winner}}}"#)).unwrap();
    let tuned = format!("90094444 --tuning {}", file.path().display());
    has(&solve(&format!("{tuned} --ranks 2")).text, "receiving by wildcard");
    has(&solve(&format!("{tuned} --ranks 2 --receive announce")).text, "receiving by announce");
    has(&solve(&tuned).text, "receiving by announce");
    fs::write(&file, r#"{"version": 1, "recommendation": null}"#).unwrap();
    has(&solve(&format!("{tuned} --ranks 2")).text, "recommends nothing");
    fs::write(&file, "{").unwrap();
    has(&refusal(&tuned), "no results of `fabric-bench compare`");
}

fn fabric_agrees_with_one_process(backend: &str) {
    let plain = solve(&format!("{ROOT} --save 32 --level 1"));
    for variant in [
        "--provider shm --save 32 --level 1",
        "--provider tcp --schedule lines --deliveries plain --save -1",
    ] {
        let run = solve(&format!("{ROOT} --backend {backend} --ranks 3 {variant}"));
        has(&run.text, &format!(" on {backend} ("));
        run.agrees_with(&plain);
    }
}

#[test]
#[cfg_attr(not(feature = "mpi"), ignore = "skipped without --features mpi")]
fn mpi_gives_the_results_of_one_process() {
    fabric_agrees_with_one_process("mpi");
}

#[test]
#[cfg_attr(not(feature = "ofi"), ignore = "skipped without --features ofi")]
fn libfabric_gives_the_results_of_one_process() {
    fabric_agrees_with_one_process("ofi");
}

#[test]
#[cfg_attr(not(feature = "ucx"), ignore = "skipped without --features ucx")]
fn ucx_gives_the_results_of_one_process() {
    fabric_agrees_with_one_process("ucx");
}
