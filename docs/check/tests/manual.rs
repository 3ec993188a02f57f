//! Each program of the manual prints what the manual says, on every back end of this build.

use std::process::Command;

use fabric_backends::Backend;

/// Ranks print in any order.
fn sorted_lines(text: &str) -> Vec<&str> {
    let mut lines: Vec<_> = text.lines().collect();
    lines.sort();
    lines
}

#[test]
fn every_program_prints_what_its_page_shows() {
    let transcripts = include!(concat!(env!("OUT_DIR"), "/transcripts.rs"));
    for (number, (page, transcript)) in transcripts.into_iter().enumerate() {
        let (command, expected) = transcript.split_once('\n').unwrap();
        let variables = command.strip_prefix("$ ").unwrap().strip_suffix("cargo run").unwrap();
        for backend in Backend::compiled() {
            let output = Command::new("timeout")
                .args(["--kill-after=5", "90", "env", &format!("FABRIC_BACKEND={backend}")])
                .args(["OMPI_ALLOW_RUN_AS_ROOT=1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1"])
                .args(variables.split_whitespace())
                .args([env!("CARGO_BIN_EXE_fabric-manual"), &number.to_string()])
                .output()
                .unwrap();
            let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
            assert!(output.status.success(), "{page} on {backend}: {printed}");
            assert_eq!(sorted_lines(&printed), sorted_lines(expected), "{page} on {backend}");
        }
    }
}
