//! `pentago verify` finds damage in each kind of file.

use crate::support::*;

#[test]
fn a_solve_that_has_not_reached_its_root_is_called_unfinished() {
    let run = solve(&format!("{SMALL} --save -1 --stop-after 33"));
    has(&run.then(0, "verify out"), "the solve is unfinished: the folder has no slice below 33");
    let run = run.again(&format!("{SMALL} --save -1 --resume")).succeeded();
    assert!(!run.then(0, "verify out").contains("unfinished"));
}

#[test]
fn a_flipped_bit_in_any_file_is_found() {
    let run = solve(SMALL);
    let other = solve(&format!("{SMALL} --ranks 2 --level 1"));
    let against = format!("verify out --against {}", other.path("").display());
    has(&run.then(0, &against), "saved sections compared");
    for (name, from_end, command, cause) in [
        ("slice-31.pentago", 5000, "verify out", "is damaged"),
        ("slice-31.pentago.index", 30, "verify out", "does not match"),
        ("counts-31.npy", 15, "verify out", "are not those in the slice file"),
        ("counts-33.npy", 7, "verify out", "is damaged"),
        ("counts-33.npy", 15, &against, "wins, and in"),
        ("sparse-30.npy", 3, "verify out", "sparse-30.npy"),
        ("sparse-33.npy", 71, "verify out", "is damaged"),
    ] {
        run.flip(name, from_end);
        has(&run.then(1, command), cause);
        run.flip(name, from_end);
    }
    run.then(0, "verify out");
}

#[test]
fn wrong_samples_missing_slices_and_strangers_are_found() {
    let run = solve(&format!("{SMALL} --save -1"));
    let mut samples = pentago_files::read_samples(&run.path("sparse-32.npy")).unwrap();
    samples.iter_mut().for_each(|sample| sample[1..].rotate_left(4));
    pentago_files::write_samples(run.path("sparse-32.npy"), &samples).unwrap();
    std::fs::remove_file(run.path("counts-34.npy")).unwrap();
    let text = run.then(1, "verify out");
    has(&text, "a forward search gives another value");
    has(&text, "counts-34.npy: it is missing");
    let saved = solve(&format!("{SMALL} --save 32 --samples 0"));
    run.flip("sparse-30.npy", 3);
    has(
        &run.then(1, &format!("verify out --against {}", saved.path("").display())),
        "sparse-30.npy",
    );
    has(&run.then(2, "verify ."), "holds no counts");
    let first = solve("90094444");
    let stranger = solve("80088118");
    has(
        &first.then(2, &format!("verify out --against {}", stranger.path("").display())),
        "no section in common",
    );
}
