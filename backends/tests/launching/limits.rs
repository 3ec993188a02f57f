//! The limits that an operator sets in the environment.

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

use crate::{await_warning, ends, start};

pub(crate) fn a_limit_that_is_mistyped_is_refused_by_name(job: &str) {
    for (variable, cause) in [
        ("FABRIC_PEER_TIMEOUT=soon", "FABRIC_PEER_TIMEOUT is `soon`, but must be seconds"),
        ("FABRIC_PEER_TIMEOUT=0", "FABRIC_PEER_TIMEOUT"),
        ("FABRIC_MAX_REQUESTS=-1", "FABRIC_MAX_REQUESTS is `-1`, but must be a number"),
        ("FABRIC_MESSAGE_BYTES=lots", "FABRIC_MESSAGE_BYTES is `lots`, but must be a size"),
        ("FABRIC_MESSAGE_BYTES=4GiB", "FABRIC_MESSAGE_BYTES"),
        ("FABRIC_MAILBOX_BYTES=1x", "FABRIC_MAILBOX_BYTES is `1x`"),
        ("FABRIC_KEPT_BYTES=never", "FABRIC_KEPT_BYTES is `never`"),
        ("FABRIC_UNASKED_BYTES=MiB", "FABRIC_UNASKED_BYTES is `MiB`"),
        ("FABRIC_PEER_TIMOUT=5", "did you mean FABRIC_PEER_TIMEOUT?"),
        ("FABRIC_MAILBOX_BYTE=1MiB", "did you mean FABRIC_MAILBOX_BYTES?"),
    ] {
        ends(start(&format!("{job} {variable}"), "count"), Some(1), cause);
    }
}

pub(crate) fn a_limit_from_the_environment_is_named_by_the_error_that_it_causes(job: &str) {
    let cases = [
        ("FABRIC_MESSAGE_BYTES=1KiB", "streams", "= 1024 (FABRIC_MESSAGE_BYTES)"),
        ("FABRIC_MAILBOX_BYTES=1MiB", "multiplies", "= 1048576 (FABRIC_MAILBOX_BYTES)"),
        (
            "FABRIC_MAX_REQUESTS=2",
            "asks",
            "(open requests: 2), which is all of `Config::max_requests` (FABRIC_MAX_REQUESTS)",
        ),
        ("FABRIC_UNASKED_BYTES=64KiB", "delivers", "(FABRIC_UNASKED_BYTES)"),
    ];
    let jobs = cases
        .map(|(variable, program, cause)| (start(&format!("{job} {variable}"), program), cause));
    jobs.into_iter().for_each(|(child, cause)| _ = ends(child, Some(1), cause));
}

pub(crate) fn a_limit_from_the_environment_is_named_by_the_stall_that_it_causes(job: &str) {
    ends(start(job, "keeps"), Some(0), "");
    let mut child =
        start(&format!("{job} FABRIC_KEPT_BYTES=1MiB FABRIC_PEER_TIMEOUT=0.5"), "keeps");
    let warning = await_warning(&mut child, "= 1048576 (FABRIC_KEPT_BYTES)");
    killpg(Pid::from_raw(child.id() as i32), Signal::SIGKILL).unwrap();
    child.wait().unwrap();
    assert!(warning.contains("in `finish_with`, at backends/tests/launching/"), "{warning}");
}
