//! The [conformance suite](fabric_conformance) on every back end, provider and strategy in this build.
//!
//! `OFI_PROVIDERS` names libfabric's providers to test in place of those that every machine has.
//!
//! On one provider of each back end, two ports meet every strategy, and the forced paths meet two. With `EVERY_VARIANT` set,
//! both meet every strategy on all.

use fabric_backends::{Backend, Strategy};
use fabric_conformance::{Job, common_trials, strategies};
use libtest_mimic::Trial;

fn trials_of(backend: Backend, provider: &'static str) -> Vec<Trial> {
    let plain = Job::plain(backend, provider);
    let strategies = strategies(plain);
    assert!(
        backend.library().is_none() || strategies.len() >= 3,
        "{backend} on {provider}: {strategies:?}"
    );

    // The paths that only other hardware, or other sizes, would take.
    let variables: &[_] = match backend {
        Backend::Shm => &[("FABRIC_FORCE", "no-cma")],
        Backend::Mpi => &[("FABRIC_FORCE", "synchronous")],
        Backend::Ofi => &[("FABRIC_FORCE", "local-mr,endpoint-mr,context,eagain")],
        Backend::Ucx => &[("UCX_RNDV_THRESH", "0"), ("UCX_RNDV_THRESH", "inf")],
        _ => &[],
    };
    // libfabric's shm lacks a strategy.
    let is_chief_provider = provider == if backend == Backend::Ofi { "tcp" } else { "shm" };
    let has_every_variant = std::env::var_os("EVERY_VARIANT").is_some();
    let mut trials = common_trials(plain);
    for strategy in strategies.into_iter().map(Some) {
        trials.push(Job { strategy, ..plain }.trial(None));
        let has_variants = has_every_variant || strategy == Some(Strategy::Announce);
        if has_variants || is_chief_provider {
            trials.push(Job { strategy, ports: 2, ..plain }.trial(None));
        }
        // Pooled payloads take other paths than announced ones.
        if has_variants || (is_chief_provider && strategy == Some(Strategy::Wildcard)) {
            trials.extend(
                variables.iter().map(|&variable| {
                    Job { strategy, variable: Some(variable), ..plain }.trial(None)
                }),
            );
        }
    }
    if is_chief_provider {
        trials.push(Job { variable: Some(("FABRIC_FORCE", "emulate")), ..plain }.trial(None));
    }
    if backend.library().is_some() {
        // Ranks 0 and 1 are taken for one node, and rank 2 for another.
        let routed = Job { variable: Some(("FABRIC_FORCE", "route")), ..plain };
        let ports = if is_chief_provider { 2 } else { 1 };
        trials.push(Job { ports, ..routed }.trial(None));
        if provider == "tcp" {
            trials.push(Job { case: "mixed", ..routed }.trial(None));
        }
    }
    if backend == Backend::Ofi {
        trials
            .push(Job { variable: Some(("FABRIC_FORCE", "local-mr,grant")), ..plain }.trial(None));
    }
    if provider.ends_with("ofi_rxm") {
        trials.push(Job { variable: Some(("FI_OFI_RXM_USE_SRX", "0")), ..plain }.trial(None));
        trials.push(Job { variable: Some(("FABRIC_FORCE", "as-verbs")), ..plain }.trial(None));
    }
    if (backend, provider) == (Backend::Ofi, "tcp") {
        trials.push(Job { variable: Some(("FABRIC_FORCE", "as-cxi,as-efa")), ..plain }.trial(None));
    }
    if backend == Backend::Ucx {
        let variable = Some(("FABRIC_FORCE", "endless-sleep,route"));
        trials.push(
            Job { case: "woken", variable, ..plain }.trial(Some("the waker has ended the sleep")),
        );
    }
    trials
}

fn all_trials() -> Vec<Trial> {
    let mut trials = Vec::new();
    for backend in [Backend::Local, Backend::Shm, Backend::Mpi, Backend::Ofi, Backend::Ucx] {
        if let Err(cause) = backend.load() {
            let skipped =
                Trial::test(
                    format!("{backend}: skipped, since {cause}"),
                    move || Err(cause.into()),
                );
            trials.push(skipped.with_ignored_flag(true));
            continue;
        }
        let providers = match (backend, std::env::var("OFI_PROVIDERS")) {
            (Backend::Local | Backend::Shm, _) => "shm",
            (Backend::Ofi, Ok(providers)) => providers.leak(),
            // The layer rxm is what verbs needs.
            (Backend::Ofi, _) => "shm tcp tcp;ofi_rxm",
            _ => "shm tcp",
        };
        trials
            .extend(providers.split_whitespace().flat_map(|provider| trials_of(backend, provider)));
        let wrong = Job::plain(backend, "pigeon");
        let lacking =
            if backend == Backend::Ucx { Strategy::MultiRecv } else { Strategy::ActiveMessage };
        trials.push(
            Job { provider: "shm", strategy: Some(lacking), ..wrong }
                .trial(Some("it has announce, wildcard")),
        );
        trials.push(wrong.trial(Some("no provider `pigeon`")));
    }
    trials
}

fn main() {
    fabric_conformance::main(all_trials)
}
