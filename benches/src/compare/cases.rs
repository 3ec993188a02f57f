//! The cases of a comparison. Each is the arguments of a scenario.

use fabric_backends::Backend;
use fabric_backends::raw::{Profile, is_one_node};
use itertools::Itertools;

use crate::arguments::Compare;
use crate::info::strategies;
use crate::statistics::LEAST_JOBS;

/// A scenario with its flags, and the ranks to start on this machine.
type Entry = (&'static str, u32);

const SUMMARY: Entry = ("summary", 2);
const QUEUES: Entry = ("queues", 2);
const HUB: Entry = ("hub", crate::scenarios::HUB_RANKS);
const PAIR: Entry = ("connect --pattern pair", 4);
/// For a fabric that refuses a job of `HUB`'s size.
const SMALL_HUB_RANKS: u32 = 30;

/// These give the first screen of the report. Each is run in turn until it has had so many jobs, so a short budget takes jobs
/// away rather than figures.
const FIRST: [(Entry, usize); 7] = [
    (SUMMARY, LEAST_JOBS),
    (QUEUES, 1),
    (HUB, 1),
    (PAIR, 3),
    (SUMMARY, JOBS_TO_DIFF),
    (PAIR, LEAST_JOBS),
    (QUEUES, FEW_JOBS),
];
/// `diff` uses only jobs whose controls are alike, so it needs more than a verdict does.
const JOBS_TO_DIFF: usize = 22;
/// For cases that take long.
const FEW_JOBS: usize = 3;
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

/// Cases that take turns, until each has had so many jobs.
pub(super) struct Batch {
    pub(super) cases: Vec<String>,
    pub(super) jobs: usize,
}

pub(super) struct Cases {
    pub(super) first: Vec<Batch>,
    pub(super) others: Vec<Batch>,
}

fn cases_of(entries: &[Entry], fabrics: &[Fabric], is_launched: bool) -> Vec<String> {
    let mut cases = Vec::new();
    for (&(scenario, ranks), fabric) in itertools::iproduct!(entries, fabrics) {
        if scenario.contains("--raw") && !Profile::of(fabric.backend).has_baseline {
            continue;
        }
        let ranks = if is_launched { String::new() } else { format!(" --ranks {ranks}") };
        let case = format!("{scenario} {}{ranks}", fabric.flags());
        if scenario == "wildcard" {
            let strategies = strategies(fabric.backend, fabric.provider);
            cases.extend(strategies.iter().map(|strategy| format!("{case} --receive {strategy}")));
        } else {
            cases.push(case);
        }
    }
    cases.into_iter().unique().collect()
}

/// The case to run in the place of one that is not offered, if there is one.
pub(super) fn smaller(case: &str) -> Option<String> {
    let (scenario, ranks) = HUB;
    let start = case
        .strip_suffix(&format!(" --ranks {ranks}"))
        .filter(|start| start.starts_with(scenario))?;
    Some(format!("{start} --ranks {SMALL_HUB_RANKS}"))
}

impl Cases {
    pub(super) fn new(arguments: &Compare, fabrics: &[Fabric], is_launched: bool) -> Self {
        let batches = |batches: Vec<Batch>, is_usual: bool| {
            let is_wanted = |case: &String| match &arguments.only[..] {
                [] => is_usual,
                only => only.iter().any(|name| case.split(' ').next() == Some(name)),
            };
            let wanted = |Batch { cases, jobs }| Batch {
                cases: cases.into_iter().filter(is_wanted).collect(),
                jobs,
            };
            batches.into_iter().map(wanted).collect()
        };
        let batch = |entries: &[Entry], jobs| Batch {
            cases: cases_of(entries, fabrics, is_launched),
            jobs,
        };
        // It starts its own jobs, on this machine.
        let calls = crate::everyday::usual_calls().into_iter().filter(|_| !is_launched);
        let everyday = calls
            .map(|call| format!("everyday --calls {call} --rounds 1 --backend shm --provider shm"))
            .collect();
        let others = vec![
            Batch { cases: everyday, jobs: LEAST_JOBS },
            batch(&OTHERS, 1),
            batch(&[HUB], FEW_JOBS),
            batch(&OTHERS, LEAST_JOBS),
        ];
        Self {
            first: batches(FIRST.map(|(entry, jobs)| batch(&[entry], jobs)).into(), true),
            others: batches(others, !arguments.quick),
        }
    }
}
