//! What the back end asks of libfabric, and the defaults that it gives to the library's variables.

use std::env::var;
use std::sync::atomic::Ordering::Relaxed;

use fabric_backends::{AnyPort, Collectives, Max, Transport};
use fabric_contract::Fabric;

use crate::{Case, FAILING, Outcome, PASSING, open_alone, stub};

fn print_variables(_: &mut AnyPort, _: u32) -> Outcome {
    let names =
        ["FI_MR_CACHE_MAX_SIZE", "FI_CXI_RX_MATCH_MODE", "FI_EFA_FORK_SAFE", "FI_OFI_RXM_USE_SRX"];
    for name in names {
        println!("{name}={}", var(name).unwrap_or("unset".into()));
    }
    println!("queue={}", stub::QUEUE_SIZE.load(Relaxed));
    Ok(())
}

/// The limits on locked memory. `soft` is set first, if it is given.
fn locked_memory(soft: Option<libc::rlim_t>) -> libc::rlimit {
    let mut limits = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: each call takes one `rlimit`.
    unsafe {
        libc::getrlimit(libc::RLIMIT_MEMLOCK, &mut limits);
        limits.rlim_cur = soft.unwrap_or(limits.rlim_cur);
        libc::setrlimit(libc::RLIMIT_MEMLOCK, &limits);
    }
    limits
}

const PRINTING: Case = Case { ranks: 1, body: print_variables, ..PASSING };

pub(crate) const CASES: &[Case] = &[
    Case {
        name: "every_transfer_asks_for_its_completion",
        ranks: 1,
        body: |_, _| {
            assert_ne!(stub::DEFAULT_FLAGS.load(Relaxed) & ofi_sys::FI_COMPLETION, 0);
            Ok(())
        },
        ..PASSING
    },
    Case {
        name: "the_interface_is_the_librarys_own_up_to_the_version_that_gives_efa_rdma",
        ranks: 1,
        body: |_, _| {
            // SAFETY: this has no preconditions.
            let library = unsafe { ofi_sys::fi_version() };
            assert_eq!(stub::API_VERSION.load(Relaxed), library.min(1 << 16 | 18));
            Ok(())
        },
        ..PASSING
    },
    Case {
        name: "cxi_gets_the_sites_queue_an_unlimited_cache_and_hybrid_matching",
        variables: "FABRIC_PROVIDER=tcp FABRIC_FORCE=as-cxi FI_CXI_DEFAULT_CQ_SIZE=200000",
        printed: &["queue=200000", "FI_MR_CACHE_MAX_SIZE=-1", "FI_CXI_RX_MATCH_MODE=hybrid"],
        ..PRINTING
    },
    Case {
        name: "the_ports_of_a_cxi_adapter_share_its_unexpected_packets",
        variables: "FABRIC_FORCE=as-cxi",
        alone: Some(|| {
            assert_eq!(open_alone(4)?.capabilities().most_unexpected, Some(16_384 / 4));
            Ok(())
        }),
        ..PASSING
    },
    Case { name: "efa_may_fork", printed: &["FI_EFA_FORK_SAFE=1"], ..PRINTING },
    Case {
        name: "efa_keeps_the_huge_pages_that_the_user_has_asked_for",
        variables: "FABRIC_PROVIDER=tcp FI_EFA_USE_HUGE_PAGE=1",
        printed: &["FI_EFA_FORK_SAFE=unset"],
        ..PRINTING
    },
    Case { name: "rxm_shares_one_receive_queue", printed: &["FI_OFI_RXM_USE_SRX=1"], ..PRINTING },
    Case {
        name: "rxm_is_not_told_to_share_a_receive_queue_that_the_adapter_lacks",
        variables: "FABRIC_PROVIDER=tcp FABRIC_FORCE=as-verbs",
        prepare: || stub::LACKS_SHARED_RECEIVES.store(true, Relaxed),
        printed: &["FI_OFI_RXM_USE_SRX=unset"],
        ..PRINTING
    },
    Case {
        name: "the_soft_limit_on_locked_memory_is_raised_to_the_hard_one",
        ranks: 1,
        prepare: || _ = locked_memory(Some(0)),
        body: |_, _| {
            let limits = locked_memory(None);
            assert_eq!(limits.rlim_cur, limits.rlim_max);
            Ok(())
        },
        ..PASSING
    },
    Case {
        name: "the_ranks_of_a_job_share_a_uuid",
        variables: "FABRIC_PROVIDER=tcp",
        body: |port, _| {
            let digits = var("FI_OPX_UUID").unwrap();
            assert_eq!(var("FI_PSM3_UUID").unwrap().replace('-', ""), digits);
            assert_eq!(var("FI_PSM2_UUID"), var("FI_PSM3_UUID"));
            let uuid = u128::from_str_radix(&digits, 16).unwrap() as u64;
            assert_eq!(port.all_reduce(uuid, Max)?, uuid);
            Ok(())
        },
        ..PASSING
    },
    Case {
        name: "a_job_that_the_program_has_gathered_has_a_uuid",
        alone: Some(|| {
            let all_gather = |own: &[u8]| Ok::<_, String>(vec![own.to_vec()]);
            fabric_backends::join(&crate::options(), 0, all_gather)?.remove(0).close()?;
            assert!(var("FI_PSM3_UUID").is_ok());
            Ok(())
        }),
        ..PASSING
    },
    Case {
        name: "rxd_is_refused_by_name",
        variables: "FABRIC_PROVIDER=udp;ofi_rxd FI_UDP_IFACE=lo",
        printed: &["udp;ofi_rxd is not supported"],
        ..FAILING
    },
];
