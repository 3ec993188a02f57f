//! `fabric-bench info`: what this build can do on this machine.

use std::collections::BTreeMap;

use fabric_backends::{Backend, Config, raw};
use itertools::Itertools;
use serde_json::json;

use crate::bench::Outcome;
use crate::record;
use crate::rounds::Rounds;

pub(crate) fn strategies(backend: Backend, provider: Option<&str>) -> Vec<String> {
    let mut config = Config::default();
    config.provider = provider.map(Into::into);
    backend.strategies(&config).unwrap_or_default().iter().map(ToString::to_string).collect()
}

/// Only an open port knows, and a process can start MPI once. So a job of one rank is asked.
fn remote_memory(backend: Backend, provider: Option<&str>) -> Outcome<String> {
    let provider = provider.map(|name| format!(" --provider {name}")).unwrap_or_default();
    let printed = Rounds::here(std::time::Duration::MAX)
        .launch_own(&format!("describe --json --backend {backend}{provider}"))?;
    Ok(printed.map_or_else(
        |failure| format!("not known, since {failure}"),
        |text| text.lines().next().unwrap_or_default().into(),
    ))
}

pub(crate) fn run(as_json: bool) -> Outcome {
    let mut text = format!("Back ends{}\n\n", Backend::versions().replace('\n', "\n  "));
    let mut backends = Vec::new();
    for backend in Backend::compiled() {
        let loaded = backend.load();
        let providers = if loaded.is_ok() { raw::Profile::of(backend).providers } else { &[] };
        let mut by_provider = BTreeMap::new();
        let mut remote = BTreeMap::new();
        for &provider in providers {
            let name = provider.unwrap_or("default");
            by_provider.insert(name, strategies(backend, provider));
            remote.insert(name, remote_memory(backend, provider)?);
            text += &format!(
                "{backend} over {name}\n  strategies     {}\n  remote memory  {}\n",
                by_provider[name].join(", "),
                remote[name]
            );
        }
        let library = loaded.as_ref().ok().and_then(Option::as_ref);
        backends.push(json!({
            "name": backend.to_string(),
            "library": library.map(|library| &library.name),
            "library_file": library.map(|library| library.file.to_string_lossy()),
            "passed_over": loaded.as_ref().err().map(ToString::to_string),
            "providers": by_provider.keys().collect::<Vec<_>>(),
            "strategies": by_provider.values().flatten().unique().collect::<Vec<_>>(),
            "strategies_by_provider": by_provider,
            "remote_memory_by_provider": remote,
        }));
    }

    let devices = raw::rdma_devices();
    text += &format!(
        "\nRDMA devices: {}\n",
        if devices.is_empty() { "none".into() } else { devices.join(", ") }
    );
    text += "`auto` chooses\n  with no launcher, local: one process needs no fabric";
    let mut auto = serde_json::Map::new();
    for (key, job, spans_nodes) in
        [("one_node", "on one node", false), ("several_nodes", "across nodes", true)]
    {
        let (backend, reason) = match raw::auto_choice(spans_nodes) {
            Ok((backend, reason)) => (Some(backend.to_string()), reason),
            Err(error) => (None, error.to_string()),
        };
        text += &format!(
            "\n  under a launcher {job}, {}: {reason}",
            backend.as_deref().unwrap_or("nothing")
        );
        auto.insert(key.into(), json!({ "backend": backend, "reason": reason }));
    }
    record::print(&if as_json {
        json!({ "backends": backends, "rdma_devices": devices, "auto": auto }).to_string()
    } else {
        text
    });
    Ok(())
}
