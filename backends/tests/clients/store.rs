//! The example `store`, whose server and clients are processes that get killed.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use super::*;

/// A process that is killed when this is dropped.
struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

fn store(verb: &str, file: &Path) -> Command {
    let examples = std::env::current_exe().unwrap().parent().unwrap().with_file_name("examples");
    let mut command = Command::new(examples.join("store"));
    command.arg(verb).arg(file);
    command
}

fn serve(file: &Path, library: Option<&str>) -> Running {
    _ = std::fs::remove_file(file);
    let server = store("serve", file)
        .args(library)
        // Otherwise glibc keeps a large block that a library has freed, once for each thread, and a small leak would hide in that.
        .envs(library.map(|_| ("MALLOC_MMAP_THRESHOLD_", "131072")))
        .spawn()
        .expect("build the example first, with `cargo test`");
    let server = Running(server);
    eventually("the server has written no address", || file.exists());
    server
}

/// A client that has connected, and makes calls.
fn load(file: &Path) -> Running {
    let mut client =
        Running(store("load", file).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap());
    let mut line = String::new();
    BufReader::new(client.0.stdout.take().unwrap()).read_line(&mut line).unwrap();
    assert!(line.starts_with("calling over"), "{line}");
    client
}

/// What a process holds.
#[derive(Debug, PartialEq)]
struct Holdings {
    descriptors: usize,
    threads: usize,
    resident_bytes: usize,
}

impl Holdings {
    fn of(process: u32) -> Self {
        let folder = PathBuf::from(format!("/proc/{process}"));
        let count = |name| std::fs::read_dir(folder.join(name)).unwrap().count();
        let sizes = std::fs::read_to_string(folder.join("statm")).unwrap();
        let pages: usize = sizes.split(' ').nth(1).unwrap().parse().unwrap();
        Self {
            descriptors: count("fd"),
            threads: count("task"),
            resident_bytes: pages * rustix::param::page_size(),
        }
    }
}

/// So many clients come and go, and half of them are killed in the midst of their calls.
fn clients_leave_nothing_behind(library: Option<&str>, clients: usize) {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("address");
    let server = serve(&file, library);
    let visit = |pairs| {
        for pair in 0..pairs {
            let client = load(&file);
            let put = store("put", &file).args(["key", &format!("value {pair}")]).status();
            assert!(put.unwrap().success());
            drop(client);
        }
    };
    // A library keeps some descriptors from its first use on.
    let settled = || {
        let mut last = Holdings::of(server.0.id());
        eventually("the server does not come to rest", || {
            std::thread::sleep(Duration::from_millis(500));
            std::mem::replace(&mut last, Holdings::of(server.0.id())) == last
        });
        last
    };
    visit(5);
    let early = settled();
    visit(clients / 2 - 5);
    let late = settled();
    println!("{library:?}: after 10 clients {early:?}, and after {clients} {late:?}");
    assert_eq!((late.descriptors, late.threads), (early.descriptors, early.threads));
    // The allocator keeps some of what a library has freed.
    let slack_bytes = if library.is_some() { 2 << 20 } else { 512 << 10 };
    assert!(late.resident_bytes < early.resident_bytes + slack_bytes);
    let value = store("get", &file).arg("key").output().unwrap().stdout;
    assert_eq!(value, format!("value {}\n", clients / 2 - 6).as_bytes());
}

#[test]
#[cfg_attr(not(feature = "serde"), ignore = "skipped without --features serde")]
fn a_thousand_clients_leave_nothing_behind() {
    clients_leave_nothing_behind(None, 1000);
}

#[test]
#[cfg_attr(
    not(all(feature = "serde", feature = "ofi")),
    ignore = "skipped without --features serde,ofi"
)]
fn clients_on_libfabric_leave_nothing_behind() {
    clients_leave_nothing_behind(Some("ofi"), 40);
}

#[test]
#[cfg_attr(
    not(all(feature = "serde", feature = "ucx")),
    ignore = "skipped without --features serde,ucx"
)]
fn clients_on_ucx_leave_nothing_behind() {
    clients_leave_nothing_behind(Some("ucx"), 100);
}

#[test]
#[cfg_attr(not(feature = "serde"), ignore = "skipped without --features serde")]
fn a_client_of_a_killed_server_says_so_and_can_connect_to_the_next() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("address");
    let server = serve(&file, None);
    let mut client = load(&file);
    drop(server);
    let complaint = std::io::read_to_string(client.0.stderr.take().unwrap()).unwrap();
    assert!(complaint.contains("the server has ended"), "{complaint}");
    let _server = serve(&file, None);
    assert!(store("put", &file).args(["ключ", ""]).status().unwrap().success());
    assert_eq!(store("get", &file).arg("ключ").output().unwrap().stdout, b"\n");
    assert!(!store("get", &file).arg("other").output().unwrap().status.success());
}

#[test]
#[cfg_attr(
    not(all(feature = "serde", feature = "ucx")),
    ignore = "skipped without --features serde,ucx"
)]
fn a_server_on_ucx_refuses_clients_before_it_runs_out_of_files() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("address");
    let mut limited = Command::new("prlimit");
    limited
        .arg("--nofile=400")
        .arg(store("serve", &file).get_program())
        .arg("serve")
        .arg(&file)
        .arg("ucx");
    let mut server = Running(limited.spawn().unwrap());
    eventually("the server has written no address", || file.exists());
    let address = std::fs::read_to_string(&file).unwrap();
    let refusal =
        (0..100).map(|_| Connection::open(&address)).collect::<Result<Vec<_>, _>>().unwrap_err();
    assert!(refusal.to_string().contains("limit on open files"), "{refusal}");
    assert!(server.0.try_wait().unwrap().is_none());
}
