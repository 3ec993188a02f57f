//! Asking the kernel about the other ranks of this node.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use fabric_contract::ProcessState;

use crate::{Job, Process, Resolver, lock};

struct Known {
    own: Process,
    /// By rank. `None` stands for one that this kernel cannot see.
    processes: HashMap<u32, Option<Process>>,
    /// Finds the other ranks. With none, they are all elsewhere.
    resolver: Option<Resolver>,
}

impl Known {
    fn add(&mut self, rank: u32, process: Option<Process>) {
        self.processes.insert(rank, process.filter(|process| self.own.can_see(process)));
    }
}

/// The states of the ranks' processes. Clones share what has been looked up.
#[derive(Clone)]
pub struct NodeWatch(Arc<Mutex<Known>>);

impl NodeWatch {
    /// Looks each rank up in the job's directory, when it is first asked about.
    pub fn of_job(job: Job) -> Self {
        Self::new(Some(Resolver::of_processes(job)))
    }

    /// Knows these ranks, which include all that are on this node.
    pub fn of_ranks(ranks: impl IntoIterator<Item = (u32, Process)>) -> Self {
        let this = Self::new(None);
        ranks.into_iter().for_each(|(rank, process)| lock(&this.0).add(rank, Some(process)));
        this
    }

    fn new(resolver: Option<Resolver>) -> Self {
        let known = Known { own: Process::own(), processes: HashMap::new(), resolver };
        Self(Arc::new(Mutex::new(known)))
    }

    /// The state of a rank. One that is still being looked up counts as elsewhere.
    pub fn state(&self, rank: u32) -> ProcessState {
        let known = &mut *lock(&self.0);
        if !known.processes.contains_key(&rank)
            && let Some(resolver) = &mut known.resolver
            && let Some(found) = resolver.poll(rank).transpose()
        {
            let process =
                found.ok().and_then(|bytes| bytemuck::try_pod_read_unaligned(&bytes).ok());
            known.add(rank, process);
        }
        let process = known.processes.get(&rank).copied().flatten();
        process.map_or(ProcessState::Elsewhere, |process| process.state())
    }

    /// The ranks that are known to be on this node.
    pub(crate) fn ranks_here(&self) -> Vec<u32> {
        let known = lock(&self.0);
        let here = known.processes.iter().filter(|(_, process)| process.is_some());
        here.map(|(&rank, _)| rank).collect()
    }
}
