//! The program among full disks, limits, signals and batch systems.
#![cfg(target_os = "linux")]

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use fabric_backends::Backend;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::support::*;

/// Writes a shell script into `home`, and returns its path.
fn script(home: &Path, name: &str, body: &str) -> String {
    let path = home.join(name);
    fs::write(&path, format!("#!/bin/sh\n{body}\n")).unwrap();
    fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
    path.display().to_string()
}

#[test]
fn a_lost_message_stops_nothing_and_a_lost_result_fails_the_program() {
    let home = tempfile::tempdir().unwrap();
    let no_errors = script(home.path(), "no-errors", r#"exec "$@" 2>/dev/full"#);
    let no_output = script(home.path(), "no-output", r#"exec "$@" >/dev/full"#);
    let run = launch_in(home, &format!("sh {no_errors}"), SMALL).succeeded();
    has(&run.text, SMALL_RESULT);
    for command in ["plan 90093333 --json", "verify out", "completions bash", "--help"] {
        let arguments: Vec<_> = command.split(' ').collect();
        let (code, _, errors) = pentago(run.home.path(), &format!("sh {no_output}"), &arguments);
        assert_eq!(code, Some(1), "{command}");
        has(&errors, "cannot write to standard output: No space left");
    }
}

#[test]
fn the_default_memory_follows_a_limit_on_address_space() {
    let run = launch("prlimit --as=460800000", "72273333 --ranks 2 --threads 1");
    has(&run.refused(), "of memory a rank is too little");
    has(
        &launch("prlimit --as=460800000", &format!("{SMALL} --ranks 2 --threads 1"))
            .succeeded()
            .text,
        SMALL_RESULT,
    );
}

#[test]
fn the_limit_of_a_flux_job_or_a_slurm_step_stops_the_solve_and_no_limit_is_told() {
    for (variables, program, answer, code, told) in [
        ("FLUX_JOB_ID=f1", "flux", "echo 0", 75, "stopped before its time limit"),
        ("FLUX_JOB_ID=f1", "flux", "echo 4294967295", 0, "no time limit is known"),
        (
            "SLURM_JOB_ID=7 SLURM_STEP_ID=0",
            "squeue",
            "case $3 in --steps=7.0) echo 5:00 5:00;; *) echo 1-00:00:00;; esac",
            75,
            "--resume",
        ),
        (
            "SLURM_JOB_ID=7 SLURM_JOB_END_TIME=1",
            "squeue",
            "echo 2:00:00",
            0,
            "the time limit is in 2.00 h",
        ),
    ] {
        let home = tempfile::tempdir().unwrap();
        script(home.path(), program, answer);
        let launcher = format!("env {variables} PATH={}:/usr/bin:/bin", home.path().display());
        let run = launch_in(home, &launcher, SMALL);
        assert_eq!(run.code, Some(code), "{}", run.text);
        has(&run.text, told);
    }
}

/// Whether the process holds SIGUSR1 back, which is the first thing that its `main` does.
fn has_reached_main(pid: u32) -> bool {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigBlk:\t")).unwrap();
    let is_pentago = status.starts_with("Name:\tpentago");
    is_pentago && u64::from_str_radix(mask, 16).unwrap() >> (Signal::SIGUSR1 as u32 - 1) & 1 == 1
}

#[test]
fn a_signal_at_any_moment_of_start_up_is_a_clean_stop() {
    for backend in Backend::compiled() {
        for (signal, delay_ms) in
            [(Signal::SIGTERM, 0), (Signal::SIGUSR1, 30), (Signal::SIGALRM, 250)]
        {
            let home = tempfile::tempdir().unwrap();
            let mut command = Command::new(env!("CARGO_BIN_EXE_pentago"));
            command
                .args("solve 61166116 --save -1 --ranks 2 --memory 8G --backend".split(' '))
                .arg(backend.to_string());
            command.envs(AS_ROOT).current_dir(&home).stderr(Stdio::piped());
            let child = command.spawn().unwrap();
            let start = Instant::now();
            while !has_reached_main(child.id()) {
                assert!(start.elapsed() < Duration::from_secs(60), "the program has not started");
                std::thread::sleep(Duration::from_millis(1));
            }
            std::thread::sleep(Duration::from_millis(delay_ms));
            kill(Pid::from_raw(child.id() as i32), signal).unwrap();
            let output = child.wait_with_output().unwrap();
            assert_eq!(output.status.code(), Some(75), "{backend}, {signal}: {output:?}");
        }
    }
}
