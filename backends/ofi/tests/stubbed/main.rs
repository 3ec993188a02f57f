//! What only other providers and other hardware do, acted out by a [`stub`] over TCP.
//!
//! Each test runs this program again as a job, under `timeout`.
#![allow(unsafe_code)]

mod stub;

use std::io::Write;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use fabric_backends::{
    AnyPort, Backend, Blocking, Collective, Error, Options, Transport, ignore, run,
};
use libtest_mimic::{Arguments, Trial};

type Outcome = Result<(), Error>;

struct Case {
    name: &'static str,
    ranks: u32,
    /// Variables, as `env` takes them.
    variables: &'static str,
    /// What goes wrong from the start.
    fault: Option<&'static AtomicBool>,
    /// What each rank does once all have met.
    body: fn(&mut AnyPort, u32) -> Outcome,
    code: i32,
    printed: &'static [&'static str],
}

const PLAIN: Case = Case {
    name: "",
    ranks: 2,
    variables: "FABRIC_PROVIDER=tcp",
    fault: None,
    body: |_, _| Ok(()),
    code: 1,
    printed: &[],
};

/// Ranks from `frozen` on stop polling, and the others meet the fault.
fn wait_after(port: &mut AnyPort, rank: u32, fault: &AtomicBool, frozen: u32) -> Outcome {
    // Every rank must first have the result of the barrier.
    port.poll(Some(Duration::from_millis(200)))?;
    if rank >= frozen {
        std::thread::sleep(Duration::from_secs(60));
    }
    fault.store(true, Relaxed);
    port.wait().map(drop)
}

const CASES: [Case; 8] = [
    Case {
        name: "a_read_that_never_returns_ends_the_process_and_names_the_peer",
        variables: "FABRIC_PROVIDER=tcp;ofi_rxm",
        body: |port, rank| wait_after(port, rank, &stub::READ_HANGS, 1),
        printed: &["rank 1 is lost: it has kept rank 0 inside libfabric"],
        ..PLAIN
    },
    Case {
        name: "a_close_that_never_returns_ends_the_process_and_names_the_peer",
        ranks: 3,
        body: |port, rank| wait_after(port, rank, &stub::CLOSE_HANGS, 2),
        printed: &["rank 2 is lost: it has kept rank"],
        ..PLAIN
    },
    Case {
        name: "an_error_with_no_context_is_blamed_on_the_rank_that_is_lost",
        ranks: 3,
        body: |port, rank| match rank {
            1 => port.wait().map(drop),
            _ => wait_after(port, rank, &stub::INJECT_FAILS, 2),
        },
        printed: &["rank 2 is lost"],
        ..PLAIN
    },
    Case {
        name: "an_error_with_no_context_fails_the_job_if_every_rank_is_alive",
        body: |port, rank| wait_after(port, rank, &stub::INJECT_FAILS, 2),
        printed: &["a transfer failed: Input/output error"],
        ..PLAIN
    },
    Case {
        name: "an_error_in_efas_event_queue_fails_the_job",
        variables: "FABRIC_PROVIDER=tcp FABRIC_FORCE=as-efa",
        body: |port, rank| wait_after(port, rank, &stub::ENDPOINT_FAILS, 2),
        printed: &["the endpoint has failed: Cannot allocate memory"],
        ..PLAIN
    },
    Case {
        name: "a_provider_that_needs_a_type_of_address_vector_gets_one",
        fault: Some(&stub::NEEDS_AV_TYPE),
        code: 0,
        ..PLAIN
    },
    Case {
        name: "a_refusal_to_enable_names_the_provider_the_adapter_and_the_variables",
        variables: "FABRIC_PROVIDER=tcp;ofi_rxm",
        fault: Some(&stub::ENABLE_FAILS),
        printed: &[
            "tcp;ofi_rxm on lo",
            "FI_UNIVERSE_SIZE",
            "FI_OFI_RXM_MSG_RX_SIZE",
            "FI_LOG_LEVEL=warn",
        ],
        ..PLAIN
    },
    Case {
        name: "cxi_gets_the_sites_queue_and_an_unlimited_cache",
        variables: "FABRIC_PROVIDER=tcp FABRIC_FORCE=as-cxi FI_CXI_DEFAULT_CQ_SIZE=200000",
        body: |_, _| {
            println!(
                "{} {:?}",
                stub::QUEUE_SIZE.load(Relaxed),
                std::env::var("FI_MR_CACHE_MAX_SIZE")
            );
            Ok(())
        },
        code: 0,
        printed: &["200000 Ok(\"-1\")"],
        ..PLAIN
    },
];

fn run_job(case: &Case) -> Outcome {
    case.fault.inspect(|fault| fault.store(true, Relaxed));
    let mut options = Options::default();
    options.backend = Backend::Ofi;
    options.config.peer_timeout = Duration::from_secs(2);
    let rank = |port: &mut AnyPort| {
        port.collect_with(Collective::Barrier, &[], ignore)?;
        (case.body)(port, port.info().address.rank)
    };
    run(&options, rank).map(drop)
}

fn test(case: &Case) {
    let mut command = Command::new("timeout");
    command.args(["--kill-after=5", "40", "env"]).args(case.variables.split(' '));
    command.arg(std::env::current_exe().unwrap()).env("FABRIC_RANKS", case.ranks.to_string());
    let output = command.env("STUBBED_CASE", case.name).output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert_eq!(output.status.code(), Some(case.code), "{text}");
    assert!(case.printed.iter().all(|expected| text.contains(expected)), "{text}");
}

fn main() {
    if let Ok(name) = std::env::var("STUBBED_CASE") {
        let case = CASES.into_iter().find(|case| case.name == name).unwrap();
        return run_job(&case).unwrap_or_else(|error| {
            _ = std::io::stderr().write_all(format!("{error}\n").as_bytes());
            std::process::exit(1)
        });
    }
    let trial = |case: Case| {
        Trial::test(case.name, move || {
            test(&case);
            Ok(())
        })
    };
    libtest_mimic::run(&Arguments::from_args(), CASES.map(trial).into()).exit();
}
