//! Peers that are lost, and calls that fail or never return.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use fabric_backends::{AnyPort, Blocking, Pool, Transport};
use fabric_contract::{Fabric, MemoryKind};

use crate::{Case, FAILING, Outcome, PASSING, open_alone, stub};

/// Ranks from `frozen` on freeze, and the others meet the fault.
fn wait_after(port: &mut AnyPort, rank: u32, fault: &AtomicBool, frozen: u32) -> Outcome {
    // Every rank must first have the result of the barrier.
    port.poll(Some(Duration::from_millis(200)))?;
    if rank >= frozen {
        // SAFETY: this has no preconditions.
        unsafe { libc::raise(libc::SIGSTOP) };
    }
    fault.store(true, Relaxed);
    port.wait().map(drop)
}

pub(crate) const CASES: &[Case] = &[
    Case {
        name: "a_read_that_never_returns_ends_the_process_and_names_the_peer",
        variables: "FABRIC_PROVIDER=tcp;ofi_rxm",
        body: |port, rank| wait_after(port, rank, &stub::READ_HANGS, 1),
        printed: &["rank 1 is lost: it has kept rank 0 inside libfabric"],
        ..FAILING
    },
    Case {
        name: "a_close_that_never_returns_ends_the_process_and_names_the_peer",
        ranks: 3,
        body: |port, rank| wait_after(port, rank, &stub::CLOSE_HANGS, 2),
        printed: &["rank 2 is lost: it has kept rank"],
        ..FAILING
    },
    Case {
        name: "an_error_with_no_context_is_blamed_on_the_rank_that_is_lost",
        ranks: 3,
        body: |port, rank| match rank {
            1 => port.wait().map(drop),
            _ => wait_after(port, rank, &stub::INJECT_FAILS, 2),
        },
        printed: &["rank 2 is lost"],
        ..FAILING
    },
    Case {
        name: "an_error_with_no_context_fails_the_job_if_every_rank_is_alive",
        body: |port, rank| wait_after(port, rank, &stub::INJECT_FAILS, 2),
        printed: &["a transfer failed: Input/output error"],
        ..FAILING
    },
    Case {
        name: "an_error_in_efas_event_queue_fails_the_job",
        variables: "FABRIC_PROVIDER=tcp FABRIC_FORCE=as-efa",
        body: |port, rank| wait_after(port, rank, &stub::ENDPOINT_FAILS, 2),
        printed: &["the endpoint has failed: Cannot allocate memory"],
        ..FAILING
    },
    Case {
        name: "a_refusal_to_enable_names_the_provider_the_adapter_and_the_variables",
        variables: "FABRIC_PROVIDER=tcp;ofi_rxm",
        prepare: || stub::ENABLE_FAILS.store(true, Relaxed),
        printed: &[
            "tcp;ofi_rxm on lo",
            "FI_UNIVERSE_SIZE",
            "FI_OFI_RXM_MSG_RX_SIZE",
            "FI_LOG_LEVEL=warn",
        ],
        ..FAILING
    },
    Case {
        name: "what_a_failed_call_leaves_in_place_of_its_result_is_not_closed",
        prepare: || stub::ENDPOINT_IS_REFUSED.store(true, Relaxed),
        printed: &["fi_endpoint failed"],
        ..FAILING
    },
    Case {
        name: "a_region_that_cannot_be_bound_does_not_stay_registered",
        prepare: || stub::NEEDS_BINDING.store(true, Relaxed),
        alone: Some(|| {
            let mut endpoint = open_alone(1)?;
            let mut buffer = Pool::new(4096, 1)?.take_full().unwrap();
            let before = stub::OPEN_REGIONS.load(Relaxed);
            stub::BINDING_FAILS.store(true, Relaxed);
            // SAFETY: no registration is made.
            let registered =
                unsafe { endpoint.register(buffer.as_mut_ptr(), buffer.len(), MemoryKind::Host) };
            assert!(registered.is_err());
            assert_eq!(stub::OPEN_REGIONS.load(Relaxed), before);
            Ok(())
        }),
        ..PASSING
    },
    Case {
        name: "an_endpoint_that_is_closed_refuses_to_poll",
        alone: Some(|| {
            let mut endpoint = open_alone(1)?;
            assert!(endpoint.close(true));
            Ok(endpoint.progress(&mut Vec::new())?)
        }),
        printed: &["the endpoint is closed"],
        ..FAILING
    },
    Case {
        name: "a_provider_that_needs_a_type_of_address_vector_gets_one",
        prepare: || stub::NEEDS_AV_TYPE.store(true, Relaxed),
        ..PASSING
    },
];
