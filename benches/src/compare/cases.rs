//! The cases of a comparison. Each is the arguments of a scenario.

use fabric_backends::Backend;
use fabric_backends::raw::{Profile, is_one_node};
use itertools::Itertools;

use crate::arguments::Compare;
use crate::info::strategies;

/// A scenario with its flags, and the ranks to start on this machine.
type Entry = (&'static str, u32);

/// These give the first screen of the report.
const FIRST: [Entry; 2] = [("summary", 2), ("connect --pattern pair", 4)];
/// The most telling come first.
const OTHERS: [Entry; 24] = [
    ("wildcard", 2),
    ("pingpong", 2),
    ("stream", 2),
    ("rate", 2),
    ("pentago", 2),
    ("connect", 6),
    ("connect --raw", 6),
    ("connect --ahead", 6),
    ("rma", 2),
    ("histogram", 2),
    ("gather", 2),
    ("collective --bytes 8", 2),
    ("overlap", 2),
    ("futures", 2),
    ("shuffle --threads 2", 2),
    ("exchange", 2),
    ("register", 2),
    ("wakeup", 1),
    ("pairs", 4),
    ("wildcard --bytes 8", 5),
    ("connect --pattern neighbours", 6),
    ("connect --pattern fan-out", 6),
    ("shuffle --threads 1", 2),
    ("rate --bytes 8", 17),
];

pub(super) struct Fabric {
    pub(super) backend: Backend,
    pub(super) provider: Option<&'static str>,
}

impl Fabric {
    /// A launcher's job gets each library's own choice of provider, and TCP.
    pub(super) fn all(is_launched: bool) -> Vec<Self> {
        let mut fabrics = Vec::new();
        for backend in Backend::compiled().filter(|backend| backend.load().is_ok()) {
            let Profile { providers, joins_processes, joins_nodes, .. } = Profile::of(backend);
            if !is_launched {
                fabrics.extend(providers.iter().map(|&provider| Self { backend, provider }));
            } else if joins_nodes || (joins_processes && is_one_node()) {
                // The library's own choice stands in for the first.
                let providers = [None].iter().chain(&providers[1..]);
                fabrics.extend(providers.map(|&provider| Self { backend, provider }));
            }
        }
        fabrics
    }

    pub(super) fn flags(&self) -> String {
        let provider = self.provider.map(|name| format!(" --provider {name}")).unwrap_or_default();
        format!("--backend {}{provider}", self.backend)
    }
}

pub(super) struct Cases {
    pub(super) first: Vec<String>,
    pub(super) others: Vec<String>,
}

impl Cases {
    pub(super) fn new(arguments: &Compare, fabrics: &[Fabric], is_launched: bool) -> Self {
        let is_asked_for = |scenario: &str| {
            arguments.only.iter().any(|name| scenario.split(' ').next() == Some(name))
        };
        let list = |entries: &[Entry], is_usual: bool| {
            let mut cases = Vec::new();
            for (&(scenario, ranks), fabric) in itertools::iproduct!(entries, fabrics) {
                let is_wanted =
                    if arguments.only.is_empty() { is_usual } else { is_asked_for(scenario) };
                if !is_wanted
                    || (!Profile::of(fabric.backend).has_baseline && scenario.contains("--raw"))
                {
                    continue;
                }
                let ranks = if is_launched { String::new() } else { format!(" --ranks {ranks}") };
                let case = format!("{scenario} {}{ranks}", fabric.flags());
                if scenario == "wildcard" {
                    let strategies = strategies(fabric.backend, fabric.provider);
                    cases.extend(
                        strategies.iter().map(|strategy| format!("{case} --receive {strategy}")),
                    );
                } else {
                    cases.push(case);
                }
            }
            cases.into_iter().unique().collect()
        };
        Self { first: list(&FIRST, true), others: list(&OTHERS, !arguments.quick) }
    }
}
