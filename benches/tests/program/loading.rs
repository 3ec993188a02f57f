//! Which copy of libfabric and UCX is loaded, and what a user is told when there is none.

use std::path::Path;
use std::process::Command;

use fabric_backends::Backend;

/// The exit status of `fabric-bench` with these variables, and all that it has printed.
fn bench(variables: &[(&str, &Path)], arguments: &str) -> (Option<i32>, String) {
    let mut command = Command::new("timeout");
    command
        .args(["--kill-after=5", "90", env!("CARGO_BIN_EXE_fabric-bench")])
        .args(arguments.split(' '));
    command.envs([("OMPI_ALLOW_RUN_AS_ROOT", "1"), ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1")]);
    let output = command.envs(variables.iter().copied()).output().unwrap();
    (output.status.code(), String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into())
}

fn nowhere() -> &'static Path {
    Path::new("/nowhere/lib.so")
}

/// A folder whose `lib` holds a library that is made from this C source.
fn installation(soname: &str, source: &str) -> tempfile::TempDir {
    let prefix = tempfile::tempdir().unwrap();
    let folder = prefix.path().join("lib");
    std::fs::create_dir(&folder).unwrap();
    std::fs::write(folder.join("source.c"), source).unwrap();
    let compiled =
        Command::new("cc").args(["-shared", "-o", soname, "source.c"]).current_dir(folder).status();
    assert!(compiled.unwrap().success());
    prefix
}

#[test]
#[cfg_attr(
    not(all(feature = "ofi", feature = "ucx")),
    ignore = "skipped without --features ofi,ucx"
)]
fn a_named_back_end_whose_library_is_missing_says_where_it_has_looked() {
    for (backend, variable, soname) in [
        ("ofi", "FABRIC_OFI_LIBRARY", "libfabric.so.1"),
        ("ucx", "FABRIC_UCX_LIBRARY", "libucp.so.0"),
    ] {
        let (code, text) =
            bench(&[(variable, nowhere())], &format!("pingpong --backend {backend}"));
        assert_eq!(code, Some(2), "{text}");
        assert!(
            text.contains(&format!("looked for at /nowhere/lib.so, which {variable} names")),
            "{text}"
        );
        assert_eq!(
            text.matches(&format!("set {variable} to the path of its {soname}")).count(),
            1,
            "{text}"
        );
    }
}

#[test]
#[cfg_attr(not(feature = "ofi"), ignore = "skipped without --features ofi")]
fn a_library_that_is_too_old_or_incomplete_is_refused_by_name() {
    for (version, cause) in
        [("0x1000e", "has version 1.14, which is too old"), ("0x20000", "it lacks the function")]
    {
        let prefix = installation(
            "libfabric.so.1",
            &format!("unsigned fi_version(void) {{ return {version}; }}"),
        );
        let (code, text) =
            bench(&[("FABRIC_OFI_LIBRARY", prefix.path())], "pingpong --backend ofi");
        assert!(code == Some(2) && text.contains(cause), "{text}");
    }
}

#[test]
#[cfg_attr(not(feature = "ucx"), ignore = "skipped without --features ucx")]
fn the_files_of_two_installations_of_ucx_are_not_mixed() {
    let system = Backend::Ucx.load().unwrap().unwrap().file;
    let folder = tempfile::tempdir().unwrap();
    std::fs::copy(system, folder.path().join("libucp.so.0")).unwrap();
    let (code, text) = bench(&[("FABRIC_UCX_LIBRARY", folder.path())], "pingpong --backend ucx");
    assert!(code == Some(2) && text.contains("of another installation"), "{text}");
}

#[test]
#[cfg_attr(
    not(all(feature = "ofi", feature = "ucx")),
    ignore = "skipped without --features ofi,ucx"
)]
fn auto_passes_over_a_missing_library_and_info_tells_why() {
    let missing = [("FABRIC_UCX_LIBRARY", nowhere())];
    let (code, text) = bench(&missing, "pingpong --quick --bytes 8 --provider tcp");
    assert!(code == Some(0) && text.contains("pingpong on ofi"), "{text}");

    let libfabric = Backend::Ofi.load().unwrap().unwrap();
    assert!(libfabric.file.is_file());
    for arguments in ["info", "--version"] {
        let (code, text) = bench(&missing, arguments);
        assert_eq!(code, Some(0), "{text}");
        assert!(text.contains("ucx   passed over: UCX cannot be used"), "{text}");
        assert!(
            text.contains(&format!("{}, from {}", libfabric.name, libfabric.file.display())),
            "{text}"
        );
    }
}

#[test]
#[cfg_attr(
    not(all(feature = "ofi", feature = "ucx")),
    ignore = "skipped without --features ofi,ucx"
)]
fn a_library_that_is_not_used_is_not_loaded() {
    // The dynamic loader tells of each file that it is asked for at run time.
    let loads = |flags: &str| {
        let (code, text) = bench(
            &[("LD_DEBUG", Path::new("files"))],
            &format!("pingpong --quick --bytes 8 {flags}"),
        );
        assert_eq!(code, Some(0), "{text}");
        ["libfabric.so.1", "libucp.so.0"].map(|soname| {
            text.lines().any(|line| line.contains(soname) && line.contains("dynamically loaded"))
        })
    };
    assert_eq!(loads("--backend shm"), [false, false]);
    assert_eq!(loads("--backend ofi"), [true, false]);
    assert_eq!(loads("--provider tcp"), [false, true]);
}
