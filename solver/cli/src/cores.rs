//! The threads that a rank takes when it is not told.
//!
//! Launchers differ in how they bind ranks, and not all say which ranks share a node. So the ranks ask each other. Each
//! sends the cores that it may run on to a rank that is picked by a hash of its machine. That rank divides every core
//! among the ranks that may use it, and tells each its share.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use fabric_backends::{AnyPort, Blocking, Delivery, Error, Event, Payload, Transport};

/// What a rank learns of its node.
pub(crate) struct Node {
    /// The ranks that run on it.
    pub(crate) ranks: u32,
    /// This rank's share of the cores.
    pub(crate) threads: usize,
    /// The cores that any of the ranks may run on.
    cores_in_use: usize,
    /// The memory that its ranks have taken before they knew their shares.
    pub(crate) taken_bytes: u64,
}

/// What the ranks of one machine have told the rank that divides it.
#[derive(Default)]
struct Machine {
    ranks: Vec<u32>,
    masks: Vec<Vec<u32>>,
    taken_mib: u32,
}

/// The threads for each of so many ranks that share all that this process may use.
pub(crate) fn even_share(ranks: u32) -> usize {
    (std::thread::available_parallelism().map_or(1, usize::from) / ranks as usize).max(1)
}

/// The cores that this thread may run on.
#[cfg(target_os = "linux")]
fn own_cores() -> Vec<u32> {
    let Ok(mask) = rustix::thread::sched_getaffinity(None) else { return vec![0] };
    (0..rustix::thread::CpuSet::MAX_CPU)
        .filter(|&core| mask.is_set(core))
        .map(|core| core as u32)
        .collect()
}

#[cfg(not(target_os = "linux"))]
fn own_cores() -> Vec<u32> {
    (0..even_share(1) as u32).collect()
}

/// The cores that the job could use if no launcher had bound this rank.
fn permitted_cores() -> usize {
    let unbound = || {
        #[cfg(target_os = "linux")]
        {
            let mut all = rustix::thread::CpuSet::new();
            (0..rustix::thread::CpuSet::MAX_CPU).for_each(|core| all.set(core));
            _ = rustix::thread::sched_setaffinity(None, &all);
        }
        even_share(1)
    };
    let thread = std::thread::Builder::new().spawn(unbound);
    thread.ok().and_then(|thread| thread.join().ok()).unwrap_or(1)
}

/// Containers on one machine have names of their own, but share its kernel and so its cores.
fn machine_id() -> u64 {
    let mut hasher = DefaultHasher::new();
    match std::fs::read("/proc/sys/kernel/random/boot_id") {
        Ok(boot) => boot.hash(&mut hasher),
        Err(_) => rustix::system::uname().nodename().hash(&mut hasher),
    }
    hasher.finish()
}

/// For ranks that may run on these cores, each one's [`Node`] as numbers.
fn divide(masks: &[Vec<u32>]) -> Vec<[u32; 3]> {
    let mut users = HashMap::<u32, f64>::new();
    for &core in masks.iter().flatten() {
        *users.entry(core).or_default() += 1.0;
    }
    let share = |mask: &Vec<u32>| {
        let cores: f64 = mask.iter().map(|core| 1.0 / users[core]).sum();
        // The margin keeps three thirds from rounding down.
        [masks.len() as u32, (cores + 1e-6) as u32, users.len() as u32]
    };
    masks.iter().map(share).collect()
}

impl Node {
    /// All ranks call this together, in an open phase, which it leaves ended.
    pub(crate) fn survey(port: &mut AnyPort, taken_bytes: u64) -> Result<Self, Error> {
        let info = port.info().clone();
        if info.ranks_share_process {
            port.finish_with(fabric_backends::ignore)?;
            let threads = if info.is_simulated { 1 } else { even_share(info.ranks) };
            return Ok(Self { ranks: info.ranks, threads, cores_in_use: usize::MAX, taken_bytes });
        }

        let mut machines = HashMap::<u64, Machine>::new();
        let mut collect = |_: &mut AnyPort, event| {
            if let Event::Delivery { from, tag, payload, .. } = event {
                let machine = machines.entry(tag).or_default();
                let mut mask = payload.cast()?.to_vec();
                machine.taken_mib += mask.pop().unwrap_or(0);
                machine.ranks.push(from.rank);
                machine.masks.push(mask);
            }
            Ok::<_, Error>(())
        };
        let machine = machine_id();
        let divider = (machine % u64::from(info.ranks)) as u32;
        let mut report = own_cores();
        report.push((taken_bytes >> 20) as u32);
        port.deliver_with(divider, Delivery::new(report).tag(machine), &mut collect)?;
        port.finish_with(collect)?;

        port.begin()?;
        let mut own = [1u32, 1, 1, 0];
        let mut receive = |_: &mut AnyPort, event| {
            if let Event::Delivery { payload, .. } = event {
                own = payload.read()?;
            }
            Ok::<_, Error>(())
        };
        for Machine { ranks, masks, taken_mib } in machines.values() {
            for (&rank, [count, threads, cores_in_use]) in ranks.iter().zip(divide(masks)) {
                let share = [count, threads, cores_in_use, *taken_mib];
                port.deliver_with(rank, Delivery::new(Payload::of(&share)), &mut receive)?;
            }
        }
        port.finish_with(receive)?;
        let [ranks, threads, cores_in_use, taken_mib] = own;
        let taken_bytes = u64::from(taken_mib) << 20;
        // A quota of processor time may allow fewer threads than the mask has cores.
        let threads = (threads as usize).clamp(1, even_share(1));
        Ok(Self { ranks, threads, cores_in_use: cores_in_use as usize, taken_bytes })
    }

    pub(crate) fn warn_of_idle_cores(&self) {
        if !fabric_backends::is_launched() {
            return;
        }
        let permitted = permitted_cores();
        // A launcher may rightly leave out each core's second hardware thread.
        if self.cores_in_use <= permitted / 2 && self.cores_in_use < permitted {
            tracing::warn!(
                "this node's ranks are bound to {} of its {permitted} processors, and the rest are idle. To use them, \
                 give `mpirun --bind-to none` or `srun --cpus-per-task`",
                self.cores_in_use
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_core_is_divided_only_among_the_ranks_that_may_use_it() {
        let threads = |masks: &[std::ops::Range<u32>]| {
            let masks: Vec<_> = masks.iter().cloned().map(Vec::from_iter).collect();
            divide(&masks).into_iter().map(|[_, threads, _]| threads).collect::<Vec<_>>()
        };
        assert_eq!(threads(&[0..8, 8..16]), [8, 8]);
        assert_eq!(threads(&[0..6, 0..6, 0..6]), [2, 2, 2]);
        assert_eq!(threads(&[0..8, 0..8, 8..16]), [4, 4, 8]);
    }
}
