//! Slice files that several ranks write, as a network file system needs them written. `strace` watches the writes.
#![cfg(target_os = "linux")]

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use crate::support::*;

const PAGE_BYTES: u64 = 4096;

/// The descriptor and the path in `5</folder/file>`, if that is the draft of a slice file or of its index.
fn shared_draft(text: &str) -> Option<(&str, &str)> {
    let (descriptor, rest) = text.split_once('<')?;
    let (path, _) = rest.split_once('>')?;
    (path.contains("/slice-") && path.ends_with(".draft")).then_some((descriptor, path))
}

/// NFS may send a whole cached page to the server, and so erase what another machine has written in it since.
#[test]
fn no_rank_writes_to_a_page_that_is_dirty_in_anothers_cache() {
    if !has_strace() {
        return;
    }
    let strace = "strace -f -z -y -s 0 -o calls -e trace=openat,pwrite64,fdatasync,copy_file_range";
    let run = launch(strace, &format!("{SMALL} --save 35 --ranks 3 --threads 1")).succeeded();

    // For each file, its pages that were written through a cache and not synced yet, and by which descriptor.
    let mut dirty = BTreeMap::<String, BTreeMap<u64, String>>::new();
    let mut synchronous = BTreeSet::new();
    let mut writers = BTreeMap::<String, BTreeSet<String>>::new();
    for line in fs::read_to_string(run.home.path().join("calls")).unwrap().lines() {
        let Some((call, rest)) = line.split_once('(') else { continue };
        let Some((arguments, result)) = rest.rsplit_once(" = ") else { continue };
        let (thread, call) = call.split_once(' ').unwrap();
        match (call.trim(), shared_draft(arguments), shared_draft(result)) {
            ("openat", _, Some((descriptor, _))) if arguments.contains("SYNC") => {
                synchronous.insert(descriptor.to_owned());
            }
            ("openat", _, Some((descriptor, _))) => _ = synchronous.remove(descriptor),
            ("fdatasync", Some((descriptor, path)), _) => {
                dirty.entry(path.into()).or_default().retain(|_, writer| writer != descriptor);
            }
            ("pwrite64", Some((descriptor, path)), _) => {
                let last = arguments.rsplit(", ").next().unwrap();
                let start: u64 = last.trim_end_matches([')', ' ']).parse().unwrap();
                let end = start + result.parse::<u64>().unwrap();
                let dirty = dirty.entry(path.into()).or_default();
                for page in start / PAGE_BYTES..end.div_ceil(PAGE_BYTES) {
                    assert!(dirty.get(&page).is_none_or(|writer| writer == descriptor), "{line}");
                    if !synchronous.contains(descriptor) {
                        dirty.insert(page, descriptor.into());
                    }
                }
                writers.entry(path.into()).or_default().insert(thread.into());
            }
            ("copy_file_range", ..) => {
                panic!("a copy inside the kernel can fail on Lustre: {line}")
            }
            _ => {}
        }
    }
    assert_eq!(writers.len(), 2 * 6);
    assert!(writers.values().any(|threads| threads.len() == 3), "{writers:?}");
}

#[test]
fn a_file_that_does_not_read_back_gets_no_name_and_the_checkpoint_stays() {
    if !has_strace() {
        return;
    }
    for ranks in [1, 3] {
        // Each thread's first write to the index loses its first byte, and reports no error.
        let home = tempfile::tempdir().unwrap();
        let draft = home.path().join("out/slice-30.pentago.index.draft");
        let strace = format!(
            "strace -f -o /dev/null -P {} -e inject=pwrite64:retval=1:when=1",
            draft.display()
        );
        let flags = format!("{SMALL} --save 30 --checkpoint-every 0 --ranks {ranks}");
        let run = launch_in(home, &strace, &flags);
        assert_eq!(run.code, Some(1), "{}", run.text);
        has(&run.text, "slice-30.pentago.index: the file system did not keep");
        assert!(run.files().iter().all(|name| !name.contains("-30")), "{:?}", run.files());
        let run = run.again(&format!("{flags} --resume")).succeeded();
        has(&run.text, "resuming from slice 31");
        run.then(0, "verify out");
    }
}
